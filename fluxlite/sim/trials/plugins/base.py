"""As much of `fluxlite.jobtap.Instance` and `Job` as the built-in plugins use, with no job manager behind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

import msgspec

from fluxlite.formats.resource_set import ResourceSet
from fluxlite.jobtap import Plugin, Reject
from fluxlite.plugins.job_manager.jobtap.topics import subscriptions
from fluxlite.sim.trials.trial import Note, Trial, expect

T = TypeVar("T")
Effect = tuple[Any, ...]  # What a plugin asks for, and the arguments.


@dataclass(eq=False)
class Job:
    id: int
    effects: list[Effect] = field(repr=False)
    userid: int = 1
    state: str = "SCHED"
    priority: int = 16
    urgency: int = 16
    queue: str = ""
    t_submit: float = 0.0
    duration: float = 0.0
    ncores: int = 1
    ngpus: int = 0
    gpu_share: float = 0.0
    pools: dict[str, int] = field(default_factory=dict)
    reservation: str = ""
    bypass: bool = False
    R: ResourceSet | None = None
    held: ResourceSet | None = None

    @property
    def f58(self) -> str:
        return f"f{self.id}"

    def raise_exception(self, kind: str, note: str) -> None:
        self.effects.append((kind, self.id, note))

    def reconsider(self) -> None:
        self.effects.append(("reconsider", self.id))

    def reprioritize(self) -> None:
        self.effects.append(("reprioritize", self.id))


class PluginTrial(Trial):
    """It is the plugin's `instance` too."""

    plugin: Any

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.active: dict[int, Any] = {}
        self.effects: list[Effect] = []
        self.due: list[Effect] = []
        self.clock = 1_000_000.0
        self.timers: list[tuple[float, Callable[..., object], tuple[object, ...]]] = []
        self.slices: list[Iterable[object]] = []
        self.last_id = 0
        self._saved: dict[str, bytes] = {}
        self._silent: set[object] = set()

    def load(self, kind: type[Plugin], **settings: object) -> None:
        """In place of the last, which is told of every job. Raises `Reject`, and then that one stays."""
        plugin = kind.__new__(kind)
        vars(plugin).update(settings, instance=self)
        timers, self.timers = self.timers, []
        try:
            kind.__init__(plugin)
        except Reject:
            self.timers = timers
            raise
        self.plugin, self.slices = plugin, []
        hashable: type = kind
        self._callbacks = {each.topic: getattr(plugin, each.method) for each in subscriptions(hashable)}
        for job in self.active.values():
            self.call("job.new", job)

    def refusal(self, action: Callable[..., object], *args: object, **keywords: object) -> str | None:
        try:
            action(*args, **keywords)
        except Reject as error:
            return str(error)
        return None

    def call(self, topic: str, *args: object) -> Any:
        callback = self._callbacks.get(topic)
        answer = callback(*args) if callback and callback not in self._silent else None
        if self.note:
            self.note(f"{topic}{args}: {answer!r}")
        return answer

    def add_job(self, kind: Callable[..., T], **fields: object) -> T:
        self.last_id += 1
        job = self.active[self.last_id] = kind(self.last_id, self.effects, t_submit=self.clock, **fields)
        return job

    def some_job(self, state: str) -> Any:
        jobs = [job for job in self.active.values() if job.state == state]
        return self.random.choice(jobs) if jobs else None

    def settle(self) -> None:
        while self.slices:
            for _ in self.slices.pop(0):
                pass

    def advance(self, seconds: float) -> None:
        end = self.clock + seconds
        while self.timers and (first := min(self.timers, key=lambda timer: timer[0]))[0] <= end:
            self.timers.remove(first)
            self.clock, callback, args = first
            callback(*args)
            self.settle()
        self.clock = end

    def play(self) -> None:
        self.act()
        self.settle()
        self.compare()

    def compare(self) -> None:
        expect("plugins", "what the plugin asks for", self.effects, self.due)
        self.effects.clear()
        self.due.clear()

    # What the plugin calls

    def now(self) -> float:
        return self.clock

    def job(self, id: int) -> Any:
        return self.active.get(id)

    def each_job(self) -> Iterator[Any]:
        return iter(self.active.values())

    def running_jobs(self) -> list[Any]:
        return [job for job in self.active.values() if job.held]

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> object:
        self.timers.append((self.clock + delay_s, callback, args))
        return self.timers[-1]

    def in_slices(self, steps: Iterable[object]) -> None:
        self.slices.append(steps)

    def listen(self, wanted: bool, *callbacks: object) -> None:
        self._silent = self._silent - {*callbacks} if wanted else self._silent | {*callbacks}

    def save(self, key: str, value: object) -> None:
        self._saved[key] = msgspec.json.encode(value)

    def saved(self, key: str, kind: type[T]) -> T | None:
        return msgspec.json.decode(self._saved[key], type=kind) if key in self._saved else None
