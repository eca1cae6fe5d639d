"""One timer, for a module that has many reasons to look again and needs only the earliest."""

import math
from collections.abc import Callable

from fluxlite.broker.module_context import Host
from fluxlite.broker.timers import Timer

LEAST_DELAY_S = 0.001  # So that one which is set again for the same time finds that time past.


class Alarm:
    def __init__(self, host: Host, callback: Callable[[], object]) -> None:
        self._host = host
        self._callback = callback
        self._time = math.inf
        self._timer: Timer | None = None

    def ring_by(self, time: float) -> None:
        """Call back at this time on the instance's clock, unless that is due sooner or the clock is set."""
        if time < self._time:
            if self._timer is not None:
                self._timer.cancel()
            self._time = time
            self._timer = self._host.call_later(max(time - self._host.now(), LEAST_DELAY_S), self._ring)
            self._timer.is_alarm = True

    def _ring(self) -> None:
        self._time, self._timer = math.inf, None
        self._callback()
