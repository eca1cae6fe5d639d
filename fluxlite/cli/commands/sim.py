"""Hunt for races in a simulated instance, or replay a workload trace under a policy."""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from fluxlite.cli.parser import Parser
from fluxlite.cli.sim_options import add_world_options, bounded_count, seed, world_options
from fluxlite.errors import Error
from fluxlite.formats.text import quoted
from fluxlite.sim import shrink, swf, workers
from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.features.script import Script
from fluxlite.sim.report import Report
from fluxlite.sim.seeds import SeedResult, check_script, check_seed, check_trials

MOST_PROCESSES = 1024


def configure(parser: Parser) -> None:
    parser.runs(main)
    mode = parser.add_mutually_exclusive_group(required=True).add_argument
    mode("--seed", metavar="N", type=seed, help="run one seed")
    mode("--seeds", metavar="A-B", type=_seeds, help="run these seeds, until one fails")
    mode("--script", metavar="FILE", help="run the jobs and faults that a failing seed was shrunk to")
    mode("--swf", metavar="FILE", help="replay a trace in the Standard Workload Format, with no faults")
    option = parser.add_argument
    option("--trace", action="store_true", help="with --seed or --script, print all that happens")
    option("--no-shrink", action="store_true", help="do not cut a failing seed down to a script")
    option("-k", "--keep-going", action="store_true", help="with --seeds, go on after a failure")
    option(
        "-j",
        "--processes",
        metavar="N",
        type=partial(bounded_count, "--processes", MOST_PROCESSES),
        help="share the seeds among N processes",
    )
    option(
        "--procs",
        metavar="N",
        type=partial(bounded_count, "--procs", 1 << 24),
        help="with --swf, the size of the machine",
    )
    option("--json", action="store_true", help="print the report as JSON")
    add_world_options(parser)


def _seeds(text: str) -> range:
    first, dash, last = text.partition("-")
    seeds = range(seed(first), seed(last if dash else first) + 1)
    if not seeds:
        raise Error(f"{quoted(text)} runs backwards")
    return seeds


def main(args: Namespace) -> int:
    mode = next(f"--{name}" for name in ("swf", "script", "seeds", "seed") if getattr(args, name) is not None)
    for flag, given, modes in (
        ("--trace", args.trace, ["--seed", "--script"]),
        ("--no-shrink", args.no_shrink, ["--seed", "--seeds"]),
        ("--jobtap", args.jobtap, ["--seed", "--seeds", "--swf"]),
        ("--stand-ins", args.stand_ins, ["--seed", "--seeds", "--swf"]),
        ("--conf", args.conf, ["--seed", "--seeds", "--swf"]),
        ("--keep-going", args.keep_going, ["--seeds"]),
        ("--processes", args.processes, ["--seeds"]),
        ("--jobs", args.jobs, ["--seed", "--seeds"]),
        ("--features", args.features, ["--seed", "--seeds"]),
        ("--setattr", args.setattr, ["--seed", "--seeds"]),
        ("--dependency", args.dependency, ["--seed", "--seeds"]),
        ("--patience", args.patience, ["--seed", "--seeds"]),
        ("--procs", args.procs, ["--swf"]),
    ):
        if given and mode not in modes:
            raise Error(f"{flag} goes with {' or '.join(modes)}, not with {mode}")
    if args.trace and args.json:
        raise Error("--trace cannot be printed as --json")
    return _replay(args) if args.swf is not None else _run_seeds(args)


def _replay(args: Namespace) -> int:
    from fluxlite.sim import replay  # It imports trio, which `completion` would pay for in every new shell.

    report = replay.replay(swf.read(args.swf), args.procs, world_options(args))
    print(json.dumps(report._asdict()) if args.json else report.table())
    return 0


def _run_seeds(args: Namespace) -> int:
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
