"""The same work, as each of fluxlite, Flux, Slurm and HyperQueue is best asked for it.

A method returns the seconds from submitting to the last end, and fails unless all the work ran.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from harness import Instance, instance
from many_tasks import CORES, EXECUTOR

SCRIPT = "#!/bin/sh\ntrue\n"

# Flux's manual offers the first for high throughput, and its simple scheduler is the faster on one node.
FLUX_OPTIONS = "--conf=ingest.validator.disable=true", "--conf=modules.alternatives.sched=sched-simple"

# From Slurm's High Throughput Computing Administration Guide. Its sample delays the scheduler by seconds, so
# that each pass starts hundreds of jobs. With a few cores that would only idle them, so there is no delay.
SLURM_SETTINGS = (
    "AccountingStorageType=accounting_storage/none",
    "JobAcctGatherType=jobacct_gather/none",
    "JobCompType=jobcomp/none",
    "PriorityType=priority/basic",
    "SchedulerType=sched/builtin",
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0",
    "SlurmctldDebug=error",
    "SlurmdDebug=error",
    "MaxArraySize=1000001",
    "MaxJobCount=2000000",
)

_HYPERQUEUE = """
import sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

def seconds(count):
    # wait_for_jobs looks once a second, but a failure can be polled for. So a last task fails.
    start, work, last = time.perf_counter(), Job(), Job()
    for _ in range(count):
        work.program(command, stdout=output or None, stderr=None)
    last.program(["false"], stdout=None, stderr=None, priority=-1)
    jobs = [client.submit(work)] if count else []
    last = client.submit(last)
    while not client.get_failed_tasks(last):
        time.sleep(0.02 if count else 0.001)
    took = time.perf_counter() - start
    if count:
        client.wait_for_jobs(jobs)  # It raises if a task has failed.
    return took

_, cores, count, output, *command = sys.argv
with LocalCluster(worker_config=WorkerConfig(cores=int(cores))) as cluster:
    client = cluster.client()
    seconds(0)  # So that the worker is there.
    print(seconds(int(count)))
"""


def _world_s(launcher: Instance, *arguments: str) -> float:
    start = time.perf_counter()
    if launcher(*arguments) != "2 1\n":
        raise SystemExit(f"{launcher.command} did not start one MPI world of two")
    return time.perf_counter() - start


def _first_start_s(submit: list[str], env: dict[str, str] | None = None) -> float:
    """Until a job has made the file `started`. The rest of the submission is not waited for."""
    start = time.perf_counter()
    with subprocess.Popen(submit, env=env, stdout=subprocess.DEVNULL) as submitter:
        while not os.path.exists("started"):
            if submitter.poll():
                raise SystemExit(f"{submit[0]} failed")
            time.sleep(0.001)
        submitter.terminate()
        return time.perf_counter() - start


class Flux:
    """Or fluxlite."""

    def __init__(self, flux: Instance) -> None:
        self.flux = flux
        self._scripts = 0

    def one_s(self) -> float:
        return self.flux.seconds("run", "true")

    def mpi_s(self, program: str) -> float:
        return _world_s(self.flux, "run", "-n2", program)

    def copies_s(self, count: int, *command: str) -> float:
        return self.flux.seconds("submit", f"--cc=1-{count}", "--quiet", "--wait", *command)

    def scripts_s(self, count: int) -> float:
        """Flux's `batch` has no `--cc`, and a command for each script costs little beside its broker."""
        if self.flux.command == "fluxlite":
            seconds = self.flux.seconds("batch", "-n1", f"--cc=1-{count}", "--quiet", stdin=SCRIPT)
        else:
            seconds = sum(self.flux.seconds("batch", "-n1", stdin=SCRIPT) for _ in range(count))
        seconds += self.flux.seconds("queue", "drain")
        self._scripts += count
        self.flux.expect_completed(self._scripts)
        return seconds

    def executor_s(self, count: int) -> float:
        return self.flux.seconds("python", "-c", EXECUTOR, str(count))

    def limited_sweep_s(self, points: int) -> float:
        sweep = f"--cc=1-{points}", f"--max-running={CORES}"
        return _first_start_s([self.flux.command, "submit", *sweep, "touch", "started"], self.flux.env)


class Slurm:
    def one_s(self) -> float:
        return Instance("srun").seconds("true")

    def mpi_s(self, program: str) -> float:
        return _world_s(Instance("srun"), "--mpi=pmi2", "-n2", program)

    def copies_s(self, count: int, *command: str) -> float:
        """As steps of one allocation, which spares them the scheduler."""
        steps = "xargs", "-n1", f"-P{CORES}", "srun", "--exact", "-n1", *command
        return Instance("salloc").seconds("--quiet", f"-n{CORES}", *steps, stdin="x\n" * count)

    def scripts_s(self, count: int) -> float:
        """`sbatch --wait` would add seconds, since it polls so seldom."""
        start = time.perf_counter()
        job = Instance("sbatch")("--parsable", f"--array=1-{count}", stdin=SCRIPT).strip()
        _drain_slurm()
        seconds = time.perf_counter() - start
        if Instance("squeue")("--noheader", f"--jobs={job}", "--states=COMPLETED").count("\n") != count:
            raise SystemExit(f"Slurm's array {job} did not complete")
        return seconds

    def limited_sweep_s(self, points: int) -> float:
        seconds = _first_start_s(["sbatch", "-Jsweep", f"--array=1-{points}%{CORES}", "--wrap=touch started"])
        Instance("scancel")("--name=sweep")
        _drain_slurm()
        return seconds


def _drain_slurm() -> None:
    while Instance("squeue")("--noheader"):
        time.sleep(0.1)


class HyperQueue:
    """Through its Python API, which starts a server and a worker. No command's start is timed."""

    def one_s(self) -> float:
        return self.copies_s(0)

    def copies_s(self, count: int, *command: str, output: str = "") -> float:
        python = Instance(os.environ["HYPERQUEUE_PYTHON"], os.environ | {"TQDM_DISABLE": "1"})
        return float(python("-c", _HYPERQUEUE, str(CORES), str(count), output, *command).split()[-1])

    def scripts_s(self, count: int) -> float:
        Path("job.sh").write_text(SCRIPT)
        return self.copies_s(count, "/bin/sh", "job.sh", output="%{CWD}/%{TASK_ID}.out")


@contextmanager
def started(name: str) -> Iterator[Flux | Slurm | HyperQueue]:
    """In a new folder. Slurm is running already."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if name == "Slurm":
            yield Slurm()
        elif name == "HyperQueue":
            yield HyperQueue()
        else:
            with instance(name.lower(), *(FLUX_OPTIONS if name == "Flux" else ())) as flux:
                yield Flux(flux)
