"""Putting a plugin among jobs that are under way, and taking it out again.

A new plugin is first introduced: it is told of the jobs that there are, and whatever it asks for is
staged. So if it fails there, every job is as it was. Only then is it installed, and what it staged is
carried out. Both are walks, and jobs go on meanwhile: one that moves is visited first, out of turn.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.exec.nodes import Nodes
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher, matching
from fluxlite.plugins.job_manager.jobtap.holds import Holds
from fluxlite.plugins.job_manager.jobtap.plugin import Action, Callback, LoadedPlugin, StagedJob, Staging
from fluxlite.plugins.job_manager.jobtap.topics import DEPENDENCY, FACTOR
from fluxlite.plugins.job_manager.model.job import HoldKind, Job
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import Visit, Walk

Introduction = Generator[int, None, None]

MOST_SORTED = 50_000  # With more ids than this, it is a shorter turn to look at every job.

# Where each kind of hold is opened, and so what is called again to take it up.
_OPENED_IN: dict[HoldKind, tuple[str, ...]] = {
    "dependency": ("job.state.depend",),
    "prolog": ("job.event.alloc", "job.state.run", "job.prolog"),
    "epilog": ("job.event.finish", "job.state.cleanup", "job.epilog"),
}


class Installer:
    def __init__(
        self,
        host: Host,
        table: JobTable,
        dispatcher: Dispatcher,
        holds: Holds,
        scheduling: Scheduling,
        nodes: Nodes,
    ) -> None:
        self._host, self._table = host, table
        self._dispatcher, self._holds = dispatcher, holds
        self._scheduling, self._nodes = scheduling, nodes

    def introduce(self, plugin: LoadedPlugin, held: Iterable[int] | None = None) -> Introduction:
        """Raises `FailedOnJob`. `held` is the jobs with holds, if known. `install` must follow."""
        staging, walks = plugin.staging, self._table.walks
        assert staging is not None
        self._table.settle()  # A plugin starts from jobs as they are, and hears only what follows.
        on_new = [callback for callback in plugin.listening if callback.topic == "job.new"]
        first = Walk(partial(self._announce, on_new), walks.last_id)
        later: list[tuple[Visit, Iterable[int] | None]] = [
            (partial(self._resume_holds, plugin, staging, self._holds.mark()), held)
        ]
        for callback in plugin.callbacks:
            if callback.topic.startswith(("job.priority.get", FACTOR)):
                later.append((partial(self._try_priority, callback), None))
            elif callback.topic == "job.admit":
                later.append((partial(self._try_admitting, callback, set()), None))
            elif callback.topic == "job.avoid":
                later.append((partial(self._try_avoiding, callback), None))

        def steps() -> Introduction:
            if on_new:
                yield from walks.steps(first, among=walks.before_entries)
            for visit, ids in later:
                yield from walks.steps(Walk(visit, first.last), ids)

        with self._dispatcher.arriving(plugin), closing(steps()) as costs:
            for cost in costs:
                if staging.failure is not None:
                    break
                yield cost
            self._table.settle()
        if staging.failure is not None:
            raise staging.failure

    def _announce(self, on_new: list[Callback], job: Job) -> bool:
        for callback in on_new:
            self._dispatcher.call_plain(callback, job, None)
        return True

    def _resume_holds(self, plugin: LoadedPlugin, staging: Staging, mark: int, job: Job) -> bool:
        """Call again whatever may have opened them."""
        keys = job.holds and [key for key in job.holds_open() if key.plugin == plugin.name]
        if not keys:
            return False
        staging.of(job).resumed = keys
        plugin.do_to(job, self._disown_gates, plugin, job)
        for kind in dict.fromkeys(key.kind for key in keys):
            for dependency in job.summary.dependencies if kind == "dependency" else ():
                topic = DEPENDENCY + dependency.scheme
                for callback in matching(plugin.callbacks, topic):
                    self._dispatcher.call(callback, job, dependency.value, topic=topic)
            for callback in plugin.listening:
                if callback.topic in _OPENED_IN[kind] and _has_come(job, callback.topic):
                    self._dispatcher.call(callback, job)
        for key in keys:
            plugin.do_to(job, self._holds.close_unclaimed, job, key, mark)
        plugin.do_to(job, self._table.touch, job)
        return True

    def _disown_gates(self, plugin: LoadedPlugin, job: Job) -> None:
        """Those of the plugin that it replaces. One that was removed finishes its own."""
        for hold in self._holds.of(job):
            gate = hold.gate
            if (
                gate
                and gate.plugin is not plugin
                and hold.key.plugin == plugin.name
                and not gate.plugin.removed
            ):
                gate.disown()

    # Every waiting job is about to meet these callbacks, and a bug in one would fail them all.

    def _try_priority(self, callback: Callback, job: Job) -> bool:
        if due := job.state in ("PRIORITY", "SCHED") and job.fixed_priority is None:
            dispatcher = self._dispatcher
            (dispatcher.ask_factor if callback.topic.startswith(FACTOR) else dispatcher.ask_priority)(
                callback, job
            )
        return due

    def _try_admitting(self, callback: Callback, sweeps: set[int], job: Job) -> bool:
        """One job stands for a sweep, whose limit may keep the others back."""
        if job.state != "SCHED" or not job.priority or (job.request is None and job.sweep in sweeps):
            return False
        if job.sweep:
            sweeps.add(job.sweep)
        self._dispatcher.call(callback, job, job.preset)
        return True

    def _try_avoiding(self, callback: Callback, job: Job) -> bool:
        if due := job.state == "SCHED":
            self._dispatcher.ask_avoided(callback, job)
        return due

    def install(self, plugins: list[LoadedPlugin]) -> Iterator[int]:
        """Put introduced plugins in place of any of their names, now. The steps do what they staged."""
        walks, work = self._table.walks, []
        replaced = [old for plugin in plugins if (old := self._dispatcher.plugins.get(plugin.name))]
        for plugin in plugins:
            self._dispatcher.add(plugin)
        for old in replaced:
            if old.failure is not None:
                self._end_suspension(old)
        for plugin in plugins:
            staging, plugin.staging = plugin.staging or Staging(), None
            walk = Walk(partial(self._take_over, plugin, staging), walks.last_id)
            held = () if self._table.recovering else self._holds.job_ids
            ids = sorted({*staging.jobs, *held}) if len(staging.jobs) + len(held) <= MOST_SORTED else None
            work.append(walks.steps(walk, ids, among=walks.before_decisions))
            self._carry_out(plugin, staging.actions)
        self._ask_again(*plugins, *replaced)
        return chain(*work)

    def _take_over(self, plugin: LoadedPlugin, staging: Staging, job: Job) -> bool:
        staged = staging.jobs.pop(job.id, None) or StagedJob()
        if plugin.closed or not (staged.actions or job.holds):
            return False
        self._carry_out(plugin, staged.actions)
        resumed = set(staged.resumed)
        if any(
            hold.key.plugin == plugin.name and hold.plugin is not plugin and hold.key not in resumed
            for hold in self._holds.of(job)
        ):  # Its predecessor opened them during the introduction.
            self._resume_holds(plugin, Staging(), self._holds.mark(), job)
        return True

    def _carry_out(self, plugin: LoadedPlugin, actions: Iterable[Action]) -> None:
        for action, args in actions:
            try:
                action(*args)
            except Error as error:
                self._host.log("warning", f"plugin {plugin.name} is loaded, but: {error}")

    def uninstall(self, name: str) -> None:
        plugin = self._dispatcher.remove(name)
        self._ask_again(plugin)
        if plugin.failure is not None:
            self._end_suspension(plugin)
            self.close_orphaned_holds()

    def _ask_again(self, *come_or_gone: LoadedPlugin) -> None:
        if any(plugin.listens_to("job.priority.get", FACTOR) for plugin in come_or_gone):
            self._table.touch_waiting(self._scheduling.ask_again)
        if any(plugin.listens_to("job.admit", "job.avoid") for plugin in come_or_gone):
            self._table.touch_waiting()

    def suspend(self, plugin: LoadedPlugin, failure: str) -> None:
        plugin.close()
        plugin.failure, plugin.staging = failure, None
        self._dispatcher.add(plugin)

    def _end_suspension(self, plugin: LoadedPlugin) -> None:
        self._host.log("info", f"plugin {plugin.name} is no longer suspended")
        self._nodes.ask_about_parked()
        self._table.touch_all()

    def close_orphaned_holds(self) -> None:
        """A dependency can wait for its plugin to come back. Resources cannot."""
        present = self._dispatcher.plugins | self._dispatcher.leaving
        for job in list(self._table.running.values()):
            for key in job.holds_open():
                if key.plugin not in present:
                    self._holds.close_unclaimed(job, key, self._holds.mark())


def _has_come(job: Job, topic: str) -> bool:
    if job.allocation is None:
        return True
    if topic == "job.epilog":
        return job.step == "EPILOG"
    return topic != "job.event.finish" or job.allocation.status is not None
