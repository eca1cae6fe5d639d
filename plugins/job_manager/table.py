"""The active jobs. Nothing else changes a job, and this only by appending an entry (invariant I2).

`post` appends an entry and folds it in, and does nothing else. `settle` then tells the plugins, in
order, and advances each job as far as it can go. Neither calls itself, so a plugin may post from a
callback, and the failure of a chain of ten thousand dependent jobs is a loop, not a recursion.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Protocol

from fluxlite.broker.module_context import Host
from fluxlite.formats.job_map import JobMap
from fluxlite.formats.jobspec import Summary
from fluxlite.formats.text import printable
from fluxlite.messages.jobs import State
from fluxlite.plugins.job_manager.model import events, json_values
from fluxlite.plugins.job_manager.model.events import Event, fold
from fluxlite.plugins.job_manager.model.job import MOST_REQUEUES, Entry, Job
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.walks import Visit, Walk, Walks

NOTE_LIMIT_CHARS = 4096

_CLEAN = events.Clean()


class Listener(Protocol):
    """Hears of what happens to jobs. A word is an entry's name, a state, or an announced topic."""

    @property
    def listened(self) -> Container[str]: ...

    def tell(self, job: Job, word: str, event: Event | None) -> None: ...


class Stepper(Protocol):
    def advance(self, job: Job) -> None:
        """Take the job's next step, if it has one."""


class JobTable:
    listener: Listener
    stepper: Stepper

    def __init__(self, host: Host, store: JobStore) -> None:
        self._host = host
        self._store = store
        self.active: JobMap[Job] = JobMap()
        self.running: dict[int, Job] = {}  # Those that hold resources.
        self.stalled: set[int] = set()  # Those of them that have ended, and wait for a suspended plugin.
        self.in_queue: dict[str, int] = defaultdict(int)  # A Counter is twice as slow to change.
        self.of_user: dict[int, int] = defaultdict(int)
        self.candidate: Job | None = None  # The one in state NEW.
        self.time = 0.0  # That of the latest entry.
        self._news: deque[tuple[Job, str, Event | None]] = deque()
        self._unsettled: deque[Job] = deque()
        self._settling = self._settle_deferred = False
        self.walks = Walks(self.active, lambda: store.changed, self.settle)
        self._watching = self.walks.before_entries
        self.recovering = True  # No job advances yet, or one might pass a plugin that is not loaded.
        self.review: Walk | None = None  # The walk of `touch_waiting`. No grant is taken meanwhile.
        self._before_touch: dict[Visit, None] = {}
        self._after_review: dict[Callable[[], object], None] = {}

    def now(self) -> float:
        """The time of day, which never runs backwards from one entry to the next."""
        now = self._host.now()
        if now > self.time:
            self.time = now
        return self.time

    def pass_time(self, time: float) -> None:
        """Give every entry from here on a later timestamp than this."""
        self.time = max(self.time, math.nextafter(time, math.inf))

    def find(self, id: int) -> Job | None:
        """An active job, or else one that has ended."""
        return self.active.get(id) or self._store.inactive_job(id)

    def count_by_state(self) -> dict[State, int]:
        """Of the active jobs."""
        return self._store.count_by_state()

    def owns(self, job: Job) -> bool:
        """Whether entries may be posted: a plugin can keep a view of a job that is over, or was refused."""
        return self._host.open and (self.active.get(job.id) is job or job is self.candidate)

    # Entries

    def post(self, job: Job, event: Event) -> None:
        if self._watching:
            for walk in self._watching:
                walk.catch_up(job)
        timestamp = self._host.now()  # As `now` does: every job comes here ten times.
        if timestamp > self.time:
            self.time = timestamp
        else:
            timestamp = self.time
        before, name = job.state, event.name
        try:
            fold(job, event, timestamp)
        except Exception as error:
            self._store.add_eventlog(error, job)
            raise
        entries = job.unwritten or self._store.begin_entries(job, before)
        entries.append(Entry(timestamp, name, event.context()))
        listened = self.listener.listened
        if name in listened:
            self._news.append((job, name, event))
        if job.state in listened and job.state is not before:
            self._news.append((job, job.state, None))
        if self._settling:
            self._unsettled.append(job)
        else:
            self.touch(job)

    def raise_exception(
        self,
        job: Job,
        type: str,
        note: str,
        severity: int = 0,
        *,
        userid: int | None = None,
        wait_status: int | None = None,
    ) -> None:
        """Post an exception, unless this attempt has had the same: whoever asks may be repeating."""
        note = printable(note[:NOTE_LIMIT_CHARS])
        if self.walks.before_decisions:
            self.walks.catch_up(job)
            if job.fatal and type == "dependency":  # It was cancelled along with the job that it waited for.
                return
        seen = job.has_fault(type, severity, note)
        if seen and severity == 0 and userid is not None:  # A user's second cancel, meant for a later epilog.
            seen = all(hold.interrupted for hold in (job.holds or {}).values() if hold.status is None)
        if not seen and job.state != "INACTIVE":
            self.post(job, events.Exceptional(type, severity, note, userid, wait_status))

    def stop_to_requeue(
        self, job: Job, type: str, note: str, *, userid: int | None = None, preemptor: int = 0
    ) -> None:
        """End the attempt of a job that is running. The job goes on, unless it may not be requeued."""
        if job.state == "RUN":
            again = job.requeues < MOST_REQUEUES
            note = note if again else f"it has been requeued {MOST_REQUEUES} times, which is the limit"
            again = again and job.summary.may_requeue
            note = printable(note[:NOTE_LIMIT_CHARS])
            self.post(job, events.Exceptional(type, 0, note, userid, requeue=again, preemptor=preemptor))

    def memo(self, job: Job, values: dict[str, Any]) -> None:
        """Post what `json_values.memo` has checked, unless that changes nothing."""
        memo = job.memo or {}
        json_values.memo(memo | values, "a job's memos")
        if any(repr(memo.get(key)) != repr(value) for key, value in values.items()):  # 1 == True.
            self.post(job, events.Memo(values))

    def save_for_plugin(self, job: Job, data: events.PluginData) -> None:
        if repr((job.plugin_data or {}).get((data.plugin, data.key))) != repr(data.value):
            self.post(job, data)

    def update(self, job: Job, summary: Summary, event: events.JobspecUpdate) -> None:
        if job is not self.candidate:
            self.in_queue[job.summary.queue] -= 1
            self.in_queue[summary.queue] += 1
        job.summary = summary
        self.post(job, event)

    # Jobs come and go

    def propose(self, job: Job, submit: events.Submit) -> None:
        """Begin a job that may yet be refused. `admit` or `discard` must follow."""
        self.candidate = job
        self.post(job, submit)

    def admit(self, job: Job) -> None:
        """Count a job as active: one just validated, or one recovered. An entry or a touch must follow."""
        self.active[job.id], self.candidate = job, None
        self.in_queue[job.summary.queue] += 1
        self.of_user[job.userid] += 1
        if job.allocation is not None:
            self.running[job.id] = job
        self.walks.add(job.id)

    def discard(self, job: Job) -> None:
        """Leave no trace of a job that was refused."""
        self.candidate, job.holds = None, None
        self._store.changed.pop(job.id, None)
        others = [news for news in self._news if news[0] is not job]
        self._news.clear()
        self._news.extend(others)

    def begin_run(self, job: Job, alloc: events.Alloc) -> None:
        self.running[job.id] = job
        self.post(job, alloc)

    def begin_attempt(self, job: Job, kind: type[events.NextAttempt]) -> None:
        del self.running[job.id]
        self.post(job, kind(job.attempt + 1))

    def retire(self, job: Job) -> None:
        self.running.pop(job.id, None)
        self.post(job, _CLEAN)
        changed = self._store.changed
        changed[job.id] = changed.pop(job.id)  # Jobs are numbered as they end, and in this order.
        self.active.pop(job.id)
        self.in_queue[job.summary.queue] -= 1
        self.of_user[job.userid] -= 1

    # What follows from entries

    def touch(self, job: Job) -> None:
        """Have the job advanced before the turn ends."""
        unsettled = self._unsettled
        if not unsettled or unsettled[-1] is not job:
            unsettled.append(job)
        if not (self._settle_deferred or self._settling):
            self._settle_deferred = True
            self._host.defer(self._settle_at_last)

    def _settle_at_last(self) -> None:
        self._settle_deferred = False
        self.settle()

    def walk(self, visit: Visit, ids: Iterable[int] | None = None) -> None:
        """Visit every active job, or those of these ascending ids, in slices."""
        self._host.in_slices(self.walks.steps(Walk(visit, self.walks.last_id), ids))

    def touch_waiting(self, first: Visit | None = None) -> None:
        """Something has changed that decides which jobs may start. `first` is called on each job."""
        if first is not None:
            self._before_touch[first] = None
        if self.recovering:
            return
        if self.review is not None:
            self.review.stopped = True
        self.review = Walk(self._review_job, self.walks.last_id)
        self._host.in_slices(self._review_steps(self.review))

    def _review_job(self, job: Job) -> bool:
        for first in self._before_touch:
            first(job)
        self.touch(job)
        return True

    def _review_steps(self, review: Walk) -> Iterator[int]:
        yield from self.walks.steps(review)
        if not review.stopped:
            callbacks = self._after_review
            self.review, self._before_touch, self._after_review = None, {}, {}
            for callback in callbacks:
                callback()

    def after_review(self, callback: Callable[[], object]) -> None:
        self._after_review[callback] = None

    def touch_all(self) -> None:
        self.stalled.clear()
        self.touch_waiting()

    def announce(self, job: Job, topic: str) -> None:
        """Call the plugins on a topic that is no entry, once they have heard of all before it."""
        if topic in self.listener.listened:
            self._news.append((job, topic, None))

    def resume(self) -> None:
        """Recovery is over."""
        self.recovering = False
        self._host.defer(self.settle)
        self.touch_waiting()

    def settle(self) -> None:
        if self.recovering:
            return
        self._settling = True
        news, unsettled, tell, advance = self._news, self._unsettled, self.listener.tell, self.stepper.advance
        walks = self.walks.before_decisions
        try:
            while news or unsettled:
                if news:
                    job, word, event = news.popleft()
                    tell(job, word, event)
                else:
                    job = unsettled.popleft()
                    if walks:
                        self.walks.catch_up(job)
                        if news:  # Plugins hear of an entry before the job goes on.
                            unsettled.appendleft(job)
                            continue
                    advance(job)
        except Exception as error:
            self._store.add_eventlog(error, job)
            raise
        self._settling = False
