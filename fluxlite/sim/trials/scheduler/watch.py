"""A scheduler on a broker of its own, and the checks of all that it sends and answers."""

import re
from functools import partial
from itertools import product, takewhile
from typing import Any

from msgspec.structs import replace

from fluxlite.broker.alarm import LEAST_DELAY_S
from fluxlite.formats.jobid import f58
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages import Message, sched
from fluxlite.messages.sched import Alloc, Holding
from fluxlite.plugins.sched_fluxion import SchedFluxion
from fluxlite.plugins.sched_simple import SchedSimple
from fluxlite.sim.checks.scheduling import place_in_line
from fluxlite.sim.checks.waiting_reasons import MOST_NAMED
from fluxlite.sim.trials.scheduler import neighbours
from fluxlite.sim.trials.scheduler.bookkeeping import Bookkeeping
from fluxlite.sim.trials.scheduler.claims import Claims
from fluxlite.sim.trials.scheduler.order import Order, Walk
from fluxlite.sim.trials.scheduler.profile import NEVER
from fluxlite.sim.trials.scheduler.refusals import is_satisfiable, refusal
from fluxlite.sim.trials.scheduler.site import FAST, Site, end_of, ids, load_of, mask
from fluxlite.sim.trials.scheduler.why import Why
from fluxlite.sim.trials.trial import Broken, Note, WatchedBroker, expect


class Watch:
    def __init__(self, site: Site, note: Note | None) -> None:
        self._site = site
        self.claims = Claims(site)
        self.order = Order(site, self.claims)
        self.books = Bookkeeping(site)
        self.is_hurried = False  # Something has happened before the scheduler came to rest.
        self._has_granted = False  # In this step.
        self._checked_at: float | None = None  # None if there has been a step since.
        self._aside = 0  # How many jobs were, after the last step.
        self.scheduler: Any = None
        self.broker = WatchedBroker(self._posted, note, hosts=[f"n{node.rank}" for node in site.whole])
        self.broker.load("reservations", partial(neighbours.Reservations, site=site))
        self.broker.load("job-manager", partial(neighbours.Jobs, site=site))
        self.broker.turn()
        self.broker.stepped = self._stepped

    def load(self, name: str) -> None:
        """Either way the scheduler starts afresh, and knows only of the victims that it has named."""
        site = self._site
        self.order.earlier.clear()
        self.claims.forget_unnamed()
        self.books.start_afresh()
        if name == "sched":
            self.broker.load(name, SchedSimple if site.is_simple else SchedFluxion)
            self.scheduler = self.broker.modules[name].module
        else:
            self.broker.load(name, partial(neighbours.Jobs, site=site))
        self.broker.turn()

    def hold(self, holding: Holding, resources: ResourceSet) -> None:
        self._site.holdings[holding.job] = replace(holding, resources=resources)
        self._site.loads[holding.job] = load_of(resources)

    def _look(self) -> None:
        """Read what the scheduler has chosen, where several choices could be right."""
        site, scheduler = self._site, self.scheduler
        scan, preemption = getattr(scheduler, "_scan", None), scheduler.preemption
        site.now = self.broker.runtime.clock
        self.order.starts = scan.plan.starts if scan else {}
        if scan and scheduler._calendar.next_due <= site.now:  # A job has fallen overdue since.
            self.order.starts = dict(takewhile(lambda each: each[1].start == NEVER, scan.plan.starts.items()))
        self.claims.claims = preemption.claims if preemption else {}
        self.claims.is_unconsidered = bool(preemption and preemption.rescan)
        if site.tells_gpus_apart != scheduler.tells_gpus_apart:
            site.tells_gpus_apart ^= True
            self.order.steady.clear()

    # Messages

    def _posted(self, message: Message) -> None:
        site = self._site
        if isinstance(message, sched.Grant):
            self._granted(message)
        elif isinstance(message, sched.Deny):
            request = message.request
            self.books.outdate()
            expect("order", "the request that is denied", request, site.waiting.pop(request.job, None))
            if request.shape.constraint in ("", FAST):
                expect("resources", "the denial", message.note, refusal(site, request.shape, request.queue))
        elif isinstance(message, sched.Preempt):
            self.claims.named(message)
            self.books.note(message)
        else:
            self.books.note(message)

    def _granted(self, grant: sched.Grant) -> None:
        site, after_s = self._site, grant.request.terms.preemptible_after
        self._look()
        expect(
            "tidy", "a pass ignores that a question has moved the scan", self.claims.is_unconsidered, False
        )
        self._has_granted = True
        self.order.check_grant(grant)
        self.order.remember()
        request = site.waiting.pop(grant.request.job)
        holding = Holding(grant.id, request.job, grant.resources, request.queue)
        if after_s is not None:
            holding.priority, holding.preemptible_at = request.priority, site.now + after_s
        if any(each.grant == grant.id for each in site.holdings.values()):
            raise Broken("I4", f"there are two grants with the id {grant.id}")
        self.hold(holding, grant.resources)

    def _stepped(self) -> None:
        site, order, before = self._site, self.order, self.order.starts
        self._look()
        for claim in self.claims.take_new():
            self._check_claim(claim, before)
        self._has_granted, self._checked_at = False, None
        before_aside, self._aside = self._aside, len(self.scheduler.set_aside)
        if self._aside > before_aside + site.bounds.jobs_at_once + 1:
            raise Broken("I8", f"one pass has set {self._aside - before_aside} jobs aside")
        if not order.is_remembered():
            line = site.line()
            behind = line[max(line.index(site.waiting[job]) for job in order.starts) + 1 :]
            order.walk(until=behind[0] if behind else Alloc(0, 0, "", line[0].shape, 0))
            order.remember()
        order.remember_unseen(getattr(self.scheduler, "_standing", {}))

    def _check_claim(self, claim: Any, plan: dict[int, Any]) -> None:
        """The scheduler has dropped its plan by now, and has yet to name the victims."""
        site, request = self._site, claim.request
        ahead, end = self.order.passed_before(request), end_of(request, site.now)
        among = ~mask({rank for each in plan.values() if each.start < end for rank in ids(each.ranks)})
        is_unchanged = not (self.is_hurried or self._has_granted) and (plan or not ahead or site.is_simple)
        self.claims.check_new(claim, among if is_unchanged else None, ahead)

    # At rest

    def check_at_rest(self, thoroughly: bool) -> None:
        site = self._site
        if self._checked_at == self.broker.runtime.clock:
            return
        self._look()
        self._checked_at = site.now
        self.books.check(self.scheduler)
        for request in site.waiting.values():
            if not site.is_possible(request) and not is_satisfiable(site, request.shape, request.queue):
                raise Broken("liveness", f"job {request.job} can never be met, and is left to wait")
        self.claims.check_at_rest()
        if site.waiting or thoroughly:
            self.claims.ripe_at.clear()
            walk = self.order.walk()
            for job, time in self.claims.ripe_at.items():
                self._check_alarm(site.waiting[job], time)
            if site.reservations:
                self._check_reservation_alarms(getattr(self.scheduler, "_scan", None))
            if thoroughly:
                self.books.check_counts(self.scheduler, walk.profile, self.order.starts, self.claims)

    def _check_reservation_alarms(self, scan: Any) -> None:
        """A job may have to leave the line, once it would no longer end before a reservation. One that has
        left it is due a planned start as the end of a reservation draws near."""
        site = self._site
        in_line = [claim.request for claim in self.claims.claims.values()]
        for request, each in product([*in_line, *(scan.passed.values() if scan else ())], site.reservations):
            if request.duration and not request.terms.reservation:
                self._check_alarm(request, each.start - request.duration)
        if scan is None:
            return
        planned = {*scan.plan.starts, *(request.job for request in scan.to_plan)}
        nearing = [each.end - site.bounds.horizon_s for each in site.reservations]
        for job in sorted(scan.reserved_out - planned):
            if site.policies[site.waiting[job].queue].depth > 1:
                self._check_alarm(site.waiting[job], min([at for at in nearing if at > site.now], default=0))

    def _check_alarm(self, request: Alloc, time: float) -> None:
        if self._site.now <= time < self.broker.timers.next_due - 2 * LEAST_DELAY_S:
            raise Broken("liveness", f"nobody will look at job {request.job} at {time}")

    def ask(self, requests: list[Alloc], for_estimates: bool) -> None:
        site, broker = self._site, self.broker
        self.books.outdate()
        answers = [broker.ask(sched.WhyWaiting(request.job)) or "" for request in requests]
        estimates = broker.ask(sched.Estimates()) if for_estimates else None
        self._look()
        self._aside = len(self.scheduler.set_aside)
        walk = self.order.walk()
        self.order.remember()
        self.books.check_counts(self.scheduler, walk.profile, self.order.starts, self.claims)
        # Jobs that the scan has not reached may not have been set aside yet.
        is_sure = not (walk.reserved_out and (walk.unseen or walk.impossible))
        may_miscount = site.bounds.page_keys < len(site.waiting) and self._some_are_aside(walk)
        for request, answer in zip(requests, answers, strict=True):
            if request in walk.passed or (is_sure and not may_miscount):
                due = Why(site, self.claims, walk, request).text()
                expect("shown", f"`why` of job {request.job}", self._less_rivals(walk, request, answer), due)
        if estimates is not None and is_sure and not walk.unplanned and not self.claims.claims:
            expect("shown", "the estimates", estimates, self.order.estimates(walk))

    def ask_early(self) -> None:
        """Before a pass that is due. The plan that this makes is checked as if a step had made it."""
        self.books.outdate()
        self.broker.ask(sched.Estimates())
        self._stepped()

    def _some_are_aside(self, walk: Walk) -> bool:
        return len(walk.passed) + len(walk.unseen) < len(self._site.waiting)

    def _less_rivals(self, walk: Walk, request: Alloc, answer: str) -> str:
        """sched-simple names the jobs of other queues that want the same pools, in no set order."""
        if not self._site.is_simple or request not in (*walk.passed, *walk.unseen):
            return answer
        rivals = {
            f58(each.job)
            for each in self._site.waiting.values()
            if each.queue != request.queue and place_in_line(each) < place_in_line(request)
            if dict(each.shape.pools).keys() & dict(request.shape.pools)
        }
        in_line = {f58(each.job) for each in walk.passed}
        found = re.search(r" ?It shares a pool with ([^.]*), ahead in another queue\.", answer)
        named = set(re.findall(r"ƒ\w+", found[1] if found else ""))
        if not named <= rivals or len(named) < min(len(rivals & in_line), MOST_NAMED):
            raise Broken("shown", f"`why` of job {request.job} must name {rivals}: {answer}")
        return answer.replace(found[0], "").strip() or "It is about to start." if found else answer
