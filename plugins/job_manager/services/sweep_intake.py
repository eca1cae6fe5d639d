"""How the jobs of a request to submit become points of a sweep, or take the place of points' old jobs."""

from operator import ge

from fluxlite.broker.call import Call
from fluxlite.errors import Error
from fluxlite.formats import jobid
from fluxlite.plugins.job_manager.model.job import Job
from fluxlite.plugins.job_manager.model.sweep import Sweep, SweepRecord
from fluxlite.plugins.job_manager.requests import SweepPart
from fluxlite.plugins.job_manager.services.sweeps import check_submitter
from fluxlite.plugins.job_manager.store.sweeps import SweepStore
from fluxlite.plugins.job_manager.sweeps import SweepTable
from fluxlite.plugins.job_manager.table import JobTable


class SweepIntake:
    """It lasts for one request. For each job, `label` comes before the plugins judge it, and `join` after."""

    def __init__(
        self,
        table: JobTable,
        sweeps: SweepTable,
        store: SweepStore,
        call: Call,
        part: SweepPart,
        ids: range,
    ) -> None:
        self._table, self._sweeps, self._store = table, sweeps, store
        self._part, self._ids = part, ids
        self._replaced: Job | None = None
        if part.id is None:
            self._sweep = store.create(SweepRecord(ids[0], call.userid, table.now(), part.max_running))
        else:
            self._sweep = sweeps.find(part.id)
            _check_continuation(call, self._sweep, part)
        last = self._sweep.record.last_index
        self._indices = part.indices or range(last + 1, last + 1 + len(ids))
        if len(part.replaces or self._indices) != len(ids):
            raise Error("a sweep needs an index, or a job to replace, for each job")
        if part.indices and any(map(ge, [last, *part.indices], part.indices)):
            raise Error("the indices of a sweep must ascend")
        if not part.replaces and self._indices[-1] >> 63:
            raise Error("the indices of a sweep must be below 2**63")

    def label(self, job: Job) -> None:
        job.sweep, at = self._sweep.id, job.id - self._ids.start
        if self._part.replaces:
            self._replaced = self._replaceable(self._part.replaces[at])
            job.index = self._replaced.index
        else:
            job.index = self._indices[at]

    def _replaceable(self, id: int) -> Job:
        old = self._table.find(id)
        if old is None or old.sweep != self._sweep.id:
            raise Error(f"sweep {self._sweep} has no job {jobid.f58(id)}")
        if old.state != "INACTIVE" or old.result == "COMPLETED":
            raise Error(f"job {old} has not failed, and cannot be replaced")
        if self._store.is_replaced(id):
            raise Error(f"job {old} has been resubmitted already")
        return old

    def join(self, job: Job) -> None:
        self._sweeps.join(self._sweep, job, self._replaced)

    def finish(self, taken: int) -> None:
        """After a refusal it is for the client to go on, or to close the sweep."""
        if taken == len(self._ids) and not self._part.more:
            self._sweeps.close(self._sweep, whole=not self._part.replaces)
        elif taken:
            self._sweeps.keep_open(self._sweep)


def _check_continuation(call: Call, sweep: Sweep, part: SweepPart) -> None:
    record = sweep.record
    check_submitter(call, sweep)
    cancelled = record.cancellation.last_job if record.cancellation else 0
    if 0 < part.previous <= cancelled or (cancelled and not part.replaces):
        raise Error(f"sweep {sweep} has been cancelled")
    if record.whole and not part.replaces:
        raise Error(f"sweep {sweep} has all its points")
