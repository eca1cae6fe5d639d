"""A plugin is loaded among jobs that move: it hears of each once, and changes nothing unless it loads."""

from typing import Any, ClassVar

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import MISTAKE, JobManagerTrial
from fluxlite.sim.trials.trial import expect, move

NAME = "witness"
DECISIONS = "depend", "alloc", "release", "free"


class Witness(jobtap.Plugin):
    trial: ClassVar["Loading"]
    number: int = 0  # Of its load.

    def __init__(self) -> None:
        self.trial.witnesses[self.number] = self
        self.states: dict[int, str] = {}  # The last that it has been told of each job.
        self.asked: list[tuple[str, int]] = []

    @jobtap.on("job.new")
    def arrive(self, job: jobtap.Job, topic: str) -> None:
        expect("I2", f"that a plugin has met job {job.f58} before is", job.id in self.states, False)
        self.states[job.id] = ""
        job.memo(seen=self.number)
        self.ask(job, topic)

    @jobtap.on("job.state.*")
    def follow(self, job: jobtap.Job, topic: str) -> None:
        is_news = self.states.get(job.id, topic) != topic
        expect("I2", f"that {topic} of job {job.f58} follows job.new, once, is", is_news, True)
        self.states[job.id] = topic

    @jobtap.on("job.priority.get", "job.avoid")
    def ask(self, job: jobtap.Job, topic: str) -> None:
        self.asked.append((topic, job.id))
        if self.trial.fails_at == (topic, job.id):
            raise RuntimeError(MISTAKE)

    @jobtap.on("job.admit")
    def admit(self, job: jobtap.Job, resources: object, topic: str) -> None:
        self.ask(job, topic)


class Loading(JobManagerTrial):
    promise = "I2"
    moves = 15
    per_seed = 0.08
    sliced = 0.9
    plugins = by_name.NAME, NAME
    foreseen = ("exception",)

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self.witnesses: dict[int, Witness] = {}
        self.fails_at: tuple[str, int] | None = None
        self._number = 0
        self._sweep_of: dict[int, int] = {}
        self.offer(by_name.NAME, by_name.ByName)
        self.offer(NAME, Witness)
        return {}

    def start(self) -> None:
        self.scheduler.is_prompt = False
        self._submit("dependency", 16, None)
        self._submit("", 16, {"max_running": self.random.choice([1, 2, 2])})
        self.look()

    @move(8)
    def submit_jobs(self) -> None:
        self.only_if(len(self.active) < 6)
        name, urgency = self.one_of(["", "", "epilog", "dependency"]), self.one_of([0, 16, 16, 31])
        self._submit(name, urgency, self.one_of([None, None, None, {"max_running": 1}]))
        self.then(self.load_broken)

    def _submit(self, name: str, urgency: int, sweep: dict[str, int] | None) -> None:
        ids = self.submit({"job": {"name": name}}, OWNER, 3 if sweep else 1, urgency=urgency, sweep=sweep)
        self._sweep_of |= dict.fromkeys(ids if sweep else (), ids[0])

    @move(4)
    def advance_job(self) -> None:
        self._advance(self.one_of(self.active.values()))

    def _advance(self, job: History) -> None:
        if job.id in self.scheduler.waiting:
            self.leader.broker.post(self.scheduler.decide(self.scheduler.waiting[job.id]))
        elif job.state == "RUN":
            self.end_tasks(job.id)
        elif job.state != "SCHED":
            self.holds[job.id].finish()
        elif not job.urgency:
            self.send("job-manager.urgency", id=job.id, urgency=16)

    def _is_installed(self) -> bool:
        return bool(self.shown("jobtap.query", name=NAME)["settings"]["number"] == self._number)

    @move(5)
    def load(self) -> None:
        """Once it is installed, a job gets what was staged for it before anything is decided about it."""
        self.only_if(len(self.active) > 2)
        self._number, late = len(self.witnesses), set[int]()
        sent = self.send("jobtap.load", source=NAME, settings={"number": str(self._number)})
        while sent.reply is None:
            self.leader.broker.turn()
            self.read()
            if is_installed := self._is_installed():
                late |= {id for id in self.active if not self._has_memo(id)}
                self.news = {id: news for id, news in self.news.items() if self._has_memo(id)}
            if self.active and self.chance(0.7 if is_installed else 0.15):
                self._advance(self.one_of(self.active.values()))
        self.leader.settle()
        self.read()
        for id in self.active.keys() | late:
            names = [entry.name for entry in self.news.get(id, ()) if entry.name in ("memo", *DECISIONS)]
            if names.count("memo") != 1 or (id in late and names[0] != "memo"):
                self.fail(f"job {f58(id)} is due a memo from a new plugin, and gets {names}")

    def _has_memo(self, id: int) -> bool:
        return {"seen": self._number} in self.said(id, "memo")

    def _questions(self) -> list[tuple[str, int]]:
        """Those that waiting jobs would soon put to it. One job stands for those that a sweep holds back."""
        waiting = self.in_state("SCHED")
        offered, sweeps = [], set[int | None]()
        for job in waiting:
            if job.priority and (
                job.id in self.scheduler.waiting or self._sweep_of.get(job.id) not in sweeps
            ):
                offered.append(job.id)
                sweeps.add(self._sweep_of.get(job.id, 0))
        return [
            *(("job.new", id) for id in self.active),
            *(("job.priority.get", job.id) for job in waiting if job.urgency not in (0, 31)),
            *(("job.avoid", job.id) for job in waiting),
            *(("job.admit", id) for id in offered),
        ]

    @move(5)
    def load_broken(self) -> None:
        due = self._questions()
        self.only_if(due)
        due = due[: self.random.randint(1, len(due))] if self.chance(0.3) else due
        self.fails_at, number = due[-1], len(self.witnesses)
        self.ask("jobtap.load", OWNER, "nothing has changed", source=NAME, settings={"number": str(number)})
        self.fails_at = None
        self.read()
        self.expect("a plugin that fails has been asked", self.witnesses[number].asked, due)
        self.expect("a plugin that fails has caused the entries", self.news, {})

    @move(1.5)
    def suspend_and_mend(self) -> None:
        waiting = self.in_state("DEPEND", "SCHED")
        in_line, self.fails_at = len(self.scheduler.waiting), ("job.new", self.one_of(waiting).id)
        self.restart()
        self.leader.settle()
        self.fails_at = None
        self.expect("the jobs in line while a plugin is suspended are", self.scheduler.waiting, {})
        self.ask("jobtap.call", OWNER, "is suspended", plugin=NAME, name="any")
        for job in waiting:
            why, is_held = self.shown("job-manager.why", id=job.id), job.state == "SCHED" and not job.urgency
            if not why.startswith("It is held." if is_held else f"It waits for the plugin {NAME}"):
                self.fail(f"`why` of job {f58(job.id)} is '{why}' while a plugin is suspended")
        lone = [job for job in self.in_state("DEPEND") if job.id not in self._sweep_of][:1]
        for job in lone:
            self.holds[job.id].finish()
            self.leader.settle()
            self.read()
            self.expect("a job that a suspended plugin has yet to see is in state", job.state, "DEPEND")
        self._number = len(self.witnesses)
        self.ask("jobtap.load", source=NAME, settings={"number": str(self._number)})
        in_line += sum(job.urgency != 0 for job in lone)
        self.expect("the number of jobs in line is", len(self.scheduler.waiting), in_line)

    def compare(self) -> None:
        told = self.witnesses[self._number].states
        for id, job in self.active.items():
            if told.get(id) not in ("", f"job.state.{job.state.lower()}"):
                self.fail(
                    f"job {f58(id)} is in state {job.state}, and a plugin has last heard {told.get(id)}"
                )

    def wind_up(self) -> None:
        self.ask("job-manager.raise")
        for hold in self.holds.values():
            hold.finish()
