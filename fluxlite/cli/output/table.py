"""The format language of `-o`, which fluxlite-jobs(1) describes.

    add_format_options(parser)
    ...
    table = Table(choose_format(args.format, "queue list", FORMATS), FIELDS, HEADINGS)
    table.show(rows, header=not args.no_header)

A field is a whole name in a mapping, dots and all, so a format can reach nothing but its getters.
Cells are made a column at a time, which keeps most of the loops in C.
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat

from fluxlite.errors import Error
from fluxlite.formats import duration, size
from fluxlite.formats.text import nearest, printable, quoted
from fluxlite.light_typing import Any

Getter = Callable[[Any], object]  # From a row to text, a number or a truth value; '' if it has none.

_TOKEN = r"\{\{|\}\}|(\?\+:|\?:|\+:)?\{([^{}!:]*)(?:!([^{}:]*))?(?::([^{}]*))?\}|[{}]"
_SPEC = r"(.?[<>^=])?([-+ ]?#?0?)([0-9]{0,4})([,_]?)(?:\.([0-9]{1,4}))?([b-gEFGnosxX%]?)(h?)(\+?)"
_NOTHING = {"", "0s", "0:00:00", 0.0}  # What the suffix h shows as a hyphen.
_NUMBERS = (int, float)
_ISO_8601 = "%Y-%m-%dT%H:%M:%S"


def _clock(seconds: float) -> str:
    if seconds == float("inf"):
        return "inf"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _percentage(share: float) -> str:
    return f"{share * 100:.{2 if share < 0.01 else 1}f}".rstrip("0").rstrip(".") + "%"


def _date(pattern: str) -> Callable[[float], str]:
    return lambda timestamp: time.strftime(pattern, time.localtime(timestamp)) if timestamp else ""


_CONVERSIONS: dict[str, Callable[[Any], str]] = {
    "B": size.encode,
    "D": _date(_ISO_8601),
    "F": duration.encode,
    "H": _clock,
    "P": _percentage,
    "r": repr,
    "s": str,
}


class _Column:
    """One field of a format, with the text that leads up to it."""

    def __init__(self, lead: str, token: re.Match[str], getter: Getter, heading: str) -> None:
        prefix, _, conversion, spec = token.groups("")
        self.lead = lead
        self.optional = "?" in prefix
        self.getter = getter
        self._source = quoted(token[0])
        self._heading = heading
        self._grows = "+" in prefix
        self._convert = _CONVERSIONS.get(conversion)
        if conversion == "d":
            pattern, _, spec = spec.partition("::")
            self._convert = _date(pattern or _ISO_8601)
        elif conversion and self._convert is None:
            raise Error(f"unknown conversion in {self._source}: use !B, !D, !d, !F, !H or !P")
        parts = re.fullmatch(_SPEC, spec)
        if parts is None:
            raise Error(f"invalid format {self._source}: expected something like {{name:<10.10}}")
        align, sign, width, grouping, precision, kind, hyphen, self._mark = parts.groups("")
        self._number_spec = f"{align}{sign}{width}{grouping}{precision and '.'}{precision}{kind}"
        self._align = align.replace("=", ">")
        self._width = int(width or 0)
        self._longest = int(precision) if precision and kind in "s" and not self._grows else None
        self._hyphen = bool(hyphen)

    def cells(self, values: list[Any], header: bool) -> list[str]:
        """Most columns repeat a few values, so each is written once. But 1, 1.0 and True are one key."""
        if set(map(type, values)) not in ({str}, {int}):
            return self._cells(values, header)
        distinct = list(dict.fromkeys(values))
        cells = self._cells(distinct, header)
        if len(distinct) == len(values):
            return cells
        written = dict(zip(distinct, cells[header:], strict=True))
        return [*cells[:header], *map(written.__getitem__, values)]

    def _cells(self, values: list[Any], header: bool) -> list[str]:
        try:
            if convert := self._convert:
                values = [value if value == "" else convert(value) for value in values]
            if self._hyphen:
                values = [
                    "-" if value in _NOTHING and type(value) in (str, float) else value for value in values
                ]
            if self._longest is not None:  # Python has no precision for a whole number, so it is cut as text.
                values = [str(value) if type(value) is int else value for value in values]
            kinds = set(map(type, values))
            if kinds == {str}:
                cells = self._texts(values)
            elif kinds.issubset(_NUMBERS):
                cells = list(map(format, values, repeat(self._number_spec)))
            else:
                cells = [
                    format(value, self._number_spec)
                    if type(value) in _NUMBERS
                    else self._texts([str(value)])[0]
                    for value in values
                ]
        except (TypeError, ValueError, OverflowError, OSError, AttributeError):
            raise Error(f"the format {self._source} does not suit the values of that field") from None
        heading = self._heading[: self._longest]
        width = max(self._width, len(heading), *map(len, cells)) if self._grows else self._width
        if width:
            align = self._align or ("<" if kinds.isdisjoint(_NUMBERS) else ">")
            cells = list(map(format, cells, repeat(f"{align}{width}")))
            heading = format(heading, f"{self._align}{width}")
        return [heading, *cells] if header else cells

    def _texts(self, texts: list[str]) -> list[str]:
        if not "".join(texts).isprintable():
            texts = list(map(printable, texts))
        if (longest := self._longest) is None:
            return texts
        kept = max(longest - len(self._mark), 0)
        return [text if len(text) <= longest else text[:kept] + self._mark for text in texts]


class Table:
    """A format, compiled. A field with no entry in `headings` is headed by its name in capitals."""

    def __init__(
        self,
        format: str,
        fields: Mapping[str, Getter],
        headings: Mapping[str, str] | None = None,
        sort: str | None = None,
    ) -> None:
        """`sort`, such as 'state,-id', replaces any order that the format gives."""
        self.names: list[str] = []  # The fields that are shown or sorted by.
        self._fields = fields
        self._columns: list[_Column] = []
        if format.startswith("sort:"):
            keys, _, format = format.removeprefix("sort:").partition(" ")
            sort = sort or keys
        text, end = "", 0
        for token in re.finditer(_TOKEN, format):
            text += format[end : token.start()]
            end, name = token.end(), token[2]
            if name is not None:
                heading = (headings or {}).get(name, printable(name.upper()))
                if token[0] == "{id}":  # As in Flux, an id is a number only where it is formatted as one.
                    name = "id.f58"
                self._columns.append(_Column(text, token, self._getter(name), heading))
                text = ""
            elif len(token[0]) == 2:
                text += token[0][0]
            else:
                raise Error(f"the format {quoted(format)} has an unmatched '{token[0]}'")
        self._tail = text + format[end:]
        order = [key.strip() for key in sort.split(",")] if sort else []
        self._order = [(self._getter(key.removeprefix("-")), key.startswith("-")) for key in order]

    def _getter(self, name: str) -> Getter:
        try:
            getter = self._fields[name]
        except KeyError:
            raise Error(f"there is no field {quoted(name)}{nearest(name, self._fields)}") from None
        if name not in self.names:
            self.names.append(name)
        return getter

    def sorted(self, rows: Sequence[Any]) -> Sequence[Any]:
        for getter, descending in reversed(self._order):
            keys = [_sort_key(getter(row)) for row in rows]
            rows = [rows[at] for at in sorted(range(len(rows)), key=keys.__getitem__, reverse=descending)]
        return rows

    def lines(self, rows: Sequence[Any], header: bool = True) -> list[str]:
        """A line for each row, in the order given, after the header if that is wanted."""
        count = len(rows) + header
        parts = []
        for column in self._columns:
            values = list(map(column.getter, rows))
            if any(values) or not column.optional:
                parts += [[column.lead] * count, column.cells(values, header)]
        return list(map("".join, zip(*parts, [self._tail] * count, strict=True)))

    def show(
        self,
        rows: Sequence[Any],
        header: bool = True,
        colour: Callable[[Any], str] | None = None,
        width: int | None = None,
    ) -> None:
        """Sort the rows and print them, cut to `width`. `colour` is as for `painted`, given a row."""
        rows = self.sorted(rows)
        lines = self.lines(rows, header)
        if width is not None:
            lines = [line[:width] for line in lines]
        if colour is not None:
            lines[header:] = map(painted, lines[header:], map(colour, rows))
        sys.stdout.write("\n".join([*lines, ""]))


def _sort_key(value: Any) -> tuple[int, Any]:
    return (2 if value else 0, value) if isinstance(value, str) else (1, value)


def painted(text: str, colour: str) -> str:
    """`colour` is the parameters of an SGR sequence, such as '01;31', or '' for none."""
    return f"\033[{colour}m{text}\033[0m" if colour else text


def add_colour_option(parser: argparse.ArgumentParser, *more_flags: str) -> None:
    parser.add_argument(
        *more_flags,
        "--color",
        nargs="?",
        const="always",
        default="auto",
        choices=("always", "never", "auto"),
        metavar="WHEN",
        help="use colour always, never, or (auto) on a terminal unless NO_COLOR is set",
    )


def wants_colour(when: str = "auto") -> bool:
    return when == "always" or (when == "auto" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


def add_format_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--format", help="a format, or the name of one; 'help' lists the names")
    parser.add_argument("-n", "--no-header", action="store_true", help="print no headings")
