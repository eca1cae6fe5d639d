"""One broker, with its socket, its own services and its modules, in this process and under trio."""

import contextlib
import gc
import importlib
import os
import resource
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from fluxlite import addresses, connection
from fluxlite.broker import loader, settings
from fluxlite.broker.backup import Backup
from fluxlite.broker.core import Broker, Factory
from fluxlite.broker.identity import Identity
from fluxlite.broker.journal import Journal
from fluxlite.broker.metrics import MetricsService
from fluxlite.broker.remote_exec import RemoteExec
from fluxlite.broker.server import Server
from fluxlite.broker.startup_shutdown import Follower, Leader, Readiness
from fluxlite.broker.trio_runtime import TrioRuntime, open_runtime
from fluxlite.errors import Error
from fluxlite.formats import hostlist
from fluxlite.instance import folders, journal_checks
from fluxlite.instance.assembly import assemble
from fluxlite.instance.plan import Plan, Position
from fluxlite.instance.rundir_repair import RundirRepair
from fluxlite.messages.jobs import Census
from fluxlite.plugins import MODULES
from fluxlite.version import VERSION

MOST_FILES = 1 << 16
# Jobs are long-lived and hold no cycles, so the default thresholds would scan a million of them in vain.
# The first two multiply to the most objects that a partial collection scans in one pause.
GC_THRESHOLDS = 20_000, 4, 500

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STORED = (settings.STORED, loader.STORED)


def run(
    plan: Plan,
    position: Position,
    rundir: str,
    *,
    lasting: bool,
    on_ready: Callable[["BrokerProcess"], object],
) -> None:
    """Be a broker until it exits. `lasting` is false if it lives for one program."""

    async def serve() -> BrokerProcess:
        async with open_runtime() as runtime:
            process = BrokerProcess(plan, position, rundir, runtime, lasting=lasting)
            await runtime.nursery.start(process.exit_on_signal)
            on_ready(process)
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)
            gc.enable()
            await runtime.take_turns(process.broker)
            process.stop_modules()  # First, so that none takes the cancelling of its tasks for their end.
        return process

    trio.run(serve).close()


def import_modules(position: Position) -> dict[str, Factory]:
    """Import what every rank loads, which forked brokers then share. Returns those that cannot be removed."""
    fixed: dict[str, Factory] = {"exec": RemoteExec}
    if position.membership is not None:
        from fluxlite.broker.overlay.module import Overlay  # 2 ms, which a lone broker is spared.

        fixed["overlay"] = partial(Overlay, membership=position.membership)
    for name in "resource", "job-exec":
        loader.import_class(MODULES[name])
    for seam in "resource.system", "resource.driver", "job_exec.shells":
        importlib.import_module(f"fluxlite.plugins.{seam}")
    return fixed


class BrokerProcess:
    """If the constructor returns, the broker is listening."""

    def __init__(
        self, plan: Plan, position: Position, rundir: str, runtime: TrioRuntime, *, lasting: bool
    ) -> None:
        self._plan = plan
        self._rundir = rundir
        self._runtime = runtime
        self._lasting = lasting
        self._keep_jobs = True
        self._is_final = False  # Nobody should wait for this broker to return.
        self.notices: list[str] = []
        if plan.statedir is not None and not folders.Locks(plan.statedir).claim(position.rank):
            raise Error(f"a broker is running on {plan.statedir} already")
        self._uri = addresses.uri_of(rundir, position.rank)  # Of the socket that it makes itself.
        place = _identity(plan, position, rundir)
        has_run_here = os.path.isdir(place.rundir)
        self._prepare_process(place)
        self.leader: Leader | None = None
        try:
            self.broker = Broker(place, plan.config, self._open_journal(place), runtime)
            self._load(position)
        except Exception as error:
            if not has_run_here:
                folders.clear_rundir(rundir, chosen=plan.rundir is not None, rank=position.rank)
            if damage := journal_checks.damage_behind(error):
                raise journal_checks.refusal(place.datadir, damage) from error
            raise
        self._server = Server(self.broker, addresses.socket_path(self._uri))
        if plan.statedir is not None:
            self.repair = RundirRepair(self.broker.own, self._server, rundir, self._is_wanted)
            self.broker.own.expose(self.repair)
        if self.leader is not None:
            self.broker.own.expose(MetricsService(self.broker.own, self._server, self.broker.journal))
            self.broker.own.expose(Backup(self.broker.journal))
            if _is_personal(plan.statedir):
                self._server.on_accept = self._is_wanted
            if plan.idle_timeout_s:
                self.broker.own.call_later(plan.idle_timeout_s, self._leave_if_idle, 0)
        self.broker.turn()

    async def exit_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        for number in STOP_SIGNALS:  # trio puts these back at the end, when there is still tidying to do.
            signal.signal(number, lambda number, frame: None)
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            task_status.started()
            async for _ in signals:
                self.exit(keep_jobs=self._lasting)

    def admit_waiting_clients(self) -> None:
        if self._plan.listener is not None:
            self._server.take_over(self._plan.listener.fd)

    def stop_modules(self) -> None:
        if self._is_final:
            self._server.announce_shutdown("the instance has shut down")
        self._modules.stop()

    def close(self) -> None:
        broker = self.broker
        broker.journal.commit()
        broker.journal.close()
        try:
            if self.leader is not None and self.leader.dump_path is not None:
                from fluxlite.instance import backup

                backup.write(self.leader.dump_path, broker.place.attributes["statedir"])
        finally:
            self._tidy_rundir()

    def _tidy_rundir(self) -> None:
        broker = self.broker
        socket_path = addresses.socket_path(self._uri)
        if os.path.lexists(socket_path) and not self._server.is_bound:
            return  # Another instance has taken over the run folder.
        if self._keep_jobs:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(socket_path)
        else:
            rank = broker.place.rank or None  # The leader goes last, and tidies up after any that crashed.
            folders.clear_rundir(self._rundir, chosen=self._plan.rundir is not None, rank=rank)

    def exit(self, keep_jobs: bool) -> None:
        """Exit after this turn. Jobs that are not kept are ended by their shells."""
        self._keep_jobs = keep_jobs
        # A client that waited for the personal instance would start it again.
        self._is_final = not keep_jobs and (not self._lasting or _is_personal(self._plan.statedir))
        self._runtime.stop()

    def _prepare_process(self, place: Identity) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_FILES)), hard))
        os.environ.update(addresses.variables_for(place.uri))
        if self._plan.listener is not None:
            os.set_inheritable(self._plan.listener.fd, False)
        folders.keep_from_ageing(self._rundir)
        try:
            connection.dial(self._uri)[0].close()
        except connection.Unreachable:
            Path(addresses.socket_path(self._uri)).unlink(missing_ok=True)
        else:
            raise Error(f"another instance is using the run folder {self._rundir}")
        for folder in filter(None, (place.rundir, place.datadir)):
            os.makedirs(folder, 0o700, exist_ok=True)

    def _open_journal(self, place: Identity) -> Journal:
        if place.rank != 0:
            return Journal.in_memory()
        if self._plan.restore is not None:
            from fluxlite.instance import backup  # 2 ms, for tarfile.

            backup.restore(self._plan.restore, place.datadir)
        journal = journal_checks.open_checked(
            place.datadir, persistent=place.persistent, warn=self.notices.append
        )
        if self._plan.reset:
            journal.write("DELETE FROM state WHERE module = 'broker' AND key = ?", [(key,) for key in STORED])
            journal.commit()
        return journal

    def _load(self, position: Position) -> None:
        broker, origin = self.broker, self._plan.origin
        for notice in self.notices:
            broker.own.log("warning", notice)
        if position.rank == 0:
            if broker.place.persistent:
                broker.resume_clock()
            self.leader = Leader(broker, self.exit, self._lasting)
            broker.own.expose(self.leader)
            broker.own.expose(Readiness(broker.own))
        else:
            broker.own.expose(Follower(broker.own, self.exit, self._lasting))
        try:
            self._modules = assemble(broker, import_modules(position), origin=origin)
        except Error as error:
            if any(broker.own.saved(key, object) for key in STORED):
                hint = "--reset forgets what `config load` and `module load` have stored"
                raise Error(f"{error} ({hint})") from error.__cause__
            raise
        broker.own.log(
            "info", f"fluxlite {VERSION} has started as rank {position.rank} of {len(position.hosts)}"
        )
        if settings.hides_files(broker.own, origin):
            self.notices.append(f"what `config load` stored hides {origin.path}: see `config reload`")
            broker.own.log("warning", self.notices[-1])

    def _is_wanted(self) -> bool:
        """Someone who removes their personal state folder wants a fresh start. A client will make one."""
        place = self.broker.place
        if place.rank or not folders.has_lost_journal(place.datadir):
            return True
        if not _is_personal(self._plan.statedir):
            return True
        self.exit(keep_jobs=False)
        self._is_final = False
        return False

    def _leave_if_idle(self, accepted_before: int) -> None:
        """Idle is a whole period with no client, and no active job at the end of it."""
        assert self.leader is not None
        server, host = self._server, self.broker.own
        active = sum((host.ask(Census()) or {}).values())
        if active or server.connections or server.accepted != accepted_before:
            host.call_later(
                self._plan.idle_timeout_s, self._leave_if_idle, server.accepted - server.connections
            )
        else:
            server.stop_listening()
            self.leader.shut_down(keep_jobs=False)


def _is_personal(statedir: str | None) -> bool:
    try:
        return statedir == addresses.personal_statedir()
    except Error:
        return False


def _identity(plan: Plan, position: Position, rundir: str) -> Identity:
    uri = plan.listener.uri if plan.listener else addresses.uri_of(rundir, position.rank)
    attributes = {
        "instance-level": "0",
        **plan.attributes,
        "broker.pid": str(os.getpid()),
        "broker.starttime": f"{time.time():.2f}",
        "hostlist": hostlist.encode(position.hosts),
        "hostname": position.hosts[position.rank],
        "local-uri": uri,
        "rank": str(position.rank),
        "rundir": rundir,
        "security.owner": str(os.geteuid()),
        "size": str(len(position.hosts)),
        "statedir": plan.statedir or os.path.join(rundir, "data"),
        "version": VERSION,
    }
    return Identity(
        position.rank,
        hostlist.Hosts(position.hosts),
        os.geteuid(),
        uri,
        folders.rank_folder(rundir, position.rank),
        attributes["statedir"] if position.rank == 0 else "",
        plan.statedir is not None,
        attributes,
    )
