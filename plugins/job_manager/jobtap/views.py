"""What a plugin is handed: `fluxlite.jobtap.Instance`, `Job` and `Sweep`. The contracts are there."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from operator import attrgetter, index
from typing import Any, NamedTuple, TypeVar

import msgspec

from fluxlite import jobtap, plugin_classes
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.errors import Error
from fluxlite.formats import eventlog, idset, size
from fluxlite.formats.amounts import WHOLE_GPU
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.formats.text import nearest, printable, quoted
from fluxlite.messages.jobs import Result
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.resource import GetCluster, GetPools
from fluxlite.plugins.job_manager.alloc.pool_totals import PoolTotals
from fluxlite.plugins.job_manager.alloc.preemption import Preemption
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.exec.drains import Drains
from fluxlite.plugins.job_manager.jobtap import loader
from fluxlite.plugins.job_manager.jobtap.containment import Containment, Failed
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher, check_priority
from fluxlite.plugins.job_manager.jobtap.holds import Hold, Holds
from fluxlite.plugins.job_manager.jobtap.jobspec_updates import JobspecUpdates
from fluxlite.plugins.job_manager.jobtap.loop_guard import LoopGuard
from fluxlite.plugins.job_manager.jobtap.node_listing import list_nodes
from fluxlite.plugins.job_manager.jobtap.plugin import LoadedPlugin, Pending, Staging
from fluxlite.plugins.job_manager.jobtap.saved_tables import SavedTables, Table
from fluxlite.plugins.job_manager.jobtap.saved_values import SavedValues
from fluxlite.plugins.job_manager.jobtap.staged_hold import StagedHold, take_or_stage
from fluxlite.plugins.job_manager.model import events, jobspec_checks, json_values
from fluxlite.plugins.job_manager.model.job import EXPEDITED_URGENCY, HoldKey, HoldKind, Job
from fluxlite.plugins.job_manager.model.sweep import Sweep
from fluxlite.plugins.job_manager.reservations import Reservations
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.store.usage import Usage
from fluxlite.plugins.job_manager.sweeps import SweepTable
from fluxlite.plugins.job_manager.table import NOTE_LIMIT_CHARS, JobTable
from fluxlite.plugins.job_manager.walks import CHANGE_COST

T = TypeVar("T")

WATCHED_COPIES = 16
_CHANGED_COPY = "wrote to job.jobspec, which is a copy: to change a job, call job.update_jobspec"


class Backend(NamedTuple):
    """All that the public API can reach. Only the views hold it."""

    host: Host
    table: JobTable
    store: JobStore
    usage: Usage
    sweeps: SweepTable
    scheduling: Scheduling
    drains: Drains
    reservations: Reservations
    preemption: Preemption
    pool_totals: PoolTotals
    holds: Holds
    dispatcher: Dispatcher
    updates: JobspecUpdates
    containment: Containment
    loop_guard: LoopGuard
    values: SavedValues
    tables: SavedTables


def make_plugin(backend: Backend, source: loader.Source) -> LoadedPlugin:
    """One that is ready to be introduced. If this raises `Error`, nothing of it is left."""
    plugin, watchdog = LoadedPlugin(backend.host, source), backend.containment.watchdog
    plugin.staging = Staging()
    instance = InstanceView(backend, plugin)
    try:
        watchdog.enter()
        try:
            made = loader.instantiate(source, instance)
        finally:
            watchdog.inside = False
        plugin.bind(made, partial(JobView, instance), partial(SweepView, instance))
        backend.dispatcher.configure(plugin, backend.host.config)
    except BaseException as error:
        plugin.close()
        raise Error(plugin_classes.describe_failure(source.origin, error)) from None
    return plugin


class InstanceView:
    def __init__(self, backend: Backend, plugin: LoadedPlugin) -> None:
        self.backend = backend
        self.plugin = plugin
        self._host = backend.host
        self.now = backend.host.now
        self.time_of_day = backend.host.time_of_day
        self.owner = backend.host.place.owner
        self._copies: list[tuple[dict[str, Any], Callable[[], dict[str, Any]]]] = []

    @property
    def config(self) -> Config:
        return self._host.config

    def job(self, id: int) -> "JobView | None":
        job = self.backend.table.find(id)
        return None if job is None else JobView(self, job)

    def jobs(self) -> list[jobtap.Job]:
        active = self.backend.table.active
        return [JobView(self, active[id]) for id in sorted(active)]

    def each_job(self) -> Iterator[jobtap.Job]:
        table = self.backend.table
        return (JobView(self, job) for job in map(table.active.get, table.walks.ids(1 << 64)) if job)

    def running_jobs(self) -> list[jobtap.Job]:
        return [JobView(self, job) for job in self.backend.table.running.values()]

    def sweep(self, id: int) -> "SweepView | None":
        sweep = self.backend.sweeps.get(id) if 0 <= id < 2**63 else None
        return None if sweep is None else SweepView(self, sweep)

    def nodes(self) -> list[jobtap.Node]:
        return list_nodes(self._host)

    def memory_of(self, rank: int) -> int | None:
        cluster = self._host.ask(GetCluster())
        return (
            next((kind.memory for kind in cluster.kinds if kind.ranks >> rank & 1), None) if cluster else None
        )

    def pool_total(self, name: str, rank: int | None = None) -> int | None:
        pool = (self._host.ask(GetPools()) or {}).get(name)
        if pool is None or (rank is None) == (pool.total is None):
            return None
        return pool.total if rank is None else pool.total_on(rank)

    def set_pool_total(self, name: str, total: int | None) -> None:
        if name not in self.config.pools:
            raise Error(f"there is no pool {quoted(name)}{nearest(name, self.config.pools)}")
        if total is not None and not (type(total) is int and 0 <= total <= size.MAX_BYTES):
            raise Error(f"a pool's total is a whole number from 0 up, and not {total!r}")
        self.plugin.do(self.backend.pool_totals.set, name, total)

    def reservations(self) -> list[Reservation]:
        return list(self.backend.reservations.by_name.values())

    def usage(self, since: float, until: float) -> list[jobtap.Usage]:
        return [jobtap.Usage(*row) for row in self.backend.usage.between(since, until)]

    def reprioritize(self, userid: int | None = None) -> None:
        self.plugin.do(self.backend.loop_guard.ask_again, self.backend.scheduling.reprioritize, userid)

    def reconsider(self, userid: int | None = None) -> None:
        self.plugin.do(self.backend.loop_guard.ask_again, self.backend.scheduling.reconsider, userid)

    def reprioritize_jobs(self, ids: Iterable[int]) -> None:
        # Checked now: once it is staged, a mistake would be the job manager's and not the plugin's.
        self.plugin.do(self._reprioritize_jobs, list(map(index, ids)))

    def _reprioritize_jobs(self, ids: list[int]) -> None:
        table, guard, scheduling = self.backend.table, self.backend.loop_guard, self.backend.scheduling
        for job in filter(None, map(table.active.get, ids if self._host.open else ())):
            if table.walks.before_decisions:
                table.walks.catch_up(job)
            if job.state in ("PRIORITY", "SCHED") and guard.allows_change(job):
                scheduling.prioritize(job)

    def drain(self, ranks: Iterable[int], reason: str) -> None:
        self.plugin.do(self.backend.drains.drain, idset.to_ranks(idset.encode(ranks)), printable(reason))

    def undrain(self, ranks: Iterable[int]) -> None:
        mask = idset.to_ranks(idset.encode(ranks))
        self.plugin.do(self.backend.drains.undrain, mask, f"by plugin {self.plugin.name}")

    def call_later(self, delay_s: float, callback: Callable[..., Any], *args: Any) -> jobtap.Handle:
        def fire() -> None:
            pending.done()
            job = _job_among(args)
            if self.backend.containment.call(self.plugin, "a timer", job, callback, *args) is Failed:
                self._fail_holds(job)

        if not float(delay_s) < float("inf"):
            raise Error(f"a timer cannot wait for {delay_s} seconds")
        if inspect.iscoroutinefunction(callback):
            raise Error("a timer's callback cannot be async: use start_task")
        pending = Pending(self.plugin)
        if pending.wanted:
            pending.underlying = self._host.call_later(max(float(delay_s), 0.0), fire)
        return pending

    def in_slices(self, steps: Iterable[object]) -> jobtap.Handle:
        iterator, pending = iter(steps), Pending(self.plugin)
        step = partial(self.backend.containment.call, self.plugin, "in_slices", None, next, iterator, Failed)

        def work() -> Iterator[int]:
            while pending.wanted and step() is not Failed:
                yield CHANGE_COST
            pending.done()
            self.backend.store.readers -= 1

        def begin() -> None:
            self.backend.store.readers += 1
            self._host.in_slices(work())

        self.plugin.do(begin)
        return pending

    def listen(self, wanted: bool, *callbacks: Callable[..., object]) -> None:
        self.backend.dispatcher.switch(self.plugin, wanted, callbacks)

    def start_task(self, task: Callable[..., Awaitable[Any]], *args: Any) -> jobtap.Handle:
        async def run() -> None:
            try:
                job, call = _job_among(args), self.backend.containment.call_async
                if await call(self.plugin, "a background task", job, lambda: task(*args)) is Failed:
                    self._fail_holds(job)
            finally:
                pending.done()

        def start() -> None:
            if pending.wanted:
                pending.underlying = self._host.start_task(run)

        pending = Pending(self.plugin)
        self.plugin.do(self._host.after_commit, start)
        return pending

    def _fail_holds(self, job: Job | None) -> None:
        if job is not None:
            self.backend.holds.fail_all(self.plugin, job)

    def log(self, text: str) -> None:
        self._host.log("info", f"{self.plugin.name}: {text}")

    def warn(self, text: str) -> None:
        self._host.log("warning", f"{self.plugin.name}: {text}")

    def save(self, key: str, value: object) -> None:
        self.backend.values.put(self.plugin, key, json_values.encode(value))

    def saved(self, key: str, kind: type[T]) -> T | None:
        value = self.backend.values.get(self.plugin, key)
        return None if value is None else msgspec.json.decode(value, type=kind)

    def table(self, name: str, kind: type[T]) -> MutableMapping[str, T]:
        return Table(self.backend.tables, self.plugin, name, kind)

    def copy_jobspec(self, job: Job) -> dict[str, Any]:
        """A plain dict, of which the first few in each turn are looked at again for writes."""
        make = self.backend.store.jobspec_maker(job)
        copy = make()
        if len(self._copies) < WATCHED_COPIES and _CHANGED_COPY not in self.plugin.warned:
            self._copies.append((copy, make))
            self._host.before_commit(self._check_copies)
        return copy

    def _check_copies(self) -> None:
        copies, self._copies = self._copies, []
        # The plugin may have put anything in them, so comparing runs its code.
        differences = (copy != make() for copy, make in copies)
        if self.backend.containment.call(self.plugin, "job.jobspec", None, any, differences):
            self.plugin.warn_once(_CHANGED_COPY)


class JobView(msgspec.Struct, frozen=True):
    """The collector must track it: a plugin that keeps one makes a cycle."""

    _instance: InstanceView
    _job: Job

    def __repr__(self) -> str:
        return f"<Job {self._job} {self._job.state}>"

    # Callbacks read these of almost every job, and this way needs no frame.
    id = property(attrgetter("_job.id"))
    userid = property(attrgetter("_job.userid"))
    queue = property(attrgetter("_job.summary.queue"))
    bank = property(attrgetter("_job.summary.bank"))
    state = property(attrgetter("_job.state"))
    priority = property(attrgetter("_job.priority"))

    @property
    def f58(self) -> str:
        return str(self._job)

    @property
    def name(self) -> str:
        return self._job.summary.name

    @property
    def urgency(self) -> int:
        return self._job.urgency

    @property
    def attempt(self) -> int:
        return self._job.attempt

    @property
    def requeues(self) -> int:
        return self._job.requeues

    @property
    def preemptible_after(self) -> float | None:
        return self._backend.preemption.allowed_after(self._job)

    @property
    def reservation(self) -> str:
        return self._job.summary.reservation

    @property
    def t_submit(self) -> float:
        return self._job.t_submit

    @property
    def duration(self) -> float:
        return self._job.summary.duration

    @property
    def cwd(self) -> str:
        return self._job.summary.cwd

    @property
    def nnodes(self) -> int:
        return (self._given or self._job.summary.shape).nnodes

    @property
    def ncores(self) -> int:
        return (self._given or self._job.summary.shape).ncores

    @property
    def ngpus(self) -> int:
        return (self._given or self._job.summary.shape).ngpus

    @property
    def gpu_share(self) -> float:
        return self._job.summary.shape.gpu_share / WHOLE_GPU

    @property
    def pools(self) -> dict[str, int]:
        return dict(self._job.summary.shape.pools)

    @property
    def memory(self) -> int:
        shape, given = self._job.summary.shape, self._given
        asked = shape.memory_per_node * max(shape.nnodes, 1) + shape.memory_per_core * shape.ncores
        return asked if given is None else given.memory

    @property
    def sweep(self) -> "SweepView | None":
        sweep = self._backend.sweeps.of(self._job)
        return None if sweep is None else SweepView(self._instance, sweep)

    @property
    def index(self) -> int | None:
        return self._job.index if self._job.sweep else None

    @property
    def notify(self) -> str:
        return self._job.summary.notify

    @property
    def bypass(self) -> bool:
        return self._job.summary.bypass

    @property
    def jobspec(self) -> dict[str, Any]:
        return self._instance.copy_jobspec(self._job)

    @property
    def R(self) -> ResourceSet | None:
        allocation = self._job.allocation
        return None if allocation is None else allocation.resources

    @property
    def held(self) -> ResourceSet | None:
        allocation = self._job.allocation
        return (
            allocation.resources.only(allocation.held) if allocation is not None and allocation.held else None
        )

    @property
    def ranks(self) -> list[int]:
        return [] if self.R is None else list(idset.members(self.R.ranks))

    @property
    def started(self) -> bool:
        return self._job.allocation is not None and self._job.allocation.t_start > 0

    @property
    def ever_started(self) -> bool:
        return self._job.ever_started

    @property
    def result(self) -> Result | None:
        return self._job.result if self._job.state in ("CLEANUP", "INACTIVE") else None

    @property
    def exception(self) -> str | None:
        fatal, allocation = self._job.fatal, self._job.allocation
        return fatal.type if fatal and not (allocation and allocation.finished_first) else None

    @property
    def wait_status(self) -> int | None:
        return None if self._job.allocation is None else self._job.allocation.status

    def eventlog(self) -> list[jobtap.Entry]:
        return eventlog.decode(self._backend.store.eventlog(self._job))

    def hold(self, kind: HoldKind, name: str, *, cancel_on_exception: bool | None = None) -> jobtap.Hold:
        if kind not in events.OPENED:
            raise Error(f"a hold is a dependency, a prolog or an epilog, not {kind!r}")
        plugin = self._instance.plugin
        key = HoldKey(kind, plugin.name, printable(name))
        cancellable = kind != "epilog" if cancel_on_exception is None else cancel_on_exception
        if plugin.staging is None:
            self._backend.table.walks.catch_up(self._job)
        return take_or_stage(self._backend.holds, self._job, plugin, key, cancellable)

    def raise_exception(self, type: str, note: str = "", severity: int = 0) -> None:
        if severity not in range(8):
            raise Error(f"an exception's severity is from 0 to 7, not {severity!r}")
        if severity == 0 and (self._job.state == "NEW" or self._backend.dispatcher.consulted is self._job):
            raise jobtap.Reject(note or type)
        note = printable(note[:NOTE_LIMIT_CHARS])
        self._change(self._backend.table.raise_exception, printable(type), note, int(severity))

    def requeue(self, note: str = "") -> None:
        self._change(self._backend.table.stop_to_requeue, "requeue", printable(note[:NOTE_LIMIT_CHARS]))

    def memo(self, **values: object) -> None:
        if values:
            self._change(self._backend.table.memo, json_values.memo(values))

    def save(self, key: str, value: object) -> None:
        plugin, key = self._instance.plugin, printable(key)
        value = json_values.memo({key: value}, "what is saved on a job")[key]
        jobspec_checks.check_room(self._job, times=2)
        if plugin.staging is not None:
            plugin.staging.job_data[self.id, key] = value
        plugin.writes += 1
        self._change(self._backend.table.save_for_plugin, events.PluginData(plugin.name, key, value))

    def saved(self, key: str, kind: type[T]) -> T | None:
        plugin, key = self._instance.plugin, printable(key)
        value = (self._job.plugin_data or {}).get((plugin.name, key))
        if plugin.staging is not None:
            value = plugin.staging.job_data.get((self.id, key), value)
        return None if value is None else msgspec.json.decode(json_values.encode(value), type=kind)

    def set_priority(self, priority: int) -> None:
        priority = check_priority(priority)
        if priority != self._job.pinned_priority or self._instance.plugin.staging is not None:
            self._change(self._backend.scheduling.pin_priority, priority)

    def reprioritize(self) -> None:
        self._change(self._instance.backend.scheduling.ask_again)

    def reconsider(self) -> None:
        self._change(self._backend.table.touch)

    def set_urgency(self, urgency: int) -> None:
        if urgency not in range(EXPEDITED_URGENCY + 1):
            raise Error(f"an urgency is from 0 to {EXPEDITED_URGENCY}, not {urgency!r}")
        self._change(self._backend.scheduling.set_urgency, int(urgency), self._instance.owner)

    def update_jobspec(self, changes: Mapping[str, object]) -> None:
        dispatcher = self._backend.dispatcher
        if dispatcher.consulted is not self._job:
            self._change(self._backend.updates.by_plugin, dict(changes))
        elif dispatcher.consulted_on != "job.create":
            raise Error("update_jobspec may not be called during job.validate: use job.create")
        elif changes:
            jobspec = self._backend.store.jobspec_to_change(self._job, changes)
            summary, event = jobspec_checks.revise(jobspec, dict(changes))
            self._backend.table.update(self._job, summary, event)

    def set_resources(self, resources: ResourceSet) -> None:
        dispatcher = self._backend.dispatcher
        if dispatcher.consulted is not self._job or dispatcher.consulted_on != "job.create":
            raise Error("set_resources may be called only during job.create")
        cluster = self._backend.host.ask(GetCluster())
        hosts = self._backend.host.place.hosts if cluster is None else cluster.hosts
        if not resources.ranks or resources.ranks >> len(hosts):
            ranks = idset.from_mask(resources.ranks)
            raise jobtap.Reject(f"R has ranks '{ranks}', and this instance has {len(hosts)} nodes")
        named = resources.timed(0.0, 0.0)
        named.nodelist = hosts.encode(resources.ranks)
        self._backend.table.post(self._job, events.SetResources(ResourceSet.decode(named.encode())))

    @property
    def _backend(self) -> Backend:
        return self._instance.backend

    @property
    def _given(self) -> ResourceSet | None:
        """A check judges what the job asks for, as it did at submission."""
        allocation = self._job.allocation
        if allocation is None or self._backend.dispatcher.consulted is self._job:
            return None
        return allocation.resources

    def _change(self, change: Callable[..., object], *args: object) -> None:
        """Call `change(job, *args)`, unless the job is over or its callbacks are in a loop."""
        job, backend, plugin = self._job, self._instance.backend, self._instance.plugin
        if plugin.staging is not None:
            plugin.do_to(job, self._change, change, *args)
            return
        if (table := backend.table).walks.before_decisions:
            table.walks.catch_up(job)
        if table.owns(job) and backend.loop_guard.allows_change(job):
            change(job, *args)


class SweepView(msgspec.Struct, frozen=True):
    _instance: InstanceView
    _sweep: Sweep

    def __repr__(self) -> str:
        return f"<Sweep {self._sweep}>"

    @property
    def id(self) -> int:
        return self._sweep.id

    @property
    def f58(self) -> str:
        return str(self._sweep)

    @property
    def name(self) -> str:
        return self._sweep.record.name

    @property
    def userid(self) -> int:
        return self._sweep.record.userid

    @property
    def counts(self) -> jobtap.SweepCounts:
        sweep, record = self._sweep, self._sweep.record
        return jobtap.SweepCounts(
            points=record.points,
            pending=sweep.pending,
            running=sweep.running,
            completed=record.results.get("COMPLETED", 0),
            failed=record.results.get("FAILED", 0),
            canceled=record.results.get("CANCELED", 0),
            timeout=record.results.get("TIMEOUT", 0),
            unsuccessful_runs=record.failures,
            excepted_runs=record.exceptions,
        )

    @property
    def started(self) -> bool:
        return self._sweep.started

    @property
    def ended(self) -> bool:
        return self._sweep.ended

    @property
    def cut_short(self) -> bool:
        return self._sweep.cut_short

    @property
    def ok(self) -> bool:
        return self._sweep.ok

    def job_at(self, index: int) -> JobView | None:
        job = self._instance.backend.sweeps.job_at(self._sweep, index) if 0 <= index < 2**63 else None
        return None if job is None else JobView(self._instance, job)


def _job_among(args: tuple[object, ...]) -> Job | None:
    """The job that a timer or a task is about, going by its arguments."""
    for arg in args:
        if isinstance(arg, JobView):
            return arg._job
        if isinstance(arg, Hold | StagedHold):
            return arg.job
    return None
