"""The moves and comparisons that the trials of sweeps and of dependencies share."""

from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.features.workload import jobspec
from fluxlite.sim.trials.job_manager.base import (
    PENDING,
    JobManagerTrial,
)
from fluxlite.sim.trials.job_manager.sweep_record import (
    SILENCE_S,
    SweepRecord,
    has_failed,
)
from fluxlite.sim.trials.trial import move

MOST_ACTIVE = 9
MOST_SWEEPS = 3


class SweepsAndJobs(JobManagerTrial):
    promise = "order"

    def prepare(self) -> dict[str, Any]:
        self.sweeps: dict[int, SweepRecord] = {}
        # Before this move: the jobs that could start but for a limit, and those that the scheduler knew.
        self._held, self._offered = set[int](), set[int]()
        return {"limits": {"active-jobs": MOST_ACTIVE}}

    def options(self, userid: int) -> dict[str, Any]:
        return {"job": {"name": self.random.choice("ab")}, "retry": self.random.choice([0, 0, 1])}

    def send_part(
        self,
        sweep: SweepRecord | None,
        userid: int,
        spec: dict[str, Any],
        indices: list[int],
        refusal: str = "",
        taken: int = 0,
        /,
        **part: Any,
    ) -> list[int]:
        if (room := MOST_ACTIVE - len(self.active)) < len(indices) and not refusal:
            refusal, taken = "active jobs", room
        urgency = self.random.choice([16, 16, 16, 0, 8, 20 if userid == OWNER else 12])
        part |= {"id": sweep and sweep.id}
        ids = self.submit(spec, userid, len(indices), refusal, taken, sweep=part, urgency=urgency)
        if not ids:
            return ids
        if sweep is None:
            sweep = SweepRecord(ids[0], userid, spec["job"]["name"], part["max_running"], self.now)
            self.sweeps[sweep.id] = sweep
        for copy, (id, index) in enumerate(zip(ids, indices, strict=False)):
            sweep.points.setdefault(index, []).append(self.jobs[id])
            sweep.sent.setdefault(index, (jobspec(["true"], **spec), b"{}", str(copy)))
        is_open = bool(refusal or part.get("more"))
        sweep.open_until, sweep.t_inactive = is_open * (self.now + SILENCE_S), 0.0
        sweep.is_start_told, sweep.may_tell_start = False, True
        sweep.is_whole |= not (is_open or part.get("replaces"))
        return ids

    def a_sweep(self) -> SweepRecord:
        latest = list(self.sweeps.values())[-MOST_SWEEPS:]
        return self.one_of(latest + [each for each in latest if not each.has_ended] * 3)

    def begin(
        self, userid: int, spec: dict[str, Any], size: int, refusal: str = "", taken: int = 0, step: int = 1
    ) -> list[int]:
        self.only_if(sum(not each.has_ended for each in self.sweeps.values()) < MOST_SWEEPS - 1)
        limit, more = self.random.choice([0, 0, 1, 1, 2]), self.chance(0.4)
        points = [*range(0, size * step, step)]
        part = {"max_running": limit, "more": more, "indices": points * (step > 1)}
        return self.send_part(None, userid, spec, points, refusal, taken, **part)

    @move(9)
    def end_a_job(self) -> None:
        job = self.one_of(self.in_state("RUN"))
        self.end_tasks(job.id, self.random.choice([0, 0, 1 << 8]))

    @move(3)
    def stop_a_job(self) -> None:
        job, kind = self.one_of(self.active), self.random.choice(["cancel", "timeout", "other"])
        self.ask("job-manager.raise", ids=[job], type=kind, severity=self.random.choice([0, 0, 2]))

    @move(4)
    def change_an_urgency(self) -> None:
        held = [job for job in self.in_state(*PENDING) if not job.urgency]
        job = self.one_of(held if held and self.chance(0.7) else self.in_state(*PENDING))
        self.ask("job-manager.urgency", id=job.id, urgency=self.random.choice([0, 4, 16, 16, 25]))

    @move(2)
    def close_a_sweep(self) -> None:
        sweep = self.a_sweep()
        self.only_if(not sweep.is_whole or sweep.open_until or self.chance(0.5))
        self.pass_time_by(1)  # So that it shows if the sweep ends again.
        self.look()
        points = self.random.choice([None, len(sweep.points), len(sweep.points) + 1])
        self.ask("sweep.close", sweep.userid, id=sweep.id, points=points)
        if points == len(sweep.points) and not sweep.is_whole:
            sweep.is_whole, sweep.t_inactive, sweep.may_tell_start = True, 0.0, True
        sweep.open_until = 0.0

    @move(5)
    def limit_a_sweep(self) -> None:
        sweep, limit = self.a_sweep(), self.random.choice([0, 0, 1, 1, 2, 3])
        self.ask("sweep.limit", sweep.userid, id=self.one_of(sweep.jobs).id, max_running=limit)
        sweep.limit = limit

    @move(3)
    def resubmit_a_sweep(self) -> None:
        sweep = self.one_of(each for each in self.sweeps.values() if any(map(has_failed, each.latest)))
        failed = {index: jobs[-1] for index, jobs in sweep.points.items() if has_failed(jobs[-1])}
        indices = self.some_of(list(failed)) or [self.one_of(failed)]
        replaces = [failed[index].id for index in indices]
        previous = self.random.choice([0, max(job.id for job in sweep.jobs)])
        refusal = "has been cancelled" * (0 < previous <= sweep.last_cancelled)
        spec = self.options(sweep.userid)
        self.send_part(sweep, sweep.userid, spec, indices, refusal, replaces=replaces, previous=previous)

    @move(0.7)
    def purge_a_sweep(self) -> None:
        sweep = self.one_of(each for each in self.sweeps.values() if each.has_ended)
        first, *others = sorted(job.id for job in sweep.jobs)
        self.ask("job-manager.purge", ids=[first])
        if others:
            self.expect(
                "a sweep is, by its purged job,", self.shown("sweep.status", id=first), sweep.status()
            )
            self.ask("job-manager.purge", ids=others)
        self.ask("sweep.status", OWNER, "does not exist", id=sweep.id)
        del self.sweeps[sweep.id]
        for job in sweep.jobs:
            del self.jobs[job.id]

    def pass_time_by(self, seconds: float) -> None:
        self.pass_s(seconds)
        for sweep in self.sweeps.values():
            if 0 < sweep.open_until <= self.now:
                silent_at, sweep.open_until = sweep.open_until, 0.0
                sweep.t_inactive = silent_at * sweep.has_ended

    def restart_all(self) -> None:
        self.restart()
        for sweep in self.sweeps.values():
            sweep.open_until = sweep.open_until and self.now + SILENCE_S
            sweep.may_tell_start = True

    def compare(self) -> None:
        waited = set()
        for sweep in list(self.sweeps.values()):
            if sweep.has_ended and not sweep.t_inactive:
                sweep.t_inactive = self.now
            waiting = [job for job in sweep.latest if job.state == "SCHED" and job.priority]
            waited |= {job.id for job in waiting}
            self._compare_places(sweep, waiting)
            if not sweep.has_ended or sweep.t_inactive == self.now or self.chance(0.2):
                self.expect("a sweep is", self.shown("sweep.status", id=sweep.jobs[-1].id), sweep.status())
        self._offered = set(self.scheduler.waiting)
        self._held = waited - self._offered

    def _compare_places(self, sweep: SweepRecord, waiting: list[History]) -> None:
        running, limit = sweep.running, sweep.limit
        held = [job for job in waiting if job.id not in self.scheduler.waiting]
        offered, places = len(waiting) - len(held), max(limit - running, 0) if limit else len(waiting)
        self.expect(f"the jobs of sweep {f58(sweep.id)} in the queue are", offered, min(len(waiting), places))
        for job in sweep.latest:
            if job.id <= sweep.last_cancelled and job.state != "INACTIVE":
                self.fail(f"job {f58(job.id)} is left out of its sweep's cancel")
            has_started = job.state == "RUN" and self.said(job.id, "alloc")
            if has_started or job.id in self.scheduler.waiting:
                ahead = [each for each in held if each.id in self._held and _place(each) < _place(job)]
                if (ahead and job.id not in self._offered) or (has_started and 0 < limit < running):
                    self.fail(f"job {f58(job.id)} has started out of turn, or past its sweep's limit")
        queued = f" and {offered} queued" * bool(offered)
        for job in held[:1]:
            self.expect_why(
                job.id,
                f"Its sweep is limited to {limit} at a time, and has {running} running{queued}."
                f" `fluxlite sweep limit {f58(sweep.id)} N` changes the limit.",
            )

    def wind_up(self) -> None:
        for sweep in self.sweeps.values():
            if sweep.open_until:
                self.ask("sweep.close", id=sweep.id)


def _place(job: History) -> tuple[int, int]:
    return -(job.priority or 0), job.id
