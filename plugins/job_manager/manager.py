"""The job manager's parts, put together.

Each part is given the few others that it needs, from its own layer or a lower one:

    services/    requests of clients, and questions of other modules
    advance.py   what happens next to a job
    jobtap/      plugins, and the holds that they open
    alloc/       queues, priorities and the scheduler     exec/   tasks and units, on nodes
    sweeps.py    the active sweeps: their counts, their cancelling and their ends
    reservations.py   what advance reservations mean for a job
    table.py     the active jobs, and their only writer
    walks.py     doing something to many jobs, a slice at a time
    store/       the journal's tables
    model/       states, entries, jobs and sweeps

A lower layer calls a higher one only through a protocol that the lower one declares.
"""

from collections.abc import Iterator
from functools import partial

from fluxlite import jobtap
from fluxlite.broker.module import Module
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.plugins.job_manager.advance import Advance
from fluxlite.plugins.job_manager.alloc.avoidance import Avoidance
from fluxlite.plugins.job_manager.alloc.pool_totals import PoolTotals
from fluxlite.plugins.job_manager.alloc.preemption import Preemption
from fluxlite.plugins.job_manager.alloc.queues import Queues
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.alloc.sweep_limits import SweepLimits
from fluxlite.plugins.job_manager.exec.drains import Drains
from fluxlite.plugins.job_manager.exec.node_cleanup import NodeCleanup
from fluxlite.plugins.job_manager.exec.nodes import Nodes
from fluxlite.plugins.job_manager.exec.tasks import Tasks
from fluxlite.plugins.job_manager.exec.time_limits import TimeLimits
from fluxlite.plugins.job_manager.exec.units import UnitRun
from fluxlite.plugins.job_manager.jobtap.containment import Containment
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher
from fluxlite.plugins.job_manager.jobtap.holds import Holds
from fluxlite.plugins.job_manager.jobtap.install import Installer
from fluxlite.plugins.job_manager.jobtap.jobspec_updates import JobspecUpdates
from fluxlite.plugins.job_manager.jobtap.loader import Source
from fluxlite.plugins.job_manager.jobtap.loop_guard import LoopGuard
from fluxlite.plugins.job_manager.jobtap.plugin import LoadedPlugin
from fluxlite.plugins.job_manager.jobtap.registry import Registry
from fluxlite.plugins.job_manager.jobtap.saved_tables import SavedTables
from fluxlite.plugins.job_manager.jobtap.saved_values import SavedValues
from fluxlite.plugins.job_manager.jobtap.suspension import Suspension
from fluxlite.plugins.job_manager.jobtap.views import Backend, InstanceView, make_plugin
from fluxlite.plugins.job_manager.jobtap.watchdog import Watchdog
from fluxlite.plugins.job_manager.reservations import Reservations
from fluxlite.plugins.job_manager.services.control import Control
from fluxlite.plugins.job_manager.services.exceptions import Exceptions
from fluxlite.plugins.job_manager.services.plugin_requests import PluginRequests
from fluxlite.plugins.job_manager.services.queries import Queries
from fluxlite.plugins.job_manager.services.requeue import RequeueService
from fluxlite.plugins.job_manager.services.submit import Submissions
from fluxlite.plugins.job_manager.services.sweep_intake import SweepIntake
from fluxlite.plugins.job_manager.services.sweeps import SweepService
from fluxlite.plugins.job_manager.services.why import Why
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.store.purge import Purge
from fluxlite.plugins.job_manager.store.schema import SCHEMA
from fluxlite.plugins.job_manager.store.sweeps import SweepStore
from fluxlite.plugins.job_manager.store.usage import Usage
from fluxlite.plugins.job_manager.sweeps import SweepTable
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import CHANGE_COST


class JobManager(Module):
    finishes_deferred = True  # Or an `alloc` would be stored before any plugin could open a prolog.

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        host.migrate(SCHEMA)
        store = JobStore(host)
        usage = Usage(host)
        purge = Purge(host, store)
        table = JobTable(host, store)
        sweep_store = SweepStore(host)
        sweeps = SweepTable(host, table, sweep_store)

        drains, pool_totals = Drains(host), PoolTotals(host)
        nodes = Nodes(host, table)
        cleanup = NodeCleanup(host, nodes, drains)
        tasks = Tasks(host, table, store, nodes)
        reservations = Reservations(host, table)
        time_limits = TimeLimits(host, table, tasks, reservations)

        queues = Queues(host, table)
        sweep_limits = SweepLimits(host, table, sweeps)
        self._preemption = preemption = Preemption(host, table)
        avoidance = Avoidance(host, table)
        scheduling = Scheduling(host, table, queues, sweep_limits, reservations, preemption, avoidance)

        watchdog = Watchdog(enabled=host.watched)
        containment = Containment(host, table, watchdog)
        suspension = Suspension(table)
        holds = Holds(host, table, tasks, containment, suspension, partial(UnitRun, host, nodes, cleanup))
        dispatcher = Dispatcher(host, containment, holds, suspension)
        updates = JobspecUpdates(table, store, queues, scheduling, tasks, time_limits, dispatcher)
        backend = Backend(
            host=host,
            table=table,
            store=store,
            usage=usage,
            sweeps=sweeps,
            scheduling=scheduling,
            drains=drains,
            reservations=reservations,
            preemption=preemption,
            pool_totals=pool_totals,
            holds=holds,
            dispatcher=dispatcher,
            updates=updates,
            containment=containment,
            loop_guard=LoopGuard(host, scheduling, watchdog),
            values=SavedValues(host),
            tables=SavedTables(host),
        )
        installer = Installer(host, table, dispatcher, holds, scheduling, nodes)
        registry = Registry(host, table, dispatcher, installer, partial(make_plugin, backend))

        advance = Advance(
            table,
            usage,
            queues=queues,
            scheduling=scheduling,
            sweeps=sweeps,
            sweep_limits=sweep_limits,
            nodes=nodes,
            tasks=tasks,
            time_limits=time_limits,
            cleanup=cleanup,
            dispatcher=dispatcher,
            holds=holds,
            suspension=suspension,
        )

        sweep_service = SweepService(store, sweeps, sweep_store, sweep_limits)
        exceptions = Exceptions(host, table)
        sweep_intake = partial(SweepIntake, table, sweeps, sweep_store)

        # All the calls that go up.
        table.listener, table.stepper = dispatcher, advance
        scheduling.policy, scheduling.allocator = dispatcher, advance
        nodes.cleanup, nodes.units = cleanup, holds
        holds.releaser = advance
        reservations.limits = time_limits
        sweeps.listeners = dispatcher, sweep_service

        parts = (
            pool_totals,
            *(purge, drains, nodes, cleanup, time_limits, queues, scheduling, registry, sweep_service),
            exceptions,
            Submissions(host, table, store, queues, scheduling, dispatcher, sweep_intake),
            Control(host, table, store, queues, scheduling, tasks, time_limits, dispatcher, updates),
            *(RequeueService(table), preemption, reservations, avoidance),
            PluginRequests(host, table, dispatcher, containment, backend.tables),
            Why(host, table, queues, reservations, sweep_limits, tasks, dispatcher, suspension),
            Queries(table, scheduling, preemption, nodes, tasks, time_limits, cleanup),
        )
        self._queues, self._registry, self._purge, self._backend = queues, registry, purge, backend

        def recover() -> Iterator[int]:
            """Fold what was stored, and find out again what only nodes and plugins know."""
            ids = yield from store.active_ids()
            held = []
            for job in store.active_jobs(ids):
                table.admit(job)
                if job.sweep:
                    sweeps.count(job)
                if job.holds:
                    held.append(job.id)
                yield CHANGE_COST
            cleanup.recover()
            for job in list(table.running.values()):
                advance.recover(job)
                table.touch(job)
                yield CHANGE_COST
            yield from registry.recover(held)
            for part in parts:
                host.expose(part)
            for recovering in sweeps, nodes, exceptions, purge:
                recovering.recover()
            table.resume()

        host.recover_in_slices(recover())

    def configure(self, config: Config) -> None:
        self._queues.configure(config)
        self._registry.configure(config)
        self._purge.configure()

    def configured(self) -> None:
        self._preemption.configure(self.host.config)
        self._registry.configured()

    def close(self) -> None:
        self._backend.containment.watchdog.stop()
        self.host.dispose(self._backend.table.active)
        self._backend.holds.close()
        for plugin in self._backend.dispatcher.plugins.values():
            plugin.free_maps()

    def view(self, id: int) -> jobtap.Job | None:
        """A job as plugins see it, for `fluxlite.testing`."""
        return InstanceView(self._backend, LoadedPlugin(self.host, Source("testing"))).job(id)
