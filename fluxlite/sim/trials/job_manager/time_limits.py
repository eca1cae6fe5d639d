"""When running jobs expire: after prologs, updates, reservations and the moving end of an enclosing job."""

from math import inf
from signal import SIGALRM, SIGCONT, SIGTERM, SIGUSR1
from typing import Any

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.formats import duration
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import TASKS
from fluxlite.messages.jobs import Locate
from fluxlite.messages.reservations import Reservation
from fluxlite.messages.sched import Grant, Holdings
from fluxlite.sim.trials.job_manager import by_name
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, JobManagerTrial, first_of
from fluxlite.sim.trials.job_manager.neighbours import mask
from fluxlite.sim.trials.trial import move

DURATION = "attributes.system.duration"
LIMITS_S = 0, 0, 2.5, 5, 8, 20, 40
OWN = "ours"  # The reservation that jobs name. It has rank 1, and the other one has rank 0.


class Job:
    """A time that never comes is infinite."""

    def __init__(self, id: int, limit_s: float, run_s: float | None, is_reserved: bool, now: float) -> None:
        self.id, self.limit_s, self.run_s, self.is_reserved = id, limit_s, run_s, is_reserved
        self.t_run = self.t_ready = now
        self.t_start = self.expiration = inf
        self.booked = inf  # What the scheduler plans with.

    @property
    def own_end(self) -> float:
        return self.t_ready + (self.limit_s or inf)

    @property
    def simulated_end(self) -> float:
        if self.run_s is None or self.t_start == inf:
            return inf
        return min(self.t_start + self.run_s, self.expiration)


def _stored(time: float) -> float:
    return time if time < inf else 0.0


class TimeLimits(JobManagerTrial):
    moves = 62
    per_seed = 0.14
    plugins = "updates", by_name.NAME
    foreseen = "resource-update", "start", "finish", "exception"

    def prepare(self) -> dict[str, Any]:
        self.holds: dict[int, jobtap.Hold] = {}
        self._jobs: dict[int, Job] = {}
        self._instance_end = inf
        self.offer(by_name.NAME, by_name.ByName)
        return {}

    def start(self) -> None:
        self.scheduler.is_prompt = False

    def _deadline(self, job: Job) -> float:
        """The end of its reservation, or the start of the one that it must make way for."""
        its = self.others.reservations.get(OWN if job.is_reserved else "theirs")
        return inf if its is None or its.end <= self.now else its.end if job.is_reserved else its.start

    def _within_instance(self, job: Job) -> float:
        return min(job.booked, self._instance_end if self._instance_end > job.t_ready else inf)

    def _as_stated(self, job: Job) -> float:
        """To a new scheduler. The end of the instance frees nothing that another job could use."""
        return job.own_end if job.expiration == self._instance_end < inf else job.expiration

    def _revise(self, job: Job) -> None:
        job.booked = min(job.own_end, max(self._deadline(job), job.expiration))
        if job.expiration != self._within_instance(job):
            job.expiration = self._within_instance(job)
            self.due(job.id, "resource-update", expiration=_stored(job.expiration))

    def _start(self, job: Job) -> None:
        job.t_start = self.now
        self.due(job.id, "start")

    def _end(self, job: Job, status: int, kind: str = "", note: str = "") -> None:
        if kind:
            self.due(job.id, "exception", type=kind, note=note)
        if job.t_start < inf:
            self.due(job.id, "finish", status=status)
        del self._jobs[job.id]

    @move(9)
    def start_job(self) -> None:
        self.only_if(len(self._jobs) < 3)
        limit_s, run_s = self.one_of(LIMITS_S), self.one_of([None, None, 0, 5, 30, 90])
        ours, has_prolog = self.others.reservations.get(OWN), self.chance(0.4)
        is_reserved = ours is not None and self.now + limit_s + 3 < ours.end and self.chance(0.8)
        name = "prolog" * has_prolog + "epilog" * (len(self.active) < 4 and self.chance(0.4))
        spec = {"duration": limit_s, "job": {"name": name}, "reservation": OWN * is_reserved}
        spec |= {} if run_s is None else {"exec": {"test": {"run_duration": run_s}}}
        [id] = self.submit(spec, GUEST)
        grant = self.scheduler.decide(self.scheduler.waiting[id])
        if self.chance(0.3) and self._next_end() > self.now + 2 and not is_reserved:
            grant = self._delayed(grant)
        self.leader.broker.post(grant)
        job = self._jobs[id] = Job(id, limit_s, run_s, is_reserved, self.now)
        job.booked = min(job.own_end, self._deadline(job) if self._deadline(job) > self.now else inf)
        job.expiration = self._within_instance(job)
        if has_prolog:
            self.then(self.pass_time, self.pass_time, self.change_limit)
        else:
            self._start(job)
            self.then(self.pass_time, self.change_limit, self.reserve_or_extend, self.move_the_instance_end)

    def _delayed(self, grant: Grant) -> Grant:
        """As when the clock is stepped. If a reservation begins meanwhile, the job asks again."""
        if self.chance(0.3):
            self.others.reserve(Reservation("theirs", self.now + 1, self.now + 10, mask({0})))
        theirs = self.others.reservations.get("theirs")
        self.pass_s(2)
        if theirs is None or not self.now - 2 < theirs.start <= self.now:
            return grant
        self.leader.broker.post(grant)
        self.leader.settle()
        self.expect("the jobs in line are", [*self.scheduler.waiting], [grant.request.job])
        return self.scheduler.decide(self.scheduler.waiting[grant.request.job])

    @move(5)
    def end_prolog(self) -> None:
        job = self.one_of(each for each in self._jobs.values() if each.t_start == inf)
        self.holds[job.id].finish()
        job.t_ready, took_s = self.now, self.now - job.t_run
        if job.limit_s and (took_s > 1 or took_s > job.limit_s / 10):
            self._revise(job)
        self._start(job)

    @move(7)
    def change_limit(self) -> None:
        job, limit_s, userid = (
            self.one_of(self._jobs.values()),
            self.one_of(LIMITS_S),
            self.one_of([OWNER] * 7 + [GUEST]),
        )
        if job.t_start < inf and self.now > job.t_ready and self.chance(0.2):
            limit_s = self.now - job.t_ready
        changes = {DURATION: limit_s} | ({"attributes.system.job.name": "x"} if self.chance(0.07) else {})
        end = job.t_ready + (limit_s or inf)
        refusals = {
            "only a running job's duration can change": len(changes) > 1,
            DENIED: userid != OWNER,
            "has already run for longer": job.t_start < inf and end < self.now,
            f"cannot be extended {'past the end of' if job.is_reserved else 'into'} reservation": (
                end > max(self._deadline(job), job.expiration)
            ),
        }
        self.ask("job-manager.update", userid, first_of(refusals), id=job.id, changes=changes)
        if not first_of(refusals):
            job.limit_s = limit_s
            self._revise(job)

    @move(4)
    def move_the_instance_end(self) -> None:
        before, self._instance_end = self._instance_end, self.now + self.one_of([inf, 0, 4, 12, 30, 60])
        self.ask("job-manager.set-expiration", expiration=_stored(self._instance_end))
        for job in self._jobs.values():
            if job.expiration in (inf, before) or self._instance_end < job.expiration:
                self._revise(job)
        self.then(self.restart_leader, self.start_job, self.move_the_instance_end, self.pass_time)

    @move(2)
    def reserve_for_others(self) -> None:
        start = self.now + self.one_of([0, 5, 10, 20])
        self.others.reserve(Reservation("theirs", start, start + 25, mask({0})))
        self.then(self.change_limit, self.start_job)

    @move(5)
    def reserve_or_extend(self) -> None:
        self.only_if(any(job.is_reserved for job in self._jobs.values()) or self.chance(0.4))
        old, end = self.others.reservations.get(OWN), self.now + self.one_of([15, 30, 50])
        self.others.reserve(Reservation(OWN, self.now - 60, end, mask({1}), (GUEST,)))
        for job in self._jobs.values():
            if job.is_reserved and old and end > old.end:
                self._revise(job)
        if old is None or old.end < self.now:
            self.then(self.start_job)

    @move(2)
    def signal(self) -> None:
        job = self.one_of(each for each in self._jobs.values() if each.simulated_end < inf)
        number = self.one_of([SIGCONT, SIGUSR1])
        self.ask("job-manager.kill", ids=[job.id], signal=number)
        if number == SIGUSR1:
            self._end(job, number)

    @move(3)
    def cancel(self) -> None:
        job = self.one_of(self._jobs.values())
        self.ask("job-manager.raise", ids=[job.id])
        self._end(job, SIGTERM, "cancel")

    def _next_end(self) -> float:
        return min((job.simulated_end for job in self._jobs.values()), default=inf)

    @move(7)
    def pass_time(self) -> None:
        self.pass_s(min(self.one_of([0.25, 0.5, 1, 3, 3, 25]), self._next_end() - self.now))
        self.then(self.end_prolog)

    @move(1.5)
    def restart_leader(self) -> None:
        if self._instance_end < inf and self.chance(0.3):  # A new broker may be in another job.
            self.leader.broker.place.attributes["broker.starttime"] = self.token()
            self._instance_end = inf
        self.restart()
        for job in self._jobs.values():
            job.booked = self._as_stated(job)

    def compare(self) -> None:
        for job in [each for each in self._jobs.values() if each.simulated_end <= self.now]:
            if job.t_start + (job.run_s or 0) <= job.expiration:
                self._end(job, 0)
            else:
                whose = "its reservation" if job.is_reserved else "the instance"
                limit = duration.encode(job.limit_s) if job.limit_s else whose
                self._end(job, SIGALRM, "timeout", f"the time limit of {limit} has passed")
        stated = {each.job: each.resources.expiration for each in self.leader.broker.ask(Holdings()) or ()}
        booked = {each.job: each.resources.expiration for each in self.scheduler.held.values()}
        for id, job in self._jobs.items():
            name, due = f"job {f58(id)}", _stored(job.expiration)
            self.expect(f"{name} expires at", self.jobs[id].attempts[-1].expiration, due)
            told = [each.expiration for each in self.nodes.running(id, TASKS)]
            self.expect(f"the nodes end {name} at", told, [due] * (job.run_s is None and job.t_start < inf))
            whereabouts = self.leader.broker.ask(Locate(id))
            self.expect(f"that {name} has processes is", bool(whereabouts and whereabouts.ranks), bool(told))
            self.expect(f"the scheduler expects {name} to end at", booked[id], _stored(job.booked))
            self.expect(
                f"a new scheduler would expect {name} to end at", stated[id], _stored(self._as_stated(job))
            )

    def wind_up(self) -> None:
        self.ask("job-manager.raise")
        for hold in self.holds.values():
            hold.finish()
        self.pass_s(60)  # Until the last reservation has ended.
