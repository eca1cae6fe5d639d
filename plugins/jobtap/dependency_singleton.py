"""dependency-singleton: a job that waits until its user's earlier jobs of the same name have ended."""

from collections.abc import Iterator
from itertools import islice
from operator import methodcaller
from typing import NamedTuple

from fluxlite.jobtap import Hold, Job, JobMap, Plugin, on

JOBS_AT_ONCE = 4000
PART_JOBS = 128


class Part(NamedTuple):
    """Some neighbours in a line. With a million jobs, a linked entry for each would take too much memory."""

    key: tuple[int, str]
    ids: list[int]


class DependencySingleton(Plugin):
    def __init__(self) -> None:
        # The active jobs of each user and name, oldest first. Most instances never see a
        # singleton, so lines are kept only from the first one on.
        self.in_use = False
        self.lining_up = False
        self.lines: dict[tuple[int, str], list[Part]] = {}
        self.part_of = JobMap[Part]()
        self.holds = JobMap[Hold]()
        self.instance.listen(False, self.arrive, self.leave)

    @on("job.dependency.singleton")
    def add(self, job: Job, value: str) -> None:
        if not (self.in_use or self.lining_up):
            self.instance.listen(True, self.arrive, self.leave)
            self.lining_up, steps = True, self.line_up()
            if sum(1 for _ in islice(steps, JOBS_AT_ONCE)) == JOBS_AT_ONCE:
                self.instance.in_slices(steps)
        self.arrive(job)
        if self.first_of(job) != job.id:
            self.holds[job.id] = job.hold("dependency", "singleton")

    def line_up(self) -> Iterator[None]:
        for job in self.instance.each_job():
            self.join(job)
            if job.id in self.holds and self.first_of(job) == job.id:
                self.holds[job.id].finish()
            yield
        self.in_use, self.lining_up = True, False

    @on("job.new")
    def arrive(self, job: Job) -> None:
        if self.in_use and job.id not in self.part_of:
            self.join(job)

    def join(self, job: Job) -> None:
        key = job.userid, job.name
        line = self.lines.setdefault(key, [])
        if not line or len(line[-1].ids) == PART_JOBS:
            line.append(Part(key, []))
        self.part_of[job.id] = line[-1]
        line[-1].ids.append(job.id)

    def first_of(self, job: Job) -> int | None:
        """In its line, once it is in one."""
        part = self.part_of.get(job.id)
        return None if part is None else self.lines[part.key][0].ids[0]

    @on("job.event.jobspec-update")
    def rename(self, job: Job) -> None:
        """A singleton that has had to wait keeps its place."""
        part = self.part_of.get(job.id)
        if part is not None and part.key != (job.userid, job.name) and job.id not in self.holds:
            self.leave(job)
            self.join(job)

    @on("job.destroy", "job.state.inactive")
    def leave(self, job: Job) -> None:
        self.holds.pop(job.id, None)
        if not self.lines or (part := self.part_of.pop(job.id, None)) is None:
            return
        part.ids.remove(job.id)
        line = self.lines[part.key]
        while line and not line[0].ids:
            del line[0]
        if not line:
            del self.lines[part.key]
        elif (hold := self.holds.get(line[0].ids[0])) is not None and hold.open:
            if job.R is not None:  # At once, so that the next can compete for what this one has freed.
                hold.finish()
            else:  # A cancel of the whole line would run down it in one turn.
                self.instance.in_slices(map(methodcaller("finish"), [hold]))

    @on("job.why")
    def why(self, job: Job) -> str | None:
        hold, first = self.holds.get(job.id), self.instance.job(self.first_of(job) or 0)
        if hold is None or not hold.open or first is None or first.id == job.id:
            return None
        return (
            f"It is a singleton, and waits for the earlier jobs named {job.name} to end, first {first.f58}."
        )
