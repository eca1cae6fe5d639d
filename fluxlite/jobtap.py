"""Site policy, as plugins for the job manager. See fluxlite-jobtap(7).

    class Limit(Plugin):
        most_gpus: int = 4

        @on("job.validate")
        def check(self, job: Job) -> None:
            if job.ngpus > self.most_gpus:
                raise Reject(f"at most {self.most_gpus} GPUs for one job")

The built-in plugins import only this module and `fluxlite.notation`, which the linter checks.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec

from fluxlite.config import Config
from fluxlite.config.banks import BankLimits
from fluxlite.config.jobs import Stage
from fluxlite.config.policy import QueueLimits, limits_of
from fluxlite.config.table import Bytes, Seconds
from fluxlite.errors import Error
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.job_map import JobMap
from fluxlite.formats.resource_set import ResourceSet
from fluxlite.formats.sorted_keys import SortedKeys
from fluxlite.messages.exec import Command, Outcome, Unit
from fluxlite.messages.jobs import Result, State
from fluxlite.messages.reservations import Reservation

__all__ = [
    "BankLimits",
    "Bytes",
    "Command",
    "Config",
    "Entry",
    "Handle",
    "Hold",
    "Instance",
    "Job",
    "JobMap",
    "Node",
    "Outcome",
    "Plugin",
    "QueueLimits",
    "Reject",
    "Request",
    "Reservation",
    "ResourceSet",
    "Seconds",
    "SortedKeys",
    "Stage",
    "Sweep",
    "SweepCounts",
    "Unit",
    "Usage",
    "limits_of",
    "on",
]

_T = TypeVar("_T")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Reject(Error):
    """Refuse a job, an update, a configuration or a request. The user reads the message.

    Raised about a job that has been accepted already, it fails that job. Raised in `job.new` about a
    job that is older than the plugin, it fails the load.
    """


def on(*topics: str, guests: bool = False) -> Callable[[_Method], _Method]:
    """Call this method on these topics, which may be globs such as "job.state.*".

    A topic "request.NAME" serves the instance's owner alone, unless `guests`.
    """
    if not topics or not all(isinstance(topic, str) for topic in topics):
        raise TypeError('@on needs a topic, as in @on("job.validate")')
    if guests and not all(topic.startswith("request.") for topic in topics):
        raise TypeError('guests=True is only for topics such as "request.status"')

    def mark(method: _Method) -> _Method:
        method.jobtap_topics = (*topics, *getattr(method, "jobtap_topics", ()))  # type: ignore[attr-defined]
        if guests:
            method.jobtap_guests = (*topics, *getattr(method, "jobtap_guests", ()))  # type: ignore[attr-defined]
        return method

    return mark


class Plugin:
    """Annotated class attributes are settings, unless they begin with `_`.

    `__init__` takes no arguments. The settings and `instance` are set before it runs.
    """

    instance: "Instance"


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """Who has sent a request. The kernel says so, and not the client."""

    userid: int
    is_owner: bool


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """A node as it was when it was listed. Memory is in bytes."""

    rank: int
    hostname: str
    properties: frozenset[str]
    up: bool  # It can take jobs: it is online and not drained.
    idle: bool  # No job or housekeeping holds any of it.
    drain_reason: str | None  # None unless it is drained.
    ncores: int
    ngpus: int
    memory: int
    free_cores: int  # These three are 0 unless it is up.
    free_gpus: int
    free_memory: int


class Usage(NamedTuple):
    """What one user's jobs in one bank have held. A share of a GPU counts as its part."""

    userid: int
    bank: str
    jobs: int  # Attempts that have ended.
    core_seconds: float
    gpu_seconds: float


class Handle(Protocol):
    """A timer or a background task. Both end when their plugin is replaced or removed."""

    def cancel(self) -> None: ...


class Instance(Protocol):
    """What a plugin can do, apart from any one job."""

    @property
    def config(self) -> Config: ...

    @property
    def owner(self) -> int:
        """The user id of the instance's owner."""

    def now(self) -> float:
        """Seconds since the epoch, by the instance's clock, which does not jump under running jobs.

        Use this, not `time.time`, and the simulator can replay the plugin.
        """

    def time_of_day(self) -> float:
        """Likewise by the leader's machine's clock, which can be set. It is for times that people name."""

    def job(self, id: int) -> "Job | None":
        """An active or a finished job. None if there never was one, or it has been purged."""

    def jobs(self) -> "list[Job]":
        """The active jobs, oldest first."""

    def each_job(self) -> "Iterator[Job]":
        """The same one by one, for `in_slices`. Those that come meanwhile are included."""

    def running_jobs(self) -> "list[Job]":
        """Those that hold resources."""

    def sweep(self, id: int) -> "Sweep | None":
        """The sweep that has this job. None if it is in none, or all of the sweep has been purged."""

    def nodes(self) -> list[Node]:
        """By rank, without those that are excluded or have never reported. It looks at every running job."""

    def memory_of(self, rank: int) -> int | None:
        """A node's memory in bytes, if that is known."""

    def pool_total(self, name: str, rank: int | None = None) -> int | None:
        """What a pool has now, or with `rank` what that node has of it. None if it is not counted so."""

    def set_pool_total(self, name: str, total: int | None) -> None:
        """Change what a configured pool has, in all or for each node, once this callback has returned.

        It may be less than is held. It lasts through restarts, until the pool's configured amount changes
        or `total` is None.
        """

    def reservations(self) -> list[Reservation]:
        """The advance reservations that have not ended, the earliest first."""

    def usage(self, since: float, until: float) -> list[Usage]:
        """What jobs that have given it back held in the hours that begin at `since` or after, and before
        `until`. It reads the journal, so ask once and then follow `job.event.free`.
        """

    def reprioritize(self, userid: int | None = None) -> None:
        """Have `job.priority.get` called again for every waiting job, or for one user's."""

    def reconsider(self, userid: int | None = None) -> None:
        """Likewise for `job.admit` and `job.avoid`."""

    def reprioritize_jobs(self, ids: Iterable[int]) -> None:
        """Like `Job.reprioritize` for each of these jobs, and quicker. For very many, use `in_slices`."""

    def drain(self, ranks: Iterable[int], reason: str) -> None:
        """Take nodes out of service. No job gets them first, even if they are freed right after."""

    def undrain(self, ranks: Iterable[int]) -> None:
        """Put nodes back in service, whoever drained them. `nodes` shows both once this callback is over."""

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> Handle: ...

    def in_slices(self, steps: Iterable[object]) -> Handle:
        """Work through a generator that yields after each job, serving everyone else in between.

        It begins once the present callback has returned. Use it for whatever touches very many jobs.
        """

    def listen(self, wanted: bool, *callbacks: Callable[..., object]) -> None:
        """Switch these methods of the plugin off or on again, so that jobs do not pay for them meanwhile.

        What happens while they are off is not told later. Their topics must only report on a job or judge it.
        """

    def start_task(self, task: Callable[..., Awaitable[object]], *args: object) -> Handle:
        """Run `task(*args)` in the background, under trio."""

    def log(self, text: str) -> None:
        """Write to the log that `fluxlite dmesg` shows."""

    def warn(self, text: str) -> None:
        """Likewise. From `conf.update`, whoever loads or checks the configuration is told too."""

    def save(self, key: str, value: object) -> None:
        """Keep a small JSON value in the journal, in the same commit as the entries that led to it."""

    def saved(self, key: str, kind: type[_T]) -> _T | None:
        """What a plugin of this name last saved, also before a reload or a restart."""

    def table(self, name: str, kind: type[_T]) -> MutableMapping[str, _T]:
        """A dict of JSON values that is kept as `save` keeps one. Only the rows that change are written.

        A value that is read is a copy, so assign it again to change it. Keys come in sorted order, and
        the table may be changed during a loop over them.
        """


class Hold(Protocol):
    """Keeps a job from its next step until it is finished.

    The job manager writes its start and finish entries. After a restart or a reload, the callback
    that opened it is called again, and `Job.hold` then returns it rather than open another.
    """

    @property
    def open(self) -> bool: ...

    @property
    def status(self) -> int | None:
        """What it was finished with. None while it is open."""

    @property
    def cancelled(self) -> bool:
        """The job has had a fatal exception, and this hold is to end."""

    def finish(self, status: int = 0, note: str = "", ranks: Iterable[int] = ()) -> None:
        """Let the job go on. A dependency or a prolog whose status is not 0 fails the job.

        `note` and `ranks` say what failed and where. Finishing twice is harmless.
        """

    def run(
        self,
        unit: Unit,
        done: Callable[[Mapping[int, Outcome]], object],
        ranks: Iterable[int] | None = None,
        *,
        last: bool = False,
    ) -> None:
        """Run one unit for a prolog or an epilog, on `ranks` or else on all the job's nodes.

        It runs once on each, through any crash. Then `done` gets the failures, by rank, and should
        finish the hold. A prolog that fails is soon stopped on its other nodes. Being stopped is no
        failure, and nor is being lost: such a node runs an epilog when it returns. If the plugin
        has nothing to run after this unit, say `last`, and nodes that are done need not wait for
        one that is slow.
        """


class Job(Protocol):
    """A read-only view of a job as it is now. It may be kept, and stays current."""

    @property
    def id(self) -> int: ...

    @property
    def f58(self) -> str:
        """The id as users see it."""

    @property
    def name(self) -> str: ...

    @property
    def userid(self) -> int: ...

    @property
    def queue(self) -> str:
        """'' where there are no named queues."""

    @property
    def bank(self) -> str:
        """The value of --bank, or ''."""

    @property
    def state(self) -> State: ...

    @property
    def urgency(self) -> int: ...

    @property
    def priority(self) -> int: ...

    @property
    def attempt(self) -> int:
        """From 1. A retry or a requeue is the next."""

    @property
    def requeues(self) -> int:
        """How many of its attempts were preempted or requeued."""

    @property
    def preemptible_after(self) -> float | None:
        """How long it runs before it may be preempted, by its own word or its queue's. None for never."""

    @property
    def reservation(self) -> str:
        """The one that it asks to run in, or ''."""

    @property
    def t_submit(self) -> float: ...

    @property
    def duration(self) -> float:
        """The time limit in seconds, or 0 for none."""

    @property
    def cwd(self) -> str: ...

    @property
    def nnodes(self) -> int:
        """These three are as asked for, then as allocated. This one is 0 if any number will do.

        In `job.validate` they are always as asked for.
        """

    @property
    def ncores(self) -> int: ...

    @property
    def ngpus(self) -> int:
        """A GPU of which it has a share counts as one."""

    @property
    def gpu_share(self) -> float:
        """The part of a GPU that each slot asks for, or 0 for whole GPUs or none."""

    @property
    def pools(self) -> dict[str, int]:
        """What it asks for with --uses."""

    @property
    def memory(self) -> int:
        """Bytes over all nodes, or 0 if it asks for none."""

    @property
    def sweep(self) -> "Sweep | None": ...

    @property
    def index(self) -> int | None:
        """That of its point, if it is in a sweep."""

    @property
    def notify(self) -> str:
        """When its user wants to be told of its end: "end", "fail" or "never", or '' if it does not say."""

    @property
    def bypass(self) -> bool:
        """Whether the jobspec asks to bypass the scheduler."""

    @property
    def jobspec(self) -> dict[str, Any]:
        """A copy, made anew each time. To change the job, call `update_jobspec`."""

    @property
    def R(self) -> ResourceSet | None:
        """What this attempt was given, with its start time. None until `alloc`."""

    @property
    def held(self) -> ResourceSet | None:
        """The part of `R` that it has not given back. None after `free`."""

    @property
    def ranks(self) -> list[int]:
        """Those of `R`."""

    @property
    def started(self) -> bool:
        """Whether this attempt's tasks have started."""

    @property
    def ever_started(self) -> bool:
        """Whether those of any attempt have."""

    @property
    def result(self) -> Result | None:
        """None until CLEANUP."""

    @property
    def exception(self) -> str | None:
        """The type of the fatal exception that ended this attempt. None if its tasks finished first."""

    @property
    def wait_status(self) -> int | None:
        """That of this attempt's worst task, as from wait(2). None until they finish, or if none ran."""

    def eventlog(self) -> list[Entry]:
        """Its entries so far, read anew each time."""

    def hold(
        self,
        kind: Literal["dependency", "prolog", "epilog"],
        name: str,
        *,
        cancel_on_exception: bool | None = None,
    ) -> Hold:
        """Open a hold, or return the one of that name, open or not, that this attempt has had.

        A fatal exception cancels a dependency, and by default a prolog but not an epilog. If the
        job has failed already, and the time for such a hold is past, the one returned is closed.
        """

    def raise_exception(self, type: str, note: str = "", severity: int = 0) -> None:
        """Severity 0 ends the job. Up to 7, the others are only recorded."""

    def requeue(self, note: str = "") -> None:
        """Do what `fluxlite job requeue` does. A job that is not running is left alone."""

    def memo(self, **values: object) -> None:
        """Annotate the job with JSON values. None removes a key."""

    def save(self, key: str, value: object) -> None:
        """Keep a JSON value in the job's eventlog, which only this plugin can change. None removes it."""

    def saved(self, key: str, kind: type[_T]) -> _T | None:
        """What a plugin of this name last saved on the job, in any attempt."""

    def set_priority(self, priority: int) -> None:
        """Fix a waiting job's priority, from 0 (held) to 2**32 - 1, until its urgency is changed."""

    def reprioritize(self) -> None:
        """Have a waiting job's priority worked out again."""

    def reconsider(self) -> None:
        """Have `job.admit` and `job.avoid` called again for a waiting job, whose answer may have changed."""

    def set_urgency(self, urgency: int) -> None:
        """Do what `fluxlite job urgency` does to a waiting job, as the instance's owner."""

    def update_jobspec(self, changes: Mapping[str, object]) -> None:
        """Set values at paths such as "attributes.system.duration", until the job's tasks start.

        Its resources, constraints and queue can change only until it is placed. After `job.create`, the
        changed job is checked as a new one is, and if it is refused this raises `Reject` and changes nothing.
        """

    def set_resources(self, resources: ResourceSet) -> None:
        """Run the job there without asking the scheduler. Only during `job.create`."""


class SweepCounts(NamedTuple):
    """How many points a sweep has, and how many are in each state, going by their latest jobs."""

    points: int
    pending: int
    running: int
    completed: int
    failed: int
    canceled: int
    timeout: int
    unsuccessful_runs: int  # Those that ran, and did not complete.
    excepted_runs: int  # Those of them that an exception ended.


class Sweep(Protocol):
    """A read-only view of the jobs of one command. It may be kept, and stays current.

    A sweep that has ended becomes active again if some of its points are resubmitted.
    """

    @property
    def id(self) -> int:
        """That of its first job, whose name it has too."""

    @property
    def f58(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def userid(self) -> int: ...

    @property
    def counts(self) -> SweepCounts: ...

    @property
    def started(self) -> bool:
        """Every point has its resources or has ended, and no more are being submitted."""

    @property
    def ended(self) -> bool: ...

    @property
    def cut_short(self) -> bool:
        """Some of its points were refused, or their submitter died first."""

    @property
    def ok(self) -> bool:
        """It has ended, it was not cut short, and every point completed."""

    def job_at(self, index: int) -> Job | None:
        """The latest job of a point. It is found once its submission has been answered."""
