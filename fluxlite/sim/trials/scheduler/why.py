"""Why a job waits, word for word."""

from collections.abc import Callable
from math import ceil, floor, inf

from msgspec.structs import replace

from fluxlite.formats import hostlist, idset, size
from fluxlite.formats.jobid import f58
from fluxlite.formats.jobspec import Shape
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.sched import Alloc, Holding
from fluxlite.sim.checks.scheduling import place_in_line
from fluxlite.sim.checks.waiting_reasons import MOST_NAMED, joined, needs_in_words, some_of
from fluxlite.sim.trials.scheduler.claims import Claims
from fluxlite.sim.trials.scheduler.order import Walk
from fluxlite.sim.trials.scheduler.profile import NEVER
from fluxlite.sim.trials.scheduler.site import INSTANCE, Load, Site, end_of, ids, mask


def _span(seconds: float, rounded: Callable[[float], int]) -> str:
    if seconds < 60:
        return f"{rounded(seconds) or seconds:.2g}s"
    length, unit = (60, "m") if seconds < 3600 else (3600, "h") if seconds < 86400 else (86400, "d")
    return f"{rounded(10 * seconds / length) / 10:g}{unit}"


def _hosts(ranks: int) -> str:
    return hostlist.encode([f"n{rank}" for rank in ids(ranks)])


def gpu_kind(shape: Shape) -> str:
    model = shape.gpu_model and f"--gpu-model='{shape.gpu_model}'"
    memory = f"--gpu-memory={size.encode(shape.gpu_memory)}" if shape.gpu_memory else ""
    return f"{model} {memory}".strip()


class Why:
    def __init__(self, site: Site, claims: Claims, walk: Walk, request: Alloc) -> None:
        self._site, self._claims, self._walk, self._request = site, claims, walk, request
        self._shape = shape = request.shape
        self._load = walk.profile.now
        big_enough = mask(node.rank for node in site.whole if site.slots_on(node, shape, {}))
        self._useful = site.eligible(shape.constraint, request.queue) & (big_enough | site.unknown)
        self._reserved = [
            each for each in site.in_the_way(request, site.now) if int(each.ranks) & self._useful
        ]
        self._needs = needs_in_words(shape)
        if shape.memory_per_node and shape.nslots > 1 and not (shape.nnodes or shape.gpu_share):
            self._needs += " of memory on each node"
        if kind := gpu_kind(shape):
            self._needs += f" ({kind})"
        if shape.gpu_share and not shape.exclusive and shape.nslots > 1:
            self._needs += f" for each of {shape.nslots} tasks"

    def text(self) -> str:
        site, request = self._site, self._request
        if not site.is_possible(request):
            return self._small_pool() or self._impossible()
        if request.job in self._claims.claims:
            if victims := [site.holdings[job] for job in self._claims.victims(of=request.job)]:
                return (
                    f"It has preempted {self._names(victims)}, and starts once that has freed the resources."
                )
            return "It starts when the jobs that are being preempted have freed their resources."
        if not site.is_possible(request, site.now):
            return self._reserved_out()
        parts = [*self._in_line(), self._out_of_service()]
        return " ".join(part for part in parts if part) or "It is about to start."

    # Out of the line

    def _small_pool(self) -> str:
        for name, amount in self._shape.pools:
            pool = self._site.pools.get(name)
            if not self._site.with_units([(name, amount)], self._useful, {}):
                has = "there is no such pool now"
                if pool:
                    has = (
                        "none of its nodes has so much"
                        if pool.on_nodes
                        else f"the pool's total is now {pool.total}"
                    )
                return f"It needs {amount} of {name}, but {has}. It holds up no other job."
        return ""

    def _impossible(self) -> str:
        drained = sum(ranks for phrase, ranks in (self._site.troubles or {}).items() if "drained" in phrase)
        advice = "it can start when enough of that is put right"
        if drained & self._useful:
            advice = (
                f"`fluxlite resource undrain {idset.encode(ids(drained & self._useful))}` would end the drain"
            )
        state = self._troubles() or "no node can give that"
        return f"It needs {self._needs}, but {state}. It holds up no other job, and {advice}."

    def _reserved_out(self) -> str:
        site, ranks = self._site, self._site.usable(self._request)
        for each in self._reserved:
            if not site.room(self._shape, ranks := ranks & ~int(each.ranks), {}):
                break
        text = f"It needs {self._needs}, but {self._reservation(each)}. Other jobs may pass it."
        if each.start > site.now:
            return f"{text} With a time limit under {_span(each.start - site.now, floor)} it could run first."
        return text

    def _reservation(self, each: Reservation) -> str:
        now, hosts = self._site.now, _hosts(int(each.ranks) & self._useful)
        if each.start <= now:
            return f"reservation {each.name} has {hosts} for another {_span(each.end - now, ceil)}"
        when = f"in {_span(each.start - now, floor)}, for {_span(each.end - each.start, ceil)}"
        return f"reservation {each.name} takes {hosts} {when}"

    def _troubles(self) -> str:
        site = self._site
        troubles = {"down while the resource module is not loaded": -1}
        if site.troubles is not None:
            troubles = site.troubles | {"out of sync": ~site.up & ~sum(site.troubles.values())}
            if self._shape.gpus_per_slot:
                lacking = mask(node.rank for node in site.nodes if node.gpus != site.whole[node.rank].gpus)
                troubles["missing GPUs"] = lacking & site.up
        clauses = [
            f"{_hosts(some)} {'are' if some.bit_count() > 1 else 'is'} {phrase}"
            for phrase, ranks in troubles.items()
            if (some := ranks & self._useful)
        ]
        return joined(clauses[:MOST_NAMED] + ["others are down too"] * (len(clauses) > MOST_NAMED))

    def _out_of_service(self) -> str:
        states = [self._troubles(), *map(self._reservation, self._reserved[:MOST_NAMED])]
        if self._claims.are_in_the_way(self._request, self._useful):
            states.append(
                f"room is kept for {some_of(list(map(f58, self._claims.claims)))} after a preemption"
            )
        return f"It could use more nodes, but {'; '.join(filter(None, states))}." if any(states) else ""

    # In it

    def _in_line(self) -> list[str]:
        site, walk, request = self._site, self._walk, self._request
        booking, policy = walk.profile.bookings.get(request.job), site.policies[request.queue]
        cause = " ".join(filter(None, self._shortages(mask(booking.slots) if booking else -1)))
        if site.is_simple:
            return [cause, self._behind(", and sched-simple lets no job pass another")]
        if request not in walk.passed:
            rule = f", and backfill looks no further than the queue-depth of {policy.depth}"
            fcfs = ", and the fcfs policy lets no job pass another"
            return [cause, self._behind(fcfs if policy.name == "fcfs" else rule)]
        if booking is None:
            return [cause or self._obstacle(), cause and self._behind("")]
        outlook = "There is no estimate of its start, since it waits for a job that has no time limit."
        if booking.start < NEVER:
            outlook = f"It should start in {_span(booking.start - site.now, ceil)}, going by time limits."
        return [cause or self._obstacle(), outlook]

    def _behind(self, rule: str) -> str:
        request = self._request
        line = sorted([*self._walk.passed, *self._walk.unseen], key=place_in_line)
        ahead = [f58(each.job) for each in line[: line.index(request)] if each.line == request.line]
        return f"It is behind {some_of(ahead)}{rule}; a higher urgency would move it up." if ahead else ""

    def _obstacle(self) -> str:
        """The first planned start that a job would run into."""
        site, request, profile = self._site, self._request, self._walk.profile
        ranks = site.unreserved(request, site.now) & self._claims.unclaimed(request)
        room = site.room(self._shape, ranks, self._load)
        behind = {each.job for each in self._walk.passed[self._walk.passed.index(request) :]}
        for start in sorted({each.start for each in profile.bookings.values()}):
            if start >= end_of(request, site.now):
                break
            until = profile.times[profile.times.index(start) + 1] if start < NEVER else inf
            before, room = room, site.room(self._shape, ranks, profile.peak(site.now, until))
            if not room:
                jobs = [
                    f58(job)
                    for job, each in profile.bookings.items()
                    if each.start == start and job not in behind
                    if self._shape.pools or each.slots.keys() & before
                ]
                limit = f"under {_span(start - site.now, floor)}" if start < NEVER else "(-t)"
                text = f"What it needs is free, but held back for {some_of(jobs) or 'a job ahead of it'}."
                return f"{text} With a time limit {limit} it could start now."
        return ""

    def _only(self, *parts: str) -> Load:
        kept = {*parts, *(range(8) if "GPUs" in parts else ())}
        return {key: amount for key, amount in self._load.items() if key[1] in kept}

    def _shortages(self, planned: int) -> list[str]:
        site, shape = self._site, self._shape
        ranks, pools = self._useful & site.up, [name for name, _ in shape.pools]
        if site.room(shape, ranks, self._only(*pools)):
            return [self._short_on_nodes(shape, pools, planned)]
        alone = [
            each
            for each in shape.pools
            if not site.room(replace(shape, pools=(each,)), ranks, self._only(*pools))
        ]
        short = dict(alone or shape.pools)
        holders = [
            site.holdings[job]
            for job, load in site.loads.items()
            if any((rank, name) in load for name in short for rank in (INSTANCE, *ids(ranks)))
        ]
        needs = joined([f"{amount} of {name}" for name, amount in short.items()])
        return [
            f"It needs {needs}, and waits for units held by {self._names(holders)}.",
            self._short_on_nodes(replace(shape, pools=()), [], planned),
        ]

    def _short_on_nodes(self, shape: Shape, pools: list[str], planned: int) -> str:
        site, ranks = self._site, self._useful & self._site.unreserved(self._request, self._site.now)
        if site.room(shape, ranks, self._load):
            return ""
        asks = {
            "cores": 1,
            "GPUs": shape.gpus_per_slot,
            "memory": shape.memory_per_node + shape.memory_per_core,
        }
        asked = [part for part, amount in asks.items() if amount]
        short = [part for part in asked if not site.room(shape, ranks, self._only(part, *pools))] or asked
        short, what = (["cores"], "nodes") if site.is_exclusive(shape) else (short, joined(short))
        holders = [
            site.holdings[job]
            for job, load in site.loads.items()
            if any(load.get((rank, part)) for part in short for rank in ids(self._useful & site.up))
        ]
        return f"It needs {self._needs}, and waits for {what} held by {self._names(holders, planned)}."

    def _names(self, holders: list[Holding], planned: int = -1) -> str:
        """Those on the job's planned nodes come first, and then those that end soonest."""
        ranked = sorted(
            (not int(each.resources.ranks) & planned, each.resources.expiration or inf, each.job)
            for each in holders
        )
        return some_of(
            [f58(job) + " (past its time limit)" * (end <= self._site.now) for _, end, job in ranked]
        )
