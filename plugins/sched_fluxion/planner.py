"""The planner: what will be free, and what is held back for jobs that wait.

What is free only grows with time, except at a planned start. So a job fits for a span of time
if it fits at the beginning of the span and at each planned start within it. The free counts
at those starts are all that a plan keeps.
"""

import copy
import math
import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import NO_RANKS, Ranks
from fluxlite.formats.resource_set import GpuShare, ResourceSet
from fluxlite.messages.sched import Alloc
from fluxlite.plugins.sched_common.filling import by_tiers
from fluxlite.plugins.sched_common.free_counts import FreeCounts, Slots, are_among, offers
from fluxlite.plugins.sched_common.gpus import suitable
from fluxlite.plugins.sched_common.graph import Graph, any_ids
from fluxlite.plugins.sched_common.nodes import Amount, gpus_for, least_slots, need, slots_in
from fluxlite.plugins.sched_common.pools import PoolUsage
from fluxlite.plugins.sched_common.reserved import Reserved, end_of
from fluxlite.plugins.sched_fluxion.calendar import Calendar, Checkpoint, Release

# When a job starts that waits for one with no time limit: after all that have one, before the end of time.
UNKNOWABLE = sys.float_info.max
_NOTHING = ResourceSet(())
_FEW_RELEASES = 8  # Up to here it is quicker to try each than to skip ahead.


class PlannedStart(NamedTuple):
    job: int
    start: float
    slots: Slots
    gpus: Sequence[GpuShare] = ()  # Which ones, while GPUs are told apart.

    @property
    def ranks(self) -> Ranks:
        return sum([ranks for ranks, _ in self.slots], NO_RANKS)


class Plan:
    """Good until something is freed or falls overdue. Then it is thrown away."""

    def __init__(self, graph: Graph, calendar: Calendar, reserved: Reserved, now: float) -> None:
        self.starts: dict[int, PlannedStart] = {}
        self.times: list[float] = []  # Of the planned starts, in order.
        self.at_starts: list[FreeCounts] = []  # What is free at each of the times.
        self._graph = graph
        self._calendar = calendar
        self._reserved = reserved
        # The ends of the jobs that are planned for. A job may also fit when an advance reservation ends.
        self._releases: list[Release] = []
        if reserved:
            self._releases = [(end, 0, _NOTHING) for end in sorted({r.end for r in reserved}) if end > now]
        self._latest: dict[object, tuple[float, float]] = {}  # Of like jobs: the last one's length and start.

    def draft(self) -> "Plan":
        """A copy, in which more can be planned without binding anyone."""
        draft = copy.copy(self)
        draft.starts, draft._latest = dict(self.starts), dict(self._latest)
        draft.times, draft._releases = list(self.times), list(self._releases)
        draft.at_starts = [at_start.copy() for at_start in self.at_starts]
        return draft

    def free_until(self, end: float) -> list[FreeCounts]:
        """All that a job must fit in, to run from now until then."""
        return [self._graph.free, *self.at_starts[: bisect_left(self.times, end)]]

    def note_start(self, resources: ResourceSet, end: float) -> None:
        for at_start in self.at_starts[: bisect_left(self.times, end)]:
            at_start.take([resources])

    def add(
        self,
        request: Alloc,
        ranks: Ranks,
        exclusive: bool,
        high: bool,
        old: PlannedStart | None = None,
        not_before: float = 0.0,
    ) -> None:
        """For a job that cannot start now, plan the earliest time at which it fits on some of `ranks`.

        An `old` planned start that is as good as any stays, since those behind it were fitted round it.
        `not_before` is another planned start.
        """
        shape, like = request.shape, (request.shape, request.queue, request.terms.reservation)
        duration, start = self._latest.get(like, (0.0, 0.0))
        if duration <= end_of(request, 0):  # It cannot start before a like job ahead of it that is no longer.
            not_before = max(not_before, start)
        start, free, offered = self._earliest(request, ranks, exclusive, not_before)
        self._latest[like] = end_of(request, 0), start
        if not offered:
            self._hold_back_anywhere(request, free, ranks, exclusive)
        elif old is not None and old.start == start and are_among(old.slots, offered):
            self._book(request, old, free, exclusive, high)
        else:
            slots = self._least_useful(offered, shape, high)
            self._book(request, PlannedStart(request.job, start, slots), free, exclusive, high)

    def _earliest(
        self, request: Alloc, ranks: Ranks, exclusive: bool, time: float
    ) -> tuple[float, FreeCounts, Slots]:
        """Go from release to release until the job fits. Return the time, the counts then, and the offers."""
        shape, ncores, times = request.shape, request.shape.ncores, self.times

        def offers_in(free: FreeCounts) -> Slots:
            if free.ncores < ncores:
                return []
            at_starts = self.at_starts[passed : bisect_left(times, end_of(request, time))]
            usable = ranks & ~self._reserved.ranks(request, time) if self._reserved else ranks
            return offers([free, *at_starts], usable, shape, exclusive)

        releases = self._calendar.releases
        if self._releases:
            releases = sorted(releases + self._releases)
        free = self._graph.free.copy()
        index, passed = bisect_left(releases, (time,)), bisect_left(times, time)
        while index < len(releases):
            next_start = times[passed] if passed < len(times) else math.inf
            time = releases[index][0]
            if time < next_start and index >= _FEW_RELEASES:
                stop = min(next_start, self._reserved.next_end(time))
                free, index = self._skip(free, releases, index, stop, offers_in)
                if index == len(releases):
                    break
                time = releases[index][0]
            first, index = index, bisect_right(releases, (time, math.inf))
            if time == next_start:
                free = self.at_starts[passed].copy()
                passed += 1
            else:
                free.give(_resources(releases[first:index]))
            if offered := offers_in(free):
                return time, free, offered
        return UNKNOWABLE, free, []

    def _skip(
        self,
        free: FreeCounts,
        releases: list[Release],
        index: int,
        start: float,
        fits: Callable[[FreeCounts], object],
    ) -> tuple[FreeCounts, int]:
        """Pass most of the releases before `start` that are not yet enough.

        Strides double and then halve. They begin where the last plan's first search ended, if the job
        does not fit there, so a job that waits for thousands does not count them all at every pass.
        """
        saved, first_start = self._calendar.checkpoint, min([start, *self.times[:1]])
        if saved and releases[index][:2] < saved.at and saved.at[0] < first_start and not fits(saved.free):
            free, index = saved.free.copy(), bisect_left(releases, saved.at)
        stop = bisect_left(releases, (start,))
        stride, overshot = 8, False
        while stride > 2:
            if index + stride <= stop:
                ahead = free.copy()
                ahead.give(_resources(releases[index : index + stride]))
                if not fits(ahead):
                    free, index = ahead, index + stride
                    stride = stride // 2 if overshot else stride * 2
                    continue
            stride, overshot = stride // 2, True
        if not self.times:
            due, grant, _ = releases[index - 1]
            self._calendar.checkpoint = Checkpoint((due, grant + 1), free.copy())
        return free, index

    def _least_useful(self, offered: Slots, shape: Shape, high: bool) -> Slots:
        """Choose nodes that are busy now before those that are not, which leaves the most for backfill."""
        now = self._graph.free
        busy = ~now.idle(now.ranks)
        full = ~now.cores.at_least(now.ranks, 1)
        return by_tiers(offered, shape.nslots, [full, busy], high)

    def _book(
        self, request: Alloc, planned: PlannedStart, free: FreeCounts, exclusive: bool, high: bool
    ) -> None:
        _, start, slots, gpus = planned
        shape, end = request.shape, end_of(request, start)
        first = self._start_index(start, free)
        moments = self.at_starts[first : bisect_left(self.times, end)]
        resources = self._graph.would_hold(moments, slots, shape, exclusive, high, gpus)
        self.starts[request.job] = PlannedStart(request.job, start, slots, resources.gpu_shares)
        for at_start in moments:
            at_start.take([resources])
        if end < math.inf:
            insort(self._releases, (end, -request.job, resources))

    def _hold_back_anywhere(self, request: Alloc, free: FreeCounts, ranks: Ranks, exclusive: bool) -> None:
        """Nobody can say which nodes will come free first, so keep what it needs on any that would do.

        Jobs with a time limit may still borrow that. They put the job off by one limit at most, since
        it has a true planned start from the moment that enough of those without one have ended.
        """
        shape, useful = request.shape, []
        at_start = self.at_starts[self._start_index(UNKNOWABLE, free)]
        ranks = PoolUsage(free.pools.pools).with_room(ranks, shape.pools)
        for nodes in suitable(self._graph.nodes, self._graph.cluster.kinds, shape):
            nslots = min(shape.nslots, slots_in(Amount.of(nodes), shape))
            if nslots >= least_slots(shape) and (these := nodes.ranks & ranks):
                at_start.take_up_to(any_ids(these, Amount.of(nodes) if exclusive else need(shape, nslots)))
                useful.append((these, nslots))
                if shape.gpus_per_slot and at_start.gpu_usage:
                    ngpus = nodes.gpus.bit_count() if exclusive else gpus_for(shape, nslots)
                    at_start.gpu_usage.take(at_start.gpu_usage.emptiest(these, shape, ngpus))
        at_start.pools.take(at_start.pools.units(shape, sum([ranks for ranks, _ in useful], NO_RANKS)))
        self.starts[request.job] = PlannedStart(request.job, UNKNOWABLE, useful)

    def _start_index(self, time: float, free: FreeCounts) -> int:
        """The place of a time in `times`. If it is new, `free` is what is free then."""
        index = bisect_right(self.times, time)
        if index and self.times[index - 1] == time:
            return index - 1
        self.times.insert(index, time)
        self.at_starts.insert(index, free)
        return index


def _resources(releases: list[Release]) -> list[ResourceSet]:
    return [resources for _, _, resources in releases]
