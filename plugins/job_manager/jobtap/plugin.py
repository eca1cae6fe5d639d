"""One load of one plugin: its callbacks, and what must end with it."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import msgspec

from fluxlite import jobtap
from fluxlite.broker.module_context import Host
from fluxlite.formats.job_map import JobMap
from fluxlite.plugins.job_manager.jobtap.loader import Source
from fluxlite.plugins.job_manager.jobtap.topics import subscriptions
from fluxlite.plugins.job_manager.model.job import HoldKey, Job
from fluxlite.plugins.job_manager.model.sweep import Sweep

View = Callable[[Job], jobtap.Job]
SweepView = Callable[[Sweep], jobtap.Sweep]
Action = tuple[Callable[..., object], tuple[object, ...]]


class Callback(msgspec.Struct, frozen=True):
    plugin: "LoadedPlugin"
    topic: str
    function: Callable[..., Any]
    view: View  # Makes what the function is handed for a job.
    is_gate: bool
    extras: tuple[str, ...]


class StagedJob(msgspec.Struct):
    actions: list[Action] = []
    resumed: Sequence[HoldKey] = ()  # The holds that the plugin has been asked to take up.
    holds: dict[HoldKey, jobtap.Hold] = {}


class Staging(msgspec.Struct):
    """What a plugin asks for while it is being loaded. It is carried out only if the whole load succeeds."""

    actions: list[Action] = []
    jobs: JobMap[StagedJob] = msgspec.field(default_factory=JobMap)
    failure: Exception | None = None  # The first.
    saved: dict[str, bytes] = {}
    rows: dict[str, dict[str, bytes | None]] = {}  # By table. None: removed.
    job_data: dict[tuple[int, str], Any] = {}

    def of(self, job: Job) -> StagedJob:
        if (staged := self.jobs.get(job.id)) is None:
            staged = self.jobs[job.id] = StagedJob()
        return staged


class LoadedPlugin:
    made: jobtap.Plugin
    sweep_view: SweepView

    def __init__(self, host: Host, source: Source) -> None:
        self._host = host
        self.source = source
        self.name = source.name
        self.callbacks: list[Callback] = []
        self.switched_off: set[Callable[..., object]] = set()
        self.pending: dict[Pending, None] = {}
        self.open_holds = 0
        self.writes = 0  # How often it has saved something.
        self.staging: Staging | None = None  # Until it is installed.
        self.failure: str | None = None  # Why it is suspended, if it is.
        self.removed = False  # It only lives on to finish its holds.
        self.when_idle: Callable[[], object] | None = None  # Called whenever its last hold has gone.
        self.closed = False
        self.warned: set[str] = set()

    def bind(self, made: jobtap.Plugin, view: View, sweep_view: SweepView) -> None:
        self.made, self.sweep_view = made, sweep_view
        kind: type = type(made)
        self.callbacks = [
            Callback(self, topic, MethodType(getattr(kind, method), made), view, is_gate, extras)
            for topic, method, is_gate, extras in subscriptions(kind)
        ]

    @property
    def listening(self) -> list[Callback]:
        return [callback for callback in self.callbacks if callback.function not in self.switched_off]

    def listens_to(self, *prefixes: str) -> bool:
        """Or may, once it has switched a callback on."""
        return any(callback.topic.startswith(prefixes) for callback in self.callbacks)

    def do(self, action: Callable[..., object], *args: object) -> None:
        """Now, or if the plugin is being loaded, when that has succeeded."""
        if self.staging is None:
            action(*args)
        else:
            self.staging.actions.append((action, args))

    def do_to(self, job: Job, action: Callable[..., object], *args: object) -> None:
        """Likewise for what concerns one job, of which there may be a million."""
        if self.staging is None:
            action(*args)
        else:
            self.staging.of(job).actions.append((action, args))

    def hold_gone(self) -> None:
        self.open_holds -= 1
        if not self.open_holds and self.when_idle is not None:
            self.when_idle()

    def warn_once(self, mistake: str) -> None:
        if mistake not in self.warned:
            self.warned.add(mistake)
            self._host.log("warning", f"plugin {self.name} {mistake}")

    def close(self) -> None:
        self.closed = True
        for pending in list(self.pending):
            pending.cancel()
        if not self.open_holds:
            self.free_maps()
        elif not self.removed:  # One that was removed finishes its own, even those that another takes up.
            self.when_idle = self.free_maps

    def free_maps(self) -> None:
        """A plugin is in a cycle, so what it has for each job would stay until a full collection."""
        if self.staging is not None:
            self._host.dispose(self.staging.jobs)
        for kept in vars(self.made).values() if self.callbacks else ():
            if type(kept) is JobMap:
                self._host.dispose(kept)


class Pending:
    """A plugin's timer or task. The plugin knows it until it is done, so as to end it if need be."""

    def __init__(self, plugin: LoadedPlugin) -> None:
        self._plugin = plugin
        self.underlying: jobtap.Handle | None = None
        if not plugin.closed:  # Its tasks may still be unwinding.
            plugin.pending[self] = None

    @property
    def wanted(self) -> bool:
        return self in self._plugin.pending

    def done(self) -> None:
        self._plugin.pending.pop(self, None)

    def cancel(self) -> None:
        self.done()
        if self.underlying is not None:
            self.underlying.cancel()
