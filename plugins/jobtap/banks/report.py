"""The tree of banks, as `fluxlite banks` shows it."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from fluxlite.plugins.jobtap.banks.budgets import HOUR_S
from fluxlite.plugins.jobtap.banks.fair_tree import Node
from fluxlite.plugins.jobtap.banks.ledger import Ledger
from fluxlite.plugins.jobtap.banks.members import Members
from fluxlite.plugins.jobtap.banks.tree import Account, Bank, Limited, Tree


class BudgetRow(msgspec.Struct):
    unit: str
    period: str
    hours: float
    spent: float  # By jobs that have ended.
    left: float  # Once running jobs have had their time limits.


class Row(msgspec.Struct):
    bank: str
    parent: str | None  # That of the bank.
    depth: int
    userid: int | None  # None for the bank as a whole.
    is_default: bool
    shares: float
    usage: float  # Decayed core-hours.
    fair_share: float | None
    running: int
    budgets: list[BudgetRow]


def rows(tree: Tree, members: Members, ledger: Ledger, userid: int | None) -> list[Row]:
    running: Counter[Limited] = Counter(run.account for run in ledger.runs.values())
    for account, count in list(running.items()):
        above = account.parent
        while above is not None:
            running[above] += count
            above = above.parent

    def row(node: Limited, bank: Bank, depth: int) -> Row:
        budgets = [
            BudgetRow(
                each.unit,
                each.period,
                hours=each.limit.most / HOUR_S,
                spent=each.spent_s / HOUR_S,
                left=max(each.limit.most - each.limit.used, 0) / HOUR_S,
            )
            for each in node.own_budgets
        ]
        user, factor = (node.userid, node.factor) if isinstance(node, Account) else (None, None)
        is_default = user is not None and next(iter(members.banks_of(user)), None) == bank.name
        place = bank.name, bank.table.parent, depth, user, is_default
        return Row(*place, node.shares, node.usage / HOUR_S, factor, running[node], budgets)

    def under(nodes: Iterable[Node], depth: int) -> Iterator[Row]:
        for node in sorted(nodes, key=lambda node: isinstance(node, Bank)):
            if isinstance(node, Account) and userid in (None, node.userid):
                yield row(node, node.bank, depth)
            elif isinstance(node, Bank) and (
                (below := list(under(node.children, depth + 1))) or userid is None
            ):
                yield row(node, node, depth)
                yield from below

    return list(under(tree.top, 0))
