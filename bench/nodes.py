"""One real leader with thousands of followers, over ZeroMQ and CURVE on loopback.

A few processes play the followers (`followers.py`). Costs are the CPU time of all the leader's threads.
It prints each figure beside its bound, and fails if one is past it.
"""

import argparse
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness import Instance

from fluxlite import addresses
from fluxlite.broker.slices import LONG_TURN_S
from fluxlite.connection import Connection, Unreachable

HERE = Path(__file__).resolve().parent
FOLLOWERS_PER_PROCESS = 2048  # Each takes four descriptors there, and one in the leader.
FEW_NODES = 128
BARRIERS = 4
ROUNDS = 3
PATIENCE_S = 300

CONFIG = """
resource.exclude = "0"
[bootstrap]
curve_cert = "{root}/key"
default_bind = "tcp://127.0.0.1:{port}"
default_connect = "tcp://127.0.0.1:{port}"
hosts = [{{ host = "n[0-{nodes}]" }}]
"""


class Cluster:
    """`nodes` followers, and a leader that runs no jobs itself."""

    def __init__(self, root: Path, nodes: int) -> None:
        self.root = root
        self.nodes = nodes
        self.uri = addresses.uri_of(str(root / "run"), 0)
        self.flux = Instance("fluxlite", os.environ | {"FLUXLITE_URI": self.uri})
        self.flux("keygen", str(root / "key"))
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        (root / "cluster.toml").write_text(CONFIG.format(root=root, port=port, nodes=nodes))

    def start_leader(self) -> None:
        attributes = ["-Shostname=n0", "-Sstatedir=state", "-Srundir=run"]
        with open(self.root / "log", "a") as log:
            self.leader = subprocess.Popen(
                ["fluxlite", "broker", "-c", "cluster.toml", *attributes],
                cwd=self.root,
                stdout=log,
                stderr=log,
            )

    def kill_leader(self) -> None:
        self.leader.kill()
        self.leader.wait()

    def start_followers(self, first: int) -> "subprocess.Popen[bytes]":
        """They exit when their standard input is closed."""
        stop = min(first + FOLLOWERS_PER_PROCESS, self.nodes + 1)
        argv = [sys.executable, str(HERE / "followers.py"), "cluster.toml", str(first), str(stop)]
        return subprocess.Popen(argv, cwd=self.root, stdin=subprocess.PIPE)

    def call(self, topic: str) -> Any:
        with Connection(self.uri) as leader:
            return leader.call(topic)

    def wait_until(self, is_so: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while self.leader.poll() is None and time.monotonic() < deadline:
            try:
                if is_so():
                    return
            except Unreachable:
                pass
            time.sleep(0.25)
        raise SystemExit(f"the leader has exited, or is stuck:\n{(self.root / 'log').read_text()[-2000:]}")

    def wait_for_nodes(self, count: int) -> None:
        self.wait_until(lambda: self.call("instance.nodes")["up"] >= count)

    def cpu_s(self) -> float:
        return time.clock_gettime(~self.leader.pid << 3 | 2)  # As from clock_getcpuclockid(3).

    def wide_job_s(self, *command: str, rounds: int = ROUNDS) -> float:
        """The mean of a few, with the heartbeats meanwhile. What one leaves to be sent goes with the next."""
        before = self.cpu_s()
        for _ in range(rounds):
            self.flux("submit", "--quiet", "--wait", f"-N{self.nodes}", *command)
        return (self.cpu_s() - before) / rounds

    def idle_share(self, seconds: float) -> float:
        before = self.cpu_s()
        time.sleep(seconds)
        return (self.cpu_s() - before) / seconds

    def small_jobs(self, count: int) -> tuple[float, float]:
        """How many run in a second, and in a second of the leader's CPU time."""
        before = self.cpu_s()
        rate = self.flux.rate(count, "-N1", "--exclusive")
        return rate, count / (self.cpu_s() - before)

    def restart(self) -> tuple[float, float, int]:
        """Kill the leader under a job on every node. Returns the seconds, the CPU time and the nodes lost."""
        job = self.flux("submit", "--wait-event=start", f"-N{self.nodes}", "hold").strip()
        self.kill_leader()
        began = time.monotonic()
        self.start_leader()
        self.wait_for_nodes(self.nodes)
        took = time.monotonic() - began, self.cpu_s()
        lost = self.flux("job", "eventlog", job).count(" release ")
        if not lost:
            self.flux("cancel", job)
        self.flux("job", "wait-event", job, "clean")
        return *took, lost


@contextmanager
def cluster(nodes: int) -> Iterator[Cluster]:
    with ExitStack() as stack:
        made = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nodes-"))), nodes)
        made.start_leader()
        stack.callback(made.kill_leader)
        for first in range(1, nodes + 1, FOLLOWERS_PER_PROCESS):
            made.wait_for_nodes(max(first - 1 - FOLLOWERS_PER_PROCESS, 0))
            stack.enter_context(made.start_followers(first))
        made.wait_for_nodes(nodes)
        yield made


Figure = tuple[str, str, str, bool]  # What it is, its value, its bound, and whether that holds.


def idle(large: Cluster, args: argparse.Namespace) -> Iterator[Figure]:
    share = large.idle_share(args.idle)
    yield "An idle leader", f"{share:.1%} of a core", "15%", share < 0.15


def wide(large: Cluster, args: argparse.Namespace) -> Iterator[Figure]:
    job_s = large.wide_job_s("true")
    barrier_s = (large.wide_job_s("barriers", str(BARRIERS), rounds=1) - job_s) / BARRIERS
    for name, cost_s in ("A job on every node", job_s), ("A barrier across it", barrier_s):
        cost_ms = 1000 * cost_s / large.nodes
        yield f"{name}, for each node", f"{cost_ms:.3f} ms", "0.15 ms", cost_ms < 0.15


def small(large: Cluster, args: argparse.Namespace) -> Iterator[Figure]:
    with cluster(FEW_NODES) as few:
        pairs = zip(large.small_jobs(args.jobs), few.small_jobs(args.jobs), strict=True)
    for unit, (rate, usual) in zip(("second", "second of CPU"), pairs, strict=True):
        what = f"One-node jobs in a {unit}, against {FEW_NODES} nodes"
        yield what, f"{rate:,.0f} against {usual:,.0f}", "half", rate >= usual / 2


def _longest_turn(large: Cluster, of: str) -> Figure:
    longest_s = large.call("stopwatch.lap")
    figure, bound = (f"{1000 * seconds:.0f} ms" for seconds in (longest_s, LONG_TURN_S))
    return f"The longest turn of {of}", figure, bound, longest_s < LONG_TURN_S


def restart(large: Cluster, args: argparse.Namespace) -> Iterator[Figure]:
    large.flux("module", "load", str(HERE / "stopwatch.py"))  # It comes last, since it costs CPU time.
    seconds, cpu_s, lost = large.restart()
    yield "A restart, until every node is back", f"{seconds:.0f} s, and {cpu_s:.0f} s of CPU", "", True
    yield "Nodes lost in it", str(lost), "0", not lost
    yield _longest_turn(large, "that restart")
    large.wide_job_s("true", rounds=1)
    yield _longest_turn(large, "a job on every node")


SCENES = {scene.__name__: scene for scene in (idle, wide, small, restart)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=16384)
    parser.add_argument("--jobs", type=int, default=20000, help="how many one-node jobs to run")
    parser.add_argument("--idle", type=float, default=30, help="for how many seconds to watch it idle")
    parser.add_argument("-k", dest="scenes", action="append", choices=SCENES, help="only this; can repeat")
    args = parser.parse_args()
    if (needed := args.nodes + 1024) > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        parser.error(f"the leader needs {needed} open files: raise `ulimit -Hn`")
    passed = True
    print("| | Measured | Bound |\n|---|--:|--:|")
    with cluster(args.nodes) as large:
        for name, scene in SCENES.items():
            for what, value, bound, holds in scene(large, args) if name in (args.scenes or SCENES) else ():
                print(f"| {what} | {value} | {bound}{'' if holds else ': FAILS'} |", flush=True)
                passed &= holds
        print(f"| The leader's peak memory | {large.flux.memory_mb('VmHWM'):,.0f} MB | |")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
