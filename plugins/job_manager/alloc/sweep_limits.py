"""Which of a sweep's waiting jobs the scheduler may know of.

A sweep with a limit has that many places. A job has one from when it is offered to the scheduler
until its attempt ends. The others are held here, so no other job queues behind them.
"""

from collections.abc import Iterator

from fluxlite.broker.module_context import Host
from fluxlite.formats.job_map import JobMap
from fluxlite.formats.sorted_keys import SortedKeys
from fluxlite.plugins.job_manager.model.job import MAX_PRIORITY, Job
from fluxlite.plugins.job_manager.model.sweep import Sweep
from fluxlite.plugins.job_manager.sweeps import SweepTable
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import CHANGE_COST

_ID_BITS = 64


class _Line:
    """A sweep's waiting jobs. Held ones leave by priority, and then in order of submission."""

    def __init__(self) -> None:
        self.offered: JobMap[None] = JobMap()  # Once a limit is lifted, all of them.
        self.held: JobMap[int] = JobMap()  # Each job's key: one number, as there may be a million.
        self._keys = SortedKeys()

    def hold(self, job: Job) -> None:
        key = (MAX_PRIORITY - job.priority) << _ID_BITS | job.id
        if self.held.get(job.id) != key:
            self.drop(job.id)
            self.held[job.id] = key
            self._keys.add(key)

    def drop(self, id: int) -> None:
        if (key := self.held.pop(id, None)) is not None:
            self._keys.remove(key)

    def offer_next(self) -> int:
        assert self._keys.first is not None
        self.drop(id := self._keys.first % (1 << _ID_BITS))
        self.offered[id] = None
        return id


class SweepLimits:
    def __init__(self, host: Host, table: JobTable, sweeps: SweepTable) -> None:
        self._host, self._table, self._sweeps = host, table, sweeps
        self.restricted = sweeps.restricted
        self._lines: dict[int, _Line] = {}
        self._to_fill: dict[int, None] = {}
        self._filling = False

    def admits(self, job: Job) -> bool:
        """If not, the job is cancelled, or it is held and will be advanced when it has a place."""
        record = self._sweeps.active[job.sweep].record
        if record.cancellation is not None and self._sweeps.enforce_cancel(job):
            return False
        line = self._lines.get(job.sweep)
        if line is None:
            if not record.max_running:
                return True
            line = self._lines[job.sweep] = _Line()
        if job.id in line.offered:
            return True
        line.hold(job)
        self._fill_soon(job.sweep)
        return False

    def leave(self, job: Job) -> None:
        """The job waits for no place now: it runs, has ended, or could not use one."""
        if (line := self._lines.get(job.sweep)) is not None:
            line.offered.pop(job.id, None)
            line.drop(job.id)
            self._fill_soon(job.sweep)

    def set_limit(self, sweep: Sweep, max_running: int) -> None:
        before = sweep.record.max_running
        self._sweeps.record_limit(sweep, max_running)
        line = self._lines.get(sweep.id)
        if max_running and (not before or max_running < before):
            if line is not None:
                line.offered = JobMap()
            self._sweeps.visit(sweep)
        if line is not None:
            self._fill_soon(sweep.id)

    def why(self, job: Job) -> str | None:
        line = self._lines.get(job.sweep)
        if line is None or job.id not in line.held:
            return None
        sweep = self._sweeps.active[job.sweep]
        if not (limit := sweep.record.max_running):
            return "Its sweep's limit has been lifted, and it is about to be queued."
        if self._filling and _has_room(sweep, line):
            return "A place in its sweep is free, and is about to be given out."
        ahead = f" and {len(line.offered)} queued" if line.offered else ""
        return (
            f"Its sweep is limited to {limit} at a time, and has {sweep.running} running{ahead}."
            f" `fluxlite sweep limit {sweep} N` changes the limit."
        )

    def _fill_soon(self, sweep: int) -> None:
        self._to_fill[sweep] = None
        if not self._filling:
            self._filling = True
            self._start_filling()

    def _start_filling(self) -> None:
        if self._table.review is None:
            self._host.in_slices(self._fill())
        else:  # The job that should have the next place may not have asked yet.
            self._table.after_review(self._start_filling)

    def _fill(self) -> Iterator[int]:
        """Give out the free places."""
        while self._to_fill:
            id = next(iter(self._to_fill))
            del self._to_fill[id]
            line, sweep = self._lines[id], self._sweeps.active.get(id)
            if sweep is not None and line.held and _has_room(sweep, line):
                self._to_fill[id] = None
                self._table.touch(self._table.active[line.offer_next()])
                yield CHANGE_COST
            elif not (line.held or line.offered):
                del self._lines[id]
        self._filling = False


def _has_room(sweep: Sweep, line: _Line) -> bool:
    return not 0 < sweep.record.max_running <= sweep.running + len(line.offered)
