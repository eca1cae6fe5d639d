"""A plugin for trials. It opens the kinds of hold that a job's name lists, and leaves them to the trial."""

from typing import ClassVar, Protocol

from fluxlite.jobtap import Hold, Instance, Job, Plugin, on

NAME = "by-name"


class Keeper(Protocol):
    instance: Instance
    holds: dict[int, Hold]  # The latest of each job.


class ByName(Plugin):
    trial: ClassVar[Keeper]

    def __init__(self) -> None:
        self.trial.instance = self.instance

    @on("job.state.depend")
    def depend(self, job: Job) -> None:
        if "dependency" in job.name:
            self.trial.holds[job.id] = job.hold("dependency", "named")

    @on("job.prolog")
    def prolog(self, job: Job) -> None:
        if "prolog" in job.name:
            self.trial.holds[job.id] = job.hold("prolog", "named")

    @on("job.state.cleanup", "job.epilog")
    def epilog(self, job: Job) -> None:
        if "epilog" in job.name:
            self.trial.holds[job.id] = job.hold("epilog", "named")
