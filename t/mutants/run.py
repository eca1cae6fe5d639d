"""Measure the simulator: make small random changes to the cores, and list those that no seed finds.

The usual mutation tools run a whole test command for each change. Here a change meets only the seeds that
reach its line, and only until one fails, which makes a sample about ten times cheaper.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from types import CodeType, FunctionType

import changes
import coverage

import fluxlite
from fluxlite.plugins import MODULES
from fluxlite.sim import seeds as simulator
from fluxlite.sim.cluster.scenario import Options

ROOT = Path(fluxlite.__file__).parent
CORES = """
    plugins/job_manager/advance.py plugins/job_manager/table.py plugins/job_manager/sweeps.py
    plugins/job_manager/alloc/*.py plugins/job_manager/exec/*.py plugins/job_manager/services/*.py
    plugins/job_manager/model/events.py plugins/job_manager/model/job.py
    plugins/job_manager/jobtap/holds.py plugins/job_manager/jobtap/install.py
    plugins/sched_simple.py plugins/sched_common/*.py plugins/sched_fluxion/*.py
    plugins/jobtap/*.py plugins/jobtap/perilog/__init__.py
    plugins/job_exec/core.py plugins/job_exec/barriers.py
    plugins/resource/monitor.py plugins/resource/reports.py
    broker/overlay/module.py broker/overlay/session.py broker/overlay/relay.py
    shell/session.py shell/task_run.py shell/unit_run.py shell/unacked_reports.py
"""
SEED_LIMIT_S = 20  # Of CPU. A seed that takes longer has found an endless loop.
MEMORY_LIMIT = 2 << 30
FUNCTIONS = defaultdict(list)  # By their files.

forking = multiprocessing.get_context("fork")


def in_child(function, *arguments):
    """So that its changes go with it. None if it dies."""
    ours, theirs = forking.Pipe()
    child = forking.Process(target=lambda: theirs.send(function(*arguments)))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        child.join()


def run_seed(seed):
    gc.collect()
    signal.setitimer(signal.ITIMER_VIRTUAL, SEED_LIMIT_S)
    violation = simulator.check_seed(seed, Options(trials=True)).violation
    return (
        violation and f"seed {seed}, {violation.invariant}: {violation.text.strip().splitlines()[-1][:100]}"
    )


def survey(files, seeds):
    """For each file and line, the seeds that reach it. Those that fail as it is are left out."""
    tracer = coverage.Coverage(data_file=None, include=[str(file.resolve()) for file in files])
    tracer.start()
    failing = []
    for seed in seeds:
        tracer.switch_context(str(seed))
        if run_seed(seed):
            failing.append(seed)
    tracer.stop()
    data, reach = tracer.get_data(), {}
    for file in files:
        for line, contexts in data.contexts_by_lineno(str(file.resolve())).items():
            reach[file, line] = sorted({int(each) for each in contexts if each} - {*failing})
    return reach, failing


def module_of(file):
    return ".".join(["fluxlite", *file.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def code_within(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from code_within(constant)


def try_mutant(file, change, seeds):
    """How it was found, or ''. The changed code is put into the functions that are already imported."""
    path = sys.modules[module_of(file)].__file__
    module = compile(changes.apply(file.read_text(), change.number), path, "exec")
    changed = {(code.co_qualname, code.co_firstlineno): code for code in code_within(module)}
    for function in FUNCTIONS[path]:
        old = function.__code__
        if (new := changed.get((old.co_qualname, old.co_firstlineno))) and new.co_freevars == old.co_freevars:
            function.__code__ = new
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    try:
        return next(filter(None, map(run_seed, seeds)), "")
    except Exception as error:
        return f"{type(error).__name__} at the start"


def import_all(files):
    """Once, so that no child pays for it."""
    for name in (
        "fluxlite.testing",
        "fluxlite.sim.cluster.confinement",
        *MODULES.values(),
        *map(module_of, files),
    ):
        importlib.import_module(name.partition(":")[0])
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__name__ != "<lambda>":
            FUNCTIONS[each.__code__.co_filename].append(each)
    gc.freeze()
    gc.set_threshold(100_000)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", help="globs within the package; by default, the cores")
    parser.add_argument("--count", type=int, default=100, help="how many changes to try")
    parser.add_argument("--sample", type=int, default=int(time.time()), help="picks them; by default, anew")
    parser.add_argument("--seeds", type=int, default=200, help="try seeds from 1 to this")
    parser.add_argument("--unreached", action="store_true", help="only list the lines that no seed reaches")
    parser.add_argument("-j", "--processes", type=int, default=1)
    return parser.parse_args()


def main():
    args = parse_arguments()
    files = sorted(file for glob in args.files or CORES.split() for file in ROOT.glob(glob))
    mutants = [(file, change) for file in files for change in changes.changes(file.read_text())]
    if not mutants:
        sys.exit(f"no code in {ROOT} matches {' '.join(args.files)}")
    import_all(files)
    pool, seeds = ThreadPoolExecutor(args.processes), range(1, args.seeds + 1)
    reach, failing = defaultdict(list), []
    shares = [seeds[first :: args.processes] for first in range(args.processes)]
    for some, failed in pool.map(partial(in_child, survey, files), shares):
        failing += failed
        for place, reaching in some.items():
            reach[place] = sorted(reach[place] + reaching)
    if failing:
        print(f"These seeds fail with no change, and are left out: {failing}", flush=True)
    unreached = defaultdict(set)
    for file, change in mutants:
        if not reach.get((file, change.line)):
            unreached[file].add((change.function, change.line))
    if args.unreached:
        for file, lines in unreached.items():
            print(
                f"{file.relative_to(ROOT)}:",
                *(f"{name}:{line}" for name, line in sorted(lines, key=lambda each: each[1])),
            )
        return

    def try_and_print(mutant):
        file, change = mutant
        if reaching := reach.get((file, change.line)):
            found = in_child(try_mutant, file, change, reaching)
            outcome, how = (
                ("SURVIVED", "") if found == "" else ("found", f"  ({found or 'it hangs or dies'})")
            )
        else:
            outcome, how = "UNREACHED", ""
        where = f"{file.relative_to(ROOT)}:{change.line} {change.function}"
        os.write(1, f"{outcome:<9} {where}: {change.before}  =>  {change.after}{how}\n".encode())
        return outcome

    sample = Random(args.sample).sample(mutants, min(args.count, len(mutants)))
    outcomes = list(pool.map(try_and_print, sample))
    survived, missed = outcomes.count("SURVIVED"), outcomes.count("UNREACHED")
    found = len(sample) - survived - missed
    print(
        f"Sample {args.sample}, {len(sample)} of {len(mutants)} changes: {found} found,"
        f" {survived} survived, {missed} on lines that no seed reaches"
    )


if __name__ == "__main__":
    main()
