"""How a job ends: every exception has a cause, and its status, time limit and retries are as promised."""

import signal
from collections import Counter
from typing import Any

from fluxlite.formats import idset
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.broker import NodeLost
from fluxlite.messages.exec import TASKS, Key, NodeHello
from fluxlite.messages.jobs import Quiesce
from fluxlite.sim.checks.check import Check
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.checks.settings import Settings
from fluxlite.sim.checks.sharing import stored_bookings
from fluxlite.sim.cluster.context import Program
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.shell import Run, TaskProcess
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt

UNKILLABLE_S = 60.0  # How long a job waits for processes that outlive SIGKILL.
SLACK_S = 0.01


def as_exit_code(status: int) -> int:
    return status >> 8 or (status and 128 + status)


class Outcomes(Check):
    stock_only = True
    messages = NodeLost, NodeHello, Quiesce

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._asked = self.other(Jobs).asked
        self._lost_until: dict[int, float] = {}  # By rank.
        self._has_shut_down = False
        self._retries: Counter[int] = Counter()
        self._soonest: dict[Attempt, float] = {}  # Of the expirations that it has had.

    def posted(self, rank: int, message: Any) -> None:
        if isinstance(message, Quiesce):
            self._has_shut_down |= not message.keep_jobs
        elif not rank and isinstance(message, NodeLost):
            self._lost_until[message.rank] = float("inf")
        elif not rank and self._lost_until.get(message.rank) == float("inf"):
            self._lost_until[message.rank] = self.now()

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        for attempt, entry in news:
            match entry.name:
                case "alloc":
                    problem = self._wrong_limit(attempt, attempt.resources.expiration, entry.timestamp)
                case "resource-update":
                    problem = self._wrong_limit(attempt, entry.context["expiration"], None)
                case "exception" if not self._has_cause(attempt, entry):
                    problem = f"has the exception {entry.context}, for which there is no cause"
                case "release" if not entry.context["final"]:
                    ranks = idset.members(idset.to_mask(entry.context["ranks"]))
                    is_gone = all(self._may_give_up(attempt, rank, entry.timestamp) for rank in ranks)
                    problem = None if is_gone else "gave up on a node that was well"
                case "start" | "jobspec-update" if attempt.is_running and not attempt.fatal:
                    problem = self._wrong_limit(attempt, attempt.expiration, attempt.t_ready)
                case "finish":
                    problem = self._wrong_finish(attempt, entry.timestamp) or self._wrong_usage(
                        attempt, entry
                    )
                case "retry" | "clean":
                    problem = self._wrong_retry(attempt, is_retried=entry.name == "retry")
                case _:
                    continue
            if problem:
                self.fail("outcome", f"job {f58(attempt.job)} {problem}", attempt.job)

    def _wrong_limit(self, attempt: Attempt, expiration: float, since: float | None) -> str | None:
        """Prologs that take a second at most, and a tenth of the limit, are not made up for."""
        if expiration:
            self._soonest[attempt] = min(expiration, self._soonest.get(attempt, expiration))
        limit_s = self._asked[attempt.job].duration
        if since is None or (since == attempt.t_alloc and expiration != attempt.expiration):
            return None
        due, slack_s = limit_s and since + limit_s, min(1, limit_s / 10, since - (attempt.t_alloc or 0))
        if due - slack_s - SLACK_S <= expiration <= due + SLACK_S:
            return None
        if expiration < (due or float("inf")) and expiration in self.other(Settings).instance_limits:
            return None  # See `holdings.py`.
        if 0 < expiration < (due or float("inf")) and any(
            each.ranks & attempt.resources.ranks and each.start <= expiration + SLACK_S
            for each in stored_bookings(self.world)
        ):
            return None  # It stops short of a reservation, or with its own.
        return f"has a time limit of {limit_s} s from {since}, and expires at {expiration}"

    def _runs(self, attempt: Attempt) -> list[Run | None]:
        key = Key(attempt.job, attempt.number, TASKS)
        return [self.record.runs.get((key, rank)) for rank in idset.members(attempt.resources.ranks)]

    def _kept_by_shells(self, attempt: Attempt) -> list[Run | None]:
        """Among them are those that never came to spawn."""
        key = Key(attempt.job, attempt.number, TASKS)
        runs = [shell.run for machine in self.world.machines for shell in machine.shells.values()]
        return [run for run in runs if run and run.key == key]

    def _program(self, job: int) -> Program:
        (serial,) = self.world.disk.database.execute("SELECT cc FROM jobs WHERE id = ?", (job,)).fetchone()
        return self.world.context.programs[serial]

    def _has_cause(self, attempt: Attempt, entry: Entry) -> bool:
        """Other checkers have those of users, dependencies and the scheduler."""
        context, time, injected = entry.context, entry.timestamp, self.world.context.injected
        if "userid" in context:
            return True
        match context["type"]:
            case "timeout":
                # The instance's clock may stand still while a shell's goes on.
                return time >= self._soonest.get(attempt, float("inf")) - SLACK_S or any(
                    isinstance(run, TaskProcess)
                    and run.expires <= min(run.t_stop, self.world.clock.now) + SLACK_S
                    for run in self._runs(attempt) + self._kept_by_shells(attempt)
                )
            case "cancel":
                return self._has_shut_down or attempt.job in self.record.sweeps.of_job
            case "node-failure":
                return bool(attempt.lost)
            case "prolog":
                return any(stage.status for stage in attempt.stages.values())
            case "exec" if "task " in context["note"] or "cannot start" in context["note"]:
                return True  # See `shells.py`.
            case "exec":
                was_destroyed = any(
                    run is None or run.status is None or not run.shell.alive for run in self._runs(attempt)
                )
                return was_destroyed and (injected.total() > 0 or not self.world.scenario.features)
            case "gpu-lost":
                return attempt.resources.ngpus > 0 and context["severity"] > 0
        return bool(context["type"] != "alloc-check")

    def _may_give_up(self, attempt: Attempt, rank: int, time: float) -> bool:
        assert attempt.t_alloc is not None
        return (
            self._lost_until.get(rank, 0.0) >= attempt.t_alloc - self.world.context.scenario.lag_s
            or self.world.machines[rank].boots > 0
            or time >= (attempt.t_alloc if attempt.stages else attempt.t_fatal or time) + UNKILLABLE_S
        )

    def _wrong_finish(self, attempt: Attempt, time: float) -> str | None:
        mock_s, fatal = (
            self._asked[attempt.job].mock_s,
            [each for each in attempt.exceptions if not each["severity"]],
        )
        if mock_s is not None:
            is_early = attempt.status == 0 and time < (attempt.t_start or 0) + mock_s - SLACK_S
            is_late = (
                attempt.status == 0 and 0 < attempt.expiration < (attempt.t_start or 0) + mock_s - SLACK_S
            )
            return f"was to run for {mock_s} s, within its time limit" if is_early or is_late else None
        if attempt.cut_short and "wait_status" in fatal[0]:
            due = {fatal[0]["wait_status"]}
        else:
            runs = [run for run in self._runs(attempt) if isinstance(run, TaskProcess)]
            statuses = [
                run.status for run in runs if run.status is not None and not attempt.lost >> run.rank & 1
            ]
            due = {max([0, *statuses], key=as_exit_code)}
            if attempt.fatal and self._program(attempt.job).cannot_start:
                due |= {126 << 8, 127 << 8}
            if attempt.lost or attempt.fatal:  # What was not heard of counts as killed.
                is_whole = len(statuses) == attempt.resources.nnodes and all(run.shell.alive for run in runs)
                due |= (
                    set()
                    if is_whole
                    else {*statuses, *(run.status or 0 for run in runs), signal.SIGKILL, 1 << 8}
                )
        return None if attempt.status in due else f"finished with {attempt.status}, not with {due}"

    def _wrong_usage(self, attempt: Attempt, finish: Entry) -> str | None:
        runs = [run for run in self._runs(attempt) if run is not None]
        if attempt.fatal or attempt.lost or not runs:
            return None
        due = sum(run.cpu_time for run in runs), max(run.max_rss for run in runs)
        told = finish.context.get("cpu_time"), finish.context.get("max_rss")
        return None if told == due else f"has used {due} of CPU and memory, and is said to have used {told}"

    def _wrong_retry(self, attempt: Attempt, is_retried: bool) -> str | None:
        job = self.record.audit.jobs[attempt.job]
        has_more = self._retries[job.id] < self._asked[job.id].system.get("retry", 0)
        is_cancelled = any((each["type"], each["severity"]) == ("cancel", 0) for each in attempt.exceptions)
        is_due = has_more and attempt.t_alloc is not None and attempt.result == "FAILED" and not is_cancelled
        self._retries[job.id] += is_retried
        return None if is_retried == is_due else f"was {'' if is_retried else 'not '}tried again"
