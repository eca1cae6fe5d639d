"""JSON and YAML documents, jobspecs above all, as plain dicts and lists.

The standard json module does the work, because arguments and environments carry bytes that are not
UTF-8 as lone surrogates, and msgspec's codec refuses those.
"""

import json
from collections.abc import Mapping

from fluxlite.errors import FormatError
from fluxlite.formats import size
from fluxlite.formats.text import is_decimal, printable, quoted
from fluxlite.light_typing import Any

MAX_BYTES = 16 << 20
MAX_DEPTH = 64

_INFINITY = float("inf")


class _NotJson(FormatError):
    """Text that breaks JSON's grammar, and so may yet be YAML."""


def _finite(text: str) -> float:
    number = float(text)
    if not -_INFINITY < number < _INFINITY:
        raise FormatError(f"{quoted(text)} is not a finite number")
    return number


_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def parse_json(text: bytes, *, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH) -> Any:
    """Read JSON in UTF-8, within limits."""
    check_size(text, max_bytes)
    return _load_json(_decode(text, "utf-8"), max_depth)


def parse(text: bytes, *, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH) -> Any:
    """Read JSON or YAML as an editor may have saved it. The result holds only what JSON can."""
    check_size(text, max_bytes)
    source = _decode(text, "utf-8-sig")
    try:
        return _load_json(source, max_depth)
    except _NotJson as error:
        json_error = error

    from fluxlite.formats import plain_yaml

    try:
        document = plain_yaml.load(source, max_bytes, max_depth)
    except FormatError:
        if source.lstrip().removeprefix("{").lstrip().startswith('"'):  # it was meant as JSON
            raise json_error from None
        raise
    _check_depth(document, max_depth)  # an alias can put something deep at a depth
    return document


def may_have_more_values(text: bytes, most: int) -> bool:
    """Quicker than `has_more_values`, since it counts what strings hold too."""
    return len(text) > most and _marks(text) > most


def _marks(text: bytes) -> int:
    """Every value follows one of these."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def has_more_values(text: bytes, most: int) -> bool:
    """Whether JSON holds over so many values, roughly. Parsed, each can take twenty times its size."""
    if not may_have_more_values(text, most):
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * most:
        return True
    no_strings = b"0".join(unescaped.split(b'"')[::2])
    return _marks(no_strings) - no_strings.count(b"[]") - no_strings.count(b"{}") > most


def check_size(text: bytes, max_bytes: int) -> None:
    if len(text) > max_bytes:
        raise FormatError(f"the document is larger than the limit of {size.encode(max_bytes)}")


def _decode(text: bytes, encoding: str) -> str:
    try:
        return text.decode(encoding)
    except UnicodeDecodeError as error:
        raise FormatError(f"the document is not {error.encoding.upper()} at byte {error.start}") from None


def _load_json(source: str, max_depth: int) -> Any:
    try:
        document = _decoder.decode(source)
    except json.JSONDecodeError as error:
        why = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise _NotJson(f"invalid JSON at line {error.lineno}, column {error.colno}: {why}") from None
    except RecursionError:
        raise too_deep(max_depth) from None
    except FormatError:
        raise
    except ValueError:
        raise FormatError("the document has a number with too many digits") from None
    if source.count("{") + source.count("[") > max_depth:
        _check_depth(document, max_depth)
    return document


def _check_depth(document: object, max_depth: int) -> None:
    level: list[Any] = [[document]]
    for _ in range(max_depth + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise too_deep(max_depth)


def too_deep(max_depth: int) -> FormatError:
    return FormatError(f"the document is nested deeper than the limit of {max_depth}")


def dump(document: object) -> bytes:
    """Write compact JSON in ASCII."""
    try:
        return _encoder.encode(document).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"cannot be written as JSON: {printable(str(error))}") from None


def updated(document: Mapping[str, Any], changes: Mapping[str, object]) -> dict[str, Any]:
    """Return the document with values set at paths like "tasks.0.command", as in a jobspec-update event.

    Missing objects are made on the way. The result shares what did not change with the original.
    """
    result = dict(document)
    for path, value in changes.items():
        *steps, last = path.split(".")
        if len(steps) >= MAX_DEPTH:
            raise too_deep(MAX_DEPTH)
        parent: Any = result
        for step in steps:
            key = _key(parent, step, path)
            child = parent.get(key) if isinstance(parent, dict) else parent[key]
            if not isinstance(child, dict | list | None):
                raise FormatError(f"cannot set {quoted(path)}: {quoted(step)} is not an object or a list")
            parent[key] = {} if child is None else child.copy()
            parent = parent[key]
        parent[_key(parent, last, path)] = value
    return result


def _key(parent: object, step: str, path: str) -> str | int:
    if not step:
        raise FormatError(f"cannot set {quoted(path)}: part of the path is empty")
    if not isinstance(parent, list):
        return step
    if not is_decimal(step) or int(step) >= len(parent):
        raise FormatError(f"cannot set {quoted(path)}: a list of {len(parent)} has no item {quoted(step)}")
    return int(step)


def assemble(jobspec: bytes, environment: bytes, cc: str | None) -> dict[str, Any]:
    """Put together a jobspec that was stored apart from its environment, so that copies could share both.

    The jobspec's own variables lie over the stored ones, and a null removes one.
    """
    # The limits were applied at submission, and may have been configured higher than ours.
    whole = parse_json(jobspec, max_bytes=len(jobspec), max_depth=len(jobspec))
    shared = parse_json(environment, max_bytes=len(environment)) if environment else {}
    try:
        system = whole.setdefault("attributes", {}).setdefault("system", {})
        variables = shared | (system.get("environment") or {})
    except (AttributeError, TypeError):
        raise FormatError("a jobspec, its attributes and its environment must be objects") from None
    if cc is not None:
        variables["FLUX_JOB_CC"] = cc
    if None in variables.values():
        variables = {name: value for name, value in variables.items() if value is not None}
    system["environment"] = variables
    return dict(whole)
