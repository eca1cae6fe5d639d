"""The leader's view of the nodes: what they have, and which of them are up.

Inventories, drains and labels are stored. All else is derived from them, the configuration and the
job manager's answers, so no restart can leave a node looking healthier than it is (invariant I5).
"""

from msgspec.structs import replace

from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.config.resource import Resource
from fluxlite.errors import Error
from fluxlite.formats import idset
from fluxlite.formats.rank_mask import NO_RANKS, RANK_0, Ranks, ranks_below
from fluxlite.messages.broker import ModuleLoaded, ModuleRemoved
from fluxlite.messages.jobs import Allocations, Committed, RaiseException, ReadyRanks, ReadyRanksChanged
from fluxlite.messages.resource import (
    Availability,
    Cluster,
    Discovered,
    Drain,
    DrainStored,
    GetAvailability,
    GetCluster,
    GetDrains,
    Inventory,
    NodeKind,
    ResourcesChanged,
    Undrain,
    WhyDown,
)
from fluxlite.messages.sched import Free, Holding
from fluxlite.plugins.resource.layout import Layout, fake_hardware, fake_hosts
from fluxlite.plugins.resource.records import Drained, Hardware, Records
from fluxlite.plugins.resource.reports import Reports

GPU_LOST_SEVERITY = 1  # Not fatal: the job may have no more use for that GPU.
REASON_LIMIT_CHARS = 1024
RECHECK_S = 1.0


class Monitor:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._fake = host.config.fake_resources
        self.hosts = fake_hosts(self._fake) if self._fake else host.place.hosts
        self.everything = ranks_below(len(self.hosts))
        self.layout = Layout(self.hosts, host.config.resource, self._fake)
        self._former: Resource | None = None
        # A restart with fewer nodes must work. For a new instance, this is a typing mistake.
        for error in self.layout.unknown_nodes:
            if not Records.exist(host):
                raise Error(error)
            host.log("warning", error)
        self.records = Records(host, self.hosts)
        self._cluster = self._build_cluster()
        self._cluster_stale = False
        self._availability: Availability | None = None
        self._out_of_sync: Ranks | None = None
        self._out_of_sync_grants: set[int] = set()  # The grants that hold what is not there.
        self._recheck_due = False
        self.reports = Reports(host, self.records, self._reported, self._changed)
        self._changed()

    def configure(self, config: Config) -> None:
        if config.fake_resources != self._fake:
            raise Error("fake-resources cannot change while the instance runs")
        if config.resource == self.layout.resource:
            return
        layout = Layout(self.hosts, config.resource, self._fake)
        if config.resource != self._former:  # Going back, as when another module refuses, always works.
            self._check(layout)
        self._former, self.layout = self.layout.resource, layout
        self._cluster_changed()

    def _check(self, layout: Layout) -> None:
        for error in layout.unknown_nodes:
            if error not in self.layout.unknown_nodes:
                raise Error(error)
        for rank in idset.members(self.reports.online):
            shortfall = self._shortfall(layout, rank)
            if shortfall and shortfall != self._shortfall(self.layout, rank):
                raise Error(f"resource.config: {self.hosts[rank]} is {shortfall} (see resource.noverify)")

    # What there is

    @handles
    def get_cluster(self, query: GetCluster) -> Cluster:
        return self.cluster()

    def cluster(self) -> Cluster:
        if self._cluster_stale:
            self._cluster_stale = False
            if (cluster := self._build_cluster()) != self._cluster:
                self._cluster = cluster
        return self._cluster

    def _build_cluster(self) -> Cluster:
        found = {fake_hardware(self._fake): self.everything} if self._fake else self.records.hardware
        unreported = self.everything & ~sum(found.values(), NO_RANKS)
        included = self.everything & ~self.layout.excluded
        alike: dict[Hardware, Ranks] = {}
        for wanted, configured in self.layout.wanted.items():
            for hardware, ranks in (*found.items(), (Hardware(), unreported if wanted.cores else NO_RANKS)):
                if ranks := ranks & configured & included:
                    kind = wanted.over(hardware)
                    alike[kind] = alike.get(kind, NO_RANKS) | ranks
        kinds = [NodeKind(ranks, *hardware) for hardware, ranks in alike.items()]
        kinds.sort(key=lambda kind: kind.ranks & -kind.ranks)
        properties = dict(self.layout.properties)
        for (name, given), ranks in self.records.labels.items():
            properties[name] = properties.get(name, NO_RANKS) & ~ranks | (ranks if given else NO_RANKS)
        properties = {name: ranks for name, ranks in sorted(properties.items()) if ranks}
        return Cluster(
            self.hosts, tuple(kinds), properties, self.layout.racks, included & ~sum(alike.values(), NO_RANKS)
        )

    @handles
    def discovered(self, query: Discovered) -> Ranks:
        return self.reports.discovered

    def _reported(self, rank: int, inventory: Inventory) -> None:
        if self._fake:
            self._changed()
            return
        before = self.records.get(rank)
        record = before.reporting(inventory, held=0)
        if not before.gpus.items() <= record.gpus.items():  # Rare, so only now ask what is held.
            record = before.reporting(inventory, self._gpus_in_use(rank))
        self.records.put(rank, record)
        if inventory.gpus is not None and record.missing_gpus != before.missing_gpus:
            missing = idset.from_mask(record.missing_gpus)
            news = f"is missing GPU {missing}" if missing else "has all its GPUs again"
            self._host.log("warning" if missing else "info", f"{self.hosts[rank]} (rank {rank}) {news}")
        if shortfall := self._shortfall(self.layout, rank):
            self.on_drain(Drain(RANK_0 << rank, shortfall))
        if record == before:  # As for most nodes after a restart.
            self._changed()
        else:
            self._cluster_changed()

    def _gpus_in_use(self, rank: int) -> int:
        holdings = self._host.ask(Allocations())
        if holdings is None:
            return -1  # Any of them may be.
        # Unverified, a configured id with no GPU behind it would pass for one that works.
        gpus = (self.layout.wanted_on(rank).gpus or 0) if self.layout.resource.noverify else 0
        for holding in holdings:
            if group := holding.resources.on(rank):
                gpus |= group.gpus
        return gpus

    def _shortfall(self, layout: Layout, rank: int) -> str:
        if self._fake or layout.resource.noverify or layout.excluded >> rank & 1:
            return ""
        record = self.records.get(rank)
        if record.inventory is None or record.hardware is None:
            return ""
        wanted = layout.wanted_on(rank)
        if record.inventory.gpus is None:
            wanted = wanted._replace(gpus=None)
        return wanted.shortfall(record.hardware)

    def label(self, ranks: Ranks, names: tuple[str, ...], given: bool) -> None:
        for rank in idset.members(ranks):
            record = self.records.get(rank)
            labels = record.labels | dict.fromkeys(names, given)
            for name in names:
                if not given and not self.layout.properties.get(name, NO_RANKS) >> rank & 1:
                    labels.pop(name, None)
            self.records.put(rank, replace(record, labels=labels))
        self._cluster_changed()

    # What is up

    @property
    def online(self) -> Ranks:
        return self.everything if self._fake else self.reports.online

    @property
    def ready(self) -> Ranks:
        return self.everything if self._fake else self._host.ask(ReadyRanks()) or NO_RANKS

    @property
    def drained(self) -> Ranks:
        return sum(self.records.drains.values(), NO_RANKS)

    @property
    def out_of_sync(self) -> Ranks:
        if self._out_of_sync is None:
            self._out_of_sync = self._find_out_of_sync()
        return self._out_of_sync

    @handles
    def get_availability(self, query: GetAvailability) -> Availability:
        return self.availability()

    def availability(self) -> Availability:
        if self._availability is None:
            down = self.drained | self.out_of_sync | self.layout.excluded
            self._availability = Availability(self.online & self.ready & ~down, self._missing_gpus())
        return self._availability

    def _missing_gpus(self) -> dict[int, int]:
        if self._fake:
            return {}
        missing = dict(self.records.missing_gpus)
        if not self.layout.resource.noverify:  # Then a configured GPU that was never seen is missing too.
            for wanted, configured in self.layout.wanted.items():
                for hardware, ranks in self.records.hardware.items():
                    if unseen := (wanted.gpus or 0) & ~hardware.gpus:
                        for rank in idset.members(ranks & configured):
                            missing[rank] = missing.get(rank, 0) | unseen
        return {
            rank: in_cluster
            for kind in self.cluster().kinds
            for rank, gpus in sorted(missing.items())
            if kind.ranks >> rank & 1 and (in_cluster := gpus & Hardware(kind.sockets).gpus)
        }

    def _find_out_of_sync(self) -> Ranks:
        """The ranks where a job holds what is not there. The holders of lost GPUs are told."""
        missing = self._missing_gpus()
        lacking_gpus = sum([RANK_0 << rank for rank in missing], NO_RANKS)
        kinds = [(kind.ranks, Hardware(kind.sockets)) for kind in self.cluster().kinds]
        kinds_lack = [(ranks, ~hardware.cores, ~hardware.gpus) for ranks, hardware in kinds]
        found = NO_RANKS
        self._out_of_sync_grants.clear()
        for holding in self._host.ask(Allocations()) or ():
            for group in holding.resources.groups:
                # alloc-bypass may name what never existed, which says nothing of the node.
                for ranks, cores, gpus in kinds_lack if holding.grant else ():
                    if group.ranks & ranks and (group.cores & cores or group.gpus & gpus):
                        found |= group.ranks & ranks
                        self._out_of_sync_grants.add(holding.grant)
                for rank in idset.members(group.ranks & lacking_gpus) if group.gpus else ():
                    if lost := group.gpus & missing[rank]:
                        found |= RANK_0 << rank
                        self._out_of_sync_grants.add(holding.grant)
                        self._tell_holder(holding, rank, lost)
        return found

    def _tell_holder(self, holding: Holding, rank: int, lost: int) -> None:
        inventory = self.records.get(rank).inventory
        if inventory is not None and inventory.gpus is not None:  # Not while a slow driver starts.
            note = f"{self.hosts[rank]} (rank {rank}) has lost GPU {idset.from_mask(lost)}"
            self._host.send(RaiseException(holding.job, "gpu-lost", GPU_LOST_SEVERITY, note, holding.grant))

    @handles
    def why_down(self, query: WhyDown) -> dict[str, Ranks]:
        causes = [("excluded", self.layout.excluded)]
        for drained, ranks in self.records.drains.items():
            causes.append((f"drained ({drained.reason})" if drained.reason else "drained", ranks))
        causes += [("offline", ~self.online), ("out of sync", self.out_of_sync), ("not ready", ~self.ready)]
        left = query.ranks & self.everything
        phrases: dict[str, Ranks] = {}
        for phrase, ranks in causes:
            if left & ranks:
                phrases[phrase] = phrases.get(phrase, NO_RANKS) | left & ranks
                left &= ~ranks
        return phrases

    @handles
    def on_drain(self, message: Drain) -> None:
        if ranks := message.ranks & self.everything & ~self.drained:
            self.drain(ranks, message.reason, keep_time=False)
        self._host.after_commit(self._host.send, DrainStored(message.ranks))

    @handles
    def on_undrain(self, message: Undrain) -> None:
        self.undrain(message.ranks & self.drained, message.reason)

    @handles
    def get_drains(self, query: GetDrains) -> dict[int, str]:
        drains = self.records.drains
        return {rank: drained.reason for drained, ranks in drains.items() for rank in idset.members(ranks)}

    def drain(self, ranks: Ranks, reason: str, keep_time: bool) -> None:
        now = self._host.now()
        reason = reason[:REASON_LIMIT_CHARS].encode(errors="backslashreplace").decode()
        for rank in idset.members(ranks):
            record = self.records.get(rank)
            timestamp = record.drained.timestamp if keep_time and record.drained else now
            self.records.put(rank, replace(record, drained=Drained(timestamp, reason)))
        self._note("drained", ranks, reason)

    def undrain(self, ranks: Ranks, reason: str) -> None:
        for rank in idset.members(ranks):
            self.records.put(rank, replace(self.records.get(rank), drained=None))
        self._note("undrained", ranks, reason)

    def _note(self, verb: str, ranks: Ranks, reason: str) -> None:
        if ranks:
            self._host.log("info", f"{verb} {self.describe(ranks)}{reason and ': '}{reason}")
            self._changed()

    def describe(self, ranks: Ranks) -> str:
        return f"{self.hosts.encode(ranks)} (rank {idset.from_mask(ranks)})"

    # When to recompute

    @handles
    def on_ready(self, message: ReadyRanksChanged) -> None:
        self._changed()

    @handles
    def on_loaded(self, message: ModuleLoaded) -> None:
        self._out_of_sync = None
        self._changed()

    @handles
    def on_removed(self, message: ModuleRemoved) -> None:
        self._changed()

    @handles
    def on_committed(self, message: Committed) -> None:
        """No scheduler grants what is missing, but alloc-bypass may. A scan at each commit costs too much."""
        if (self.availability().missing_gpus or self._out_of_sync) and not self._recheck_due:
            self._recheck_due = True
            self._host.call_later(RECHECK_S, self._recheck_sync)

    @handles
    def on_free(self, message: Free) -> None:
        if message.grant in self._out_of_sync_grants:
            self._host.defer(self._recheck_sync)

    def _recheck_sync(self) -> None:
        self._recheck_due = False
        before, self._out_of_sync = self._out_of_sync, self._find_out_of_sync()
        if before != self._out_of_sync:
            self._changed()

    def _cluster_changed(self) -> None:
        self._cluster_stale = True
        self._out_of_sync = None
        self._changed()

    def _changed(self) -> None:
        """Say so at once, before a scheduler can act, but work it out once for a batch of changes."""
        self._availability = None
        self._host.send(ResourcesChanged())
        self._host.defer(self.availability)
