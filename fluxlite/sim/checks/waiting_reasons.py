"""The scheduler's part of `why`: what a job needs, what it lacks, who has that, and who is ahead of it."""

import re
from collections.abc import Callable, Iterator
from math import ceil, floor, inf

from msgspec.structs import replace

from fluxlite.formats import hostlist, idset, jobid, size
from fluxlite.formats.jobid import f58
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import Ranks
from fluxlite.messages.sched import Alloc, Holding
from fluxlite.sim.checks import fitting
from fluxlite.sim.checks.capacity import PARTS, Capacity
from fluxlite.sim.checks.first_in_line import FirstInLine
from fluxlite.sim.checks.scheduling import place_in_line

Claim = tuple[str, bool]  # A phrase, and whether the answer must have it or must not.

MOST_NAMED = 3


def joined(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some_of(names: list[str]) -> str:
    others = [counted(len(names) - MOST_NAMED, "other job")] * (len(names) > MOST_NAMED)
    return joined([*names[:MOST_NAMED], *others])


def amount_in_words(cores: int, gpus: int, memory: int) -> str:
    parts = (
        counted(cores, "core"),
        gpus and counted(gpus, "GPU"),
        memory and f"{size.encode(memory)} of memory",
    )
    return joined([part for part in parts if part])


def needs_in_words(shape: Shape) -> str:
    slots = shape.nslots // shape.nnodes if shape.nnodes else 1
    cores, gpus, tasks = slots * shape.cores_per_slot, slots * shape.gpus_per_slot, f"{shape.nslots} tasks"
    memory = cores * shape.memory_per_core
    if shape.exclusive:
        return counted(shape.nnodes, "whole node")
    if shape.gpu_share:
        return f"{counted(shape.cores_per_slot, 'core')} and {shape.gpu_share / 1000:g} of a GPU"
    if shape.nnodes or shape.nslots == 1:
        on_each = f" on each of {shape.nnodes} nodes" * (shape.nnodes > 1)
        return amount_in_words(cores, gpus, memory + shape.memory_per_node) + on_each
    if shape.memory_per_node:
        each = amount_in_words(cores, gpus, memory)
        return f"{each} for each of {tasks}, with {size.encode(shape.memory_per_node)}"
    if (cores, gpus, memory) == (1, 0, 0):
        return f"{shape.nslots} cores"
    return f"{amount_in_words(cores, gpus, memory)} for each of {tasks}"


def _named(answer: str, after: str) -> tuple[list[int], int]:
    """The jobs that it names after these words, and how many it says that there are."""
    found = re.search(rf"{after} (ƒ[^.;]*)", answer)
    jobs = [jobid.parse(word) for word in re.findall(r"ƒ\w+", found[1])] if found else []
    others = found and re.search(r"(\d+) other job", found[1])
    return jobs, len(jobs) + (int(others[1]) if others else 0)


class WaitingReasons:
    """The claims about one answer."""

    def __init__(self, first: FirstInLine, capacity: Capacity, request: Alloc, answer: str) -> None:
        self._first, self._capacity, self._request, self._answer = first, capacity, request, answer
        self._holdings = first.holdings()
        self._held = [each.resources for each in self._holdings]
        whole = {node.rank: node for node in fitting.nodes_of(capacity.view.cluster, {})}
        plain = Alloc(0, 0, request.queue, _without_pools(request.shape), 0)
        self._useful = [
            node for node in capacity.view.allowed(request) if capacity.slots_on(plain, whole[node.rank], ())
        ]

    def claims(self, waiting: dict[int, Alloc]) -> Iterator[Claim]:
        capacity, request, claims = self._capacity, self._request, self._first.claims()
        is_possible = capacity.fits(request, (), None)
        yield "It holds up no other job", not is_possible
        yield "about to start", False
        if not is_possible:
            yield from self._impossible()
        elif request.job in claims:
            victims = [each for each in self._holdings if each.grant in claims[request.job].victims]
            yield "It starts when the jobs that are being preempted", not victims
            yield from self._holders("It has preempted", victims)
        elif not capacity.fits(request, (), capacity.now):
            yield f"It needs {needs_in_words(request.shape)}", True
            yield "Other jobs may pass it", True
            yield from self._reservations(is_each_named=False)
        else:
            yield from self._shortage()
            yield from self._out_of_service()
            yield from self._reservations(is_each_named=True)
            yield from [] if claims else [("after a preemption", False)]
            if not claims and not capacity.reservations:
                yield from self._outlook(waiting)

    def _small_pools(self) -> list[tuple[str, int]]:
        lacks, ranks = self._capacity.lacks, [node.rank for node in self._useful]
        return [each for each in self._request.shape.pools if all(lacks(*each, (), rank) for rank in ranks)]

    def _impossible(self) -> Iterator[Claim]:
        if self._capacity.view.cluster.unknown:
            return
        if small := self._small_pools():
            name, amount = small[0]
            yield f"It needs {amount} of {name}, but", True
            if (pool := self._capacity.pools.get(name)) is not None:
                yield "none of its nodes" if pool.total is None else f"total is now {pool.total}.", True
            return
        yield f"It needs {needs_in_words(self._request.shape)}", True
        yield from self._out_of_service()
        drained = [node.rank for node in self._useful if self._first.record.nodes[node.rank].drained]
        yield f"resource undrain {idset.encode(drained)}`" if drained else "undrain", bool(drained)

    def _out_of_service(self) -> Iterator[Claim]:
        view, answer = self._capacity.view, self._answer
        if view.cluster.unknown or "others are down too" in answer:
            return
        missing = view.availability.missing_gpus if self._request.shape.gpus_per_slot else {}
        due = {
            f"node{node.rank}"
            for node in self._useful
            if not view.availability.up >> node.rank & 1 or node.rank in missing
        }
        clauses = re.findall(r"(node(?:\d|\[[\d,-]+\])) (is|are) ", answer)
        named = {host for hosts, _ in clauses for host in hostlist.decode(hosts)}
        yield from ((f"{host} is down", True) for host in due - named)
        yield from ((f"{hosts} {verb} ", ("[" in hosts) == (verb == "are")) for hosts, verb in clauses)
        yield from ((hosts, set(hostlist.decode(hosts)) <= due or bool(missing)) for hosts, _ in clauses)

    def _reservations(self, is_each_named: bool) -> Iterator[Claim]:
        capacity, now = self._capacity, self._capacity.now
        ranks, near = (
            Ranks(sum(1 << node.rank for node in self._useful)),
            capacity.in_the_way(self._request, now),
        )
        for each in capacity.reservations if not capacity.view.cluster.unknown else ():
            if each not in near or not each.ranks & ranks:
                yield f"reservation {each.name} ", False
            elif each.end > now and (is_each_named or f"reservation {each.name} " in self._answer):
                hosts = self._first.world.hosts.encode(each.ranks & ranks)
                if each.start > now:
                    yield (
                        f"reservation {each.name} takes {hosts} in {_seconds(each.start - now, floor)}",
                        True,
                    )
                else:
                    yield f"{each.name} has {hosts} for another {_seconds(each.end - now, ceil)}", True

    def _shortage(self) -> Iterator[Claim]:
        capacity, request, held, shape = self._capacity, self._request, self._held, self._request.shape
        lacks_units = not capacity.fits(request, held, None, ["pools"])
        yield "waits for units held by", lacks_units
        if lacks_units:
            users = {each.job for each in self._holdings for units in each.resources.pools}
            yield from ((f58(job), job in users) for job in _named(self._answer, "units held by")[0])
            return
        asked = [
            part
            for part, amount in zip(
                PARTS, (1, shape.gpus_per_slot, shape.memory_per_node + shape.memory_per_core), strict=True
            )
            if amount
        ]
        is_short = not capacity.fits(request, held, capacity.now)
        yield "held by", is_short
        if not is_short:
            return
        short = [part for part in asked if not capacity.fits(request, held, capacity.now, [part, "pools"])]
        short = ["cores"] if capacity.is_exclusive(request) else short or asked
        what = "nodes" if capacity.is_exclusive(request) else joined(short)
        yield f"It needs {needs_in_words(shape)}", True
        yield f"waits for {what} held by", True
        ranks = [node.rank for node in self._useful if capacity.view.availability.up >> node.rank & 1]
        holders = [
            each
            for each in self._holdings
            for groups in [list(filter(None, map(each.resources.on, ranks)))]
            if any(group[1 + PARTS.index(part)] for group in groups for part in short)
        ]
        yield from self._holders("held by", holders)

    def _holders(self, words: str, holders: list[Holding]) -> Iterator[Claim]:
        named, count = _named(self._answer, words)
        is_right = count == len(holders) and len(named) == min(count, MOST_NAMED)
        yield words, bool(holders) and is_right and {*named} <= {each.job for each in holders}
        for job in named:
            ends = {
                0 < each.resources.expiration <= self._capacity.now for each in holders if each.job == job
            }
            if len(ends) == 1:
                yield f"{f58(job)} (past its time limit)", ends.pop()

    def _outlook(self, waiting: dict[int, Alloc]) -> Iterator[Claim]:
        capacity, request, view = self._capacity, self._request, self._capacity.view
        line = list(self._first.line(capacity))
        if len(line) < len(waiting) and "SmallBuffers" in self._first.world.scenario.features:
            return  # The scheduler may have set aside all that one turn allows, before it came to this job.
        ahead = [each for each in line if place_in_line(each) < place_in_line(request)]
        in_queue = [f58(each.job) for each in ahead if each.line == request.line]
        (depth, planned), is_short = view.depths(request.queue), "held by" in self._answer
        is_planned = len(in_queue) < min(depth, planned)
        is_behind = len(in_queue) >= depth or (bool(in_queue) and is_short and not is_planned)
        yield "It is behind", is_behind
        if is_behind and len(line) == len(waiting):  # The count may include jobs that will be set aside.
            yield f"It is behind {some_of(in_queue)}", True
        yield from (
            (f58(job), job in [each.job for each in ahead]) for job in _named(self._answer, "behind")[0]
        )
        if view.is_simple:
            pools = dict(request.shape.pools).keys()
            rivals = [
                each for each in ahead if each.queue != request.queue and pools & dict(each.shape.pools)
            ]
            yield from [("It shares a pool with", True)] if rivals else ()
            return
        yield "fcfs policy" if depth == 1 else f"queue-depth of {depth}", len(in_queue) >= depth
        yield "held back for", not is_short and len(in_queue) < depth
        yield from ((f58(job), job in waiting) for job in _named(self._answer, "held back for")[0])
        yield from [] if is_planned else [("It should start in", False)]
        if len(ahead) > 1:
            return
        start = capacity.earliest([*ahead, request][0], self._first.releases())
        if not ahead:
            yield "There is no estimate", start == inf
            yield f"It should start in {_seconds(start - capacity.now, ceil)}", start < inf
        elif "held back for a job ahead of it" in self._answer and not is_planned:
            # It first meets the planned start of a job behind it, so the limit is shorter than need be.
            yield "a job ahead of it", any(each.line != request.line for each in line if each not in ahead)
        elif "held back for" in self._answer and not is_planned:
            limit = "(-t)" if start == inf else f"under {_seconds(start - capacity.now, floor)}"
            yield f"held back for {f58(ahead[0].job)}. With a time limit {limit}", True


def _seconds(seconds: float, rounded: Callable[[float], int]) -> str:
    """Nothing for a minute or more, which has other units."""
    return f"{rounded(seconds) or seconds:.2g}s" if seconds < 60 else ""


def _without_pools(shape: Shape) -> Shape:
    return replace(shape, pools=())
