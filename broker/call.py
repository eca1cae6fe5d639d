"""A client's request, from its arrival to its one reply.

There are no streams. A client that follows something asks for what comes after the point it has
reached, and the reply waits until there is some. So a slow client is never buffered for, and one
that reconnects goes on with no gap and no repeat.
"""

from collections.abc import Callable, Hashable
from typing import Protocol

import msgspec

from fluxlite.errors import Error


class Reply(msgspec.Struct, omit_defaults=True):
    result: object = None
    error: str | None = None
    again: bool = False  # The error is passing: the client should repeat the request.
    payload: bytes = b""


class Responder(Protocol):
    """The `Host` of the module that owes a reply."""

    calls: dict["Call", None]

    def reply(self, call: "Call", reply: Reply) -> None: ...
    def run(self, callback: Callable[..., object], *args: object) -> None: ...


class Call:
    """`userid` comes from the kernel, never from the message. `via` stands for its connection."""

    __slots__ = (
        "_deliver",
        "answered",
        "host",
        "is_owner",
        "on_abandon",
        "payload",
        "reads",
        "userid",
        "via",
    )

    def __init__(
        self,
        userid: int,
        is_owner: bool,
        payload: bytes,
        deliver: Callable[[Reply], None],
        via: Hashable = None,
    ) -> None:
        self.via = via
        self.userid = userid
        self.is_owner = is_owner
        self.payload = payload
        self.on_abandon: Callable[[], object] | None = None  # Called if the client goes away first.
        self.host: Responder | None = None  # Whoever owes the reply.
        self.reads = False
        self.answered = False  # The reply may still wait for its commit.
        self._deliver: Callable[[Reply], None] | None = deliver

    def reply(self, result: object = None, payload: bytes = b"") -> None:
        """Answer, once all that led here is committed. `result` is anything that msgspec encodes."""
        self.answer(Reply(result, payload=payload))

    def refuse(self, cause: str) -> None:
        self.answer(Reply(error=cause))

    def answer(self, reply: Reply) -> None:
        self.answered = True
        if self.host is None:
            self.deliver(reply)
        else:
            self.host.reply(self, reply)

    def require_user(self, userid: int, what: str) -> None:
        """Admit the instance's owner and the user to whom `what` belongs."""
        if not self.is_owner and self.userid != userid:
            raise Error(f"permission denied: {what} belongs to another user")

    def deliver(self, reply: Reply) -> None:
        """Send the reply now. Only the first one counts."""
        deliver, self._deliver = self._deliver, None
        self.on_abandon = None  # It mostly refers to the call, and the cycle would keep the payload.
        if self.host is not None:
            self.host.calls.pop(self, None)
        if deliver is not None:
            deliver(reply)

    def abandon(self) -> None:
        """The client has gone."""
        on_abandon, self.on_abandon, self._deliver = self.on_abandon, None, None
        if self.host is not None:
            self.host.calls.pop(self, None)
            if on_abandon is not None:
                self.host.run(on_abandon)
