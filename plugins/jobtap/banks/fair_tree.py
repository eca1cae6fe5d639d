"""Fair Tree, as Slurm's manual describes it: every user of a bank that is owed more goes before every
user of its sibling, and so on down.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter


class Node:
    """A bank, or with `children` None a user in one."""

    def __init__(self, shares: float, children: "list[Node] | None" = None, usage: float = 0.0) -> None:
        self.shares = shares
        self.children = children
        self.usage = usage  # `rank` works out a bank's, and the next two.
        self.level = math.inf  # Its part of its siblings' shares, over its part of their usage.
        self.factor = 1.0  # A user's rank, over the number of users.


_LEVEL = attrgetter("level")
_SPLITTER = 2.0**13 + 1  # For Veltkamp's way to round off the last 13 bits of a float.


def rank(top: Sequence[Node]) -> None:
    users = left = _set_levels(top)
    tied = 0  # How many have been given the present rank.

    def visit(nodes: Sequence[Node]) -> None:
        nonlocal left, tied
        for _, equals in groupby(sorted(nodes, key=_LEVEL, reverse=True), _LEVEL):
            merged: list[Node] = []
            for node in equals:
                if node.children is None:
                    node.factor = left / users
                    tied += 1
                else:
                    merged += node.children
            if merged:  # A user who ties with a bank ties with its first user.
                visit(merged)
            left, tied = left - tied, 0

    visit(top)


def _set_levels(siblings: Sequence[Node]) -> int:
    """Returns how many users are among and under them."""
    users, shares, usage = 0, 0.0, 0.0
    for node in siblings:
        if node.children is None:
            users += 1
        else:
            users += _set_levels(node.children)
            node.usage = sum([child.usage for child in node.children])
        shares += node.shares
        usage += node.usage
    for node in siblings:
        if not node.shares:
            node.level = 0.0
        elif node.usage > 0:
            # Rounded to some 12 digits, so that equals tie whatever the order of the sums.
            level = node.shares / shares * usage / node.usage
            scaled = level * _SPLITTER
            node.level = scaled - (scaled - level) if scaled < math.inf else math.inf
        else:
            node.level = math.inf
    return users
