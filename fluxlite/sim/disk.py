"""The leader's disk, which outlives its brokers, can refuse writes, and shows the checkers each commit."""

from collections.abc import Callable

import msgspec

from fluxlite.broker.journal import Journal
from fluxlite.plugins.job_output.store import MemoryStore

# SQLite itself reports what is written, so no writer can go unseen.
_TRIGGERS = """
CREATE TEMP TRIGGER job_added AFTER INSERT ON jobs BEGIN
    SELECT job_written(new.id, new.name, new.cc, new.state, CAST(new.eventlog AS BLOB));
END;
CREATE TEMP TRIGGER job_changed AFTER UPDATE ON jobs BEGIN
    SELECT job_written(new.id, new.name, new.cc, new.state, CAST(new.eventlog AS BLOB));
END;
CREATE TEMP TRIGGER node_changed AFTER INSERT ON state WHEN new.key GLOB 'node *' BEGIN
    SELECT node_written(new.key, new.value);
END;
"""


class JobRow(msgspec.Struct, gc=False):
    name: str
    cc: str
    state: str
    eventlog: bytes


Witness = Callable[[dict[int, JobRow], list[tuple[str, bytes]]], None]


class Disk:
    def __init__(self, witness: Witness) -> None:
        self.database = Journal.in_memory().database
        self.output = MemoryStore()
        self._witness = witness
        self._jobs: dict[int, JobRow] = {}
        self._nodes: list[tuple[str, bytes]] = []
        self._failures = 0
        self.database.create_function("job_written", 5, self._job_written)
        self.database.create_function("node_written", 2, lambda *row: self._nodes.append(row))
        self.database.executescript(_TRIGGERS)

    def _job_written(self, id: int, name: str, cc: str, state: str, eventlog: bytes) -> None:
        self._jobs[id] = JobRow(name, cc, state, eventlog)

    def fail(self, failing: bool) -> None:
        """Failures may overlap. Writes succeed when each has ended."""
        self._failures += 1 if failing else -1
        self.database.execute(f"PRAGMA query_only = {self._failures > 0}")

    def transaction_ended(self, committed: bool) -> None:
        if self._jobs or self._nodes:
            jobs, nodes, self._jobs, self._nodes = self._jobs, self._nodes, {}, []
            if committed:
                self._witness(jobs, nodes)


class WatchedJournal(Journal):
    def __init__(self, disk: Disk) -> None:
        super().__init__(disk.database)
        self._disk = disk

    def commit(self) -> bool:
        if not self.pending:
            return not self.stuck
        committed = super().commit()
        self._disk.transaction_ended(committed)
        return committed
