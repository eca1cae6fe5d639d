"""Checks of the jobs in a journal that no job manager has open."""

import sqlite3
from zlib import crc32

from fluxlite.broker.damage import Damaged, checksum
from fluxlite.formats.jobid import f58
from fluxlite.plugins.job_manager.store.schema import WITH_HEAD

_LABELS = {
    "jobs": ("id || ' ' || jobspec || ' ' || environment || ' ' || cc", "eventlog", "job"),
    "jobspecs": ("id", "text", "the jobspec that came with job"),
    "environments": ("id", "text", "the environment that came with job"),
}


def check_jobs(database: sqlite3.Connection) -> None:
    """Raises `Damaged`. Tables of format 1 pass, since they have no checksums."""
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    for table, (label, column, what) in _LABELS.items():
        column = WITH_HEAD if table == "jobs" and "heads" in tables else column
        if database.execute(
            "SELECT 1 FROM pragma_table_info(?) WHERE name = 'checksum'", (table,)
        ).fetchone():
            sql = f"SELECT id, {label}, CAST({column} AS BLOB), checksum FROM {table}"
            for id, key, data, stored in database.execute(sql):
                if stored not in (None, checksum(key, data or b"")):
                    raise Damaged(f"{what} {f58(abs(id))} does not match its checksum")
    if "tails" in tables:
        _check_tails(database)


def _check_tails(database: sqlite3.Connection) -> None:
    """Each checksum goes on from the one before it, and the first from that of the job's row."""
    sql = """SELECT job, jobs.checksum, CAST(entries AS BLOB), tails.checksum
        FROM tails LEFT JOIN jobs ON id = job ORDER BY job, place"""
    reached: dict[int, int] = {}
    for id, of_row, text, stored in database.execute(sql):
        if stored != crc32(text, reached.get(id, of_row or 0)):
            raise Damaged(f"job {f58(abs(id))} does not match its checksum")
        reached[id] = stored


def check_last_rows(database: sqlite3.Connection) -> None:
    """Read the pages to which every submission adds. SQLite raises if they are damaged."""
    for table in "submissions", *_LABELS:
        database.execute(f"SELECT rowid FROM {table} ORDER BY rowid DESC LIMIT 1").fetchall()
