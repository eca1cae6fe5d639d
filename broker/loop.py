"""The `Runtime` of a real broker: Linux's clocks, one epoll descriptor, and trio for tasks.

The built-in modules need no task, and trio costs a tenth of a second to import and a tenth of a
millisecond for each wake-up. So the loop waits in epoll itself until the first task is started.
From then on it is one trio task among the others, and waits for the epoll descriptor there.
"""

import contextlib
import os
import select
import signal
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import trio

    from fluxlite.broker.core import Broker

LONGEST_WAIT_S = 86400.0  # epoll counts milliseconds in 31 bits.


class Watch(NamedTuple):
    scope: "Scope"
    callback: Callable[[int], None]


class Task:
    def __init__(self, scope: "Scope", body: Callable[[], Awaitable[None]]) -> None:
        import trio

        self._scope = scope
        self._body = body
        self._cancel_scope = trio.CancelScope()

    def cancel(self) -> None:
        self._cancel_scope.cancel()

    async def run(self) -> None:
        with self._cancel_scope:
            await self._body()
        del self._scope.tasks[self]


class Scope:
    def __init__(self, loop: "Loop") -> None:
        self.tasks: dict[Task, None] = {}
        self._loop = loop

    def start_task(self, task: Callable[[], Awaitable[None]]) -> Task:
        started = Task(self, task)
        self.tasks[started] = None
        self._loop.new_tasks.append(started)
        self._loop.wake()
        return started

    def watch(self, fd: int, events: int, callback: Callable[[int], None]) -> None:
        epoll, watches = self._loop.epoll, self._loop.watches
        if events:
            (epoll.modify if fd in watches else epoll.register)(fd, events)
            watches[fd] = Watch(self, callback)
        elif watches.pop(fd, None):
            with contextlib.suppress(OSError):  # A module that is closing may have closed it.
                epoll.unregister(fd)

    def close(self) -> None:
        for fd, watch in list(self._loop.watches.items()):
            if watch.scope is self:
                self.watch(fd, 0, watch.callback)
        for task in self.tasks:
            task.cancel()


class Loop:
    watched = True

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.watches: dict[int, Watch] = {}
        self.new_tasks: list[Task] = []
        self._stopped = False
        self._waiting: trio.CancelScope | None = None
        self._signalled: list[Callable[[], object]] = []
        self._signal_reader, self._signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        Scope(self).watch(self._signal_reader, select.EPOLLIN, self._take_signals)

    def open_scope(self) -> Scope:
        return Scope(self)

    def wake(self) -> None:
        # Whatever else can call this is followed by a turn anyway.
        if self._waiting is not None:
            self._waiting.cancel()

    def on_signal(self, number: int, callback: Callable[[], object]) -> None:
        """Call back between turns, and not in the middle of whatever the signal interrupts."""

        def note(*_: object) -> None:
            self._signalled.append(callback)
            with contextlib.suppress(BlockingIOError):
                os.write(self._signal_writer, b"\0")

        signal.signal(number, note)

    def stop(self) -> None:
        """Have `run` return after this turn."""
        self._stopped = True
        self.wake()

    def run(self, broker: "Broker") -> None:
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        broker.turn()
        while not (self._stopped or self.new_tasks):
            self._dispatch(_until_due(broker))
            broker.turn()
        signal.set_wakeup_fd(-1)
        if not self._stopped:
            import trio

            trio.run(self._run_among_tasks, broker)

    async def _run_among_tasks(self, broker: "Broker") -> None:
        import trio

        async with trio.open_nursery() as nursery:
            while not self._stopped:
                for task in self.new_tasks:
                    nursery.start_soon(task.run)
                self.new_tasks.clear()
                with trio.move_on_after(_until_due(broker)) as self._waiting:
                    await trio.lowlevel.wait_readable(self.epoll)
                self._waiting = None
                self._dispatch(0)
                broker.turn()
            # Modules close first, so that none takes the cancelling of its tasks for their end.
            for name in reversed(list(broker.modules)):
                broker.remove(name)
            nursery.cancel_scope.cancel()

    def _dispatch(self, timeout_s: float) -> None:
        watches = self.watches
        for fd, ready, watch in [(fd, ready, watches.get(fd)) for fd, ready in self.epoll.poll(timeout_s)]:
            # An earlier callback may have closed this descriptor, and its number may be in use again.
            if watch is not None and watches.get(fd) is watch:
                watch.callback(ready)

    def _take_signals(self, ready: int) -> None:
        os.read(self._signal_reader, 4096)
        while self._signalled:
            self._signalled.pop(0)()

    monotonic = staticmethod(time.monotonic)
    time = staticmethod(time.time)


def _until_due(broker: "Broker") -> float:
    return min(max(broker.timers.next_due - time.monotonic(), 0.0), LONGEST_WAIT_S)
