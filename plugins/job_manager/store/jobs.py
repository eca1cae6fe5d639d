"""Jobs in the journal. The tables are described in schema.py."""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import lru_cache, partial
from heapq import merge
from itertools import islice
from typing import Any, Literal, get_args
from zlib import crc32

import msgspec

from fluxlite.broker.damage import checksum
from fluxlite.broker.module_context import Host
from fluxlite.formats import document, idset, jobid
from fluxlite.formats.jobspec import Summary, summarize
from fluxlite.messages.jobs import Committed, Details, State
from fluxlite.plugins.job_manager.model import events
from fluxlite.plugins.job_manager.model.job import Entry, Job
from fluxlite.plugins.job_manager.model.outline import Outline
from fluxlite.plugins.job_manager.store.schema import WITH_HEAD
from fluxlite.plugins.job_manager.store.tails import Tails

Documents = Literal["jobspecs", "environments"]

# Of an eventlog that is printed with a traceback. Both must fit in a record of the log.
SHOWN_ENTRIES = 40
SHOWN_CHARS = 250

# In the order of `_row`. A job's first write has the fixed ones too.
_CHANGING = """
    checksum, state, name, queue, ntasks, duration, urgency, priority, details, attempt, t_cleanup,
    t_inactive, result, ended, nnodes, ncores, ngpus, ranks, nodelist, t_run, expiration, waitstatus,
    cpu_time, max_rss"""
_FIXED = "jobspec, environment, cc, sweep, point, userid, t_submit, t_depend"
_INSERT = f"INSERT INTO jobs (id, eventlog, {_CHANGING}, {_FIXED}) VALUES (?{', ?' * 33})"
_UPDATE = f"UPDATE jobs SET eventlog = eventlog || ?2, ({_CHANGING}) = (?{', ?' * 23}) WHERE id = ?1"
_UPDATE_PRIORITY = """UPDATE jobs SET eventlog = eventlog || ?2, (checksum, state, priority) = (?, ?, ?)
    WHERE id = ?1"""
# When a row outgrows its page, SQLite moves rows to the pages beside it, and fails if one is damaged.
# Once that has happened, a job's eventlog goes to another table, so that its row shrinks instead.
_ADD_TO_HEAD = """INSERT INTO heads SELECT id, eventlog || ?2 FROM jobs WHERE id = ?1
    ON CONFLICT (job) DO UPDATE SET entries = entries || excluded.entries"""
_SHRINK = f"UPDATE jobs SET eventlog = '', ({_CHANGING}) = (?3{', ?' * 23}) WHERE id = ?1"
_SELECT = f"""SELECT id, jobspec, environment, cc, sweep, point, checksum, CAST({WITH_HEAD} AS BLOB)
    FROM jobs WHERE"""
PAGE_ROWS = 500
_PENDING = "SELECT priority, id FROM jobs WHERE (state = 'SCHED' OR state IN ('DEPEND', 'PRIORITY'))"
_PAGE = f"ORDER BY priority DESC, id LIMIT {PAGE_ROWS}"


class JobStore:
    """Entries gather on their jobs during a turn, and each job is written once, just before the commit."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.changed: dict[int, Job] = {}
        self._unchanged: dict[State, int] = dict.fromkeys(get_args(State), 0)  # The others, by state.
        self.last_id: int = max(
            host.saved("last-id", int) or 0, host.query("SELECT coalesce(max(id), 0) FROM jobs")[0][0]
        )
        self.last_ended: int = max(
            host.saved("last-ended", int) or 0,
            host.query("SELECT coalesce(max(ended), 0) FROM jobs WHERE state = 'INACTIVE'")[0][0],
        )
        # Active jobs are found through indexes, and one that an index has lost would not be missed.
        self._active = host.saved("active", int)
        if self._active is not None and not host.place.persistent:
            host.forget("active")
        self.readers = 0  # Work of plugins, for which a restart would need jobs that have just ended.
        self._tails = Tails(host)
        self._uncommitted: dict[int, Job] = {}
        self._uncommitted_rows: list[tuple[Any, ...]] = []
        self._new_documents: dict[tuple[Documents, int], bytes] = {}
        self._stored_document = lru_cache(maxsize=8)(self._read_document)
        self._outline = lru_cache(maxsize=2)(lambda id: Outline(self.document("jobspecs", id)))

    # Writing

    def begin_entries(self, job: Job, stored_state: State = "NEW") -> list[Entry]:
        self._unchanged[stored_state] -= 1
        if not self.changed:
            self._host.before_commit(self.flush)
        self.changed[job.id] = job
        job.unwritten = []
        return job.unwritten

    def offer_document(self, table: Documents, id: int, text: bytes) -> None:
        """Let a document be read before it is committed."""
        self._new_documents[table, id] = text

    def withdraw_documents(self, id: int) -> None:
        """The job that was to be their first user has been refused."""
        self._new_documents.pop(("jobspecs", id), None)
        self._new_documents.pop(("environments", id), None)

    def flush(self) -> None:
        inserts, updates, priorities, ended, succeeded = [], [], [], [], []
        for job in self.changed.values():
            entries, job.unwritten = job.unwritten, None
            assert entries
            self._unchanged[job.state] += 1
            place = 0
            if job.state == "INACTIVE":
                place = self.last_ended = self.last_ended + 1
                ended.append(job.id)
                if not job.faults and job.allocation and job.allocation.status == 0:
                    succeeded.append(job.id)
            text, is_new = events.encode(entries), entries[0].name == "submit"
            job.checksum = _checksum(job, text) if is_new else crc32(text, job.checksum)
            if job.open_dependencies and self._tails.append(job, entries, text):
                continue
            if job.id in self._tails.of:
                text = self._tails.take(job.id) + text
            elif len(entries) == 1 and entries[0].name == "priority" and not self._host.damage_blocks:
                priorities.append((job.id, text.decode(), job.checksum, job.state, job.priority))
                continue
            row = _row(job, text.decode(), place)
            if is_new:
                fixed = (
                    job.jobspec_id,
                    job.environment_id,
                    job.cc or "",
                    job.sweep,
                    job.index,
                    job.userid,
                    job.t_submit,
                    job.t_depend,
                )
                inserts.append(row + fixed)
            else:
                updates.append(row)
        self._host.write(_INSERT, inserts)
        if self._host.damage_blocks:
            self._host.write(_ADD_TO_HEAD, [row[:2] for row in updates])
            self._host.write(_SHRINK, updates)
        else:
            self._host.write(_UPDATE, updates)
        if priorities:
            self._host.write(_UPDATE_PRIORITY, priorities)
        if len(inserts) != len(ended) and self._host.place.persistent:
            self._active = (self._active or 0) + len(inserts) - len(ended)
            self._host.save("active", self._active)
        self._host.after_commit(self._announce, Committed(list(self.changed), ended, succeeded))
        self._uncommitted |= self.changed
        self._uncommitted_rows += inserts + updates + priorities
        self.changed = {}

    def rewrite(self, job: Job) -> None:
        """Move a stored job's tail to its row, and make its columns what its eventlog folds to.

        Its place among the ended is left for the caller to put right.
        """
        tail = self._tails.salvage(job) if job.open_dependencies else b""
        self._host.write(_UPDATE, [_row(job, tail.decode(), int(job.state == "INACTIVE"))])
        sql = "UPDATE jobs SET (userid, t_submit, t_depend) = (?, ?, ?) WHERE id = ?"
        self._host.write(sql, [(job.userid, job.t_submit, job.t_depend, job.id)])

    def _announce(self, committed: Committed) -> None:
        self._uncommitted.clear()
        self._uncommitted_rows.clear()
        self._new_documents.clear()
        self._host.send(committed)

    # Reading

    def count_by_state(self) -> dict[State, int]:
        """Counts are kept by the write, since a job passes through several states between two."""
        counts = Counter(self._unchanged)
        counts.update(job.state for job in self.changed.values())
        return {state: count for state, count in counts.items() if count and state not in ("NEW", "INACTIVE")}

    def active_ids(self) -> Generator[int, None, Sequence[Sequence[int]]]:
        """In slices. Returns ascending runs, since to sort a million ids would be a long turn."""
        runs: list[array[int]] = []
        for page in filter(None, map(sorted, self._pages_of_active())):
            if not runs or page[0] < runs[-1][-1]:
                runs.append(array("q"))
            runs[-1].extend(page)
            yield len(page)
        return runs

    def _pages_of_active(self) -> Iterator[list[int]]:
        """In the orders of the indexes."""
        query = self._host.query
        yield [id for (id,) in query("SELECT id FROM jobs WHERE state IN ('RUN', 'CLEANUP')")]
        rows = query(f"{_PENDING} {_PAGE}")
        while rows:
            yield [id for _, id in rows]
            last = rows[-1]
            rows = query(f"{_PENDING} AND priority = ? AND id > ? {_PAGE}", last)
            rows = rows or query(f"{_PENDING} AND priority < ? {_PAGE}", last[:1])

    def active_jobs(self, runs: Sequence[Sequence[int]]) -> Iterator[Job]:
        """Recovery: the same fold that made them, in order of submission."""
        count, ids = sum(map(len, runs)), merge(*runs)
        if self._active not in (None, count):
            raise self._host.damaged(f"it should have {self._active} active jobs, and has {count}")
        self._active = count
        self._tails.recover()
        summary = lru_cache(maxsize=1024)(self._summary)
        while page := list(islice(ids, PAGE_ROWS)):
            rows = self._host.query(
                f"{_SELECT} id IN (SELECT value FROM json_each(?)) ORDER BY id", (str(page),)
            )
            if len(rows) < len(page):
                raise self._host.damaged("an index lists an active job that is not there")
            for row in rows:
                job = self._fold(summary(row[1]), *row)
                if job.id in self._tails.of:
                    self._tails.fold(job)
                if job.state in ("NEW", "INACTIVE"):
                    raise self._host.damaged(
                        f"job {job} is listed as active, and its eventlog says {job.state}"
                    )
                self._unchanged[job.state] += 1
                yield job

    def inactive_job(self, id: int) -> Job | None:
        job = self.changed.get(id) or self._uncommitted.get(id)
        if job is not None or not 0 <= id < 2**63:
            return job
        rows = self._host.query(f"{_SELECT} id = ?", (id,))
        return self._fold(self._summary(rows[0][1]), *rows[0]) if rows else None

    def eventlog(self, job: Job) -> bytes:
        """Up to its latest entry, whether or not that is committed."""
        stored = self._host.query("SELECT CAST(eventlog AS BLOB) FROM job_records WHERE id = ?", (job.id,))
        parts = [
            *(text for (text,) in stored),
            *(row[1].encode() for row in self._uncommitted_rows if row[0] == job.id),
            events.encode(job.unwritten or []),
        ]
        return b"".join(parts)

    def add_eventlog(self, error: Exception, job: Job) -> None:
        """Have a job's history printed with the traceback of a bug that it has met."""
        title = f"The eventlog of job {job}:"
        if any(note.startswith(title) for note in getattr(error, "__notes__", ())):
            return
        lines = [line[:SHOWN_CHARS] for line in self.eventlog(job).decode(errors="replace").splitlines()]
        if len(lines) > SHOWN_ENTRIES:
            lines[:-SHOWN_ENTRIES] = [f"({len(lines) - SHOWN_ENTRIES} earlier entries)"]
        error.add_note("\n".join([title, *lines]))

    def document(self, table: Documents, id: int) -> bytes:
        return self._new_documents.get((table, id)) or self._stored_document(table, id)

    def jobspec_text(self, job: Job) -> bytes:
        """Without the environment that the job shares."""
        if not job.updates:
            return self.document("jobspecs", job.jobspec_id)
        outline, text = self._updated_outline(job)
        return outline.filled(text)

    def _updated_outline(self, job: Job, paths: Collection[str] = ()) -> tuple[Outline, bytes]:
        """One that has all that these paths need, and its text with the job's updates."""
        outline, needed = self._outline(job.jobspec_id), [*paths, *(job.updates or ())]
        if outline.hides(needed):
            outline = Outline(self.document("jobspecs", job.jobspec_id), needed)
        if not job.updates:
            return outline, outline.text
        return outline, document.dump(document.updated(_parse(outline.text), job.updates))

    def jobspec_maker(self, job: Job) -> Callable[[], dict[str, Any]]:
        """Each call makes a new copy of the whole jobspec, as it is now."""
        environment = self.document("environments", job.environment_id)
        return partial(document.assemble, self.jobspec_text(job), environment, job.cc)

    def jobspec_to_change(self, job: Job, paths: Collection[str]) -> dict[str, Any]:
        """An outline, which is enough to check changes to these paths."""
        environment = self.document("environments", job.environment_id)
        return document.assemble(self._updated_outline(job, paths)[1], environment, job.cc)

    def _read_document(self, table: Documents, id: int) -> bytes:
        for text, stored in self._host.query(f"SELECT text, checksum FROM {table} WHERE id = ?", (id,)):
            if isinstance(text, bytes) and stored in (None, checksum(id, text)):
                return text
        raise self._host.damaged(f"the {table[:-1]} that came with job {jobid.f58(id)} is lost")

    def _summary(self, jobspec_id: int) -> Summary:
        return summarize(_parse(self._outline(jobspec_id).text))

    def _fold(
        self,
        summary: Summary,
        id: int,
        jobspec: int,
        environment: int,
        cc: str,
        sweep: int,
        index: int,
        stored_checksum: int | None,
        eventlog: bytes,
    ) -> Job:
        job = Job(id, summary, jobspec, environment, cc or None, sweep, index)
        job.checksum = _checksum(job, eventlog or b"")
        if stored_checksum not in (None, job.checksum):
            raise self._host.damaged(f"job {job} does not match its checksum")
        try:
            for event, timestamp in events.decode(eventlog):
                events.fold(job, event, timestamp)
        except Exception as error:
            self.add_eventlog(error, job)
            raise
        if job.updates:
            job.summary = summarize(_parse(self._updated_outline(job)[1]))
        return job


def _checksum(job: Job, eventlog: bytes) -> int:
    return checksum(f"{job.id} {job.jobspec_id} {job.environment_id} {job.cc or ''}", eventlog)


def _parse(stored: bytes) -> Any:
    """The limits that held at submission may have been higher than today's."""
    return document.parse_json(stored, max_bytes=len(stored), max_depth=len(stored))


def _row(job: Job, entries: str, ended: int) -> tuple[object, ...]:
    summary, allocation = job.summary, job.allocation
    if job.faults or job.holds or job.memo:
        details = _details(job)
    else:
        details = _labels(summary.bank, summary.project) if summary.bank or summary.project else ""
    # fmt: off
    row = (
        job.id, entries, job.checksum, job.state, summary.name, summary.queue, summary.ntasks,
        summary.duration, job.urgency, job.priority, details,
        job.attempt, job.t_cleanup, job.t_inactive, job.result if ended else "", ended,
    )
    if allocation is None:
        shape = summary.shape
        return (*row, shape.nnodes, shape.ncores, shape.ngpus, "", "", 0.0, 0.0, -1, 0.0, 0)
    R, status = allocation.resources, allocation.status
    return (
        *row, R.nnodes, R.ncores, R.ngpus, idset.from_mask(R.ranks), R.nodelist, allocation.t_run,
        R.expiration, -1 if status is None else status, allocation.cpu_time, allocation.max_rss,
    )
    # fmt: on


@lru_cache(maxsize=4096)
def _labels(bank: str, project: str) -> str:
    return msgspec.json.encode(Details(bank=bank, project=project)).decode()


def _details(job: Job) -> str:
    bank, project = job.summary.bank, job.summary.project
    dependencies = [key.name for key in job.holds_open("dependency")]
    return msgspec.json.encode(Details(job.fault, dependencies, job.memo or {}, bank, project)).decode()
