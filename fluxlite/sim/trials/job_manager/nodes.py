"""Nodes that keep to the exec protocol, and start no process."""

from collections.abc import Callable
from functools import cached_property

from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.formats import idset
from fluxlite.formats.rank_mask import NO_RANKS
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages import Message, Remote
from fluxlite.messages import exec as protocol
from fluxlite.messages.broker import LinkDown, Linked, Lost, ModuleRemoved, NodeLost, Outbound
from fluxlite.messages.exec import TASKS, Ended, Key, NodeHello, Outcome, Raised, Started, Tasks, Unit
from fluxlite.messages.jobs import ReadyRanks, ReadyRanksChanged
from fluxlite.sim.trials.trial import Broken

Report = Started | Raised | Ended
Command = protocol.Run | protocol.Stop | protocol.Signal | protocol.Extend | protocol.Forget


class Process:
    """A job's tasks on one node, or a unit."""

    def __init__(self, rank: int, key: Key, work: Tasks | Unit | None) -> None:
        self.rank, self.key, self.work = rank, key, work
        self.stop: protocol.Stop | None = None  # The latest, and when it came.
        self.t_stop = 0.0
        self.signals: list[tuple[int, bool]] = []
        self.has_ended = False
        self.reports: list[Report] = []

    @cached_property
    def expiration(self) -> float:
        return ResourceSet.decode(self.work.resources).expiration if isinstance(self.work, Tasks) else 0.0


class Nodes:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.are_prompt = True  # Tasks start at once, and whatever is told to stop ends at once.
        self.known: dict[tuple[int, Key], Process] = {}
        self.boots = [0] * host.place.size
        self.away: set[int] = set()
        self.lost: set[int] = set()
        self.ready: set[int] = set()  # As the resource module has last heard.
        self.on_report: Callable[[Report], object] = lambda report: None

    def running(self, job: int = 0, unit: str | None = None) -> list[Process]:
        return [
            each
            for each in self.known.values()
            if not each.has_ended and job in (0, each.key.job) and unit in (None, each.key.unit)
        ]

    def report(self, process: Process, report: Report) -> None:
        process.reports.append(report)
        self._send(report)

    def _send(self, report: Report) -> None:
        self.on_report(report)
        self._host.send(report)

    def end(self, process: Process, outcome: Outcome) -> None:
        process.has_ended = True
        self.report(process, Ended(process.rank, process.key, outcome))

    def leave(self, rank: int) -> None:
        self.away.add(rank)
        self._host.send(LinkDown(rank) if rank else ModuleRemoved("job-exec"))

    def lose(self, rank: int) -> None:
        self.away.add(rank)
        self.lost.add(rank)
        self._host.send(NodeLost(rank))

    def say_hello(self, rank: int) -> None:
        self.away.discard(rank)
        self.lost.discard(rank)
        processes = [each for each in self.known.values() if each.rank == rank]
        self._host.send(NodeHello(rank, str(self.boots[rank]), [each.key for each in processes]))
        for process in processes:
            for report in process.reports:
                self._send(report)

    def take(self, message: Message) -> None:
        """Whatever is posted on the leader."""
        if type(message) is Outbound:
            self._receive(message.rank, message.message)
        elif isinstance(message, Remote):
            self._receive(0, message)

    def _receive(self, rank: int, message: Remote) -> None:
        if type(message) is protocol.AskHello and rank not in self.away:
            self._host.defer(lambda: self.say_hello(rank))
        elif isinstance(message, Command):
            if rank in self.away:
                raise Broken("I7", f"rank {rank} is away, and is sent {message}")
            self._obey(rank, message)

    def _obey(self, rank: int, command: Command) -> None:
        match command, self.known.get((rank, command.key)):
            case protocol.Run(key, work), None:
                process = self.known[rank, key] = Process(rank, key, work)
                if key.unit == TASKS and self.are_prompt:
                    self.report(process, Started(rank, key))
            case protocol.Stop(key), None:
                process = self.known[rank, key] = Process(rank, key, None)
                self.end(process, Outcome(0, began=False))
            case protocol.Stop(key, signal) as stop, Process(has_ended=False) as process:
                process.stop, process.t_stop = stop, self._host.now()
                if self.are_prompt:
                    self.end(process, Outcome(signal, stopped=key.unit != TASKS))
            case protocol.Signal(_, signal, script), Process() as process:
                process.signals.append((signal, script))
            case protocol.Extend(_, expiration), Process() as process:
                process.expiration = expiration
            case protocol.Forget(key), Process() as process:
                if not process.has_ended:
                    raise Broken("I1", f"rank {rank} is told to forget {key}, which is running")
                del self.known[rank, key]

    @handles
    def linked(self, query: Linked) -> list[int]:
        return [rank for rank in range(1, len(self.boots)) if rank not in self.away]

    @handles
    def lost_ranks(self, query: Lost) -> list[int] | None:
        return sorted(self.lost) or None  # As in an instance with no overlay.

    @handles
    def ready_ranks_changed(self, message: ReadyRanksChanged) -> None:
        self.ready = set(idset.members(self._host.ask(ReadyRanks()) or NO_RANKS))
