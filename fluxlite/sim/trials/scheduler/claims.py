"""Preemption: who is chosen, by trying every set, and what is kept for the job that chose them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from math import inf
from typing import Any

from fluxlite.messages.sched import Alloc, Holding, Preempt
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.trials.scheduler.placing import Placing, fill, gpus_of, slots_of
from fluxlite.sim.trials.scheduler.site import Load, Site, add, ids, mask
from fluxlite.sim.trials.trial import Broken, expect


def work_of(victim: Holding, now: float) -> float:
    return victim.resources.ncores * max(now - victim.resources.starttime, 0) + 1e-3


def cost_of(victims: Iterable[Holding], now: float) -> list[tuple[int, float]]:
    """The work that is lost at each priority, the highest first."""
    work: dict[int, float] = defaultdict(float)
    for each in victims:
        work[each.priority] += work_of(each, now)
    return sorted([(priority, round(amount, 4)) for priority, amount in work.items()], reverse=True)


def spare_in_turn(pool: list[Holding], would_do: Callable[[list[Holding]], object]) -> list[Holding]:
    """What is left when each that can be spared has been, beginning with the last."""
    for spared in pool[::-1]:
        if would_do(rest := [each for each in pool if each is not spared]):
            pool = rest
    return pool


class Claims:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.claims: dict[int, Any] = {}  # The scheduler's, by job.
        self.is_unconsidered = False  # The plan was made to answer a question, and no pass has seen it.
        self.ripe_at: dict[int, float] = {}  # By then, a job that waits could preempt enough others.
        self._seen: dict[int, Any] = {}
        self._with_victims: set[int] = set()  # The others are due what these leave over.
        self.unnamed: dict[int, Preempt] = {}  # Chosen, but the job manager has not been told. By grant.

    def victims(self, of: int | None = None) -> list[int]:
        holdings = self._site.holdings.items()
        return [job for job, each in holdings if each.preemptor and of in (None, each.preemptor)]

    def claimed(self, but: int = 0) -> int:
        return mask({rank for job, claim in self.claims.items() if job != but for rank in ids(claim.ranks)})

    def take_new(self) -> list[Any]:
        new = [claim for job, claim in self.claims.items() if self._seen.get(job) is not claim]
        self._seen = dict(self.claims)
        return new

    def named(self, message: Preempt) -> None:
        expect("preemption", "the victim that is named", message, self.unnamed.pop(message.grant, None))

    def forget_unnamed(self) -> None:
        for holding in self._site.holdings.values():
            if holding.grant in self.unnamed:
                holding.preemptor = 0
        self.unnamed.clear()

    # What is kept

    def unclaimed(self, request: Alloc) -> int:
        """Where a job with no claim may start."""
        if not self.claims:
            return -1
        site = self._site
        if not request.shape.pools:
            return ~self.claimed()
        return site.with_units(request.shape.pools, site.up & ~self.claimed(), self.load_after())

    def are_in_the_way(self, request: Alloc, ranks: int) -> bool:
        site, pools = self._site, request.shape.pools
        but_for_them = site.with_units(pools, ranks, site.load(but=self.victims()))
        return but_for_them != site.with_units(pools, ranks & ~self.claimed(), self.load_after())

    def load_after(self, but: int = 0, checked: bool = False) -> Load:
        """The load once the victims have gone and their preemptors run."""
        site, load = self._site, self._site.load(but=self.victims())
        for job, claim in self.claims.items():
            if job != but:
                if checked:
                    self._check_fits(claim, load)
                add(load, Placing(site, claim.request.shape).load(slots_of(claim), gpus_of(claim)))
        return load

    def _check_fits(self, claim: Any, load: Load) -> None:
        site, request, slots, gpus = self._site, claim.request, slots_of(claim), gpus_of(claim)
        shape = request.shape
        room = site.room(shape, site.unreserved(request, site.now), load)
        if (
            (sum(slots.values()), mask(slots)) != (shape.nslots, claim.ranks)
            or any(count > room.get(rank, 0) for rank, count in slots.items())
            or any(load.get(gpu, 0) + part > WHOLE for gpu, part in gpus.items())
        ):
            raise Broken("preemption", f"job {request.job} will not fit in what is kept for it: {claim}")

    def _is_due(self, job: int) -> bool:
        """Whether a job may start on a node that is kept for another too."""
        site, claim = self._site, self.claims[job]
        if self.victims(of=job):
            return False
        if job in self._with_victims and not claim.gpus:
            return True
        older = list(self.claims)[: list(self.claims).index(job)]
        busy = [site.holdings[victim].resources for victim in self.victims()]
        return not any(claim.ranks & each.ranks for each in [*busy, *map(self.claims.__getitem__, older)])

    def open_to_claimant(self, request: Alloc, given: int) -> int:
        """On another's nodes, a job starts only with what was freed for it."""
        job, claim = request.job, self.claims[request.job]
        is_new = self._seen.get(job) is not claim
        if given & self.claimed(but=job) and (given & ~claim.ranks or not (is_new or self._is_due(job))):
            raise Broken("preemption", f"job {job} starts on what is kept for another")
        return given & self._site.unreserved(request, self._site.now)

    # Who is chosen

    def _candidates(self, request: Alloc, ranks: int, later_s: float = 0.0) -> list[Holding]:
        terms, site = request.terms, self._site
        below = min(request.priority, inf if terms.preempted_at is None else terms.preempted_at)
        return [
            each
            for job, each in site.holdings.items()
            if each.preemptible_at is not None and each.preemptible_at <= site.now + later_s
            if each.priority < below and not each.preemptor and job not in terms.preempted_by
            if int(each.resources.ranks) & ranks or (each.resources.pools and request.shape.pools)
        ]

    def has_prospects(self, request: Alloc) -> bool:
        ranks = self._site.usable(request)
        return bool(self._room(request, ranks, self.load_after(), self._candidates(request, ranks)))

    def _ranks(self, request: Alloc, among: int, ahead: Iterable[Alloc]) -> int:
        """None, if it needs a pool that a job ahead waits for."""
        site, pools = self._site, dict(request.shape.pools).keys()
        if pools and any(pools & dict(other.shape.pools) for other in ahead):
            return 0
        return among & site.unreserved(request, site.now, site.grace_s)

    def _room(self, request: Alloc, ranks: int, load: Load, victims: Iterable[Holding]) -> dict[int, int]:
        left = dict(load)
        for victim in victims:
            for key, amount in self._site.loads[victim.job].items():
                left[key] -= amount
        return self._site.room(request.shape, ranks, left)

    def check_new(self, claim: Any, among: int | None, ahead: list[Alloc]) -> None:
        """`among` is None if things may have changed since the search, so that others might do by now."""
        site, request, job = self._site, claim.request, claim.request.job
        chosen = [
            each for each in site.holdings.values() if each.grant in claim.victims and not each.preemptor
        ]
        if chosen or not self.victims(of=job):  # Or else it has had this claim before.
            ranks = self._ranks(request, -1 if among is None else among, ahead)
            candidates, load = self._candidates(request, -1), self.load_after(but=job, checked=True)
            if any(each not in candidates for each in chosen) or len(self.claims) > site.bounds.claims:
                raise Broken("preemption", f"job {job} preempts where it may not: {chosen}")
            if not (room := self._room(request, ranks, load, chosen)) or not (chosen or self.victims()):
                raise Broken("preemption", f"the victims of job {job} are not enough")
            if among is not None:
                theirs = {rank for each in chosen for rank in ids(each.resources.ranks)}
                due = fill(request.shape, room, lambda rank: rank not in theirs)
                expect("preemption", f"the slots that are kept for job {job}", slots_of(claim), due)
                self._check_cheapest(request, ranks, load, chosen)
        for holding in chosen:
            holding.preemptor = job
            self.unnamed[holding.grant] = Preempt(holding.grant, holding.job, job)
        self._with_victims -= {job}
        if self.victims(of=job):
            self._with_victims.add(job)
        expect("preemption", f"job {job} has preempted", claim.has_preempted, job in self._with_victims)

    def _check_cheapest(self, request: Alloc, ranks: int, load: Load, chosen: list[Holding]) -> None:
        if not chosen:
            return
        bounds, now, top = self._site.bounds, self._site.now, max(each.priority for each in chosen)
        pool = [each for each in self._candidates(request, ranks) if each.priority <= top]
        pool.sort(key=lambda each: (each.priority, work_of(each, now), each.grant))
        would_do = partial(self._room, request, ranks, load)
        others: list[Iterable[Holding]] = [[each for each in pool if each.priority < top]]
        others += combinations(chosen, len(chosen) - 1)
        if len(self._site.holdings) <= 2 * bounds.batch:  # Among more, not all are looked at.
            others.append(spare_in_turn(pool, would_do))
            if len(pool) <= bounds.few:
                others += [some for count in range(1, len(pool)) for some in combinations(pool, count)]
        cost = cost_of(chosen, now)
        for some in others:
            if cost_of(some, now) < cost and would_do(some):
                raise Broken("preemption", f"job {request.job} takes {chosen}, though {some} would do")

    # Who is left waiting

    def check_none_could_be_made(self, request: Alloc, among: int, ahead: list[Alloc]) -> None:
        site = self._site
        if self.is_unconsidered or len(self.claims) >= site.bounds.claims:
            return
        if len(ahead) >= site.bounds.contenders and not site.is_simple:
            return
        ranks = self._ranks(request, among, ahead)
        candidates, in_time = self._candidates(request, ranks), self._candidates(request, ranks, inf)
        is_above = any(site.holdings[job].priority < request.preempts_below for job in self.victims())
        if not is_above and (self.victims() or not in_time):  # It has no right to what those leave over.
            return
        if self._room(request, ranks, load := self.load_after(), ()):
            if is_above:
                raise Broken("liveness", f"job {request.job} has no claim on what the victims leave over")
        elif self._room(request, ranks, load, candidates):
            raise Broken("liveness", f"job {request.job} could preempt others, and is left to wait")
        elif in_time != candidates and self._room(request, ranks, load, in_time):
            self.ripe_at[request.job] = max(each.preemptible_at or 0 for each in in_time)

    def check_at_rest(self) -> None:
        site, victims = self._site, self.victims()
        expect("preemption", "the victims that were chosen and never named", self.unnamed, {})
        if not victims:
            expect("preemption", "the jobs that wait for victims, when all have gone", list(self.claims), [])
            return
        load, now = self.load_after(checked=True), site.load()
        for job in {site.holdings[victim].preemptor for victim in victims} - self.claims.keys():
            request = site.waiting.get(job)
            if request and site.room(request.shape, site.unreserved(request, site.now), load):
                raise Broken("preemption", f"nothing is kept for job {job}, which has preempted others")
        for job, claim in self.claims.items():
            expect("preemption", f"the claim of job {job}", claim.request, site.waiting.get(job))
            ranks = site.unreserved(claim.request, site.now) & ~self.claimed(but=job)
            for some in ranks, claim.ranks * self._is_due(job):
                if site.room(claim.request.shape, some, now):
                    raise Broken("liveness", f"job {job} has room, and waits for its victims")
