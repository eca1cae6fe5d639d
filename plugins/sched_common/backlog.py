"""The jobs that wait, in the order in which they are served."""

from bisect import bisect_left, insort
from collections.abc import Container
from heapq import merge
from itertools import chain, islice
from operator import itemgetter

from fluxlite.formats.job_map import JobMap
from fluxlite.formats.sorted_keys import untrack
from fluxlite.messages.sched import Alloc

_ID_BITS = 64
_ID_MASK = (1 << _ID_BITS) - 1
_PAGE_KEYS = 512
_last = itemgetter(-1)


def order(request: Alloc) -> int:
    """The lowest goes first. One integer is smaller and quicker to compare than a pair."""
    return (-request.priority << _ID_BITS) + request.job


class Backlog:
    """For each queue, sorted keys in pages. A heap would keep the keys of a million cancelled jobs,
    and one turn would have to clear them out."""

    def __init__(self) -> None:
        self.requests: JobMap[Alloc] = JobMap()
        self._queues: dict[str, list[list[int]]] = {}  # No queue is empty, and no page.

    def add(self, request: Alloc) -> None:
        if (replaced := self.requests.get(request.job)) is not None:
            self._remove_key(replaced)
        self.requests[request.job] = request
        key, pages = order(request), self._queues.get(request.line)
        if pages is None:
            self._queues[request.line] = [[key]]
            return
        at = len(pages) - 1
        if key > pages[at][-1]:
            pages[at].append(key)
        else:  # A job whose priority is raised mostly goes to the front.
            at = 0 if key < pages[0][-1] else bisect_left(pages, key, key=_last)
            insort(pages[at], key)
        if len(page := pages[at]) >= 2 * _PAGE_KEYS:
            pages[at : at + 1] = page[:_PAGE_KEYS], page[_PAGE_KEYS:]
            untrack(*pages[at : at + 2])

    def remove(self, job: int) -> None:
        if (request := self.requests.pop(job, None)) is not None:
            self._remove_key(request)

    def _remove_key(self, request: Alloc) -> None:
        key, pages = order(request), self._queues[request.line]
        at = bisect_left(pages, key, key=_last)
        del pages[at][bisect_left(pages[at], key)]
        if not pages[at]:
            self._drop_page(request.line, at)

    def pop(self, closed: Container[str]) -> Alloc | None:
        """Take out the first job of all the lines that are not `closed`."""
        first: list[int] = []
        for name, pages in self._queues.items():
            if name not in closed and (not first or pages[0][0] < first[0]):
                first = pages[0]
        if not first:
            return None
        request = self.requests.pop(first.pop(0) & _ID_MASK)
        if not first:
            self._drop_page(request.line, 0)
        return request

    def first(self, count: int) -> list[Alloc]:
        """The first few jobs of all the lines together. They stay in."""
        keys = merge(*[chain.from_iterable(pages) for pages in self._queues.values()])
        return [self.requests[key & _ID_MASK] for key in islice(keys, count)]

    def ahead_of(self, request: Alloc) -> tuple[list[Alloc], int]:
        """The first few hundred jobs before this one in its line, and how many more there are."""
        key, pages = order(request), self._queues.get(request.line, [])
        at = bisect_left(pages, key, key=_last)
        count = sum(map(len, pages[:at])) + (bisect_left(pages[at], key) if at < len(pages) else 0)
        first = [self.requests[each & _ID_MASK] for each in islice(chain(*pages), min(count, _PAGE_KEYS))]
        return first, count - len(first)

    def _drop_page(self, queue: str, at: int) -> None:
        del self._queues[queue][at]
        if not self._queues[queue]:
            del self._queues[queue]
