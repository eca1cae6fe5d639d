"""Version 1 jobspecs (RFC 14 and 25): checked once, and boiled down to what the broker works with."""

import json
import re
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from fluxlite.errors import FormatError
from fluxlite.formats import amounts, constraint, duration, size
from fluxlite.formats.text import printable, quoted

MAX_COUNT = (1 << 31) - 1
MAX_DURATION_S = 1e12
MAX_CONSTRAINT_BYTES = 256 << 10
NOTIFY = ("end", "fail", "never")


class Shape(Struct, frozen=True, cache_hash=True, gc=False):
    """What a job asks of the scheduler. Jobs of equal shape fit in the same places."""

    nnodes: int  # 0 for any number
    nslots: int  # over the whole job: with nnodes, each node has nslots // nnodes
    cores_per_slot: int
    gpus_per_slot: int = 0
    exclusive: bool = False
    memory_per_node: int = 0  # bytes
    memory_per_core: int = 0
    constraint: str = ""  # canonical JSON
    pools: tuple[tuple[str, int], ...] = ()  # names and amounts: for the job, or on each of its nodes
    gpu_share: int = 0  # thousandths of the one GPU of each slot, or 0 for whole GPUs
    gpu_model: str = ""
    gpu_memory: int = 0  # the least bytes that each GPU must have

    @property
    def ncores(self) -> int:
        return self.nslots * self.cores_per_slot

    @property
    def ngpus(self) -> int:
        """For shares, the fewest GPUs that they could be packed onto."""
        if not self.gpu_share:
            return self.nslots * self.gpus_per_slot
        nnodes = self.nnodes or 1
        return nnodes * -(-(self.nslots // nnodes) // (amounts.WHOLE_GPU // self.gpu_share))

    @property
    def tells_gpus_apart(self) -> bool:
        """Whether a count of a node's free GPUs is too little to say if the job fits."""
        return bool(self.gpu_share or self.gpu_model or self.gpu_memory)


class Dependency(Struct, frozen=True):
    scheme: str
    value: str


LONGEST_LABEL = 255  # Of a bank or a project, as listings show it.


class Summary(Struct, frozen=True):
    """What the job manager needs of a jobspec. Its strings all encode as UTF-8."""

    shape: Shape
    ntasks: int  # a lower bound, if tasks go by node or core and the scheduler chooses how many
    name: str
    queue: str = ""
    duration: float = 0.0  # 0 for no limit
    cwd: str = ""  # to show: the jobspec has the exact bytes
    dependencies: tuple[Dependency, ...] = ()
    retries: int = 0
    run_duration: float | None = None  # set for a simulated job
    bypass: bool = False
    bank: str = ""
    project: str = ""
    notify: str = ""  # when to tell its user: one of NOTIFY, or '' for the site's choice
    preemptible_after: float | None = None  # None unless the job itself allows it
    preempt_signal: int = 0  # 0 for SIGTERM
    reservation: str = ""
    may_requeue: bool = True  # Otherwise a preemption ends it.


# The schema. Attributes are open to plugins' own keys, and the rest is closed.

_Count = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
_Bytes = Annotated[int, Meta(ge=0, le=size.MAX_BYTES)]
_Seconds = Annotated[float, Meta(ge=0, le=MAX_DURATION_S)]
_One = Meta(min_length=1, max_length=1)


class _Vertex(Struct, kw_only=True, forbid_unknown_fields=True):
    type: Literal["node", "slot", "core", "gpu"]
    count: _Count
    children: "list[_Vertex]" = field(name="with", default_factory=list)
    label: str | None = None
    unit: str = ""
    exclusive: bool = False


class _TaskCount(Struct, forbid_unknown_fields=True):
    per_slot: Annotated[int, Meta(ge=1, le=1)] | None = None
    total: _Count | None = None


class _Task(Struct, forbid_unknown_fields=True):
    command: str | Annotated[list[str], Meta(min_length=1)]
    slot: str
    count: _TaskCount


class _Job(Struct):
    name: str = ""


class _Memory(Struct, forbid_unknown_fields=True):
    per_node: _Bytes = 0
    per_core: _Bytes = 0


class _Needs(Struct, forbid_unknown_fields=True):
    pools: dict[str, Annotated[int, Meta(ge=1, le=size.MAX_BYTES)]] = {}
    gpu_share: float | None = None
    gpu_model: Annotated[str, Meta(max_length=LONGEST_LABEL)] = ""
    gpu_memory: _Bytes = 0


class _PerResource(Struct, forbid_unknown_fields=True):
    type: Literal["node", "core"]
    count: _Count = 1


class _ShellOptions(Struct, rename="kebab"):
    per_resource: _PerResource | None = None


class _Shell(Struct):
    options: _ShellOptions | None = None


class _Test(Struct):
    run_duration: _Seconds | str | None = None


class _Exec(Struct):
    test: _Test | None = None


class _System(Struct, rename="kebab"):
    duration: _Seconds
    cwd: str = ""
    queue: str = ""
    bank: Any = ""
    project: Any = ""
    environment: Any = None
    constraints: Any = None
    dependencies: tuple[Dependency, ...] = ()
    retry: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    job: _Job | None = None
    memory: _Memory | None = None
    needs: _Needs | None = None
    shell: _Shell | None = None
    exec: _Exec | None = None
    preemptible_after: Any = None  # Stored jobs may have anything in these: see `check_sharing`.
    preempt_signal: Any = None
    reservation: Any = ""
    requeue: Any = True
    notify: Any = None  # Any other value is for a site's own plugin.
    alloc_bypass: dict[Any, Any] | UnsetType = UNSET


SYSTEM_KEYS = frozenset(_System.__struct_encode_fields__)  # Any other is for a plugin.


class _Attributes(Struct, forbid_unknown_fields=True):
    system: _System
    user: dict[Any, Any] | None = None


class _Jobspec(Struct, forbid_unknown_fields=True):
    version: int
    resources: Annotated[list[_Vertex], _One]
    tasks: Annotated[list[_Task], _One]
    attributes: _Attributes


def summarize(document: object) -> Summary:
    """Check a whole jobspec. An error names the path of what is wrong."""
    jobspec = _convert(document)
    [task], system = jobspec.tasks, jobspec.attributes.system
    shape = _shape(jobspec.resources[0], task.slot, system)
    command = [task.command] if isinstance(task.command, str) else task.command
    if not command[0]:
        raise FormatError("tasks[0].command must name a program")
    _check_bytes("".join(command), "tasks[0].command")
    _check_bytes(system.cwd, "attributes.system.cwd")
    if system.cwd and not system.cwd.startswith("/"):
        raise FormatError("attributes.system.cwd must be an absolute path")
    if system.environment is not None:
        check_environment(system.environment)
    name = system.job.name if system.job else ""
    _check_bytes(name, "attributes.system.job.name")
    return Summary(
        shape=shape,
        ntasks=_ntasks(task.count, shape, system),
        name=_as_utf8(name or default_name(command)),
        queue=_as_utf8(system.queue),
        duration=system.duration,
        cwd=_as_utf8(system.cwd),
        dependencies=tuple([Dependency(_as_utf8(d.scheme), _as_utf8(d.value)) for d in system.dependencies]),
        retries=system.retry,
        run_duration=_run_duration(system),
        bypass=system.alloc_bypass is not UNSET,
        bank=_label(system.bank),
        project=_label(system.project),
        notify=system.notify if system.notify in NOTIFY else "",
        preemptible_after=_seconds(system.preemptible_after),
        preempt_signal=_signal(system.preempt_signal),
        reservation=_label(system.reservation),
        may_requeue=system.requeue is not False,
    )


def check_sharing(system: dict[str, Any]) -> None:
    """For a new job. `summarize` passes over these mistakes, since it reads jobs of earlier releases too."""
    if (after := system.get("preemptible-after")) is not None and _seconds(after) is None:
        raise FormatError("attributes.system.preemptible-after must be a number of seconds, 0 or more")
    if (number := system.get("preempt-signal")) is not None and not _signal(number):
        raise FormatError("attributes.system.preempt-signal must be a signal's number, from 1 to 64")
    if (name := system.get("reservation")) and not _label(name):
        raise FormatError("attributes.system.reservation must be a name")


def _seconds(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= MAX_DURATION_S else None


def _signal(value: object) -> int:
    return value if type(value) is int and 1 <= value <= 64 else 0


def _label(value: object) -> str:
    """`-S bank=7` gives a number. Other values are left to a site's plugins."""
    return _as_utf8(str(value)[:LONGEST_LABEL]) if value != "" and type(value) in (str, int) else ""


def default_name(command: list[str]) -> str:
    return command[0].rpartition("/")[2] or command[0]


def check_environment(document: object) -> None:
    """Refuse variables that no process could be given. A value is a string, or null to unset."""
    if not isinstance(document, dict):
        raise FormatError("the environment must be an object")
    try:  # The usual case, with no loop in Python.
        names = "".join(document)
        if "=" not in names and "" not in document:
            _check_bytes(names + "".join(document.values()), "the environment")
            return
    except (TypeError, FormatError):
        pass
    for name, value in document.items():
        what = f"the environment variable {quoted(str(name))}"
        if not isinstance(name, str) or not name or "=" in name:
            raise FormatError(f"{what} needs a name, with no '=' in it")
        if not isinstance(value, str | None):
            raise FormatError(f"{what} must be a string")
        _check_bytes(name + (value or ""), what)


def _check_bytes(text: str, what: str) -> None:
    """Refuse what cannot be handed to the kernel as a C string."""
    if "\0" in text:
        raise FormatError(f"{what} must not hold a NUL character")
    if not text.isascii():
        try:
            text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise FormatError(f"{what} holds half of a surrogate pair") from None


def _as_utf8(text: str) -> str:
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


_shared_shape = lru_cache(maxsize=512)(Shape)


def _shape(top: _Vertex, label: str, system: _System) -> Shape:
    nnodes, slot, path = 0, top, "resources[0]"
    if top.type == "node":
        if [child.type for child in top.children] != ["slot"]:
            raise FormatError("resources[0].with must hold one slot")
        nnodes, slot, path = top.count, top.children[0], "resources[0].with[0]"
    elif top.type != "slot":
        raise FormatError("resources[0].type must be node or slot")
    if slot.label is None:
        raise FormatError(f"{path}.label is missing")
    if slot.label != label:
        raise FormatError(f"tasks[0].slot must be {quoted(slot.label)}, the label of the slot")

    counts = {leaf.type: leaf.count for leaf in slot.children if not leaf.children}
    cores, gpus = counts.get("core", 0), counts.get("gpu", 0)
    if not cores or len(slot.children) != (2 if gpus else 1):
        raise FormatError(f"{path}.with must hold a core, perhaps a gpu, and nothing else")
    nslots = slot.count * (nnodes or 1)
    if nslots * max(cores, gpus) > MAX_COUNT:
        raise FormatError(f"resources is unsatisfiable: the limit is {MAX_COUNT} cores or GPUs")

    per_node, per_core = (system.memory.per_node, system.memory.per_core) if system.memory else (0, 0)
    if per_node and per_core:
        raise FormatError("attributes.system.memory must have per_node or per_core, not both")
    exclusive = top.type == "node" and top.exclusive
    needs = _needs(system.needs, gpus) if system.needs else ()
    return _shared_shape(
        nnodes, nslots, cores, gpus, exclusive, per_node, per_core, _constraint(system), *needs
    )


def _needs(needs: _Needs, gpus_per_slot: int) -> tuple[tuple[tuple[str, int], ...], int, str, int]:
    """The last four fields of a `Shape`."""
    path = "attributes.system.needs"
    if len(needs.pools) > amounts.MOST_POOLS:
        raise FormatError(f"{path}.pools has more than the limit of {amounts.MOST_POOLS} pools")
    if needs.gpu_share is not None and gpus_per_slot != 1:
        raise FormatError(f"{path}.gpu_share needs a slot with one GPU")
    if (needs.gpu_model or needs.gpu_memory) and not gpus_per_slot:
        raise FormatError("a GPU's model or memory is asked for, but no GPU: give -g")
    try:
        pools = sorted([(amounts.check_pool_name(name), amount) for name, amount in needs.pools.items()])
        share = 0 if needs.gpu_share is None else amounts.parse_share(str(needs.gpu_share))
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    return tuple(pools), share, _as_utf8(needs.gpu_model), needs.gpu_memory


def _constraint(system: _System) -> str:
    if system.constraints in (None, {}):
        return ""
    try:
        constraint.check(system.constraints)
    except FormatError as error:
        raise FormatError(f"attributes.system.constraints: {error}") from None
    text = json.dumps(system.constraints, separators=(",", ":"))
    if len(text) > MAX_CONSTRAINT_BYTES:
        limit = size.encode(MAX_CONSTRAINT_BYTES)
        raise FormatError(f"attributes.system.constraints is larger than the limit of {limit}")
    return text


def _ntasks(count: _TaskCount, shape: Shape, system: _System) -> int:
    if (count.per_slot is None) == (count.total is None):
        raise FormatError("tasks[0].count must have either per_slot or total")
    each = system.shell.options.per_resource if system.shell and system.shell.options else None
    if each is None:
        ntasks = count.total or shape.nslots
        if ntasks < shape.nnodes:
            raise FormatError(f"tasks[0].count.total must be at least {shape.nnodes}, one for each node")
        return ntasks
    ntasks = each.count * (max(shape.nnodes, 1) if each.type == "node" else shape.ncores)
    if ntasks > MAX_COUNT:
        raise FormatError(f"attributes.system.shell.options.per-resource: the limit is {MAX_COUNT} tasks")
    return ntasks


def _run_duration(system: _System) -> float | None:
    if system.exec is None or system.exec.test is None:
        return None
    given = system.exec.test.run_duration
    if not isinstance(given, str):
        return system.duration if given is None else given
    try:
        return min(duration.parse(given), MAX_DURATION_S)
    except FormatError as error:
        raise FormatError(f"attributes.system.exec.test.run_duration: {error}") from None


def _convert(document: object) -> _Jobspec:
    # First, since a jobspec of another version would fail in some less helpful way.
    if isinstance(document, dict) and document.get("version", 1) != 1:
        raise FormatError("version must be 1")
    try:
        return msgspec.convert(document, _Jobspec)
    except msgspec.ValidationError as error:
        raise FormatError(_reworded(str(error))) from None
    except UnicodeError:
        raise FormatError("the jobspec has a key or a type that is not UTF-8") from None
    except (RecursionError, OverflowError):
        raise FormatError("the jobspec is nested too deeply, or has too large a number") from None


# msgspec's complaints, as what follows the path in ours.
_WORDINGS = (
    (r"Object missing required field `(.*)`", r".\1 is missing"),
    (r"Object contains unknown field `(.*)`", r".\1 is not a key of a version 1 jobspec"),
    (r"Expected `array` of length >= 1", r" must not be empty"),
    (r"Expected `array` of length <= 1", r" must have only one item"),
    (r"Expected `\w+` >= (\d+)\S*", r" must be at least \1"),
    (r"Expected `\w+` <= (\d+)\S*", r" must be at most \1"),
    (r"Invalid enum value (.*)", r" cannot be \1"),
    (r"(.*)", r": \1"),
)
_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}


def _reworded(message: str) -> str:
    problem, _, path = printable(message).partition(" - at `$")
    if kinds := re.fullmatch(r"Expected `(.*)`, got `(.*)`", problem):
        wanted = " or ".join(_KINDS.get(kind, kind) for kind in kinds[1].split(" | ") if kind != "null")
        ending = f" must be {wanted}"
    else:
        ending = next(m.expand(ours) for theirs, ours in _WORDINGS if (m := re.fullmatch(theirs, problem)))
    where = path.removesuffix("`") or ("" if ending.startswith(".") else "the jobspec")
    return (where + ending).removeprefix(".")[:200]
