"""The two collections in which quotas keep waiting jobs, compared with a dict and a set."""

from contextlib import ExitStack
from random import Random

from fluxlite.formats.sorted_keys import SortedKeys
from fluxlite.plugins.jobtap.sized_queue import SizedQueue
from fluxlite.plugins.jobtap.sorted_keys import start_order
from fluxlite.sim.trials.trial import Note, Trial, expect, move

IDS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 2**63, 2**64 - 1]
PRIORITIES = 0, 1, 2, 2**32 - 1


class WaitingOrders(Trial):
    moves, per_seed = 65, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("formats.sorted_keys.PAGE_KEYS", 2)
        self.most_cores = random.randrange(9)
        self.queue, self.keys = SizedQueue(self.most_cores), SortedKeys()
        self.jobs: dict[int, tuple[int, int, int]] = {}  # Each one's priority, cores and GPUs.

    def play(self) -> None:
        self.act()
        line = sorted(self.jobs, key=lambda id: (-self.jobs[id][0], id))
        first = start_order(line[0], self.jobs[line[0]][0]) if line else None
        expect("order", "the first, and how many", (self.keys.first, len(self.queue)), (first, len(line)))
        cores, gpus = self.random.randint(0, self.most_cores), self.random.randrange(3)
        fitting = (id for id in line if self.jobs[id][1] <= cores and self.jobs[id][2] <= gpus)
        expect("order", f"the first within {cores, gpus}", self.queue.first(cores, gpus), next(fitting, None))

    def _remove(self, id: int) -> None:
        expect("order", f"{id} is there", id in self.queue, id in self.jobs)
        self.queue.remove(id)
        if id in self.jobs:
            self.keys.remove(start_order(id, self.jobs.pop(id)[0]))

    @move(4)
    def add(self) -> None:
        choice = self.random.choice
        self._remove(id := choice(IDS))
        self.jobs[id] = (
            choice(PRIORITIES),
            choice([1, 1, 99, self.random.randrange(10)]),
            choice([0, 0, 1, 2]),
        )
        self.queue.add(id, *self.jobs[id])
        self.keys.add(start_order(id, self.jobs[id][0]))

    @move(2)
    def remove(self) -> None:
        self._remove(self.random.choice(IDS))

    @move(0.3)
    def churn(self) -> None:
        """Jobs come and go behind the first, and leave stale entries."""
        for id in range(100, 105 + 4 * len(self.jobs)):
            self.queue.add(id, 0, 1, 0)
            self.queue.remove(id)
