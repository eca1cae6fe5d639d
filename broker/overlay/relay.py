"""Clients' requests that another broker must serve. A request lives no longer than its session."""

from collections.abc import Callable
from functools import partial

import msgspec

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.module_context import Host
from fluxlite.messages import Remote


class Ask(Remote, tag="Ask"):
    overlay_name = "fluxlite.broker.overlay.relay.Ask"

    serial: int
    userid: int
    topic: str
    body: bytes
    payload: bytes


class Answer(Remote, tag="Answer"):
    overlay_name = "fluxlite.broker.overlay.relay.Answer"

    serial: int
    result: bytes  # JSON, which the other end passes on unread.
    error: str | None
    again: bool
    payload: bytes


class Abandon(Remote, tag="Abandon"):
    overlay_name = "fluxlite.broker.overlay.relay.Abandon"

    serial: int


def unreachable(host: Host, rank: int) -> Reply:
    who = f"rank {rank}" if rank else "the leader"
    return Reply(error=f"there is no link to {who} ({host.place.hosts[rank]})", again=True)


class Relay:
    """The requests in flight, in both directions, in one session."""

    def __init__(self, host: Host, rank: int, send: Callable[[Remote], None]) -> None:
        self._host = host
        self._rank = rank
        self._send = send
        self._serial = 0
        self._asked: dict[int, Call] = {}
        self._serving: dict[int, Call] = {}

    def ask(self, call: Call, topic: str, body: bytes) -> None:
        self._serial += 1
        self._asked[self._serial] = call
        call.host = call.host or self._host
        call.on_abandon = partial(self._abandon, self._serial)
        self._send(Ask(self._serial, call.userid, topic, bytes(body), call.payload))

    def take(self, message: Ask | Answer | Abandon) -> None:
        if isinstance(message, Ask):
            is_owner = message.userid == self._host.place.owner
            answer = partial(self._answer, message.serial)
            served = Call(message.userid, is_owner, message.payload, answer, via=self)
            self._serving[message.serial] = served
            self._host.serve(served, message.topic, message.body)
        elif isinstance(message, Answer):
            if call := self._asked.pop(message.serial, None):
                result = None if message.result == b"null" else msgspec.Raw(message.result)
                call.deliver(Reply(result, message.error, message.again, message.payload))
        elif call := self._serving.pop(message.serial, None):
            call.abandon()

    def close(self) -> None:
        """Clients will repeat their requests in the next session."""
        asked, self._asked = self._asked, {}
        serving, self._serving = self._serving, {}
        for call in serving.values():
            call.abandon()
        for call in asked.values():
            call.deliver(unreachable(self._host, self._rank))

    def _abandon(self, serial: int) -> None:
        if self._asked.pop(serial, None):
            self._send(Abandon(serial))

    def _answer(self, serial: int, reply: Reply) -> None:
        if self._serving.pop(serial, None):
            try:
                result = msgspec.json.encode(reply.result)
            except (TypeError, ValueError, RecursionError) as error:
                result, reply = b"null", Reply(error=f"the reply cannot be encoded: {error}")
            cause = reply.error and reply.error.encode(errors="backslashreplace").decode()
            self._send(Answer(serial, result, cause, reply.again, reply.payload))
