"""Keep pools in step with a FlexNet licence server, on which people outside the cluster draw too.

    [pools.matlab]
    total = 10

    fluxlite jobtap load ./licences.py features='{"matlab": "MATLAB"}' every=1m
    fluxlite submit --uses=matlab=2 ./simulate

The scheduler does the counting. This only tells it how many licences the others have left.
"""

import re

import trio

from fluxlite.jobtap import Job, Plugin, Reject, Seconds, on

USERS = re.compile(r"Users of (\S+):\s+\(Total of (\d+) licenses? issued;\s+Total of (\d+) licenses? in use")


class Licences(Plugin):
    features: dict[str, str]  # For each pool, what the server calls it.
    command: tuple[str, ...] = ("lmutil", "lmstat", "-a")
    every: Seconds = Seconds(60)

    def __init__(self) -> None:
        for pool in self.features:
            if pool not in self.instance.config.pools:
                raise Reject(f"the configuration has no [pools.{pool}]")
        self.holders: dict[int, dict[str, int]] = {}
        self.instance.start_task(self.follow)

    @on("job.new", "job.event.alloc", "job.event.free")
    def count(self, job: Job) -> None:
        if job.pools and job.held:
            self.holders[job.id] = job.pools
        else:
            self.holders.pop(job.id, None)

    async def follow(self) -> None:
        while True:
            try:
                with trio.fail_after(self.every):
                    done = await trio.run_process(self.command, capture_stdout=True, check=False)
            except (OSError, trio.TooSlowError) as error:
                self.instance.log(f"cannot ask the licence server, so the totals stay: {error!r}")
            else:
                self.set_totals(done.stdout.decode(errors="replace"))
            await trio.sleep(self.every)

    def set_totals(self, report: str) -> None:
        counts = {feature: (int(issued), int(in_use)) for feature, issued, in_use in USERS.findall(report)}
        for pool, feature in self.features.items():
            if feature not in counts:
                self.instance.log(f"the licence server says nothing of {feature}, so the total stays")
                continue
            issued, in_use = counts[feature]
            used_elsewhere = max(in_use - sum(held.get(pool, 0) for held in self.holders.values()), 0)
            self.instance.set_pool_total(pool, max(issued - used_elsewhere, 0))
