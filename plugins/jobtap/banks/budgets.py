"""Budgets of core-hours or GPU-hours for a period of the calendar."""

import math
from datetime import datetime, timedelta

from fluxlite.jobtap import Instance, Job, ResourceSet
from fluxlite.plugins.jobtap.quotas import CORE_SECONDS, GPU_SECONDS, LONGEST_S, Limit, Quota, seconds_needed

HOUR_S = 3600


def period_around(time: float, period: str) -> tuple[float, float]:
    """Its start and end by local time, in the whole hours by which usage is stored."""
    day = datetime.fromtimestamp(time // HOUR_S * HOUR_S).replace(hour=0, minute=0, second=0, fold=0)
    if period in ("day", "week"):
        start = day - timedelta(day.weekday() if period == "week" else 0)
        end = start + timedelta(7 if period == "week" else 1)
    else:
        months = {"month": 1, "quarter": 3, "year": 12}[period]
        first = (day.month - 1) // months * months
        start = day.replace(month=first + 1, day=1)
        end = start.replace(year=day.year + (first + months) // 12, month=(first + months) % 12 + 1)
    return math.ceil(start.timestamp() / HOUR_S) * HOUR_S, math.ceil(end.timestamp() / HOUR_S) * HOUR_S


class Budget(Quota):
    """A quota of seconds of cores or of GPUs: those spent, and those that running jobs would spend by
    their time limits.
    """

    def __init__(self, instance: Instance, holder: str, hours: float, of_gpus: bool, period: str) -> None:
        super().__init__(holder, {GPU_SECONDS if of_gpus else CORE_SECONDS: round(hours * HOUR_S)})
        (self.limit,) = self.limits
        self._now = instance.now
        self.of_gpus = of_gpus
        self.unit = "GPU-hours" if of_gpus else "core-hours"
        self.period = period
        self.start, self.end = period_around(instance.now(), period)
        self.spent_s = 0.0

    def spend(self, seconds: float) -> None:
        before, self.spent_s = self.spent_s, self.spent_s + seconds
        self.limit.used += int(self.spent_s) - int(before)

    def charge(self, cores: float, gpus: float, start: float, now: float) -> None:
        self.spend((gpus if self.of_gpus else cores) * max(now - max(start, self.start), 0))

    def renew(self, now: float) -> None:
        self.start, self.end = period_around(now, self.period)
        self.spend(-self.spent_s)

    def held(self, job: Job, resources: ResourceSet, amount: int) -> int:
        began = resources.starttime
        end = max(began + min(job.duration, LONGEST_S), self._now())
        rate = resources.gpu_amount if self.of_gpus else resources.ncores
        return seconds_needed(rate, max(end - max(began, self.start), 0))

    def _whole(self) -> str:
        return f"{_hours(self.limit.most)} {self.unit} a {self.period}"

    def refusal(self, limit: Limit, amount: int) -> str:
        wanted = f"{_hours(amount)} {self.unit}, by its time limit," if amount > 1 else "the job"
        return f"{wanted} exceeds {self.holder}'s budget of {self._whole()}"

    def shortage(self, limit: Limit, amount: int) -> str:
        more = f", and it needs {_hours(amount)} by its time limit" if amount > 1 else ""
        return (
            f"Its {self.holder}'s budget is {self._whole()}, with {_hours(self.spent_s)} spent and"
            f" {_hours(limit.used - int(self.spent_s))} set aside for running jobs{more}."
            f" The budget is renewed on {datetime.fromtimestamp(self.end):%Y-%m-%d}."
        )


def _hours(seconds: float) -> str:
    return f"{seconds / HOUR_S:,.4f}".rstrip("0").rstrip(".")
