"""Which callbacks are called on each topic, and what becomes of their answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import msgspec

from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.errors import Error
from fluxlite.formats import idset
from fluxlite.formats.jobspec import Dependency
from fluxlite.formats.rank_mask import NO_RANKS, Ranks
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.formats.text import nearest, printable
from fluxlite.plugins.job_manager.jobtap.containment import Containment, Failed
from fluxlite.plugins.job_manager.jobtap.factors import Factors, check_factor
from fluxlite.plugins.job_manager.jobtap.holds import Gate, Holds
from fluxlite.plugins.job_manager.jobtap.plugin import Callback, LoadedPlugin
from fluxlite.plugins.job_manager.jobtap.suspension import Suspension
from fluxlite.plugins.job_manager.jobtap.topics import (
    DEPENDENCY,
    FACTOR,
    JOB_TOPICS,
    UPDATE,
    check_switchable,
)
from fluxlite.plugins.job_manager.jobtap.watchdog import runs_plugins
from fluxlite.plugins.job_manager.model.events import Event
from fluxlite.plugins.job_manager.model.job import MAX_PRIORITY, HoldKey, HoldKind, Job
from fluxlite.plugins.job_manager.model.sweep import Sweep

_NEWS = "job.state.", "job.event.", "sweep."
_SUMS_FACTORS = "priority-default"  # Where there are any.


class Dispatcher:
    def __init__(self, host: Host, containment: Containment, holds: Holds, suspension: Suspension) -> None:
        self._host = host
        self._containment = containment
        self._watchdog = containment.watchdog
        self._holds = holds
        self._suspension = suspension
        self.plugins: dict[str, LoadedPlugin] = {}  # In the order that they are called.
        self.leaving: dict[str, LoadedPlugin] = {}  # Removed, and still finishing their holds.
        self._arriving: list[LoadedPlugin] = []  # Being introduced.
        self.listened: dict[str, list[Callback]] = {}  # By the word that announces the topic.
        self.consulted: Job | None = None  # The job that plugins may now refuse, and on which topic.
        self.consulted_on = ""
        self.may_avoid = False
        self.factors: Factors | None = None
        self._before_sum: list[Callback] = []  # Those asked for a priority, in turn,
        self._sum: Factors | None = None  # and what gives it if none of them does.
        self._patterns: list[Callback] = []

    # Who is called

    def add(self, plugin: LoadedPlugin) -> None:
        """In place of any of its name."""
        for predecessor in self.plugins.get(plugin.name), self.leaving.pop(plugin.name, None):
            if predecessor is not None:
                predecessor.close()
        self.plugins[plugin.name] = plugin
        self._index()

    def remove(self, name: str) -> LoadedPlugin:
        """A plugin with open holds goes on hearing of states and events, until it has finished them."""
        plugin = self.leaving[name] = self.plugins.pop(name)
        plugin.removed, plugin.when_idle = True, partial(self._forget, plugin)
        self._index()
        if not plugin.open_holds:
            self._forget(plugin)
        return plugin

    @contextmanager
    def arriving(self, plugin: LoadedPlugin) -> Iterator[None]:
        """Meanwhile it hears what happens to jobs, and has no say."""
        self._arriving.append(plugin)
        self._index()
        try:
            yield
        finally:
            self._arriving.remove(plugin)
            self._index()

    def switch(self, plugin: LoadedPlugin, wanted: bool, methods: tuple[Callable[..., object], ...]) -> None:
        for method in methods:
            if (method in plugin.switched_off) == bool(wanted):
                check_switchable(method)
                plugin.switched_off ^= {method}
                self._index()

    def _forget(self, plugin: LoadedPlugin) -> None:
        if self.leaving.get(plugin.name) is plugin:
            del self.leaving[plugin.name]
            plugin.close()
            self._index()

    def _index(self) -> None:
        self.listened, self._patterns = {}, []
        self._suspension.plugins = [plugin for plugin in self.plugins.values() if plugin.failure is not None]
        for plugin in (*self.plugins.values(), *self.leaving.values(), *self._arriving):
            for callback in plugin.listening if plugin.failure is None else ():
                topic = callback.topic
                if plugin.removed and not topic.startswith((*_NEWS, "job.why")):
                    continue
                if plugin in self._arriving and not topic.startswith((*_NEWS, "job.new", "job.destroy")):
                    continue
                if topic.startswith((DEPENDENCY, UPDATE)):
                    self._patterns.append(callback)
                else:
                    self.listened.setdefault(JOB_TOPICS.get(topic, topic), []).append(callback)
        self.may_avoid = "job.avoid" in self.listened
        factors = [callbacks[-1] for topic, callbacks in self.listened.items() if topic.startswith(FACTOR)]
        self.factors = Factors(self._host, factors) if factors else None
        self._before_sum, self._sum = [], None
        for callback in reversed(self.listened.get("job.priority.get", ())):
            if self.factors and callback.plugin.name == _SUMS_FACTORS:
                self._sum = self.factors
                break
            self._before_sum.append(callback)

    # Topics

    def tell(self, job: Job, word: str, event: Event | None) -> None:
        for callback in self.listened.get(word, ()):
            if word == "job.prolog" and job.state != "RUN":
                return
            self.call_plain(callback, job, event)

    def tell_of_sweep(self, sweep: Sweep, topic: str) -> None:
        for callback in self.listened.get(topic, ()):
            plugin = callback.plugin
            self._containment.call(plugin, topic, None, _bound(callback), plugin.sweep_view(sweep))

    def consult(self, job: Job, topic: str, except_plugin: str | None = None) -> None:
        """Raises `Error` if a plugin refuses the job, or fails on it."""
        if self._suspension.plugins:
            self._suspension.check_judges()
        if topic not in self.listened:
            return
        outer = self.consulted, self.consulted_on  # A plugin may update one job while it judges another.
        self.consulted, self.consulted_on = job, topic
        try:
            for callback in self.listened[topic]:
                if except_plugin and callback.plugin.name == except_plugin:
                    continue
                if (answer := self.call_plain(callback, job, None, True)) is not None:
                    _ignore(answer, callback)
        finally:
            self.consulted, self.consulted_on = outer

    def add_dependency(self, job: Job, dependency: Dependency) -> None:
        topic = DEPENDENCY + dependency.scheme
        callbacks = matching(self._patterns, topic)
        if not callbacks:
            known = [
                c.topic.removeprefix(DEPENDENCY) for c in self._patterns if c.topic.startswith(DEPENDENCY)
            ]
            raise Error(f"unknown dependency scheme {dependency.scheme}{nearest(dependency.scheme, known)}")
        for callback in callbacks:
            _ignore(self.call(callback, job, dependency.value, topic=topic, refusable=True), callback)

    def destroy(self, job: Job) -> None:
        """The job has been refused."""
        self._holds.drop_all(job)
        self.tell(job, "job.destroy", None)

    def permit_update(self, job: Job, path: str, value: object) -> None:
        callbacks = matching(self._patterns, UPDATE + path)
        if not callbacks:
            raise Error(f"no plugin allows {path} to be updated")
        for callback in callbacks:
            _ignore(self.call(callback, job, value, topic=UPDATE + path, refusable=True), callback)

    def priority(self, job: Job) -> int | None:
        """The plugin that was loaded last decides, unless it returns None."""
        for callback in self._before_sum:
            answer = self.ask_priority(callback, job)
            if answer is not None:
                return None if answer is Failed else answer
        return None if self._sum is None else self._sum.total(job, self.ask_factor)

    def ask_priority(self, callback: Callback, job: Job) -> Any:
        answer = self.call_plain(callback, job, None)
        if (type(answer) is int and 0 <= answer <= MAX_PRIORITY) or answer is None or answer is Failed:
            return answer
        try:
            return check_priority(answer)
        except Error as error:
            return self._failed(callback, job, error)

    def ask_factor(self, callback: Callback, job: Job) -> Any:
        answer = self.call_plain(callback, job, None)
        if (type(answer) is float and 0.0 <= answer <= 1.0) or answer is Failed:
            return answer
        try:
            return check_factor(answer)
        except Error as error:
            return self._failed(callback, job, error)

    def default_bank(self, userid: int) -> str | None:
        """Raises `Error` if a plugin refuses or fails."""
        for callback in reversed(self.listened.get("bank.default", ())):
            call = self._containment.call
            if bank := call(callback.plugin, callback.topic, None, _bound(callback), userid, refusable=True):
                if not isinstance(bank, str):
                    raise Error(f"plugin {callback.plugin.name} must answer bank.default with a name or None")
                return bank
        return None

    @runs_plugins
    def admits(self, job: Job, resources: ResourceSet | None) -> bool:
        """It calls as `call_plain` does, since every job meets this twice or more."""
        if self._suspension.plugins:
            return False
        for callback in self.listened.get("job.admit", ()):
            summary, watchdog, function, view = job.summary, self._watchdog, callback.function, callback.view
            if callback.extras or watchdog.inside:
                answer = self.call(callback, job, resources)
            else:
                watchdog.enter(job)
                try:
                    answer = function(view(job), resources)
                except BaseException as error:
                    watchdog.inside = False
                    answer = self._failed(callback, job, error)
                watchdog.inside = False
            if answer is False or job.state != "SCHED":
                return False
            if job.summary is not summary and job.summary != summary:  # It was updated, and will ask again.
                return False
        return True

    def avoided(self, job: Job) -> Ranks:
        ranks = NO_RANKS
        for callback in self.listened.get("job.avoid", ()):
            ranks |= self.ask_avoided(callback, job)
        return ranks

    def ask_avoided(self, callback: Callback, job: Job, *, may_fail_job: bool = True) -> Ranks:
        def ask() -> Ranks:
            return idset.to_ranks(idset.encode(_bound(callback)(callback.view(job)) or ()))

        ranks: Ranks = self._containment.call(
            callback.plugin, "job.avoid", job if may_fail_job else None, ask
        )
        return ranks if isinstance(ranks, int) else NO_RANKS

    def explain(self, job: Job) -> list[str]:
        """Asking must change nothing, so a plugin that fails here fails no job."""
        remarks = [
            self._containment.call(
                callback.plugin, callback.topic, None, _bound(callback), callback.view(job)
            )
            for callback in self.listened.get("job.why", ())
        ]
        for callback in self.listened.get("job.avoid", ()) if job.state == "SCHED" else ():
            if ranks := self.ask_avoided(callback, job, may_fail_job=False):
                remarks.insert(
                    0, f"The plugin {callback.plugin.name} keeps it off rank {idset.from_mask(ranks)}."
                )
        if self.factors and job.state == "SCHED" and job.fixed_priority is None:
            remarks.append(self._explain_priority(job, self.factors))
        return [printable(remark) for remark in remarks if remark and isinstance(remark, str)]

    def _explain_priority(self, job: Job, factors: Factors) -> str:
        def ask(callback: Callback, job: Job, check: Callable[[Any], object] = check_factor) -> Any:
            answer = partial(_bound(callback), callback.view(job))
            return self._containment.call(callback.plugin, callback.topic, None, lambda: check(answer()))

        for callback in self._before_sum:
            if ask(callback, job, lambda answer: answer) is not None:
                return (
                    f"Its priority is {job.priority:,}, from the plugin {callback.plugin.name} and no factor."
                )
        return factors.explain(job, ask) if self._sum else ""

    def configure(self, plugin: LoadedPlugin, config: Config) -> None:
        """Raises `Error` if the plugin refuses."""
        for callback, answer in self.ask(plugin, "conf.update", config):
            _ignore(answer, callback)

    def ask(self, plugin: LoadedPlugin, topic: str, *args: object) -> list[tuple[Callback, Any]]:
        """Call one plugin on a topic that is about no job. Raises `Error` if it refuses or fails."""
        return [
            (callback, self._containment.call(plugin, topic, None, _bound(callback), *args, refusable=True))
            for callback in plugin.callbacks
            if callback.topic == topic
        ]

    # One callback about one job

    def call(
        self,
        callback: Callback,
        job: Job,
        *args: object,
        topic: str = "",
        event: Event | None = None,
        refusable: bool = False,
    ) -> Any:
        plugin, function, view = callback.plugin, callback.function, callback.view(job)
        topic = topic or callback.topic
        if callback.extras:
            function = _bound(callback, topic, event)
        if callback.is_gate:
            return plugin.do_to(
                job, self._open_gate, callback, topic, job, partial(function, view, *args), args
            )
        answer = self._containment.call(plugin, topic, job, function, view, *args, refusable=refusable)
        if answer is Failed:
            self._holds.call_failed(plugin, job)
        return answer

    @runs_plugins
    def call_plain(self, callback: Callback, job: Job, event: Event | None, refusable: bool = False) -> Any:
        """`call`, in one step for the plain callbacks that every job meets."""
        watchdog = self._watchdog
        if callback.is_gate or callback.extras:
            return self.call(callback, job, event=event, refusable=refusable)
        nested, function, view = watchdog.inside, callback.function, callback.view
        watchdog.enter(job)
        try:
            return function(view(job))
        except BaseException as error:
            watchdog.inside = False
            return self._failed(callback, job, error, refusable)
        finally:
            watchdog.inside = nested

    def _failed(self, callback: Callback, job: Job, error: BaseException, refusable: bool = False) -> Any:
        self._containment.failed(callback.plugin, callback.topic, job, error, refusable)
        self._holds.call_failed(callback.plugin, job)
        return Failed

    def _open_gate(
        self, callback: Callback, topic: str, job: Job, function: Callable[[], Any], args: tuple[object, ...]
    ) -> None:
        plugin = callback.plugin
        if topic.startswith(DEPENDENCY):
            key = HoldKey("dependency", plugin.name, printable(f"{topic.removeprefix(DEPENDENCY)}={args[0]}"))
        else:
            kind: HoldKind = "prolog" if topic == "job.prolog" else "epilog"
            key = HoldKey(kind, plugin.name, callback.function.__name__)
        self._holds.mark()  # To whoever asks which holds were taken up, this is a call.
        hold = self._holds.take(job, plugin, key, cancellable=key.kind != "epilog")
        if hold.open and hold.gate is None and not hold.cancelled:
            Gate(hold, topic, function)


def matching(callbacks: list[Callback], topic: str) -> list[Callback]:
    """Those whose pattern takes in this topic under `job.dependency` or `job.update`."""
    kind = DEPENDENCY if topic.startswith(DEPENDENCY) else UPDATE
    return [c for c in callbacks if c.topic.startswith(kind) and fnmatchcase(topic, c.topic)]


def check_priority(priority: object) -> int:
    """Arithmetic may well go out of range, so that is no error."""
    if not isinstance(priority, (int, float)) or priority != priority:
        raise Error(f"a priority is a number, not {priority!r}")
    return int(min(max(priority, 0), MAX_PRIORITY))


def _ignore(answer: object, callback: Callback) -> None:
    """Only `Reject` refuses. An author who returns a refusal should hear that it has no effect."""
    if answer is False or isinstance(answer, Exception) or (isinstance(answer, str) and answer):
        what = "False" if answer is False else "a string" if isinstance(answer, str) else "an exception"
        callback.plugin.warn_once(
            f"returned {what} from {callback.topic}, which has no effect: to refuse, raise Reject"
        )


def _bound(callback: Callback, topic: str = "", event: Event | None = None) -> Callable[..., Any]:
    """The callback, with the optional parameters that it takes."""
    extras: dict[str, object] = {}
    if "topic" in callback.extras:
        extras["topic"] = topic or callback.topic
    if "context" in callback.extras:
        context = event.context() if event is not None else None
        extras["context"] = msgspec.to_builtins(context or {}, enc_hook=lambda resources: resources.to_json())
    return partial(callback.function, **extras)
