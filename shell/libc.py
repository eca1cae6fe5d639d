"""The calls that a shell makes to the C library itself.

os.posix_spawn encodes the whole environment for every task, and leaves glibc's own two signals
ignored in the child.
"""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from fluxlite.shell._libc import ffi

Limits = tuple[tuple[int, tuple[int, int], tuple[int, int]], ...]  # A resource, the job's limits, and ours.

_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_SETPGROUP, _SETSIGDEF, _SETSIGMASK, _SETSCHEDULER, _SETSID = 0x02, 0x04, 0x08, 0x20, 0x80
_OPAQUE = "long[64]"  # More than any libc's posix_spawnattr_t or posix_spawn_file_actions_t.
_ALL_SIGNALS = b"\xff" * 128  # A sigset_t.

_libc: Any = ffi.dlopen(None)
_pid = ffi.new("int *")
_flags = _SETSIGDEF | _SETSIGMASK


def become_subreaper(name: bytes) -> None:
    """Adopt every orphan among our descendants, and take a name for ps(1)."""
    _prctl(_PR_SET_NAME, ffi.from_buffer(name))
    _prctl(_PR_SET_CHILD_SUBREAPER, ffi.cast("long", 1))


def forbid_tracing() -> None:
    """Keep our own user out of this process and its descriptors, whatever fs.suid_dumpable says."""
    _prctl(_PR_SET_DUMPABLE, ffi.cast("long", 0))


def stop_preempting() -> None:
    """When woken, let whoever woke us finish: the broker its turn, or a task its exit.

    What we spawn gets the usual policy.
    """
    global _flags
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # It is only a hint, which a sandbox may refuse.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _flags |= _SETSCHEDULER


def signalfd(number: int) -> int:
    """A descriptor that reads one signal, which must be blocked, or it could be gone by the read."""
    fd: int = _libc.signalfd(-1, ffi.new("unsigned long[32]", [1 << number - 1]), os.O_CLOEXEC)
    if fd < 0:
        _check(ffi.errno)
    return fd


def syscall(number: int, *arguments: int) -> int:
    result: int = _libc.syscall(number, *[ffi.cast("unsigned long", each) for each in arguments])
    if result < 0:
        _check(ffi.errno)
    return result


def address(data: bytes) -> int:
    """Good for as long as the caller keeps `data`."""
    return int(ffi.cast("uintptr_t", ffi.from_buffer(data)))


class Strings:
    """An argv or envp, which can be used again and again with a few of its strings replaced."""

    def __init__(self, strings: Sequence[bytes]) -> None:
        # The array does not keep these alive. A bytes object is always followed by a NUL.
        self._strings = list(map(ffi.from_buffer, strings))
        self.array = ffi.new("char *[]", [*self._strings, ffi.NULL])

    def replace(self, index: int, string: bytes) -> None:
        self._strings[index] = self.array[index] = ffi.from_buffer(string)


def spawn(
    path: bytes, argv: Strings, envp: Strings, fds: tuple[int, ...], terminal: bytes, limits: Limits
) -> int:
    """Start a process in a group of its own, with default signal handling, and `fds` as 0, 1, 2...

    With the path of a `terminal` it leads a session, which that terminal controls.
    """
    actions = _actions(fds, terminal)
    attributes = _attributes(_flags | (_SETSID if terminal else _SETPGROUP))
    try:
        for which, theirs, _ in limits:
            resource.setrlimit(which, theirs)
        code = _libc.posix_spawn(_pid, path, actions, attributes, argv.array, envp.array)
    finally:
        for which, _, ours in limits:
            resource.setrlimit(which, ours)
    _check(code)
    pid: int = _pid[0]
    return pid


def _prctl(option: int, argument: object) -> None:
    if _libc.prctl(option, argument, ffi.NULL, ffi.NULL, ffi.NULL):
        _check(ffi.errno)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


@cache
def _attributes(flags: int) -> object:
    attributes = ffi.new(_OPAQUE)
    _libc.posix_spawnattr_init(attributes)
    _libc.posix_spawnattr_setflags(attributes, flags)
    _libc.posix_spawnattr_setschedpolicy(attributes, os.SCHED_OTHER)
    _libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS)
    _libc.posix_spawnattr_setsigmask(attributes, bytes(len(_ALL_SIGNALS)))
    return attributes


@lru_cache(maxsize=16)
def _actions(fds: tuple[int, ...], terminal: bytes) -> object:
    actions = ffi.gc(ffi.new(_OPAQUE), _libc.posix_spawn_file_actions_destroy)
    _libc.posix_spawn_file_actions_init(actions)
    if terminal:  # Opening it is what makes it the controlling one.
        _check(_libc.posix_spawn_file_actions_addopen(actions, 0, terminal, os.O_RDWR, 0))
    for target, fd in enumerate(fds):
        _check(_libc.posix_spawn_file_actions_adddup2(actions, fd, target))
    return actions
