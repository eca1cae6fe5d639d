"""The leader's resource module, among scripted nodes, jobs and admins."""

from contextlib import ExitStack, suppress
from random import Random

from msgspec.structs import replace

from fluxlite.broker.module import Module, handles
from fluxlite.broker.module_context import Host
from fluxlite.config import Config
from fluxlite.config.resource import Entry, FakeResources, Resource
from fluxlite.config.table import Bytes
from fluxlite.errors import Error
from fluxlite.formats import idset
from fluxlite.formats.rank_mask import Ranks
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages import Message
from fluxlite.messages import resource as protocol
from fluxlite.messages.broker import LinkDown, Linked, LinkUp, NodeLost, Outbound
from fluxlite.messages.jobs import Allocations, Committed, RaiseException, ReadyRanks, ReadyRanksChanged
from fluxlite.messages.resource import AskInventory, Gpu, GpuIds, GpusChanged, Inventory, Snapshot
from fluxlite.messages.sched import Free, Holding
from fluxlite.plugins.resource.monitor import Monitor
from fluxlite.sim.trials.nodes.resource_model import Amounts, Node
from fluxlite.sim.trials.trial import Note, Trial, WatchedBroker, expect, move

HOSTS = "n0", "n1", "n2"
STRANGER = Entry("n9", properties=("big",))
FAKE = FakeResources(len(HOSTS), 2, 1, memory_per_node=Bytes(64), host_prefix="n")
PROPERTIES = "big", "fast"


class Leader(Module):
    """The resource module, without the part that reports on the leader's own node."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.monitor = Monitor(host)
        host.expose(self.monitor)
        host.expose(self.monitor.reports)

    def configure(self, config: Config) -> None:
        self.monitor.configure(config)


class Neighbours(Module):
    def __init__(self, host: Host, trial: "ResourceTrial") -> None:
        super().__init__(host)
        self._trial = trial

    @handles
    def allocations(self, query: Allocations) -> list[Holding]:
        self._trial.scans += 1
        return self._trial.holdings

    @handles
    def ready(self, query: ReadyRanks) -> Ranks:
        return self._trial.ready

    @handles
    def linked(self, query: Linked) -> list[int]:
        return [node.rank for node in self._trial.nodes if node.incarnation]


class ResourceTrial(Trial):
    moves, per_seed = 70, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        fake = FAKE if self.chance(0.15) else None
        self.nodes = [Node(rank, Amounts(0b11, 0b1, 64) if fake else None) for rank in range(len(HOSTS))]
        self.holdings: list[Holding] = []
        self.scans = 0
        self.ready = Ranks(0b111)
        self._sent: list[Message] = []
        self._told: list[RaiseException] = []
        self._lost: list[RaiseException] = []  # What holders have been told before, and is still so.
        self._logged: list[str] = []
        self._last_incarnation = self._last_job = 0
        self._shown: tuple[object, ...] = ()
        self._has_announced = False
        self._former: Resource | None = None
        config = Config(fake_resources=fake, resource=Resource((STRANGER,)))
        self.broker = WatchedBroker(self._posted, note, config=config, hosts=HOSTS)
        self.broker.load("job-manager", lambda host: Neighbours(host, self))
        with suppress(Error):
            self.broker.load("resource", Leader)
        expect(
            "lasting", "a new instance takes a host that it lacks", "resource" in self.broker.modules, False
        )
        self.broker.config = Config(fake_resources=fake)
        self.broker.load("resource", Leader)
        self._check()

    @property
    def monitor(self) -> Monitor:
        module = self.broker.modules["resource"].module
        assert isinstance(module, Leader)
        return module.monitor

    def _posted(self, message: Message) -> None:
        if isinstance(message, AskInventory | GpuIds):
            self._sent.append(Outbound(0, message))
        elif isinstance(message, Outbound | protocol.DrainStored):
            self._sent.append(message)
        elif isinstance(message, RaiseException):
            self._told.append(message)
        self._has_announced |= isinstance(message, protocol.ResourcesChanged)

    def play(self) -> None:
        self.broker.runtime.clock += 1
        self.act()
        self._check()

    # What must be seen

    def _check(self) -> None:
        self.broker.turn()
        expect("I3", "what else was sent", self._sent, [])
        expect("shown", "the log", [record.text for record in self.broker.log.records], self._logged)
        self.broker.log.records.clear()
        self._logged.clear()
        shown = self._check_cluster(), self._check_health(), self.broker.ask(protocol.Discovered())
        expect("shown", "discovered", shown[2], sum(node.is_discovered << node.rank for node in self.nodes))
        expect("liveness", "a change is announced", self._has_announced or shown == self._shown, True)
        self._shown, self._has_announced = shown, False
        drains = self.monitor.records.drains.items()
        found = {
            rank: (each.timestamp, each.reason) for each, ranks in drains for rank in idset.members(ranks)
        }
        expect("lasting", "drains", found, {node.rank: node.drained for node in self.nodes if node.drained})
        reasons = {rank: reason for rank, (_, reason) in found.items()}
        expect("shown", "reasons", self.broker.ask(protocol.GetDrains()), reasons)

    def _check_cluster(self) -> protocol.Cluster:
        kinds: dict[Amounts, int] = {}
        properties: dict[str, int] = {}
        unknown = 0
        for node in self.nodes:
            if offered := node.offered:
                kinds[offered] = kinds.get(offered, 0) | 1 << node.rank
            elif not node.settings.is_excluded:
                unknown |= 1 << node.rank
            for name in node.properties:
                properties[name] = properties.get(name, 0) | 1 << node.rank
        cluster = self.broker.ask(protocol.GetCluster())
        assert cluster is not None
        found = [(Amounts(*kind.sockets[0], kind.memory), kind.ranks) for kind in cluster.kinds]
        expect("shown", "the kinds of node", (found, cluster.unknown), (list(kinds.items()), unknown))
        expect("lasting", "properties", cluster.properties, properties)
        if cluster in self._shown:
            expect("shown", "an unchanged cluster is the same object", cluster is self._shown[0], True)
        return cluster

    def _check_health(self) -> protocol.Availability:
        causes: dict[str, int] = {}
        asked, lost = Ranks(self.random.randrange(16) | self.random.randrange(16)), list[RaiseException]()
        up = 0
        for node in self.nodes:
            if not (cause := self._why_down(node, lost)):
                up |= 1 << node.rank
            elif asked >> node.rank & 1:
                causes[cause] = causes.get(cause, 0) | 1 << node.rank
        missing = {node.rank: gpus for node in self.nodes if (gpus := node.missing_gpus)}
        due = protocol.Availability(Ranks(up), missing)
        untold = [each for each in lost if each not in self._told and each not in self._lost]
        expect("I5", "holders who are not told", untold, [])
        expect("I5", "holders who are told in vain", [each for each in self._told if each not in lost], [])
        self._told, self._lost = [], lost
        expect("I5", "what is up", self.broker.ask(protocol.GetAvailability()), due)
        expect("shown", "why nodes are down", self.broker.ask(protocol.WhyDown(asked)), causes)
        return due

    def _why_down(self, node: Node, lost: list[RaiseException]) -> str:
        lacks = False
        for holding in self.holdings if "job-manager" in self.broker.modules else ():
            if (held := holding.resources.on(node.rank)) and (offered := node.offered):
                gone = held.gpus & node.missing_gpus
                lacks |= bool(
                    gone or (holding.grant and (held.cores & ~offered.cores or held.gpus & ~offered.gpus))
                )
                if gone and node.has_listed_gpus:
                    note = f"n{node.rank} (rank {node.rank}) has lost GPU {idset.from_mask(gone)}"
                    lost.append(RaiseException(holding.job, "gpu-lost", 1, note, holding.grant))
        if node.settings.is_excluded:
            return "excluded"
        if node.drained:
            return f"drained ({node.drained[1]})" if node.drained[1] else "drained"
        if not (node.current or node.fake):
            return "offline"
        return "out of sync" if lacks else "" if node.fake or self.ready >> node.rank & 1 else "not ready"

    def _expect_sent(self, *due: Message) -> None:
        self.broker.turn()
        expect("I3", "what is sent", self._sent[: len(due)], list(due))
        del self._sent[: len(due)]

    def _expect_asked(self, node: Node) -> None:
        """For a snapshot, under a number above all that have been used."""
        self.broker.turn()
        asked = getattr(getattr(self._sent[0], "message", None), "incarnation", 0) if self._sent else 0
        node.incarnation, node.sequence, node.current = max(asked, self._last_incarnation + 1), 0, None
        self._last_incarnation = node.incarnation
        ids = GpuIds(node.incarnation, node.gpus)
        self._expect_sent(Outbound(node.rank, AskInventory(node.incarnation)), Outbound(node.rank, ids))

    def _expect_taken(self, node: Node, inventory: Inventory) -> None:
        held = 0 if node.settings.is_verified else node.settings.gpus or 0
        for holding in self.holdings:
            held |= group.gpus if (group := holding.resources.on(node.rank)) else 0
        before = node.vanished_gpus
        node.take(inventory, held if "job-manager" in self.broker.modules else -1)
        if node.has_listed_gpus and (now := node.vanished_gpus) != before:
            news = f"is missing GPU {idset.from_mask(now)}" if now else "has all its GPUs again"
            self._logged.append(f"n{node.rank} (rank {node.rank}) {news}")
        self._expect_sent(Outbound(node.rank, GpuIds(node.incarnation, node.gpus)))
        if shortfall := node.shortfall(node.settings):
            self._drained([] if node.drained else [node], f"missing resources: {shortfall}")
            self._expect_sent(protocol.DrainStored(Ranks(1 << node.rank)))

    def _drained(self, nodes: list[Node], reason: str, *, keep_time: bool = False) -> None:
        for node in nodes:
            node.drained = node.drained[0] if keep_time and node.drained else self.broker.clock.now(), reason
        self._expect_logged("drained", nodes, reason)

    def _expect_logged(self, verb: str, nodes: list[Node], reason: str) -> None:
        if ranks := Ranks(sum(1 << node.rank for node in nodes)):
            named = f"{self.broker.place.hosts.encode(ranks)} (rank {idset.from_mask(ranks)})"
            self._logged.append(f"{verb} {named}: {reason}" if reason else f"{verb} {named}")

    # Nodes

    def _some_nodes(self) -> tuple[list[Node], Ranks]:
        nodes = [node for node in self.nodes if self.chance(0.4)]
        return nodes, Ranks(sum(1 << node.rank for node in nodes))

    def _some_gpus(self) -> tuple[Gpu, ...]:
        return tuple(
            Gpu(uuid) for uuid, chance in zip("abc", (0.8, 0.6, 0.2), strict=True) if self.chance(chance)
        )

    @move(1)
    def disconnect(self) -> None:
        node = self.random.choice(self.nodes)
        self.broker.post(self.random.choice([LinkDown(node.rank), NodeLost(node.rank)]))
        self.broker.post(GpusChanged(node.rank, node.incarnation, node.sequence + 1, (), ()))
        node.incarnation, node.current = 0, None

    @move(10)
    def report(self) -> None:
        node, choice = self.random.choice(self.nodes), self.random.choice
        if not node.incarnation or (node.current and self.chance(0.25)):
            self.broker.post(choice([LinkUp(node.rank), protocol.InventoryStale(node.rank)]))
            self._expect_asked(node)
            self._check()
        if (current := node.current) is None:
            gpus = self._some_gpus() if self.chance(0.85) else None
            inventory = Inventory((choice([2, 3]),), 64, gpus, choice("1112"))
            if node.inventory and self.chance(0.3):
                inventory = node.inventory
            self.broker.post(Snapshot(node.rank, node.incarnation, inventory))
        else:
            old, new = current.gpus or (), self._some_gpus()
            lost, found = (
                tuple(gpu.uuid for gpu in old if gpu not in new),
                tuple(x for x in new if x not in old),
            )
            inventory = replace(current, gpus=(*(gpu for gpu in old if gpu in new), *found))
            node.sequence += 1
            self.broker.post(GpusChanged(node.rank, node.incarnation, node.sequence, lost, found))
        self._expect_taken(node, inventory)

    @move(3)
    def report_out_of_turn(self) -> None:
        """An old report is dropped, and one that shows a gap begins a new incarnation."""
        node, post, empty = self.random.choice(self.nodes), self.broker.post, Inventory((1,), 1, (), "0")
        post(Snapshot(node.rank, node.incarnation - (node.current is None), empty))
        post(GpusChanged(node.rank, node.incarnation - 1, node.sequence + 1, ("a",), ()))
        post(GpusChanged(node.rank, node.incarnation, node.sequence, ("a",), ()))
        if not node.incarnation or self.chance(0.4):
            return
        if self.chance(0.4):  # From an incarnation whose number was never committed.
            self._last_incarnation += 5
            post(Snapshot(node.rank, self._last_incarnation, empty))
        else:
            post(GpusChanged(node.rank, node.incarnation, node.sequence + 1 + bool(node.current), (), ()))
        self._expect_asked(node)

    # Jobs

    @move(5)
    def allocate(self) -> None:
        """A scheduler grants what is there. With alloc-bypass, a job may name anything."""
        self._last_job += 1
        groups, is_bypass = [], self.chance(0.3)
        for node in self.random.sample(self.nodes, self.random.choice([1, 2])):
            cores, gpus, ranks = (
                1 << self.random.randrange(4),
                self.random.randrange(8),
                Ranks(1 << node.rank),
            )
            if is_bypass:
                groups.append(Group(ranks, cores, gpus))
            elif offered := node.offered:
                groups.append(
                    Group(ranks, cores & offered.cores or 1, gpus & offered.gpus & ~node.missing_gpus)
                )
        grant = 0 if is_bypass else self._last_job + 100
        self.holdings.append(Holding(grant, self._last_job, ResourceSet(tuple(groups)), ""))
        self._commit()
        if len(self.holdings) > 3:
            self._check()
            self.free()

    @move(2)
    def free(self) -> None:
        if self.holdings:
            if grant := self.holdings.pop(self.random.randrange(len(self.holdings))).grant:
                self.broker.post(Free(grant))
            else:
                self._commit()

    def _commit(self) -> None:
        self.scans = 0
        self.broker.post(Committed([], []))
        self.broker.post(Committed([], []))
        self.broker.advance(1.0)
        expect("I8", "each commit costs a look at every job", self.scans > 1, False)

    @move(1)
    def become_ready(self) -> None:
        self.ready = Ranks(self.random.choice([0b111, 0b111, 0b101, 0b010]))
        self.broker.post(ReadyRanksChanged())

    @move(1)
    def job_manager_is_away(self) -> None:
        self.broker.remove("job-manager")
        self.broker.turn()
        shown = self.broker.ask(protocol.GetAvailability())
        expect("I5", "some node is up", bool(shown and shown.up and not self.nodes[0].fake), False)
        self.holdings = self.holdings[1:]
        if (node := self.random.choice(self.nodes)).current:
            node.sequence, uuid = node.sequence + 1, f"new{self.broker.runtime.clock}"
            lost = tuple(gpu.uuid for gpu in node.current.gpus or ())
            self.broker.post(GpusChanged(node.rank, node.incarnation, node.sequence, lost, (Gpu(uuid),)))
            self._expect_taken(node, replace(node.current, gpus=(Gpu(uuid),)))
        self.broker.load("job-manager", lambda host: Neighbours(host, self))

    # Admins

    @move(1.5)
    def drain(self) -> None:
        (nodes, ranks), reason = self._some_nodes(), self.random.choice(["", "fan", "disk"])
        if self.chance(0.5):
            self._drained([node for node in nodes if not node.drained], reason)
            self.broker.post(protocol.Drain(ranks | Ranks(1 << 7), reason))
            self._expect_sent(protocol.DrainStored(ranks | Ranks(1 << 7)))
        else:
            keep_time = self.chance(0.5)
            self._drained(nodes, reason, keep_time=keep_time)
            self.monitor.drain(ranks, reason, keep_time)

    @move(3)
    def undrain(self) -> None:
        spared, ranks = self._some_nodes()
        nodes = [node for node in self.nodes if node.drained and node not in spared]
        self._expect_logged("undrained", nodes, "mended")
        for node in nodes:
            node.drained = None
        self.broker.post(protocol.Undrain(Ranks(0b111) & ~ranks, "mended"))

    @move(2)
    def label(self) -> None:
        """To take a property away overrules the configuration only if that gives it now."""
        (nodes, ranks), name, given = self._some_nodes(), self.random.choice(PROPERTIES), self.chance(0.4)
        for node in nodes:
            node.labels[name] = given
            if not given and name not in node.settings.properties:
                del node.labels[name]
        self.monitor.label(ranks, (name,), given)

    def _draw_table(self) -> Resource:
        choice, entries = self.random.choice, [STRANGER] * self.chance(0.2)
        before = {entry.hosts: entry for entry in self.broker.config.resource.config}
        for host in HOSTS:
            names = tuple(name for name in PROPERTIES if self.chance(0.4))
            cores, gpus = choice([None, None, "0-1", "0-2"]), choice([None, None, None, "0", "0-1"])
            entry = Entry(host, cores, gpus, properties=names)
            entries.append(before.get(host, entry) if self.chance(0.5) else entry)
        return Resource(tuple(entries), choice(["", "", "", "0", "2"]), self.chance(0.3))

    @move(3)
    def configure(self) -> None:
        """A table is refused if it brings a new mistake. Going back to the last always works."""
        old = self.broker.config
        table = self._former if self._former and self.chance(0.25) else self._draw_table()
        fake = old.fake_resources if self.chance(0.95) else replace(FAKE, cores_per_node=9)
        is_wrong = STRANGER in table.config and STRANGER not in old.resource.config
        for node in self.nodes:
            if node.current:
                is_wrong |= node.shortfall(node.settings_in(table)) not in ("", node.shortfall(node.settings))
        is_wrong = fake != old.fake_resources or (is_wrong and table != self._former)
        with suppress(Error):
            self.broker.configure(replace(old, resource=table, fake_resources=fake))
        expect("lasting", f"{table} is refused", self.broker.config is old, is_wrong)
        if not is_wrong and table != old.resource:
            self._former = old.resource
            for node in self.nodes:
                node.settings = node.settings_in(table)

    @move(1)
    def restart(self) -> None:
        """Any table will do for an instance that has run before."""
        self.broker.remove("resource")
        self.broker.turn()
        if self.chance(0.5):
            self.broker.config = replace(self.broker.config, resource=self._draw_table())
        self.broker.load("resource", Leader)
        table, self._former, self._shown = self.broker.config.resource, None, ()
        if STRANGER in table.config:
            self._logged.append("resource.config: there is no host 'n9': this instance has 'n[0-2]'")
        for node in self.nodes:
            node.settings, node.is_discovered = node.settings_in(table), False
            if node.incarnation:
                self._expect_asked(node)
