"""A virtual clock under which plugins' async code can run, though the test itself is not async."""

import math
import queue
import time
from collections.abc import Awaitable, Callable

import trio
import trio.testing

from fluxlite.broker.virtual import VirtualRuntime
from fluxlite.errors import Error

THREAD_TIMEOUT_S = 30.0
MOST_STEPS_AT_ONCE = 100_000


class TaskRuntime(VirtualRuntime):
    """trio runs as a guest on the test's thread, from the first task on, and only within `run_tasks`."""

    def __init__(self) -> None:
        super().__init__()
        self._mock = trio.testing.MockClock()
        self._steps: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._nursery: trio.Nursery | None = None
        self._over = False

    def open_scope(self) -> "TaskScope":
        return TaskScope(self)

    def nursery(self) -> trio.Nursery:
        if self._nursery is None:
            trio.lowlevel.start_guest_run(
                self._main,
                clock=self._mock,
                run_sync_soon_threadsafe=self._steps.put,
                done_callback=lambda outcome: self._end(outcome.unwrap),
                host_uses_signal_set_wakeup_fd=True,
            )
        while self._nursery is None:
            self._steps.get()()
        return self._nursery

    async def _main(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    def _end(self, result: Callable[[], object]) -> None:
        self._over = True
        result()

    def run_tasks(self) -> None:
        """Until each waits for the clock, or for something outside other than one of trio's threads."""
        if self._nursery is None:
            return
        quiet = trio.Event()
        self._nursery.start_soon(self._await_quiet, quiet)
        threads, steps = trio.to_thread.current_default_thread_limiter(), 0
        while not quiet.is_set():
            self._steps.get()()
            steps += not threads.borrowed_tokens
            if steps > MOST_STEPS_AT_ONCE:
                raise Error(f"a plugin's task has taken {MOST_STEPS_AT_ONCE} steps, and never lets time pass")

    async def _await_quiet(self, quiet: trio.Event) -> None:
        deadline = time.monotonic() + THREAD_TIMEOUT_S
        await trio.testing.wait_all_tasks_blocked()
        while trio.to_thread.current_default_thread_limiter().borrowed_tokens:
            if time.monotonic() > deadline:
                raise TimeoutError(f"a plugin's thread has not returned in {THREAD_TIMEOUT_S:g} s")
            await trio.testing.wait_all_tasks_blocked(0.001)
        quiet.set()

    @property
    def has_work(self) -> bool:
        """Whether a task can go on, leaving aside those that wait for something outside."""
        if self._nursery is None:
            return False
        statistics = trio.lowlevel.current_statistics()
        return bool(statistics.tasks_runnable or statistics.seconds_to_next_deadline <= 0)

    @property
    def next_deadline_in_s(self) -> float:
        return (
            math.inf if self._nursery is None else trio.lowlevel.current_statistics().seconds_to_next_deadline
        )

    def jump(self, seconds: float) -> None:
        self.clock += seconds
        self._mock.jump(seconds)

    def close(self) -> None:
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()
            while not self._over:
                self._steps.get()()
            self._nursery = None


class TaskScope:
    def __init__(self, runtime: TaskRuntime) -> None:
        self._runtime = runtime
        self._scopes: list[trio.CancelScope] = []
        self.watch = runtime.watch

    def start_task(self, task: Callable[[], Awaitable[None]]) -> trio.CancelScope:
        async def run() -> None:
            with scope:
                await task()

        scope = trio.CancelScope()
        self._scopes.append(scope)
        self._runtime.nursery().start_soon(run)
        return scope

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
