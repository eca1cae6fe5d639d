"""dependency-after: jobs that wait for another to start, to end, to succeed or to fail (RFC 26).

They can wait for a whole sweep in the same ways, with one hold whatever its size.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from fluxlite.jobtap import Handle, Hold, Instance, Job, JobMap, Plugin, Reject, Sweep, on
from fluxlite.notation import FormatError, format_jobid, parse_jobid

AWAITED = {
    "after": "start",
    "afterstart": "start",
    "afterany": "end",
    "afterok": "complete successfully",
    "afternotok": "fail",
    "afterexcept": "be ended by an exception",
}
SWEEP = "sweep:"
WAITS_AT_ONCE = 16  # So that the first dependents can compete for what a job has freed.

Awaited = TypeVar("Awaited", Job, Sweep)


class Wait(NamedTuple):
    scheme: str
    other: Job
    hold: Hold

    def verdict(self) -> bool | None:
        """Whether it is met, or None while that is open. A job that is retried has not ended."""
        if AWAITED[self.scheme] == "start" and self.other.ever_started:
            return True
        if self.other.state != "INACTIVE":
            return None
        match self.scheme:
            case "afterok":
                return self.other.result == "COMPLETED"
            case "afternotok":
                return self.other_ran and self.other.result != "COMPLETED"
            case "afterexcept":
                return self.other_ran and self.other.exception is not None
        return self.scheme == "afterany"

    @property
    def other_ran(self) -> bool:
        """A job that never ran has not failed, or else a chain of retries would go on after its success."""
        return self.other.R is not None or self.other.attempt > 1

    def ending(self) -> str:
        return f"it ended as {self.other.result}{'' if self.other_ran else ' without running'}"

    def __str__(self) -> str:
        return f"job {self.other.f58} to {AWAITED[self.scheme]}"


class SweepWait(NamedTuple):
    scheme: str
    other: Sweep
    hold: Hold

    def verdict(self) -> bool | None:
        """A failed point decides nothing before the end, as it may yet be resubmitted."""
        sweep, counts = self.other, self.other.counts
        if AWAITED[self.scheme] == "start" and sweep.started:
            return bool(counts.running or counts.completed or counts.unsuccessful_runs)
        if not sweep.ended:
            return None
        match self.scheme:
            case "afterok":
                return sweep.ok
            case "afternotok":
                return not sweep.ok and counts.completed + counts.unsuccessful_runs > 0
            case "afterexcept":
                return counts.excepted_runs > 0
        return True

    def ending(self) -> str:
        counts, cut = self.other.counts, ", and it was cut short" if self.other.cut_short else ""
        if not counts.completed + counts.unsuccessful_runs:
            return "it ended without running"
        return f"{counts.completed} of its {counts.points} points completed{cut}"

    def __str__(self) -> str:
        counts = self.other.counts
        left = f"{counts.pending} pending, {counts.running} running"
        return f"sweep {self.other.f58} to {AWAITED[self.scheme]} ({left})"


class DependencyAfter(Plugin):
    def __init__(self) -> None:
        self.waits_of = JobMap[list[Wait | SweepWait]]()
        # Places in those lists, by what is awaited and then by its dependent. A sweep's id is negated.
        self.waits_for = JobMap[dict[int, list[int]]]()
        self.passes: dict[int, Handle] = {}  # Over those dependents.
        self.instance.listen(False, self.progressed, self.ended)

    @on(*(f"job.dependency.{scheme}" for scheme in AWAITED))
    def add(self, job: Job, value: str, topic: str) -> None:
        scheme = topic.rpartition(".")[2]
        if value.startswith(SWEEP):
            if sweep := self.find_sweep(job, scheme, value):
                self.wait_for_sweep(job, scheme, sweep)
            return
        id = _parsed(scheme, value)
        if other := _permitted(
            job, scheme, id, self.instance.job(id) if id < job.id else None, self.instance
        ):
            self.begin(job, Wait(scheme, other, job.hold("dependency", f"{scheme}={other.f58}")))

    @on("job.dependency.aftercorr")
    def add_corresponding(self, job: Job, value: str) -> None:
        """`afterok` on the point of the same index. A job that is in no sweep waits for them all."""
        if not (sweep := self.find_sweep(job, "aftercorr", value)):
            return
        if job.index is None:
            self.wait_for_sweep(job, "afterok", sweep)
        elif other := sweep.job_at(job.index):
            self.begin(job, Wait("afterok", other, job.hold("dependency", f"aftercorr={sweep.f58}")))
        elif job.state == "NEW":
            raise Reject(f"dependency aftercorr: sweep {sweep.f58} has no point {job.index}")

    def find_sweep(self, job: Job, scheme: str, value: str) -> Sweep | None:
        id = _parsed(scheme, value.removeprefix(SWEEP))
        sweep = self.instance.sweep(id) if id < job.id else None
        if sweep is None and id < job.id and self.instance.job(id):
            raise Reject(f"dependency {scheme}: job {format_jobid(id)} is not in a sweep")
        if sweep and (own := job.sweep) and own.id == sweep.id:
            raise Reject(f"dependency {scheme}: a job cannot wait for its own sweep")
        return _permitted(job, scheme, id, sweep, self.instance)

    def wait_for_sweep(self, job: Job, scheme: str, sweep: Sweep) -> None:
        self.begin(job, SweepWait(scheme, sweep, job.hold("dependency", f"{scheme}={SWEEP}{sweep.f58}")))

    def begin(self, job: Job, wait: Wait | SweepWait) -> None:
        if not self.settle(wait):
            self.instance.listen(True, self.progressed, self.ended)
            waits = self.waits_of.setdefault(job.id, [])
            self.waits_for.setdefault(_key(wait), {}).setdefault(job.id, []).append(len(waits))
            waits.append(wait)

    @on("job.event.start")
    def progressed(self, job: Job) -> None:
        if self.waits_for:
            self.settle_all(job.id)

    @on("sweep.started", "sweep.ended")
    def sweep_progressed(self, sweep: Sweep) -> None:
        self.settle_all(-sweep.id)

    def settle_all(self, key: int, at_once: int = 0) -> None:
        """In slices, since a million jobs may wait for this one, or one for another in a chain."""
        if dependents := self.waits_for.get(key):
            if earlier := self.passes.pop(key, None):
                earlier.cancel()  # From where it has got to, it would let later jobs go first.
            steps = self.settle_each(key, dependents)
            if sum(1 for _ in islice(steps, at_once)) == at_once:
                self.passes[key] = self.instance.in_slices(steps)

    def settle_each(self, key: int, dependents: dict[int, list[int]]) -> Iterator[bool]:
        for id in list(dependents):
            if id in dependents:
                waits = self.waits_of[id]
                yield from (self.settle(waits[place]) for place in dependents[id])
            else:
                yield True
        self.passes.pop(key, None)

    def settle(self, wait: Wait | SweepWait) -> bool:
        verdict = wait.verdict()
        if verdict is not None:
            wait.hold.finish(0 if verdict else 1, "" if verdict else wait.ending())
        return not wait.hold.open

    @on("job.destroy", "job.state.inactive")
    def ended(self, job: Job) -> None:
        if not self.waits_for:
            return
        self.settle_all(job.id, 0 if job.R is None else WAITS_AT_ONCE)
        for other in set(map(_key, self.waits_of.pop(job.id, ()))):
            del self.waits_for[other][job.id]
            if not self.waits_for[other]:
                del self.waits_for[other]

    @on("job.why")
    def why(self, job: Job) -> str | None:
        waits = [str(wait) for wait in self.waits_of.get(job.id, ()) if wait.hold.open]
        more = f", and {len(waits) - 5} more" if len(waits) > 5 else ""
        return f"It waits for {', and for '.join(waits[:5])}{more}." if waits else None


def _key(wait: Wait | SweepWait) -> int:
    return -wait.other.id if isinstance(wait, SweepWait) else wait.other.id


def _parsed(scheme: str, value: str) -> int:
    try:
        return parse_jobid(value)
    except FormatError as error:
        raise Reject(f"dependency {scheme}: {error}") from None


def _permitted(job: Job, scheme: str, id: int, other: Awaited | None, instance: Instance) -> Awaited | None:
    """None if the dependency was met, and what it named has been purged since."""
    if other is None and job.state == "NEW":
        raise Reject(f"dependency {scheme}: job {format_jobid(id)} does not exist")
    if other is not None and job.userid not in (other.userid, instance.owner):
        raise Reject(f"permission denied: job {other.f58} belongs to another user")
    return other
