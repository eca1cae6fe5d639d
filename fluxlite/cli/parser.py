"""argparse, with errors of one line."""

import argparse
import re
import sys
from collections.abc import Callable

from fluxlite.errors import Error
from fluxlite.formats.text import nearest, printable, quoted
from fluxlite.light_typing import Any, NoReturn

Main = Callable[[argparse.Namespace], int | None]

_MANY_WORDS = 100

# `_reworded` reads argparse's messages in English, and looking for translations would take over 1 ms.
vars(argparse)["_"] = lambda message: message


class UsageError(Error):
    """A wrong command line that only the command can see. It exits with 2, as argparse does."""


class _Ignored(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: object, value: object, flag: object = None
    ) -> None:
        print(f"{parser.prog}: {flag} is ignored: {self.metavar}", file=sys.stderr)


class _Refused(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: object, value: object, flag: object = None
    ) -> None:
        raise Error(f"{flag} is not supported: {self.metavar}")


class Parser(argparse.ArgumentParser):
    """Arguments go into groups, and subcommands are listed by `format_help`.

    Otherwise argparse makes a help formatter for each, whose imports take 3 ms, and 20 on Python 3.14.
    """

    def __init__(self, prog: str, add_help: bool = True, **options: Any) -> None:
        super().__init__(prog, add_help=False, **options)
        self._positional_group = self.add_argument_group("positional arguments")
        self._option_group = self.add_argument_group("options")
        self._last_positional: argparse.Action | None = None
        self._subcommands: argparse._SubParsersAction[Parser] | None = None
        self._own_flags: tuple[str, ...] = ()
        self.site_options = False  # Whether installed packages may add some.
        if add_help:
            self.add_argument("-h", "--help", action="help", help="show this help message and exit")

    def runs(self, main: Main) -> None:
        self.set_defaults(main=main, prog=self.prog)

    def passes_on(self, metavar: str, help: str, unless: tuple[str, ...] = ()) -> None:
        """Take another program's arguments as `words`, options included, unless the first is one of these."""
        self.add_argument("words", metavar=metavar, nargs=argparse.REMAINDER, help=help)
        self._own_flags = "-h", "--help", *unless

    def ignores(self, flags: str, reason: str, nargs: int | str = 0) -> None:
        """Take an option of Flux's that has nothing to do here, and say so if it is given."""
        self._add_unlisted(flags, _Ignored, reason, nargs)

    def refuses(self, flags: str, reason: str) -> None:
        """Know an option of Flux's, so as to say why it cannot be had."""
        self._add_unlisted(flags, _Refused, reason, "?")

    def _add_unlisted(self, flags: str, action: type[argparse.Action], reason: str, nargs: int | str) -> None:
        hidden = argparse.SUPPRESS
        self.add_argument(
            *flags.split(), action=action, nargs=nargs, metavar=reason, dest=hidden, help=hidden
        )

    def subcommand(self, name: str, main: Main) -> "Parser":
        """Add a subcommand, described by the docstring of `main`."""
        if self._subcommands is None:
            self._subcommands = self.add_subparsers(
                title="subcommands", metavar="SUBCOMMAND", required=True, prog=self.prog
            )
        parser = self._subcommands.add_parser(name, description=main.__doc__)
        parser.runs(main)
        return parser

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if names[0].startswith("-"):
            return self._option_group.add_argument(*names, **options)
        self._last_positional = self._positional_group.add_argument(*names, **options)
        return self._last_positional

    def add_mutually_exclusive_group(self, *, required: bool = False) -> Any:
        return self._option_group.add_mutually_exclusive_group(required=required)

    def format_help(self) -> str:
        if self.site_options:
            from fluxlite.cli import site_options

            return super().format_help() + site_options.describe()
        parsers = self._subcommands.choices if self._subcommands else {}
        summaries = {name: (parser.description or "").partition("\n")[0] for name, parser in parsers.items()}
        return super().format_help() + "".join(f"    {name:<14} {text}\n" for name, text in summaries.items())

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Let a final list of words go on after an option, as in `cancel A -m why B`."""
        if self._own_flags and args and args[0] not in self._own_flags:
            namespace, left = super().parse_known_args([], namespace)
            namespace.words = list(args)
            return namespace, left
        if args and self.site_options:
            args = self._expand_site_options(list(args))
        if args and len(args) > _MANY_WORDS:
            namespace = namespace or argparse.Namespace()
            args = self._take_repeated(list(args), namespace)
        namespace, left = super().parse_known_args(args, namespace)
        last = self._last_positional
        if not (left and last and last.nargs in ("*", "+")):
            return namespace, left
        end = left.index("--") if "--" in left else len(left)
        words = [word for word in left[:end] if not word.startswith("-")] + left[end + 1 :]
        setattr(namespace, last.dest, [*(getattr(namespace, last.dest) or ()), *self._convert(last, words)])
        return namespace, [word for word in left[:end] if word.startswith("-")]

    def _expand_site_options(self, args: list[str]) -> list[str]:
        at = 0
        while (
            (at := self._skip_options(args, at)) < len(args)
            and args[at].startswith("--")
            and args[at] != "--"
        ):
            from fluxlite.cli import site_options

            flag, equals, value = args[at].partition("=")
            if (option := site_options.find(flag)) is None:
                break
            end = at + (2 if option.metavar and not equals else 1)
            if end > len(args) or (end == at + 2 and (value := args[at + 1]).startswith("-")):
                self.error(f"argument {flag}: expected one argument")
            if equals and not option.metavar:
                self.error(f"argument {flag}: it takes no value")
            words = option.words(value) if option.metavar else option.words()
            if self._skip_options(words, 0) != len(words):
                raise option.broken(f"{quoted(' '.join(words))} are not all options of {self.prog}")
            args[at:end] = words
        return args

    def _skip_options(self, args: list[str], at: int) -> int:
        """Where the first word from `at` is that is neither one of our options nor the value of one."""
        options = self._option_string_actions
        while at < len(args):
            word = args[at]
            flag, rest = word.partition("=")[:2] if word.startswith("--") else (word[:2], word[2:])
            while rest and len(flag) == 2 and flag in options and options[flag].nargs == 0:  # As in -lN2.
                flag, rest = f"-{rest[0]}", rest[1:]
            if flag not in options:
                break
            nargs, following = options[flag].nargs, "".join(args[at + 1 : at + 2]) or "-"
            at += 2 if not rest and (nargs is None or (nargs and not following.startswith("-"))) else 1
        return at

    def _take_repeated(self, args: list[str], namespace: argparse.Namespace) -> list[str]:
        """Gather the leading options that can be repeated, on which argparse spends quadratic time.

        Returns the other words. From the first that is in any way unusual, all are left to argparse.
        """
        options, others, at = self._option_string_actions, [], 0
        while at < len(args) - 1:
            flag, equals, value = args[at].partition("=")
            if flag not in options and args[at][:2] in options:
                flag, equals, value = args[at][:2], "=", args[at][2:]
            action = options.get(flag)
            if action is None or action.nargs not in (None, 0):
                break
            width = 1 if equals or action.nargs == 0 else 2
            if width == 2 and (value := args[at + 1]).startswith("-"):
                break
            if isinstance(action, argparse._AppendAction) and action.choices is None:
                default = [] if action.default in (None, argparse.SUPPRESS) else list(action.default)
                vars(namespace).setdefault(action.dest, default).extend(self._convert(action, [value]))
            else:
                others += args[at : at + width]
            at += width
        return others + args[at:]

    def _convert(self, action: argparse.Action, words: list[str]) -> list[object]:
        try:
            return list(map(action.type, words)) if callable(action.type) else [*words]
        except ValueError as error:
            self.error(f"argument {action.metavar or action.dest}: {error}")

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (-\S+)", message):
            from fluxlite.cli.slurm import our_option

            message += our_option(unknown[1], self._option_string_actions)
        self.exit(2, f"{self.prog}: {printable(_reworded(message))}\n")


class RaisingParser(Parser):
    """For options that were not typed on this command line, such as a script's directives."""

    def error(self, message: str) -> NoReturn:
        raise Error(_reworded(message))


def _reworded(message: str) -> str:
    """Give the cause where argparse says "invalid value", and the nearest choice where it lists them all."""
    failure = sys.exception()
    if isinstance(failure, argparse.ArgumentError) and isinstance(failure.__context__, Error):
        return f"argument {failure.argument_name}: {failure.__context__}"
    if wrong := re.fullmatch(r"(argument \S+: invalid choice): '?(.*?)'? \(choose from (.*)\)", message):
        choices = wrong[3].replace("'", "").split(", ")
        hint = nearest(wrong[2], choices) or f": choose from {', '.join(choices)}"
        return f"{wrong[1]} {quoted(wrong[2])}{hint}"
    return message
