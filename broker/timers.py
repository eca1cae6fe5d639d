"""A broker's timers, in one heap."""

import heapq
import math
from collections.abc import Callable
from typing import Protocol


class Owner(Protocol):
    """A module's `Host`. Its timers end when it is no longer open."""

    open: bool

    def run(self, callback: Callable[..., object], *args: object) -> None: ...


class Timer:
    __slots__ = ("_timers", "args", "callback", "host", "is_alarm")

    def __init__(
        self, timers: "Timers", host: Owner, callback: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        self._timers = timers
        self.host = host
        self.callback: Callable[..., object] | None = callback
        self.args = args
        self.is_alarm = False  # It stands for a time on the instance's clock.

    def cancel(self) -> None:
        """Harmless if the timer has fired or was cancelled."""
        if self.callback is not None:
            self.callback, self.args = None, ()
            self._timers.note_cancelled()


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._added = 0  # Breaks ties, so that timers due together fire in the order they were set.
        self._cancelled = 0

    def add(
        self, due: float, host: Owner, callback: Callable[..., object], args: tuple[object, ...]
    ) -> Timer:
        timer = Timer(self, host, callback, args)
        self._added += 1
        heapq.heappush(self._heap, (due, self._added, timer))
        return timer

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > 64 + len(self._heap) // 2:
            self._heap[:] = [entry for entry in self._heap if entry[2].callback is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def ring_alarms(self) -> None:
        """The instance's clock may have jumped past their times."""
        self._heap[:] = [(-math.inf if timer.is_alarm else due, n, timer) for due, n, timer in self._heap]
        heapq.heapify(self._heap)

    @property
    def next_due(self) -> float:
        heap = self._heap
        while heap and (heap[0][2].callback is None or not heap[0][2].host.open):
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def fire(self, now: float) -> None:
        """Fire what is due. A timer that these set waits for the next turn, however short."""
        heap, newest = self._heap, self._added
        while heap and heap[0][0] <= now and heap[0][1] <= newest:
            timer = heapq.heappop(heap)[2]
            callback, timer.callback = timer.callback, None
            if callback is not None:
                timer.host.run(callback, *timer.args)
