"""Clusters, policies and jobs for a scheduler's trial."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import msgspec

from fluxlite.config import Config
from fluxlite.config.load import Document
from fluxlite.config.table import read_value
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import GpuShare, Group, ResourceSet, Units
from fluxlite.messages.resource import Pool
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.trials.scheduler.site import FAST, GIB, NAMED, Match, Node, Policy, Site, ids, mask

MATCHES = {
    "first": Match("first"),
    "firstnodex": Match("first", exclusive=True),
    "low": Match("spread"),
    "high": Match("spread", high=True),
    "lonode": Match("fill"),
    "hinode": Match("fill", high=True),
    "lonodex": Match("fill", exclusive=True),
    "hinodex": Match("fill", high=True, exclusive=True),
    "policy=high set_stop_on_1_matches=true": Match("first", high=True),
    "policy=low node_centric=true node_exclusive=false": Match("fill"),
    "policy=high node_exclusive=true": Match("fill", high=True, exclusive=True),
    "policy=high": Match("spread", high=True),
    str(Path(__file__).with_name("site_match.py")): Match("site"),
}
USUAL_DEPTHS = {"QUEUE_DEPTH": 6, "CONSERVATIVE_QUEUE_DEPTH": 5, "RESERVATION_DEPTH": 3}  # In a trial.
_MATCH_WEIGHTS = 10, 1, 2, 2, 1, 2, 0.5, 0.5, 3, 1.5, 1, 1, 3


def nodes(random: Random, traits: set[str]) -> list[Node]:
    """Up to five, of up to three kinds."""
    kinds: list[Node] = []
    for _ in range(random.choice([1, 2, 2, 3])):
        nsockets, cores = (
            random.choice([1, 2, 2]),
            random.choice([1, 2] if "one core" in traits else [1, 2, 3, 3, 4]),
        )
        gpus = random.choice([0, 1, 2, 2] if kinds else [1, 2]) if "GPUs" in traits else 0
        sockets = tuple(((1 << cores) - 1 << n * cores, (1 << gpus) - 1 << n * gpus) for n in range(nsockets))
        if nsockets > 1 and random.random() < 0.25:  # Even cores on one, and odd cores on the other.
            sockets = tuple((mask(range(n, 2 * cores, 2)), sockets[n][1]) for n in range(2))
        models = {gpu: random.choice([0, 0, 1, 2]) for gpu in range(nsockets * gpus)}
        kinds.append(Node(0, sockets, nsockets * cores, models, random.choice([4, 7, 8]) * GIB))
    size = random.choice([1, 2, 2, 3] if "few nodes" in traits else [2, 3, 3, 4, 5])
    return [random.choice(kinds)._replace(rank=rank) for rank in range(size)]


def running_jobs(random: Random, site: Site, traits: set[str]) -> Iterator[ResourceSet]:
    """What nearly fills the nodes. To begin with these is far cheaper than to have each one granted."""
    idle = 0 if "one core" in traits else random.choice([0.3, 0.5] if "gaps" in traits else [0, 0.1, 0.25])
    for node in site.whole:
        ranks, cores, memory = Ranks(1 << node.rank), ids((1 << node.cores) - 1), node.memory
        gpus, gpu_use = dict.fromkeys(node.gpus, WHOLE), random.choice([0, 0.6, 0.9])
        while cores and not site.unknown >> node.rank & 1:
            count = (
                1
                if "many ends" in traits
                else random.choice([1, 1, 2] if "one core" in traits else [1, 2, 2, 4])
            )
            taken, cores = mask(cores[:count]), cores[count:]
            if random.random() < idle:
                continue
            its_memory = min(memory, 2 * GIB) * ("memory" in traits and random.random() < 0.4)
            memory -= its_memory
            part = random.choice([250, 500, WHOLE]) if "GPU parts" in traits else WHOLE
            its_gpus = [gpu for gpu in gpus if gpus[gpu] >= part and random.random() < gpu_use][:1]
            gpus.update({gpu: gpus[gpu] - part for gpu in its_gpus})
            units = [Units("disk", 1, 5, ranks), Units("seats", 1, 6)] if "pools" in traits else []
            yield ResourceSet(
                (Group(ranks, taken, mask(its_gpus), its_memory),),
                f"n{node.rank}",
                pools=tuple(each for each in units if random.random() < 0.25),
                gpu_shares=tuple(GpuShare(ranks, gpu, part) for gpu in its_gpus if part < WHOLE),
            )


def shape(random: Random, traits: set[str]) -> Shape:
    def has(trait: str, chance: float) -> bool:
        return trait in traits and random.random() < chance

    if has("small jobs", 0.6) or has("one core", 0.6):
        return Shape(0, 1, 1)
    if has("one core", 0.6):
        size, seats = 3 * GIB * has("memory", 0.6), (("seats", 1),) * has("pools", 0.4)
        return Shape(0, 1, 1, int(has("GPUs", 0.5)), memory_per_node=size, pools=seats)
    if "narrow jobs" not in traits and has("many ends", 0.3):  # It waits for many to end.
        return Shape(0, random.choice([5, 7, 10]), 1)
    is_narrow = has("narrow jobs", 0.8)
    nnodes = 0 if is_narrow else random.choice([0, 0, 0, 1, 1, 2, 3])
    gpus, share = random.choice([1, 1, 2]) * (has("GPUs", 0.5) or has("GPU jobs", 0.8)), 0
    if gpus and has("GPU parts", 0.6):
        gpus, share = 1, random.choice([250, 300, 500, 500, 501, 750])
    memory, is_per_core = has("memory", 0.5), random.random() < 0.5
    pools = [name for name in ("disk", "seats") if has("pools", 0.3) or has("pool jobs", 0.5)]
    return Shape(
        nnodes,
        nnodes * random.choice([1, 1, 2]) or random.choice([1, 1, 2] if is_narrow else [1, 1, 1, 2, 3, 4, 7]),
        random.choice([1, 1, 1, 2] if is_narrow else [1, 1, 1, 2, 2, 3]),
        gpus,
        bool(nnodes) and random.random() < 0.3,
        random.randint(1, 5) * GIB * (memory and not is_per_core),
        random.randint(1, 2) * GIB * (memory and is_per_core),
        FAST * (random.random() < 0.12),
        tuple((name, random.choice([1, 1, 2, 3])) for name in pools),
        share,
        random.choice(list(NAMED)) if gpus and has("GPU parts", 0.2) else "",
        random.choice([5, 10, 16]) * GIB if gpus and has("GPU parts", 0.12) else 0,
    )


def pool(random: Random, name: str, ranks: range) -> Pool:
    """The instance has seats, and nodes have disks."""
    if name == "seats":
        total = random.choice([1, 2, 3, 4, 6])
        return Pool(total, max(total, 2))
    totals = [random.choice([0, 2, 3, 3, 5]) for _ in ranks]
    on_nodes = [(Ranks(mask(rank for rank in ranks if totals[rank] == n)), n) for n in sorted({*totals})]
    return Pool(None, max(totals), tuple(on_nodes))


def configuration(random: Random, site: Site, queues: list[str], traits: set[str]) -> Document:
    """It is put in `site` too."""
    [match] = random.choices(list(MATCHES), _MATCH_WEIGHTS)
    some = ["hybrid", "conservative"] if "many plans" in traits else ["fcfs", "easy", "easy", "hybrid"]
    names = {queue: random.choice(some) for queue in queues}
    depth, most_depth = random.choice([2, 4, None, None]), random.choice([3, None, None, None])
    planned, most_planned = random.choice([1, 2, 3, None]), random.choice([2, 4, None])
    for queue, name in names.items():
        usual = "CONSERVATIVE_QUEUE_DEPTH" if name == "conservative" else "QUEUE_DEPTH"
        looks = min(depth or USUAL_DEPTHS[usual], most_depth or 256)
        plans = {
            "easy": 1,
            "hybrid": min(planned or USUAL_DEPTHS["RESERVATION_DEPTH"], most_planned or 64),
        }.get(name, most_planned or 256)
        site.policies[queue] = Policy(name, 1, 1) if name == "fcfs" else Policy(name, looks, plans)
    site.match, site.grace_s = MATCHES[match], random.choice([0, 2, 10])
    site.fast_queue = random.choice([None, "debug", "debug"])
    manager: Document = {
        "queue-policy": names[queues[0]],
        "queue-params": _given({"queue-depth": depth, "max-queue-depth": most_depth}),
        "policy-params": _given({"reservation-depth": planned, "max-reservation-depth": most_planned}),
    }
    grace = {"preemption": {"grace-time": site.grace_s}}  # The longest of any queue counts.
    if "debug" in queues:
        manager["queue-policy-per-queue"] = f"debug:{names['debug']}"
    return {
        "sched-fluxion-qmanager": manager,
        "sched-fluxion-resource": {"match-policy": match},
        "policy": {"preemption": {"grace-time": 0}} if "batch" in queues else grace,
        "queues": {
            name: {
                "requires": ["fast"] * (name == site.fast_queue),
                "policy": grace if name == "batch" else {},
            }
            for name in queues
            if name
        },
    }


def _given(values: dict[str, int | None]) -> Document:
    return {key: value for key, value in values.items() if value is not None}


def parsed(document: Document) -> Config:
    return msgspec.convert(document, Config, dec_hook=read_value)
