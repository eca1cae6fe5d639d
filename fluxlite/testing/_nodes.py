"""Nodes that keep to the exec protocol and start no process. What they run ends when the test says."""

import math
import signal
from collections.abc import Callable, Sequence

from fluxlite.broker.module import Module, handles
from fluxlite.broker.module_context import Host
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages import Message
from fluxlite.messages import exec as protocol
from fluxlite.messages.broker import Multicast, Outbound
from fluxlite.messages.exec import Ended, Key, NodeHello, Outcome, Raised, Started, Tasks, Unit
from fluxlite.plugins.resource.node import GpuCheck, Machine


class Process:
    """A job's tasks on one node, or a unit."""

    def __init__(self, rank: int, key: Key, work: Tasks | Unit | None, deadline: float = math.inf) -> None:
        self.rank = rank
        self.key = key
        self.work = work
        self.deadline = deadline
        self.outcome: Outcome | None = None
        self.reports: list[Message] = []


class FakeNodes:
    """It outlives the broker, as real shells do."""

    host: Host

    def __init__(self, on_unit: Callable[[Process, Unit], None]) -> None:
        self.known: dict[Key, dict[int, Process]] = {}
        self._on_unit = on_unit

    def processes(self) -> list[Process]:
        return [process for on_ranks in self.known.values() for process in on_ranks.values()]

    def send_hellos(self, ranks: Sequence[int]) -> None:
        processes = [each for each in self.processes() if each.rank in ranks]
        for rank in ranks:
            self.host.send(NodeHello(rank, "boot", [each.key for each in processes if each.rank == rank]))
        for process in processes:
            for report in process.reports:
                self.host.send(report)

    def handle(self, rank: int, command: Message) -> None:
        key = getattr(command, "key", None)
        process = self.known.get(key, {}).get(rank) if key else None
        match command, process:
            case protocol.AskHello(), _:
                self.send_hellos([rank])
            case protocol.Run(key, work), None:
                self._start(Process(rank, key, work))
            case protocol.Stop(key), None:
                self.known.setdefault(key, {})[rank] = process = Process(rank, key, None)
                self.end(process, Outcome(0, began=False))
            case protocol.Stop(), Process(work=Unit() as unit):
                self.end(process, Outcome(unit.kill_signal, stopped=True))
            case protocol.Stop() | protocol.Signal(), Process():
                self.end(process, Outcome(command.signal))
            case protocol.Extend(key, expiration), Process():
                process.deadline = expiration or math.inf
            case protocol.Forget(key), Process():
                del self.known[key][rank]
                if not self.known[key]:
                    del self.known[key]

    def _start(self, process: Process) -> None:
        self.known.setdefault(process.key, {})[process.rank] = process
        if isinstance(process.work, Unit):
            process.deadline = self.host.now() + (process.work.timeout_s or math.inf)
            self._on_unit(process, process.work)
        elif process.work is not None:
            process.deadline = ResourceSet.decode(process.work.resources).expiration or math.inf
            self._report(process, Started(process.rank, process.key))

    def _report(self, process: Process, report: Message) -> None:
        process.reports.append(report)
        self.host.send(report)

    def end(self, process: Process, outcome: Outcome) -> None:
        if process.outcome is None:
            process.outcome = outcome
            self._report(process, Ended(process.rank, process.key, outcome))

    @property
    def next_deadline(self) -> float:
        return min((each.deadline for each in self.processes() if each.outcome is None), default=math.inf)

    def expire(self) -> None:
        for process in self.processes():
            if process.outcome is not None or process.deadline > self.host.now():
                continue
            if isinstance(process.work, Unit):
                self.end(process, Outcome(process.work.kill_signal, "timed out", timed_out=True))
            else:
                self._report(
                    process, Raised(process.rank, process.key, "timeout", 0, "the time limit has passed")
                )
                self.end(process, Outcome(signal.SIGALRM.value))


class JobExec(Module):
    """Stands in for every rank's job-exec."""

    def __init__(self, host: Host, nodes: FakeNodes) -> None:
        super().__init__(host)
        self._nodes = nodes
        nodes.host = host

    @handles
    def outbound(self, message: Outbound) -> None:
        self._nodes.handle(message.rank, message.message)

    @handles
    def multicast(self, message: Multicast) -> None:
        for rank in message.ranks:
            self._nodes.handle(rank, message.message)

    @handles
    def hello(self, command: protocol.AskHello) -> None:
        self._nodes.send_hellos(range(self.host.place.size))

    @handles
    def run(self, command: protocol.Run) -> None:
        self._nodes.handle(0, command)

    @handles
    def stop(self, command: protocol.Stop) -> None:
        self._nodes.handle(0, command)

    @handles
    def signal(self, command: protocol.Signal) -> None:
        self._nodes.handle(0, command)

    @handles
    def extend(self, command: protocol.Extend) -> None:
        self._nodes.handle(0, command)

    @handles
    def forget(self, command: protocol.Forget) -> None:
        self._nodes.handle(0, command)


class NoMachine:
    """The resource module's probe. [fake-resources] says what the nodes have."""

    def machine(self) -> Machine:
        return Machine((1,), 0)

    def check_gpus(self, done: Callable[[GpuCheck], object]) -> None:
        done(GpuCheck())

    def close(self) -> None:
        pass
