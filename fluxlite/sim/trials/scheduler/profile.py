"""The textbook's profile: the load from now on, with the jobs that run and those that are planned for."""

import sys
from bisect import bisect_left
from math import inf
from typing import NamedTuple

from fluxlite.messages.sched import Alloc
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.checks.scheduling import expected_end
from fluxlite.sim.trials.scheduler.placing import Gpus, Placing, fill
from fluxlite.sim.trials.scheduler.site import Load, Site, Slots, add, end_of, ids

NEVER = sys.float_info.max  # When a job starts that waits for one with no time limit.


class Booking(NamedTuple):
    start: float
    slots: Slots
    gpus: Gpus


class Profile:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.bookings: dict[int, Booking] = {}
        ends = {job: expected_end(each.resources, site.now) for job, each in site.holdings.items()}
        self.times = sorted({site.now, NEVER, *ends.values(), *(r.end for r in site.reservations)} - {inf})
        self._loads: list[Load] = []  # Each lasts from its time until the next.
        load, running = Load(), sorted(ends, key=ends.__getitem__)
        for time in reversed(self.times):
            while running and ends[running[-1]] > time:
                add(load, site.loads[running.pop()])
            self._loads.insert(0, dict(load))
        self.now = self._loads[0]

    def peak(self, start: float, end: float) -> Load:
        """The most of each thing that is in use at any time between these."""
        peak = self._loads[bisect_left(self.times, start)]
        for time in {each.start for each in self.bookings.values() if start < each.start < end}:
            peak = dict(peak)
            for key, amount in self._loads[bisect_left(self.times, time)].items():
                if amount > peak.get(key, 0):
                    peak[key] = amount
        return peak

    def room(self, request: Alloc, start: float, among: int = -1) -> Slots:
        site = self._site
        peak = self.peak(start, end_of(request, start))
        return site.room(request.shape, site.unreserved(request, start) & among, peak)

    def plan(self, request: Alloc, not_before: float = 0.0) -> Booking:
        """The earliest time after now. Nodes that are full now go first, and then those that are busy."""
        site = self._site
        for time in self.times[1:-1]:
            if time >= not_before and (room := self.room(request, time)):
                used = {rank: self.now.get((rank, "cores"), 0) for rank in room}
                tier = {rank: (cores < site.nodes[rank].cores) + (not cores) for rank, cores in used.items()}
                return self.with_gpus(
                    request, time, fill(request.shape, room, tier.__getitem__, site.match.high)
                )
        ranks = site.with_units(request.shape.pools, site.usable(request), {})
        slots = {rank: site.slots_on(site.nodes[rank], request.shape, {}) for rank in ids(ranks)}
        return Booking(NEVER, {rank: count for rank, count in slots.items() if count}, {})

    def with_gpus(self, request: Alloc, start: float, slots: Slots) -> Booking:
        site, peak = self._site, self.peak(start, end_of(request, start))
        is_by_id = site.tells_gpus_apart and not site.is_exclusive(request.shape)
        return Booking(start, slots, Placing(site, request.shape).gpus(slots, peak) if is_by_id else {})

    def has_slots(self, request: Alloc, start: float, slots: Slots, among: int = -1) -> bool:
        room = self.room(request, start, among)
        return all(room.get(rank, 0) >= count for rank, count in slots.items())

    def has_gpus(self, request: Alloc, start: float, gpus: Gpus) -> bool:
        peak = self.peak(start, end_of(request, start))
        return all(peak.get(gpu, 0) + part <= WHOLE for gpu, part in gpus.items())

    def book(self, request: Alloc, booking: Booking) -> None:
        self.bookings[request.job] = booking
        load = Placing(self._site, request.shape).load(booking.slots, booking.gpus)
        if booking.start == NEVER:
            add(self._loads[-1], load | self._emptiest_gpus(request, booking.slots))
            return
        end = end_of(request, booking.start)
        first, last = self._split(booking.start), self._split(end) if end < inf else None
        for each in self._loads[first:last]:
            add(each, load)

    def _emptiest_gpus(self, request: Alloc, slots: Slots) -> Load:
        """What is kept for a job whose start nobody can know."""
        site, shape, kept = self._site, request.shape, Load()
        for rank, count in slots.items() if site.tells_gpus_apart and shape.gpus_per_slot else ():
            gpus = sorted(site.gpu_room(site.nodes[rank], shape, {}))
            gpus.sort(key=lambda gpu: self._loads[-1].get((rank, gpu), 0))
            portions = count * shape.gpus_per_slot
            wanted = -(-portions // (WHOLE // (shape.gpu_share or WHOLE)))
            kept.update({(rank, gpu): WHOLE for gpu in gpus[:wanted]})
        return kept

    def _split(self, time: float) -> int:
        index = bisect_left(self.times, time)
        if self.times[index] != time:
            self.times.insert(index, time)
            self._loads.insert(index, dict(self._loads[index - 1]))
        return index
