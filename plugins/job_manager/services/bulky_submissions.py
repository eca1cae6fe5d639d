"""A submission with too many values for one turn is checked in slices, and then taken as outlines."""

from collections import deque
from collections.abc import Generator, Hashable, Iterator

from fluxlite.broker.call import Call
from fluxlite.broker.module_context import Host
from fluxlite.broker.slices import SLICE_COST
from fluxlite.config.instance import Limits
from fluxlite.errors import Error
from fluxlite.formats import document
from fluxlite.plugins.job_manager.model.outline import LEAST_JOBSPEC_BYTES, Outline
from fluxlite.plugins.job_manager.requests import Submit


class SlowLanes:
    """A bulky submission, and those that follow it on its connection, whose jobs must not overtake its."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lanes: dict[tuple[int, Hashable], deque[Iterator[int]]] = {}

    def is_behind_another(self, call: Call) -> bool:
        return (call.userid, call.via) in self._lanes

    def add(self, call: Call, steps: Generator[int, None, None]) -> None:
        call.on_abandon = steps.close  # Its payload then no longer counts against its user.
        if (key := (call.userid, call.via)) not in self._lanes:
            self._lanes[key] = deque()
            self._host.in_slices(self._work_off(key))
        self._lanes[key].append(steps)

    def _work_off(self, key: tuple[int, Hashable]) -> Iterator[int]:
        lane = self._lanes[key]
        while lane:
            yield from lane.popleft()
            if lane:
                yield SLICE_COST  # One submission is enough for a turn.
        del self._lanes[key]


def is_bulky(payload: bytes, lines: list[bytes], limits: Limits) -> bool:
    longest = max(map(len, lines))
    return longest >= LEAST_JOBSPEC_BYTES or document.may_have_more_values(payload, limits.jobspec_values)


def outline_all(
    lines: list[bytes], request: Submit, limits: Limits
) -> Generator[int, None, dict[int, Outline]]:
    """Put outlines in place of the jobspecs among `lines`, and return them by line."""
    outlines = {}
    for line in sorted({jobspec for jobspec, _, _ in request.jobs}):
        try:
            document.check_size(lines[line], limits.jobspec_size)
            yield min(len(lines[line]) >> 6, SLICE_COST)
            outlines[line] = outline = Outline(lines[line])
            yield from outline.check_bulk(limits.jobspec_depth)
        except Error as error:
            raise invalid("jobspec", error) from None
        lines[line] = outline.text
    if document.has_more_values(b"\n".join(lines), limits.jobspec_values):
        raise Error(
            f"the jobspec is over the limit of {limits.jobspec_values} values: keep so much data in"
            " attributes.user or in a file, or have the instance's owner raise limits.jobspec-values"
        )
    return outlines


def invalid(what: str, error: Error) -> Error:
    limit = " (see limits.jobspec-size and limits.jobspec-depth)" if "the limit" in str(error) else ""
    return Error(f"invalid {what}: {error}{limit}")
