"""user-limits: how many jobs, cores and GPUs one user may hold at once."""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Meta

from fluxlite.jobtap import Job, Plugin, ResourceSet, on
from fluxlite.plugins.jobtap.quotas import NO_LIMIT, Quota, Quotas, Scope
from fluxlite.plugins.jobtap.users import by_userid

Limit = Annotated[int, Meta(ge=-1)]  # -1 for none.
NAMES = ("jobs", "cores", "gpus")  # In the order of a need's parts.


class UserLimits(Plugin):
    jobs: Limit = -1
    cores: Limit = -1
    gpus: Limit = -1
    users: dict[str, dict[Literal["jobs", "cores", "gpus"], Limit]] = {}

    def __init__(self) -> None:
        self.scopes: dict[int, Scope] = defaultdict(self.make_scope)
        for userid, limits in by_userid(self.instance, "users", self.users).items():
            self.scopes[userid] = self.make_scope(**{str(name): most for name, most in limits.items()})
        self.quotas = Quotas(self.instance)

    def make_scope(self, **own: int) -> Scope:
        limits = (own.get(name, getattr(self, name)) for name in NAMES)
        return Scope([Quota("user", dict(enumerate(NO_LIMIT if most < 0 else most for most in limits)))])

    @on("job.validate")
    def check(self, job: Job) -> None:
        scope = self.scopes[job.userid]
        scope.require_possible(scope.need(job, None))

    @on("job.admit")
    def admit(self, job: Job, resources: ResourceSet | None) -> bool:
        return self.quotas.admit(job, resources, self.scopes[job.userid])

    @on("job.state.cleanup", "job.event.jobspec-update")
    def forget(self, job: Job) -> None:
        self.quotas.forget(job.id)

    @on("job.event.alloc")
    def start(self, job: Job) -> None:
        if (given := job.R) is not None:
            self.quotas.start(job, given, self.scopes[job.userid])

    @on("job.new", "job.event.partial-free")
    def count(self, job: Job) -> None:
        if (held := job.held) is not None:
            self.quotas.count(job, held, self.scopes[job.userid])

    @on("job.event.free")
    def free(self, job: Job) -> None:
        scope = self.scopes[job.userid]
        self.quotas.release(job.id, scope)
        self.quotas.offer(scope.quotas)

    @on("job.why")
    def why(self, job: Job) -> str | None:
        return self.quotas.why(job)

    @on("plugin.query")
    def query(self) -> dict[str, object]:
        used = {userid: [limit.used for limit in scope.limits] for userid, scope in self.scopes.items()}
        return {"in_use": {str(id): dict(zip(NAMES, use, strict=True)) for id, use in used.items() if use[0]}}
