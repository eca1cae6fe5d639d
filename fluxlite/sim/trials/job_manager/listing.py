"""The columns by which a job is listed say what its eventlog does."""

import json

from fluxlite.broker.module_context import Host
from fluxlite.formats.jobid import f58
from fluxlite.sim.eventlogs.history import Attempt, History
from fluxlite.sim.trials.trial import expect

_ROW = "SELECT t_cleanup, t_inactive, result, details, t_depend FROM jobs WHERE id = ?"


def compare_listing(host: Host, job: History) -> None:
    """Only from the end of an attempt on, which is when most of them change."""
    last, has_ended = job.attempts[-1], job.state == "INACTIVE"
    ends = [time for time in (last.t_finish, last.t_fatal) if time is not None]
    for *found, details, t_depend in host.query(_ROW, (job.id,)) if ends else ():
        shown = json.loads(details or "{}").get("exception")
        found += [shown and (shown["type"], shown["severity"], shown["note"]), bool(t_depend)]
        due = [min(ends), job.time * has_ended, last.result * has_ended, _worst(last), True]
        expect("shown", f"job {f58(job.id)} is listed with", found, due)


def _worst(attempt: Attempt) -> tuple[str, int, str] | None:
    """The first of the most severe exceptions. A cancel takes the place of those that were to requeue it."""
    fatal = [each for each in attempt.exceptions if not each["severity"] and each["type"] == attempt.fatal]
    worst = min(fatal or attempt.exceptions, key=lambda each: each["severity"], default=None)
    return (worst["type"], worst["severity"], worst["note"]) if worst else None
