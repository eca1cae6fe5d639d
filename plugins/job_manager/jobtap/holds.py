"""Holds: how plugins keep a job waiting, and how the job manager sees that each one ends.

The eventlog says which holds are open. What is here is only who is working on them, and is built
again after a restart by calling the plugins.
"""

import signal
from collections.abc import Awaitable, Callable, Iterable, KeysView, Mapping
from typing import Protocol

import msgspec

from fluxlite.broker.module_context import Host
from fluxlite.broker.runtime import Cancellable
from fluxlite.broker.timers import Timer
from fluxlite.errors import Error
from fluxlite.formats import idset
from fluxlite.formats.job_map import JobMap
from fluxlite.formats.rank_mask import RANK_0, Ranks
from fluxlite.formats.text import printable
from fluxlite.jobtap import Reject
from fluxlite.messages.exec import Key, Outcome, Unit
from fluxlite.plugins.job_manager.exec.tasks import Tasks
from fluxlite.plugins.job_manager.exec.units import UnitRun
from fluxlite.plugins.job_manager.jobtap.containment import Containment, Failed
from fluxlite.plugins.job_manager.jobtap.loader import Source
from fluxlite.plugins.job_manager.jobtap.plugin import LoadedPlugin
from fluxlite.plugins.job_manager.jobtap.suspension import Suspension
from fluxlite.plugins.job_manager.model import events, json_values
from fluxlite.plugins.job_manager.model.job import HoldKey, HoldRecord, Job
from fluxlite.plugins.job_manager.table import NOTE_LIMIT_CHARS, JobTable

# As wait statuses.
CANCELLED = int(signal.SIGTERM)
FAILED = 1 << 8

Done = Callable[[Mapping[int, Outcome]], object]


class Hold:
    """Implements `fluxlite.jobtap.Hold`."""

    def __init__(
        self, holds: "Holds", job: Job, key: HoldKey, record: HoldRecord, plugin: LoadedPlugin
    ) -> None:
        self.job = job
        self.key = key
        self.record = record
        self.plugin = plugin
        self.holds = holds
        self.cancellable = True
        self.resumed = False  # It was opened before this job manager started.
        self.taken_in = 0  # The number of the call to a plugin that last asked for it.
        self.gate: Gate | None = None
        self.unit: UnitRun | None = None
        self.last = False
        self._done: Done | None = None
        self._reported_to: LoadedPlugin | None = None

    @property
    def open(self) -> bool:
        holds = self.job.holds
        return self.record.status is None and holds is not None and holds.get(self.key) is self.record

    @property
    def status(self) -> int | None:
        return None if self.open else CANCELLED if self.record.status is None else self.record.status

    @property
    def cancelled(self) -> bool:
        return self.cancellable and self.record.interrupted

    @property
    def busy(self) -> bool:
        """Something is under way that will finish it."""
        return self.gate is not None or self._done is not None

    def finish(self, status: int = 0, note: str = "", ranks: Iterable[int] = ()) -> None:
        check_status(status)
        if not self.open or not self.holds.host.open:
            return
        if not status and self.unit is not None and self.unit.cut_short:
            status, note = CANCELLED, note or "it was stopped"
        job, (kind, plugin, name), table = self.job, self.key, self.holds.table
        note, where = printable(note[-NOTE_LIMIT_CHARS:]), idset.encode(ranks)
        if kind != "dependency" or not status:
            closed = events.CLOSED[kind](
                description=name, status=int(status), plugin=plugin, ranks=where, note=note
            )
            table.post(job, closed)
        self.holds.drop(self)
        if status and kind != "epilog" and not job.fatal:
            cause = f"{kind} {name} failed{f' on rank {where}' if where else ''}{f': {note}' if note else ''}"
            if job.state == "NEW":
                raise Reject(cause)
            table.raise_exception(job, kind, cause)

    def run(self, unit: Unit, done: Done, ranks: Iterable[int] | None = None, *, last: bool = False) -> None:
        unit = checked_unit(self.key, unit)
        if not self.open:
            return
        if self._reported_to is self.plugin:
            raise Error("a hold runs one unit: open another")
        mask = self.job.granted.held if ranks is None else idset.to_ranks(idset.encode(ranks))
        self._done, self.last = done, last
        if self.unit is None:
            self.unit = self.holds.unit_run(self.job, self.key, unit, self._progressed)
            self.unit.begin(mask, resumed=self.resumed, stopping=self.cancelled)
        self._progressed()

    def wind_up(self, note: str) -> None:
        """Fail a prolog that nobody works on. It may have left a unit running, which must go first."""
        self._done = lambda failures: self.finish(FAILED, note)
        self.unit = self.holds.unit_run(self.job, self.key, Unit(self.key.name, ()), self._progressed)
        leader = RANK_0  # A unit that is not run on every node is run there.
        self.unit.begin(self.job.granted.held | leader, resumed=True, stopping=True)
        self._progressed()

    def _progressed(self) -> None:
        assert self.unit is not None
        if not self.unit.waiting:
            self.holds.host.defer(self._report)
        elif self.last and self.unit.outcomes:
            self.holds.release_soon(self.job)

    def _report(self) -> None:
        done, self._done = self._done, None
        if done is None or self.unit is None or not self.open:
            return
        self._reported_to = self.plugin
        called = self.holds.containment.call(
            self.plugin, f"the end of {self.key.name}", self.job, done, self.unit.failures
        )
        if called is Failed:
            self.holds.call_failed(self.plugin, self.job)
            self.finish(FAILED)
        elif self.cancelled:
            self.finish(CANCELLED)

    def cancel(self) -> None:
        """It finishes only when whatever works on it has stopped."""
        if self.gate is not None:
            self.gate.cancel()
        elif self.unit is not None and self._done is not None:
            self.unit.stop()
        else:
            self.finish(CANCELLED)


def check_status(status: object) -> None:
    if not isinstance(status, int) or not 0 <= status < 2**31:
        raise Error(f"a hold's status is a whole number from 0, not {status!r}")


def checked_unit(key: HoldKey, unit: Unit) -> Unit:
    """A wrong type fails here, not on a node."""
    if key.kind == "dependency":
        raise Error("only a prolog or an epilog can run a unit")
    return msgspec.json.decode(json_values.encode(unit), type=Unit)


class Gate:
    """The task of an async callback. Its hold finishes when it has returned, or unwound."""

    def __init__(self, hold: Hold, topic: str, callback: Callable[[], Awaitable[object]]) -> None:
        self.hold = hold
        self.plugin = hold.plugin
        self._topic = topic
        self._callback = callback
        self._task: Cancellable | None = None
        hold.gate = self
        hold.holds.host.after_commit(self._start)

    def _start(self) -> None:
        if self.hold.gate is self:
            self._task = self.hold.holds.host.start_task(self._run)

    async def _run(self) -> None:
        hold, status = self.hold, CANCELLED
        try:
            called = await hold.holds.containment.call_async(
                self.plugin, self._topic, hold.job, self._callback
            )
            status = FAILED if called is Failed else 0
        finally:
            self._end(status)

    def _end(self, status: int) -> None:
        if self.hold.gate is self:
            self.hold.gate = None
            self.hold.finish(status)

    def cancel(self) -> None:
        if self._task is None:
            self._end(CANCELLED)
        else:
            self._task.cancel()

    def disown(self) -> None:
        """End the task, and leave the hold as it is."""
        self.hold.gate = None
        if self._task is not None:
            self._task.cancel()


class Releaser(Protocol):
    def give_back(self, job: Job, ranks: Ranks, entry: events.Event) -> None:
        """Post the entry, and let go of what the job holds on those ranks."""


class Holds:
    releaser: Releaser

    def __init__(
        self,
        host: Host,
        table: JobTable,
        tasks: Tasks,
        containment: Containment,
        suspension: Suspension,
        unit_run: Callable[[Job, HoldKey, Unit, Callable[[], None]], UnitRun],
    ) -> None:
        self.host, self.table, self.containment, self.unit_run = host, table, containment, unit_run
        self._tasks, self._suspension, self._watchdog = tasks, suspension, containment.watchdog
        self._live = JobMap[dict[HoldKey, Hold]]()
        self._release_timers: dict[int, Timer] = {}

    def mark(self) -> int:
        """A number that is less than the `taken_in` of just those holds that are taken from now on."""
        self._watchdog.calls += 1
        return self._watchdog.calls - 1

    def closed_record(self, job: Job, plugin: LoadedPlugin, key: HoldKey) -> HoldRecord | None:
        """The record of a hold that has finished or cannot open. Raises if it is asked for out of turn."""
        record = job.holds.get(key) if job.holds else None
        if record is not None:
            return None if record.status is None else record
        if plugin.removed and not any(other.plugin == key.plugin for other in job.holds or ()):
            return HoldRecord(status=0)
        is_active = self.table.owns(job)
        if is_active and self._is_time_for(job, key):
            return None
        if job.fatal or not is_active:
            return HoldRecord(CANCELLED, interrupted=True)
        raise Error(f"this is not the time for a {key.kind} hold: job {job} is in state {job.state}")

    def take(self, job: Job, plugin: LoadedPlugin, key: HoldKey, cancellable: bool) -> Hold:
        if (closed := self.closed_record(job, plugin, key)) is not None:
            return Hold(self, job, key, closed, plugin)
        resumed = key in (job.holds or ())
        if not resumed:
            self.table.post(job, events.OPENED[key.kind](key.name, key.plugin))
        assert job.holds is not None
        record = job.holds[key]

        live = self._live.setdefault(job.id, {})
        hold = live.get(key)
        plugin.open_holds += 1
        if hold is None:
            hold = live[key] = Hold(self, job, key, record, plugin)
            hold.resumed = resumed
        else:
            hold.plugin.hold_gone()
        hold.plugin, hold.taken_in = plugin, self._watchdog.calls
        hold.cancellable = cancellable or key.kind == "dependency"
        return hold

    def _is_time_for(self, job: Job, key: HoldKey) -> bool:
        match key.kind:
            case "dependency":
                return job.state in ("NEW", "DEPEND")
            case "prolog":
                return job.state == "RUN" and job.id not in self._tasks.runs
            case "epilog":
                return job.step in ("ENDING", "EPILOG")

    def of(self, job: Job) -> list[Hold]:
        return list(self._live.get(job.id, {}).values())

    @property
    def job_ids(self) -> KeysView[int]:
        """The jobs with a hold that some plugin works on."""
        return self._live.keys()

    def adopt(self, rank: int, key: Key) -> None:
        if (job := self.table.running.get(key.job)) is not None:
            self.table.walks.catch_up(job)  # A plugin that is being installed may not have got to it yet.
        for hold in self._live.get(key.job, {}).values():
            if hold.unit is not None and hold.unit.key == key:
                hold.unit.adopt(rank)

    def is_parked(self, key: Key) -> bool:
        return self._suspension.has_unit(key)

    def close(self) -> None:
        self.host.dispose(self._live)

    # Ending

    def drop(self, hold: Hold) -> None:
        """The hold is no longer open."""
        job = hold.job
        live = self._live[job.id]
        del live[hold.key]
        if not live:
            del self._live[job.id]
            if (timer := self._release_timers.pop(job.id, None)) is not None:
                timer.cancel()
        elif hold.key.kind == "epilog":
            self.release_soon(job)
        if hold.gate is not None:
            hold.gate.disown()
        if hold.unit is not None:
            hold.unit.close()
        hold.plugin.hold_gone()

    def interrupt(self, job: Job) -> None:
        """The job has had a fatal exception."""
        for hold in self.of(job):
            if hold.key.kind == "dependency":
                self.drop(hold)
            elif hold.cancelled:
                hold.cancel()

    def drop_all(self, job: Job) -> None:
        for hold in self.of(job):
            self.drop(hold)

    def call_failed(self, plugin: LoadedPlugin, job: Job) -> None:
        """The latest call to the plugin has raised, so nothing will finish the holds that it took."""
        if plugin.staging is not None:
            plugin.do_to(job, self.fail_all, plugin, job)
        else:
            self._fail(job, lambda hold: hold.taken_in == self._watchdog.calls)

    def fail_all(self, plugin: LoadedPlugin, job: Job) -> None:
        self._fail(job, lambda hold: hold.plugin is plugin)

    def _fail(self, job: Job, is_orphaned: Callable[[Hold], bool]) -> None:
        for hold in self.of(job):
            if is_orphaned(hold) and not hold.busy:
                hold.finish(FAILED)

    def close_unclaimed(self, job: Job, key: HoldKey, mark: int) -> None:
        """Finish a hold if its plugin, called again since the mark, has not taken it up."""
        hold = self._live.get(job.id, {}).get(key)
        record = (job.holds or {}).get(key)
        if record is None or record.status is not None:
            return
        if hold is not None and (hold.busy or hold.taken_in > mark):
            return
        # A dependency that is no longer asked for has been met. Of other work we cannot know that.
        status, note = (
            (0, "") if key.kind == "dependency" else (FAILED, "its plugin did not take it up again")
        )
        if hold is None:
            hold = self.take(job, LoadedPlugin(self.host, Source(key.plugin)), key, cancellable=True)
        if key.kind == "prolog" and hold.unit is None:
            hold.wind_up(note)
        else:
            hold.finish(status, note)

    # A slow node does not hold a job's others

    def release_soon(self, job: Job) -> None:
        if job.id not in self._release_timers:
            host = self.host
            self._release_timers[job.id] = host.call_later(
                host.config.job_manager.release_after, self._release, job
            )

    def _release(self, job: Job) -> None:
        del self._release_timers[job.id]
        if job.step != "EPILOG":
            return
        allocation = job.granted
        done = allocation.held & ~allocation.lost
        for key in job.holds_open():
            hold = self._live.get(job.id, {}).get(key)  # None if its plugin is suspended.
            if hold is None or hold.unit is None or not hold.last:
                return
            done &= hold.unit.passed
        if done and done != allocation.held:
            self.releaser.give_back(job, done, events.PartialFree(idset.from_mask(done)))
