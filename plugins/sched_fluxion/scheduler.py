"""Scan the queues, start each job that delays no planned start, and plan for those that wait."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice

from fluxlite.broker.alarm import Alarm
from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.errors import Error
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import ALL_RANKS, Ranks
from fluxlite.formats.resource_set import GpuShare, ResourceSet
from fluxlite.formats.text import nearest, quoted
from fluxlite.messages.sched import Alloc, Estimates, Holding, WhyWaiting
from fluxlite.plugins.sched_common import gpu_usage
from fluxlite.plugins.sched_common.backlog import order
from fluxlite.plugins.sched_common.free_counts import Slots, are_among, gpu_usages, offers, on_shared_gpus
from fluxlite.plugins.sched_common.graph import Graph
from fluxlite.plugins.sched_common.reasons import Reasons, sentences
from fluxlite.plugins.sched_common.reserved import end_of
from fluxlite.plugins.sched_common.scheduler import Scheduler
from fluxlite.plugins.sched_fluxion.calendar import Calendar
from fluxlite.plugins.sched_fluxion.match_policy import Pack
from fluxlite.plugins.sched_fluxion.planner import UNKNOWABLE, Plan, PlannedStart
from fluxlite.plugins.sched_fluxion.queue_policy import QueuePolicy
from fluxlite.plugins.sched_fluxion.queue_scan import QueueScan
from fluxlite.plugins.sched_fluxion.reasons import depth_rule, estimate, obstacle
from fluxlite.plugins.sched_fluxion.site_policy import find_policy

MOST_CONTENDERS = 64  # Of the jobs that a scan has passed over, how many may preempt.
MOST_PLANNED_ASIDE = 8  # Of the jobs that reservations keep out, how many have their starts protected,
ASIDE_HORIZON_S = 86400.0  # and from how long before those make room, lest nodes stand idle for a month.
FORECAST_JOBS = 32  # How many jobs get an estimate, beyond those that are planned for.
_ONE_CORE = Shape(nnodes=0, nslots=1, cores_per_slot=1)


class SchedFluxion(Scheduler):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._graph = Graph(self.catalog.cluster, (), (), self.pools)
        self._calendar = Calendar()
        self._freed: list[ResourceSet] = []  # To give back to the graph in one go, before it is next used.
        self._match = Pack()
        self._scan: QueueScan | None = None
        self._standing: dict[int, PlannedStart] = {}  # From scan to scan, where a queue plans for several.
        self._alarm = Alarm(host, self.decide_soon)

    def configure(self, config: Config) -> None:
        for queue in config.sched_fluxion_qmanager.named_queues():
            if queue not in config.queues:
                hint = nearest(queue, config.queues)
                raise Error(
                    f"sched-fluxion-qmanager names the queue {quoted(queue)}, which is not defined{hint}"
                )
        self._match = find_policy(config.sched_fluxion_resource.match_policy, partial(self.host.log, "err"))
        self._policy = cache(partial(QueuePolicy.of, config.sched_fluxion_qmanager))
        self._standing.clear()
        super().configure(config)

    # What is free

    def recount(self) -> None:
        self._graph = self.new_graph(self.holdings.values())
        self.out_of_sync = self._graph.out_of_sync
        self._freed.clear()
        self._standing.clear()
        self._calendar = Calendar()
        for holding in self.holdings.values():
            self._calendar.add(holding)

    def amend(self, old: Holding, new: Holding | None) -> None:
        self._calendar.remove(old)
        freed = old.resources
        if new is not None:
            self._calendar.add(new)
            freed = freed.freed_by_keeping(new.resources.ranks)
        self._freed.append(freed)
        if self._scan is not None:
            self.reconsider()
        if self.out_of_sync and freed.ranks & self.out_of_sync:
            self.recount_soon()

    def reconsider(self, job: int | None = None, request: Alloc | None = None) -> None:
        if self._standing and job is not None:
            self._standing.pop(job, None)
        scan = self._scan
        if scan is not None and (job is None or scan.has_passed(job) or (request and scan.is_past(request))):
            self._scan = None
            for passed in scan.passed.values():
                self.backlog.add(passed)

    # The scan

    def schedule(self) -> None:
        now = self.host.now()
        if len(self._freed) == 1 and not self._graph.free.ncores and self._hand_over(self._freed[0], now):
            return
        scan = self._resume(now)
        while (self._graph.free.ncores or self.preemption) and (request := self.next_request(scan.closed)):
            if offered := self._offers(scan, request, now):
                self._start(scan, request, offered, now)
                continue
            may_preempt = (  # It, or a job behind it, which may not have its ceiling.
                self.preemption
                and len(scan.passed) < MOST_CONTENDERS
                and self.preemption.outranks_any(request.priority)
            )
            if may_preempt and self._stops_to_preempt(scan, request, now):
                break
            scan.pass_over(request, self._policy(request.queue))
            if not (self._graph.free.ncores or may_preempt):
                break
        if scan.has_backfilled and scan.too_long and not self._standing:
            # A planned start may now move to the nodes that were just filled, and let go of idle ones.
            self.reconsider()
            self.decide_soon()
        self._set_alarm(scan)

    def _hand_over(self, freed: ResourceSet, now: float) -> bool:
        """Give the only free core to the first job, if that is all it wants. A scan would do the same."""
        if freed.ncores != 1 or freed.ngpus or freed.pools or freed.groups[0].memory:
            return False
        if (
            self._standing
            or self.is_restricted
            or self.preemption
            or self._match.exclusive
            or not self._match.packs
        ):
            return False
        if (request := self.next_request(closed=())) is None:
            return False
        if request.shape != _ONE_CORE or not freed.ranks & self._ranks(request):
            self.backlog.add(request)
            return False
        self._freed.clear()
        self._calendar.add(self.grant(request, freed.groups, now))
        return True

    def _resume(self, now: float) -> QueueScan:
        if self._freed:
            self._graph.give(self._freed)
            self._freed.clear()
        if self._calendar.next_due <= now:
            self._calendar.postpone_overdue(now)
            self.reconsider()
        if self._scan is None:
            self._scan = QueueScan(Plan(self._graph, self._calendar, self.reserved, now))
        return self._scan

    def _ranks(self, request: Alloc) -> Ranks:
        return self.catalog.eligible(request.shape.constraint, request.queue) & self.up

    def is_exclusive(self, request: Alloc) -> bool:
        return request.shape.exclusive or self._match.exclusive

    def _offers(self, scan: QueueScan, request: Alloc, now: float) -> Slots:
        """Where a job could start now, and delay no job that the scan has planned for."""
        if self.reserved_out.requests:
            self._pass_reserved_out(scan, request)
        shape, key = request.shape, (request.shape, request.queue)
        if key in scan.too_big:
            return []
        end = end_of(request, now)
        if key in scan.too_long and end >= scan.too_long[key] and not request.terms.reservation:
            return []
        ranks, exclusive = self._ranks(request), self.is_exclusive(request)
        offered = offers([self._graph.free], ranks, shape, exclusive)
        if not offered:
            scan.too_big.add(key)
            return []
        if self.is_restricted:
            ranks &= self.open_to(request)
            if not (offered := offers([self._graph.free], ranks, shape, exclusive)):
                return []
        while True:  # Most jobs run into the first few planned starts, and then the rest can wait.
            moments = scan.plan.free_until(end)
            if len(moments) > 1 and not (offered := offers(moments, ranks, shape, exclusive)):
                scan.too_long[key] = end
                return []
            if not scan.to_plan:
                return offered
            self._plan_next(scan)

    def _pass_reserved_out(self, scan: QueueScan, behind: Alloc) -> None:
        """Plan for the jobs ahead of this one that wait for a reservation's end, or a daily one might
        starve them. They take nobody's place among the planned starts."""
        for request in self.reserved_out.first(MOST_PLANNED_ASIDE):
            if order(request) < order(behind) and not scan.has_passed(request.job):
                backfills = self._policy(request.queue).depth > 1
                scan.pass_reserved_out(request, backfills and self.has_room_within(request, ASIDE_HORIZON_S))

    def _plan_next(self, scan: QueueScan) -> None:
        request = scan.to_plan.popleft()
        ranks, exclusive = self._ranks(request), self.is_exclusive(request)
        scan.plan.add(request, ranks, exclusive, self._match.high, self._standing.get(request.job))
        if self._policy(request.queue).planned > 1:
            self._standing[request.job] = scan.plan.starts[request.job]

    def _start(self, scan: QueueScan, request: Alloc, offered: Slots, now: float) -> None:
        graph, shape, match = self._graph, request.shape, self._match
        standing = self._standing.pop(request.job, None)
        gpus: Sequence[GpuShare] = ()
        if standing and standing.start <= now and are_among(standing.slots, offered):
            slots, gpus = standing.slots, standing.gpus
        else:
            if shape.gpu_share:
                offered = on_shared_gpus(scan.plan.free_until(end_of(request, now)), offered, shape)
            slots = match.choose(graph, offered, shape)
        if self.is_exclusive(request):
            groups = graph.whole_nodes(slots, shape)
        elif shape.gpus_per_slot and graph.free.gpu_usage:
            usages = gpu_usages(scan.plan.free_until(end_of(request, now)))
            if not (gpus and gpu_usage.fit(usages, gpus)):
                gpus = graph.choose_gpus(usages, slots, shape, match.high)
            groups = graph.beside_gpus(slots, shape, gpus, match.high)
        elif (
            match.packs
            and not (scan.passed or standing or self._standing or shape.pools or self.is_restricted)
            and slots[0][1] == shape.nslots
        ):
            self._start_series(request, slots[0][0].bit_length() - 1, now)
            return
        else:
            groups = graph.shares(slots, shape, match.high)
        holding = self.grant(request, groups, now, tuple(gpus) if shape.gpu_share else ())
        graph.take([holding.resources])
        self._calendar.add(holding)
        if scan.passed or scan.reserved_out:
            scan.has_backfilled = True
            scan.plan.note_start(holding.resources, end_of(request, now))

    def _start_series(self, first: Alloc, rank: int, now: float) -> None:
        """Start a one-node job, and beside it the like jobs that follow it, with no search for each."""
        taken: list[ResourceSet] = []
        for group in self._graph.series(rank, first.shape, self._match.high):
            request = self.backlog.pop(closed=()) if taken else first
            if request is None:
                break
            if request.shape != first.shape or request.queue != first.queue:
                self.backlog.add(request)
                break
            holding = self.grant(request, (group,), now)
            taken.append(holding.resources)
            self._calendar.add(holding)
        self._graph.take(taken)

    def _set_alarm(self, scan: QueueScan) -> None:
        """A job that falls overdue moves planned starts back, which may let in one that was too long."""
        if scan.too_long and self._calendar.releases and scan.plan.times[0] < UNKNOWABLE:
            self._alarm.ring_by(self._calendar.next_due)

    # Preemption

    def start_on(self, request: Alloc, ranks: Ranks) -> bool:
        now = self.host.now()
        scan = self._resume(now)
        if offered := offers([self._graph.free], ranks, request.shape, self.is_exclusive(request)):
            self._start(scan, request, offered, now)
        return bool(offered)

    def _stops_to_preempt(self, scan: QueueScan, request: Alloc, now: float) -> bool:
        """A job may preempt only where it would delay no job ahead of it that has a planned start."""
        assert self.preemption is not None
        while scan.to_plan:
            self._plan_next(scan)
        ranks, end = ALL_RANKS, end_of(request, now)
        for planned in scan.plan.starts.values():
            if planned.start < end:
                ranks &= ~planned.ranks
        return self.preemption.consider(request, ranks, scan.passed.values())

    # Questions

    def _look_ahead(self) -> QueueScan:
        """Take the scan as far as it goes without starting a job, and work out its planned starts."""
        now = self.host.now()
        scan = self._resume(now)
        if self.preemption:  # The jobs that are passed over here have not been considered for that.
            self.preemption.rescan = True
        while request := self.next_request(scan.closed):
            if self._offers(scan, request, now):
                self.backlog.add(request)
                self.decide_soon()
                break
            scan.pass_over(request, self._policy(request.queue))
        while scan.to_plan:
            self._plan_next(scan)
        return scan

    @handles
    def estimates(self, query: Estimates) -> dict[int, float]:
        scan = self._look_ahead()
        plan = scan.plan.draft()
        unplanned = [request for request in scan.passed.values() if request.job not in plan.starts]
        unseen = list(islice(iter(partial(self.next_request, closed=()), None), FORECAST_JOBS))
        for request in unseen:
            self.backlog.add(request)
        last = {scan.passed[job].line: start for job, start, *_ in plan.starts.values() if job in scan.passed}
        after_reservations = [
            request
            for request in self.reserved_out.first(FORECAST_JOBS)
            if request.job not in plan.starts and self.could_start(request.shape, request.queue)
        ]
        for request in [*unplanned, *unseen, *after_reservations][:FORECAST_JOBS]:
            line, exclusive = request.line, self.is_exclusive(request)
            not_before = last.get(line, 0.0) if self._policy(request.queue).depth == 1 else 0.0
            plan.add(request, self._ranks(request), exclusive, self._match.high, not_before=not_before)
            last[line] = plan.starts[request.job].start
        return {job: start for job, start, *_ in plan.starts.values() if start < UNKNOWABLE}

    @handles
    def why(self, query: WhyWaiting) -> str:
        scan, now = self._look_ahead(), self.host.now()
        request = scan.passed.get(query.job) or self.waiting(query.job)
        if request is None:
            return ""
        exclusive = self.is_exclusive(request)
        reasons = Reasons(self, request, exclusive)
        if apart := reasons.not_in_line():
            return apart
        planned = scan.plan.starts.get(request.job)
        cause = reasons.shortage(planned.ranks if planned else ALL_RANKS)
        if request.job not in scan.passed:
            ahead, more = self.backlog.ahead_of(request)
            rule = depth_rule(self._policy(request.queue))
            outlook = reasons.behind([*scan.passed.values(), *ahead], rule, more)
        elif planned:
            outlook = estimate(planned, now)
        else:
            outlook = cause and reasons.behind(scan.passed.values(), "")
        if not cause and request.job in scan.passed:
            cause = obstacle(scan, request, self._ranks(request) & self.open_to(request), exclusive, now)
        return sentences(cause, outlook, reasons.out_of_service())
