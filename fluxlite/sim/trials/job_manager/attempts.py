"""A job's tasks, on nodes that are slow, go away and are lost: from `alloc` to the end of each attempt."""

import math
from signal import SIGALRM, SIGKILL, SIGTERM, SIGUSR1
from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats import exit_code, idset
from fluxlite.formats.jobid import f58
from fluxlite.messages import sched
from fluxlite.messages.broker import ModuleRemoved, Undeliverable
from fluxlite.messages.exec import TASKS, Ended, Key, Outcome, Raised, Run, Started, Tasks
from fluxlite.messages.jobs import DAMAGE, Locate, RaiseException, Whereabouts
from fluxlite.sim.trials.job_manager.base import GUEST, NO_JOB, JobManagerTrial, first_of
from fluxlite.sim.trials.job_manager.leader import NODES
from fluxlite.sim.trials.job_manager.neighbours import mask
from fluxlite.sim.trials.job_manager.nodes import Process, Report
from fluxlite.sim.trials.trial import move

GRACE_S, KILL_TIMEOUT_S, UNKILLABLE_S = 20.0, 5.0, 60.0
MOST_REQUEUES = 2
PLACES = [0], [1], [0, 1], [1, 2], [0, 1, 2], [0, 1, 2], [2, NODES]
OUTCOMES = (
    *[Outcome(0, cpu_time=0.1234564, max_rss=1), Outcome(0), Outcome(1 << 8, cpu_time=2, max_rss=9)] * 2,
    *(Outcome(SIGTERM.value, max_rss=5), Outcome(9, died=True), Outcome(9, "no memory", died=True)),
)
KILLED = Outcome(SIGKILL.value)


class Job:
    def __init__(self, id: int, ranks: list[int], system: dict[str, Any]) -> None:
        self.id, self.ranks, self.system = id, {*ranks}, system
        self.attempt = self.requeues = 0
        self.appends = False

    def begin_attempt(self, now: float) -> None:
        self.attempt += 1
        self.key = Key(self.id, self.attempt, TASKS)
        self.expiration = self.system["duration"] and now + self.system["duration"]
        self.unstarted, self.lost = set(self.ranks), set[int]()
        self.outcomes: dict[int, Outcome] = {}
        self.faults: list[tuple[str, int, str]] = []
        self.fatal: tuple[str, str] | None = None
        self.wait_status: int | None = None
        self.status: int | None = None
        self.has_started = self.is_requeued = self.is_over = False
        self.grace_end = self.give_up_at = math.inf

    @property
    def awaited(self) -> set[int]:
        return self.ranks - self.lost - self.outcomes.keys()

    def expect_stop_from(self, now: float) -> None:
        grace_s = max(self.grace_end - now, 0) if self.is_requeued else 0
        self.give_up_at = now + grace_s + KILL_TIMEOUT_S + UNKILLABLE_S

    @property
    def may_retry(self) -> bool:
        kinds = {kind for kind, severity, _ in self.faults if not severity or kind == DAMAGE}
        has_failed = self.fatal[0] != "timeout" if self.fatal else self.status != 0
        has_retries = self.attempt - self.requeues <= self.system["retry"]
        return has_failed and has_retries and not kinds & {"cancel", DAMAGE}

    def why(self) -> str:
        if not self.fatal:
            starts = f"It waits for its tasks to start on rank {idset.encode(self.unstarted)}."
            return "It is running, and waits for nothing." if self.has_started else starts
        cause = ": ".join(self.fatal) if self.fatal[1] else "as was asked"
        again = f" Then it will be requeued ({cause})." * self.is_requeued
        return f"It is being ended, and waits for its processes on rank {idset.encode(self.awaited)}.{again}"


class Attempts(JobManagerTrial):
    moves = 64
    per_seed = 0.16
    foreseen = "alloc", "start", "exception", "release", "finish", "retry", "requeue", "clean"

    def prepare(self) -> dict[str, Any]:
        self._jobs: dict[int, Job] = {}
        for module in "table", "services.requeue":
            self.shrink(f"plugins.job_manager.{module}.MOST_REQUEUES", MOST_REQUEUES)
        return {"exec": {"kill-timeout": KILL_TIMEOUT_S}, "policy": {"preemption": {"grace-time": GRACE_S}}}

    def start(self) -> None:
        self.nodes.are_prompt, self.nodes.on_report = False, self._hear
        self.scheduler.size = NODES + 1  # As if the instance had shrunk.

    # What the manual says

    def _begin_attempt(self, job: Job) -> None:
        job.begin_attempt(self.now)
        self.due(job.id, "alloc")
        if gone := job.ranks & (self.nodes.lost | {NODES}):
            job.outcomes = dict.fromkeys(job.ranks, Outcome(0, began=False))
            self._abandon(job, gone - {NODES}, "was lost")
            self._abandon(job, gone & {NODES}, "is not in this instance")
            job.is_over = True

    def _raise(self, job: Job, kind: str, note: str, severity: int = 0, **context: Any) -> None:
        if (kind, severity, note) in job.faults:
            return
        self.due(job.id, "exception", type=kind, severity=severity, note=note, **context)
        if not severity and (not job.fatal or (job.is_requeued and kind == "cancel")):
            if job.fatal:
                job.faults = [each for each in job.faults if each[1]]
            job.is_requeued, job.wait_status = bool(context.get("requeue")), context.get("wait_status")
            if not job.fatal:
                job.grace_end = min(self.now + GRACE_S, job.expiration or math.inf)
                job.expect_stop_from(self.now)
            job.fatal = kind, note
        job.faults.append((kind, severity, note))

    def _abandon(self, job: Job, ranks: set[int], why: str) -> None:
        if ranks := ranks & job.ranks - job.lost:
            ids = idset.encode(ranks)
            if not job.fatal:
                names = f"node[{ids}]" if len(ranks) > 1 else f"node{ids}"
                self._raise(job, "node-failure", f"node {names} (rank {ids}) {why}")
            self.due(job.id, "release", ranks=ids, final=False)
            job.lost |= ranks

    def _lose(self, ranks: set[int], why: str, jobs: list[Job]) -> None:
        for job in jobs:
            self._abandon(job, ranks, why)
            self._finish_if_done(job)

    def _hear(self, report: Report) -> None:
        job, rank = self._jobs.get(report.key.job), report.rank
        if job is None or job.key != report.key or job.is_over or rank in job.lost:
            return
        if isinstance(report, Raised):
            self._raise(job, report.type, report.note, report.severity, wait_status=report.wait_status)
        elif isinstance(report, Started):
            self._count_as_started(job, rank)
        elif rank not in job.outcomes:
            job.outcomes[rank] = outcome = report.outcome
            if outcome.died:
                cause = outcome.note and f": {outcome.note}"
                self._raise(job, "exec", f"the job shell on node{rank} (rank {rank}) died{cause}")
            elif not job.fatal and outcome.began:
                self._count_as_started(job, rank)
            elif not job.fatal:
                self._raise(job, "exec", outcome.note or "its tasks did not start")
            self._finish_if_done(job)

    def _count_as_started(self, job: Job, rank: int) -> None:
        job.unstarted.discard(rank)
        if not (job.unstarted or job.has_started):
            job.has_started = True
            self.due(job.id, "start")

    def _finish_if_done(self, job: Job) -> None:
        job.is_over = not job.awaited
        ran = [each for each in job.outcomes.values() if each.began]
        ran += [KILLED] * bool(job.lost or (job.has_started and not ran))
        if job.is_over and ran:
            job.status = job.wait_status or max((each.status for each in ran), key=exit_code.of_status)
            cpu_time, max_rss = (
                round(sum(each.cpu_time for each in ran), 6),
                max(each.max_rss for each in ran),
            )
            self.due(job.id, "finish", status=job.status, cpu_time=cpu_time, max_rss=max_rss)

    def _end_attempt(self, job: Job) -> None:
        self.due(job.id, "release", final=True)
        if job.is_requeued or job.may_retry:
            self.due(job.id, "requeue" if job.is_requeued else "retry", attempt=job.attempt + 1)
            job.requeues += job.is_requeued
            job.appends = job.is_requeued and (job.appends or job.status is not None)
            self._begin_attempt(job)
        else:
            self.due(job.id, "clean")
            del self._jobs[job.id]

    # What users and modules do

    @move(8)
    def submit_job(self) -> None:
        self.only_if(len(self._jobs) < 2)
        choice = self.random.choice
        ranks = choice(
            [each for each in PLACES if not self.nodes.lost & {*each} or self.chance(0.3)] or PLACES
        )
        system = {
            "retry": choice([0, 1, 2, 2]),
            "duration": choice([0, 15, 500]),
            "requeue": self.chance(0.75),
        }
        system |= {"preempt-signal": SIGUSR1} if self.chance(0.5) else {}
        [id] = self.submit(
            {"nodes": len(ranks), "constraints": {"ranks": [idset.encode(ranks)]}, **system}, GUEST
        )
        self._jobs[id] = Job(id, ranks, system)
        self._begin_attempt(self._jobs[id])
        self.then(self.start_tasks)

    @move(6)
    def raise_exception(self) -> None:
        job = self.one_of([each for each in self._jobs.values() if each.is_requeued] or self._jobs.values())
        kind, severity = self.one_of([("cancel", 0), ("timeout", 0), ("cancel", 1), (DAMAGE, 2)])
        if job.is_requeued and self.chance(0.4):
            kind, severity = "cancel", 0
        self._raise(job, kind, "", severity, userid=GUEST)
        self.send("job-manager.raise", GUEST, ids=[job.id], type=kind, severity=severity)
        self._maybe_drop_a_link(self.random.choice(sorted(job.awaited)))

    def _maybe_drop_a_link(self, rank: int) -> None:
        """While the commands of this turn wait for its commit."""
        if self.chance(0.3):
            while self.leader.broker.step():
                pass
            self.nodes.leave(rank)
            self.then(self.come_back)

    def _lean_on_the_grace_time(self, job: Job) -> None:
        if job.is_requeued:
            self.then(self.raise_exception, self.pass_time, self.end_some_tasks, self.end_some_tasks)

    def _grant_of(self, job: Job) -> int:
        return self.active[job.id].attempts[-1].grant

    @move(1)
    def raise_for_a_grant(self) -> None:
        job, note = self.one_of(self._jobs.values()), self.token()
        for id, grant in (NO_JOB, None), (job.id, self._grant_of(job) + 1), (job.id, self._grant_of(job)):
            self.leader.broker.post(RaiseException(id, "gpu", 0, f"{note} {grant}", grant))
        self._raise(job, "gpu", f"{note} {grant}")

    @move(5)
    def requeue(self) -> None:
        job, note = self.one_of(self._jobs.values()), self.random.choice(["", "again"])
        attempt = self.random.choice([None, job.attempt, job.attempt, job.attempt + 1])
        refusals = {
            "has ended: only": job.fatal,
            "may not be requeued": not job.system["requeue"],
            "which is the limit": job.requeues >= MOST_REQUEUES,
        }
        is_news = not job.is_requeued and attempt != job.attempt + 1
        if is_news and not first_of(refusals):
            self._raise(job, "requeue", note, requeue=True, userid=GUEST)
        self.ask(
            "job-manager.requeue", GUEST, first_of(refusals) * is_news, id=job.id, attempt=attempt, note=note
        )
        self._lean_on_the_grace_time(job)

    @move(3)
    def preempt(self) -> None:
        job, by = self.one_of(self._jobs.values()), 7
        for id, grant in (NO_JOB, 1), (job.id, self._grant_of(job) + 1), (job.id, self._grant_of(job)):
            self.leader.broker.post(sched.Preempt(grant, id, by if grant == self._grant_of(job) else by + 1))
        if job.fatal:
            return
        if job.requeues < MOST_REQUEUES:
            note, again = f"to make way for job {f58(by)}", job.system["requeue"]
        else:
            note, again = f"it has been requeued {MOST_REQUEUES} times, which is the limit", False
        self._raise(job, "preempt", note, requeue=again, preemptor=by)
        self._lean_on_the_grace_time(job)

    # What nodes do

    def _processes(self) -> list[Process]:
        return [each for each in self.nodes.running() if each.rank not in self.nodes.away]

    def _some(self, processes: list[Process], share: float) -> list[Process]:
        return [each for each in processes if self.chance(share)] or [self.one_of(processes)]

    @move(6)
    def start_tasks(self) -> None:
        unstarted = [each for each in self._processes() if not each.reports]
        for process in self._some(unstarted, 0.85):
            self.nodes.report(process, Started(process.rank, process.key))
        self.then(self.requeue, self.preempt, self.forget_tasks, self.end_some_tasks, self.lose_node)

    @move(9)
    def end_some_tasks(self) -> None:
        never_began = Outcome(1 << 8, self.random.choice(["", "no such folder"]), began=False)
        for process in self._some(self._processes(), 0.7):
            began = process.reports or self.chance(0.7)
            self.nodes.end(process, self.random.choice(OUTCOMES) if began else never_began)
        if self.chance(0.3):
            self.then(self.reconnect, self.lose_node)

    @move(2)
    def raise_on_a_node(self) -> None:
        process, (severity, status) = self.one_of(self._processes()), self.one_of([(0, 9), (0, None), (3, 9)])
        self.nodes.report(process, Raised(process.rank, process.key, "oom", severity, "", status))

    @move(1)
    def report_out_of_date(self) -> None:
        job = self.one_of(self._jobs.values())
        places = [(rank, job.key) for rank in range(NODES) if rank not in job.ranks]
        for rank, key in [*places, (min(job.ranks), Key(job.id, 9, TASKS)), (0, Key(NO_JOB, 1, TASKS))]:
            for report in Started(rank, key), Raised(rank, key, "old", 0, ""), Ended(rank, key, KILLED):
                self.leader.broker.post(report)
        self.leader.broker.post(ModuleRemoved("job-list"))

    @move(1.5)
    def fail_to_deliver(self) -> None:
        process = self.one_of(each for each in self._processes() if not (each.reports or each.stop))
        assert process.work is not None
        del self.nodes.known[process.rank, process.key]
        self._hear(Ended(process.rank, process.key, Outcome(1 << 8, "too long", began=False)))
        self.leader.broker.post(Undeliverable(process.rank, Run(process.key, process.work), "too long"))

    @move(1)
    def leave(self) -> None:
        self.nodes.leave(self.one_of({*range(NODES)} - self.nodes.away))

    @move(1)
    def lose_node(self) -> None:
        rank, is_restart = self.one_of({*range(1, NODES)} - self.nodes.lost), self.chance(0.25)
        if is_restart:
            self._stop_leader()
        self._lose({rank}, "was lost", list(self._jobs.values()))
        self.nodes.lose(rank)
        if is_restart:
            self.leader.settle()
            self.leader.start()
        self.then(self.end_some_tasks, self.come_back)

    @move(7)
    def come_back(self) -> None:
        self.nodes.say_hello(rank := self.one_of(sorted(self.nodes.away)))
        self._maybe_drop_a_link(rank)

    @move(1)
    def reconnect(self) -> None:
        """The node says again what it has said."""
        places = {rank for (rank, _), each in self.nodes.known.items() if each.reports}
        self.nodes.leave(rank := self.one_of(sorted(places - self.nodes.away)))
        self.leader.settle()
        self.nodes.say_hello(rank)

    @move(1)
    def reboot(self) -> None:
        rank = self.random.randrange(NODES)
        if self.chance(0.3):  # Only the journal can then say which boot the node had.
            self.nodes.leave(rank)
            self.restart_leader()
            self.look()
        self.nodes.known = {key: each for key, each in self.nodes.known.items() if each.rank != rank}
        self.nodes.boots[rank] += 1
        self._lose({rank}, "was restarted", list(self._jobs.values()))
        self.nodes.say_hello(rank)

    @move(1.5)
    def forget_tasks(self) -> None:
        """As a node rightly has, if the journal has lost their end."""
        process = self.one_of(self._processes())
        self.only_if(not any(isinstance(each, Raised) for each in process.reports))
        del self.nodes.known[process.rank, process.key]
        job = self._jobs.get(process.key.job)
        if job and job.key == process.key and job.has_started and not job.fatal:
            self._raise(job, DAMAGE, "it has run, and its outcome was lost")
        self.nodes.say_hello(process.rank)

    # What happens to the leader

    def _stop_leader(self) -> None:
        self.leader.stop()
        for job in self._jobs.values():
            job.outcomes, job.unstarted = {}, job.ranks - job.lost
            if job.fatal:
                job.expect_stop_from(self.now)

    @move(2)
    def restart_leader(self) -> None:
        self._stop_leader()
        self.leader.start()

    @move(4)
    def pass_time(self) -> None:
        self.only_if(any(job.fatal for job in self._jobs.values()))
        first = min(job.give_up_at for job in self._jobs.values())
        self.pass_s(min(self.random.choice([8, 100]), first - self.now))
        self.then(self.raise_exception, self.reconnect, self.end_some_tasks, self.pass_time)
        for job in self._jobs.values():
            if job.give_up_at == self.now:
                self._lose(job.awaited, "", [job])

    def compare(self) -> None:
        while job := next((each for each in self._jobs.values() if each.is_over), None):
            self._end_attempt(job)
        wanted = {(rank, job.key) for job in self._jobs.values() for rank in job.ranks - job.lost}
        strays = [each for place, each in self.nodes.known.items() if place not in wanted]
        for each in strays:
            if each.rank not in self.nodes.away and (each.has_ended or not each.stop):
                self.fail(f"rank {each.rank} is not told to stop and forget {each.key}")
        busy = {each.rank for each in strays}.union(*(job.lost for job in self._jobs.values()))
        self.expect("the ready ranks are", self.nodes.ready, {*range(NODES)} - self.nodes.away - busy)
        for job in self._jobs.values():
            self.expect_why(job.id, job.why())
            ranks = mask(job.ranks - job.lost if job.has_started else set())
            due = Whereabouts(GUEST, "CLEANUP" if job.fatal else "RUN", job.attempt, ranks)
            self.expect(f"job {f58(job.id)} is at", self.leader.broker.ask(Locate(job.id)), due)
            for rank in job.awaited - self.nodes.away:
                self._compare_process(job, self.nodes.known.get((rank, job.key)))

    def _compare_process(self, job: Job, process: Process | None) -> None:
        if process is None or not isinstance(process.work, Tasks):
            self.fail(f"a node is not told to run job {f58(job.id)}")
        stop, due = process.stop, None
        if job.fatal:
            polite = SIGALRM if job.fatal[0] == "timeout" else SIGTERM
            signal = job.system.get("preempt-signal", polite) if job.is_requeued else polite
            due = signal, job.fatal, max(job.grace_end - process.t_stop, 0) if job.is_requeued else None
        found = process.work.append, stop and (stop.signal, stop.cause, stop.grace_s)
        self.expect(
            f"rank {process.rank} appends and stops job {f58(job.id)} with", found, (job.appends, due)
        )

    def wind_up(self) -> None:
        self.ask("job-manager.raise", OWNER)
        for rank in sorted(self.nodes.away):
            self.nodes.say_hello(rank)
        self.leader.settle()
        for process in self.nodes.running():
            self.nodes.end(process, KILLED)
