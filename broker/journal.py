"""The journal: one SQLite file that holds all that an instance must not forget."""

import os
import sqlite3
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fluxlite.errors import Error

FORMAT = 1
APPLICATION_ID = 0x464C584C  # "FLXL"
RESERVE_BYTES = 8 << 20
WAL_KEPT_BYTES = 8 << 20

_IDENTITY = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"


class Journal:
    """Writes gather in a batch, which is committed whole. A batch that fails is kept and tried again."""

    def __init__(self, database: sqlite3.Connection, reserve: Path | None = None) -> None:
        self.database = database
        self.trouble: str | None = None  # Why new work must be refused.
        self.stuck = False  # The last commit failed.
        self.pending: list[tuple[str, Sequence[Sequence[object]], object]] = []
        self._reserve = reserve
        self._claim_reserve()

    @classmethod
    def open(cls, path: Path, *, sync: bool) -> "Journal":
        """Open or create the file. One that cannot be used is refused, and left as it is."""
        try:
            _check_header(path)
            database = sqlite3.connect(path, isolation_level=None, timeout=0)
            # Set first, this lets WAL do without shared memory, which network file systems lack.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            # Again, since the header may be older than what the write-ahead log holds.
            application_id, version, tables = database.execute(_IDENTITY).fetchone()
            _check_format(path, application_id, version)
            if tables and not version:
                raise Error(f"{path} is not a fluxlite journal")
            database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'OFF'}")
            if not tables:
                database.execute("PRAGMA auto_vacuum = FULL")  # So that a purge gives disk space back.
            database.execute("PRAGMA journal_mode = WAL")
            database.execute(f"PRAGMA journal_size_limit = {WAL_KEPT_BYTES}")
            _create_tables(database)
        except (sqlite3.Error, OSError) as error:
            raise Error(f"cannot open the journal {path}: {error}") from None
        return cls(database, path.with_name("reserve") if sync else None)

    @classmethod
    def in_memory(cls) -> "Journal":
        database = sqlite3.connect(":memory:", isolation_level=None)
        _blank().backup(database)
        return cls(database)

    def query(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        return self.database.execute(sql, arguments).fetchall()

    def write(self, sql: str, rows: Sequence[Sequence[object]], writer: object = None) -> None:
        if rows:
            self.pending.append((sql, rows, writer))

    def take_back(self, writer: object) -> None:
        """Drop what one writer has put in the batch."""
        self.pending = [write for write in self.pending if write[2] is not writer]

    def commit(self) -> bool:
        if self.pending or self.stuck:
            self.stuck = not (self._attempt() or (self._spend_reserve() and self._attempt()))
        return not self.stuck

    def recover(self) -> None:
        """Take new work again, if commits succeed and there is room for the reserve."""
        if not self.stuck:
            self._claim_reserve()

    def close(self) -> None:
        self.database.close()

    def _attempt(self) -> bool:
        try:
            self.database.execute("BEGIN")
            for sql, rows, _ in self.pending:
                self.database.executemany(sql, rows)
            self.database.execute("COMMIT")
        except sqlite3.DatabaseError as error:  # A full disk, an I/O error, or a damaged page.
            self.database.rollback()  # SQLite does so itself after some errors, but not after all.
            self.trouble = f"the journal cannot be written: {error}"
            return False
        self.pending.clear()
        return True

    # The reserve is a file that only takes up room. Removing it on a full disk lets the journal
    # record the ends of running jobs, cancels and purges, while new work is refused.

    def _spend_reserve(self) -> bool:
        if self._reserve is None or not self._reserve.exists():
            return False
        try:
            self._reserve.unlink()
        except OSError:
            return False
        return True

    def _claim_reserve(self) -> None:
        self.trouble = None
        if self._reserve is None:
            return
        try:
            disk = os.statvfs(self._reserve.parent)
            size = min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8) or RESERVE_BYTES
            with self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            self._spend_reserve()
            self.trouble = f"the journal's disk is full: {error.strerror}"


def _check_header(path: Path) -> None:
    """Refuse a file that is not ours before SQLite gets the chance to change it."""
    if not path.exists() or path.stat().st_size == 0:
        return
    with path.open("rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3\0"):
        raise Error(f"the journal {path} is damaged: it is not an SQLite file")
    _check_format(path, int.from_bytes(header[68:72]), int.from_bytes(header[60:64]))


def _check_format(path: Path, application_id: int, version: int) -> None:
    if version > FORMAT:
        raise Error(f"the journal {path} has format {version}, newer than this release's {FORMAT}")
    if version and application_id != APPLICATION_ID:
        raise Error(f"{path} is not a fluxlite journal")


@cache
def _blank() -> sqlite3.Connection:
    """The simulator starts brokers by the thousand, and a copy is much quicker than creating the tables."""
    database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    _create_tables(database)
    return database


def _create_tables(database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA user_version").fetchone()[0] == 0:
        schema = Path(__file__).with_name("schema.sql").read_text()
        stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
        database.executescript(f"BEGIN; {schema} {stamp} COMMIT;")
