"""The plugins that keep a job waiting: for another job or a sweep, for its namesakes, or for a time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any

from fluxlite.plugins.jobtap.begin_time import BeginTime
from fluxlite.plugins.jobtap.dependency_after import DependencyAfter
from fluxlite.plugins.jobtap.dependency_singleton import DependencySingleton
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

RAN = "completed", "failed", "excepted"
ENDINGS = *RAN, "completed", "dropped"  # The last without running.
SCHEMES = "after", "afterany", "afterok", "afternotok", "afternotok", "afterexcept"


@dataclass
class Hold:
    status: int | None = None
    note: str = ""

    @property
    def open(self) -> bool:
        return self.status is None

    def finish(self, status: int = 0, note: str = "") -> None:
        if self.open:
            self.status, self.note = status, note


@dataclass(eq=False)
class Dependent(Job):
    name: str = "fit"
    sweep: None = None
    holds: list[Hold] = field(default_factory=list)

    def hold(self, kind: str, name: str) -> Hold:
        self.holds.append(Hold())
        return self.holds[-1]

    @property
    def is_held(self) -> bool:
        return any(hold.open for hold in self.holds)


class DependencyTrial(PluginTrial):
    def submit_job(self, **fields: object) -> Dependent:
        return self.add_job(Dependent, state="NEW", **fields)

    def introduce(self, job: Job) -> None:
        job.state = "DEPEND"
        self.call("job.new", job)

    def end(self, job: Job) -> None:
        self.active.pop(job.id).state = "INACTIVE"
        self.call("job.state.inactive", job)

    def finish(self) -> None:
        for job in list(self.active.values()):
            self.end(job)
        self.settle()
        left = [name for name, kept in vars(self.plugin).items() if isinstance(kept, dict) and kept]
        expect("tidy", "what still knows of a job, and the timers", (left, self.timers), ([], []))


class Awaited:
    """A job, or a sweep of several. It shows the plugin what the job manager would."""

    userid = 1

    def __init__(self, id: int, size: int, cut_short: bool) -> None:
        self.id, self.f58, self.is_sweep, self.cut_short = id, f"f{id}", size > 1, cut_short
        self.points = ["pending"] * size
        self.show(was_retried=False)

    def show(self, was_retried: bool) -> None:
        """A job that waits for its next attempt has no R."""
        count, first = self.points.count, self.points[0]
        self.counts = SimpleNamespace(
            **{name: count(name) for name in ("pending", "running", "completed")},
            points=len(self.points),
            unsuccessful_runs=count("failed") + count("excepted"),
            excepted_runs=count("excepted"),
        )
        self.started, self.ended = not count("pending"), not count("pending") + count("running")
        self.ok = {*self.points} == {"completed"} and not self.cut_short
        self.ever_started = first in ("running", *RAN)
        self.state = "INACTIVE" if self.ended else "RUN"
        self.result = {"completed": "COMPLETED", "failed": "FAILED"}.get(first, "CANCELED")
        self.exception = "cancel" if self.result == "CANCELED" else None
        self.R, self.attempt = (None, 2) if was_retried else (self.ever_started or None, 1)

    def verdict(self, scheme: str) -> bool | None:
        any_ran = any(point in ("running", *RAN) for point in self.points)
        if scheme == "after":
            return None if "pending" in self.points else any_ran
        met = {
            "afterok": self.ok,
            "afternotok": any_ran and not self.ok,
            "afterexcept": "excepted" in self.points,
        }
        return met.get(scheme, True) if self.ended else None


class AfterTrial(DependencyTrial):
    moves, per_seed, owner = 30, 0.7, 0

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.awaited: dict[int, Awaited] = {}
        self.waits: list[tuple[Dependent, str, Awaited]] = []
        self.load(DependencyAfter)

    def job(self, id: int) -> Any:
        return self.awaited.get(id)

    def sweep(self, id: int) -> Awaited | None:
        return other if (other := self.awaited.get(id)) and other.is_sweep else None

    def _depend(self, job: Dependent, scheme: str, other: Awaited) -> None:
        topic = f"job.dependency.{scheme}"
        self.call(topic, job, f"{'sweep:' * other.is_sweep}{other.id}", topic)

    def compare(self) -> None:
        for job, scheme, other in self.waits:
            [hold], verdict = job.holds, other.verdict(scheme)
            what, never_ran = f"{scheme} of {other.points}", {*other.points} == {"dropped"}
            expect("order", what, hold.status, None if verdict is None else int(not verdict))
            expect("shown", what, "without running" in hold.note, verdict is False and never_ran)
        self.waits = [wait for wait in self.waits if wait[0].is_held]

    @move(2)
    def submit(self) -> None:
        if sum(not each.ended for each in self.awaited.values()) < 2:
            self.last_id += 1
            size = self.random.choice([1, 2, 2])
            self.awaited[self.last_id] = Awaited(self.last_id, size, size > 1 and self.chance(0.2))
        other = self.random.choice(list(self.awaited.values())[-3:])
        for scheme in self.random.sample(SCHEMES, 3):
            self._depend(job := self.submit_job(), scheme, other)
            self.introduce(job)
            self.waits.append((job, scheme, other))

    @move(4)
    def progress(self) -> None:
        if not (under_way := [each for each in self.awaited.values() if not each.ended]):
            return
        other = self.random.choice(under_way)
        at = next(at for at, point in enumerate(other.points) if point in ("pending", "running"))
        was_started, ending = other.started, self.random.choice(ENDINGS)
        if other.points[at] == "pending":
            other.points[at] = "dropped" if self.chance(0.3) else "running"
        else:
            other.points[at] = "excepted" if ending == "dropped" else ending
        other.show(was_retried=other.points[0] == "excepted" and self.chance(0.5))
        if not other.is_sweep:
            self.call("job.state.inactive" if other.ended else "job.event.start", other)
        elif other.started and not was_started:
            self.call("sweep.started", other)
        elif other.ended:
            self.call("sweep.ended", other)

    @move(0.5)
    def name_what_is_gone(self) -> None:
        """That refuses a new job. For one that was there before a restart, it was met and then purged."""
        job, gone = self.submit_job(), Awaited(0, self.random.choice([1, 2]), cut_short=False)
        expect(
            "order",
            "it is refused",
            "not exist" in str(self.refusal(self._depend, job, "afterok", gone)),
            True,
        )
        self.introduce(job)
        self._depend(job, "afterok", gone)
        self.call("job.dependency.aftercorr", job, "0")
        expect("order", "its holds", job.holds, [])


class SingletonTrial(DependencyTrial):
    moves, per_seed = 36, 0.6

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.jobtap.dependency_singleton.PART_JOBS", 2)
        self.shrink("plugins.jobtap.dependency_singleton.JOBS_AT_ONCE", random.choice([2, 100]))
        self.lines: dict[int, tuple[int, str]] = {}  # That of each job, in the order in which they joined.
        self.singletons: list[Dependent] = []
        self.load(DependencySingleton)
        for place in range(random.choice([3, 5])):
            self._submit(is_singleton=place > 2)
        self.settle()
        self.compare()

    def each_job(self) -> Any:
        """Jobs come and go meanwhile."""
        last = 0
        while last := min([id for id in self.active if id > last], default=0):
            yield self.active[last]

    def _submit(self, is_singleton: bool) -> None:
        job = self.submit_job(userid=self.random.choice([1, 1, 1, 2]), name=self.random.choice("aab"))
        self.lines[job.id] = job.userid, job.name
        if is_singleton:
            self.call("job.dependency.singleton", job, "")
            self.singletons.append(job)
        self.introduce(job)

    def compare(self) -> None:
        for job in [each for each in self.singletons if each.id in self.active]:
            first = next(id for id in self.lines if self.lines[id] == self.lines[job.id])
            expect("order", f"job {job.id} is held", job.is_held, first != job.id)
            why = self.call("job.why", job)
            expect(
                "shown",
                f"why job {job.id} waits",
                why and why.split()[-1],
                f"f{first}." if job.is_held else None,
            )
        self.singletons = [job for job in self.singletons if job.is_held]

    @move(3)
    def submit(self) -> None:
        for _ in range(self.random.choice([1, 2]) if len(self.active) < 7 else 0):
            self._submit(is_singleton=self.chance(0.5))

    @move(3)
    def end_job(self) -> None:
        if job := self.some_job("DEPEND"):
            del self.lines[job.id]
            self.end(job)

    @move(1)
    def rename(self) -> None:
        """A job goes to the back of its new line, unless it is a singleton that has had to wait."""
        if not (job := self.some_job("DEPEND")):
            return
        job.name = self.random.choice("ab")
        if not job.holds and self.lines[job.id] != (job.userid, job.name):
            if self.plugin.in_use:
                del self.lines[job.id]
            self.lines[job.id] = job.userid, job.name
        self.call("job.event.jobspec-update", job)


class BeginTimeTrial(DependencyTrial):
    moves, per_seed = 24, 0.6

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.begins: dict[int, float] = {}
        self.load(BeginTime)

    def time_of_day(self) -> float:
        return self.clock

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> object:
        expect("liveness", "it would miss a clock that is set", delay_s > 300, False)
        timer: Any = super().call_later(max(delay_s, 0), callback, *args)
        return SimpleNamespace(cancel=partial(self.timers.remove, timer))

    def compare(self) -> None:
        self.advance(0)
        for job in self.active.values():
            found = job.is_held, bool(self.call("job.why", job))
            expect(
                "order", f"job {job.id} waits, and says so", found, (self.begins[job.id] > self.clock,) * 2
            )

    @move(3)
    def submit(self) -> None:
        job = self.submit_job()
        times = [
            self.clock + 100 * step for step in self.random.sample([-1, 1, 2, 5], self.random.choice([1, 2]))
        ]
        for time in times:
            self.call("job.dependency.begin-time", job, str(time))
        self.begins[job.id] = max(times)
        self.introduce(job)

    @move(0.5)
    def submit_with_bad_time(self) -> None:
        value = self.random.choice(["soon", "-1", "nan", "1e12"])
        refusal = self.refusal(self.call, "job.dependency.begin-time", Dependent(0, self.effects), value)
        expect("order", f"{value} is refused", bool(refusal), True)

    @move(2.5)
    def cancel(self) -> None:
        if job := self.some_job("DEPEND"):
            self.end(job)

    @move(3)
    def time_passes(self) -> None:
        self.advance(self.random.choice([100, 100, 300]))
