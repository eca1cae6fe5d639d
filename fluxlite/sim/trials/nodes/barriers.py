"""The leader's job-exec passes barriers, messages and the first exit among the shells of each job."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random

from fluxlite.broker.module import Module, handles
from fluxlite.messages import Message
from fluxlite.messages.broker import Linked, LinkUp, Outbound
from fluxlite.messages.exec import TASKS, Key, NodeHello
from fluxlite.messages.jobs import Committed, RaiseException
from fluxlite.messages.peers import Arrived, Delivered, FirstExit, Released, Sent, TaskExited
from fluxlite.messages.streams import AskOutput
from fluxlite.plugins.job_exec.core import JobExec
from fluxlite.sim.trials.nodes.job_exec import ScriptedSpawner
from fluxlite.sim.trials.trial import Note, Trial, WatchedBroker, expect, move

LINKED = [2, 4, 5]
WIDE_NODES = 3
MOST_VALUE_BYTES = 4


@dataclass
class Attempt:
    key: Key
    ranks: list[int]
    passed: int = 0
    values: bytes = b""  # Of the last barrier that was passed.
    first_exit: int | None = None
    waiting: dict[int, bytes] = field(default_factory=dict)


class Links(Module):
    @handles
    def linked(self, query: Linked) -> list[int]:
        return LINKED


class BarrierTrial(Trial):
    moves, per_seed = 80, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.job_exec.barriers.WIDE_NODES", WIDE_NODES)
        self.shrink("plugins.job_exec.barriers.MOST_VALUE_BYTES", MOST_VALUE_BYTES)
        self.sent: list[Message] = []
        self.due: list[Message] = []
        self.broker = WatchedBroker(self._posted, note, hosts=[f"n{rank}" for rank in range(6)])
        self.broker.journal.database.execute("CREATE TABLE job_records (id, state)")
        self.broker.load("overlay", Links)
        self._load()
        self._begin(Key(1, 1, TASKS))

    def _load(self) -> None:
        self.broker.load("job-exec", lambda host: JobExec(host, ScriptedSpawner(host.now)))
        self.due += [*(Outbound(rank, AskOutput()) for rank in LINKED), NodeHello(0, "boot", [])]

    def _begin(self, key: Key) -> None:
        self.job = Attempt(key, sorted(self.random.sample(LINKED, self.random.choice([2, 3]))))
        self.arrive()

    def _posted(self, message: Message) -> None:
        if isinstance(message, Outbound | RaiseException | NodeHello):
            self.sent.append(message)

    def play(self) -> None:
        self.act()
        self._settle()

    def _settle(self) -> None:
        self.broker.turn()
        expect("outcome", "what the shells are told", self.sent, self.due)
        self.sent, self.due = [], []

    def _tell_all(self, news: Released | FirstExit) -> None:
        self.due += [Outbound(rank, news) for rank in self.job.ranks]

    @move(10)
    def arrive(self) -> None:
        job, choice = self.job, self.random.choice
        for rank in self.random.sample(job.ranks, choice([1, 2])):
            barrier, values = (
                max(job.passed + choice([1, 1, 1, 1, 0, -1, 2]), 1),
                b"%d" % rank * choice([1, 1, 2]),
            )
            self.broker.post(Arrived(rank, job.key, len(job.ranks), barrier, values))
            if barrier == job.passed:
                self.due.append(Outbound(rank, Released(job.key, barrier, job.values)))
            elif barrier == job.passed + 1:
                job.waiting[rank] = values
            if len(job.waiting) == len(job.ranks):
                self._release(b"".join(job.waiting[each] for each in job.ranks))
            if job.first_exit is not None:
                self.due.append(Outbound(rank, FirstExit(job.key, job.first_exit)))

    def _release(self, values: bytes) -> None:
        job, self.job.waiting = self.job, {}
        if len(values) > MOST_VALUE_BYTES:
            note = f"the tasks put more than {MOST_VALUE_BYTES}B before one PMI barrier"
            self.due.append(RaiseException(job.key.job, "exec", 0, note))
        else:
            job.passed, job.values = job.passed + 1, values
            self._tell_all(Released(job.key, job.passed, values))

    @move(2)
    def task_exits(self) -> None:
        """A wide job hears of it a moment later, unless it has ended by then."""
        job, task = self.job, self.random.randrange(9)
        if not job.passed:
            return
        self.broker.post(TaskExited(job.ranks[0], job.key, task))
        if job.first_exit is None:
            job.first_exit = task
            if len(job.ranks) >= WIDE_NODES:
                self._settle()
                if self.chance(0.3):
                    self.end()
            if self.job is job:
                self._tell_all(FirstExit(job.key, task))
        self.broker.advance(0.1)

    @move(3)
    def send(self) -> None:
        job, rank, node = self.job, self.random.choice(LINKED), self.random.randint(-1, 3)
        self.broker.post(Sent(rank, job.key, node, "pmi", b"x"))
        if job.passed and rank in job.ranks and node in range(len(job.ranks)):
            self.due.append(Outbound(job.ranks[node], Delivered(job.key, job.ranks.index(rank), "pmi", b"x")))

    @move(2)
    def late_messages(self) -> None:
        """Of an attempt or a job that is over."""
        job, attempt = self.job.key.job, self.job.key.attempt
        key = Key(job, attempt - 1, TASKS) if attempt > 1 else Key(job - 1, 9, TASKS)
        if key.job and (self.job.passed or self.job.waiting):
            for message in Arrived(2, key, 1, 1, b""), TaskExited(2, key, 0), Sent(2, key, 0, "pmi", b""):
                self.broker.post(message)
        self.broker.post(LinkUp(2))

    @move(0.7)
    def retry(self) -> None:
        self._begin(Key(self.job.key.job, self.job.key.attempt + 1, TASKS))

    @move(1)
    def end(self) -> None:
        self._settle()
        job = self.job.key.job
        self.broker.journal.database.execute("INSERT INTO job_records VALUES (?, 'INACTIVE')", (job,))
        if self.chance(0.7):
            self.broker.post(Committed([job], [job]))
        else:  # It ends while job-exec is away.
            self.reload()
        self._settle()
        expect("tidy", "what job-exec has stored", self.broker.modules["job-exec"].all_saved(object), {})
        self._begin(Key(job + 1, 1, TASKS))

    @move(1)
    def reload(self) -> None:
        """All that was announced lasts. Those who wait at a barrier will say so again."""
        self._settle()
        self.broker.remove("job-exec")
        self._load()
        self.job.waiting = {}
