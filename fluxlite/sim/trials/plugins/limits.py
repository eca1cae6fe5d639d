"""user-limits and the quotas under it, with a limit that its users share, as those of a bank do."""

import math
from collections.abc import Sized
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random

from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import GpuShare, Group, ResourceSet
from fluxlite.plugins.jobtap.quotas import Limit, Quota, Scope
from fluxlite.plugins.jobtap.user_limits import UserLimits
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

NOUNS = "running jobs", "cores", "GPUs", "core-seconds", "GPU-seconds"  # The parts of a need.
USERS = 1, 2


class Shared(Quota):
    def refusal(self, limit: Limit, amount: int) -> str:
        return f"{amount} exceeds the bank's limit"

    def shortage(self, limit: Limit, amount: int) -> str:
        return f"{amount} is more than the bank has left"


class SharingUserLimits(UserLimits):
    shared: list[Quota] = []

    def make_scope(self, **own: int) -> Scope:
        return Scope([*super().make_scope(**own).quotas, *self.shared])


@dataclass(eq=False)
class LimitedJob(Job):
    refused: ResourceSet | None = None  # The last grant that did not fit, which is its size from then on.
    is_offered: bool = False

    @property
    def need(self) -> tuple[int, ...]:
        return self.need_of(self.held or self.refused)

    def need_of(self, resources: ResourceSet | None) -> tuple[int, ...]:
        cores, gpus = (resources or self).ncores, (resources or self).ngpus
        seconds = [
            rate and max(math.ceil(rate * self.duration), 1) for rate in (cores, gpus * (self.gpu_share or 1))
        ]
        return 1, cores, gpus, *map(int, seconds)


@dataclass
class Bound:
    users: tuple[int, ...]
    part: int
    most: int


class LimitsTrial(PluginTrial):
    moves, per_seed = 130, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.reload()

    def _draw_limits(self) -> None:
        choice = self.random.choice
        self.usual = {"jobs": choice([-1, 2, 3]), "cores": choice([-1, 5, 8]), "gpus": choice([-1, 0, 2, 3])}
        self.own = choice([{"jobs": choice([0, 1, 1, 1])}, {"cores": 3}, {"gpus": -1}])  # Of the second user.
        self.bank = choice([{}, {}, {0: 3, 1: 7}, {1: 6, 2: 2}, {3: 21}, {4: 6}])
        self.bounds = [
            Bound((user,), part, most)
            for user, limits in zip(USERS, (self.usual, self.usual | self.own), strict=True)
            for part, most in enumerate(limits.values())
            if most >= 0
        ] + [Bound(USERS, part, most) for part, most in self.bank.items()]

    def _room(self, bound: Bound) -> int:
        return bound.most - sum(
            job.need[bound.part] for job in self.running_jobs() if job.userid in bound.users
        )

    def _lacking(self, job: Job, need: tuple[int, ...]) -> Bound | None:
        for bound in self.bounds:
            if job.userid in bound.users and need[bound.part] > max(self._room(bound), 0):
                return bound
        return None

    def _impossibility(self, job: Job, need: tuple[int, ...]) -> str | None:
        for bound in self.bounds:
            if job.userid in bound.users and (amount := need[bound.part]) > bound.most:
                wanted, noun = f"{amount} {NOUNS[bound.part]}" if bound.part else "any job", NOUNS[bound.part]
                own = f"{wanted} exceeds this user's limit of {bound.most} {noun}"
                return f"{amount} exceeds the bank's limit" if bound.users == USERS else own
        return None

    def _ask(self, job: LimitedJob) -> None:
        job.is_offered = self.call("job.admit", job, None)
        expect("order", f"job {job.id} is admitted", job.is_offered, not self._lacking(job, job.need))

    def settle(self) -> None:
        """The job manager asks again about each job that the plugin names."""
        while self.slices or self.effects:
            super().settle()
            if self.effects and (job := self.job(self.effects.pop(0)[1])) is not None and not job.held:
                was_offered = job.is_offered
                self._ask(job)
                if not self._has_raced:
                    expect("I8", f"job {job.id} is asked about in vain", job.is_offered == was_offered, False)
                    self._let_go += [job] * job.is_offered

    def play(self) -> None:
        self._let_go: list[LimitedJob] = []
        self._was_slow = self._has_raced = False
        super().play()
        waiting = [job for job in self.active.values() if not job.held]
        for job in waiting:
            lacking = self._lacking(job, job.need)
            if job.is_offered:
                expect("order", f"what job {job.id}, which the scheduler has, lacks", lacking, None)
            elif not lacking:
                self._check_passed_over(job, waiting)
        if self.active:
            self._check_shown(self.random.choice(list(self.active.values())))
        expect("tidy", "a quota has two timers", len(self.timers) > len(USERS) + bool(self.bank), False)
        for bound in () if self._was_slow or self.bank else self.bounds:
            needs = [job.need[bound.part] for job in self._let_go if job.userid in bound.users]
            if needs and needs[-1]:
                is_filled = sum(needs[:-1]) >= self._room(bound)
                expect("I8", f"more are let go than {bound} has room for", is_filled, False)

    def _check_passed_over(self, job: LimitedJob, waiting: list[LimitedJob]) -> None:
        """A job that fits is kept only for a moment, behind others that could fill the room."""
        offered = [each for each in waiting if each.is_offered]
        is_filled = any(
            sum(each.need[bound.part] for each in offered if each.userid in bound.users) >= self._room(bound)
            for bound in self.bounds
            if job.userid in bound.users and job.need[bound.part]
        )
        expect("liveness", f"job {job.id} is kept with room", self._was_slow or not is_filled, False)
        for other in self._let_go:
            is_smaller = job.need[:3] == other.need[:3] or all(map(int.__le__, job.need, other.need))
            if other.userid == job.userid and (job.need == other.need if self.bank else is_smaller):
                passes = (-other.priority, other.id) > (-job.priority, job.id)
                expect("order", f"job {other.id} is let go before job {job.id}", passes, False)

    def _check_shown(self, job: LimitedJob) -> None:
        why, bound = self.call("job.why", job), None if job.held else self._lacking(job, job.need)
        due: str | None = None
        if bound and bound.users == USERS:
            due = f"{job.need[bound.part]} is more than the bank has left"
        elif bound:
            more = f", and it needs {job.need[bound.part]} more" if bound.part else ""
            used = bound.most - self._room(bound)
            due = f"Its user's limit on {NOUNS[bound.part]} is {bound.most}, with {used} in use{more}."
        elif not (job.is_offered or job.held):
            whose = "bank" if self.bank and "bank" in str(why) else "user"
            due = f"It waits behind its {whose}'s other jobs, for room under the {whose}'s limits."
        expect("shown", f"why job {job.id} waits", why, due)
        full = self.plugin.quotas.lacking(job.id)
        expect(
            "shown",
            "who has no room",
            full and full.holder,
            bound and ("bank" if bound.users == USERS else "user"),
        )

    def _draw_size(self, job: Job) -> None:
        choice = self.random.choice
        job.ncores, job.ngpus, job.duration = (
            choice([1, 1, 2, 2, 4]),
            choice([0, 0, 0, 1, 2]),
            choice([0, 5, 5]),
        )
        job.gpu_share = choice([0.0, 0.5])

    @move(6)
    def submit(self) -> None:
        if len(self.active) > 9:
            self.start()
            return
        job = self.add_job(
            LimitedJob, userid=self.random.choice([1, 1, 2]), priority=self.random.randrange(3)
        )
        self._draw_size(job)
        refusal = self.refusal(self.call, "job.validate", job)
        expect("order", f"the refusal of {job}", refusal, self._impossibility(job, job.need))
        if refusal:
            del self.active[job.id]
        else:
            self.call("job.new", job)
            self._ask(job)

    @move(5)
    def start(self) -> None:
        """A grant may be larger than what was asked for, or have been on its way when room ran out."""
        waiting = [job for job in self.active.values() if not job.held]
        if not (offered := [job for job in waiting if job.is_offered or self.chance(0.05)]):
            return
        job, second = self.random.choice(offered), self.random.choice([0, 0, 0b1, 0b11, 0b111])
        gpus = (1 << job.ngpus) - 1
        groups = Group(Ranks(1), (1 << job.ncores) - 1, gpus), Group(Ranks(2), second)
        shares = tuple(GpuShare(Ranks(1), gpu, 500) for gpu in range(job.ngpus) if job.gpu_share)
        grant = ResourceSet(groups[: 1 + bool(second)], gpu_shares=shares)
        if refusal := self._impossibility(job, job.need_of(grant)):
            expect("order", "the refusal", self.refusal(self.call, "job.admit", job, grant), refusal)
            self._end(job)
            return
        if self.chance(0.1):  # An update overtook it.
            job.refused = None
            self.call("job.event.jobspec-update", job)
            self.settle()
            self._let_go.clear()
        fits = not self._lacking(job, job.need_of(grant))
        expect("order", f"job {job.id} may start", self.call("job.admit", job, grant), fits)
        if fits:
            job.R, job.held, job.state = grant, grant, "RUN"
            self.call("job.event.alloc", job)
        else:
            job.refused, job.is_offered = grant, False

    def _end(self, job: Job) -> None:
        self.call("job.state.cleanup", job)
        if job.held:
            job.held = None
            self.call("job.event.free", job)
        del self.active[job.id]

    @move(3)
    def free(self) -> None:
        if (job := self.some_job("RUN")) and job.held.nnodes > 1:
            job.held = job.held.only(Ranks(1))
            self.call("job.event.partial-free", job)
        elif job:
            self._end(job)
        use = {user: [job.need for job in self.running_jobs() if job.userid == user] for user in USERS}
        due = {
            str(user): dict(zip(self.usual, map(sum, zip(*needs, strict=True)), strict=False))
            for user, needs in use.items()
            if needs
        }
        if not self.bank:
            expect("shown", "what is in use", self.call("plugin.query"), {"in_use": due})

    @move(0.5)
    def learn_of_running_job(self) -> None:
        """A load goes in slices, so the scheduler may have jobs for which there is no room after all."""
        if len(self.running_jobs()) < 4:
            held = ResourceSet((Group(Ranks(1), self.random.choice([0b1, 0b111])),))
            job = self.add_job(LimitedJob, userid=self.random.choice(USERS), state="RUN", R=held, held=held)
            self.call("job.new", job)

    @move(1)
    def free_and_start(self) -> None:
        """The room is taken again before the job manager has asked about the jobs that were let go."""
        if job := self.some_job("RUN"):
            self._has_raced = True
            self._end(job)
            self.start()

    @move(2.5)
    def change(self) -> None:
        if not (job := self.some_job("SCHED")):
            return
        if self.chance(0.3):
            self._end(job)
        elif self.chance(0.3):
            job.ncores, job.ngpus, job.refused = 1, 0, None
            self.call("job.event.jobspec-update", job)
            self._ask(job)
        else:
            job.priority = self.random.randrange(4)
            if self.chance(0.5):
                self.plugin.quotas.reorder(job.id, job)
            else:
                self._ask(job)

    @move(0.7)
    def time_passes(self) -> None:
        """Those that were let go may be unable to start, so all that fit soon follow."""
        self._was_slow = True
        self.advance(3)
        expect("tidy", "its timers", self.timers, [])

    @move(0.4)
    def reload(self) -> None:
        """The new limits may be less than is held."""
        self._draw_limits()
        shared = [Shared("bank", self.bank)] if self.bank else []
        self.load(SharingUserLimits, **self.usual, users={"2": self.own}, shared=shared)
        for job in self.active.values():
            if job.held is None:
                job.refused = None
                self._ask(job)
            elif job.held is job.R and self.chance(0.3):  # It started while the plugin was being loaded.
                self.call("job.event.alloc", job)

    def finish(self) -> None:
        for job in list(self.active.values()):
            self._end(job)
        self.advance(1)
        scopes = self.plugin.scopes.values()
        for part in self.plugin.quotas, *scopes, *(quota for scope in scopes for quota in scope.quotas):
            left = [
                name
                for name, kept in vars(part).items()
                if isinstance(kept, Sized) and not isinstance(kept, list | str) and len(kept)
            ]
            expect("tidy", "what still knows of a job", left, [])
