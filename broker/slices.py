"""Work that grows with the instance is done a slice in each turn (invariant I8).

Such work is an iterator. Each step does a little, and yields what that cost, in units of about a
microsecond. Costs are counted rather than timed, so that the simulator cuts the same slices every time.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Protocol

SLICE_COST = 8000
SLICE_S = 0.02  # For steps that take much longer than they say, as a site's plugin may.
LONG_TURN_S = 0.25

Steps = Iterable[int]


class TurnTimes:
    """How well the invariant is kept, for `fluxlite metrics`."""

    longest_s = 0.0
    long_turns = 0

    def add(self, seconds: float) -> None:
        self.longest_s = max(self.longest_s, seconds)
        self.long_turns += seconds > LONG_TURN_S


class Owner(Protocol):
    """A module's `Host`. Its work ends when it is no longer open."""

    open: bool
    monotonic: Callable[[], float]

    def run(self, callback: Callable[..., object], *args: object) -> None: ...
    def defer(self, callback: Callable[[], object]) -> None: ...
    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> object: ...
    def after_commit(self, effect: Callable[..., object], *args: object) -> None: ...


class Slices:
    """All the work shares one budget a turn, so more of it makes no turn longer."""

    def __init__(self, own: Owner) -> None:
        self._own = own
        self._works: deque[tuple[Owner, Iterator[int]]] = deque()
        self._left = SLICE_COST

    def __len__(self) -> int:
        return len(self._works)

    def start(self, owner: Owner, steps: Steps) -> None:
        """It begins in this turn if the budget allows, so a little work is all done in one commit."""
        self._works.append((owner, iter(steps)))
        if self._left > 0:
            self._own.defer(self._work)

    def dispose(self, items: MutableMapping[Any, Any]) -> None:
        if len(items) > SLICE_COST:
            self.start(self._own, _empty(items))

    def _work(self) -> None:
        if self._left == SLICE_COST:
            self._own.after_commit(self._end_slice)  # So nothing piles up while the disk fails.
        deadline = self._own.monotonic() + SLICE_S
        while self._works and self._left > 0:
            self._left -= 1
            owner, steps = self._works.popleft()
            owner.run(self._take_steps, owner, steps, deadline)

    def _take_steps(self, owner: Owner, steps: Iterator[int], deadline: float) -> None:
        for cost in steps:
            self._left = self._left - cost if owner.monotonic() < deadline else 0
            if self._left <= 0 or not owner.open:
                self._works.append((owner, steps))  # Behind the others.
                return

    def _end_slice(self) -> None:
        if self._left > 0:
            self._left = SLICE_COST
        else:
            self._own.call_later(0, self._next_slice)

    def _next_slice(self) -> None:
        self._left = SLICE_COST
        if self._works:
            self._own.defer(self._work)


def _empty(items: MutableMapping[Any, Any]) -> Iterator[int]:
    while items:
        items.popitem()
        yield 1
    items.clear()  # Its table does not shrink by itself.
