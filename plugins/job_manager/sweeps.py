"""The active sweeps: their counts, their cancelling and their ends.

One point costs the same however many there are. What concerns every job of a sweep is recorded in
the sweep, which `alloc/sweep_limits.py` obeys at once, and its jobs are then visited in slices.
"""

from typing import Protocol

from fluxlite.broker.module_context import Host
from fluxlite.broker.timers import Timer
from fluxlite.errors import Error
from fluxlite.formats import jobid
from fluxlite.plugins.job_manager.model.job import Job
from fluxlite.plugins.job_manager.model.sweep import Cancellation, Sweep
from fluxlite.plugins.job_manager.store.sweeps import SweepStore
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import Walk

SILENCE_S = 60.0  # After this, a client that had more jobs to submit is taken to have died.


class Listener(Protocol):
    def tell_of_sweep(self, sweep: Sweep, topic: str) -> None:
        """The topic is sweep.started or sweep.ended."""


class SweepTable:
    listeners: tuple[Listener, ...]

    def __init__(self, host: Host, table: JobTable, store: SweepStore) -> None:
        self._host, self._table, self._store = host, table, store
        self.active: dict[int, Sweep] = {}
        self.restricted: set[int] = set()  # Those that have had a limit or a cancel. Others skip the checks.
        self._to_review: dict[int, Sweep] = {}
        self._walks: dict[int, Walk] = {}  # The latest of each sweep.
        self._silences: dict[int, Timer] = {}
        for sweep in store.active():
            self._activate(sweep)

    def _activate(self, sweep: Sweep) -> None:
        self.active[sweep.id] = sweep
        if sweep.record.max_running or sweep.record.cancellation:
            self.restricted.add(sweep.id)

    def count(self, job: Job) -> None:
        """One that has been recovered."""
        sweep = self.active[job.sweep]
        sweep.add(job)
        sweep.running += job.id in self._table.running

    def recover(self) -> None:
        for sweep in self.active.values():
            if sweep.record.open:
                self.keep_open(sweep)
            if sweep.record.cancellation is not None:
                self.visit(sweep)

    def get(self, id: int) -> Sweep | None:
        """The sweep, active or not, that has this job or began with it."""
        job = self._table.active.get(id)
        return self._store.get(job.sweep if job else self._store.of_job(id) or id)

    def of(self, job: Job) -> Sweep | None:
        return self._store.get(job.sweep) if job.sweep else None

    def job_at(self, sweep: Sweep, index: int) -> Job | None:
        points = self._store.points(sweep.id, index, 1)
        return self._table.find(points[0].job) if points and points[0].at == index else None

    def find(self, id: int) -> Sweep:
        sweep = self.get(id)
        if sweep is None:
            how = "does not exist" if self._table.find(id) is None else "is not in a sweep"
            raise Error(f"job {jobid.f58(id)} {how}")
        return sweep

    # Jobs come and go

    def join(self, sweep: Sweep, job: Job, replaced: Job | None) -> None:
        """`keep_open` or `close` must follow, after the last job of a request."""
        record = sweep.record
        if not sweep.active:
            self._activate(sweep)
            record.name, record.t_inactive = record.name or job.summary.name, 0.0
        sweep.add(job)
        record.last_job = job.id
        if replaced is None:
            record.points += 1
            record.last_index = job.index
        else:
            record.count(replaced, -1)
            self._store.mark_replaced(replaced.id)

    def run_began(self, job: Job) -> None:
        sweep = self.active[job.sweep]
        sweep.running += 1
        if sweep.running == sweep.active:
            self._review_soon(sweep)

    def attempt_ended(self, job: Job, had_resources: bool) -> None:
        sweep = self.active[job.sweep]
        sweep.running -= had_resources
        if job.state == "INACTIVE":
            sweep.active -= 1
            sweep.record.count(job, 1)
            self._store.save_counts(sweep)
            if sweep.running == sweep.active:
                self._review_soon(sweep)
        else:
            sweep.start_told = False  # It waits again, and a job may now come that waits for the start.

    # A sweep that takes several requests does not end between them

    def keep_open(self, sweep: Sweep) -> None:
        self._set_open(sweep, True)
        self._silences[sweep.id] = self._host.call_later(SILENCE_S, self.close, sweep, False)

    def close(self, sweep: Sweep, whole: bool) -> None:
        """A client that was only slow opens it again with its next request."""
        sweep.record.whole |= whole
        self._set_open(sweep, False)
        self._review_soon(sweep)
        if not sweep.active:
            self._store.drop_if_empty(sweep)

    def _set_open(self, sweep: Sweep, open: bool) -> None:
        if (silence := self._silences.pop(sweep.id, None)) is not None:
            silence.cancel()
        self._activate(sweep)
        sweep.record.open, sweep.start_told = open, False
        self._store.save(sweep)

    def _review_soon(self, sweep: Sweep) -> None:
        if not self._to_review:
            self._host.defer(self._review)
        self._to_review[sweep.id] = sweep

    def _review(self) -> None:
        """Listeners hear of a sweep's end after that of its last job, and in the same commit."""
        self._table.settle()
        sweeps, self._to_review = self._to_review, {}
        for sweep in sweeps.values():
            if sweep.started and not sweep.start_told:
                sweep.start_told = True
                self._tell(sweep, "sweep.started")
            if sweep.ended and sweep.id in self.active:
                del self.active[sweep.id]
                self.restricted.discard(sweep.id)
                sweep.record.t_inactive = self._table.now()
                self._store.save(sweep)
                self._walks.pop(sweep.id, None)
                self._tell(sweep, "sweep.ended")

    def _tell(self, sweep: Sweep, topic: str) -> None:
        for listener in self.listeners:
            listener.tell_of_sweep(sweep, topic)

    # What concerns every job of a sweep

    def record_limit(self, sweep: Sweep, max_running: int) -> None:
        sweep.record.max_running = max_running
        self._store.save(sweep)
        if sweep.id in self.active:
            self._activate(sweep)

    def cancel(self, sweep: Sweep, userid: int, note: str) -> None:
        sweep.record.cancellation = Cancellation(sweep.record.last_job, userid, note)
        self.close(sweep, whole=False)
        self.visit(sweep)

    def enforce_cancel(self, job: Job) -> bool:
        """Whether the cancelling of its sweep covers a job. If so, the job has its exception by now."""
        cancellation = self.active[job.sweep].record.cancellation
        if cancellation is None or job.id > cancellation.last_job:
            return False
        if not any(fault.type == "cancel" and fault.severity == 0 for fault in job.faults):
            self._table.raise_exception(job, "cancel", cancellation.note, userid=cancellation.userid)
        return True

    def visit(self, sweep: Sweep) -> None:
        """Have each of its active jobs cancelled if it is to be, and else advanced."""
        if sweep.id not in self.active:
            return
        if (earlier := self._walks.get(sweep.id)) is not None:
            earlier.stopped = True
        walk = self._walks[sweep.id] = Walk(self._visit_job, sweep.record.last_job)
        self._host.in_slices(self._table.walks.steps(walk, sweep.job_ids()))

    def _visit_job(self, job: Job) -> bool:
        if not self.enforce_cancel(job):
            self._table.touch(job)
        return True
