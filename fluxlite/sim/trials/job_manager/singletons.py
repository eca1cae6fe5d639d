"""Singletons wait for their namesakes, and jobs with a begin time for the time of day."""

import time
from typing import Any

from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.sim.trials.job_manager.base import GUEST, JobManagerTrial
from fluxlite.sim.trials.trial import move

PLUGIN = "plugins.jobtap.dependency_singleton"
LOOK_AGAIN_S = 300.0
MOST_ACTIVE = 10


class SingletonsAndTimes(JobManagerTrial):
    """Every job is held, so it stays until it is cancelled."""

    promise = "order"
    moves = 55
    per_seed = 0.05
    plugins = "updates", "dependency-singleton", "begin-time"

    def prepare(self) -> dict[str, Any]:
        self._names: dict[int, str] = {}
        self._line: dict[int, tuple[object, str]] | None = None  # In order, from the first singleton on.
        self._singletons: dict[int, bool] = {}  # Whether each keeps its place if it is renamed.
        self._waiting: set[int] = set()
        self._times: dict[int, list[float]] = {}
        self._set_at = 0.0
        self.shrink(f"{PLUGIN}.JOBS_AT_ONCE", self.random.choice([2, 4000]))
        self.shrink(f"{PLUGIN}.PART_JOBS", self.random.choice([1, 2]))
        return {}

    def _key(self, id: int) -> tuple[object, str]:
        return self.jobs[id].userid, self._names[id]

    def _submit(self, *dependencies: tuple[str, object], refusal: str = "") -> list[int]:
        self.only_if(len(self.active) < MOST_ACTIVE)
        name, listed = self.random.choice("aab"), [{"scheme": s, "value": str(v)} for s, v in dependencies]
        spec, userid = (
            {"job": {"name": name}, "dependencies": listed},
            self.random.choice([OWNER, OWNER, GUEST]),
        )
        for id in (ids := self.submit(spec, userid, self.random.choice([1, 1, 2]), refusal, urgency=0)):
            self._names[id] = name
            if self._line is not None:
                self._line[id] = self._key(id)
        return ids

    def _line_up(self) -> None:
        self._line = self._line or {id: self._key(id) for id in self.active}

    def _first(self, id: int) -> int:
        assert self._line is not None
        return next(other for other, key in self._line.items() if key == self._line[id])

    @move(4)
    def submit_plain(self) -> None:
        self._submit()

    @move(6)
    def submit_singleton(self) -> None:
        ids = self._submit(("singleton", ""))
        self._line_up()
        self._singletons |= {id: self._first(id) != id for id in ids}
        self._waiting |= {*ids}

    @move(4)
    def submit_timed(self) -> None:
        now = int(self.leader.broker.runtime.time()) // 100 * 100 + 0.5
        times = [
            now + each for each in self.random.sample([-100, 100, 200, 700], self.random.choice([1, 1, 2]))
        ]
        for id in self._submit(*(("begin-time", each) for each in times)):
            self._times[id] = times

    @move(1.5)
    def submit_wrongly(self) -> None:
        """What was set up for it before the last dependency must go."""
        first = self.random.choice([("singleton", ""), ("begin-time", int(self.now) // 100 * 100 + 200.5)])
        wrong = self.random.choice(["soon", -1, 2**37])
        self._submit(first, ("begin-time", wrong), refusal="begin-time must be")
        if first[0] == "singleton":
            self._line_up()

    @move(0.7)
    def submit_for_1970(self) -> None:
        for id in self._submit(("begin-time", 0)):
            self._times[id] = [0]

    @move(10)
    def cancel(self) -> None:
        id = self.one_of(list(self.active)[: self.random.choice([2, MOST_ACTIVE])])
        self.ask("job-manager.raise", ids=[id])
        self._times.pop(id, None)
        self._waiting.discard(id)
        if self._line is not None:
            del self._line[id]

    @move(4)
    def rename(self) -> None:
        id, name = self.one_of(id for id in self.active if self._singletons.get(id, True)), self.one_of("ab")
        self.ask("job-manager.update", id=id, changes={"attributes.system.job.name": name})
        self._names[id] = name
        if self._line is not None and id not in self._singletons and self._line[id] != self._key(id):
            del self._line[id]
            self._line[id] = self._key(id)

    @move(4)
    def pass_time(self) -> None:
        self.pass_s(self.random.choice([10, 100, 310]))

    @move(1.5)
    def set_clock(self) -> None:
        self.say(f"the clock is set by {(by_s := self.random.choice([-150, 150, 400]))} s")
        self.leader.broker.runtime.set_by_s += by_s
        self._set_at = self.now if by_s > 0 else self._set_at

    @move(1.5)
    def restart_leader(self) -> None:
        if self.chance(0.4):
            self.restart()
        else:
            self.ask("jobtap.load", source="begin-time")
            self.ask("jobtap.load", source="dependency-singleton")
        self._line, self._singletons = None, dict.fromkeys(self._waiting, True)
        if self._waiting:
            self._line_up()
            self._singletons |= {id: False for id in self._waiting if self._first(id) == id}

    def compare(self) -> None:
        self._waiting = {id for id in self._waiting if self._first(id) != id}
        now, may_be_late = self.leader.broker.runtime.time(), self.now < self._set_at + LOOK_AGAIN_S
        for id, job in self.active.items():
            met = {f"begin-time={each:.3f}": each for each in self._times.get(id, ())}
            for context in self.said(id, "dependency-remove") if met else ():
                if met[context["description"]] > now:
                    self.fail(f"job {f58(id)} has gone on before its begin time")
            left = [each for name, each in met.items() if name not in job.met]
            if left and min(left) <= now and not may_be_late:
                self.fail(f"job {f58(id)} waits past its begin time")
            self.expect(
                f"that job {f58(id)} waits is", job.state == "DEPEND", id in self._waiting or bool(left)
            )
            if id in self._waiting:
                named = f"named {self._names[id]} to end, first {f58(self._first(id))}"
                self.expect_why(id, f"It is a singleton, and waits for the earlier jobs {named}.")
            elif left and max(left) > now:
                when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(max(left)))
                self.expect_why(id, f"It waits for its begin time, {when}.")
            elif not left and max(met.values(), default=0) <= now:
                self.expect_why(id, f"It is held. `fluxlite job urgency {f58(id)} default` releases it.")
