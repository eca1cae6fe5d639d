"""Every kind of trial, and how a seed draws and runs some."""

import traceback
from contextlib import ExitStack
from random import Random

import msgspec

from fluxlite.sim.eventlogs.history import Violation
from fluxlite.sim.trials.trial import Broken, Note, Trial

SCHEDULERS: tuple[type[Trial], ...] = ()

JOB_MANAGER: tuple[type[Trial], ...] = ()

NODES: tuple[type[Trial], ...] = ()

AREAS = SCHEDULERS, JOB_MANAGER, NODES  # They take turns.
TRIALS = {kind.__name__: kind for area in AREAS for kind in area}
SEEDS_APART = 3


class Run(msgspec.Struct, forbid_unknown_fields=True):
    """One trial, as a script has it."""

    trial: str
    seed: int  # For how it begins.
    moves: list[int]  # The seed of each.


def draw(seed: int) -> list[Run]:
    """None, if the seed is one for a cluster."""
    turn, rest = divmod(seed, SEEDS_APART)
    random = Random(seed)
    return [
        Run(kind.__name__, random.getrandbits(32), [random.getrandbits(24) for _ in range(kind.moves)])
        for kind in (() if rest else AREAS[turn % len(AREAS)])
        for _ in range(kind.per_seed)
    ]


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
