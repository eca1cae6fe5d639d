"""The scheduler's promises to the first two jobs in line, whatever they need.

`scheduling.py` looks further down the queue, and rests under pools, shares, reservations and claims.
"""

from collections.abc import Iterator
from math import inf
from typing import Any

from fluxlite.formats.jobid import f58
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages.resource import GetPools, ResourcesChanged
from fluxlite.messages.sched import Alloc, Estimates, Free, Grant, Holding, Preempt
from fluxlite.sim.checks.capacity import WHOLE, Capacity, Release, end_of, gpus_held
from fluxlite.sim.checks.check import Check, Sampler
from fluxlite.sim.checks.scheduling import Scheduling, asked_in, expected_end, place_in_line
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.world import World

ESTIMATE_EVERY = 6  # Looks. Asking has the scheduler scan again, which could hide that it had not.
SEARCH_S = 0.2  # No search for victims takes so long, even in the smallest slices.


class FirstInLine(Check):
    messages = Grant, Preempt, Free, ResourcesChanged

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._scheduling = self.other(Scheduling)
        self._sampler = Sampler()
        self._looked_at: object = None
        self._looks = 0
        self._preempted: set[int] = set()  # Grants.
        self._changed_at = 0.0  # When what is free last did.

    def capacity(self) -> Capacity | None:
        view, leader, scheduler = self._scheduling.view(), self.world.leader, self.record.scheduler()
        if view is None or leader is None or scheduler is None:
            return None
        return Capacity(view, leader.ask(GetPools()) or {}, scheduler.reserved, self.now())

    def holdings(self, but: int = 0) -> list[Holding]:
        scheduler = self.record.scheduler()
        return [each for each in scheduler.holdings.values() if each.grant != but] if scheduler else []

    def releases(self, but: int = 0) -> list[Release]:
        now = self.now()
        return [(expected_end(each.resources, now), each.resources) for each in self.holdings(but)]

    def claims(self) -> dict[int, Any]:
        scheduler = self.record.scheduler()
        return scheduler.preemption.claims if scheduler and scheduler.preemption else {}

    def line(self, capacity: Capacity, *others: Alloc) -> Iterator[Alloc]:
        """The jobs that would start on idle nodes. It stops at one that only a reservation keeps out."""
        for request in sorted([*self._scheduling.waiting.values(), *others], key=place_in_line):
            if capacity.fits(request, (), capacity.now):
                yield request
            elif capacity.reservations and capacity.fits(request, (), None):
                return

    def posted(self, rank: int, message: Any) -> None:
        if isinstance(message, Preempt):
            self._preempted = {message.grant} | self._preempted & {each.grant for each in self.holdings()}
            self._check_victims(message.preemptor)
            return
        self._changed_at = self.world.clock.now
        if (grant := self._scheduling.unjudged) and grant is message and (capacity := self.capacity()):
            self._check_grant(capacity, grant)

    # What it starts

    def _check_grant(self, capacity: Capacity, grant: Grant) -> None:
        request, job = grant.request, grant.request.job
        held = [each.resources for each in self.holdings(but=grant.id)]
        if not _is_what_it_asked(capacity, request, grant.resources, held):
            self.fail("resources", f"job {f58(job)} asked for {request.shape}, not {grant.resources}", job)
        if self.claims() or not self._sampler.is_due(len(self._scheduling.waiting)):
            return
        head = next(self.line(capacity, request), None)
        if head is request:
            if request.shape.gpu_share and _opens_a_gpu_needlessly(capacity, request, grant.resources, held):
                self.fail("resources", f"the share of job {f58(job)} is not put on a GPU that is shared", job)
        elif head is not None and (wrong := self._wrong_passing(capacity, grant, head, held)):
            self.fail("order", f"job {f58(job)} went before {f58(head.job)}, {wrong}", job, head.job)

    def _wrong_passing(self, capacity: Capacity, grant: Grant, head: Alloc, held: list[ResourceSet]) -> str:
        if capacity.fits(head, held, capacity.now):
            return "which had room"
        if head.line == grant.request.line and capacity.view.depths(head.queue)[0] == 1:
            return "against its queue's policy"
        if capacity.view.is_simple:
            takes_its_units = any(
                capacity.pools[name].total is not None
                and name in dict(grant.request.shape.pools)
                and capacity.lacks(name, amount, [*held, grant.resources], 0)
                for name, amount in head.shape.pools
            )
            return "and took its units" if takes_its_units else ""
        others, own = self.releases(but=grant.id), (end_of(grant.request, capacity.now), grant.resources)
        is_delayed = capacity.earliest(head, [*others, own]) > capacity.earliest(head, others)
        return "and delays it" if is_delayed else ""

    def _check_victims(self, job: int) -> None:
        """The first in line takes no victim that it could spare, nor any of needlessly high priority."""
        claims, capacity = self.claims(), self.capacity()
        if list(claims) != [job] or capacity is None or self.world.clock.now < self._changed_at + SEARCH_S:
            return
        request, grants, holdings = claims[job].request, claims[job].victims, self.holdings()
        victims = [each for each in holdings if each.grant in grants]
        if capacity.reservations or list(self.line(capacity))[:1] != [request] or not victims:
            return
        stopping = self._are_being_stopped()
        new = [each for each in victims if each.grant not in stopping]  # It is too late to spare the others.
        if stopping - grants or not new:
            return
        top = max(each.priority for each in new)
        lower = [each for each in self._preemptible(request, SEARCH_S) if each.priority < top]
        for spared in [lower, *([other for other in victims if other is not each] for each in new)]:
            if capacity.fits(request, [each.resources for each in holdings if each not in spared], None):
                self.fail("preemption", f"job {f58(job)} takes more victims, or dearer, than it needs", job)

    def _are_being_stopped(self) -> set[int]:
        jobs = self.record.audit.jobs
        return {
            each.grant
            for each in self.holdings()
            if each.job in jobs
            and any(one.preemptor and one.grant == each.grant for one in jobs[each.job].attempts)
        }

    def _preemptible(self, request: Alloc, for_s: float) -> list[Holding]:
        ceiling = request.terms.preempted_at
        return [
            each
            for each in self.holdings()
            if each.preemptible_at is not None
            and each.preemptible_at <= self.now() - for_s
            and each.priority < min(request.priority, inf if ceiling is None else ceiling)
            and each.job not in request.terms.preempted_by
        ]

    # What it leaves waiting

    def settled(self, leader: SimBroker) -> None:
        moment, waiting = (self.record.commits, int(self.world.clock.now)), self._scheduling.waiting
        if moment == self._looked_at or not waiting or leader.slices or self.claims():
            return
        self._looked_at, scheduler = moment, self.record.scheduler()
        is_resting = self._scheduling.snapshot() is None
        if not (is_resting or (scheduler and scheduler.preemption)) or not self._sampler.is_due(len(waiting)):
            return
        if (capacity := self.capacity()) is None:
            return
        if (head := next(line := self.line(capacity), None)) is None:
            if len(waiting) == 1 and capacity.fits(only := next(iter(waiting.values())), (), None):
                self._check_estimate(leader, capacity, only)  # It waits for a reservation's end.
        elif self._could_preempt(capacity, head):
            self.fail("liveness", f"job {f58(head.job)} could preempt others, and is left to wait", head.job)
        elif is_resting:
            self._check_waiting(leader, capacity, head, next(line, None))

    def _could_preempt(self, capacity: Capacity, head: Alloc) -> bool:
        victims = self._preemptible(head, SEARCH_S)
        if not victims or capacity.reservations or "Clocks" in self.world.scenario.features:
            return False
        if self.world.clock.now < self._changed_at + SEARCH_S:
            return False
        holdings = self.holdings()
        # A victim that was already being stopped for another cause has no entry for it.
        leaving = self._are_being_stopped() | self._preempted & {each.grant for each in holdings}
        staying = [each.resources for each in holdings if each.grant not in leaving]
        if leaving and capacity.fits(head, staying, None):
            return False  # The victims of another job will leave it enough.
        return capacity.fits(head, [each.resources for each in holdings if each not in victims], None)

    def _check_waiting(
        self, leader: SimBroker, capacity: Capacity, head: Alloc, second: Alloc | None
    ) -> None:
        view, now, releases = capacity.view, capacity.now, self.releases()
        held = [resources for _, resources in releases]
        if capacity.fits(head, held, now):
            self.fail("liveness", f"job {f58(head.job)} could start, and is left to wait", head.job)
        may_pass = second and (second.line != head.line or view.depths(head.queue)[0] > 1)
        if second and may_pass and capacity.fits(second, held, now):
            if view.is_simple:
                delays_it = bool(dict(head.shape.pools).keys() & dict(second.shape.pools))
            else:
                delays_it = end_of(second, now) >= capacity.earliest(head, releases)
            if not delays_it:
                self.fail("liveness", f"job {f58(second.job)} could be backfilled, and waits", second.job)
        self._check_estimate(leader, capacity, head)

    def _check_estimate(self, leader: SimBroker, capacity: Capacity, head: Alloc) -> None:
        self._looks += 1
        if not capacity.view.is_simple and not self._looks % ESTIMATE_EVERY:
            due = capacity.earliest(head, self.releases())
            shown = (leader.ask(Estimates()) or {}).get(head.job, inf)
            if shown != due and not leader.slices:  # Or else it has more jobs to set aside first.
                self.fail("shown", f"job {f58(head.job)} can start at {due}, not at {shown}", head.job)


def _is_what_it_asked(
    capacity: Capacity, request: Alloc, given: ResourceSet, held: list[ResourceSet]
) -> bool:
    """`pools.py` has its units and its GPUs."""
    asked, slots, nodes = asked_in(request), 0, 0
    for node in capacity.nodes(request, None):
        if (group := given.on(node.rank)) is None:
            continue
        room, nodes = capacity.slots_on(request, node, held), nodes + 1
        if capacity.is_exclusive(request):
            here, is_right = room, (group.cores, group.gpus) == (node.cores, node.gpus)
        else:
            here, rest = divmod(group.cores.bit_count(), asked.cores)
            is_right = not rest and group.memory == asked.memory(here)
            is_right &= bool(request.shape.gpu_share) or group.gpus.bit_count() == here * asked.gpus
        if not (is_right and 0 < here <= room):
            return False
        slots += here
    has_its_slots = slots >= asked.slots if capacity.is_exclusive(request) else slots == asked.slots
    return has_its_slots and nodes == given.nnodes and asked.nodes in (0, nodes)


def _opens_a_gpu_needlessly(
    capacity: Capacity, request: Alloc, given: ResourceSet, held: list[ResourceSet]
) -> bool:
    if request.shape.nslots > 1 or not given.gpu_shares or capacity.view.depths(request.queue)[1] > 1:
        return False
    shared = [
        (node.rank, gpu)
        for node in capacity.nodes(request, capacity.now)
        for gpu in (capacity.gpus(request, node) if capacity.slots_on(request, node, held) else ())
        if 0 < gpus_held(held, node.rank)[gpu] <= WHOLE - request.shape.gpu_share
    ]
    ranks, gpu, _ = given.gpu_shares[0]
    return bool(shared) and (ranks.bit_length() - 1, gpu) not in shared
