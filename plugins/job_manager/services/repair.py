"""The job manager's part of `fluxlite recover`: salvaged rows become tables that it can start from.

No job manager is loaded meanwhile. A job counts as whole if its checksum holds and its eventlog folds.
"""

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from fluxlite.broker.damage import Damaged, checksum
from fluxlite.broker.module_context import Host
from fluxlite.formats.jobid import f58
from fluxlite.messages.jobs import DAMAGE
from fluxlite.plugins.job_manager.exec.node_cleanup import Owed
from fluxlite.plugins.job_manager.model import events
from fluxlite.plugins.job_manager.model.job import HELD_URGENCY, Entry, Job
from fluxlite.plugins.job_manager.model.states import PENDING
from fluxlite.plugins.job_manager.model.sweep import SweepRecord
from fluxlite.plugins.job_manager.services.submit import TIME_SHIFT
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.store.schema import WITH_HEAD

T = TypeVar("T")

BATCH_JOBS = 2000
MOST_JOBS_IN_A_REQUEST = 1 << 20  # A row of `submissions` that spans more is damaged.


class Doubtful(NamedTuple):
    id: int
    userid: int
    urgency: int  # Before it was held.
    name: str
    has_run: bool

    @classmethod
    def of(cls, job: Job, has_run: bool = False) -> "Doubtful":
        return cls(job.id, job.userid, job.urgency, job.summary.name, has_run)


@dataclass
class Findings:
    is_current: bool  # The journal had its last commit, so no job has done more than its eventlog says.
    kept: int = 0
    active: int = 0
    held: list[Doubtful] = field(default_factory=list)  # They may have run.
    dependents: list[Doubtful] = field(default_factory=list)  # Held, since they may wait for a lost job.
    running: list[Doubtful] = field(default_factory=list)
    lost: set[int] = field(default_factory=set)
    other_losses: list[str] = field(default_factory=list)


def submitted_ids(database: sqlite3.Connection) -> list[int]:
    """Some may have been purged."""
    sql = "SELECT first, last FROM submissions WHERE typeof(last) = 'integer' AND last - first < ?"
    spans = database.execute(sql, (MOST_JOBS_IN_A_REQUEST,))
    return [id for first, last in spans for id in range(first, last + 1)]


class Repair:
    def __init__(self, host: Host, commit: Callable[[], object], findings: Findings) -> None:
        self._host = host
        self._commit = commit
        self._findings = findings
        self._purged = host.saved("purged", int) or 0
        self._active = host.saved("active", int)
        self._dependents: list[int] = []
        self._ends: list[tuple[float, int]] = []
        self._sweeps: dict[int, SweepRecord] = {}  # What their jobs add up to.
        self._active_sweeps: set[int] = set()
        self._lost_environments: set[int] = set()
        self._newest: Job | None = None

    def run(self, submitted: list[int], unreadable: set[int], with_output: set[int]) -> None:
        host, findings = self._host, self._findings
        host.query("UPDATE jobs SET ended = 0 WHERE typeof(ended) != 'integer'")
        host.query(f"UPDATE jobs SET eventlog = {WITH_HEAD} WHERE id IN (SELECT job FROM heads)")
        host.query("DELETE FROM heads")
        store = JobStore(host)
        stored = [id for (id,) in host.query("SELECT id FROM jobs ORDER BY id")]
        findings.lost = (unreadable | with_output | set(() if self._purged else submitted)) - set(stored)
        for count, id in enumerate(stored, 1):
            if job := self._read(store, id):
                self._keep(store, job, id in with_output)
            else:
                findings.lost.add(id)
                host.write("DELETE FROM jobs WHERE id = ?", [(id,)])
            if count % BATCH_JOBS == 0:
                self._commit()
        host.write("DELETE FROM tails", [()])  # What was whole of them is in the jobs' rows now.
        self._commit()
        if findings.lost if self._active is None else self._active > findings.active:
            self._hold_dependents(store)
        self._recount(store.last_ended)
        self._keep_ids_apart(max([host.saved("last-id", int) or 0, *findings.lost]))
        self._repair_sweeps()
        self._drop_damaged_rows()
        self._commit()

    def _read(self, store: JobStore, id: int) -> Job | None:
        try:
            job = store.inactive_job(id)
        except Exception:  # A row of format 1 has no checksum, so its damage can show as anything.
            return None
        if job is None or job.state == "NEW":
            return None
        try:
            store.document("environments", job.environment_id)
        except Damaged:
            key = job.environment_id
            self._lost_environments.add(key)
            self._findings.other_losses.append(f"the environment that came with job {f58(key)}")
            self._host.query("REPLACE INTO environments VALUES (?, ?, ?)", (key, b"{}", checksum(key, b"{}")))
        return None if job.environment_id in self._lost_environments and job.state != "INACTIVE" else job

    def _keep(self, store: JobStore, job: Job, has_output: bool) -> None:
        findings, self._newest = self._findings, job
        findings.kept += 1
        store.rewrite(job)
        if job.sweep:
            self._add_to_sweep(job)
        if job.state == "INACTIVE":
            self._ends.append((job.t_inactive, job.id))
            return
        findings.active += 1
        if findings.is_current:
            if job.open_dependencies:
                self._dependents.append(job.id)
        elif job.state in PENDING:
            findings.held.append(Doubtful.of(job, has_run=has_output and job.attempt == 1))
            self._hold(store, job, "it may have run before the journal was damaged")
        else:
            findings.running.append(Doubtful.of(job))
            # Without `start`, nothing would tell tasks that have come and gone from those still to begin.
            is_safe = job.state == "CLEANUP" or job.granted.t_start
            news = [events.Exceptional(DAMAGE, 2 if is_safe else 0, "part of its history may have been lost")]
            if job.requeue:
                news.append(events.Exceptional("cancel", 0, "it was being requeued, and may have run again"))
            self._post(store, job, news)

    def _hold_dependents(self, store: JobStore) -> None:
        """A dependency on a job that is gone passes for met, as it was if that job has been purged."""
        for count, id in enumerate(self._dependents, 1):
            job = store.inactive_job(id)
            assert job is not None
            self._findings.dependents.append(Doubtful.of(job))
            self._hold(store, job, "a job that it depends on may have been lost when the journal was damaged")
            if count % BATCH_JOBS == 0:
                self._commit()

    def _hold(self, store: JobStore, job: Job, cause: str) -> None:
        news = [events.Memo({DAMAGE: cause}), events.Urgency(job.userid, HELD_URGENCY)]
        self._post(store, job, [*news, events.Priority(0)] if job.state == "SCHED" else news)

    def _post(self, store: JobStore, job: Job, news: Iterable[events.Event]) -> None:
        entries = store.begin_entries(job)
        timestamp = self._host.now()
        for event in news:
            events.fold(job, event, timestamp)
            entries.append(Entry(timestamp, event.name, event.context()))

    def _recount(self, last_ended: int) -> None:
        host, findings = self._host, self._findings
        if (active := self._active or 0) > findings.active:
            findings.other_losses.append(f"in all, {active - findings.active} of the {active} active jobs")
        if (ended := last_ended - self._purged) > len(self._ends):
            findings.other_losses.append(f"in all, {ended - len(self._ends)} of the {ended} that had ended")
        places = enumerate((id for _, id in sorted(self._ends)), self._purged + 1)
        host.write("UPDATE jobs SET ended = ? WHERE id = ?", list(places))
        host.save("last-ended", self._purged + len(self._ends))
        host.save("active", findings.active)

    def _keep_ids_apart(self, last_id: int) -> None:
        """An id is the time since the epoch that is saved here, so new ones pass those that were lost."""
        self._host.save("last-id", last_id)
        if self._newest is not None and self._host.saved("epoch", float) is None:
            self._host.save("epoch", self._newest.t_submit - (self._newest.id >> TIME_SHIFT) / 1000)

    def _add_to_sweep(self, job: Job) -> None:
        record = self._sweeps.setdefault(
            job.sweep, SweepRecord(job.sweep, job.userid, job.t_submit, name=job.summary.name)
        )
        record.last_job, record.last_index = job.id, max(record.last_index, job.index)
        if not self._host.query("SELECT 1 FROM jobs WHERE id = ? AND replaced", (job.id,)):
            record.points += 1
            if job.state == "INACTIVE":
                record.count(job, 1)
        if job.state != "INACTIVE":
            self._active_sweeps.add(job.sweep)

    def _repair_sweeps(self) -> None:
        """One that has lost its row gets a new one, by which it was cut short and has no limit."""
        host, stored = self._host, {}
        for id, text in host.query("SELECT id, CAST(record AS BLOB) FROM sweeps"):
            if (record := _decoded(text, SweepRecord)) and record.id == id:
                stored[id] = record
        for id in self._sweeps.keys() - stored.keys():
            self._findings.other_losses.append(f"the limit and the verdict of sweep {f58(id)}")
        host.write("DELETE FROM sweeps", [()])
        for id, record in (self._sweeps | stored).items():
            ended = not (id in self._active_sweeps or record.open)
            record.t_inactive = (record.t_inactive or host.now()) if ended else 0.0
            host.write("INSERT INTO sweeps VALUES (?, ?, ?)", [(id, ended, msgspec.json.encode(record))])

    def _drop_damaged_rows(self) -> None:
        host = self._host
        for text in [text for (text,) in host.query("SELECT chore FROM chores") if not _decoded(text, Owed)]:
            host.write("DELETE FROM chores WHERE chore = ?", [(text,)])
            self._findings.other_losses.append("an epilog or housekeeping that a node still had to run")
        for table, column in ("jobspecs", "jobspec"), ("environments", "environment"):
            host.write(f"DELETE FROM {table} WHERE id NOT IN (SELECT {column} FROM jobs)", [()])
        host.write("DELETE FROM waitable WHERE job NOT IN (SELECT id FROM jobs)", [()])


def _decoded(text: bytes, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, TypeError, msgspec.DecodeError):
        return None
