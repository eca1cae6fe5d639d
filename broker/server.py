"""The socket that clients connect to. The protocol is in `fluxlite.wire`.

All that a user makes the broker hold is charged to their `Account`, and a `RequestQueue` says who
goes next. Replies are written at the commit, with no task in between, as far as the socket takes them.
"""

import contextlib
import os
import re
import resource
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec
import trio

from fluxlite import wire
from fluxlite.broker.call import Call, Reply
from fluxlite.broker.core import Broker
from fluxlite.broker.request_queue import RequestQueue, UserQueue
from fluxlite.broker.runtime import Cancellable
from fluxlite.formats import size

READ_BYTES = 1 << 16
SMALL_REQUEST_BYTES = 1 << 10  # These never wait for room: their number is bounded instead.
UNREAD_BYTES = 1 << 18  # A connection is not served while it has more than this to read.
LEAST_BUDGET_BYTES = 16 << 20
OWNER_REQUESTS = 1 << 20
GUEST_BODY_BYTES = 2 << 20  # Decoded, JSON can take twenty times its size.
ACCEPTS_AT_ONCE = 16
ACCEPT_RETRY_S = 0.1
HANGUP_CHECK_S = 0.25

_LEADING_ID = re.compile(rb'\{"id": ?(\d{1,18}),')
_LEADING_ID_BYTES = 32


class RequestHeader(msgspec.Struct):
    id: int
    topic: str
    body: msgspec.Raw = msgspec.Raw(b"{}")


class ReplyHeader(msgspec.Struct, omit_defaults=True):
    id: int
    result: object = None
    error: str | None = None
    again: bool = False


_decode = msgspec.json.Decoder(RequestHeader).decode
_encode = msgspec.json.Encoder().encode


class Account:
    """What one user has in the broker. It outlasts their connections, or reconnecting would end a pause."""

    def __init__(self, userid: int, is_owner: bool) -> None:
        self.userid = userid
        self.is_owner = is_owner
        self.queue = UserQueue(is_owner)
        self.clients: dict[Client, None] = {}
        self.short_of_room: dict[Client, None] = {}
        self.requests = 0  # Unanswered.
        self.request_bytes = 0  # Of large requests, from their first byte to their reply.
        self.unread_bytes = 0


class Server:
    def __init__(self, broker: Broker, path: str) -> None:
        self.broker = broker
        self.host = broker.own
        self.accounts: dict[int, Account] = {}
        self.accepted = 0
        self.on_accept: Callable[[], object] = lambda: None
        self.queue = RequestQueue(broker.own)
        self._path = path
        self._listen(self._bind())

    def _bind(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        listener.bind(self._path)
        listener.listen(socket.SOMAXCONN)
        os.chmod(self._path, 0o666)  # The folder decides who can connect, and `refusal` who is served.
        self._file = os.lstat(self._path)
        return listener

    def _listen(self, listener: socket.socket) -> None:
        self._listener = listener
        self._accepting = self.host.start_task(partial(self._accept, listener))

    def listen(self) -> None:
        """Make the socket again. Open connections stay."""
        listener = self._bind()
        self.stop_listening()
        self._listen(listener)

    def take_over(self, fd: int) -> None:
        """Serve a socket that another process has made, too."""
        listener = socket.socket(fileno=fd)
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)  # Clients are told the pid of the last to do this.
        self.host.start_task(partial(self._accept, listener))

    @property
    def is_bound(self) -> bool:
        """Whether the socket's path still leads here."""
        try:
            return os.path.samestat(self._file, os.lstat(self._path))
        except OSError:
            return False

    @property
    def connections(self) -> int:
        return sum(len(account.clients) for account in self.accounts.values())

    @property
    def budget_bytes(self) -> int:
        """For one user's requests, and again for their unread replies."""
        return max(2 * self.broker.config.limits.message_size, LEAST_BUDGET_BYTES)

    def stop_listening(self) -> None:
        self._accepting.cancel()
        self._listener.close()

    def announce_shutdown(self, cause: str) -> None:
        """Tell every client that waiting for this broker to return is useless."""
        for account in self.accounts.values():
            for client in list(account.clients):
                client.send(wire.CLOSING_ID, Reply(error=cause))

    def refusal(self, userid: int) -> str | None:
        if userid == self.broker.place.owner or self.broker.config.access.allow_guest_user:
            return None
        return "permission denied: this instance admits its owner alone"

    async def _accept(self, listener: socket.socket) -> None:
        """Several at once, since a long turn may come between one wait and the next."""
        while listener.fileno() >= 0:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(ACCEPTS_AT_ONCE):
                    self.host.run(self._admit, listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError:  # Out of descriptors or memory. Clients wait in the kernel meanwhile.
                await trio.sleep(ACCEPT_RETRY_S)

    def _admit(self, peer: socket.socket) -> None:
        peer.setblocking(False)
        _, userid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        account = self.accounts.get(userid) or Account(userid, userid == self.broker.place.owner)
        if cause := self.refusal(userid) or self._over_limit(account):
            _refuse_connection(peer, cause)
        else:
            self.accounts[userid] = account
            self.accepted += 1
            self.on_accept()
            Client(self, account, peer)

    def _over_limit(self, account: Account) -> str | None:
        if account.is_owner:
            return None
        most = self.broker.config.limits.guest_connections
        if len(account.clients) >= most:
            return f"you have {most} connections to this broker already (limits.guest-connections)"
        if self.connections >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            return "the broker has no room for more guests' connections"
        return None


class Client:
    """One connection. A task reads it, for as long as `_advance` finds that more input is wanted."""

    def __init__(self, server: Server, account: Account, peer: socket.socket) -> None:
        self.account = account
        self.unread_bytes = 0
        self._server = server
        self._socket = peer
        self._open = True
        self._wants_input = True
        self._resumed = trio.Event()
        self._writing: Cancellable | None = None
        self._input = bytearray()
        self._reserved_bytes = 0  # For the request at the start of the input.
        self._skip_bytes = 0  # What is yet to come of a request that was too large.
        self._output: deque[memoryview] = deque()
        self._calls: dict[int, tuple[Call, int]] = {}  # By serial number, each with its reserved bytes.
        self._serial = 0
        account.clients[self] = None
        self._reading = server.host.start_task(self._keep_reading)

    # Requests

    async def _keep_reading(self) -> None:
        while self._open:
            if self._wants_input:
                await trio.lowlevel.wait_readable(self._socket)
                self._server.host.run(self._read)
            else:
                await self._pause()

    async def _pause(self) -> None:
        """trio cannot wait for a hangup alone, and unread input hides it from a wait for reading."""
        self._resumed = trio.Event()
        with trio.move_on_after(HANGUP_CHECK_S):
            await self._resumed.wait()
        if self._open and not self._wants_input:
            poller = select.poll()
            poller.register(self._socket, select.POLLHUP)
            if poller.poll(0):
                self.drop()

    def _read(self) -> None:
        if not (self._open and self._wants_input):  # Another task ran first.
            return
        try:
            data = self._socket.recv(max(READ_BYTES, min(self._reserved_bytes - len(self._input), 1 << 20)))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.drop()
        skipped = min(self._skip_bytes, len(data))
        self._skip_bytes -= skipped
        self._input += data[skipped:]
        self._advance()

    def _advance(self) -> None:
        if not self._open:
            return
        self._wants_input = self.unread_bytes <= UNREAD_BYTES and self._examine_input()
        # A connection that is due need not pause: as a rule, it is served before it is read again.
        if self in self.account.queue.due and len(self._input) < READ_BYTES:
            self._wants_input = True
        if self._wants_input:
            self._resumed.set()

    def _examine_input(self) -> bool:
        """Queue the next request if it is whole. True if more input is needed, and there is room for it."""
        if len(self._input) < wire.PREFIX_BYTES:
            return True
        account, server = self.account, self._server
        frame_bytes = wire.PREFIX_BYTES + sum(wire.lengths(self._input))
        if frame_bytes > SMALL_REQUEST_BYTES and not self._reserved_bytes:
            if frame_bytes > server.broker.config.limits.message_size:
                if len(self._input) < wire.PREFIX_BYTES + _LEADING_ID_BYTES:
                    return True
                server.queue.add(account.queue, self)
                return False
            if account.request_bytes + frame_bytes > server.budget_bytes:
                account.short_of_room[self] = None
                return False
            self._reserved_bytes = frame_bytes
            account.request_bytes += frame_bytes
        if len(self._input) < frame_bytes:
            return True
        server.queue.add(account.queue, self)
        return False

    def serve(self) -> None:
        header_bytes, payload_bytes = wire.lengths(self._input)
        middle = wire.PREFIX_BYTES + header_bytes
        end = middle + payload_bytes
        if end > SMALL_REQUEST_BYTES and not self._reserved_bytes:
            self._refuse_oversize(end)
        else:
            with memoryview(self._input) as view:
                header, payload = bytes(view[wire.PREFIX_BYTES : middle]), bytes(view[middle:end])
            del self._input[:end]
            try:
                request = _decode(header)
            except (ValueError, RecursionError) as error:
                self._dismiss(f"that is not a request: {error}")
            else:
                self._begin(request, payload)
        self._advance()

    def _refuse_oversize(self, frame_bytes: int) -> None:
        limit = size.encode(self._server.broker.config.limits.message_size)
        cause = f"a message of {size.encode(frame_bytes)} is over the limit of {limit} (limits.message-size)"
        leading = _LEADING_ID.match(bytes(self._input[wire.PREFIX_BYTES :][:_LEADING_ID_BYTES]))
        if leading is None:
            self._dismiss(cause)
            return
        self._skip_bytes = max(frame_bytes - len(self._input), 0)
        del self._input[:frame_bytes]
        self.send(int(leading[1]), Reply(error=cause))

    def _begin(self, request: RequestHeader, payload: bytes) -> None:
        account, broker = self.account, self._server.broker
        self._serial += 1
        end = partial(self._end, self._serial, request.id)
        call = Call(account.userid, account.is_owner, payload, end, via=self)
        self._calls[self._serial] = call, self._reserved_bytes
        self._reserved_bytes = 0
        account.requests += 1
        most = OWNER_REQUESTS if account.is_owner else broker.config.limits.guest_requests
        if cause := self._server.refusal(account.userid):
            call.refuse(cause)
        elif account.requests > most:
            limit = "" if account.is_owner else " (limits.guest-requests)"
            call.refuse(f"you have {most} requests waiting for an answer already{limit}")
        elif not account.is_owner and len(request.body) > GUEST_BODY_BYTES:
            call.refuse(f"the limit on the arguments of a guest's request is {size.encode(GUEST_BODY_BYTES)}")
        else:
            broker.serve(call, request.topic[:256], bytes(request.body))

    # Replies

    def _end(self, serial: int, request_id: int, reply: Reply) -> None:
        _, reserved_bytes = self._calls.pop(serial)
        self.account.requests -= 1
        self.send(request_id, reply)
        self._release(reserved_bytes)

    def send(self, request_id: int, reply: Reply) -> None:
        try:
            header = _encode(ReplyHeader(request_id, reply.result, reply.error, reply.again))
        except (TypeError, ValueError, RecursionError) as error:
            header = _encode(ReplyHeader(request_id, error=f"the reply cannot be encoded: {error}"))
        if not self._open:
            return
        frame = wire.frame(header, reply.payload)
        self._output.append(memoryview(frame))
        self._count_unread(len(frame))
        if len(self._output) == 1:
            self._flush()
        if self._output:
            self._writing = self._writing or self._server.host.start_task(self._write_rest)
            self._shed_slow_readers()
            self._advance()

    async def _write_rest(self) -> None:
        while self._output:
            await trio.lowlevel.wait_writable(self._socket)
            self._flush()
            self._advance()
        self._writing = None

    def _flush(self) -> None:
        while self._output:
            try:
                sent = self._socket.send(self._output[0])
            except BlockingIOError:
                return
            except OSError:
                self.drop()
                return
            self._count_unread(-sent)
            if rest := self._output.popleft()[sent:]:
                self._output.appendleft(rest)

    def _count_unread(self, change_bytes: int) -> None:
        self.unread_bytes += change_bytes
        self.account.unread_bytes += change_bytes

    def _shed_slow_readers(self) -> None:
        """Those that are dropped can reconnect and ask again. One reply may be of any size."""
        while self.account.unread_bytes > self._server.budget_bytes:
            suspects = [client for client in self.account.clients if len(client._output) > (client is self)]
            if not suspects:
                return
            max(suspects, key=lambda client: client.unread_bytes).drop()

    # The end

    def _release(self, reserved_bytes: int) -> None:
        if reserved_bytes:
            self.account.request_bytes -= reserved_bytes
            waiting, self.account.short_of_room = self.account.short_of_room, {}
            for client in waiting:
                client._advance()

    def _dismiss(self, cause: str) -> None:
        self.send(wire.CLOSING_ID, Reply(error=cause))
        self.drop()

    def drop(self) -> None:
        if not self._open:
            return
        self._open = False
        account = self.account
        for task in filter(None, (self._reading, self._writing)):
            task.cancel()
        self._socket.close()
        del account.clients[self]
        account.queue.due.pop(self, None)
        account.short_of_room.pop(self, None)
        self._output.clear()
        self._count_unread(-self.unread_bytes)
        calls, self._calls = self._calls, {}
        account.requests -= len(calls)
        for call, _ in calls.values():
            call.abandon()
        self._release(self._reserved_bytes + sum(reserved_bytes for _, reserved_bytes in calls.values()))


def _refuse_connection(peer: socket.socket, cause: str) -> None:
    with peer, contextlib.suppress(OSError):
        peer.send(wire.frame(_encode(ReplyHeader(wire.CLOSING_ID, error=cause))))
