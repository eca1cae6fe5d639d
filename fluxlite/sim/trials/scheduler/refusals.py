"""Why a job could never be met, word for word."""

from msgspec.structs import replace

from fluxlite.formats import size
from fluxlite.formats.jobspec import Shape
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.checks.waiting_reasons import amount_in_words, counted, joined
from fluxlite.sim.trials.scheduler.site import FAST, GPU_KINDS, Node, Site, ids, least_slots
from fluxlite.sim.trials.scheduler.why import gpu_kind


def _some(number: int, noun: str) -> str:
    return counted(number, noun) if number else f"no {noun}s"


def is_satisfiable(site: Site, shape: Shape, queue: str) -> bool:
    """Pools apart. Nodes that have never reported get the benefit of the doubt."""
    ranks = site.eligible(shape.constraint, queue)
    if ranks & site.unknown:
        return shape.nnodes <= ranks.bit_count()
    return bool(site.room(replace(shape, pools=()), ranks, {}, site.whole))


def refusal(site: Site, shape: Shape, queue: str) -> str:
    if is_satisfiable(site, shape, queue):
        return ""
    ranks, in_queue = site.eligible(shape.constraint, queue), site.eligible("", queue)
    where = "this instance" if in_queue.bit_count() == len(site.whole) else f"queue {queue}"
    if not in_queue:
        return f"the job is unsatisfiable: {where} has no nodes"
    if ranks != in_queue:
        assert shape.constraint == FAST
        if not ranks:
            return f"--requires='fast' is unsatisfiable: no node of {where} matches it"
        where = f"the part of {where} that matches 'fast'"
    if shape.nnodes > ranks.bit_count():
        return f"-N {shape.nnodes} is unsatisfiable: {where} has {_some(ranks.bit_count(), 'node')}"
    nodes = [site.whole[rank] for rank in ids(ranks)]
    if gpu_kind(shape) and not any(site.gpu_room(node, shape, {}) for node in nodes):
        kinds = {GPU_KINDS[kind] for node in nodes for kind in node.gpus.values()}
        models = joined(sorted(f"{model} ({size.encode(memory)})" for model, memory in kinds))
        has = f"only {models}" if models else "no GPU of a known model"
        return f"{gpu_kind(shape)} is unsatisfiable: {where} has {has}"
    return _shortfall(site, shape, nodes, where)


def _shortfall(site: Site, shape: Shape, nodes: list[Node], where: str) -> str:
    least, count = least_slots(shape), f"-N {shape.nnodes}" * bool(shape.nnodes)
    if least > 1 and shape.nnodes > 1:
        count += f" ({least} tasks on a node)"
    elif shape.nslots > max(shape.nnodes, 1):
        count += f" -n {shape.nslots}"
    options = [
        f"-c {shape.cores_per_slot}" * (shape.cores_per_slot > 1),
        f"-g {shape.gpu_share / WHOLE or shape.gpus_per_slot} {gpu_kind(shape)}" * bool(shape.gpus_per_slot),
        f"--mem={size.encode(shape.memory_per_node)}" * bool(shape.memory_per_node)
        + f"--mem-per-core={size.encode(shape.memory_per_core)}" * bool(shape.memory_per_core),
    ]

    def needs(slots: int, times: int = 1) -> tuple[int, int, int]:
        cores, gpus = slots * shape.cores_per_slot, slots * shape.gpus_per_slot
        gpus = -(-gpus // (WHOLE // (shape.gpu_share or WHOLE)))
        return times * cores, times * gpus, shape.memory_per_node + times * cores * shape.memory_per_core

    def phrase(part: int, amount: int) -> str:
        return f"{size.encode(amount)} of memory" if part == 2 else _some(amount, ("core", "GPU")[part])

    in_all = needs(least, shape.nnodes) if shape.nnodes else needs(shape.nslots)
    for part, option in enumerate(options):
        has = [(node.cores, len(site.gpu_room(node, shape, {})), node.memory)[part] for node in nodes]
        asked = " ".join(f"{count} {option}".split()) or "-n 1"
        such = " of that kind" * (part == 1 and bool(gpu_kind(shape)))
        if in_all[part] > sum(has):
            return f"{asked} is unsatisfiable: {where} has {phrase(part, sum(has))}{such}"
        if (each := needs(least)[part]) > max(has):
            most = f"no node of {where} has more than {phrase(part, max(has))}{such}"
            return f"{asked} is unsatisfiable: it needs {phrase(part, each)} on a node, and {most}"
    fit = sum(site.slots_on(node, shape, {}) for node in nodes) // least
    room = f"{_some(fit, 'node')} with" if shape.nnodes else f"room for {_some(fit, 'task')} of"
    asked = " ".join(" ".join([count, *options]).split())
    return f"{asked} is unsatisfiable: {where} has {room} {amount_in_words(*needs(least))}"


def pool_refusal(site: Site, shape: Shape, queue: str) -> str:
    """For a new job that the nodes would do for."""
    for name, amount in shape.pools:
        if (pool := site.pools.get(name)) is None:
            known = f"{'is' if len(site.pools) == 1 else 'are'} {', '.join(sorted(site.pools)) or 'none'}"
            return f"there is no pool '{name}' (there {known})"
        if amount > pool.most:
            has = "no node has more than" if pool.on_nodes else "the pool has"
            return f"--uses={name}={amount} is unsatisfiable: {has} {pool.most}"
    on_nodes = [(name, amount) for name, amount in shape.pools if site.pools[name].on_nodes]
    ranks = site.with_units(on_nodes, site.eligible(shape.constraint, queue), {})
    if (
        not on_nodes
        or ranks & site.unknown
        or site.room(replace(shape, pools=()), ranks & ~site.unknown, {}, site.whole)
    ):
        return ""
    uses = ",".join(f"{name}={amount}" for name, amount in on_nodes)
    return f"--uses={uses} is unsatisfiable: that leaves the job {_some(ranks.bit_count(), 'node')}"
