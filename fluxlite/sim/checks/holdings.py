"""What the scheduler thinks is held, and until when, is what the eventlogs and housekeeping say."""

from math import inf, isclose

from fluxlite.formats import idset
from fluxlite.formats.jobid import f58
from fluxlite.formats.rank_mask import NO_RANKS, Ranks
from fluxlite.messages.sched import Holding
from fluxlite.sim.checks.check import Check
from fluxlite.sim.checks.jobs import Jobs
from fluxlite.sim.checks.settings import AS_CONFIGURED, Settings
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Attempt

EVERY = 3  # Commits.
PROLOG_SLACK_S = 1.01  # Prologs that take less are not made up for.


class Holdings(Check):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._settings = self.other(Settings)
        self._looked_at = 0

    def settled(self, leader: SimBroker) -> None:
        record = self.record
        if record.commits < self._looked_at + EVERY or (scheduler := record.scheduler()) is None:
            return
        self._looked_at = record.commits
        for grant, holding in scheduler.holdings.items():
            attempt, job, booked = record.audit.grants.get(grant), holding.job, holding.resources
            if attempt is None:
                continue
            extra = booked.ranks ^ attempt.held
            if extra and extra & (attempt.held | ~self._in_housekeeping(job)):
                self.fail("I4", f"the scheduler is not given back what job {f58(job)} has freed", job)
            elif booked.groups != attempt.resources.only(booked.ranks).groups:
                self.fail("I4", f"the scheduler and job {f58(job)} disagree on what it holds", job)
            elif self.is_stock and not self._may_be_preempted_as_due(leader, attempt, holding):
                self.fail("preemption", f"the scheduler has the wrong terms for job {f58(job)}", job)
            elif self._settings.instance_limits:
                if attempt.is_running and not attempt.fatal:
                    self._check_within_instance(attempt, booked.expiration or inf)
            elif attempt.is_running and abs(booked.expiration - attempt.expiration) > 0.01:
                self.fail("order", f"the scheduler plans by an old time limit of job {f58(job)}", job)

    def _may_be_preempted_as_due(self, leader: SimBroker, attempt: Attempt, holding: Holding) -> bool:
        asked = self.other(Jobs).asked[attempt.job]
        if asked.queue in self._settings.removed_queues:
            return True  # The scheduler may have started while the queue was away, and had no policy.
        after_s = asked.preemptible_after(leader.config)
        if after_s is None or holding.preemptible_at is None:
            return after_s is holding.preemptible_at
        is_timely = abs(holding.preemptible_at - after_s - (attempt.t_alloc or 0)) < 0.01
        return holding.priority == attempt.priority and (
            is_timely or "Clocks" in self.world.scenario.features
        )

    def _check_within_instance(self, attempt: Attempt, booked: float) -> None:
        """No job outlasts the instance, and the scheduler is told only of a job's own limit."""
        job, (limit, *others) = attempt.job, self._settings.possible("expiration", "")
        if others or limit == AS_CONFIGURED or "Reservations" in self.world.scenario.features:
            return
        own = attempt.t_ready + (self.other(Jobs).asked[job].duration or inf)
        end = limit if limit > attempt.t_ready else inf
        soonest, latest = min(own - PROLOG_SLACK_S, end), min(own + PROLOG_SLACK_S, end)
        if not isclose(booked, own, rel_tol=0, abs_tol=PROLOG_SLACK_S):
            self.fail("order", f"the scheduler expects job {f58(job)} to end at {booked}, not {own}", job)
        elif not 0 < limit <= attempt.t_ready and not soonest <= (attempt.expiration or inf) <= latest:
            self.fail("outcome", f"job {f58(job)} expires at {attempt.expiration}, not {min(own, end)}", job)

    def _in_housekeeping(self, job: int) -> Ranks:
        listed = self.peek("housekeeping.list") or ()
        return sum([idset.to_ranks(each["ranks"]) for each in listed if each["id"] == job], NO_RANKS)
