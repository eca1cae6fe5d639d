"""A request about a job does what it says to that job, if its sender may ask for that, and else nothing."""

from collections import defaultdict
from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.sim.checks.admission import is_outside_policy
from fluxlite.sim.checks.check import Check
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.clients import Request
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.steering_plugin import STAMP
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt, History

MAY_WAIT_AGAIN = {"retry", "preemptible-after"}
OWNERS = (
    "job-manager.purge",
    "queue.set",
    "resource.drain",
    "resource.undrain",
    "jobtap.",
    "module.",
    "config.",
)
ONE_JOB = (
    *("job-manager.urgency", "job-manager.memo", "job-manager.update", "job-manager.why"),
    *(
        "job-list.eventlog",
        "job-list.documents",
        "job-output.read",
        "job-output.write",
        "sweep.cancel",
        "sweep.limit",
    ),
)
DURATION = "attributes.system.duration"


class Control(Check):
    stock_only = True

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._asked = self.other(Jobs).asked
        self._urgencies: defaultdict[int, list[int]] = defaultdict(list)  # All that each job has had.
        self._updates: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        self._waits: dict[Request, int] = {}  # For a queue to empty.
        self._while_running: set[Request] = set()  # Updates to a job that can never wait again.

    def _job(self, request: Request) -> History | None:
        ids = request.body.get("ids") or [request.body.get("id")]
        return self.record.audit.jobs.get(ids[0]) if len(ids) == 1 else None

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        for attempt, entry in news:
            if entry.name in ("submit", "urgency"):
                self._urgencies[attempt.job].append(entry.context["urgency"])
            elif entry.name == "jobspec-update":
                self._updates[attempt.job].append(entry.context)
                if (
                    attempt.t_alloc
                    and attempt.t_alloc < entry.timestamp
                    and list(entry.context) not in ([DURATION], [STAMP])
                ):
                    self.fail(
                        "outcome", f"job {f58(attempt.job)} was updated after it had begun", attempt.job
                    )
            if entry.name in ("exception", "urgency") and "userid" in entry.context:
                job, userid = self.record.audit.jobs[attempt.job], entry.context["userid"]
                if userid not in (OWNER, job.userid):
                    self.fail("access", f"user {userid} has changed job {f58(job.id)}", job.id)

    def requested(self, request: Request) -> None:
        if request.topic in ("queue.drain", "queue.idle"):
            self._waits[request] = 0
        elif request.topic == "job-manager.update" and (job := self._job(request)):
            may_wait_again = self._asked[
                job.id
            ].system.keys() & MAY_WAIT_AGAIN or self.world.scenario.features.keys() & {
                "Preemption",
                "Requeues",
            }
            if job.state == "RUN" and not may_wait_again:
                self._while_running.add(request)

    def answered(self, request: Request, result: Any) -> None:
        topic, body, job = request.topic, request.body, self._job(request)
        if (
            self._waits.pop(request, None) is not None
            and (busy := self._awaited(request))
            and not request.rank
            # While the journal cannot be written, requests that only read are answered from memory.
            and not (self.world.leader and self.world.leader.journal.stuck)
        ):
            self.fail("shown", f"{topic} was answered while job {f58(busy)} was there", busy)
        if request.userid != OWNER and not self._is_allowed(request, job, result):
            self.fail(
                "access", f"a guest's request {topic} {body} was not refused", *([job.id] if job else [])
            )
        if job is None:
            return
        match topic:
            case "job-manager.urgency":
                is_done = body["urgency"] in self._urgencies[job.id] and result in self._urgencies[job.id]
            case "job-manager.update":
                is_done = body["changes"] in self._updates[job.id]
                if request.userid != OWNER:
                    self._check_update(job, body["changes"])
            case "job-manager.raise" if result["count"] and not body.get("dry_run"):
                raised = [
                    (each["type"], each["severity"])
                    for attempt in job.attempts
                    for each in attempt.exceptions
                ]
                is_done = (body.get("type", "cancel"), body.get("severity", 0)) in raised
            case "job-manager.raise" if not body.get("dry_run"):
                is_done = job.state == "INACTIVE" or request.userid not in (OWNER, job.userid)
            case "job-manager.requeue":
                is_done = any(attempt.fatal or attempt.status is not None for attempt in job.attempts)
            case "job-manager.purge":
                is_done = not self.world.disk.database.execute(
                    "SELECT 1 FROM jobs WHERE id = ?", (job.id,)
                ).fetchall()
                is_done &= job.state == "INACTIVE"
            case _:
                return
        if not is_done:
            self.fail("lasting", f"{topic} {body} was answered with {result}, and is not done", job.id)

    def _is_allowed(self, request: Request, job: History | None, result: Any) -> bool:
        topic, body = request.topic, request.body
        if topic.startswith(OWNERS):
            return False
        if job is None:
            return True
        if job.userid != request.userid:
            return (
                not result["count"]
                if topic in ("job-manager.raise", "job-manager.kill")
                else (topic not in (*ONE_JOB, "job-list.wait"))
            )
        if topic == "job-manager.urgency":
            return bool(body["urgency"] <= max(16, result))
        return topic != "job-manager.update" or request not in self._while_running

    def _check_update(self, job: History, changes: dict[str, Any]) -> None:
        """A guest's job stays within the site's limits."""
        leader, asked = self.world.leader, self._asked[job.id]
        is_steady = not self.world.scenario.features.keys() & {"PluginReloads", "QueueChanges"}
        if (
            leader
            and is_steady
            and self._updates[job.id] == [changes]
            and is_outside_policy(asked, leader.config)
        ):
            self.fail("order", f"job {f58(job.id)} was updated past the site's limits", job.id)

    def refused(self, request: Request, error: str) -> None:
        self._waits.pop(request, None)
        job = self._job(request)
        if job is None or not request.topic.startswith(ONE_JOB) or request.userid not in (OWNER, job.userid):
            return
        is_for_owner = request.body.get("urgency", 0) > 16 or (DURATION in request.body.get("changes", ()))
        ever_ran = job.attempts[0].t_alloc is not None or job.attempts[0].fatal is not None
        if (
            ("permission denied" in error and (request.userid == OWNER or not is_for_owner))
            or ("is inactive" in error and job.state != "INACTIVE")
            or ("does not exist" in error and job.state != "INACTIVE")
            or ("has its resources" in error and not ever_ran)
        ):
            self.fail("access", f"{request.topic} {request.body} was wrongly refused: {error}", job.id)

    def _awaited(self, request: Request) -> int | None:
        names = request.body.get("names")
        for job in self.record.active.values():
            is_in_the_way = request.topic == "queue.drain" or job.attempts[-1].t_alloc is not None
            if is_in_the_way and (not names or self._asked[job.id].queue in names):
                return job.id
        return None

    def settled(self, leader: SimBroker) -> None:
        for request in self._waits:
            if self.world.clients.open.get(request) is leader and self._awaited(request) is None:
                self.fail("liveness", f"{request.topic} {request.body} waits, and its queue is empty")
