"""A plugin that uses what sites' plugins need: late changes, nodes, tables and requests."""

from functools import partial

from fluxlite.sim.cluster import steering_plugin
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.features.feature import fault
from fluxlite.sim.features.plugins import OptionalPlugin


class Steering(OptionalPlugin):
    share = 0.08
    plugin = steering_plugin.__file__

    def _call(self, name: str, via: int = 0, token: str = "", **arguments: object) -> bool:
        return self.ask(
            "jobtap.call", via, plugin=steering_plugin.NAME, name=name, arguments=arguments, token=token
        )

    @fault("plugin request", 6, on="any")
    def count(self, broker: SimBroker) -> bool:
        """Some clients miss the answer, and ask again."""
        token, key = f"{self.random.getrandbits(64):x}", self.random.choice("ab")
        ask = partial(self._call, "count", broker.place.rank, token, key=key)
        return ask() and (self.random.random() < 0.5 or self.later(ask))

    @fault("plugin drains and undrains", 1.5)
    def drain(self, broker: SimBroker) -> bool:
        """Not beside an admin, whose drain of the same node it would undo."""
        if "NodeAdmin" in self.world.scenario.features or self.world.context.injected["drain under a victim"]:
            return False
        self._call("drain", rank=self.random.randrange(len(self.world.machines)))
        return self.later(partial(self._call, "undrain"))

    @fault("steering reloaded", 1)
    def reload(self, broker: SimBroker) -> bool:
        return self.load()

    def repair(self) -> None:
        if any(node.drained for node in self.world.checker.nodes):
            self._call("undrain")
