"""The plugins that give priorities: fair-share, and the factors of age, size and queue."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from fluxlite.config.banks import Priority
from fluxlite.config.table import Seconds
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.plugins.jobtap.fair_share import FairShare
from fluxlite.plugins.jobtap.priority_factors import PriorityFactors
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

HALF_LIFE_S, INTERVAL_S, GPU_WEIGHT, DEFAULT_SHARES = 3600.0, 600.0, 3.0, 2.0
SHARES = {0: 8.0, 1: DEFAULT_SHARES, 2: 0.5}
ENTRIES_PER_S = 1 / 256


@dataclass
class User:
    id: int
    changes: list[tuple[float, float]] = field(default_factory=list)  # When it took or gave back cores.
    level: int = 0
    fixed_until: float = 0.0

    def usage(self, now: float) -> float:
        """In core-seconds, each of which halves in a half-life."""
        decayed = sum(cores * (1 - 0.5 ** ((now - at) / HALF_LIFE_S)) for at, cores in self.changes)
        return decayed * HALF_LIFE_S / math.log(2)

    def exact_level(self, now: float) -> float:
        return 4 * math.log2(1 + self.usage(now) * DEFAULT_SHARES / SHARES[self.id])


class FairShareTrial(PluginTrial):
    moves, per_seed = 50, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.jobtap.fair_share.ENTRIES_PER_S", ENTRIES_PER_S)
        at_exit.enter_context(patch("fluxlite.plugins.jobtap.users.pwd", self))
        self._directory = {"root": SimpleNamespace(pw_uid=0)}
        self.users = [User(id) for id in SHARES]
        self._look_at = math.inf  # When usage is next reviewed.
        self.reload()

    def getpwnam(self, name: str) -> object:
        """The directory answers once, and is down from then on."""
        return self._directory.pop(name)

    def reprioritize(self, userid: int) -> None:
        self.effects.append(("reprioritize", userid))

    def _jobs_of(self, user: User) -> int:
        return sum(job.userid == user.id for job in self.active.values())

    def _review(self, user: User, now: float) -> None:
        """A level moves when it is a whole step out, and the less often the more jobs it bears on."""
        if now >= user.fixed_until and abs((exact := user.exact_level(now)) - user.level) >= 1:
            user.level, user.fixed_until = round(exact), now + self._jobs_of(user) / ENTRIES_PER_S
            self.due.append(("reprioritize", user.id))

    def _hold(self, job: Job, held: ResourceSet | None, event: str) -> None:
        before, after = (each.ncores + GPU_WEIGHT * each.ngpus if each else 0 for each in (job.held, held))
        job.held, job.state = held, "RUN"
        self.users[job.userid].changes.append((self.clock, after - before))
        self._review(self.users[job.userid], self.clock)
        self.call(f"job.event.{event}", job)

    def compare(self) -> None:
        self.effects.sort()
        self.due.sort()
        super().compare()
        if job := self.some_job(self.random.choice(["SCHED", "SCHED", "RUN"])):
            self._check_shown(job, self.users[job.userid])

    def _check_shown(self, job: Job, user: User) -> None:
        priority, hours = (1000 - user.level) * 32 + job.urgency, user.usage(self.clock) / 3600
        expect("order", f"the priority of job {job.id}", self.call("job.priority.get", job), priority)
        shown = self.call("plugin.query")["users"][str(user.id)]
        error = round(shown.pop("core_hours") - hours, 6)
        expect("shown", "its user", (shown, error), ({"shares": SHARES[user.id], "level": user.level}, 0))
        job.priority = priority if self.chance(0.8) else 1  # Another plugin may have set it.
        ahead = sum(other.level < user.level for other in self.users if self._jobs_of(other))
        order = ["no user with jobs here has used less per share", "1 other user goes", "2 other users go"][
            ahead
        ]
        why = (
            f"By fair share, {order}{' first, having used less per share' * bool(ahead)}: its user's shares"
            f" are {SHARES[user.id]:g}, and usage is {abs(hours):,.2f} core-hours, which halves every 1h."
        )
        due = why if job.state == "SCHED" and job.priority == priority else None
        expect("shown", f"why job {job.id} waits", self.call("job.why", job), due)

    @move(4)
    def submit(self) -> None:
        user = self.random.choice(self.users)
        if not self._jobs_of(user):
            user.level, user.fixed_until = round(user.exact_level(self.clock)), 0.0
        self._look_at = min(self._look_at, self.clock + INTERVAL_S)
        self.call("job.new", self.add_job(Job, userid=user.id, urgency=self.random.randrange(32)))

    @move(3)
    def start(self) -> None:
        if job := self.some_job("SCHED"):
            group = Group(Ranks(self.random.choice([1, 3])), 0b11, self.random.randrange(2))
            self._hold(job, ResourceSet((group,), starttime=self.clock), "alloc")

    @move(4)
    def end(self) -> None:
        job = self.some_job("RUN") or self.some_job("SCHED")
        if job and job.held and job.held.nnodes > 1:
            self._hold(job, job.held.only(Ranks(1)), "partial-free")
        elif job:
            if job.held:
                self._hold(job, None, "free")
            del self.active[job.id]
            self.call("job.state.inactive", job)

    @move(5)
    def time_passes(self) -> None:
        seconds = self.random.choice([1, 64, 256, 700, 1900])
        while self._look_at <= self.clock + seconds:
            for user in filter(self._jobs_of, self.users):
                self._review(user, self._look_at)
            self._look_at += INTERVAL_S if self.active else math.inf
        self.advance(seconds)
        expect("tidy", "it has a timer", len(self.timers), self._look_at < math.inf)

    @move(1)
    def reload(self) -> None:
        """Usage lasts, and settings that cannot be right are refused."""
        settings = {"half_life": HALF_LIFE_S, "interval": INTERVAL_S, "gpu_weight": GPU_WEIGHT}
        self.load(FairShare, **settings, default_shares=DEFAULT_SHARES, shares={"root": 8.0, "2": 0.5})
        self._look_at = self.clock + INTERVAL_S if self.active else math.inf
        for user in self.users:
            user.level, user.fixed_until = round(user.exact_level(self.clock)), 0.0
        wrong: list[dict[str, object]] = [
            {name: value} for name in ("half_life", "interval") for value in (0.5, math.inf)
        ]
        wrong += [{"shares": {"root": 1, "0": 2}}, {"shares": {"nobody": 1}}]
        for each in wrong:
            expect("lasting", f"{each} is refused", bool(self.refusal(self.load, FairShare, **each)), True)

    def finish(self) -> None:
        self.load(FairShare, half_life=1, interval=1)


class FactorsTrial(PluginTrial):
    moves, per_seed = 30, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.jobtap.priority_factors.JOBS_PER_S", 1)
        self.step_s, self.weight = random.choice([0.5, 2.0]), random.choice([0, 1, 1])
        self.config = SimpleNamespace(
            priority=Priority({"age": self.weight}, {"debug": 0.5}, Seconds(50 * self.step_s))
        )
        self.cores = self._counted = 8
        self._ages_at, self._recount_at = math.inf, 0.0
        self.load(PriorityFactors)

    def nodes(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(ncores=self.cores // 2)] * 2

    def compare(self) -> None:
        """Age goes in 50 steps, which all jobs take together. Cores are counted about once a minute."""
        super().compare()
        if not (job := self.some_job("SCHED")):
            return
        if self.clock >= self._recount_at or job.ncores > self._counted:
            self._counted, self._recount_at = max(self.cores, job.ncores), self.clock + 60
        steps = math.floor(self.clock / self.step_s) - math.floor(job.t_submit / self.step_s)
        due = [min(steps, 50) / 50, job.ncores / self._counted, 0.5 if job.queue else 0]
        found = [self.call(f"job.priority.factor.{name}", job) for name in ("age", "size", "queue")]
        expect("order", f"the factors of {job}", found, due)
        if self.weight and self._ages_at == math.inf:
            self._ages_at = self.clock + max(self.step_s, 1)

    @move(2)
    def submit(self) -> None:
        self.add_job(Job, ncores=self.random.choice([1, 4, 8, 16]), queue=self.random.choice(["", "debug"]))

    @move(2)
    def start(self) -> None:
        if job := self.some_job("SCHED"):
            job.state = "RUN"
        self.cores = self.random.choice([4, 8])

    @move(3)
    def time_passes(self) -> None:
        """The longer the queue, the less often its priorities are worked out again."""
        seconds = self.random.choice([0.75, 1, 3, 30])
        waiting = [("reprioritize", job.id) for job in self.active.values() if job.state == "SCHED"]
        while self._ages_at <= self.clock + seconds:
            self.due += waiting
            self._ages_at += max(self.step_s, len(waiting)) if waiting else math.inf
        self.advance(seconds)
