"""Removing finished jobs from the journal: on request, and by the configured limits.

A purge is what reads old history, and so what meets damage to it. It then fails alone.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from fluxlite.broker.call import Call
from fluxlite.broker.damage import Damaged
from fluxlite.broker.module import handles, serves
from fluxlite.broker.module_context import Host
from fluxlite.broker.slices import SLICE_COST
from fluxlite.broker.timers import Timer
from fluxlite.errors import Error
from fluxlite.formats import jobid
from fluxlite.messages.jobs import Committed, Purged
from fluxlite.plugins.job_manager import requests
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.store.schema import DELETE_EMPTY_SWEEP

BATCH = 500  # So that a large purge holds up no turn, and fits in the journal's reserve.
JOB_COST = 20
DELAY_S = 1.0  # A client that waits for a job has this long to read its end.

_OLDEST = "SELECT id, t_inactive FROM jobs WHERE state = 'INACTIVE' ORDER BY ended LIMIT ?"
_NEXT = """SELECT id, t_inactive, ended FROM jobs
    WHERE state = 'INACTIVE' AND ended > ? AND ended <= ? ORDER BY ended LIMIT ?"""
_SUBMISSION = "SELECT first, last FROM submissions WHERE first <= ? ORDER BY first DESC LIMIT 1"
_JOBS = "SELECT jobs.id, userid, sweep FROM json_each(?) AS ids CROSS JOIN jobs ON jobs.id = value"
_UNUSED = "BETWEEN ?1 AND ?2 AND NOT EXISTS (SELECT 1 FROM jobs WHERE id BETWEEN ?1 AND ?2)"
_KEY = "purge."


class Order(msgspec.Struct):
    """Purge these jobs, or else of those that have ended so far, the ones past either limit."""

    ids: list[int] | None
    cutoff: float | None
    keep: int | None
    last_ended: int


def _answer(call: Call, count: int, outcome: list[Error | None]) -> None:
    if failure := next(filter(None, outcome), None):
        call.refuse(str(failure))
    else:
        call.reply(count)


class Purge:
    def __init__(self, host: Host, store: JobStore) -> None:
        self._host = host
        self._store = store
        # Counting rows would make a restart take longer the more history there is.
        self._purged = self._host.saved("purged", int) or 0
        self._removing: set[int] = set()  # Written but not yet committed.
        self._timer: Timer | None = None
        self._due_at = 0.0
        self._halted = False  # The limits are not enforced, since the oldest jobs are damaged.

    def recover(self) -> None:
        for order in self._host.all_saved(Order, _KEY).values():
            self._host.in_slices(self._work_off(order, None))

    @property
    def _inactive(self) -> int:
        return self._store.last_ended - self._purged

    @serves("job-manager.purge")
    def purge(self, call: Call, request: requests.Purge) -> None:
        age_limit_s = request.age_limit_s
        cutoff = None if age_limit_s is None else self._host.now() - age_limit_s
        order = Order(request.ids, cutoff, request.num_limit, self._store.last_ended)
        self._host.in_slices(self._work_off(order, call, request.dry_run))

    def _work_off(self, order: Order, call: Call | None, dry_run: bool = False) -> Iterator[int]:
        """A purge of more than one batch is recorded, and goes on after a crash."""
        host, count, key = self._host, 0, f"{_KEY}{order.last_ended}.{order.cutoff}.{order.keep}"
        outcome: list[Error | None] = []
        recorded = call is None
        try:
            for id in order.ids if order.ids and call else ():  # All or none.
                self._check_inactive(id)
                yield JOB_COST // 2
            for ids in self._batches(order, dry_run):
                if ids and not dry_run:
                    if len(ids) == BATCH and not recorded:
                        host.save(key, order)
                        recorded = True
                    self._remove(ids, outcome.append)
                count += len(ids)
                yield JOB_COST * len(ids) if ids else SLICE_COST
                if any(outcome):
                    break
        except Error as error:
            outcome.append(error)
        if recorded:
            host.forget(key)
        if call is not None:
            host.after_commit(_answer, call, count, outcome)

    def _batches(self, order: Order, dry_run: bool) -> Iterator[list[int]]:
        """One is empty if the purge must wait."""
        named = list(dict.fromkeys(order.ids or ()))
        after = counted = 0
        while True:
            if self._store.readers and not dry_run:
                yield []
            elif order.ids is not None:
                rows = self._host.query(_JOBS, (str(named[after : after + BATCH]),))
                if ids := [id for id, _, _ in rows if id not in self._removing]:
                    yield ids
                if (after := after + BATCH) >= len(named):
                    return
            else:
                excess = 0 if order.keep is None else self._inactive - counted - order.keep
                rows = self._host.query(_NEXT, (after, order.last_ended, BATCH + len(self._removing)))
                due = self._past_limits(rows, excess, order.cutoff)[:BATCH]
                if due:
                    yield [row[0] for row in due]
                if len(due) < BATCH:
                    return
                after, counted = due[-1][2], counted + BATCH * dry_run

    def _past_limits(self, oldest: list[Any], excess: int, cutoff: float | None) -> list[Any]:
        rows = [row for row in oldest if row[0] not in self._removing]
        return [
            row for at, row in enumerate(rows) if at < excess or (cutoff is not None and row[1] <= cutoff)
        ]

    def _check_inactive(self, id: int) -> None:
        rows = self._host.query("SELECT state FROM jobs WHERE id = ?", (id,))
        if not rows:
            raise Error(f"job {jobid.f58(id)} does not exist")
        if rows[0][0] != "INACTIVE":
            raise Error(f"job {jobid.f58(id)} is active, and cannot be purged")

    def _due(self, age_limit_s: float | None, num_limit: int | None) -> list[int]:
        """A batch of the oldest jobs that are past either limit."""
        excess = 0 if num_limit is None else max(self._inactive - num_limit, 0)
        cutoff = None if age_limit_s is None else self._host.now() - age_limit_s
        count = BATCH if age_limit_s is not None else min(excess, BATCH)
        rows = self._host.query(_OLDEST, (count + len(self._removing),))
        return [row[0] for row in self._past_limits(rows, excess, cutoff)[:BATCH]]

    def _remove(self, ids: list[int], done: Callable[[Damaged | None], object]) -> None:
        host, rows = self._host, [(id,) for id in ids]
        submissions = sorted({found for row in rows for found in host.query(_SUBMISSION, row)})
        jobs = host.query(_JOBS, (str(ids),))
        if len(jobs) < len(ids):
            raise host.damaged("an index lists a finished job that is not there")
        self._removing.update(ids)
        self._purged += len(ids)
        with host.unless_damaged() as removal:
            host.write("DELETE FROM jobs WHERE id = ?", rows)
            host.write("DELETE FROM heads WHERE job = ?", rows)
            host.write(DELETE_EMPTY_SWEEP, sorted({(sweep,) for _, _, sweep in jobs if sweep}))
            host.write("DELETE FROM waitable WHERE job = ?", rows)
            host.write(f"DELETE FROM jobspecs WHERE id {_UNUSED}", submissions)
            host.write(f"DELETE FROM environments WHERE id {_UNUSED}", submissions)
            host.write(f"DELETE FROM submissions WHERE first {_UNUSED}", submissions)
            host.save("purged", self._purged)
            # The newest rows may be among these, and neither number may ever be used again.
            host.save("last-id", self._store.last_id)
            host.save("last-ended", self._store.last_ended)

        def committed() -> None:
            self._removing.difference_update(ids)
            if removal.damage:
                self._purged -= len(ids)
            else:
                host.send(Purged(ids, [userid for _, userid, _ in jobs]))
            done(removal.damage)

        host.after_commit(committed)

    # By the configured limits

    @handles
    def committed(self, message: Committed) -> None:
        if message.ended:
            self.review()

    def review(self) -> None:
        config = self._host.config.job_manager
        if self._halted:
            return
        if config.inactive_num_limit is not None and self._inactive > config.inactive_num_limit:
            self._check_in(DELAY_S)
        elif config.inactive_age_limit is not None and self._timer is None:
            try:
                for _, t_inactive in self._host.query(_OLDEST, (1,)):
                    self._check_in(max(t_inactive + config.inactive_age_limit - self._host.now(), DELAY_S))
            except Damaged as damage:
                self._halt(damage)

    def _halt(self, damage: Damaged) -> None:
        self._halted = True
        self._cancel_timer()
        self._host.log("err", f"old jobs are no longer purged, because {damage}")

    def configure(self) -> None:
        self._cancel_timer()
        self.review()

    def _check_in(self, delay_s: float) -> None:
        due = self._host.monotonic() + delay_s
        if self._timer is None or due < self._due_at:
            self._cancel_timer()
            self._timer, self._due_at = self._host.call_later(delay_s, self._enforce), due

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _enforce(self) -> None:
        config, self._timer = self._host.config.job_manager, None
        if self._store.readers:
            self._check_in(DELAY_S)
            return
        try:
            if ids := self._due(config.inactive_age_limit, config.inactive_num_limit):
                self._remove(ids, lambda damage: self._halt(damage) if damage else None)
        except Damaged as damage:
            self._halt(damage)
            return
        if len(ids) == BATCH:
            self._check_in(0)
        else:
            self._host.after_commit(self.review)
