"""alloc-check: no core or GPU goes to two jobs, and no memory, pool or share of a GPU is promised twice.

It keeps its own books, from the jobs' R alone, and shares no code with the schedulers. A job that would be
double-booked, or run into a reservation, is stopped before its prolog. The job that was there first goes on.
"""

from collections import Counter, defaultdict
from functools import lru_cache

from fluxlite.jobtap import Job, Plugin, ResourceSet, on
from fluxlite.notation import Ranks, format_jobid, format_size, ids_in_mask

cores_in = lru_cache(maxsize=1024)(lambda mask: tuple(ids_in_mask(mask)))  # The same few come round again.


class AllocCheck(Plugin):
    def __init__(self) -> None:
        self.booked: dict[int, ResourceSet] = {}
        # For each core or whole GPU, a bit mask of the ranks where it is taken: a wide job costs no more.
        self.cores: dict[int, Ranks] = defaultdict(Ranks)
        self.gpus: dict[int, Ranks] = defaultdict(Ranks)
        self.shares: dict[int, Counter[int]] = defaultdict(Counter)  # Thousandths, by GPU and rank.
        self.memory: Counter[int] = Counter()  # Bytes, by rank.
        self.pools: Counter[tuple[str, int | None]] = Counter()  # By name, and rank if nodes count it.
        holders = [(job.held.starttime, job) for job in self.instance.running_jobs() if job.held]
        for _, job in sorted(holders, key=lambda holder: holder[0]):  # Oldest first, as they were booked.
            self.book(job, is_new=False)

    @on("job.event.alloc")
    def book(self, job: Job, is_new: bool = True) -> None:
        if (held := job.held) is None or job.id in self.booked:
            return
        # A pool's total may have been lowered, or a reservation made, under a job that was running.
        if clash := self.find_clash(held) or (is_new and self.find_breach(job, held)):
            job.raise_exception("alloc-check", clash)
        else:
            self.booked[job.id] = held
            self.enter(held, +1)

    @on("job.event.free")
    def unbook(self, job: Job) -> None:
        if (booked := self.booked.pop(job.id, None)) is not None:
            self.enter(booked, -1)

    @on("job.event.partial-free")
    def book_the_rest(self, job: Job) -> None:
        if job.id in self.booked:
            self.unbook(job)
            self.book(job, is_new=False)

    def enter(self, resources: ResourceSet, sign: int) -> None:
        for ranks, cores, gpus, memory in resources.groups:
            for core in cores_in(cores):
                self.cores[core] ^= ranks
            for gpu in ids_in_mask(gpus) if gpus and not resources.gpu_shares else ():
                self.gpus[gpu] ^= ranks
            for rank in ids_in_mask(ranks) if memory else ():
                self.memory[rank] += sign * memory
        for ranks, gpu, thousandths in resources.gpu_shares:
            self.shares[gpu].update(dict.fromkeys(ids_in_mask(ranks), sign * thousandths))
        for name, amount, _, ranks in resources.pools:
            self.pools.update({(name, on): sign * amount for on in (ids_in_mask(ranks) if ranks else [None])})

    def find_clash(self, resources: ResourceSet) -> str | None:
        wanted: dict[tuple[int, int], int] = {}
        for ranks, gpu, thousandths in resources.gpu_shares:
            wanted.update({(gpu, rank): thousandths for rank in ids_in_mask(ranks)})
        for ranks, cores, gpus, memory in resources.groups:
            for core in cores_in(cores):
                if taken := self.cores[core] & ranks:
                    return self.blame("core", core, taken.bit_length() - 1)
            for gpu in ids_in_mask(gpus) if gpus else ():
                if taken := self.gpus[gpu] & ranks:
                    return self.blame("GPU", gpu, taken.bit_length() - 1)
                for rank in ids_in_mask(ranks) if gpu in self.shares else ():
                    if self.shares[gpu][rank] + wanted.get((gpu, rank), 1000) > 1000:
                        return self.blame("GPU", gpu, rank)
            for rank in ids_in_mask(ranks) if memory else ():
                used, has = self.memory[rank], self.instance.memory_of(rank)
                if has is not None and used + memory > has:
                    return f"rank {rank} has {format_size(has)} of memory, and {format_size(used)} is booked"
        return None

    def find_breach(self, job: Job, held: ResourceSet) -> str | None:
        if job.pools and (uncounted := job.pools.keys() - {units.pool for units in held.pools}):
            return f"whatever placed the job did not count the pool {min(uncounted)}"
        for name, amount, at_grant, ranks in held.pools:  # A total may fall while a grant is on its way.
            for rank in ids_in_mask(ranks) if ranks else [None]:
                total = self.instance.pool_total(name, rank) if job.bypass else at_grant
                if total is not None and (used := self.pools[name, rank]) + amount > total:
                    where = "the instance" if rank is None else f"rank {rank}"
                    return f"{where} has {total} of {name}, and {used} is booked"
        for each in self.instance.reservations():
            clash = each.overlaps(held.ranks, held.starttime, held.expiration or float("inf"))
            if clash and each.name != job.reservation and not job.bypass:
                return f"it would run into reservation {each.name}"
        return None

    def blame(self, kind: str, id: int, rank: int) -> str:
        for other, resources in self.booked.items():
            group = resources.on(rank)
            if group is not None and (group.cores if kind == "core" else group.gpus) >> id & 1:
                return f"{kind} {id} of rank {rank} is already allocated to {format_jobid(other)}"
        raise AssertionError("the books do not add up")

    @on("plugin.query")
    def query(self) -> dict[str, int]:
        return {"jobs": len(self.booked), "cores": sum(ranks.bit_count() for ranks in self.cores.values())}
