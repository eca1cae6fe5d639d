"""Faults that the simulator has found, as scripts: a seed means another run once the code changes."""

import gc
import weakref

import pytest
from sim_rig import Rig, stage

from fluxlite.broker import slices
from fluxlite.formats.jobid import f58
from fluxlite.messages.resource import Drain, InventoryStale
from fluxlite.messages.sched import Alloc, Estimates, Grant, SchedulerReady
from fluxlite.sim.cluster import faulty_plugin
from fluxlite.sim.cluster.broker import InjectedError
from fluxlite.sim.features.script import Submission
from fluxlite.sim.features.workload import jobspec

FCFS = {"sched-fluxion-qmanager": {"queue-policy": "fcfs"}}


def break_at(rig, kind, module, steps=0):
    """Have a module of the leader raise, this many steps after the next such message is sent."""
    leader = rig.leader
    leader.after_message(kind, steps, lambda: leader.fail(leader.modules[module], InjectedError()))


def test_a_job_manager_that_raises_during_a_submit_keeps_no_token_without_its_job():
    with Rig() as rig:
        break_at(rig, Alloc, "job-manager")
        rig.wait(rig.submit(1), "clean")
        assert len(rig.checker.eventlogs) == 1


@pytest.mark.parametrize("steps", range(5))
def test_a_failed_epilog_drains_its_node_though_the_resource_module_raises_in_that_turn(steps):
    with Rig(epilog=stage(1)) as rig:
        rig.context.chances["epilog fails"] = 1
        break_at(rig, Drain, "resource", steps)
        rig.wait(rig.submit(1), "clean")
        rig.run(1)
        assert rig.ranks_in("drained") == "0"


def test_a_drain_that_finds_no_resource_module_outlasts_a_crash():
    with Rig(epilog=stage(1)) as rig:
        rig.context.chances["epilog fails"] = 1
        job = rig.submit(1)
        rig.wait(job, "epilog-start")
        rig.leader.remove("resource")
        rig.wait(job, "clean")
        rig.machines[0].crash(1)
        rig.run(3)
        assert rig.ranks_in("drained") == "0"
        rig.call("resource.undrain", targets="0")
        rig.machines[0].crash(1)
        rig.run(3)
        assert rig.ranks_in("drained") == ""


def test_a_node_comes_online_though_the_resource_module_raises_after_asking_for_its_inventory():
    with Rig(nodes=2) as rig:
        break_at(rig, InventoryStale, "resource", steps=2)
        rig.leader.post(InventoryStale(0))
        rig.leader.post(InventoryStale(1))
        rig.run(2)
        assert rig.call("resource.status")["online"] == "0-1"


def test_a_command_that_waits_for_a_commit_does_not_reach_a_node_that_has_rebooted_meanwhile():
    with Rig(nodes=2) as rig:
        rig.call("resource.drain", targets="0")
        rig.leader.after_message(Alloc, 0, lambda: rig.disk.fail(True))
        ids = rig.workload.submit(jobspec(["sleep", 100]))
        rig.run(0.1)
        rig.machines[1].reboot(0.1)
        rig.run(4)
        rig.disk.fail(False)
        rig.until(lambda: ids)
        rig.wait(ids[0], "clean")
        rig.run(1)
        assert not rig.checker.nodes[1].living


def test_a_job_manager_that_is_reloaded_is_freed_though_its_plugins_kept_views_of_jobs():
    with Rig() as rig:
        first = rig.submit(5)
        rig.submit(1, dependencies=[{"scheme": "afterany", "value": str(first)}])
        old = weakref.ref(rig.leader.modules["job-manager"].module)
        rig.call("module.reload", name="job-manager")
        rig.run(10)
        gc.collect()
        assert old() is None


def restart_with(rig, **job_manager):
    rig.call("config.load", sources=[{"name": "new", "document": {"job-manager": job_manager}}])
    rig.call("module.reload", name="job-manager")
    rig.run(0.1)


def test_a_prolog_does_not_run_twice_though_per_rank_is_switched_on_and_off_across_restarts():
    on_the_leader = stage(5) | {"per-rank": False}
    with Rig(nodes=2, prolog=on_the_leader) as rig:
        rig.call("resource.drain", targets="0")
        job = rig.submit(1)
        rig.run(0.1)
        restart_with(rig, prolog=stage(5))
        restart_with(rig, prolog=on_the_leader)
        rig.wait(job, "clean")
        assert [run.status for run in rig.checker.runs.values()] == [0, 0, 0]


def test_an_epilog_that_runs_on_a_node_is_not_cut_short_when_per_rank_is_switched_off():
    with Rig(nodes=2, epilog=stage(20)) as rig:
        job = rig.submit(1, nodes=2)
        rig.wait(job, "epilog-start")
        rig.run(0.1)
        restart_with(rig, epilog=stage(1) | {"per-rank": False})
        rig.wait(job, "free")
        assert [run.status for run in rig.checker.runs.values()] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "second", "answered", "loaded"),
    [
        ("load", "reload", [False, True], True),
        ("reload", "reload", [True, True], True),
        ("reload", "remove", [True, True], False),
    ],
)
def test_two_requests_about_one_module_in_one_turn_act_as_if_one_came_later(first, second, answered, loaded):
    with Rig() as rig:
        bodies = {"load": {"source": "job-list"}}
        replies = [
            rig.send(f"module.{verb}", name="job-list", **bodies.get(verb, {})) for verb in (first, second)
        ]
        rig.run(2)
        assert list(map(bool, replies)) == answered
        assert ("job-list" in [module["name"] for module in rig.call("module.list")]) == loaded


def test_a_lost_gpu_is_noticed_though_the_resource_module_raised_after_asking_twice_for_the_inventory():
    with Rig(nodes=2, gpus=2) as rig:
        leader = rig.leader
        leader.after_steps(2, lambda: leader.fail(leader.modules["resource"], InjectedError()))
        leader.post(InventoryStale(1))
        leader.post(InventoryStale(1))
        rig.run(2)
        rig.machines[1].gpus["GPU-1-0"] = False
        rig.until(lambda: rig.checker.nodes[1].missing_gpus, 20)
        rig.machines[1].gpus["GPU-1-0"] = True


def test_a_job_that_waits_for_its_retry_has_started_for_those_that_depend_on_it():
    with Rig(prolog=stage(3)) as rig:
        ids = rig.workload.submit(jobspec(["sleep", 1, 1], retry=1))
        rig.until(lambda: ids)
        rig.wait(ids[0], "retry")
        dependent = rig.submit(1, dependencies=[{"scheme": "after", "value": str(ids[0])}])
        assert "depend" in rig.events(dependent)


def test_why_does_not_blame_a_job_that_holds_up_nobody():
    with Rig(nodes=2) as rig:
        rig.call("config.load", sources=[{"name": "new", "document": FCFS}])
        rig.call("resource.drain", targets="1", reason="admin")
        rig.submit(20, cores=4)
        first, both, last = rig.submit(1), rig.submit(1, nodes=2), rig.submit(1)
        answer = rig.call("job-manager.why", id=last)
        assert f"behind {f58(first)}," in answer
        assert f58(both) not in answer


def test_a_request_that_crosses_a_schedulers_hello_is_still_withdrawn():
    with Rig() as rig:
        rig.submit(5, cores=4, duration=9)
        job = rig.submit(1)
        rig.leader.post(SchedulerReady())  # As if the scheduler had said this just before it got the request.
        rig.leader.after_steps(1, lambda: rig.send("queue.set", started=False))
        rig.run(1)
        assert job not in rig.leader.ask(Estimates())


def test_a_job_manager_that_is_reloaded_just_after_a_grant_still_runs_the_prolog():
    with Rig(prolog=stage(1)) as rig:
        rig.leader.after_message(Grant, 2, lambda: rig.send("module.reload", name="job-manager"))
        job = rig.submit(1)
        assert rig.wait(job, "prolog-finish") <= rig.wait(job, "start")


def test_a_plugin_that_comes_back_in_slices_finds_the_units_of_all_its_jobs(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_COST", 1)
    with Rig() as rig:
        broken = {"broken_from": str(rig.clock.now + 0.1), "broken_until": str(rig.clock.now + 2)}
        rig.call("jobtap.load", source=faulty_plugin.__file__, settings=broken)
        jobs = rig.submit(1, copies=4)
        rig.run(0.2)
        rig.call("module.reload", name="job-manager")
        rig.run(3)
        assert rig.checker.suspended
        rig.call("jobtap.load", source=faulty_plugin.__file__)
        for job in jobs:
            rig.wait(job, "clean")


def test_fair_share_counts_running_jobs_though_one_ends_while_it_is_being_loaded(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_COST", 1)
    settings = {"half_life": "6000", "gpu_weight": "2", "interval": "2", "shares": "{}"}
    with Rig(cores=40) as rig:
        rig.call("jobtap.load", source="fair-share", settings=settings)
        first, *_, last = rig.submit(60, copies=40)
        rig.wait(last, "start")
        rig.run(30)
        rig.send("job-manager.raise", ids=[first], type="cancel")
        rig.call("jobtap.load", source="fair-share", settings=settings)
        rig.wait(first, "clean")
        for _ in range(2):  # The second time from what was saved.
            (user,) = rig.call("jobtap.query", name="fair-share")["users"].values()
            assert user["core_hours"] * 3600 == pytest.approx(40 * 30, rel=0.05)
            rig.call("jobtap.load", source="fair-share", settings=settings)


def test_a_job_that_has_preempted_another_is_denied_once_it_can_never_be_met():
    with Rig() as rig:
        victim = rig.submit(20, cores=4, **{"preemptible-after": 0})
        rig.wait(victim, "start")
        rig.context.chances["task ignores signals"] = 1
        ids = rig.workload.submit(jobspec(["sleep", 1], cores=4), urgency=20)
        rig.wait(victim, "exception")
        rig.call("config.load", sources=[{"name": "new", "document": {"resource": {"exclude": "node0"}}}])
        assert rig.wait(ids[0], "exception") < rig.wait(victim, "free")


def test_a_limit_on_a_sweep_that_has_ended_leaves_nothing_in_memory():
    with Rig() as rig:
        rig.workload.play(Submission(0, 1, 0.1, copies=2, sweep=True))
        rig.run(5)
        for limit in 0, 1:
            rig.call("sweep.limit", id=rig.workload.sweeps[0].id, max_running=limit)
