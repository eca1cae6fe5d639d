"""The instance's clock, which gives every timestamp and on which every duration is measured.

It reads as the time of day, but it runs on the time since boot, and so does not jump when the machine's
clock is set. It is brought into line only while no job is running: forwards at once, and backwards by
running at half speed, so that timestamps stay in order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fluxlite.broker.runtime import Runtime

TOLERANCE_S = 1.0
MOST_AHEAD_S = 86400.0  # More would take too long to work off, so the clock is set back at once.


class Setting(NamedTuple):
    """What the next broker needs to carry on the same clock."""

    boot: str
    offset_s: float  # From the time since that boot.
    ahead_s: float  # Of the time of day, which is all there is to go by after another boot.


class InstanceClock:
    def __init__(self, runtime: Runtime) -> None:
        self._boot = runtime.boot
        self._time_of_day = runtime.time
        self._since_boot = runtime.since_boot
        self._offset_s = self._time_of_day() - self._since_boot()
        self._ahead_s = 0.0  # As it was last given in a `Setting`.
        self._slow_since = math.inf
        self._least_offset_s = 0.0  # Where slowing ends.

    def resume(self, setting: Setting, passed: float) -> None:
        """No timestamp so far is later than `passed`. A machine may boot with its clock far behind that."""
        if setting.boot == self._boot:
            self._offset_s, self._ahead_s = setting.offset_s, setting.ahead_s
        else:
            self._ahead_s = max(setting.ahead_s, passed - self._time_of_day())
            self._offset_s += self._ahead_s

    @property
    def setting(self) -> Setting:
        return Setting(self._boot, self._offset_s, self._ahead_s)

    @property
    def is_slow(self) -> bool:
        return self._slow_since < math.inf

    def now(self) -> float:
        since_boot = self._since_boot()
        if since_boot < self._slow_since:
            return since_boot + self._offset_s
        return since_boot + self._slowed_offset_s(since_boot)

    def _slowed_offset_s(self, since_boot: float) -> float:
        return max(self._offset_s - (since_boot - self._slow_since) / 2, self._least_offset_s)

    def review(self, is_idle: Callable[[], bool]) -> bool:
        """Compare with the time of day. True if `setting` has changed, and must be stored again."""
        time_of_day, since_boot = self._time_of_day(), self._since_boot()
        was_slow = self.is_slow
        if was_slow:
            self._offset_s, self._slow_since = self._slowed_offset_s(since_boot), math.inf
        ahead_s = since_boot + self._offset_s - time_of_day
        if abs(ahead_s) < TOLERANCE_S and not (was_slow or self._ahead_s):
            return False
        if self._time_of_day() - time_of_day > TOLERANCE_S / 2:
            return False  # This process was stopped between the two readings.
        before = self._ahead_s
        if is_idle():
            if not 0 < ahead_s < MOST_AHEAD_S:
                self._offset_s, self._ahead_s = time_of_day - since_boot, 0.0
                return True
            if ahead_s > TOLERANCE_S / 100:
                self._slow_since, self._least_offset_s = since_boot, time_of_day - since_boot
        changed = abs(ahead_s - before) > TOLERANCE_S or (was_slow and not self.is_slow)
        if changed:
            self._ahead_s = ahead_s if abs(ahead_s) >= TOLERANCE_S else 0.0
        return changed
