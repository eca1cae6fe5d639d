"""What stands behind the `Job` and the `Task` of `fluxlite.shelltap`, whose docstrings are the contract."""

import fcntl
import itertools
import math
import os
import select
import signal
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fluxlite import shelltap
from fluxlite.errors import Error
from fluxlite.formats import document, exit_code, jobid
from fluxlite.messages.exec import Tasks
from fluxlite.messages.peers import Delivered
from fluxlite.shell import mpirun, processes
from fluxlite.shell.context import Context
from fluxlite.shell.environment import Environment
from fluxlite.shell.exchanges import Exchanges
from fluxlite.shell.hooks import Failure, Hooks, Loaded
from fluxlite.shell.launch import launch
from fluxlite.shell.output import SHELL, Outputs
from fluxlite.shell.plan import NodePlan, share_variables
from fluxlite.shell.process_tree import ProcessTree
from fluxlite.shell.protocol import Begin
from fluxlite.shell.seams import CannotStart
from fluxlite.shell.task_run import TaskRun

if TYPE_CHECKING:
    from fluxlite.formats.resource_set import ResourceSet

HELPER = -1  # In place of a rank, for a helper that keeps its job running.

_numbers = itertools.count()


class Handle:
    """Also a `Hold`. It is in `open` until it has been undone."""

    def __init__(self, open: dict["Handle", Loaded], owner: Loaded, undo: Callable[[], object]) -> None:
        open[self] = owner
        self._open = open
        self._undo = undo

    def cancel(self) -> None:
        if self._open.pop(self, None) is not None:
            self._undo()

    finish = cancel


class Helper:
    def __init__(self, pid: int, tree: ProcessTree) -> None:
        self.pid = pid
        self._tree = tree

    def signal(self, number: int) -> None:
        if self.pid in self._tree.helpers:
            processes.send(-self.pid, number)

    def keep_job_running(self) -> None:
        """From now on it counts as a task: it gets the job's signals, and has a part in its status."""
        if self._tree.helpers.pop(self.pid, None) is not None:
            self._tree.leaders[self.pid] = HELPER


class ShellJob:
    """Built-in plugins also use `context`, `sizes`, `resources`, `pids`, `callback`, `send` and `receive`.

    The rest that `Job` lacks is for `RealTasks`.
    """

    hooks: Hooks

    def __init__(
        self,
        context: Context,
        begin: Begin,
        work: Tasks,
        here: NodePlan,
        tmpdir: str,
        tree: ProcessTree,
        output: Outputs,
        run: TaskRun,
    ) -> None:
        self.context = context
        self.id = begin.key.job
        self.f58 = jobid.f58(self.id, here.plan.ascii_ids)
        self.attempt = begin.key.attempt
        self.options = here.plan.visible_options
        self.tmpdir = tmpdir
        self.cores = begin.cpus
        self.gpus = begin.gpus
        self.shared_gpus: list[str] = []  # The GPU of each slot, if those have shares.
        if begin.share and begin.share.gpu_shares and (share := here.plan.needs.get("gpu_share")):
            held = zip(begin.gpus, begin.share.gpu_shares, strict=True)
            self.shared_gpus = [gpu for gpu, each in held for _ in range(each // round(share * 1000))]
        self.sizes = here.sizes
        variables: dict[str, str | None] = {
            "FLUX_JOB_ID": self.f58,
            "FLUX_JOB_ID_PATH": f"{context.site.job_path}/{self.f58}",
            "FLUX_JOB_ATTEMPT": str(self.attempt),
            "FLUX_JOB_TMPDIR": tmpdir,
            **here.variables,
            **context.variables,
        }
        if self.shared_gpus and here.slots == 1:  # One task has all the slots, as a nested broker does.
            assert begin.share is not None
            variables["FLUXLITE_GPU_SHARE"] = None
            variables |= share_variables(min(begin.share.gpu_shares) / 1000)
        if mpirun.HOSTS_VARIABLE not in here.plan.environment.variables:
            variables[mpirun.HOSTS_VARIABLE] = context.scratch.host_file(here.ncores)
        if work.cc is not None:
            variables["FLUX_JOB_CC"] = work.cc
        if work.sweep:
            variables["FLUX_JOB_SWEEP"] = jobid.f58(work.sweep, here.plan.ascii_ids)
        self.environment = Environment(here.plan.environment, variables)
        self.script: ShellTask | None = None  # The task, if it is a batch script with no `start` above it.
        self.has_broker = False  # One of its own, among its processes on this node.
        self.exchanges: Exchanges | None = None  # Made when one is needed.
        self.handles: dict[Handle, Loaded] = {}
        self.holds: dict[Handle, Loaded] = {}
        self.arrived = self.finished = False  # At the first barrier, and at `shell.finish`.
        self._work = work
        self._here = here
        self._tree = tree
        self._output = output
        self._run = run
        self._receivers: dict[str, Callable[..., object]] = {}

    # What it is

    @property
    def name(self) -> str:
        return self._here.plan.name

    @property
    def pids(self) -> list[int]:
        """Of the tasks that have not been reaped, so that none can be another's."""
        return list(self._tree.leaders)

    @property
    def jobspec(self) -> dict[str, Any]:
        return document.assemble(self._work.jobspec, self._work.environment, self._work.cc)

    @property
    def cwd(self) -> str:
        return os.fsdecode(self._here.plan.cwd)

    @property
    def size(self) -> int:
        return self._here.settings.size

    @property
    def nnodes(self) -> int:
        return len(self._here.layout)

    @property
    def node(self) -> int:
        return self._here.node

    @cached_property
    def hosts(self) -> Sequence[str]:
        from fluxlite.formats import hostlist

        return hostlist.decode(self.resources.nodelist)

    @cached_property
    def resources(self) -> "ResourceSet":
        from fluxlite.formats.resource_set import ResourceSet

        return ResourceSet.decode(self._work.resources)

    @property
    def layout(self) -> Sequence[Sequence[int]]:
        return self._here.layout

    @property
    def ranks(self) -> Sequence[int]:
        return self._here.ranks

    @property
    def slots(self) -> int:
        return self._here.slots

    @property
    def memory(self) -> int:
        return self._here.memory

    # What a plugin can do

    def fail(
        self, note: str, *, type: str = "exec", exit_code: int | None = None, kill: bool = False
    ) -> None:
        if not (0 < len(type) <= 64 and type.isascii() and type.replace("-", "_").isidentifier()):
            raise ValueError(f"the type of an exception is one word, not {type!r}")
        if exit_code is not None and not (isinstance(exit_code, int) and 1 <= exit_code <= 255):
            raise ValueError(f"an exit code is from 1 to 255, not {exit_code!r}")
        self.hooks.fail(Failure(str(note), type, exit_code, kill))

    def log(self, text: str) -> None:
        self._output.notice(text, self._caller().name)

    def exchange(self, value: bytes, done: Callable[[list[bytes]], object], *, from_all: bool = True) -> None:
        caller = self._caller()
        if not isinstance(value, bytes):
            raise TypeError(f"exchange takes bytes, not {type(value).__name__}")
        if self.finished:
            raise Error("it is too late for an exchange: the other nodes may have finished")
        if self.exchanges is None:
            self.exchanges = Exchanges(self.nnodes, before_first=not self.arrived)
        self.exchanges.add(caller.name, value, partial(self.hooks.call, caller, done), from_all)
        self._run.arrive_soon()

    def hold(self) -> Handle:
        if self.arrived or self.finished:
            raise Error("it is too late to hold the tasks: do that in shell.init")
        return Handle(self.holds, self._caller(), self._run.arrive_soon)

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> Handle:
        if not 0 <= delay_s < math.inf:
            raise ValueError(f"cannot wait for {delay_s} seconds")
        loop, caller, name = self.context.loop, self._caller(), f"plugin {next(_numbers)}"

        def due() -> None:
            handle.cancel()
            self.hooks.call(caller, callback, *args)

        loop.set_timer(name, delay_s, due)
        handle = Handle(self.handles, caller, partial(loop.cancel, name))
        return handle

    def watch(self, fd: int, callback: Callable[[], object], *, write: bool = False) -> Handle:
        loop, caller = self.context.loop, self._caller()
        if not isinstance(fd, int):
            raise TypeError(f"watch takes the number of a descriptor, not {type(fd).__name__}")
        if loop.is_watching(fd):
            raise Error(f"descriptor {fd} is being watched already")

        def closed() -> None:
            raise Error(f"descriptor {fd} was closed before its watch was cancelled")

        def ready(events: int) -> None:
            self.hooks.call(caller, closed if events & select.POLLNVAL else callback)

        loop.watch(fd, select.POLLOUT if write else select.POLLIN, ready)
        return Handle(self.handles, caller, partial(loop.unwatch, fd))

    def spawn(
        self, argv: Sequence[str], *, fds: Sequence[int] = (), exited: Callable[[int], object] | None = None
    ) -> Helper:
        caller, environment, words = self._caller(), self.environment, encode_command(argv)
        if self.finished:
            raise Error("it is too late for a helper: the job's processes are being ended")
        self.context.bind([cpu for core in self.cores for cpu in core])
        given = [os.open(os.devnull, os.O_RDONLY)]
        try:
            read_fd, write_fd = os.pipe()
            self._output.read_from(read_fd, SHELL, "stderr")
            given += write_fd, os.dup(write_fd)
            for fd in fds:
                given.append(_copy_above(fd, len(given)))
            envp = environment.submitted.envp(environment.changes)
            pid = launch(words, environment.search_path(), envp, tuple(given), self._here.plan.limits)
        except CannotStart as error:
            raise Error(str(error)) from None
        finally:
            for fd in given:
                os.close(fd)

        def tell(status: int) -> None:
            if exited is not None and not self.finished:
                self.hooks.call(caller, exited, exit_code.of_status(status))

        self._tree.helpers[pid] = tell
        return Helper(pid, self._tree)

    def callback(self, method: Callable[..., object]) -> Callable[..., object]:
        """Wrap a plugin's method, for something other than a handle to call."""
        return partial(self.hooks.call, self._caller(), method)

    def send(self, node: int, data: bytes) -> None:
        """To this plugin on another node, once the tasks have started. A broker's restart may lose it."""
        self._run.send(node, self._caller().name, data)

    def receive(self, callback: Callable[[int, bytes], object]) -> None:
        """Call back with each node that sends, and its data."""
        self._receivers[self._caller().name] = self.callback(callback)

    # For the shell

    def deliver(self, message: Delivered) -> None:
        if (receiver := self._receivers.get(message.plugin)) is not None:
            receiver(message.from_node, message.data)

    def cancel_handles(self, owner: Loaded | None = None) -> None:
        for handle, its_owner in list(self.handles.items()):
            if owner in (None, its_owner):
                handle.cancel()

    def finish(self) -> None:
        self.finished = True
        self.hooks.emit("shell.finish", self)
        for pid in self._tree.helpers:
            processes.send(-pid, signal.SIGTERM)

    def _caller(self) -> Loaded:
        if self.hooks.current is None:
            raise Error("a job can be used only in a plugin's callback, and not in another thread")
        return self.hooks.current


class ShellTask:
    __slots__ = (
        "argv",
        "cpus",
        "environment",
        "exit_code",
        "fds",
        "index",
        "job",
        "pid",
        "rank",
        "stdin",
        "terminal",
    )

    def __init__(self, job: ShellJob, rank: int, index: int, argv: list[str]) -> None:
        self.job = job
        self.rank = rank
        self.index = index
        self.argv = argv
        changes = job.environment.changes | {"FLUX_TASK_RANK": str(rank), "FLUX_TASK_LOCAL_ID": str(index)}
        self.environment = Environment(job.environment.submitted, changes)
        self.cpus: set[int] = set()
        self.pid: int | None = None
        self.exit_code: int | None = None
        # The descriptors that have been handed over. Each is the shell's to close.
        self.fds: list[int] = []
        self.stdin: int | None = None
        self.terminal: tuple[int, int] | None = None

    def pass_fd(self, fd: int) -> int:
        self._check_unstarted()
        number = 3 + len(self.fds)
        self.fds.append(_copy_above(fd, number))
        os.close(fd)
        return number

    def set_stdin(self, fd: int) -> None:
        self._check_unstarted()
        os.set_inheritable(fd, False)
        if self.stdin is not None:
            os.close(self.stdin)
        self.stdin = fd

    def set_terminal(self, master: int, slave: int) -> None:
        self._check_unstarted()
        if self.terminal is not None:
            raise Error("the task has a terminal already")
        os.ttyname(slave)  # Raises now, in the plugin, if it is none.
        self.terminal = master, slave

    def close_fds(self) -> None:
        for fd in (*self.fds, *(self.terminal or ()), *(() if self.stdin is None else (self.stdin,))):
            os.close(fd)
        self.fds, self.stdin, self.terminal = [], None, None

    def _check_unstarted(self) -> None:
        if self.pid is not None:
            raise Error("the task has started: give it descriptors in task.init")


def encode_command(argv: Sequence[str]) -> tuple[bytes, ...]:
    words = () if isinstance(argv, str | bytes) else tuple(map(os.fsencode, argv))
    if not words or any(b"\0" in word for word in words):
        raise ValueError("a command is a list of one or more words, with no NUL")
    return words


def _copy_above(fd: int, number: int) -> int:
    """A spawn fills 0, 1, 2... in turn, and would overwrite a lower one before its turn came."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, number + 1)


if TYPE_CHECKING:  # So that mypy holds these classes to the public ones.
    _implemented: tuple[type[shelltap.Job], type[shelltap.Task]] = ShellJob, ShellTask
