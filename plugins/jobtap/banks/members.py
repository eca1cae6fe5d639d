"""Who belongs to which banks."""

import grp
import os
import pwd
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from fluxlite.jobtap import Instance, Reject
from fluxlite.notation import is_decimal, quoted

FRESH_S = 60.0  # How long a user's groups are remembered.
_NO_ID = 2**32 - 1

_LOOK_UP: dict[str, Callable[[str], int]] = {
    "user": lambda name: pwd.getpwnam(name).pw_uid,
    "group": lambda name: grp.getgrnam(name).gr_gid,
}


class Members:
    """Names are remembered, so that a user who has left, or a directory that is down, cannot keep the
    instance from starting again.
    """

    def __init__(self, instance: Instance) -> None:
        self._now = instance.now
        self._before = instance.saved("ids", dict[str, int]) or {}
        self._ids: dict[str, int] = {}
        self.named: dict[int, list[str]] = defaultdict(list)  # Each user's banks, the default first.
        self.shares: dict[tuple[int, str], float] = {}
        self._by_group: list[tuple[str, set[int]]] = []
        self._for_all: list[str] = []
        self._known: dict[int, tuple[float, dict[str, None]]] = {}
        defaults: dict[int, str] = {}
        for name, bank in instance.config.banks.items():
            for userid in self._find("user", bank.default_for, f"{name}.default-for"):
                if defaults.setdefault(userid, name) != name:
                    raise Reject(f"user {user_name(userid)} has two defaults, {defaults[userid]} and {name}")
                self.named[userid].insert(0, name)
            for userid in self._find("user", [user for user in bank.users if user != "*"], f"{name}.users"):
                self.named[userid].append(name)
            userids = self._find("user", bank.user_shares, f"{name}.user-shares")
            is_open = bank.groups or "*" in bank.users
            for userid in () if is_open else userids:
                if name not in self.named.get(userid, ()):
                    raise Reject(f"banks.{name}.user-shares: user {user_name(userid)} is not in this bank")
            self.shares |= {(id, name): n for id, n in zip(userids, bank.user_shares.values(), strict=True)}
            if bank.groups:
                self._by_group.append((name, set(self._find("group", bank.groups, f"{name}.groups"))))
            if "*" in bank.users:
                self._for_all.append(name)
        instance.save("ids", self._ids)

    def _find(self, kind: str, names: Iterable[str | int], key: str) -> list[int]:
        return [self._id(kind, name, key) for name in map(str, names)]

    def _id(self, kind: str, name: str, key: str) -> int:
        if is_decimal(name) and int(name) < _NO_ID:
            return int(name)
        label = f"{kind} {name}"
        if label not in self._ids:
            with suppress(KeyError, ValueError):
                self._before[label] = _LOOK_UP[kind](name)
            if label not in self._before:
                raise Reject(f"banks.{key}: there is no {kind} {quoted(name)}")
            self._ids[label] = self._before[label]
        return self._ids[label]

    def banks_of(self, userid: int) -> dict[str, None]:
        """The default first."""
        until, banks = self._known.get(userid) or (0.0, {})
        if until <= (now := self._now()):
            groups = _groups_of(userid) if self._by_group else set()
            by_group = [name for name, gids in self._by_group if gids & groups]
            banks = dict.fromkeys([*self.named.get(userid, ()), *by_group, *self._for_all])
            self._known[userid] = now + FRESH_S, banks
        return banks


def _groups_of(userid: int) -> set[int]:
    try:
        user = pwd.getpwuid(userid)
    except KeyError:
        return set()
    return set(os.getgrouplist(user.pw_name, user.pw_gid))


def user_name(userid: int) -> str:
    try:
        return pwd.getpwuid(userid).pw_name
    except KeyError:
        return str(userid)
