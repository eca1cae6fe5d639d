"""`fluxlite recover` on a journal with several damages, and the job manager that starts from its work."""

from typing import Any

from msgspec.structs import replace

from fluxlite import jobtap
from fluxlite.broker.core import Broker
from fluxlite.broker.module_context import Host
from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import TASKS
from fluxlite.plugins.job_manager.services.repair import Findings, Repair, submitted_ids
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import GUEST, JobManagerTrial
from fluxlite.sim.trials.job_manager.damaged_journal import DamagedJournal
from fluxlite.sim.trials.trial import move

MOST_ACTIVE, MOST_ENDED = 7, 2
_FAILED = (
    "SELECT id, sweep, userid FROM jobs WHERE sweep AND result IN ('FAILED', 'CANCELED') AND NOT replaced"
)


class Recoveries(JobManagerTrial):
    promise = "I9"
    moves = 6
    per_seed = 0.07
    sliced = 0
    plugins = "dependency-after", by_name.NAME

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self._is_current = self.chance(0.5)  # Whether the last recovery had the last commit.
        self._submitted: set[int] = set()
        self.offer(by_name.NAME, by_name.ByName)
        self._batch = self.random.choice([1, 2])
        self.shrink("plugins.job_manager.services.repair.BATCH_JOBS", self._batch)
        self.shrink("plugins.job_manager.store.tails.LEAST_DEPENDENCIES", 2)
        self.shrink("plugins.job_manager.store.tails.MOVES", 1)
        return {}

    def start(self) -> None:
        broker = self.leader.broker
        broker.place, self._database = replace(broker.place, persistent=True), broker.journal.database
        self.scheduler.is_prompt = False
        self.restart()
        self.pass_s(100.0003)  # So that an id tells the epoch only to within a millisecond.
        self.submit_jobs()
        self.look()

    @move(5)
    def submit_jobs(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE - 2)
        for copies in 1, 2:
            part = {"more": self.chance(0.4), "max_running": 9} if self.chance(0.7) else None
            self._submit({}, self.random.choice([OWNER, GUEST]), copies, sweep=part)
        self._submit_dependents(1)
        self.advance_jobs()

    def _submit_dependents(self, copies: int) -> None:
        dependencies = [{"scheme": "afterany", "value": f58(id)} for id in list(self.active)[-3:]]
        self._submit({"dependencies": dependencies}, OWNER, copies)

    def _submit(self, spec: dict[str, Any], userid: int, copies: int, **body: Any) -> list[int]:
        spec |= {"job": {"name": self.one_of(["plain", "prolog", "prolog", "epilog"])}, "retry": 1}
        ids = self.submit(spec, userid, copies, flags=["waitable"], **body)
        if ids[0] <= max(self._submitted, default=0):
            self.fail(f"the new job {f58(ids[0])} has an id that is not the highest")
        self._submitted.update(ids)
        return ids

    @move(7)
    def advance_jobs(self) -> None:
        self.only_if(self.active)
        for _ in range(2):
            self.pass_s(1)
            for job in [each for each in self.active.values() if self.chance(0.7)]:
                self._advance(job)
            self.leader.settle()
            self.read()

    def _advance(self, job: History) -> None:
        if job.state == "RUN" and self.chance(0.4):
            self.send("job-manager.requeue", id=job.id)
        elif job.attempts[-1].open_stages():
            if self.chance(0.6):
                self.holds[job.id].finish()
        elif job.id in self.scheduler.waiting and self.chance(0.7):
            self.leader.broker.post(self.scheduler.decide(self.scheduler.waiting[job.id]))
        elif self.nodes.running(job.id, TASKS):
            self.end_tasks(job.id, self.random.choice([0, 1 << 8, 1 << 8]))
        elif not job.urgency:
            self.send("job-manager.urgency", id=job.id, urgency=9)
        elif job.state == "SCHED":
            self.send("job-manager.raise", ids=[job.id])

    @move(2)
    def resubmit(self) -> None:
        id, sweep, userid = self.one_of(self._database.execute(_FAILED))
        self._submit({}, userid, 1, sweep={"id": sweep, "replaces": [id]})

    @move(3)
    def purge(self) -> None:
        self.only_if(ended := len(self.jobs) - len(self.active))
        self.ask("job-manager.purge", num_limit=min(ended - 1, MOST_ENDED))
        self.jobs = {id: self.jobs[id] for (id,) in self._database.execute("SELECT id FROM jobs")}

    @move(1)
    def meet_damaged_page(self) -> None:
        """From then on, entries go to the table `heads`."""
        self.leader.broker.journal.damage_blocks = True
        self.advance_jobs()

    def play(self) -> None:
        super().play()
        if len(self.jobs) > 2 and self.chance(0.7):
            if self._is_current:
                self._start_a_job()
            elif len(self.in_state("DEPEND")) < 2:
                self._submit_dependents(2)
            self.pass_s(1)
            self.look()
            self._recover()
            self.look()

    def _start_a_job(self) -> None:
        """A recovery that lacks the last commit has most to decide about those that hold resources."""
        [id] = self._submit({}, OWNER, 1)
        self.leader.broker.post(self.scheduler.decide(self.scheduler.waiting[id]))
        self.leader.settle()
        if self.chance(0.6):
            self.send("job-manager.requeue", id=id)

    def _recover(self) -> None:
        self._is_current ^= True
        self.leader.stop()
        self.leader.broker.journal.damage_blocks = False
        journal = DamagedJournal(
            self._database, self.jobs, self._submitted, self.random, self.say, is_current=self._is_current
        )
        self.active = {id: job for id, job in self.active.items() if id in self.jobs}
        found = Findings(journal.findings.is_current)
        broker: Broker = self.leader.broker
        repair = Repair(Host(broker, "job-manager"), self._commit, found)
        repair.run(submitted_ids(self._database), journal.unreadable, journal.with_output)
        found.other_losses.sort()
        self.expect("the findings are", found, journal.findings)
        self.read()
        for id in self.jobs:
            news, due = self.news.get(id, []), journal.entries.get(id, [])
            said = [
                (entry.name, {key: entry.context[key] for key in context})
                for entry, (_, context) in zip(news, due, strict=False)
            ]
            self.expect(f"job {f58(id)} gets", (len(news), said), (len(due), due))
        for comparison in journal.comparisons(self.now):
            self.expect(*comparison)
        self.leader.start()

    def _commit(self) -> None:
        before = len(self.leader.changed)
        self.leader.settle()
        if len(self.leader.changed) > before + self._batch:
            self.fail("a recovery commits more than a batch of jobs")

    def may_log(self, error: str) -> bool:
        return "the journal is damaged" in error

    def compare(self) -> None:
        for id, job in self.active.items():
            if self.said(id, "retry") and any(
                each["type"] == "damage" for each in job.attempts[-2].exceptions
            ):
                self.fail(f"job {f58(id)} is retried, though it may have been already")

    def wind_up(self) -> None:
        for (id,) in self._database.execute("SELECT id FROM sweeps WHERE NOT ended").fetchall():
            self.ask("sweep.close", id=id)
        self.ask("job-manager.raise")
        for hold in self.holds.values():
            hold.finish()
