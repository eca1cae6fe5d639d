"""Invariant I9 in a running instance: waits for the disk are told and bounded, and clocks lose no time."""

from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import TASKS
from fluxlite.messages.jobs import RaiseException
from fluxlite.messages.streams import OutputWaits
from fluxlite.sim.checks.check import Check
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.shell import Run
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt

SLACK_S = 0.25
RETRIES_S = 3.0  # For the journal and job-output to look at the disk again.


class OutputLosses(Check):
    """`ending.py` demands that a job's output is whole, unless its loss has been told."""

    messages = (RaiseException,)

    def posted(self, rank: int, message: RaiseException) -> None:
        if message.type == "output":
            self.world.disk.output.told_lost.add(message.job)
            if not self.world.disk.output.has_failed:
                self.fail(
                    "I9", f"on a sound disk, job {f58(message.job)} is told: {message.note}", message.job
                )


class DiskWaits(Check):
    feature = "Storage"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._era: object = None
        self._since: dict[int, float] = {}

    def settled(self, leader: SimBroker) -> None:
        now, waiting = self.world.clock.now, leader.ask(OutputWaits()) or {}
        era = leader.modules.get("job-output"), self.world.disk.changes
        if era != self._era or leader.journal.stuck:
            self._era, self._since = era, {}
        self._since = {job: self._since.get(job, now) for job in waiting}
        for job, since in self._since.items():
            if now > since + leader.config.limits.output_wait + RETRIES_S:
                self.fail("I9", f"job {f58(job)} waits for the disk past limits.output-wait", job)
            why = self.peek("job-manager.why", id=job) if job in self.record.active else None
            if why and "waits for nothing" in why:
                self.fail("I9", f"job {f58(job)} waits for the disk, and `why` says: {why}", job)


class SteadyClock(Check):
    feature = "Clocks"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._jobs = self.other(Jobs)
        self._latest = 0.0
        self._boot = ""
        self._grants: set[int] = set()  # The clock may be set between one job and the next.
        self._ahead_s: float | None = None  # Of true time, while jobs hold resources.
        # When each attempt's limit truly ends. A shell that starts may have any that the attempt has had.
        self._due: dict[tuple[int, int], list[float]] = {}

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        before = self._latest
        for attempt, entry in news:
            self._latest = max(self._latest, entry.timestamp)
            if entry.timestamp < before - SLACK_S:
                self.fail("I9", f"timestamps go back by {before - entry.timestamp:.1f} s", attempt.job)
            if entry.name in ("alloc", "resource-update"):
                key, expiration = (attempt.job, attempt.number), attempt.expiration
                if entry.name == "alloc":
                    self._due[key] = []
                if expiration and key in self._due:
                    self._due[key].append(self.world.clock.now + expiration - self.now())
                else:
                    self._due.pop(key, None)

    def settled(self, leader: SimBroker) -> None:
        ahead_s, before_s = leader.clock.now() - self.world.clock.now, self._ahead_s
        if leader.runtime.boot != self._boot:  # Nothing but the time of day then tells how long it was down.
            self._boot, self._due = leader.runtime.boot, {}
        elif (
            self._grants & self.record.audit.grants.keys()
            and before_s is not None
            and abs(ahead_s - before_s) > SLACK_S
        ):
            self.fail(
                "I9", f"the instance's clock has moved by {ahead_s - before_s:.1f} s under running jobs"
            )
        self._grants = set(self.record.audit.grants)
        self._ahead_s = ahead_s if self.record.audit.grants else None

    def spawned(self, run: Run) -> None:
        job, due = run.key.job, self._due.get((run.key.job, run.key.attempt))
        if run.key.unit != TASKS or due is None or self._jobs.asked[job] is not self._jobs.submitted[job]:
            return
        set_for = run.shell.due.get("time-limit", 0.0)
        granted = self.record.audit.jobs[job].attempts[run.key.attempt - 1].resources
        # A job with no limit of its own has its reservation's.
        limit_s = self._jobs.asked[job].duration or granted.expiration - granted.starttime
        if not min(due) - SLACK_S <= set_for <= max(*due, self.world.clock.now + limit_s) + SLACK_S:
            wrong_s = set_for - due[-1]
            self.fail("I9", f"rank {run.rank} has the limit of job {f58(job)} wrong by {wrong_s:.1f} s", job)
