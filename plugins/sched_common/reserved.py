"""Which nodes the advance reservations keep from a job, and for how long."""

import math
from collections.abc import Iterator

from fluxlite.formats.rank_mask import NO_RANKS, Ranks
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.sched import Alloc


def end_of(request: Alloc, start: float) -> float:
    """Always after the start, even if the time limit is too small to add to it."""
    if not request.duration:
        return math.inf
    return max(min(start + request.duration, request.terms.ends_by), math.nextafter(start, math.inf))


class Reserved(tuple[Reservation, ...]):
    """The earliest first. The job manager keeps a job that names one inside it, so none is in its way."""

    def in_the_way(self, request: Alloc, start: float, delay_s: float = 0.0) -> Iterator[Reservation]:
        """Those that a job would run into, if it started then or up to `delay_s` later."""
        end = end_of(request, start + delay_s)
        for each in () if request.terms.reservation else self:
            if each.start >= end:
                return
            if each.end > start:
                yield each

    def ranks(self, request: Alloc, start: float, delay_s: float = 0.0) -> Ranks:
        found = NO_RANKS
        for each in self.in_the_way(request, start, delay_s):
            found |= each.ranks
        return found

    def next_in_the_way(self, request: Alloc, now: float) -> float:
        """When a job that is still waiting will no longer end before one more of them."""
        end, others = end_of(request, now), () if request.terms.reservation else self
        return next((each.start - request.duration for each in others if each.start >= end), math.inf)

    def next_end(self, time: float) -> float:
        return min([each.end for each in self if each.end > time], default=math.inf)
