#!/usr/bin/env python3
"""The rate of simulated jobs with banks, over that without, in the real job manager and scheduler.

1,000 users in 100 banks submit 100,000 jobs to a stopped queue, which is then started and drained.
Times are CPU time. The two runs keep in step, so that a change in the machine's speed bears on both.
The exit status is 1 if the ratio for the whole is under 0.7.
"""

import argparse
import gc
import random
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Manager
from threading import Barrier, BrokenBarrierError
from unittest.mock import patch

from fluxlite.broker.core import Broker
from fluxlite.instance.broker_process import GC_THRESHOLDS
from fluxlite.testing import Cluster

LEAST_RATIO = 0.7
DIVISIONS, BANKS, USERS, FIRST_USER = 10, 100, 1000, 2000
NODES, CORES = 128, 8
LIMITS = {
    "none": "",
    "loose": "max-cores = 512\nbudget.core-hours = 1e6\n",  # They are seldom reached.
    "tight": "max-running-jobs = 12\nbudget.core-hours = 1e6\n",  # Most banks are at theirs all the time.
}


def configuration(limits: str, depth: int) -> str:
    tables = [
        f"[banks.division{n}-{level}]\nshares = {1 + n % 3}\n"
        + f'parent = "division{n}-{level - 1}"\n' * (level > 1)
        for n in range(DIVISIONS)
        for level in range(1, depth)
    ]
    for n in range(BANKS):
        users = list(range(FIRST_USER + n, FIRST_USER + USERS, BANKS))
        parent = f'parent = "division{n % DIVISIONS}-{depth - 1}"\n' * (depth > 1)
        tables.append(f"[banks.bank{n}]\n{parent}users = {users}\n{LIMITS[limits]}")
    return "".join(tables)


def queue_lengths(jobs: int, skew: float) -> list[int]:
    """Each user's, by Zipf's law."""
    weights = [rank**-skew for rank in range(1, USERS + 1)]
    total = sum(weights)
    return [max(round(jobs * weight / total), 1) for weight in weights]


def measure(config: str, lengths: list[int], step: Barrier) -> tuple[float, float, float]:
    """The seconds to submit, those to run, and the longest turn while they run."""
    chance, turns_s, turn = random.Random(0), [0.0], Broker.turn

    def timed(broker: Broker) -> None:
        began = time.process_time()
        turn(broker)
        turns_s.append(time.process_time() - began)

    def keep_step() -> None:
        with suppress(BrokenBarrierError):  # The other has ended.
            step.wait()

    with Cluster(NODES, CORES, config=config) as cluster:
        cluster._call("queue.set", started=False)
        began = time.process_time()
        for userid, length in enumerate(lengths, FIRST_USER):
            simulated = {"system.exec.test.run_duration": chance.randint(1, 10)}
            cluster.submit_sweep(length, userid=userid, setattr=simulated)
            gc.freeze()  # As a broker does.
            if not userid % 50:
                keep_step()
        submitted = time.process_time()
        with patch.object(Broker, "turn", timed):
            cluster._call("queue.set", started=True)
            while cluster._broker.own.query("SELECT 1 FROM job_records WHERE state = 'SCHED' LIMIT 1"):
                cluster.advance(10)
                keep_step()
            cluster.advance(60)
        ended = time.process_time()
        completed = cluster._broker.own.query("SELECT count(*) FROM job_records WHERE result = 'COMPLETED'")
        assert completed == [(sum(lengths),)], completed
    gc.unfreeze()
    return submitted - began, ended - submitted, max(turns_s)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--limits", choices=LIMITS, default="none", help="each bank's limit and budget")
    parser.add_argument("--depth", type=int, default=2, help="levels of banks")
    parser.add_argument("--skew", type=float, default=0.0, help="at 1, the nth user has 1/n as many jobs")
    args = parser.parse_args()
    lengths, totals = queue_lengths(args.jobs, args.skew), []
    gc.set_threshold(*GC_THRESHOLDS)
    with Manager() as manager, ProcessPoolExecutor(2) as pool:
        step = manager.Barrier(2)
        runs = [
            pool.submit(measure, text, lengths, step) for text in ("", configuration(args.limits, args.depth))
        ]
        wait(runs, return_when=FIRST_COMPLETED)
        step.abort()
    results = [run.result() for run in runs]
    for name, (submit_s, run_s, longest_s) in zip(("no banks", "banks"), results, strict=True):
        totals.append(submit_s + run_s)
        parts = f"submit {submit_s:5.2f} s, run {run_s:5.2f} s, longest turn {1e3 * longest_s:.0f} ms"
        print(f"{name:9}{sum(lengths) / totals[-1]:8,.0f} jobs/s ({parts})")
    print(f"ratio    {totals[0] / totals[1]:8.2f}")
    return totals[0] / totals[1] < LEAST_RATIO


if __name__ == "__main__":
    sys.exit(main())
