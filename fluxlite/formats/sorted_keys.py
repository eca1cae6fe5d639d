"""A million integers in order, with no long pause to change them or to collect garbage (invariant I8)."""

from bisect import bisect_left, insort
from operator import itemgetter

PAGE_KEYS = 512

_last = itemgetter(-1)


def untrack(*pages: list[int]) -> None:
    """Have the garbage collector pass over these lists, which can be in no cycle.

    It would look at each item, and a million take it 60 ms. CPython does the same for a tuple of numbers.
    """
    import ctypes  # 2 ms, which a short queue is spared.

    for page in pages:
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(page))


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
            if not pages:
                pages.append([key])
            elif len(pages[-1]) < PAGE_KEYS:
                pages[-1].append(key)
            else:
                pages.append([key])
                untrack(*pages[-2:])
        else:
            at = bisect_left(pages, key, key=_last)
            insort(page := pages[at], key)
            if len(page) >= 2 * PAGE_KEYS:
                pages[at : at + 1] = page[:PAGE_KEYS], page[PAGE_KEYS:]
                untrack(*pages[at : at + 2])
        self.first = pages[0][0]

    def remove(self, key: int) -> None:
        """Raises `KeyError` if it is not there."""
        pages, at, index = self._pages, 0, 0
        if key != self.first:
            at = bisect_left(pages, key, key=_last)
            if at == len(pages) or pages[at][index := bisect_left(pages[at], key)] != key:
                raise KeyError(key)
        del pages[at][index]
        if not pages[at]:
            del pages[at]
        self.first = pages[0][0] if pages else None
