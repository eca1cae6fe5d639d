"""A job shell on a machine that only writes down what it is asked. `tasks.py` and `units.py` build on it."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import groupby
from random import Random
from typing import Any, Generic, Literal, TypeVar

from fluxlite.messages.exec import Ended, Forget, Key, Outcome, Raised, Started, Stop
from fluxlite.messages.streams import AskOutput, Output
from fluxlite.shell.keyfile import Record
from fluxlite.shell.protocol import Begin, Greeting, Report
from fluxlite.shell.session import Session
from fluxlite.sim.trials.trial import Note, Trial, expect, move

RANK, PID = 3, 77
CPU_TIME, MAX_RSS = 1.5, 4096
WINDOW_BYTES, CHUNK_BYTES, CHUNK_COST_BYTES = 8, 4, 1

Step = tuple[object, ...]  # What a machine is asked to do, and the arguments.
Alarms = dict[str, tuple[float, Callable[[], object]]]


def ring(alarms: Alarms, now: float) -> None:
    while due := [(when, name) for name, (when, _) in alarms.items() if when <= now]:
        alarms.pop(min(due)[1])[1]()


class Machine:
    cpu_time, max_rss = CPU_TIME, MAX_RSS

    def __init__(self) -> None:
        self.now = 100.0
        self.alarms: Alarms = {}
        self.steps: list[Step] = []
        self.processes = self
        self.running = 0
        self.stragglers_gone: Callable[[], None] | None = None

    def time(self) -> float:
        return self.now

    def set_timer(self, name: str, delay_s: float, callback: Callable[[], object]) -> None:
        self.alarms[name] = self.now + delay_s, callback

    def cancel(self, *names: str) -> None:
        for name in names:
            self.alarms.pop(name, None)

    def tasks(self, run: object, *work: object) -> Any:
        return self

    commands = tasks

    def write_key(self, record: Record) -> None:
        self.steps.append(("write", record))

    def send(self, reports: list[Report]) -> None:
        self.steps.append(("send", reports))

    def signal(self, number: int) -> None:
        self.steps.append(("signal", number))

    def end(self, number: int, grace_s: float | None = None) -> None:
        self.steps.append(("end", number, grace_s))

    def end_stragglers(self, gone: Callable[[], None]) -> None:
        self.steps.append(("end stragglers",))
        self.stragglers_gone = gone

    def close(self) -> None:
        self.steps.append(("close",))


class RunModel:
    """What a shell owes for one key: the steps that it takes, and all that it has to tell the leader."""

    def __init__(self, key: Key, now: Callable[[], float], hold_s: float) -> None:
        self.key = key
        self.now = now
        self.steps: list[Step] = [("write", Record(key))]
        self.alarms: Alarms = {}
        self.facts: list[Report] = []  # What a new connection must hear again.
        self.unsent: list[Report] = []
        self.gathered: list[tuple[int, Literal["stdout", "stderr"], bytes]] = []
        self.chunks = 0
        self.outcome: Outcome | None = None
        self.reusable = True
        self.held_until = now() + hold_s
        self._is_recorded = False

    def told(self, kind: type[Any]) -> list[Any]:
        return [fact for fact in self.facts if type(fact) is kind]

    def tell(self, fact: Report) -> None:
        self.facts.append(fact)
        self.unsent.append(fact)

    def repeat(self) -> None:
        order: dict[type, int] = {Started: 0, Output: 2, Raised: 3, Ended: 4}
        self.unsent = sorted(self.facts, key=lambda fact: order.get(type(fact), 1))

    @property
    def is_full(self) -> bool:
        chunks = len(self.told(Output)) + len(list(groupby(self.gathered, lambda write: write[:2])))
        data = [each.data for each in self.told(Output)] + [data for *_, data in self.gathered]
        return sum(map(len, data)) + chunks * CHUNK_COST_BYTES >= WINDOW_BYTES

    def pass_on_output(self) -> None:
        """Output gathers only while some is on its way, and the end waits until all of it is stored."""
        if (
            self.outcome
            or not self.told(Output)
            or sum(len(each[2]) for each in self.gathered) >= CHUNK_BYTES
        ):
            for (task, stream), writes in groupby(self.gathered, lambda write: write[:2]):
                self.chunks += 1
                data = b"".join(data for *_, data in writes)
                self.tell(Output(RANK, self.key, self.chunks, task, stream, data))
            self.gathered = []
        if self.outcome and not self.told(Output) and not self.told(Ended):
            self.tell(Ended(RANK, self.key, self.outcome, self.reusable, self.chunks))

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.pass_on_output()

    def flush(self) -> None:
        """A lone `Started` waits a moment for company, and an outcome is on disk before it is told."""
        if not self.unsent or (self.now() < self.held_until and self.unsent == [Started(RANK, self.key)]):
            return
        if self.told(Ended) and not self._is_recorded:
            self._is_recorded = True
            record = Record(self.key, bool(self.told(Started)), self.told(Raised), self.outcome, self.chunks)
            self.steps.append(("write", record))
        self.steps.append(("send", self.unsent))
        self.unsent, self.held_until = [], 0.0


M = TypeVar("M", bound=Machine)
R = TypeVar("R", bound=RunModel)


class ShellTrial(Trial, Generic[M, R]):
    """One run after another. A move is given to the model and to the shell, and their steps must agree."""

    machine: M
    model: R

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack, machine: M) -> None:
        super().__init__(random, note, at_exit)
        self.machine = machine
        self.session = Session(RANK, machine, machine)
        self._next_run(1)

    def draw_run(self, key: Key) -> tuple[Begin, R]:
        raise NotImplementedError

    def progress(self) -> None:
        """Let whatever the run waits for happen."""
        raise NotImplementedError

    def _next_run(self, job: int) -> None:
        self.begin, self.model = self.draw_run(Key(job, 1, ""))
        if self.note:
            self.note(repr(self.begin))
        self.session.handle(self.begin)

    def play(self) -> None:
        self.act()
        if self.chance(0.8):
            self.model.flush()
            self.session.flush()
        self._compare()

    def _compare(self) -> None:
        if self.note:
            self.note(repr(self.machine.steps))
        if self.model.steps[:1] == [first := ("write", Record(self.model.key))]:
            expect("I7", "the shell's first step", self.machine.steps[:1], [first])
        expect("outcome", "the shell's steps", self.machine.steps, self.model.steps)
        self.machine.steps, self.model.steps = [], []

    @move(12)
    def go_on(self) -> None:
        model, session = self.model, self.session
        if not model.told(Ended):
            self.progress()
            return
        model.flush()
        session.flush()
        session.handle(Forget(model.key))
        for late in Stop(model.key), Forget(model.key), AskOutput():
            session.handle(late)
        session.flush()
        session.connected(PID)
        model.steps.append(("send", [Greeting(None, PID)]))
        self._compare()
        expect("tidy", "the timers of an idle shell", list(self.machine.alarms), [])
        self._next_run(model.key.job + 1)

    @move(3)
    def time_passes(self) -> None:
        dues = [when for when, _ in (*self.model.alarms.values(), *self.machine.alarms.values())]
        dues += [self.model.held_until] * (self.model.held_until > self.machine.now)
        until = min(dues) + 1e-6 if dues and self.chance(0.8) else self.machine.now + self.random.random()
        self.machine.now = max(self.machine.now, until)
        ring(self.model.alarms, self.machine.now)
        ring(self.machine.alarms, self.machine.now)

    @move(1)
    def ask_again(self) -> None:
        self.model.repeat()
        if self.chance(0.5):
            self.session.handle(AskOutput())
        else:
            self.model.steps.append(("send", [Greeting(self.model.key, PID)]))
            self.session.connected(PID)

    @move(0.5)
    def stray_command(self) -> None:
        other = Key(self.model.key.job, 2, "")
        for stray in self.begin, Stop(other), Forget(other):
            self.session.handle(stray)
        if not self.model.told(Ended):
            self.session.handle(Forget(self.model.key))
