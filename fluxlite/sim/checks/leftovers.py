"""When all has ended, no module remembers a job in its memory, or in the values that it has saved."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from functools import cache

from fluxlite.broker.call import Call
from fluxlite.broker.core import Broker
from fluxlite.formats.jobid import f58
from fluxlite.sim.checks.check import Check
from fluxlite.sim.eventlogs.history import Violation

OURS = "fluxlite.plugins.", "fluxlite.messages.", "fluxlite.broker.overlay."
# Each is emptied when it is next used, or by a timer, or is part of a job that is remembered as the last.
BOUNDED = "Walks._ids", "Nodes._holders", "Job.preempted"


@cache
def _fields(kind: type) -> tuple[str, ...] | None:
    """Those that are in no `__dict__`. None for a type that is not looked into."""
    if not kind.__module__.startswith(OURS):
        return None
    return tuple(name for each in kind.__mro__ for name in vars(each).get("__slots__", ()))


def remembered(roots: Iterable[object], jobs: Container[int]) -> Iterator[tuple[str, int]]:
    """Each attribute with a collection that names one of the jobs, or has a request or a count above 0."""
    todo: list[tuple[str, object, bool]] = [("", root, False) for root in roots]
    seen = set()
    while todo:
        where, value, is_item = todo.pop()
        if isinstance(value, int):
            if is_item and abs(value) in jobs:
                yield where, abs(value)
        elif isinstance(value, Call):
            if is_item:
                yield where, 0
        elif value and id(value) not in seen:
            seen.add(id(value))
            kind: type = type(value)
            if isinstance(value, dict) and _is_counts(value) and any(value.values()):
                yield where, 0
            elif isinstance(value, dict):
                todo += [(where, item, True) for item in (*value, *value.values())]
            elif isinstance(value, list | set | tuple | deque):
                todo += [(where, item, True) for item in value]
            elif (slots := _fields(kind)) is not None:
                for name in (*slots, *getattr(value, "__dict__", ())):
                    if (place := f"{kind.__name__}.{name}") not in BOUNDED:
                        is_id = is_item and name in ("id", "job")
                        todo.append((where if is_id else place, getattr(value, name, None), is_id))


def _is_counts(value: object) -> bool:
    return isinstance(value, Counter) or (isinstance(value, defaultdict) and value.default_factory is int)


def parts_of(broker: Broker) -> Iterator[object]:
    yield from (host.module for host in broker.modules.values())
    yield from (getattr(service.method, "__self__", None) for service in broker.services.values())


class Leftovers(Check):
    stock_only = True

    def omissions(self) -> Iterator[Violation]:
        # A few ids could pass for a count, or for so many GiB.
        jobs = {id for id in self.record.audit.jobs if id % (1 << 30) >= 1 << 16}
        for machine in self.world.machines:
            for where, job in remembered(parts_of(machine.broker) if machine.broker else (), jobs):
                what = f"job {f58(job)}" if job else "a request or a count"
                yield Violation("tidy", f"{where} on rank {machine.rank} still has {what}", (job,))
        for module, key, value in self.world.disk.database.execute("SELECT module, key, value FROM state"):
            named = jobs & {int(number) for number in re.findall(r"\d+", f"{key} {value!r}")}
            is_owed = key.startswith("raise.") or (key in ("drains", "pool-totals") and value != b"{}")
            if is_owed or (named and not key.startswith(("last-id", "reaped."))):
                yield Violation("tidy", f"{module} still has {value!r} saved as {key}", tuple(named))
