"""The seam between the overlay and a network: ZeroMQ in production, a virtual one in tests."""

from typing import Protocol


class Receiver(Protocol):
    def receive(self, rank: int, frame: bytes) -> None: ...

    def connection_changed(self, rank: int) -> None:
        """A connection was made or broken. This only saves time: heartbeats would find it out."""

    def leader_listens(self, listens: bool) -> None:
        """Whether the leader's machine holds a connection from this follower. A busy one's does."""

    def handshakes_pending(self, count: int) -> None:
        """On the leader: how many connections it has accepted that have yet to bring a frame."""


class Transport(Protocol):
    """Frames may be delayed, reordered, repeated and dropped, but not altered or forged."""

    def open(self, receiver: Receiver) -> None: ...

    def send(self, rank: int, frame: bytes) -> bool:
        """Never blocks. False if the frame is known to be lost."""

    def redial(self) -> None:
        """The leader has been silent: try a fresh connection."""

    def nonce(self) -> int:
        """A number below 2**64 that this rank has not drawn before, even before a crash."""

    def close(self) -> None: ...
