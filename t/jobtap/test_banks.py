"""Banks: members, limits, budgets and fair share."""

import grp
import pwd
import time
from collections import Counter
from datetime import datetime

import pytest

from fluxlite.errors import Error
from fluxlite.jobtap import Plugin, Reject, on
from fluxlite.plugins.jobtap.banks import shortlist
from fluxlite.plugins.jobtap.banks.budgets import period_around
from fluxlite.testing import Cluster

ANN, BOB, CAT = 2001, 2002, 2003
HOUR, DAY = 3600, 86400
BANK = "attributes.system.bank"
QUEUES = 'queues = {batch = {}, debug = {}}\npolicy.jobspec.defaults.system.queue = "batch"\n'


def banks(science="", physics="", biology="", before=""):
    return f"""{before}
        [banks.science]
        {science}
        [banks.physics]
        parent = "science"
        users = [{ANN}, {BOB}]
        {physics}
        [banks.biology]
        parent = "science"
        users = [{BOB}, {CAT}]
        {biology}"""


def use(cluster, userid, seconds, **options):
    job = cluster.submit(userid=userid, **options)
    cluster.advance(seconds)
    cluster.finish(job)


def shown(cluster, bank, userid=None):
    return next(
        row for row in cluster.call("banks", "list") if (row["bank"], row["userid"]) == (bank, userid)
    )


def to_a_new_day(cluster):
    cluster.advance(period_around(cluster.now, "day")[1] - cluster.now)


def test_with_no_banks_a_bank_is_free_text():
    with Cluster() as cluster:
        assert cluster.job(cluster.submit(bank="any thing")).bank == "any thing"
        assert cluster.job(cluster.submit()).bank == ""


def test_a_job_gets_the_default_bank_and_only_its_users_banks_are_taken():
    with Cluster(config=banks()) as cluster:
        assert [cluster.job(cluster.submit(userid=user)).bank for user in (BOB, CAT)] == [
            "physics",
            "biology",
        ]
        assert {cluster.job(job).bank for job in cluster.submit_sweep(3, userid=CAT)} == {"biology"}
        for userid, bank, refusal in [
            (ANN, "biology", "not in bank biology, and has physics"),
            (ANN, "science", "not in bank science"),
            (ANN, "physic", "no bank 'physic' .did you mean physics"),
            (4242, None, "user 4242 has no bank"),
        ]:
            with pytest.raises(Error, match=refusal):
                cluster.submit(userid=userid, bank=bank)
        cluster.configure(banks(biology=f"default-for = [{BOB}]"))
        assert cluster.job(cluster.submit(userid=BOB)).bank == "biology"


def test_members_come_by_name_by_group_or_all_at_once():
    nobody, daemon = pwd.getpwnam("nobody"), pwd.getpwnam("daemon")
    config = f"""
        banks.public.users = ["*"]
        banks.group.groups = ["{grp.getgrgid(nobody.pw_gid).gr_name}"]
        banks.named.users = ["daemon"]"""
    with Cluster(config=config) as cluster:
        jobs = [cluster.submit(userid=user) for user in (nobody.pw_uid, daemon.pw_uid, ANN)]
        assert [cluster.job(job).bank for job in jobs] == ["group", "named", "public"]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ('banks.a.parent = "b"', "no bank 'b'"),
        ('banks.a.parent = "b"\nbanks.b.parent = "a"', "a -> b -> a"),
        ('banks.a.users = ["no such user"]', "banks.a.users: there is no user 'no such user'"),
        ('banks.a.groups = ["no such group"]', "no group 'no such group'"),
        ('banks.a.queues = ["debug"]', "no queue 'debug'"),
        ("banks.a.default-for = [7]\nbanks.b.default-for = [7]", "two defaults"),
        ("banks.a.max-running-job = 1", "max-running-jobs"),
        ("banks.a.users = [99999999999]", "there is no user '99999999999'"),
        ("banks.a = {users = [7001], user-shares.7002 = 3}", "user 7002 is not in this bank"),
        ('banks.a.budget = {core-hours = 1, period = "30d"}', "expected one of 'day', 'week', .* not '30d'"),
        ("banks.a.shares = nan", "shares"),
        ('banks.a.budget.period = "day"', "core-hours"),
        ('banks."a b" = {}', "cannot name a bank"),
        ('priority.half-life = "1m"', "at least 1h"),
    ],
)
def test_a_bad_table_is_refused_and_the_old_banks_stay(config, complaint):
    with Cluster(config=banks()) as cluster:
        with pytest.raises(Error, match=complaint):
            cluster.configure(config)
        assert cluster.job(cluster.submit(userid=ANN)).bank == "physics"


def test_queues_are_limited_by_a_bank_and_by_those_above_it():
    with Cluster(config=banks('queues = ["batch"]', 'queues = ["batch", "debug"]', before=QUEUES)) as cluster:
        job = cluster.submit(userid=ANN, urgency=0)
        with pytest.raises(Error, match="bank physics may not use queue debug"):
            cluster.submit(userid=ANN, queue="debug")
        with pytest.raises(Error, match="may not use queue debug"):
            cluster.update(job, {"attributes.system.queue": "debug"})


def test_a_job_over_any_limit_above_it_waits_and_holds_up_nobody():
    config = banks("max-cores = 5", "max-running-jobs = 2\nper-user.max-running-jobs = 1")
    with Cluster(cores=8, config=config) as cluster:
        ann, ann_2, bob = (cluster.submit(userid=user) for user in (ANN, ANN, BOB))
        large, small = cluster.submit(userid=CAT, ntasks=4), cluster.submit(userid=CAT)
        cluster.restart()
        assert cluster.states(ann, ann_2, bob, large, small) == ["RUN", "SCHED", "RUN", "SCHED", "RUN"]
        assert "physics user's limit on running jobs is 1" in cluster.why(ann_2)
        assert "bank science's limit on cores is 5, with 3 in use, and it needs 4 more" in cluster.why(large)
        with pytest.raises(Error, match="6 cores exceeds bank science's limit of 5"):
            cluster.submit(userid=CAT, ntasks=6)
        cluster.finish(ann)
        assert cluster.states(ann_2, large) == ["RUN", "SCHED"]
        cluster.configure(banks())
        assert cluster.states(large) == ["RUN"]


def test_active_jobs_are_refused_at_the_limit_and_a_waiting_job_can_change_banks():
    with Cluster(config=banks("max-active-jobs = 2", "max-running-jobs = 1")) as cluster:
        first, second = cluster.submit(userid=BOB), cluster.submit(userid=BOB)
        with pytest.raises(Error, match="science's limit of 2 active jobs"):
            cluster.submit(userid=CAT)
        with pytest.raises(Error, match="not in bank science"):
            cluster.update(second, {BANK: "science"})
        cluster.update(second, {BANK: "biology"})
        assert cluster.states(second) == ["RUN"]
        cluster.finish(first)
        cluster.submit(userid=CAT)


def test_older_jobs_go_on_with_no_bank_and_wait_with_one_that_their_user_lacks():
    with Cluster(cores=1) as cluster:
        running, lost, plain = (cluster.submit(userid=ANN, bank=bank) for bank in ("old", "old", None))
        cluster.configure(banks())
        cluster.update(plain, {"attributes.system.job.name": "renamed"})
        cluster.finish(running)
        cluster.finish(plain)
        assert "there is no bank 'old'" in cluster.why(lost)
        cluster.update(lost, {BANK: "physics"})
        assert cluster.states(lost) == ["RUN"]


def test_a_budget_sets_time_limits_aside_gives_back_what_is_unused_and_is_renewed():
    with Cluster(config=banks('budget = {core-hours = 3, period = "day"}')) as cluster:
        to_a_new_day(cluster)
        with pytest.raises(
            Error, match="4 core-hours, by its time limit, exceeds bank science's budget of 3"
        ):
            cluster.submit(userid=ANN, time_limit="4h")
        first, second, third = (cluster.submit(userid=user, time_limit="2h") for user in (ANN, CAT, CAT))
        assert "3 core-hours a day, with 0 spent and 2 set aside" in cluster.why(second)
        cluster.advance(HOUR)
        cluster.finish(first)
        assert cluster.states(second, third) == ["RUN", "SCHED"]
        cluster.advance(3 * HOUR)
        cluster._call("job-manager.purge", num_limit=0)
        cluster.restart()
        assert "with 3 spent" in cluster.why(third)
        to_a_new_day(cluster)
        cluster.advance(1)
        assert cluster.states(third) == ["RUN"]


def test_a_job_with_no_time_limit_is_charged_as_it_runs_and_is_not_stopped():
    with Cluster(config=banks(physics='budget = {core-hours = 1, period = "day"}')) as cluster:
        to_a_new_day(cluster)
        endless = cluster.submit(userid=ANN)
        cluster.advance(HOUR + 60)
        assert cluster.states(endless, cluster.submit(userid=BOB)) == ["RUN", "SCHED"]


def test_a_gpu_budget_counts_shares_and_each_attempt_and_stops_no_job_without_gpus():
    with Cluster(gpus=1, config=banks(physics='budget = {gpu-hours = 1, period = "day"}')) as cluster:
        to_a_new_day(cluster)
        job = cluster.submit(userid=ANN, gpus_per_task=0.25)
        cluster.advance(HOUR)
        cluster.requeue(job)
        cluster.advance(3 * HOUR)
        cluster.finish(job)
        for _ in range(2):
            assert shown(cluster, "physics")["budgets"][0]["spent"] == pytest.approx(1)
            cluster.restart()
        jobs = cluster.submit(userid=ANN, gpus_per_task=0.25), cluster.submit(userid=ANN)
        assert cluster.states(*jobs) == ["SCHED", "RUN"]


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("day", "2024-12-31", "2025-01-01"),
        ("week", "2024-12-30", "2025-01-06"),
        ("month", "2024-12-01", "2025-01-01"),
        ("quarter", "2024-10-01", "2025-01-01"),
        ("year", "2024-01-01", "2025-01-01"),
    ],
)
@pytest.mark.parametrize("zone", ["UTC0", "IST-5:30", "EST5EDT"])
def test_periods_follow_the_local_calendar_in_whole_hours(period, start, end, zone, monkeypatch, request):
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    monkeypatch.setenv("TZ", zone)
    time.tzset()
    first, last = period_around(datetime(2024, 12, 31, 12).timestamp(), period)
    assert [f"{datetime.fromtimestamp(each):%F %H}" for each in (first, last)] == [f"{start} 00", f"{end} 00"]
    assert period_around(last - 1, period) == (first, last)
    assert period_around(last, period)[0] == last


def test_a_light_user_of_a_heavy_bank_goes_after_the_other_bank():
    with Cluster(cores=1, config=banks()) as cluster:
        use(cluster, CAT, 100)
        running = cluster.submit(userid=ANN)
        ann, bob, cat = (cluster.submit(userid=user) for user in (ANN, BOB, CAT))
        cluster.advance(200)
        assert "fair-share 0.75 * 100,000" in cluster.why(cat)
        for job, following in (running, cat), (cat, bob), (bob, ann):
            cluster.finish(job)
            assert cluster.states(following) == ["RUN"]


def test_the_place_under_a_banks_limit_goes_by_fair_share():
    with Cluster(config=banks(physics="max-running-jobs = 1")) as cluster:
        first, ann, bob = (cluster.submit(userid=user) for user in (ANN, ANN, BOB))
        cluster.advance(5)
        cluster.finish(first)
        assert cluster.states(ann, bob) == ["SCHED", "RUN"]


def test_usage_decays_and_is_the_same_through_restarts_reloads_and_purges():
    def usage(disturb):
        with Cluster(gpus=1, config=banks(before='priority = {half-life = "7h", gpu-weight = 3}')) as cluster:
            to_a_new_day(cluster)
            use(cluster, ANN, HOUR / 2, gpus_per_task=1)
            disturb(cluster)
            job = cluster.submit(userid=ANN)
            cluster.advance(2.2 * HOUR)
            disturb(cluster)
            cluster.advance(2 * HOUR)
            cluster.finish(job)
            disturb(cluster)
            before = shown(cluster, "physics", ANN)["usage"]
            cluster.advance(7 * HOUR)
            disturb(cluster)
            assert shown(cluster, "science")["usage"] == pytest.approx(before / 2)
            return before

    calm = usage(lambda cluster: None)
    assert calm == pytest.approx(sum(h * 0.5 ** (age / 7) for age, h in enumerate([0.7, 1, 1, 1, 2.5])))
    assert usage(lambda cluster: cluster.load("banks")) == pytest.approx(calm)
    assert usage(lambda c: (c._call("job-manager.purge", num_limit=0), c.restart())) == pytest.approx(calm)


def test_in_a_long_queue_time_goes_by_shares_and_few_priorities_are_written(monkeypatch):
    for name, value in {"SHORT_QUEUE": 20, "BATCH": 10, "MOST_ENTRIES": 0}.items():
        monkeypatch.setattr(shortlist, name, value)
    with Cluster(config=banks(physics="shares = 3")) as cluster:
        mock = {"setattr": {"system.exec.test.run_duration": 10}}
        jobs = [job for user in (CAT, ANN) for job in cluster.submit_sweep(400, userid=user, **mock)]
        assert "is added once it nears the front" in cluster.why(jobs[-1])
        cluster.advance(1000)
        ran = Counter(cluster.job(job).bank for job in jobs if cluster.job(job).result)
        assert ran["physics"] / ran["biology"] == pytest.approx(3, rel=0.2)
        assert sum(cluster.events(job).count("priority") - 1 for job in jobs) < 1.5 * ran.total()


def test_a_guest_sees_their_own_accounts_and_the_banks_above_them():
    with Cluster(config=banks()) as cluster:
        rows = cluster.call("banks", "list", caller=ANN)
        assert [(row["bank"], row["userid"]) for row in rows] == [
            ("science", None),
            ("physics", None),
            ("physics", ANN),
        ]
        with pytest.raises(Error, match="permission denied"):
            cluster.call("banks", "list", caller=ANN, userid=BOB)


class Refuser(Plugin):
    @on("job.validate")
    def check(self, job):
        if job.name == "bad":
            raise Reject("no")


def test_a_job_counts_as_active_once_through_retries_and_not_when_refused_or_cancelled():
    with Cluster(cores=1, config=banks("max-active-jobs = 2")) as cluster:
        cluster.load(Refuser)
        retried = cluster.submit(userid=ANN, retry=1)
        for _ in range(2):
            with pytest.raises(Error, match=r"^no$"):
                cluster.submit(userid=ANN, job_name="bad")
            cluster.cancel(cluster.submit(userid=ANN))
        held = cluster.submit(userid=ANN, urgency=0)
        for end_attempt in cluster.requeue, lambda job: cluster.finish(job, 1):
            end_attempt(retried)
            with pytest.raises(Error, match="limit of 2 active jobs"):
                cluster.submit(userid=ANN)
        cluster.cancel(retried)
        cluster.cancel(held)
        assert cluster.states(cluster.submit(userid=ANN), cluster.submit(userid=ANN)) == ["RUN", "SCHED"]


def test_jobs_that_cannot_start_take_no_place_on_the_shortlist_from_those_that_can(monkeypatch):
    """The lightest user's jobs are over a limit, and the next's are in a stopped queue."""
    monkeypatch.setattr(shortlist, "SHORT_QUEUE", 4)
    monkeypatch.setattr(shortlist, "AT_ONCE", 1)
    dan = CAT + 1
    config = banks(before=QUEUES, physics="max-running-jobs = 1")
    config += f"\n[banks.other]\nusers = [{dan}]\nshares = 0.001"
    with Cluster(cores=2, config=config) as cluster:
        cluster._call("queue.set", names=["debug"], started=False)
        use(cluster, CAT, 50, bank="biology")
        use(cluster, dan, 50)
        endless = cluster.submit(userid=ANN)
        cluster.submit_sweep(50, userid=ANN)
        cluster.submit_sweep(50, userid=BOB, bank="biology", queue="debug")
        mock = {"setattr": {"system.exec.test.run_duration": 1}}
        heavy, light = (cluster.submit_sweep(30, userid=user, **mock) for user in (dan, CAT))
        cluster.advance(25.5)
        assert cluster.states(endless) == ["RUN"]
        assert cluster.states(*heavy).count("INACTIVE") <= 2
        assert cluster.states(*light).count("INACTIVE") >= 23
