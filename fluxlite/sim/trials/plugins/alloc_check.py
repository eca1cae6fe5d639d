"""alloc-check, under a scheduler that grants whatever comes to mind."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from random import Random

from fluxlite.formats import idset, jobid
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import GpuShare, Group, ResourceSet, Units
from fluxlite.messages.reservations import Reservation
from fluxlite.plugins.jobtap.alloc_check import AllocCheck
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

MEMORY = 4, 4, None  # By rank.
POOL_TOTAL = 3

Thing = tuple[str, int | None, int]  # A kind or a pool, a rank, and an id.


def amounts(resources: ResourceSet) -> dict[Thing, int]:
    """A core counts 1000, like a whole GPU."""
    found: dict[Thing, int] = {}
    for ranks, cores, gpus, memory in resources.groups:
        for rank in idset.members(ranks):
            found |= {("core", rank, id): 1000 for id in idset.members(cores)}
            found |= {("GPU", rank, id): 1000 for id in idset.members(gpus)}
            found |= {("memory", rank, 0): memory} if memory else {}
    for ranks, gpu, thousandths in resources.gpu_shares:
        found |= {("GPU", rank, gpu): thousandths for rank in idset.members(ranks)}
    for pool, amount, _, ranks in resources.pools:
        found |= {(pool, on, 0): amount for on in (idset.members(ranks) if ranks else [None])}
    return found


class AllocCheckTrial(PluginTrial):
    moves, per_seed = 65, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.booked: dict[int, dict[Thing, int]] = {}
        self._reservation = Reservation("course", self.clock + 20, self.clock + 40, Ranks(0b100))
        self.load(AllocCheck)

    def memory_of(self, rank: int) -> int | None:
        return MEMORY[rank]

    def pool_total(self, name: str, rank: int | None) -> int | None:
        return None if rank == 2 else POOL_TOTAL

    def reservations(self) -> list[Reservation]:
        return [self._reservation]

    def _objections(self, job: Job, held: ResourceSet, is_new: bool) -> Iterator[str]:
        """A job that was running is not held to totals and reservations, which may have come later."""
        totals = {units.pool: units.total for units in held.pools}
        for thing, amount in amounts(held).items():
            (kind, rank, id), used = thing, sum(each.get(thing, 0) for each in self.booked.values())
            if kind in ("core", "GPU"):
                for other in self.booked if used + amount > 1000 else ():
                    if thing in self.booked[other]:
                        yield f"{kind} {id} of rank {rank} is already allocated to {jobid.f58(other)}"
            elif kind == "memory":
                if rank != 2 and used + amount > 4:
                    yield f"rank {rank} has 4B of memory, and {used}B is booked"
            elif is_new:
                total = self.pool_total(kind, rank) if job.bypass else totals[kind]
                if total and used + amount > total:
                    where = "the instance" if rank is None else f"rank {rank}"
                    yield f"{where} has {total} of {kind}, and {used} is booked"
        if is_new:
            for pool in sorted(job.pools.keys() - totals)[:1]:
                yield f"whatever placed the job did not count the pool {pool}"
            course, end = self._reservation, held.expiration or math.inf
            meets = held.ranks & course.ranks and held.starttime < course.end and end > course.start
            if meets and not job.bypass and not job.reservation:
                yield "it would run into reservation course"

    def _expect_judged(self, job: Job, *, is_new: bool) -> None:
        assert job.held is not None
        if objections := [("alloc-check", job.id, note) for note in self._objections(job, job.held, is_new)]:
            found = self.effects.pop(0) if self.effects else None
            expect("I1", "the exception", found, found if found in objections else objections[0])
        else:
            self.booked[job.id] = amounts(job.held)

    def _draw_resources(self) -> ResourceSet:
        choice, ranks = self.random.choice, Ranks(self.random.choice([1, 2, 4, 3, 6]))
        cores = 1 << self.random.randrange(16) | 1 << self.random.randrange(16)
        gpus, pools = choice([0, 0, 1, 2, 3]), []
        shares = tuple(GpuShare(ranks, gpu, choice([1, 500, 500, 501])) for gpu in idset.members(gpus))
        if self.chance(0.3):
            pools.append(Units("matlab", choice([1, 2]), choice([2, 4])))
        if self.chance(0.3):
            pools.append(Units("scratch", choice([1, 2]), choice([2, 4]), ranks))
        return ResourceSet(
            (Group(ranks, cores, gpus, choice([0, 0, 2, 3])),),
            starttime=self.clock + self.random.random(),
            expiration=choice([0.0, self.clock + 5]),
            pools=tuple(pools),
            gpu_shares=shares if self.chance(0.7) else (),
        )

    def play(self) -> None:
        self.clock += 1
        super().play()
        cores = sum(kind == "core" for each in self.booked.values() for kind, _, _ in each)
        expect("shown", "its books", self.call("plugin.query"), {"jobs": len(self.booked), "cores": cores})

    @move(6)
    def grant(self) -> None:
        if len(self.active) > 5:
            self.free()
        job = self.add_job(Job, bypass=self.chance(0.3), reservation="course" * self.chance(0.3), state="RUN")
        job.held = self._draw_resources()
        job.pools = {pool: 1 for pool in ("matlab", "scratch") if self.chance(0.08)}
        if self.chance(0.3):  # It has waited long, and is the oldest job.
            self.active = {job.id: job} | self.active
        self.call("job.event.alloc", job)
        self._expect_judged(job, is_new=True)
        if job.id in self.booked:
            self.call("job.event.alloc", job)

    @move(2)
    def free(self) -> None:
        if not (job := self.some_job("RUN")):
            return
        if job.held.nnodes > 1 and self.chance(0.5):
            job.held = job.held.only(Ranks(0b010))
            if job.id in self.booked:
                self.booked[job.id] = amounts(job.held)
            self.call("job.event.partial-free", job)
        else:
            job.held = None
            del self.active[job.id]
            self.booked.pop(job.id, None)
            self.call("job.event.free", job)

    @move(0.5)
    def reload(self) -> None:
        """The job that was there first goes on."""
        self.load(AllocCheck)
        self.booked = {}
        for id in sorted(self.active):
            self._expect_judged(self.active[id], is_new=False)
