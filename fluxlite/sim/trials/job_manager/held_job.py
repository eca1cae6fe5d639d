"""What the manual says of one job's holds: which entries each happening leads to, and what then runs."""

import signal
from collections.abc import Callable, Iterable
from typing import Literal

from fluxlite.formats import idset
from fluxlite.sim.trials.job_manager.base import MISTAKE
from fluxlite.sim.trials.job_manager.holder import GATES, NAME, Kind, Planned

CANCELLED, FAILED = int(signal.SIGTERM), 1 << 8
NOT_TAKEN_UP = "its plugin did not take it up again"
Presence = Literal["loaded", "removed", "absent", "suspended"]  # It is absent once it has been restarted too.
RankEnd = Literal["passed", "failed", "stopped"]
PROLOG_TOPICS = "job.event.alloc", "job.state.run", "job.prolog"
EPILOG_TOPICS = "job.event.finish", "job.state.cleanup", "job.epilog"


class OpenHold:
    def __init__(self, planned: Planned, ranks: Iterable[int]) -> None:
        self.planned, self.kind, self.name = planned, planned.kind, planned.name
        self.is_gate = self.name in GATES.values()
        self.is_taken = True  # A plugin is working on it.
        self.is_interrupted = False
        self.running = set(planned.ranks or ranks) if planned.unit else set[int]()
        self.ends: dict[int, RankEnd] = {}
        self.is_reported = not planned.unit

    def ranks(self, end: RankEnd) -> list[int]:
        return sorted(rank for rank, each in self.ends.items() if each == end)

    @property
    def is_cancelled(self) -> bool:
        wish = self.planned.cancel_on_exception
        return self.is_interrupted and (self.kind != "epilog" if wish is None else wish)

    def stop(self) -> None:
        self.ends |= dict.fromkeys(self.running, "stopped")
        self.running = set()


class HeldJob:
    def __init__(
        self, plan: list[Planned], raises_in: str, nodes: int, any_open: Callable[[], object]
    ) -> None:
        self.plan, self.raises_in = plan, raises_in
        self._any_open = any_open  # Whether the plugin has a hold on some job.
        self.phase = "waiting"  # Then queued, prologs, tasks, ending, epilogs and over.
        self.held = set(range(nodes))
        self.open: dict[str, OpenHold] = {}
        self.statuses: dict[str, int] = {}  # Of those that have closed.
        self.fatals: list[tuple[str, str]] = []
        self.has_finished = self.has_stages = False
        self.entries: list[tuple[object, ...]] = []  # Those that are due, in any order.

    def of(self, kind: Kind) -> list[OpenHold]:
        return [hold for hold in self.open.values() if hold.kind == kind]

    def call(self, topic: str, presence: Presence) -> None:
        """A plugin that was removed hears only of states and events, and only while it has holds."""
        lingers = presence == "removed" and self.has_stages and self._any_open()
        if not (presence == "loaded" or (lingers and topic.startswith(("job.state", "job.event")))):
            return
        opened = []
        for each in self.plan:
            if each.topic == topic and not (each.name in GATES.values() and self._fails_before_gate(topic)):
                opened.append(hold := OpenHold(each, self.held))
                self.open[each.name] = hold
                self.has_stages |= each.kind != "dependency"
                self.entries.append(
                    (f"{each.kind}-{'add' if each.kind == 'dependency' else 'start'}", each.name)
                )
        if topic == self.raises_in:
            self.raises_in = ""
            self.blame(topic)
            for hold in opened:
                if hold.is_gate:
                    hold.is_interrupted = False  # It is opened by a later callback.
                elif hold.is_reported:
                    self.close(hold, FAILED)

    def _fails_before_gate(self, topic: str) -> bool:
        return topic == self.raises_in == "job.prolog"

    def blame(self, where: str) -> None:
        self.fail("plugin", f"plugin {NAME} failed in {where}: RuntimeError: {MISTAKE}")

    def fail(self, kind: str, note: str) -> None:
        is_news = (kind, note) not in self.fatals
        if is_news or (kind == "cancel" and not all(hold.is_interrupted for hold in self.open.values())):
            self.fatals.append((kind, note))
            self.entries.append(("exception", kind, note))
            for hold in list(self.open.values()):
                hold.is_interrupted = True
                if hold.kind == "dependency":
                    del self.open[hold.name]
                    self.statuses[hold.name] = CANCELLED

    def close(self, hold: OpenHold, status: int, note: str = "", ranks: Iterable[int] = ()) -> None:
        if not status and hold.ranks("stopped"):
            status, note = CANCELLED, note or "it was stopped"
        kind, name, where = hold.kind, hold.name, idset.encode(ranks)
        del self.open[name]
        self.statuses[name] = CANCELLED if status and kind == "dependency" else status
        if kind != "dependency" or not status:
            closing = "remove" if kind == "dependency" else "finish"
            self.entries.append((f"{kind}-{closing}", name, status, where, note))
        if status and kind != "epilog" and not self.fatals:
            self.fail(kind, f"{kind} {name} failed{where and ' on rank '}{where}{note and ': '}{note}")

    def abandon(self, hold: OpenHold) -> None:
        """A dependency that is no longer asked for has been met."""
        if hold.kind == "dependency":
            self.close(hold, 0)
        else:
            self.close(hold, FAILED, NOT_TAKEN_UP)

    def finish_tasks(self, status: int, presence: Presence) -> None:
        self.entries.append(("finish", status))
        self.phase, self.has_finished = "ending", True
        self.call("job.event.finish", presence)
        if not self.fatals:
            self.call("job.state.cleanup", presence)

    def release_early(self) -> None:
        holds = self.open.values()
        if self.phase == "epilogs" and all(hold.is_taken and hold.planned.last for hold in holds):
            done = self.held.intersection(*(hold.ranks("passed") for hold in holds))
            if done and done != self.held:
                self.held -= done
                self.entries.append(("partial-free", idset.encode(done)))

    def advance(self, presence: Presence) -> None:
        while self._report() or self._move(presence) or self._interrupt():
            pass

    def _interrupt(self) -> bool:
        for hold in self.open.values():
            if hold.is_taken and hold.is_cancelled:
                if hold.running:
                    hold.stop()
                else:
                    self.close(hold, CANCELLED)
                return True
        return False

    def _report(self) -> bool:
        for hold in self.open.values():
            if hold.is_taken and not (hold.is_reported or hold.running):
                hold.is_reported = True
                if hold.planned.unit == "finishes":
                    self.close(hold, len(hold.ranks("failed")), "", hold.ranks("failed"))
                elif hold.planned.unit == "raises":
                    self.blame(f"the end of {hold.name}")
                    self.close(hold, FAILED)
                return True
        return False

    def _move(self, presence: Presence) -> bool:
        match self.phase:
            case "waiting" | "queued" if self.fatals:
                self._enter("over", "clean")
            case "waiting" if not self.open and presence != "suspended":
                self._enter("prologs", "depend", "alloc")
                for topic in PROLOG_TOPICS:
                    self.call(topic, presence)
            case "prologs" | "tasks" if self.fatals:
                was_running, self.phase = self.phase == "tasks", "ending"
                self.call("job.state.cleanup", presence)
                if was_running:
                    self.finish_tasks(CANCELLED, presence)
            case "prologs" if not self.open:
                self._enter("tasks", "start")
            case "ending" if not self.of("prolog") and not self.is_stalled(presence):
                if self.has_finished or self.has_stages:
                    self.call("job.epilog", presence)
                self._enter("epilogs", "release")
            case "epilogs" if not self.open:
                self._enter("over", "free", "clean")
            case _:
                return False
        return True

    def _enter(self, phase: str, *names: str) -> None:
        self.phase = phase
        self.entries += [(name,) for name in names]

    def is_stalled(self, presence: Presence) -> bool:
        needs_epilog = self.phase == "ending" and (self.has_finished or self.has_stages)
        return presence == "suspended" and (self.phase == "waiting" or needs_epilog or bool(self.open))
