"""Signals and exceptions for many jobs at once: whom they reach, while jobs move and the leader crashes."""

from typing import Any

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import TASKS
from fluxlite.messages.jobs import RaiseException
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, NO_JOB, OTHER_GUEST, PENDING, JobManagerTrial
from fluxlite.sim.trials.trial import move

USERS = OWNER, GUEST, GUEST, OTHER_GUEST
STATES = *PENDING, "RUN", "CLEANUP"
FEW_IDS, MOST_IDS, MOST_EXCEPTIONS, MOST_ORDERS = 2, 5, 3, 2
Selection = dict[str, Any]


class Selections(JobManagerTrial):
    moves = 28
    per_seed = 0.11
    sliced = 0.9
    plugins = "updates", by_name.NAME
    foreseen = ("exception",)

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self._queue_of: dict[int, str] = {}
        self.offer(by_name.NAME, by_name.ByName)
        self.shrink("plugins.job_manager.services.selection.MOST_IDS", MOST_IDS)
        for name, size in (
            ("FEW_IDS", FEW_IDS),
            ("MOST_EXCEPTIONS", MOST_EXCEPTIONS),
            ("MOST_ORDERS", MOST_ORDERS),
        ):
            self.shrink(f"plugins.job_manager.services.exceptions.{name}", size)
        return {"queues": {"a": {}, "b": {}}}

    @move(20)
    def submit_jobs(self) -> None:
        self.only_if(len(self.active) < 6)
        for _ in range(3):
            self._submit(self.random.choice([0, 16, 16, 16]))

    def _submit(self, urgency: int, copies: int = 1, name: str = "") -> None:
        name = name or self.one_of(["", "epilog", "epilog", "dependency", "dependency epilog"])
        queue = self.one_of("aab")
        ids = self.submit(
            {"queue": queue, "job": {"name": name}}, self.one_of(USERS), copies, urgency=urgency
        )
        self._queue_of |= dict.fromkeys(ids, queue)

    @move(6)
    def advance_job(self) -> None:
        self._advance(self.one_of(self.in_state("DEPEND", "RUN", "CLEANUP")))

    def _advance(self, job: History) -> None:
        if job.state == "RUN":
            self.end_tasks(job.id)
        elif job.state != "SCHED":
            self.holds[job.id].finish()

    def _draw(self, userid: int) -> Selection:
        choice, selection = self.random.choice, dict[str, Any]()
        if self.chance(0.45):
            selection["ids"] = self.random.choices(
                [*self.active, *list(self.jobs)[:1], NO_JOB], k=choice([1, 2, 4, 5])
            )
        if self.chance(0.6):
            selection["states"] = choice([self.some_of(STATES), ["RUN"], ["CLEANUP"], PENDING, STATES])
        if self.chance(0.3):
            selection["queue"] = choice("ab")
        if self.chance(0.3):
            selection["userid"] = choice(USERS) if userid == OWNER or "ids" in selection else userid
        return selection

    def _select(self, userid: int, selection: Selection) -> tuple[list[History], list[str]]:
        """The jobs, and the complaints about those that are named in vain."""
        if "ids" not in selection:
            user = selection.get("userid") if userid == OWNER else userid
            jobs = [
                job for job in self.in_state(*selection.get("states", STATES)) if user in (None, job.userid)
            ]
            return [job for job in jobs if selection.get("queue") in (None, self._queue_of[job.id])], []
        jobs, errors = [], []
        for id in set(selection["ids"]):
            if id not in self.jobs:
                errors.append(f"job {f58(id)} does not exist")
            elif userid not in (OWNER, self.jobs[id].userid):
                errors.append(f"{DENIED}: job {f58(id)} belongs to another user")
            elif id not in self.active:
                errors.append(f"job {f58(id)} is inactive")
            else:
                jobs.append(self.jobs[id])
        return jobs, errors

    def _expect_affected(self, result: dict[str, Any], jobs: list[History], errors: list[str]) -> None:
        found = result["count"], sorted(result["errors"])
        self.expect("the count and the errors are", found, (len(jobs), sorted(errors)))

    @move(5)
    def signal(self) -> None:
        self.only_if(self.in_state("RUN"))
        userid, is_dry, script = self.one_of([OWNER, *USERS]), self.chance(0.2), self.chance(0.5)
        selection = self._draw(userid)
        named, errors = self._select(userid, selection)
        errors += [
            f"job {f58(j.id)} is not running" for j in named if j.state != "RUN" and "ids" in selection
        ]
        jobs = [job for job in named if job.state == "RUN"]
        result = self.ask("job-manager.kill", userid, signal=10, script=script, dry_run=is_dry, **selection)
        self._expect_affected(result, jobs, errors)
        due = [] if is_dry else sorted(job.id for job in jobs)
        found = [
            (each.key.job, *signal) for each in self.nodes.running(unit=TASKS) for signal in each.signals
        ]
        self.expect("the signals are", sorted(found), [(id, 10, script) for id in due])
        self.expect(
            "job-output hears of the signals", sorted(self.others.signalled), [(id, 10) for id in due]
        )
        self.others.signalled.clear()
        for process in self.nodes.running():
            process.signals.clear()

    @staticmethod
    def _has_room(job: History, kind: str, severity: int) -> bool:
        """One fatal exception always gets through, and one cancel."""
        had = job.attempts[-1].exceptions
        fatal = {each["type"] for each in had if not each["severity"]}
        is_first = not fatal or (kind == "cancel" and kind not in fatal)
        return len(had) < MOST_EXCEPTIONS or (is_first and not severity)

    @move(8)
    def raise_exceptions(self) -> None:
        self.only_if(self.active)
        userid, is_dry, note = self.one_of([OWNER, OWNER, *USERS]), self.chance(0.15), self.token()
        kind, severity = self.one_of([("cancel", 0), ("other", 0), ("cancel", 1), ("other", 1)])
        selection = self._draw(userid)
        named, errors = self._select(userid, selection)
        jobs = [job for job in named if self._has_room(job, kind, severity)]
        for job in () if is_dry else jobs:
            self.due(job.id, "exception", type=kind, severity=severity, note=note, userid=userid)
        body = {"type": kind, "severity": severity, "note": note, "dry_run": is_dry}
        self._expect_affected(self.ask("job-manager.raise", userid, **body, **selection), jobs, errors)

    @move(9)
    def cancel_while_jobs_move(self) -> None:
        """It holds from the moment that it is recorded, for the jobs as they were then."""
        self.only_if(len(self.active) > 2)
        userid, note = self.one_of([OWNER, OWNER, GUEST]), self.token()
        selection = (
            self._draw(userid)
            if self.chance(0.5)
            else {"states": self.one_of([["RUN"], PENDING, STATES[1:]])}
        )
        jobs, _ = self._select(userid, selection)
        self.only_if(jobs and all(self._has_room(job, "", 1) for job in jobs))
        for job in jobs:
            self.due(job.id, "exception", type="cancel", note=note)
        others = [job for job in self.active.values() if job not in jobs]
        for queue in "ab" if selection.keys().isdisjoint(["ids", "queue"]) else [selection.get("queue")]:
            self.send("job-manager.raise", userid, note=note, **selection | {"queue": queue})
        self.send("job-manager.raise", dry_run=True)
        self.leader.broker.turn()
        self.read()
        updates = []
        for job in [each for each in self.active.values() if self.chance(0.7)]:
            if job.state in PENDING and job in jobs and self.chance(0.4):
                changes = {"attributes.system.queue": "b" if self._queue_of[job.id] == "a" else "a"}
                updates.append(self.send("job-manager.update", id=job.id, changes=changes))
            elif job.state == "DEPEND" and job in jobs and self.chance(0.7):
                self.holds[job.id].finish(1)
            elif job.state != "CLEANUP" or job in others:
                self._advance(job)
        self.leader.broker.turn()
        for sent in updates:
            if "is inactive" not in str(sent.reply):
                self.fail(f"an update of a job that a cancel covers has {sent.reply}")
        if self.chance(0.5):
            self._crash()
        if self.chance(0.5):
            self._submit(16)

    def _crash(self) -> None:
        self.say("the job manager crashes")
        self.leader.stop()
        self.pass_s(0.001)  # No restart is as quick as the steps between a turn's timestamps.
        self.leader.start()

    def _load(self) -> None:
        """And take no turn more."""
        while "job-manager.raise" not in self.leader.broker.services:
            self.leader.broker.turn()

    @move(0.5)
    def cancel_between_crashes(self) -> None:
        """An order that was recovered outlasts the next one, which here covers no job."""
        self.only_if(all(self._has_room(job, "", 1) for job in self.active.values()))
        self._submit(0, copies=6)  # A restart looks at once at those that run.
        note = self.token()
        for id in self.active:
            self.due(id, "exception", type="cancel", note=note)
        self._crash()
        for queue in None, "c":
            self._load()
            self.send("job-manager.raise", note=note, queue=queue)
            self.leader.broker.turn()
            self._crash()

    @move(4)
    def warn_while_jobs_move(self) -> None:
        """One that is not fatal reaches a job later, and goes by the state that it had."""
        running = [job for job in self.in_state("RUN") if "epilog" in self.view(job.id).name]
        self.only_if(running and len(self.active) > 2)
        self._submit(16, name="dependency")
        self.nodes.are_prompt = False
        for job in running[-1:] * self._has_room(running[-1], "", 1):
            self.ask("job-manager.raise", ids=[job.id], type="other")
            self.due(job.id, "exception", type="other")
        self.nodes.are_prompt = True
        self.read()
        states, note = self.one_of([["RUN"], ["RUN"], ["CLEANUP"], STATES]), self.token()
        for job in self.in_state(*states):
            if self._has_room(job, "", 1):
                self.due(job.id, "exception", severity=1, note=note)
        self.send("job-manager.raise", states=states, severity=1, note=note)
        for job in running:
            self.end_tasks(job.id)
        for job in self.in_state("DEPEND"):
            self.holds[job.id].finish()

    @move(3)
    def ask_in_the_same_turn(self) -> None:
        """A request finds jobs as far on as all before it lets them go."""
        job = self.one_of(self.in_state("DEPEND", "CLEANUP"))
        waiting = [each for each in self.active.values() if each.state == "SCHED" or each is job]
        self.only_if(all(self._has_room(each, "", 1) for each in waiting))
        self.holds[job.id].finish()
        if job.state == "CLEANUP":
            self.ask("job-manager.memo", OWNER, "is inactive", id=job.id, values={"late": True})
            return
        self.send("job-manager.raise", states=["SCHED"])
        for each in waiting:
            self.due(each.id, "exception", type="cancel")

    @move(1.5)
    def raise_too_many(self) -> None:
        job = self.one_of(each for each in self.in_state("RUN") if "epilog" in self.view(each.id).name)
        for kind, severity in [("other", 1)] * (MOST_EXCEPTIONS + 1) + [
            ("other", 0),
            ("other", 0),
            ("cancel", 0),
            ("cancel", 0),
            ("other", 0),
        ]:
            has_room, note = self._has_room(job, kind, severity), self.token()
            result = self.ask("job-manager.raise", ids=[job.id], type=kind, severity=severity, note=note)
            self._expect_affected(result, [job] * has_room, [])
            self.read()
            if has_room:
                self.due(job.id, "exception", note=note)

    @move(2)
    def cancel_again(self) -> None:
        """A repeat changes nothing, unless it is for an epilog that has begun since."""
        job = self.one_of(self.in_state("RUN"))
        self.only_if(not job.attempts[-1].exceptions)
        self.ask("job-manager.raise", ids=[job.id])
        self.read()
        for _ in range(2 if job.id in self.active else 1):
            self.due(job.id, "exception", type="cancel")
        others = [NO_JOB + number for number in range(FEW_IDS)]  # With these it is an order.
        for _ in range(2):
            self.ask("job-manager.raise", ids=[job.id, *others * self.chance(0.7)])

    @move(1.5)
    def repeat_in_vain(self) -> None:
        """Only a user's fatal exception is taken again for an epilog."""
        job = self.one_of(each for each in self.in_state("RUN") if "epilog" in self.view(each.id).name)
        self.only_if(not job.attempts[-1].exceptions)
        for _ in range(2):
            self.leader.broker.post(RaiseException(job.id, "gpu", 0, "it has gone"))
            self.leader.settle()
            self.ask("job-manager.raise", ids=[job.id], severity=1)
        self.due(job.id, "exception", type="gpu")
        self.due(job.id, "exception", severity=1)

    @move(1.5)
    def ask_too_much(self) -> None:
        self.ask("job-manager.raise", GUEST, DENIED, userid=OWNER)
        self.ask("job-manager.kill", OWNER, "over the limit", ids=[NO_JOB] * (MOST_IDS + 1))
        for userid in OWNER, GUEST:
            sent = [self.send("job-manager.raise", userid, dry_run=True) for _ in range(MOST_ORDERS)]
            for count in FEW_IDS + 1, FEW_IDS:
                sent.append(self.send("job-manager.raise", userid, ids=[NO_JOB + n for n in range(count)]))
            self.leader.settle()
            refused = [number for number, each in enumerate(sent) if each.reply is None or each.reply.error]
            self.expect("the requests that are one too many are", refused, [MOST_ORDERS] * (userid == GUEST))

    def wind_up(self) -> None:
        self.ask("job-manager.raise")
        for hold in self.holds.values():
            hold.finish()
