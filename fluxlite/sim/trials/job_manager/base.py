"""What the trials of the job manager share: the leader, its clients, and the reading of eventlogs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import zip_longest
from random import Random
from sys import getrefcount
from typing import Any, ClassVar, NoReturn, TypeVar
from unittest.mock import patch

import msgspec

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.config import Config, load
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.broker import JobsAreRunning
from fluxlite.messages.exec import TASKS, Outcome
from fluxlite.messages.jobs import Census
from fluxlite.messages.sched import Holdings
from fluxlite.plugins import DEFAULT_JOBTAP, JOBTAP
from fluxlite.sim.checks.leftovers import parts_of, remembered
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.features.workload import jobspec
from fluxlite.sim.trials.job_manager.leader import Leader, Sent
from fluxlite.sim.trials.job_manager.listing import compare_listing
from fluxlite.sim.trials.trial import Broken, Note, Trial, expect

T = TypeVar("T")
Said = tuple[str, dict[str, Any]]  # An entry's name and context.

GUEST, OTHER_GUEST = OWNER + 1, OWNER + 2
PENDING = "DEPEND", "PRIORITY", "SCHED"
NO_JOB = 1 << 60
DENIED = "permission denied"
MISTAKE = "a mistake that the trial asked for"
UNTRIED_BOOST = 8  # So that a short trial makes its rare moves too.
SEQUEL_CHANCE = 0.75
LONGEST_TIMER_S = 10.0  # That the job manager may have once all jobs have ended.

_EVENTLOG = "SELECT substr(CAST(eventlog AS BLOB), ?) FROM job_records WHERE id = ?"
_OWED = """
    SELECT key FROM state
    WHERE key GLOB 'raise.*' OR key IN ('drains', 'pool-totals') AND CAST(value AS TEXT) != '{}'
    UNION SELECT 'a chore' FROM chores"""
_decode = msgspec.json.Decoder(Entry).decode_lines


class Impossible(Exception):
    """The move has nothing to act on now. It must not have changed anything."""


class JobManagerTrial(Trial):
    """A move says which entries are `due`, and then `compare` says what else the leader must show."""

    promise: ClassVar[str] = "outcome"  # The one that a difference is taken to break.
    plugins: ClassVar[tuple[str, ...]] = ()  # Beside priority-default.
    foreseen: ClassVar[tuple[str, ...]] = ()  # The entries that come only when they are due.
    sliced: ClassVar[float] = 0.2  # The chance that each step of a walk takes a turn, which costs more.
    instance: jobtap.Instance  # That of the trial's own plugin, which sets it.

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.say: Note = note or str
        self.jobs: dict[int, History] = {}
        self.active: dict[int, History] = {}
        self.news: dict[int, list[Entry]] = {}  # Those of this move.
        self._due: dict[int, list[Said]] = defaultdict(list)
        self._bytes_read: Counter[int] = Counter()
        self._tokens = 0
        self.shrink("broker.slices.SLICE_COST", 1 if self.chance(self.sliced) else 8000)
        self._untried = set(self.weights)
        self._sequels: tuple[Callable[[], object], ...] = ()
        self.weights = {name: weight * UNTRIED_BOOST for name, weight in self.weights.items()}
        self.leader = Leader(self._config(self.prepare()), note)
        at_exit.callback(self.leader.close)
        self.nodes, self.scheduler, self.others = self.leader.nodes, self.leader.scheduler, self.leader.others
        self.leader.start()
        self.leader.advance(1)  # So that no id can pass for a count.
        self.start()

    def then(self, *sequels: Callable[[], object]) -> None:
        """One of these moves is likely to be next, since it would meet what this one has brought about."""
        self._sequels = sequels

    def _make_a_move(self) -> str:
        sequels, self._sequels = self._sequels, ()
        for sequel in self.random.sample(sequels, len(sequels) * self.chance(SEQUEL_CHANCE)):
            with suppress(Impossible):
                self.say(f"MOVE {sequel.__name__}")
                sequel()
                return sequel.__name__
        while True:
            with suppress(Impossible):
                return self.act()

    def play(self) -> None:
        made = self._make_a_move()
        if made in self._untried:
            self._untried.remove(made)
            self.weights[made] /= UNTRIED_BOOST
        self.look()

    def look(self) -> None:
        self.leader.settle()
        self.read()
        for record in self.leader.records:
            if record.level == "err" and not self.may_log(record.text):
                raise Broken("error", record.text)
        self.compare()
        self._compare_entries()
        if self.news:
            self._compare_counts()
        for id in self.news.keys() & self.jobs.keys():
            compare_listing(self.leader.broker.own, self.jobs[id])
        self.news = {}
        self.leader.records.clear()

    def _compare_entries(self) -> None:
        for id in self._due.keys() | self.news.keys() if self.foreseen else ():
            news = [each for each in self.news.get(id, ()) if each.name in self.foreseen]
            for entry, due in zip_longest(news, self._due.pop(id, ())):
                if not (entry and due and _is(entry, *due)):
                    self.fail(f"job {f58(id)} gets {entry and (entry.name, entry.context)}, and not {due}")
            if news and not math.isclose(news[0].timestamp, self.now, rel_tol=0, abs_tol=0.01):
                self.fail(f"job {f58(id)} gets `{news[0].name}` at {news[0].timestamp}, and not {self.now}")

    def _compare_counts(self) -> None:
        ask, states = self.leader.broker.ask, Counter(job.state for job in self.active.values())
        expect("shown", "the census is", ask(Census()), states)
        expect("shown", "that jobs run is", ask(JobsAreRunning()), "RUN" in states or "CLEANUP" in states)
        held = {each.grant: each.resources.ranks for each in ask(Holdings()) or ()}
        granted = {grant: each.resources.ranks for grant, each in self.scheduler.held.items()}
        expect("I4", "the ranks that grants hold are", held, granted)

    def finish(self) -> None:
        self.wind_up()
        self.ask("job-manager.raise", note="the end")
        self.leader.advance(LONGEST_TIMER_S)
        self.read()
        broker = self.leader.broker
        expect("progress", "the jobs left at the end are", list(self.active), [])
        expect("tidy", "nodes and the scheduler keep", [*self.nodes.known, *self.scheduler.held], [])
        expect("tidy", "the next timer is at", broker.timers.next_due, math.inf)
        expect("tidy", "what is stored as still to be done is", broker.own.query(_OWED), [])
        for where, job in remembered(parts_of(broker), self.jobs):
            raise Broken("tidy", f"{where} still has {f'job {f58(job)}' if job else 'a request or a count'}")

    # What a trial may override

    def prepare(self) -> dict[str, Any]:
        """Returns the configuration."""
        return {}

    def start(self) -> None:
        """The leader is up."""

    def compare(self) -> None:
        pass

    def may_log(self, error: str) -> bool:
        return MISTAKE in error

    def wind_up(self) -> None:
        """Let go of whatever would outlast a cancel of all jobs."""

    # Choosing

    def only_if(self, condition: object) -> None:
        if not condition:
            raise Impossible

    def one_of(self, choices: Iterable[T]) -> T:
        self.only_if(listed := list(choices))
        return self.random.choice(listed)

    def some_of(self, choices: Iterable[T]) -> list[T]:
        return [each for each in choices if self.chance(0.5)]

    def in_state(self, *states: str) -> list[History]:
        return [job for job in self.active.values() if job.state in states]

    # Acting

    @property
    def now(self) -> float:
        return self.leader.now

    def offer(self, name: str, plugin: type[jobtap.Plugin]) -> None:
        """Have a plugin pass for a built-in, so that no load compiles it. Its `trial` is this one."""
        self._at_exit.enter_context(patch.dict(JOBTAP, {name: plugin.__module__}))
        self._at_exit.enter_context(patch.object(plugin, "trial", self, create=True))

    def _config(self, tables: dict[str, Any]) -> Config:
        plugins = [{"remove": name} for name in DEFAULT_JOBTAP[1:] if name not in self.plugins]
        plugins += [{"load": name} for name in self.plugins if name not in DEFAULT_JOBTAP]
        own = tables.get("job-manager", {}) | {"plugins": plugins}
        return load.check([load.Source("a trial", tables | {"job-manager": own})])

    def configure(self, tables: dict[str, Any]) -> None:
        self.say(f"the configuration becomes {tables}")
        self.leader.broker.configure(self._config(tables))

    def restart(self) -> None:
        self.say("the job manager restarts")
        self.leader.stop()
        self.leader.start()

    def pass_s(self, seconds: float) -> None:
        self.say(f"{seconds} s pass")
        self.leader.advance(seconds)

    def end_tasks(self, job: int, status: int = 0) -> None:
        self.say(f"the tasks of job {f58(job)} end with {status}")
        for process in self.nodes.running(job, TASKS):
            self.nodes.end(process, Outcome(status))

    def send(self, topic: str, userid: int = OWNER, payload: bytes = b"", /, **body: object) -> Sent:
        if self.note:
            self.note(f"user {userid} sends {topic} {body} {payload[:1000]!r}")
        return self.leader.send(topic, body, userid, payload)

    def ask(
        self, topic: str, userid: int = OWNER, refusal: str = "", payload: bytes = b"", /, **body: object
    ) -> Any:
        """The result, or None if it is rightly refused, with these words."""
        sent = self.send(topic, userid, payload, **body)
        self.leader.settle()
        if not refusal:
            return sent.result
        if sent.reply is None or refusal not in (sent.reply.error or ""):
            self.fail(f"{topic} is to be refused with '{refusal}', and has {sent.reply}")
        return None

    def hang_up(self, sent: Sent) -> None:
        """Nothing may keep the request, or its payload."""
        sent.call.abandon()
        self.leader.settle()
        unsent = Sent(OWNER, b"")
        expect("tidy", "the references to a request are", getrefcount(sent.call), getrefcount(unsent.call))

    def token(self) -> str:
        self._tokens += 1
        return f"token{self._tokens}"

    def submit(
        self,
        spec: dict[str, Any],
        userid: int = OWNER,
        copies: int = 1,
        refusal: str = "",
        taken: int = 0,
        **body: object,
    ) -> list[int]:
        """`spec` has the keywords of `jobspec`. With a refusal, only so many jobs are to be `taken`."""
        jobs, payload = [(0, 1, str(copy)) for copy in range(copies)], jobspec(["true"], **spec) + b"\n{}"
        result = self.ask("job-manager.submit", userid, "", payload, token=self.token(), jobs=jobs, **body)
        if len(result["ids"]) != (taken if refusal else copies) or refusal not in (result["refusal"] or ""):
            self.fail(f"a submission that is due the refusal '{refusal}' after {taken} has {result}")
        self.read()
        return list(result["ids"])

    # Looking

    def read(self) -> None:
        """Take in the new entries."""
        for id in sorted(self.leader.changed):
            if id not in self.jobs:
                self.jobs[id] = self.active[id] = History(id, "")
            [(text,)] = self.leader.broker.own.query(_EVENTLOG, (self._bytes_read[id] + 1, id))
            self._bytes_read[id] += len(text)
            if self.note:
                self.note(f"job {f58(id)} gets\n{text.decode().rstrip()}")
            for entry in _decode(text):
                self.news.setdefault(id, []).append(entry)
                if violation := self.jobs[id].take(entry):
                    raise Broken(violation.invariant, violation.text)
            if self.jobs[id].state == "INACTIVE":
                del self.active[id]
        self.leader.changed.clear()

    def due(self, job: int, name: str, /, **context: object) -> None:
        """The job's next entry, of those that are `foreseen`. Other keys may have any value."""
        self._due[job].append((name, context))

    def said(self, job: int, name: str) -> list[dict[str, Any]]:
        """The contexts of the job's entries of this name in this move."""
        return [entry.context for entry in self.news.get(job, ()) if entry.name == name]

    def view(self, job: int) -> jobtap.Job:
        """As the trial's own plugin sees it."""
        view = self.instance.job(job)
        assert view is not None
        return view

    def shown(self, topic: str, userid: int = OWNER, /, **body: object) -> Any:
        """The answer to a request that only reads. It is cheaper than `ask`."""
        return msgspec.json.decode(msgspec.json.encode(self.leader.peek(topic, userid, **body).result))

    def fail(self, text: str) -> NoReturn:
        raise Broken(self.promise, text)

    def expect(self, what: str, found: object, due: object) -> None:
        expect(self.promise, what, found, due)

    def expect_why(self, job: int, due: str, userid: int = OWNER) -> None:
        if (found := self.leader.peek("job-manager.why", userid, id=job).result) != due:
            expect("shown", f"`why` of job {f58(job)} is", found, due)


def first_of(refusals: Mapping[str, object]) -> str:
    """The words of the first refusal whose condition holds, or ''."""
    return next((words for words, holds in refusals.items() if holds), "")


def _is(entry: Entry, name: str, context: dict[str, Any]) -> bool:
    """What is zero or empty may be left out."""
    return entry.name == name and all((entry.context.get(key) or 0) == (context[key] or 0) for key in context)
