"""Sweeps: how they are submitted, limited, cancelled, resubmitted, awaited and shown."""

from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.jobtap import SweepCounts
from fluxlite.sim.trials.job_manager import sweep_listener
from fluxlite.sim.trials.job_manager.base import (
    DENIED,
    GUEST,
    NO_JOB,
    OTHER_GUEST,
    first_of,
)
from fluxlite.sim.trials.job_manager.leader import Sent
from fluxlite.sim.trials.job_manager.sweep_record import (
    SILENCE_S,
    SweepRecord,
    has_failed,
    has_run,
)
from fluxlite.sim.trials.job_manager.sweeps_and_jobs import MOST_ACTIVE, SweepsAndJobs
from fluxlite.sim.trials.trial import move

PAGE_ROWS, PAGE_POINTS = 3, 2
SERVICE = "plugins.job_manager.services.sweeps"


class Sweeps(SweepsAndJobs):
    moves = 48
    per_seed = 0.13
    sliced = 0.75
    plugins = (sweep_listener.NAME,)

    def prepare(self) -> dict[str, Any]:
        self._waits: list[tuple[SweepRecord, Sent]] = []
        self.starts: dict[int, list[bool]] = {}
        self.ends: dict[int, list[SweepCounts]] = {}
        self._told_ends: dict[int, float] = {}
        self.offer(sweep_listener.NAME, sweep_listener.SweepListener)
        self.shrink(f"{SERVICE}.PAGE_ROWS", PAGE_ROWS)
        self.shrink(f"{SERVICE}.PAGE_POINTS", PAGE_POINTS)
        return super().prepare()

    @move(8)
    def begin_sweep(self) -> None:
        userid = self.random.choice([OWNER, GUEST])
        for id in self.begin(userid, self.options(userid), self.random.randint(2, 5))[:1]:
            self._waits.append((self.sweeps[id], self.send("sweep.wait", userid, id=id)))

    @move(4)
    def go_on(self) -> None:
        sweep, size = (
            self.one_of(each for each in self.sweeps.values() if not each.is_whole),
            self.random.randint(1, 3),
        )
        last = max(sweep.points)
        given = self.random.choice([[], [last + 2 + 2 * each for each in range(size)], [2**63 - 1]])
        given = given if max(given, default=0) < 2**63 and last < 2**63 - 1 else []
        points = given or [*range(last + 1, last + 1 + size)]
        refusal = first_of({"has been cancelled": sweep.last_cancelled, "must be below": points[-1] >= 2**63})
        self._send(sweep, sweep.userid, points, refusal, indices=given, more=self.chance(0.6))
        if max(sweep.points) == 2**63 - 1 and not (sweep.is_whole or sweep.last_cancelled):
            self._send(sweep, sweep.userid, [0], "must be below")

    @move(1.5)
    def go_on_wrongly(self) -> None:
        sweep = self.one_of(each for each in self.sweeps.values() if not each.last_cancelled)
        userid, last = sweep.userid, max(sweep.points)
        self._send(sweep, OWNER + GUEST - userid, [0], DENIED)
        if sweep.is_whole:
            self._send(sweep, userid, [0], "has all its points")
        elif last < 2**63 - 1:
            self._send(sweep, userid, [0, 0], "needs an index", indices=[last + 1])
            for indices in [last, last + 1], [last + 1, last + 1]:
                self._send(sweep, userid, indices, "must ascend", indices=indices)

    def _send(self, sweep: SweepRecord, userid: int, points: list[int], refusal: str, **part: Any) -> None:
        self.send_part(sweep, userid, self.options(userid), points, refusal, 0, **part)

    @move(2)
    def replace_wrongly(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE - 1)
        sweep = self.a_sweep()
        wrong = {NO_JOB: "has no job"} | dict.fromkeys(list(self.jobs)[-8:], "has no job")
        for *replaced, job in sweep.points.values():
            wrong |= {each.id: "resubmitted already" for each in replaced} | {job.id: "has not failed"}
            if has_failed(job):
                del wrong[job.id]
        for id in self.random.sample(list(wrong), min(len(wrong), 3)):
            self._send(sweep, sweep.userid, [0], wrong[id], replaces=[id])
        self._send(sweep, sweep.userid, [0], "needs an index", replaces=[NO_JOB, NO_JOB])

    @move(0.5)
    def purge_an_open_sweep(self) -> None:
        """It is there until it is closed."""
        self.only_if(len(self.active) < MOST_ACTIVE)
        [id] = self.submit({}, sweep={"more": True}, urgency=0)
        self.ask("job-manager.raise", ids=[id])
        self.look()
        self.ask("job-manager.purge", ids=[id])
        self.ask("sweep.close", id=id)
        self.ask("sweep.status", OWNER, "does not exist", id=id)
        del self.jobs[id]

    def start(self) -> None:
        self.random.choice([self.cancel_a_running_sweep, self.restrict_a_waiting_sweep])()
        self.look()

    def _begin_unlimited(self) -> SweepRecord:
        self.only_if(len(self.active) <= MOST_ACTIVE - 4)
        spec = self.options(OWNER) | {"retry": 1}
        [first, *_] = self.send_part(None, OWNER, spec, [0, 1, 2, 3], max_running=0, more=self.chance(0.5))
        self.look()
        return self.sweeps[first]

    @move(0.7)
    def cancel_a_running_sweep(self) -> None:
        """Some of its jobs have had other exceptions."""
        sweep = self._begin_unlimited()
        self.nodes.are_prompt = False
        for job, kind, severity in zip(sweep.latest, ["other", "cancel"], [0, 1], strict=False):
            self.ask("job-manager.raise", ids=[job.id] * (job.state == "RUN"), type=kind, severity=severity)
        self.nodes.are_prompt = True
        self.read()
        self.news = {}
        self._cancel(sweep, OWNER)

    @move(0.5)
    def fail_after_a_warning(self) -> None:
        """Only a cancel that is fatal stands in the way of a retry."""
        self.only_if(len(self.active) < MOST_ACTIVE and self.scheduler.is_prompt)
        [id] = self.submit({"retry": 1})
        self.ask("job-manager.raise", ids=[id], severity=1)
        self.end_tasks(id, 1 << 8)
        self.look()
        self.expect("the attempts of a job with a retry are", len(self.jobs[id].attempts), 2)
        self.end_tasks(id)

    @move(0.7)
    def restrict_a_waiting_sweep(self) -> None:
        """The scheduler knows of all its jobs."""
        self.only_if(len(self.active) <= MOST_ACTIVE - 4)
        was_prompt, self.scheduler.is_prompt = self.scheduler.is_prompt, False
        sweep = self._begin_unlimited()
        if self.chance(0.5):
            self._cancel(sweep, OWNER)
        else:
            self.ask("sweep.limit", id=sweep.id, max_running=2)
            sweep.limit = 2
        self.look()
        if was_prompt:
            self.stall_or_resume_scheduler()

    @move(2)
    def cancel(self) -> None:
        sweep, userid = self.a_sweep(), self.random.choice([OWNER, OWNER, GUEST, OTHER_GUEST])
        if userid not in (OWNER, sweep.userid):
            topic = self.random.choice(["cancel", "close", "wait", "unfinished"])
            self.ask(f"sweep.{topic}", userid, DENIED, id=sweep.id)
        else:
            self._cancel(sweep, userid)

    def _cancel(self, sweep: SweepRecord, userid: int) -> None:
        active = [job for job in sweep.latest if job.state != "INACTIVE"]
        sent = self.send("sweep.cancel", userid, id=sweep.id, note="no")
        self.leader.broker.turn()
        self.expect("a cancel counts", sent.result, len(active))
        sweep.may_tell_start = True
        self._take_starts(sweep)
        for job in active:
            if job.state == "CLEANUP":
                self.end_tasks(job.id, 1 << 8)
        self.scheduler.grant_all()
        if self.chance(0.6) and not sweep.has_ended:
            self.leader.broker.turn()
            self.restart_all()
        self.leader.settle()
        if not sweep.has_ended:
            sweep.last_cancelled, sweep.open_until = max(job.id for job in sweep.jobs), 0.0
        self.read()
        cancel = {"type": "cancel", "severity": 0, "note": "no", "userid": userid}
        for job in active:
            self.expect("a cancelled job has", self.said(job.id, "exception"), [cancel])
            if self.said(job.id, "start") or self.said(job.id, "retry"):
                self.fail(f"job {f58(job.id)} goes on after its sweep's cancel")
        self._list_unfinished(sweep, 0)
        self._waits.append((sweep, self.send("sweep.wait", userid, id=sweep.id)))
        if sweep.last_cancelled:
            self._send(sweep, sweep.userid, [0], "has been cancelled")

    @move(3)
    def stall_or_resume_scheduler(self) -> None:
        self.scheduler.is_prompt ^= True
        if self.scheduler.is_prompt:
            self.scheduler.grant_all()

    @move(2)
    def wait(self) -> None:
        sweep = self.a_sweep()
        sent = self.send("sweep.wait", sweep.userid, id=sweep.id)
        self.leader.settle()
        if self.chance(0.3) and sent.reply is None:
            self.hang_up(sent)
        else:
            self._waits.append((sweep, sent))

    @move(3)
    def end_while_commits_fail(self) -> None:
        """Whoever waits hears of a sweep's end only once that is stored."""
        sweep, sent = self.one_of(each for each in self._waits if each[0].running and not each[0].pending)
        broker = self.leader.broker
        broker.journal.stuck = True
        for job in sweep.latest:
            self.end_tasks(job.id)
        while broker.step():
            pass
        broker.journal.stuck = False
        self.expect("before the commit, a wait for a sweep has", sent.reply, None)

    @move(3)
    def pass_time(self) -> None:
        self.pass_time_by(self.random.choice([1, 25, 45]))

    def restart_all(self) -> None:
        for sweep in self.sweeps.values():
            self._take_starts(sweep)
        self._waits.clear()
        super().restart_all()

    @move(1)
    def restart_leader(self) -> None:
        self.restart_all()

    @move(3)
    def fall_silent(self) -> None:
        self.only_if(any(sweep.open_until for sweep in self.sweeps.values()))
        if self.chance(0.6):
            self.restart_all()
            self.look()
        self.pass_time_by(SILENCE_S)

    @move(1.5)
    def list_sweeps(self) -> None:
        userid, active_only = self.random.choice([None, OWNER, GUEST]), self.chance(0.4)
        due = [each for each in reversed(self.sweeps.values()) if not (active_only and each.has_ended)]
        cursor = None
        for first in range(0, len(due) + 1, PAGE_ROWS):
            page = due[first : first + PAGE_ROWS]
            shown = self.shown(
                "sweep.list", OTHER_GUEST, userid=userid, active_only=active_only, cursor=cursor
            )
            cursor = page[-1].id if len(page) == PAGE_ROWS else None
            statuses = [each.status() for each in page if userid in (None, each.userid)]
            self.expect("a page of sweeps is", shown, {"sweeps": statuses, "cursor": cursor})

    @move(2.5)
    def list_unfinished(self) -> None:
        self._list_unfinished(self.a_sweep(), self.random.choice([0, 0, 1]))

    def _list_unfinished(self, sweep: SweepRecord, first: int) -> None:
        if sweep.userid != OWNER and self.chance(0.3):
            self.ask("sweep.unfinished", OWNER, DENIED, id=sweep.id)
        if sweep.open_until and not first:
            self.ask("sweep.unfinished", sweep.userid, "still being submitted", id=sweep.id)
            return
        shown, cursor, page_bytes = [], first, self.random.choice([100, 1 << 20])
        self.shrink(f"{SERVICE}.PAGE_BYTES", page_bytes)
        while cursor is not None:
            reply = self.leader.peek("sweep.unfinished", sweep.userid, id=sweep.id, cursor=cursor)
            page: Any = reply.result
            lines, cursor = reply.payload.split(b"\n"), page.cursor
            most = 1 if page_bytes == 100 else PAGE_POINTS
            used = {line for each in page.points for line in (each.jobspec, each.environment)}
            if len(page.points) > most or (used and used != {*range(len(lines))}):
                self.fail(f"a page of unfinished points has too much: {page}")
            shown += [
                (p.job, lines[p.jobspec], lines[p.environment], p.cc, p.urgency, p.passed_dependencies)
                for p in page.points
            ]
        most_urgent = 31 if sweep.userid == OWNER else 16
        due = [
            (
                job.id,
                *sweep.sent[index],
                min(job.urgency or 16, most_urgent),
                bool(job.priority) or has_run(job),
            )
            for index, (*_, job) in sweep.points.items()
            if index >= first and has_failed(job)
        ]
        self.expect("the unfinished points are", shown, due)

    def _take_starts(self, sweep: SweepRecord) -> None:
        for has_started in self.starts.pop(sweep.id, ()):
            if not (has_started and sweep.may_tell_start):
                self.fail(f"a plugin hears too early, or again, that sweep {f58(sweep.id)} has started")
            sweep.is_start_told, sweep.may_tell_start = True, False

    def _compare_heard(self, sweep: SweepRecord) -> None:
        name = f"sweep {f58(sweep.id)}"
        ends = [(each.unsuccessful_runs, each.excepted_runs) for each in self.ends.pop(sweep.id, ())]
        if any(self.said(job.id, "retry") or self.said(job.id, "requeue") for job in sweep.latest):
            sweep.is_start_told, sweep.may_tell_start = False, True
        self._take_starts(sweep)
        if not (sweep.is_start_told or sweep.pending or sweep.open_until):
            self.fail(f"no plugin hears that {name} has started")
        has_just_ended = sweep.has_ended and self._told_ends.get(sweep.id) != sweep.t_inactive
        self.expect(f"a plugin hears that {name} ends with", ends, [sweep.bad_runs] if has_just_ended else [])
        self._told_ends[sweep.id] = sweep.t_inactive

    def compare(self) -> None:
        super().compare()
        for sweep in self.sweeps.values():
            self._compare_heard(sweep)
        for sweep, sent in self._waits:
            due = sweep.status() if sweep.has_ended else None
            self.expect("a wait for a sweep has", sent.reply and sent.result, due)
        self._waits = [each for each in self._waits if each[1].reply is None]
