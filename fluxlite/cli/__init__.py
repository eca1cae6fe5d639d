"""The command line. Each command is a file or a folder in `commands/`, imported only when it is used.

A command's docstring begins with its summary. Its `configure(parser)` adds its options and names,
with `parser.runs` or `parser.subcommand`, the functions that take the parsed arguments and return
an exit status or None.

No command imports another: what they share is in this folder, `submit/` and `output/`.
`fluxlite/light_typing.py` says why a few imports are put off.
"""

import _thread
import atexit
import gc
import io
import os
import sys

from fluxlite.cli.parser import Parser, UsageError
from fluxlite.errors import Error, require_linux
from fluxlite.formats.text import nearest, printable
from fluxlite.installation import SLURM_COMMANDS
from fluxlite.light_typing import NoReturn

_LONG_OPTIONS = {"--parent": "p", "--root": "r", "--verbose": "v"}
_ALIASES = {
    "-h": "help",
    "--help": "help",
    "-V": "version",
    "--version": "version",
    f"python{sys.version_info.major}.{sys.version_info.minor}": "python",
}
# These run a site's code in the command's own process. It may count on teardown to flush its files.
_RUN_PLUGINS = {"fluxlite.cli.site_options", "fluxlite.instance.config_check", "fluxlite.sim"}


def command_names() -> list[str]:
    files = os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
    return sorted(file.removesuffix(".py").replace("_", "-") for file in files if file[0] not in "_.")


def parser_for(command: str) -> Parser:
    if command not in command_names():
        from fluxlite.formats.flux_settings import COMMANDS

        if command in COMMANDS:
            raise Error(f"Flux's command {command} is not here: {COMMANDS[command]}")
        raise Error(f"there is no command {command}{nearest(command, command_names())}")
    module = __import__(f"{__name__}.commands.{command.replace('-', '_')}", fromlist=["configure"])
    parser = Parser(f"fluxlite {command}", description=module.__doc__)
    module.configure(parser)
    return parser


def _open_standard_streams() -> None:
    """If one was closed, the next socket would get its number, and our output with it."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            fd = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, mode))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Others' jobs may have any name.


def _split(words: list[str]) -> tuple[str, str, list[str]]:
    """The letters of the options before the command, the command, and its arguments."""
    letters = ""
    for at, word in enumerate(words):
        if word in _ALIASES or not word.startswith("-"):
            return letters, _ALIASES.get(word, word), words[at + 1 :]
        short = _LONG_OPTIONS.get(word, word[1:])
        if not short or short.strip("prv"):
            raise UsageError(f"there is no option {word} before a command{nearest(word, _LONG_OPTIONS)}")
        letters += short
    return letters, "help", []


def run_and_exit() -> NoReturn:
    """Where that is safe, leave out Python's teardown, which is a twentieth of a short command's time."""
    status = main()
    if not _RUN_PLUGINS.isdisjoint(sys.modules):
        gc.unfreeze()
    elif status or _thread._count():
        gc.freeze()  # At least it need not look through every module for garbage.
    else:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
    sys.exit(status)


def main() -> int:
    name = "fluxlite"
    _open_standard_streams()
    try:
        require_linux()
        called = os.path.basename(sys.argv[0])
        linked = ["slurm", called] if called in SLURM_COMMANDS else []
        options, command, arguments = _split(linked + sys.argv[1:])
        if options or command not in command_names():
            from fluxlite.cli import front_end

            front_end.apply_options(options)
            if command not in command_names():
                front_end.run_site_command(command, arguments, verbose="v" in options)
        gc.disable()  # Imports leave no garbage to look for.
        parser = parser_for(command)
        gc.freeze()
        gc.enable()
        name = parser.prog
        args = parser.parse_args(arguments)
        name = args.prog
        status: int | None = args.main(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would complain as it flushes at exit.
        return 141
    except KeyboardInterrupt:
        return 130
    except Error as error:
        print(f"{name}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        print(f"{name}: {printable(cause)}", file=sys.stderr)
        return 1
    return status or 0
