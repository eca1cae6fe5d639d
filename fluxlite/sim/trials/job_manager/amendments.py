"""What users, plugins and modules add to a job: urgencies, memos, updates, saved values and entries."""

import json
from typing import Any, ClassVar

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.errors import Error
from fluxlite.formats.jobid import f58
from fluxlite.messages.jobs import AppendEntry, Locate, RaiseException
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, NO_JOB, OTHER_GUEST, JobManagerTrial, first_of
from fluxlite.sim.trials.trial import move

ROOM_BYTES, ENTRY_BYTES = 600, 80
FULL = "are over the limit"
VALUES = None, 1, True, "text", "long" * 30


class Amender(jobtap.Plugin):
    trial: ClassVar["Amendments"]

    def __init__(self) -> None:
        self.trial.instance = self.instance

    @jobtap.on("job.update.attributes.user*")
    def allow(self, job: jobtap.Job, value: object) -> None:
        if value == "text":
            raise jobtap.Reject("no text")


class Job:
    def __init__(self, urgency: int) -> None:
        self.urgency = urgency
        self.memo: dict[str, object] = {}
        self.saved: dict[str, object] = {}
        self.user: dict[str, Any] = {}
        self.bytes = 0

    def grow(self, value: object, key: str = "") -> None:
        self.bytes += ENTRY_BYTES + len(key) + len(json.dumps(value, separators=(",", ":")))


class Amendments(JobManagerTrial):
    promise = "lasting"
    moves = 50
    per_seed = 0.08
    plugins = ("amender",)
    foreseen = "urgency", "memo", "jobspec-update", "plugin-data", "backup.saved", "exception"

    def prepare(self) -> dict[str, Any]:
        self._jobs: dict[int, Job] = {}
        self.offer("amender", Amender)
        self.shrink("plugins.job_manager.model.jobspec_checks.AMENDED_LIMIT_BYTES", ROOM_BYTES)
        return {}

    def start(self) -> None:
        self.scheduler.is_prompt = False

    @move(4)
    def submit_job(self) -> None:
        self.only_if(len(self._jobs) < 2)
        [id] = self.submit({}, GUEST)
        self._jobs[id] = Job(16)

    def _a_job(self) -> tuple[int, Job]:
        return self.one_of(self._jobs.items())

    @move(0.7)
    def start_job(self) -> None:
        self.leader.broker.post(self.scheduler.decide(self.one_of(self.scheduler.waiting.values())))

    @move(3)
    def end_job(self) -> None:
        id = self.one_of(id for id, job in self._jobs.items() if job.bytes > ROOM_BYTES or self.chance(0.2))
        view, note = self.view(id), self.random.choice(["", "enough"])
        self.ask("job-manager.raise", ids=[id], note=note)
        self.due(id, "exception", note=note)
        self.expect_why(id, f"It has ended: CANCELED{note and f' (cancel: {note})'}.")
        del self._jobs[id]
        view.memo(late=True)
        self.leader.broker.post(AppendEntry(id, "backup.saved"))
        self.expect("an ended job is at", self.leader.broker.ask(Locate(id)), None)
        self.ask("job-manager.memo", OWNER, "is inactive", id=id, values={"late": True})

    @move(0.5)
    def end_in_one_commit(self) -> None:
        """Jobs are numbered as they end, whichever had an entry first."""
        ids = self.submit({}, copies=2)
        self.send("job-manager.memo", id=ids[0], values={"a": 1})
        self.due(ids[0], "memo")
        for id in reversed(ids):
            self.send("job-manager.raise", ids=[id])
            self.due(id, "exception")
        self.leader.settle()
        last = self.leader.broker.own.query("SELECT id FROM jobs ORDER BY ended DESC LIMIT 2")
        self.expect("the last jobs to end are", [id for (id,) in last], ids)

    @move(1)
    def name_wrongly(self) -> None:
        id, _ = self._a_job()
        for topic, body in ("why", {}), ("urgency", {"urgency": 1}):
            self.ask(f"job-manager.{topic}", OTHER_GUEST, DENIED, id=id, **body)
            self.ask(f"job-manager.{topic}", OWNER, "does not exist", id=NO_JOB, **body)

    @move(6)
    def set_urgency(self) -> None:
        id, job = self._a_job()
        for userid in self.random.choice([OWNER, GUEST]), GUEST:
            self._set_urgency(id, job, userid, self.random.choice([0, 0, 16, 17, 20, job.urgency]))

    def _set_urgency(self, id: int, job: Job, userid: int, urgency: int) -> None:
        refusal = first_of(
            {
                DENIED: userid != OWNER and urgency > max(16, job.urgency),
                "has its resources already": self.jobs[id].state == "RUN",
                FULL: userid != OWNER and job.bytes > ROOM_BYTES,
            }
        )
        old = self.ask("job-manager.urgency", userid, refusal, id=id, urgency=urgency)
        if not refusal:
            self.expect("the old urgency is", old, job.urgency)
        if not refusal and urgency != job.urgency:
            self.due(id, "urgency", urgency=urgency, userid=userid)
            job.urgency, job.bytes = urgency, job.bytes + ENTRY_BYTES

    @move(8)
    def memo(self) -> None:
        id, job = self._a_job()
        values = {
            key: self.one_of([*VALUES, job.memo.get(key)]) for key in self.some_of(["a", "damage"]) or ["b"]
        }
        refusal = FULL * (job.bytes > ROOM_BYTES)
        self.ask("job-manager.memo", GUEST, refusal, id=id, values=values)
        if not refusal and any(repr(job.memo.get(key)) != repr(value) for key, value in values.items()):
            self.due(id, "memo", **values)
            job.memo = {key: value for key, value in (job.memo | values).items() if value is not None}
            job.grow(values)

    @move(0.5)
    def memo_too_much(self) -> None:
        """Each would fit alone."""
        [id], half = self.submit({}), "x" * (32 << 10)
        self.view(id).memo(a=half)
        try:
            self.view(id).memo(b=half)
        except Error:
            self.ask("job-manager.raise", ids=[id])
        self.due(id, "memo", a=half)
        self.due(id, "exception")

    @move(5)
    def update(self) -> None:
        id, job = self._a_job()
        for key in self.random.choices(["", "a", "a", "b"], k=3):
            self._update(id, job, key, self.one_of(VALUES[1:]))

    def _update(self, id: int, job: Job, key: str, value: object) -> None:
        changes: dict[str, object] = (
            {f"attributes.user.{key}": value} if key else {"attributes.user": {"b": value}}
        )
        changes |= {"tasks.0.command": ["false"]} if self.chance(0.1) else {}
        refusal = first_of(
            {
                FULL: job.bytes > ROOM_BYTES,
                "only a running job's duration can change": self.jobs[id].state == "RUN",
                "no text": key and value == "text",
                "no plugin allows tasks.0.command": len(changes) > 1,
            }
        )
        self.ask("job-manager.update", GUEST, refusal, id=id, changes=changes)
        if not refusal:
            self.due(id, "jobspec-update", **changes)
            job.user = job.user | {key: value} if key else {"b": value}
            job.grow(changes)

    @move(5)
    def save(self) -> None:
        id, job = self._a_job()
        self.only_if(job.bytes <= ROOM_BYTES)
        for key in self.random.choices(["k", "key" * 20], k=2):
            self.view(id).save(key, value := self.one_of([*VALUES, job.saved.get(key)]))
            if repr(value) != repr(job.saved.get(key)):
                self.due(id, "plugin-data", key=key, value=value)
                job.saved[key] = value
                job.grow(value, key)

    @move(2)
    def append_entry(self) -> None:
        (id, _), context = self._a_job(), self.random.choice([{}, {"files": 3}])
        self.leader.broker.post(AppendEntry(id, "backup.saved", context))
        self.due(id, "backup.saved", files=context.get("files"))
        self.leader.broker.post(RaiseException(id, "gpu", 0, "for no grant of its", 99))

    @move(3)
    def make_output_wait(self) -> None:
        self.only_if(self.in_state("RUN"))
        self.others.output_waits = {} if self.others.output_waits else dict.fromkeys(self._jobs, "it is full")

    @move(0.7)
    def ask_while_commits_fail(self) -> None:
        journal, ended = self.leader.broker.journal, self.one_of(self.jobs.keys() - self.active.keys())
        answer = self.shown("job-manager.why", id=ended)
        journal.stuck, journal.trouble = True, "it is full"
        self.expect_why(ended, answer)
        for id in self._jobs:
            self.expect_why(id, "It waits for the leader's disk, as every job does: it is full.")
        journal.stuck, journal.trouble = False, None

    @move(1.5)
    def restart_leader(self) -> None:
        self.restart()

    def _why(self, id: int, job: Job) -> str:
        if self.jobs[id].state == "RUN" and id in self.others.output_waits:
            after = "After limits.output-wait, 1m, it goes on without storing it."
            return f"Its output waits for the leader's disk: it is full. {after}"
        if self.jobs[id].state == "RUN":
            return "It is running, and waits for nothing."
        cause = f", since {job.memo['damage']}" if "damage" in job.memo else ""
        held = f"It is held{cause}. `fluxlite job urgency {f58(id)} default` releases it."
        return "It is in line." if job.urgency else held

    def compare(self) -> None:
        for id, job in self._jobs.items():
            view, name = self.view(id), f"job {f58(id)}"
            self.expect(
                f"{name} has the attributes",
                repr(sorted(view.jobspec["attributes"].get("user", {}).items())),
                repr(sorted(job.user.items())),
            )
            self.expect(
                f"{name} has the values", {key: view.saved(key, object) for key in job.saved}, job.saved
            )
            [(details,)] = self.leader.broker.own.query("SELECT details FROM jobs WHERE id = ?", (id,))
            self.expect(f"{name} has the memo", json.loads(details or "{}").get("memo", {}), job.memo)
            self.expect_why(id, self._why(id, job), GUEST)
