"""The schedulers keep jobs off reserved nodes, and plan round them: against brute force, and by example."""

import math
import os
import random

import pytest
from brute_force import Model, random_history, random_rig
from sched_rig import kind
from sharing_rig import SharingRig

from fluxlite.formats import idset
from fluxlite.messages.sched import Terms
from fluxlite.plugins.sched_simple import SchedSimple
from fluxlite.scheduler import Scheduler

SEEDS = range(int(os.environ.get("FLUXLITE_TEST_SEEDS", 16)))
SCHEDULERS = {name: {"policy": name} for name in ("fcfs", "easy", "conservative")} | {
    "simple": {"scheduler": SchedSimple}
}
any_scheduler = pytest.mark.parametrize("settings", SCHEDULERS.values(), ids=SCHEDULERS)


def booked(rig, request, start):
    end, ranks = start + (request.duration or math.inf), 0
    for each in rig.reservations:
        ranks |= each.ranks if each.start < end and start < each.end else 0
    return ranks


def fits_at(model, request, holdings, time):
    left = [holding for holding in holdings if model.due(holding) > time]
    return model.fits(request, left, drained=model.rig.drained | booked(model.rig, request, time))


@any_scheduler
def test_no_job_runs_into_a_window_and_the_first_that_could_start_does_so_as_early_as_it_can(settings):
    for seed in SEEDS:
        rng = random.Random(seed)
        rig = random_rig(rng, seed % 2, rig=SharingRig, **settings)
        model = Model(rig)
        for step, started in enumerate(random_history(rig, seed)):
            model.check_nothing_overlaps()
            for job in started:
                held = rig.running[job].resources
                assert not held.ranks & booked(rig, rig.requests[job], held.starttime), seed
            if step % 8 == 0 or any(each.end <= rig.now for each in rig.reservations):
                ranks = [idset.from_mask(rng.getrandbits(len(rig.cluster.hosts))) for _ in range(3)]
                rig.reserve(
                    *[(f"r{n}", 70 * n + rng.choice([0, 12.5, 30.5]), 35, ranks[n]) for n in range(3)]
                )
            line = model.line()
            if settings.get("policy", "fcfs") == "fcfs":  # Else one that is set aside has a planned start.
                line = [request for request in line if fits_at(model, request, [], rig.now)]
            assert all("about to" not in rig.why(job) for job in rig.waiting), seed
            if not line:
                continue
            holdings = list(rig.running.values())
            times = sorted({rig.now, *map(model.due, holdings), *(each.end for each in rig.reservations)})
            start = next((time for time in times if fits_at(model, line[0], holdings, time)), math.inf)
            assert start > rig.now, seed
            if "policy" in settings:
                assert rig.estimates().get(line[0].job, math.inf) == start - rig.epoch, seed


def test_a_plan_behind_many_releases_stops_at_the_end_of_a_window():
    rig = SharingRig(kind("0-1", cores=50), match="lonode")
    for limit in range(100):
        rig.submit(10 + limit, turn=False)
    rig.broker.turn()
    rig.reserve(("class", 55, 20, "0"))
    wide = rig.submit(10, n=40)
    assert rig.estimates()[wide] == 75


@any_scheduler
def test_a_waiting_job_lets_others_pass_from_the_moment_that_it_could_not_end_in_time(settings):
    rig = SharingRig(kind("0", cores=2), **settings)
    rig.submit(90)
    rig.reserve(("upkeep", 100, 50, "0"))
    wide, small = rig.submit(60, n=2), rig.submit(30)
    rig.broker.advance(41)
    assert small in rig.running and wide in rig.waiting


@pytest.mark.parametrize("policy", ["easy", "hybrid", "conservative"])
def test_backfill_does_not_delay_a_job_that_waits_for_the_end_of_a_window(policy):
    rig = SharingRig(kind("0-1", cores=2), policy=policy)
    rig.reserve(("class", 0, 100, "1"))
    wide, long, short = rig.submit(50, N=2, x=True), rig.submit(500), rig.submit(90)
    assert list(rig.running) == [short] and "held back for" in rig.why(long)
    assert rig.estimates()[wide] == 100
    urgent = rig.submit(500, priority=20)
    assert urgent in rig.running
    rig.finish(urgent)
    rig.cancel(wide)
    assert long in rig.running


def test_a_job_with_no_limit_is_expected_to_end_with_its_reservation():
    rig = SharingRig(kind("0", cores=1))
    rig.reserve(("class", -60, 100, "0"))
    rig.submit(100, terms=Terms("class", ends_by=rig.now + 40))
    outside = rig.submit(10)
    assert rig.estimates() == {outside: 40}


def test_no_node_is_held_back_for_a_window_that_ends_more_than_a_day_from_now():
    rig = SharingRig(kind("0-1", cores=2))
    rig.reserve(("term", 0, 3 * 86400, "1"))
    rig.submit(50, N=2, x=True)
    early = rig.submit()
    assert early in rig.running
    rig.finish(early)
    rig.broker.advance(2 * 86400 + 1)
    assert rig.submit() in rig.waiting


@any_scheduler
def test_the_jobs_of_a_reservation_wait_behind_no_others(settings):
    rig = SharingRig(kind("0-1", cores=1), **settings)
    rig.reserve(("class", 0, 100, "1"))
    for _ in range(40):
        rig.submit()
    assert rig.submit(50, terms=Terms("class"), requires='{"ranks": ["1"]}') in rig.running


def test_a_job_that_is_set_aside_is_told_why_and_when():
    rig = SharingRig(kind("0-1"))
    rig.reserve(("upkeep", 3600, 7200, "0-1"))
    job = rig.submit()
    assert rig.why(job) == (
        "It needs 1 core, but reservation upkeep takes n[0-1] in 1h, for 2h. Other jobs may pass it."
        " With a time limit under 1h it could run first."
    )
    assert rig.estimates() == {job: 10800}


def test_a_sites_scheduler_that_knows_nothing_of_them_keeps_off_reserved_nodes_and_preempts_nobody():
    class Greedy(Scheduler):
        def schedule(self):
            for job in self.waiting():
                self.start(job, reversed(self.nodes(job)))

    rig = SharingRig(kind("0-1", cores=1), scheduler=Greedy)
    rig.reserve(("class", 10, 100, "1"))
    first, second = rig.submit(20, priority=1, after=0), rig.submit(20, priority=9)
    assert (rig.ranks(first), list(rig.waiting), rig.stopping) == ("0", [second], {})
    assert "reservation class takes n1" in rig.why(second)


@any_scheduler
def test_a_job_that_waits_inside_a_reservation_sets_no_alarm_for_the_next(settings):
    rig = SharingRig(kind("0", cores=2), **settings)
    rig.reserve(("today", 0, 60, "0"), ("later", 60, 60, "0"))
    inside = Terms("today", ends_by=rig.now + 60)
    rig.submit(60, terms=inside)
    rig.broker.advance(1)
    assert rig.submit(60, n=2, terms=inside) in rig.waiting
    assert rig.broker.timers.next_due > rig.now + 1
