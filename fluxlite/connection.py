"""Finding an instance, and a blocking connection to its broker."""

import _socket  # The socket module costs several milliseconds more, for enums that we do not need.
import json
import os
import select
import sys
import time
from collections import deque

from fluxlite import addresses, restrictions, wire
from fluxlite.errors import Error
from fluxlite.formats import duration
from fluxlite.light_typing import Any, Self

RECONNECT_S = 60.0
_RETRY_S = 0.05


class Unreachable(Error):
    """No broker answers."""


def find_uri() -> str:
    """The instance that commands talk to: the environment's, else the system's, else the personal one."""
    if uri := addresses.uri_in_environment():
        return uri
    if os.path.isdir(addresses.SYSTEM_CONFIG):
        return addresses.SYSTEM_URI
    return addresses.personal_uri()


def is_personal() -> bool:
    """Whether `find_uri` falls back on the personal instance."""
    return not addresses.uri_in_environment() and not os.path.isdir(addresses.SYSTEM_CONFIG)


def start_personal() -> None:
    """Start the personal instance, unless it is running. Whoever really starts it says so."""
    import subprocess

    from fluxlite import interpreter

    starter = subprocess.run(
        [*interpreter.command(), "start", "--personal"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if starter.returncode != 0:
        cause = starter.stderr.strip().removeprefix("fluxlite start: ")
        raise Error(f"cannot start your personal instance: {cause}")
    sys.stderr.write(starter.stderr)


def _would_lift_restrictions(uri: str) -> bool:
    return bool(restrictions.lifted_by_restart(os.path.dirname(addresses.socket_path(uri))))


def reconnect_timeout_s() -> float:
    if text := os.environ.get("FLUXLITE_RECONNECT_TIMEOUT"):
        return duration.parse(text)
    return RECONNECT_S


def dial(uri: str) -> tuple[_socket.socket, int]:
    """Return a connected socket that does not block, and the broker's process id."""
    path = addresses.socket_path(uri)
    peer = _socket.socket(_socket.AF_UNIX)
    try:
        peer.connect(path)
    except OSError as error:
        peer.close()
        if isinstance(error, PermissionError):
            raise Error(f"permission denied: {uri} admits its owner alone") from None
        raise Unreachable(f"no instance answers at {uri}: {error.strerror or error}") from None
    pid, userid, _ = memoryview(peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    # Only root admits guests. Anyone else may be posing as our instance, to read what we submit.
    if userid not in (0, os.geteuid()):
        peer.close()
        raise Error(f"permission denied: {uri} belongs to user {userid}, and admits its owner alone")
    peer.setblocking(False)
    return peer, pid


class Reply:
    __slots__ = ("error", "id", "payload", "result")

    def __init__(self, header: dict[str, Any], payload: bytes) -> None:
        self.id: int = header["id"]
        self.result: Any = header.get("result")
        self.error: str | None = header.get("error")
        self.payload = payload

    def check(self) -> Self:
        if self.error is not None:
            raise Error(self.error)
        return self


class Connection:
    """If the broker goes away, it reconnects for a while and repeats what was not answered.

    When `send` or `receive` returns, either every request has been written or `fileno` is readable.
    So a caller that polls `fileno` and then receives never deadlocks with the broker.
    """

    def __init__(self, uri: str | None = None, *, reconnect_s: float | None = None) -> None:
        """Connect to `uri`, or else find the instance, and start it if it is the personal one."""
        self.uri = addresses.shortened(uri) if uri else find_uri()
        # Behind the link `local` is a broker that someone runs by hand, and may be a follower.
        self._starts_personal = uri is None and is_personal() and not self.uri.endswith("/local")
        self._reconnect_s = reconnect_timeout_s() if reconnect_s is None else reconnect_s
        self._last_id = 0
        self._unanswered: dict[int, bytes] = {}
        self._unsent: deque[memoryview] = deque()
        self._input = bytearray()  # The start of one reply.
        self._early: deque[Reply] = deque()  # Replies to other requests that came during a `call`.
        self._failing_since: float | None = None
        self._put_off_since: dict[int, float] = {}
        self._socket = self._first_socket()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(
        self, topic: str, body: object = None, payload: bytes = b"", timeout_s: float | None = None
    ) -> Any:
        """Send a request and return its result. Raises `Error` if refused, or `TimeoutError`."""
        return self.result_of(self._queue(topic, body, payload), timeout_s)

    def result_of(self, request: int, timeout_s: float | None = None) -> Any:
        """As `call`, for a request that has been sent."""
        deadline = _deadline(timeout_s)
        try:
            while (reply := self._next_reply(deadline)).id != request:
                self._early.append(reply)
        finally:
            self._unanswered.pop(request, None)
        return reply.check().result

    def instance_time(self) -> float:
        """The present by the instance's clock, with which this machine's may disagree."""
        try:
            return float(self.call("instance.time"))
        except Error:  # An enclosing instance may be of release 0.1, which went by the time of day.
            return time.time()

    def send(self, topic: str, body: object = None, payload: bytes = b"") -> int:
        """Send a request without waiting, and return the id that its reply will have."""
        request = self._queue(topic, body, payload)
        self._write(None)
        return request

    def receive(self, timeout_s: float | None = None) -> Reply:
        """The next reply. Nothing is read beyond it, so `fileno` can be polled for the one after.

        The exception is a reply that came during a `call`: it is kept here, and `fileno` does not show it.
        """
        return self._early.popleft() if self._early else self._next_reply(_deadline(timeout_s))

    def fileno(self) -> int:
        """It stays the same across reconnections, which poll and select bear, but epoll does not."""
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _queue(self, topic: str, body: object, payload: bytes) -> int:
        self._last_id += 1
        header = json.dumps({"id": self._last_id, "topic": topic, "body": body or {}}, ensure_ascii=False)
        try:
            frame = wire.frame(header.encode(errors="replace"), payload)
        except OverflowError:  # The broker refuses smaller ones, since it alone knows the limit.
            raise Error("a message of 4G or more is over the limit (limits.message-size)") from None
        self._unanswered[self._last_id] = frame
        self._unsent.append(memoryview(frame))
        return self._last_id

    def _write(self, deadline: float | None) -> None:
        """Write until all is written, or the broker has something to say."""
        while self._unsent:
            try:
                sent = self._socket.send(self._unsent[0], _socket.MSG_NOSIGNAL)
            except BlockingIOError:
                if self._poll(select.POLLIN | select.POLLOUT, deadline) != select.POLLOUT:
                    return
            except OSError:
                return  # Reading will find the broker's closing error, or that it has gone.
            else:
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)

    def _next_reply(self, deadline: float | None) -> Reply:
        while True:
            header, payload = self._read_frame(deadline)
            reply = Reply(header, payload)
            if reply.id == wire.CLOSING_ID:
                self._unanswered.clear()
                self._unsent.clear()
                raise Error(reply.error)
            if reply.id not in self._unanswered:  # Its `call` timed out.
                continue
            if header.get("again") and self._may_repeat(reply.id):
                time.sleep(_RETRY_S)
                self._unsent.append(memoryview(self._unanswered[reply.id]))
                continue
            del self._unanswered[reply.id]
            self._put_off_since.pop(reply.id, None)
            self._write(None)
            return reply

    def _may_repeat(self, request: int) -> bool:
        now = time.monotonic()
        return now - self._put_off_since.setdefault(request, now) < self._reconnect_s

    def _read_frame(self, deadline: float | None) -> tuple[dict[str, Any], bytes]:
        data = self._input
        while True:
            header_bytes, payload_bytes = wire.lengths(data) if len(data) >= wire.PREFIX_BYTES else (0, 0)
            middle = wire.PREFIX_BYTES + header_bytes
            missing = middle + payload_bytes - len(data)
            if not missing:
                break
            self._write(deadline)
            try:
                more = self._socket.recv(min(missing, 1 << 20))
            except BlockingIOError:
                self._poll(select.POLLIN, deadline)
                continue
            except ConnectionError:
                more = b""
            if more:
                data += more
            else:
                self._reconnect(deadline)
        self._input = bytearray()
        try:
            return json.loads(data[wire.PREFIX_BYTES : middle]), bytes(memoryview(data)[middle:])
        except ValueError:
            raise Error(f"what answers at {self.uri} is not a broker") from None

    def _poll(self, events: int, deadline: float | None) -> int:
        poller = select.poll()
        poller.register(self._socket, events)
        while True:
            left_s = 86400.0 if deadline is None else min(max(deadline - time.monotonic(), 0.0), 86400.0)
            if ready := poller.poll(left_s * 1000):
                return ready[0][1]
            _check(deadline)

    def _first_socket(self) -> _socket.socket:
        if self._starts_personal and _would_lift_restrictions(self.uri):
            start_personal()
        try:
            return dial(self.uri)[0]
        except Unreachable as error:
            # A job outlives its broker, and should not notice a restart.
            folder = os.path.dirname(addresses.socket_path(self.uri))
            if "FLUX_JOB_ID" in os.environ and os.path.isdir(folder) and not self._starts_personal:
                return self._redial(None, error)
            if not self._starts_personal:
                raise
        start_personal()
        return dial(self.uri)[0]

    def _reconnect(self, deadline: float | None) -> None:
        fresh = self._redial(deadline, Unreachable(f"lost the connection to {self.uri}"))
        os.dup2(fresh.fileno(), self._socket.fileno(), inheritable=False)
        fresh.close()
        self._input.clear()
        self._unsent = deque(memoryview(frame) for frame in self._unanswered.values())

    def _redial(self, deadline: float | None, failure: Unreachable) -> _socket.socket:
        if self._failing_since is None:  # It is kept across calls that time out.
            self._failing_since = time.monotonic()
        while time.monotonic() - self._failing_since < self._reconnect_s:
            if self._starts_personal:
                start_personal()
            else:
                time.sleep(_RETRY_S)
            try:
                peer = dial(self.uri)[0]
            except Unreachable:
                _check(deadline)
            else:
                self._failing_since = None
                return peer
        raise (
            Unreachable(f"{failure}; gave up after {self._reconnect_s:g} s") if self._reconnect_s else failure
        )


def _deadline(timeout_s: float | None) -> float | None:
    return None if timeout_s is None else time.monotonic() + timeout_s


def _check(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError("timed out")
