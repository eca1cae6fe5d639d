"""The holds that a plugin opens, or takes up again, while it is being loaded."""

from collections.abc import Callable, Iterable

from fluxlite import jobtap
from fluxlite.formats import idset
from fluxlite.formats.text import printable
from fluxlite.messages.exec import Unit
from fluxlite.plugins.job_manager.jobtap.holds import Done, Hold, Holds, check_status, checked_unit
from fluxlite.plugins.job_manager.jobtap.plugin import LoadedPlugin
from fluxlite.plugins.job_manager.model.job import HoldKey, Job


def take_or_stage(
    holds: Holds, job: Job, plugin: LoadedPlugin, key: HoldKey, cancellable: bool
) -> jobtap.Hold:
    staging = plugin.staging
    if staging is None or holds.closed_record(job, plugin, key) is not None:
        return holds.take(job, plugin, key, cancellable)
    staged = staging.of(job).holds
    if key not in staged:
        staged[key] = StagedHold(holds, job, plugin, key, cancellable)
    return staged[key]


class StagedHold:
    """Stands in for a `Hold` until its plugin is loaded, and passes everything on to it from then on."""

    __slots__ = ("_cancelled", "_hold", "_holds", "_key", "_plugin", "_status", "job")

    def __init__(self, holds: Holds, job: Job, plugin: LoadedPlugin, key: HoldKey, cancellable: bool) -> None:
        self.job = job
        self._key = key
        self._plugin = plugin
        self._holds = holds
        self._hold: Hold | None = None
        self._status: int | None = None
        record = (job.holds or {}).get(key)
        self._cancelled = cancellable and record is not None and record.interrupted
        plugin.do_to(job, self._take, cancellable, job.step)

    def _take(self, cancellable: bool, step: str) -> None:
        """If the job has moved on meanwhile, it is too late to hold it up."""
        if self.job.step == step or self._key in (self.job.holds or ()):
            self._hold = self._holds.take(self.job, self._plugin, self._key, cancellable)

    def _taken(self) -> Hold | None:
        if self._plugin.staging is None:
            self._holds.table.walks.catch_up(self.job)
            if self._hold is None:
                self._status = self._status or 0
        return self._hold

    @property
    def open(self) -> bool:
        return self.status is None

    @property
    def status(self) -> int | None:
        hold = self._taken()
        return self._status if hold is None else hold.status

    @property
    def cancelled(self) -> bool:
        hold = self._taken()
        return self._cancelled if hold is None else hold.cancelled

    def finish(self, status: int = 0, note: str = "", ranks: Iterable[int] = ()) -> None:
        check_status(status)
        if self._status is None:
            self._status = status
        note, ranks = printable(note), idset.decode(idset.encode(ranks))
        self._pass_on(lambda hold: hold.finish(status, note, ranks))

    def run(self, unit: Unit, done: Done, ranks: Iterable[int] | None = None, *, last: bool = False) -> None:
        unit = checked_unit(self._key, unit)
        ranks = None if ranks is None else idset.decode(idset.encode(ranks))
        self._pass_on(lambda hold: hold.run(unit, done, ranks, last=last))

    def _pass_on(self, action: Callable[[Hold], None]) -> None:
        def act() -> None:
            if (hold := self._taken()) is not None:
                action(hold)

        self._plugin.do_to(self.job, act)
