"""A plugin for trials. It notes what it hears of sweeps, and how they were at that moment."""

from typing import ClassVar, Protocol

from fluxlite.jobtap import Plugin, Sweep, SweepCounts, on

NAME = "sweep-listener"


class Keeper(Protocol):
    starts: dict[int, list[bool]]  # By sweep: whether it had started.
    ends: dict[int, list[SweepCounts]]


class SweepListener(Plugin):
    trial: ClassVar[Keeper]

    @on("sweep.started")
    def started(self, sweep: Sweep) -> None:
        self.trial.starts.setdefault(sweep.id, []).append(sweep.started)

    @on("sweep.ended")
    def ended(self, sweep: Sweep) -> None:
        self.trial.ends.setdefault(sweep.id, []).append(sweep.counts)
