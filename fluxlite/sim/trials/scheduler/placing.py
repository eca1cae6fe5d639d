"""Which nodes, cores and GPUs a job gets, one slot at a time, as the manual words each policy."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fluxlite.formats.jobspec import Shape
from fluxlite.match import Node as Offered
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.trials.scheduler.site import Load, Node, Site, Slots, ids, least_slots, mask
from fluxlite.sim.trials.scheduler.site_match import cost_of

Gpus = dict[tuple[int, int], int]  # Thousandths, by rank and id.


def slots_of(planned: Any) -> Slots:
    """Of one of the scheduler's planned starts, or claims."""
    return {rank: count for ranks, count in planned.slots for rank in ids(ranks)}


def gpus_of(planned: Any) -> Gpus:
    return {(rank, gpu): part for ranks, gpu, part in planned.gpus for rank in ids(ranks)}


def fill(shape: Shape, room: Slots, key: Callable[[int], float], high: bool = False) -> Slots:
    """Fill the nodes with the lowest key first, and equals by rank."""
    chosen, wanted = {}, shape.nslots
    for rank in sorted(sorted(room, reverse=high), key=key):
        if wanted:
            chosen[rank] = min(room[rank], wanted)
            wanted -= chosen[rank]
    return chosen


class Placing:
    """For a job of one shape, among the jobs that run now."""

    def __init__(self, site: Site, shape: Shape) -> None:
        self._site, self._shape, self._high = site, shape, site.match.high

    def _free(self, node: Node) -> tuple[int, int]:
        """A job with the whole node is left out: only a plan looks there, for when it has gone."""
        cores, gpus = (1 << node.cores) - 1, mask(node.gpus)
        for holding in self._site.holdings.values():
            if (group := holding.resources.on(node.rank)) and group.cores.bit_count() < node.cores:
                cores, gpus = cores & ~group.cores, gpus & ~group.gpus
        return cores, gpus

    # Nodes

    def slots(self, room: Slots, now: Load, peak: Load) -> Slots:
        """`peak` is the most that is in use at any time while the job runs."""
        site, shape = self._site, self._shape
        if shape.gpu_share:
            room = self._narrowed(room, lambda node: self._on_shared_gpus(node, peak))
        if site.match.way == "spread":
            return self._spread(room, now)
        if site.match.way == "site":
            costs = {rank: cost_of(self._offered(site.nodes[rank], now), shape) for rank in room}
            return fill(shape, room, lambda rank: 0 if None in costs.values() else costs[rank] or 0)
        if site.match.way == "first":
            if not (site.is_exclusive(shape) or shape.gpu_share):
                room = self._narrowed(room, self.within_sockets)
            room = self._in_a_rack(room) if shape.nslots > 1 else room
        return fill(shape, room, lambda rank: 0, self._high)

    def _narrowed(self, room: Slots, most: Callable[[Node], int]) -> Slots:
        """Fewer slots on each node, if that still leaves enough."""
        fewer = {rank: min(slots, most(self._site.nodes[rank])) for rank, slots in room.items()}
        fewer = {rank: slots for rank, slots in fewer.items() if slots >= least_slots(self._shape)}
        return fewer if sum(fewer.values()) >= self._shape.nslots else room

    def _on_shared_gpus(self, node: Node, peak: Load) -> int:
        room = self._site.gpu_room(node, self._shape, peak)
        return sum(free // self._shape.gpu_share for free in room.values() if free < WHOLE)

    def within_sockets(self, node: Node) -> int:
        shape, (cores, gpus), slots = self._shape, self._free(node), 0
        for its_cores, its_gpus in node.sockets:
            here = (cores & its_cores).bit_count() // shape.cores_per_slot
            if shape.gpus_per_slot:
                here = min(here, (gpus & its_gpus).bit_count() // shape.gpus_per_slot)
            slots += here
        return slots

    def _in_a_rack(self, room: Slots) -> Slots:
        for first in sorted(room, reverse=self._high):
            for rack in self._site.racks.values():
                inside = {rank: slots for rank, slots in room.items() if rack >> rank & 1}
                if first in inside and sum(inside.values()) >= self._shape.nslots:
                    return inside
        return room

    def _spread(self, room: Slots, now: Load) -> Slots:
        shape, chosen = self._shape, Counter[int]()
        while chosen.total() < shape.nslots:
            rank = min(
                (rank for rank in sorted(room, reverse=self._high) if chosen[rank] < room[rank]),
                key=lambda rank: now.get((rank, "cores"), 0) + chosen[rank] * shape.cores_per_slot,
            )
            chosen[rank] += least_slots(shape)
        return dict(chosen)

    def _offered(self, node: Node, now: Load) -> Offered:
        site, rank, (cores, gpus) = self._site, node.rank, self._free(node)
        rack = "".join(name for name, ranks in site.racks.items() if ranks >> rank & 1)
        properties = frozenset(["fast"] if site.fast >> rank & 1 else [])
        memory = node.memory - now.get((rank, "memory"), 0)
        return Offered(rank, f"n{rank}", rack, properties, cores.bit_count(), gpus.bit_count(), memory)

    # Within a node

    def gpus(self, slots: Slots, peak: Load) -> Gpus:
        site, shape, chosen = self._site, self._shape, Counter[tuple[int, int]]()
        for rank, count in slots.items() if shape.gpus_per_slot else ():
            node = site.nodes[rank]
            room = site.gpu_room(node, shape, peak)
            if not shape.gpu_share:
                _, gpus = self._pick(node, self._free(node)[0], mask(room), count)
                chosen.update({(rank, gpu): WHOLE for gpu in ids(gpus)})
            for _ in range(count if shape.gpu_share else 0):
                roomy = [gpu for gpu in sorted(room, reverse=self._high) if room[gpu] >= shape.gpu_share]
                fullest = min(roomy, key=room.__getitem__)
                room[fullest] -= shape.gpu_share
                chosen[rank, fullest] += shape.gpu_share
        return dict(chosen)

    def cores(self, rank: int, slots: int, gpus: Gpus) -> int:
        """Each slot's are beside its GPUs, where they can be."""
        node, shape = self._site.nodes[rank], self._shape
        here, free = sorted(gpu for where, gpu in gpus if where == rank), self._free(node)[0]
        if not shape.gpu_share:
            return self._pick(node, free, mask(here), slots)[0]
        taken = 0
        for gpu in here:
            cores = gpus[rank, gpu] // shape.gpu_share * shape.cores_per_slot
            taken |= self._slot(node, free & ~taken, 1 << gpu, cores, 1)[0]
        return taken

    def _pick(self, node: Node, cores: int, gpus: int, slots: int) -> tuple[int, int]:
        sizes, taken = (self._shape.cores_per_slot, self._shape.gpus_per_slot), (0, 0)
        for _ in range(slots):
            more = self._slot(node, cores & ~taken[0], gpus & ~taken[1], *sizes)
            taken = taken[0] | more[0], taken[1] | more[1]
        return taken

    def _slot(self, node: Node, cores: int, gpus: int, ncores: int, ngpus: int) -> tuple[int, int]:
        """It comes first from the socket with most of its GPUs, and then with most of its cores."""
        step = -1 if self._high else 1
        sockets = ((cores, gpus),) if self._site.is_simple else node.sockets
        offers = [
            (ids(its & cores)[::step][:ncores], ids(own & gpus)[::step][:ngpus]) for its, own in sockets
        ]
        offers.sort(key=lambda offer: (-len(offer[1]), -len(offer[0]), [step * id for id in offer[0]]))
        return (
            mask([id for some, _ in offers for id in some][:ncores]),
            mask([id for _, some in offers for id in some][:ngpus]),
        )

    def load(self, slots: Slots, gpus: Gpus) -> Load:
        site, shape, load = self._site, self._shape, Load()
        for rank, count in slots.items():
            node = site.nodes[rank]
            cores, ngpus = count * shape.cores_per_slot, count * shape.gpus_per_slot
            if site.is_exclusive(shape):
                cores, ngpus = node.cores, len(node.gpus)
                load.update({(rank, gpu): WHOLE for gpu in node.gpus})
            load[rank, "cores"] = cores
            load[rank, "memory"] = min(shape.memory_per_node + cores * shape.memory_per_core, node.memory)
            if ngpus:
                load[rank, "GPUs"] = sum(where == rank for where, _ in gpus) or ngpus
            load.update({(site.total(pool, rank)[0], pool): amount for pool, amount in shape.pools})
        load.update(gpus.items())
        return load
