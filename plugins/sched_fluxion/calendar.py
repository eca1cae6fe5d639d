"""When the jobs that have a time limit are expected to give their resources back."""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages.sched import Holding
from fluxlite.plugins.sched_common.free_counts import FreeCounts

Release = tuple[float, int, ResourceSet]  # When, which grant, and what.


class Checkpoint(NamedTuple):
    """A point in the calendar, and what will be free once all the releases before it have come."""

    at: tuple[float, int]
    free: FreeCounts


class Calendar:
    """These are estimates, for planning alone. Nothing here frees anything (invariant I1)."""

    def __init__(self) -> None:
        self.releases: list[Release] = []  # The soonest first.
        self.checkpoint: Checkpoint | None = None  # The planner places it, and it is kept true here.
        self._overdue: dict[int, tuple[float, float]] = {}  # By grant: its expiration, and its estimate now.

    @property
    def next_due(self) -> float:
        return self.releases[0][0] if self.releases else math.inf

    def add(self, holding: Holding) -> None:
        if (due := holding.resources.expiration) or self.checkpoint:
            self._insert((due or math.inf, holding.grant, holding.resources))

    def remove(self, holding: Holding) -> None:
        if (due := holding.resources.expiration) or self.checkpoint:
            if holding.grant in self._overdue:
                _, due = self._overdue.pop(holding.grant)
            self._delete((due or math.inf, holding.grant, holding.resources))

    def _insert(self, release: Release) -> None:
        if release[0] < math.inf:
            insort(self.releases, release)
        if self.checkpoint and release[:2] >= self.checkpoint.at:
            self.checkpoint.free.take([release[2]])

    def _delete(self, release: Release) -> None:
        if release[0] < math.inf:
            del self.releases[bisect_left(self.releases, release[:2])]
        if self.checkpoint and release[:2] >= self.checkpoint.at:
            self.checkpoint.free.give([release[2]])

    def postpone_overdue(self, now: float) -> None:
        """Expect what is late at 1 s past its limit, and failing that at 2 s, 4 s, and so on.

        So no long job slips in while another is being killed, and yet an epilog that has hung for
        an hour does not keep hour-long jobs from the nodes that are held back beside it.
        """
        while self.next_due <= now:
            due, grant, resources = self.releases[0]
            self._delete(self.releases[0])
            expiration, _ = self._overdue.get(grant, (due, due))
            due = expiration + (1 << int(now - expiration).bit_length())
            due = max(due, math.nextafter(now, math.inf))
            self._overdue[grant] = expiration, due
            self._insert((due, grant, resources))
