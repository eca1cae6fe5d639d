"""One seed, from its first job to its result."""

import traceback
from collections import Counter
from collections.abc import Callable, Container, Iterator
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from fluxlite.broker import slices
from fluxlite.broker.virtual import EPOCH
from fluxlite.config import load
from fluxlite.errors import Error
from fluxlite.formats import duration
from fluxlite.sim.checks import ending, registry
from fluxlite.sim.cluster.scenario import SECONDS_PER_JOB, Hardware, Options, Scenario
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Violation
from fluxlite.sim.faults import Faults
from fluxlite.sim.features.feature import Feature
from fluxlite.sim.features.registry import FEATURES
from fluxlite.sim.features.script import Script, Strike
from fluxlite.sim.features.workload import Workload
from fluxlite.sim.trials import registry as trials

SPARSENESS = 1.0, 1.2, 1.5
LEANS = 0.5, 1.0, 1.0, 3.0
OUTSIDE_CHANCES = {"outside service fails": 0.2, "outside service hangs": 0.1}
ROUND_S = 3.0  # How often the operator makes repairs.
MILESTONES = "submit", "depend", "alloc", "start", "finish", "free", "clean"  # A job has only so many.


class SeedResult(NamedTuple):
    seed: int
    violation: Violation | None
    eventlogs: dict[int, bytes]  # Of the jobs that the violation names.
    injected: Counter[str]
    reached: Counter[str]
    calls: Counter[str]
    marked: Counter[str]
    refusals: Counter[str]
    seconds: float
    script: Script | trials.Run | None  # If it has failed.
    trials: int = 0


def focus_of(seed: int) -> type[Feature]:
    """Each feature takes its turn, so that any short range of seeds leans hard on all."""
    turn = seed - seed // trials.SEEDS_APART  # Those that run trials do not use up a turn.
    return FEATURES[turn % len(FEATURES)]


def _draw_features(
    random: Random, focus: type[Feature], forced: Container[str]
) -> dict[type[Feature], float]:
    sparseness = random.choice(SPARSENESS)
    return {
        kind: max(LEANS) if kind is focus else random.choice(LEANS)
        for kind in FEATURES
        if random.random() < kind.share**sparseness or kind is focus or kind.__name__ in forced
    }


def draw_scenario(seed: int, options: Options) -> Scenario:
    random = Random(seed)
    if "fake-resources" in load.merge(options.overrides):
        raise Error("--conf: a seed picks its own nodes, so fake-resources is for --swf alone")
    kinds = [Hardware(random.choice([(4,), (2, 2), (4, 4), (3, 3)])) for _ in range(2)]
    features = _draw_features(random, focus_of(seed), options.features)
    scenario = Scenario(
        nodes=tuple(random.choice(kinds) for _ in range(random.choice([1, 2, 2, 3, 3, 4]))),
        chances={
            name: round(most * random.uniform(0.2, 1) * lean, 4)
            for kind, lean in features.items()
            for name, most in kind.chances.items()
            if random.random() < 0.7 or lean == max(LEANS)
        },
        lag_s=random.choice([0.002, 0.02, 0.05, 0.1]),
        latency_s=random.choice([0.001, 0.01, 0.03]),
        options=options,
        features={kind.__name__: lean for kind, lean in features.items()},
    )
    if options.stand_ins:
        scenario.chances.update(
            {name: round(most * random.random(), 4) for name, most in OUTSIDE_CHANCES.items()}
        )
    for kind in features:
        scenario = kind.draw(random, scenario)
    return scenario


def _empty_script(seed: int, options: Options) -> Script:
    return Script(draw_scenario(seed, options), options.jobs * SECONDS_PER_JOB, seed=seed)


def run_seed(seed: int, options: Options, trace: Callable[[str], object] | None = None) -> World:
    return run_script(_empty_script(seed, options), trace, draw_steps=True)


def run_script(
    script: Script, trace: Callable[[str], object] | None = None, *, draw_steps: bool = False
) -> World:
    """With `draw_steps`, the script's jobs and faults are first drawn, and put in it."""
    random, options, seconds = Random(-script.seed), script.scenario.options, script.seconds
    world = World(script.scenario, random, trace)
    registry.attach(world)
    world.marked.update({mark.option: 0 for mark in options.marks})
    # The work here is far less than a real slice, so faults would never come between two.
    small_slices = patch.object(slices, "SLICE_COST", random.choice([1, 60, slices.SLICE_COST]))
    with options.confined(world.calls, world.context.injects), small_slices, world:
        world.context.note(None, "scenario", repr(world.scenario))
        workload = Workload(world)
        faults = Faults(world, workload)
        if draw_steps:
            random.seed(f"steps of {script.seed}")
            workload.draw(options.jobs, seconds * 0.8, [each.shape for each in faults.features.values()])
            strikes = faults.draw(round(seconds * random.choice([0.3, 1, 2, 4])), seconds)
            script.steps = sorted([*workload.planned, *strikes], key=lambda step: step.at)
        random.seed(f"run of {script.seed}")
        for step in script.steps:
            world.clock.after(step.at, faults.aim if isinstance(step, Strike) else workload.play, step)
        for feature in faults.features.values():
            feature.start()
        try:
            while world.clock.now < EPOCH + seconds and world.context.violation is None:
                world.clock.run(ROUND_S)
                faults.undrain()
            recover(world, faults)
        except Error as error:  # Such as a broker that started once, and fails to start again.
            world.context.fail("error", str(error))
        except Exception:
            world.context.fail("error", traceback.format_exc())
    return world


def recover(world: World, faults: Faults) -> None:
    """Stop the faults, and demand that everything ends."""
    faults.stop()
    clock, patience_s = world.clock, world.scenario.options.patience_s
    milestones, began, progressed = 0, clock.now, clock.now
    while world.context.violation is None:
        faults.repair()
        clock.run(ROUND_S)
        if milestones < (milestones := sum(world.checker.reached[name] for name in MILESTONES)):
            progressed = clock.now
        for problem in ending.unstopped(world, began):
            world.context.fail(problem.invariant, problem.text, *problem.jobs)
        if (left := next(_unfinished(world), None)) is None:
            for problem in _omissions(world):
                world.context.fail(problem.invariant, problem.text, *problem.jobs)
            return
        if clock.now >= progressed + patience_s:
            waited = f"no job has got further in {duration.encode(patience_s)} (see --patience)"
            world.context.fail(left.invariant, f"{left.text}; {waited}", *left.jobs)


def _unfinished(world: World) -> Iterator[Violation]:
    yield from ending.unfinished(world)
    for unfinished in world.context.hooks.unfinished:
        yield from unfinished()


def _omissions(world: World) -> Iterator[Violation]:
    yield from ending.omissions(world)
    for omissions in world.context.hooks.omissions:
        yield from omissions()


def check_seed(seed: int, options: Options, trace: Callable[[str], object] | None = None) -> SeedResult:
    if options.trials and (runs := trials.draw(seed)):
        return check_trials(seed, runs, trace)
    return check_script(_empty_script(seed, options), trace, draw_steps=True)


def check_trials(seed: int, runs: list[trials.Run], trace: Callable[[str], object] | None) -> SeedResult:
    none = Counter[str]()
    passed = SeedResult(seed, None, {}, none, none, none, none, none, 0.0, None, len(runs))
    for run in runs:
        if violation := trials.run(run, trace):
            return passed._replace(violation=violation, script=run)
    return passed


def check_script(
    script: Script, trace: Callable[[str], object] | None = None, *, draw_steps: bool = False
) -> SeedResult:
    world = run_script(script, trace, draw_steps=draw_steps)
    violation, eventlogs = world.context.violation, world.checker.eventlogs
    named = {job: eventlogs[job] for job in (violation.jobs if violation else ()) if job in eventlogs}
    return SeedResult(
        script.seed,
        violation,
        named,
        world.context.injected,
        world.checker.reached,
        world.calls,
        world.marked,
        world.refusals,
        world.clock.now - EPOCH,
        script if violation else None,
    )
