"""Walks: how something is done to many jobs, and no turn is long (invariant I8).

A walk visits each job that was active when it began, once, in order of submission. One that must
take effect at once also visits a job out of turn, just before anything else is decided about it.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized

from fluxlite.plugins.job_manager.model.job import Job

# In the units of broker/slices.py.
LOOK_COST, VISIT_COST, CHANGE_COST = 1, 8, 30
PAGE_IDS = 512

Visit = Callable[[Job], object]  # Returns something false if it passed over the job.


class Walk:
    def __init__(self, visit: Visit, last: int) -> None:
        self.visit = visit
        self.last = last
        self.reached = 0  # The id up to which every job has been visited.
        self.out_of_turn: set[int] = set()
        self.stopped = False

    def catch_up(self, job: Job) -> None:
        if self.reached < job.id <= self.last and job.id not in self.out_of_turn:
            self.out_of_turn.add(job.id)
            self.visit(job)


class Walks:
    def __init__(self, active: Mapping[int, Job], changed: Callable[[], Sized], settle: Callable[[], None]):
        self._active, self._changed, self._settle = active, changed, settle
        self.before_decisions: list[Walk] = []  # These may change a job, and even end it.
        self.before_entries: list[Walk] = []  # These only look.
        # Ascending, and some have ended. The garbage collector would look at each item of a list.
        self._ids = array("q")

    def add(self, id: int) -> None:
        self._ids.append(id)
        if not len(self._ids) % PAGE_IDS and len(self._ids) > 4 * len(self._active):
            self._ids = array("q", sorted(self._active))

    @property
    def last_id(self) -> int:
        return self._ids[-1] if self._ids else 0

    def catch_up(self, job: Job) -> None:
        for walk in self.before_decisions:
            walk.catch_up(job)

    def steps(
        self, walk: Walk, ids: Iterable[int] | None = None, among: list[Walk] | None = None
    ) -> Iterator[int]:
        """For `Host.in_slices`. `ids` ascend. The walk is `among` one of the lists above until it ends."""
        among = [] if among is None else among
        among.append(walk)
        return self._steps(walk, self.ids(walk.last) if ids is None else ids, among)

    def _steps(self, walk: Walk, ids: Iterable[int], among: list[Walk]) -> Iterator[int]:
        """A step costs what its visit sets off, among other jobs too."""
        try:
            for id in ids:
                if walk.stopped:
                    return
                walk.reached, job = id, self._active.get(id)
                if job is None or id in walk.out_of_turn:
                    yield LOOK_COST
                    continue
                changed = len(self._changed())
                if self.before_decisions:
                    self.catch_up(job)
                if visited := walk.visit(job):
                    self._settle()
                yield (VISIT_COST if visited else LOOK_COST) + CHANGE_COST * (len(self._changed()) - changed)
        finally:
            among.remove(walk)

    def ids(self, last: int) -> Iterator[int]:
        """By the page, since jobs come and go between slices, and a copy of a million ids is a long turn."""
        reached = 0
        while True:
            at = bisect_right(self._ids, reached)
            page = self._ids[at : min(at + PAGE_IDS, bisect_right(self._ids, last))]
            if not page:
                return
            yield from page
            reached = page[-1]
