"""A scheduler's side of the protocol in `fluxlite.messages.sched`.

Messages only change the records here. Decisions are made in one deferred pass after them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fluxlite.broker.alarm import Alarm
from fluxlite.broker.module import Module, handles
from fluxlite.broker.module_context import Host
from fluxlite.broker.slices import SLICE_COST
from fluxlite.config import Config
from fluxlite.formats.job_map import JobMap
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import ALL_RANKS, NO_RANKS, Ranks, ranks_below
from fluxlite.formats.resource_set import GpuShare, Group, ResourceSet
from fluxlite.messages.broker import ModuleLoaded, ModuleRemoved
from fluxlite.messages.reservations import GetReservations, ReservationsChanged
from fluxlite.messages.resource import (
    Availability,
    Cluster,
    GetAvailability,
    GetCluster,
    GetPools,
    Pool,
    ResourcesChanged,
)
from fluxlite.messages.sched import (
    NO_TERMS,
    Alloc,
    Deny,
    Feasible,
    Free,
    Grant,
    Holding,
    Holdings,
    NextGrant,
    Preemptible,
    Reestimate,
    SchedulerReady,
    Withdraw,
)
from fluxlite.plugins.sched_common import pools
from fluxlite.plugins.sched_common.backlog import Backlog
from fluxlite.plugins.sched_common.catalog import CACHED_SHAPES, Catalog
from fluxlite.plugins.sched_common.gpus import suitable
from fluxlite.plugins.sched_common.graph import Graph
from fluxlite.plugins.sched_common.nodes import inventory, slots_on
from fluxlite.plugins.sched_common.reserved import Reserved

if TYPE_CHECKING:
    from fluxlite.plugins.sched_common.preemption import Preemption

JOB_MANAGER = "job-manager"
JOBS_AT_ONCE = 4000  # That one turn sets aside, puts back or checks again (invariant I8).


class Scheduler(Module, ABC):
    """Keeps the waiting jobs and the holdings. A subclass decides which job starts, and where."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.backlog = Backlog()
        self.set_aside: JobMap[Alloc] = JobMap()  # Until a node returns, a pool grows or a reservation ends.
        self.reserved_out = Backlog()  # Those of them that only reservations keep from starting.
        self.holdings: dict[int, Holding] = {}
        unknown = Cluster(host.place.hosts, (), {}, {}, unknown=ranks_below(len(host.place.hosts)))
        self.catalog = Catalog(unknown, {})
        self.nodes: list[Group] = []  # What the nodes have now, whether or not they are up.
        self.up = NO_RANKS
        self.out_of_sync = NO_RANKS  # Ranks that `recount` finds unusable, whatever the resource module says.
        self.pools: dict[str, Pool] = {}  # Changed in place, so that a new total needs no recount.
        self.tells_gpus_apart = False  # Whether any job has wanted a share, or some kind of GPU.
        self.could_start = _could_start_on(self.catalog, self.nodes, NO_RANKS, self.pools)
        self.reserved = Reserved(host.ask(GetReservations()) or ())
        self.preemption: Preemption | None = None  # Until some job allows it.
        self.is_restricted = bool(self.reserved)  # Unless so, `open_to` would keep no job off any node.
        self._reservation_near = Alarm(host, self._look_again)
        self._reviewed = self.catalog  # All that wait were feasible by this one, but for those to recheck.
        self._to_recheck: list[int] = []
        self._kinds_aside: set[tuple[Shape, str]] = set()  # The shapes and queues that may be there.
        self._looks_left = JOBS_AT_ONCE
        self._restoring = 0  # While jobs are being put back, one that should go first may be missing.
        self._deciding = False
        self._may_preempt = False  # Whether any job has allowed it.
        self._stale = True  # The resource module or the configuration may have news.
        self._counted: Cluster | None = None  # What `recount` last saw. None if it is needed regardless.
        self._next_grant: int | None = None  # None while there is no job manager.

    # What a subclass provides

    @abstractmethod
    def schedule(self) -> None:
        """Grant what can start now, taking the jobs from `next_request`.

        A scheduler that preempts has `preemption` consider each job for which there is no room.
        """

    @abstractmethod
    def recount(self) -> None:
        """Work out what is free from `nodes` and `holdings`, which may both be new."""

    @abstractmethod
    def amend(self, old: Holding, new: Holding | None) -> None:
        """A holding has lost ranks, has another expiration, or is gone."""

    def reconsider(self, job: int | None = None, request: Alloc | None = None) -> None:
        """Put back any jobs kept out of the backlog between passes, if this job's change affects them.

        With no job, anything may have changed.
        """

    def is_exclusive(self, request: Alloc) -> bool:
        return request.shape.exclusive

    @abstractmethod
    def start_on(self, request: Alloc, ranks: Ranks) -> bool:
        """Grant it ahead of every job in the queue, if it fits now on some of these ranks."""

    # What a subclass uses

    def next_request(self, closed: Container[str]) -> Alloc | None:
        """Take out the next job of the other lines that would start if the nodes were idle."""
        while request := self.backlog.pop(closed):
            if self.could_start(request.shape, request.queue):
                if not (self.reserved and self.is_reserved_out(request)):
                    return request
                self.reserved_out.add(request)
            self.set_aside[request.job] = request
            self._kinds_aside.add((request.shape, request.queue))
            self._looks_left -= 1
            if not self._looks_left:
                self.host.in_slices(self._look_on())
            if self._looks_left <= 0:
                break
        return None

    def _look_on(self) -> Iterator[int]:
        yield SLICE_COST
        self._looks_left = JOBS_AT_ONCE
        self.decide_soon()

    def is_reserved_out(self, request: Alloc) -> bool:
        """Whether reservations leave a job too few nodes. If not, an alarm is set for when they might."""
        now = self.host.now()
        taken = self.reserved.ranks(request, now)
        if taken and not self.could_start(request.shape, request.queue, ~taken):
            return True
        self._reservation_near.ring_by(self.reserved.next_in_the_way(request, now))
        return False

    def has_room_within(self, request: Alloc, span_s: float) -> bool:
        """Whether reservations will leave a job enough nodes that soon. If not, an alarm is set."""
        for end in sorted({each.end for each in self.reserved}):
            if end - span_s > self.host.now():
                self._reservation_near.ring_by(end - span_s)
                break
            if self.could_start(request.shape, request.queue, ~self.reserved.ranks(request, end)):
                return True
        return False

    def unreserved(self, request: Alloc, delay_s: float = 0.0) -> Ranks:
        """The ranks that a job may use, and on which it would end before any reservation."""
        eligible = self.up & self.catalog.eligible(request.shape.constraint, request.queue)
        return eligible & ~self.reserved.ranks(request, self.host.now(), delay_s)

    def open_to(self, request: Alloc) -> Ranks:
        """All but the ranks that are reserved, or kept for a job that has preempted others."""
        unclaimed = self.preemption.unclaimed(request) if self.preemption else ALL_RANKS
        return unclaimed & ~self.reserved.ranks(request, self.host.now())

    def new_graph(self, holdings: Iterable[Holding]) -> Graph:
        held = [holding.resources for holding in holdings]
        return Graph(self.catalog.cluster, self.nodes, held, self.pools, self.tells_gpus_apart)

    def grant(
        self, request: Alloc, groups: tuple[Group, ...], now: float, gpu_shares: tuple[GpuShare, ...] = ()
    ) -> Holding:
        """The caller has seen that there is room in the job's pools, whose units are added here."""
        assert self._next_grant is not None
        cluster = self.catalog.cluster
        ranks = groups[0].ranks if len(groups) == 1 else sum([group.ranks for group in groups], NO_RANKS)
        properties = cluster.properties and {
            name: having & ranks for name, having in cluster.properties.items() if having & ranks
        }
        expiration = min(now + request.duration, request.terms.ends_by) if request.duration else 0.0
        units = pools.PoolUsage(self.pools).units(request.shape, ranks) if request.shape.pools else ()
        nodelist = cluster.hosts.encode(ranks)
        resources = ResourceSet(groups, nodelist, properties, now, expiration, units, gpu_shares)
        holding = Holding(self._next_grant, request.job, resources, request.queue)
        self._next_grant += 1
        if (terms := request.terms) is not NO_TERMS and terms.preemptible_after is not None:
            holding.priority, holding.preemptible_at = request.priority, now + terms.preemptible_after
        self.holdings[holding.grant] = holding
        if self.preemption:
            self.preemption.granted(holding)
        self.host.send(Grant(holding.grant, request, resources))
        return holding

    def waiting(self, job: int) -> Alloc | None:
        claim = self.preemption.claims.get(job) if self.preemption else None
        return claim.request if claim else self.backlog.requests.get(job) or self.set_aside.get(job)

    def decide_soon(self) -> None:
        if not self._deciding:
            self._deciding = True
            self.host.defer(self._decide)

    def recount_soon(self) -> None:
        self._counted = None
        self._refresh_soon()

    # The pass

    def _decide(self) -> None:
        self._deciding = False
        if self._next_grant is None:
            return
        if self._stale:
            self._refresh()
        if self._to_recheck:
            jobs, self._to_recheck = self._to_recheck, []
            self._in_batches(self._deny, jobs)
        if self._restoring:
            return
        if self._may_preempt:
            self._schedule_and_preempt()
        else:
            self.schedule()

    def _schedule_and_preempt(self) -> None:
        if self.preemption is None:
            from fluxlite.plugins.sched_common.preemption import Preemption

            self.preemption = Preemption(self)
        self.is_restricted = True
        self.preemption.before_pass()
        self.is_restricted = bool(self.reserved or self.preemption.claims)
        self.schedule()
        self.is_restricted |= bool(self.preemption.claims)

    def _look_again(self) -> None:
        self.reconsider()
        self.decide_soon()

    def _refresh(self) -> None:
        self.reconsider()
        self._refresh_catalog()
        self._stale = False
        availability = self.host.ask(GetAvailability()) or Availability(NO_RANKS, {})
        nodes = inventory(self.catalog.cluster.kinds, availability.missing_gpus)
        if self._counted is not self.catalog.cluster or nodes != self.nodes:
            self._counted, self.nodes = self.catalog.cluster, nodes
            self.recount()
            if self.preemption:
                self.preemption.recount()
        elif self.preemption:
            self.preemption.reconsider()
        self.up = availability.up & ~self.out_of_sync
        self.pools.clear()
        self.pools.update(self.host.ask(GetPools()) or {})
        self.could_start = _could_start_on(self.catalog, nodes, self.up, self.pools)
        if self._reviewed is not self.catalog:
            self._reviewed = self.catalog
            claims = self.preemption.claims if self.preemption else ()
            self._to_recheck = [*self.backlog.requests, *self.set_aside, *claims]
        if not self.set_aside or any(self.could_start(*kind) for kind in self._kinds_aside):
            self._kinds_aside.clear()
            self._in_batches(self._restore, list(self.set_aside), pausing=True)

    def _restore(self, jobs: list[int]) -> None:
        for request in filter(None, map(self.set_aside.get, jobs)):
            if self.could_start(request.shape, request.queue):
                self._take_back(request.job)
                self.backlog.add(request)
            else:
                self._kinds_aside.add((request.shape, request.queue))

    def _in_batches(self, act: Callable[[list[int]], None], jobs: list[int], pausing: bool = False) -> None:
        """The first at once, and any others in later turns."""

        def rest() -> Iterator[int]:
            for at in range(JOBS_AT_ONCE, len(jobs), JOBS_AT_ONCE):
                yield SLICE_COST
                act(jobs[at : at + JOBS_AT_ONCE])
            self._restoring -= pausing
            self._look_again()

        act(jobs[:JOBS_AT_ONCE])
        if len(jobs) > JOBS_AT_ONCE:
            self._restoring += pausing
            self.host.in_slices(rest())

    def _refresh_catalog(self) -> None:
        cluster = self.host.ask(GetCluster()) or self.catalog.cluster
        if cluster is not self.catalog.cluster or self.host.config.queues is not self.catalog.queues:
            self.catalog = Catalog(cluster, self.host.config.queues)
            self._stale = True

    def _deny(self, jobs: list[int]) -> None:
        self.reconsider()
        for job in jobs:
            request = self.waiting(job)
            if request and (note := self.catalog.refusal(request.shape, request.queue)):
                self._forget(job)
                self.host.send(Deny(request, note))

    def _forget(self, job: int) -> None:
        self.backlog.remove(job)
        self._take_back(job)
        if self.preemption:
            self.preemption.withdraw(job)

    def _take_back(self, job: int) -> None:
        """It is no longer set aside, if it was."""
        if self.set_aside.pop(job, None):
            self.reserved_out.remove(job)

    # The other modules

    def configure(self, config: Config) -> None:
        self._refresh_soon()

    def close(self) -> None:
        self.host.dispose(self.backlog.requests)
        self.host.dispose(self.set_aside)
        self.host.dispose(self.reserved_out.requests)

    def _refresh_soon(self) -> None:
        self._stale = True
        self.decide_soon()

    @handles
    def on_resources_changed(self, message: ResourcesChanged) -> None:
        self._refresh_soon()

    @handles
    def on_reservations_changed(self, message: ReservationsChanged) -> None:
        self.reserved = Reserved(message.reservations)
        self.is_restricted = bool(self.reserved or self.preemption)
        self._refresh_soon()

    @handles
    def on_module_loaded(self, message: ModuleLoaded) -> None:
        if message.name in (JOB_MANAGER, self.host.name):
            self._reset()
        self._refresh_soon()

    @handles
    def on_module_removed(self, message: ModuleRemoved) -> None:
        if message.name == JOB_MANAGER:
            self._reset()
        self._refresh_soon()

    def _reset(self) -> None:
        self.reconsider()
        Scheduler.close(self)
        self.backlog, self.set_aside, self.reserved_out = Backlog(), JobMap(), Backlog()
        self.holdings = {holding.grant: holding for holding in self.host.ask(Holdings()) or ()}
        self.tells_gpus_apart = any(holding.resources.gpu_shares for holding in self.holdings.values())
        if self.preemption:
            self.preemption.close()
        self.preemption = None
        self._may_preempt = any(holding.preemptible_at is not None for holding in self.holdings.values())
        self._next_grant = self.host.ask(NextGrant())
        self.recount_soon()
        if self._next_grant is not None:
            self.host.send(SchedulerReady())

    # The job manager

    @handles
    def on_alloc(self, request: Alloc) -> None:
        self.reconsider(request.job, request)
        if self.set_aside:
            self._take_back(request.job)
        if not (self.preemption and self.preemption.renew(request)):
            self.backlog.add(request)
        if request.terms is not NO_TERMS and request.terms.preemptible_after is not None:
            self._may_preempt = True
        if self.catalog.refusal(request.shape, request.queue):
            self._to_recheck.append(request.job)
        if request.shape.gpus_per_slot and not self.tells_gpus_apart and request.shape.tells_gpus_apart:
            self.tells_gpus_apart = True
            self.recount_soon()
        self.decide_soon()

    @handles
    def on_withdraw(self, message: Withdraw) -> None:
        self.reconsider(message.job)
        self._forget(message.job)
        self.decide_soon()

    @handles
    def on_free(self, message: Free) -> None:
        if old := self.holdings.get(message.grant):
            kept = NO_RANKS if message.ranks is None else old.resources.ranks & ~message.ranks
            self._replace(old, old.resources.only(kept) if kept else None)

    @handles
    def on_reestimate(self, message: Reestimate) -> None:
        if old := self.holdings.get(message.grant):
            self._replace(old, old.resources.timed(old.resources.starttime, message.expiration))

    @handles
    def on_preemptible(self, message: Preemptible) -> None:
        if (old := self.holdings.get(message.grant)) and old.preemptible_at != message.preemptible_at:
            new = replace(old, priority=message.priority, preemptible_at=message.preemptible_at)
            self.holdings[new.grant], self._may_preempt = new, True
            if self.preemption:
                self.preemption.revised(old, new)
            self._look_again()

    def _replace(self, old: Holding, resources: ResourceSet | None) -> None:
        if resources is None:
            new = None
            del self.holdings[old.grant]
        else:
            new = self.holdings[old.grant] = replace(old, resources=resources)
        if self._counted is not None:
            self.amend(old, new)
        if self.preemption:
            self.preemption.amended(old, new)
        self.decide_soon()

    @handles
    def feasible(self, query: Feasible) -> str:
        self._refresh_catalog()
        shape = query.shape
        if (refusal := self.catalog.refusal(shape, query.queue)) or not shape.pools:
            return refusal
        # Only a new job is refused for a pool. One that waits is set aside, since totals come and go.
        known = self.host.ask(GetPools())
        return "" if known is None else pools.refusal(known, shape, self.catalog, query.queue)


def _could_start_on(
    catalog: Catalog, nodes: list[Group], up: Ranks, totals: Mapping[str, Pool]
) -> Callable[..., bool]:
    """Whether a job would fit on the nodes that are up, if no other job held anything."""

    @lru_cache(CACHED_SHAPES)
    def could_start(shape: Shape, queue: str, among: Ranks = ALL_RANKS) -> bool:
        ranks = up & among & catalog.eligible(shape.constraint, queue)
        ranks = pools.PoolUsage(totals).with_room(ranks, shape.pools)
        return slots_on(suitable(nodes, catalog.cluster.kinds, shape), ranks, shape) >= shape.nslots

    return could_start
