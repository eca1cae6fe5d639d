"""What a seed picks: the cluster, its configuration, and which faults it suffers how often.

Each seed leaves out about half of the faults. With all of them at once, little work would get far
enough to meet the rarer ones.
"""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec

from fluxlite.config import load
from fluxlite.config.load import Document, Source
from fluxlite.errors import Error

GIB = 1 << 30
SECONDS_PER_JOB = 0.5  # How long jobs keep coming, and faults with them.
SCHEDULERS = ("sched-fluxion", "sched-simple")

# Faults that may strike whenever they have the opportunity, with the most that their chance can be.
CHANCES = {
    "message delayed": 0.03,
    "message reordered": 0.004,
    "message repeated": 0.5,
    "message dropped": 0.003,
    "submit repeated": 0.4,
    "cancel with grant in flight": 0.15,
    "update with grant in flight": 0.1,
    "shell does not start": 0.05,
    "task hangs": 0.08,
    "task ignores signals": 0.3,
    "task cannot be killed": 0.04,
    "prolog fails": 0.08,
    "prolog hangs": 0.03,
    "prolog overdue": 0.02,
    "epilog fails": 0.08,
    "epilog overdue": 0.04,
    "housekeeping fails": 0.08,
    "housekeeping overdue": 0.03,
    "GPU driver slow": 0.2,
}


class Hardware(NamedTuple):
    sockets: tuple[int, ...] = (4,)  # The cores of each.
    gpus: int = 0
    memory: int = 8 * GIB


class Options(msgspec.Struct, frozen=True):
    """What the command line adds to every seed."""

    jobs: int = 50
    overrides: tuple[Source, ...] = ()
    plugins: tuple[tuple[str, dict[str, str]], ...] = ()  # Each with its settings.
    attributes: tuple[tuple[str, object], ...] = ()  # Each of these, and of the next, is for some jobs.
    dependencies: tuple[dict[str, str], ...] = ()
    patience_s: float = 600.0  # For a job to get any further, once the faults have stopped.

    def confined(self) -> AbstractContextManager[Counter[str]]:
        """Yields how often each callback of the plugins has been called."""
        if not self.plugins:
            return nullcontext(Counter())
        from fluxlite.sim.confinement import confined

        return confined([origin for origin, _ in self.plugins])

    def sources(self) -> list[Source]:
        if not self.plugins:
            return list(self.overrides)
        others = load.merge(self.overrides).get("job-manager", {}).get("plugins", [])
        ours = [{"load": origin, "conf": settings} for origin, settings in self.plugins]
        return [*self.overrides, Source("--jobtap", {"job-manager": {"plugins": [*others, *ours]}})]


class Scenario(msgspec.Struct, frozen=True):
    """The defaults make a quiet cluster, for a test to script."""

    nodes: tuple[Hardware, ...] = (Hardware(),)
    config: Document = {}
    chances: dict[str, float] = {}
    lag_s: float = 0.001  # From a broker's first input to its turn, in which others gather.
    latency_s: float = 0.001
    options: Options = Options()


def draw(random: Random, options: Options) -> Scenario:
    if "fake-resources" in load.merge(options.overrides):
        raise Error("--conf: a seed picks its own nodes, so fake-resources is for --swf alone")
    kinds = [
        Hardware(random.choice([(4,), (2, 2), (4, 4), (3, 3)]), random.choice([0, 2, 2, 4])) for _ in range(2)
    ]
    nodes = tuple(random.choice(kinds) for _ in range(random.choice([1, 2, 2, 3, 3, 4])))
    queues = {
        "queues": {"batch": {}, "debug": {}},
        "policy": {"jobspec": {"defaults": {"system": {"queue": "batch"}}}},
    }
    config = {
        "modules": {"alternatives": {"sched": SCHEDULERS[random.random() < 0.25]}},
        "tbon": {"lost-timeout": random.choice([6, 10, 16])},
        "job-manager": stages(random, options),
        **(queues if random.random() < 0.25 else {}),
    }
    chances = {name: most * random.random() for name, most in CHANCES.items() if random.random() < 0.5}
    lag_s, latency_s = random.choice([0.002, 0.02, 0.05, 0.1]), random.choice([0.001, 0.01, 0.03])
    return Scenario(nodes, retuned(random, config), chances, lag_s, latency_s, options)


def retuned(random: Random, config: Document) -> Document:
    """The same, with new values for what an operator may change under running jobs."""
    housekeeping = {
        "command": ["sleep", "0.2"],
        "timeout": random.choice([0, 3]),
        "release-after": random.choice([0, 1]),
    }
    tuning = {
        "exec": {"kill-timeout": random.choice([0.5, 2])},
        "job-manager": {
            "release-after": random.choice([0, 0.5, 2]),
            "housekeeping": housekeeping if random.random() < 0.2 else None,
        },
        "sched-fluxion-qmanager": {
            "queue-policy": random.choice(["fcfs", "easy", "easy", "hybrid", "conservative"])
        },
        "sched-fluxion-resource": {
            "match-policy": random.choice(["first", "first", "low", "high", "lonodex"])
        },
    }
    return load.merge([Source("", config), Source("", tuning)])


def stages(random: Random, options: Options) -> Document:
    """A site's own takes the place of ours, since the keys of the two may not go together."""
    drawn = {stage: _stage(random, stage) for stage in ("prolog", "epilog") if random.random() < 0.5}
    given = load.merge(options.overrides).get("job-manager")
    return {
        stage: table for stage, table in drawn.items() if not (isinstance(given, dict) and stage in given)
    }


def _stage(random: Random, stage: str) -> Document:
    table: Document = {"timeout": random.choice([0, 3]), "kill-timeout": 1}
    if random.random() < 0.15:
        table["cancel-on-exception"] = stage == "epilog"
    if random.random() < 0.2:
        return table | {"units": str(Path(__file__).with_name(f"{stage}.d"))}
    return table | {"command": ["sleep", "0.25"], "per-rank": random.random() < 0.85}
