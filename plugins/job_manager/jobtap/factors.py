"""Priority as a weighted sum: of a job's urgency, and of the factors that plugins give."""

import math
from collections.abc import Callable
from typing import Any

from fluxlite.broker.module_context import Host
from fluxlite.errors import Error
from fluxlite.formats.text import nearest, quoted
from fluxlite.plugins.job_manager.jobtap.containment import Failed
from fluxlite.plugins.job_manager.jobtap.plugin import Callback
from fluxlite.plugins.job_manager.jobtap.topics import FACTOR
from fluxlite.plugins.job_manager.model.job import MAX_PRIORITY, Job

Ask = Callable[[Callback, Job], Any]

_HIGHEST = MAX_PRIORITY - 1.0


class Factors:
    def __init__(self, host: Host, callbacks: list[Callback]) -> None:
        self._host = host
        self._by_name = {callback.topic.removeprefix(FACTOR): callback for callback in callbacks}
        self._weigh()

    def _weigh(self) -> None:
        self._table = table = self._host.config.priority
        self._of_urgency = float(table.weight("urgency"))
        self._terms = [
            (float(weight), callback)
            for name, callback in self._by_name.items()
            if (weight := table.weight(name))
        ]

    def total(self, job: Job, ask: Ask) -> int | None:
        """None if a plugin has failed. It is never 0 or the highest, which mean held and expedited."""
        if self._table is not self._host.config.priority:
            self._weigh()
        total = self._of_urgency * job.urgency
        for weight, callback in self._terms:
            if (value := ask(callback, job)) is Failed:
                return None
            total += weight * value
        return math.floor(total + 0.5) if 1.0 <= total < _HIGHEST else int(_HIGHEST) if total > 1 else 1

    def explain(self, job: Job, ask: Ask) -> str:
        terms = [f"urgency {job.urgency} * {self._of_urgency:,.10g}"]

        def note(callback: Callback, job: Job) -> Any:
            if (value := ask(callback, job)) is not Failed:
                name = callback.topic.removeprefix(FACTOR)
                terms.append(f"{name} {value:.4g} * {self._table.weight(name):,.10g}")
            return value

        if (total := self.total(job, note)) is None:
            return ""
        soon = "" if total == job.priority else f", and when it is next worked out will be {total:,}"
        return f"Its priority is {job.priority:,}{soon}: {' + '.join(terms)}."

    def idle_weights(self) -> list[str]:
        """A warning for each weight that no plugin has a factor for."""
        known = ["urgency", *self._by_name]
        return [
            f"priority.weights has {quoted(name)}, and no plugin gives that factor{nearest(name, known)}"
            for name in self._host.config.priority.weights
            if name not in known
        ]


def check_factor(value: object) -> float:
    if value is None:
        return 0.0
    if not isinstance(value, int | float) or not -math.inf < value < math.inf:
        raise Error(f"a factor is a finite number, not {value!r}")
    return float(min(max(value, -MAX_PRIORITY), MAX_PRIORITY))
