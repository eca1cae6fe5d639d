"""PMIx, for Open MPI: the shell's side of the server that shell/pmix/ describes."""

import _socket
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fluxlite import errors
from fluxlite.errors import Error
from fluxlite.shell import mpirun
from fluxlite.shell.plugin_api import ShellJob
from fluxlite.shell.pmix import listener, protocol, search
from fluxlite.shell.protocol import receive, transmit
from fluxlite.shelltap import Handle, Job, Plugin, Task, on

if TYPE_CHECKING:
    from fluxlite.shell.pmix.protocol import Setup, ToHelper

# Each generation of clients looks for its own name.
URI_VARIABLES = tuple(f"PMIX_SERVER_URI{version}" for version in ("2", "21", "3", "4", "41"))
SECRET_BYTES = 16
MOST_EARLY_BYTES = 1 << 20  # Of other nodes' requests, which they repeat, while there is no helper.


class Pmix(Plugin):
    def __init__(self) -> None:
        self._sockets: list[_socket.socket] = []
        self._watches: list[Handle] = []
        self._helper: socket.socket | None = None
        self._writing: Handle | None = None
        self._unsent = bytearray()
        self._received = bytearray()

    @on("shell.init")
    def listen(self, job: ShellJob) -> None:
        self._job = job
        if "pmix" in job.options.get("pmi", ()) and self._find_library() is None:
            return
        secret = os.urandom(SECRET_BYTES).hex().encode()
        if job.nnodes == 1:
            self._hosts = _node_names([job.context.site.host])
            self._name_job([secret])
        else:
            self._hosts = _node_names(job.hosts)
            job.exchange(secret if job.node == 0 else b"", self._name_job, from_all=False)
        try:
            self._listener = listener.listen()
        except OSError as error:  # As where loopback is down, which must not stop jobs that need no PMIx.
            if "pmix" in job.options.get("pmi", ()):
                job.fail(f"PMIx: cannot listen on loopback: {error.strerror}")
            port = 0  # Open MPI fails if it cannot reach its server, but runs alone if it is told of none.
        else:
            port = self._listener.getsockname()[1]
            self._sockets.append(self._listener)
            job.receive(self._pass_on)
        uri = f"fluxlite.0;tcp4://127.0.0.1:{port}"
        job.environment.update(
            dict.fromkeys(URI_VARIABLES, uri) | {mpirun.LAUNCH_VARIABLE: mpirun.UNDER_PMIX},
            PMIX_HOSTNAME=self._hosts[job.node],
            PMIX_GDS_MODULE="hash",
            PMIX_SECURITY_MODE="native",
            # MPICH 5 aborts if it is offered both protocols and not told which to use.
            MPIR_CVAR_PMI_VERSION="x" if job.options.get("pmi") == ("pmix",) else "1",
        )
        if job.nnodes > 1 and job.hosts.count(job.hosts[job.node]) > 1:
            # Open MPI 4 names its shared memory by host and local rank, which two brokers of one host share.
            job.environment.setdefault(mpirun.SHARED_MEMORY_VARIABLE, job.tmpdir)

    def _name_job(self, secrets: list[bytes]) -> None:
        """Any user can connect to a port on loopback, and libpmix believes the uid that a client claims.

        So the job's name is what admits a task, both to our port and to libpmix's own.
        """
        secret = secrets[0].decode() or os.urandom(SECRET_BYTES).hex()  # The first shell may be of 0.1.
        self._namespace = self._job.environment["PMIX_NAMESPACE"] = f"fluxlite.{self._job.id}.{secret}"

    @on("shell.post-init")
    def await_tasks(self, job: Job) -> None:
        if self._sockets:
            self._watches.append(job.watch(self._listener.fileno(), self._accept))

    @on("task.init")
    def set_rank(self, task: Task) -> None:
        task.environment["PMIX_RANK"] = str(task.rank)

    @on("shell.finish")
    def close(self, job: Job) -> None:
        for watch in filter(None, (*self._watches, self._writing)):
            watch.cancel()
        for each in self._sockets:
            each.close()
        self._helper = self._writing = None

    def _find_library(self) -> str | None:
        try:
            return search.find(self._job.options.get("pmix.library"), self._job.environment, self._job.pids)
        except Error as error:
            self._job.fail(f"the job needs PMIx, but {error}")
            return None

    def _accept(self) -> None:
        job = self._job
        if (task := listener.accept_task(self._listener, self._namespace)) is None:
            return
        self._sockets.append(task)  # If the job is failed, the task waits here until it is ended.
        self._watches.pop().cancel()
        if "pmix" not in job.options.get("pmi", ("pmix",)):
            job.fail(
                "the job needs PMIx, as Open MPI does: add pmix to -o pmi, or leave that option out. "
                "If each task is meant to be a world of its own, give -o pmi=singleton"
            )
        elif (library := self._find_library()) is not None:
            self._start_helper(library, task)

    def _start_helper(self, library: str, task: _socket.socket) -> None:
        job = self._job
        # It has the job's variables, for libpmix, but PYTHONPATH and the like are not meant for it.
        path = [*sys.path, os.path.dirname(os.path.dirname(errors.__file__))]  # -S skips editable installs.
        code = f"import sys; sys.path[:] = {path!a}; from fluxlite.shell.pmix import server; server.main()"
        ours, theirs = socket.socketpair()
        self._sockets += ours, (for_writing := ours.dup())  # A descriptor has one watch.
        with theirs:
            fds = theirs.fileno(), self._listener.fileno(), task.fileno()
            job.spawn([sys.executable, "-IS", "-X", "utf8", "-c", code], fds=fds, exited=self._helper_exited)
        task.close()
        ours.setblocking(False)
        self._watches.append(job.watch(ours.fileno(), lambda: self._read(ours)))
        self._helper = for_writing
        setup: Setup = {
            "library": library,
            "namespace": self._namespace,
            "hosts": self._hosts,
            "layout": list(map(list, job.layout)),
            "node": job.node,
            "tmpdir": f"{job.tmpdir}/pmix",
        }
        self._unsent[:0] = protocol.frame(setup)
        self._flush()

    def _helper_exited(self, exit_code: int) -> None:
        self._job.fail(f"the job's PMIx server exited with {exit_code}")

    def _read(self, helper: socket.socket) -> None:
        if not (data := receive(helper)):
            self._watches.pop().cancel()
        self._received += data
        while message := protocol.take(self._received):
            if message[0] == "exchange":
                self._job.exchange(message[1], lambda values: self._tell(("exchanged", values)))
            elif message[0] == "peer":
                self._job.send(*message[1:])
            else:
                self._job.fail(message[1], exit_code=message[2])

    def _pass_on(self, node: int, data: bytes) -> None:
        if self._helper is not None or len(self._unsent) < MOST_EARLY_BYTES:
            self._tell(("peer", node, data))

    def _tell(self, message: "ToHelper") -> None:
        self._unsent += protocol.frame(message)
        self._flush()

    def _flush(self) -> None:
        if self._helper is None:
            return
        transmit(self._helper, self._unsent)
        if self._unsent and self._writing is None:
            self._writing = self._job.watch(self._helper.fileno(), self._flush, write=True)
        elif not self._unsent and self._writing is not None:
            self._writing.cancel()
            self._writing = None


def _node_names(hosts: Sequence[str]) -> list[str]:
    """PMIx tells nodes apart by their names without the domain, and a host may have several brokers."""
    names, seen = [], Counter[str]()
    for host in hosts:
        name = host.partition(".")[0]
        names.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names
