"""Every grant, planned start and estimate, and every job that is left waiting.

Several plans can be right, since one that is as good as any is kept. So the model reads the scheduler's,
and checks it, before it goes by it.
"""

from math import inf
from typing import Any

from fluxlite.formats.rank_mask import NO_RANKS
from fluxlite.formats.resource_set import Units
from fluxlite.messages.sched import Alloc, Grant
from fluxlite.sim.checks.scheduling import place_in_line
from fluxlite.sim.trials.scheduler.claims import Claims
from fluxlite.sim.trials.scheduler.placing import Gpus, Placing, gpus_of, slots_of
from fluxlite.sim.trials.scheduler.profile import NEVER, Booking, Profile
from fluxlite.sim.trials.scheduler.site import INSTANCE, Load, Site, Slots, add, end_of, ids, load_of, mask
from fluxlite.sim.trials.trial import Broken, expect


def booking_of(planned: Any) -> Booking:
    return Booking(planned.start, slots_of(planned), gpus_of(planned))


class Walk:
    """How far a look down the queues has come."""

    def __init__(self, site: Site) -> None:
        self.profile = Profile(site)
        self.passed: list[Alloc] = []
        self.unseen: list[Alloc] = []  # Beyond the depth of their queue.
        self.impossible: list[Alloc] = []
        self.reserved_out: list[Alloc] = []
        self.unplanned: list[int] = []  # They are due a planned start, which is not worked out yet.
        self.kept: Load = {}  # The units that sched-simple keeps for those that it has passed.
        self.depths: dict[str, int] = {}


class Order:
    def __init__(self, site: Site, claims: Claims) -> None:
        self._site, self._claims = site, claims
        self.starts: dict[int, Any] = {}  # The scheduler's plan.
        self.earlier: dict[int, Any] = {}  # The last that was seen for each job.
        self._seen: dict[int, Any] = {}  # Like that, but never forgotten.
        self.steady: set[int] = set()  # Those for which nothing has changed since that could undo it.

    def is_remembered(self) -> bool:
        return all(self._seen.get(job) is planned for job, planned in self.starts.items())

    def remember(self) -> None:
        for job, planned in self.starts.items():
            if self._seen.get(job) is not planned:
                self.earlier[job] = self._seen[job] = planned
                self.steady.add(job)

    def remember_unseen(self, standing: dict[int, Any]) -> None:
        """Those of a plan that was made and dropped within one step."""
        for job, planned in standing.items():
            if self._seen.get(job) is not planned:
                self.earlier[job] = self._seen[job] = planned
                self.steady.discard(job)

    def walk(self, until: Alloc | None = None) -> Walk:
        """No job before that one could start. With None, none at all could, and nothing is under way."""
        site, walk, is_blocked = self._site, Walk(self._site), False
        for request in site.line():
            if request is until:
                break
            if request.job in self._claims.claims:
                continue
            if not site.is_possible(request):
                walk.impossible.append(request)
                continue
            policy, depth = site.policies[request.queue], walk.depths.get(request.line, 0)
            if site.reservations and not site.is_possible(request, site.now):
                self._pass_reserved_out(walk, request, depth < policy.depth)
            elif depth >= policy.depth:
                walk.unseen.append(request)
            else:
                if site.room(request.shape, among := self.open_to(walk, request), walk.profile.now):
                    is_blocked = True
                    if walk.profile.room(request, site.now, among):
                        what = f"goes after job {until.job}" if until else "is left to wait"
                        raise Broken(
                            "order" if until else "liveness", f"job {request.job} has room, and {what}"
                        )
                if site.may_preempt and not (until or walk.unplanned):
                    self._claims.check_none_could_be_made(
                        request, self.unplanned_ranks(walk, request), walk.passed
                    )
                self._pass(walk, request, depth < policy.planned)
        expect("order", "jobs with a needless plan", self.starts.keys() - walk.profile.bookings, set())
        if is_blocked and not until and all(each.planned == 1 for each in site.policies.values()):
            self._check_plans_are_fresh(walk)
        return walk

    def passed_before(self, request: Alloc) -> list[Alloc]:
        site, passed = self._site, list[Alloc]()
        for each in site.line()[: site.line().index(request)]:
            depth = sum(other.line == each.line for other in passed)
            is_in_line = each.job not in self._claims.claims and site.is_possible(each, site.now)
            if is_in_line and depth < site.policies[each.queue].depth:
                passed.append(each)
        return passed

    def open_to(self, walk: Walk, request: Alloc) -> int:
        ranks = self._site.unreserved(request, self._site.now) & self._claims.unclaimed(request)
        if walk.kept:
            return self._site.with_units(request.shape.pools, ranks, add(dict(walk.kept), walk.profile.now))
        return ranks

    def unplanned_ranks(self, walk: Walk, request: Alloc) -> int:
        end = end_of(request, self._site.now)
        return ~mask(
            {rank for each in walk.profile.bookings.values() if each.start < end for rank in each.slots}
        )

    def _pass(self, walk: Walk, request: Alloc, is_planned: bool) -> None:
        site = self._site
        walk.passed.append(request)
        walk.depths[request.line] = walk.depths.get(request.line, 0) + 1
        if is_planned:
            self._book(walk, request)
        for pool, amount in request.shape.pools if site.is_simple else ():
            if site.pools[pool].total is not None:
                add(walk.kept, {(INSTANCE, pool): amount})

    def _pass_reserved_out(self, walk: Walk, request: Alloc, is_reached: bool) -> None:
        """One that the scan does not reach has a plan only if an earlier scan had set it aside."""
        site = self._site
        walk.reserved_out.append(request)
        ends = [each.end for each in site.reservations if each.end - site.bounds.horizon_s <= site.now]
        if site.policies[request.queue].depth == 1 or not any(site.is_possible(request, end) for end in ends):
            return
        if request.job in self.starts or (is_reached and len(walk.reserved_out) <= site.bounds.planned_aside):
            self._book(walk, request)

    # Plans

    def _book(self, walk: Walk, request: Alloc) -> None:
        job, profile = request.job, walk.profile
        if (planned := self.starts.get(job)) is None:
            walk.unplanned.append(job)
            return
        expect("order", f"jobs with no plan before that of job {job}", walk.unplanned, [])
        found, old = booking_of(planned), self.earlier.get(job)
        if self._seen.get(job) is not planned:
            self._check_new(profile, request, found, old and booking_of(old))
        elif not self._claims.claims:
            expect("order", f"the planned start of job {job}", found.start, profile.plan(request).start)
        if found.start < NEVER and not (
            profile.has_slots(request, found.start, found.slots)
            and profile.has_gpus(request, found.start, found.gpus)
        ):
            raise Broken("order", f"job {job} does not fit where it is planned: {found}")
        profile.book(request, found)

    def _check_new(self, profile: Profile, request: Alloc, found: Booking, old: Booking | None) -> None:
        due = profile.plan(request)
        is_kept = old and self._site.policies[request.queue].planned > 1 and old.start == due.start < NEVER
        if old and is_kept and profile.has_slots(request, old.start, old.slots):
            if not (old.gpus and profile.has_gpus(request, old.start, old.gpus)):
                old = profile.with_gpus(request, old.start, old.slots)
            if found == old or request.job in self.steady:
                due = old
        expect("order", f"the plan for job {request.job}", found, due)

    def _check_plans_are_fresh(self, walk: Walk) -> None:
        """A plan moves to the nodes that backfill has filled, if that could let another job in."""
        profile = Profile(self._site)
        for job, booking in () if self._claims.claims else walk.profile.bookings.items():
            request = self._site.waiting[job]
            expect("liveness", f"the plan for job {job}", booking, profile.plan(request))
            profile.book(request, booking)

    # Grants

    def check_grant(self, grant: Grant) -> None:
        site, request = self._site, grant.request
        job = request.job
        if site.waiting.get(job) is not request:
            raise Broken("order", f"job {job} is granted what it no longer asks for")
        if job in self._claims.claims:
            profile, among = Profile(site), self._claims.open_to_claimant(request, int(grant.resources.ranks))
        else:
            walk = self.walk(until=request)
            expect("order", f"jobs that job {job} passes with no plan made", walk.unplanned, [])
            if walk.depths.get(request.line, 0) >= site.policies[request.queue].depth:
                raise Broken("order", f"job {job} passed more jobs than its queue's policy lets it")
            profile, among = walk.profile, self.open_to(walk, request)
        self._check_resources(grant, profile, among)

    def _check_resources(self, grant: Grant, profile: Profile, among: int) -> None:
        site, request, given = self._site, grant.request, grant.resources
        shape, now, placing = request.shape, site.now, Placing(site, request.shape)
        if not (room := profile.room(request, now, among)):
            raise Broken("order", f"job {request.job} starts with no room, or delays a job ahead of it")
        peak, is_shared = profile.peak(now, end_of(request, now)), not site.is_exclusive(shape)
        old = self.earlier.get(request.job) if site.policies[request.queue].planned > 1 else None
        ways: list[tuple[Slots, Gpus]] = [(placing.slots(room, profile.now, peak), {})]
        if (
            old
            and old.start <= now
            and profile.has_slots(request, now, (kept := booking_of(old)).slots, among)
        ):
            own = kept.slots, kept.gpus if profile.has_gpus(request, now, kept.gpus) else {}
            ways = [own] if request.job in self.steady else [own, *ways]
        for slots, planned in ways:
            gpus = (planned or placing.gpus(slots, peak)) if is_shared else {}
            cores = {
                rank: placing.cores(rank, count, gpus) if is_shared else (1 << site.nodes[rank].cores) - 1
                for rank, count in slots.items()
            }
            due = cores, placing.load(slots, gpus)
            found = {rank: group.cores for group in given.groups for rank in ids(group.ranks)}, load_of(given)
            if found == due:
                break
        expect("resources", f"the cores and the load of job {request.job}", found, due)
        units = [
            Units(pool, amount, total, ranks & given.ranks)
            for pool, amount in shape.pools
            for ranks, total in site.pools[pool].on_nodes or [(NO_RANKS, site.pools[pool].total or 0)]
            if not ranks or ranks & given.ranks
        ]
        lowest = [ids(group.ranks)[0] for group in given.groups]
        expect(
            "shown",
            f"the rest of the R of job {request.job}",
            (list(given.pools), dict(given.properties), given.starttime, given.expiration or inf, lowest),
            (
                units,
                {"fast": fast} if (fast := site.fast & int(given.ranks)) else {},
                now,
                end_of(request, now),
                sorted(lowest),
            ),
        )
        expect("shown", "has shares", bool(given.gpu_shares), bool(shape.gpu_share) and is_shared)

    # Estimates

    def estimates(self, walk: Walk) -> dict[int, float]:
        """This plans on in the walk's profile."""
        site, profile, most = self._site, walk.profile, self._site.bounds.forecast
        last = {each.line: booked.start for each in walk.passed if (booked := profile.bookings.get(each.job))}
        others = [*walk.passed, *sorted(walk.unseen, key=place_in_line), *walk.reserved_out[:most]]
        for request in [each for each in others if each.job not in profile.bookings][:most]:
            in_turn = site.policies[request.queue].depth == 1
            booking = profile.plan(request, last.get(request.line, 0.0) if in_turn else 0.0)
            profile.book(request, booking)
            last[request.line] = booking.start
        return {job: each.start for job, each in profile.bookings.items() if each.start < NEVER}
