"""From files and --conf settings to a `Config`, with errors that name the file, the key and the cause."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from fluxlite.config import Config, flux_keys
from fluxlite.config.table import read_value
from fluxlite.errors import Error
from fluxlite.formats import xdg
from fluxlite.formats.text import nearest, quoted

FILE_LIMIT_BYTES = 16 << 20
DEPTH_LIMIT = 64
MOST_FAULTS = 10  # In a message of one line.
MOST_FAULTS_SOUGHT = 200

T = TypeVar("T")
Document = dict[str, Any]
Key = list[str | int]


class Source(msgspec.Struct, frozen=True):
    """One file or setting: parsed, but not checked, since others may complete it."""

    name: str
    document: Document


class Faults(Error):
    """Everything that is wrong with a configuration. `tables` are the top ones that have a fault."""

    def __init__(self, lines: list[str], tables: set[str | int]) -> None:
        more = f"; and {len(lines) - MOST_FAULTS} more" if len(lines) > MOST_FAULTS else ""
        super().__init__("; ".join(lines[:MOST_FAULTS]) + more)
        self.lines = lines
        self.tables = tables


def read_path(path: str) -> list[Source]:
    """Read a file, or a folder's *.toml files in the order of their names."""
    try:
        if not os.path.isdir(path):
            with open(path, "rb") as file:
                return [read_text(path, file.read(FILE_LIMIT_BYTES + 1))]
        names = sorted(name for name in os.listdir(path) if name.endswith(".toml") and name[0] != ".")
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    if not names:
        raise Error(f"{path}: there is no .toml file in this folder")
    sources, faults = [], []
    for name in names:
        try:
            sources += read_path(os.path.join(path, name))
        except Error as error:
            faults.append(str(error))
    if faults:
        raise Faults(faults, set())
    return sources


def read_text(name: str, data: bytes) -> Source:
    """Read TOML, or JSON, which alone can begin with a brace."""
    import tomllib

    if len(data) > FILE_LIMIT_BYTES:
        raise Error(f"{name}: a configuration is at most {FILE_LIMIT_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
        return Source(
            name, _plain(json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text))
        )
    except RecursionError:
        raise Error(f"{name}: it is nested too deeply") from None
    except ValueError as error:
        raise Error(f"{name}: {error}") from None


def read_setting(setting: str) -> list[Source]:
    """Read the value of --conf: KEY=VALUE, JSON, lines of TOML, or a path."""
    key, equals, value = setting.partition("=")
    if setting.lstrip().startswith("{") or ("\n" in setting and not re.fullmatch(r"[\w.-]+", key)):
        return [read_text("--conf", os.fsencode(setting))]
    if not equals:
        return read_path(_named(setting))
    parts = key.strip().split(".")
    if not all(parts):
        raise Error(f"--conf: {quoted(key)} is not a key, such as exec.kill-timeout")
    try:
        document = json.loads(value)
    except (ValueError, RecursionError):
        document = value.strip()
    for part in reversed(parts):
        document = {part: document}
    try:
        return [Source("--conf", _plain(document))]
    except ValueError as error:
        raise Error(f"--conf: {error}") from None


def _named(setting: str) -> str:
    """A word that is no file may name one of the user's or the site's, as flux/config/NAME.toml."""
    if "/" in setting or os.path.exists(setting):
        return setting
    paths = (
        os.path.join(folder, "flux", "config", setting + suffix)
        for folder in xdg.config_folders()
        for suffix in (".toml", ".json")
    )
    return next(filter(os.path.isfile, paths), setting)


def _plain(value: Any, depth: int = 0) -> Any:
    """The same in what JSON can hold, since that is how it is sent and stored."""
    if depth > DEPTH_LIMIT:
        raise ValueError("it is nested too deeply")
    match value:
        case dict():
            return {_plain(key): _plain(item, depth + 1) for key, item in value.items()}
        case list():
            return [_plain(item, depth + 1) for item in value]
        case str():
            return value.encode().decode()  # Refuses what is not Unicode.
        case int() | None:
            return value
        case float() if math.isfinite(value):
            return value
    return str(value)  # Dates, times and infinity.


def merge(sources: Sequence[Source]) -> Document:
    """Tables are merged key by key. For any other value, the last source wins."""
    merged: Document = {}
    for source in sources:
        merged = _overlay(merged, source.document)
    return merged


def _overlay(below: Document, above: Document) -> Document:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = _overlay(below[key], value) if both_tables else value
    return merged


def check(sources: Sequence[Source]) -> Config:
    """Raises `Faults`."""
    document, findings = flux_keys.translate(merge(sources))
    faults = [(each.key, each.text) for each in findings if each.is_fault]
    try:
        config = msgspec.convert(document, Config, dec_hook=read_value)
        if not faults:
            return config
    except msgspec.ValidationError:
        faults += itertools.islice(_find_faults(document, Config, []), MOST_FAULTS_SOUGHT)
    raise Faults([_located(sources, *fault) for fault in faults], {key[0] for key, _ in faults if key})


def notices(sources: Sequence[Source]) -> list[str]:
    """A line for each of Flux's keys that is accepted, and has no effect."""
    _, findings = flux_keys.translate(merge(sources))
    return [_located(sources, each.key, each.text) for each in findings if not each.is_fault]


def _located(sources: Sequence[Source], key: Key, text: str) -> str:
    name = next(
        (source.name for source in reversed(sources) if _holds(source.document, key)), "configuration"
    )
    return f"{name}: {_dotted(key)}: {text}" if key else f"{name}: {text}"


def site_table(config: Config, name: str, kind: type[T]) -> T:
    """The table [site.NAME] as a `kind`, which is a subclass of `Table`. Raises `Error` if it is not one."""
    table = config.site.get(name, {})
    try:
        return msgspec.convert(table, kind, dec_hook=read_value)
    except msgspec.ValidationError:
        key, cause = next(_find_faults(table, kind, ["site", name]))
    raise Error(f"{_dotted(key)}: {cause}")


def _dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def _find_faults(value: Any, kind: Any, at: Key) -> Iterator[tuple[Key, str]]:
    """Follow a refused value down to its smallest wrong parts. msgspec's own path omits the keys of dicts."""
    parts: list[tuple[str | int, Any, Any]] = []
    is_explained = False
    options = kind.__args__ if type(None) in getattr(kind, "__args__", ()) else (kind,)
    shape = options[0]
    arguments: Sequence[Any] = getattr(shape, "__args__", ())
    if isinstance(value, dict) and isinstance(shape, type) and issubclass(shape, msgspec.Struct):
        kinds = {field.encode_name: field.type for field in msgspec.structs.fields(shape)}
        for key in value:
            if key not in kinds:
                is_explained = True
                hint = nearest(key, [*kinds, *flux_keys.known_in(_dotted(at))])
                yield [*at, key], f"there is no such key{hint}"
        parts = [(key, item, kinds[key]) for key, item in value.items() if key in kinds]
    elif isinstance(value, dict) and getattr(shape, "__origin__", None) is dict:
        parts = [(key, item, arguments[1]) for key, item in value.items()]
    elif isinstance(value, list) and getattr(shape, "__origin__", None) in (list, tuple):
        parts = [(index, item, arguments[0]) for index, item in enumerate(value)]
    for part, item, item_kind in parts:
        if _complaint(item, item_kind):
            is_explained = True
            yield from _find_faults(item, item_kind, [*at, part])
    if not is_explained:
        yield at, _complaint(value, kind)


def _complaint(value: Any, kind: Any) -> str:
    try:
        msgspec.convert(value, kind, dec_hook=read_value)
    except msgspec.ValidationError as error:
        if str(error).startswith("Invalid enum value") and (choices := _choices(kind)):
            return f"expected one of {', '.join(map(repr, choices))}, not {quoted(str(value))}"
        # In TOML's words.
        text = str(error).replace("Object missing required field", "it needs").replace(" | null`", "`")
        return (
            text.replace("Expected", "expected").replace("`object`", "a table").replace("`str`", "a string")
        )
    return ""


def _choices(kind: Any) -> list[str]:
    """Of a `Literal`, which may be optional."""
    arguments = getattr(kind, "__args__", ())
    return [choice for each in arguments for choice in ([each] if isinstance(each, str) else _choices(each))]


def _holds(value: Any, key: Key) -> bool:
    try:
        for part in key:
            value = value[part]
    except (LookupError, TypeError):
        return False
    return True
