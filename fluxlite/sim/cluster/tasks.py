"""Plugins' gates and background tasks, on the simulator's clock. Only a run that has one imports trio."""

import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from fluxlite.broker.runtime import Cancellable, Scope
from fluxlite.sim.cluster.clock import Clock

if TYPE_CHECKING:
    from fluxlite.testing._runtime import TaskRuntime

RESOLUTION_S = 1e-5  # Anything much shorter is lost when it is added to a time of day.


def seeded_runtime(seed: int) -> "TaskRuntime":
    from trio._core import _run

    from fluxlite.testing._runtime import TaskRuntime

    # trio shuffles its tasks. This is the hook that it keeps for test tools to seed that.
    _run._ALLOW_DETERMINISTIC_SCHEDULING = True  # type: ignore[misc]
    _run._r.seed(seed)
    return TaskRuntime()


class Tasks:
    def __init__(self, clock: Clock, seed: int) -> None:
        self._clock = clock
        self._seed = seed
        self._runtime: TaskRuntime | None = None
        self._timer_due = math.inf

    def open_scope(self) -> Scope:
        if self._runtime is None:
            self._runtime = seeded_runtime(self._seed)
            self._runtime.jump(self._clock.now - self._runtime.clock)
        return self._runtime.open_scope()

    def run(self) -> None:
        """Until every task waits."""
        runtime, now = self._runtime, self._clock.now
        if runtime is None:
            return
        runtime.jump(max(now - runtime.clock, 0.0))
        if runtime.has_work:
            runtime.run_tasks()
        due = now + max(runtime.next_deadline_in_s, 0.0) + RESOLUTION_S
        if self._timer_due <= now or due < self._timer_due - RESOLUTION_S:
            self._timer_due = due
            self._clock.at(due, self.run)

    def close(self) -> None:
        if self._runtime is not None:
            self._runtime.close()


class LazyScope:
    """A module's `Scope`."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._scope: Scope | None = None

    def start_task(self, task: Callable[[], Awaitable[None]]) -> Cancellable:
        self._scope = self._scope or self._tasks.open_scope()
        return self._scope.start_task(task)

    def watch(self, fd: int, events: int, callback: Callable[[int], None]) -> None:
        raise NotImplementedError("the simulator has no file descriptors")

    def close(self) -> None:
        if self._scope is not None:
            self._scope.close()
