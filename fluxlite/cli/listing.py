"""Reading the list of jobs, which the broker gives out a page at a time."""

import json
from collections.abc import Callable, Sequence

from fluxlite.cli.arguments import f58, job_id, remark
from fluxlite.connection import Connection
from fluxlite.errors import Error
from fluxlite.light_typing import Any

Job = dict[str, Any]  # 'id', and the columns that were asked for.

PAGE_ROWS = 1000
ABBREVIATIONS = {
    "DEPEND": "D",
    "PRIORITY": "P",
    "SCHED": "S",
    "RUN": "R",
    "CLEANUP": "C",
    "INACTIVE": "I",
    "COMPLETED": "CD",
    "FAILED": "F",
    "CANCELED": "CA",
    "TIMEOUT": "TO",
}


def list_jobs(
    connection: Connection,
    columns: Sequence[str],
    count: int | None = None,
    keep: Callable[[Job], bool] | None = None,
    **filters: object,
) -> list[Job]:
    """The first `count` jobs that pass the filters of job-list.list, and then `keep`."""
    names = ("id", *columns)
    found: dict[int, Job] = {}

    def ask(cursor: object) -> int:
        limit = PAGE_ROWS if count is None or keep else min(count - len(found), PAGE_ROWS)
        body = {"columns": columns, "limit": limit, "cursor": cursor, **filters}
        return connection.send("job-list.list", body)

    cursor = ahead = None
    while count is None or len(found) < count:
        page = connection.result_of(ahead or ask(cursor))
        cursor = page["cursor"]
        if count is None and cursor is not None:
            ahead = ask(cursor)  # The broker reads that page while we take this one in.
        for row in page["rows"]:
            job = dict(zip(names, row, strict=True))
            if keep is None or keep(job):
                found.pop(row[0], None)  # It has moved on since an earlier page.
                found[row[0]] = job
        if cursor is None:
            break
    return list(found.values())[:count]


def look_up(connection: Connection, columns: Sequence[str], ids: Sequence[int]) -> list[Job]:
    """Those of these jobs that exist."""
    pages = (ids[at : at + PAGE_ROWS] for at in range(0, len(ids), PAGE_ROWS))
    return [job for page in pages for job in list_jobs(connection, columns, ids=page)]


def named_jobs(connection: Connection, columns: Sequence[str], names: Sequence[str], prog: str) -> list[Job]:
    """The jobs whose ids were typed. Each that does not exist gets a line on standard error."""
    typed = {job_id(name): name for name in names}
    jobs = look_up(connection, columns, list(typed))
    for job in jobs:
        del typed[job["id"]]
    for name in typed.values():
        remark(prog, f"there is no job {name}")
    return jobs


def one_job(connection: Connection, columns: Sequence[str], id: int) -> Job:
    for job in look_up(connection, columns, [id]):
        return job
    raise Error(f"there is no job {f58(id)}")


class InactiveCounts:
    """How many inactive jobs there are. After the first `update`, only those newly ended are counted."""

    def __init__(self, connection: Connection) -> None:
        self.purged = 0
        self._connection = connection
        self.by_queue_and_result: dict[tuple[str, str], int] = {}
        self._cursor = 0
        self.update()

    def update(self) -> None:
        more = True
        while more:
            page = self._connection.call("job-list.tally", {"after": self._cursor})
            self._cursor, more, self.purged = page["cursor"], page["more"], page["purged"]
            for queue, result, count in page["counts"]:
                self.by_queue_and_result[queue, result] = (
                    self.by_queue_and_result.get((queue, result), 0) + count
                )

    def count(self, queues: Sequence[str] | None = None) -> tuple[int, int]:
        """Those that completed, and those that did not."""
        completed = failed = 0
        for (queue, result), count in self.by_queue_and_result.items():
            if queues is None or queue in queues:
                if result == "COMPLETED":
                    completed += count
                else:
                    failed += count
        return completed, failed


def details(job: Job, key: str) -> Any:
    """The job's 'exception', 'dependencies' or 'memo', if it has any."""
    return json.loads(job["details"]).get(key) if job["details"] else None
