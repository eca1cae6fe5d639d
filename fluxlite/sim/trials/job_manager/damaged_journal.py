"""Damage to the rows of a journal, and what the manual says that `fluxlite recover` makes of it."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

from fluxlite.formats.jobid import f58
from fluxlite.plugins.job_manager.services.repair import Doubtful, Findings
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager.base import PENDING, Said
from fluxlite.sim.trials.trial import Note

Row = dict[str, Any]
Comparison = tuple[str, object, object]  # What it is, what was found, and what is due.

_IN_FORMAT_1 = "UPDATE jobs SET checksum = NULL, eventlog = {} WHERE id = :id AND eventlog != ''"
LOSSES_OF_A_JOB = (
    *["DELETE FROM jobs WHERE id = :id"] * 2,
    "UPDATE jobs SET cc = 'other' WHERE id = :id",
    _IN_FORMAT_1.format("substr(eventlog, 1, instr(eventlog, char(10)))"),
    _IN_FORMAT_1.format("'['"),
)
WRONG_COLUMNS = "UPDATE jobs SET userid = 5, result = 'x', t_depend = 5, ended = 'x' WHERE id = :id"
UNUSED_ROWS = (
    *(f"SELECT job FROM {table}" for table in ("heads", "tails", "chores")),
    *(f"SELECT id FROM {kind}s EXCEPT SELECT {kind} FROM jobs" for kind in ("jobspec", "environment")),
    "SELECT job FROM waitable EXCEPT SELECT id FROM jobs",
    "SELECT id FROM environments WHERE NOT json_valid(CAST(text AS TEXT))",
)
_LASTING = "id, environment, sweep, point, replaced, name, userid, t_submit, t_depend, result"


class Snapshot:
    def __init__(self, database: sqlite3.Connection) -> None:
        rows, names = database.execute(f"SELECT {_LASTING} FROM jobs"), _LASTING.split(", ")
        self.jobs: dict[int, Row] = {row[0]: dict(zip(names, row, strict=True)) for row in rows}
        self.sweeps: dict[int, Row] = {
            id: json.loads(record) | {"ended": ended}
            for id, ended, record in database.execute("SELECT * FROM sweeps")
        }
        saved = database.execute("SELECT key, value FROM state WHERE module = 'job-manager'")
        self.saved = {key: json.loads(value) for key, value in saved}


class DamagedJournal:
    """It is damaged in place. Of `jobs`, those that are to be lost are taken out."""

    def __init__(
        self,
        database: sqlite3.Connection,
        jobs: dict[int, History],
        submitted: set[int],
        random: Random,
        say: Note,
        *,
        is_current: bool,
    ) -> None:
        self._database, self._jobs, self._random, self._say = database, jobs, random, say
        self._before = Snapshot(database)
        self._purged = self._before.saved.get("purged", 0)
        self.findings = Findings(is_current)
        self.with_output = set(self._some_of(jobs, 0.5))
        self.unreadable = set(self._some_of(self._damage_jobs(), 0.5))  # Gone, but known to have been there.
        self._damage_the_rest()
        known = {*self._column("SELECT id FROM jobs"), *self.with_output, *self.unreadable}
        self.findings.lost = known.union(() if self._purged else submitted) - jobs.keys()
        self._active = [job for _, job in sorted(jobs.items()) if job.state != "INACTIVE"]
        self.entries = dict(self._foresee())  # The new ones of each job.
        self._count_losses()

    def _some_of(self, ids: Iterable[int], chance: float) -> list[int]:
        return [id for id in ids if self._random.random() < chance]

    def _column(self, sql: str) -> list[Any]:
        return [value for (value,) in self._database.execute(sql)]

    def _damage(self, sql: str, id: int = 0) -> bool:
        self._say(f"the journal meets `{sql}`, for {id}")
        return self._database.execute(sql, {"id": id}).rowcount > 0

    def _damage_jobs(self) -> list[int]:
        jobs, rows = self._jobs, self._before.jobs
        oldest_active = [id for id, job in jobs.items() if job.state != "INACTIVE"][:1]
        victims = sorted({*self._some_of(jobs, 0.08), *self._some_of(oldest_active, 0.4)})
        victims = [id for id in victims if self._damage(self._random.choice(LOSSES_OF_A_JOB), id)]
        for id in victims:
            del jobs[id]
        for key in self._some_of([rows[id]["environment"] for id in jobs][:1], 0.4):
            self._damage("UPDATE environments SET text = '[' WHERE id = :id", key)
            self.findings.other_losses.append(f"the environment that came with job {f58(key)}")
            for id, job in list(jobs.items()):
                if rows[id]["environment"] == key and job.state != "INACTIVE":
                    del jobs[id]
        for id in self._some_of(jobs, 0.15):
            self._damage(WRONG_COLUMNS, id)
        return victims

    def _damage_the_rest(self) -> None:
        chance = self._random.random
        self._lost_sweeps = self._some_of(self._before.sweeps, 0.4)
        for id in self._lost_sweeps:
            record = self._random.choice(["'['", "json_set(CAST(record AS TEXT), '$.id', 5)"])
            self._damage(f"UPDATE sweeps SET record = {record} WHERE id = :id", id)
        self._has_lost_epoch = bool(self._jobs) and chance() < 0.4
        if self._has_lost_epoch:
            self._damage("DELETE FROM state WHERE key = 'epoch'")
        if chance() < 0.4 and self._damage("DELETE FROM state WHERE key = 'active'"):
            del self._before.saved["active"]
        if chance() < 0.3:
            self._damage("INSERT INTO chores VALUES (1, 1, 0, '[')")
            self.findings.other_losses.append("an epilog or housekeeping that a node still had to run")

    def _foresee(self) -> Iterator[tuple[int, list[Said]]]:
        due, had = self.findings, self._before.saved.get("active")
        due.kept, due.active = len(self._jobs), len(self._active)
        may_have_lost_active = bool(due.lost) if had is None else had > due.active
        for job in self._active:
            row, last = self._before.jobs[job.id], job.attempts[-1]
            listed = Doubtful(job.id, row["userid"], job.urgency or 0, row["name"], has_run=False)
            hold: list[Said] = [("memo", {}), ("urgency", {"urgency": 0, "userid": job.userid})]
            hold += [("priority", {"priority": 0})] * (job.state == "SCHED")
            if due.is_current:
                if job.state == "DEPEND" and may_have_lost_active:
                    due.dependents.append(listed)
                    yield job.id, hold
            elif job.state in PENDING:
                due.held.append(listed._replace(has_run=job.id in self.with_output and last.number == 1))
                yield job.id, hold
            else:
                due.running.append(listed)
                may_run_twice = job.state == "RUN" and last.t_start is None
                doubt: Row = {"type": "damage", "severity": 0 if may_run_twice else 2}
                cancels: list[Row] = [{"type": "cancel", "severity": 0}] * last.requeued
                yield job.id, [("exception", context) for context in (doubt, *cancels)]

    def _count_losses(self) -> None:
        saved, losses = self._before.saved, self.findings.other_losses
        active = saved.get("active", 0)
        ended = (
            max([saved.get("last-ended", 0), *self._column("SELECT ended FROM jobs WHERE ended != 'x'")])
            - self._purged
        )
        for had, has, what in (
            (active, len(self._active), "active jobs"),
            (ended, len(self._jobs) - len(self._active), "that had ended"),
        ):
            losses += [f"in all, {had - has} of the {had} {what}"] * (had > has)
        losses += [
            f"the limit and the verdict of sweep {f58(id)}" for id in self._lost_sweeps if self._of(id)
        ]
        losses.sort()

    def _of(self, sweep: int) -> list[Row]:
        return [row for id, row in self._before.jobs.items() if row["sweep"] == sweep and id in self._jobs]

    def comparisons(self, now: float) -> Iterator[Comparison]:
        """Once it has been repaired."""
        before, after = self._before, Snapshot(self._database)
        yield "the jobs are", after.jobs, {id: before.jobs[id] for id in self._jobs}
        ended = sorted((job.time, id) for id, job in self._jobs.items() if job.state == "INACTIVE")
        places = self._database.execute("SELECT ended, id FROM jobs WHERE ended ORDER BY ended").fetchall()
        yield "the order of ends is", places, list(enumerate((id for _, id in ended), self._purged + 1))
        last_id = max([before.saved.get("last-id", 0), *self.findings.lost])
        counts = {"last-id": last_id, "last-ended": self._purged + len(ended), "active": len(self._active)}
        yield "the counts are", {key: after.saved.get(key) for key in counts}, counts
        moved_s = after.saved["epoch"] - before.saved["epoch"]
        yield "the epoch has moved by", round(moved_s, 2) if self._has_lost_epoch else moved_s, 0
        urgencies = dict(self._database.execute("SELECT id, urgency FROM jobs"))
        yield "the urgencies are", urgencies, {id: job.urgency for id, job in self._jobs.items()}
        for sql in UNUSED_ROWS:
            yield f"`{sql}` has", self._column(sql), []
        sweeps = {id: _essence(record) for id, record in after.sweeps.items()}
        yield "the sweeps are", sweeps, dict(self._sweeps(now))

    def _sweeps(self, now: float) -> Iterator[tuple[int, Row]]:
        for id, stored in self._before.sweeps.items():
            jobs = self._of(id)
            if jobs or id not in self._lost_sweeps:
                record = _rebuilt(jobs) if id in self._lost_sweeps else stored
                ended = not record.get("open") and all(row["result"] for row in jobs)
                t_inactive = ended * (record.get("t_inactive") or now)
                yield id, _essence(record | {"ended": ended, "t_inactive": t_inactive})


def _essence(record: Row) -> Row:
    """What is zero may be left out. Why points failed is for the trials of sweeps."""
    return {key: value for key, value in record.items() if value and key not in ("failures", "exceptions")}


def _rebuilt(jobs: list[Row]) -> Row:
    """The record of a sweep that has lost its own: it was cut short, and has no limit."""
    first, latest = jobs[0], [row for row in jobs if not row["replaced"]]
    return {
        **{key: first[key] for key in ("userid", "t_submit", "name")},
        "id": first["sweep"],
        "points": len(latest),
        "last_index": max(row["point"] for row in jobs),
        "last_job": jobs[-1]["id"],
        "results": Counter(row["result"] for row in latest if row["result"]),
    }
