"""Every kind of trial, and how a seed draws and runs some."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from random import Random

import msgspec

from fluxlite.sim.eventlogs.history import Violation
from fluxlite.sim.trials.job_manager.registry import JOB_MANAGER
from fluxlite.sim.trials.nodes.registry import NODES
from fluxlite.sim.trials.scheduler.gpu_books import GpuBooks
from fluxlite.sim.trials.scheduler.kinds import MIXES
from fluxlite.sim.trials.scheduler.victim_sets import VictimSets
from fluxlite.sim.trials.trial import Broken, Note, Trial

SCHEDULERS: tuple[type[Trial], ...] = (*MIXES, GpuBooks, VictimSets)

AREAS = NODES, JOB_MANAGER, SCHEDULERS, JOB_MANAGER  # They take turns. The job manager has the most code.
TRIALS = {kind.__name__: kind for area in AREAS for kind in area}
SEEDS_APART = 2
GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread most evenly between whole numbers.


class Run(msgspec.Struct, forbid_unknown_fields=True):
    """One trial, as a script has it."""

    trial: str
    seed: int  # For how it begins.
    moves: list[int]  # The seed of each.


def draw(seed: int) -> list[Run]:
    """None, if the seed is one for a cluster."""
    turn, rest = divmod(seed, SEEDS_APART)
    random, area = Random(seed), AREAS[turn % len(AREAS)]
    return [
        Run(kind.__name__, random.getrandbits(32), [random.getrandbits(24) for _ in range(kind.moves)])
        for kind in (() if rest else _due(area, turn * AREAS.count(area) // len(AREAS)))
    ]


def _due(area: tuple[type[Trial], ...], turn: int) -> Iterator[type[Trial]]:
    """Kinds that run less than once a seed take turns, so that each has its share of any short range."""
    owed = turn * GOLDEN_RATIO % 1
    for kind in area:
        times, owed = divmod(owed + kind.per_seed, 1)
        yield from [kind] * int(times)


def run(planned: Run, trace: Note | None = None) -> Violation | None:
    random = Random(planned.seed)
    if trace:
        trace(f"TRIAL {planned.trial} {planned.seed}")
    try:
        with ExitStack() as at_exit:
            trial = TRIALS[planned.trial](random, trace, at_exit)
            for seed in planned.moves:
                random.seed(seed)
                trial.play()
            random.seed(planned.seed)
            trial.finish()
    except Broken as broken:
        return broken.violation
    except Exception:
        return Violation("error", traceback.format_exc())
    return None
