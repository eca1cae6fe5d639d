"""What is held of each GPU at several planned starts, to the thousandth."""

from contextlib import ExitStack
from itertools import product
from random import Random

from fluxlite.formats.hostlist import Hosts
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import GpuShare, Group
from fluxlite.messages.resource import Cluster, NodeKind
from fluxlite.plugins.sched_common.free_counts import on_shared_gpus
from fluxlite.plugins.sched_common.graph import Graph
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.trials.scheduler.placing import Gpus
from fluxlite.sim.trials.scheduler.site import ids
from fluxlite.sim.trials.trial import Note, Trial, expect, move

RANKS, GPUS, CORES = range(2), range(3), 0b1111
PARTS = 250, 499, 500, 501, WHOLE
ALL = Ranks(0b11)


def _by_gpu(shares: list[GpuShare] | tuple[GpuShare, ...]) -> Gpus:
    return {(rank, gpu): part for ranks, gpu, part in shares for rank in ids(ranks)}


class GpuBooks(Trial):
    moves, per_seed = 14, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        cluster = Cluster(Hosts(["n0", "n1"]), (NodeKind(ALL, ((CORES, 0b111),), 0),), {}, {}, Ranks(0))
        self.graph = Graph(cluster, [Group(ALL, CORES, 0b111)], [], {}, tell_gpus_apart=True)
        self.moments = [self.graph.free.copy() for _ in range(2)]
        self.usages = [free.gpu_usage for free in self.moments if free.gpu_usage]
        self.held = [dict.fromkeys(product(RANKS, GPUS), 0) for _ in self.moments]
        for _ in range(5):
            self.change()

    def _room(self, rank: int, gpu: int) -> int:
        return WHOLE - max(held[rank, gpu] for held in self.held)

    @move(1)
    def change(self) -> None:
        choice = self.random.choice
        moment, rank, gpu, part = choice([0, 1]), choice(RANKS), choice(GPUS), choice([0, *PARTS])
        self.usages[moment].give([GpuShare(Ranks(1 << rank), gpu, self.held[moment][rank, gpu])])
        self.usages[moment].take([GpuShare(Ranks(1 << rank), gpu, part)])
        self.held[moment][rank, gpu] = part

    @move(2)
    def plan(self) -> None:
        """A job keeps the GPUs that it was to have if it can, and else takes the fullest that have room."""
        rank, part = self.random.choice(RANKS), self.random.choice(PARTS[:-1])
        if not (roomy := [gpu for gpu in GPUS if self._room(rank, gpu) >= part]):
            return
        ranks, old = Ranks(1 << rank), self.random.choice(GPUS)
        shape, had = Shape(0, 1, 1, 1, gpu_share=part), [GpuShare(ranks, old, part)]
        held = self.graph.would_hold(self.moments, [(ranks, 1)], shape, False, False, had)
        due = old if old in roomy else min(roomy, key=lambda gpu: self._room(rank, gpu))
        expect("resources", f"the GPU in place of {had}", _by_gpu(held.gpu_shares), {(rank, due): part})

    @move(1)
    def narrow(self) -> None:
        """Shares go to the GPUs that are shared already, if those will do."""
        part, nslots = self.random.choice(PARTS[:-1]), self.random.choice([1, 2])
        shape = Shape(0, nslots, 1, 1, gpu_share=part)
        rooms = {rank: [self._room(rank, gpu) for gpu in GPUS] for rank in RANKS}
        shared = {rank: sum(room // part for room in rooms[rank] if room < WHOLE) for rank in RANKS}
        due = {rank: min(slots, nslots) for rank, slots in shared.items() if slots}
        found = {
            rank: n
            for ranks, n in on_shared_gpus(self.moments, [(ALL, nslots)], shape)
            for rank in ids(ranks)
        }
        expect(
            "resources",
            "the slots",
            found,
            due if sum(due.values()) >= nslots else dict.fromkeys(RANKS, nslots),
        )

    @move(0.7)
    def hold_back(self) -> None:
        count, held = self.random.choice([1, 2]), self.held[0]
        ranks = Ranks(self.random.choice([0b01, 0b11]))
        emptiest = {rank: sorted(GPUS, key=lambda gpu: held[rank, gpu])[:count] for rank in ids(ranks)}
        found = _by_gpu(self.usages[0].emptiest(ranks, Shape(0, 1, 1, 1), count))
        expect(
            "order",
            "the emptiest",
            found,
            {(rank, gpu): WHOLE for rank in emptiest for gpu in emptiest[rank]},
        )
