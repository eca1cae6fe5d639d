"""The overlay's transport: the leader's ROUTER socket and each follower's DEALER, under CURVE."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from functools import partial

import trio
import zmq
import zmq.backend
from zmq.utils import z85

from fluxlite.broker.module_context import Host
from fluxlite.broker.overlay import pace
from fluxlite.broker.overlay.boot import Membership
from fluxlite.broker.overlay.transport import Receiver
from fluxlite.broker.runtime import Cancellable
from fluxlite.errors import Error
from fluxlite.formats.text import printable

Socket = zmq.Socket[bytes]

FRAMES_PER_TURN = 256
MOST_QUEUED_FRAMES = 100_000  # The core bounds their bytes.
LINGER_MS = 500
CONNECT_TIMEOUT_MS = 3000
PROBE_AFTER_S, PROBE_EVERY_S, PROBES = 7, 2, 4
FIRST_RETRY_MS = 10
LONGEST_LOCAL_RETRY_MS, LONGEST_RETRY_MS = 100, 1000
LONGEST_ROUTE_BYTES = 255
QUIET_S = 600.0
ZAP_ENDPOINT = "inproc://zeromq.zap.01"

# As plain numbers: arithmetic on pyzmq's enums costs more than sending a frame.
_READABLE, _WRITABLE, _NOW = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.DONTWAIT)
_MORE_NOW = int(zmq.DONTWAIT | zmq.SNDMORE)
_SOURCE = int(zmq.SRCFD)
_send = zmq.backend.Socket.send  # Without the wrapper for options that only draft sockets have.
_HANDSHAKE_FAILED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def dial(dealer: Socket, membership: Membership, route: bytes) -> None:
    """Have a new socket connect to the leader, and again whenever the connection breaks."""
    is_local = membership.endpoint.startswith("ipc:")
    _set_up(dealer, membership)
    dealer.set(zmq.CURVE_SERVERKEY, membership.peer_keys[0])
    dealer.set(zmq.ROUTING_ID, route)
    dealer.set(zmq.IMMEDIATE, 1)  # It is writable only while it is connected.
    dealer.set(zmq.CONNECT_TIMEOUT, CONNECT_TIMEOUT_MS)
    dealer.set(zmq.RECONNECT_IVL, FIRST_RETRY_MS)
    dealer.set(zmq.RECONNECT_IVL_MAX, LONGEST_LOCAL_RETRY_MS if is_local else LONGEST_RETRY_MS)
    if pace.is_large(len(membership.hosts) - 1):
        # The leader's kernel answers these however busy its broker is, so they tell dead from slow.
        dealer.set(zmq.TCP_KEEPALIVE, 1)
        dealer.set(zmq.TCP_KEEPALIVE_IDLE, PROBE_AFTER_S)
        dealer.set(zmq.TCP_KEEPALIVE_INTVL, PROBE_EVERY_S)
        dealer.set(zmq.TCP_KEEPALIVE_CNT, PROBES)
        dealer.set(zmq.TCP_MAXRT, 1000 * (PROBE_AFTER_S + PROBES * PROBE_EVERY_S))  # While data is under way.
    dealer.connect(membership.endpoint)


def _route(rank: int, name: str) -> bytes:
    """With the host's name in it, a broker that has another host list takes over nobody's connection."""
    return f"{rank} {name}".encode()[:LONGEST_ROUTE_BYTES]


def _set_up(either_end: Socket, membership: Membership) -> None:
    keys, bootstrap = membership.own_keys, membership.bootstrap
    assert keys is not None
    either_end.set(zmq.CURVE_PUBLICKEY, keys.public)
    either_end.set(zmq.CURVE_SECRETKEY, keys.secret)
    either_end.set(zmq.SNDHWM, MOST_QUEUED_FRAMES)
    either_end.set(zmq.IPV6, bootstrap is not None and bootstrap.enable_ipv6)
    if pace.is_large(len(membership.hosts) - 1):
        either_end.set(zmq.HANDSHAKE_IVL, 1000 * pace.LONGEST_QUEUE_S)


class ZeroMQ:
    def __init__(self, host: Host, membership: Membership) -> None:
        self._host = host
        self._membership = membership
        self._leads = membership.rank == 0
        self._readers: dict[Socket, Callable[[], None]] = {}
        self._tasks: dict[Socket, Cancellable] = {}
        self._descriptors: dict[int, int] = {}  # Of the connection on which each rank last spoke.
        self._ranks: dict[int, set[int]] = {}  # By descriptor: those that have spoken on it.
        self._pending: set[int] = set()  # The descriptors on which nobody has.
        self._routes = [
            _route(rank, name) for rank, name in enumerate(membership.hosts if self._leads else ())
        ]
        self._rank_of = {route: rank for rank, route in enumerate(self._routes)}
        self._left, self._is_paused = FRAMES_PER_TURN, False
        self._stray: dict[int, bytes] = {}  # While its frame is in hand, the route to a false claimant.
        self._is_connected = False
        self._complaints: set[str] = set()

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._context: zmq.Context[Socket] = zmq.Context()  # Its threads would not survive a fork.
        try:
            self._listen() if self._leads else self._dial()
        except zmq.ZMQError as error:
            self.close()
            verb = "listen on" if self._leads else "connect to"
            raise Error(
                f"cannot {verb} {self._membership.endpoint}: {zmq.strerror(error.errno or 0)}"
            ) from None

    def send(self, rank: int, frame: bytes) -> bool:
        self._host.defer(self._poll)
        try:
            if self._leads:
                _send(self._socket, self._stray.get(rank) or self._routes[rank], _MORE_NOW)
            _send(self._socket, frame, _NOW)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def redial(self) -> None:
        if not (self._is_connected or self._complaints):
            self._complain(f"cannot reach the leader at {self._membership.endpoint}: still trying")
        self._close_sockets(linger_ms=0)
        self._is_connected = False
        self._receiver.leader_listens(False)
        self._dial()

    def nonce(self) -> int:
        return int.from_bytes(os.urandom(8))

    def close(self) -> None:
        self._close_sockets(LINGER_MS)
        self._context.term()

    # Sockets

    def _listen(self) -> None:
        # With no handler, ZeroMQ admits anyone who knows the public key. So this comes first.
        self._zap_socket = self._new_socket(zmq.REP, self._authenticate)
        self._zap_socket.bind(ZAP_ENDPOINT)
        self._admitted = frozenset(self._membership.peer_keys)
        self._make_main_socket(zmq.ROUTER, self._read_follower)
        _set_up(self._socket, self._membership)
        self._socket.set(zmq.CURVE_SERVER, 1)
        self._socket.set(zmq.ZAP_DOMAIN, b"fluxlite")
        self._socket.set(zmq.ROUTER_MANDATORY, 1)  # Or it drops frames without a word.
        self._socket.set(zmq.ROUTER_HANDOVER, 1)  # A rank's new connection replaces its dead one.
        self._socket.set(zmq.BACKLOG, socket.SOMAXCONN)
        if self._membership.listener is not None:
            self._socket.set(zmq.USE_FD, os.dup(self._membership.listener))
        self._socket.bind(self._membership.endpoint)

    def _dial(self) -> None:
        self._make_main_socket(zmq.DEALER, self._read_leader)
        rank = self._membership.rank
        dial(self._socket, self._membership, _route(rank, self._membership.hosts[rank]))

    def _make_main_socket(self, kind: int, read: Callable[[], None]) -> None:
        self._socket = self._new_socket(kind, read)
        address = f"inproc://monitor-{self.nonce()}"
        begun = zmq.EVENT_ACCEPTED if self._leads else zmq.EVENT_CONNECTED
        self._socket.monitor(address, _HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | begun)
        self._monitor = self._new_socket(zmq.PAIR, self._read_event)
        self._monitor.set(zmq.RCVHWM, 0)  # ZeroMQ's own thread would block on a full one.
        self._monitor.connect(address)

    def _new_socket(self, kind: int, read: Callable[[], None]) -> Socket:
        new = self._context.socket(kind)
        self._readers[new] = read
        self._tasks[new] = self._host.start_task(partial(self._keep_reading, new, new.fileno()))
        self._host.defer(self._poll_all)
        return new

    def _close_sockets(self, linger_ms: int) -> None:
        readers, self._readers = self._readers, {}
        for old in readers:
            self._tasks.pop(old).cancel()
            with contextlib.suppress(zmq.ZMQError):
                old.disable_monitor()
            old.close(linger_ms)

    # Reading. A socket's descriptor signals only a change, and any call on the socket may swallow
    # that signal. So every use of a socket is followed by `_drain`, which asks the socket itself.

    async def _keep_reading(self, source: Socket, descriptor: int) -> None:
        while source in self._readers:
            await trio.lowlevel.wait_readable(descriptor)
            self._drain(source)

    def _poll(self) -> None:
        self._drain(self._socket)

    def _poll_all(self) -> None:
        for each in list(self._readers):
            self._drain(each)

    def _drain(self, source: Socket) -> None:
        """Frames lead to answers, and those to more frames, so it is the turn's count that is bounded."""
        while not self._is_paused and source in self._readers and self._take_next(source):
            self._left -= 1
            if self._left <= 0 and not self._is_paused:
                self._is_paused = True
                self._host.call_later(0, self._read_more)

    def _read_more(self) -> None:
        """Each socket has its own turn at being first, so a flood on one starves no other."""
        self._left, self._is_paused = FRAMES_PER_TURN, False
        first = next(iter(self._readers))
        self._readers[first] = self._readers.pop(first)
        self._poll_all()

    def _take_next(self, source: Socket) -> bool:
        """False if there is nothing."""
        if source is self._socket and self._leads:
            try:
                self._read_follower()  # This asks the socket too, and costs half as much.
            except zmq.Again:
                return False
            return True
        events = int(source.get(zmq.EVENTS))
        is_dialler = source is self._socket
        # A connection begins before its first frame is read, and ends after its last.
        if is_dialler and events & _WRITABLE and not self._is_connected:
            self._set_connected(True)
        elif events & _READABLE:
            self._readers[source]()
        elif is_dialler and not events & _WRITABLE and self._is_connected:
            self._set_connected(False)
        else:
            return False
        return True

    def _set_connected(self, is_connected: bool) -> None:
        self._is_connected = is_connected
        self._receiver.connection_changed(0)

    def _read_leader(self) -> None:
        self._complaints.clear()
        self._receiver.receive(0, self._socket.recv(_NOW))

    def _read_follower(self) -> None:
        route = self._socket.recv(_NOW)
        frame = last = self._socket.recv(_NOW, copy=False)
        while last.more:
            last = self._socket.recv(_NOW, copy=False)
        if (descriptor := int(frame.get(_SOURCE))) in self._pending:
            self._end_handshake(descriptor)
        if (rank := self._rank_of.get(route)) is not None:
            if self._descriptors.get(rank) != descriptor:
                self._descriptors[rank] = descriptor
                self._ranks.setdefault(descriptor, set()).add(rank)
            self._receiver.receive(rank, frame.bytes)
        elif (number := route.partition(b" ")[0]).isdigit():  # One that was replaced has lost its name.
            self._stray[int(number)] = route
            self._receiver.receive(int(number), frame.bytes)
            self._stray.clear()

    def _read_event(self) -> None:
        event, descriptor = struct.unpack("=HI", self._monitor.recv_multipart(_NOW)[0])
        if event in (zmq.EVENT_CONNECTED, zmq.EVENT_DISCONNECTED) and not self._leads:
            self._receiver.leader_listens(event == zmq.EVENT_CONNECTED)
        elif event == zmq.EVENT_ACCEPTED:
            self._pending.add(descriptor)
            self._receiver.handshakes_pending(len(self._pending))
        elif event == zmq.EVENT_DISCONNECTED:
            self._end_handshake(descriptor)
            self._poll()  # Its last words come first.
            for rank in self._ranks.pop(descriptor, ()):
                if self._descriptors.get(rank) == descriptor:
                    del self._descriptors[rank]
                    self._receiver.connection_changed(rank)
        elif not self._leads:
            self._complain(
                f"the handshake with {self._membership.endpoint} failed: is the key the same there?"
            )
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            self._complain("refused a peer that does not have the key")

    def _end_handshake(self, descriptor: int) -> None:
        self._pending.discard(descriptor)
        self._receiver.handshakes_pending(len(self._pending))

    def _authenticate(self) -> None:
        """ZeroMQ's RFC 27. CURVE has proved that the peer holds the secret of the key that it names."""
        version, request, _domain, address, _name, _mechanism, key = self._zap_socket.recv_multipart(_NOW)
        is_admitted = z85.encode(key) in self._admitted
        self._zap_socket.send_multipart([version, request, b"200" if is_admitted else b"400", b"", b"", b""])
        if not is_admitted:
            self._complain(f"refused a peer at {printable(address.decode())} that does not have the key")

    def _complain(self, text: str) -> None:
        """Whatever fails is tried again at once, and must not fill the log."""
        if text not in self._complaints:
            self._complaints.add(text)
            self._host.call_later(QUIET_S, self._complaints.discard, text)
            self._host.log("warning", text)
