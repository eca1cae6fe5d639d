"""Banks take only their members' jobs, hold them to their limits, and are charged once for each attempt.

All is worked out from the eventlogs and the configuration, with none of the plugin's code.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from math import inf, isclose
from typing import Any, NamedTuple

from fluxlite.config.banks import Bank, BankLimits
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.sim.checks.books import EVERY, UserLimits
from fluxlite.sim.checks.check import Check, Sampler
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.disk import Saved
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt, History, Violation

HOUR_S, DAY_S = 3600, 86400

Banks = dict[str, Bank]
Scope = tuple[str, int | None]  # A bank and all under it, or one user in just that bank.


class Part(NamedTuple):
    """Some of an attempt's nodes, which were freed together or are still held."""

    job: int
    start: float
    end: float
    cores: int
    gpus: float


def _parts(job: History) -> Iterator[Part]:
    for attempt in job.attempts:
        for end, ranks in [*attempt.freed, (inf, attempt.held)]:
            if ranks and attempt.t_alloc is not None:
                part = attempt.resources.only(ranks)
                yield Part(job.id, attempt.t_alloc, end, part.ncores, part.gpu_amount)


def _scopes(banks: Banks, name: str, userid: int | None) -> dict[Scope, BankLimits]:
    """Those that a job is in, from the narrowest."""
    scopes: dict[Scope, BankLimits] = {(name, userid): banks[name].per_user}
    above: str | None = name
    while above is not None:
        scopes[above, None], above = banks[above], banks[above].parent
    return scopes


class BankRules(UserLimits):
    """It shares the look for jobs that are kept back though there is room."""

    feature = "Banks"

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.is_on &= "Banks" in world.scenario.features  # A world that a test scripts has no banks.
        self._in_force: list[Banks] = []  # At some time since the leader last settled.
        self._durations: dict[int, list[float]] = defaultdict(list)  # Each time limit that a job has had.

    def _bank(self, id: int) -> str:
        return str(self._asked[id].system.get("bank", ""))

    def _within(self, banks: Banks, scope: Scope) -> list[History]:
        jobs = self.record.audit.jobs.values()
        return [job for job in jobs if scope in _scopes(banks, self._bank(job.id), job.userid)]

    def requested(self, request: object) -> None:
        if self.world.leader is not None and self.world.leader.config.banks not in self._in_force:
            self._in_force.append(self.world.leader.config.banks)

    def committed(self, news: list[tuple[Attempt, Entry]], saved: list[Saved]) -> None:
        self.requested(None)
        for attempt, entry in news:
            job, bank = self.record.audit.jobs[attempt.job], self._bank(attempt.job)
            if entry.name == "submit":
                self._durations[job.id].append(self.other(Jobs).submitted[job.id].duration)
                if not any(bank in banks and job.userid in banks[bank].users for banks in self._in_force):
                    self.fail("access", f"user {job.userid} has a job in bank '{bank}'", job.id)
                    return
            elif entry.name == "jobspec-update" and "attributes.system.duration" in entry.context:
                self._durations[job.id].append(entry.context["attributes.system.duration"])
        for attempt, entry in news:
            job = self.record.audit.jobs[attempt.job]
            if entry.name == "submit" or (entry.name == "alloc" and attempt.held):
                excesses = [next(self._excesses(banks, job, attempt, entry), "") for banks in self._in_force]
                if all(excesses):
                    self.fail("order", f"with job {f58(job.id)}, {excesses[0]}", job.id)

    def _excesses(self, banks: Banks, job: History, attempt: Attempt, entry: Entry) -> Iterator[str]:
        for scope, limits in _scopes(banks, self._bank(job.id), job.userid).items():
            if entry.name == "submit":
                if (most := limits.max_active_jobs) is not None and job.state != "INACTIVE":
                    count = sum(each.state != "INACTIVE" for each in self._within(banks, scope))
                    yield from [f"{scope} has {count} active jobs"] * (count > most)
                continue
            jobs, given = self._within(banks, scope), attempt.resources
            if len(self._in_force) > 1 and attempt.grant:  # A later grant may have been under other limits.
                jobs = [each for each in jobs if each.attempts[-1].grant <= attempt.grant]
            yield from self._over(scope, limits, jobs, (1, given.ncores, given.ngpus), counted=True)
            for field, hours in _budgets(limits):
                seconds = self._committed_s(jobs, field, entry.timestamp)
                if (given.ncores if field == "cores" else given.ngpus) and seconds > hours * HOUR_S + 1.1:
                    yield f"{scope} has given out {seconds:.1f} s of {field}, of {hours * HOUR_S:.0f}"

    def _over(
        self, scope: Scope, limits: BankLimits, jobs: list[History], needs: tuple[int, ...], counted: bool
    ) -> Iterator[str]:
        held = [last.resources.only(last.held) for job in jobs if (last := job.attempts[-1]).held]
        used = len(held), sum(each.ncores for each in held), sum(each.ngpus for each in held)
        bounds = limits.max_running_jobs, limits.max_cores, limits.max_gpus
        for need, taken, most in zip(needs, used, bounds, strict=True):
            if need and most is not None and taken + (0 if counted else need) > most:
                yield f"{scope} holds {used}, and is limited to {bounds}"

    def _committed_s(self, jobs: list[History], field: str, time: float, at_most: bool = False) -> float:
        """What was spent by then, and what the jobs that were running would spend by their limits."""
        total = 0.0
        for part in (part for job in jobs for part in _parts(job) if part.start <= time):
            seconds, limits_s = min(part.end, time) - part.start, self._durations[part.job]
            if part.end >= time:
                unfreed_s = min(limits_s) if part.end > time else min(*limits_s, seconds)
                seconds = max(*limits_s, seconds) + 1 if at_most else unfreed_s
            total += getattr(part, field) * seconds + at_most
        return total

    def settled(self, leader: SimBroker) -> None:
        self._in_force = [leader.config.banks]
        super().settled(leader)

    def _has_room(self, job: History, used: list[int]) -> bool:
        asked, banks = self._asked[job.id], self._in_force[-1]
        if self._is_size_open(asked) or "user-limits" in self._settings.plugins:
            return False
        needs = 1, asked.slots * asked.cores, asked.slots * asked.gpus
        for scope, limits in _scopes(banks, self._bank(job.id), job.userid).items():
            jobs = self._within(banks, scope)
            if any(self._over(scope, limits, jobs, needs, counted=False)):
                return False
            for field, hours in _budgets(limits):
                need_s = needs[1 if field == "cores" else 2] * asked.duration + 2
                if self._committed_s(jobs, field, self.now(), at_most=True) + need_s > hours * HOUR_S:
                    return False
        return True


def _budgets(limits: BankLimits) -> list[tuple[str, float]]:
    budget = limits.budget
    given = [("cores", budget.core_hours), ("gpus", budget.gpu_hours)] if budget else []
    return [(field, hours) for field, hours in given if hours is not None]


class BankBooks(Check):
    feature = "Banks"
    stock_only = True

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.is_on &= "Banks" in world.scenario.features
        self._asked = self.other(Jobs).asked
        self._sampler = Sampler()
        self._looked_at = 0
        self._day = world.clock.now // DAY_S  # Usage decays only from one day to the next.

    def settled(self, leader: SimBroker) -> None:
        record, banks, now = self.record, leader.config.banks, self.now()
        if record.commits < self._looked_at + EVERY or not self._sampler.is_due(len(record.audit.jobs)):
            return
        self._looked_at = record.commits
        if now // DAY_S != self._day or not (rows := self.peek("jobtap.call", plugin="banks", name="list")):
            return
        usage, spent = defaultdict[Scope, float](float), defaultdict[tuple[Scope, str], float](float)
        for job in record.audit.jobs.values():
            for scope in _scopes(banks, self._asked[job.id].system["bank"], job.userid):
                for part in _parts(job):
                    seconds = min(part.end, now) - part.start
                    usage[scope] += (part.cores + leader.config.priority.gpu_weight * part.gpus) * seconds
                    if part.end < inf:
                        spent[scope, "core-hours"] += part.cores * seconds
                        spent[scope, "GPU-hours"] += part.gpus * seconds
        for row in rows:
            scope = row["bank"], row["userid"]
            pairs = [(row["usage"], usage[scope])]
            pairs += [(each["spent"], spent[scope, each["unit"]]) for each in row["budgets"]]
            if not all(isclose(shown * HOUR_S, due, abs_tol=0.01) for shown, due in pairs):
                self.fail("shown", f"{scope} has used {[due for _, due in pairs]} s, and is charged {row}")
        self._check_ranks(banks, rows, usage)

    def _check_ranks(self, banks: Banks, rows: list[dict[str, Any]], usage: dict[Scope, float]) -> None:
        """Where two users' paths part, the side that has used less for its shares goes first."""
        shares = {(row["bank"], row["userid"]): row["shares"] for row in rows}
        for one, other in permutations([row for row in rows if row["userid"] is not None], 2):
            paths = [reversed(_scopes(banks, row["bank"], row["userid"])) for row in (one, other)]
            mine, theirs = next(pair for pair in zip(*paths, strict=False) if pair[0] != pair[1])
            is_owed_more = usage[mine] / shares[mine] + 0.02 < usage[theirs] / shares[theirs]
            if is_owed_more and one["fair_share"] <= other["fair_share"]:
                self.fail("order", f"{one} is owed more than {other}, and does not go first")

    def omissions(self) -> Iterator[Violation]:
        due: defaultdict[Scope, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for job in self.record.audit.jobs.values():
            totals = due[self._asked[job.id].system["bank"], job.userid]
            totals[0] += sum(bool(attempt.freed) for attempt in job.attempts)
            for part in (part for part in _parts(job) if part.end < inf):
                totals[1] += part.cores * (part.end - part.start)
                totals[2] += part.gpus * (part.end - part.start)
        if page := self.peek("job-list.usage", banks=True):
            for _, userid, *charged, bank in page["rows"]:
                due[bank, userid] = [
                    left - less for left, less in zip(due[bank, userid], charged, strict=True)
                ]
            for scope, left in due.items():
                if any(abs(each) > 0.01 for each in left):
                    yield Violation("shown", f"{scope} is not charged for {left} jobs, core- and GPU-seconds")
