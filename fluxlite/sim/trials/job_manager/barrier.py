"""A plugin for trials. It lets no job start, and does nothing else."""

from fluxlite.jobtap import Job, Plugin, on

NAME = "barrier"


class Barrier(Plugin):
    @on("job.admit")
    def admit(self, job: Job, resources: object) -> bool:
        return False
