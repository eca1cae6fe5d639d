"""The port that a job's tasks are told of. The shell takes its first connection, and the helper the rest."""

import _socket as socket
from contextlib import suppress

GREETING_BYTES = 4096


def listen() -> socket.socket:
    """A connection to it is ready to accept only when it has sent something, for `accept_task` to look at."""
    listener = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 60)
    listener.bind(("127.0.0.1", 0))
    listener.listen(socket.SOMAXCONN)
    return listener


def accept_task(listener: socket.socket, namespace: str) -> socket.socket | None:
    """Anyone on the node can connect, but a PMIx client of this job begins by naming the job."""
    try:
        connection = socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    except (BlockingIOError, ConnectionError):
        return None
    with suppress(OSError):
        if namespace.encode() in connection.recv(GREETING_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT):
            return connection
    connection.close()
    return None
