"""How much of each node is free at one moment, and which nodes could take a job."""

from collections.abc import Callable, Iterable, Sequence

from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import NO_RANKS, Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.plugins.sched_common.gpu_usage import GpuUsage, count_usable
from fluxlite.plugins.sched_common.node_counters import NodeCounters
from fluxlite.plugins.sched_common.nodes import Amount, least_slots
from fluxlite.plugins.sched_common.pools import PoolUsage

# Pairs of a mask of ranks and a number of slots for each of them. No rank is in two pairs.
Slots = list[tuple[Ranks, int]]


class FreeCounts:
    """Counts of free cores, GPUs and memory, and what is held of pools.

    Which ids a `Group` holds makes no difference here, unless `gpu_usage` stands in for the count of GPUs.
    """

    __slots__ = ("all_cores", "cores", "gpu_usage", "gpus", "memory", "ncores", "pools", "ranks")

    def __init__(
        self,
        ranks: Ranks,
        cores: NodeCounters,
        gpus: NodeCounters,
        memory: NodeCounters,
        all_cores: NodeCounters,
        ncores: int,
        pools: PoolUsage,
        gpu_usage: GpuUsage | None,
    ):
        self.ranks = ranks  # The counts of any other rank mean nothing.
        self.cores = cores
        self.gpus = gpus
        self.memory = memory
        self.all_cores = all_cores  # What is free on an idle node.
        self.ncores = ncores  # Free over all the nodes.
        self.pools = pools
        self.gpu_usage = gpu_usage

    @classmethod
    def of(cls, nodes: Sequence[Group], pools: PoolUsage, gpu_usage: GpuUsage | None) -> "FreeCounts":
        """The counts for nodes that hold no job."""
        amounts = [Amount.of(group) for group in nodes]
        widths = [max([amount[part].bit_length() for amount in amounts], default=0) for part in range(3)]
        cores, gpus, memory = [NodeCounters([NO_RANKS] * width) for width in widths]
        ranks = sum([group.ranks for group in nodes], NO_RANKS)
        free = cls(ranks, cores, gpus, memory, NodeCounters(), 0, pools, gpu_usage)
        free._change(nodes, NodeCounters.add, 1)
        free.all_cores = NodeCounters(cores)
        return free

    def copy(self) -> "FreeCounts":
        cores, gpus, memory = NodeCounters(self.cores), NodeCounters(self.gpus), NodeCounters(self.memory)
        pools, gpu_usage = self.pools.copy(), self.gpu_usage and self.gpu_usage.copy()
        return FreeCounts(self.ranks, cores, gpus, memory, self.all_cores, self.ncores, pools, gpu_usage)

    def take(self, sets: Iterable[ResourceSet]) -> None:
        groups: list[Group] = []
        for resources in sets:
            groups += resources.groups
            if resources.pools:
                self.pools.take(resources.pools)
            if self.gpu_usage and resources.ngpus:
                self.gpu_usage.take(resources.gpu_parts())
        self._change(groups, NodeCounters.subtract, -1)

    def give(self, sets: Iterable[ResourceSet]) -> None:
        groups: list[Group] = []
        for resources in sets:
            groups += resources.groups
            if resources.pools:
                self.pools.give(resources.pools)
            if self.gpu_usage and resources.ngpus:
                self.gpu_usage.give(resources.gpu_parts())
        self._change(groups, NodeCounters.add, 1)

    def _change(
        self, groups: Iterable[Group], change: Callable[[NodeCounters, Ranks, int], None], sign: int
    ) -> None:
        """What lies on the same ranks is summed first, so that many small jobs cost one change."""
        sums: dict[Ranks, list[int]] = {}
        for ranks, cores, gpus, memory in groups:
            if found := sums.get(ranks):
                found[0] += cores.bit_count()
                found[1] += gpus.bit_count()
                found[2] += memory
            else:
                sums[ranks] = [cores.bit_count(), gpus.bit_count(), memory]
        for ranks, (ncores, ngpus, memory) in sums.items():
            if ranks := ranks & self.ranks:
                self.ncores += sign * ncores * ranks.bit_count()
                change(self.cores, ranks, ncores)
                if ngpus and not self.gpu_usage:
                    change(self.gpus, ranks, ngpus)
                if memory:
                    change(self.memory, ranks, memory)

    def take_up_to(self, group: Group) -> None:
        """Like `take`, but a node that has less of something gives all that it has."""
        for counters, amount in zip((self.cores, self.gpus, self.memory), Amount.of(group), strict=True):
            enough = counters.at_least(group.ranks, amount)
            if enough:
                counters.subtract(enough, amount)
            counters[:] = [plane & ~(group.ranks ^ enough) for plane in counters]
        self.ncores = sum(plane.bit_count() << bit for bit, plane in enumerate(self.cores))

    def idle(self, ranks: Ranks) -> Ranks:
        """Those of the ranks that hold no job. Every job has a core on each of its nodes."""
        return self.cores.equal(ranks, self.all_cores)

    def holding(self, ranks: Ranks, shape: Shape, nslots: int) -> Ranks:
        """Those of the ranks that have room for that many slots, but for pools and `gpu_usage`."""
        ncores = nslots * shape.cores_per_slot
        ranks = self.cores.at_least(ranks, ncores)
        if shape.gpus_per_slot and not self.gpu_usage:
            ranks = self.gpus.at_least(ranks, nslots * shape.gpus_per_slot)
        if memory := shape.memory_per_node + ncores * shape.memory_per_core:
            ranks = self.memory.at_least(ranks, memory)
        return ranks


def offers(moments: Sequence[FreeCounts], ranks: Ranks, shape: Shape, exclusive: bool) -> Slots:
    """How many slots each of the ranks can take at all the moments. Empty if the job does not fit."""
    least = shape.nslots // shape.nnodes if shape.nnodes else 1
    for free in moments:
        if exclusive:
            ranks = free.idle(ranks)
        if shape.pools:
            ranks = free.pools.with_room(ranks, shape.pools)
        ranks = free.holding(ranks, shape, least)
        if not ranks or (shape.nnodes > 1 and ranks.bit_count() < shape.nnodes):
            return []
    usable = None
    if shape.gpus_per_slot and moments[0].gpu_usage:
        usable = count_usable(gpu_usages(moments), ranks, shape)
        ranks = usable.at_least(ranks, least * shape.gpus_per_slot)
        if ranks.bit_count() < (shape.nnodes or 1):
            return []
    if shape.nnodes or shape.nslots == 1:
        return [(ranks, least)]

    # Bisect the number of slots, for all the nodes at once.
    found = []
    unsettled = [(ranks, 1, min(shape.nslots, (1 << len(moments[0].cores)) // shape.cores_per_slot))]
    while unsettled:
        ranks, low, high = unsettled.pop()
        if low == high:
            found.append((ranks, low))
            continue
        middle = (low + high + 1) // 2
        enough = ranks if usable is None else usable.at_least(ranks, middle * shape.gpus_per_slot)
        for free in moments:
            enough = free.holding(enough, shape, middle)
        if enough:
            unsettled.append((enough, middle, high))
        if enough != ranks:
            unsettled.append((ranks ^ enough, low, middle - 1))
    return found if total(found) >= shape.nslots else []


def gpu_usages(moments: Sequence[FreeCounts]) -> list[GpuUsage]:
    """Empty while GPUs are only counted."""
    return [free.gpu_usage for free in moments if free.gpu_usage]


def on_shared_gpus(moments: Sequence[FreeCounts], offered: Slots, shape: Shape) -> Slots:
    """Those of the slots offered that need no GPU which is whole so far, if they are enough. Else all."""
    ranks = sum([ranks for ranks, _ in offered], NO_RANKS)
    usable = count_usable(gpu_usages(moments), ranks, shape, only_shared=True)
    packed = [
        (alike, min(each, most))
        for ranks, each in offered
        for alike, most in usable.split(ranks)
        if most >= least_slots(shape)
    ]
    return packed if total(packed) >= shape.nslots else offered


def total(slots: Slots) -> int:
    return sum([ranks.bit_count() * each for ranks, each in slots])


def are_among(slots: Slots, offered: Slots) -> bool:
    return all(
        ranks == sum([ranks & some for some, most in offered if most >= each], NO_RANKS)
        for ranks, each in slots
    )


def within(slots: Slots, mask: Ranks) -> Slots:
    return [(common, each) for ranks, each in slots if (common := ranks & mask)]
