"""Cut a failing run down to a short script that fails in the same way, and read such a script back."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fluxlite.errors import Error
from fluxlite.formats.text import nearest, printable, quoted
from fluxlite.sim.cluster.context import Program
from fluxlite.sim.eventlogs.history import Violation
from fluxlite.sim.faults import MOMENTS, TIMED_FAULTS
from fluxlite.sim.features.registry import FEATURES
from fluxlite.sim.features.script import Script, Step, Strike, Submission
from fluxlite.sim.features.workload import jobspec
from fluxlite.sim.seeds import run_script
from fluxlite.sim.trials import registry as trials

Item = TypeVar("Item")

MOST_RUNS = 250

# A script names the simulator's own plugins and units in a way that holds wherever fluxlite is installed.
OWN_FOLDER = msgspec.json.encode(f"{Path(__file__).parent}/").removesuffix(b'"')
OWN_FOLDER_IN_SCRIPTS = b'"$SIM/'
MOST_BYTES = 16 << 20


def _kind(violation: Violation) -> tuple[str, str]:
    """What stays the same when ids, times and ranks change."""
    lines = violation.text.strip().splitlines()
    return violation.invariant, re.sub(r"ƒ\w+|[\d.]+", "", lines[-1])[:40]


def _thin_out(items: list[Item], still_fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Leave out halves, then quarters, and so on. The last go first: they may follow the failure."""
    size = len(items)
    while size:
        for start in reversed(range(0, len(items), size)):
            if still_fails(rest := items[:start] + items[start + size :]):
                items = rest
        size = min(size // 2, len(items))
    return items


def shrink_trial(run: trials.Run, violation: Violation) -> trials.Run:
    def still_fails(moves: list[int]) -> bool:
        found = trials.run(replace(run, moves=moves))
        return found is not None and _kind(found) == _kind(violation)

    while (fewer := _thin_out(run.moves, still_fails)) != run.moves:
        run = replace(run, moves=fewer)
    return run


class Shrinker:
    def __init__(self, script: Script, violation: Violation) -> None:
        self.script = script
        self._kind = _kind(violation)
        self._runs = 0

    def shrink(self) -> Script:
        before = None
        while before is not self.script:
            before = self.script
            self._thin_out(self.script.steps, lambda steps: replace(self.script, steps=steps))
            self._thin_out(list(self.script.scenario.chances.items()), self._with_chances)
        self._thin_out(list(self.script.scenario.features.items()), self._with_features)
        for index in range(len(self.script.steps)):
            while any(self._try_step(index, step) for step in _simpler(self.script.steps[index])):
                pass
        return self.script

    def _with_chances(self, chances: list[tuple[str, float]]) -> Script:
        return replace(self.script, scenario=replace(self.script.scenario, chances=dict(chances)))

    def _with_features(self, features: list[tuple[str, float]]) -> Script | None:
        needed = {
            TIMED_FAULTS[step.fault][0].__name__ for step in self.script.steps if isinstance(step, Strike)
        }
        if not features or not needed <= dict(features).keys():
            return None
        return replace(self.script, scenario=replace(self.script.scenario, features=dict(features)))

    def _try_step(self, index: int, step: Step) -> bool:
        steps = self.script.steps
        return self._try(replace(self.script, steps=[*steps[:index], step, *steps[index + 1 :]]))

    def _thin_out(self, items: list[Item], make: Callable[[list[Item]], Script | None]) -> None:
        _thin_out(items, lambda rest: self._try(make(rest)))

    def _try(self, script: Script | None) -> bool:
        if script is None or self._runs == MOST_RUNS:
            return False
        self._runs += 1
        violation = run_script(script).context.violation
        if violation is None or _kind(violation) != self._kind:
            return False
        self.script = script
        return True


def _simpler(step: Step) -> Iterator[Step]:
    if isinstance(step, Strike):
        if step.message or step.steps:
            yield replace(step, message="", steps=0)
        return
    if step != (plain := Submission(step.at, step.number, step.seconds, seed=step.seed)):
        yield plain
        for name in step.__struct_fields__:
            if getattr(step, name) != getattr(plain, name):
                yield replace(step, **{name: getattr(plain, name)})
        for key in step.system:
            yield replace(step, system={other: step.system[other] for other in step.system if other != key})


def encode(script: Script | trials.Run) -> str:
    """JSON, with a line for each step."""
    if isinstance(script, trials.Run):
        return _json(script)
    steps = ",\n".join(f"  {_json(step)}" for step in script.steps)
    return _json(replace(script, steps=[])).replace('"steps":[]', f'\n "steps":[\n{steps}\n ]')


def _json(value: object) -> str:
    return msgspec.json.encode(value).replace(OWN_FOLDER, OWN_FOLDER_IN_SCRIPTS).decode()


def read(path: str) -> Script | trials.Run:
    try:
        with Path(path).open("rb") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise Error(f"{printable(path)}: a script is {MOST_BYTES >> 20}M at most")
        text = text.removeprefix(b"\xef\xbb\xbf").replace(OWN_FOLDER_IN_SCRIPTS, OWN_FOLDER)
        is_trial = "trial" in msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        script: Script | trials.Run = msgspec.json.decode(text, type=trials.Run if is_trial else Script)
    except OSError as error:
        raise Error(f"{printable(path)}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{printable(path)}: {error}") from None
    for problem in _problems(script):
        raise Error(f"{printable(path)}: {problem}")
    return script


def _problems(script: Script | trials.Run) -> Iterator[str]:
    if isinstance(script, trials.Run):
        if script.trial not in trials.TRIALS:
            yield f"there is no trial named {quoted(script.trial)}{nearest(script.trial, trials.TRIALS)}"
        return
    features, nodes = script.scenario.features, script.scenario.nodes
    names: list[tuple[str, str, list[str]]] = [
        ("feature", name, [each.__name__ for each in FEATURES]) for name in features
    ]
    if not nodes:
        yield "it has no nodes"
    for step in script.steps:
        if not 0 <= step.rank < len(nodes):
            yield f"it has no rank {step.rank}"
        if isinstance(step, Submission):
            names += [("field of a program", key, list(Program._fields[3:])) for key in step.program]
            names += [
                ("field of a shape", key, list(inspect.signature(jobspec).parameters)[1:-1])
                for key in step.shape
            ]
            continue
        own = [
            name
            for name, (feature, _) in TIMED_FAULTS.items()
            if feature.__name__ in features or not features
        ]
        names += [("fault among its features", step.fault, own), ("message", step.message, ["", *MOMENTS])]
    for what, name, known in names:
        if name not in known:
            yield f"there is no {what} named {quoted(name)}{nearest(name, known)}"
