"""begin-time: a job that is not to start before a certain time (RFC 26)."""

import math
import time
from collections.abc import Iterator

from fluxlite.jobtap import Handle, Hold, Job, JobMap, Plugin, Reject, on

LATEST = 2.0**37  # In the year 6325.
PRECISION_S = 0.001
LOOK_AGAIN_S = 300.0  # Since the clock may be set.


class BeginTime(Plugin):
    def __init__(self) -> None:
        self.waiting = JobMap[dict[float, Hold]]()
        self.due: dict[float, dict[int, None]] = {}  # The jobs of each time, oldest first.
        self.timers: dict[float, Handle] = {}
        self.instance.listen(False, self.forget)

    @on("job.dependency.begin-time")
    def wait(self, job: Job, value: str) -> None:
        try:
            when = float(value)
        except ValueError:
            when = math.nan
        if not 0 <= when < LATEST:
            raise Reject(f"begin-time must be seconds since 1970, not {value!r}")
        hold = job.hold("dependency", f"begin-time={when:.3f}")
        self.instance.listen(True, self.forget)
        self.waiting.setdefault(job.id, {})[when] = hold
        if when not in self.due:  # A million jobs may have the same.
            self.due[when] = {}
            self.look_later(when)
        self.due[when][job.id] = None

    def look_later(self, when: float) -> None:
        left_s = when - self.instance.time_of_day()
        self.timers[when] = self.instance.call_later(min(left_s, LOOK_AGAIN_S), self.look, when)

    def look(self, when: float) -> None:
        if when - self.instance.time_of_day() > PRECISION_S:
            self.look_later(when)
        else:
            del self.timers[when]
            self.instance.in_slices(self.release(when, self.due.pop(when)))

    def release(self, when: float, ids: dict[int, None]) -> Iterator[None]:
        for id in ids:
            if hold := self.waiting.get(id, {}).get(when):
                hold.finish()
            yield

    @on("job.destroy", "job.state.inactive")
    def forget(self, job: Job) -> None:
        for when in self.waiting.pop(job.id, ()):
            if job.id in (ids := self.due.get(when, {})):
                del ids[job.id]
                if not ids:
                    del self.due[when]
                    self.timers.pop(when).cancel()

    @on("job.why")
    def why(self, job: Job) -> str | None:
        when = max(self.waiting.get(job.id, ()), default=0.0)
        if when <= self.instance.time_of_day():
            return None
        return f"It waits for its begin time, {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(when))}."
