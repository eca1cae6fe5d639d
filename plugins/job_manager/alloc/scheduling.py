"""The job manager's side of the scheduler protocol, which is in fluxlite/messages/sched.py."""

import math
from collections.abc import Iterator
from typing import Protocol

from msgspec.structs import replace

from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages import sched
from fluxlite.messages.broker import JournalChanged
from fluxlite.plugins.job_manager.alloc.avoidance import Avoidance
from fluxlite.plugins.job_manager.alloc.preemption import Preemption
from fluxlite.plugins.job_manager.alloc.queues import Queues
from fluxlite.plugins.job_manager.alloc.sweep_limits import SweepLimits
from fluxlite.plugins.job_manager.model import events
from fluxlite.plugins.job_manager.model.job import Allocation, Job
from fluxlite.plugins.job_manager.model.states import PENDING
from fluxlite.plugins.job_manager.reservations import Reservations
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import CHANGE_COST, Walk


class Policy(Protocol):
    """The site's say in which job starts when, and where."""

    may_avoid: bool  # Whether `avoided` is worth asking.

    def avoided(self, job: Job) -> Ranks: ...

    def priority(self, job: Job) -> int | None: ...

    def admits(self, job: Job, resources: ResourceSet | None) -> bool: ...


class Allocator(Protocol):
    def allocate(self, job: Job, grant: int, resources: ResourceSet) -> None:
        """Give a waiting job these resources. The grant is 0 if they are not from a scheduler."""


class Scheduling:
    policy: Policy
    allocator: Allocator

    def __init__(
        self,
        host: Host,
        table: JobTable,
        queues: Queues,
        limits: SweepLimits,
        reservations: Reservations,
        preemption: Preemption,
        avoidance: Avoidance,
    ) -> None:
        self._host = host
        self._table = table
        self._queues = queues
        self._limits = limits
        self._reservations = reservations
        self._preemption = preemption
        self._avoidance = avoidance
        self.last_grant = 0
        self._to_reprioritize: set[int | None] = set()
        self._to_reconsider: set[int | None] = set()
        self.reprioritizing = False
        self.priority_walks = 0  # How many have begun.
        self._premature: list[sched.Grant] = []  # Made before the scheduler knew of every job.

    # Priorities

    def prioritize(self, job: Job) -> None:
        """Post the job's priority, if it has a new one. With no plugin to give one, it waits."""
        priority = job.fixed_priority
        if priority is None:
            priority = self.policy.priority(job)
        if priority is not None and (
            job.state == "PRIORITY" or (job.state == "SCHED" and priority != job.priority)
        ):
            self._table.post(job, events.Priority(priority))

    def set_urgency(self, job: Job, urgency: int, userid: int) -> None:
        if job.state in ("NEW", *PENDING) and urgency != job.urgency:
            self._table.post(job, events.Urgency(userid, urgency))
            if job.state == "SCHED":
                self.prioritize(job)

    def pin_priority(self, job: Job, priority: int) -> None:
        if job.state == "PRIORITY":  # It is about to take a step.
            self._table.walks.catch_up(job)
        if job.state in ("NEW", *PENDING) and priority != job.pinned_priority:
            self._table.post(job, events.SetPriority(priority))
            if job.state in ("PRIORITY", "SCHED"):
                self.prioritize(job)

    def reprioritize(self, userid: int | None = None) -> None:
        """Ask again for the priorities of all waiting jobs, or of one user's. Jobs start meanwhile."""
        if self._table.recovering:
            self._table.touch_waiting(self.ask_again)
            return
        self._to_reprioritize.add(userid)
        self._begin_walk()

    def reconsider(self, userid: int | None = None) -> None:
        """Likewise, whether and where they may start. After a recovery that is asked anyway."""
        if not self._table.recovering:
            self._to_reconsider.add(userid)
            self._begin_walk()

    def _begin_walk(self) -> None:
        if not self.reprioritizing and (self._to_reprioritize or self._to_reconsider):
            self.reprioritizing = True
            self._host.in_slices(self._reprioritize())

    def _reprioritize(self) -> Iterator[int]:
        """All that is asked for during one walk shares the next."""
        users, self._to_reprioritize = self._to_reprioritize, set()
        in_doubt, self._to_reconsider = self._to_reconsider, set()

        def visit(job: Job) -> bool:
            if touched := job.state == "SCHED" and (None in in_doubt or job.userid in in_doubt):
                self._table.touch(job)
            return ((None in users or job.userid in users) and self.ask_again(job)) or touched

        walks = self._table.walks
        self.priority_walks += 1
        yield from walks.steps(Walk(visit, walks.last_id))
        self.reprioritizing = False
        self._begin_walk()

    def ask_again(self, job: Job) -> bool:
        if waits := job.state in ("PRIORITY", "SCHED"):
            self.prioritize(job)
        return waits

    # Asking

    def check_feasible(self, job: Job) -> None:
        if job.preset is None and (
            why_not := self._host.ask(sched.Feasible(job.summary.shape, job.summary.queue))
        ):
            raise Error(why_not)
        if job.summary.reservation:
            self._reservations.check(job)

    def request(self, job: Job) -> None:
        """Make what the scheduler knows of a job in SCHED match what the job now wants."""
        summary, old, limits = job.summary, job.request, self._limits
        held = job.priority == 0 or self._queues.why_stopped(summary.queue) is not None
        if summary.reservation and not self._reservations.admits(job):
            held = True
        if job.sweep in limits.restricted and not held and not limits.admits(job):
            self.withdraw(job)
        elif (
            held or not self.policy.admits(job, job.preset) or (job.preset and self._avoids(job, job.preset))
        ):
            self.withdraw(job)
            limits.leave(job)
        elif job.preset is not None:
            self.allocator.allocate(job, 0, job.preset)
        else:
            request = sched.Alloc(job.id, job.priority, summary.queue, summary.shape, summary.duration)
            if (
                summary.reservation
                or summary.preemptible_after is not None
                or job.preempted
                or self._preemption.by_queue
            ):
                self._add_terms(job, request)
            if self.policy.may_avoid and not self._narrow(job, request):
                self.withdraw(job)
                limits.leave(job)
            elif request != old:
                job.request = request
                self._host.send(request)

    def _narrow(self, job: Job, request: sched.Alloc) -> bool:
        ranks = self.policy.avoided(job)
        return job.state == "SCHED" and (not ranks or self._avoidance.narrow(request, ranks))

    def _avoids(self, job: Job, resources: ResourceSet) -> bool:
        if not self.policy.may_avoid:
            return False
        summary, ranks = job.summary, self.policy.avoided(job)
        return bool(ranks & resources.ranks) or job.state != "SCHED" or job.summary != summary

    def _add_terms(self, job: Job, request: sched.Alloc) -> None:
        name, after_s, ends_by = job.summary.reservation, self._preemption.allowed_after(job), math.inf
        if name:
            request.shape, request.duration, ends_by = self._reservations.request_of(job)
        preempted_by, preempted_at = job.preempted or ((), None)
        request.terms = sched.Terms(name, after_s, preempted_by, preempted_at, ends_by)

    def withdraw(self, job: Job) -> None:
        if job.request is not None:
            job.request = None
            self._host.send(sched.Withdraw(job.id))

    @handles
    def scheduler_ready(self, message: sched.SchedulerReady) -> None:
        self._table.touch_waiting(_forget_request)

    @handles
    def journal_changed(self, message: JournalChanged) -> None:
        self._table.touch_waiting()

    # Answers

    @handles
    def granted(self, grant: sched.Grant) -> None:
        if grant.id > self.last_grant:
            self.last_grant = grant.id
        job = self._still_asking(grant.request)
        if self._table.review is not None:
            self._premature.append(grant)
            self._table.after_review(self._return_premature)
        elif job is None or (job.sweep in self._limits.restricted and not self._limits.admits(job)):
            self._host.in_slices(self._give_back([grant]))
        elif (self.policy.may_avoid and self._avoids(job, grant.resources)) or (
            self._reservations.by_name and self._reservations.overtook(job, grant.resources)
        ):
            self._host.in_slices(self._give_back([grant]))
            self._table.touch(job)  # It asks again, for other nodes.
        elif (job.summary.reservation and not self._reservations.admits(job)) or not self.policy.admits(
            job, grant.resources
        ):
            self._host.in_slices(self._give_back([grant]))
            self._limits.leave(job)
        else:
            self.allocator.allocate(job, grant.id, grant.resources)

    def _return_premature(self) -> None:
        grants, self._premature = self._premature, []
        for grant in grants:
            if (job := self._table.active.get(grant.request.job)) is not None:
                self._table.touch(job)
        self._table.settle()
        self._host.in_slices(self._give_back(grants))

    def _give_back(self, grants: list[sched.Grant]) -> Iterator[int]:
        """In slices, or the scheduler might offer the same cores to a million cancelled jobs in one turn."""
        for grant in grants:
            self._host.send(sched.Free(grant.id))  # This grant, and no other (invariant I4).
            yield 2 * CHANGE_COST

    @handles
    def denied(self, denial: sched.Deny) -> None:
        job = self._still_asking(denial.request)
        if job is not None and self.policy.may_avoid and self._avoidance.is_to_blame(job, denial.request):
            self._table.touch(job)
        elif job is not None:
            self._table.raise_exception(job, "alloc", denial.note)

    def _still_asking(self, request: sched.Alloc) -> Job | None:
        self._table.settle()  # What has just happened to the job may replace its request.
        job = self._table.active.get(request.job)
        if job is None or job.request is not request:
            return None
        job.request = None
        if self._table.walks.before_decisions:
            self._table.walks.catch_up(job)
        return job if job.state == "SCHED" else None

    def free(self, allocation: Allocation, ranks: Ranks) -> None:
        if allocation.grant and ranks:
            self._host.send(
                sched.Free(allocation.grant, None if ranks == allocation.resources.ranks else ranks)
            )


def _forget_request(job: Job) -> None:
    """Have it sent again. The new scheduler may have got it already, so it must still be withdrawn."""
    if job.request is not None:
        job.request = replace(job.request, job=0)
