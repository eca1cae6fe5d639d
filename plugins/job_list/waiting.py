"""Requests that wait for jobs. Each is filed under what it waits for, so a commit wakes only its own."""

from collections import Counter
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from fluxlite.broker.call import Call
from fluxlite.broker.module import handles, serves
from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.formats import exit_code
from fluxlite.formats.jobid import f58
from fluxlite.messages.jobs import Committed, Details, Result
from fluxlite.plugins.job_list.records import BY_IDS, RETURNCODE, as_json, read_own, unknown
from fluxlite.plugins.job_list.requests import (
    MOST_IDS,
    PAGE_ROWS,
    After,
    Ended,
    Eventlog,
    Outcome,
    Reap,
    Wait,
)

T = TypeVar("T")

MOST_READERS_AT_ONCE = 16

_OUTCOME = f"jobs.id, result, waitstatus, {RETURNCODE}, details"
_SUCCEEDED = "result = 'COMPLETED' AND details = ''"  # There is no more to say of such a job.


def _outcome(id: int, result: Result, waitstatus: int, returncode: int, details: str) -> Outcome:
    code = 1 if waitstatus < 0 else exit_code.of_returncode(returncode)
    exception = msgspec.json.decode(details, type=Details).exception if details else None
    return Outcome(id, result, waitstatus, returncode, code or int(result != "COMPLETED"), exception)


class _PendingCalls(Generic[T]):
    """Calls by the job or the user that they wait for, each with what is needed to go on with it."""

    def __init__(self) -> None:
        self.calls: dict[int, dict[Call, T]] = {}

    def add(self, keys: Sequence[int], call: Call, value: T) -> None:
        for key in keys:
            self.calls.setdefault(key, {})[call] = value
        call.on_abandon = lambda: self.remove(keys, call)

    def remove(self, keys: Sequence[int], call: Call) -> None:
        for key in keys:
            if calls := self.calls.get(key):
                calls.pop(call, None)
                if not calls:
                    del self.calls[key]

    def among(self, keys: Sequence[int]) -> list[int]:
        return [key for key in keys if key in self.calls] if self.calls else []

    def take(self, key: int) -> list[tuple[Call, T]]:
        return list(self.calls.pop(key, {}).items())


class _PendingWait(msgspec.Struct):
    """A `Wait`. Outcomes are kept as they come, since a job may be purged before the last one ends."""

    ids: list[int]
    outcomes: dict[int, Outcome]
    missing: int


class Waiting:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._for_entries = _PendingCalls[Eventlog]()
        self._for_jobs = _PendingCalls[_PendingWait]()
        self._for_users = _PendingCalls[Ended]()
        self._awaited_ids: Counter[int] = Counter()  # How many ids each user's pending waits hold.
        self._reaping: set[int] = set()  # Reported, but not yet gone from the committed table.

    @handles
    def wake(self, message: Committed) -> None:
        for id in self._for_entries.among(message.changed):
            readers = self._for_entries.take(id)
            for call, _ in readers[MOST_READERS_AT_ONCE:]:  # They ask again, in their turn.
                call.reply({"ended": False})
            for call, request in readers[:MOST_READERS_AT_ONCE]:
                try:
                    self.eventlog(call, request)
                except Error as error:
                    call.refuse(str(error))
        if awaited := self._for_jobs.among(message.ended):
            self._collect_outcomes(awaited, set(message.succeeded))
        if self._for_users.calls and message.ended:
            for (userid,) in self._host.query(
                f"SELECT DISTINCT userid FROM {BY_IDS}", (as_json(message.ended),)
            ):
                for call, poll in self._for_users.take(userid):
                    self.ended(call, poll)

    @serves("job-list.eventlog", guests=True, reads=True)
    def eventlog(self, call: Call, request: Eventlog) -> None:
        columns = "state, substr(CAST(eventlog AS BLOB), ?)"
        state, entries = read_own(self._host, call, request.id, columns, request.offset + 1)
        if entries or state == "INACTIVE" or not request.wait:
            call.reply({"ended": state == "INACTIVE"}, entries or b"")
        else:
            self._for_entries.add([request.id], call, request)

    @serves("job-list.wait", guests=True, reads=True)
    def wait(self, call: Call, request: Wait) -> None:
        ids = list(dict.fromkeys(request.ids))
        rows = self._host.query(
            f"SELECT jobs.id, userid, state = 'INACTIVE', {_SUCCEEDED} FROM {BY_IDS}", (as_json(ids),)
        )
        if len(rows) < len(ids):
            known = {row[0] for row in rows}
            raise unknown(next(id for id in ids if id not in known))
        active, ended, succeeded = [], [], set()
        for id, userid, has_ended, has_succeeded in rows:
            if userid != call.userid:
                call.require_user(userid, f"job {f58(id)}")
            if not has_ended:
                active.append(id)
                continue
            ended.append(id)
            if has_succeeded:
                succeeded.add(id)
        outcomes = self._outcomes(ended, succeeded)
        if active:
            self._begin(call, active, _PendingWait(request.ids, outcomes, len(active)))
        else:
            call.reply([outcomes[id] for id in request.ids])

    def _begin(self, call: Call, active: list[int], pending: _PendingWait) -> None:
        most = self._host.config.limits.active_jobs + MOST_IDS
        if not call.is_owner and self._awaited_ids[call.userid] + len(pending.ids) > most:
            raise Error("you are waiting for more jobs than can be active (limits.active-jobs)")
        self._awaited_ids[call.userid] += len(pending.ids)
        self._for_jobs.add(active, call, pending)
        call.on_abandon = lambda: self._forget(call, pending)

    def _forget(self, call: Call, pending: _PendingWait) -> None:
        call.on_abandon = None
        self._awaited_ids[call.userid] -= len(pending.ids)
        if pending.missing:
            self._for_jobs.remove(pending.ids, call)

    def _outcomes(self, ended: list[int], succeeded: set[int]) -> dict[int, Outcome]:
        outcomes = {id: Outcome(id, "COMPLETED", 0, 0, 0, None) for id in ended if id in succeeded}
        if others := [id for id in ended if id not in succeeded]:
            rows = self._host.query(f"SELECT {_OUTCOME} FROM {BY_IDS}", (as_json(others),))
            outcomes |= {row[0]: _outcome(*row) for row in rows}
        return outcomes

    def _collect_outcomes(self, ended: list[int], succeeded: set[int]) -> None:
        outcomes = self._outcomes(ended, succeeded)
        for id in ended:
            for call, pending in self._for_jobs.take(id):
                if id not in outcomes:
                    self._forget(call, pending)
                    call.refuse(f"job {f58(id)} was purged as soon as it ended")
                    continue
                pending.outcomes[id] = outcomes[id]
                pending.missing -= 1
                if not pending.missing:
                    self._forget(call, pending)
                    call.reply([pending.outcomes[id] for id in pending.ids])

    @serves("job-list.ended", guests=True, reads=True)
    def ended(self, call: Call, request: Ended) -> None:
        if request.after is None:
            ((last,),) = self._host.query("SELECT max(ended) FROM job_records WHERE state = 'INACTIVE'")
            call.reply({"cursor": last or 0, "jobs": []})
            return
        rows = self._host.query(
            f"SELECT ended, userid, {_OUTCOME} FROM job_records AS jobs"
            " WHERE state = 'INACTIVE' AND ended > ? ORDER BY ended LIMIT ?",
            (request.after, PAGE_ROWS),
        )
        cursor = rows[-1][0] if rows else request.after
        jobs = [_outcome(*row[2:]) for row in rows if row[1] == call.userid]
        if jobs or len(rows) == PAGE_ROWS or not request.wait:
            call.reply({"cursor": cursor, "jobs": jobs})
        else:
            self._for_users.add([call.userid], call, Ended(cursor))

    @serves("job-list.waitable", guests=True, reads=True)
    def waitable(self, call: Call, request: After) -> None:
        rows = self._host.query(
            "SELECT job, state = 'INACTIVE', userid FROM waitable_jobs CROSS JOIN job_records ON id = job"
            " WHERE job > ? ORDER BY job LIMIT ?",
            (request.after, PAGE_ROWS),
        )
        jobs = [(id, bool(inactive)) for id, inactive, userid in rows if userid == call.userid]
        call.reply({"jobs": jobs, "cursor": rows[-1][0] if len(rows) == PAGE_ROWS else None})

    @serves("job-list.reap", guests=True)
    def reap(self, call: Call, request: Reap) -> None:
        key = f"reaped.{call.userid}"
        last = self._host.saved(key, tuple[str, list[Outcome]])
        if last is not None and last[0] == request.token:
            call.reply(last[1])
            return
        rows = self._host.query(
            f"SELECT {_OUTCOME} FROM {BY_IDS} CROSS JOIN waitable_jobs ON job = jobs.id"
            " WHERE state = 'INACTIVE' AND userid = ? LIMIT ?",
            (
                as_json([id for id in dict.fromkeys(request.ids) if id not in self._reaping]),
                call.userid,
                request.limit,
            ),
        )
        outcomes = [_outcome(*row) for row in rows]
        if ids := [outcome.id for outcome in outcomes]:
            self._reaping.update(ids)
            self._host.write("DELETE FROM waitable_jobs WHERE job = ?", [(id,) for id in ids])
            self._host.save(key, (request.token, outcomes))
            self._host.after_commit(self._reaping.difference_update, ids)
        call.reply(outcomes)
