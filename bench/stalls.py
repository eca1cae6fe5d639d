"""Invariant I8, with a million jobs active: each command's effect on a second client and on memory.

It fails if the second client takes more than 5 times as long as when the leader is idle, or if memory
grows by more than a quarter. The second client runs `fluxlite jobs --filter=running` again and again.
"""

import argparse
import json
import resource
import subprocess
import time
from pathlib import Path
from statistics import median

from harness import SIMULATED, Instance, fake_nodes, instance

import fluxlite

MOST_SLOWDOWN = 5.0
MOST_GROWTH = 0.25

FOR_A_DAY = "--setattr=system.exec.test.run_duration=1d"
SCHEMES = {
    "afterany": "--dependency=afterany:{first}",
    "singleton": "--dependency=singleton",
    "begin-time": "--begin-time=+1d",
}

# In order. $LAST is the newest job, which waits behind all the others, and those are the sweep $SWEEP.
COMMANDS = f"""
fluxlite jobs
fluxlite job stats
fluxlite why $LAST
fluxlite metrics
fluxlite queue status
fluxlite resource list
fluxlite sweep list
fluxlite job urgency $LAST 3
fluxlite resource drain 0
fluxlite why $LAST
fluxlite resource undrain 0
fluxlite resource label 0 fast
fluxlite queue stop
fluxlite queue start
fluxlite submit --dependency=singleton --job-name=one {SIMULATED} true
fluxlite job submit $TMP/lists.json
fluxlite update $(fluxlite job last) duration=1h
fluxlite jobs -o {{command}} $(fluxlite job last)
fluxlite sweep limit $SWEEP 10
fluxlite sweep limit $SWEEP 0
fluxlite reservation create --start=+1h --duration=1h --ranks=0 repairs
fluxlite reservation delete repairs
fluxlite config get | fluxlite config load
fluxlite config set pools.licences.total 4
fluxlite resource set-pool licences 2
fluxlite jobtap load alloc-check
fluxlite jobtap load priority-default
fluxlite jobtap load dependency-after
fluxlite jobtap load user-limits jobs=1
fluxlite jobtap remove user-limits
fluxlite jobtap load user-limits jobs=2
fluxlite jobtap remove user-limits
fluxlite jobtap load fair-share
fluxlite jobtap remove fair-share
fluxlite config set priority.weights.age 1000
fluxlite config set banks.all.users '["*"]'
fluxlite config set banks.all.max-running-jobs 1
fluxlite banks
fluxlite usage
fluxlite config reload
fluxlite module reload sched-fluxion
fluxlite module reload resource
fluxlite module reload job-list
fluxlite module reload job-manager
fluxlite dump $TMP/backup.tar; rm $TMP/backup.tar
fluxlite cancel --all --dry-run
fluxlite job killall -f -s CONT
fluxlite cancel --all
fluxlite job purge --num-limit=0
fluxlite job purge --num-limit=0 --force
""".strip().splitlines()


class Leader:
    def __init__(self, flux: Instance) -> None:
        assert flux.env is not None
        self.flux, self.env = flux, flux.env | {"TMP": flux("getattr", "rundir").strip()}
        self.client = fluxlite.connect(flux("getattr", "local-uri").strip())
        self.proc = Path("/proc", flux("getattr", "broker.pid").strip())
        flux("module", "load", str(Path(__file__).with_name("stopwatch.py").resolve()))

    def probe(self) -> float:
        return self.flux.seconds("jobs", "--filter=running")

    def memory(self, field: str) -> int:
        lines = (self.proc / "status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    def measure(self, command: str, pause_s: float) -> tuple[float, float, float]:
        """The second client's slowest answer, the CPU time of the longest turn, and the growth of memory."""
        (self.proc / "clear_refs").write_text("5")  # Forgets the peak.
        before, slowest = self.memory("VmRSS"), 0.0
        self.client.call("stopwatch.lap")
        quiet = subprocess.DEVNULL
        with subprocess.Popen(["sh", "-c", command], env=self.env, stdout=quiet, stderr=quiet) as process:
            while (
                not slowest or process.poll() is None or self.client.call("instance.metrics")["sliced_tasks"]
            ):
                slowest = max(slowest, self.probe())
                time.sleep(pause_s)
        if process.returncode:
            raise SystemExit(f"{command} failed")
        return slowest, self.client.call("stopwatch.lap"), self.memory("VmHWM") / before - 1


def write_bulky_jobspec(flux: Instance, path: Path) -> None:
    """15 MB of empty lists."""
    jobspec = json.loads(flux("submit", "--dry-run", SIMULATED, "true"))
    jobspec["attributes"]["user"] = {"lists": [[]] * 5_000_000}
    path.write_text(json.dumps(jobspec, separators=(",", ":")))


def children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument(
        "--cpu", action="store_true", help="on a loaded machine: judge by the longest turn's CPU"
    )
    parser.add_argument("-k", action="append", metavar="WORD", help="run only the commands with such a word")
    parser.add_argument(
        "--dependency", metavar="SCHEME", choices=SCHEMES, help="the waiting jobs have one: %(choices)s"
    )
    args = parser.parse_args()
    failed = False
    with instance("fluxlite", *fake_nodes(1), f"--conf=limits.active-jobs={args.jobs + 9}") as flux:
        leader = Leader(flux)
        write_bulky_jobspec(flux, Path(leader.env["TMP"], "lists.json"))
        first = flux("submit", "-N1", "-x", FOR_A_DAY, "true").strip()
        waits = [SCHEMES[args.dependency].format(first=first)] if args.dependency else []
        flux("submit", f"--cc=3-{args.jobs}", "--quiet", *waits, FOR_A_DAY, "true")
        leader.env["SWEEP"] = flux("job", "last").strip()
        leader.env["LAST"] = flux("submit", SIMULATED, "true").strip()
        began = children_cpu_s()
        idle_s = median(leader.probe() for _ in range(9))
        idle_cpu_s = (children_cpu_s() - began) / 9
        print(
            f"Idle, the second client takes {1000 * idle_s:.0f} ms, and {1000 * idle_cpu_s:.0f} ms of CPU."
            f" The leader has {leader.memory('VmRSS') / 1000:.0f} MB.\n"
        )
        print("| Command | Takes | Second client | Longest turn, CPU | Memory | |\n|---|--:|--:|--:|--:|---|")
        for command in [each for each in COMMANDS if any(word in each for word in args.k or [""])]:
            began = time.monotonic()
            slowest_s, turn_s, growth = leader.measure(command, 0.5 if args.cpu else 0.02)
            slowdown = 1 + turn_s / idle_cpu_s if args.cpu else slowest_s / idle_s
            failed |= (over := slowdown > MOST_SLOWDOWN or growth > MOST_GROWTH)
            label = command.removeprefix("fluxlite ")[:44].replace("|", "\\|")
            print(
                f"| `{label}` | {time.monotonic() - began:.1f} s | {slowdown:.1f}x"
                f" | {1000 * turn_s:.0f} ms | {growth:+.0%} | {'TOO MUCH' * over} |",
                flush=True,
            )
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
