"""The search for the cheapest victims alone, among more jobs than a whole scheduler's trial can afford."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import combinations
from random import Random
from typing import Any

from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages.sched import Holding
from fluxlite.plugins.sched_common import victims
from fluxlite.sim.trials.scheduler.claims import cost_of, spare_in_turn, work_of
from fluxlite.sim.trials.scheduler.site import ids
from fluxlite.sim.trials.trial import Broken, Note, Trial, expect, move

NOW = 100.0
NODES = 3
AGES_S = -1, 0, 0, 0.25, 0.5, 1, 2, 3, 7  # The clock may have been set back.


class FreeCores(list[int]):
    """By rank. It stands in for `FreeCounts`."""

    def copy(self) -> "FreeCores":
        return FreeCores(self)

    def give(self, sets: Iterable[ResourceSet], sign: int = 1) -> None:
        for resources in sets:
            [(ranks, cores, _, _)] = resources.groups
            for rank in ids(ranks):
                self[rank] += sign * cores.bit_count()

    def take(self, sets: Iterable[ResourceSet]) -> None:
        self.give(sets, -1)


class VictimSets(Trial):
    moves, per_seed = 10, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self._few, self._batch = random.choice([2, 3, 4]), random.choice([1, 2, 3, 64])
        self.shrink("plugins.sched_common.victims.FEW", self._few)
        self.shrink("plugins.sched_common.victims.BATCH", self._batch)

    def _draw_job(self, grant: int) -> Holding:
        choice = self.random.choice
        group = Group(Ranks(choice([1, 1, 2, 2, 4, 3])), choice([0b1, 0b1, 0b11, 0b111]))
        return Holding(
            grant, grant, ResourceSet((group,), starttime=NOW - choice(AGES_S)), "", choice([4, 4, 4, 8])
        )

    def _fits(self, free: Sequence[int]) -> bool:
        self._tries += 1
        return sum(cores // self._cores_per_slot for cores in free) >= self._nslots

    def _would_do(self, jobs: Iterable[Holding]) -> bool:
        free = self._free.copy()
        free.give(each.resources for each in jobs)
        return self._fits(free)

    @move(1)
    def search(self) -> None:
        random = self.random
        jobs = [self._draw_job(grant) for grant in range(random.randint(3, 8))]
        jobs.sort(key=lambda each: (each.priority, -each.resources.starttime))
        candidates = [None if self.chance(0.1) else each for each in jobs]
        self._free = FreeCores(int(self.chance(0.3)) for _ in range(NODES))
        self._nslots, self._cores_per_slot = random.choice([(1, 2), (1, 3), (1, 4), (2, 2), (3, 1), (5, 1)])
        if self.note:
            self.note(f"{self._nslots} x {self._cores_per_slot} cores, with {self._free} free: {candidates}")
        found, due = self._run(candidates), self._choose(candidates)
        expect(
            "preemption", "the cost of the victims", found and cost_of(found, NOW), due and cost_of(due, NOW)
        )
        if found and not self._would_do(found):
            raise Broken("preemption", f"the victims are not enough: {found}")

    def _run(self, candidates: list[Holding | None]) -> list[Holding] | None:
        search: Any = victims.cheapest
        steps = search(self._free.copy(), candidates, self._fits, NOW)
        try:
            while True:
                self._tries = 0
                cost = next(steps)
                expect(
                    "I8",
                    "a step costs less than its try",
                    cost < victims.TRIAL_COST * bool(self._tries),
                    False,
                )
        except StopIteration as stop:
            chosen: list[Holding] | None = stop.value
            return chosen

    def _choose(self, candidates: list[Holding | None]) -> list[Holding] | None:
        """It looks at one batch more than it needs. Among many, it takes the better of two greedy sets."""
        enough = (n for n in range(len(candidates) + 1) if self._would_do(filter(None, candidates[:n])))
        if not (count := next(enough, None)):
            return None if count is None else []
        seen = [*filter(None, candidates[: (-(-count // self._batch) + 1) * self._batch])]
        seen.sort(key=lambda each: (each.priority, work_of(each, NOW), each.grant))
        sets: list[Sequence[Holding]] = [spare_in_turn(seen, self._would_do)]
        pool = [each for each in seen if each.priority <= sets[0][-1].priority]
        if len(pool) <= self._few:
            sets += filter(self._would_do, (c for n in range(1, len(pool)) for c in combinations(pool, n)))
        elif len(sets[0]) > 1:
            sets.append(spare_in_turn(_by_node(pool), self._would_do))
        return list(min(sets, key=lambda some: cost_of(some, NOW)))


def _by_node(jobs: list[Holding]) -> list[Holding]:
    """Those on the nodes with the least work come first."""
    work = dict.fromkeys((each.resources.ranks for each in jobs), 0.0)
    for each in jobs:
        work[each.resources.ranks] += work_of(each, NOW)

    def key(job: Holding) -> tuple[float, ...]:
        ranks = job.resources.ranks
        return job.priority, work[ranks] / ranks.bit_count(), ranks.bit_length()

    return sorted(jobs, key=key)
