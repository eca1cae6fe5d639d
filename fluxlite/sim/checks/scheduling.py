"""The scheduler's every decision, and every decision that it leaves unmade, against `fitting.py`.

This takes the scheduler's inputs as they are. `requests.py` checks which jobs it is asked for, `nodes.py`
which nodes it is told are up, and `holdings.py` what it thinks is held.
"""

import json
from itertools import islice
from math import inf
from typing import Any

from fluxlite.formats import idset
from fluxlite.formats.jobid import f58
from fluxlite.formats.rank_mask import RANK_0
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages.resource import Availability, Cluster, GetAvailability, GetCluster
from fluxlite.messages.sched import Alloc, Deny, Grant, SchedulerReady, Withdraw
from fluxlite.sim.checks import fitting, matching
from fluxlite.sim.checks.check import FEW_JOBS, Check, Sampler
from fluxlite.sim.checks.fitting import Demand, Node, Use
from fluxlite.sim.checks.jobs import Asked
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.world import World

MOST_PLANNED = 3  # The plans for any more jobs than this are too many to try.
MOST_PLANS = 200
MOST_TRIED = 8  # Of the waiting jobs, to see if one could start.


def asked_in(request: Alloc) -> Asked:
    shape = request.shape
    sizes = shape.nnodes, shape.nslots, shape.cores_per_slot, shape.gpus_per_slot
    system = {"constraints": json.loads(shape.constraint)} if shape.constraint else {}
    return Asked(*sizes, shape.exclusive, shape.memory_per_node, shape.memory_per_core, 0, system)


def place_in_line(request: Alloc) -> tuple[int, int]:
    return -request.priority, request.job


def expected_end(resources: ResourceSet, now: float) -> float:
    """What is overdue is expected 1 s after its limit, then 2 s, 4 s and so on."""
    end = limit = resources.expiration or inf
    late_s = 1
    while end <= now:
        end, late_s = limit + late_s, late_s * 2
    return end


class Snapshot:
    """What a scheduler has to go by, for as long as the nodes and the configuration stay the same."""

    def __init__(self, leader: SimBroker, cluster: Cluster, availability: Availability) -> None:
        self.config, self.cluster, self.availability = leader.config, cluster, availability
        self.is_simple = "sched-simple" in leader.modules
        policy = leader.config.sched_fluxion_resource.match_policy
        self.match = matching.SIMPLE if self.is_simple else matching.SPELLED_OUT.get(policy, policy)
        self.nodes = fitting.nodes_of(cluster, availability.missing_gpus)
        self._demands: dict[tuple[object, str], Demand | None] = {}
        self._allowed: dict[tuple[str, str], list[Node]] = {}
        self._depths: dict[str, tuple[int, int]] = {}

    def requires(self, queue: str) -> tuple[str, ...]:
        return self.config.queues[queue].requires if queue in self.config.queues else ()

    def allowed(self, request: Alloc) -> list[Node]:
        """Whether or not they are up."""
        key = request.shape.constraint, request.queue
        if key not in self._allowed:
            self._allowed[key] = fitting.allowed(self.nodes, asked_in(request), self.requires(request.queue))
        return self._allowed[key]

    def demand(self, request: Alloc) -> Demand | None:
        """None if the nodes that are up would not do even when idle."""
        key = request.shape, request.queue
        if key not in self._demands:
            asked = asked_in(request)
            nodes = [node for node in self.allowed(request) if self.availability.up >> node.rank & 1]
            found = Demand(asked, nodes, asked.exclusive or matching.takes_whole_nodes(self.match), inf)
            self._demands[key] = found if fitting.fits(found) else None
        demand = self._demands[key]
        return demand and Demand(demand.asked, demand.nodes, demand.exclusive, request.duration or inf)

    def is_satisfiable(self, asked: Asked, queue: str) -> bool | None:
        """Whether the nodes would do if all were well. None if some have never reported."""
        nodes = fitting.allowed(fitting.nodes_of(self.cluster, {}), asked, self.requires(queue))
        return fitting.fits(Demand(asked, nodes, False, inf)) or (None if self.cluster.unknown else False)

    def depths(self, queue: str) -> tuple[int, int]:
        """How many jobs that cannot start end the search, and how many of them no other may delay."""
        if queue not in self._depths:
            policy, looked, planned = self.config.sched_fluxion_qmanager.of_queue(queue)
            depth = min(
                looked.queue_depth or (32 if policy == "conservative" else 256),
                looked.max_queue_depth or 10**6,
            )
            most = planned.max_reservation_depth or 10**5
            protected = {"easy": 1, "hybrid": min(planned.reservation_depth or 64, most)}.get(policy, most)
            self._depths[queue] = (
                (1, 0) if self.is_simple else (1, 1) if policy == "fcfs" else (depth, protected)
            )
        return self._depths[queue]


class Scheduling(Check):
    messages = Alloc, Withdraw, Grant, Deny, SchedulerReady

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.waiting: dict[int, Alloc] = {}  # What the scheduler has been asked for.
        self.unjudged: Grant | None = None  # The last that came while this model was at rest.
        self._before_ready: list[Alloc] = []  # A new scheduler may have heard these too.
        self._snapshot: Snapshot | None = None
        self._sampler = Sampler()
        self._moment: object = None  # These two tell whether anything is new since the last look.
        self._looked_at: object = None

    def snapshot(self) -> Snapshot | None:
        """None too while more counts than cores, whole GPUs and memory: see `first_in_line.py`."""
        leader, scheduler = self.world.leader, self.record.scheduler()
        if leader is None or scheduler is None or scheduler.tells_gpus_apart or scheduler.is_restricted:
            return None
        if leader.config.pools and any(request.shape.pools for request in self.waiting.values()):
            return None
        return self.view()

    def view(self) -> Snapshot | None:
        """None unless a built-in scheduler is at work, under a policy that is modelled."""
        leader, scheduler, old = self.world.leader, self.record.scheduler(), self._snapshot
        if leader is None or type(scheduler).__name__ not in ("SchedFluxion", "SchedSimple"):
            return None
        cluster, availability = leader.ask(GetCluster()), leader.ask(GetAvailability())
        if cluster is None or availability is None:
            return None
        if not (
            old
            and old.config is leader.config
            and old.cluster is cluster
            and old.availability == availability
        ) or (old.is_simple != ("sched-simple" in leader.modules)):
            old = self._snapshot = Snapshot(leader, cluster, availability)
        return old if old.match in matching.FILLING + matching.SPREADING else None

    def uses(self, but: int = 0) -> list[Use]:
        scheduler, now = self.record.scheduler(), self.now()
        return [
            Use(0.0, expected_end(holding.resources, now), _placement(holding.resources.groups))
            for holding in (scheduler.holdings.values() if scheduler else ())
            if holding.grant != but
        ]

    def line(self, view: Snapshot) -> list[tuple[Alloc, Demand]]:
        """The waiting jobs in order, less those that are set aside, or whose reservation has gone."""
        requests = sorted(
            [each for each in self.waiting.values() if not each.terms.reservation], key=place_in_line
        )
        return [(request, demand) for request in requests if (demand := view.demand(request))]

    def posted(self, rank: int, message: Any) -> None:
        self._moment = self._looked_at = None
        if isinstance(message, Alloc):
            self.waiting[message.job] = message
        elif isinstance(message, Withdraw):
            self.waiting.pop(message.job, None)
        elif isinstance(message, SchedulerReady):
            self._before_ready = [*self._before_ready[-FEW_JOBS:], *self.waiting.values()]
            self.waiting.clear()
        else:
            self._answered(message)

    def _answered(self, answer: Grant | Deny) -> None:
        request, job, view = answer.request, answer.request.job, self.snapshot()
        if self.waiting.get(job) is not request:
            # A denial can cross a withdrawal, since it does not wait for the end of the turn's messages.
            if view and isinstance(answer, Grant) and request not in self._before_ready:
                self.fail("order", f"the scheduler answered an old request of job {f58(job)}", job)
            return
        if view and isinstance(answer, Grant):
            self._check_grant(view, answer)
        elif isinstance(answer, Grant):
            self.unjudged = answer
        elif view and view.is_satisfiable(asked_in(request), request.queue):
            self.fail("resources", f"job {f58(job)} was denied, and could be met", job)
        del self.waiting[job]

    # What it starts

    def _check_grant(self, view: Snapshot, grant: Grant) -> None:
        request, job, demand = grant.request, grant.request.job, view.demand(grant.request)
        placement, uses, now = _placement(grant.resources.groups), self.uses(but=grant.id), self.now()
        if demand is None or not _is_way_to_place(demand, uses, placement, now):
            self.fail(
                "resources", f"job {f58(job)} asked for {request.shape}, and was given {placement}", job
            )
            return
        properties = {name: ranks & grant.resources.ranks for name, ranks in view.cluster.properties.items()}
        if dict(grant.resources.properties) != {name: ranks for name, ranks in properties.items() if ranks}:
            self.fail("shown", f"job {f58(job)} is not told its nodes' properties", job)
        # A job whose reservation has just gone is in a line of its own, until the job manager ends it.
        if request.terms.reservation or not self._sampler.is_due(len(self.waiting)):
            return
        ahead = [each for each in self.line(view) if place_in_line(each[0]) < place_in_line(request)]
        self._check_match(view, grant, demand, uses, is_free_to_choose=view.is_simple or not ahead)
        if ahead:
            self._check_passing(view, request, ahead, uses, Use(now, now + demand.duration, placement))

    def _check_passing(
        self, view: Snapshot, request: Alloc, ahead: list[tuple[Alloc, Demand]], uses: list[Use], use: Use
    ) -> None:
        job, (first, head) = request.job, ahead[0]
        same_queue = [other.job for other, _ in ahead if other.queue == request.queue]
        if len(same_queue) >= view.depths(request.queue)[0]:
            self.fail(
                "order",
                f"job {f58(job)} passed more jobs than its queue's policy lets it",
                job,
                same_queue[0],
            )
        elif fitting.fits(head, uses, use.start):
            self.fail("order", f"job {f58(job)} went before {f58(first.job)}, which had room", job, first.job)
        elif protected := _protected(view, ahead)[:MOST_PLANNED]:
            plans = list(islice(fitting.plans(protected, uses), MOST_PLANS))
            if len(plans) < MOST_PLANS and not any(_goes_beside(use, plan, view.nodes) for plan in plans):
                self.fail(
                    "order", f"job {f58(job)} was backfilled, and delays a job ahead of it", job, first.job
                )
            elif use.end == inf and fitting.earliest(head, uses) == inf and _starves(head, uses, use):
                self.fail(
                    "order",
                    f"job {f58(job)} has no time limit, and may starve {f58(first.job)}",
                    job,
                    first.job,
                )

    def _check_match(
        self, view: Snapshot, grant: Grant, demand: Demand, uses: list[Use], is_free_to_choose: bool
    ) -> None:
        job, scheduler = grant.request.job, self.record.scheduler()
        assert scheduler is not None
        free = {node.rank: Group(RANK_0 << node.rank, node.cores, node.gpus) for node in demand.nodes}
        for holding in scheduler.holdings.values():
            for rank, ids in free.items() if holding.grant != grant.id else ():
                if held := holding.resources.on(rank):
                    free[rank] = Group(ids.ranks, ids.cores & ~held.cores, ids.gpus & ~held.gpus)
        given = {node: group for node in demand.nodes if (group := grant.resources.on(node.rank))}
        for node, group in given.items():
            if group.cores & ~free[node.rank].cores or group.gpus & ~free[node.rank].gpus:
                self.fail("I1", f"job {f58(job)} was granted what is not free on rank {node.rank}", job)
            elif not demand.exclusive and (
                wrong := matching.wrong_ids(view.match, demand, node, free[node.rank], group)
            ):
                self.fail("resources", f"under {view.match}, job {f58(job)} was given {wrong}", job)
        # A job that has had a plan made for it may keep to that.
        if is_free_to_choose and view.depths(grant.request.queue)[1] <= 1:
            room, racks = fitting.room(demand, uses, self.now()), list(view.cluster.racks.values())
            due = matching.expected_slots(view.match, demand, room, free, racks)
            expected = {
                node.rank: fitting.share(node, demand, due[node.rank]) for node in room if due[node.rank]
            }
            if expected != (placement := _placement(grant.resources.groups)):
                self.fail(
                    "resources", f"under {view.match}, job {f58(job)} got {placement}, not {expected}", job
                )

    # What it leaves waiting

    def settled(self, leader: SimBroker) -> None:
        moment = self.record.commits, int(self.world.clock.now)
        if moment == self._moment:
            return
        self._moment = moment
        if not self.waiting or not self._sampler.is_due(len(self.waiting)) or not (view := self.snapshot()):
            return
        uses, now = self.uses(), self.now()
        if self._looked_at == (view, uses):
            return
        self._looked_at = view, uses
        for request in self.waiting.values():
            if (
                view.demand(request) is None
                and view.is_satisfiable(asked_in(request), request.queue) is False
            ):
                self.fail(
                    "liveness", f"job {f58(request.job)} can never be met, and is left to wait", request.job
                )
        passed: list[tuple[Alloc, Demand]] = []
        for request, demand in self.line(view)[:MOST_TRIED]:
            if sum(other.queue == request.queue for other, _ in passed) >= view.depths(request.queue)[0]:
                continue
            if fitting.fits(demand, uses, now) and _delays_none(demand, _protected(view, passed), uses, now):
                self.fail("liveness", f"job {f58(request.job)} could start, and is left to wait", request.job)
            passed.append((request, demand))


def _placement(groups: tuple[Group, ...]) -> fitting.Placement:
    return {
        rank: (group.cores.bit_count(), group.gpus.bit_count(), group.memory)
        for group in groups
        for rank in idset.members(group.ranks)
    }


def _is_way_to_place(demand: Demand, uses: list[Use], placement: fitting.Placement, now: float) -> bool:
    chosen = demand._replace(nodes=[node for node in demand.nodes if node.rank in placement])
    return placement in fitting.placements(chosen, uses, now)


def _protected(view: Snapshot, passed: list[tuple[Alloc, Demand]]) -> list[Demand]:
    """Those of the jobs that cannot start which no job behind them may delay."""
    seen: dict[str, int] = {}
    protected = []
    for request, demand in passed:
        seen[request.queue] = place = seen.get(request.queue, 0) + 1
        if place <= min(view.depths(request.queue)):
            protected.append(demand)
    return protected


def _goes_beside(use: Use, plan: list[Use], nodes: list[Node]) -> bool:
    return all(
        all(map(int.__le__, use.placement[node.rank], fitting.free_at(node, plan, other.start)))
        for other in plan
        if use.start < other.start < use.end
        for node in nodes
        if node.rank in use.placement
    )


def _starves(head: Demand, uses: list[Use], use: Use) -> bool:
    """Whether `use` takes for ever some of what the first job needs of a node that would do for it."""
    lasting = [other for other in uses if other.end == inf]
    for node, slots in fitting.room(head, (), 0.0).items():
        if taken := use.placement.get(node.rank):
            kept, free = fitting.share(node, head, slots), fitting.free_at(node, lasting, use.start)
            if any(taken[part] > max(free[part] - kept[part], 0) for part in range(2)):
                return True
    return False


def _delays_none(demand: Demand, protected: list[Demand], uses: list[Use], now: float) -> bool:
    """Whether the job can start whichever nodes the scheduler has kept for those ahead of it."""
    if not protected or now + demand.duration < min((use.end for use in uses), default=inf):
        return True
    plans = list(islice(fitting.plans(protected, uses), MOST_PLANS)) if len(protected) <= MOST_PLANNED else []
    return 0 < len(plans) < MOST_PLANS and all(
        (demand.duration < inf or len(plan) == len(uses) + len(protected))
        and (len(plan) + 1 >= len(uses) + len(protected))
        and fitting.fits(demand, plan, now)
        for plan in plans
    )
