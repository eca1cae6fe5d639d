"""A site's match policy that goes by all that it is shown, and that fails for some jobs."""

import math

from fluxlite.match import MatchPolicy, Node, Shape


def cost_of(node: Node, job: Shape) -> float | None:
    if job.ncores in (2, 3) and node.rank % 2:
        return None
    names = sum(map(ord, f"{node.name}{node.rack}{''.join(node.properties)}"))
    return (names + node.free_cores + 2 * node.free_gpus + (node.free_memory >> 30)) % 4


class Arbitrary(MatchPolicy):
    def cost(self, node: Node, job: Shape) -> float:
        return math.nan if (cost := cost_of(node, job)) is None else cost
