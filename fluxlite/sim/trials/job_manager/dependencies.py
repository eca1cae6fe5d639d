"""A job waits for other jobs and for sweeps just as long as each scheme says, and is told why."""

from itertools import takewhile
from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, NO_JOB
from fluxlite.sim.trials.job_manager.sweep_record import SweepRecord, has_run
from fluxlite.sim.trials.job_manager.sweeps_and_jobs import MOST_ACTIVE, SweepsAndJobs
from fluxlite.sim.trials.trial import move

AWAITED = {
    "after": "start",
    "afterstart": "start",
    "afterany": "end",
    "afterok": "complete successfully",
    "afternotok": "fail",
    "afterexcept": "be ended by an exception",
}
MOST_NAMED = 5
UNUSED_ID = 1 << 20
Target = History | SweepRecord


class Wait:
    def __init__(self, scheme: str, target: Target, name: str = "") -> None:
        self.scheme, self.target = scheme, target
        self.value = f"{'sweep:' * isinstance(target, SweepRecord)}{f58(target.id)}"
        self.name = name or f"{scheme}={self.value}"

    @property
    def verdict(self) -> bool | None:
        return self.target.meets(self.scheme)

    def failure(self) -> str:
        if isinstance(target := self.target, SweepRecord):
            return f"dependency {self.name} failed: {target.ending()}"
        ran = "" if has_run(target) else " without running"
        return f"dependency {self.name} failed: it ended as {target.attempts[-1].result}{ran}"

    def __str__(self) -> str:
        awaited = f"{f58(self.target.id)} to {AWAITED[self.scheme]}"
        if isinstance(self.target, History):
            return f"job {awaited}"
        return f"sweep {awaited} ({self.target.pending} pending, {self.target.running} running)"


class Dependencies(SweepsAndJobs):
    moves = 45
    per_seed = 0.09
    plugins = ("dependency-after",)

    def prepare(self) -> dict[str, Any]:
        self._open: dict[int, list[Wait]] = {}
        self.shrink("plugins.job_manager.store.tails.LEAST_DEPENDENCIES", self.random.choice([4, 64]))
        return super().prepare()

    def _user(self) -> int:
        return OWNER if self.chance(0.85) else GUEST

    @move(4)
    def begin_sweep(self) -> None:
        userid = self._user()
        self.begin(
            userid, self.options(userid), self.random.randint(1, 3), step=self.random.choice([1, 1, 2])
        )

    @move(3)
    def submit_job(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE - 3)
        userid = self._user()
        self.submit(self.options(userid), userid, urgency=self.random.choice([0, 16]))

    def _refusal(self, userid: int, waits: list[Wait]) -> str:
        for wait in waits:
            if userid not in (OWNER, wait.target.userid):
                return DENIED
            if wait.verdict is False:
                return wait.failure()
        return ""

    def _targets(self) -> list[Target]:
        sweeps, jobs = list(self.sweeps.values())[-2:], list(self.jobs.values())[-6:]
        return [*sweeps, *sweeps, *[each for each in sweeps if not each.has_ended] * 3, *jobs]

    @move(10)
    def submit_dependent(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE)
        userid, waits = self._user(), dict[str, Wait]()
        for number in range(self.random.choice([1, 1, 1, 2, 3, 12])):
            wait = Wait(self.random.choice(list(AWAITED)), self.one_of(self._targets()))
            if not (number and self._refusal(userid, [wait])):
                waits[wait.name] = wait
        dependencies = [{"scheme": wait.scheme, "value": wait.value} for wait in waits.values()]
        spec = self.options(userid) | {"dependencies": dependencies}
        for id in self.submit(spec, userid, 1, self._refusal(userid, list(waits.values()))):
            self._open[id] = list(waits.values())

    @move(6)
    def submit_corresponding(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE - 2)
        sweep, userid = self.a_sweep(), self._user()
        value = f"{self.random.choice(['', 'sweep:'])}{f58(self.one_of(sweep.jobs).id)}"
        spec = self.options(userid) | {"dependencies": [{"scheme": "aftercorr", "value": value}]}
        if self.chance(0.3):
            waits = [Wait("afterok", sweep)]
            for id in self.submit(spec, userid, 1, self._refusal(userid, waits)):
                self._open[id] = waits
            return
        size, name = self.random.randint(1, 3), f"aftercorr={f58(sweep.id)}"
        waits = [
            Wait("afterok", sweep.points[at][-1], name) for at in takewhile(sweep.points.get, range(size))
        ]
        refusals = [self._refusal(userid, [wait]) for wait in waits]
        refusals += [f"has no point {len(waits)}"] * (size > len(waits))
        refusal = next(filter(None, refusals), "")
        ids = self.begin(userid, spec, size, refusal, refusals.index(refusal))
        self._open |= {id: [wait] for id, wait in zip(ids, waits, strict=False)}

    @move(1.5)
    def depend_wrongly(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE)
        in_sweeps = {job.id for sweep in self.sweeps.values() for job in sweep.jobs}
        wrong = [(f58(id), "does not exist") for id in (UNUSED_ID, NO_JOB)] + [("?", "dependency afterany: ")]
        wrong += [(f"sweep:{value}", words) for value, words in wrong]
        wrong += [(f"sweep:{f58(id)}", "is not in a sweep") for id in self.jobs if id not in in_sweeps][-2:]
        for value, words in self.random.sample(wrong, 3):
            self.submit({"dependencies": [{"scheme": "afterany", "value": value}]}, refusal=words)
        for sweep in self.sweeps.values():
            if not (sweep.is_whole or sweep.last_cancelled):
                spec = {"dependencies": [{"scheme": "afterany", "value": f"sweep:{f58(sweep.id)}"}]}
                self.send_part(sweep, sweep.userid, spec, [0], "its own sweep")

    @move(1.5)
    def purge_job(self) -> None:
        in_sweeps = {job.id for sweep in self.sweeps.values() for job in sweep.jobs}
        ended = [id for id in self.jobs if id not in self.active and id not in in_sweeps]
        self.only_if(ended)
        self.ask("job-manager.purge", ids=ended)
        for id in ended:
            del self.jobs[id]

    @move(2)
    def reload(self) -> None:
        self.ask("jobtap.load", source="dependency-after")

    @move(1.5)
    def restart_leader(self) -> None:
        self.restart_all()

    def compare(self) -> None:
        super().compare()
        for id, waits in list(self._open.items()):
            job, name = self.jobs[id], f"job {f58(id)}"
            failures = [wait.failure() for wait in waits if wait.verdict is False]
            fatal = [context for context in self.said(id, "exception") if not context["severity"]]
            still = self._open[id] = [wait for wait in waits if wait.verdict is None]
            if fatal and fatal[0]["type"] == "dependency" and fatal[0]["note"] not in failures:
                self.fail(f"{name} has failed with '{fatal[0]['note']}', and is due {failures}")
            elif not fatal:
                self.expect(f"{name} goes on after the failures", failures, [])
                met = sorted(context["description"] for context in self.said(id, "dependency-remove"))
                self.expect(f"{name} has met", met, sorted(wait.name for wait in waits if wait.verdict))
                self.expect(f"that {name} waits is", job.state == "DEPEND", bool(still))
            if fatal or not still:
                del self._open[id]
            else:
                more = f", and {len(still) - MOST_NAMED} more" * (len(still) > MOST_NAMED)
                self.expect_why(id, f"It waits for {', and for '.join(map(str, still[:MOST_NAMED]))}{more}.")
