"""What job-exec owes the leader and its shells, by docs/execution.md and `messages/exec.py`."""

import math
import signal
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from fluxlite.broker.virtual import OWNER
from fluxlite.messages.exec import TASKS, Ended, Forget, Key, NodeHello, Outcome, Raised, Started, Stop, Unit
from fluxlite.messages.streams import AskOutput
from fluxlite.shell.cgroup import Limits
from fluxlite.shell.keyfile import Record
from fluxlite.shell.protocol import Begin, Command

RANK = 1
MOST_RAISED = 2
GUEST_GRACE_S = 40.0
NEVER_BEGAN = Outcome(0, began=False)

Effects = defaultdict[str, list[object]]  # By whom they reach: the leader, a shell, or the spawner.


@dataclass
class Shell:
    name: str
    userid: int
    fit_until: float  # For another run.
    has_greeted: bool = False
    is_dead: bool = False
    cores: str = ""
    idle_since: float = math.inf
    # A guest's shell is not trusted to keep these times.
    limit_at: float = math.inf
    obey_by: float = math.inf


@dataclass
class Held:
    key: Key
    shell: Shell | None = None
    unanswered: Begin | None = None
    limits: Limits | None = None
    told: list[Started | Raised | Ended] = field(default_factory=list)
    is_stopped: bool = False
    tries: int = 0

    @property
    def outcome(self) -> Outcome | None:
        return next((each.outcome for each in self.told if isinstance(each, Ended)), None)


class ExecModel:
    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.due: Effects = defaultdict(list)
        self.shells: dict[str, Shell] = {}
        self.held: dict[Key, Held] = {}
        self.awaited: list[str] = []  # Left by an earlier job-exec, and yet to greet or die.
        self._made = 0

    def load(self) -> None:
        self.held, self.awaited = {}, list(self.shells)
        for name, old in self.shells.items():
            self.shells[name] = Shell(name, old.userid, -math.inf)
            self._demand(self.shells[name], 0)
        self.say_hello()

    def say_hello(self) -> None:
        if not self.awaited:
            self.due["leader"].append(NodeHello(RANK, "boot", list(self.held)))
            self.due["leader"] += [report for held in self.held.values() for report in held.told]
            self.ask_output()

    def ask_output(self) -> None:
        for key in self.held:
            if key.unit == TASKS:
                self.pass_on(key, AskOutput())

    def running(self, key: Key) -> Shell | None:
        held = self.held.get(key)
        return held.shell if held and not held.outcome else None

    def held_by(self, shell: Shell) -> Held | None:
        return next((held for held in self.held.values() if held.shell is shell), None)

    def pass_on(self, key: Key, command: Command) -> None:
        if shell := self.running(key):
            self.due[shell.name].append(command)

    # The leader's commands

    def run(self, begin: Begin, limits: Limits | None) -> None:
        if not self.awaited and begin.key not in self.held:
            self.held[begin.key] = Held(begin.key, None, begin, limits)
            self._find_shell(self.held[begin.key], begin)

    def _find_shell(self, held: Held, begin: Begin) -> None:
        """An idle one of that user's, on the same cores if possible. A confined job gets one of its own."""
        userid = OWNER if isinstance(begin.work, Unit) else begin.work.userid
        cores = begin.share.cores if begin.share else ""
        idle = [each for each in self.shells.values() if each.userid == userid and each.idle_since < math.inf]
        if idle and not held.limits:
            shell = max(idle, key=lambda each: (each.cores == cores, each.idle_since))
        else:
            self._made += 1
            fit_s = -math.inf if held.limits else math.inf if userid == OWNER else 60.0
            shell = self.shells[f"shell{self._made}"] = Shell(
                f"shell{self._made}", userid, self.now() + fit_s
            )
            self.due["created"].append((userid, held.key.job if held.limits else 0, held.limits))
        held.shell, shell.cores, shell.idle_since = shell, cores, math.inf
        held.tries += 1
        self.set_limit(held.key, begin.expiration, begin.now)
        self.due[shell.name].append(begin)

    def set_limit(self, key: Key, expiration: float, leaders_now: float) -> None:
        if (held := self.held.get(key)) and held.unanswered:
            held.unanswered = replace(held.unanswered, expiration=expiration, now=leaders_now)
        if (shell := self.running(key)) and shell.userid != OWNER:
            shell.limit_at = self.now() + (expiration or math.inf) - leaders_now + GUEST_GRACE_S

    def _demand(self, shell: Shell, within_s: float) -> None:
        if shell.userid != OWNER and shell.obey_by == math.inf:
            shell.obey_by = self.now() + within_s + GUEST_GRACE_S

    def stop(self, stop: Stop, kill_timeout_s: float) -> None:
        if self.awaited:
            return
        if shell := self.running(stop.key):
            self.held[stop.key].is_stopped = True
            self._demand(shell, kill_timeout_s + (stop.grace_s or 0))
            self.pass_on(stop.key, stop)
        elif stop.key in self.held:
            self.due["leader"].append(self.held[stop.key].told[-1])
        else:
            self.report(self.held.setdefault(stop.key, Held(stop.key)), Ended(RANK, stop.key, NEVER_BEGAN))

    def forget(self, key: Key) -> None:
        if (
            self.awaited
            or key not in self.held
            or self.running(key)
            or not (shell := self.held.pop(key).shell)
        ):
            return
        if shell.is_dead or shell.fit_until < self.now():
            self.retire(shell)
        else:
            shell.idle_since = self.now()
            self.due[shell.name].append(Forget(key))

    # What shells say and do

    def report(self, held: Held, report: Started | Raised | Ended) -> None:
        if report in held.told or (isinstance(report, Raised) and len(held.told) > MOST_RAISED):
            return
        held.told.append(report)
        if held.shell and isinstance(report, Ended):
            held.shell.limit_at = held.shell.obey_by = math.inf
        if not self.awaited:
            self.due["leader"].append(report)

    def found(self, shell: Shell, key: Key | None) -> None:
        shell.obey_by = math.inf
        if key is None or key in self.held:
            self.retire(shell)
        else:
            self.held[key] = Held(key, shell)

    def accounted_for(self, shell: Shell) -> None:
        self.awaited.remove(shell.name)
        self.say_hello()

    def died(self, shell: Shell, record: Record | None, cause: str) -> None:
        shell.is_dead, was_awaited = True, shell.name in self.awaited
        if was_awaited:
            self.found(shell, record.key if record else None)
        elif not self.held_by(shell):
            self.retire(shell)
        if (held := self.held_by(shell)) and not held.outcome:
            self._lose_shell(held, shell, record if record and record.key == held.key else None, cause)
        if was_awaited:
            self.accounted_for(shell)

    def _lose_shell(self, held: Held, shell: Shell, record: Record | None, cause: str) -> None:
        key = held.key
        if record and record.outcome:
            if record.started:
                self.report(held, Started(RANK, key))
            for raised in record.raised:
                self.report(held, replace(raised, rank=RANK, key=key))
            self.report(held, Ended(RANK, key, record.outcome, last_output=record.last_output))
        elif record or not held.unanswered:
            self.report(held, Ended(RANK, key, Outcome(signal.SIGKILL, "the shell was killed", died=True)))
        else:  # Nothing can have been spawned.
            self.retire(shell)
            held.shell = None
            if held.is_stopped:
                self.report(held, Ended(RANK, key, NEVER_BEGAN))
            elif held.tries == 3:
                self.report(held, Ended(RANK, key, Outcome(256, f"no shell would start: {cause}", died=True)))
            else:
                self._find_shell(held, held.unanswered)

    def retire(self, shell: Shell) -> None:
        del self.shells[shell.name]
        self.due["retired"].append(shell.name)
