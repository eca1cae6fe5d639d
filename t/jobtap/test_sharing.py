"""fair-share and user-limits."""

import pwd
import random

import pytest

from fluxlite.errors import Error
from fluxlite.jobtap import Plugin, on
from fluxlite.plugins.jobtap import quotas
from fluxlite.testing import Cluster

ANN, BOB = 2001, 2002
HOUR = 3600


def use(cluster, userid, seconds, **size):
    job = cluster.submit(userid=userid, **size)
    cluster.advance(seconds)
    cluster.finish(job)


def first_of(cluster, *users):
    """Whose job has the highest priority, the earliest winning a tie."""
    jobs = {userid: cluster.submit(userid=userid, ntasks=4) for userid in users}
    first = max(users, key=lambda userid: cluster.job(jobs[userid]).priority)
    for job in jobs.values():
        cluster.cancel(job)
    return first


def core_hours(cluster, userid):
    return cluster.query("fair-share")["users"][str(userid)]["core_hours"]


def test_the_lighter_user_overtakes_as_soon_as_the_other_has_used_more():
    with Cluster(cores=1) as cluster:
        cluster.load("fair-share")
        first, second, other = (cluster.submit(userid=userid) for userid in (ANN, ANN, BOB))
        cluster.advance(2)
        cluster.finish(first)
        assert cluster.states(second, other) == ["SCHED", "RUN"]
        assert "By fair share, 1 other user goes first" in cluster.why(second)


def test_usage_counts_against_shares():
    with Cluster() as cluster:
        cluster.load("fair-share", shares={BOB: 4})
        use(cluster, ANN, HOUR)
        use(cluster, BOB, 2 * HOUR)
        assert first_of(cluster, ANN, BOB) == BOB
        use(cluster, BOB, 4 * HOUR)
        assert first_of(cluster, BOB, ANN) == ANN


def test_a_job_that_still_runs_counts_and_so_do_its_gpus():
    with Cluster(gpus=1) as cluster:
        cluster.load("fair-share", gpu_weight=9)
        cluster.submit(userid=ANN, gpus_per_task=1)
        waiting = [cluster.submit(userid=userid, ntasks=4) for userid in (ANN, BOB)]
        cluster.advance(HOUR)
        assert core_hours(cluster, ANN) == pytest.approx(10, rel=0.01)
        assert cluster.job(waiting[0]).priority < cluster.job(waiting[1]).priority


def test_usage_halves_in_each_half_life():
    with Cluster() as cluster:
        cluster.load("fair-share", half_life="1d")
        use(cluster, ANN, HOUR)
        before = core_hours(cluster, ANN)
        cluster.advance(48 * HOUR)
        assert core_hours(cluster, ANN) == pytest.approx(before / 4)


def test_restarts_and_reloads_neither_lose_usage_nor_count_it_twice():
    def usage(upset):
        with Cluster() as cluster:
            cluster.load("fair-share", half_life="2h")
            cluster.submit(userid=ANN)
            use(cluster, ANN, HOUR, ntasks=2)
            for _ in range(2):
                upset(cluster)
            return core_hours(cluster, ANN)

    calm = usage(lambda cluster: cluster.advance(HOUR))
    assert usage(lambda cluster: cluster.restart(downtime_s=HOUR)) == pytest.approx(calm)
    assert usage(lambda c: (c.advance(HOUR), c.load("fair-share", half_life="2h"))) == pytest.approx(calm)


def test_urgency_orders_a_users_own_jobs_and_no_others():
    with Cluster() as cluster:
        cluster.load("fair-share")
        use(cluster, ANN, HOUR)
        cluster._call("queue.set", started=False)
        jobs = [
            cluster.submit(userid=who, urgency=urgency) for who, urgency in ((ANN, 5), (ANN, 16), (BOB, 1))
        ]
        low, high, other = (cluster.job(job).priority for job in jobs)
        assert low < high < other


def test_a_waiting_job_is_not_given_an_entry_for_each_job_that_ends():
    with Cluster(cores=1) as cluster:
        cluster.load("fair-share")
        use(cluster, ANN, HOUR)
        jobs = [cluster.submit(userid=ANN) for _ in range(100)]
        for job in jobs[:-1]:
            cluster.advance(30)
            cluster.finish(job)
        assert 1 < cluster.events(jobs[-1]).count("priority") <= 5


def test_a_user_who_has_left_does_not_keep_the_instance_from_starting(monkeypatch):
    with Cluster() as cluster:
        cluster.load("fair-share", shares={"root": 4})
        cluster.load("user-limits", users={"root": {"cores": 1}})
        monkeypatch.setattr(pwd, "getpwnam", {}.__getitem__)
        cluster.restart()
        with pytest.raises(Error, match="limit of 1 cores"):
            cluster.submit(userid=0, ntasks=2)
        cluster.submit(userid=0)
        assert cluster.query("fair-share")["users"]["0"]["shares"] == 4


@pytest.mark.parametrize(
    "plugin, settings, cause",
    [
        ("fair-share", {"shares": {"no such user": 1}}, "no user 'no such user'"),
        ("fair-share", {"shares": {"root": 1, "0": 2}}, "twice"),
        ("fair-share", {"default_shares": 0}, "default_shares"),
        ("fair-share", {"half_life": 0}, "at least 1s"),
        ("user-limits", {"cores": -2}, "cores"),
        ("user-limits", {"users": {"root": {"cpus": 1}}}, "cpus"),
    ],
)
def test_bad_settings_are_refused(plugin, settings, cause):
    with Cluster() as cluster, pytest.raises(Error, match=cause):
        cluster.load(plugin, **settings)


@pytest.mark.parametrize(
    "limit, size, why",
    [
        ({"jobs": 2}, {}, "limit on running jobs is 2, with 2 in use."),
        ({"cores": 5}, {"ntasks": 2}, "limit on cores is 5, with 4 in use, and it needs 2 more."),
        ({"gpus": 2}, {"gpus_per_task": 1}, "limit on GPUs is 2"),
        ({"cores": 11}, {"nodes": 1, "exclusive": True}, "with 8 in use, and it needs 4 more."),
    ],
)
def test_a_user_at_a_limit_waits_and_holds_up_nobody_else(limit, size, why):
    with Cluster(nodes=4, gpus=1) as cluster:
        cluster.load("user-limits", **limit)
        jobs = [cluster.submit(userid=userid, **size) for userid in (ANN, ANN, ANN, ANN, BOB)]
        assert cluster.states(*jobs) == ["RUN", "RUN", "SCHED", "SCHED", "RUN"]
        assert why in cluster.why(jobs[2])
        cluster.finish(jobs[0])
        assert cluster.states(*jobs) == ["INACTIVE", "RUN", "RUN", "SCHED", "RUN"]


def test_a_job_that_could_never_fit_its_users_limit_is_refused():
    with Cluster() as cluster:
        cluster.load("user-limits", cores=2, users={BOB: {"cores": -1}})
        with pytest.raises(Error, match="3 cores exceeds this user's limit of 2"):
            cluster.submit(userid=ANN, ntasks=3)
        whole_node = cluster.submit(userid=ANN, nodes=1, exclusive=True)
        assert "4 cores exceeds this user's limit of 2" in cluster.why(whole_node)
        assert cluster.states(whole_node, cluster.submit(userid=BOB, ntasks=4)) == ["INACTIVE", "RUN"]


def test_jobs_that_cannot_start_keep_no_place_from_one_that_can():
    with Cluster(nodes=2) as cluster:
        cluster.load("user-limits", jobs=1)
        cluster._call("resource.drain", targets="1")
        running = cluster.submit()
        held = cluster.submit()
        cluster.set_urgency(held, 0)
        stuck = [cluster.submit(dependencies=f"afterok:{held}"), cluster.submit(requires="rank:1")]
        able = cluster.submit()
        cluster.finish(running)
        cluster.advance(1)
        assert cluster.states(held, *stuck, able) == ["SCHED", "DEPEND", "SCHED", "RUN"]


def test_all_users_with_room_share_one_bound_on_the_jobs_let_go_each_second(monkeypatch):
    monkeypatch.setattr(quotas, "MOST_AT_ONCE", 40)
    asked = []

    class Watcher(Plugin):
        @on("job.admit")
        def admit(self, job, resources):
            asked.append(job.id)

    with Cluster(nodes=2) as cluster:
        cluster.load("user-limits", jobs=1)
        cluster.load(Watcher)
        cluster._call("resource.drain", targets="1")
        running, able = [], []
        for userid in ANN, BOB:
            running.append(cluster.submit(userid=userid))
            cluster.submit_sweep(100, userid=userid, requires="rank:1")
            able.append(cluster.submit(userid=userid))
        for job in running:
            cluster.finish(job)
        for due in 8, 32, 40, 40:
            asked.clear()
            cluster.advance(1)
            assert len(asked) == due
        cluster.advance(2)
        assert cluster.states(*able) == ["RUN", "RUN"]


def test_removing_the_limits_lets_waiting_jobs_start():
    with Cluster() as cluster:
        cluster.load("user-limits", jobs=1)
        jobs = [cluster.submit() for _ in range(3)]
        cluster.remove("user-limits")
        assert cluster.states(*jobs) == ["RUN"] * 3


@pytest.mark.parametrize("seed", range(3))
def test_limits_hold_and_all_jobs_end_through_restarts_reloads_and_retries(seed):
    rng = random.Random(seed)
    limits = {"jobs": 3, "cores": 6, "gpus": 2}
    sizes = [{}, {"ntasks": 3}, {"gpus_per_task": 1}, {"nodes": 1, "exclusive": True}]
    with Cluster(nodes=4, gpus=2) as cluster:
        cluster.load("user-limits", **limits)
        cluster.load("fair-share")
        jobs, to_submit = [], 40
        while to_submit or jobs:
            running = [job for job in jobs if cluster.job(job).state == "RUN"]
            match rng.choice(["submit"] * 4 + ["end"] * 3 + ["cancel", "restart", "reload"]):
                case "submit" if to_submit:
                    to_submit -= 1
                    jobs.append(cluster.submit(userid=rng.choice([ANN, BOB]), retry=1, **rng.choice(sizes)))
                case "end" if running:
                    cluster.finish(rng.choice(running), rng.choice([0, 1]))
                case "cancel" if jobs:
                    cluster.cancel(rng.choice(jobs))
                case "restart":
                    cluster.restart()
                case "reload":
                    cluster.load("user-limits", **limits)
            cluster.advance(2)
            jobs = [job for job in jobs if cluster.job(job).state != "INACTIVE"]
            views = [cluster.job(job) for job in jobs]
            assert not views or any(view.held for view in views)
            for userid in ANN, BOB:
                held = [view.held for view in views if view.userid == userid and view.held]
                assert len(held) <= 3 and sum(r.ncores for r in held) <= 6 and sum(r.ngpus for r in held) <= 2
            assert not [line for line in cluster.log() if "Traceback" in line]
