"""The places of a sweep with a limit go only to jobs that can use them, and none is left empty."""

from typing import Any, ClassVar

from fluxlite import jobtap
from fluxlite.formats.jobid import f58
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import JobManagerTrial
from fluxlite.sim.trials.job_manager.leader import NODES
from fluxlite.sim.trials.trial import move

NAME = "objector"
POINTS = 5


class Objector(jobtap.Plugin):
    trial: ClassVar["Places"]

    @jobtap.on("job.admit")
    def admit(self, job: jobtap.Job, resources: object) -> bool:
        return self.trial.obstacles.get(job.id) != "barred"

    @jobtap.on("job.avoid")
    def avoid(self, job: jobtap.Job) -> range:
        return range(NODES if self.trial.obstacles.get(job.id) == "kept off" else 0)


class Places(JobManagerTrial):
    promise = "order"
    moves = 22
    per_seed = 0.08
    sliced = 0.5
    plugins = by_name.NAME, NAME
    foreseen = ("start",)

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self.obstacles: dict[int, str] = {}
        self._sweep = self._limit = 0
        self._offered: dict[int, object] = {}  # The requests that are to stand.
        self.offer(by_name.NAME, by_name.ByName)
        self.offer(NAME, Objector)
        return {}

    def start(self) -> None:
        self.scheduler.is_prompt = False

    @move(20)
    def begin_sweep(self) -> None:
        self.only_if(not self.active)
        self._limit = self.random.choice([1, 2, 2])
        spec = {"job": {"name": "prolog"}}
        [self._sweep, *_] = self.submit(spec, copies=POINTS, sweep={"max_running": self._limit})

    def _obstruct(self, id: int) -> None:
        self.obstacles[id] = self.random.choice(["held", "barred", "kept off"])
        if self.obstacles[id] == "held":
            self.send("job-manager.urgency", id=id, urgency=0)

    @move(6)
    def obstruct(self) -> None:
        id = self.one_of([*self.scheduler.waiting] * 2 + self._able())
        self._obstruct(id)
        self.view(id).reconsider()

    @move(5)
    def relent(self) -> None:
        id = self.one_of(self.obstacles.keys() & self.active)
        del self.obstacles[id]
        self.send("job-manager.urgency", id=id, urgency=16)
        self.view(id).reconsider()

    @move(2)
    def change_urgency(self) -> None:
        id = self.one_of(self._able())
        self._offered.pop(id, None)
        self.send("job-manager.urgency", id=id, urgency=self.random.choice([8, 20]))

    @move(3)
    def change_limit(self) -> None:
        """Unless it is lowered, the jobs that are queued keep their turn."""
        self.only_if(self.active)
        before, self._limit = self._limit, self.random.choice([0, 1, 1, 2, 3])
        if 0 < self._limit < (before or POINTS):
            self._offered = {}
        self.send("sweep.limit", id=self._sweep, max_running=self._limit)

    @move(7)
    def grant(self) -> None:
        """It may cross with a change."""
        id = self.one_of(self.scheduler.waiting)
        grant = self.scheduler.decide(self.scheduler.waiting[id])
        del self._offered[id]
        if self.chance(0.4):
            self._obstruct(id)
        elif self.chance(0.5):
            self.change_limit()
        self.leader.broker.post(grant)

    @move(4)
    def go_on(self) -> None:
        job = self.one_of(self.in_state("RUN"))
        if self.holds[job.id].open:
            self.holds[job.id].finish()
            self.due(job.id, "start")
        else:
            self.end_tasks(job.id)

    @move(1)
    def cancel_as_jobs_start(self) -> None:
        """They are covered from the moment that it is recorded."""
        self.only_if(self.in_state("RUN"))
        self.send("sweep.cancel", id=self._sweep)
        self.scheduler.grant_all()
        for hold in self.holds.values():
            hold.finish()
        self.leader.settle()
        self.read()
        self.expect("the jobs left after a cancel are", list(self.active), [])
        self.expect("those given resources are", [id for id in self.news if self.said(id, "alloc")], [])

    def _able(self) -> list[int]:
        return [job.id for job in self.in_state("SCHED") if job.id not in self.obstacles]

    def compare(self) -> None:
        able, running, offered = self._able(), len(self.in_state("RUN")), self.scheduler.waiting
        free = (self._limit or POINTS) - running
        for id in self.news:
            if self.said(id, "alloc") and (free < 0 or id in self.obstacles):
                self.fail(f"job {f58(id)} starts past its sweep's limit, or past an obstacle")
        self.expect("the queued jobs that cannot start are", offered.keys() - able, set())
        self.expect("the number of queued jobs is", len(offered), min(len(able), max(free, 0)))
        if any(offered.get(id) is not request for id, request in self._offered.items() if id in able):
            self.fail("a job has lost its place to another")
        self._offered = dict(offered)
        for job in self.in_state("SCHED") if len(offered) < free else ():
            if self.obstacles.get(job.id) == "barred":
                self.expect_why(job.id, "A plugin keeps it from starting.")
