"""Preemption, for any scheduler. It is imported when the first job that allows it starts.

A victim holds its resources until it frees them, like any job (invariant I1). Only here do they count as
free before that. The job that is to have them has a *claim* meanwhile: it is out of the queue, no other job
starts on its nodes or takes its units of a pool, and it is tried first in every pass.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from fluxlite.broker.alarm import Alarm
from fluxlite.broker.module_context import Host
from fluxlite.config.policy import grace_time
from fluxlite.formats.rank_mask import ALL_RANKS, NO_RANKS, Ranks
from fluxlite.formats.resource_set import GpuShare
from fluxlite.messages.sched import Alloc, Holding, Preempt
from fluxlite.plugins.sched_common import victims
from fluxlite.plugins.sched_common.backlog import Backlog
from fluxlite.plugins.sched_common.filling import by_tiers
from fluxlite.plugins.sched_common.free_counts import FreeCounts, Slots, are_among, offers
from fluxlite.plugins.sched_common.graph import Graph
from fluxlite.plugins.sched_common.reserved import Reserved

MOST_CLAIMS = 128  # Each is looked at in every pass.
MOST_REMEMBERED = 1024
PREEMPT_COST = 200
REST_S = 2e-5  # For each job that a search in vain has looked at, before it is made again.


class Scheduler(Protocol):
    host: Host
    backlog: Backlog
    holdings: dict[int, Holding]
    reserved: Reserved

    def new_graph(self, holdings: Iterable[Holding]) -> Graph: ...
    def unreserved(self, request: Alloc, delay_s: float = 0.0) -> Ranks: ...
    def is_exclusive(self, request: Alloc) -> bool: ...
    def start_on(self, request: Alloc, ranks: Ranks) -> bool: ...
    def reconsider(self) -> None: ...
    def decide_soon(self) -> None: ...


@dataclass
class Claim:
    request: Alloc
    ranks: Ranks
    victims: set[int]  # The grants that it still waits for.
    has_preempted: bool = True  # Or else it is due what the victims of others leave over.
    slots: Slots = field(default_factory=list)
    gpus: Sequence[GpuShare] = ()  # Which ones, while GPUs are told apart.


class Preemption:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._host = scheduler.host
        self.claims: dict[int, Claim] = {}  # By job, the oldest first.
        self.claimed = NO_RANKS
        self.rescan = False  # The next pass must begin at the front of the queue.
        holdings = scheduler.holdings.values()
        self._candidates = sorted([_key(each) for each in holdings if each.preemptible_at is not None])
        self._victims: dict[int, set[int]] = {}  # Their grants, by preemptor.
        self._preemptor_of: dict[int, int] = {}  # By grant.
        self._lowest_victim = math.inf  # The lowest priority among them, or less.
        for holding in holdings:
            if holding.preemptor:
                self._note_victim(holding, holding.preemptor)
        self._searching = self._just_searched = False
        self._found: tuple[int, list[Holding]] | None = None
        self._hopeless: set[object] = set()  # What no set of victims would do for, as things were.
        self._changed = False  # Since then.
        self._rest_until = 0.0
        self._closed = False
        self._alarm = Alarm(self._host, self._wake)
        self.recount()

    def close(self) -> None:
        """The job manager has restarted, and may give the same ids to other grants."""
        self._closed = True

    # What will be free once the victims have gone

    def recount(self) -> None:
        holdings = self._scheduler.holdings.values()
        self._graph = self._scheduler.new_graph(h for h in holdings if h.grant not in self._preemptor_of)
        self._unclaimed = self._graph.free  # What the claims leave of that.
        for claim in self.claims.values():
            claim.gpus = ()  # One of them may be missing.
        self._changed = True

    def granted(self, holding: Holding) -> None:
        self._graph.free.take([holding.resources])
        if self._unclaimed is not self._graph.free:
            self._unclaimed.pools.take(holding.resources.pools)
        self._add_candidate(holding)

    def revised(self, old: Holding, new: Holding) -> None:
        """When it may be preempted has changed."""
        self._remove_candidate(old)
        self._add_candidate(new)
        self._changed = True

    def _remove_candidate(self, holding: Holding) -> None:
        if holding.preemptible_at is not None:
            del self._candidates[bisect_left(self._candidates, _key(holding))]

    def _add_candidate(self, holding: Holding) -> None:
        if holding.preemptible_at is not None:
            insort(self._candidates, _key(holding))

    def amended(self, old: Holding, new: Holding | None) -> None:
        freed = old.resources.freed_by_keeping(new.resources.ranks) if new else old.resources
        if new is None:
            self._remove_candidate(old)
        self._changed = True
        if old.grant not in self._preemptor_of:
            self._graph.free.give([freed])
            if freed.ranks & self._graph.out_of_sync:
                self.recount()
        elif new is None:
            preemptor = self._preemptor_of.pop(old.grant)
            self._victims[preemptor].remove(old.grant)
            if not self._victims[preemptor]:
                del self._victims[preemptor]
            if not self._victims:
                self._lowest_victim = math.inf

    def _note_victim(self, holding: Holding, preemptor: int) -> None:
        self._preemptor_of[holding.grant] = preemptor
        self._victims.setdefault(preemptor, set()).add(holding.grant)
        self._lowest_victim = min(self._lowest_victim, holding.priority)

    def reconsider(self) -> None:
        """Nodes, pools or reservations have changed."""
        self._changed = True

    # Claims

    def unclaimed(self, request: Alloc) -> Ranks:
        """Where a job with no claim may start."""
        return (
            self._unclaimed.pools.with_room(~self.claimed, request.shape.pools) if self.claims else ALL_RANKS
        )

    def kept_from(self, request: Alloc) -> Ranks:
        """Where claims are in a job's way. A node whose pools would be short without them is not."""
        return self._graph.free.pools.with_room(~self.unclaimed(request), request.shape.pools)

    def renew(self, request: Alloc) -> bool:
        """Whether a job whose request has changed has a claim, which it keeps if it still fits."""
        if claim := self.claims.get(request.job):
            if request.shape != claim.request.shape:
                claim.slots = []
            claim.request = request
            self._changed = True  # It may now leave room for another.
        return claim is not None

    def withdraw(self, job: int) -> None:
        self._changed |= self.claims.pop(job, None) is not None

    def before_pass(self) -> None:
        """Start the jobs whose victims have gone, and keep for the others what they need."""
        if self.rescan:
            self.rescan = False
            self._scheduler.reconsider()
        if self.claims or self._victims or self.claimed:
            self._scheduler.reconsider()
            self._settle_claims()
            self._recover_claims()
            while self._start_claimants():  # One that starts no longer keeps the others off its nodes.
                self._settle_claims()
        self._forget_hopeless()  # Last, since a claim that has just ended is a change too.

    def _recover_claims(self) -> None:
        """For jobs that have victims and no claim, as after a restart, or when their nodes were down."""
        backlog, holdings = self._scheduler.backlog, self._scheduler.holdings
        if jobs := [job for job in self._victims if job in backlog.requests]:
            for job in jobs:
                grants = self._victims[job]
                self.claims[job] = Claim(
                    backlog.requests[job], _ranks_of(map(holdings.__getitem__, grants)), grants
                )
                backlog.remove(job)
            changed = self._changed
            self._settle_claims()
            self._changed = changed  # One that is dropped again at once is no reason for another search.

    def _start_claimants(self) -> bool:
        """True if any claim has ended. Where claims share a node, none may take what was freed for another.

        Cores and memory are only counted, so a job can have its part when its own victims have gone. One
        that has none, or needs particular GPUs, waits for all the victims there, and for older claims.
        """
        scheduler, nclaims = self._scheduler, len(self.claims)
        shared = seen = NO_RANKS
        for claim in self.claims.values():
            shared, seen = shared | seen & claim.ranks, seen | claim.ranks
        unsettled = _ranks_of(map(scheduler.holdings.__getitem__, self._preemptor_of)) if shared else NO_RANKS
        for job, claim in list(self.claims.items()):
            by_count = claim.has_preempted and not (self._graph.free.gpu_usage and claim.request.shape.ngpus)
            is_due = not claim.victims and (by_count or not claim.ranks & unsettled)
            usable, start_on = scheduler.unreserved(claim.request), partial(scheduler.start_on, claim.request)
            nobody_elses = ~self.claimed | claim.ranks & ~shared
            if (is_due and start_on(usable & claim.ranks)) or start_on(usable & nobody_elses):
                self.withdraw(job)
            elif not self._victims:
                self._drop(claim)
            else:
                unsettled |= claim.ranks & shared
        return len(self.claims) < nclaims

    def _settle_claims(self) -> None:
        """A claim moves only if it must, as when a node is down, or it might take what is another's."""
        free = self._unclaimed = self._graph.free.copy() if self.claims else self._graph.free
        self.claimed = NO_RANKS
        for claim in list(self.claims.values()):
            request = claim.request
            exclusive = self._scheduler.is_exclusive(request)
            if offered := offers([free], self._scheduler.unreserved(request), request.shape, exclusive):
                if not (claim.slots and are_among(claim.slots, offered)):
                    claim.slots = by_tiers(offered, request.shape.nslots, [claim.ranks], high=False)
                    claim.gpus = ()
                held = self._graph.would_hold(
                    [free], claim.slots, request.shape, exclusive, False, claim.gpus
                )
                free.take([held])
                claim.ranks, claim.gpus = held.ranks, held.gpu_shares
                self.claimed |= claim.ranks
                self._alarm.ring_by(self._scheduler.reserved.next_in_the_way(request, self._host.now()))
            else:
                self._drop(claim)

    def _drop(self, claim: Claim) -> None:
        self.withdraw(claim.request.job)
        self._scheduler.backlog.add(claim.request)

    # Choosing victims

    def outranks_any(self, priority: int) -> bool:
        lowest = self._candidates[0][0] if self._candidates else math.inf
        return priority > min(lowest, self._lowest_victim) and len(self.claims) < MOST_CLAIMS

    def consider(self, request: Alloc, ranks: Ranks, ahead: Iterable[Alloc]) -> bool:
        """Look for victims for a job that would start now on `ranks`, if there were room.

        True if the pass must stop here, lest a job behind take what is free. Another pass will follow.
        The job is then back in the queue, or has a claim. It takes no pool that a job `ahead` waits for.
        """
        if not self.outranks_any(request.preempts_below):
            return False
        pools, config = dict(request.shape.pools), self._host.config
        if pools and any(name in pools for other in ahead for name, _ in other.shape.pools):
            return False
        grace_s = max([grace_time(config, queue) for queue in config.queues or [""]])
        ranks &= self._scheduler.unreserved(request, grace_s)
        if _problem(request, ranks) in self._hopeless:
            return False
        found, self._found = self._found, None
        if found and found[0] == request.job and self._claim(request, ranks, found[1]):
            return True
        self._scheduler.backlog.add(request)
        if not self._searching:
            self._searching = True
            self._host.in_slices(self._search(request, ranks))
        return True

    def _forget_hopeless(self) -> None:
        """Not straight after a search, nor soon after a long one, or a busy instance would do little else."""
        just_searched, self._just_searched = self._just_searched, False
        if not just_searched:
            self._found = None
        if not self._hopeless and not self._searching:
            self._changed = False
        elif self._searching or not (self._changed or len(self._hopeless) > MOST_REMEMBERED):
            pass
        elif just_searched or self._host.now() < self._rest_until:
            self._alarm.ring_by(self._rest_until)
        else:
            self._changed, self._hopeless = False, set()
            self._scheduler.reconsider()

    def _search(self, request: Alloc, ranks: Ranks) -> Iterator[int]:
        """It works on a copy, since jobs come and go between its steps."""
        if self._closed:
            return
        free, now, holdings = self._free_now().copy(), self._host.now(), dict(self._scheduler.holdings)
        lower = self._candidates[: bisect_left(self._candidates, (request.preempts_below,))]
        for grant in self._preemptor_of:
            del holdings[grant]
        yield victims.TRIAL_COST * (4 + 4 * len(self.claims)) + len(holdings) // 32
        candidates = (self._if_eligible(holdings.get(grant), request, ranks, now) for _, _, grant in lower)
        chosen = yield from victims.cheapest(free, candidates, self._fits(request, ranks), now)
        # With no victims of its own, it may still be due what another job's victims will leave over.
        if chosen or (chosen is not None and request.preempts_below > self._lowest_victim):
            self._found = request.job, chosen
        else:
            self._hopeless.add(_problem(request, ranks))
            if len(lower) > victims.BATCH:
                self._rest_until = max(self._rest_until, self._host.now()) + len(lower) * REST_S
        self._searching, self._just_searched = False, True
        self._scheduler.decide_soon()

    def _free_now(self) -> FreeCounts:
        if self.claims:
            self._settle_claims()
            return self._unclaimed
        return self._graph.free

    def _fits(self, request: Alloc, ranks: Ranks) -> victims.Fits:
        shape, exclusive = request.shape, self._scheduler.is_exclusive(request)
        return lambda free: offers([free], ranks, shape, exclusive)

    def _if_eligible(
        self, holding: Holding | None, request: Alloc, ranks: Ranks, now: float
    ) -> Holding | None:
        if holding is None or holding.preemptible_at is None or holding.priority >= request.preempts_below:
            return None
        held, allowed_at = holding.resources, holding.preemptible_at
        if holding.grant in self._preemptor_of or holding.job in request.terms.preempted_by:
            return None
        if not (held.ranks & ranks or (held.pools and request.shape.pools)):
            return None
        if allowed_at > now:
            self._alarm.ring_by(allowed_at)
            return None
        return holding

    def _claim(self, request: Alloc, ranks: Ranks, chosen: list[Holding]) -> bool:
        """Unless things have so changed since the search began that these would no longer do."""
        scheduler, now = self._scheduler, self._host.now()
        present = filter(None, [scheduler.holdings.get(holding.grant) for holding in chosen])
        chosen = [holding for holding in present if self._if_eligible(holding, request, ALL_RANKS, now)]
        held = [holding.resources for holding in chosen]
        after = self._free_now().copy()
        after.give(held)
        offered = self._fits(request, ranks)(after)
        if not (offered and (chosen or self._victims)):
            return False
        self._graph.free.give(held)
        for holding in chosen:
            self._note_victim(holding, request.job)
        scheduler.reconsider()
        slots = by_tiers(offered, request.shape.nslots, [_ranks_of(chosen)], high=False)
        self.claims[request.job] = Claim(
            request, NO_RANKS, self._victims.get(request.job, set()), bool(chosen), slots
        )
        self._settle_claims()
        self._hopeless.clear()
        self._host.in_slices(self._stop(chosen, request.job))
        scheduler.decide_soon()
        return True

    def _stop(self, chosen: list[Holding], preemptor: int) -> Iterator[int]:
        for holding in chosen:
            if not self._closed:
                self._host.send(Preempt(holding.grant, holding.job, preemptor))
            yield PREEMPT_COST

    def _wake(self) -> None:
        self._changed = self.rescan = True
        self._scheduler.decide_soon()


def _key(holding: Holding) -> tuple[int, float, int]:
    return holding.priority, -holding.resources.starttime, holding.grant


def _problem(request: Alloc, ranks: Ranks) -> object:
    """All that a search depends on, of the job."""
    return request.shape, request.preempts_below, request.terms.preempted_by, ranks


def _ranks_of(holdings: Iterable[Holding]) -> Ranks:
    found = NO_RANKS
    for holding in holdings:
        found |= holding.resources.ranks
    return found
