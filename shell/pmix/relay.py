"""Carrying tasks' connections from the port that they were told of to the one that libpmix has opened."""

import _socket as socket
import select
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import closing, suppress

CHUNK_BYTES = 1 << 16
ERR_UNREACH = -25


def carry(task: socket.socket, server: tuple[str, int], refused: Callable[[int], None]) -> None:
    """In a thread of its own. `refused` gets libpmix's status if it does not admit the task."""
    start_new_thread(_carry, (task, server, refused))


def _carry(task: socket.socket, address: tuple[str, int], refused: Callable[[int], None]) -> None:
    try:
        server = socket.socket()
        server.connect(address)
    except OSError:
        refused(ERR_UNREACH)
        return
    ready, admitted = select.poll(), False
    for each in task, server:
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ready.register(each, select.POLLIN)
    with closing(task), closing(server), suppress(ConnectionError):
        while True:
            for fd, _ in ready.poll():
                source, sink = (task, server) if fd == task.fileno() else (server, task)
                if source is server and not admitted:
                    admitted = True
                    if status := _verdict(server):
                        refused(status)
                        task.recv(1)  # Told of it, Open MPI might go on alone. So it waits to be ended.
                        return
                if not (data := source.recv(CHUNK_BYTES)):
                    return
                sink.sendall(data)


def _verdict(server: socket.socket) -> int:
    """A server's first word is a status."""
    with suppress(ConnectionError):
        if word := server.recv(4, socket.MSG_PEEK | socket.MSG_WAITALL):
            return int.from_bytes(word, signed=True)
    return ERR_UNREACH
