"""The resource graph: what is free in the cluster, on each node, and in each of its sockets.

A rack is a mask of ranks, so its totals are those of `FreeCounts` under that mask. Below the node, ids are
kept only where a node is shared: taking or returning whole nodes never loops over them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from fluxlite.formats import idset
from fluxlite.formats.amounts import WHOLE_GPU
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import ALL_RANKS, NO_RANKS, RANK_0, Ranks
from fluxlite.formats.resource_set import GpuShare, Group, ResourceSet
from fluxlite.messages.resource import Cluster, Pool
from fluxlite.plugins.sched_common.free_counts import FreeCounts, Slots, gpu_usages, within
from fluxlite.plugins.sched_common.gpu_usage import GpuUsage, fit, rooms
from fluxlite.plugins.sched_common.gpus import Room, pack
from fluxlite.plugins.sched_common.nodes import Amount, least_slots, need, whole
from fluxlite.plugins.sched_common.pools import PoolUsage

Sockets = tuple[tuple[int, int], ...]  # The cores and the GPUs of each.
Slot = tuple[int, int]  # How many cores and GPUs.

REMEMBERED_SLOTS = 32


class Graph:
    def __init__(
        self,
        cluster: Cluster,
        nodes: Sequence[Group],
        held: Iterable[ResourceSet],
        pools: Mapping[str, Pool],
        tell_gpus_apart: bool = False,
    ) -> None:
        self.cluster = cluster
        self.nodes = nodes
        gpu_usage = GpuUsage.of(nodes, cluster.kinds) if tell_gpus_apart else None
        self.free = FreeCounts.of(nodes, PoolUsage(pools), gpu_usage)
        self.racked = NO_RANKS  # The ranks that are in any rack.
        self.most_in_rack = max([rack.bit_count() for rack in cluster.racks.values()], default=0)
        self.rack_of = [NO_RANKS] * len(cluster.hosts)  # By rank: its rack, if any.
        self._sockets: list[Sockets] = [()] * len(cluster.hosts)
        self._free_cores = [0] * len(cluster.hosts)
        self._free_gpus = [0] * len(cluster.hosts)  # Those of which nobody has even a share.
        self._whole: dict[int, Ranks] = {}  # The ranks on which these cores are all that there are.
        self._has_sockets = any(len(kind.sockets) > 1 for kind in cluster.kinds)
        self._unsplit: dict[
            Slot, dict[int, Ranks]
        ] = {}  # The ranks that can take so many such slots unsplit.
        self._stale: dict[Slot, Ranks] = {}  # The ranks that have changed since.
        for rack in cluster.racks.values():
            self.racked |= rack
            for run in idset.runs(rack):
                self.rack_of[run.start : run.stop] = [rack] * len(run)
        for kind in cluster.kinds:
            for run in idset.runs(kind.ranks):
                self._sockets[run.start : run.stop] = [kind.sockets] * len(run)
        for group in nodes:
            self._whole[group.cores] = self._whole.get(group.cores, NO_RANKS) | group.ranks
            for run in idset.runs(group.ranks):
                self._free_cores[run.start : run.stop] = [group.cores] * len(run)
                self._free_gpus[run.start : run.stop] = [group.gpus] * len(run)

        self._all_gpus = list(self._free_gpus) if gpu_usage else []

        # A node that lacks something held on it is left out of the counts, and so takes no work (I5).
        known = self.free.ranks
        for resources in held:
            available = self._all_gpus if resources.gpu_shares else self._free_gpus
            for group in resources.groups:
                self.free.ranks &= ~group.ranks | self._able_to_give(group, available)
            self.take([resources])
        self.out_of_sync = known ^ self.free.ranks

    def _able_to_give(self, group: Group, gpus: list[int]) -> Ranks:
        ranks = self.free.cores.at_least(group.ranks & self.free.ranks, group.cores.bit_count())
        ranks = self.free.memory.at_least(ranks, group.memory)
        for rank in _each(ranks):
            if group.cores & ~self._free_cores[rank] or group.gpus & ~gpus[rank]:
                ranks ^= RANK_0 << rank
        return ranks

    def take(self, sets: Sequence[ResourceSet]) -> None:
        self.free.take(sets)
        self._flip(sets)

    def give(self, sets: Sequence[ResourceSet]) -> None:
        self.free.give(sets)
        self._flip(sets)

    def _flip(self, sets: Sequence[ResourceSet]) -> None:
        """Mark free ids as taken, or taken ones as free. Many small jobs on one node cost one change."""
        usage, whole = self.free.gpu_usage, self._whole
        ids: dict[Ranks, tuple[int, int]] = {}
        for resources in sets:
            for ranks, cores, gpus, _ in resources.groups:
                if cores in whole:
                    ranks &= ~whole[cores]
                other_cores, other_gpus = ids.get(ranks, (0, 0))
                ids[ranks] = cores | other_cores, gpus | other_gpus
        for ranks, (cores, gpus) in ids.items():
            ranks &= self.free.ranks
            for rank in _each(ranks):
                self._free_cores[rank] ^= cores
                if usage and gpus:
                    self._free_gpus[rank] = usage.untouched(rank, self._all_gpus[rank])
                else:
                    self._free_gpus[rank] ^= gpus
            for slot in self._stale:
                self._stale[slot] |= ranks

    def unsplit(self, offered: Slots, shape: Shape) -> Slots:
        """Those of the slots offered that would each lie within a socket."""
        slot = shape.cores_per_slot, shape.gpus_per_slot
        if slot == (1, 0) or not self._has_sockets or shape.gpu_share:
            return offered
        counts = self._count_unsplit(slot, sum([ranks for ranks, _ in offered], NO_RANKS))
        return [
            (ranks, min(each, most))
            for most, alike in counts.items()
            if most >= least_slots(shape)
            for ranks, each in within(offered, alike)
        ]

    def _count_unsplit(self, slot: Slot, ranks: Ranks) -> dict[int, Ranks]:
        """Look again at only those of the ranks that have changed since such a slot was last asked for."""
        if slot not in self._unsplit:
            if len(self._unsplit) == REMEMBERED_SLOTS:
                self._unsplit, self._stale = {}, {}
            self._unsplit[slot], self._stale[slot] = {}, ALL_RANKS
        counts, stale = self._unsplit[slot], self._stale[slot] & ranks
        self._stale[slot] ^= stale
        for most in counts:
            counts[most] &= ~stale
        idle = self.free.idle(stale)
        alike = [idle & nodes.ranks for nodes in self.nodes] if idle else []
        for some in [*filter(None, alike), *[RANK_0 << rank for rank in _each(stale ^ idle)]]:
            most = self._unsplit_on(some.bit_length() - 1, slot)
            counts[most] = counts.get(most, NO_RANKS) | some
        return counts

    def _unsplit_on(self, rank: int, slot: Slot) -> int:
        ncores, ngpus = slot
        most = 0
        for cores, gpus in self._sockets[rank]:
            here = (cores & self._free_cores[rank]).bit_count() // ncores
            most += min(here, (gpus & self._free_gpus[rank]).bit_count() // ngpus) if ngpus else here
        return most

    def whole_nodes(self, slots: Slots, shape: Shape) -> tuple[Group, ...]:
        chosen = sum([ranks for ranks, _ in slots], NO_RANKS)
        ranks_by_share: dict[tuple[int, ...], Ranks] = {}
        for nodes in self.nodes:
            if ranks := nodes.ranks & chosen:
                share = whole(nodes, ranks, shape)[1:]
                ranks_by_share[share] = ranks_by_share.get(share, NO_RANKS) | ranks
        return _groups(ranks_by_share)

    def shares(self, slots: Slots, shape: Shape, high: bool) -> tuple[Group, ...]:
        """Pick the cores and GPUs for slots that there is room for now."""
        slot = shape.cores_per_slot, shape.gpus_per_slot
        ranks_by_share: dict[tuple[int, ...], Ranks] = {}
        for ranks, nslots in slots:
            memory = need(shape, nslots).memory
            for rank in _each(ranks):
                free_ids = self._free_cores[rank], self._free_gpus[rank]
                share = *_pick(self._sockets[rank], *free_ids, slot, nslots, high), memory
                ranks_by_share[share] = ranks_by_share.get(share, NO_RANKS) | RANK_0 << rank
        return _groups(ranks_by_share)

    def choose_gpus(
        self, moments: Sequence[GpuUsage], slots: Slots, shape: Shape, high: bool
    ) -> list[GpuShare]:
        """For slots that there is room for at all the moments, when GPUs are told apart."""
        chosen: dict[tuple[int, int], Ranks] = {}
        for ranks, nslots in slots:
            for alike, room in rooms(moments, ranks, shape):
                for rank in _each(alike):
                    for share in self._choose_on(rank, room, shape, nslots, high).items():
                        chosen[share] = chosen.get(share, NO_RANKS) | RANK_0 << rank
        return [GpuShare(ranks, *share) for share, ranks in sorted(chosen.items())]

    def _choose_on(self, rank: int, room: Room, shape: Shape, nslots: int, high: bool) -> dict[int, int]:
        if shape.gpu_share:
            return pack(dict(sorted(room.items(), reverse=high)), shape, nslots)
        slot, gpus = (shape.cores_per_slot, shape.gpus_per_slot), sum([1 << gpu for gpu in room])
        _, picked = _pick(self._sockets[rank], self._free_cores[rank], gpus, slot, nslots, high)
        return dict.fromkeys(idset.members(picked), WHOLE_GPU)

    def would_hold(
        self,
        moments: Sequence[FreeCounts],
        slots: Slots,
        shape: Shape,
        exclusive: bool,
        high: bool,
        gpus: Sequence[GpuShare] = (),
    ) -> ResourceSet:
        """What to count as taken for a job that starts later. Which cores it gets is settled then.

        The slots must fit at all the moments. The job keeps the `gpus` that it was to have, if they still do.
        """
        if exclusive:
            groups, gpus = self.whole_nodes(slots, shape), ()
        else:
            groups = tuple([any_ids(ranks, need(shape, nslots)) for ranks, nslots in slots])
            usages = gpu_usages(moments) if shape.gpus_per_slot else ()
            if usages and not (gpus and fit(usages, gpus)):
                gpus = self.choose_gpus(usages, slots, shape, high)
        ranks = sum([ranks for ranks, _ in slots], NO_RANKS)
        units = self.free.pools.units(shape, ranks) if shape.pools else ()
        return ResourceSet(groups, pools=units, gpu_shares=tuple(gpus))

    def beside_gpus(
        self, slots: Slots, shape: Shape, chosen: Iterable[GpuShare], high: bool
    ) -> tuple[Group, ...]:
        """Like `shares`, for slots whose GPUs are chosen already."""
        on_rank: dict[int, dict[int, int]] = {}
        for ranks, gpu, thousandths in chosen:
            for rank in _each(ranks):
                on_rank.setdefault(rank, {})[gpu] = thousandths
        slot = shape.cores_per_slot, shape.gpus_per_slot
        ranks_by_share: dict[tuple[int, ...], Ranks] = {}
        for ranks, nslots in slots:
            for rank in _each(ranks):
                sockets, left, gpus = self._sockets[rank], self._free_cores[rank], on_rank[rank]
                mask = sum([1 << gpu for gpu in gpus])
                if shape.gpu_share:
                    for gpu, thousandths in gpus.items():
                        ncores = thousandths // shape.gpu_share * shape.cores_per_slot
                        left ^= _pick(sockets, left, 1 << gpu, (ncores, 1), 1, high)[0]
                else:
                    left ^= _pick(sockets, left, mask, slot, nslots, high)[0]
                share = self._free_cores[rank] ^ left, mask, need(shape, nslots).memory
                ranks_by_share[share] = ranks_by_share.get(share, NO_RANKS) | RANK_0 << rank
        return _groups(ranks_by_share)

    def whole_gpus(self, rank: int) -> int:
        """How many a node that has a free core has, of which nobody holds anything."""
        return self._free_gpus[rank].bit_count()

    def series(self, rank: int, shape: Shape, high: bool) -> Iterator[Group]:
        """The shares of as many one-node jobs of a shape as there is room for on a node."""
        ranks, sockets = RANK_0 << rank, self._sockets[rank]
        cores, gpus = self._free_cores[rank], self._free_gpus[rank]
        ncores, ngpus, memory = need(shape, shape.nslots)
        njobs = cores.bit_count() // ncores
        if ngpus:
            njobs = min(njobs, gpus.bit_count() // ngpus)
        if memory:
            njobs = min(njobs, self.free.memory.of(rank) // memory)
        slot = shape.cores_per_slot, shape.gpus_per_slot
        if njobs > 1:  # Whether to split a slot or to go elsewhere is for the match policy to say.
            njobs = min(njobs, self._unsplit_on(rank, slot) // shape.nslots or 1)
        for _ in range(njobs):
            its_cores, its_gpus = _pick(sockets, cores, gpus, slot, shape.nslots, high)
            yield Group(ranks, its_cores, its_gpus, memory)
            cores, gpus = cores ^ its_cores, gpus ^ its_gpus


def any_ids(ranks: Ranks, amount: Amount) -> Group:
    """For counting alone."""
    return Group(ranks, (1 << amount.cores) - 1, (1 << amount.gpus) - 1, amount.memory)


def _groups(ranks_by_share: dict[tuple[int, ...], Ranks]) -> tuple[Group, ...]:
    groups = [Group(ranks, *share) for share, ranks in ranks_by_share.items()]
    if len(groups) > 1:
        groups.sort(key=lambda group: group.ranks & -group.ranks)
    return tuple(groups)


def _each(ranks: Ranks) -> Iterable[int]:
    if not ranks:
        return ()
    top = ranks.bit_length() - 1
    return (top,) if ranks == RANK_0 << top else idset.members(ranks)


@lru_cache(maxsize=4096)
def _pick(sockets: Sockets, cores: int, gpus: int, slot: Slot, nslots: int, high: bool) -> tuple[int, int]:
    """Choose among a node's free cores and GPUs, slot by slot."""
    ncores, ngpus = slot
    free_cores, free_gpus = cores, gpus

    def preference(socket: tuple[int, int]) -> tuple[int, ...]:
        """Best is a socket with all of the slot's GPUs, then all of its cores, then the right ids."""
        its_cores, its_gpus = socket[0] & free_cores, socket[1] & free_gpus
        first = its_cores.bit_length() if high else -(its_cores & -its_cores).bit_length()
        return min(its_gpus.bit_count(), ngpus), min(its_cores.bit_count(), ncores), first

    for _ in range(nslots):
        cores_wanted, gpus_wanted = ncores, ngpus
        for its_cores, its_gpus in sorted(sockets, key=preference, reverse=True):
            some_cores = _outermost(its_cores & free_cores, cores_wanted, high)
            some_gpus = _outermost(its_gpus & free_gpus, gpus_wanted, high)
            free_cores, cores_wanted = free_cores ^ some_cores, cores_wanted - some_cores.bit_count()
            free_gpus, gpus_wanted = free_gpus ^ some_gpus, gpus_wanted - some_gpus.bit_count()
    return cores ^ free_cores, gpus ^ free_gpus


def _outermost(ids: int, count: int, high: bool) -> int:
    """Up to `count` of the highest or the lowest ids."""
    left = ids
    for _ in range(min(count, ids.bit_count())):
        left ^= 1 << left.bit_length() - 1 if high else left & -left
    return ids ^ left
