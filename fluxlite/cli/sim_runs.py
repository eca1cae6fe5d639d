"""What `fluxlite sim` runs and prints, once its options are checked."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from fluxlite.cli.sim_options import world_options
from fluxlite.sim import replay, shrink, swf, workers
from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.features.script import Script
from fluxlite.sim.report import Report
from fluxlite.sim.seeds import SeedResult, check_script, check_seed, check_trials


def replay_trace(args: Namespace) -> int:
    report = replay.replay(swf.read(args.swf), args.procs, world_options(args))
    print(json.dumps(report._asdict()) if args.json else report.table())
    return 0


def run_seeds(args: Namespace) -> int:
    report = Report()
    for result in _results(args):
        failure = report.add(result, partial(_replay_command, args))
        if failure and not args.json:
            print(failure, flush=True)
        if failure and len(report.failures) == 1 and not (args.no_shrink or args.trace or args.script):
            _shrink(result, report, args.json)
        if failure and not args.keep_going:
            break
    if args.script is None:
        report.check_coverage()
    print(json.dumps(report.to_json()) if args.json else report.summary())
    return 1 if report.failures else 0


def _shrink(result: SeedResult, report: Report, is_json: bool) -> None:
    assert result.script is not None and result.violation is not None
    if isinstance(result.script, Script):
        script = shrink.Shrinker(result.script, result.violation).shrink()
        text, steps = shrink.encode(script), f"{len(script.steps)} of its {len(result.script.steps)} steps"
    else:
        run = shrink.shrink_trial(result.script, result.violation)
        text, steps = shrink.encode(run), f"{len(run.moves)} of its {len(result.script.moves)} moves"
    report.failures[0]["script"] = json.loads(text)
    if not is_json:
        print(f"It also fails with {steps}. Save these lines for `fluxlite sim --script FILE`:\n{text}\n")


def _results(args: Namespace) -> Iterator[SeedResult]:
    # A plugin's own prints go to standard error.
    trace = partial(print, file=sys.stdout) if args.trace else None
    if args.script is not None:
        script = shrink.read(args.script)
        if isinstance(script, Script):
            return iter([check_script(script, trace)])
        return iter([check_trials(script.seed, [script], trace)])
    options = world_options(args)
    if options == Options() and not (args.jobs or args.patience):  # Any of them asks for clusters.
        options = replace(options, trials=True)
    if args.seeds:
        return workers.check_seeds(args.seeds, options, args.processes or 1)
    return iter([check_seed(args.seed, options, trace)])


def _replay_command(args: Namespace, failed: int) -> str:
    if args.script is not None:
        return shlex.join(["fluxlite", "sim", f"--script={args.script}", "--trace"])
    words = ["fluxlite", "sim", "--seed", str(failed), "--trace"]
    words += [f"--jobs={args.jobs}"] if args.jobs else []
    words += [f"--features={','.join(args.features)}"] if args.features else []
    words += [f"--patience={args.patience:g}"] if args.patience else []
    words += [f"--stand-ins={args.stand_ins}"] if args.stand_ins else []
    for name in "conf", "setattr", "dependency":
        words += [f"--{name}={value}" for value in getattr(args, name)]
    return shlex.join(words + [word for plugin in args.jobtap for word in ("--jobtap", *plugin)])
