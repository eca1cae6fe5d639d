"""How fast a quota that has room lets go of a long queue, when the jobs that it lets go do not start."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from math import inf
from random import Random

from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.plugins.jobtap.user_limits import UserLimits
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

ONE_CORE = ResourceSet((Group(Ranks(1), 1),))
MOST_AT_ONCE, LEAST_SHARE = 18, 3
QUEUED = 28


@dataclass
class User:
    id: int
    room: int
    running: list[Job] = field(default_factory=list)
    offered: list[Job] = field(default_factory=list)
    kept: list[Job] = field(default_factory=list)
    latest: list[Job] = field(default_factory=list)  # Those of the offered that the room is meant for.
    rounds: int = 0  # How many times over the room is filled next,
    due_at: float = inf  # and when.


class PacingTrial(PluginTrial):
    """First as many go as would fill the room, and then four times as many with each second."""

    moves, per_seed = 24, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.jobtap.quotas.MOST_AT_ONCE", MOST_AT_ONCE)
        self.shrink("plugins.jobtap.quotas.LEAST_SHARE", LEAST_SHARE)
        limit = random.choice([1, 2, 3])
        self.users = [User(id, limit) for id in range(random.choice([1, 2]))]
        self.load(UserLimits, jobs=limit)
        for user in self.users:
            for _ in range(QUEUED):
                if self.call("job.admit", job := self.add_job(Job, userid=user.id), None):
                    user.offered.append(job)
                    self._start(user, job)
                else:
                    user.kept.append(job)

    def settle(self) -> None:
        while self.slices or self.effects:
            super().settle()
            if self.effects:
                job = self.job(self.effects.pop(0)[1])
                job.state = "offered" if self.call("job.admit", job, None) else "SCHED"

    def compare(self) -> None:
        found = [job.id for job in self.active.values() if job.state == "offered"]
        due = sorted(job.id for user in self.users for job in user.offered)
        expect("order", "the jobs that the scheduler has", found, due)

    def _let_go(self, user: User, count: int, rounds: int) -> None:
        some, user.kept = user.kept[:count], user.kept[count:]
        user.offered += some
        user.latest += some
        if user.kept and user.room and user.due_at == inf:
            user.rounds, user.due_at = rounds, self.clock + 1

    def _fill(self, user: User) -> None:
        self._let_go(user, max(user.room - len(user.latest), 0), 4)

    def _leave_queue(self, user: User, job: Job) -> None:
        user.offered.remove(job)
        if job in user.latest:
            user.latest.remove(job)
            self._fill(user)

    def _start(self, user: User, job: Job) -> None:
        user.running.append(job)
        user.room -= 1
        self._leave_queue(user, job)
        if not user.room:
            user.kept = sorted(user.offered + user.kept, key=lambda each: each.id)
            user.offered, user.latest, user.due_at = [], [], inf
        job.R, job.held, job.state = ONE_CORE, ONE_CORE, "RUN"
        self.call("job.event.alloc", job)

    @move(2)
    def start(self) -> None:
        if (user := self.random.choice(self.users)).offered:
            self._start(user, self.random.choice(user.offered))

    @move(1)
    def cancel(self) -> None:
        if (user := self.random.choice(self.users)).offered:
            self._leave_queue(user, job := self.random.choice(user.offered))
            self.call("job.state.cleanup", self.active.pop(job.id))

    @move(3)
    def free(self) -> None:
        if (user := self.random.choice(self.users)).running:
            user.room += 1
            self._fill(user)
            self.call("job.event.free", self.active.pop(user.running.pop().id))

    @move(5)
    def half_a_second_passes(self) -> None:
        """Quotas that are unfilled share one bound."""
        unfilled = [user for user in self.users if user.due_at < inf]
        self.advance(0.5)
        for user in unfilled:
            if user.due_at == self.clock:
                user.latest, user.due_at = [], inf
                count = min(user.room * user.rounds, max(MOST_AT_ONCE // len(unfilled), LEAST_SHARE))
                self._let_go(user, count, min(4 * user.rounds, MOST_AT_ONCE))
