"""A jobtap plugin that opens whichever holds its trial has planned for a job: see `holds.py`."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Protocol

import trio

from fluxlite.jobtap import Command, Hold, Instance, Job, Outcome, Plugin, Reject, Unit, on
from fluxlite.sim.trials.job_manager.base import MISTAKE

NAME = "holder"
VERDICT = "it may not go on"
GATES = {"job.dependency.gate": "gate=open", "job.prolog": "prolog_gate", "job.epilog": "epilog_gate"}
Kind = Literal["dependency", "prolog", "epilog"]


class Planned(NamedTuple):
    kind: Kind
    name: str
    topic: str  # Where it is opened.
    cancel_on_exception: bool | None = None
    unit: Literal["", "finishes", "lingers", "raises"] = ""  # What the callback does at its unit's end.
    ranks: tuple[int, ...] | None = None
    last: bool = False


class OpenGate:
    def __init__(self, job: int, name: str, instance: Instance) -> None:
        self.job, self.name, self.instance = job, name, instance
        self.opened = trio.Event()
        self.raises = False


class Plans(Protocol):
    instance: Instance  # Each load of the plugin has its own, and is known by it.
    has_gates: bool
    is_broken: bool
    rejected: tuple[int, str] | None  # A job, and the topic in which it is rejected.
    handles: dict[tuple[int, str], Hold]
    takers: dict[tuple[int, str], Instance]  # The last to ask for each hold.
    explainers: list[Instance]  # Those that have been asked why a job waits.
    gates: list[OpenGate]  # Those that are running.

    def planned(self, job: Job, topic: str) -> list[Planned]: ...

    def raises(self, job: Job, topic: str) -> bool: ...


class Holder(Plugin):
    trial: ClassVar[Plans]

    def __init__(self) -> None:
        self.trial.instance = self.instance
        self.instance.listen(self.trial.has_gates, self.prolog_gate, self.epilog_gate)

    @on("job.new")
    def arrive(self, job: Job) -> None:
        if self.trial.is_broken:
            raise RuntimeError(MISTAKE)

    @on("job.why")
    def explain(self, job: Job) -> None:
        self.trial.explainers.append(self.instance)

    @on("job.dependency.plain")
    def depend(self, job: Job, value: str, topic: str) -> None:
        self.hold(job, topic)

    @on("job.state.depend", "job.event.alloc", "job.state.run", "job.prolog")
    @on("job.event.finish", "job.state.cleanup", "job.epilog")
    def hold(self, job: Job, topic: str) -> None:
        for each in self.trial.planned(job, topic):
            hold = job.hold(each.kind, each.name, cancel_on_exception=each.cancel_on_exception)
            self.trial.handles[job.id, each.name] = hold
            self.trial.takers[job.id, each.name] = self.instance
            if each.unit:
                unit = Unit(each.name, (Command(("true",)),))
                hold.run(unit, partial(self.ended, each, hold), each.ranks, last=each.last)
        if self.trial.rejected == (job.id, topic):
            raise Reject(VERDICT)
        if self.trial.raises(job, topic):
            raise RuntimeError(MISTAKE)

    def ended(self, planned: Planned, hold: Hold, failures: Mapping[int, Outcome]) -> None:
        if planned.unit == "raises":
            raise RuntimeError(MISTAKE)
        if planned.unit == "finishes":
            hold.finish(len(failures), "", failures)

    @on("job.dependency.gate")
    async def dependency_gate(self, job: Job, value: str) -> None:
        await self.wait(job, "job.dependency.gate")

    @on("job.prolog")
    async def prolog_gate(self, job: Job) -> None:
        await self.wait(job, "job.prolog")

    @on("job.epilog")
    async def epilog_gate(self, job: Job) -> None:
        await self.wait(job, "job.epilog")

    async def wait(self, job: Job, topic: str) -> None:
        gates, gate = self.trial.gates, OpenGate(job.id, GATES[topic], self.instance)
        gates.append(gate)
        try:
            await gate.opened.wait()
        finally:
            gates.remove(gate)
        if gate.raises:
            raise RuntimeError(MISTAKE)
