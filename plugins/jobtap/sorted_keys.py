"""Waiting jobs in the order in which they would start."""

from bisect import bisect_left, insort
from operator import itemgetter

ID_BITS = 64
ID_MASK = (1 << ID_BITS) - 1
PAGE_KEYS = 512

_last = itemgetter(-1)


def start_order(id: int, priority: int) -> int:
    """The lowest goes first. It is one number, as there may be a million."""
    return (-priority << ID_BITS) + id


class SortedKeys:
    """They are in pages, so that no change moves many. A heap would have to clear out a million
    cancelled jobs in one turn."""

    __slots__ = ("_pages", "first")

    def __init__(self) -> None:
        self._pages: list[list[int]] = []  # None is empty.
        self.first: int | None = None

    def add(self, key: int) -> None:
        pages = self._pages
        if not pages or key > pages[-1][-1]:
            if pages and len(pages[-1]) < PAGE_KEYS:
                pages[-1].append(key)
            else:
                pages.append([key])
        else:
            at = bisect_left(pages, key, key=_last)
            insort(page := pages[at], key)
            if len(page) >= 2 * PAGE_KEYS:
                pages[at : at + 1] = page[:PAGE_KEYS], page[PAGE_KEYS:]
        self.first = pages[0][0]

    def remove(self, key: int) -> None:
        pages, at, index = self._pages, 0, 0
        if key != self.first:
            at = bisect_left(pages, key, key=_last)
            index = bisect_left(pages[at], key)
        del pages[at][index]
        if not pages[at]:
            del pages[at]
        self.first = pages[0][0] if pages else None
