"""Queues (RFC 33): whether each takes jobs, whether it starts them, and waiting for it to empty."""

from collections import Counter
from collections.abc import Callable

import msgspec

from fluxlite.broker.call import Call
from fluxlite.broker.module import Request, handles, serves
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.config.policy import default_duration, limits_of
from fluxlite.errors import Error
from fluxlite.formats.jobspec import Summary
from fluxlite.formats.text import nearest, printable
from fluxlite.messages.jobs import Quiesce, Quiesced
from fluxlite.plugins.job_manager.model.job import Job
from fluxlite.plugins.job_manager.requests import AwaitQueues, QueueStatus, SetQueues
from fluxlite.plugins.job_manager.table import JobTable


class Switches(msgspec.Struct):
    """Each is None, or the reason for it."""

    disabled: str | None = None
    stopped: str | None = None


class Queues:
    def __init__(self, host: Host, table: JobTable) -> None:
        self._host = host
        self._table = table
        self._switches = self._host.saved("queues", dict[str, Switches]) or {}
        self._names = list(self._host.config.queues) or [""]
        self._waiters: dict[object, Callable[[], bool]] = {}
        self._calls: dict[object, dict[Call, None]] = {}  # All that ask the same share one waiter.
        self._quiescing = False
        began = self._host.saved("epoch", float)
        if began is not None and self._host.config.job_manager.stop_queues_on_restart:
            for name in self._names:
                switches = self._switches.setdefault(name, Switches())
                if switches.stopped is None:
                    switches.stopped = "stopped by stop-queues-on-restart"
            self._host.save("queues", self._switches)

    def configure(self, config: Config) -> None:
        default = config.policy.jobspec.defaults.system.queue
        if default is not None and default not in config.queues:
            raise Error(f"policy.jobspec.defaults.system.queue: there is no queue {default}")
        if "" in config.queues:
            raise Error("queues: a queue needs a name")
        names = list(config.queues) or [""]
        if names != self._names:
            self._names = names
            self._table.touch_waiting()

    # For jobs

    def defaults(self, summary: Summary) -> dict[str, object]:
        """What the site's policy adds to a jobspec."""
        config = self._host.config
        queue = summary.queue or config.policy.jobspec.defaults.system.queue or ""
        changes: dict[str, object] = {"attributes.system.queue": queue} if queue != summary.queue else {}
        if not summary.duration and (duration := default_duration(config, queue)):
            changes["attributes.system.duration"] = duration
        return changes

    def check_open(self, name: str) -> None:
        if name not in self._names:
            self._refuse_name(name)
        switches = self._switches.get(name)
        if switches is not None and switches.disabled is not None:
            raise Error(f"job submission{f' to {name}' if name else ''} is disabled: {switches.disabled}")

    def exists(self, name: str) -> bool:
        return name in self._names

    def enabled(self) -> list[str]:
        """The queues that take jobs, the default first."""
        default = self._host.config.policy.jobspec.defaults.system.queue
        names = [name for name in self._names if self._switches.get(name, Switches()).disabled is None]
        return sorted(names, key=lambda name: name != default)

    def stop_reason(self, name: str) -> str | None:
        """None unless `queue start` has something to undo."""
        switches = self._switches.get(name)
        return None if switches is None else switches.stopped

    def why_stopped(self, name: str) -> str | None:
        """None if the queue's jobs may start."""
        if name in self._switches and (reason := self.stop_reason(name)) is not None:
            return reason
        if name and name not in self._names:
            return "it is no longer configured"
        return "the instance is shutting down" if self._quiescing else self._host.journal_trouble

    def _refuse_name(self, name: str) -> None:
        if not name:
            raise Error(f"there is no default queue: choose one of {', '.join(self._names)} with --queue")
        raise Error(f"there is no queue {printable(name)}{nearest(name, self._names)}")

    def _named(self, names: list[str] | None) -> list[str]:
        named = list(dict.fromkeys(self._names if names is None else names))
        for name in named:
            if name not in self._names:
                self._refuse_name(name)
        return named

    # For clients

    @serves("queue.set")
    def set_switches(self, call: Call, request: SetQueues) -> None:
        for name in self._named(request.names):
            switches = self._switches.setdefault(name, Switches())
            if request.enabled is not None:
                switches.disabled = None if request.enabled else request.reason
            if request.started is not None:
                switches.stopped = None if request.started else request.reason
        self._host.save("queues", self._switches)
        if request.started is not None:
            self._table.touch_waiting()
        call.reply(self._statuses(self._named(request.names)))

    @serves("queue.status", guests=True, reads=True)
    def status(self, call: Call, request: Request) -> None:
        call.reply(self._statuses(self._names))

    def _statuses(self, names: list[str]) -> list[QueueStatus]:
        config, running, statuses = self._host.config, self._running(), []
        for name in names:
            switches, limits = self._switches.get(name, Switches()), limits_of(config, name)
            statuses.append(
                QueueStatus(
                    name=name,
                    enabled=switches.disabled is None,
                    disable_reason=switches.disabled or "",
                    started=switches.stopped is None,
                    stop_reason=switches.stopped or "",
                    default=name == config.policy.jobspec.defaults.system.queue,
                    requires=config.queues[name].requires if name else (),
                    default_duration=default_duration(config, name),
                    limit_duration=limits.duration,
                    limits=limits.sizes,
                    pending=self._table.in_queue[name] - running[name],
                    running=running[name],
                )
            )
        return statuses

    def _running(self) -> Counter[str]:
        return Counter(job.summary.queue for job in self._table.running.values())

    @serves("queue.drain", guests=True, reads=True)
    def drain(self, call: Call, request: AwaitQueues) -> None:
        names = self._named(request.names) if request.names else None
        self._reply_when(call, "drain", names, lambda: not self._active(names))

    @serves("queue.idle", guests=True, reads=True)
    def idle(self, call: Call, request: AwaitQueues) -> None:
        names = self._named(request.names) if request.names else None
        jobs = self._table.running.values()
        self._reply_when(
            call, "idle", names, lambda: not any(names is None or job.summary.queue in names for job in jobs)
        )

    def _active(self, names: list[str] | None) -> int:
        return len(self._table.active) if names is None else sum(self._table.in_queue[name] for name in names)

    def _reply_when(self, call: Call, what: str, names: list[str] | None, holds: Callable[[], bool]) -> None:
        key = what, frozenset(names or ())

        def reply() -> bool:
            if done := not self._calls[key] or holds():
                for each in self._calls.pop(key):
                    each.reply(self._active(names))
            return done

        calls = self._calls.setdefault(key, {})
        calls[call] = None
        call.on_abandon = lambda: calls.pop(call, None)
        self._waiters[key] = reply
        self.wake_waiters()

    @handles
    def quiesce(self, message: Quiesce) -> None:
        def answer() -> bool:
            if done := message.keep_jobs or self._table.running.keys() <= self._table.stalled:
                self._host.after_commit(self._host.send, Quiesced())
            return done

        self._quiescing = True
        self._table.touch_waiting()
        if not message.keep_jobs:
            self._table.walk(self._cancel_for_shutdown, sorted(self._table.running))
        self._waiters[Quiesce] = answer
        self.wake_waiters()

    def _cancel_for_shutdown(self, job: Job) -> None:
        if job.state == "RUN":
            self._table.raise_exception(job, "cancel", "the instance was shut down")

    def wake_waiters(self) -> None:
        # Not at once: the scheduler may be about to start the next job.
        if self._waiters:
            self._host.before_commit(self._check_waiters)

    def _check_waiters(self) -> None:
        self._waiters = {key: answer for key, answer in self._waiters.items() if not answer()}
