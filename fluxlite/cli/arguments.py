"""Reading the arguments that name jobs, users, states and times, and printing such names."""

import os
import pwd
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from operator import itemgetter

from fluxlite.errors import Error
from fluxlite.formats import duration, jobid
from fluxlite.formats.text import is_decimal, nearest, printable, quoted
from fluxlite.light_typing import Any

PENDING = ("DEPEND", "PRIORITY", "SCHED")
RUNNING = ("RUN", "CLEANUP")
ACTIVE_STATES = {state.lower(): (state,) for state in PENDING + RUNNING} | {
    "pending": PENDING,
    "running": RUNNING,
    "active": PENDING + RUNNING,
}

_LONGEST_NOTE = 4096
_ASCII = jobid.wants_ascii(os.environ) or sys.getfilesystemencoding() != "utf-8"


def job_id(text: str) -> int:
    id = jobid.parse(text)
    if id >> 63:  # No instance gives these out.
        raise Error(f"there is no job {text.strip()}")
    return id


def f58(id: int) -> str:
    return jobid.f58(id, _ASCII)


def respelled(text: str) -> str:
    """A message from the broker, with its job ids in ASCII if this user wants that."""
    return text.replace("ƒ", "f") if _ASCII else text


def id_fields() -> dict[str, Callable[[Any], object]]:
    """The fields of a table that spell a row's 'id'."""

    def spelled(form: str) -> Callable[[Any], object]:
        return lambda row: jobid.encode(row["id"], form)

    fields = {f"id.{form}": spelled(form) for form in jobid.FORMS}
    fields["id"] = fields["id.dec"] = itemgetter("id")
    return fields | {"id.f58": lambda row: jobid.f58(row["id"], _ASCII)}


def userid(text: str | None) -> int | None:
    """The user of a `--user` option: by default the caller, and None for 'all'."""
    if text is None:
        return os.getuid()
    if text == "all":
        return None
    if is_decimal(text) and int(text) < 1 << 32:
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except KeyError:
        raise Error(f"there is no user {quoted(text)}") from None


_usernames: dict[int, str] = {}


def username(userid: int) -> str:
    if userid not in _usernames:
        try:
            _usernames[userid] = pwd.getpwuid(userid).pw_name
        except KeyError:
            _usernames[userid] = str(userid)
    return _usernames[userid]


def states(text: str, known: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The states that a list such as 'pending,cleanup' stands for."""
    found: list[str] = []
    for word in text.lower().replace(",", " ").split() or [""]:
        if word not in known:
            hint = nearest(word, known) or f": use {', '.join(name for name in known if len(name) > 2)}"
            raise Error(f"there is no state {quoted(word)}{hint}")
        found += known[word]
    return list(dict.fromkeys(found))


def moment(text: str) -> float:
    """Read '-6h', seconds since 1970, or a date or a phrase such as 'yesterday', which is in local time."""
    from fluxlite import begin_time

    text = text.strip()
    if text.startswith("-"):
        return max(time.time() - duration.parse(text[1:]), 0.0)
    if is_decimal(text.replace(".", "", 1)) and not (len(text) == 8 and text.isdigit()):  # Not 20260301.
        return float(text)
    try:
        return begin_time.parse(text, time.time(), past=True)
    except Error:
        raise Error(f"invalid time {quoted(text)}: expected -6h, yesterday or '2026-03-01 14:00'") from None


def number(text: str, what: str) -> int:
    if not is_decimal(text.strip()) or int(text) >> 63:
        raise Error(f"{what} must be a whole number, 0 or more, and not {quoted(text)}")
    return int(text)


def note(text: str) -> str:
    if len(text) > _LONGEST_NOTE:
        raise Error(f"the message is longer than the limit of {_LONGEST_NOTE} characters")
    return text


def items(lists: list[str] | None) -> list[str] | None:
    """The words of an option that can be repeated and takes commas, or None if there are none."""
    return ",".join(lists or ()).replace(",", " ").split() or None


def assignments(words: list[str]) -> list[tuple[str, str]]:
    """Split each KEY=VALUE."""
    for word in words:
        if word.find("=") < 1:
            raise Error(f"expected KEY=VALUE, and not {quoted(word)}")
    return [(key, value) for key, _, value in (word.partition("=") for word in words)]


def jobs(count: int) -> str:
    return f"{count} job{'' if count == 1 else 's'}"


def remark(prog: str, text: str) -> None:
    """Say something on standard error."""
    print(f"{prog}: {printable(respelled(text))}", file=sys.stderr)


def timeout(text: str | None) -> float | None:
    """Seconds, or None for as good as for ever."""
    seconds = None if text is None else duration.parse(text)
    return None if seconds is None or seconds > 1e9 else seconds


def command_of(args: Namespace) -> list[str]:
    """The words that followed a command's own options."""
    words: list[str] = args.command
    return words[1:] if words[:1] == ["--"] else words


def is_idset(text: str) -> bool:
    """Whether an argument that may be numbers or hosts is numbers."""
    return not text.strip("0123456789,-[] ")
