"""A shell's event loop: poll(2), and a few named timers."""

import math
import os
import select
import signal
import time
from collections.abc import Callable

from fluxlite.shell import libc


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watches: dict[int, Callable[[int], object]] = {}
        self._timers: dict[str, tuple[float, Callable[[], object]]] = {}
        self._stale: set[int] = set()  # A number may be closed and reused within one step.

    def watch(self, fd: int, events: int, callback: Callable[[int], object]) -> None:
        self._poll.register(fd, events)
        self._watches[fd] = callback

    def is_watching(self, fd: int) -> bool:
        return fd in self._watches

    def unwatch(self, fd: int) -> None:
        if self._watches.pop(fd, None) is not None:
            self._poll.unregister(fd)
            self._stale.add(fd)

    def time(self) -> float:
        return time.monotonic()

    def set_timer(self, name: str, delay_s: float, callback: Callable[[], object]) -> None:
        """Replaces any timer of that name."""
        self._timers[name] = (time.monotonic() + delay_s, callback)

    def cancel(self, *names: str) -> None:
        for name in names:
            if name in self._timers:
                del self._timers[name]

    def step(self) -> None:
        """Wait for something to happen, and call back."""
        due, name = math.inf, ""
        for each, (when, _) in self._timers.items():
            if when < due:
                due, name = when, each
        timeout_ms = None
        if name:
            left_s = due - time.monotonic()
            timeout_ms = 0 if left_s < 0 else left_s * 1000 if left_s < 86400 else 86400_000
        self._stale.clear()
        for fd, events in reversed(self._poll.poll(timeout_ms)):  # A task's pipes before its exit.
            if fd not in self._stale:
                self._watches[fd](events)
        timer = self._timers.get(name)
        if timer is not None and timer[0] <= time.monotonic():
            del self._timers[name]
            timer[1]()


def watch_children(loop: Loop, callback: Callable[[], object]) -> int:
    """Call back after each SIGCHLD. Returns the descriptor that this takes."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD])
    fd = libc.signalfd(signal.SIGCHLD)

    def woken(events: int) -> None:
        os.read(fd, 256)
        callback()

    loop.watch(fd, select.POLLIN, woken)
    return fd
