"""The sentences of `fluxlite why` that come from the plan."""

import math

from fluxlite.formats import jobid
from fluxlite.formats.rank_mask import ALL_RANKS, NO_RANKS, Ranks
from fluxlite.messages.sched import Alloc
from fluxlite.plugins.sched_common.backlog import order
from fluxlite.plugins.sched_common.free_counts import offers
from fluxlite.plugins.sched_common.reasons import roughly, some_of
from fluxlite.plugins.sched_common.reserved import end_of
from fluxlite.plugins.sched_fluxion.planner import UNKNOWABLE, PlannedStart
from fluxlite.plugins.sched_fluxion.queue_policy import QueuePolicy
from fluxlite.plugins.sched_fluxion.queue_scan import QueueScan


def estimate(planned: PlannedStart, now: float) -> str:
    if planned.start == UNKNOWABLE:
        return "There is no estimate of its start, since it waits for a job that has no time limit."
    return f"It should start in {roughly(planned.start - now, math.ceil)}, going by time limits."


def obstacle(scan: QueueScan, request: Alloc, ranks: Ranks, exclusive: bool, now: float) -> str:
    """For a job that fits now: the first planned start that it would run into."""
    plan = scan.plan
    behind = {job for job, other in scan.passed.items() if order(other) >= order(request)}
    moments = plan.free_until(end_of(request, now))
    for nstarts, start in enumerate(plan.times[: len(moments) - 1], 1):
        if offers(moments[: nstarts + 1], ranks, request.shape, exclusive):
            continue
        usable = sum(
            [some for some, _ in offers(moments[:nstarts], ranks, request.shape, exclusive)], NO_RANKS
        )
        if request.shape.pools:  # It may run into a planned start on other nodes.
            usable = ALL_RANKS
        jobs = [r.job for r in plan.starts.values() if r.start == start and r.ranks & usable]
        others = [jobid.f58(job) for job in jobs if job not in behind] or ["a job ahead of it"]
        text = f"What it needs is free, but held back for {some_of(others, len(others))}."
        if start == UNKNOWABLE:
            return f"{text} With a time limit (-t) it could start now."
        return f"{text} With a time limit under {roughly(start - now, math.floor)} it could start now."
    return ""


def depth_rule(policy: QueuePolicy) -> str:
    """Why a job was not looked at."""
    if policy.name == "fcfs":
        return ", and the fcfs policy lets no job pass another"
    return f", and backfill looks no further than the queue-depth of {policy.depth}"
