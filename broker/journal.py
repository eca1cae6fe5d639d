"""The journal: one SQLite file that holds all that an instance must not forget."""

import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from fluxlite.broker.damage import SAVE, Damaged, is_damage
from fluxlite.broker.journal_files import JournalFiles
from fluxlite.broker.reserve import Reserve, ReserveFile
from fluxlite.broker.schema import APPLICATION_ID, FORMAT, Schema, create_views, migrate
from fluxlite.broker.witness import Witness, WitnessFile, commit_row, last_commit
from fluxlite.errors import Error

OLDEST_SQLITE = 3, 26  # RHEL 8 has it.
WAL_KEPT_BYTES = 8 << 20

_IDENTITY = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
# What SQLite says of a statement that no repair of the disk would help.
_MISTAKES = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_MISUSE,
    sqlite3.SQLITE_RANGE,
    sqlite3.SQLITE_TOOBIG,
)


class BadStatement(Exception):
    def __init__(self, sql: str, writer: object, cause: Exception) -> None:
        self.is_damage = is_damage(cause)
        blame = "the journal is damaged" if self.is_damage else "a bug"
        super().__init__(
            f"{blame}: SQLite {sqlite3.sqlite_version} refuses `{' '.join(sql.split())}`: {cause}"
        )
        self.writer = writer


Write = tuple[str, Sequence[Sequence[object]], object]  # A statement, its rows and its writer.


class OptionalWrites:
    """Writes that the others in the batch can do without: those that are made in its `with` block."""

    def __init__(self, batch: list[Write]) -> None:
        self._batch, self._start = batch, len(batch)
        self.writes: list[Write] = []
        self.damage: Damaged | None = None  # Why they were dropped, if they were.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.writes = self._batch[self._start :]


class Journal:
    """Writes gather in a batch, which is committed whole. If the disk fails, it is kept and tried again."""

    def __init__(
        self,
        database: sqlite3.Connection,
        reserve: Reserve | None = None,
        witness: Witness | None = None,
        files: JournalFiles | None = None,
    ) -> None:
        self.database = database
        self.trouble: str | None = None  # Why new work must be refused.
        self.stuck = False  # The disk failed the last commit.
        self.rejected: BadStatement | None = None  # Or else this statement did.
        self.damage: Damaged | None = None  # The first that has been met.
        self.damage_blocks = False  # It has failed a statement that was not optional.
        self.pending: list[Write] = []
        self._optional: list[OptionalWrites] = []
        self._reserve = reserve
        self._witness = witness
        self._files = files
        self._commits = last_commit(database) if witness else 0
        self._looked_at = -1  # The commit after which the files were last looked for.
        if witness:
            witness.record(self._commits)
        self.recover()

    @classmethod
    def open(cls, path: Path, *, sync: bool, witness: Path | None = None) -> "Journal":
        """Open or create the file. One that is not ours is refused, and left as it is.

        The caller has compared it with its `witness`, which from here on follows it.
        """
        try:
            check_header(path)
            database = _connect(path)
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
            if not tables:
                migrate(database, ())
            reserve = ReserveFile(path.with_name("reserve")) if sync else None
            if witness is None:
                return cls(database, reserve)
            return cls(database, reserve, WitnessFile(witness), JournalFiles([path, log_of(path)]))
        except (sqlite3.Error, OSError) as error:
            raise Error(f"cannot open the journal {path}: {error}") from None

    @classmethod
    def in_memory(cls, *schemas: Schema) -> "Journal":
        database = _connect(":memory:")
        _blank(*schemas).backup(database)
        journal = cls(database)
        journal.migrate(*schemas)
        return journal

    def migrate(self, *schemas: Schema) -> None:
        """Committed apart from the batch: at once, or else when the module that asks has loaded."""
        migrate(self.database, schemas)
        for schema in schemas:
            create_views(self.database, schema)

    def query(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        try:
            return self.database.execute(sql, arguments).fetchall()
        except sqlite3.DatabaseError as error:
            if is_damage(error):
                raise self.note_damage(Damaged(ascii(str(error))[1:-1])) from None
            raise

    def note_damage(self, damage: Damaged) -> Damaged:
        self.damage = self.damage or damage
        return damage

    def write(self, sql: str, rows: Sequence[Sequence[object]], writer: object = None) -> None:
        if rows:
            self.pending.append((sql, rows, writer))

    def unless_damaged(self) -> OptionalWrites:
        """What is written in the block is dropped, all together, if the commit meets a damaged page."""
        self._optional.append(OptionalWrites(self.pending))
        return self._optional[-1]

    def take_back(self, writer: object) -> None:
        """Drop what one writer has put in the batch."""
        self.pending = [write for write in self.pending if write[2] is not writer]

    def commit(self) -> bool:
        """If it fails, nothing is written. All that the writer of a `rejected` statement wrote is dropped."""
        self.rejected = None
        if not (self.pending or self.stuck) or self._attempt():
            return True
        return self.stuck and self._reserve is not None and self._reserve.spend() and self._attempt()

    def recover(self) -> None:
        """Take new work again, if commits succeed and there is room for the reserve."""
        if not self.stuck:
            self.trouble = self._removed() or (self._reserve.claim() if self._reserve else None)

    def look_for_files(self) -> None:
        """Refuse new work if they are gone. Commits go on, so that running jobs can end."""
        if self._files is not None and not (self.pending and self._looked_at == self._commits):
            self._looked_at = self._commits
            self.trouble = self.trouble or self._removed()

    def _removed(self) -> str | None:
        path = self._files.missing() if self._files else None
        return path and f"the journal's file {path} has been removed, so what is stored now would be lost"

    def close(self) -> None:
        self.database.close()
        if isinstance(self._witness, WitnessFile):
            self._witness.close()

    def _attempt(self) -> bool:
        self.stuck = False
        sql, writer = "BEGIN", None
        try:
            self.database.execute(sql)
            for sql, rows, writer in self.pending:  # noqa: B007
                self.database.executemany(sql, rows)
            if self._witness:
                self.database.execute(SAVE, commit_row(self._commits + 1))
            self.database.execute(sql := "COMMIT")
        except Exception as error:
            self.database.rollback()  # SQLite does so itself after some errors, but not after all.
            if is_damage(error) and self._drop_optional(self.note_damage(Damaged(str(error)))):
                return self._attempt()
            if _is_the_disks(error) and not (is_damage(error) and sql != "COMMIT"):
                self.stuck, self.trouble = True, f"the journal cannot be written: {error}"
            else:
                self.rejected = BadStatement(sql, writer, error)
                self.damage_blocks |= is_damage(error)
                self.take_back(writer)
            return False
        self.pending.clear()
        self._optional.clear()
        if self._witness:
            self._commits += 1
            self._witness.record(self._commits)
        return True

    def _drop_optional(self, damage: Damaged) -> bool:
        dropped = {id(write) for optional in self._optional for write in optional.writes}
        for optional in self._optional:
            optional.damage = damage
        self._optional = []
        self.pending = [write for write in self.pending if id(write) not in dropped]
        return bool(dropped)


def log_of(path: Path) -> Path:
    """SQLite's write-ahead log, which lies beside the file itself and not beside a link to it."""
    return Path(f"{path.resolve()}-wal")


def _is_the_disks(error: Exception) -> bool:
    """Values that SQLite cannot take, such as an int of 65 bits, raise errors of Python's with no code."""
    code: int | None = getattr(error, "sqlite_errorcode", None)
    return code is not None and code & 0xFF not in _MISTAKES


def _connect(path: Path | str, *, check_same_thread: bool = True) -> sqlite3.Connection:
    needed = "fluxlite needs SQLite {}.{} or later, with its JSON functions".format(*OLDEST_SQLITE)
    found = f"the Python at {sys.executable} has {sqlite3.sqlite_version}"
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise Error(f"{needed}, and {found}")
    if not _has_json():
        raise Error(f"{needed}, and {found} without them")
    return sqlite3.connect(path, isolation_level=None, timeout=0, check_same_thread=check_same_thread)


@cache
def _has_json() -> bool:
    """Until SQLite 3.38 they were left out unless the builder asked for them."""
    with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.OperationalError):
        return bool(database.execute("SELECT value FROM json_each('[1]')").fetchone())
    return False


def check_header(path: Path, *, is_ours: bool = False) -> None:
    """Refuse a file that is not ours before SQLite gets the chance to change it."""
    if not path.exists() or path.stat().st_size == 0:
        return
    with path.open("rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3\0"):
        raise Damaged("it is not an SQLite file")
    application_id, version = int.from_bytes(header[68:72]), int.from_bytes(header[60:64])
    if is_ours and (application_id not in (0, APPLICATION_ID) or version > 0xFF):
        raise Damaged("its header is not a journal's")
    _check_format(path, application_id, version)


def _check_format(path: Path, application_id: int, version: int) -> None:
    if version > FORMAT:
        raise Error(f"the journal {path} has format {version}, newer than this release's {FORMAT}")
    if version and application_id != APPLICATION_ID:
        raise Error(f"{path} is not a fluxlite journal")


@cache
def _blank(*schemas: Schema) -> sqlite3.Connection:
    """The simulator starts brokers by the thousand, and a copy is much quicker than creating the tables."""
    database = _connect(":memory:", check_same_thread=False)
    migrate(database, schemas)
    return database
