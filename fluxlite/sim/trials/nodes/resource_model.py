"""One node as the leader must see it, by docs/resources.md."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from fluxlite.config.resource import Entry, Resource
from fluxlite.formats import idset
from fluxlite.messages.resource import Inventory


class Amounts(NamedTuple):
    cores: int  # Masks.
    gpus: int
    memory: int


class Settings(NamedTuple):
    """What [resource] says of one node."""

    cores: int | None = None
    gpus: int | None = None
    properties: tuple[str, ...] = ()
    is_excluded: bool = False
    is_verified: bool = True


@dataclass
class Node:
    rank: int
    fake: Amounts | None
    settings: Settings = field(default_factory=Settings)
    # What lasts.
    inventory: Inventory | None = None
    gpus: dict[int, str] = field(default_factory=dict)  # UUIDs by id, with those that are missing.
    drained: tuple[float, str] | None = None
    labels: dict[str, bool] = field(default_factory=dict)
    # Its reports.
    incarnation: int = 0  # Of those that are awaited, if any are.
    sequence: int = 0
    current: Inventory | None = None
    is_discovered: bool = False

    def settings_in(self, table: Resource) -> Settings:
        entry = next((each for each in table.config if each.hosts == f"n{self.rank}"), Entry("none"))
        cores, gpus = (idset.to_mask(ids) if ids else None for ids in (entry.cores, entry.gpus))
        return Settings(cores, gpus, entry.properties, table.exclude == str(self.rank), not table.noverify)

    def take(self, inventory: Inventory, held: int) -> None:
        """A GPU keeps its id. One that is missing keeps it while it is held, or until it is replaced."""
        self.current, self.is_discovered = inventory, True
        if self.fake:
            return
        era = self.inventory.era if self.inventory else inventory.era
        if inventory.gpus is not None:
            present = [gpu.uuid for gpu in inventory.gpus]
            kept = {id: uuid for id, uuid in self.gpus.items() if uuid in present or held >> id & 1}
            for uuid in present:
                if uuid not in kept.values():
                    kept[next(id for id in count() if id not in kept)] = uuid
            self.gpus, era = (self.gpus | kept if era == inventory.era else kept), inventory.era
        self.inventory = Inventory(inventory.sockets, inventory.memory, inventory.gpus, era)

    @property
    def found(self) -> Amounts | None:
        if self.inventory is None:
            return self.fake
        gpus = sum(1 << id for id in self.gpus)
        return Amounts((1 << sum(self.inventory.sockets)) - 1, gpus, self.inventory.memory)

    @property
    def offered(self) -> Amounts | None:
        """What jobs may ever be given. The configuration overrules what was found."""
        settings, found = self.settings, self.found
        if settings.is_excluded or not (found or settings.cores):
            return None
        cores, gpus, memory = found or (0, 0, 0)
        return Amounts(settings.cores or cores, gpus if settings.gpus is None else settings.gpus, memory)

    @property
    def properties(self) -> set[str]:
        return {name for name in (*self.settings.properties, *self.labels) if self.labels.get(name, True)}

    @property
    def has_listed_gpus(self) -> bool:
        return self.inventory is not None and self.inventory.gpus is not None

    @property
    def vanished_gpus(self) -> int:
        working = {gpu.uuid for gpu in (self.inventory and self.inventory.gpus) or ()}
        return sum(1 << id for id, uuid in self.gpus.items() if uuid not in working)

    @property
    def missing_gpus(self) -> int:
        if not (self.inventory and (offered := self.offered) and (found := self.found)):
            return 0
        return offered.gpus & (self.vanished_gpus | (~found.gpus if self.settings.is_verified else 0))

    def shortfall(self, settings: Settings) -> str:
        if not (self.inventory and (found := self.found)) or settings.is_excluded or not settings.is_verified:
            return ""
        gpus = (settings.gpus or 0) & ~found.gpus if self.has_listed_gpus else 0
        lacking = {"core": (settings.cores or 0) & ~found.cores, "GPU": gpus}
        return ", ".join(f"{noun} {idset.from_mask(ids)}" for noun, ids in lacking.items() if ids)
