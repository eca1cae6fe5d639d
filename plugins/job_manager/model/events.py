"""The entries of a job's eventlog: what each records, and what it does to the job.

An event's fields are its entry's context, and so are part of the stored format. Which step takes
which event is in `states`.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import msgspec

from fluxlite.formats import idset
from fluxlite.formats.rank_mask import NO_RANKS
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.messages.jobs import Fault
from fluxlite.plugins.job_manager.model.job import (
    Allocation,
    BrokenInvariant,
    Entry,
    HoldKey,
    HoldKind,
    HoldRecord,
    Job,
    Preempted,
)
from fluxlite.plugins.job_manager.model.states import FATAL, FINAL_RELEASE, STATE_OF, TRANSITIONS

BY_NAME: dict[str, type["Event"]] = {}
_ENTRY_BYTES = 80  # An entry with a small context.


class Event(msgspec.Struct, frozen=True, gc=False):
    name: ClassVar[str]
    trigger: ClassVar[str]  # What is looked up in the table of transitions.

    def apply(self, job: Job, timestamp: float) -> None:
        pass

    def context(self) -> object:
        return self if self.__struct_fields__ else None


EventType = TypeVar("EventType", bound=type[Event])


def entry(name: str) -> Callable[[EventType], EventType]:
    def register(kind: EventType) -> EventType:
        kind.name = name
        if "trigger" not in vars(kind):
            kind.trigger = name
        BY_NAME[name] = kind
        return kind

    return register


def fold(job: Job, event: Event, timestamp: float) -> None:
    """Take one entry into a job. This is all that changes one, live or in recovery."""
    try:
        step = TRANSITIONS[job.step][event.trigger]
    except KeyError:
        raise BrokenInvariant(f"job {job} cannot take {event} in step {job.step}") from None
    event.apply(job, timestamp)
    if step is not job.step:
        job.step = step
        job.state = STATE_OF[step]
        job.t_step = timestamp


# Waiting


@entry("submit")
class Submit(Event, frozen=True):
    userid: int
    urgency: int
    flags: int
    version: int = 1

    def apply(self, job: Job, timestamp: float) -> None:
        job.userid, job.urgency, job.t_submit = self.userid, self.urgency, timestamp


@entry("set-resources")
class SetResources(Event, frozen=True):
    R: ResourceSet

    def apply(self, job: Job, timestamp: float) -> None:
        job.preset = self.R


@entry("validate")
class Validate(Event, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.t_depend = timestamp


@entry("depend")
class Depend(Event, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.holds = None


@entry("set-priority")
class SetPriority(Event, frozen=True):
    """A plugin's word, which stands in for `job.priority.get` until the urgency changes."""

    priority: int

    def apply(self, job: Job, timestamp: float) -> None:
        job.pinned_priority = self.priority


@entry("priority")
class Priority(Event, frozen=True):
    priority: int

    def apply(self, job: Job, timestamp: float) -> None:
        job.priority = self.priority


@entry("urgency")
class Urgency(Event, frozen=True):
    userid: int
    urgency: int

    def apply(self, job: Job, timestamp: float) -> None:
        job.urgency, job.pinned_priority = self.urgency, None
        job.preempted = job.preempted and Preempted(job.preempted.by, None)
        job.amended_bytes += _ENTRY_BYTES


# Running


@entry("alloc")
class Alloc(Event, frozen=True, omit_defaults=True):
    grant: int
    R: ResourceSet
    reservation: str = ""  # For `audit`, which reads no jobspec.

    def apply(self, job: Job, timestamp: float) -> None:
        job.allocation = Allocation(self.grant, self.R, timestamp, timestamp, self.R.ranks)


@entry("resource-update")
class ResourceUpdate(Event, frozen=True):
    expiration: float

    def apply(self, job: Job, timestamp: float) -> None:
        allocation = job.granted
        allocation.resources = allocation.resources.timed(allocation.resources.starttime, self.expiration)


@entry("start")
class Start(Event, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.granted.t_start, job.ever_started = timestamp, True


@entry("finish")
class Finish(Event, frozen=True, omit_defaults=True):
    status: int
    cpu_time: float = 0.0
    max_rss: int = 0

    def apply(self, job: Job, timestamp: float) -> None:
        allocation = job.granted
        allocation.status, allocation.cpu_time, allocation.max_rss = self.status, self.cpu_time, self.max_rss
        allocation.finished_first = job.state == "RUN"
        job.t_cleanup = job.t_cleanup or timestamp


@entry("release")
class Release(Event, frozen=True):
    """The final one follows the call to the epilogs. Any other lets go of ranks that were lost."""

    ranks: str
    final: bool

    @property
    def trigger(self) -> str:  # type: ignore[override]
        return FINAL_RELEASE if self.final else self.name

    def apply(self, job: Job, timestamp: float) -> None:
        if not self.final:
            job.granted.lost |= idset.to_ranks(self.ranks)


@entry("partial-free")
class PartialFree(Event, frozen=True):
    """These ranks have run their epilogs, and need not wait for the slow ones."""

    ranks: str

    def apply(self, job: Job, timestamp: float) -> None:
        job.granted.held &= ~idset.to_ranks(self.ranks)


@entry("free")
class Free(Event, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.granted.held = NO_RANKS


class NextAttempt(Event, frozen=True):
    attempt: int

    def apply(self, job: Job, timestamp: float) -> None:
        job.attempt, job.allocation, job.holds, job.faults, job.t_cleanup = self.attempt, None, None, (), 0.0


@entry("retry")
class Retry(NextAttempt, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.appends = False
        super().apply(job, timestamp)


@entry("requeue")
class Requeue(NextAttempt, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.requeues += 1
        if preemptor := job.granted.preemptor:
            by, lowest = job.preempted or ((), None)
            by = by if preemptor in by else (*by, preemptor)
            job.preempted = Preempted(by, job.priority if lowest is None else min(lowest, job.priority))
        job.appends |= job.granted.status is not None
        super().apply(job, timestamp)


@entry("clean")
class Clean(Event, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        job.t_inactive = timestamp


# Holds


class HoldOpened(Event, frozen=True):
    kind: ClassVar[HoldKind]
    description: str
    plugin: str

    def apply(self, job: Job, timestamp: float) -> None:
        job.holds = job.holds or {}
        job.holds[HoldKey(self.kind, self.plugin, self.description)] = HoldRecord()


class HoldClosed(Event, frozen=True, kw_only=True, omit_defaults=True):
    kind: ClassVar[HoldKind]
    description: str
    status: int
    plugin: str
    ranks: str = ""  # Where it failed.
    note: str = ""

    def apply(self, job: Job, timestamp: float) -> None:
        assert job.holds is not None
        job.holds[HoldKey(self.kind, self.plugin, self.description)].status = self.status


@entry("dependency-add")
class DependencyAdd(HoldOpened, frozen=True):
    kind = "dependency"

    def apply(self, job: Job, timestamp: float) -> None:
        super().apply(job, timestamp)
        job.open_dependencies += 1


@entry("dependency-remove")
class DependencyRemove(HoldClosed, frozen=True):
    kind = "dependency"

    def apply(self, job: Job, timestamp: float) -> None:
        super().apply(job, timestamp)
        job.open_dependencies -= 1


@entry("prolog-start")
class PrologStart(HoldOpened, frozen=True):
    kind = "prolog"


@entry("prolog-finish")
class PrologFinish(HoldClosed, frozen=True):
    kind = "prolog"

    def apply(self, job: Job, timestamp: float) -> None:
        super().apply(job, timestamp)
        job.granted.t_ready = timestamp


@entry("epilog-start")
class EpilogStart(HoldOpened, frozen=True):
    kind = "epilog"


@entry("epilog-finish")
class EpilogFinish(HoldClosed, frozen=True):
    kind = "epilog"


OPENED = {opened.kind: opened for opened in (DependencyAdd, PrologStart, EpilogStart)}
CLOSED = {closed.kind: closed for closed in (DependencyRemove, PrologFinish, EpilogFinish)}


# At any time


@entry("exception")
class Exceptional(Event, frozen=True, omit_defaults=True):
    type: str
    severity: int
    note: str
    userid: int | None = None
    wait_status: int | None = None
    requeue: bool = False  # It ends the attempt and not the job, unless a cancel follows.
    preemptor: int = 0

    @property
    def trigger(self) -> str:  # type: ignore[override]
        return FATAL if self.severity == 0 else self.name

    def apply(self, job: Job, timestamp: float) -> None:
        job.faults += (Fault(self.type, self.severity, self.note, self.wait_status),)
        if self.severity == 0:
            if self.preemptor:
                job.granted.preemptor = self.preemptor
            if self.requeue:
                job.granted.requeue = job.faults[-1]
            elif self.type == "cancel" and job.requeue:
                job.faults = tuple(fault for fault in job.faults[:-1] if fault.severity) + job.faults[-1:]
                job.granted.requeue = None
            job.t_cleanup, job.open_dependencies = job.t_cleanup or timestamp, 0
            job.holds = {key: hold for key, hold in (job.holds or {}).items() if key.kind != "dependency"}
            for hold in job.holds.values():
                hold.interrupted |= hold.status is None


class KeyValues(Event, frozen=True):
    """An entry whose context is the user's own."""

    values: dict[str, Any]

    def apply(self, job: Job, timestamp: float) -> None:
        job.amended_bytes += _ENTRY_BYTES + len(msgspec.json.encode(self.values))

    def context(self) -> object:
        return self.values


@entry("memo")
class Memo(KeyValues, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        super().apply(job, timestamp)
        job.memo = {
            key: value for key, value in ((job.memo or {}) | self.values).items() if value is not None
        }


@entry("jobspec-update")
class JobspecUpdate(KeyValues, frozen=True):
    def apply(self, job: Job, timestamp: float) -> None:
        super().apply(job, timestamp)
        job.updates = self.over(job.updates)

    def over(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Paths overlap, so their order matters: one that is set again moves to the end."""
        return {
            path: value for path, value in (earlier or {}).items() if path not in self.values
        } | self.values


@entry("plugin-data")
class PluginData(Event, frozen=True):
    """Unlike a memo, it is out of the user's reach."""

    plugin: str
    key: str
    value: Any

    def apply(self, job: Job, timestamp: float) -> None:
        job.amended_bytes += _ENTRY_BYTES + len(self.key) + len(msgspec.json.encode(self.value))
        job.plugin_data = job.plugin_data or {}
        job.plugin_data[self.plugin, self.key] = self.value


class ModuleEntry(Event, frozen=True):
    """What a module appends. It changes nothing, so a job is recovered whether or not the module is there."""

    trigger = "memo"  # It may come wherever one of those may.
    dotted_name: str
    values: dict[str, Any]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.dotted_name

    def context(self) -> object:
        return self.values or None


# As text (RFC 18)


def _write_time(time: float) -> str:
    """`repr` takes longer over a time than all the rest of R does."""
    return msgspec.json.encode(time).decode() if time else "0.0"


def encode_resources(resources: ResourceSet) -> bytes:
    return resources.encode(_write_time)


encode = msgspec.json.Encoder(enc_hook=lambda R: msgspec.Raw(encode_resources(R))).encode_lines
_decode = msgspec.json.Decoder(Entry).decode_lines


def decode(eventlog: bytes) -> Iterator[tuple[Event, float]]:
    for stored in _decode(eventlog):
        if "." in stored.name:
            yield ModuleEntry(stored.name, stored.context or {}), stored.timestamp
            continue
        kind = BY_NAME[stored.name]
        if issubclass(kind, KeyValues):
            yield kind(stored.context), stored.timestamp
        else:
            yield msgspec.convert(stored.context or {}, kind, dec_hook=_read_resources), stored.timestamp


def _read_resources(kind: type, parsed: object) -> ResourceSet:
    return ResourceSet.from_json(parsed)
