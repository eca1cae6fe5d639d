"""Sweeps in the job manager: limits, cancelling, replacing points, dependencies and purges."""

import json

import pytest
from leader_rig import OWNER, Leader, jobspec

from fluxlite.errors import Error
from fluxlite.plugins.job_manager.sweeps import SILENCE_S

GUEST = OWNER + 1
MOCK = {"exec": {"test": {"run_duration": 10}}}


@pytest.fixture
def leader():
    return Leader(4)


def sweep(leader, count, spec=None, userid=OWNER, **part):
    answer = leader.submit_all(spec or jobspec(**MOCK), count, userid, sweep=part)
    if answer["refusal"]:
        raise Error(answer["refusal"])
    return answer["ids"]


def large_sweep(leader, count, **part):
    ids = sweep(leader, 1000, more=True, **part)
    while len(ids) < count:
        ids += sweep(leader, 1000, id=ids[0], more=len(ids) + 1000 < count)
    return ids


def running(leader):
    return [id for (id,) in leader.database.execute("SELECT id FROM jobs WHERE state = 'RUN'")]


def counts(leader, id):
    status = leader.call("sweep.status", {"id": id})
    states = "pending", "running", "completed", "failed", "canceled", "timeout"
    return {state: status[state] for state in states if status[state]}


def after(scheme, id):
    return jobspec(dependencies=[{"scheme": scheme, "value": f"sweep:{id}"}], **MOCK)


def restart(leader):
    leader.restart()
    for rank in range(leader.size):
        leader.hello(rank)


def test_a_limit_holds_up_no_other_job_and_lasts_through_a_crash(leader):
    ids = sweep(leader, 5, max_running=2)
    other = leader.submit(jobspec(**MOCK))
    assert running(leader) == [*ids[:2], other]
    restart(leader)
    assert running(leader) == [*ids[:2], other]
    assert "limited to 2 at a time, and has 2 running" in leader.call("job-manager.why", {"id": ids[4]})
    leader.advance(10.5)
    assert running(leader) == ids[2:4]
    assert counts(leader, ids[3]) == {"pending": 1, "running": 2, "completed": 2}


def test_a_limit_can_be_raised_lowered_and_lifted(leader):
    ids = sweep(leader, 12, max_running=1)
    leader.call("sweep.limit", {"id": ids[0], "max_running": 3})
    assert running(leader) == ids[:3]
    leader.call("sweep.limit", {"id": ids[0], "max_running": 2})
    assert running(leader) == ids[:3]
    leader.advance(10.5)
    assert running(leader) == ids[3:5]
    leader.call("sweep.limit", {"id": ids[0], "max_running": 0})
    assert running(leader) == ids[3:7]


def test_held_points_start_by_priority_and_one_that_is_held_takes_no_place(leader):
    ids = sweep(leader, 4, max_running=1)
    leader.call("job-manager.urgency", {"id": ids[1], "urgency": 0})
    leader.call("job-manager.urgency", {"id": ids[3], "urgency": 31})
    for expected in ids[3], ids[2]:
        leader.advance(10.1)
        assert running(leader) == [expected]


def test_a_point_that_a_plugin_keeps_back_gives_up_its_place(leader, tmp_path):
    leader.load(
        tmp_path,
        "class Odd(Plugin):\n  @on('job.admit')\n  def admit(self, job, resources): return job.index % 2 > 0",
    )
    ids = sweep(leader, 6, max_running=2)
    assert running(leader) == [ids[1], ids[3]]


@pytest.mark.parametrize(
    "topic, body, max_running",
    [
        ("sweep.cancel", {}, 0),
        ("sweep.cancel", {}, 2),
        ("sweep.limit", {"max_running": 1}, 0),
        ("sweep.limit", {"max_running": 0}, 1),
    ],
)
def test_what_concerns_every_point_takes_many_short_turns(leader, monkeypatch, topic, body, max_running):
    ids = large_sweep(leader, 4000, max_running=max_running)
    broker, posts = leader.broker, [0]
    post, turn = broker.post, broker.turn
    monkeypatch.setattr(broker, "post", lambda message: (posts.append(posts.pop() + 1), post(message)))
    monkeypatch.setattr(broker, "turn", lambda: (posts.append(0), turn()))
    changes = leader.database.total_changes
    leader.call(topic, {"id": ids[0], **body})
    assert leader.database.total_changes - changes < 1500
    leader.advance(1)
    assert max(posts) < 2500
    assert counts(leader, ids[0]).get("canceled", 0) == (4000 if topic == "sweep.cancel" else 0)


def test_a_cancel_starts_nothing_more_and_goes_on_after_a_crash(leader):
    ids = large_sweep(leader, 3000)
    assert leader.call("sweep.cancel", {"id": ids[5], "note": "wrong input"}) == 3000
    assert counts(leader, ids[0])["pending"] > 1000
    restart(leader)
    leader.advance(1)
    assert counts(leader, ids[0]) == {"canceled": 3000}
    assert leader.database.execute("SELECT count(*) FROM jobs WHERE t_run").fetchone() == (4,)
    assert "wrong input" in leader.column(ids[-1], "details")


def test_a_limit_on_a_long_queue_holds_at_once(leader):
    ids = large_sweep(leader, 3000)
    leader.call("sweep.limit", {"id": ids[0], "max_running": 1})
    leader.call("job-manager.raise", {"ids": ids[:4]})
    leader.advance(1)
    assert running(leader) == [ids[4]]


def test_a_sweep_does_not_end_between_its_requests(leader):
    (first,) = sweep(leader, 1, more=True)
    dependent = leader.submit(after("afterok", first))
    leader.advance(20)
    restart(leader)
    assert leader.state(dependent) == "DEPEND"
    sweep(leader, 1, id=first)
    leader.advance(10.5)
    assert leader.state(dependent) == "RUN"
    with pytest.raises(Error, match="has all its points"):
        sweep(leader, 1, id=first)


def test_a_sweep_whose_submitter_died_ends_and_is_no_success(leader):
    (first,) = sweep(leader, 1, more=True)
    dependent = leader.submit(after("afterok", first))
    leader.advance(SILENCE_S + 1)
    status = leader.call("sweep.wait", {"id": first})
    assert (status["completed"], status["cut_short"], status["ok"]) == (1, True, False)
    assert "it was cut short" in leader.column(dependent, "details")


def test_a_cancel_stops_its_submitter(leader):
    (first,) = sweep(leader, 1, more=True)
    leader.call("sweep.cancel", {"id": first})
    with pytest.raises(Error, match="has been cancelled"):
        sweep(leader, 1, id=first, previous=first)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    "scheme, met",
    [
        # Of two points: both succeed, one exits 1, one is cancelled as it runs, both before they run.
        ("after", [True, True, True, False]),
        ("afterany", [True, True, True, True]),
        ("afterok", [True, False, False, False]),
        ("afternotok", [False, True, True, False]),
        ("afterexcept", [False, False, True, False]),
    ],
)
def test_a_dependency_follows_how_the_sweep_ends(scheme, met, crash):
    for case, expected in enumerate(met):
        leader = Leader(2)
        leader.call("queue.set", {"started": False})
        first, second = sweep(leader, 2, jobspec(), max_running=1)
        dependent = leader.submit(after(scheme, second))
        assert "(2 pending, 0 running)" in leader.call("job-manager.why", {"id": dependent})
        if crash:
            restart(leader)
        if case == 3:
            leader.call("sweep.cancel", {"id": first})
        leader.call("queue.set", {"started": True})
        if case < 3:
            assert leader.state(dependent) == "DEPEND"
            leader.end(first)
            if case == 2:
                leader.cancel(second)
            leader.end(second, case << 8, ranks=[int(leader.column(second, "ranks"))])
        leader.advance(0.1)
        assert leader.state(dependent) == ("RUN" if expected else "INACTIVE"), case
        assert leader.events(dependent, None).count("dependency-add") == 1


def test_aftercorr_pairs_the_points_of_two_sweeps(leader):
    ids = sweep(leader, 2, indices=[3, 7], max_running=1)
    spec = jobspec(dependencies=[{"scheme": "aftercorr", "value": str(ids[0])}], **MOCK)
    later = sweep(leader, 2, spec, indices=[3, 7])
    restart(leader)
    leader.advance(10.5)
    assert [leader.state(id) for id in later] == ["RUN", "DEPEND"]
    with pytest.raises(Error, match="has no point 4"):
        sweep(leader, 1, spec, indices=[4])


def test_a_point_is_replaced_once_and_only_if_it_did_not_complete(leader):
    ids = sweep(leader, 3, indices=[5, 10, 15])
    leader.cancel(ids[1])
    with pytest.raises(Error, match="has not failed"):
        sweep(leader, 1, id=ids[0], replaces=[ids[0]])
    with pytest.raises(Error, match="resubmitted already"):
        sweep(leader, 2, id=ids[0], replaces=[ids[1], ids[1]])
    leader.call("sweep.close", {"id": ids[0]})
    assert counts(leader, ids[0]) == {"running": 3}
    restart(leader)
    leader.advance(11)
    assert leader.call("sweep.wait", {"id": ids[1]})["ok"]
    assert leader.database.execute("SELECT point FROM jobs ORDER BY id").fetchall() == [
        (5,),
        (10,),
        (15,),
        (10,),
    ]


def test_a_purge_changes_no_verdict_and_takes_the_sweep_with_its_last_job(leader):
    ids = sweep(leader, 2)
    leader.cancel(ids[0])
    leader.advance(11)
    leader.call("job-manager.purge", {"ids": ids[:1]})
    restart(leader)
    assert counts(leader, ids[0]) == {"completed": 1, "canceled": 1}
    leader.call("job-manager.purge", {"ids": ids[1:]})
    assert leader.count("sweeps") == 0


def test_a_purged_sweep_is_gone_though_a_job_that_waited_for_it_is_active(leader):
    [id] = sweep(leader, 1)
    dependent = leader.submit(after("afterok", id))
    leader.advance(11)
    leader.call("job-manager.purge", {"ids": [id]})
    assert leader.state(dependent) == "RUN"
    with pytest.raises(Error, match="does not exist"):
        leader.call("sweep.limit", {"id": id, "max_running": 1})
    assert leader.count("sweeps") == 0


def test_a_refused_sweep_leaves_no_trace(leader):
    with pytest.raises(Error, match="unsatisfiable"):
        sweep(leader, 2, jobspec(nodes=9))
    assert leader.count("sweeps") == 0


@pytest.mark.parametrize(
    "part, cause",
    [
        ({"indices": [2, 1]}, "must ascend"),
        ({"indices": [1]}, "for each job"),
        ({"replaces": [1, 2]}, "has no job"),
        ({"id": 12345}, "does not exist"),
    ],
)
def test_a_part_that_makes_no_sense_is_refused(leader, part, cause):
    with pytest.raises(Error, match=cause):
        sweep(leader, 2, **part)


def test_a_guest_may_only_look_at_the_sweeps_of_others(leader):
    (own,), (guests,) = sweep(leader, 1), sweep(leader, 1, userid=GUEST, more=True)
    for topic, body in ("cancel", {}), ("limit", {"max_running": 1}), ("close", {}), ("unfinished", {}):
        with pytest.raises(Error, match="permission denied"):
            leader.call(f"sweep.{topic}", {"id": own, **body}, userid=GUEST)
    with pytest.raises(Error, match="permission denied"):
        leader.submit(after("afterok", own), userid=GUEST)
    with pytest.raises(Error, match="only its own user"):
        sweep(leader, 1, id=guests)
    assert len(leader.call("sweep.list", {}, userid=GUEST)["sweeps"]) == 2


def test_a_job_that_is_in_no_sweep_names_none(leader):
    id = leader.submit()
    with pytest.raises(Error, match="is not in a sweep"):
        leader.call("sweep.wait", {"id": id})
    with pytest.raises(Error, match="is not in a sweep"):
        leader.submit(after("afterany", id))


def test_unfinished_points_come_in_pages_with_their_first_jobspecs(leader):
    ids = large_sweep(leader, 1000 + 1000)
    leader.advance(10.5)
    leader.call("sweep.cancel", {"id": ids[0]})
    leader.advance(1)
    found, cursor = [], 0
    while cursor is not None:
        page = leader.call("sweep.unfinished", {"id": ids[0], "cursor": cursor})
        assert len(json.dumps(page)) < 64 << 10
        found += [point["job"] for point in page["points"]]
        cursor = page["cursor"]
    assert found == ids[4:]
