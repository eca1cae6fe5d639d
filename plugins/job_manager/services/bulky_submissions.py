"""A submission with too many values for one turn is checked in slices, and then taken as outlines."""

from collections.abc import Generator

from fluxlite.broker.slices import SLICE_COST
from fluxlite.config.instance import Limits
from fluxlite.errors import Error
from fluxlite.formats import document
from fluxlite.plugins.job_manager.model.outline import Outline
from fluxlite.plugins.job_manager.requests import Submit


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
    limit = " (see limits.jobspec-size and limits.jobspec-depth)" if "limit" in str(error) else ""
    return Error(f"invalid {what}: {error}{limit}")
