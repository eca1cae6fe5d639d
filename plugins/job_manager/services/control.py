"""What users do to active jobs: signal, reprioritise, annotate and update them."""

from collections.abc import Iterator

from fluxlite.broker.call import Call
from fluxlite.broker.module import serves
from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.plugins.job_manager import requests
from fluxlite.plugins.job_manager.alloc.queues import Queues
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.exec.tasks import Tasks
from fluxlite.plugins.job_manager.exec.time_limits import TimeLimits
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher
from fluxlite.plugins.job_manager.jobtap.jobspec_updates import DURATION, JobspecUpdates
from fluxlite.plugins.job_manager.model import jobspec_checks, json_values
from fluxlite.plugins.job_manager.model.job import DEFAULT_URGENCY, Job
from fluxlite.plugins.job_manager.model.states import PENDING
from fluxlite.plugins.job_manager.services.selection import find_own, matches, narrowed
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.table import JobTable
from fluxlite.plugins.job_manager.walks import CHANGE_COST

NAME = "attributes.system.job.name"


class Control:
    def __init__(
        self,
        host: Host,
        table: JobTable,
        store: JobStore,
        queues: Queues,
        scheduling: Scheduling,
        tasks: Tasks,
        time_limits: TimeLimits,
        dispatcher: Dispatcher,
        updates: JobspecUpdates,
    ) -> None:
        self._host = host
        self._table = table
        self._store = store
        self._queues = queues
        self._scheduling = scheduling
        self._tasks = tasks
        self._time_limits = time_limits
        self._dispatcher = dispatcher
        self._updates = updates

    def find(self, call: Call, id: int) -> Job:
        return find_own(self._table, call, id)

    @serves("job-manager.kill", guests=True)
    def kill(self, call: Call, request: requests.Kill) -> None:
        """A signal is not recorded. After a crash, the client asks again."""
        self._host.in_slices(self._signal(call, narrowed(call, request)))

    def _signal(self, call: Call, request: requests.Kill) -> Iterator[int]:
        affected, runs = requests.Affected(0, []), self._tasks.runs
        for id in list(runs) if request.ids is None else request.ids:
            run = runs.get(id)
            if request.ids is not None:
                try:
                    job = self.find(call, id)
                    if (run := runs.get(id)) is None:
                        raise Error(f"job {job} is not running")
                except Error as error:
                    affected.errors.append(str(error))
                    run = None
            if (
                run
                and matches(request, run.job)
                and (request.states is None or run.job.state in request.states)
            ):
                affected.count += 1
                if not request.dry_run:
                    run.signal(request.signal, request.script)
            yield CHANGE_COST
        call.reply(affected)

    @serves("job-manager.urgency", guests=True)
    def set_urgency(self, call: Call, request: requests.SetUrgency) -> None:
        job = self.find(call, request.id)
        old, most = job.urgency, max(job.urgency, DEFAULT_URGENCY)
        if not call.is_owner and request.urgency > most:
            raise Error(f"permission denied: only the instance's owner may set urgency above {most}")
        if job.state not in PENDING:
            raise Error(f"job {job} has its resources already, so its urgency cannot change")
        if not call.is_owner:
            jobspec_checks.check_room(job)
        self._scheduling.set_urgency(job, request.urgency, call.userid)
        call.reply(old)

    @serves("job-manager.memo", guests=True)
    def memo(self, call: Call, request: requests.Memo) -> None:
        job = self.find(call, request.id)
        jobspec_checks.check_room(job)
        self._table.memo(job, json_values.memo(request.values))
        call.reply()

    @serves("job-manager.update", guests=True)
    def update(self, call: Call, request: requests.Update) -> None:
        job = self.find(call, request.id)
        jobspec_checks.check_room(job)
        if job.state not in PENDING:
            if job.state != "RUN" or list(request.changes) != [DURATION]:
                raise Error(
                    f"job {job} has its resources already, so only a running job's duration can change"
                )
            if not call.is_owner:
                raise Error(
                    "permission denied: only the instance's owner may change a running job's duration"
                )
        for path, value in request.changes.items():
            self._dispatcher.permit_update(job, path, value)
        jobspec = self._store.jobspec_to_change(job, request.changes)
        summary, event = jobspec_checks.revise(jobspec, request.changes)
        if summary.queue != job.summary.queue:
            self._queues.check_open(summary.queue)
        if job.state in PENDING:
            # The owner may give a job more time than the policy allows, and that must not freeze its name.
            past_limits = call.is_owner and request.changes.keys() <= {DURATION, NAME}
            self._updates.validate(job, summary, event, limits=not past_limits)
        elif (
            summary.duration
            and job.allocation
            and not job.holds_open("prolog")
            and job.allocation.t_ready + summary.duration < self._table.now()
        ):
            raise Error(f"job {job} has already run for longer than that")
        elif job.allocation is not None:
            self._time_limits.check_extension(job, job.allocation, summary.duration)

        self._updates.record(job, summary, event)
        call.reply()
