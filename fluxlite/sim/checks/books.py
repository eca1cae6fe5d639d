"""alloc-check, user-limits and fair-share keep true books, and act on them."""

from collections import defaultdict
from math import expm1, isclose, log, log2

import msgspec

from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.sched import Alloc
from fluxlite.sim.checks.check import Check, Sampler
from fluxlite.sim.checks.jobs import Asked, Jobs
from fluxlite.sim.checks.scheduling import Scheduling
from fluxlite.sim.checks.settings import AS_CONFIGURED, Settings
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt, History

EVERY = 10  # Commits.
NAMES = "jobs", "cores", "gpus"
PATIENCE_S = 6.0  # Jobs that a limit has kept back are offered a few at a time.


def _holders(world: World) -> list[Attempt]:
    return list({attempt: None for node in world.checker.audit.nodes.values() for attempt in node.holders})


class AllocCheckBooks(Check):
    stock_only = True

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._looked_at = 0

    def settled(self, leader: SimBroker) -> None:
        if self.record.commits < self._looked_at + EVERY or self.record.suspended:
            return
        self._looked_at = self.record.commits
        if books := self.peek("jobtap.query", name="alloc-check"):
            cores = sum(node.cores.taken.bit_count() for node in self.record.audit.nodes.values())
            if (books["jobs"], books["cores"]) != (len(_holders(self.world)), cores):
                self.fail("shown", f"alloc-check's books say {books}, and {cores} cores are held")


class UserLimits(Check):
    feature = "UserLimits"
    stock_only = True
    messages = (Alloc,)

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._asked, self._settings = self.other(Jobs).asked, self.other(Settings)
        self._waiting = self.other(Scheduling).waiting
        self._sampler = Sampler()
        self._kept_since: dict[int, float] = {}  # Jobs that are not queued, though there is room for them.
        self._changes = 0

    def posted(self, rank: int, message: Alloc) -> None:
        self._kept_since.pop(message.job, None)  # It may be withdrawn again before the next look.

    def _limits(self, userid: int | None) -> list[int] | None:
        """-1 for none. None unless the plugin is known to be loaded."""
        settings, *others = self._settings.possible("plugin", "user-limits")
        if others or settings in (None, AS_CONFIGURED):
            return None
        own = msgspec.json.decode(settings.get("users", "{}")).get(str(userid), {})
        return [own.get(name, int(settings.get(name, -1))) for name in NAMES]

    def _used(self, userid: int | None) -> list[int]:
        jobs = self.record.audit.jobs
        held = [
            each.resources.only(each.held) for each in _holders(self.world) if jobs[each.job].userid == userid
        ]
        return [len(held), sum(each.ncores for each in held), sum(each.ngpus for each in held)]

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        for attempt, entry in news:
            userid = self.record.audit.jobs[attempt.job].userid
            if entry.name == "alloc" and attempt.held and (limits := self._limits(userid)):
                needs, used = (1, attempt.resources.ncores, attempt.resources.ngpus), self._used(userid)
                if any(
                    need and 0 <= most < taken for need, most, taken in zip(needs, limits, used, strict=True)
                ):
                    self.fail("order", f"user {userid} holds {used}, and is limited to {limits}", attempt.job)
                for job in filter(None, map(self.record.active.get, list(self._kept_since))):
                    if job.userid == userid and not self._has_room(job, used):
                        del self._kept_since[job.id]

    def settled(self, leader: SimBroker) -> None:
        if not self._sampler.is_due(4 * len(self.record.active)):
            return
        if self._changes != self._settings.changes or self.record.suspended or leader.journal.trouble:
            self._changes, self._kept_since = self._settings.changes, {}
        if not self.record.scheduler() or self.world.context.injected["shutdown"]:
            return
        now, used = self.world.clock.now, {}
        kept = [job for job in self.record.active.values() if self._is_kept(job)]
        for job in kept:
            if job.userid not in used:
                used[job.userid] = self._used(job.userid)
        self._kept_since = {
            job.id: self._kept_since.get(job.id, now) for job in kept if self._has_room(job, used[job.userid])
        }
        for id, since in self._kept_since.items():
            if now - since > PATIENCE_S:
                self.fail("liveness", f"job {f58(id)} is within its limits, and is not queued", id)

    def _is_kept(self, job: History) -> bool:
        if "reservation" in self._asked[job.id].system:  # It may be waiting for that to open.
            return False
        queue = self._settings.queues.get(self._asked[job.id].queue)
        return (
            bool(
                job.state == "SCHED"
                and job.priority
                and job.id not in self._waiting
                and queue
                and queue["started"]
            )
            and job.id not in self.record.sweeps.of_job
        )

    def _is_size_open(self, asked: Asked) -> bool:
        """How much a job with whole nodes needs is known only when it is granted them."""
        leader = self.world.leader
        assert leader is not None
        return asked.exclusive or leader.config.sched_fluxion_resource.match_policy.endswith("x")

    def _has_room(self, job: History, used: list[int]) -> bool:
        asked, limits = self._asked[job.id], self._limits(job.userid)
        if limits is None or self._is_size_open(asked) or "banks" in self._settings.plugins:
            return False
        needs = 1, asked.slots * asked.cores, asked.least_gpus
        return not any(
            need and 0 <= most < taken + need for need, most, taken in zip(needs, limits, used, strict=True)
        )


class FairShare(Check):
    feature = "FairShare"
    stock_only = True

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._settings = self.other(Settings)
        self._sampler = Sampler()
        self._looked_at = 0
        self._loaded_at: float | None = None

    def settled(self, leader: SimBroker) -> None:
        record, (settings, *others) = self.record, self._settings.possible("plugin", "fair-share")
        if others or settings in (None, AS_CONFIGURED) or record.suspended:
            return
        if self._loaded_at is None:
            self._loaded_at = self.now()
        if record.commits < self._looked_at + EVERY:
            return
        self._looked_at = record.commits
        if not self._sampler.is_due(len(record.audit.jobs)) or not (
            books := self.peek("jobtap.query", name="fair-share")
        ):
            return
        users, now = books["users"], self.now()
        # A level is looked at once in each interval, and one look is skipped after a change.
        lag_s = 2 * float(settings["interval"])
        usages = [self._usage(settings, time) for time in (now, now - lag_s / 2, now - lag_s)]
        shares = msgspec.json.decode(settings["shares"])
        # Of two plugins that give priorities, the one that was loaded later decides.
        loaded = [plugin["name"] for plugin in self.peek("jobtap.list")]
        decides = "priority-default" not in loaded[loaded.index("fair-share") :]
        for job in record.active.values():
            user = users[str(job.userid)]
            is_ranked = decides and job.state == "SCHED" and job.urgency not in (0, 31)
            if is_ranked and job.priority != (1000 - user["level"]) * 32 + (job.urgency or 0):
                self.fail(
                    "order", f"job {f58(job.id)} has priority {job.priority}, and its user {user}", job.id
                )
            if not (used := [usage[job.userid] for usage in usages if usage is not None]):
                continue
            levels = [4 * log2(1 + each / shares.get(str(job.userid), 1)) for each in used]
            is_current = min(levels) - 1.5 <= user["level"] <= max(levels) + 1.5
            if not isclose(user["core_hours"] * 3600, used[0], rel_tol=0.02, abs_tol=0.05):
                self.fail("shown", f"user {job.userid} has used {used[0]} core-seconds, not {user}")
            elif not is_current and "Clocks" not in self.world.scenario.features:
                self.fail("order", f"user {job.userid} is due the level {levels[0]:.1f}, and has {user}")

    def _usage(self, settings: dict[str, str], time: float) -> defaultdict[int | None, float] | None:
        """As it was then. None if some job began before the plugin was loaded."""
        life_s, usage = float(settings["half_life"]) / log(2), defaultdict[int | None, float](float)
        for job in self.record.audit.jobs.values():
            for attempt in job.attempts:
                if attempt.t_alloc is None:
                    continue
                if attempt.t_alloc < (self._loaded_at or 0):
                    return None
                for end, ranks in [*attempt.freed, (time, attempt.held)]:
                    part = attempt.resources.only(ranks)
                    rate = part.ncores + float(settings["gpu_weight"]) * part.gpu_amount
                    since, until = (expm1(min(each - time, 0) / life_s) for each in (attempt.t_alloc, end))
                    usage[job.userid] += rate * life_s * (until - since)
        return usage
