"""A gate holds its job until its callback returns. Only a prolog's is cut short, by a fatal exception."""

import signal
from math import inf

from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.sim.checks.check import Check
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt

NAME = "gate_plugin.py"  # It is not imported here, since it imports trio.
GATE_S = 0.3
SLACK_S = 0.01


class GatesHold(Check):
    feature = "Gates"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._times: dict[tuple[Attempt, str], float] = {}  # When these were committed, by the true clock.

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        for attempt, entry in news:
            if entry.name == "exception" and not entry.context["severity"]:
                self._times.setdefault((attempt, "fatal"), self.world.clock.now)
            elif entry.name.startswith(("prolog-", "epilog-")) and entry.context["plugin"] == NAME:
                self._times[attempt, entry.name] = self.world.clock.now
                if entry.name.endswith("finish") and not self._ends_rightly(attempt, entry):
                    self.fail(
                        "outcome", f"job {f58(attempt.job)} has {entry.name} {entry.context}", attempt.job
                    )

    def _ends_rightly(self, attempt: Attempt, entry: Entry) -> bool:
        kind, status = entry.name[:6], entry.context["status"]
        due = self._times[attempt, f"{kind}-start"] + GATE_S - SLACK_S
        cancelled = self._times.get((attempt, "fatal"), inf) if kind == "prolog" else inf
        if not status:
            return min(self.world.clock.now, cancelled) >= due
        note = entry.context.get("note", "")
        # The second is from a plugin that came back while its prolog was being wound up.
        if "did not take it up" in note or (note == "it was stopped" and cancelled == inf):
            return self.world.clients.served["jobtap.remove"] > 0
        return cancelled < inf and status == signal.SIGTERM
