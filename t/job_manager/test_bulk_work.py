"""Invariant I8: bulk work is recorded once, holds at once, and takes many short turns."""

import gc

import pytest
import trio
from leader_rig import Leader, configuration, jobspec

from fluxlite.broker import slices
from fluxlite.errors import Error
from fluxlite.jobtap import JobMap, Plugin, on
from fluxlite.messages.broker import Undeliverable
from fluxlite.messages.exec import TASKS, Key
from fluxlite.messages.jobs import Census
from fluxlite.messages.resource import Drain, ResourcesChanged
from fluxlite.plugins.job_manager.jobtap import install, registry
from fluxlite.plugins.job_manager.services.exceptions import MOST_ORDERS
from fluxlite.plugins.job_manager.store import jobs, purge
from fluxlite.plugins.jobtap import dependency_singleton
from fluxlite.plugins.sched_common import scheduler
from fluxlite.plugins.sched_common.reasons import MOST_NAMED
from fluxlite.testing import Cluster

GUEST = 2000
JOBS = 200


@pytest.fixture
def leader(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_COST", 100)
    return Leader()


def queue_up(leader, count=JOBS, spec=None, **options):
    return leader.submit_all(spec or jobspec(), count, **options)["ids"]


def started(leader):
    return [id for (id,) in leader.database.execute("SELECT id FROM jobs WHERE t_run > 0 ORDER BY id")]


def results(leader):
    return dict(leader.database.execute("SELECT result, count(*) FROM jobs GROUP BY result"))


def after(scheme, id):
    return jobspec(dependencies=[{"scheme": scheme, "value": str(id)}])


@pytest.mark.parametrize("by", ["everything", "states", "ids"])
def test_a_job_that_a_cancel_covers_never_starts(leader, by):
    first, *ids = queue_up(leader)
    leader.call("job-manager.urgency", {"id": ids[-1], "urgency": 30})
    body = {"everything": {}, "states": {"states": ["SCHED"]}, "ids": {"ids": ids}}[by]
    replies = leader.broker.request("job-manager.raise", body)
    later = leader.submit()
    leader.end(first)
    assert not replies and leader.state(ids[-2]) == "SCHED"
    leader.advance(0)
    assert started(leader) == [first, later]
    assert results(leader)["CANCELED"] == replies[0].result.count == JOBS - (by != "everything")
    assert not replies[0].result.errors


def test_a_job_cannot_move_out_of_a_queue_that_is_being_cancelled(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_COST", 100)
    leader = Leader(queues={"a": {}, "b": {}})
    first, *_, last = queue_up(leader, spec=jobspec(queue="a"))
    leader.broker.request("job-manager.raise", {"queue": "a", "states": ["SCHED"]})
    with pytest.raises(Error, match="inactive"):
        leader.call("job-manager.update", {"id": last, "changes": {"attributes.system.queue": "b"}})
    leader.end(first)
    leader.advance(0)
    assert started(leader) == [first]


def test_a_priority_from_a_plugin_does_not_get_a_job_out_of_a_cancel(leader, tmp_path):
    source = """
class Late(Plugin):
    @on("request.rank")
    def rank(self, request: Request, id: int):
        self.instance.job(id).set_priority(5)
"""
    leader.call("jobtap.remove", {"name": "priority-default"})
    leader.load(tmp_path, source)
    *_, last = queue_up(leader)
    leader.broker.request("job-manager.raise", {"states": ["PRIORITY"]})
    leader.broker.request("jobtap.call", {"plugin": "site.py", "name": "rank", "arguments": {"id": last}})
    assert leader.state(last) == "INACTIVE"
    leader.advance(0)
    assert results(leader) == {"CANCELED": JOBS}


def test_a_configured_plugin_that_fails_on_a_late_job_is_tried_again(leader, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "STEPS_AT_ONCE", 10)
    queue_up(leader)
    odd = leader.submit(jobspec(job={"name": "odd"}))
    path = tmp_path / "site.py"
    path.write_text(
        "from fluxlite.jobtap import *\nclass Site(Plugin):\n"
        "    @on('job.new')\n    def look(self, job):\n        assert job.name != 'odd'\n"
    )

    def is_loaded_by_a_reload():
        with leader.broker.log.warnings() as warnings:
            leader.broker.configure(configuration({"job-manager": {"plugins": [{"load": str(path)}]}}))
        assert "not loaded yet" in warnings[0]
        leader.advance(0)
        return "site.py" in [plugin["name"] for plugin in leader.call("jobtap.list")]

    assert not is_loaded_by_a_reload()
    leader.cancel(odd)
    assert is_loaded_by_a_reload()


def test_a_cancel_goes_on_after_a_crash_and_leaves_no_record(leader):
    ids = queue_up(leader)
    leader.broker.request("job-manager.raise", {"states": ["SCHED"], "note": "wrong input"})
    later = leader.submit()
    leader.restart()
    leader.hello(0, Key(ids[0], 1, TASKS))
    leader.end(ids[0])
    leader.advance(0)
    assert started(leader) == [ids[0], later]
    assert {leader.events(id) for id in ids[1:]} == {"exception clean"}
    assert not leader.database.execute("SELECT key FROM state WHERE key LIKE 'raise%'").fetchall()


def test_a_cancel_goes_by_the_states_that_jobs_had_when_it_came(leader):
    ids = queue_up(leader)
    dependent = leader.submit(after("afterany", ids[1]))
    assert leader.call("job-manager.raise", {"states": ["SCHED"]})["count"] == JOBS - 1
    assert leader.state(dependent) == "SCHED"


def test_cancelling_the_running_jobs_spares_those_that_take_their_places(leader):
    ids = queue_up(leader, spec=jobspec(exec={"test": {"run_duration": "1h"}}))
    leader.call("job-manager.urgency", {"id": ids[-1], "urgency": 30})
    assert leader.call("job-manager.raise", {"states": ["RUN"]})["count"] == 1
    assert leader.state(ids[-1]) == "RUN"


def test_a_job_that_is_cancelled_with_the_one_it_waits_for_has_not_failed(leader):
    ids = queue_up(leader, urgency=0)
    dependent = leader.submit(after("afterok", ids[0]))
    assert leader.call("job-manager.raise")["count"] == JOBS + 1
    assert leader.events(dependent, after="validate") == "exception clean"
    assert results(leader) == {"CANCELED": JOBS + 1}


def test_a_guest_cancels_only_their_own_and_not_without_bound(leader):
    others = queue_up(leader, urgency=0)
    queue_up(leader, 3, userid=GUEST, urgency=0)
    affected = leader.call("job-manager.raise", {"ids": others}, userid=GUEST)
    assert (affected["count"], len(affected["errors"])) == (0, JOBS)
    queue_up(leader, 1000, urgency=0)
    for _ in range(MOST_ORDERS):
        leader.broker.request("job-manager.raise", userid=GUEST)
    with pytest.raises(Error, match="still being worked off"):
        leader.call("job-manager.raise", userid=GUEST)
    leader.advance(0)
    assert leader.broker.ask(Census()) == {"SCHED": JOBS + 1000}


def test_a_queue_that_is_started_starts_its_most_urgent_job_first(leader):
    leader.call("queue.set", {"started": False})
    ids = queue_up(leader)
    leader.call("job-manager.urgency", {"id": ids[-1], "urgency": 30})
    leader.call("queue.set", {"started": True})
    assert "being queued again" in leader.call("job-manager.why", {"id": ids[0]})
    leader.advance(0)
    assert started(leader) == [ids[-1]]


def test_a_queue_that_is_stopped_starts_nothing_from_then_on(leader):
    ids = queue_up(leader)
    leader.call("queue.set", {"started": False})
    leader.end(ids[0])
    leader.advance(0)
    assert started(leader) == ids[:1]
    leader.call("queue.set", {"started": True})
    leader.advance(0)
    assert started(leader) == ids[:2]


def test_a_purge_goes_on_after_a_crash_and_spares_jobs_that_ended_since(leader, monkeypatch):
    monkeypatch.setattr(purge, "BATCH", 10)
    queue_up(leader, urgency=0)
    leader.call("job-manager.raise")
    assert leader.call("job-manager.purge", {"num_limit": 15, "dry_run": True}) == JOBS - 15
    leader.broker.request("job-manager.purge", {"num_limit": 0})
    leader.cancel(later := leader.submit(urgency=0))
    assert leader.count("jobs") > JOBS // 2
    leader.restart()
    leader.advance(0)
    assert (leader.count("jobs"), leader.state(later)) == (1, "INACTIVE")


def test_a_job_whose_command_cannot_reach_its_node_fails_with_the_cause(leader):
    id = leader.submit()
    (command,) = [message for _, message in leader.sent]
    leader.post(Undeliverable(0, command, "it cannot be encoded"))
    assert leader.column(id, "result") == "FAILED"
    assert "it cannot be encoded" in leader.column(id, "details")


def test_a_node_takes_a_bounded_number_of_tasks(leader):
    each = {"options": {"per-resource": {"type": "node", "count": 10**9}}}
    with pytest.raises(Error, match="over the limit of 65536 for each node"):
        leader.submit(jobspec(nodes=1, shell=each))


def test_a_drain_and_its_end_lose_no_job_and_keep_the_order(leader, monkeypatch):
    monkeypatch.setattr(scheduler, "JOBS_AT_ONCE", 10)
    leader.post(Drain(1, "broken"))
    ids = queue_up(leader)
    leader.call("job-manager.urgency", {"id": ids[-1], "urgency": 30})
    leader.advance(0)
    leader.drained.clear()
    leader.post(ResourcesChanged())
    leader.advance(0)
    assert started(leader) == [ids[-1]]
    assert f"and {JOBS - 2 - MOST_NAMED} other jobs" in leader.call("job-manager.why", {"id": ids[-2]})


def test_the_first_singleton_waits_for_a_namesake_that_is_far_down_the_queue(leader, monkeypatch):
    monkeypatch.setattr(dependency_singleton, "JOBS_AT_ONCE", 10)
    queue_up(leader, urgency=0)
    namesake = leader.submit(jobspec(job={"name": "a"}), urgency=0)
    singleton = [{"scheme": "singleton", "value": ""}]
    a, b = (leader.submit(jobspec(job={"name": name}, dependencies=singleton)) for name in "ab")
    leader.advance(0)
    assert (leader.state(a), leader.state(b)) == ("DEPEND", "RUN")
    leader.cancel(namesake)
    assert leader.state(a) == "SCHED"


@pytest.mark.parametrize("scheme", ["singleton", "afterany", "afterok"])
def test_a_cancel_does_not_run_down_a_chain_in_one_turn(leader, scheme):
    ids = [leader.submit()]
    for _ in range(JOBS - 1):
        ids.append(leader.submit(after(scheme, "" if scheme == "singleton" else ids[-1])))
    leader.broker.request("job-manager.raise", {})
    leader.end(ids[0])
    assert leader.state(ids[JOBS // 4]) == "DEPEND"
    leader.advance(0)
    assert results(leader) == {"CANCELED": JOBS}
    assert started(leader) == ids[:1]


@pytest.mark.parametrize("scheme", ["singleton", "afterany"])
def test_an_urgent_dependent_gets_the_cores_of_the_job_that_it_waited_for(leader, scheme):
    first = leader.submit()
    urgent = leader.submit(after(scheme, "" if scheme == "singleton" else first), urgency=30)
    leader.submit(jobspec(job={"name": "other"}))
    leader.end(first)
    assert started(leader) == [first, urgent]


def test_a_removed_plugin_keeps_its_maps_for_a_gate_that_goes_on(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_COST", 100)

    class Keeper(Plugin):
        def __init__(self):
            self.kept = JobMap()

        @on("job.new")
        def keep(self, job):
            self.kept[job.id] = job.name

        @on("job.prolog")
        async def prolog(self, job):
            await trio.sleep(10)
            job.memo(kept=self.kept[job.id])

    with Cluster(cores=1) as cluster:
        cluster.load(Keeper)
        first, *_ = [cluster.submit() for _ in range(JOBS)]
        cluster.advance(1)
        cluster.remove(Keeper)
        cluster.load(Keeper)
        cluster.advance(20)
        assert {"memo", "start"} <= set(cluster.events(first))


def test_what_a_replaced_plugin_kept_for_each_job_is_freed_without_the_collector(leader, tmp_path):
    source = """
class Replaced(Plugin):
    def __init__(self):
        self.kept = JobMap()

    @on("job.new")
    def keep(self, job):
        self.kept[job.id] = job
"""
    queue_up(leader)
    leader.load(tmp_path, source)
    (kept,) = [each.kept for each in gc.get_objects() if type(each).__name__ == "Replaced"]
    assert len(kept) == JOBS
    leader.load(tmp_path, source)
    leader.advance(0)
    assert not kept


@pytest.mark.parametrize("most_sorted", [0, install.MOST_SORTED])
def test_waits_outlast_a_load_of_their_plugin_and_end_in_order(leader, monkeypatch, most_sorted):
    monkeypatch.setattr(install, "MOST_SORTED", most_sorted)
    first = leader.submit()
    ids = queue_up(leader, spec=after("afterany", first))
    leader.call("jobtap.load", {"source": "dependency-after"})
    leader.advance(0)
    assert {leader.state(id) for id in ids} == {"DEPEND"}
    leader.cancel(ids[0])
    leader.end(first)
    leader.advance(0)
    assert started(leader) == [first, ids[1]]
    assert {leader.state(id) for id in ids[2:]} == {"SCHED"}


CENSUS = """
class Census(Plugin):
    fail_at: int = 0

    def __init__(self):
        self.states = {}

    @on("job.new")
    def new(self, job):
        assert job.id not in self.states and job.id != self.fail_at
        self.states[job.id] = [job.state]
        job.memo(seen=True)

    @on("job.state.inactive")
    def ended(self, job):
        self.states[job.id].append(job.state)

    @on("plugin.query")
    def query(self):
        return {"states": {str(id): states for id, states in self.states.items()}}
"""


def begin_load(leader, folder, **settings):
    (folder / "census.py").write_text(f"from fluxlite.jobtap import *\n{CENSUS}")
    return leader.broker.request("jobtap.load", {"source": str(folder / "census.py"), "settings": settings})


def test_a_plugin_hears_once_of_every_job_though_they_come_and_go_while_it_loads(leader, tmp_path):
    ids = queue_up(leader, urgency=0)
    replies = begin_load(leader, tmp_path)
    leader.cancel(ids[0])
    leader.cancel(ids[-1])
    later = leader.submit(urgency=0)
    assert not replies
    leader.advance(0)
    states = leader.call("jobtap.query", {"name": "census.py"})["states"]
    assert states.keys() == set(map(str, [*ids, later]))
    assert states[str(ids[0])] == states[str(ids[-1])] == ["SCHED", "INACTIVE"]
    assert {leader.events(id) for id in [*ids[1:-1], later]} == {"memo"}


def test_a_plugin_that_fails_on_the_last_job_has_changed_none(leader, tmp_path):
    ids = queue_up(leader, urgency=0)
    replies = begin_load(leader, tmp_path, fail_at=str(ids[-1]))
    leader.advance(0)
    assert "nothing has changed" in replies[0].error
    assert {leader.events(id) for id in ids} == {""}


def test_dependencies_that_come_and_go_while_their_plugin_is_replaced_are_kept(leader):
    first, second, *_ = queue_up(leader, urgency=0)
    early = queue_up(leader, spec=after("afterany", first), urgency=0)
    replies = leader.broker.request("jobtap.load", {"source": "dependency-after"})
    late = leader.submit(after("afterany", second))
    leader.cancel(first)
    assert not replies
    leader.advance(0)
    assert {leader.state(id) for id in early} == {"SCHED"}
    assert leader.state(late) == "DEPEND"
    leader.cancel(second)
    assert leader.state(late) == "RUN"
    assert not [record for record in leader.broker.log.records if record.level != "info"]


def test_the_job_manager_is_reloaded_over_many_turns_and_clients_ask_again(leader):
    ids = queue_up(leader)
    outcomes = []
    leader.broker.reload("job-manager", None, outcomes.append)
    leader.broker.turn()
    assert leader.broker.request("queue.status")[0].again
    leader.advance(0)
    leader.hello(0, Key(ids[0], 1, TASKS))
    leader.end(ids[0])
    assert (outcomes, started(leader)) == ([None], ids[:2])


def test_jobs_are_recovered_in_order_of_submission_whatever_their_priorities(leader, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "PAGE_ROWS", 3)
    ids = [leader.submit(urgency=urgency) for urgency in (5, 9, 0, 9, 31, 5, 0, 16, 9, 5)]
    leader.restart()
    leader.load(
        tmp_path,
        "class Order(Plugin):\n"
        "    @on('plugin.query')\n"
        "    def query(self): return {'ids': [job.id for job in self.instance.each_job()]}",
    )
    assert leader.call("jobtap.query", {"name": "site.py"})["ids"] == ids


def test_ids_differ_in_the_bits_by_which_a_dict_hashes_them(leader):
    ids = []
    for _ in range(50):
        leader.advance(0.01)
        ids += leader.submit_all(jobspec(), 2, urgency=0)["ids"]
    assert ids == sorted(ids) and len({id % 128 for id in ids}) == 100
