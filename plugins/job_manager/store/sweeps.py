"""Sweeps in the journal. Each that has changed is written once, in the same commit as its jobs."""

from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from fluxlite.broker.module_context import Host
from fluxlite.formats.jobid import f58
from fluxlite.plugins.job_manager.model.sweep import Sweep, SweepRecord
from fluxlite.plugins.job_manager.store.schema import DELETE_EMPTY_SWEEP

_decode = msgspec.json.Decoder(SweepRecord).decode
_OF_SWEEP = "FROM jobs WHERE sweep != 0 AND sweep = ?"


class Point(NamedTuple):
    """A point, and its latest job."""

    at: int  # Its index.
    job: int
    result: str
    urgency: int
    passed_dependencies: bool


class SweepStore:
    def __init__(self, host: Host) -> None:
        self._host = host
        # One object for each sweep, for as long as anything refers to it, such as a plugin's view.
        self._known: WeakValueDictionary[int, Sweep] = WeakValueDictionary()
        self._changed: dict[int, Sweep] = {}
        self._recounted: dict[int, Sweep] = {}
        self._uncommitted: list[Sweep] = []
        self._replaced: set[int] = set()  # Written but not yet committed.

    # Writing

    def create(self, record: SweepRecord) -> Sweep:
        """It leaves no trace unless it is saved."""
        sweep = self._known[record.id] = Sweep(record)
        return sweep

    def save(self, sweep: Sweep) -> None:
        if not self._changed:
            self._host.before_commit(self._flush)
        self._changed[sweep.id] = sweep

    def _flush(self) -> None:
        sweeps, self._changed = list(self._changed.values()), {}
        self._host.write(
            "REPLACE INTO sweeps VALUES (?, ?, ?)",
            [(sweep.id, sweep.ended, msgspec.json.encode(sweep.record)) for sweep in sweeps],
        )
        self._uncommitted += sweeps
        self._host.after_commit(self._committed)

    def save_counts(self, sweep: Sweep) -> None:
        """Every job's end comes here, so this leaves the index alone. The sweep's own end needs `save`."""
        if not self._recounted:
            self._host.before_commit(self._flush_counts)
        self._recounted[sweep.id] = sweep

    def _flush_counts(self) -> None:
        rows = [(msgspec.json.encode(sweep.record), id) for id, sweep in self._recounted.items()]
        self._host.write("UPDATE sweeps SET record = ? WHERE id = ?", rows)
        self._recounted = {}

    def _committed(self) -> None:
        self._uncommitted.clear()
        self._replaced.clear()

    def mark_replaced(self, job: int) -> None:
        self._host.write("UPDATE jobs SET replaced = 1 WHERE id = ?", [(job,)])
        self._replaced.add(job)

    def drop_if_empty(self, sweep: Sweep) -> None:
        """A purge leaves the row of an open sweep, even if it takes the last job."""
        self._host.after_commit(self._host.write, DELETE_EMPTY_SWEEP, [(sweep.id,)])

    # Reading

    def get(self, id: int) -> Sweep | None:
        sweep = self._known.get(id)
        if sweep and (not sweep.record.t_inactive or id in self._changed or sweep in self._uncommitted):
            return sweep
        # One that has ended may have been purged, though a plugin still has a view of it.
        return next(iter(self._select("id = ?", id)), None)

    def of_job(self, id: int) -> int | None:
        """A stored job's sweep, which is 0 if it is in none."""
        return next(
            (sweep for (sweep,) in self._host.query("SELECT sweep FROM jobs WHERE id = ?", (id,))), None
        )

    def active(self) -> list[Sweep]:
        return self._select("NOT ended ORDER BY id")

    def newest(self, before: int, count: int, active_only: bool) -> list[Sweep]:
        return self._select(f"{'NOT ended AND' * active_only} id < ? ORDER BY id DESC LIMIT ?", before, count)

    def _select(self, condition: str, *arguments: int) -> list[Sweep]:
        rows = self._host.query(f"SELECT id, record FROM sweeps WHERE {condition}", arguments)
        return [self._known.get(id) or self._load(id, record) for id, record in rows]

    def _load(self, id: int, text: bytes) -> Sweep:
        with suppress(ValueError, TypeError, msgspec.DecodeError):
            if (record := _decode(text)).id == id:
                return self.create(record)
        raise self._host.damaged(f"the record of sweep {f58(id)} cannot be read")

    def is_replaced(self, job: int) -> bool:
        sql = "SELECT 1 FROM jobs WHERE id = ? AND replaced"
        return job in self._replaced or bool(self._host.query(sql, (job,)))

    def points(self, sweep: int, first_index: int, count: int) -> list[Point]:
        rows = self._host.query(
            "SELECT point, id, result, urgency, priority > 0 OR t_run > 0 OR attempt > 1"
            f" {_OF_SWEEP} AND point >= ? AND NOT replaced ORDER BY point LIMIT ?",
            (sweep, first_index, count),
        )
        return list(map(Point._make, rows))

    def first_documents(self, sweep: int, index: int) -> tuple[int, int, str]:
        """The jobspec, the environment and the FLUX_JOB_CC with which a point was first submitted."""
        sql = f"SELECT jobspec, environment, cc {_OF_SWEEP} AND point = ? ORDER BY id LIMIT 1"
        jobspec, environment, cc = self._host.query(sql, (sweep, index))[0]
        return jobspec, environment, cc
