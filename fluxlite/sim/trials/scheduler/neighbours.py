"""Stand-ins for the job manager and the resource module, which answer from a `Site`."""

from msgspec.structs import replace

from fluxlite.broker.module import Module, handles
from fluxlite.broker.module_context import Host
from fluxlite.formats.rank_mask import Ranks
from fluxlite.messages import resource
from fluxlite.messages.reservations import GetReservations, Reservation
from fluxlite.messages.sched import Holding, Holdings, NextGrant, SchedulerReady
from fluxlite.sim.trials.scheduler.site import GPU_KINDS, Site, mask


class Jobs(Module):
    def __init__(self, host: Host, site: Site) -> None:
        super().__init__(host)
        self._site = site

    @handles
    def holdings(self, query: Holdings) -> list[Holding]:
        return [replace(each) for each in self._site.holdings.values()]

    @handles
    def next_grant(self, query: NextGrant) -> int:
        return max([each.grant for each in self._site.holdings.values()], default=0) + 1

    @handles
    def ready(self, message: SchedulerReady) -> None:
        for request in self._site.waiting.values():
            self.host.send(request)


class Resources(Module):
    def __init__(self, host: Host, site: Site) -> None:
        super().__init__(host)
        self._site = site
        self._cluster: resource.Cluster | None = None

    def renew(self) -> None:
        site, alike = self._site, dict[resource.NodeKind, int]()
        for node in site.whole:
            gpus = [
                (mask(id for id in node.gpus if node.gpus[id] == n), *kind)
                for n, kind in enumerate(GPU_KINDS)
            ]
            kinds = tuple(resource.GpuKind(*each) for each in gpus if each[0])
            kind = resource.NodeKind(Ranks(0), node.sockets, node.memory, kinds)
            alike[kind] = alike.get(kind, 0) | 1 << node.rank & ~site.unknown
        cluster = resource.Cluster(
            self.host.place.hosts,
            tuple(replace(kind, ranks=Ranks(ranks)) for kind, ranks in alike.items() if ranks),
            {"fast": Ranks(site.fast)} if site.fast else {},
            {name: Ranks(ranks) for name, ranks in site.racks.items()},
            Ranks(site.unknown),
        )
        if cluster != self._cluster:
            self._cluster = cluster

    @handles
    def cluster(self, query: resource.GetCluster) -> resource.Cluster | None:
        return self._cluster

    @handles
    def availability(self, query: resource.GetAvailability) -> resource.Availability:
        site = self._site
        missing = {node.rank: mask(site.whole[node.rank].gpus.keys() - node.gpus) for node in site.nodes}
        up = (1 << len(site.nodes)) - 1 & ~sum((site.troubles or {}).values())
        return resource.Availability(Ranks(up), {rank: gpus for rank, gpus in missing.items() if gpus})

    @handles
    def pools(self, query: resource.GetPools) -> dict[str, resource.Pool]:
        return dict(self._site.pools)

    @handles
    def why_down(self, query: resource.WhyDown) -> dict[str, Ranks]:
        troubles = (self._site.troubles or {}).items()
        return {phrase: some for phrase, ranks in troubles if (some := Ranks(ranks) & query.ranks)}


class Reservations(Module):
    def __init__(self, host: Host, site: Site) -> None:
        super().__init__(host)
        self._site = site

    @handles
    def reservations(self, query: GetReservations) -> tuple[Reservation, ...]:
        return tuple(self._site.reservations)
