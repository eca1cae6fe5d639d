"""Many short tasks, as people send them: through FluxExecutor, as a sweep, and as a million points.

Give `fluxlite`, `flux` or both. Only fluxlite has a limit for a sweep, so only it runs `million`.
"""

import argparse
import os
import resource
import subprocess
import time
from statistics import median

from harness import Instance, instance

CORES = len(os.sched_getaffinity(0))
TASK_S = 0.010
WINDOW_S = 3.0

EXECUTOR = """
import os, sys
sys.path.remove("")  # The current folder may be a checkout.
from flux.job import FluxExecutor, JobspecV1

def jobspec(n):
    made = JobspecV1.from_command(["true", str(n)])
    made.cwd, made.environment = os.getcwd(), dict(os.environ)
    return made

with FluxExecutor() as executor:
    futures = [executor.submit(jobspec(n)) for n in range(int(sys.argv[1]))]
sys.exit(any(future.result() for future in futures))
"""


def executor(command: str, scale: float) -> str:
    """Both run `true N`, and are timed from the start of the submitting process."""
    count = round(2000 * scale)

    def rates() -> tuple[float, float]:
        with instance(command) as flux:
            through_s = flux.seconds("python", "-c", EXECUTOR, str(count))
            copies_s = flux.seconds("submit", f"--cc=1-{count}", "--quiet", "--wait", "true", "{cc}")
        return count / through_s, count / copies_s

    through, copies = sorted((rates() for _ in range(3)), key=lambda pair: pair[0] / pair[1])[1]
    return f"FluxExecutor runs {through:.0f} jobs/s and --cc {copies:.0f}: {through / copies:.2f}"


def _spinner(loops: int) -> list[str]:
    return ["sh", "-c", f"i=0; while [ $i -lt {loops} ]; do i=$((i + 1)); done"]


def by_xargs(task: list[str], count: int) -> tuple[float, float]:
    """The CPU time of each task with no resource manager, and the share of the cores' time that they use."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(["xargs", "-n1", f"-P{CORES}", *task], input=b"x\n" * count, check=True)
    took_s, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return cpu_s / count, cpu_s / (CORES * took_s)


def short_task() -> list[str]:
    """It spins for 10 ms, its own start included."""
    loops = 5000
    for _ in range(3):
        loops = round(loops * TASK_S / by_xargs(_spinner(loops), 20)[0])
    return _spinner(loops)


def short(command: str, scale: float) -> str:
    """The task is measured under xargs just before each round."""
    count, task = round(1000 * scale), short_task()

    def shares() -> tuple[float, float, float]:
        task_s, floor = by_xargs(task, max(count // 5, 1))
        with instance(command) as flux:
            took_s = flux.seconds("submit", f"--cc=1-{count}", "--quiet", "--wait", *task)
        return count * task_s / (CORES * took_s), floor, task_s

    share, floor, task_s = sorted(shares() for _ in range(3))[1]
    return f"tasks of {task_s * 1e3:.1f} ms use {share:.2f} of the cores, and under xargs {floor:.2f}"


def _broker_cpu_s(pid: str) -> float:
    with open(f"/proc/{pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


def _completed(flux: Instance) -> int:
    return int(flux("sweep", "list", "-no", "{completed}"))


def _limited_sweep(command: str, points: int) -> tuple[float, float]:
    """The seconds to its first job's start, and the broker's CPU time to take and to run one job."""
    with instance(command) as flux:
        pid = flux("getattr", "broker.pid").strip()
        flux("run", "true")  # The first job of an instance waits for a job shell.
        before_s, start = _broker_cpu_s(pid), time.time()
        first = flux("submit", f"--cc=1-{points}", f"--max-running={CORES}", "true").partition("\n")[0]
        taken_s, done = _broker_cpu_s(pid), _completed(flux)
        time.sleep(WINDOW_S)
        running_s = (_broker_cpu_s(pid) - taken_s) / (_completed(flux) - done)
        taking_s = (taken_s - before_s - done * running_s) / points
        return float(flux("jobs", "-no", "{t_run}", first)) - start, taking_s + running_s


def million(command: str, scale: float) -> str:
    if os.path.basename(command) != "fluxlite":
        return "no limit for a sweep"
    points = round(1_000_000 * scale)
    small_s, small_cpu_s = map(median, zip(*(_limited_sweep(command, 1000) for _ in range(3)), strict=True))
    large_s, large_cpu_s = _limited_sweep(command, points)
    return (
        f"{points:,} points start a job after {large_s * 1e3:.0f} ms, and each costs the broker"
        f" {large_cpu_s * 1e3:.2f} ms. For 1,000: {small_s * 1e3:.0f} ms and {small_cpu_s * 1e3:.2f} ms"
    )


def main() -> None:
    workloads = {workload.__name__: workload for workload in (executor, short, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", default=["fluxlite"])
    parser.add_argument("--only", action="append", choices=workloads, help="run this workload")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the number of jobs")
    args = parser.parse_args()
    for name in args.only or workloads:
        for command in args.commands:
            print(f"{name}, {command}: {workloads[name](command, args.scale)}", flush=True)


if __name__ == "__main__":
    main()
