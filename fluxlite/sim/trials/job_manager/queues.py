"""Queues: their switches, defaults and counts, those who wait for them to empty, and shutdown."""

import shlex
from typing import Any, cast

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.errors import Error
from fluxlite.formats.jobid import f58
from fluxlite.messages.jobs import Locate, Quiesce, State, Whereabouts
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import GUEST, PENDING, JobManagerTrial, first_of
from fluxlite.sim.trials.job_manager.leader import Sent
from fluxlite.sim.trials.job_manager.neighbours import IN_LINE, TOO_BIG, mask
from fluxlite.sim.trials.trial import move

QUEUES: dict[str, Any] = {
    "short": {"policy": {"limits": {"duration": 10}, "jobspec": {"defaults": {"system": {"duration": 5}}}}},
    "-gpu": {"requires": ["gpu"]},
    "a b": {},
}
START = {"": "", "short": " short", "-gpu": " --queue=-gpu", "a b": " --all"}
TOO_LONG = "exceeds the limit of 10s"


class Queues(JobManagerTrial):
    promise = "order"
    moves = 60
    per_seed = 0.13
    plugins = "limits", "updates", by_name.NAME
    foreseen = ("exception",)

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self._disabled: dict[str, str] = {}
        self._stopped: dict[str, str] = {}
        self._queue_of: dict[int, str] = {}
        self._limit_of: dict[int, float] = {}
        self._waits: list[tuple[str, list[str] | None, Sent]] = []
        self._shutdown: Quiesce | None = None
        self._is_quiesced = False
        self.offer(by_name.NAME, by_name.ByName)
        return self._draw_config()

    def start(self) -> None:
        self.scheduler.is_prompt = False

    def _draw_config(self) -> dict[str, Any]:
        names = [name for name in QUEUES if self.chance(0.6)] if self.chance(0.85) else []
        names = ["short"] if self.chance(0.2) else names  # Then some jobs have nowhere to go.
        self._names, self._default = names or [""], self.random.choice([None, *names])
        self._stops_on_restart = self.chance(0.5)
        return {
            "queues": {name: QUEUES[name] for name in names},
            "policy": {
                "jobspec": {"defaults": {"system": {"queue": self._default} if self._default else {}}}
            },
            "job-manager": {"stop-queues-on-restart": self._stops_on_restart},
        }

    @move(4)
    def reconfigure(self) -> None:
        self.configure(self._draw_config())

    @move(3)
    def ask_of_a_stranded_job(self) -> None:
        """While no queue has the nodes for it."""
        job = self.one_of(each for each in self.in_state("SCHED") if "moves it" in self._why(each))
        size, self.scheduler.size = self.scheduler.size, 0
        answer = self.shown("job-manager.why", id=job.id)
        self.scheduler.size = size
        if TOO_BIG not in answer and TOO_LONG not in answer:
            self.fail(f"job {f58(job.id)} fits no queue, and is told: {answer}")

    @move(0.4)
    def configure_wrongly(self) -> None:
        no_default = {"policy": {"jobspec": {"defaults": {"system": {"queue": "short"}}}}}
        for tables in no_default, {"queues": {"": QUEUES["a b"]}}:
            try:
                self.configure(tables)
            except Error:
                continue
            self.fail(f"the configuration {tables} is taken")

    def _some_names(self) -> list[str] | None:
        return self.random.choice([None, [self.one_of(self._names)] * 2, self.some_of(QUEUES) or [""]])

    def _unknown(self, *names: str) -> str:
        unknown = [name for name in names if name not in self._names]
        return "" if not unknown else f"no queue {unknown[0]}" if unknown[0] else "no default queue"

    def _refusal(self, queue: str, limit_s: float) -> str:
        disabled = f"is disabled: {self._disabled.get(queue)}"
        return self._unknown(queue) or first_of(
            {disabled: queue in self._disabled, TOO_LONG: queue == "short" and not 0 < limit_s <= 10}
        )

    @move(7)
    def switch(self) -> None:
        names, reason = self._some_names(), self.random.choice(["", "repairs"])
        enabled, started = self.one_of([None, True, True, False]), self.one_of([None, True, False, False])
        refusal = self._unknown(*names or ())
        result = self.ask(
            "queue.set", OWNER, refusal, names=names, enabled=enabled, started=started, reason=reason
        )
        if refusal:
            return
        names = list(dict.fromkeys(names or self._names))
        for name in names:
            for switches, is_on in (self._disabled, enabled), (self._stopped, started):
                if is_on:
                    switches.pop(name, None)
                elif is_on is not None:
                    switches[name] = reason
        self.expect("a switch answers for", [each["name"] for each in result], names)

    @move(10)
    def submit_job(self) -> None:
        self.only_if(len(self.active) < 5)
        asked, limit_s = self.one_of(["", "short", "short", *self._names * 3]), self.one_of([0, 8, 20])
        queue = asked or self._default or ""
        spec = {"queue": asked, "duration": limit_s, "job": {"name": self.one_of(["plain", "epilog"])}}
        limit_s = limit_s or 5 * (queue == "short")
        for id in self.submit(spec, GUEST, 1, self._refusal(queue, limit_s)):
            self._queue_of[id], self._limit_of[id] = queue, limit_s
            self.expect("a job's time limit is", self.view(id).duration, limit_s)

    @move(5)
    def update_job(self) -> None:
        """The owner may let a job past the limit on its time, but not move it there."""
        job = self.one_of(self.in_state(*PENDING))
        for userid in OWNER, self.random.choice([OWNER, GUEST, GUEST]):
            self.look()
            self._update(job, userid)

    def _update(self, job: History, userid: int) -> None:
        queue, limit_s = self._queue_of[job.id], self._limit_of[job.id]
        if self.chance(0.5):
            queue = self.one_of([*self._names, "short"])
            changes: dict[str, object] = {"attributes.system.queue": queue}
            refusal = self._refusal(queue, limit_s) if queue != self._queue_of[job.id] else ""
        else:
            limit_s, refusal = self.one_of([0, 8, 20]), ""
            changes = {"attributes.system.duration": limit_s}
            changes |= {"attributes.system.job.name": "plain"} if self.chance(0.6) else {}
        is_held_to_limit = userid != OWNER or "attributes.system.queue" in changes
        if is_held_to_limit and queue == "short" in self._names and not 0 < limit_s <= 10:
            refusal = refusal or TOO_LONG
        self.ask("job-manager.update", userid, refusal, id=job.id, changes=changes)
        if not refusal:
            self._queue_of[job.id], self._limit_of[job.id] = queue, limit_s

    @move(1)
    def update_too_late(self) -> None:
        changes = {"attributes.system.duration": 8}
        self.ask(
            "job-manager.update",
            OWNER,
            "only a running job's",
            id=self.one_of(self.in_state("CLEANUP")).id,
            changes=changes,
        )

    @move(12)
    def advance_job(self) -> None:
        job = self.one_of(self.active.values())
        if job.id in self.scheduler.waiting:
            self.leader.broker.post(self.scheduler.decide(self.scheduler.waiting[job.id]))
        elif job.state == "RUN":
            self.end_tasks(job.id)
        elif job.state == "CLEANUP":
            self.holds[job.id].finish()
        else:
            self.send("job-manager.raise", ids=[job.id])
            self.due(job.id, "exception", type="cancel")

    @move(6)
    def wait(self) -> None:
        topic, names = self.random.choice(["queue.drain", "queue.idle"]), self._some_names()
        if refusal := self._unknown(*names or ()):
            self.ask(topic, GUEST, refusal, names=names)
            return
        for _ in range(self.random.choice([1, 2])):
            self._waits.append((topic, names, self.send(topic, GUEST, names=names)))

    @move(1.5)
    def give_up(self) -> None:
        self._waits.remove(wait := self.one_of(self._waits))
        self.hang_up(wait[2])

    @move(1.5)
    def shut_down(self) -> None:
        self.only_if(self._shutdown is None and self.in_state("RUN", "CLEANUP"))
        self._shutdown = Quiesce(keep_jobs=self.chance(0.4))
        self.leader.broker.post(self._shutdown)
        for job in () if self._shutdown.keep_jobs else self.in_state("RUN"):
            self.due(job.id, "exception", type="cancel", note="the instance was shut down")

    @move(4)
    def restart_leader(self) -> None:
        self.only_if(self._is_quiesced or self.chance(0.3))
        self._waits, self._shutdown, self._is_quiesced, self.others.is_quiesced = [], None, False, False
        self.restart()
        if self._stops_on_restart:
            self._stopped = dict.fromkeys(self._names, "stopped by stop-queues-on-restart") | self._stopped

    def _why(self, job: History) -> str:
        """'' if it may start."""
        queue, id = self._queue_of[job.id], f58(job.id)
        subject = f"Its queue, {queue}," if queue else "The queue"
        is_owners = " Only the instance's owner may run that command."
        if queue not in self._names and (queue or queue in self._stopped or self._shutdown):
            others = [name for name in self._names if name not in self._disabled]
            fitting = [name for name in others if not self._refusal(name, self._limit_of[job.id])]
            if fitting:
                word = shlex.quote(f"queue={self._default if self._default in fitting else fitting[0]}")
                return f"{subject} is no longer configured. `fluxlite update {id} {word}` moves it."
            asked = f"{self._limit_of[job.id]}s" if self._limit_of[job.id] else "unlimited"
            objection = f" (in short, the duration ({asked}) {TOO_LONG})" * bool(others)
            cure = f"No other queue would take it{objection}. `fluxlite cancel {id}` ends it."
            return f"{subject} is no longer configured. {cure}"
        if queue in self._stopped:
            reason = self._stopped[queue] and f": {self._stopped[queue]}"
            return f"{subject} is stopped{reason}. `fluxlite queue start{START[queue]}` starts it.{is_owners}"
        return "No job is being started: the instance is shutting down." * bool(self._shutdown)

    def _count(self, names: list[str] | None, *states: str) -> int:
        return sum(names is None or self._queue_of[job.id] in names for job in self.in_state(*states))

    def _status(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "enabled": name not in self._disabled,
            "disable_reason": self._disabled.get(name, ""),
            "started": name not in self._stopped,
            "stop_reason": self._stopped.get(name, ""),
            "default": name == self._default,
            "requires": ["gpu"] * (name == "-gpu"),
            "limits": {},
            "default_duration": 5 * (name == "short"),
            "limit_duration": 10 * (name == "short"),
            "pending": self._count([name], *PENDING),
            "running": self._count([name], "RUN", "CLEANUP"),
        }

    def _compare_whereabouts(self, job: History) -> None:
        if job.state != "INACTIVE":
            due = Whereabouts(GUEST, cast(State, job.state), 1, mask({0} if job.state == "RUN" else set()))
            self.expect(f"job {f58(job.id)} is at", self.leader.broker.ask(Locate(job.id)), due)
        elif job.attempts[-1].fatal is None:
            self.expect_why(job.id, "It has ended: COMPLETED.")

    def compare(self) -> None:
        for id in self.news:
            self._compare_whereabouts(self.jobs[id])
        obstacles = {job.id: self._why(job) for job in self.in_state("SCHED")}
        in_line = {id for id, obstacle in obstacles.items() if not obstacle}
        self.expect("the jobs in line are", self.scheduler.waiting.keys(), in_line)
        for id, obstacle in obstacles.items():
            self.expect_why(id, obstacle or IN_LINE, GUEST)
        self.expect("the queues are", self.shown("queue.status", GUEST), list(map(self._status, self._names)))
        for topic, names, sent in self._waits:
            active, running = (
                self._count(names, *PENDING, "RUN", "CLEANUP"),
                self._count(names, "RUN", "CLEANUP"),
            )
            due = None if (active if topic == "queue.drain" else running) else active
            self.expect(f"{topic} of {names} has", sent.reply and sent.result, due)
        self._waits = [each for each in self._waits if each[2].reply is None]
        if self._shutdown:
            self._is_quiesced |= self._shutdown.keep_jobs or not self.in_state("RUN", "CLEANUP")
        self.expect("that the shutdown may go on is", self.others.is_quiesced, self._is_quiesced)

    def wind_up(self) -> None:
        self.ask("job-manager.raise")
        for hold in self.holds.values():
            hold.finish()
