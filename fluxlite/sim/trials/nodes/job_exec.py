"""A follower's job-exec, between a scripted leader and scripted shells."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from random import Random

import msgspec

from fluxlite.broker.module import Module, handles
from fluxlite.broker.module_context import Host
from fluxlite.broker.virtual import OWNER
from fluxlite.config.exec import Exec, ShellPlugin
from fluxlite.config.table import Seconds
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages import Message
from fluxlite.messages import exec as protocol
from fluxlite.messages.broker import LinkUp, Outbound
from fluxlite.messages.exec import TASKS, Ended, Key, Outcome, Raised, Started, Tasks, Unit
from fluxlite.messages.peers import Delivered, FirstExit, Released
from fluxlite.messages.resource import Binding, GetBinding
from fluxlite.messages.streams import AskOutput, Input, InputTaken, Output, OutputStored, Resize
from fluxlite.plugins.job_exec.core import JobExec
from fluxlite.plugins.job_exec.spawner import Listener
from fluxlite.shell.cgroup import Limits
from fluxlite.shell.keyfile import Record
from fluxlite.shell.protocol import Begin, Command, Greeting, Measure, Measured, Report, Share, Usage
from fluxlite.sim.trials.nodes.exec_model import MOST_RAISED, RANK, Effects, ExecModel, Shell
from fluxlite.sim.trials.trial import Note, Trial, WatchedBroker, expect, move

GUEST, PID = 2000, 77
ENFORCED = {True: ("cores", "memory", "gpus"), None: (), False: ()}  # By `exec.confine`.
BINDING = Binding([[4, 12]], ["3"], [6])
OUTCOME = Outcome(3 << 8, cpu_time=1.5, max_rss=4096)
CHECK_S = 5.0  # How late job-exec may notice that a guest's shell is overdue.


class ScriptedSpawner:
    listener: Listener

    def __init__(self, now: Callable[[], float]) -> None:
        self.effects: Effects = defaultdict(list)
        self.users: dict[str, int] = {}
        self.retired_at: dict[str, float] = {}
        self.dismissed_at: dict[str, float] = {}
        self._now = now
        self._made = 0

    def open(self, listener: Listener) -> tuple[str, dict[str, int]]:
        self.listener = listener
        return "boot", dict(self.users)

    def confine(self, setting: bool | None) -> tuple[str, ...]:
        return ENFORCED[setting]

    def create(self, userid: int, job: int = 0, limits: Limits | None = None) -> str:
        self._made += 1
        self.users[f"shell{self._made}"] = userid
        self.effects["created"].append((userid, job, limits))
        return f"shell{self._made}"

    def join_command(self, shell: str, pid: int) -> list[str]:
        return [shell, str(pid)]

    def send(self, shell: str, commands: Sequence[Command]) -> None:
        self.effects[shell] += commands

    def dismiss(self, shell: str, why: str) -> None:
        self.dismissed_at[shell] = self._now()

    def retire(self, shell: str) -> None:
        del self.users[shell]
        self.retired_at[shell] = self._now()
        self.effects["retired"].append(shell)

    def close(self) -> None:
        self.effects["spawner"].append("closed")


class Hardware(Module):
    @handles
    def binding(self, query: GetBinding) -> Binding:
        return BINDING


class JobExecTrial(Trial):
    moves, per_seed = 250, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.job_exec.core.MOST_RAISED", MOST_RAISED)
        self.broker = WatchedBroker(self._posted, note, hosts=["n0", "n1"], rank=RANK)
        self.now = self.broker.runtime.monotonic
        self.spawner, self.model = ScriptedSpawner(self.now), ExecModel(self.now)
        self._jobs = 0
        self._load()

    def _load(self) -> None:
        def make(host: Host) -> JobExec:
            return JobExec(host, self.spawner)

        self.broker.load("job-exec", make)
        if self.broker.config.exec.confine:
            self.model.due["modules"].append(protocol.EnforcedChanged())
        self.model.load()
        self._settle()

    def _posted(self, message: Message) -> None:
        if isinstance(message, Outbound):
            self.spawner.effects["leader" if message.rank == 0 else "nobody"].append(message.message)
        elif isinstance(message, protocol.EnforcedChanged):
            self.spawner.effects["modules"].append(message)

    def play(self) -> None:
        self.broker.runtime.clock += 1 / 1024  # So that no two shells fall idle at once.
        self.act()
        self._settle()
        key = self._key()
        shell, due = self.model.running(key), None
        if shell and shell.has_greeted and self.model.held[key].told:
            due = protocol.Running(shell.userid, [shell.name, str(PID)])
        expect("shown", f"where {key} runs", self.broker.ask(protocol.FindRunning(key)), due)

    def _settle(self) -> None:
        """As a turn does, but timers wait for `time_passes`."""
        while self.broker.step() or (self.broker.busy and self.broker.commit()):
            pass
        expect("I7", "job-exec's effects", dict(self.spawner.effects), dict(self.model.due))
        self.spawner.effects.clear()
        self.model.due.clear()

    def _key(self) -> Key:
        """Mostly one that the node holds."""
        if self.model.held and self.chance(0.9):
            return self.random.choice(list(self.model.held))
        return Key(self._jobs + 1, 1, TASKS)

    def _shell(self) -> Shell | None:
        living = [shell for shell in self.model.shells.values() if not shell.is_dead]
        awaited = [shell for shell in living if shell.name in self.model.awaited]
        return self.random.choice(awaited if awaited and self.chance(0.6) else living) if living else None

    def _draw_limit(self) -> tuple[float, float]:
        """An expiration, and the leader's time. One of release 0.1 gives 0 for that."""
        now = self.random.choice([0.0, 5000.0])
        return ((now or self.now()) + self.random.uniform(1, 9) if self.chance(0.7) else 0.0), now

    # The leader

    @move(6)
    def run(self) -> None:
        choice, config = self.random.choice, self.broker.config.exec
        if sum(not held.outcome for held in self.model.held.values()) >= 3:
            self.shell_speaks()
            return
        self._jobs += 1
        if self.chance(0.15):
            begin = Begin(Key(self._jobs, 1, "prolog:a"), Unit("a", ()))
            self.model.run(begin, None)
            self.broker.post(protocol.Run(begin.key, begin.work))
            return
        key = self._key() if self.chance(0.1) else Key(self._jobs, 1, TASKS)
        core, userid, (expiration, now) = choice([0, 1]), choice([OWNER, GUEST]), self._draw_limit()
        resources = ResourceSet((Group(Ranks(1 << RANK), 1 << core, 1 << 2, 64),), expiration=expiration)
        work = Tasks(userid, b"{}", b"", None, resources.encode())
        bound = BINDING if "resource" in self.broker.modules else Binding([], ["2"], [2])
        share = Share(0, ((1, 1),), str(core), "2", 64)
        gpus = ["0"] if config.confine else bound.gpus
        begin = Begin(
            key, work, share, bound.cpus, gpus, expiration, config.kill_timeout, now=now or self.now()
        )
        begin.site_plugins = b'[{"load":"site","conf":{}}]' if config.shell_plugins else b""
        begin.own_plugins = userid == OWNER or config.guest_plugins
        limits = Limits(bound.cpus[0] if bound.cpus else None, 64, bound.gpu_minors)
        self.model.run(begin, limits if config.confine else None)
        self.broker.post(protocol.Run(key, work, now))

    @move(2)
    def stop(self) -> None:
        stop = protocol.Stop(self._key(), grace_s=self.random.choice([None, 12.0]))
        self.model.stop(stop, self.broker.config.exec.kill_timeout)
        self.broker.post(stop)

    @move(5)
    def forget(self) -> None:
        for key in [key for key in self.model.held if self.chance(0.7)] or [self._key()]:
            self.broker.runtime.clock += 1 / 1024
            self.model.forget(key)
            self.broker.post(protocol.Forget(key))
            self._settle()

    @move(1.5)
    def extend(self) -> None:
        key, (expiration, now) = self._key(), self._draw_limit()
        self.model.set_limit(key, expiration, now or self.now())
        self.model.pass_on(key, protocol.Extend(key, expiration, now or self.now()))
        self.broker.post(protocol.Extend(key, expiration, now))

    @move(1)
    def pass_on(self) -> None:
        key = self._key()
        for command in (
            protocol.Signal(key, 10),
            OutputStored(key, 1),
            Resize(key, 24, 80),
            Released(key, 1, b""),
            Delivered(key, 0, "pmi", b""),
            FirstExit(key, 0),
            Input(key, 5, b"abc", False),
        ):
            self.model.pass_on(key, command)
            self.broker.post(command)
        if not self.model.running(key) and not self.model.awaited:
            self.model.due["leader"].append(InputTaken(RANK, key, 8, True))

    @move(1)
    def ask_again(self) -> None:
        message = self.random.choice([AskOutput(), protocol.AskHello(), LinkUp(0)])
        if message == AskOutput():
            self.model.ask_output()
        else:
            self.model.say_hello()
        self.broker.post(message)

    # The shells

    @move(12)
    def shell_speaks(self) -> None:
        model, listener = self.model, self.spawner.listener
        if not (shell := self._shell()):
            return
        if not shell.has_greeted:
            shell.has_greeted, key = True, self._old_key(shell)
            listener.received(shell.name, [Greeting(key, PID)])
            if shell.name in model.awaited:
                model.found(shell, key)
                model.accounted_for(shell)
            return
        held = model.held_by(shell)
        key = held.key if held and self.chance(0.9) else self._key()
        rank = RANK if self.chance(0.95) else 0
        reports: list[Report] = [
            Started(rank, key),
            Output(rank, key, 1, 0, "stdout", b"x"),
            Measured(rank, key, Usage()),
            *(Raised(rank, key, "exec", 0, note) for note in "abc"),
            Ended(rank, key, OUTCOME, self.chance(0.9)),
        ]
        reports = [report for report in reports if self.chance(0.45)]
        listener.received(shell.name, reports)
        for report in reports if held and (rank, key) == (RANK, held.key) and not held.outcome else ():
            assert held is not None
            held.unanswered = None
            if isinstance(report, Ended) and not report.reusable:
                shell.fit_until = -math.inf
            if isinstance(report, Output):
                model.due["leader"].append(report)
            elif isinstance(report, Started | Raised | Ended):
                model.report(held, report)

    def _old_key(self, shell: Shell) -> Key | None:
        """What a shell that an earlier job-exec left says that it holds."""
        if shell.name not in self.model.awaited or self.chance(0.2):
            return None
        return Key(self.random.randrange(4), 9, TASKS)

    @move(3)
    def shell_dies(self) -> None:
        if not (shell := self._shell()):
            return
        held = self.model.held_by(shell)
        key = (
            self.random.choice([held.key, held.key, Key(0, 8, TASKS), None]) if held else self._old_key(shell)
        )
        record = Record(key) if key else None
        if key and self.chance(0.6):
            record = Record(key, self.chance(0.7), [Raised(0, Key(0, 0, TASKS), "exec", 0, "a")], OUTCOME, 4)
        self._die(shell, record)
        for _ in range(self.random.choice([0, 0, 2])):  # Those that take its place fare no better.
            if held and held.shell and not held.outcome:
                self._die(held.shell, None)

    def _die(self, shell: Shell, record: Record | None) -> None:
        cause = self.random.choice(["", "no memory"])
        self.model.died(shell, record, cause or "see fluxlite dmesg on that node")
        self.spawner.listener.died(shell.name, record, cause)
        self._settle()

    @move(0.5)
    def retired_shell_speaks(self) -> None:
        listener, name = self.spawner.listener, next(reversed(self.spawner.retired_at), "shell0")
        listener.received(name, [Greeting(None, PID)])
        listener.died(name, None)
        expect("I7", f"whether {name} holds a key", listener.stop_reusing(name), False)

    @move(0.5)
    def stop_reusing(self) -> None:
        if shell := self._shell():
            holds = self.spawner.listener.stop_reusing(shell.name)
            expect("I7", f"whether {shell.name} holds a key", holds, bool(self.model.held_by(shell)))
            shell.fit_until = -math.inf
            if shell.idle_since < math.inf:
                self.model.retire(shell)

    # The node

    @move(2.5)
    def time_passes(self) -> None:
        """An idle shell retires in 10 to 20 s. A guest's is timed out, or killed, if it is overdue."""
        model, spawner = self.model, self.spawner
        spawner.dismissed_at.clear()
        self.broker.advance(self.random.choice([6, 6, 11, 27, 44]))
        now, late = self.now(), self.now() - CHECK_S
        raised = spawner.effects.pop("leader", [])
        for shell in list(model.shells.values()):
            if (at := spawner.retired_at.get(shell.name)) or shell.idle_since < now - 21:
                idle_s = (at or now) - shell.idle_since
                expect("tidy", f"{shell.name} retires in time, after {idle_s} s", 9 < idle_s <= 21, True)
                model.retire(shell)
            if at := spawner.dismissed_at.pop(shell.name, None):
                expect(
                    "outcome", f"{shell.name} is killed in time", 0 <= at - shell.obey_by <= CHECK_S + 1, True
                )
            else:
                expect("outcome", f"{shell.name} is overdue, and lives", shell.obey_by < late, False)
            if held := model.held_by(shell):
                timeout = Raised(RANK, held.key, "timeout", 0, "resource allocation expired")
                if shell.limit_at < (at or now) and (timeout in raised or (shell.limit_at < late and not at)):
                    expect("outcome", f"{held.key} is timed out", timeout in raised, True)
                    raised = [each for each in raised if each != timeout]
            if at:
                shell.limit_at = shell.obey_by = math.inf
        expect("outcome", "what has no cause", (raised, spawner.dismissed_at), ([], {}))
        for effects in spawner.effects, model.due:
            effects["retired"].sort(key=str)

    @move(1.5)
    def ask_usage(self) -> None:
        key = self._key()
        if key.unit != TASKS:
            return
        self.time_passes()  # So that no measurement is fresh.
        self._settle()
        held, due = self.model.held.get(key), None
        request = {"rank": RANK, "jobs": [(key.job, key.attempt)]}
        replies = self.broker.request("job-exec.usage", request)
        if held is None:
            due = None if self.model.awaited else Usage()
        elif held.outcome:
            due = Usage(held.outcome.cpu_time, 0, held.outcome.max_rss)
        elif held.unanswered:
            due = Usage()
        elif held.shell:
            self.model.due[held.shell.name].append(Measure(key))
            due = Usage(OUTCOME.cpu_time, 0, OUTCOME.max_rss)
            if self.chance(0.7):
                self.spawner.listener.received(held.shell.name, [Measured(RANK, key, due)])
            else:
                self.model.report(held, Ended(RANK, key, OUTCOME))
                self.spawner.listener.received(held.shell.name, [Ended(RANK, key, OUTCOME)])
        replies += self.broker.request("job-exec.usage", request)
        expect("I3", f"the usage of {key}, asked twice", [each.result for each in replies], [[due], [due]])

    @move(0.5)
    def reload(self) -> None:
        self.broker.remove("job-exec")
        self.model.due["spawner"].append("closed")
        self._load()

    @move(1)
    def configure(self) -> None:
        choice, before = self.random.choice, self.broker.config
        plugins = choice([(), (ShellPlugin("site"),)])
        table = Exec(Seconds(choice([5, 20])), plugins, self.chance(0.5), choice([None, None, False, True]))
        self.broker.configure(msgspec.structs.replace(before, exec=table))
        if ENFORCED[table.confine] != ENFORCED[before.exec.confine]:
            self.model.due["modules"].append(protocol.EnforcedChanged())
        expect("shown", "what is enforced", self.broker.ask(protocol.GetEnforced()), ENFORCED[table.confine])
        if "resource" in self.broker.modules:
            self.broker.remove("resource")
        else:
            self.broker.load("resource", Hardware)
