"""What is stored of a job beyond its line in the list, which only its user and the owner may read."""

from contextlib import suppress
from typing import Any

import msgspec

from fluxlite.broker.call import Call
from fluxlite.broker.module import serves
from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.formats.jobid import f58
from fluxlite.plugins.job_list.requests import PAGE_ROWS, After, Commands, Documents, Usage

HISTORY_ROWS = 500
PARSED_BYTES = 1 << 20  # Of jobspecs, for one request.

# The jobs whose ids are in a JSON array, in its order: CROSS keeps SQLite from swapping the loops.
BY_IDS = "json_each(?) AS wanted CROSS JOIN job_records AS jobs ON jobs.id = wanted.value"
RETURNCODE = """CASE WHEN waitstatus < 0 THEN CASE result WHEN 'CANCELED' THEN -128 ELSE 1 END
    WHEN waitstatus & 127 THEN -(waitstatus & 127) ELSE waitstatus >> 8 END"""
_USAGE = """SELECT hour, userid, sum(jobs), sum(core_seconds), sum(gpu_seconds) FROM hourly_usage
    WHERE (hour, userid, bank) >= (?, ?, ?) GROUP BY hour, userid ORDER BY hour, userid LIMIT ?"""
_USAGE_BY_BANK = """SELECT hour, userid, jobs, core_seconds, gpu_seconds, bank FROM hourly_usage
    WHERE (hour, userid, bank) >= (?, ?, ?) ORDER BY hour, userid, bank LIMIT ?"""
_COMMAND = """SELECT json_extract(CAST(? AS TEXT),
    '$.tasks[0].command', '$.attributes.system.shell.options.output.stdout.path')"""


class _System(msgspec.Struct):
    shell: msgspec.Raw = msgspec.Raw(b"null")


class _Attributes(msgspec.Struct):
    system: _System


class _Excerpt(msgspec.Struct):
    """Enough of a jobspec for `_COMMAND`. SQLite would build a node for each of a user's million values."""

    tasks: msgspec.Raw
    attributes: _Attributes


def _excerpt(jobspec: bytes) -> bytes:
    if len(jobspec) > PARSED_BYTES:
        with suppress(ValueError, RecursionError):
            return msgspec.json.encode(msgspec.json.decode(jobspec, type=_Excerpt))
    return jobspec


def as_json(values: object) -> str:
    return msgspec.json.encode(values).decode()


def unknown(id: int) -> Error:
    return Error(f"there is no job {f58(id)}")


def read_own(host: Host, call: Call, id: int, columns: str, *arguments: object) -> Any:
    """Columns of a job that the caller may look into."""
    rows = host.query(f"SELECT userid, {columns} FROM job_records WHERE id = ?", (*arguments, id))
    if not rows:
        raise unknown(id)
    call.require_user(rows[0][0], f"job {f58(id)}")
    return rows[0][1:]


class Records:
    def __init__(self, host: Host) -> None:
        self._host = host

    @serves("job-list.documents", guests=True, reads=True)
    def documents(self, call: Call, request: Documents) -> None:
        """They are put together by the client, since a large one would hold up the broker."""
        cc, jobspec, environment = read_own(
            self._host, call, request.id, "cc, jobspec_text, environment_text"
        )
        call.reply({"cc": cc or None, "jobspec_bytes": len(jobspec)}, jobspec + (environment or b""))

    @serves("job-list.commands", guests=True, reads=True)
    def commands(self, call: Call, request: Commands) -> None:
        sql = "SELECT jobspec_text FROM job_records WHERE id = ? AND (userid = ? OR ?)"
        answers, size = [], 0
        for id in request.ids:
            rows = self._host.query(sql, (id, call.userid, call.is_owner))
            jobspec = rows[0][0] if rows else None
            answers.append(jobspec and self._host.query(_COMMAND, (_excerpt(jobspec),))[0][0])
            if (size := size + len(jobspec or b"")) > PARSED_BYTES:
                break
        call.reply(answers)

    @serves("job-list.history", reads=True)
    def history(self, call: Call, request: After) -> None:
        jobs = self._host.query(
            "SELECT id, userid, name, CAST(eventlog AS TEXT) FROM job_records"
            " WHERE id > ? ORDER BY id LIMIT ?",
            (request.after, HISTORY_ROWS),
        )
        call.reply({"jobs": jobs, "cursor": jobs[-1][0] if len(jobs) == HISTORY_ROWS else None})

    @serves("job-list.usage", guests=True, reads=True)
    def usage(self, call: Call, request: Usage) -> None:
        if request.userid is not None:
            call.require_user(request.userid, "that usage")
        userid = request.userid if call.is_owner else call.userid
        sql = _USAGE_BY_BANK if request.banks else _USAGE
        rows = self._host.query(sql, (*request.cursor, request.bank, PAGE_ROWS + 1))
        following = rows.pop() if len(rows) > PAGE_ROWS else None
        own = [row for row in rows if userid in (None, row[1])]
        reply = {"rows": own, "cursor": following and following[:2], "userid": userid}
        call.reply(reply | {"bank": following and following[5]} if request.banks else reply)
