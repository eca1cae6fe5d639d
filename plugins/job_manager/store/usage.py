"""What each user's jobs have held in each bank, added to the journal as they give it back."""

import math
from collections import defaultdict, deque
from itertools import chain
from typing import Any

from fluxlite.broker.module_context import Host
from fluxlite.formats.rank_mask import Ranks
from fluxlite.plugins.job_manager.model.job import Allocation, Job

HOUR_S = 3600

Totals = dict[tuple[int, int, str], list[float]]  # By hour, user and bank.

_ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hour, userid, bank) DO UPDATE SET
        jobs = jobs + excluded.jobs,
        core_seconds = core_seconds + excluded.core_seconds,
        gpu_seconds = gpu_seconds + excluded.gpu_seconds"""
_BETWEEN = """
    SELECT userid, bank, sum(jobs), sum(core_seconds), sum(gpu_seconds) FROM usage
    WHERE hour >= ? AND hour < ? GROUP BY userid, bank"""


def _no_totals() -> Totals:
    return defaultdict(lambda: [0, 0.0, 0.0])


class Usage:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._totals = _no_totals()
        self._uncommitted: deque[Totals] = deque()  # No query sees these yet.

    def add(self, job: Job, allocation: Allocation, ranks: Ranks, now: float) -> None:
        if not self._totals:
            self._host.before_commit(self._flush)
        resources = allocation.resources.only(ranks)
        start = allocation.t_run if allocation.t_run < now else now
        while True:
            hour = int(start // HOUR_S)
            next_hour = (hour + 1) * HOUR_S
            span_s = (now if now < next_hour else next_hour) - start
            total = self._totals[hour, job.userid, job.summary.bank]
            total[1] += resources.ncores * span_s
            if resources.ngpus:
                total[2] += resources.gpu_amount * span_s
            if now <= next_hour:
                total[0] += not allocation.held
                return
            start = next_hour

    def between(self, since: float, until: float) -> list[tuple[Any, ...]]:
        """By user and bank, with what is not committed yet."""
        first, end = (math.ceil(min(max(time, 0), 1e15) / HOUR_S) for time in (since, until))
        found = {(userid, bank): total for userid, bank, *total in self._host.query(_BETWEEN, (first, end))}
        recent = (totals.items() for totals in (*self._uncommitted, self._totals))
        for (hour, userid, bank), more in chain.from_iterable(recent):
            if first <= hour < end:
                found[userid, bank] = [
                    *map(sum, zip(found.get((userid, bank), (0, 0, 0)), more, strict=True))
                ]
        return [(*key, *total) for key, total in found.items()]

    def _flush(self) -> None:
        with self._host.unless_damaged():  # No job needs these to end.
            self._host.write(_ADD, [(*key, *total) for key, total in self._totals.items()])
        self._uncommitted.append(self._totals)
        self._host.after_commit(self._uncommitted.popleft)
        self._totals = _no_totals()
