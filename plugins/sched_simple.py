"""sched-simple: first come, first served, on the lowest ranks and cores that are free."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.formats import idset
from fluxlite.formats.amounts import WHOLE_GPU
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import NO_RANKS, RANK_0, Ranks
from fluxlite.formats.resource_set import GpuShare, Group, Units
from fluxlite.messages.sched import Alloc, Holding, WhyWaiting
from fluxlite.plugins.sched_common.gpus import Room, in_use, pack, slots_in_room, suitable
from fluxlite.plugins.sched_common.nodes import Amount, need, slots_in, whole
from fluxlite.plugins.sched_common.pools import PoolUsage
from fluxlite.plugins.sched_common.reasons import Reasons, sentences
from fluxlite.plugins.sched_common.scheduler import Scheduler


class Placement(NamedTuple):
    groups: tuple[Group, ...]
    gpu_shares: tuple[GpuShare, ...]


class NodeUsage:
    """One rank, and what each grant holds of it."""

    def __init__(self, has: Group) -> None:
        self.has = has
        self.held: dict[int, Group] = {}
        self.shares: dict[int, dict[int, int]] = {}  # For the grants that have any: thousandths, by GPU.

    def free(self) -> Group:
        ranks, cores, gpus, memory = self.has
        for group in self.held.values():
            cores, gpus, memory = cores & ~group.cores, gpus & ~group.gpus, memory - group.memory
        return Group(ranks, cores, gpus, max(memory, 0))

    def room(self, among: int) -> Room:
        room = dict.fromkeys(idset.members(among), WHOLE_GPU)
        for grant, group in self.held.items():
            for gpu in idset.members(group.gpus & among):
                room[gpu] = max(room[gpu] - self.shares.get(grant, {}).get(gpu, WHOLE_GPU), 0)
        return room


class SchedSimple(Scheduler):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._by_rank: dict[int, NodeUsage] = {}
        self._pool_usage = PoolUsage(self.pools)

    def schedule(self) -> None:
        heads: dict[str, Alloc] = {}  # The first job of each line that cannot start. None passes it.
        kept: list[Units] = []  # What those need of the instance's pools, which other queues must leave.
        while request := self.next_request(closed=heads):
            if self.start_on(request, self.usable(request)):
                continue
            if self.preemption and self.preemption.consider(request, self.up, heads.values()):
                break
            heads[request.line] = request
            kept += (units := self._pool_usage.units(request.shape, NO_RANKS))
            self._pool_usage.take(units)
        self._pool_usage.give(kept)
        for request in heads.values():
            self.backlog.add(request)

    def start_on(self, request: Alloc, ranks: Ranks) -> bool:
        if placed := self.place(request.shape, idset.members(ranks)):
            self.take(self.grant(request, placed.groups, self.host.now(), placed.gpu_shares))
        return placed is not None

    def usable(self, request: Alloc) -> Ranks:
        ranks = self.up & self.catalog.eligible(request.shape.constraint, request.queue)
        return ranks & self.open_to(request) if self.is_restricted else ranks

    def free_for(self, shape: Shape, rank: int) -> Group | None:
        node = self._by_rank.get(rank)
        if node is None or (shape.exclusive and node.held):
            return None
        if shape.pools and not self._pool_usage.with_room(RANK_0 << rank, shape.pools):
            return None
        return node.free()

    def room_for(self, shape: Shape, rank: int) -> Room | None:
        """What a job could have of each GPU of a node. None if any whole GPU will do."""
        if not shape.tells_gpus_apart:
            return None
        node = self._by_rank[rank]
        [nodes] = suitable([node.has._replace(ranks=RANK_0 << rank)], self.catalog.cluster.kinds, shape)
        return node.room(nodes.gpus)

    def place(self, shape: Shape, ranks: Iterable[int]) -> Placement | None:
        """Fill these ranks in their order. Shares go to GPUs that are shared already, if those will do."""
        if shape.gpu_share and (placed := self._fill(shape, ranks := list(ranks), only_shared=True)):
            return placed
        return self._fill(shape, ranks, only_shared=False)

    def _fill(self, shape: Shape, ranks: Iterable[int], only_shared: bool) -> Placement | None:
        wanted = shape.nslots
        ranks_by_share: dict[tuple[int, ...], Ranks] = {}
        gpu_shares: dict[tuple[int, int], Ranks] = {}
        for rank in ranks:
            if (free := self.free_for(shape, rank)) is None:
                continue
            room = self.room_for(shape, rank) if shape.gpus_per_slot else None
            if room and only_shared:
                room = in_use(room)
            gpu_slots = None if room is None else slots_in_room(room, shape)
            if not (nslots := min(wanted, slots_in(Amount.of(free), shape, gpu_slots))):
                continue
            cores, gpus, memory = need(shape, nslots)
            if shape.exclusive:
                share = whole(free, NO_RANKS, shape)[1:]
            elif room is None:
                share = _lowest(free.cores, cores), _lowest(free.gpus, gpus), memory
            else:
                packed = pack(room, shape, nslots)
                share = _lowest(free.cores, cores), sum(1 << gpu for gpu in packed), memory
                for each in packed.items() if shape.gpu_share else ():
                    gpu_shares[each] = gpu_shares.get(each, NO_RANKS) | RANK_0 << rank
            ranks_by_share[share] = ranks_by_share.get(share, NO_RANKS) | RANK_0 << rank
            wanted -= nslots
            if not wanted:
                return Placement(
                    tuple(Group(alike, *share) for share, alike in ranks_by_share.items()),
                    tuple([GpuShare(alike, *each) for each, alike in sorted(gpu_shares.items())]),
                )
        return None

    def recount(self) -> None:
        self._by_rank = {
            rank: NodeUsage(group) for group in self.nodes for rank in idset.members(group.ranks)
        }
        self._pool_usage = PoolUsage(self.pools)
        for holding in self.holdings.values():
            self.take(holding)

    def amend(self, old: Holding, new: Holding | None) -> None:
        freed = old.resources.freed_by_keeping(new.resources.ranks) if new else old.resources
        self._pool_usage.give(freed.pools)
        for rank in idset.members(freed.ranks):
            if node := self._by_rank.get(rank):
                node.held.pop(old.grant, None)
                node.shares.pop(old.grant, None)

    def take(self, holding: Holding) -> None:
        for group in holding.resources.groups:
            for rank in idset.members(group.ranks):
                if node := self._by_rank.get(rank):
                    node.held[holding.grant] = group
        for ranks, gpu, thousandths in holding.resources.gpu_shares:
            for rank in idset.members(ranks):
                if node := self._by_rank.get(rank):
                    node.shares.setdefault(holding.grant, {})[gpu] = thousandths
        self._pool_usage.take(holding.resources.pools)

    @handles
    def why(self, query: WhyWaiting) -> str:
        request = self.waiting(query.job)
        if request is None:
            return ""
        reasons = Reasons(self, request, request.shape.exclusive)
        ahead, more = self.backlog.ahead_of(request)
        return reasons.not_in_line() or sentences(
            reasons.shortage(),
            reasons.behind(ahead, ", and sched-simple lets no job pass another", more),
            reasons.behind_for_pools(self.backlog.requests.values()),
            reasons.out_of_service(),
        )


def _lowest(ids: int, count: int) -> int:
    return sum(1 << id for id in islice(idset.members(ids), count))
