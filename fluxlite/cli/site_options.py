"""The options that installed packages add to the commands that submit a job. Each stands for others.

Finding entry points takes longer than a whole submission, so this is imported only for an option that
is not ours, or for the help.
"""

import inspect
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from fluxlite.errors import Error
from fluxlite.formats.text import printable, quoted
from fluxlite.light_typing import Any

ENTRY_POINTS = "fluxlite.options"

# By annotation, which may be a string.
_NUMBERS: dict[object, type] = {name: kind for kind in (int, float) for name in (kind, kind.__name__)}


class Option:
    def __init__(self, entry: EntryPoint) -> None:
        self.flag = f"--{entry.name}"
        self._origin = entry.value
        try:
            self._function: Callable[..., Any] = entry.load()
            parameters = inspect.signature(self._function).parameters
        except Exception as error:
            raise self.broken(f"{type(error).__name__}: {error}") from None
        if len(parameters) > 1:
            raise self.broken("its function takes the option's value, or for a switch nothing")
        self.metavar = "".join(parameters).upper()
        self._number = next((_NUMBERS.get(each.annotation) for each in parameters.values()), None)
        self.help = (inspect.getdoc(self._function) or "").partition("\n")[0]

    def words(self, *value: str) -> list[str]:
        try:
            words = self._function(*map(self._read, value))
        except (Error, ValueError) as error:
            raise Error(f"{self.flag}: {error}") from None
        except Exception as error:
            raise self.broken(f"{type(error).__name__}: {error}") from None
        if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
            raise self.broken("its function must return a list of strings")
        return list(words)

    def _read(self, text: str) -> object:
        try:
            return text if self._number is None else self._number(text)
        except ValueError:
            wanted = "a whole number" if self._number is int else "a number"
            raise Error(f"expected {wanted}, not {quoted(text)}") from None

    def broken(self, cause: str) -> Error:
        return Error(f"{self.flag}, which {self._origin} adds, is broken: {cause}")


def find(flag: str) -> Option | None:
    return next(map(Option, entry_points(group=ENTRY_POINTS, name=flag.removeprefix("--"))), None)


def describe() -> str:
    """A section for the help, or nothing."""
    lines = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            option = Option(entry)
            lines.append(f"{f'{option.flag} {option.metavar}':<21} {option.help}")
        except Error as error:
            lines.append(str(error))
    return "".join(["\noptions of this site:\n" * bool(lines), *(f"  {printable(line)}\n" for line in lines)])
