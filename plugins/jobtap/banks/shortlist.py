"""Which waiting jobs have their fair share in their priority, and when that is worked out again.

Almost every job that ends changes the ranks, and each change of a priority is an entry in an
eventlog. So in a long queue only the jobs that may start soon have this factor, and it is 0 for
the rest. Those that would have the highest priorities join them as cores are freed, which is mostly
in the commit that starts them. A job joins once, so its cost does not depend on the queue's length.

A job that cannot start would take the place on the list of one that can. So each queue has a list
of its own, and an account whose quota is full is passed over until that has room.
"""

import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

import msgspec

from fluxlite.jobtap import Handle, Instance, JobMap, SortedKeys
from fluxlite.plugins.jobtap.banks.ledger import Ledger
from fluxlite.plugins.jobtap.banks.tree import Account
from fluxlite.plugins.jobtap.quotas import Quota, Quotas
from fluxlite.plugins.jobtap.sorted_keys import ID_BITS, ID_MASK, start_order

SHORT_QUEUE = 1000  # Up to here, every job is on the list. Beyond, each account's first is.
AT_ONCE = 16  # Jobs that join together, which is quicker than one by one.
MOST_UNSLICED = 64  # More priorities than this change in slices, and may miss the scheduler's next pass.
BATCH = 1000  # Jobs that may start between two reviews,
STARTS_PER_LINE = 2  # or so many for each line if that is more, since a review looks at each.
UNLISTED_CREDIT = 4  # The start of such a job shows that those on the list cannot start.

SOONEST_S, SECONDS_PER_NODE, IDLE_S = 0.1, 0.02, 30.0  # Between two reviews.
# Entries for changing the factors of listed jobs: at most at once, and how they are earned.
MOST_ENTRIES, ENTRIES_PER_S, ENTRIES_PER_START = 2000, 5.0, 0.01


class Line:
    """One account's waiting jobs in one queue."""

    def __init__(self, account: Account, queue: "Queue") -> None:
        self.account, self.queue = account, queue
        self.factor = account.factor  # All that are listed have the same, and so stay in order.
        self.listed: dict[int, None] = {}
        self.unlisted = 0
        self.ready = SortedKeys()  # Those of them that have been offered for starting.
        self.gain: int | None = None  # What its fair share takes off a key, while it is among the heads.

    def __lt__(self, other: "Line") -> bool:
        return False  # A key that is out of date may tie.


class Place(msgspec.Struct, gc=False):
    """Where an active job is."""

    line: Line
    is_unlisted: bool = False
    key: int | None = None  # Among its line's ready jobs.


Heads = list[tuple[int, Line]]  # A heap, by the key that each line's first ready job would have if listed.


class Queue:
    def __init__(self) -> None:
        self.lines: dict[Line, None] = {}  # Those with jobs.
        self.listed = 0
        self.credit = 0  # Starts, less the jobs that have joined.
        self.heads: Heads = []
        self.passed_over: dict[Quota, Heads] = {}


class Shortlist:
    def __init__(self, instance: Instance, ledger: Ledger, quotas: Quotas) -> None:
        self._instance, self._ledger, self._quotas = instance, ledger, quotas
        self._weight = instance.config.priority.weight("fair-share")
        self.places: JobMap[Place | None] = JobMap()  # None for a job that is in no bank.
        self.listed: dict[int, Place] = {}  # These are few, so this is the quicker to look in.
        self._queues: dict[str, Queue] = {}
        self._lines: dict[tuple[Account, str], Line] = {}
        self._starts_left = self._batch = BATCH  # Until the next review.
        self._ahead = 0  # Cores for which jobs have joined before they were freed.
        self._entries = float(MOST_ENTRIES)
        self._reviewed_at = self._due_at = self._timer_at = instance.now()
        self._timer: Handle | None = None
        self.is_ranked = False

    def line(self, account: Account, queue: str) -> Line:
        if (account, queue) not in self._lines:
            self._lines[account, queue] = Line(account, self._queues.setdefault(queue, Queue()))
        return self._lines[account, queue]

    def factor(self, id: int) -> float:
        """That of a job which is not listed yet. It is listed now, if there is room."""
        if (place := self.places.get(id)) is None or place.is_unlisted:
            return 0.0
        line = place.line
        queue = line.queue
        if line.unlisted or (queue.listed >= SHORT_QUEUE and line.listed):
            place.is_unlisted = True
            line.unlisted += 1
            return 0.0
        if line not in queue.lines:
            queue.lines[line] = None
            self._review_by(self._due_at)
            if not self.is_ranked:
                self.is_ranked = True
                self._ledger.rank()
        if not line.listed:
            line.factor = line.account.factor
        line.listed[id], self.listed[id] = None, place
        queue.listed += 1
        return line.factor

    def offer(self, id: int, priority: int, place: Place) -> None:
        """An unlisted job is neither held nor in a stopped queue, and has its priority."""
        if place.key != (key := start_order(id, priority)):
            line = place.line
            if place.key is not None:
                line.ready.remove(place.key)
            place.key = key
            line.ready.add(key)
            if line.gain is None:
                heappush(line.queue.heads, self._head(line, key))

    def remove(self, id: int, place: Place, has_started: bool = False) -> None:
        line = place.line
        if id in line.listed:
            del line.listed[id], self.listed[id]
            line.queue.listed -= 1
            line.queue.credit += has_started
        elif place.is_unlisted:
            if place.key is not None:
                line.ready.remove(place.key)
            place.is_unlisted, place.key = False, None
            line.unlisted -= 1
            line.queue.credit += has_started * UNLISTED_CREDIT
        self._starts_left -= has_started

    def freed(self, cores: int, quotas: list[Quota], now: float) -> None:
        """Usage has changed, these quotas have more room, and up to so many jobs may be about to start."""
        if self._starts_left <= 0 or now >= self._due_at:
            self._review()
        elif self._timer is None or self._timer_at > self._due_at:
            self._review_by(self._due_at)
        if not quotas:
            if cores <= self._ahead:
                self._ahead -= cores
                return
            self._ahead, cores = max(AT_ONCE - cores, 0), max(AT_ONCE, cores)
        for queue in self._queues.values():
            for quota in quotas if queue.passed_over else ():
                if passed := queue.passed_over.get(quota):
                    for _ in range(min(cores, len(passed))):
                        heappush(queue.heads, heappop(passed))
            if queue.heads:
                most = queue.credit + SHORT_QUEUE
                self._extend(queue, cores if cores < most else most, [])

    def _review_by(self, time: float) -> None:
        if self._timer is not None:
            if self._timer_at <= time:
                return
            self._timer.cancel()
        self._timer_at = time
        self._timer = self._instance.call_later(time - self._instance.now(), self._review)

    def _review(self) -> None:
        now, starts = self._instance.now(), self._batch - self._starts_left
        earned = (now - self._reviewed_at) * ENTRIES_PER_S + starts * ENTRIES_PER_START
        self._entries, self._reviewed_at = min(self._entries + earned, MOST_ENTRIES), now
        self._starts_left = self._batch = max(BATCH, STARTS_PER_LINE * len(self._lines))
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for queue in self._queues.values():
            for line in queue.lines:
                line.gain = None
            queue.lines = {line: None for line in queue.lines if line.listed or line.unlisted}
            queue.heads, queue.passed_over = [], {}
            queue.credit *= bool(queue.lines)
        # With no job waiting, the ranks can wait for the next that comes.
        self.is_ranked = any(queue.lines for queue in self._queues.values())
        if self.is_ranked:
            self._due_at = now + max(SOONEST_S, self._ledger.rank() * SECONDS_PER_NODE)
            self._review_by(max(self._due_at, now + IDLE_S))
            may_update = self._entries > 0
            for queue in self._queues.values():
                self._review_queue(queue, may_update)

    def _review_queue(self, queue: Queue, may_update: bool) -> None:
        changed: list[int] = []
        for line in queue.lines:
            if may_update:
                self._update(line, changed)
            if line.ready.first is not None:
                queue.heads.append(self._head(line, line.ready.first))
        heapify(queue.heads)
        running = len(self._ledger.runs)  # Each makes room for another when it is freed.
        self._extend(queue, max(queue.credit - running, SHORT_QUEUE - queue.listed), changed)
        queue.credit = min(queue.credit, running)

    def _head(self, line: Line, key: int) -> tuple[int, Line]:
        line.gain = round(self._weight * line.account.factor) << ID_BITS
        return key - line.gain, line

    def _update(self, line: Line, changed: list[int]) -> None:
        if line.factor != line.account.factor:
            line.factor = line.account.factor
            changed += line.listed
            self._entries -= len(line.listed)

    def _extend(self, queue: Queue, count: int, changed: list[int]) -> None:
        """List the jobs that would have the highest priorities if all were listed."""
        while count > 0 and queue.heads:
            count -= self._list_from(heappop(queue.heads)[1], count, changed)
        if len(changed) > MOST_UNSLICED:
            self._instance.in_slices(map(self._reprioritize, zip(changed)))
        elif changed:
            self._reprioritize(changed)

    def _list_from(self, line: Line, most: int, changed: list[int]) -> int:
        """List a line's jobs until another line's would go first. Returns how many."""
        queue, listed, ready, account, gain = (
            line.queue,
            line.listed,
            line.ready,
            line.account,
            line.gain or 0,
        )
        rival = queue.heads[0][0] + gain if queue.heads else math.inf
        count = 0
        while (key := ready.first) is not None:
            if count == most or key > rival:
                heappush(queue.heads, (key - gain, line))
                break
            id = key & ID_MASK
            if account.scope is not None and (full := self._quotas.lacking(id)) is not None:
                heappush(queue.passed_over.setdefault(full, []), (key - gain, line))
                break
            if not count:
                self._catch_up(line, changed)
            if len(listed) >= SHORT_QUEUE:
                break
            ready.remove(key)
            place = self.places[id]
            assert place is not None
            place.is_unlisted, place.key = False, None
            listed[id], self.listed[id] = None, place
            changed.append(id)
            count += 1
        else:
            line.gain = None
            self._catch_up(line, changed)
        line.unlisted -= count
        queue.listed += count
        queue.credit = max(queue.credit - count, -SHORT_QUEUE)
        return count

    def _catch_up(self, line: Line, changed: list[int]) -> None:
        """A line whose factor has fallen is seldom reached, and so runs out of listed jobs."""
        if line.account.factor > line.factor or len(line.listed) <= 1:
            self._update(line, changed)

    def _reprioritize(self, ids: Sequence[int]) -> None:
        self._instance.reprioritize_jobs(ids)
        for id in ids if self._quotas.keeps_jobs else ():
            place = self.listed.get(id)
            if place and place.line.account.scope is not None and (job := self._instance.job(id)):
                self._quotas.reorder(id, job)
