"""Whether preemptions and advance reservations were kept to, from eventlogs and the stored reservations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fluxlite.formats import idset
from fluxlite.formats.jobid import f58
from fluxlite.formats.rank_mask import Ranks
from fluxlite.sim.eventlogs.history import Attempt, History, Violation

TURN_S = 0.25  # A prolog's time may be given back in the turn that brings news of a reservation.
ROUNDING_S = 1e-6  # Two readings of one moment may differ in their last digit.


class Booking(NamedTuple):
    """One form that a reservation has had."""

    name: str
    start: float
    end: float
    ranks: Ranks
    made: float
    withdrawn: float  # Infinite if it never was.

    @classmethod
    def of(
        cls, name: str, start: float, end: float, ranks: str, made: float, withdrawn: float | None
    ) -> "Booking":
        return cls(name, start, end, idset.to_ranks(ranks), made, withdrawn or math.inf)


def wrong_preemptions(jobs: Mapping[int, History], victim: History) -> Iterator[Violation]:
    """A preemptor that has been purged, or was read before it preempted, gets the benefit of the doubt."""
    for attempt in victim.attempts:
        if (other := jobs.get(attempt.preemptor)) is None or other.time < (attempt.t_fatal or 0.0):
            continue
        names, both = f"job {f58(other.id)} preempted job {f58(victim.id)}", (victim.id, other.id)
        if max(each.top_priority for each in other.attempts) <= attempt.priority:
            yield Violation("preemption", f"{names}, whose priority was no lower", both)
        if other.id < victim.id and any(each.preemptor == victim.id for each in other.attempts):
            yield Violation("preemption", f"{names}, and was preempted by it too", both)


def trespasses(attempt: Attempt, bookings: Sequence[Booking]) -> Iterator[Violation]:
    """Each time limit is held to the reservations that stood when the job was given it."""
    job, ranks, before = f"job {f58(attempt.job)}", attempt.resources.ranks, 0.0
    for time, expiration in attempt.limits if attempt.grant and attempt.fatal != "alloc-check" else ():
        end, is_first = expiration or math.inf, not before
        for each in bookings if end > before else ():
            if not each.made + (ROUNDING_S if is_first else TURN_S) < time < min(each.withdrawn, each.end):
                continue
            if each.name != attempt.reservation:
                if each.ranks & ranks and end > each.start:
                    yield Violation("reservation", f"{job} was let run into {each.name}", (attempt.job,))
            elif (is_first and (ranks & ~each.ranks or time < each.start)) or (
                each.ranks & ranks and end > each.end
            ):
                yield Violation("reservation", f"{job} was let run outside {each.name}", (attempt.job,))
        before = end
