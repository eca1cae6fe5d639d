"""Taking jobs in. A job is checked, and stored whole in one transaction, before its id is returned."""

import json
from collections.abc import Callable, Generator
from typing import Any

from fluxlite.broker.call import Call
from fluxlite.broker.module import serves
from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.formats import document
from fluxlite.formats.jobspec import Summary, check_environment, summarize
from fluxlite.plugins.job_manager.alloc.queues import Queues
from fluxlite.plugins.job_manager.alloc.scheduling import Scheduling
from fluxlite.plugins.job_manager.jobtap.dispatch import Dispatcher
from fluxlite.plugins.job_manager.model import events
from fluxlite.plugins.job_manager.model.job import DEFAULT_URGENCY, Job
from fluxlite.plugins.job_manager.model.jobspec_checks import MOST_DEPENDENCIES, check_bounds, check_jobspec
from fluxlite.plugins.job_manager.model.outline import Outline
from fluxlite.plugins.job_manager.requests import Submit, Submitted, SweepPart
from fluxlite.plugins.job_manager.services.bulky_submissions import SlowLanes, invalid, is_bulky, outline_all
from fluxlite.plugins.job_manager.services.jobspec_template import JobspecTemplate
from fluxlite.plugins.job_manager.services.sweep_intake import SweepIntake
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.store.submissions import Shared, SharedJobspec, SubmissionStore
from fluxlite.plugins.job_manager.table import JobTable

FLAGS = {"debug": 2, "waitable": 4, "novalidate": 8}  # As Flux numbers them.
TIME_SHIFT = 24  # An id is milliseconds since the instance began, and a counter (RFC 19).

_VALIDATE = events.Validate()


def next_id(last_id: int, elapsed_s: float) -> int:
    """The counter runs on from one millisecond to the next.

    A dict hashes an integer by its low bits. If they began again at 0, all jobs would collide.
    """
    return max(last_id + 1, int(elapsed_s * 1000) << TIME_SHIFT | (last_id + 1) % (1 << TIME_SHIFT))


class Submissions:
    def __init__(
        self,
        host: Host,
        table: JobTable,
        store: JobStore,
        queues: Queues,
        scheduling: Scheduling,
        dispatcher: Dispatcher,
        intake: Callable[[Call, SweepPart, range], SweepIntake],
    ) -> None:
        self._host = host
        self._table = table
        self._store = store
        self._queues = queues
        self._scheduling = scheduling
        self._dispatcher = dispatcher
        self._intake = intake
        epoch = host.saved("epoch", float)
        if epoch is None:
            host.save("epoch", epoch := host.now())
        self._epoch = epoch
        self._submissions = SubmissionStore(host)
        self._slow_lanes = SlowLanes(host)
        self._possible: Summary | None = None  # Checked in this request, for all the copies that share it.

    @serves("job-manager.submit", guests=True)
    def submit(self, call: Call, request: Submit) -> None:
        if earlier := self._submissions.find(call.userid, request.token):
            call.reply(earlier)
            return
        if not call.is_owner and request.urgency > DEFAULT_URGENCY:
            raise Error(
                f"permission denied: only the instance's owner may set urgency above {DEFAULT_URGENCY}"
            )
        if not call.is_owner and "novalidate" in request.flags:
            raise Error("permission denied: only the instance's owner may set the flag novalidate")
        lines = call.payload.split(b"\n", 2 * len(request.jobs))
        if any(max(jobspec, environment) >= len(lines) for jobspec, environment, _ in request.jobs):
            raise Error("a job names a document that the request lacks")
        bulky = is_bulky(call.payload, lines, self._host.config.limits)
        if bulky or self._slow_lanes.is_behind_another(call):
            self._slow_lanes.add(call, self._submit_later(call, request, lines, bulky))
        else:
            call.reply(self._take(call, request, lines, {}))

    def _submit_later(
        self, call: Call, request: Submit, lines: list[bytes], bulky: bool
    ) -> Generator[int, None, None]:
        try:
            outlines = (yield from outline_all(lines, request, self._host.config.limits)) if bulky else {}
            earlier = self._submissions.find(call.userid, request.token)
            call.reply(earlier or self._take(call, request, lines, outlines))
        except Error as error:
            call.refuse(str(error).encode(errors="backslashreplace").decode())

    def _take(
        self, call: Call, request: Submit, lines: list[bytes], outlines: dict[int, Outline]
    ) -> Submitted:
        if self._host.journal_trouble:
            raise Error(self._host.journal_trouble)
        store, self._possible = self._store, None
        self._table.settle()
        submit = events.Submit(call.userid, request.urgency, sum({FLAGS[flag] for flag in request.flags}))
        first = next_id(store.last_id, self._host.now() - self._epoch)
        ids = range(first, first + len(request.jobs))
        try:
            sweep = None if request.sweep is None else self._intake(call, request.sweep, ids)
        except Error as error:
            return Submitted([], str(error))
        jobspecs: dict[int, SharedJobspec] = {}
        environments: dict[int, Shared] = {}
        template = None
        taken = Submitted([], None)
        dependencies = 0
        try:
            for id, (jobspec_line, environment_line, cc) in enumerate(request.jobs, first):
                store.last_id = id
                if jobspec_line not in jobspecs:
                    if len(jobspecs) == 1 and not outlines:  # There is a second, so this may be a sweep.
                        ((line, model),) = jobspecs.items()
                        template = JobspecTemplate(
                            json.loads(lines[line]), json.loads(model.text), model.summary
                        )
                    jobspecs[jobspec_line] = jobspec = self._check_jobspec(
                        id, lines[jobspec_line], template, call.userid
                    )
                    if outlines:
                        jobspec.text = outlines[jobspec_line].filled(jobspec.text)
                    store.offer_document("jobspecs", id, jobspec.text)
                if environment_line not in environments:
                    check_environment(self._parse(lines[environment_line], "environment"))
                    environments[environment_line] = Shared(id, lines[environment_line])
                    store.offer_document("environments", id, lines[environment_line])
                jobspec = jobspecs[jobspec_line]
                if (dependencies := dependencies + len(jobspec.summary.dependencies)) > MOST_DEPENDENCIES:
                    raise Error(f"one request's jobs are over the limit of {MOST_DEPENDENCIES} dependencies")
                job = Job(id, jobspec.summary, jobspec.id, environments[environment_line].id, cc)
                self._admit(job, submit, sweep)
                taken.ids.append(id)
        except Error as error:
            taken.refusal = str(error).encode(errors="backslashreplace").decode()
            store.withdraw_documents(store.last_id)
        if sweep is not None:
            sweep.finish(len(taken.ids))
        if taken.ids:
            self._submissions.record(
                call.userid, request, taken, [*jobspecs.values()], [*environments.values()]
            )
        return taken

    def _parse(self, text: bytes, what: str) -> Any:
        limits = self._host.config.limits
        try:
            return document.parse_json(text, max_bytes=limits.jobspec_size, max_depth=limits.jobspec_depth)
        except Error as error:
            raise invalid(what, error) from None

    def _check_jobspec(
        self, id: int, text: bytes, template: JobspecTemplate | None, userid: int
    ) -> SharedJobspec:
        if template and len(text) <= self._host.config.limits.jobspec_size and (fitted := template.fit(text)):
            if fitted[1] is not template.summary:
                check_bounds(fitted[1])
            return SharedJobspec(id, *fitted)
        parsed = self._parse(text, "jobspec")
        summary = check_jobspec(parsed, self._host.config.exec.plugin_names())
        defaults = self._queues.defaults(summary)
        if not summary.bank and (bank := self._dispatcher.default_bank(userid)):
            defaults = {**defaults, "attributes.system.bank": bank}
        if defaults:
            parsed = document.updated(parsed, defaults)
            text, summary = document.dump(parsed), summarize(parsed)
        return SharedJobspec(id, text, summary)

    def _admit(self, job: Job, submit: events.Submit, sweep: SweepIntake | None) -> None:
        table, limits = self._table, self._host.config.limits
        limit, share = limits.active_jobs, limits.guest_active_jobs
        if len(table.active) >= limit:
            raise Error(f"this instance already has {limit} active jobs, which is limits.active-jobs")
        if table.of_user[submit.userid] >= share and submit.userid != self._host.place.owner:
            raise Error(f"you already have {share} active jobs, which is limits.guest-active-jobs")
        if sweep is not None:
            sweep.label(job)
        table.propose(job, submit)
        try:
            self._dispatcher.consult(job, "job.create")
            if job.summary is not self._possible:
                self._check_possible(job, submit)
                self._possible = job.summary if job.preset is None else None
            self._dispatcher.consult(job, "job.validate")
            for dependency in job.summary.dependencies:
                self._dispatcher.add_dependency(job, dependency)
        except Error:
            table.discard(job)
            self._dispatcher.destroy(job)
            raise
        table.admit(job)
        if sweep is not None:
            sweep.join(job)
        table.announce(job, "job.new")
        table.post(job, _VALIDATE)
        table.settle()  # So that plugins judge the next job knowing of this one.

    def _check_possible(self, job: Job, submit: events.Submit) -> None:
        if job.summary.bypass and job.preset is None:
            raise Error("the jobspec has alloc-bypass, and no plugin that honours it is loaded")
        if job.summary.notify in ("end", "fail") and "notify" not in self._dispatcher.plugins:
            raise Error("--notify needs the plugin notify, which the instance's owner has not loaded")
        self._queues.check_open(job.summary.queue)
        if not submit.flags & FLAGS["novalidate"]:
            self._scheduling.check_feasible(job)
