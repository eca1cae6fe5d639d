"""What the scheduler is asked for, and which grants are taken, while all that bears on that changes."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, ClassVar

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.formats import duration, idset
from fluxlite.formats.jobid import f58
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.messages import sched
from fluxlite.messages.broker import JournalChanged
from fluxlite.messages.jobs import Allocations
from fluxlite.messages.reservations import Reservation
from fluxlite.sim.eventlogs.history import History
from fluxlite.sim.trials.job_manager import barrier
from fluxlite.sim.trials.job_manager.base import GUEST, Impossible, JobManagerTrial
from fluxlite.sim.trials.job_manager.leader import NODES
from fluxlite.sim.trials.job_manager.neighbours import IN_LINE, mask
from fluxlite.sim.trials.trial import move

NAME = "site-policy"
USERS = OWNER, GUEST
MOST_PRIORITY = 2**32 - 1
RESERVED, PRESET = 0, 1  # The ranks of the reservation, and of jobs that the plugin places.
DISK_FULL = "the disk is full"
NO_PRIORITY = "No plugin has given it a priority. `fluxlite jobtap load priority-default` would."


class SitePolicy(jobtap.Plugin):
    trial: ClassVar["Offers"]

    def __init__(self) -> None:
        self.trial.instance = self.instance

    @jobtap.on("job.create")
    def create(self, job: jobtap.Job) -> None:
        if job.name == "placed":
            job.set_resources(ResourceSet((Group(mask({PRESET}), 1),)))

    @jobtap.on("job.priority.get")
    def priority(self, job: jobtap.Job) -> int:
        self.trial.asked.add(job.userid)
        if self.trial.loops:
            self.instance.reprioritize()
        return job.urgency * self.trial.factors[job.userid]

    @jobtap.on("job.admit")
    def admit(self, job: jobtap.Job, resources: ResourceSet | None) -> bool:
        self.trial.asked.add(job.userid)
        return job.userid not in self.trial.barred

    @jobtap.on("job.avoid")
    def avoid(self, job: jobtap.Job) -> set[int]:
        if job.id == self.trial.doomed:
            job.raise_exception("site")
        return self.trial.avoided[job.userid]


class Job:
    def __init__(self, history: History, userid: int, urgency: int, spec: dict[str, Any]) -> None:
        self.history, self.id, self.userid, self.urgency, self.spec = (
            history,
            history.id,
            userid,
            urgency,
            spec,
        )
        self.is_placed, self.is_reserved = spec["job"]["name"] == "placed", bool(spec["reservation"])
        self.pinned: int | None = None
        self.priority: int | None = None
        self.stated: dict[str, Any] = {}  # The context of its latest `priority`.
        self.preemptors: dict[int, None] = {}
        self.preempted_at: int | None = None
        self.t_run: float | None = None


class Offers(JobManagerTrial):
    promise = "order"
    moves = 74
    per_seed = 0.16
    sliced = 0.5
    plugins = "updates", NAME
    foreseen = "alloc", "exception", "urgency", "set-priority"

    def prepare(self) -> dict[str, Any]:
        self.factors = dict.fromkeys(USERS, 2)
        self.barred: set[int] = set()
        self.avoided: dict[int, set[int]] = {OWNER: set(), GUEST: {1}}
        self.asked: set[int] = set()  # The users about whose jobs it has been asked.
        self.doomed = 0  # The job that it fails, when it is next asked where that may run.
        self._jobs: dict[int, Job] = {}
        self._loaded = {"priority-default", NAME}
        self._stop_reason: str | None = None
        self._preemptible_after: float | None = None
        self._has_barrier = False
        self.loops = False  # Whenever it is asked for a priority, it has all of them asked for again.
        self.offer(NAME, SitePolicy)
        self.offer(barrier.NAME, barrier.Barrier)
        return {}

    def start(self) -> None:
        self.scheduler.is_prompt = False

    def may_log(self, error: str) -> bool:
        return error == DISK_FULL

    # What the manual says

    def _waiting(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.t_run is None]

    def _running(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.t_run is not None]

    def _prioritize(self, job: Job) -> None:
        """With no plugin to ask, it keeps what it has."""
        if job.urgency in (0, 31):
            job.priority = job.urgency and MOST_PRIORITY
        elif job.pinned is not None:
            job.priority = job.pinned
        elif self._loaded:
            job.priority = job.urgency * (self.factors[job.userid] if NAME in self._loaded else 1)

    def _avoided(self, job: Job) -> set[int]:
        return self.avoided[job.userid] if NAME in self._loaded else set()

    def _ranks(self, job: Job) -> list[int]:
        ranks = [PRESET] if job.is_placed else [RESERVED] if job.is_reserved else range(self.scheduler.size)
        return [rank for rank in ranks if rank not in self._avoided(job)]

    def _after_s(self, job: Job) -> float | None:
        given = job.spec.get("preemptible-after"), self._preemptible_after
        return min((each for each in given if each is not None), default=None)

    def _obstacle(self, job: Job) -> str:
        """As `why` words it."""
        if not job.urgency:
            return f"It is held. `fluxlite job urgency {f58(job.id)} default` releases it."
        if not job.priority:
            is_unasked = job.priority is None or (job.pinned is None and not self._loaded)
            return NO_PRIORITY if is_unasked else "It is held: a plugin has given it priority 0."
        if self._stop_reason is not None:
            return f"The queue is stopped: {self._stop_reason}. `fluxlite queue start` starts it."
        if trouble := self.leader.broker.journal.trouble:
            return f"No job is being started: {trouble}."
        if job.is_reserved and (wait_s := self.others.reservations["ours"].start - self.now) > 0:
            return f"It waits for reservation ours, which starts in {duration.encode(wait_s)}."
        is_barred = self._has_barrier or (NAME in self._loaded and job.userid in self.barred)
        return "A plugin keeps it from starting." * (is_barred or len(self._ranks(job)) < job.spec["nodes"])

    def _request(self, job: Job) -> tuple[object, ...] | None:
        if self._obstacle(job) or job.is_placed:
            return None
        limit_s, name, end = job.spec["duration"], "", math.inf
        if job.is_reserved:
            its = self.others.reservations["ours"]
            limit_s, name, end = limit_s or its.end - its.start, its.name, its.end
        terms = sched.Terms(name, self._after_s(job), tuple(job.preemptors), job.preempted_at, end)
        return job.priority, self._ranks(job), limit_s, terms

    def _allocate(self, job: Job, grant: int) -> None:
        self.due(job.id, "alloc", grant=grant)
        job.t_run = self.now

    # Jobs

    @move(9)
    def submit_job(self) -> None:
        self.only_if(len(self._jobs) < 5 and not self.leader.broker.journal.trouble)
        choice, userid, urgency = (
            self.random.choice,
            self.random.choice(USERS),
            self.random.choice([16, 16, 8, 0]),
        )
        kind = choice(["plain"] * 3 + ["placed"] * (NAME in self._loaded) + [*self.others.reservations] * 2)
        spec: dict[str, Any] = {"job": {"name": kind}, "reservation": "ours" * (kind == "ours")}
        spec |= {"nodes": choice([1, 2, 2]) if kind == "plain" else 1, "duration": choice([0, 9])}
        spec |= choice([{}, {}, {"preemptible-after": choice([0, 5])}])
        if self.chance(0.1):
            self.submit(spec | {"reservation": "none"}, userid, refusal="there is no reservation")
        ignored = {"nodes": NODES + 1} if kind == "placed" else {}  # The plugin's resources count instead.
        [id] = self.submit(spec | ignored, userid, urgency=urgency)
        self._jobs[id] = Job(self.jobs[id], userid, urgency, spec)
        self._prioritize(self._jobs[id])

    def _change_urgency(self, job: Job) -> None:
        urgency = self.random.choice([0, 8, 16, 16, 31])
        if job.t_run is None and (NAME not in self._loaded or self.chance(0.7)):
            self.send("job-manager.urgency", id=job.id, urgency=urgency)
        else:
            self.only_if(NAME in self._loaded)
            self.view(job.id).set_urgency(urgency)
        if urgency != job.urgency and job.t_run is None:
            self.due(job.id, "urgency", urgency=urgency)
            job.urgency, job.pinned, job.preempted_at = urgency, None, None
            self._prioritize(job)

    def _pin(self, job: Job) -> None:
        self.only_if(NAME in self._loaded)
        self.view(job.id).set_priority(priority := self.random.choice([0, 3, 3, 100]))
        if priority != job.pinned and job.t_run is None:
            self.due(job.id, "set-priority", priority=priority)
            job.pinned = priority
            self._prioritize(job)

    def _update(self, job: Job) -> None:
        self.only_if(job.t_run is None)
        job.spec["duration"] = limit_s = self.random.choice([0, 9])
        self.send("job-manager.update", id=job.id, changes={"attributes.system.duration": limit_s})
        self._prioritize(job)

    def _cancel(self, job: Job) -> None:
        self.send("job-manager.raise", ids=[job.id])
        self.due(job.id, "exception", type="cancel")
        del self._jobs[job.id]

    def _any_change(self) -> Callable[[Job], None]:
        return self.random.choice([*[self._change_urgency, self._pin] * 2, self._update, self._cancel])

    @move(12)
    def change_a_job(self) -> None:
        self._any_change()(self.one_of(self._waiting() * 3 + self._running()))

    @move(5)
    def stop_a_job(self) -> None:
        job, by = self.one_of(self._running()), self.random.choice([0, 7, 7, 8, 8])
        if by:
            self.leader.broker.post(sched.Preempt(job.history.attempts[-1].grant, job.id, by))
            self.due(job.id, "exception", type="preempt")
            job.preemptors[by], job.t_run = None, None
            job.preempted_at = min(job.priority or 0, job.preempted_at or MOST_PRIORITY)
            job.priority = None
            self._prioritize(job)
        else:
            self._cancel(job)
        self.then(self.grant, self.restart_something)

    # The plugin's word

    def _whom(self) -> tuple[int, int | None]:
        """The user of whom its word changes, and whom it names."""
        self.only_if(NAME in self._loaded)
        userid, self.asked = self.one_of(job.userid for job in self._waiting()), set()
        return userid, self.random.choice([userid, None])

    @move(3)
    def change_factors(self) -> None:
        userid, named = self._whom()
        self.factors[userid] = self.random.choice([0, 1, 2, 3, 4])
        self.instance.reprioritize(named)
        if self.chance(0.4) and not any(job.is_placed for job in self._waiting()):  # While that is under way.
            self.leader.broker.turn()
            self.factors[userid] += 1
            self.instance.reprioritize(userid)
        for job in self._waiting():
            self._prioritize(job)
        self._rest(named)

    @move(0.4)
    def loop_for_a_while(self) -> None:
        """The job manager comes to rest all the same, and takes up later what it has put off."""
        userid, _ = self._whom()
        self.only_if(not any(job.is_placed for job in self._waiting()))  # It might start at any time.
        self.loops = True
        self.instance.reprioritize()
        self.leader.settle()
        self.loops, self.factors[userid] = False, self.random.choice([1, 2, 3])
        self.instance.reprioritize()
        self.pass_s(1.25)
        for job in self._waiting():
            self._prioritize(job)

    def _change_word(self, userid: int) -> None:
        if self.chance(0.3) or userid in self.barred:
            self.barred ^= {userid}
        else:
            self.avoided[userid] = set(self.random.choice([[], [0], [1], [1], [0, 1]]))

    @move(4)
    def change_admission(self) -> None:
        userid, named = self._whom()
        self._change_word(userid)
        self.instance.reconsider(named)
        if self.chance(0.5):  # While that is under way.
            self.leader.broker.turn()
            self._change_word(other := OWNER + GUEST - userid)
            self.instance.reconsider(other)
            named = None
        self._rest(named)

    @move(2)
    def fail_when_asked(self) -> None:
        self.only_if(NAME in self._loaded)
        self.doomed = id = self._asking().id
        if self.chance(0.5):
            self.leader.broker.post(self.scheduler.decide(self.scheduler.waiting[id]))
        else:
            self.view(id).reconsider()
        self.due(id, "exception", type="site")
        del self._jobs[id]

    def _rest(self, named: int | None) -> None:
        self.look()
        if named is not None:
            self.expect("the other users of whom a plugin is asked are", self.asked - {named}, set())
        self.pass_s(0.125)  # Or the plugin would be taken for one in a loop.

    # What has every job asked again

    @move(2)
    def load_or_remove(self) -> None:
        name = self.random.choice([NAME, NAME, "priority-default"])
        if name in self._loaded and self.chance(0.6):
            self.ask("jobtap.remove", name=name)
            self._loaded.remove(name)
        else:
            self.only_if(name == NAME or NAME not in self._loaded)  # The last to come would decide.
            if name == NAME:
                self.factors[self.random.choice(USERS)] = self.random.choice([1, 2, 3])
                self._change_word(self.random.choice(USERS))
            self.ask("jobtap.load", source=name)
            self._loaded.add(name)
        for job in self._waiting():
            self._prioritize(job)

    @move(1)
    def bar_all_for_a_while(self) -> None:
        """By a plugin that has no say in priorities."""
        self.only_if(self.scheduler.waiting)
        self.ask("jobtap.load", source=barrier.NAME)
        self._has_barrier = True
        self.look()
        self.ask("jobtap.remove", name=barrier.NAME)
        self._has_barrier = False

    def _switch_queue(self) -> None:
        self._stop_reason = "for now" if self._stop_reason is None and self.chance(0.4) else None
        self.send("queue.set", started=self._stop_reason is None, reason="for now")

    def _change_preemption(self) -> None:
        self._preemptible_after = after = self.one_of(
            x for x in (None, None, 2, 30) if x != self._preemptible_after
        )
        self.configure({"policy": {"preemption": {"after": after}}} if after else {})

    def _fill_or_clear_disk(self) -> None:
        journal = self.leader.broker.journal
        journal.trouble = None if journal.trouble or self.chance(0.5) else DISK_FULL
        self.leader.broker.post(JournalChanged(journal.trouble))

    def _any_review(self) -> Callable[[], None]:
        if self.leader.broker.journal.trouble:
            return self._fill_or_clear_disk
        others = [self._change_preemption, self._change_preemption, self._fill_or_clear_disk]
        return self.random.choice([self._switch_queue, *(others if self._stop_reason is None else [])])

    @move(5)
    def change_the_site(self) -> None:
        self._any_review()()

    @move(1.5)
    def restart_something(self) -> None:
        if self.chance(0.5):
            self.scheduler.restart()
            return
        self.factors[self.random.choice(USERS)] = self.random.choice([1, 2, 3])
        self.restart()
        for job in self._waiting():
            self._prioritize(job)

    @move(3)
    def regain_a_node(self) -> None:
        """A job that has too few nodes left asks again when there are more."""
        self.only_if(self.scheduler.size < NODES)
        self.scheduler.size = NODES
        self.others.change_cluster()

    @move(1.5)
    def reserve(self) -> None:
        self.only_if(not any(job.is_reserved for job in self._running()))
        start = self.now + self.random.choice([0, 0, 0.25])
        self.others.reserve(Reservation("ours", start, start + 1000, mask({RESERVED}), USERS))

    # The scheduler's answers

    def _asking(self) -> Job:
        return self._jobs[self.one_of(self.scheduler.waiting)]

    @move(12)
    def grant(self) -> None:
        """It may cross with a change. Then it holds only if it is still what the job would ask for."""
        job = self._asking()
        request, grant = self._request(job), self.scheduler.decide(self.scheduler.waiting[job.id])
        is_early, crossing = False, self.random.choice(["", "", "job", "job", "word", "site"])
        with suppress(Impossible):
            if crossing == "job":
                self._any_change()(job)
            elif crossing == "word":
                self._change_word(self._whom()[0])
            elif is_early := crossing == "site":
                self._any_review()()
        self.leader.broker.post(grant)
        if crossing == "word":
            is_good = not self._obstacle(job) and not grant.resources.ranks & mask(self._avoided(job))
        else:
            is_good = job.id in self._jobs and self._request(job) == request and not is_early
        if is_good:
            self._allocate(job, grant.id)
        if crossing == "word" and NAME in self._loaded:  # A job that it refuses the ranks asks by itself.
            self.leader.settle()
            for each in self._waiting():
                if each is not job or not grant.resources.ranks & mask(self._avoided(job)):
                    self.view(each.id).reconsider()

    @move(1.5)
    def deny(self) -> None:
        job = self._asking()
        request, crosses = self.scheduler.waiting.pop(job.id), self.chance(0.5)
        if crosses:
            self._cancel(job)
        size, self.scheduler.size = self.scheduler.size, self.random.choice([0, self.scheduler.size])
        self.leader.broker.post(sched.Deny(request, "never"))
        self.leader.settle()
        self.scheduler.size = size
        if not crosses:
            self.due(job.id, "exception", type="alloc", note="never")
            del self._jobs[job.id]

    @move(5)
    def deny_for_a_lost_node(self) -> None:
        """A job that would fit but for the plugin's word waits."""
        self.only_if(self.scheduler.size == NODES)
        waiting, allowed = self.scheduler.waiting, self.scheduler.allowed
        denied = [
            each for each in waiting.values() if allowed(each.shape)[each.shape.nnodes - 1] == NODES - 1
        ]
        self.only_if(denied)
        self.scheduler.size -= 1
        self.others.change_cluster()
        for request in denied:
            self.leader.broker.post(sched.Deny(waiting.pop(request.job), "never"))
        self.then(self.regain_a_node)

    def compare(self) -> None:
        for job in self._waiting():
            if job.is_placed and not self._obstacle(job):
                self._allocate(job, 0)
                continue
            name, due, request = f"job {f58(job.id)}", self._request(job), self.scheduler.waiting.get(job.id)
            priority = job.history.priority if job.history.state == "SCHED" else None
            self.expect(f"{name} has the priority", priority, job.priority)
            if any(
                a == b for a, b in pairwise([job.stated, *self.said(job.id, "priority")])
            ) and not self.said(job.id, "requeue"):
                self.fail(f"{name} is given the same priority again")
            job.stated = {"priority": priority}
            allowed = request and self.scheduler.allowed(request.shape)
            found = request and (request.priority, allowed, request.duration, request.terms)
            self.expect(f"{name} asks for", found, due)
            ranks = "" if priority is None else idset.encode(self._avoided(job))
            remark = ranks and f" The plugin {NAME} keeps it off rank {ranks}."
            self.expect_why(job.id, (self._obstacle(job) or IN_LINE) + remark)
        self.expect("the ended jobs in line are", self.scheduler.waiting.keys() - self._jobs, set())
        self._compare_holdings()

    def _compare_holdings(self) -> None:
        due = {}
        for job in self._running():
            after_s = self._after_s(job)
            terms = (0, None) if after_s is None else (job.priority, (job.t_run or 0) + after_s)
            due[job.id] = *terms, "ours" * job.is_reserved
        stated = self.leader.broker.ask(Allocations()) or []
        for holdings in stated, [*self.scheduler.held.values(), *(each for each in stated if not each.grant)]:
            found = {each.job: (each.priority, each.preemptible_at, each.reservation) for each in holdings}
            self.expect("running jobs may be preempted by the terms", found, due)

    def wind_up(self) -> None:
        self.leader.broker.journal.trouble = None
        self.ask("job-manager.raise")
        self.pass_s(1010 * bool(self.others.reservations))
