"""What the manual says of one sweep, going by its jobs' eventlogs and by what its user has sent."""

from collections import Counter
from typing import Any

from fluxlite.sim.eventlogs.history import History

SILENCE_S = 60.0


def has_run(job: History) -> bool:
    return job.attempts[0].t_alloc is not None


def result_of(job: History) -> str:
    return job.attempts[-1].result if job.state == "INACTIVE" else ""


def has_failed(job: History) -> bool:
    return result_of(job) not in ("", "COMPLETED")


class SweepRecord:
    def __init__(self, id: int, userid: int, name: str, limit: int, now: float) -> None:
        self.id, self.userid, self.name, self.limit, self.t_submit = id, userid, name, limit, now
        self.points: dict[int, list[History]] = {}
        self.sent: dict[int, tuple[bytes, bytes, str]] = {}  # Each point's first jobspec, environment and cc.
        self.open_until = 0.0  # 0 unless its client has more to submit.
        self.is_whole = False
        self.last_cancelled = 0  # The last job that a cancel covers.
        self.t_inactive = 0.0
        self.is_start_told = False  # To plugins, since its last job was submitted.
        self.may_tell_start = True

    @property
    def jobs(self) -> list[History]:
        return [job for jobs in self.points.values() for job in jobs]

    @property
    def latest(self) -> list[History]:
        return [jobs[-1] for jobs in self.points.values()]

    @property
    def running(self) -> int:
        return sum(job.state == "RUN" for job in self.latest)

    @property
    def pending(self) -> int:
        return sum(job.state not in ("RUN", "INACTIVE") for job in self.latest)

    @property
    def completed(self) -> int:
        return sum(result_of(job) == "COMPLETED" for job in self.latest)

    @property
    def has_ended(self) -> bool:
        return not (self.open_until or self.running or self.pending)

    @property
    def is_cut_short(self) -> bool:
        return not (self.is_whole or self.open_until)

    @property
    def is_ok(self) -> bool:
        return self.is_whole and self.has_ended and self.completed == len(self.points)

    @property
    def bad_runs(self) -> tuple[int, int]:
        """The points that ran and did not complete, and those of them that an exception ended."""
        failed, excepted = (
            [job for job in self.latest if job.meets(each)] for each in ("afternotok", "afterexcept")
        )
        return len(failed), len(excepted)

    def status(self) -> dict[str, Any]:
        results = Counter(map(result_of, self.latest))
        return {
            **{name: getattr(self, name) for name in ("id", "name", "userid", "pending", "running")},
            **{name.lower(): results[name] for name in ("COMPLETED", "FAILED", "CANCELED", "TIMEOUT")},
            "max_running": self.limit,
            "points": len(self.points),
            "ended": self.has_ended,
            "cut_short": self.is_cut_short,
            "ok": self.is_ok,
            "t_submit": self.t_submit,
            "t_inactive": self.t_inactive,
        }

    def meets(self, scheme: str) -> bool | None:
        ran = [job for job in self.latest if has_run(job)]
        if scheme in ("after", "afterstart"):
            return None if self.pending or self.open_until else bool(ran)
        if not self.has_ended:
            return None
        met = {
            "afterok": self.is_ok,
            "afternotok": bool(ran) and not self.is_ok,
            "afterexcept": any(job.meets(scheme) for job in ran),
        }
        return met.get(scheme, True)

    def ending(self) -> str:
        if not any(map(has_run, self.latest)):
            return "it ended without running"
        cut = ", and it was cut short" * self.is_cut_short
        return f"{self.completed} of its {len(self.points)} points completed{cut}"
