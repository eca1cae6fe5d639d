"""The banks, and in each an account for every user who is named there or has used it."""

from collections.abc import Iterator

from fluxlite.jobtap import BankLimits, Instance
from fluxlite.plugins.jobtap.banks.budgets import Budget
from fluxlite.plugins.jobtap.banks.fair_tree import Node
from fluxlite.plugins.jobtap.banks.members import Members
from fluxlite.plugins.jobtap.quotas import Quota, Scope


class ActiveJobs:
    def __init__(self, holder: str, most: int) -> None:
        self.holder, self.most, self.count = holder, most, 0


class Limited(Node):
    """What holds a job back here: this node's own limits, and then those of the banks above it."""

    def __init__(
        self, instance: Instance, holder: str, shares: float, limits: BankLimits, parent: "Bank | None"
    ) -> None:
        super().__init__(shares)
        self.parent = parent
        self.own_budgets: list[Budget] = []
        if (budget := limits.budget) is not None:
            for of_gpus, hours in (False, budget.core_hours), (True, budget.gpu_hours):
                if hours is not None:
                    self.own_budgets.append(Budget(instance, holder, hours, of_gpus, budget.period))
        self.budgets: list[Budget] = [*self.own_budgets, *(parent.budgets if parent else ())]
        self.quotas: list[Quota] = [*self.own_budgets, *(parent.quotas if parent else ())]
        parts = enumerate([limits.max_running_jobs, limits.max_cores, limits.max_gpus])
        if bounds := {part: most for part, most in parts if most is not None}:
            self.quotas.insert(0, Quota(holder, bounds))
        self.active: list[ActiveJobs] = list(parent.active if parent else ())
        if limits.max_active_jobs is not None:
            self.active.insert(0, ActiveJobs(holder, limits.max_active_jobs))


class Bank(Limited):
    children: list[Node]

    def __init__(self, instance: Instance, name: str, parent: "Bank | None") -> None:
        self.table = table = instance.config.banks[name]
        super().__init__(instance, f"bank {name}", table.shares, table, parent)
        self.name = name
        self.children = []
        self.queues: tuple[str, ...] | None = parent.queues if parent else None  # None for any.
        if table.queues is not None:
            self.queues = tuple(q for q in table.queues if self.queues is None or q in self.queues)


class Account(Limited):
    """One user in one bank."""

    def __init__(self, instance: Instance, userid: int, bank: Bank, shares: float) -> None:
        super().__init__(instance, f"{bank.name} user", shares, bank.table.per_user, bank)
        self.userid = userid
        self.bank = bank
        self.scope = Scope(self.quotas) if self.quotas else None
        self.settled = 0.0  # Decayed core-seconds, of what has been freed.


class Tree:
    def __init__(self, instance: Instance, members: Members) -> None:
        self._instance, self._members = instance, members
        self.top: list[Node] = []
        self.banks: dict[str, Bank] = {}
        self.accounts: dict[tuple[int, str], Account] = {}
        for name in instance.config.banks:
            self._bank(name)
        for userid, names in members.named.items():
            for name in names:
                self.account(userid, name)

    def _bank(self, name: str) -> Bank:
        if name not in self.banks:
            above = self._instance.config.banks[name].parent
            parent = None if above is None else self._bank(above)
            self.banks[name] = bank = Bank(self._instance, name, parent)
            (parent.children if parent else self.top).append(bank)
        return self.banks[name]

    def account(self, userid: int, name: str) -> Account | None:
        """None if there is no such bank."""
        account = self.accounts.get((userid, name))
        if account is None and (bank := self.banks.get(name)):
            shares = self._members.shares.get((userid, name), 1.0)
            self.accounts[userid, name] = account = Account(self._instance, userid, bank, shares)
            bank.children.append(account)
        return account

    def budgets(self) -> Iterator[Budget]:
        for node in (*self.banks.values(), *self.accounts.values()):
            yield from node.own_budgets
