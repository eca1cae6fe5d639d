"""What nodes still owe for a job: units that were cut off or will not die, and housekeeping."""

from collections.abc import Mapping
from functools import partial
from math import inf
from typing import Any

from fluxlite import jobtap
from fluxlite.formats import idset
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import Outcome
from fluxlite.messages.sched import Holdings
from fluxlite.sim.trials.job_manager.base import GUEST, NO_JOB, JobManagerTrial
from fluxlite.sim.trials.job_manager.leader import NODES
from fluxlite.sim.trials.job_manager.nodes import Process
from fluxlite.sim.trials.trial import move

PROLOG, EPILOG, HOUSEKEEPING = "prolog:stages:mount", "epilog:stages:scrub", "housekeeping:"
TIMEOUT_S, KILL_TIMEOUT_S, UNKILLABLE_S = 10.0, 3.0, 60.0
RELEASE_AFTER_S = 4.5
FAILURES = Outcome(1 << 8), Outcome(0, died=True), Outcome(15, timed_out=True)
ALL_RANKS = frozenset(range(NODES))
SIMULATED = 4  # A rank that has no broker, and so runs no unit.


class Stages(jobtap.Plugin):
    @jobtap.on("job.prolog")
    def prolog(self, job: jobtap.Job) -> None:
        if job.name == "prolog":
            self.run(job.hold("prolog", "mount"), "mount")

    @jobtap.on("job.epilog")
    def epilog(self, job: jobtap.Job) -> None:
        self.run(job.hold("epilog", "scrub"), "scrub")

    def run(self, hold: jobtap.Hold, name: str) -> None:
        commands = (jobtap.Command(("true",)),)
        unit = jobtap.Unit(name, commands, timeout_s=TIMEOUT_S, kill_timeout_s=KILL_TIMEOUT_S)
        hold.run(unit, partial(self.ended, hold))

    def ended(self, hold: jobtap.Hold, failures: Mapping[int, Outcome]) -> None:
        hold.finish()


class Job:
    def __init__(self, id: int, ranks: set[int], unit: str) -> None:
        self.id, self.granted, self.ranks, self.unit = id, ranks, ranks - {SIMULATED}, unit
        self.awaited, self.lost = set(self.ranks), set[int]()
        self.is_fatal = False
        self.give_up_at = inf
        self.kept: set[int] = set()  # By housekeeping, which began at `t_freed`.
        self.t_freed = 0.0

    def time_prolog(self, now: float) -> None:
        """Its commands may each be ended twice."""
        if self.unit == PROLOG:
            self.give_up_at = now + 2 * (TIMEOUT_S * (not self.is_fatal) + KILL_TIMEOUT_S) + UNKILLABLE_S


class NodeCleanup(JobManagerTrial):
    moves = 56
    per_seed = 0.13
    plugins = ("stages",)
    foreseen = "release", "free", "prolog-finish"

    def prepare(self) -> dict[str, Any]:
        self._jobs: dict[int, Job] = {}
        self._owed: dict[tuple[int, int], list[str]] = {}  # By rank and job: the units, in order.
        self._drains: dict[int, set[str]] = {}  # Those of this move. Any of these may be the reason.
        self.offer("stages", Stages)
        housekeeping = {"command": ["true"], "release-after": RELEASE_AFTER_S}
        return {"job-manager": {"housekeeping": housekeeping}}

    def start(self) -> None:
        self.nodes.are_prompt = False
        self.scheduler.size = SIMULATED + 1

    def may_log(self, error: str) -> bool:
        return " for job " in error and error.startswith("rank ")

    def _under_way(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.unit != HOUSEKEEPING]

    def _fail(self, job: Job) -> None:
        if not job.is_fatal:
            job.is_fatal = True
            job.time_prolog(self.now)

    def _abandon(self, job: Job, ranks: set[int]) -> None:
        if ranks := ranks & job.ranks - job.lost:
            self.due(job.id, "release", ranks=idset.encode(ranks), final=False)
            self._fail(job)
            self._owed |= {(rank, job.id): [EPILOG] for rank in ranks & job.awaited if job.unit == EPILOG}
            job.lost |= ranks
            job.awaited -= ranks

    def _advance(self, job: Job) -> None:
        if job.unit == PROLOG and not job.awaited:
            self.due(job.id, "prolog-finish")
            self.due(job.id, "release", final=True)
            job.unit, job.awaited, job.give_up_at = EPILOG, job.ranks - job.lost, inf
            self._owed |= {(rank, job.id): [EPILOG] for rank in job.lost}
        if job.unit == EPILOG and not job.awaited:
            self.due(job.id, "free")
            job.unit, job.kept, job.t_freed = HOUSEKEEPING, set(job.ranks), self.now
            for rank in job.ranks:
                self._owed.setdefault((rank, job.id), []).append(HOUSEKEEPING)
        if job.unit == HOUSEKEEPING:
            if not self._pending(job) or self.now >= job.t_freed + RELEASE_AFTER_S:
                job.kept = self._pending(job)
            if not job.kept:
                del self._jobs[job.id]

    def _pending(self, job: Job) -> set[int]:
        return {rank for rank in job.kept if (rank, job.id) in self._owed}

    @move(6)
    def submit_job(self) -> None:
        self.only_if(len(self._jobs) < 3 and len(self._under_way()) < 2)
        ranks, has_prolog = set(self.one_of([ALL_RANKS, {1, 2}, {0, 1}])) - self.nodes.lost, self.chance(0.5)
        ranks |= {SIMULATED} if not ranks or self.chance(0.4) else set()
        spec = {"nodes": len(ranks), "constraints": {"ranks": [idset.encode(ranks)]}}
        spec |= {"job": {"name": "prolog" * has_prolog}, "exec": {"test": {"run_duration": 0}}}
        [id] = self.submit(spec, GUEST)
        job = self._jobs[id] = Job(id, ranks, PROLOG if has_prolog else EPILOG)
        job.time_prolog(self.now)
        if not has_prolog:
            self.due(id, "release", final=True)
        self.then(self.end_units, self.end_units, self.pass_time if has_prolog else self.lose_node)

    def _processes(self) -> list[Process]:
        return [each for each in self.nodes.running() if each.rank not in self.nodes.away]

    def _may_end(self) -> list[Process]:
        unclean = {each.rank for each in self._strays()}  # There, the end of another unit counts only later.
        return [each for each in self._processes() if each.rank not in unclean or each.key.unit == PROLOG]

    @move(14)
    def end_units(self) -> None:
        processes = self._may_end()
        self._end(self.random.sample(processes, self.one_of(range(1, len(processes[:4]) + 1))))
        if self._done_early() and self.chance(0.5):
            self.then(self.lose_node)

    def _done_early(self) -> list[int]:
        """The ranks that have ended a unit which a job still waits for."""
        return [rank for job in self._under_way() for rank in sorted(job.ranks - job.lost - job.awaited)]

    @move(2)
    def catch_up(self) -> None:
        """A node that was lost ends a job's unit, while the job's other nodes are still at theirs."""
        lost = {(rank, job.id) for job in self._under_way() for rank in job.lost}
        process = self.one_of(each for each in self._may_end() if (each.rank, each.key.job) in lost)
        self._end([process])
        self.then(self.end_units if process.key.unit == PROLOG else self.restart_leader)

    def _end(self, processes: list[Process]) -> None:
        for process in processes:
            rank, (id, unit) = process.rank, (process.key.job, process.key.unit)
            has_failed = unit != PROLOG and self.chance(0.4)
            outcome = self.random.choice(FAILURES) if has_failed else Outcome(0, stopped=bool(process.stop))
            self.nodes.end(process, outcome)
            if id in self._jobs and isinstance(process.work, jobtap.Unit):
                due = {"FLUX_JOB_USERID": str(GUEST), "FLUX_JOB_RANKS": idset.encode(self._jobs[id].granted)}
                self.expect(f"{unit} has the variables", dict(process.work.environment), due)
            if unit in self._owed.get((rank, id), ()):
                self._owed[rank, id].remove(unit)
                self._owed = {place: units for place, units in self._owed.items() if units}
                what = "epilog scrub" if unit == EPILOG else "housekeeping"
                how = "timed out" if outcome.timed_out else "failed"
                if has_failed:
                    self._drains.setdefault(rank, set()).add(f"{what} {how} for job {f58(id)}")
            elif id in self._jobs and self._jobs[id].unit == unit:
                self._jobs[id].awaited.discard(rank)

    @move(1.5)
    def cancel(self) -> None:
        job = self.one_of(self._under_way())
        self.ask("job-manager.raise", ids=[job.id])
        self._fail(job)

    @move(2)
    def lose_node(self) -> None:
        rank = self.one_of(
            each for each in [1, 2, *self._done_early() * 3] if each not in {0, *self.nodes.lost}
        )
        self.nodes.lose(rank)
        for job in self._under_way():
            self._abandon(job, {rank})
        self.then(self.come_back, self.come_back, self.end_units)

    @move(5)
    def come_back(self) -> None:
        self.nodes.say_hello(self.one_of(sorted(self.nodes.lost)))
        self.then(self.catch_up)

    @move(4)
    def pass_time(self) -> None:
        self.only_if(self._jobs)
        first = min(job.give_up_at for job in self._jobs.values())
        self.pass_s(min(self.random.choice([2, 4, 100, 100]), first - self.now))
        for job in self._jobs.values():
            if job.give_up_at == self.now:
                self._abandon(job, job.awaited)

    @move(2.5)
    def restart_leader(self) -> None:
        """Only a node that is there, and has no strays, goes on with its release."""
        is_early = any(job.kept - self._pending(job) for job in self._jobs.values())
        self.only_if(not (is_early and (self.nodes.lost or self._strays())))
        self.restart()
        for job in self._jobs.values():
            job.time_prolog(self.now)

    @move(2)
    def kill_housekeeping(self) -> None:
        self.only_if(any(job.kept for job in self._jobs.values()))
        id = self.one_of([None, None, NO_JOB, *self._jobs])
        targets, ranks = self.one_of(
            [(None, ALL_RANKS), ("1", {1}), ("[1-2]", {1, 2}), ("node[0,2]", {0, 2})]
        )
        hit = [
            (rank, job.id)
            for job in self._jobs.values()
            for rank in self._pending(job) & ranks
            if id in (None, job.id)
        ]
        self.expect(
            "a kill counts", self.ask("housekeeping.kill", id=id, targets=targets, signal=2), len(hit)
        )
        for each in self._processes():
            is_hit = each.key.unit == HOUSEKEEPING and (each.rank, each.key.job) in hit
            self.expect(f"rank {each.rank} signals {each.key} with", each.signals, [(2, False)] * is_hit)
            each.signals.clear()

    def _strays(self) -> list[Process]:
        wanted = {(rank, job.id) for job in self._jobs.values() for rank in job.awaited if job.unit == PROLOG}
        return [p for p in self._processes() if p.key.unit == PROLOG and (p.rank, p.key.job) not in wanted]

    def compare(self) -> None:
        for job in list(self._jobs.values()):
            self._advance(job)
        strays = self._strays()
        unclean = self.nodes.away | {each.rank for each in strays}
        due = {(each.rank, each.key.job, PROLOG, True) for each in strays}
        for job in self._under_way():
            due |= {(rank, job.id, job.unit, job.unit == PROLOG and job.is_fatal) for rank in job.awaited}
        next_owed = {(rank, id, units[0], False) for (rank, id), units in self._owed.items()}
        found = {(each.rank, each.key.job, each.key.unit, bool(each.stop)) for each in self._processes()}
        due |= {each for each in next_owed if each[0] not in unclean or each in found}
        self.expect("the units that run, and whether they are being stopped, are", sorted(found), sorted(due))
        unclean |= {rank for (rank, _), units in self._owed.items() if EPILOG in units}
        unclean = unclean.union(*(job.lost for job in self._under_way()))
        self.expect("the ready ranks are", self.nodes.ready, ALL_RANKS - unclean)
        self._compare_housekeeping([job for job in self._jobs.values() if job.kept])
        drains = self.others.drains
        if drains.keys() != self._drains.keys() or any(drains[r] not in self._drains[r] for r in drains):
            self.fail(f"the drains are {drains}, and not {self._drains}")
        self._drains, self.others.drains = {}, {}

    def _compare_housekeeping(self, jobs: list[Job]) -> None:
        listed = self.shown("housekeeping.list", GUEST)
        shown = [(each["id"], each["t_start"], each["ranks"], each["pending_ranks"]) for each in listed]
        due = [
            (job.id, job.t_freed, idset.encode(job.kept), idset.encode(self._pending(job))) for job in jobs
        ]
        self.expect("housekeeping is listed as", sorted(shown), due)
        for holdings in self.scheduler.held.values(), self.leader.broker.ask(Holdings()) or ():
            ends = {each.job: each.resources.expiration for each in holdings if each.job not in self.active}
            self.expect("the scheduler expects housekeeping to end at", ends, {j.id: j.t_freed for j in jobs})

    def wind_up(self) -> None:
        for rank in sorted(self.nodes.lost):
            self.nodes.say_hello(rank)
        self.leader.settle()
        while processes := self.nodes.running():
            for process in processes:
                self.nodes.end(process, Outcome(0))
            self.leader.settle()
