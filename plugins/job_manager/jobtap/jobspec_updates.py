"""Changing the jobspec of a job that has been accepted, for its user or for a plugin."""

from typing import Any

from fluxlite.errors import Error
from fluxlite.formats import document
from fluxlite.formats.jobspec import Summary
from fluxlite.jobtap import Reject
from fluxlite.plugins.job_manager.alloc.queues import Queues
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.exec.tasks import Tasks
from fluxlite.plugins.job_manager.exec.time_limits import TimeLimits
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher
from fluxlite.plugins.job_manager.model import events, jobspec_checks
from fluxlite.plugins.job_manager.model.job import Job
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.table import JobTable

DURATION = "attributes.system.duration"

# Fields of a `Summary`, and their words in a message. The first have had their effect at submission.
_FIXED_AT_SUBMISSION = {"dependencies": "dependencies", "bypass": "alloc-bypass"}
_FIXED_AT_ALLOC = {
    "shape": "resources and constraints",
    "queue": "queue",
    "reservation": "reservation",
    "bank": "bank",
    "preemptible_after": "preemptibility",
}


class JobspecUpdates:
    def __init__(
        self,
        table: JobTable,
        store: JobStore,
        queues: Queues,
        scheduling: Scheduling,
        tasks: Tasks,
        time_limits: TimeLimits,
        dispatcher: Dispatcher,
    ) -> None:
        self._table, self._store, self._queues, self._scheduling = table, store, queues, scheduling
        self._tasks, self._time_limits, self._dispatcher = tasks, time_limits, dispatcher
        self._prioritizing = False

    def validate(
        self, job: Job, summary: Summary, event: events.JobspecUpdate, *, fit: bool = True, limits: bool
    ) -> None:
        """The checks see the job as it would be. It is the job itself, since a plugin may keep its view."""
        before = job.summary, job.updates
        job.summary, job.updates = summary, event.over(job.updates)
        try:
            if fit:
                self._scheduling.check_feasible(job)
            self._dispatcher.consult(job, "job.validate", None if limits else "limits")
        finally:
            job.summary, job.updates = before

    def record(self, job: Job, summary: Summary, event: events.JobspecUpdate) -> None:
        retimed = summary.duration != job.summary.duration or DURATION in event.values
        self._table.update(job, summary, event)
        if job.state == "SCHED" and not self._prioritizing:  # `job.priority.get` may update it too.
            self._prioritizing = True
            self._scheduling.prioritize(job)
            self._prioritizing = False
        elif job.allocation is not None and retimed:
            self._time_limits.revise(job, job.allocation)
        self._queues.wake_waiters()

    def by_plugin(self, job: Job, changes: dict[str, Any]) -> None:
        """A change to what is so already is none, so a callback that makes it can be called again."""
        if job.fatal:
            return
        try:
            jobspec = self._store.jobspec_to_change(job, changes)
            summary, event = jobspec_checks.revise(jobspec, changes)
            if document.dump(document.updated(jobspec, event.values)) == document.dump(jobspec):
                return
            self._check(job, summary, event)
        except Error as error:
            raise Reject(f"its jobspec cannot be updated: {error}") from None
        self.record(job, summary, event)

    def _check(self, job: Job, summary: Summary, event: events.JobspecUpdate) -> None:
        old, allocation = job.summary, job.allocation
        if job.id in self._tasks.runs or job.state == "CLEANUP":
            raise Error("the job has started")
        jobspec_checks.check_room(job, times=2)
        changed = {name for name in old.__struct_fields__ if getattr(old, name) != getattr(summary, name)}
        for name, what in _FIXED_AT_SUBMISSION.items():
            if name in changed:
                raise Error(f"{what} can change only during job.create")
        for name, what in _FIXED_AT_ALLOC.items() if allocation else ():
            if name in changed:
                raise Error(f"its {what} cannot change once it is placed")
        if "queue" in changed:
            self._queues.check_open(summary.queue)
        if allocation is not None and "duration" in changed:
            self._time_limits.check_extension(job, allocation, summary.duration)
        # The owner may have let it past a limit, and that must not fail it over a variable.
        resized = bool(changed & {"shape", "queue", "duration", "reservation", "bank"})
        self.validate(job, summary, event, fit=resized and allocation is None, limits=resized)
