"""What each account has used, for fair share and for budgets.

Nothing is stored here. The job manager charges an attempt in the commit that frees it, and a new
ledger starts from that record, so no crash, purge or reload can lose a charge or repeat one.
"""

import msgspec

from fluxlite.jobtap import Instance, ResourceSet
from fluxlite.plugins.jobtap.banks import fair_tree
from fluxlite.plugins.jobtap.banks.budgets import HOUR_S, period_around
from fluxlite.plugins.jobtap.banks.tree import Account, Tree

STEPS_PER_HALF_LIFE = 7  # Usage decays in steps of whole hours, as it is stored by the hour.
HALF_LIVES = 10  # What is older counts for under a thousandth, and is not read back.


class Run(msgspec.Struct, gc=False):
    account: Account
    start: float
    cores: int
    gpus: float


class Ledger:
    def __init__(self, instance: Instance, tree: Tree) -> None:
        self._instance, self._tree = instance, tree
        table = instance.config.priority
        self._gpu_weight = table.gpu_weight
        self._step_s = max(table.half_life // STEPS_PER_HALF_LIFE // HOUR_S, 1) * HOUR_S
        self._decay: float = 0.5 ** (self._step_s / table.half_life)  # In one step.
        self._step_began = instance.now() // self._step_s * self._step_s
        self.runs: dict[int, Run] = {}
        self._read_fair_share(int(HALF_LIVES * table.half_life // self._step_s))
        self._read_budgets()

    def _read_fair_share(self, steps: int) -> None:
        for age in range(steps + 1):
            since = self._step_began - age * self._step_s
            for row in self._instance.usage(since, since + self._step_s):
                if account := self._tree.account(row.userid, row.bank):
                    seconds = row.core_seconds + self._gpu_weight * row.gpu_seconds
                    account.settled += seconds * self._decay**age

    def _read_budgets(self) -> None:
        banks = self._instance.config.banks.values()
        budgets = [each.budget for bank in banks for each in (bank, bank.per_user) if each.budget]
        for period in dict.fromkeys(budget.period for budget in budgets):
            for row in self._instance.usage(*period_around(self._instance.now(), period)):
                account = self._tree.account(row.userid, row.bank)
                for budget in account.budgets if account else ():
                    if budget.period == period:
                        budget.spend(row.gpu_seconds if budget.of_gpus else row.core_seconds)

    def begin(self, id: int, account: Account, held: ResourceSet) -> None:
        self.runs[id] = Run(account, held.starttime, held.ncores, held.ngpus and held.gpu_amount)

    def charge(self, id: int, held: ResourceSet | None, now: float) -> int:
        """For what the job has given back. Returns how many cores that is."""
        run = self.runs.pop(id)
        account, start, cores, gpus = run.account, run.start, run.cores, run.gpus
        if held is not None:
            self.runs[id] = Run(account, start, held.ncores, held.gpu_amount)
            cores, gpus = cores - held.ncores, gpus - held.gpu_amount
        if now >= self._step_began + self._step_s:
            self._take_steps(now)
        account.settled += (cores + self._gpu_weight * gpus) * self._decayed_s(start, now)
        for budget in account.budgets:
            budget.charge(cores, gpus, start, now)
        return cores

    def _take_steps(self, now: float) -> None:
        steps = (now - self._step_began) // self._step_s
        self._step_began += steps * self._step_s
        for account in self._tree.accounts.values():
            account.settled *= self._decay**steps

    def _decayed_s(self, start: float, now: float) -> float:
        """What is left of each second since `start`."""
        if start >= self._step_began:
            return now - start if now > start else 0.0
        steps, rest_s = divmod(self._step_began - start, self._step_s)
        decay = self._decay
        whole = decay * (1 - decay**steps) / (1 - decay)
        return float(now - self._step_began + self._step_s * whole + rest_s * decay ** (steps + 1))

    def rank(self) -> int:
        """Bring every account's usage and factor up to now. Returns how much work that was."""
        now = self._instance.now()
        if now >= self._step_began + self._step_s:
            self._take_steps(now)
        for account in self._tree.accounts.values():
            account.usage = account.settled
        for run in self.runs.values():
            run.account.usage += (run.cores + self._gpu_weight * run.gpus) * self._decayed_s(run.start, now)
        fair_tree.rank(self._tree.top)
        return len(self._tree.accounts) + len(self.runs) // 4
