"""Brokers with real overlays, on one virtual clock and a network that misbehaves as it is told."""

import heapq
import itertools
import random

from fluxlite.broker.call import Call
from fluxlite.broker.journal import Journal
from fluxlite.broker.module import Module, Request, handles, serves
from fluxlite.broker.overlay.boot import Membership
from fluxlite.broker.overlay.module import Overlay
from fluxlite.broker.virtual import VirtualBroker, VirtualRuntime
from fluxlite.config import Config
from fluxlite.config.overlay import Tbon
from fluxlite.config.table import Seconds
from fluxlite.messages import Remote
from fluxlite.messages.broker import LinkDown, LinkUp, NodeLost

TIMEOUT_S = 8.0
BEAT_S = 1.0


class Note(Remote):
    rank: int
    text: object


class Witness(Module):
    """Records what its broker's modules are told."""

    def __init__(self, host):
        super().__init__(host)
        self.seen = []

    def take(self):
        seen, self.seen = self.seen, []
        return seen

    @handles
    def up(self, message: LinkUp):
        self.seen.append(message)

    @handles
    def down(self, message: LinkDown):
        self.seen.append(message)

    @handles
    def lost(self, message: NodeLost):
        self.seen.append(message)

    @handles
    def note(self, message: Note):
        self.seen.append(message)


class Desk(Module):
    """Keeps requests until the test answers them."""

    def __init__(self, host):
        super().__init__(host)
        self.calls = []

    @serves("desk.private")
    def private(self, call: Call, request: Request):
        self.public(call, request)

    @serves("desk.public", guests=True, reads=True)
    def public(self, call: Call, request: Request):
        self.calls.append(call)
        call.on_abandon = lambda: self.calls.remove(call)


class Port:
    def __init__(self, network, rank):
        self.network = network
        self.rank = rank
        self.redials = 0

    def open(self, receiver):
        self.receiver = receiver

    def send(self, rank, frame):
        self.network.carry(self.rank, rank, frame)
        return True

    def nonce(self):
        return self.network.random.getrandbits(64)

    def redial(self):
        self.redials += 1

    def close(self):
        pass


class Network:
    def __init__(self, size=2, *, seed=0, start=None, module=Witness):
        self.random = random.Random(seed)
        self.runtime = VirtualRuntime()
        self.hosts = [f"n{rank}" for rank in range(size)]
        self.journal = Journal.in_memory()
        self.module = module
        self.brokers, self.ports = {}, {}
        self.stopped = set()
        self.delays = lambda source, target: [0.001]  # One for each copy that arrives.
        self.history = []
        self._flying = []
        self._serial = itertools.count()
        for rank in range(size) if start is None else start:
            self.start(rank)

    def start(self, rank, hosts=None):
        """A broker that is running is replaced, as after a crash."""
        hosts = hosts or self.hosts
        config = Config(tbon=Tbon(Seconds(TIMEOUT_S)))
        journal = None if rank else self.journal
        broker = VirtualBroker(config, hosts=hosts, rank=rank, journal=journal, runtime=self.runtime)
        self.brokers[rank], self.ports[rank] = broker, Port(self, rank)
        broker.load("overlay", lambda host: Overlay(host, Membership(rank, hosts), self.ports[rank]))
        broker.load("witness", self.module)
        if rank == 0:
            broker.load("desk", Desk)
        broker.turn()

    def __getitem__(self, rank):
        return self.brokers[rank].modules["witness"].module

    @property
    def desk(self):
        return self.brokers[0].modules["desk"].module

    def say(self, source, target, text):
        self[source].host.send_to(target, Note(source, text))
        self.brokers[source].turn()

    def carry(self, source, target, frame):
        self.history.append((source, target, frame))
        for delay_s in self.delays(source, target):
            heapq.heappush(
                self._flying, (self.runtime.clock + delay_s, next(self._serial), source, target, frame)
            )

    def deliver(self, source, target, frame):
        if target in self.brokers and target not in self.stopped:
            self.ports[target].receiver.receive(source, frame)
            self.brokers[target].turn()

    def run(self, seconds=0.1):
        end = self.runtime.clock + seconds
        while True:
            awake = [broker for rank, broker in self.brokers.items() if rank not in self.stopped]
            for broker in awake:
                broker.turn()
            due = min([broker.timers.next_due for broker in awake] + [each[0] for each in self._flying[:1]])
            self.runtime.clock = max(self.runtime.clock, min(due, end))
            if due > end:
                return
            if self._flying and self._flying[0][0] <= due:
                self.deliver(*heapq.heappop(self._flying)[2:])

    def settle(self):
        """Let the links come up, and forget that they did."""
        self.run()
        for rank in self.brokers:
            self[rank].take()
        return self
