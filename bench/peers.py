"""Work as people send it, through fluxlite and whichever of Flux, Slurm and HyperQueue can run it.

Flux takes part if it is on PATH, and HyperQueue if HYPERQUEUE_PYTHON names a Python that has it. With
--slurm, which needs root, everything runs beside a new Slurm of one node: see t/overlay/in_slurm.sh.
Each peer's figure is followed by how many times as fast fluxlite was.
"""

import argparse
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from compare import show
from many_tasks import CORES, by_xargs, short_task
from systems import SLURM_SETTINGS, started

IN_SLURM = Path(__file__).resolve().parents[1] / "t" / "overlay" / "in_slurm.sh"
FLUXLITE, FLUX, SLURM, HYPERQUEUE = EVERY = "fluxlite", "Flux", "Slurm", "HyperQueue"


def rate(seconds_for: Callable[[int], float], least_s: float) -> float:
    """The systems are a thousand times apart, so each gets as many jobs as take it that long."""
    count = CORES
    while (took_s := seconds_for(count)) < least_s:
        count = math.ceil(count * min(1.5 * least_s / took_s, 20))
    return count / took_s


def median_ms(seconds: Callable[[], float]) -> float:
    return 1000 * median(seconds() for _ in range(7))


def share_of_cores(system: Any, args: argparse.Namespace) -> float:
    task = short_task()
    task_s, _ = by_xargs(task, 100)
    return 100 * rate(lambda count: system.copies_s(count, *task), args.seconds) * task_s / CORES


class Workload(NamedTuple):
    measure: Callable[[Any, argparse.Namespace], float]
    unit: str
    systems: tuple[str, ...] = EVERY


WORKLOADS = {
    "exec": Workload(lambda system, args: rate(lambda n: system.copies_s(n, "true"), args.seconds), "jobs/s"),
    "run": Workload(lambda system, args: median_ms(system.one_s), "ms"),
    "batch": Workload(lambda system, args: rate(system.scripts_s, args.seconds), "jobs/s"),
    "executor": Workload(
        lambda system, args: rate(system.executor_s, args.seconds), "jobs/s", (FLUXLITE, FLUX)
    ),
    "short": Workload(share_of_cores, "%"),
    "mpi": Workload(
        lambda system, args: median_ms(lambda: system.mpi_s(args.mpi)), "ms", (FLUXLITE, FLUX, SLURM)
    ),
    "million": Workload(lambda system, args: 1000 * system.limited_sweep_s(10**6), "ms", (FLUXLITE, SLURM)),
}


def row(workload: Workload, names: list[str], args: argparse.Namespace) -> list[str]:
    measure, unit, able = workload
    figures = {}
    for name in names:
        if name in able:
            with started(name) as system:
                figures[name] = measure(system, args)
    cells = {name: f"{show(figure)} {unit}" for name, figure in figures.items()}
    ours = figures.pop(FLUXLITE)
    for name, theirs in figures.items():
        cells[name] += f" ({show(theirs / ours if unit == 'ms' else ours / theirs)}\N{MULTIPLICATION SIGN})"
    return [cells.get(name, "") for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=5, help="the least time over which to take a rate")
    parser.add_argument(
        "--mpi", type=os.path.abspath, metavar="PROGRAM", help="t/mpi/world.c, built with MPICH"
    )
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--in-slurm", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if "mpi" in args.workloads and not args.mpi:
        parser.error("the workload mpi needs --mpi")
    if args.slurm and not args.in_slurm:
        cluster = "-N1", f"-c{CORES}", *(f"-o{setting}" for setting in SLURM_SETTINGS)
        os.execv(IN_SLURM, [IN_SLURM, *cluster, sys.executable, *sys.argv, "--in-slurm"])

    are_here = True, shutil.which("flux"), args.slurm, os.environ.get("HYPERQUEUE_PYTHON")
    names = [name for name, is_here in zip(EVERY, are_here, strict=True) if is_here]
    print(f"| Workload | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for name in args.workloads or [name for name in WORKLOADS if name != "mpi" or args.mpi]:
        print(f"| `{name}` | {' | '.join(row(WORKLOADS[name], names, args))} |", flush=True)


if __name__ == "__main__":
    main()
