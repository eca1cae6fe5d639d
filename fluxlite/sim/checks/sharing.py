"""Preemption takes only jobs that allow it, for a job that then starts. Reservations hold, and are kept."""

import math
from collections.abc import Iterator

from fluxlite.config.policy import preemptible_after
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.resource import ResourcesChanged
from fluxlite.messages.sched import Alloc, Grant, Preempt, SchedulerReady, Withdraw
from fluxlite.plugins.sched_common.scheduler import Scheduler
from fluxlite.sim.checks.check import Check
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.clients import Request
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt, Violation
from fluxlite.sim.eventlogs.sharing import Booking, trespasses, wrong_preemptions

_ROWS = "SELECT name, t_start, t_end, ranks, t_made, t_withdrawn FROM reservations"


def stored_bookings(world: World) -> list[Booking]:
    return [Booking.of(*row) for row in world.disk.database.execute(_ROWS)]


class Preemptions(Check):
    feature = "Preemption"
    stock_only = True
    messages = Preempt, Alloc, Withdraw, Grant, SchedulerReady, ResourcesChanged

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._asked = self.other(Jobs).asked
        self._waiting: set[int] = set()
        self._owed: set[int] = set()  # Jobs that have preempted, for which nothing has changed since.
        self._victims: set[int] = set()  # Their grants.
        self._excused: set[int] = set()  # Something changed while their victims were still being told.
        self._config: object = None
        self._policy_s = 0.0  # The policy's `after`, when the scheduler had last caught up.

    def posted(self, rank: int, message: object) -> None:
        if isinstance(message, Preempt):
            self._victims.add(message.grant)
            if message.preemptor not in self._excused:
                self._owed |= self._waiting & {message.preemptor}
        elif isinstance(message, Alloc):
            self._waiting.add(message.job)
            self._owed.discard(message.job)
        elif isinstance(message, Withdraw | Grant):
            job = message.job if isinstance(message, Withdraw) else message.request.job
            self._waiting.discard(job)
            self._owed.discard(job)
        else:
            self._excused |= self._owed
            self._owed.clear()

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        for attempt, entry in news:
            if entry.name == "exception" and "preemptor" in entry.context:
                job, ran_s = attempt.job, entry.timestamp - (attempt.t_alloc or 0.0)
                if ran_s + 0.01 < self._allowed_after(job):
                    self.fail("preemption", f"job {f58(job)} was preempted, and did not allow that yet", job)

    def omissions(self) -> Iterator[Violation]:
        jobs = self.record.audit.jobs
        for job in jobs.values():
            yield from wrong_preemptions(jobs, job)

    def _allowed_after(self, job: int) -> float:
        leader = self.world.leader
        by_policy = min(self._policy_s, _policy_s(leader) if leader else 0.0)
        return min(by_policy, float(self._asked[job].system.get("preemptible-after", math.inf)))

    def settled(self, leader: SimBroker) -> None:
        scheduler = self.record.scheduler()
        if not leader.slices:
            self._policy_s = _policy_s(leader)
            self._excused.clear()
        if scheduler is None or scheduler.reserved or self._config is not leader.config:
            self._config = leader.config
            self._owed.clear()
        elif _may_be_spread_otherwise(scheduler):
            self._owed.clear()
        elif not leader.slices:
            self._victims &= scheduler.holdings.keys()
            for job in (
                () if self._victims or any(h.preemptor for h in scheduler.holdings.values()) else self._owed
            ):
                self.fail(
                    "preemption", f"the victims of job {f58(job)} have gone, and it has not started", job
                )


def _policy_s(leader: SimBroker) -> float:
    after_s = preemptible_after(leader.config, "")
    return math.inf if after_s is None else after_s


def _may_be_spread_otherwise(scheduler: Scheduler) -> bool:
    """Of several claims, one for slots on any nodes may start with other numbers on each than it claimed."""
    claims = scheduler.preemption.claims.values() if scheduler.preemption else ()
    return len(claims) > 1 and any(each.ranks.bit_count() > 1 for each in claims)


class ReservationsHold(Check):
    feature = "Reservations"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._asked = self.other(Jobs).asked
        self._deleted: set[str] = set()  # Or about to be.
        self.bookings: list[Booking] = []  # As of the last commit. The journal is closed when a run ends.

    def requested(self, request: Request) -> None:
        if request.topic == "reservation.delete":
            self._deleted.add(request.body["name"])

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        bookings = self.bookings = stored_bookings(self.world)
        for attempt, entry in news:
            if entry.name in ("alloc", "resource-update"):
                for wrong in trespasses(attempt, bookings):
                    self.fail(wrong.invariant, wrong.text, *wrong.jobs)
            elif entry.name == "exception" and entry.context["type"] == "alloc-check":
                if "reservation" in entry.context["note"]:
                    self.fail("reservation", f"job {f58(attempt.job)}: {entry.context['note']}", attempt.job)
            elif entry.name == "exception" and entry.context["note"].startswith("there is no reservation"):
                self._check_gone(attempt.job, entry.timestamp, bookings)

    def _check_gone(self, job: int, time: float, bookings: list[Booking]) -> None:
        name = self._asked[job].system["reservation"]
        has_ended = any(each.name == name and each.end <= min(time, each.withdrawn) for each in bookings)
        if not (has_ended or name in self._deleted):
            self.fail("I2", f"job {f58(job)} failed for want of {name}, which was only being changed", job)

    def settled(self, leader: SimBroker) -> None:
        if (scheduler := self.record.scheduler()) is None or "reservations" not in leader.modules:
            return
        now, stored = self.now(), stored_bookings(self.world)
        standing = {each[:4] for each in stored if each.end > now and each.withdrawn == math.inf}
        known = {
            (each.name, each.start, each.end, each.ranks) for each in scheduler.reserved if each.end > now
        }
        if known != standing:
            self.fail("I3", f"the scheduler has the reservations {sorted(known)}, not {sorted(standing)}")
