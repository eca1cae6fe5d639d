"""A whole instance in one process: real brokers and modules, on virtual machines, wires and disks.

    clock      one heap of actions; nothing else makes time pass
    machine    a node, with its `broker` and its `shell`s
    network    the overlay's transport
    disk       the leader's journal
    clients    requests, repeated until they are answered
    checker    told of every commit, spawn and exit; `aftermath` has the checks for the end

A world does nothing of itself. A test scripts one, and `hunt.py` lets a seed loose on one, with a
`workload` and `faults`. All chance comes from `random`, so a seed is a complete record of its run.
"""

from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Self

from fluxlite.formats.hostlist import Hosts
from fluxlite.sim.broker import SimBroker
from fluxlite.sim.checker import Checker
from fluxlite.sim.clients import Clients
from fluxlite.sim.clock import Clock
from fluxlite.sim.disk import Disk
from fluxlite.sim.history import Violation
from fluxlite.sim.machine import Machine
from fluxlite.sim.network import Network
from fluxlite.sim.scenario import Scenario
from fluxlite.sim.shell import Program
from fluxlite.sim.tasks import Tasks
from fluxlite.sim.trace import Trace


class World:
    def __init__(
        self, scenario: Scenario, random: Random, trace: Callable[[str], object] | None = None
    ) -> None:
        self.scenario = scenario
        self.site_plugins = scenario.options.site_plugins()
        self.random = random
        self.chances = dict(scenario.chances)
        self.struck: Counter[str] = Counter()
        self.violation: Violation | None = None  # The first. The clock stops there.
        self.refusals: Counter[str] = Counter()  # Of submissions, by their causes.
        self.calls: Counter[str] = Counter()  # Of each callback of a site's plugins.
        self.marked: Counter[str] = Counter()  # Jobs accepted with each of its attributes and dependencies.
        self.grant_in_flight: Callable[[int], object] = lambda job: None
        self.user_gives_up: Callable[[int], object] = lambda job: None
        self.programs: dict[str, Program] = {}  # By the job's serial number, which is its cc.
        self.shells_made = 0
        self.clock = Clock()
        self.trace = None if trace is None else Trace(self.clock, trace)
        self.tasks = Tasks(self.clock, random.getrandbits(32))
        self.hosts = Hosts([f"node{rank}" for rank in range(len(scenario.nodes))])
        self.machines = [Machine(self, rank, hardware) for rank, hardware in enumerate(scenario.nodes)]
        self.network = Network(self)
        self.clients = Clients(self)
        self.checker = Checker(self)
        self.disk = Disk(self.checker.committed)

    def __enter__(self) -> Self:
        """Raises `Error` if the configuration or a plugin is refused."""
        for machine in self.machines:
            machine.start()
        return self

    def __exit__(self, *exception: object) -> None:
        for machine in self.machines:
            if machine.broker is not None:
                machine.broker.die()
        self.tasks.close()
        self.disk.database.close()

    @property
    def leader(self) -> SimBroker | None:
        return self.machines[0].broker

    def strikes(self, fault: str) -> bool:
        """Whether this fault takes its opportunity."""
        if fault in self.chances and self.random.random() < self.chances[fault]:
            self.count(fault)
            return True
        return False

    def count(self, fault: str) -> None:
        self.struck[fault] += 1
        self.note(None, "FAULT", fault)

    def outage_s(self) -> float:
        """Most are brief, and some are longer than a node may be silent."""
        return self.random.uniform(5, 20) if self.random.random() < 0.25 else self.random.expovariate(2)

    def note(self, rank: int | None, source: str, text: str) -> None:
        if self.trace is not None:
            self.trace.note(rank, source, text)

    def fail(self, invariant: str, text: str, *jobs: int) -> None:
        if self.violation is None:
            self.violation = Violation(invariant, text, jobs)
            self.note(None, "VIOLATION", str(self.violation))
            self.clock.stop()
