"""A mapping by job id that can grow to millions with no long pause (invariant I8).

A dict that is full copies itself in one step. At a million keys that step takes 40 to 80 MB of new
memory, and up to a quarter of a second. So this keeps a small dict for each run of consecutive jobs.
"""

from collections.abc import Iterator, MutableMapping, ValuesView
from itertools import chain
from typing import Any, TypeVar, overload

V = TypeVar("V")
T = TypeVar("T")

# The low 24 bits of an id count the jobs. Parts fill one after another, so they never grow together.
_RUN_BITS = 14
_PART_MASK = (1 << 24 - _RUN_BITS) - 1

_NOTHING: dict[int, Any] = {}
_REQUIRED: Any = object()


class JobMap(MutableMapping[int, V]):
    """Like a dict whose keys are job ids, but it never stalls the broker to grow, and keeps no order."""

    __slots__ = ("_count", "_parts")

    def __init__(self) -> None:
        self._parts: dict[int, dict[int, V]] = {}  # None is empty.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._parts.values())

    def __contains__(self, id: object) -> bool:
        return isinstance(id, int) and id in self._parts.get(id >> _RUN_BITS & _PART_MASK, _NOTHING)

    def __getitem__(self, id: int) -> V:
        return self._parts.get(id >> _RUN_BITS & _PART_MASK, _NOTHING)[id]

    def __setitem__(self, id: int, value: V) -> None:
        part = self._parts.get(number := id >> _RUN_BITS & _PART_MASK)
        if part is None:
            part = self._parts[number] = {}
        if id not in part:
            self._count += 1
        part[id] = value

    def __delitem__(self, id: int) -> None:
        self.pop(id)

    # The mixins for these would be several times slower.

    @overload
    def get(self, id: int, /) -> V | None: ...
    @overload
    def get(self, id: int, /, default: V | T) -> V | T: ...
    def get(self, id: int, /, default: object = None) -> object:
        return self._parts.get(id >> _RUN_BITS & _PART_MASK, _NOTHING).get(id, default)

    @overload
    def pop(self, id: int, /) -> V: ...
    @overload
    def pop(self, id: int, /, default: V | T) -> V | T: ...
    def pop(self, id: int, /, default: object = _REQUIRED) -> object:
        part = self._parts.get(number := id >> _RUN_BITS & _PART_MASK, _NOTHING)
        if id not in part and default is not _REQUIRED:
            return default
        value = part.pop(id)
        self._count -= 1
        if not part:
            del self._parts[number]
        return value

    def popitem(self) -> tuple[int, V]:
        number, part = self._parts.popitem()
        item = part.popitem()
        self._count -= 1
        if part:
            self._parts[number] = part
        return item

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def clear(self) -> None:
        self._parts.clear()
        self._count = 0


class _Values(ValuesView[V]):
    _mapping: JobMap[V]

    def __iter__(self) -> Iterator[V]:
        return chain.from_iterable(map(dict.values, self._mapping._parts.values()))
