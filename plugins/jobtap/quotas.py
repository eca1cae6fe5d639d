"""Limits on what a set of jobs holds at once, for user-limits and banks.

Only what a job holds counts, from `alloc` to `free`, so a job that is held or waits for another
keeps no place from one that could run. The last word is given on the scheduler's grant, which is
when an exclusive job's size is known. Jobs that do not fit are also kept from the scheduler, so
that it neither holds nodes for them nor queues other jobs behind them.

Waiting jobs that need the same of the same quotas fit or do not fit together, so a quota deals with
them as one `Kind`. A job then costs the same however many wait, and whichever quota is the full one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from fluxlite.jobtap import Instance, Job, JobMap, Reject, ResourceSet, SortedKeys
from fluxlite.plugins.jobtap.sized_queue import SizedQueue
from fluxlite.plugins.jobtap.sorted_keys import ID_BITS, ID_MASK, start_order

Need = tuple[int, int, int, int, int]
JOBS, CORES, GPUS, CORE_SECONDS, GPU_SECONDS = range(5)  # Its parts.

NOUNS = ("running jobs", "cores", "GPUs")
PATIENCE_S = 1.0
EARLY_S = 0.01  # Waits that end within this are ended together.
MOST_AT_ONCE = 4096  # Jobs let go: by one quota when it gets room, and by all together in a wait's time.
LEAST_SHARE = 16  # Of those, for one quota.
GROWTH = 4  # Of the jobs let go, from one wait to the next.
NO_LIMIT = 1 << 62
LONGEST_S = 1e9  # Of a time limit, as it is counted.

_KIND_BITS = 48  # A kept job's key ends in its kind's number, so that one entry of a dict gives both.
_KIND_MASK = (1 << _KIND_BITS) - 1


def seconds_needed(rate: float, seconds: float) -> int:
    """A job with no time limit needs only that something is left."""
    return (math.ceil(rate * seconds - 1e-3) or 1) if rate else 0


class Limit:
    """A quota's bound on one part of a need."""

    def __init__(self, quota: "Quota", part: int, most: int) -> None:
        self.quota, self.part, self.most = quota, part, most
        self.used = 0
        self.largest = 0  # No job that the scheduler has needs more.
        self.promised = 0  # To jobs that were let go because there was room for them.


class Quota:
    """`holder` is whose it is, as in "user" or "bank physics". It bounds one or two parts besides JOBS."""

    def __init__(self, holder: str, limits: Mapping[int, int]) -> None:
        self.holder = holder
        self.limits = [Limit(self, part, most) for part, most in limits.items()]
        self._sizes = [limit for limit in self.limits if limit.part != JOBS and limit.most < NO_LIMIT]
        self.offered: dict[Kind, None] = {}  # Those that the scheduler has jobs of.
        self.kept = SizedQueue(self._sizes[0].most if self._sizes else 0)  # The first job of each kind.
        self.promised: dict[int, Need] = {}

    def held(self, job: Job, resources: ResourceSet, amount: int) -> int:
        """How much counts against it, of the amount that a job has held for a while."""
        return amount

    def refusal(self, limit: Limit, amount: int) -> str:
        wanted = "any job" if limit.part == JOBS else f"{amount} {NOUNS[limit.part]}"
        whose = "this user" if self.holder == "user" else self.holder
        return f"{wanted} exceeds {whose}'s limit of {limit.most} {NOUNS[limit.part]}"

    def shortage(self, limit: Limit, amount: int) -> str:
        noun, more = NOUNS[limit.part], "" if limit.part == JOBS else f", and it needs {amount} more"
        return f"Its {self.holder}'s limit on {noun} is {limit.most}, with {limit.used} in use{more}."

    def size(self, need: Need) -> list[int]:
        return [*[need[limit.part] for limit in self._sizes], 0, 0][:2]

    def next_to_offer(self, rounds: int) -> int | None:
        """The first kept job that fits, unless those promised would fill the room `rounds` times over."""
        sizes = []
        for limit in self.limits:
            room = limit.most - limit.used
            room *= limit.promised < room * rounds
            if limit in self._sizes:
                sizes.append(room)
            elif not room:
                return None
        sizes += 0, 0
        return self.kept.first(sizes[0], sizes[1])

    def promise(self, id: int, need: Need) -> None:
        self.promised[id] = need
        for limit in self.limits:
            limit.promised += need[limit.part]

    def end_promise(self, id: int) -> None:
        if need := self.promised.pop(id, None):
            for limit in self.limits:
                limit.promised -= need[limit.part]

    def end_promises(self) -> None:
        self.promised.clear()
        for limit in self.limits:
            limit.promised = 0


class Scope:
    """The quotas that some jobs are under, such as one user's in one bank."""

    def __init__(self, quotas: Sequence[Quota]) -> None:
        self.quotas = quotas
        self.limits = [limit for quota in quotas for limit in quota.limits]
        self.kinds: dict[Need, Kind] = {}
        self._counts_time = any(limit.part >= CORE_SECONDS for limit in self.limits)

    def need(self, job: Job, resources: ResourceSet | None) -> Need:
        """By what the job asks for, or else by what it is granted or still holds."""
        size = resources or job
        cores, gpus = size.ncores, size.ngpus
        if not self._counts_time:
            return 1, cores, gpus, 0, 0
        seconds = min(job.duration, LONGEST_S)
        if not gpus:
            return 1, cores, 0, seconds_needed(cores, seconds), 0
        gpu_amount = gpus * (job.gpu_share or 1) if resources is None else resources.gpu_amount
        return 1, cores, gpus, seconds_needed(cores, seconds), seconds_needed(gpu_amount, seconds)

    def lacks(self, need: Need) -> Limit | None:
        """The first limit that it would pass, if any."""
        for limit in self.limits:
            if limit.used + (amount := need[limit.part]) > limit.most and amount:
                return limit
        return None

    def require_possible(self, need: Need) -> None:
        for limit in self.limits:
            if need[limit.part] > limit.most:
                raise Reject(limit.quota.refusal(limit, need[limit.part]))


class Kind:
    """The waiting jobs of one scope that have one need."""

    __slots__ = ("count", "first", "keeper", "kept", "need", "number", "offered", "scope")

    def __init__(self, scope: Scope, need: Need, number: int) -> None:
        self.scope, self.need, self.number = scope, need, number
        self.count = 0
        self.offered: JobMap[None] = JobMap()
        self.kept = SortedKeys()
        self.keeper: Quota | None = None  # The one that last lacked room, which knows it by its first job.
        self.first = 0


class Wait(NamedTuple):
    """If a quota is still not full by then, it lets go enough jobs to fill it so many times over."""

    until: float
    rounds: int


class Quotas:
    """Holds each job to all the quotas that it is under."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._holding: dict[int, list[int]] = {}  # Of each limit of its scope.
        self._kept: JobMap[int] = JobMap()  # The keys of the jobs that are kept from the scheduler,
        # and the kinds of the other waiting jobs: by number, which the garbage collector passes over.
        self._let_go: JobMap[int] = JobMap()
        self._kinds: dict[int, Kind] = {}
        self._numbers = count(1)
        self._promised_by: dict[int, Quota] = {}
        self._unfilled: dict[Quota, Wait] = {}  # Those that keep jobs which fit, the first due first.
        self._has_timer = False

    # Jobs that wait

    def admit(self, job: Job, resources: ResourceSet | None, scope: Scope) -> bool:
        """The answer to `job.admit`."""
        id = job.id
        kind = self._kind_of(id)
        if resources is not None:
            if (limit := scope.lacks(need := scope.need(job, resources))) is None:
                return True
            scope.require_possible(need)
            if kind is None or kind.need != need:  # What its grant came to is its size from now on.
                self.forget(id)
                kind = self._join(id, scope, need)
        else:
            if kind is None:
                kind = self._join(id, scope, scope.need(job, None))
            elif id in kind.offered:
                return True
            if (limit := scope.lacks(kind.need)) is None:
                self._list_as_offered(id, kind)
                return True
        self._keep(id, job.priority, kind, limit.quota)
        return False

    def lacking(self, id: int) -> Quota | None:
        """The quota that has no room for a waiting job, if any."""
        kind = self._kind_of(id)
        limit = kind and kind.scope.lacks(kind.need)
        return limit.quota if limit else None

    @property
    def keeps_jobs(self) -> bool:
        return bool(self._kept)

    def reorder(self, id: int, job: Job) -> None:
        """Its priority has changed. `admit` would say so too, but later."""
        if (kind := self._kind_of_kept(id)) and kind.keeper:
            self._keep(id, job.priority, kind, kind.keeper)

    def forget(self, id: int) -> None:
        """The job no longer waits, or has been changed."""
        if (kind := self._kind_of(id)) is None:
            return
        self._unlist(id, kind)
        del self._let_go[id]
        kind.count -= 1
        if not kind.count:
            del kind.scope.kinds[kind.need], self._kinds[kind.number]
        if id in self._promised_by:
            self._end_promise(id)

    def _kind_of(self, id: int) -> Kind | None:
        key = self._let_go.get(id) or self._kept.get(id)
        return None if key is None else self._kinds[key & _KIND_MASK]

    def _kind_of_kept(self, id: int) -> Kind | None:
        key = self._kept.get(id)
        return None if key is None else self._kinds[key & _KIND_MASK]

    def _join(self, id: int, scope: Scope, need: Need) -> Kind:
        if (kind := scope.kinds.get(need)) is None:
            kind = Kind(scope, need, next(self._numbers))
            scope.kinds[need] = self._kinds[kind.number] = kind
        self._let_go[id] = kind.number
        kind.count += 1
        return kind

    def _list_as_offered(self, id: int, kind: Kind) -> None:
        if kind.keeper is not None:
            self._unlist(id, kind)
        if not kind.offered:
            for limit in kind.scope.limits:
                limit.quota.offered[kind] = None
                limit.largest = max(limit.largest, kind.need[limit.part])
        kind.offered[id] = None

    def _keep(self, id: int, priority: int, kind: Kind, quota: Quota) -> None:
        first, before = kind.kept.first, self._kept.get(id)
        if before != (key := (start_order(id, priority) << _KIND_BITS) + kind.number):
            if before is None:
                self._unlist(id, kind)
                del self._let_go[id]
            else:
                kind.kept.remove(before)
            self._kept[id] = key
            kind.kept.add(key)
        if quota is not kind.keeper or first != kind.kept.first:
            self._file(kind, quota)
        if id in self._promised_by:
            self._end_promise(id)

    def _unlist(self, id: int, kind: Kind) -> None:
        """Have the job be neither offered nor kept."""
        if id in kind.offered:
            del kind.offered[id]
            if not kind.offered:
                for quota in kind.scope.quotas:
                    del quota.offered[kind]
        elif (key := self._kept.pop(id, None)) is not None:
            self._let_go[id] = kind.number
            kind.kept.remove(key)
            if kind.keeper and kind.first == id:
                self._file(kind, kind.keeper)

    def _file(self, kind: Kind, quota: Quota) -> None:
        """Have a kind's kept jobs wait for room in this quota."""
        if kind.keeper is not None:
            kind.keeper.kept.remove(kind.first)
        if kind.kept.first is None:
            kind.keeper = None
        else:
            order = kind.kept.first >> _KIND_BITS
            kind.keeper, kind.first = quota, order & ID_MASK
            quota.kept.add(kind.first, -(order >> ID_BITS), *quota.size(kind.need))

    def _end_promise(self, id: int) -> None:
        if (quota := self._promised_by.pop(id, None)) is not None and id in quota.promised:
            quota.end_promise(id)
            self._offer(quota)

    def why(self, job: Job) -> str | None:
        if (kind := self._kind_of_kept(job.id)) is None or kind.keeper is None:
            return None
        if (limit := kind.scope.lacks(kind.need)) is None:
            whose = f"{kind.keeper.holder}'s"
            return f"It waits behind its {whose} other jobs, for room under the {whose} limits."
        return limit.quota.shortage(limit, kind.need[limit.part])

    # Jobs that hold resources

    def start(self, job: Job, given: ResourceSet, scope: Scope) -> None:
        id, need, is_tight = job.id, scope.need(job, given), False
        if id in self._holding:  # It was counted when the plugin was loaded.
            self.release(id, scope)
        self._holding[id] = amounts = []
        for limit in scope.limits:
            amounts.append(amount := need[limit.part])
            limit.used += amount
            if limit.used + limit.largest > limit.most:
                is_tight = True
        self.forget(id)
        if is_tight:
            for quota in scope.quotas:
                self._take_back(quota)

    def release(self, id: int, scope: Scope) -> None:
        """It holds nothing any more. `offer` must follow."""
        for limit, amount in zip(scope.limits, self._holding.pop(id, ()), strict=False):
            limit.used -= amount

    def count(self, job: Job, held: ResourceSet, scope: Scope) -> None:
        """It has held this for a while, and may have held more."""
        self.release(job.id, scope)
        need = scope.need(job, held)
        amounts = [limit.quota.held(job, held, need[limit.part]) for limit in scope.limits]
        self._holding[job.id] = amounts
        for limit, amount in zip(scope.limits, amounts, strict=True):
            limit.used += amount
        for quota in scope.quotas:
            self._take_back(quota)
        self.offer(scope.quotas)

    # What the scheduler has

    def _take_back(self, quota: Quota) -> None:
        """Keep from the scheduler the jobs that no longer fit."""
        for limit in quota.limits:
            if limit.largest and limit.used + limit.largest > limit.most:
                limit.largest, room = 0, max(limit.most - limit.used, 0)
                if self._unfilled.pop(quota, None):  # Those that were let go were enough.
                    self._wait(quota, GROWTH)
                taken = []
                for kind in list(quota.offered):
                    if (amount := kind.need[limit.part]) <= room:
                        limit.largest = max(limit.largest, amount)
                        continue
                    taken.append(kind.offered)
                    kind.offered = JobMap()
                    for each in kind.scope.quotas:
                        del each.offered[kind]
                if taken:
                    self._instance.in_slices(self._reconsider(taken))

    def _reconsider(self, taken: list[JobMap[None]]) -> Iterator[None]:
        for ids in taken:
            for id in ids:
                if id in self._let_go:
                    self._job(id).reconsider()
                    self._end_promise(id)
                yield

    def offer(self, quotas: Sequence[Quota]) -> None:
        """They may have room now."""
        for quota in quotas:
            if quota.kept:
                self._offer(quota)

    def _offer(self, quota: Quota) -> None:
        """Let the scheduler have the first kept jobs, as many as there is room for.

        To offer all, and take them back at the next start, would be slow in a long queue. But these
        few may be unable to start, being held or on nodes that are down, so more follow if room is left.
        """
        for _ in range(MOST_AT_ONCE):
            if not self._offer_next(quota, 1):
                break
        self._wait(quota, GROWTH)

    def _offer_next(self, quota: Quota, rounds: int) -> bool:
        """False if none fits, or if those promised would fill the room `rounds` times over."""
        if (id := quota.next_to_offer(rounds)) is None:
            return False
        kind = self._kinds[self._kept[id] & _KIND_MASK]
        if (limit := kind.scope.lacks(kind.need)) is not None:
            self._file(kind, limit.quota)
        else:
            self._unlist(id, kind)
            quota.promise(id, kind.need)
            self._promised_by[id] = quota
            self._job(id).reconsider()
        return True

    def _wait(self, quota: Quota, rounds: int) -> None:
        if quota not in self._unfilled and quota.next_to_offer(NO_LIMIT) is not None:
            self._unfilled[quota] = Wait(self._instance.now() + PATIENCE_S, rounds)
            self._set_timer()

    def _set_timer(self) -> None:
        if self._unfilled and not self._has_timer:
            self._has_timer = True
            delay_s = next(iter(self._unfilled.values())).until - self._instance.now()
            self._instance.call_later(delay_s, self._instance.in_slices, self._offer_more())

    def _offer_more(self) -> Iterator[None]:
        """On a full machine many quotas have room left, so they share one bound."""
        unfilled, time = self._unfilled, self._instance.now() + EARLY_S
        share = max(MOST_AT_ONCE // max(len(unfilled), 1), LEAST_SHARE)
        for quota, wait in list(takewhile(lambda each: each[1].until <= time, unfilled.items())):
            if unfilled.get(quota) is wait:
                quota.end_promises()
            for _ in range(share):
                if unfilled.get(quota) is not wait or not self._offer_next(quota, wait.rounds):
                    break
                yield
            if unfilled.get(quota) is wait:  # Or it has been filled since the last slice.
                del unfilled[quota]
                self._wait(quota, min(wait.rounds * GROWTH, MOST_AT_ONCE))
            yield
        self._has_timer = False
        self._set_timer()

    def _job(self, id: int) -> Job:
        job = self._instance.job(id)
        assert job is not None
        return job
