"""The broker's core: routing, the life of modules, and the turn.

A turn delivers every queued message, commits all that the modules wrote in one transaction, and
only then lets their effects out. That is invariant I6, durable before visible, and it is why
commits cost so little for each job: the busier the broker, the more a turn holds.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.clock import TOLERANCE_S, InstanceClock, Setting
from fluxlite.broker.forwarding import Forward
from fluxlite.broker.identity import Identity
from fluxlite.broker.journal import BadStatement, Journal
from fluxlite.broker.log import Log
from fluxlite.broker.module import Module
from fluxlite.broker.module_context import Host, Hosted
from fluxlite.broker.routes import Route
from fluxlite.broker.runtime import Runtime
from fluxlite.broker.schema import transaction
from fluxlite.broker.slices import Slices, TurnTimes
from fluxlite.broker.timers import Timer, Timers
from fluxlite.config import Config
from fluxlite.errors import Error
from fluxlite.messages import Message, Query
from fluxlite.messages.broker import JobsAreRunning, JournalChanged, ModuleLoaded, ModuleRemoved

T = TypeVar("T")
Factory = Callable[[Host], Module]

MOST_ROUNDS = 3  # Of timers in a turn, so that what falls due during a long one shares its commit.
MOST_RESTARTS = 5
RESTART_WINDOW_S = 60.0
JOURNAL_RETRY_S = 0.5


class Service(NamedTuple):
    host: Host
    route: Route
    decoder: "msgspec.json.Decoder[Any]"
    method: Callable[[Call, Any], None]


class Broker:
    def __init__(self, place: Identity, config: Config, journal: Journal, runtime: Runtime) -> None:
        self.place = place
        self.config = config
        self.journal = journal
        self.runtime = runtime
        self.clock = InstanceClock(runtime)
        self.log = Log()
        self.timers = Timers()
        self.modules: dict[str, Host] = {}
        self.restarting: set[str] = set()  # Stopped, and loaded again after the commit.
        self.services: dict[str, Service] = {}
        self.deferred: dict[Callable[[], object], Host] = {}
        self.flushes: dict[Callable[[], object], Host] = {}
        self.owing: list[Host] = []  # Those with effects that wait for the commit.
        self._handlers: dict[type, tuple[tuple[Host, Callable[[Any], Any]], ...]] = {}
        self._queue: deque[Message] = deque()
        self._factories: dict[str, Factory] = {}
        self._failures: dict[str, list[float]] = {}
        self._asleep = True
        self._journal_retry: Timer | None = None
        self._trouble: str | None = None
        self._damage_logged = self._clock_differs = False
        self._clock_passed: float | None = None  # None unless the clock is stored.
        self.own = Host(self, "broker")
        self.slices = Slices(self.own)
        self.turn_times = TurnTimes()

    # The clock

    def resume_clock(self) -> None:
        """Carry on the last leader's, whatever the time of day says now."""
        if (setting := self.own.saved("clock", Setting)) is not None:
            self.clock.resume(setting, self.own.saved("clock-passed", float) or 0.0)
        if setting != self.clock.setting:
            self.own.save("clock", self.clock.setting)
        self._clock_passed = 0.0
        self._tell_of_clock(self.clock.setting)

    def _mark_clock(self) -> None:
        """Keep a time in the journal that no timestamp there has passed, for at most one row a second."""
        if self._clock_passed is not None and not 0 <= self._clock_passed - self.clock.now() <= TOLERANCE_S:
            self._clock_passed = self.clock.now() + TOLERANCE_S
            self.own.save("clock-passed", self._clock_passed)

    def _review_clock(self) -> None:
        if not self.clock.review(self._is_idle):
            return
        self.timers.ring_alarms()
        setting = self.clock.setting
        if self.place.persistent and not self.place.rank:
            self.own.save("clock", setting)
        self._tell_of_clock(setting)

    def _tell_of_clock(self, setting: Setting) -> None:
        if abs(setting.ahead_s) >= TOLERANCE_S and not self._clock_differs:
            how = f"{abs(setting.ahead_s):.0f} s {'behind' if setting.ahead_s > 0 else 'ahead of'}"
            self.own.log(
                "warning",
                f"this machine's clock has been set, and is {how} the instance's."
                " The instance's follows it only while no job is running",
            )
        self._clock_differs = abs(setting.ahead_s) >= TOLERANCE_S

    def _is_idle(self) -> bool:
        return bool(self.place.rank) or self.ask(JobsAreRunning()) is False

    # Modules

    def load(self, name: str, factory: Factory) -> None:
        """Start a module from what is committed. If that raises, nothing of it is left."""
        for _ in self._load(name, factory):
            pass

    def _load(self, name: str, factory: Factory) -> Iterator[int]:
        if name in self.modules:
            raise Error(f"module {name} is already loaded")
        host, config = Host(self, name), self.config
        try:
            with transaction(self.journal.database):  # For its migrations.
                host.module = module = factory(host)
                if not host.recovery:
                    self._open(host, module)
            for cost in host.recovery:
                yield cost
                if not host.open:
                    raise Error(f"module {name} failed as it started: see fluxlite dmesg")
            if host.recovery:
                self._open(host, module)
        except GeneratorExit:  # The broker has gone.
            raise
        except BaseException:
            self._discard(host)
            raise
        self.modules[name] = host
        self._factories[name] = factory
        self.post(ModuleLoaded(name))
        if self.config is not config:
            host.run(module.configured)

    def _open(self, host: Host, module: Module) -> None:
        host.expose(module)
        module.configure(self.config)

    def remove(self, name: str) -> None:
        """Stop a module. What it has done so far is committed as usual."""
        host = self.modules.get(name)
        if host is None:
            raise Error(f"module {name} is not loaded")
        while host.module is not None and host.module.finishes_deferred and host in self.deferred.values():
            self._run_calls(self.deferred, host)
        self._run_calls(self.flushes, host)
        self._detach(host)

    def _run_calls(self, calls: dict[Callable[[], object], Host], host: Host) -> None:
        for callback in [callback for callback, owner in calls.items() if owner is host]:
            if calls.pop(callback, None) is not None:
                host.run(callback)

    def reload(self, name: str, factory: Factory | None, done: Callable[[Exception | None], object]) -> None:
        """Replace a module, across a commit so that the new one finds all that the old one wrote."""
        self.remove(name)
        self._restart(name, factory or self._factories[name], done)

    def fail(self, host: Host, error: Exception) -> None:
        """Restart a module that raised. Its state is suspect, so nothing more of it gets out."""
        self.own.log("err", f"module {host.name} failed:\n{''.join(traceback.format_exception(error))}")
        if host is self.own or not host.open:
            return
        self._discard(host)
        if host.name in self.restarting:  # It was still recovering, and `_restart` will see to it.
            return
        now = self.runtime.monotonic()
        recent = [when for when in self._failures.get(host.name, ()) if when > now - RESTART_WINDOW_S]
        self._failures[host.name] = [*recent, now]
        if len(recent) >= MOST_RESTARTS:
            self.own.log("err", f"module {host.name} keeps failing, and is left unloaded")
        elif host.name in self._factories:
            self._restart(host.name, self._factories[host.name], lambda error: None)

    def _restart(self, name: str, factory: Factory, done: Callable[[Exception | None], object]) -> None:
        def load() -> Iterator[int]:
            failure = None
            try:
                yield from self._load(name, factory)
            except Exception as error:
                failure = error
                self.own.log("err", f"module {name} did not start:\n{traceback.format_exc()}")
                self.post(ModuleRemoved(name))
            self.restarting.discard(name)
            done(failure)

        def begin() -> None:
            steps = load()
            if next(steps, None) is not None:  # Only a module that recovers in slices has any.
                self.own.in_slices(steps)

        self.restarting.add(name)
        self.own.after_commit(begin)

    def _discard(self, host: Host) -> None:
        """To a module this is a crash: what it wrote since the last commit goes, with its effects."""
        self.journal.take_back(host)
        host.take_effects()
        self._detach(host)

    def _detach(self, host: Host) -> None:
        host.open = False
        for kind, handlers in list(self._handlers.items()):
            self._handlers[kind] = tuple(handler for handler in handlers if handler[0] is not host)
        self.services = {
            topic: service for topic, service in self.services.items() if service.host is not host
        }
        try:
            if host.module is not None:
                host.module.close()
        except Exception:
            self.own.log("err", f"module {host.name} did not close:\n{traceback.format_exc()}")
        host.scope.close()
        for call in host.calls:
            host.after_commit(call.deliver, Reply(error=f"module {host.name} was stopped", again=True))
        if self.modules.get(host.name) is host:
            del self.modules[host.name]
            self.post(ModuleRemoved(host.name))

    def configure(self, config: Config) -> None:
        """Give every module a new configuration, or none of them."""
        old, self.config = self.config, config
        offered: list[Hosted] = []
        try:
            for host in list(self.modules.values()):
                assert host.module is not None
                offered.append(host.module)
                host.module.configure(config)
        except Exception:
            self.config = old
            for module in offered:
                try:
                    module.configure(old)
                except Error as error:
                    self.own.log("warning", f"the old configuration stays, but: {error}")
            raise
        for host in list(self.modules.values()):
            assert host.module is not None
            host.run(host.module.configured)

    # Routing

    def add_route(self, host: Host, route: Route, takes: type, method: Callable[..., Any]) -> None:
        if route.topic:
            if route.topic in self.services:
                raise Error(f"module {self.services[route.topic].host.name} already serves {route.topic}")
            self.services[route.topic] = Service(host, route, msgspec.json.Decoder(takes), method)
            return
        others = self._handlers.get(takes, ())
        if others and issubclass(takes, Query):
            raise Error(f"module {others[0][0].name} already does that work: remove it first")
        self._handlers[takes] = (*others, (host, method))

    def post(self, message: Message) -> None:
        self._queue.append(message)
        if self._asleep:
            self.wake()

    def ask(self, query: Query[T]) -> T | None:
        for host, method in self._handlers.get(type(query), ()):
            try:
                answer: T = method(query)
            except Exception as error:
                self.fail(host, error)
            else:
                return answer
        return None

    def serve(self, call: Call, topic: str, body: bytes) -> None:
        """Take a client's request. `body` is JSON."""
        service = self.services.get(topic)
        if service is None:
            if not self.ask(Forward(call, topic, body)):
                cause = f"no module that is loaded serves {topic}"
                if self.journal.damage is not None:  # That may be why.
                    cause += f", and {self.journal.damage}: see fluxlite dmesg"
                call.deliver(Reply(error=cause, again=bool(self.restarting)))
            return
        host, route, decoder, method = service
        if not (call.is_owner or route.guests):
            call.deliver(Reply(error=f"permission denied: {topic} is for the instance's owner"))
            return
        if not route.reads:
            if self.journal.stuck:
                call.deliver(Reply(error=self.journal.trouble))
                return
            self.journal.look_for_files()
            self._review_clock()
        try:
            request = decoder.decode(body)
        except (ValueError, RecursionError) as error:
            call.deliver(Reply(error=f"bad {topic} request: {error}"))
            return
        call.host, call.reads = host, route.reads
        host.calls[call] = None
        try:
            method(call, request)
        except Error as error:
            call.refuse(str(error).encode(errors="backslashreplace").decode())
        except Exception as error:
            call.deliver(Reply(error=f"module {host.name} failed on this request: see fluxlite dmesg"))
            self.fail(host, error)

    # The turn

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self.runtime.wake()

    def turn(self) -> None:
        """Do all that can be done now. Call it again after `wake`, or at `timers.next_due`."""
        self._asleep = False
        self._review_clock()
        for _ in range(MOST_ROUNDS):
            self.timers.fire(self.runtime.monotonic())
            while (self._queue or self.deferred) and self.step():
                pass
            if self.timers.next_due > self.runtime.monotonic():
                break
        while True:
            while self.step():
                pass
            if self.clock.is_slow:  # A job may just have started.
                self._review_clock()
            if not self.commit() or not self.busy:
                break
        self._asleep = True

    @property
    def busy(self) -> bool:
        return bool(self._queue or self.deferred or self.flushes or self.owing or self.journal.pending)

    def step(self) -> bool:
        """Deliver one message, or else make one deferred call. False if there was neither."""
        if self._queue:
            message = self._queue.popleft()
            for host, method in self._handlers.get(type(message), ()):
                try:
                    if host.open:
                        method(message)
                except Exception as error:
                    self.fail(host, error)
            return True
        calls = self.deferred or self.flushes
        if not calls:
            return False
        callback = next(iter(calls))
        calls.pop(callback).run(callback)
        return True

    def commit(self) -> bool:
        """Commit, then let effects out. False while the disk fails. Call it only when `step` is done."""
        if self._journal_retry is not None and self.journal.stuck:
            return False
        if self.journal.pending:
            self._mark_clock()
        committed = self.journal.commit()
        if self.journal.trouble or self._trouble:
            self._watch_journal()
        if self.journal.damage is not None and not self._damage_logged:
            self._damage_logged = True
            self.own.log("err", f"{self.journal.damage}. Stop the broker, and run `fluxlite recover`")
        if self.journal.rejected is not None:
            self._reject(self.journal.rejected)
            return True  # The turn goes on, and commits what the others wrote.
        if committed and self.owing:
            # Take them all first: an effect that one of these causes belongs to the next commit.
            due = [(host, host.take_effects()) for host in self.owing]
            self.owing = []
            for host, effects in due:
                for effect, args in effects:
                    try:
                        effect(*args)
                    except Exception as error:
                        self.fail(host, error)
        return committed

    def _reject(self, error: BadStatement) -> None:
        """Treat the writer as if it had raised. Its answered requests are refused: a repeat would fail."""
        host = error.writer if isinstance(error.writer, Host) else self.own
        cause = ", since the journal is damaged" if error.is_damage else ""
        for call in list(host.calls):
            if call.answered and not call.reads:
                call.deliver(
                    Reply(error=f"module {host.name} failed on this request{cause}: see fluxlite dmesg")
                )
            elif not host.open:
                call.deliver(Reply(error=f"module {host.name} was stopped", again=True))
        if not host.open:
            host.take_effects()
        self.fail(host, error)

    def _watch_journal(self) -> None:
        trouble = self.journal.trouble
        if trouble is not None and self._journal_retry is None:
            self._journal_retry = self.own.call_later(JOURNAL_RETRY_S, self._retry_journal)
        if trouble != self._trouble:
            self._trouble = trouble
            self.own.log("err" if trouble else "info", trouble or "the journal can be written again")
            self.post(JournalChanged(trouble))

    def _retry_journal(self) -> None:
        self._journal_retry = None
        self.journal.recover()
