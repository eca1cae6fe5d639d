"""A broker with the real job manager, and stand-ins for all the other modules."""

from typing import Any

import msgspec

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.journal import Journal
from fluxlite.broker.log import Record
from fluxlite.broker.module import handles
from fluxlite.broker.virtual import OWNER
from fluxlite.config import Config
from fluxlite.messages.jobs import Committed
from fluxlite.plugins.job_manager import JobManager
from fluxlite.plugins.job_manager.store.schema import SCHEMA
from fluxlite.sim.trials.job_manager.neighbours import Others, Scheduler
from fluxlite.sim.trials.job_manager.nodes import Nodes
from fluxlite.sim.trials.trial import Broken, Note, WatchedBroker
from fluxlite.testing._runtime import TaskRuntime

NODES = 3


class Sent:
    """A request, and its reply once that has come."""

    def __init__(self, userid: int, payload: bytes) -> None:
        self.reply: Reply | None = None
        self.call = Call(userid, userid == OWNER, payload, self._answered)

    def _answered(self, reply: Reply) -> None:
        self.reply = reply

    @property
    def result(self) -> Any:
        """As plain JSON values."""
        if self.reply is None or self.reply.error is not None:
            raise Broken("access", f"a request that is due a result has {self.reply}")
        return msgspec.json.decode(msgspec.json.encode(self.reply.result))


class Leader:
    def __init__(self, config: Config, note: Note | None) -> None:
        self.runtime = TaskRuntime()
        self.broker = broker = WatchedBroker(
            lambda message: self.nodes.take(message),
            note,
            config=config,
            hosts=[f"node{rank}" for rank in range(NODES)],
            journal=Journal.in_memory(SCHEMA),
            runtime=self.runtime,
        )
        self.nodes = Nodes(broker.own)
        self.scheduler, self.others = Scheduler(broker.own), Others(broker.own)
        self.changed: set[int] = set()  # The jobs with entries that have not been read.
        self.records: list[Record] = []
        broker.log.listeners.append(self.records.append)
        for part in self, self.nodes, self.scheduler, self.others:
            broker.own.expose(part)

    @handles
    def committed(self, message: Committed) -> None:
        self.changed.update(message.changed)

    @property
    def now(self) -> float:
        return self.runtime.clock

    def start(self) -> None:
        self.nodes.ready = set()
        self.broker.load("job-manager", JobManager)
        self.scheduler.start()

    def stop(self) -> None:
        """Between two turns, this is the same as a crash."""
        self.broker.remove("job-manager")
        self.settle()

    def close(self) -> None:
        self.runtime.close()
        self.broker.journal.close()

    def settle(self) -> None:
        while True:
            self.broker.turn()
            if self.runtime.has_work:
                self.runtime.run_tasks()
            if not (self.broker.busy or self.broker.slices or self.broker.timers.next_due <= self.now):
                return

    def advance(self, seconds: float) -> None:
        end = self.now + seconds
        while self.now < end:
            self.runtime.clock = max(self.now, min(self.broker.timers.next_due, end))
            self.settle()

    def send(self, topic: str, body: dict[str, Any], userid: int, payload: bytes) -> Sent:
        """No turn is taken."""
        sent = Sent(userid, payload)
        self.broker.serve(sent.call, topic, msgspec.json.encode(body))
        return sent

    def peek(self, topic: str, userid: int = OWNER, /, **body: object) -> Reply:
        """The reply to a request that only reads, with no turn."""
        service, sent = self.broker.services[topic], Sent(userid, b"")
        if not (userid == OWNER or service.route.guests):
            raise Broken("access", f"{topic} is refused to guests")
        service.method(sent.call, service.decoder.decode(msgspec.json.encode(body)))
        if sent.reply is None:
            raise Broken("progress", f"{topic} is not answered")
        return sent.reply
