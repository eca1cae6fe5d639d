"""A cluster, its configuration, and which faults it suffers how often."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import msgspec

from fluxlite.config import load
from fluxlite.config.jobs import JobManager
from fluxlite.config.load import Document, Source

GIB = 1 << 30
SECONDS_PER_JOB = 0.5  # How long jobs keep coming, and faults with them.
SCHEDULERS = ("sched-fluxion", "sched-simple")


class Hardware(NamedTuple):
    sockets: tuple[int, ...] = (4,)  # The cores of each.
    gpus: int = 0
    memory: int = 8 * GIB
    mig_devices: int = 0  # So many of the first GPUs are parts of one.


class Mark(NamedTuple):
    """A value that an option puts in the jobspecs of some jobs."""

    option: str
    path: str
    value: object


class Options(msgspec.Struct, frozen=True):
    """What the command line adds to every seed."""

    jobs: int = 22
    features: tuple[str, ...] = ()  # These are on, whichever others the seed draws.
    overrides: tuple[Source, ...] = ()
    plugins: tuple[tuple[str, dict[str, str]], ...] = ()  # Each with its settings.
    stand_ins: str = ""  # The file that has them.
    marks: tuple[Mark, ...] = ()
    patience_s: float = 600.0  # For a job to get any further, once the faults have stopped.
    trials: bool = False  # Whether some seeds run trials in place of a cluster.

    def sources(self) -> list[Source]:
        if not self.plugins:
            return list(self.overrides)
        ours = [{"load": origin, "conf": settings} for origin, settings in self.plugins]
        directives = [*msgspec.to_builtins(_job_manager(self.overrides).plugins), *ours]
        return [*self.overrides, Source("--jobtap", {"job-manager": {"plugins": directives}})]

    def job_manager(self) -> JobManager:
        """That table, as the site has set it."""
        return _job_manager(self.sources())

    def site_plugins(self) -> list[tuple[str, dict[str, str]]]:
        """Those of --jobtap and those that --conf loads, with their settings as they would be typed."""
        return [
            (each.load, {key: _typed(value) for key, value in each.conf.items()})
            for each in self.job_manager().plugins
            if each.load is not None
        ]

    def confined(
        self, calls: Counter[str], injects: Callable[[str], bool] = lambda fault: False
    ) -> AbstractContextManager[None]:
        if not (plugins := self.site_plugins()):
            return nullcontext()
        from fluxlite.sim.cluster import stand_ins
        from fluxlite.sim.cluster.confinement import confined

        own = stand_ins.read(self.stand_ins) if self.stand_ins else {}
        return confined([origin for origin, _ in plugins], calls, own, injects)


def _typed(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _job_manager(sources: Sequence[Source]) -> JobManager:
    """Other tables may be whole only with a seed's or a trace's."""
    key = "job-manager"
    parts = [Source(source.name, {key: source.document[key]}) for source in sources if key in source.document]
    return load.check(parts).job_manager if parts else JobManager()


class Scenario(msgspec.Struct, frozen=True):
    """The defaults make a quiet cluster, for a test to script."""

    nodes: tuple[Hardware, ...] = (Hardware(),)
    config: Document = {}
    chances: dict[str, float] = {}
    lag_s: float = 0.001  # From a broker's first input to its turn, in which others gather.
    latency_s: float = 0.001
    options: Options = Options()
    persistent: bool = False  # As with a state folder: it has a witness, syncs output and keeps its clock.
    features: dict[str, float] = {}  # Those that are on, each with how hard the seed leans on it.

    def with_config(self, *documents: Document) -> "Scenario":
        merged = load.merge([Source("", document) for document in (self.config, *documents)])
        return msgspec.structs.replace(self, config=merged)

    def with_nodes(self, nodes: Iterable[Hardware]) -> "Scenario":
        return msgspec.structs.replace(self, nodes=tuple(nodes))
