"""perilog takes a job through units that come after and require one another, as docs/prologs.md has it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.jobtap import Outcome, Unit
from fluxlite.plugins.jobtap.perilog import Perilog
from fluxlite.plugins.jobtap.perilog.plan import Kind, Plan, Step
from fluxlite.sim.trials.plugins.base import Effect, Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

RANKS = [1, 2, 3]
FAILURES = {
    Outcome(3 << 8, "no such device"): "failed with exit code 3",
    Outcome(3 << 8): "failed with exit code 3",
    Outcome(11): "failed with signal 11",
    Outcome(15, timed_out=True): "timed out",
    Outcome(9, died=True): "was cut short",
    Outcome(0, began=False): "was cut short",
}


@dataclass
class Hold:
    name: str
    effects: list[Effect] = field(repr=False)
    open: bool
    status: int | None = None
    cancelled: bool = False
    done: Callable[[Mapping[int, Outcome]], object] = field(init=False, repr=False)

    def run(
        self, unit: Unit, done: Callable[[Mapping[int, Outcome]], object], ranks: list[int], last: bool
    ) -> None:
        self.done = done
        self.effects.append(("run", unit.name, ranks, last))

    def finish(self, status: int = 0, note: str = "", ranks: Iterable[int] = ()) -> None:
        self.open, self.status = False, status
        self.effects.append(("finish", self.name, status, note, list(ranks)))


@dataclass(eq=False)
class HeldJob(Job):
    ranks: list[int] = field(default_factory=RANKS.copy)
    holds: dict[str, Hold] = field(default_factory=dict)

    def hold(self, kind: str, name: str, cancel_on_exception: bool | None) -> Hold:
        """Once a prolog has failed, the others are born closed."""
        is_open = kind == "epilog" or not any(hold.status for hold in self.holds.values())
        return self.holds.setdefault(name, Hold(name, self.effects, is_open))


class PerilogTrial(PluginTrial):
    moves, per_seed = 50, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        at_exit.enter_context(
            patch("fluxlite.plugins.jobtap.perilog.make_plan", lambda kind, plan, warn: plan)
        )
        self.warn = None
        self._next_job()

    def drain(self, ranks: Iterable[int], reason: str) -> None:
        self.effects.append(("drain", list(ranks), reason))

    def _draw_plan(self, kind: Kind) -> Plan:
        if self.chance(0.25):
            return Plan(kind, (Step(Unit(f"job-manager.{kind}", ())),), self.chance(0.5), None)
        after = {
            name: tuple(other for other in "abc"[:at] if self.chance(0.7)) for at, name in enumerate("abc")
        }
        steps = [
            Step(
                Unit(name, ()),
                f"unit {name}",
                earlier,
                tuple(other for other in earlier if self.chance(0.7)),
                all(name not in each for each in after.values()),
                self.random.choice(["", "site"]),
            )
            for name, earlier in after.items()
        ]
        return Plan(kind, tuple(steps), True, None)

    def _next_job(self) -> None:
        self.active.clear()
        self.current = self.add_job(HeldJob, held=ResourceSet((Group(Ranks(0b1110), 1),)))
        self.plan = self._draw_plan("prolog" if self.chance(0.3) else "epilog")
        self.running: dict[str, dict[int, str]] = {}  # By unit and rank, the failure that it is skipped for.
        self.failed: dict[str, list[int]] = {}  # Of each unit that has ended, the ranks where it is undone.
        self.reload()

    def _expect_starts(self) -> None:
        plan = self.plan
        for step in () if plan.kind == "prolog" and any(self.failed.values()) else plan.steps:
            name = step.unit.name
            if name not in self.running and name not in self.failed and self.failed.keys() >= {*step.after}:
                self._expect_run(step)

    def _expect_run(self, step: Step) -> None:
        skipped = {
            rank: unit for unit, ranks in self.failed.items() if unit in step.requires for rank in ranks
        }
        self.running[step.unit.name] = skipped
        ranks = [rank for rank in RANKS if rank not in skipped] if self.plan.per_rank else [0]
        self.due.append(("run", step.unit.name, ranks, step.last and self.plan.per_rank))

    @move(8)
    def unit_ends(self) -> None:
        plan, job = self.plan, self.current
        step = self.random.choice([step for step in plan.steps if step.unit.name in self.running])
        name, hold = step.unit.name, job.holds[step.unit.name]
        skipped, hold.cancelled = self.running.pop(name), self.chance(0.2)
        ranks = [
            rank for rank in (RANKS if plan.per_rank else [0]) if rank not in skipped and self.chance(0.25)
        ]
        failures = {rank: self.random.choice(list(FAILURES)) for rank in ranks}
        what = f"{plan.kind} {name}" if step.description else plan.kind
        for cause in dict.fromkeys(FAILURES[each] for each in failures.values()) if plan.per_rank else ():
            on = [rank for rank in ranks if FAILURES[failures[rank]] == cause]
            self.due.append(("drain", on, f"{what} {cause} for job {job.f58}"))
        status, note, undone = 0, "", sorted([*ranks, *skipped])
        if undone:
            first = (
                failures[ranks[0]]
                if ranks
                else Outcome(0, f"not run, since {next(iter(skipped.values()))} failed")
            )
            status, note = first.status or 1 << 8, first.note or f"it {FAILURES[first]}"
        self.due.append(
            (
                "finish",
                name,
                status,
                f"{step.identifier}: {note}" if note and step.identifier else note,
                undone,
            )
        )
        self.failed[name] = RANKS if undone and hold.cancelled else undone
        self._expect_starts()
        hold.done(failures)
        if not self.running:
            expect(
                "tidy", "what it keeps", (self.plugin.under_way, self.saved("failed", dict) or {}), ({}, {})
            )
            self.compare()
            self._next_job()

    @move(2)
    def reload(self) -> None:
        """What runs is asked for again, on the same nodes."""
        plan = self.plan
        self.load(Perilog)
        tables = SimpleNamespace(**{"prolog": None, "epilog": None, plan.kind: plan})
        self.call("conf.update", SimpleNamespace(job_manager=tables))
        self.call("job.prolog", self.current)
        self.call("job.epilog", self.current)
        for step in plan.steps:
            if step.unit.name in self.running:
                self._expect_run(step)
        self._expect_starts()
        shown = {
            step.unit.name: {"description": step.description, "after": step.after} for step in plan.steps
        }
        expect("shown", "its units", self.call("plugin.query"), {plan.kind: shown})

    @move(2)
    def epilog_is_finished_for_it(self) -> None:
        """A unit that has left its folder by a restart may be half done on any node."""
        whole = {"description": "gone", "plugin": "perilog", "status": 1 << 8}
        self.call("job.event.epilog-finish", self.current, whole)
        self.due.append(("drain", RANKS, f"epilog gone was cut short for job {self.current.f58}"))
        self.compare()
        self.call("job.event.epilog-finish", Job(0, self.effects), whole)
        for change in (
            {"description": "job-manager.epilog"},
            {"plugin": "site"},
            {"status": 0},
            {"ranks": "1"},
        ):
            self.call("job.event.epilog-finish", self.current, whole | change)
