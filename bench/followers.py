"""One process that plays thousands of followers, for `nodes.py`.

Each has the real overlay module, and its own CURVE connection to the leader. Its other modules and its
job shells are played: they say what real ones would, frame for frame, and spawn nothing. A job's
command says what it does: `true` ends at once, `barriers N` meets N more barriers, and `hold` runs
until it is stopped.
"""

import gc
import json
import os
import random
import resource
import select
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

import zmq
from msgspec.structs import replace

from fluxlite.broker.identity import Identity
from fluxlite.broker.module_context import Host
from fluxlite.broker.overlay import boot, frames, zeromq
from fluxlite.broker.overlay.module import Announced, Announcing, Overlay
from fluxlite.broker.overlay.transport import Receiver
from fluxlite.broker.timers import Timer, Timers
from fluxlite.config import Config, load
from fluxlite.formats.hostlist import Hosts
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages import Message, Remote
from fluxlite.messages.broker import LinkUp, Outbound
from fluxlite.messages.exec import AskHello, Ended, Forget, Key, NodeHello, Outcome, Run, Started, Stop, Tasks
from fluxlite.messages.peers import Arrived, Released, TaskExited
from fluxlite.messages.resource import AskInventory, Inventory, Snapshot

INVENTORY = Inventory((32, 32), 256 << 30, (), "")
NAP_S = 0.25  # So that one wake-up serves many timers.
_READABLE, _WRITABLE, _NOW = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.DONTWAIT)


class Stage:
    """What the followers of one process share."""

    def __init__(self, config: Config, count: int, source: str) -> None:
        assert config.bootstrap is not None
        self.config = config
        membership = boot.from_config(config.bootstrap, config.bootstrap.names[1])
        # Linux is slow to find a free port once one address has used half of them.
        endpoint = membership.endpoint.replace("//", f"//{source}:0;")
        self.membership = replace(membership, endpoint=endpoint)
        self.hosts = Hosts(self.membership.hosts)
        self.context: zmq.Context[zeromq.Socket] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 3 * count)
        self.poller = select.epoll()
        self.readers: dict[int, Callable[[], None]] = {}
        self.timers = Timers()
        self.unpacker = frames.Unpacker()
        self.calls: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()

    def new_socket(self, kind: int, read: Callable[[], None]) -> zeromq.Socket:
        new = self.context.socket(kind)
        new.set(zmq.LINGER, 0)
        self.readers[new.fileno()] = read
        self.poller.register(new.fileno(), select.EPOLLIN)
        self.calls.append((read, ()))
        return new

    def _make_calls(self) -> None:
        while self.calls:
            callback, args = self.calls.popleft()
            callback(*args)

    def play(self) -> None:
        """Until standard input ends."""
        self.poller.register(sys.stdin, select.EPOLLIN)
        while True:
            self._make_calls()
            for descriptor, _ in self.poller.poll(0 if self.timers.next_due <= time.monotonic() else NAP_S):
                if descriptor == sys.stdin.fileno():
                    return
                self.readers[descriptor]()
                self._make_calls()
            self.timers.fire(time.monotonic())


class Dealer:
    """A follower's `Transport`. The real one has a context, and so two threads, to itself."""

    def __init__(self, stage: Stage, rank: int) -> None:
        self._stage = stage
        self._route = f"{rank} {stage.hosts[rank]}".encode()

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._is_connected = self._leader_listens = False
        self._socket = self._stage.new_socket(zmq.DEALER, self.drain)
        self._monitor = self._stage.new_socket(zmq.PAIR, self._read_events)
        address = f"inproc://{self.nonce()}"
        self._socket.monitor(address, zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        self._monitor.set(zmq.RCVHWM, 0)
        self._monitor.connect(address)
        zeromq.dial(self._socket, self._stage.membership, self._route)

    def _read_events(self) -> None:
        while int(self._monitor.get(zmq.EVENTS)) & _READABLE:
            event = int.from_bytes(self._monitor.recv_multipart(_NOW)[0][:2], sys.byteorder)
            self._leader_listens = event == zmq.EVENT_CONNECTED
            self._receiver.leader_listens(self._leader_listens)

    def send(self, rank: int, frame: bytes) -> bool:
        self._stage.calls.append((self.drain, ()))
        try:
            self._socket.send(frame, _NOW)
        except zmq.Again:
            return False
        return True

    def drain(self) -> None:
        while True:
            events = int(self._socket.get(zmq.EVENTS))
            if events & _READABLE and (self._is_connected or not events & _WRITABLE):
                self._receiver.receive(0, self._socket.recv(_NOW))
            elif bool(events & _WRITABLE) != self._is_connected:
                self._is_connected = not self._is_connected
                self._receiver.connection_changed(0)
            else:
                return

    def redial(self) -> None:
        """On the same socket, since thousands that are closed at once keep their descriptors for long.

        With no connection to hang up, ZeroMQ is trying again already, so the leader would see no difference.
        But here one thread dials for thousands, and it could fall behind for good.
        """
        if not self._leader_listens:
            return
        self._socket.disconnect(self._stage.membership.endpoint)
        self._is_connected = self._leader_listens = False
        self._receiver.leader_listens(False)
        self._socket.connect(self._stage.membership.endpoint)
        self._stage.calls.append((self.drain, ()))

    def nonce(self) -> int:
        return random.getrandbits(64)

    def close(self) -> None:
        """A played follower lasts as long as its process."""


class Follower:
    """To its overlay, this is the `Host`. To the leader, it is job-exec, resource and the job shells."""

    open = True
    journal_trouble = None
    now = staticmethod(time.time)
    monotonic = staticmethod(time.monotonic)

    def __init__(self, stage: Stage, rank: int) -> None:
        self.config = stage.config
        self.place = Identity(rank, stage.hosts, os.geteuid(), "", "", "", False, {})
        self._stage = stage
        self._rank = rank
        self._work: dict[Key, Tasks] = {}
        self._reports: dict[Key, list[Remote]] = {}
        self._overlay = Overlay(cast(Host, self), stage.membership, Dealer(stage, rank))
        self._overlay._unpacker = stage.unpacker

    def run(self, callback: Callable[..., object], *args: object) -> None:
        callback(*args)

    def after_commit(self, effect: Callable[..., object], *args: object) -> None:
        self._stage.calls.append((effect, args))

    def defer(self, callback: Callable[[], object]) -> None:
        """The overlay defers its first heartbeat alone. Real nodes do not start in step."""
        self.call_later(random.uniform(0, 2), callback)

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> Timer:
        return self._stage.timers.add(time.monotonic() + delay_s, self, callback, args)

    def log(self, level: str, text: str) -> None:
        if level == "err":
            print(f"rank {self._rank}: {text}", file=sys.stderr)

    def send(self, message: Message) -> None:
        self.after_commit(self._take, message)

    def _take(self, message: Message) -> None:
        rank = self._rank
        match message:
            case Run(key, Tasks() as work) if key not in self._work:
                self._work[key], self._reports[key] = work, []
                self._go_on(key, 0 if _nnodes(work.resources) > 1 else 1)
            case Released(key, barrier) if key in self._work:
                self._go_on(key, barrier)
            case Forget(key):
                self._work.pop(key, None)
                self._reports.pop(key, None)
            case Stop(key, signal):
                self._report(key, Ended(rank, key, Outcome(signal)))
            case Announcing():
                self._overlay.announcing(message)
            case Announced():
                self._overlay.announced(message)
            case LinkUp() | AskHello():
                self.after_commit(self._say_hello)
            case AskInventory(incarnation):
                self._tell(Snapshot(rank, incarnation, INVENTORY))

    def _go_on(self, key: Key, barrier: int) -> None:
        """As a shell does after that barrier. The first comes before its tasks start."""
        rank, work = self._rank, self._work[key]
        name, *arguments = _command(work.jobspec)
        nnodes = _nnodes(work.resources)
        if barrier == 1:
            self._report(key, Started(rank, key))
        if barrier <= (int(arguments[0]) if arguments else 0):
            self.call_later(0, self._tell, Arrived(rank, key, nnodes, barrier + 1, b""))
        elif name != "hold":
            self.call_later(0, self._exit, key, nnodes)

    def _exit(self, key: Key, nnodes: int) -> None:
        if nnodes > 1:
            self._tell(TaskExited(self._rank, key, 0))
        self._report(key, Ended(self._rank, key, Outcome(0)))

    def _say_hello(self) -> None:
        self._tell(NodeHello(self._rank, "the only boot", list(self._reports)))
        for reports in self._reports.values():
            for report in reports:
                self._tell(report)

    def _report(self, key: Key, report: Remote) -> None:
        self._reports.setdefault(key, []).append(report)
        self._tell(report)

    def _tell(self, message: Remote) -> None:
        self._overlay.outbound(Outbound(0, message))


@lru_cache
def _nnodes(resources: bytes) -> int:
    return ResourceSet.decode(resources).ranks.bit_count()


@lru_cache
def _command(jobspec: bytes) -> Any:
    return json.loads(jobspec)["tasks"][0]["command"]


def main(config_path: str, first: str, stop: str) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ranks = range(int(first), int(stop))
    source = f"127.1.{ranks.start >> 8}.1"
    gc.disable()
    stage = Stage(load.check(load.read_path(config_path)), len(ranks), source)
    for rank in ranks:
        Follower(stage, rank)
    stage.play()
    os._exit(0)  # Closing each socket would take seconds.


if __name__ == "__main__":
    main(*sys.argv[1:])
