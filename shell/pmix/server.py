"""The helper: what libpmix asks of its host. Other threads only queue work for the main one."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import marshal
import os
import select
import time
from _queue import Empty, SimpleQueue
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fluxlite.errors import Error
from fluxlite.formats.text import printable
from fluxlite.light_typing import TYPE_CHECKING, Any
from fluxlite.shell.pmix import libpmix, listener, protocol, relay
from fluxlite.shell.pmix.libpmix import BOOL, DATA_ARRAY, PROC_RANK, STRING, UINT16, UINT32, Info, Reply

if TYPE_CHECKING:
    from fluxlite.shell.pmix.protocol import Setup, ToHelper, ToShell

SERVER_NAMESPACE = "fluxlite"
ASK_AGAIN_S = 2.0
MOST_MODEX_BYTES = 6 << 20  # Of one task. A report to job-exec has at most 8 MiB.


class Server:
    def __init__(self, setup: Setup, tell: Callable[[ToShell], None]) -> None:
        self._setup = setup
        self._tell = tell
        self._node_of = {rank: node for node, ranks in enumerate(setup["layout"]) for rank in ranks}
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._fences: deque[Reply] = deque()
        self._wanted: dict[int, list[Reply]] = {}  # By the rank, on another node, whose data it is.
        self._ask_again_at = 0.0
        self._askers: dict[int, set[int]] = {}  # By a rank of this node: the nodes that wait for its data.
        self._libpmix = libpmix.Libpmix(setup["library"], setup["namespace"])

    def start(self) -> tuple[str, int]:
        """Returns the address that libpmix listens on."""
        setup = self._setup
        os.makedirs(setup["tmpdir"], 0o700, exist_ok=True)
        self._libpmix.start(self, _server_infos(setup))
        self._libpmix.register(setup["layout"][setup["node"]], _job_infos(setup))
        uri = self._libpmix.uri(setup["layout"][setup["node"]][0])
        host, _, port = uri.partition(";tcp4://")[2].partition(":")
        if not host.startswith("127."):
            raise Error(f"libpmix does not listen on loopback, but on {uri!r}: see its pmix-mca-params.conf")
        return host, int(port)

    def run(self) -> None:
        while True:
            if time.monotonic() >= self._ask_again_at:
                for rank in self._wanted:
                    self._ask(rank)
            with suppress(Empty):
                if (work := self._work.get(timeout=ASK_AGAIN_S if self._wanted else None)) is None:
                    break
                work()
        self._libpmix.stop()

    # From other threads

    def stop(self) -> None:
        self._work.put(None)

    def receive(self, message: ToHelper) -> None:
        if message[0] == "exchanged":
            self._work.put(partial(self._finish_fence, message[1]))
        else:
            self._work.put(partial(self._take, *message[1:]))

    def refused(self, status: int) -> None:
        library, why = self._setup["library"], self._libpmix.describe(status)
        note = (
            f"{library} refused a task's PMIx connection ({why}): name the one of its MPI in -o pmix.library"
        )
        self._work.put(partial(self._tell, ("fail", note, 1)))

    def abort(self, rank: int | None, status: int, message: bytes) -> None:
        said = "" if message in (b"", b"N/A") else f": {printable(os.fsdecode(message[:200]))}"
        note = f"task {rank} called PMIx_Abort with status {status}{said}"
        self._work.put(partial(self._tell, ("fail", note, status & 0xFF or 1)))

    def log(self, text: bytes, done: Callable[[], object]) -> None:
        os.write(2, text)
        self._work.put(done)

    def fence(self, ranks: list[int | None], data: bytes, reply: Reply) -> None:
        self._work.put(partial(self._begin_fence, ranks, data, reply))

    def direct_modex(self, rank: int | None, reply: Reply) -> None:
        self._work.put(partial(self._fetch, rank, reply))

    # Fences

    def _begin_fence(self, ranks: list[int | None], data: bytes, reply: Reply) -> None:
        """A barrier takes all the job's nodes, so only a fence of all its tasks can use one."""
        given = self._node_of.keys() if ranks == [libpmix.RANK_WILDCARD] else set(ranks)
        if given <= set(self._setup["layout"][self._setup["node"]]):
            reply(libpmix.SUCCESS, data)
        elif given == self._node_of.keys():
            self._fences.append(reply)
            self._tell(("exchange", data))
        else:
            reply(libpmix.ERR_NOT_SUPPORTED, b"")

    def _finish_fence(self, values: list[bytes]) -> None:
        self._fences.popleft()(libpmix.SUCCESS, b"".join(values))

    # Direct modex. A request is repeated until it is answered, so neither need outlive a broker.
    # A request is a rank in four bytes. The answer adds a status in four more, and what that task has put.

    def _fetch(self, rank: int | None, reply: Reply) -> None:
        if rank is None or rank not in self._node_of:
            reply(libpmix.ERR_NOT_FOUND, b"")
        elif rank in self._wanted:
            self._wanted[rank].append(reply)
        else:
            self._wanted[rank] = [reply]
            self._ask(rank)

    def _ask(self, rank: int) -> None:
        self._ask_again_at = time.monotonic() + ASK_AGAIN_S
        self._tell(("peer", self._node_of[rank], rank.to_bytes(4)))

    def _take(self, node: int, message: bytes) -> None:
        rank = int.from_bytes(message[:4])
        if len(message) > 4:
            for reply in self._wanted.pop(rank, ()):
                reply(int.from_bytes(message[4:8], signed=True), message[8:])
        elif rank in self._askers:
            self._askers[rank].add(node)
        else:
            self._askers[rank] = {node}
            self._libpmix.request_modex(
                rank, lambda status, data: self._work.put(partial(self._answer, rank, status, data))
            )

    def _answer(self, rank: int, status: int, data: bytes) -> None:
        if len(data) > MOST_MODEX_BYTES:
            raise Error(f"task {rank} has put more than {MOST_MODEX_BYTES >> 20}M")
        for node in self._askers.pop(rank):
            self._tell(("peer", node, rank.to_bytes(4) + status.to_bytes(4, signed=True) + data))


def _server_infos(setup: Setup) -> list[Info]:
    return [
        ("pmix.srv.nspace", STRING, SERVER_NAMESPACE),
        ("pmix.srv.rank", PROC_RANK, 0),
        ("pmix.hname", STRING, setup["hosts"][setup["node"]]),
        ("pmix.srvr.tmpdir", STRING, setup["tmpdir"]),
        ("pmix.sys.tmpdir", STRING, setup["tmpdir"]),
        ("pmix.srvr.remote", BOOL, False),
        ("pmix.srvr.share", BOOL, True),  # Or each task would discover the machine's topology itself.
        ("pmix.usock.disable", BOOL, True),
    ]


def _job_infos(setup: Setup) -> list[Info]:
    layout, local = setup["layout"], setup["layout"][setup["node"]]
    size = sum(map(len, layout))
    lists = [",".join(map(str, ranks)) for ranks in layout]
    infos = [
        ("pmix.jobid", STRING, setup["namespace"]),
        *((f"pmix.{name}.size", UINT32, size) for name in ("univ", "job", "max", "app")),
        *((f"pmix.{name}.size", UINT32, len(local)) for name in ("local", "node")),
        ("pmix.job.napps", UINT32, 1),
        ("pmix.appnum", UINT32, 0),
        ("pmix.num.nodes", UINT32, len(layout)),
        # The one form that every version reads. PMIx_generate_regex may give one that is not a string.
        ("pmix.nmap", STRING, f"pmix[{','.join(setup['hosts'])}]"),
        ("pmix.pmap", STRING, f"pmix[{';'.join(lists)}]"),
        ("pmix.lpeers", STRING, lists[setup["node"]]),
        ("pmix.lldr", PROC_RANK, min(local)),
        ("pmix.tmpdir", STRING, setup["tmpdir"]),
        ("pmix.nsdir", STRING, setup["tmpdir"]),
        ("pmix.tdir.rmclean", BOOL, True),
    ]
    for node, ranks in enumerate(layout):
        for index, rank in enumerate(ranks):
            task = [
                ("pmix.rank", PROC_RANK, rank),
                ("pmix.lrank", UINT16, index),
                ("pmix.nrank", UINT16, index),
                ("pmix.nodeid", UINT32, node),
            ]
            infos.append(("pmix.pdata", DATA_ARRAY, task))
    return infos


def main() -> None:
    # It ends when the shell hangs up, and not at the SIGTERM that follows: libpmix has files to remove.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for name in [name for name in os.environ if name.startswith("PMIX_MCA_ptl")]:  # Such as an interface.
        del os.environ[name]
    os.environ.update(PMIX_MCA_gds="hash", PMIX_MCA_psec="native")  # As the tasks were told.
    shell = socket.socket(fileno=protocol.SHELL_FD)
    stream = open(protocol.SHELL_FD, "rb", closefd=False)  # noqa: SIM115

    def read() -> Any:
        with suppress(ConnectionError, EOFError):
            return marshal.loads(stream.read(int.from_bytes(stream.read(4))))
        return None

    def tell(message: ToShell) -> None:
        with suppress(ConnectionError):
            shell.sendall(protocol.frame(message))

    def follow_shell() -> None:
        while message := read():
            server.receive(message)
        server.stop()

    if not (setup := read()):
        return
    try:
        server = Server(setup, tell)
        address = server.start()
        start_new_thread(follow_shell, ())
        start_new_thread(_admit, (setup["namespace"], address, server.refused))
        server.run()
    except (Error, OSError) as error:
        tell(("fail", f"PMIx: {error}", 1))
        while read() is not None:  # The first task's connection stays open, lest it go on alone.
            pass
    os._exit(0)


def _admit(namespace: str, address: tuple[str, int], refused: Callable[[int], None]) -> None:
    port = socket.socket(fileno=protocol.LISTENER_FD)
    task: socket.socket | None = socket.socket(fileno=protocol.FIRST_TASK_FD)
    while True:
        if task is not None:
            relay.carry(task, address, refused)
        select.select([port], [], [])
        task = listener.accept_task(port, namespace)
