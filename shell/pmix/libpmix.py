"""libpmix's server, with Python's types. The names of keys and codes are those of pmix_common.h."""

from __future__ import annotations

import itertools
import os
from _queue import SimpleQueue
from collections.abc import Callable, Sequence

from fluxlite.errors import Error
from fluxlite.light_typing import TYPE_CHECKING, Any
from fluxlite.shell.pmix import _libpmix

ffi: Any = _libpmix.ffi

SUCCESS, ERR_NOT_FOUND, ERR_NOT_SUPPORTED, OPERATION_SUCCEEDED = 0, -46, -47, -157
RANK_WILDCARD = (1 << 32) - 2
BOOL, STRING, UINT16, UINT32, INFO, DATA_ARRAY, PROC_RANK = 1, 3, 13, 14, 24, 39, 40
OLDEST = (2, 2)
_LOG_STREAMS = (b"pmix.log.stderr", b"pmix.log.stdout")

Reply = Callable[[int, bytes], None]  # With a status and data.


Info = tuple[str, int, Any]  # A key, a type and a value, which for a DATA_ARRAY is a list of these.

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object


class Upcalls(Protocol):
    """Called in libpmix's thread, which may hold a lock that an answer needs: so answer from another.

    A process is a rank, or None if it is of another job.
    """

    def abort(self, rank: int | None, status: int, message: bytes) -> None: ...

    def log(self, text: bytes, done: Callable[[], object]) -> None: ...

    def fence(self, ranks: list[int | None], data: bytes, reply: Reply) -> None: ...

    def direct_modex(self, rank: int | None, reply: Reply) -> None: ...


class Libpmix:
    def __init__(self, path: str, namespace: str) -> None:
        self._namespace = namespace.encode()
        self._kept: list[object] = []  # What C points to.
        self._lent: dict[object, Any] = {}  # The same until C is done with it, by the token that C has.
        self._tokens = itertools.count(1)
        self._release = ffi.callback("release_t", self._forget)
        self._found = ffi.callback("modex_found_t", self._pass_on_found)
        try:
            # Components that it loads may expect its symbols to be there.
            self._lib: Any = ffi.dlopen(path, ffi.RTLD_GLOBAL)
            self._lib.PMIx_server_init  # noqa: B018
            name = ffi.string(self._lib.PMIx_Get_version()).decode()
        except (OSError, AttributeError, ffi.error) as error:
            raise Error(f"cannot use {path} as a PMIx library: {error}") from None
        words = "".join(each if each.isdigit() else " " for each in name).split()  # "OpenPMIx 5.0.8 (..."
        version = tuple(map(int, words[:2]))
        if version < OLDEST:
            raise Error(f"{path} is PMIx {name}, and 2.2 or later is needed: see -o pmix.library")
        self._info_type = "info_v2_t" if version[0] == 2 else "info_t"

    def start(self, upcalls: Upcalls, infos: Sequence[Info]) -> None:
        def abort(proc: Any, _: object, status: int, message: Any, *rest: object) -> int:
            """The caller is left waiting until the job's end reaches it."""
            upcalls.abort(self._rank(proc), status, ffi.string(message) if message else b"")
            return SUCCESS

        def fence(procs: Any, count: int, _: object, ninfo: int, data: Any, size: int, *done: Any) -> int:
            ranks = [self._rank(procs + index) for index in range(count)]
            upcalls.fence(ranks, _copy(data, size), self._reply(*done))
            return SUCCESS

        def direct_modex(proc: Any, _: object, ninfo: int, *done: Any) -> int:
            upcalls.direct_modex(self._rank(proc), self._reply(*done))
            return SUCCESS

        def log(proc: object, infos: object, count: int, _: object, n: int, done: Any, token: object) -> None:
            """Open MPI 5 prints its errors this way."""
            texts = [
                ffi.string(ffi.cast("char *", entry.value.data.pointer))
                for entry in ffi.cast(self._info_type + "*", infos)[0:count]
                if ffi.string(entry.key) in _LOG_STREAMS and entry.value.type == STRING
            ]
            upcalls.log(b"".join(texts), lambda: done and done(SUCCESS, token))

        functions = {
            "log": ffi.callback("log_t", log),
            "abort": ffi.callback("abort_t", abort),
            "fence_nb": ffi.callback("fence_t", fence),
            "direct_modex": ffi.callback("direct_modex_t", direct_modex),
            # If there is one, libpmix itself serves requests to remove files, such as those in /dev/shm.
            "job_control": ffi.callback("job_control_t", lambda *_: ERR_NOT_SUPPORTED),
        }
        module = ffi.new("module_t *", functions)
        self._kept += functions, module
        self._check("start", self._lib.PMIx_server_init(module, self._infos(infos), len(infos)))

    def register(self, ranks: Sequence[int], infos: Sequence[Info]) -> None:
        """Describe the job, and admit this node's tasks."""
        lib = self._lib
        self._wait(
            lib.PMIx_server_register_nspace, self._namespace, len(ranks), self._infos(infos), len(infos)
        )
        for rank in ranks:
            self._wait(
                lib.PMIx_server_register_client, self._proc(rank), os.geteuid(), os.getegid(), ffi.NULL
            )

    def uri(self, rank: int) -> str:
        """Where it would have that task connect."""
        environment = ffi.new("char ***")
        self._check("give its address", self._lib.PMIx_server_setup_fork(self._proc(rank), environment))
        index, variables = 0, {}
        while environment[0][index]:
            name, _, variables[name] = os.fsdecode(ffi.string(environment[0][index])).partition("=")
            index += 1
        return str(variables.get("PMIX_SERVER_URI2", ""))

    def request_modex(self, rank: int, reply: Reply) -> None:
        """Reply, in libpmix's thread, with what a task of this node has put, once it has committed."""
        token = self._lend(reply)
        if status := self._lib.PMIx_server_dmodex_request(self._proc(rank), self._found, token):
            self._pass_on_found(status, ffi.NULL, 0, token)

    def describe(self, status: int) -> str:
        return str(ffi.string(self._lib.PMIx_Error_string(status)).decode())

    def stop(self) -> None:
        self._lib.PMIx_server_finalize()

    def _check(self, action: str, status: int) -> None:
        if status not in (SUCCESS, OPERATION_SUCCEEDED):
            raise Error(f"libpmix could not {action}: {self.describe(status)}")

    def _wait(self, function: Any, *arguments: object) -> None:
        statuses: SimpleQueue[int] = SimpleQueue()
        done = ffi.callback("done_t", lambda status, _: statuses.put(status))
        self._kept.append(done)
        self._check("register the job", function(*arguments, done, ffi.NULL) or statuses.get())

    def _proc(self, rank: int) -> object:
        return ffi.new("proc_t *", (self._namespace, rank))

    def _rank(self, proc: Any) -> int | None:
        return int(proc.rank) if ffi.string(proc.nspace) == self._namespace else None

    def _infos(self, infos: Sequence[Info]) -> object:
        array = ffi.new(self._info_type + "[]", len(infos))
        self._kept.append(array)
        for entry, (key, kind, value) in zip(array, infos, strict=True):
            entry.key, entry.value.type, data = key.encode(), kind, entry.value.data
            if kind == BOOL:
                data.flag = value
            elif kind == UINT16:
                data.uint16 = value
            elif kind in (UINT32, PROC_RANK):
                data.uint32 = value
            elif kind == STRING:
                data.pointer = self._keep(ffi.new("char[]", os.fsencode(value)))
            else:
                data.pointer = self._keep(ffi.new("data_array_t *", (INFO, len(value), self._infos(value))))
        return array

    def _keep(self, pointer: object) -> object:
        self._kept.append(pointer)
        return pointer

    def _reply(self, done: Any, token: object) -> Reply:
        def reply(status: int, data: bytes) -> None:
            copy = ffi.new("char[]", data) if data else ffi.NULL
            done(status, copy, len(data), token, self._release, self._lend(copy))

        return reply

    def _lend(self, thing: object) -> object:
        token = ffi.cast("void *", next(self._tokens))
        self._lent[token] = thing
        return token

    def _forget(self, token: object) -> None:
        del self._lent[token]

    def _pass_on_found(self, status: int, data: object, size: int, token: object) -> None:
        self._lent.pop(token)(status, _copy(data, size))


def _copy(data: object, size: int) -> bytes:
    return bytes(ffi.buffer(data, size)) if size else b""
