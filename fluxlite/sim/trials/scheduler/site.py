"""All that a scheduler has been told, and how much of a job fits beside a given load."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from math import inf, nextafter
from typing import NamedTuple

from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.resource import Pool
from fluxlite.messages.sched import Alloc, Holding
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.checks.scheduling import place_in_line

GIB = 1 << 30
INSTANCE = -1  # In place of a rank, for a pool of the whole instance.
FAST = '{"properties":["fast"]}'
GPU_KINDS = (
    ("NVIDIA A100-SXM4", 40 * GIB),
    ("NVIDIA A100-SXM4 MIG 1g.5gb", 5 * GIB),
    ("Tesla T4", 16 * GIB),
)
NAMED = {"": (0, 1, 2), "a100": (0,), "1g.5gb": (1,), "mig": (1,), "Tesla_t4": (2,)}  # Which of those.

# What is in use, by rank and by "cores", "memory", "GPUs", a GPU's id (in thousandths) or a pool's name.
Load = dict[tuple[int, str | int], int]
Slots = dict[int, int]  # By rank.


@cache
def ids(mask: int | Ranks) -> tuple[int, ...]:
    return tuple(id for id in range(mask.bit_length()) if mask >> id & 1)


def mask(members: Iterable[int]) -> int:
    return sum(1 << id for id in members)


def end_of(request: Alloc, start: float) -> float:
    """A job that is planned for after its reservation has ended still takes an instant."""
    return max(min(start + (request.duration or inf), request.terms.ends_by), nextafter(start, inf))


def add(load: Load, more: Load) -> Load:
    for key, amount in more.items():
        load[key] = load.get(key, 0) + amount
    return load


def load_of(resources: ResourceSet) -> Load:
    load: Load = {}
    for ranks, cores, gpus, memory in resources.groups:
        for rank in ids(ranks):
            load[rank, "cores"], load[rank, "memory"] = cores.bit_count(), memory
            if gpus:
                load[rank, "GPUs"] = gpus.bit_count()
                load.update({(rank, gpu): WHOLE for gpu in ids(gpus)})
    for ranks, gpu, thousandths in resources.gpu_shares:
        load.update({(rank, gpu): thousandths for rank in ids(ranks)})
    for pool, amount, _, ranks in resources.pools:
        load.update({(rank, pool): amount for rank in ids(ranks) or [INSTANCE]})
    return load


class Node(NamedTuple):
    rank: int
    sockets: tuple[tuple[int, int], ...]  # Masks of cores and GPUs.
    cores: int  # How many.
    gpus: dict[int, int]  # The kind of each, by id.
    memory: int


class Policy(NamedTuple):
    name: str
    depth: int
    planned: int


class Match(NamedTuple):
    way: str = "first"  # "first", "fill", "spread" or "site".
    high: bool = False
    exclusive: bool = False


class Bounds(NamedTuple):
    """The product's, as they are in a trial. `moves.py` says which is which."""

    jobs_at_once: int
    page_keys: int
    few: int
    batch: int
    claims: int
    contenders: int
    forecast: int
    planned_aside: int
    horizon_s: int


@dataclass
class Site:
    whole: list[Node]  # As they are when no GPU is missing.
    now: float
    bounds: Bounds
    nodes: list[Node] = field(default_factory=list)
    unknown: int = 0  # These three are masks of ranks.
    fast: int = 0
    up: int = 0
    racks: dict[str, int] = field(default_factory=dict)
    troubles: dict[str, int] | None = field(default_factory=dict)  # None with no resource module.
    pools: dict[str, Pool] = field(default_factory=dict)
    reservations: list[Reservation] = field(default_factory=list)
    is_simple: bool = False
    match: Match = field(default_factory=Match)
    policies: dict[str, Policy] = field(default_factory=dict)  # By queue.
    fast_queue: str | None = None
    may_preempt: bool = False
    grace_s: float = 0.0
    tells_gpus_apart: bool = False
    waiting: dict[int, Alloc] = field(default_factory=dict)
    holdings: dict[int, Holding] = field(default_factory=dict)  # By job.
    loads: dict[int, Load] = field(default_factory=dict)  # Of those.
    _possible: dict[object, bool] = field(default_factory=dict)

    def changed(self) -> None:
        """Call this when the nodes, the pools or the queues have."""
        self._possible.clear()

    def load(self, but: Iterable[int] = ()) -> Load:
        total: Load = {}
        for job in self.loads.keys() - but:
            add(total, self.loads[job])
        return total

    def line(self) -> list[Alloc]:
        return sorted(self.waiting.values(), key=place_in_line)

    def is_exclusive(self, shape: Shape) -> bool:
        return shape.exclusive or self.match.exclusive

    def eligible(self, constraint: str, queue: str) -> int:
        """A constraint is `FAST`, or has the ranks of a reservation."""
        ranks = self.fast if queue == self.fast_queue else (1 << len(self.whole)) - 1
        if constraint == FAST:
            return ranks & self.fast
        return ranks & mask(int(digit) for digit in constraint if digit.isdigit()) if constraint else ranks

    def usable(self, request: Alloc) -> int:
        return self.up & self.eligible(request.shape.constraint, request.queue)

    def in_the_way(self, request: Alloc, start: float, delay_s: float = 0.0) -> list[Reservation]:
        if request.terms.reservation:
            return []
        end = start + delay_s + (request.duration or inf)
        return [each for each in self.reservations if each.start < end and start < each.end]

    def unreserved(self, request: Alloc, start: float, delay_s: float = 0.0) -> int:
        ranks = self.usable(request)
        for each in self.in_the_way(request, start, delay_s) if self.reservations else ():
            ranks &= ~int(each.ranks)
        return ranks

    def total(self, pool: str, rank: int) -> tuple[int, int]:
        """Where a pool is counted, and how much it has there."""
        if (known := self.pools.get(pool)) is None:
            return INSTANCE, 0
        if known.total is not None:
            return INSTANCE, known.total
        return rank, sum(total for ranks, total in known.on_nodes if ranks >> rank & 1)

    def with_units(self, wanted: Iterable[tuple[str, int]], ranks: int, load: Load) -> int:
        for pool, amount in wanted:
            for rank in ids(ranks):
                where, total = self.total(pool, rank)
                if load.get((where, pool), 0) + amount > total:
                    ranks &= ~(1 << rank)
        return ranks

    def gpu_room(self, node: Node, shape: Shape, load: Load) -> dict[int, int]:
        """The thousandths that are free of each GPU on which the job could have a slot."""
        return {
            gpu: free
            for gpu, kind in node.gpus.items()
            if kind in NAMED[shape.gpu_model] and GPU_KINDS[kind][1] >= shape.gpu_memory
            if (free := WHOLE - load.get((node.rank, gpu), 0)) >= (shape.gpu_share or WHOLE)
        }

    def slots_on(self, node: Node, shape: Shape, load: Load) -> int:
        """Pools apart."""
        used = load.get((node.rank, "cores"), 0)
        slots = min((node.cores - used) // shape.cores_per_slot, shape.nslots)
        if slots <= 0 or (used and self.is_exclusive(shape)):
            return 0
        if shape.gpus_per_slot:
            if self.tells_gpus_apart or not load:
                each = shape.gpu_share or WHOLE
                gpus = sum(free // each for free in self.gpu_room(node, shape, load).values())
            else:
                gpus = len(node.gpus) - load.get((node.rank, "GPUs"), 0)
            slots = min(slots, gpus // shape.gpus_per_slot)
        if shape.memory_per_node or shape.memory_per_core:
            left = node.memory - load.get((node.rank, "memory"), 0) - shape.memory_per_node
            while slots > 0 and slots * shape.cores_per_slot * shape.memory_per_core > left:
                slots -= 1
        least = least_slots(shape)
        return 0 if slots < least else least if shape.nnodes else slots

    def room(self, shape: Shape, ranks: int, load: Load, nodes: list[Node] | None = None) -> Slots:
        """How many slots each of the ranks could take. Empty if they are too few in all."""
        if shape.pools:
            ranks = self.with_units(shape.pools, ranks, load)
        found = {
            node.rank: slots
            for node in nodes or self.nodes
            if ranks >> node.rank & 1 and (slots := self.slots_on(node, shape, load))
        }
        return found if sum(found.values()) >= shape.nslots else {}

    def is_possible(self, request: Alloc, start: float | None = None) -> bool:
        """Whether it would start on idle nodes: at that time, or as if there were no reservation."""
        key = request.shape, self.usable(request) if start is None else self.unreserved(request, start)
        if key not in self._possible:
            self._possible[key] = bool(self.room(*key, {}))
        return self._possible[key]


def least_slots(shape: Shape) -> int:
    return shape.nslots // shape.nnodes if shape.nnodes else 1
