"""Which jobs are preempted, and who gets what they free: by example, and against brute force."""

import os
import random
from itertools import combinations

import pytest
from brute_force import Model, random_rig, random_shape
from sched_rig import kind
from sharing_rig import SharingRig

from fluxlite.broker import slices
from fluxlite.formats import jobid
from fluxlite.messages.sched import Alloc, Terms
from fluxlite.plugins.sched_common import preemption, victims
from fluxlite.plugins.sched_fluxion import SchedFluxion
from fluxlite.plugins.sched_simple import SchedSimple

SEEDS = range(int(os.environ.get("FLUXLITE_TEST_SEEDS", 24)))
SCHEDULERS = {"simple": {"scheduler": SchedSimple}, "fcfs": {"policy": "fcfs"}, "easy": {"policy": "easy"}}
any_scheduler = pytest.mark.parametrize("settings", SCHEDULERS.values(), ids=SCHEDULERS)


def cost(rig, holdings):
    """The work that is lost at each priority, from the highest down."""
    lost = [0.0] * 32
    for holding in holdings:
        held = holding.resources
        lost[31 - rig.requests[holding.job].priority] += held.ncores * (rig.now - held.starttime) + 1e-3
    return [round(work, 4) for work in lost]


@any_scheduler
def test_the_victims_are_the_cheapest_set_and_their_preemptor_starts_when_they_have_gone(settings):
    preemptions = 0
    for seed in SEEDS:
        rng, shared = random.Random(seed), seed % 2
        rig = random_rig(rng, shared, rig=SharingRig, **settings)
        model = Model(rig)
        for _ in range(4):
            for _ in range(10):
                after = rng.choice([None, 0, 0, 0, 1e6])
                job = rig.submit(priority=rng.randint(1, 4), after=after, of=random_shape(rng, shared))
                if job in rig.waiting:
                    rig.cancel(job)
                for victim in list(rig.stopping):
                    rig.finish(victim)
                rig.broker.advance(rng.randint(1, 9))
            before = list(rig.running.values())
            for _ in range(8):  # For a job that fits the nodes, and has no room.
                wanted = Alloc(0, 0, "", random_shape(rng, shared), 0)
                if model.fits(wanted, []) and not model.fits(wanted, before):
                    break
            job = rig.submit(priority=rng.randint(3, 6), of=wanted.shape)
            request = rig.requests[job]
            allowed = [
                holding
                for holding in before
                if rig.requests[holding.job].terms.preemptible_after == 0
                and rig.requests[holding.job].priority < request.priority
            ]

            def would_do(some, request=request, before=before, model=model):
                return model.fits(request, [holding for holding in before if holding not in some])

            chosen = [rig.running[victim] for victim in rig.stopping]
            assert bool(chosen) == (would_do(allowed) and not would_do([])), seed
            if not chosen:
                if job in rig.waiting:
                    rig.cancel(job)
                continue
            preemptions += 1
            assert all(holding in allowed for holding in chosen) and would_do(chosen), seed
            assert not any(map(would_do, combinations(chosen, len(chosen) - 1))), seed
            if len(allowed) <= victims.FEW:
                sets = [some for n in range(len(allowed)) for some in combinations(allowed, n + 1)]
                best = next(filter(would_do, sorted(sets, key=lambda some, rig=rig: cost(rig, some))))
                assert cost(rig, chosen) == cost(rig, best), seed

            # Whatever comes meanwhile, and though the scheduler forgets everything, nobody else has it.
            rivals = []
            while rig.stopping and job in rig.waiting:
                if rng.random() < 0.3:
                    rig.load(rng.choice([SchedFluxion, SchedSimple]))
                terms = Terms(preempted_at=0)  # They preempt nobody.
                rivals.append(rig.submit(5, rng.choice([1, 9]), terms=terms, of=random_shape(rng, shared)))
                assert {*rig.stopping.values()} == {job} and "preempted" in rig.why(job), seed
                rig.finish(rng.choice(sorted(rig.stopping)), rng.choice([None, rng.getrandbits(6)]))
                model.check_nothing_overlaps()
            assert job in rig.running, seed
            model.check_grant(request, rig.running[job].resources)
            for rival in rig.waiting.keys() & rivals:
                rig.cancel(rival, turn=False)
            for ended in [*rig.stopping, job, *rig.running.keys() & rivals]:
                rig.finish(ended)
    assert preemptions > len(SEEDS)


@any_scheduler
def test_many_urgent_jobs_preempt_at_once_and_share_what_a_large_victim_leaves(settings):
    rig = SharingRig(kind("0", cores=8), **settings)
    large, *small = [rig.submit(priority=1 + (n == 1), after=0, n=n) for n in (4, 1, 1, 1, 1)]
    urgent = [rig.submit(priority=30) for _ in range(6)]
    assert len(rig.stopping) == 3 and large in rig.stopping
    for victim in list(rig.stopping):
        rig.finish(victim)
    assert set(urgent) <= rig.running.keys() and len(rig.running.keys() & small) == 2


@any_scheduler
def test_a_job_is_preempted_when_it_has_run_for_as_long_as_it_asked(settings):
    rig = SharingRig(kind("0", cores=1), **settings)
    victim, urgent = rig.submit(priority=1, after=600), rig.submit(priority=2)
    rig.broker.advance(599)
    assert not rig.stopping
    rig.broker.advance(2)
    assert rig.stopping == {victim: urgent}


@pytest.mark.parametrize("terms", [Terms(preempted_by=(1,)), Terms(preempted_at=5)])
def test_a_job_that_was_preempted_does_not_preempt_back_as_its_priority_grows(terms):
    rig = SharingRig(kind("0", cores=1))
    rig.submit(priority=5, after=0)
    rig.submit(priority=20, terms=terms)
    assert not rig.stopping


@any_scheduler
def test_a_licence_is_taken_from_a_job_on_other_nodes_and_kept_for_the_preemptor(settings):
    queues = {"a": {"requires": ["a"]}, "b": {"requires": ["^a"]}}
    rig = SharingRig(kind("0-1"), properties={"a": 1}, queues=queues, **settings)
    rig.set_totals(seats=2)
    holders = [rig.submit(priority=1, queue="a", after=0, uses={"seats": 1}) for _ in range(2)]
    urgent = rig.submit(priority=9, queue="b", uses={"seats": 2})
    rival = rig.submit(1, priority=1, queue="a", uses={"seats": 1})
    for holder in holders:
        assert rival in rig.waiting and urgent in rig.waiting
        rig.finish(holder)
    assert list(rig.running) == [urgent]


@any_scheduler
def test_only_the_shares_of_one_gpu_are_preempted_for_a_whole_one(settings):
    rig = SharingRig(kind("0", cores=8, gpus=2), **settings)
    jobs = [rig.submit(priority=priority, after=0, g=0.5) for priority in (1, 3, 2, 2)]
    rig.submit(priority=9, g=1)
    assert sorted(rig.stopping) == jobs[2:]


def test_one_dear_job_goes_before_many_that_together_have_done_more():
    rig = SharingRig(kind("0-1", cores=16), match="lonode")
    for _ in range(16):
        rig.submit(priority=1, after=0)
    rig.broker.advance(100)
    wide = rig.submit(priority=1, after=0, n=16)
    rig.broker.advance(100)
    rig.submit(priority=9, N=1, x=True)
    assert list(rig.stopping) == [wide]


def test_under_backfill_a_job_preempts_only_where_it_delays_no_job_ahead():
    rig = SharingRig(kind("0-1", cores=1), policy="easy")
    rig.submit(1000)
    victim = rig.submit(1000, priority=1, after=0)
    rig.submit(10, priority=30, N=2)
    rig.submit(2000, priority=20)
    assert not rig.stopping
    short = rig.submit(500, priority=20)
    assert rig.stopping == {victim: short}


@any_scheduler
def test_what_was_kept_for_a_cancelled_preemptor_goes_to_others(settings):
    rig = SharingRig(kind("0", cores=2), **settings)
    rig.submit(priority=1, after=0)
    urgent, other = rig.submit(priority=9, n=2), rig.submit(priority=1)
    assert f"room is kept for {jobid.f58(urgent)}" in rig.why(other)
    rig.cancel(urgent)
    assert other in rig.running


def test_nobody_is_preempted_for_a_job_that_a_reservation_would_stop_after_the_grace_time():
    rig = SharingRig(kind("0", cores=1))
    rig.submit(1000, priority=1, after=0)
    rig.reserve(("upkeep", 100, 100, "0"))
    rig.submit(90, priority=9)
    assert not rig.stopping


@pytest.mark.parametrize("scheduler", [SchedSimple, SchedFluxion])
def test_choosing_among_thousands_is_spread_over_turns(scheduler, monkeypatch):
    rig = SharingRig(kind("0-31", cores=64), scheduler=scheduler)
    for _ in range(2048):
        rig.submit(priority=1, after=0, turn=False)
    rig.broker.turn()
    trials, offers = [0], preemption.offers

    def counted(*arguments):
        trials[-1] += 1
        return offers(*arguments)

    monkeypatch.setattr(preemption, "offers", counted)
    rig.submit(priority=9, N=31, x=True, turn=False)
    rig.broker.turn()
    while rig.broker.slices:
        trials.append(0)
        rig.broker.turn()
    assert len(rig.stopping) == 31 * 64
    assert max(trials) < 2 * slices.SLICE_COST / victims.TRIAL_COST < sum(trials)


@any_scheduler
def test_a_job_preempts_before_those_behind_it_take_the_room_that_has_just_come_free(settings):
    rig = SharingRig(kind("0", cores=2), queues={"a": {}, "b": {}}, **settings)
    firm, victim = rig.submit(100, queue="a"), rig.submit(priority=1, after=0, queue="a")
    urgent, short = rig.submit(priority=30, n=2, queue="a"), rig.submit(5, priority=1, queue="b")
    rig.finish(firm)
    assert rig.stopping == {victim: urgent} and short in rig.waiting


@any_scheduler
def test_a_job_that_is_due_the_leftovers_does_not_take_what_was_freed_for_another(settings):
    rig = SharingRig(kind("0", cores=4), **settings)
    quick, slow = rig.submit(priority=1, after=0), rig.submit(priority=2, after=0, n=3)
    first, second, third = (rig.submit(priority=priority) for priority in (9, 9, 30))
    assert rig.stopping == {quick: first, slow: second}
    rig.finish(quick)
    assert first in rig.running and third in rig.waiting
    rig.finish(slow)
    assert not rig.waiting


@any_scheduler
def test_a_job_whose_victim_is_on_a_drained_node_does_not_keep_the_scheduler_searching(settings):
    rig = SharingRig(kind("0-1", cores=1), **settings)
    victim, _ = rig.submit(priority=1, after=0), rig.submit()
    urgent = rig.submit(priority=30)
    assert rig.stopping == {victim: urgent}
    rig.drain("0")
    rig.broker.advance(0.1)
    assert rig.broker.timers.next_due > rig.now + 1


def test_a_job_preempts_from_behind_one_that_may_not_when_no_core_is_free():
    rig = SharingRig(kind("0-1", cores=1))
    _, victim = rig.submit(10), rig.submit(priority=4, after=0)
    rig.submit(5, priority=30, terms=Terms(preempted_at=4))
    urgent = rig.submit(5, priority=20)
    assert rig.stopping == {victim: urgent}


@any_scheduler
def test_a_preemptor_starts_beside_another_that_has_just_started(settings):
    rig = SharingRig(kind("0", cores=1), kind("1", cores=3), **settings)
    _, _, firm = rig.submit(priority=1, after=0), rig.submit(priority=2, after=0), rig.submit(n=2)
    first, second = rig.submit(priority=9), rig.submit(priority=9)
    assert sorted(rig.stopping.values()) == [first, second]
    rig.finish(firm)
    assert not rig.waiting


@any_scheduler
def test_a_node_is_not_kept_for_a_preemptor_that_would_now_run_into_a_reservation(settings):
    rig = SharingRig(kind("0", cores=2), **settings)
    rig.reserve(("upkeep", 200, 60, "0"))
    rig.submit(190, priority=1, after=0)
    urgent, short = rig.submit(100, priority=30, n=2), rig.submit(5, priority=1)
    assert list(rig.stopping.values()) == [urgent] and short in rig.waiting
    rig.broker.advance(101)
    assert short in rig.running


@any_scheduler
def test_an_older_claim_does_not_move_into_the_room_of_a_later_job_s_victims(settings):
    rig = SharingRig(kind("0", cores=3, gpus=1), kind("1", cores=2), **settings)
    dear, gone, cheap = (rig.submit(priority=p, after=0, c=c) for p, c in ((2, 2), (3, 1), (1, 2)))
    rig.finish(gone)
    wide, narrow = rig.submit(priority=9, n=3), rig.submit(priority=8, c=2, g=1)
    assert rig.stopping == {cheap: wide, dear: narrow}
    assert "It has preempted" in rig.why(narrow)


@any_scheduler
def test_the_room_of_a_preemptor_that_is_given_too_long_a_limit_goes_to_the_next_job(settings):
    rig = SharingRig(kind("0", cores=1), **settings)
    rig.reserve(("upkeep", 200, 60, "0"))
    rig.submit(190, priority=1, after=0)
    first, second = rig.submit(5, priority=30), rig.submit(5, priority=20)
    rig.broker.advance(1)
    rig.send(Alloc(first, 30, "", rig.requests[first].shape, 500))
    assert "jobs that are being preempted" in rig.why(second)


@any_scheduler
def test_the_room_that_a_preemptor_no_longer_asks_for_goes_to_the_next_job(settings):
    rig = SharingRig(kind("0", cores=2), **settings)
    rig.submit(priority=1, after=0, c=2)
    first, second = rig.submit(priority=30, c=2), rig.submit(priority=20)
    rig.broker.advance(1)
    rig.send(Alloc(first, 30, "", rig.requests[second].shape, 0))
    assert "jobs that are being preempted" in rig.why(second)


@any_scheduler
def test_a_claim_is_not_blamed_for_a_node_that_lacks_a_pool(settings):
    rig = SharingRig(kind("0-2", cores=1), properties={"fast": 0b110}, **settings)
    rig.set_totals(disk=[0, 0, 1])
    rig.submit(priority=1, after=0), rig.submit(), rig.submit()
    rig.submit(priority=30)
    waiting = rig.submit(uses={"disk": 1}, requires='{"properties":["fast"]}')
    assert rig.stopping and "waits for cores" in rig.why(waiting) and "room is kept" not in rig.why(waiting)
