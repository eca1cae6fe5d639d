"""A shell runs a job's tasks, as fluxlite-shell(7) has it."""

import math
import signal
from collections.abc import Callable
from contextlib import ExitStack
from random import Random
from typing import Literal, NamedTuple

from fluxlite.messages.exec import Extend, Key, Outcome, Raised, Signal, Started, Stop, Tasks
from fluxlite.messages.peers import Arrived, Delivered, FirstExit, Released, Sent, TaskExited
from fluxlite.messages.streams import Input, Output, OutputStored, Resize
from fluxlite.shell.protocol import Begin, Command, Measure, Measured, Share, Usage
from fluxlite.shell.seams import CannotStart, TaskSettings
from fluxlite.shell.session import HOLD_POINT_STARTED_S, HOLD_STARTED_S
from fluxlite.shell.task_run import TaskRun
from fluxlite.sim.trials.nodes import shell
from fluxlite.sim.trials.nodes.shell import CPU_TIME, MAX_RSS, RANK, Machine, RunModel, ShellTrial
from fluxlite.sim.trials.trial import Note, expect, move

EXIT_CODES = {0: 0, 1 << 8: 1, 200 << 8: 200, 9: 137, 15: 143, 127 << 8: 127, 2 << 8: 2}  # By wait status.
STREAMS: tuple[Literal["stdout", "stderr"], ...] = "stdout", "stdout", "stderr"


class Plan(NamedTuple):
    nnodes: int
    settings: TaskSettings
    can_prepare: bool
    spawned: int  # If it is fewer than all, the next is not found.


class TaskMachine(Machine):
    plan: Plan
    values: bytes | None = None  # For the next barrier.

    def prepare(self) -> TaskSettings:
        if not self.plan.can_prepare:
            raise CannotStart("no such folder", 2, "output")
        return self.plan.settings

    def next_barrier(self) -> bytes | None:
        values, self.values = self.values, None
        return values

    def spawn(self) -> None:
        self.steps.append(("spawn",))
        self.running = self.plan.spawned
        if self.running < self.plan.settings.local_size:
            raise CannotStart("not found", 127)

    def released(self, values: bytes) -> None:
        self.steps.append(("released", values))

    def handle(self, command: Command) -> None:
        self.steps.append(("handle", command))

    def measure(self, done: Callable[[Usage], object]) -> None:
        done(Usage(CPU_TIME))

    def signal_script(self, number: int) -> None:
        self.steps.append(("signal script", number))

    def limit_changed(self, expiration: float) -> None:
        self.steps.append(("limit changed", expiration))

    def exited(self) -> None:
        self.steps.append(("exited",))


class TasksModel(RunModel):
    def __init__(self, begin: Begin, now: Callable[[], float], hold_s: float, plan: Plan) -> None:
        super().__init__(begin.key, now, hold_s)
        self.plan, self.settings = plan, plan.settings
        self.stage = "preparing"  # Then "running", and "over" once no task is left.
        self.values: bytes | None = b"first"
        self.barriers, self.at_barrier = 0, False
        self.statuses: list[int] = []
        self.is_stopping = self.timed_out = self.requeued = self._one_has_exited = False
        self.cause: tuple[str, str] | None = None
        self.expiration = 0.0
        self._running = 0
        if plan.can_prepare:
            self.set_limit(begin.expiration, begin.now)
            self.arrive()
        else:
            self._cannot_start("output", "no such folder", 2 << 8)

    def set_limit(self, expiration: float, leaders_now: float) -> None:
        self.expiration, due = expiration, self.now() + expiration - leaders_now
        self.alarms.pop("limit", None)
        self.alarms.pop("warning", None)
        if expiration:
            self.alarms["limit"] = due, self._expire
            if warning := self.settings.warning:
                step = "signal script" if self.settings.warns_script else "signal", warning[0]
                self.alarms["warning"] = due - warning[1], lambda: self.steps.append(step)

    def _expire(self) -> None:
        self.timed_out = not self.is_stopping
        self.fail("timeout", "resource allocation expired", None, self.settings.timeout_signal)

    def _tell_peers(self, news: Arrived | TaskExited) -> None:
        """It takes the place of the last of its kind."""
        if earlier := self.told(type(news)):
            self.facts[self.facts.index(earlier[0])] = news
            self.unsent.append(news)
        else:
            self.tell(news)

    def arrive(self) -> None:
        if self.values is not None and not self.at_barrier:
            values, self.values = self.values, None
            self.barriers, self.at_barrier = self.barriers + 1, True
            if self.plan.nnodes == 1:
                self.release(values)
            else:
                self._tell_peers(Arrived(RANK, self.key, self.plan.nnodes, self.barriers, values))

    def release(self, values: bytes) -> None:
        self.at_barrier = False
        self.steps.append(("released", values))
        if self.stage == "preparing":
            self.stage, self._running = "running", self.plan.spawned
            self.tell(Started(RANK, self.key))
            self.steps.append(("spawn",))
            if self._running < self.settings.local_size:
                self._cannot_start("exec", "not found", 127 << 8)

    def _cannot_start(self, kind: str, note: str, status: int) -> None:
        if self.stage == "preparing":
            self.tell(Started(RANK, self.key))
        self.statuses.append(status)
        self.fail(kind, note, status)

    def fail(self, kind: str, note: str, status: int | None, number: int = signal.SIGTERM) -> None:
        if not self.is_stopping:
            self.cause = kind, note
            self.tell(Raised(RANK, self.key, kind, 0, note, status))
            self.stop(number, None)

    def stop(self, number: int, grace_s: float | None) -> None:
        self.is_stopping = True
        if self._running:
            self.steps.append(("end", number, grace_s))
        else:
            self._be_over()

    def task_exited(self, task: int, status: int) -> None:
        self._running -= 1
        self.statuses.append(status)
        if self.settings.size > 1 and not self.is_stopping:
            if status and self.settings.exit_on_error:
                self.fail(
                    "exec", f"task {task} on n3 failed with {EXIT_CODES[status]} (exit-on-error)", status
                )
            elif self.plan.nnodes == 1:
                self.first_exit(task)
            elif len(self.statuses) == 1:
                self._tell_peers(TaskExited(RANK, self.key, task))
        if not self._running:
            self._be_over()

    def first_exit(self, task: int) -> None:
        if not self._one_has_exited and self.settings.exit_timeout_s < math.inf:
            note = f"task {task} exited, and 3.000s later others had not (exit-timeout)"
            self.alarms["exit"] = self.now() + 3, lambda: self.fail("exec", note, None)
        self._one_has_exited = True

    def _be_over(self) -> None:
        if self.stage != "over":
            self.stage = "over"
            self.alarms.clear()
            self.steps += [("exited",), ("end stragglers",)]

    def stragglers_gone(self) -> None:
        self.steps.append(("close",))
        worst = max(self.statuses, key=EXIT_CODES.__getitem__, default=0)
        self.finish(Outcome(worst, "", bool(self.told(Started)), False, self.timed_out, CPU_TIME, MAX_RSS))


class ShellTasks(ShellTrial[TaskMachine, TasksModel]):
    moves, per_seed = 400, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit, TaskMachine())
        for name in "WINDOW_BYTES", "CHUNK_BYTES", "CHUNK_COST_BYTES":
            self.shrink(f"shell.unacked_reports.{name}", getattr(shell, name))

    @property
    def run(self) -> TaskRun:
        assert isinstance(self.session.run, TaskRun)
        return self.session.run

    def draw_run(self, key: Key) -> tuple[Begin, TasksModel]:
        choice, machine = self.random.choice, self.machine
        nnodes, here, sweep = choice([1, 2]), choice([1, 2, 3]), choice([0, 5])
        settings = TaskSettings(
            size=here * nnodes,
            local_size=here,
            host="n3",
            exit_timeout_s=choice([3, 3, math.inf]),
            exit_on_error=self.chance(0.3),
            warning=choice([None, (10, 2.0)]),
            timeout_signal=choice([14, 24]),
            warns_script=self.chance(0.5),
        )
        spawned = self.random.randrange(here) if self.chance(0.12) else here
        machine.plan, machine.values = Plan(nnodes, settings, self.chance(0.95), spawned), b"first"
        share = Share(0, ((here, 0),) * nnodes, "0", "", 0)
        begin = Begin(key, Tasks(0, b"", b"", None, b"", sweep), share)
        begin.expiration, begin.now = self._draw_limit()
        hold_s = HOLD_POINT_STARTED_S if sweep else HOLD_STARTED_S
        return begin, TasksModel(begin, machine.time, hold_s, machine.plan)

    def _draw_limit(self) -> tuple[float, float]:
        """An expiration, and the time by the leader's clock, which is not the node's."""
        now = self.random.uniform(1000, 2000)
        return (now + self.random.uniform(1, 8) if self.chance(0.7) else 0.0), now

    def play(self) -> None:
        super().play()
        model, run = self.model, self.run
        found = run.cause, run.requeued, run.stopping, run.reports.full
        due = model.cause, model.requeued, model.is_stopping, model.is_full
        expect("outcome", "the cause, requeueing, stopping and a full window", found, due)

    def progress(self) -> None:
        machine, model = self.machine, self.model
        if gone := machine.stragglers_gone:
            machine.stragglers_gone = None
            if self.chance(0.2):
                model.reusable = self.run.reports.reusable = False
            model.stragglers_gone()
            gone()
        elif model.outcome:
            self.store_output()
        elif model.at_barrier:
            model.release(b"all")
            self.session.handle(Released(model.key, model.barriers, b"all"))
        else:
            machine.running -= 1
            status = self.random.choice([0, 0, 0, 1 << 8, 200 << 8, 9, 15])
            model.task_exited(machine.running, status)
            self.run.task_exited(machine.running, status)

    @move(3)
    def write(self) -> None:
        for _ in range(0 if self.model.outcome else self.random.choice([1, 2, 3])):
            stream, data = self.random.choice(STREAMS), self.random.randbytes(self.random.choice([1, 1, 2]))
            task = self.random.choice([0, 0, 1])
            self.model.gathered.append((task, stream, data))
            self.model.pass_on_output()
            self.run.reports.write(task, stream, data)

    @move(1.5)
    def store_output(self) -> None:
        model = self.model
        stored = OutputStored(model.key, model.chunks - self.random.choice([0, 0, 1, 2]))
        model.facts = [x for x in model.facts if not isinstance(x, Output) or x.sequence > stored.sequence]
        model.pass_on_output()
        model.steps.append(("handle", stored))
        self.session.handle(stored)

    @move(1.5)
    def stop(self) -> None:
        """The first cause stands, except that a cancel overrules a requeue."""
        model, choice = self.model, self.random.choice
        for _ in range(choice([1, 2])):
            stop = Stop(model.key, choice([2, 15]), ("cancel", choice("abcd")), choice([None, 5.0]))
            if model.stage != "over":
                if model.cause is None or (model.requeued and stop.grace_s is None):
                    model.cause, model.requeued = stop.cause, stop.grace_s is not None
                model.stop(stop.signal, stop.grace_s)
            self.session.handle(stop)

    @move(1.5)
    def extend(self) -> None:
        model, (expiration, now) = self.model, self._draw_limit()
        if self.chance(0.3):
            expiration = model.expiration
        if model.stage != "over" and expiration != model.expiration:
            model.set_limit(expiration, now)
            model.steps.append(("limit changed", expiration))
        self.session.handle(Extend(model.key, expiration, now))

    @move(1)
    def pass_on(self) -> None:
        model, key, script = self.model, self.model.key, self.chance(0.5)
        typed, resize, delivered = (
            Input(key, 0, b"x", False),
            Resize(key, 24, 80),
            Delivered(key, 1, "p", b""),
        )
        for command in typed, resize, delivered, Signal(key, 12, script), Measure(key):
            self.session.handle(command)
        self.run.send(1, "p", b"hello")
        model.steps.append(("handle", typed))
        if not model.outcome:
            model.unsent.append(Measured(RANK, key, Usage(CPU_TIME)))
        if model.stage != "over":
            model.steps += [("handle", resize), ("handle", delivered)]
            model.steps.append(("signal script" if script else "signal", 12))
            model.unsent.append(Sent(RANK, key, 1, "p", b"hello"))

    @move(1.5)
    def plugin_wants_barrier(self) -> None:
        model = self.model
        model.values = self.machine.values = self.random.choice([None, b"a", b"b"])
        if model.stage != "over":
            model.alarms["barrier"] = self.machine.now, model.arrive
        self.run.arrive_soon()
        if self.chance(0.7):
            shell.ring(model.alarms, self.machine.now)
            shell.ring(self.machine.alarms, self.machine.now)

    @move(1.5)
    def hear_from_peers(self) -> None:
        model, task = self.model, self.random.randrange(9)
        wrong = model.barriers + self.random.choice([-1, 1] if model.at_barrier else [0, 1])
        self.session.handle(Released(model.key, wrong, b"wrong"))
        if model.plan.nnodes > 1:
            if model.stage != "over":
                model.first_exit(task)
            self.session.handle(FirstExit(model.key, task))
