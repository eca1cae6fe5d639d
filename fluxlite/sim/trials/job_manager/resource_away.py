"""A plugin's drains and totals of pools reach the resource module, though that is away, and only once."""

from typing import Any

from fluxlite.messages.broker import ModuleLoaded
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import JobManagerTrial
from fluxlite.sim.trials.trial import move

RANKS = 0, 1, 4, 5  # They are stored in hexadecimal, so some need two digits.


class ResourceAway(JobManagerTrial):
    promise = "lasting"
    moves = 24
    per_seed = 0.08
    plugins = (by_name.NAME,)

    def prepare(self) -> dict[str, Any]:
        self._drains: dict[int, set[str]] = {}  # Any of these may be the reason.
        self._totals: dict[str, int | None] = {}
        self.offer(by_name.NAME, by_name.ByName)
        return {"pools": {"a": {"total": 1}, "b": {"total": 1}}}

    @move(3)
    def drain(self) -> None:
        ranks, reason = self.some_of(RANKS) or [1], self.token()
        self.instance.drain(ranks, reason)
        for rank in ranks:
            self._drains.setdefault(rank, set()).add(reason)

    @move(3)
    def undrain(self) -> None:
        """The owner's goes straight to the resource module. A plugin's is lost, if that is away."""
        others = self.others
        ranks = {self.one_of(self._drains), *(self.some_of(RANKS) if self.chance(0.5) else RANKS)}
        if others.has_resource_module and self.chance(0.5):
            others.drains = {rank: why for rank, why in others.drains.items() if rank not in ranks}
        else:
            self.instance.undrain(ranks)
        for rank in ranks:
            if others.has_resource_module or rank not in others.drains:
                self._drains.pop(rank, None)
        self.then(self.restart_leader, self.load_resource_module)

    @move(2)
    def set_pool_total(self) -> None:
        name, total = self.random.choice("ab"), self.random.randrange(100)
        if self.others.has_resource_module and self.chance(0.6):
            self.others.pool_totals[name] = total
        else:
            self.instance.set_pool_total(name, total)
        self._totals[name] = total

    @move(4)
    def remove_resource_module(self) -> None:
        self.only_if(self.others.has_resource_module)
        self.others.has_resource_module = False
        self.drain()
        self.set_pool_total()
        self.then(self.undrain, self.load_another_module)

    @move(4)
    def load_resource_module(self) -> None:
        """A plugin may get a word in before the job manager hears of it."""
        self.only_if(not self.others.has_resource_module)
        self.others.load_resource_module()
        if self.chance(0.4):
            name = self.one_of(self._totals)
            self._totals[name] = total = self.random.randrange(100)
            self.instance.set_pool_total(name, total)

    @move(0.5)
    def load_another_module(self) -> None:
        self.leader.broker.post(ModuleLoaded("job-list"))

    @move(0.5)
    def restart_leader(self) -> None:
        self.restart()
        self.then(self.load_resource_module)

    def compare(self) -> None:
        if self.others.has_resource_module:
            drains = self.others.drains
            if drains.keys() != self._drains.keys() or any(drains[r] not in self._drains[r] for r in drains):
                self.fail(f"the drains are {drains}, and not {self._drains}")
            self.expect("the totals of pools are", self.others.pool_totals, self._totals)

    def wind_up(self) -> None:
        self.others.load_resource_module()
