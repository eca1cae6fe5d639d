"""A shell runs units, as docs/prologs.md and systemd.service(5) have it."""

import signal
from collections.abc import Callable, Generator
from contextlib import ExitStack
from random import Random

from fluxlite.messages.exec import Command, Extend, Key, Outcome, Signal, Stop, Unit
from fluxlite.shell.protocol import Begin
from fluxlite.shell.seams import CannotStart
from fluxlite.shell.unit_run import UnitRun
from fluxlite.sim.trials.nodes.shell import CPU_TIME, MAX_RSS, Machine, RunModel, ShellTrial
from fluxlite.sim.trials.trial import Note, move

NOTE_BYTES = 20
NOT_FOUND = 127 << 8
NO_FOLDER = "there is no folder /missing"
STATUSES = *[0] * 8, 1 << 8, 1 << 8, 3 << 8, 254 << 8, 255 << 8, 1, 9, 15


class UnitMachine(Machine):
    unit: Unit
    stderr = b""

    def prepare(self) -> bool:
        if self.unit.directory != "/":
            raise CannotStart(NO_FOLDER, 200)
        return not self.unit.conditions

    def spawn(self, command: Command, variables: dict[str, str]) -> None:
        self.steps.append(("spawn", command, variables))
        if command.argv[0] == "missing":
            raise CannotStart("not found", 127)
        self.running = 1


class UnitModel(RunModel):
    """`life` is the whole of a unit. It is sent each command's status, and 0 when stragglers have gone."""

    def __init__(self, key: Key, now: Callable[[], float], unit: Unit) -> None:
        super().__init__(key, now, 0.0)
        self.unit = unit
        self.stderr = ""
        self._can_be_stopped = True
        self._running = self._cut_short = self._stopped = False
        self._result, self._status, self._note, self._last_status = "success", 0, "", 0
        self.life = self._life()
        next(self.life)

    def _life(self) -> Generator[None, int, None]:
        unit = self.unit
        if unit.directory != "/":
            self.finish(Outcome(200 << 8, NO_FOLDER[:NOTE_BYTES]))
        elif unit.conditions:
            self.finish(Outcome(0))
        else:
            yield from self._run(unit.commands, unit.timeout_s, {})
            if unit.finally_commands:
                self._can_be_stopped = False
                code, number = divmod(self._last_status, 256)
                variables = {
                    "SERVICE_RESULT": self._result,
                    "EXIT_CODE": "killed" if number else "exited",
                    "EXIT_STATUS": signal.Signals(number).name[3:] if number else str(code),
                }
                yield from self._run(unit.finally_commands, unit.kill_timeout_s, variables)
            self.steps.append(("close",))
            timed_out = self._result == "timeout"
            self.finish(
                Outcome(self._status, self._note, True, False, timed_out, CPU_TIME, MAX_RSS, self._stopped)
            )
        yield

    def _run(
        self, commands: tuple[Command, ...], timeout_s: float, variables: dict[str, str]
    ) -> Generator[None, int, None]:
        self._cut_short = False
        if timeout_s:
            self.alarms["timeout"] = self.now() + timeout_s, lambda: self._time_out(timeout_s)
        fine = {0, *(code << 8 for code in self.unit.success_codes), *self.unit.success_signals}
        for command in commands:
            self.steps.append(("spawn", command, variables))
            if command.argv[0] == "missing":
                self.stderr += "not found\n"
                status = NOT_FOUND
            else:
                self._running = True
                status = yield
                self._running = False
            self._last_status = status
            if self._cut_short:
                self._fail(status or self.unit.kill_signal)
            elif command.may_fail or status in fine:
                continue
            elif command.is_condition and status != NOT_FOUND and 1 <= status >> 8 <= 254:
                self._result = "exec-condition"
            else:
                self._fail(status)
            break
        self.alarms.clear()
        self.steps.append(("end stragglers",))
        yield

    def _fail(self, status: int) -> None:
        """Only the first failure counts."""
        if not self._status:
            self._status, said = status, self.stderr[-NOTE_BYTES:].strip()
            self._note = f"{self._note}: {said}" if self._note and said else self._note or said
            if self._result != "timeout":
                self._result = "signal" if self._last_status & 0x7F else "exit-code"

    def _time_out(self, timeout_s: float) -> None:
        if not self._cut_short and not self._status:
            self._result, self._note = "timeout", f"timed out after {timeout_s:.3f}s"
        self._end()

    def stop(self) -> None:
        if self._running and self._can_be_stopped:
            self._stopped = self._stopped or self._result != "timeout"
            self._end()

    def _end(self) -> None:
        self._cut_short = True
        self.steps.append(("end", self.unit.kill_signal, None))


class ShellUnits(ShellTrial[UnitMachine, UnitModel]):
    moves, per_seed = 200, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        self._at_exit = at_exit
        self.shrink("shell.unit_run.NOTE_BYTES", NOTE_BYTES)
        super().__init__(random, note, at_exit, UnitMachine())

    def draw_run(self, key: Key) -> tuple[Begin, UnitModel]:
        choice = self.random.choice
        unit = Unit(
            "mount.service",
            tuple(self._command(step, step == 0 and self.chance(0.5)) for step in range(choice([1, 2, 3]))),
            tuple(self._command(step, False) for step in range(choice([0, 1, 1, 2]))),
            conditions=("/missing",) if self.chance(0.05) else (),
            directory="/missing" if self.chance(0.05) else "/",
            timeout_s=choice([0, 5, 5]),
            kill_timeout_s=3,
            kill_signal=choice([2, 15]),
            success_codes=choice([(), (3,)]),
            success_signals=choice([(), (1, 15)]),
        )
        self.machine.unit, self.machine.stderr = unit, b""
        return Begin(key, unit), UnitModel(key, self.machine.time, unit)

    def _command(self, step: int, is_condition: bool) -> Command:
        argv = "missing" if self.chance(0.1) else "step", str(step)
        return Command(argv, may_fail=self.chance(0.15), is_condition=is_condition)

    def progress(self) -> None:
        machine, model, run = self.machine, self.model, self.session.run
        assert isinstance(run, UnitRun)
        if gone := machine.stragglers_gone:
            machine.stragglers_gone = None
            model.life.send(0)
            gone()
        else:
            status, said = self.random.choice(STATUSES), self.random.choice(["", "mount: no such device\n"])
            model.stderr += said
            model.life.send(status)
            machine.stderr, machine.running = machine.stderr + said.encode(), 0
            run.command_exited(status)

    @move(2)
    def stop(self) -> None:
        self.model.stop()
        self.session.handle(Stop(self.model.key))

    @move(0.5)
    def other_commands(self) -> None:
        self.model.steps.append(("signal", 10))
        self.session.handle(Signal(self.model.key, 10))
        self.session.handle(Extend(self.model.key, 1.0))
