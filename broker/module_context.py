"""The broker as one module sees it."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.clock import InstanceClock
from fluxlite.broker.damage import SAVE, Damaged, saved_row, saved_value
from fluxlite.broker.identity import Identity
from fluxlite.broker.journal import Journal, OptionalWrites
from fluxlite.broker.log import Level, Log
from fluxlite.broker.routes import Route, routes_of
from fluxlite.broker.runtime import Cancellable, Runtime
from fluxlite.broker.schema import Schema
from fluxlite.broker.slices import Slices, Steps
from fluxlite.broker.timers import Timer, Timers
from fluxlite.config import Config
from fluxlite.messages import Message, Query, Remote
from fluxlite.messages.broker import Outbound

T = TypeVar("T")
Effect = tuple[Callable[..., object], tuple[object, ...]]


class Core(Protocol):
    """What a `Host` needs of `core.Broker`."""

    place: Identity
    config: Config
    journal: Journal
    runtime: Runtime
    clock: InstanceClock
    log: Log
    timers: Timers
    slices: Slices
    deferred: dict[Callable[[], object], "Host"]
    flushes: dict[Callable[[], object], "Host"]
    owing: list["Host"]

    def add_route(self, host: "Host", route: Route, takes: type, method: Callable[..., Any]) -> None: ...
    def post(self, message: Message) -> None: ...
    def ask(self, query: Query[T]) -> T | None: ...
    def serve(self, call: Call, topic: str, body: bytes) -> None: ...
    def wake(self) -> None: ...
    def fail(self, host: "Host", error: Exception) -> None: ...


class Hosted(Protocol):
    """What the broker calls on a `module.Module`."""

    finishes_deferred: bool

    def configure(self, config: Config) -> None: ...
    def configured(self) -> None: ...
    def close(self) -> None: ...


class Host:
    """Everything that a module does goes through here, so that all of it ends with the module."""

    def __init__(self, broker: Core, name: str) -> None:
        self.name = name
        self.place = broker.place
        self.now = broker.clock.now
        self.time_of_day = broker.runtime.time  # This machine's, which can be set.
        self.monotonic = broker.runtime.monotonic
        self.watched = broker.runtime.watched
        self.module: Hosted | None = None
        self.recovery: Steps = ()
        self.open = True
        self.calls: dict[Call, None] = {}  # Those that it has yet to answer.
        self._effects: list[Effect] = []
        self.scope = broker.runtime.open_scope()
        self._broker = broker

    @property
    def config(self) -> Config:
        return self._broker.config

    def log(self, level: Level, text: str) -> None:
        self._broker.log.add(self.now(), self.name, level, text)

    # Messages

    def expose(self, part: object) -> None:
        """Route to the decorated methods of `part`, as to the module's own."""
        kind: type = type(part)
        for name, route, takes in routes_of(kind):
            self._broker.add_route(self, route, takes, getattr(part, name))

    def send(self, message: Message) -> None:
        """Queue `message` for the modules on this broker that handle it. Order is kept."""
        self._broker.post(message)

    def send_to(self, rank: int, message: Remote) -> None:
        """Likewise for the broker of `rank`. Followers reach only themselves and the leader.

        Between a `LinkUp` and the next `LinkDown`, messages arrive in order and once, but the last
        ones may not arrive at all. At other times they are dropped.
        """
        self._broker.post(message if rank == self.place.rank else Outbound(rank, message))

    def ask(self, query: Query[T]) -> T | None:
        """Put a question to a module on this broker, at once. None if no module answers it."""
        return self._broker.ask(query)

    def serve(self, call: Call, topic: str, body: bytes) -> None:
        """Hand a client's request to whichever module serves it."""
        self._broker.serve(call, topic, body)

    # Time

    def defer(self, callback: Callable[[], object]) -> None:
        """Call back when no message waits: once, however often this is asked for until then."""
        self._broker.deferred[callback] = self
        self._broker.wake()

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> Timer:
        self._broker.wake()
        return self._broker.timers.add(self.monotonic() + delay_s, self, callback, args)

    def in_slices(self, steps: Steps) -> None:
        """Take `steps`, over as many turns as they need. Each yields its cost, about in microseconds."""
        self._broker.slices.start(self, steps)

    def recover_in_slices(self, steps: Steps) -> None:
        """From the constructor: the module counts as loaded only after these. Others go on meanwhile."""
        self.recovery = steps

    def dispose(self, items: MutableMapping[Any, Any]) -> None:
        """Free in slices what is of no more use, even once the module has been removed."""
        self._broker.slices.dispose(items)

    # The journal

    @property
    def journal_trouble(self) -> str | None:
        """Why new work must be refused, if it must."""
        return self._broker.journal.trouble

    @property
    def journal_stuck(self) -> bool:
        """Whether commits fail, so that nothing at all can happen to a job."""
        return self._broker.journal.stuck

    @property
    def damage_blocks(self) -> bool:
        """Whether a module has been restarted because its write met a damaged page."""
        return self._broker.journal.damage_blocks

    def damaged(self, cause: str) -> Damaged:
        """What to raise on finding a row that cannot be as it was written. The broker reports it too."""
        return self._broker.journal.note_damage(Damaged(cause))

    def unless_damaged(self) -> OptionalWrites:
        """The writes in this block are dropped, rather than fail the commit, if they meet a damaged page."""
        return self._broker.journal.unless_damaged()

    def migrate(self, schema: Schema) -> None:
        """Create this module's tables, or bring them up to date. Call it in the constructor."""
        self._broker.journal.migrate(schema)

    def query(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        """Read rows. What is written but not yet committed is not seen."""
        return self._broker.journal.query(sql, arguments)

    def write(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Run `sql` for each of `rows` in this turn's transaction."""
        self._broker.journal.write(sql, rows, self)
        self._broker.wake()

    def save(self, key: str, value: object) -> None:
        """Store a small value under this module's name."""
        self.write(SAVE, [saved_row(self.name, key, msgspec.json.encode(value))])

    def saved(self, key: str, kind: type[T]) -> T | None:
        """What was last saved and committed under `key`."""
        rows = self.query("SELECT value, checksum FROM state WHERE module = ? AND key = ?", (self.name, key))
        return msgspec.json.decode(saved_value(self.name, key, *rows[0]), type=kind) if rows else None

    def all_saved(self, kind: type[T], prefix: str = "") -> dict[str, T]:
        """Likewise for every key that begins with `prefix`."""
        sql = "SELECT key, value, checksum FROM state WHERE module = ? AND key BETWEEN ? AND ?"
        rows = self.query(sql, (self.name, prefix, prefix + "\U0010ffff"))
        return {
            key: msgspec.json.decode(saved_value(self.name, key, value, checksum), type=kind)
            for key, value, checksum in rows
        }

    def forget(self, key: str) -> None:
        """Remove what was saved under `key`."""
        self.write("DELETE FROM state WHERE module = ? AND key = ?", [(self.name, key)])

    def before_commit(self, callback: Callable[[], object]) -> None:
        """Call back once, just before the commit, to write what has gathered in this turn."""
        self._broker.flushes[callback] = self
        self._broker.wake()

    def after_commit(self, effect: Callable[..., object], *args: object) -> None:
        """Call `effect(*args)` when all that led here is durable. All output goes this way."""
        if not self._effects:
            self._broker.owing.append(self)
            self._broker.wake()
        self._effects.append((effect, args))

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def reply(self, call: Call, reply: Reply) -> None:
        if call.reads and self._broker.journal.stuck:
            call.deliver(reply)
        else:
            self.after_commit(call.deliver, reply)

    # The outside, for the thin layers that do I/O

    def watch(self, fd: int, events: int, callback: Callable[[int], object]) -> None:
        """Call `callback(ready)` while `fd` is ready for `events`, which are epoll's. A task costs less."""
        self.scope.watch(fd, events, lambda ready: self.run(callback, ready))

    def unwatch(self, fd: int) -> None:
        """Call this before closing `fd`."""
        self.scope.watch(fd, 0, lambda ready: None)

    def start_task(self, task: Callable[[], Awaitable[None]]) -> Cancellable:
        """Run `task()` under trio, between turns. It ends with the module, which fails if it raises."""

        async def contained() -> None:
            try:
                await task()
            except Exception as error:
                self._broker.fail(self, error)

        return self.scope.start_task(contained)

    def run(self, callback: Callable[..., object], *args: object) -> None:
        """Call into the module. If it raises, it is restarted from the journal."""
        if self.open:
            try:
                callback(*args)
            except Exception as error:
                self._broker.fail(self, error)
