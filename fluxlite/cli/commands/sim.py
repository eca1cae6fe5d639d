"""Hunt for races in a simulated instance, or replay a workload trace under a policy."""

from argparse import Namespace
from functools import partial

from fluxlite.cli.parser import Parser
from fluxlite.cli.sim_options import add_world_options, bounded_count, seed
from fluxlite.errors import Error
from fluxlite.formats.text import quoted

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
    from fluxlite.cli import sim_runs  # It imports trio, which `completion` would pay for in every new shell.

    return sim_runs.replay_trace(args) if args.swf is not None else sim_runs.run_seeds(args)
