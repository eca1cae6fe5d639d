"""The modules round the job manager on the leader. They remember what they are told."""

import json
from functools import cache
from typing import Any

from fluxlite.broker.module import handles
from fluxlite.broker.module_context import Host
from fluxlite.formats import idset
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import NO_RANKS, RANK_0, Ranks, ranks_below
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages import resource, sched
from fluxlite.messages.broker import ModuleLoaded
from fluxlite.messages.jobs import Quiesced
from fluxlite.messages.reservations import GetReservations, Reservation, ReservationsChanged
from fluxlite.messages.streams import OutputWaits, Signalled
from fluxlite.sim.trials.trial import Broken, expect

TOO_BIG = "it needs more nodes"
IN_LINE = "It is in line."


def mask(ranks: set[int]) -> Ranks:
    return Ranks(sum(1 << rank for rank in ranks))


def _allows(term: dict[str, Any], rank: int) -> bool:
    [(operator, terms)] = term.items()
    if operator == "ranks":
        return rank in idset.decode(terms[0])
    return all(_allows(each, rank) for each in terms) == (operator == "and")


@cache
def _allowed(constraint: str | bytes, size: int) -> tuple[int, ...]:
    term = json.loads(constraint)
    return tuple(rank for rank in range(size) if _allows(term, rank))


class Scheduler:
    """Its nodes have cores without end. A job gets the lowest ranks that it allows."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.size = host.place.size
        self.is_prompt = True  # Otherwise a request waits for `grant`.
        self.waiting: dict[int, sched.Alloc] = {}
        self.held: dict[int, sched.Holding] = {}
        self._next_grant = 1
        self._last_grant = 0

    def restart(self) -> None:
        """Under the same job manager, which must not have the id of a grant used again."""
        last = self._last_grant
        self.start()
        self._last_grant = last

    def start(self) -> None:
        self.waiting, self._last_grant = {}, 0
        self.held = {each.grant: each for each in self._host.ask(sched.Holdings()) or ()}
        self._next_grant = self._host.ask(sched.NextGrant()) or 0
        self._host.send(sched.SchedulerReady())

    def allowed(self, shape: Shape) -> list[int]:
        return [*_allowed(shape.constraint or '{"and": []}', self.size)]

    def decide(self, request: sched.Alloc) -> sched.Grant:
        """It is for the caller to send the grant."""
        id, self._next_grant = self._next_grant, self._next_grant + 1
        if id <= self._last_grant or id in self.held:
            raise Broken("I4", f"the scheduler is told to give out grant {id}")
        self._last_grant = id
        now, ranks = self._host.now(), self.allowed(request.shape)[: request.shape.nnodes or 1]
        names = f"node[{idset.encode(ranks)}]" if len(ranks) > 1 else f"node{ranks[0]}"
        end = request.duration and now + request.duration
        resources = ResourceSet((Group(mask({*ranks}), 1),), names, None, now, end)
        self.held[id] = held = sched.Holding(id, request.job, resources, request.queue)
        held.reservation = request.terms.reservation
        if request.terms.preemptible_after is not None:
            held.priority, held.preemptible_at = request.priority, now + request.terms.preemptible_after
        del self.waiting[request.job]
        return sched.Grant(id, request, resources)

    def grant_all(self) -> None:
        for request in list(self.waiting.values()):
            self._host.send(self.decide(request))

    @handles
    def asked(self, request: sched.Alloc) -> None:
        self.waiting[request.job] = request
        if self.is_prompt:
            self._host.defer(self.grant_all)

    @handles
    def withdrawn(self, message: sched.Withdraw) -> None:
        self.waiting.pop(message.job, None)

    @handles
    def freed(self, message: sched.Free) -> None:
        held = self.held.get(message.grant)
        has = held.resources.ranks if held else NO_RANKS
        ranks = has if message.ranks is None else message.ranks
        if not (held and ranks) or ranks & ~has:
            raise Broken("I4", f"{message} is for what is not held")
        held.resources = held.resources.only(~ranks)
        if ranks == has:
            del self.held[message.grant]

    @handles
    def reestimated(self, message: sched.Reestimate) -> None:
        if held := self.held.get(message.grant):
            held.resources = held.resources.timed(held.resources.starttime, message.expiration)

    @handles
    def made_preemptible(self, message: sched.Preemptible) -> None:
        if held := self.held.get(message.grant):
            held.preemptible_at = message.preemptible_at
            held.priority = 0 if message.preemptible_at is None else message.priority

    @handles
    def feasible(self, query: sched.Feasible) -> str:
        return TOO_BIG * (len(self.allowed(query.shape)) < (query.shape.nnodes or 1))

    @handles
    def why(self, query: sched.WhyWaiting) -> str:
        expect("shown", "that `why` asks of a job that the scheduler knows", query.job in self.waiting, True)
        return IN_LINE


class Others:
    """The modules resource, reservations and job-output, and the broker's shutdown."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.has_resource_module = True
        self.drains: dict[int, str] = {}
        self.pool_totals: dict[str, int | None] = {}
        self.reservations: dict[str, Reservation] = {}
        self.output_waits: dict[int, str] = {}
        self.signalled: list[tuple[int, int]] = []
        self.is_quiesced = False
        self.change_cluster()

    def change_cluster(self) -> None:
        kind = resource.NodeKind(ranks_below(self._host.place.size), ((1, 0),), 0)
        self._cluster = resource.Cluster(self._host.place.hosts, (kind,), {}, {})
        self._host.send(resource.ResourcesChanged())

    def load_resource_module(self) -> None:
        self.has_resource_module = True
        self._host.send(ModuleLoaded("resource"))

    def reserve(self, reservation: Reservation) -> None:
        self.reservations[reservation.name] = reservation
        self._host.send(ReservationsChanged(tuple(self.reservations.values())))

    @handles
    def get_reservations(self, query: GetReservations) -> tuple[Reservation, ...]:
        return tuple(self.reservations.values())

    @handles
    def get_cluster(self, query: resource.GetCluster) -> resource.Cluster:
        return self._cluster

    @handles
    def get_pools(self, query: resource.GetPools) -> dict[str, resource.Pool] | None:
        return {} if self.has_resource_module else None

    @handles
    def set_pool_total(self, message: resource.SetPoolTotal) -> None:
        if self.has_resource_module:
            self.pool_totals[message.name] = message.total

    @handles
    def drain(self, message: resource.Drain) -> None:
        if self.has_resource_module:
            self.drains = dict.fromkeys(idset.members(message.ranks), message.reason) | self.drains
            self._host.after_commit(self._host.send, resource.DrainStored(message.ranks))

    @handles
    def undrain(self, message: resource.Undrain) -> None:
        if self.has_resource_module:
            self.drains = {
                rank: why for rank, why in self.drains.items() if not message.ranks & RANK_0 << rank
            }

    @handles
    def get_output_waits(self, query: OutputWaits) -> dict[int, str] | None:
        return self.output_waits or None  # As if the module were not loaded.

    @handles
    def signal(self, message: Signalled) -> None:
        self.signalled.append((message.job, message.signal))

    @handles
    def quiesced(self, message: Quiesced) -> None:
        expect("I7", "that a shutdown has been answered before", self.is_quiesced, False)
        self.is_quiesced = True
