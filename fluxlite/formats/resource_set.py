"""R: particular cores, GPUs and memory on particular ranks (RFC 20), and units of pools."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from fluxlite.errors import FormatError
from fluxlite.formats import amounts, constraint, document, hostlist, idset, size
from fluxlite.formats.rank_mask import NO_RANKS, Ranks, ranks_below

_T = TypeVar("_T")

_NO_PROPERTIES: Mapping[str, Ranks] = MappingProxyType({})

# The eight characters "16777215" make a mask of 2 MiB, so the size of the text bounds nothing.
_MAX_MASK_BITS = 1 << 30


class Group(NamedTuple):
    """Ranks that each have the same resources. All but the memory, in bytes, are masks."""

    ranks: Ranks
    cores: int
    gpus: int = 0
    memory: int = 0


class Units(NamedTuple):
    """So much of a pool."""

    pool: str
    amount: int
    total: int  # What the pool had when they were granted. Totals change, and `audit` needs to know.
    ranks: Ranks = NO_RANKS  # It is held on each of these. None, for a pool of the whole instance.


class GpuShare(NamedTuple):
    """So much of one GPU, on each of some ranks."""

    ranks: Ranks
    gpu: int
    thousandths: int


class ResourceSet:
    """Groups that have no rank in common. Treat it as immutable.

    `nodelist` is a hostlist of the ranks' names in order of rank, `properties` gives the mask of the ranks
    that have each, and a time of 0.0 is unset. If there are `gpu_shares`, they cover all the GPUs in the
    groups. So a reader that knows nothing of shares takes those GPUs for held, which is safe.
    """

    __slots__ = (
        "expiration",
        "gpu_shares",
        "groups",
        "ncores",
        "ngpus",
        "nnodes",
        "nodelist",
        "pools",
        "properties",
        "ranks",
        "starttime",
    )

    def __init__(
        self,
        groups: tuple[Group, ...],
        nodelist: str = "",
        properties: Mapping[str, Ranks] | None = None,
        starttime: float = 0.0,
        expiration: float = 0.0,
        pools: tuple[Units, ...] = (),
        gpu_shares: tuple[GpuShare, ...] = (),
    ) -> None:
        self.groups = groups
        self.pools = pools
        self.gpu_shares = gpu_shares
        self.nodelist = nodelist
        self.properties = properties or _NO_PROPERTIES
        self.starttime = starttime
        self.expiration = expiration
        ranks, nnodes, ncores, ngpus = NO_RANKS, 0, 0, 0
        for having, cores, gpus, _ in groups:
            ranks = ranks | having if ranks else having  # one group's mask is shared, not copied
            count = having.bit_count()
            nnodes += count
            ncores += count * cores.bit_count()
            ngpus += count * gpus.bit_count()
        self.ranks = ranks
        self.nnodes = nnodes
        self.ncores = ncores
        self.ngpus = ngpus

    @property
    def memory(self) -> int:
        """Bytes, over all ranks."""
        return sum([group.ranks.bit_count() * group.memory for group in self.groups])

    @property
    def gpu_amount(self) -> float:
        """Like `ngpus`, but a share counts as its part of one."""
        if not self.gpu_shares:
            return self.ngpus
        return sum([ranks.bit_count() * each for ranks, _, each in self.gpu_shares]) / amounts.WHOLE_GPU

    def gpu_parts(self) -> tuple[GpuShare, ...]:
        """Return what is held of each GPU, whether that is a share or the whole."""
        return self.gpu_shares or tuple(
            GpuShare(ranks, gpu, amounts.WHOLE_GPU)
            for ranks, _, gpus, _ in self.groups
            for gpu in idset.members(gpus)
        )

    def on(self, rank: int) -> Group | None:
        """Return the group that a rank is in."""
        for group in self.groups:
            if group.ranks >> rank & 1:
                return group
        return None

    def only(self, ranks: Ranks) -> ResourceSet:
        """Return the part of this set that is on a mask of ranks. The instance's pools stay with any part."""
        ranks &= self.ranks
        if ranks == self.ranks:
            return self
        groups = tuple(g._replace(ranks=g.ranks & ranks) for g in self.groups if g.ranks & ranks)
        part = ResourceSet(
            groups, self._names(ranks), self._properties_on(ranks), self.starttime, self.expiration
        )
        if ranks and (self.pools or self.gpu_shares):
            part.pools = tuple(
                u._replace(ranks=u.ranks & ranks) for u in self.pools if u.ranks & ranks or not u.ranks
            )
            part.gpu_shares = tuple(
                s._replace(ranks=s.ranks & ranks) for s in self.gpu_shares if s.ranks & ranks
            )
        return part

    def freed_by_keeping(self, ranks: Ranks) -> ResourceSet:
        """Return what `only(ranks)` leaves out."""
        if not ranks & self.ranks:
            return self
        freed = self.only(~ranks).timed(self.starttime, self.expiration)
        freed.pools = tuple(units for units in freed.pools if units.ranks)
        return freed

    def _names(self, ranks: Ranks) -> str:
        if not (ranks and self.nodelist):
            return ""
        places = []
        for run in idset.runs(ranks):
            place = (self.ranks & ranks_below(run.start)).bit_count()
            places.append(range(place, place + len(run)))
        return _hosts(self.nodelist).encode(Ranks(idset.mask_of(places)))

    def _properties_on(self, ranks: Ranks) -> dict[str, Ranks]:
        return {name: having & ranks for name, having in self.properties.items() if having & ranks}

    def timed(self, starttime: float, expiration: float) -> ResourceSet:
        """Return the same resources, valid between other times."""
        new = ResourceSet.__new__(ResourceSet)  # Every job comes here, and need not be counted again.
        new.starttime, new.expiration = starttime, expiration
        new.groups, new.pools, new.gpu_shares = self.groups, self.pools, self.gpu_shares
        new.ranks, new.nodelist, new.properties = self.ranks, self.nodelist, self.properties
        new.nnodes, new.ncores, new.ngpus = self.nnodes, self.ncores, self.ngpus
        return new

    def __eq__(self, other: object) -> bool:
        """Sets are equal however their ranks are parted into groups."""
        if not isinstance(other, ResourceSet):
            return NotImplemented
        return self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash((self.ranks, self.nodelist))

    def _meaning(self) -> tuple[object, ...]:
        ranks_with: dict[tuple[int, ...], Ranks] = {}
        for group in self.groups:
            if group.ranks:
                ranks_with[group[1:]] = ranks_with.get(group[1:], NO_RANKS) | group.ranks
        properties, counted = self._properties_on(self.ranks), (sorted(self.pools), sorted(self.gpu_shares))
        return ranks_with, self.nodelist, properties, self.starttime, self.expiration, counted

    def __reduce__(self) -> tuple[object, ...]:
        times, counted = (self.starttime, self.expiration), (self.pools, self.gpu_shares)
        return ResourceSet, (self.groups, self.nodelist, {**self.properties}, *times, *counted)

    def __repr__(self) -> str:
        return f"<ResourceSet {self.encode().decode()}>"

    def encode(self, write_time: Callable[[float], str] = repr) -> bytes:
        """Write R as compact JSON. Every job pays for this, so the text is put together directly."""
        entries = ",".join(filter(None, map(_encode_group, self.groups)))
        nodelist = encode_basestring_ascii(self.nodelist) if self.nodelist else ""
        properties = ""
        if self.properties and (held := self._properties_on(self.ranks)):
            pairs = [f'{json.dumps(name)}:"{idset.from_mask(ranks)}"' for name, ranks in held.items()]
            properties = f',"properties":{{{",".join(pairs)}}}'
        counted = self._encode_counted() if self.pools or self.gpu_shares else ""
        return (
            f'{{"version":1,"execution":{{"R_lite":[{entries}],"nodelist":[{nodelist}]{properties}{counted},'
            f'"starttime":{write_time(self.starttime)},"expiration":{write_time(self.expiration)}}}}}'
        ).encode()

    def _encode_counted(self) -> str:
        pools = [
            {"name": name, "amount": amount, "total": total} | ({"rank": idset.from_mask(on)} if on else {})
            for name, amount, total, on in self.pools
        ]
        shares = [
            {"rank": idset.from_mask(ranks), "gpu": gpu, "thousandths": thousandths}
            for ranks, gpu, thousandths in self.gpu_shares
        ]
        lists = {"pools": pools, "gpu_shares": shares}.items()
        return "".join([f',"{key}":{json.dumps(some, separators=(",", ":"))}' for key, some in lists if some])

    def to_json(self) -> dict[str, Any]:
        """Return R as plain dicts and lists."""
        return dict(json.loads(self.encode()))

    @classmethod
    def decode(cls, text: bytes | str) -> ResourceSet:
        """Read and check R as JSON text."""
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        try:
            parsed = document.parse_json(data)
        except FormatError as error:
            raise FormatError(f"invalid R: {error}") from None
        return cls.from_json(parsed)

    @classmethod
    def from_json(cls, parsed: object) -> ResourceSet:
        """Check R that has been parsed already. Keys that we do not know are dropped."""
        try:
            return _Reader().resource_set(parsed)
        except FormatError as error:
            raise FormatError(f"invalid R: {error}") from None


@lru_cache(maxsize=1024)
def _encode_group(group: Group) -> str:
    """The same few cores of the same few nodes come round again and again. With no ranks, it is ''."""
    ranks, cores, gpus, memory = group
    return f'{{"rank":"{idset.from_mask(ranks)}",{_contents(cores, gpus, memory)}}}' if ranks else ""


@lru_cache(maxsize=1024)
def _contents(cores: int, gpus: int, memory: int) -> str:
    gpu = f',"gpu":"{idset.from_mask(gpus)}"' if gpus else ""
    # Memory stands beside "children", not in it, where a reader would take it for an idset.
    ours = f',"memory":{memory}' if memory else ""
    return f'"children":{{"core":"{idset.from_mask(cores)}"{gpu}}}{ours}'


@lru_cache(maxsize=8)
def _hosts(nodelist: str) -> hostlist.Hosts:
    """A job is released rank by rank, so the same list is asked for again and again."""
    return hostlist.Hosts(hostlist.decode(nodelist))


def _expect(kind: type[_T], value: object, path: str) -> _T:
    if not isinstance(value, kind):
        names: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
        raise FormatError(f"{path} must be {names[kind]}")
    return value


def _number(value: object, least: int, most: int, path: str) -> int:
    if type(value) is not int or not least <= value <= most:
        raise FormatError(f"{path} must be a whole number from {least} to {most}")
    return value


def _check_shares(resources: ResourceSet) -> None:
    left = resources.ngpus
    seen: dict[int, Ranks] = {}
    for ranks, gpu, _ in resources.gpu_shares:
        having = sum([group.ranks for group in resources.groups if group.gpus >> gpu & 1], NO_RANKS)
        if ranks & (~having | seen.get(gpu, NO_RANKS)):
            raise FormatError(f"execution.gpu_shares has GPU {gpu} twice, or where execution.R_lite lacks it")
        seen[gpu] = seen.get(gpu, NO_RANKS) | ranks
        left -= ranks.bit_count()
    if seen and left:
        raise FormatError("execution.gpu_shares must cover every GPU in execution.R_lite")


class _Reader:
    def __init__(self) -> None:
        self._mask_bits = 0

    def resource_set(self, parsed: object) -> ResourceSet:
        top = _expect(dict, parsed, "the document")
        if top.get("version") != 1:
            raise FormatError("version must be 1")
        execution = _expect(dict, top.get("execution"), "execution")
        entries = _expect(list, execution.get("R_lite"), "execution.R_lite")
        names = _expect(list, execution.get("nodelist", []), "execution.nodelist")
        properties = _expect(dict, execution.get("properties", {}), "execution.properties")
        for name in properties:
            constraint.check_property(_expect(str, name, "the name of a property"))
        found = ResourceSet(
            tuple(self._group(entry, f"execution.R_lite[{i}]") for i, entry in enumerate(entries)),
            ",".join([_expect(str, name, "each item of execution.nodelist").strip() for name in names]),
            {
                name: Ranks(self._mask(ranks, "each of execution.properties"))
                for name, ranks in properties.items()
            },
            self._time(execution, "starttime"),
            self._time(execution, "expiration"),
        )
        if "pools" in execution:
            found.pools = tuple(map(self._units, _expect(list, execution["pools"], "execution.pools")))
            if any(units.ranks & ~found.ranks for units in found.pools):
                raise FormatError("execution.pools has a rank that execution.R_lite lacks")
        if "gpu_shares" in execution:
            shares = _expect(list, execution["gpu_shares"], "execution.gpu_shares")
            found.gpu_shares = tuple(map(self._share, shares))
            _check_shares(found)
        if found.ranks.bit_count() != found.nnodes:
            raise FormatError("execution.R_lite has a rank twice")
        if names and (nhosts := hostlist.count(found.nodelist)) != found.nnodes:
            raise FormatError(f"execution.nodelist has {nhosts} names for {found.nnodes} ranks")
        if any(ranks & found.ranks != ranks for ranks in found.properties.values()):
            raise FormatError("execution.properties has a rank that execution.R_lite lacks")
        if 0 < found.expiration < found.starttime:
            raise FormatError("execution.expiration is before execution.starttime")
        return found

    def _group(self, parsed: object, path: str) -> Group:
        entry = _expect(dict, parsed, path)
        children = _expect(dict, entry.get("children"), f"{path}.children")
        memory = entry.get("memory", 0)
        if type(memory) is not int or not 0 <= memory <= size.MAX_BYTES:
            raise FormatError(f"{path}.memory must be a number of bytes")
        ranks = Ranks(self._mask(entry.get("rank"), f"{path}.rank"))
        if not ranks:
            raise FormatError(f"{path}.rank must not be empty")
        cores = self._mask(children.get("core"), f"{path}.children.core")
        return Group(ranks, cores, self._mask(children.get("gpu", ""), f"{path}.children.gpu"), memory)

    def _units(self, parsed: object) -> Units:
        path = "execution.pools[]"
        entry = _expect(dict, parsed, path)
        return Units(
            amounts.check_pool_name(_expect(str, entry.get("name"), f"{path}.name")),
            _number(entry.get("amount"), 1, size.MAX_BYTES, f"{path}.amount"),
            _number(entry.get("total"), 0, size.MAX_BYTES, f"{path}.total"),
            Ranks(self._mask(entry.get("rank", ""), f"{path}.rank")),
        )

    def _share(self, parsed: object) -> GpuShare:
        path = "execution.gpu_shares[]"
        entry = _expect(dict, parsed, path)
        return GpuShare(
            Ranks(self._mask(entry.get("rank"), f"{path}.rank")),
            _number(entry.get("gpu"), 0, size.MAX_BYTES, f"{path}.gpu"),
            _number(entry.get("thousandths"), 1, amounts.WHOLE_GPU, f"{path}.thousandths"),
        )

    def _mask(self, value: object, path: str) -> int:
        text = _expect(str, value, path)
        try:
            mask = idset.to_mask(text)
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from None
        self._mask_bits += mask.bit_length()
        if self._mask_bits > _MAX_MASK_BITS:
            raise FormatError(f"its idsets together span more than the limit of {_MAX_MASK_BITS} ids")
        return mask

    @staticmethod
    def _time(execution: Mapping[str, Any], key: str) -> float:
        value = execution.get(key, 0.0)
        if type(value) not in (int, float) or not 0 <= value < 1e308:
            raise FormatError(f"execution.{key} must be a number of seconds since 1970")
        return float(value)
