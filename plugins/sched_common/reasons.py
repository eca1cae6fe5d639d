"""The sentences of `fluxlite why` that hold under any scheduler."""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import nsmallest
from itertools import islice
from math import ceil, floor, inf

from fluxlite.formats import idset, jobid
from fluxlite.formats.amounts import WHOLE_GPU, encode_count, encode_share
from fluxlite.formats.rank_mask import ALL_RANKS, NO_RANKS, Ranks
from fluxlite.formats.text import printable
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.resource import WhyDown
from fluxlite.messages.sched import Alloc, Holding
from fluxlite.plugins.sched_common.backlog import order
from fluxlite.plugins.sched_common.catalog import gpu_options
from fluxlite.plugins.sched_common.gpus import slots_in_room, suitable
from fluxlite.plugins.sched_common.nodes import Amount, counted, least_slots, listed, need, slots_in, slots_on
from fluxlite.plugins.sched_common.pools import PoolUsage
from fluxlite.plugins.sched_common.scheduler import Scheduler

MOST_NAMED = 3
_NOUNS = ("cores", "GPUs", "memory")
_CORES, _GPUS = 0, 1


class Reasons:
    """Each method gives a sentence about one waiting job, or '' if it has nothing to say."""

    def __init__(self, scheduler: Scheduler, request: Alloc, exclusive: bool) -> None:
        self._scheduler = scheduler
        self._request = request
        self._shape = shape = request.shape
        self._exclusive = exclusive
        catalog = scheduler.catalog
        self._eligible = catalog.eligible(shape.constraint, request.queue)
        all_nodes = suitable(catalog.nodes, catalog.cluster.kinds, shape)
        big_enough = sum([nodes.ranks for nodes in all_nodes if slots_in(Amount.of(nodes), shape)], NO_RANKS)
        self._nodes = suitable(scheduler.nodes, catalog.cluster.kinds, shape)
        self._useful = self._eligible & (big_enough | catalog.cluster.unknown)
        in_the_way = scheduler.reserved.in_the_way(request, scheduler.host.now())
        self._reservations = [each for each in in_the_way if each.ranks & self._useful]

    def not_in_line(self) -> str:
        """That it is set aside, or has left the queue because it has preempted others."""
        return self._impossible() or self._preempting() or self._reserved_out()

    def _preempting(self) -> str:
        preemption = self._scheduler.preemption
        if preemption is None or (claim := preemption.claims.get(self._request.job)) is None:
            return ""
        if not claim.victims:
            return "It starts when the jobs that are being preempted have freed their resources."
        names = self._names([self._scheduler.holdings[grant] for grant in claim.victims], ALL_RANKS)
        return f"It has preempted {names}, and starts once that has freed the resources."

    def _reserved_out(self) -> str:
        scheduler, request, now = self._scheduler, self._request, self._scheduler.host.now()
        taken = NO_RANKS
        for each in self._reservations:
            taken |= each.ranks
            if not scheduler.could_start(self._shape, request.queue, ~taken):
                text = f"It needs {self._needs()}, but {self._reserved(each)}. Other jobs may pass it."
                if each.start > now:
                    text += f" With a time limit under {roughly(each.start - now, floor)} it could run first."
                return text
        return ""

    def _reserved(self, each: Reservation) -> str:
        now = self._scheduler.host.now()
        hosts = self._scheduler.catalog.cluster.hosts.encode(each.ranks & self._useful)
        if each.start <= now:
            return f"reservation {each.name} has {hosts} for another {roughly(each.end - now, ceil)}"
        span = f"in {roughly(each.start - now, floor)}, for {roughly(each.end - each.start, ceil)}"
        return f"reservation {each.name} takes {hosts} {span}"

    def _impossible(self) -> str:
        """That the nodes that are up would not do even if they were idle."""
        if self._scheduler.could_start(self._shape, self._request.queue):
            return ""
        if too_small := self._small_pool():
            return too_small
        troubles = self._troubles()
        advice = "it can start when enough of that is put right"
        if drained := sum(
            [ranks for phrase, ranks in troubles.items() if phrase.startswith("drained")], NO_RANKS
        ):
            advice = f"`fluxlite resource undrain {idset.from_mask(drained)}` would end the drain"
        state = self._describe(troubles) or "no node can give that"
        return f"It needs {self._needs()}, but {state}. It holds up no other job, and {advice}."

    def out_of_service(self) -> str:
        """That there would be more room for it, but for some nodes."""
        states = [self._describe(self._troubles()), *map(self._reserved, self._reservations[:MOST_NAMED])]
        preemption = self._scheduler.preemption
        if preemption and self._useful & preemption.kept_from(self._request):
            jobs = [jobid.f58(job) for job in islice(preemption.claims, MOST_NAMED)]
            states.append(f"room is kept for {some_of(jobs, len(preemption.claims))} after a preemption")
        return f"It could use more nodes, but {'; '.join(filter(None, states))}." if any(states) else ""

    def shortage(self, planned: Ranks = ALL_RANKS) -> str:
        """What is short now, and who holds it. Those on the `planned` ranks are named first."""
        return " ".join(filter(None, [self._short_of_pools(), self._short_on_nodes(planned)]))

    def _small_pool(self) -> str:
        for name, amount in self._shape.pools:
            pool = self._scheduler.pools.get(name)
            if pool is None:
                has = "there is no such pool now"
            elif PoolUsage({name: pool}).with_room(self._useful, [(name, amount)]):
                continue
            elif pool.total is None:
                has = "none of its nodes has so much"
            else:
                has = f"the pool's total is now {encode_count(pool.total)}"
            return f"It needs {encode_count(amount)} of {name}, but {has}. It holds up no other job."
        return ""

    def _short_of_pools(self) -> str:
        """The pools that would keep it waiting even on idle nodes, each alone or else together."""
        shape, ranks = self._shape, self._useful & self._scheduler.up
        holdings = [h for h in self._scheduler.holdings.values() if h.resources.pools] if shape.pools else []
        usage = PoolUsage(self._scheduler.pools)
        usage.take(units for holding in holdings for units in holding.resources.pools)

        def is_short(wanted: Iterable[tuple[str, int]]) -> bool:
            return slots_on(self._nodes, usage.with_room(ranks, wanted), shape) < shape.nslots

        if not (holdings and is_short(shape.pools)):
            return ""
        short = dict([each for each in shape.pools if is_short([each])] or shape.pools)
        holders = [
            holding
            for holding in holdings
            if any(u.pool in short and (u.ranks & ranks or not u.ranks) for u in holding.resources.pools)
        ]
        needs = listed([f"{encode_count(amount)} of {name}" for name, amount in short.items()])
        return f"It needs {needs}, and waits for units held by {self._names(holders, ALL_RANKS)}."

    def _short_on_nodes(self, planned: Ranks) -> str:
        states = self._node_states()

        def fits_but_for(parts: list[int]) -> bool:
            """Whether it fits, if only these resources are in use."""
            nslots = 0
            for (has, used, gpu_slots), nnodes in states.items():
                free = list(has)
                for part in parts:
                    free[part] = 0 if self._exclusive and used[part] else max(has[part] - used[part], 0)
                nslots += nnodes * slots_in(Amount(*free), self._shape, gpu_slots if _GPUS in parts else None)
            return nslots >= self._shape.nslots

        asked = [part for part, amount in enumerate(need(self._shape, 1)) if amount]
        if fits_but_for(asked):
            return ""
        short = [_CORES] if self._exclusive else [part for part in asked if not fits_but_for([part])] or asked
        what = "nodes" if self._exclusive else listed([_NOUNS[part] for part in short])
        return f"It needs {self._needs()}, and waits for {what} held by {self._holders(short, planned)}."

    def behind(self, others: Iterable[Alloc], rule: str, more: int = 0) -> str:
        """That some of these jobs, and `more`, are ahead of it in its queue, and why that matters."""
        mine, line = order(self._request), self._request.line
        ahead = [other for other in others if other.line == line and order(other) < mine]
        ahead = [other for other in ahead if self._scheduler.could_start(other.shape, other.queue)]
        if not ahead:
            return ""
        names = some_of(
            [jobid.f58(other.job) for other in nsmallest(MOST_NAMED, ahead, key=order)], len(ahead) + more
        )
        return f"It is behind {names}{rule}; a higher urgency would move it up."

    def behind_for_pools(self, others: Iterable[Alloc]) -> str:
        """That jobs of other queues are ahead of it for the same pools."""
        mine, queue, pools = order(self._request), self._request.queue, dict(self._shape.pools)
        ahead = [
            jobid.f58(other.job)
            for other in (others if pools else ())
            if other.queue != queue and order(other) < mine and any(n in pools for n, _ in other.shape.pools)
        ]
        return f"It shares a pool with {some_of(ahead, len(ahead))}, ahead in another queue." if ahead else ""

    def _needs(self) -> str:
        shape = self._shape
        kind = f" ({gpu_options(shape)})" if gpu_options(shape) else ""
        if shape.gpu_share and not shape.exclusive:
            each = f"{need(shape, 1)._replace(gpus=0, memory=0)} and {encode_share(shape.gpu_share)} of a GPU"
            return each + kind + (f" for each of {shape.nslots} tasks" if shape.nslots > 1 else "")
        return self._whole_needs() + kind

    def _whole_needs(self) -> str:
        shape = self._shape
        each = need(shape, least_slots(shape))
        if shape.exclusive:
            return counted(shape.nnodes, "whole node")
        if shape.nnodes > 1:
            return f"{each} on each of {shape.nnodes} nodes"
        if shape.nnodes or shape.nslots == 1:
            return str(each)
        if each == (1, 0, 0):
            return counted(shape.nslots, "core")
        memory = Amount(0, 0, shape.memory_per_node)
        tasks = f"{each._replace(memory=each.memory - memory.memory)} for each of {shape.nslots} tasks"
        return f"{tasks}, with {memory} on each node" if memory.memory else tasks

    def _node_states(self) -> Counter[tuple[Amount, Amount, int | None]]:
        """How many of the nodes that it could use have so much, so much in use, and GPUs for so many."""
        shape, ranks = self._shape, self._useful & self._scheduler.unreserved(self._request)
        if shape.pools and not self._short_of_pools():  # Then only the nodes that have room in them count.
            usage = PoolUsage(self._scheduler.pools)
            usage.take(units for h in self._scheduler.holdings.values() for units in h.resources.pools)
            ranks = usage.with_room(ranks, shape.pools)
        nothing = Amount(0, 0, 0)
        used: dict[int, Amount] = {}
        gpus_held: Counter[tuple[int, int]] = Counter()  # Thousandths, by rank and GPU.
        by_id = shape.gpus_per_slot and self._scheduler.tells_gpus_apart
        for holding in self._scheduler.holdings.values():
            for having, gpu, thousandths in holding.resources.gpu_parts() if by_id else ():
                gpus_held.update({(rank, gpu): thousandths for rank in idset.members(having & ranks)})
            for group in holding.resources.groups:
                amount = Amount.of(group)
                for rank in idset.members(group.ranks & ranks):
                    used[rank] = Amount(*map(int.__add__, used[rank], amount)) if rank in used else amount

        def gpu_slots(rank: int, gpus: int) -> int | None:
            if not by_id:
                return None
            room = {gpu: max(WHOLE_GPU - gpus_held[rank, gpu], 0) for gpu in idset.members(gpus)}
            return slots_in_room(room, shape)

        states: Counter[tuple[Amount, Amount, int | None]] = Counter()
        for nodes in self._nodes:
            has, alike = Amount.of(nodes), idset.members(nodes.ranks & ranks)
            states.update((has, used.get(rank, nothing), gpu_slots(rank, nodes.gpus)) for rank in alike)
        return states

    def _holders(self, short: list[int], planned: Ranks) -> str:
        ranks = self._useful & self._scheduler.up
        holders = [
            holding
            for holding in self._scheduler.holdings.values()
            if any(g.ranks & ranks and Amount.of(g)[part] for g in holding.resources.groups for part in short)
        ]
        return self._names(holders, planned)

    def _names(self, holders: list[Holding], planned: Ranks) -> str:
        def relevance(holding: Holding) -> tuple[bool, float, int]:
            return not holding.resources.ranks & planned, holding.resources.expiration or inf, holding.job

        names = []
        for holding in nsmallest(MOST_NAMED, holders, key=relevance):
            overdue = 0 < holding.resources.expiration <= self._scheduler.host.now()
            names.append(jobid.f58(holding.job) + (" (past its time limit)" if overdue else ""))
        return some_of(names, len(holders))

    def _troubles(self) -> dict[str, Ranks]:
        """The nodes that it could use if all were well, by what is wrong with them."""
        scheduler = self._scheduler
        down = self._useful & ~scheduler.up
        known = scheduler.host.ask(WhyDown(down))
        if known is None:
            return {"down while the resource module is not loaded": down}
        troubles = dict(known)
        for ranks in known.values():
            down &= ~ranks
        troubles["out of sync"] = troubles.get("out of sync", NO_RANKS) | down
        if self._shape.gpus_per_slot:
            intact = [(nodes.ranks, nodes.gpus) for nodes in scheduler.catalog.nodes]
            troubles["missing GPUs"] = sum(
                [
                    now.ranks & ranks & self._useful & scheduler.up
                    for now in scheduler.nodes
                    for ranks, gpus in intact
                    if now.gpus != gpus
                ],
                NO_RANKS,
            )
        return {phrase: ranks for phrase, ranks in troubles.items() if ranks}

    def _describe(self, troubles: dict[str, Ranks]) -> str:
        hosts = self._scheduler.catalog.cluster.hosts
        clauses = [
            f"{hosts.encode(ranks)} {'is' if ranks.bit_count() == 1 else 'are'} {printable(phrase)}"
            for phrase, ranks in list(troubles.items())[:MOST_NAMED]
        ]
        if len(troubles) > MOST_NAMED:
            clauses.append("others are down too")
        return listed(clauses) if clauses else ""


def some_of(names: list[str], count: int) -> str:
    """The first few of `count` jobs."""
    others = count - len(names[:MOST_NAMED])
    return listed([*names[:MOST_NAMED], counted(others, "other job")] if others else names)


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts)) or "It is about to start."


def roughly(seconds: float, rounded: Callable[[float], int]) -> str:
    for unit, unit_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= unit_s:
            return f"{rounded(10 * seconds / unit_s) / 10:g}{unit}"
    return f"{rounded(seconds) or seconds:.2g}s"
