"""One .service file, as far as a prolog or an epilog can honour it. See systemd.service(5)."""

import grp
import math
import os
import pwd
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fluxlite.jobtap import Command, Unit
from fluxlite.notation import FormatError, is_decimal, nearest, printable, quoted
from fluxlite.plugins.jobtap.perilog import conditions, syntax

FILE_LIMIT_BYTES = 64 << 10

COMMAND_KEYS = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost", "ExecStop", "ExecStopPost")
_SANDBOX = (
    *("PrivateTmp", "PrivateDevices", "PrivateNetwork", "PrivateUsers", "PrivateMounts", "PrivateIPC"),
    *("ProtectSystem", "ProtectHome", "ProtectHostname", "ProtectClock", "ProtectControlGroups"),
    *("ProtectKernelTunables", "ProtectKernelModules", "ProtectKernelLogs"),
    *("NoNewPrivileges", "DynamicUser"),
)
# Keys that need systemd, and what to write in their place.
INSTEAD = {
    "RequiresMountsFor": "AssertPathIsMountPoint fails a node that lacks a mount",
    "OnFailure": "a command in ExecStopPost can look at $SERVICE_RESULT",
}
# Keys that may only ask for what happens anyway: their values, and why there are no others.
ONLY = {
    "Type": (("oneshot",), "the job waits until a unit has ended"),
    "Restart": (("no",), "a unit runs once for a job"),
    "KillMode": (("control-group", "mixed"), "what a unit leaves running is killed"),
    "StandardInput": (("null",), "a unit has no input"),
    "StandardOutput": (("journal", "null"), "it is discarded"),
    "StandardError": (("journal", "inherit"), "its end goes to the eventlog"),
    **dict.fromkeys(_SANDBOX, (("no", "false", "off", "0"), "commands run in no sandbox")),
}
_LOGS = ("journal+console", "syslog", "syslog+console", "kmsg", "kmsg+console")
# Keys that cannot change what a unit's commands do. They steer systemd itself, its log, or only speed.
IDLE = {
    "Unit": [
        "StartLimitIntervalSec",
        "StartLimitInterval",
        "StartLimitBurst",
        "RefuseManualStart",
        "RefuseManualStop",
        "AllowIsolate",
        "IgnoreOnIsolate",
        "StopWhenUnneeded",
        "CollectMode",
    ],
    "Service": [
        "ExecReload",
        "RestartSec",
        "SyslogFacility",
        "SyslogLevel",
        "SyslogLevelPrefix",
        "LogLevelMax",
        "Nice",
        "CPUWeight",
        "IOWeight",
        "IOSchedulingClass",
        "IOSchedulingPriority",
        "CPUSchedulingPolicy",
        "CPUSchedulingPriority",
    ],
}
KEYS = {
    "Unit": (
        *("Description", "Documentation", "DefaultDependencies"),
        *("After", "Before", "Requires", "Wants", "Conflicts"),
        *conditions.KEYS,
        *IDLE["Unit"],
    ),
    "Service": (
        *COMMAND_KEYS,
        *ONLY,
        *("RemainAfterExit", "User", "Group", "SyslogIdentifier"),
        *("Environment", "EnvironmentFile", "WorkingDirectory"),
        *("TimeoutSec", "TimeoutStartSec", "TimeoutStopSec", "KillSignal", "SuccessExitStatus"),
        *IDLE["Service"],
    ),
}

NODE_SPECIFIERS = "HlmbvauUGh"
_SYSTEM_FOLDERS = {"t": "/run", "S": "/var/lib", "C": "/var/cache", "L": "/var/log", "E": "/etc"}

# A node that takes jobs has reached the first, and is on its way to none of the second.
_REACHED = ("sysinit.target", "basic.target", "local-fs.target")
_NOT_REACHED = tuple(
    f"{name}.target" for name in ("shutdown", "umount", "reboot", "halt", "poweroff", "initrd-switch-root")
)
# Units that are systemd's own, and have had their turn before a node takes jobs.
_OF_THE_BOOT = (".target", ".mount", ".automount", ".socket", ".device", ".swap")

# The names of exit codes in systemd.exec(5): the C library's and LSB's from 0, and BSD's from 64.
_LOW_CODES = (
    "SUCCESS FAILURE INVALIDARGUMENT NOTIMPLEMENTED NOPERMISSION NOTINSTALLED NOTCONFIGURED NOTRUNNING"
)
_BSD_CODES = (
    "USAGE DATAERR NOINPUT NOUSER NOHOST UNAVAILABLE SOFTWARE OSERR OSFILE CANTCREAT IOERR TEMPFAIL"
    " PROTOCOL NOPERM CONFIG"
)
_EXIT_CODES = {
    name: code
    for first, names in ((0, _LOW_CODES), (os.EX_USAGE, _BSD_CODES))
    for code, name in enumerate(names.split(), first)
}


class Service:
    """What a file says. `defaults` has the timeouts for a file that sets none."""

    def __init__(self, path: Path, defaults: Unit) -> None:
        self.path = path
        self.description = ""
        self.identifier = ""  # What its messages begin with.
        self.passed_over: list[str] = []  # What it says that has no effect here.
        self.relations: list[tuple[str, str, int]] = []  # A key such as After; a name; the line.
        self.unit = replace(defaults, name=path.name)
        self._defaults = defaults
        self._commands: dict[str, list[Command]] = {key: [] for key in COMMAND_KEYS}
        self._section = ""
        self._remains = False
        self._group = ""

        for number, line in syntax.lines(self._read()):
            try:
                self._take(line, number)
            except FormatError as error:
                raise self.fault(str(error), number) from None
        checks, before, main, after, stop, finally_commands = self._commands.values()
        if not main:
            raise self.fault("it has no ExecStart")
        if self._remains and stop:
            raise self.fault("with RemainAfterExit, ExecStop would never run: make it an epilog")
        if self._remains:
            self.passed_over.append("RemainAfterExit (it runs for each job, and what it leaves is killed)")
        if self.unit.user:  # Then even our own group must be asked for.
            self._set(group=self._group)
        checks = [replace(command, is_condition=True) for command in checks]
        commands = [*checks, *before, *main, *after, *stop]
        if not (self.unit.user or self.unit.group):
            commands, finally_commands = (
                [replace(each, as_owner=False) for each in phase] for phase in (commands, finally_commands)
            )
        self._set(commands=tuple(commands), finally_commands=tuple(finally_commands))

    def fault(self, cause: str, line: int = 0) -> FormatError:
        return FormatError(printable(f"{self.path}{f', line {line}' if line else ''}: {cause}"))

    def _read(self) -> str:
        if "@" in self.path.name:
            raise self.fault(
                "templates are not supported: name it with no @, and write out what %i stands for"
            )
        if not re.fullmatch(r"[A-Za-z0-9:_.-]{1,247}\.service", self.path.name):
            raise self.fault("a unit's name has only letters, digits and :_.- in it")
        try:
            size = self.path.stat().st_size
            if not self.path.is_file() or size > FILE_LIMIT_BYTES:
                raise self.fault(f"it is not a plain file of at most {FILE_LIMIT_BYTES >> 10} KiB")
            return self.path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise self.fault(error.strerror or str(error)) from None
        except UnicodeDecodeError as error:
            raise self.fault("it is not UTF-8 text", error.object.count(b"\n", 0, error.start) + 1) from None

    def _take(self, line: str, number: int) -> None:
        if "\0" in line:
            raise FormatError("there is a NUL character")
        if syntax.ends_in_backslash(line):
            raise FormatError("there is a space after the backslash that should continue the line")
        if line.startswith("["):
            self._section = line[1:-1]
            if not line.endswith("]") or not (self._section in KEYS or self._in_foreign_section):
                raise FormatError(f"the sections are [Unit], [Service] and [Install], not {quoted(line)}")
            return
        key, equals, value = (part.strip(syntax.BLANKS) for part in line.partition("="))
        if self._in_foreign_section or (equals and key.startswith("X-")):
            return
        if not equals:
            raise FormatError(f"expected KEY=VALUE, not {quoted(line)}")
        home = next((section for section, keys in KEYS.items() if key in keys), None)
        if home is None:
            hint = f": {INSTEAD[key]}" if key in INSTEAD else nearest(key, KEYS.get(self._section, ()))
            raise FormatError(f"the key {quoted(key)} is not supported{hint}")
        if home != self._section:
            raise FormatError(f"{key} belongs under [{home}]")
        try:
            self._assign(key, value, number)
        except FormatError as error:
            raise FormatError(f"{key}: {error}") from None

    @property
    def _in_foreign_section(self) -> bool:
        """systemd itself leaves these to other programs, such as `systemctl enable`."""
        return self._section == "Install" or self._section.startswith("X-")

    def _assign(self, key: str, value: str, number: int) -> None:
        """An empty value undoes the earlier ones, except that it cannot remove a relation."""
        unit, defaults = self.unit, self._defaults
        match key:
            case "Description":
                self.description = value
            case "Documentation" | "DefaultDependencies":
                pass  # For people, and for the boot.
            case "After" | "Before" | "Requires" | "Wants":
                # To require a mount, or to want one, asks for more than an order.
                met = {"Requires": _REACHED, "Wants": (".target",)}.get(key, _OF_THE_BOOT)
                names = map(self._expand, value.split())
                self.relations += [(key, name, number) for name in names if not name.endswith(met)]
            case "Conflicts":
                if others := [name for name in value.split() if name not in _NOT_REACHED]:
                    raise FormatError(f"a unit cannot stop {quoted(others[0])}")
            case "RemainAfterExit":
                self._remains = syntax.boolean(value or "no")
            case "SyslogIdentifier":
                self.identifier = self._expand(value).replace(syntax.ON_NODE, "%")
            case _ if key in IDLE[self._section] or (
                key in ("StandardOutput", "StandardError") and value in _LOGS
            ):
                self.passed_over.append(key)
            case _ if key in ONLY:
                allowed, reason = ONLY[key]
                if value and value.lower() not in allowed:
                    raise FormatError(f"only {allowed[0]} is supported, not {quoted(value)}: {reason}")
            case "User":
                self._set(user=_other(value, "user", lambda name: pwd.getpwnam(name).pw_uid, os.geteuid()))
            case "Group":
                self._group = value
                self._set(group=_other(value, "group", lambda name: grp.getgrnam(name).gr_gid, os.getegid()))
            case _ if key in COMMAND_KEYS:
                self._commands[key] = self._commands[key] + self._command_lines(value) if value else []
            case _ if key in conditions.KEYS and value:
                self._set(conditions=(*unit.conditions, conditions.read(key, value, self._expand)))
            case _ if key in conditions.KEYS:
                is_assert = key.startswith("Assert")
                self._set(conditions=tuple(c for c in unit.conditions if c.startswith("Assert") != is_assert))
            case "Environment":
                self._set(environment=(*unit.environment, *self._variables(value)) if value else ())
            case "EnvironmentFile":
                if re.search(r"[*?\[]", value):
                    raise FormatError("wildcards are not supported")
                self._set(
                    environment_files=(*unit.environment_files, self._path(value, "-")) if value else ()
                )
            case "WorkingDirectory":
                is_home = value in ("~", "-~")
                self._set(directory=value if is_home else self._path(value or defaults.directory, "-"))
            case "TimeoutSec":
                self._assign("TimeoutStartSec", value, number)
                self._assign("TimeoutStopSec", value, number)
            case "TimeoutStartSec":
                self._set(timeout_s=syntax.time_span(value) if value else defaults.timeout_s)
            case "TimeoutStopSec":
                self._set(
                    kill_timeout_s=(syntax.time_span(value) or math.inf) if value else defaults.kill_timeout_s
                )
            case "KillSignal":
                self._set(kill_signal=_signal(value) if value else defaults.kill_signal)
            case "SuccessExitStatus":
                codes, signals = _statuses(value)
                self._set(
                    success_codes=(*unit.success_codes, *codes) if value else (),
                    success_signals=(*unit.success_signals, *signals) if value else (),
                )

    def _set(self, **fields: Any) -> None:
        self.unit = replace(self.unit, **fields)

    def _expand(self, text: str) -> str:
        path = self.path
        known = {"%": "%", "n": path.name, "N": path.stem, "p": path.stem, "y": path, "Y": path.parent}
        known |= {"j": path.stem.rpartition("-")[2], "i": "", "I": "", "T": "/tmp", "V": "/var/tmp"}
        known |= _SYSTEM_FOLDERS | {letter: syntax.ON_NODE + letter for letter in NODE_SPECIFIERS}

        def meaning(match: re.Match[str]) -> str:
            if match[1] not in known:
                raise FormatError(f"the specifier {match[0]} is not supported: write a percent sign as %%")
            return str(known[match[1]])

        return re.sub(r"%([%A-Za-z0-9])", meaning, text)

    def _path(self, value: str, prefix: str) -> str:
        path = self._expand(value)
        if not syntax.is_absolute(path.removeprefix(prefix)):
            raise FormatError(f"expected an absolute path, or {prefix} and one, not {syntax.shown(path)}")
        return path

    def _variables(self, value: str) -> list[tuple[str, str]]:
        variables = []
        for word in syntax.split(value):
            name, equals, text = self._expand(syntax.unquote(word)).partition("=")
            if not (equals and name.isascii() and name.isidentifier()):
                raise FormatError(f"expected NAME=VALUE, in quotes if it has spaces, not {quoted(word)}")
            variables.append((name, text))
        return variables

    def _command_lines(self, value: str) -> list[Command]:
        runs = groupby(syntax.split(value), lambda word: word == ";")
        return [self._command(list(words)) for is_separator, words in runs if not is_separator]

    def _command(self, words: list[str]) -> Command:
        first, *arguments = (";" if word == r"\;" else syntax.unquote(word) for word in words)
        program = first.lstrip("-:+!@")
        prefixes = first[: len(first) - len(program)]
        if "@" in prefixes or any(prefixes.count(prefix) > 1 for prefix in "-:+"):
            raise FormatError(f"the prefix {quoted(prefixes)} is not supported")
        program = self._expand(program)
        if program.startswith("$"):
            raise FormatError(f"the program cannot be a variable: {quoted(program)}")
        plain = program.replace(f"{syntax.ON_NODE}h", "/home").replace(syntax.ON_NODE, "%")
        if not re.fullmatch(r"/.*[^/]|[^/]+", plain) or not plain.isprintable():
            raise FormatError(f"the program is an absolute path or a plain name, not {syntax.shown(program)}")
        argv = (program, *map(self._expand, arguments))
        return Command(
            argv,
            may_fail="-" in prefixes,
            expand=":" not in prefixes,
            as_owner="+" in prefixes or prefixes.count("!") == 1,
        )


def _other(name: str, what: str, look_up: Callable[[str], int], ours: int) -> str:
    """A user or a group, or '' if it is the owner's. One that nodes lack would drain them all."""
    try:
        number = ours if not name else int(name) if is_decimal(name) else look_up(name)
        if what == "user" and number != ours:
            pwd.getpwuid(number)
    except (KeyError, OverflowError):
        raise FormatError(f"there is no {what} {quoted(name)}") from None
    if number != ours and os.geteuid():
        raise FormatError(
            f"units run as the instance's owner, and only root can take the {what} {quoted(name)}"
        )
    return "" if number == ours else name


def _signal(word: str) -> int:
    with suppress(KeyError, ValueError):
        name = f"SIG{word.removeprefix('SIG')}"
        return (signal.Signals(int(word)) if is_decimal(word) else signal.Signals[name]).value
    raise FormatError(f"{quoted(word)} is not a signal")


def _statuses(value: str) -> tuple[list[int], list[int]]:
    codes, signals = [], []
    for word in value.split():
        if word in _EXIT_CODES or (is_decimal(word) and int(word) < 256):
            codes.append(_EXIT_CODES[word] if word in _EXIT_CODES else int(word))
        elif f"SIG{word.removeprefix('SIG')}" in signal.Signals.__members__:
            signals.append(_signal(word))
        else:
            raise FormatError(f"{quoted(word)} is neither an exit code up to 255 nor a signal's name")
    return codes, signals
