"""Prologs and epilogs under the real job manager, with nodes that the test plays."""

import itertools

import pytest

from fluxlite.errors import Error
from fluxlite.testing import Cluster

COMMANDS = """
[job-manager.prolog]
command = ["prepare"]
per-rank = true
[job-manager.epilog]
command = ["tidy"]
per-rank = true
"""


@pytest.fixture
def units(tmp_path):
    """units("prolog", a="", b="After=a.service") writes a folder, and returns its table."""

    def write(kind, keys="", **relations):
        folder = tmp_path / kind
        folder.mkdir(exist_ok=True)
        for name, lines in relations.items():
            (folder / f"{name}.service").write_text(f"[Unit]\n{lines}\n[Service]\nExecStart={name}\n")
        return f"[job-manager.{kind}]\nunits = '{folder}'\n{keys}\n"

    return write


def running(cluster):
    return sorted((run.unit.name.removesuffix(".service"), run.rank) for run in cluster.running_units())


def finish(cluster, name="", rank=None, **outcome):
    runs = [r for r in cluster.running_units() if r.unit.name.startswith(name) and rank in (None, r.rank)]
    assert runs
    for run in runs:
        run.finish(**outcome)


def contexts(cluster, job, name):
    return [entry.context for entry in cluster.eventlog(job) if entry.name == name]


def test_with_nothing_configured_it_writes_no_entry():
    with Cluster() as cluster:
        job = cluster.submit()
        cluster.finish(job)
        assert cluster.events(job)[4:] == ["alloc", "start", "finish", "release", "free", "clean"]
        assert not cluster.units


def test_commands_get_the_usual_timeouts_and_run_on_each_node():
    with Cluster(nodes=2, config=COMMANDS) as cluster:
        job = cluster.submit(nodes=2)
        finish(cluster)
        cluster.finish(job)
        seen = [
            (r.unit.commands[0].argv, r.rank, r.unit.timeout_s, r.unit.kill_timeout_s) for r in cluster.units
        ]
        assert seen == [
            (("prepare",), 0, 1800, 60),
            (("prepare",), 1, 1800, 60),
            (("tidy",), 0, 0, 60),
            (("tidy",), 1, 0, 60),
        ]


def test_without_per_rank_a_command_runs_on_rank_0_and_its_failure_drains_nothing():
    with Cluster(nodes=2, config="job-manager.prolog.command = ['prepare']") as cluster:
        job = cluster.submit(requires="rank:1")
        assert running(cluster) == [("job-manager.prolog", 0)]
        finish(cluster, exit_code=1)
        assert (cluster.job(job).result, cluster.drained()) == ("FAILED", {})


def test_units_run_side_by_side_unless_ordered(units):
    config = units("prolog", a="Before=c.service", b="", c="", d="After=b.service c.service")
    with Cluster(config=config) as cluster:
        job = cluster.submit()
        for now, ending in ("ab", "a"), ("bc", "c"), ("b", "b"), ("d", "d"):
            assert running(cluster) == [(name, 0) for name in now]
            assert "start" not in cluster.events(job)
            finish(cluster, ending)
        assert cluster.events(job)[-1] == "start"


def test_a_failed_prolog_stops_the_others_and_drains_only_where_it_failed(units):
    config = units("prolog", a="", b="", c="After=a.service") + units("epilog", z="")
    with Cluster(nodes=2, config=config) as cluster:
        job = cluster.submit(nodes=2)
        finish(cluster, "a", 0)
        finish(cluster, "a", 1, exit_code=3, stderr="disk is full")
        assert running(cluster) == [("z", 0), ("z", 1)]
        assert cluster.drained() == {
            1: f"prolog a.service failed with exit code 3 for job {cluster.job(job).f58}"
        }
        first, second = contexts(cluster, job, "prolog-finish")
        assert (first["status"], first["ranks"], first["note"]) == (3 << 8, "1", "disk is full")
        assert (second["description"], second["status"]) == ("b.service", 15)
        assert "free" not in cluster.events(job)
        finish(cluster)
        assert cluster.job(job).result == "FAILED"


def test_a_unit_that_times_out_drains_its_node(units):
    with Cluster(config=units("prolog", "timeout = '1m'", a="")) as cluster:
        job = cluster.submit()
        cluster.advance(59)
        assert cluster.states(job) == ["RUN"]
        cluster.advance(1)
        assert cluster.states(job) == ["INACTIVE"]
        assert "a.service timed out" in cluster.drained()[0]


def test_epilogs_all_run_and_a_failure_drains_the_node_before_the_next_job_gets_it(units):
    with Cluster(config=units("epilog", a="", b="After=a.service")) as cluster:
        first, second = (cluster.submit(nodes=1, exclusive=True) for _ in range(2))
        cluster.finish(first)
        finish(cluster, "a")
        finish(cluster, "b", exit_code=1)
        assert (cluster.job(first).result, cluster.states(second)) == ("COMPLETED", ["SCHED"])
        cluster._call("resource.undrain", targets="0")
        cluster.finish(second)
        finish(cluster, "a", exit_code=1)
        assert running(cluster) == [("b", 0)]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "keys, relation", [("", "Requires=copy.service"), ("exit-on-first-error = true", "")]
)
def test_an_epilog_is_held_back_only_on_the_nodes_where_what_it_requires_failed(
    units, keys, relation, restart
):
    config = units("epilog", keys, copy="", slow="", wipe=f"After=copy.service slow.service\n{relation}")
    with Cluster(nodes=2, config=config) as cluster:
        job = cluster.submit(nodes=2)
        cluster.finish(job)
        finish(cluster, "copy", 0)
        finish(cluster, "copy", 1, exit_code=1)
        if restart:
            cluster.restart()
        finish(cluster, "slow")
        assert running(cluster) == [("wipe", 0)]
        finish(cluster)
        last = contexts(cluster, job, "epilog-finish")[-1]
        assert (last["ranks"], last["note"]) == ("1", "not run, since copy.service failed")
        assert cluster.states(job) == ["INACTIVE"]


def test_a_failure_in_an_epilog_that_was_cut_short_does_not_count_in_the_next_attempt(units):
    config = units(
        "epilog", copy="", tidy="After=copy.service", wipe="After=copy.service\nRequires=copy.service"
    )
    with Cluster(nodes=2, config=config) as cluster:
        job = cluster.submit()
        cluster.requeue(job)
        finish(cluster, "copy", exit_code=1)
        cluster.configure("")
        cluster.restart()
        assert "requeue" in cluster.events(job)
        cluster.configure(config)
        cluster.finish(job)
        finish(cluster, "copy")
        finish(cluster)
        assert [each["status"] for each in contexts(cluster, job, "epilog-finish")[-3:]] == [0, 0, 0]


def test_a_slow_epilog_on_one_node_does_not_hold_the_others(units):
    with Cluster(nodes=3, config=units("epilog", a="")) as cluster:
        big = cluster.submit(nodes=3, exclusive=True)
        small = [cluster.submit(nodes=1, exclusive=True) for _ in range(2)]
        cluster.finish(big)
        finish(cluster, "a", 0)
        finish(cluster, "a", 1, exit_code=1)
        cluster.advance(2)
        assert contexts(cluster, big, "partial-free") == [{"ranks": "0"}]
        assert cluster.states(big, *small) == ["CLEANUP", "RUN", "SCHED"]
        finish(cluster, "a", 2)
        assert [cluster.job(job).ranks for job in small] == [[0], [2]]


def test_cancel_on_exception_decides_what_a_cancellation_stops(units):
    config = units("prolog", "cancel-on-exception = false", a="", b="After=a.service")
    with Cluster(config=config + units("epilog", "cancel-on-exception = true", z="")) as cluster:
        job = cluster.submit()
        cluster.cancel(job)
        assert running(cluster) == [("a", 0)]
        finish(cluster)
        assert running(cluster) == [("z", 0)]
        cluster._call("job-manager.raise", ids=[job], note="again")
        assert (cluster.states(job), cluster.drained()) == (["INACTIVE"], {})


def test_a_job_keeps_its_plan_when_the_configuration_changes(units):
    with Cluster(config=units("prolog", a="", b="After=a.service")) as cluster:
        cluster.submit()
        cluster.configure("")
        finish(cluster)
        assert running(cluster) == [("b", 0)]


def test_an_epilog_that_is_gone_from_its_folder_after_a_restart_drains_its_nodes(units, tmp_path):
    with Cluster(nodes=2, config=units("epilog", wipe="")) as cluster:
        job = cluster.submit(requires="rank:1")
        waiting = cluster.submit(nodes=2, exclusive=True)
        cluster.finish(job)
        (tmp_path / "epilog/wipe.service").unlink()
        cluster.restart()
        assert cluster.drained() == {1: f"epilog wipe.service was cut short for job {cluster.job(job).f58}"}
        assert cluster.states(job, waiting) == ["INACTIVE", "SCHED"]


def test_each_attempt_has_its_own_prolog_and_epilog():
    with Cluster(config=COMMANDS) as cluster:
        job = cluster.submit(retry=1)
        for exit_code in 1, 0:
            finish(cluster)
            cluster.finish(job, exit_code)
            finish(cluster)
        assert (len(cluster.units), cluster.job(job).result) == (4, "COMPLETED")


@pytest.mark.parametrize(
    "kind, keys, cause",
    [
        ("prolog", "per-rank = false", "units run on every node"),
        ("prolog", "exit-on-first-error = false", "cannot be false"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_and_the_old_prolog_stays(units, kind, keys, cause):
    with Cluster(config=COMMANDS) as cluster:
        with pytest.raises(Error, match=f"job-manager.{kind}: .*{cause}"):
            cluster.configure(units(kind, keys, a=""))
        cluster.submit()
        assert running(cluster) == [("job-manager.prolog", 0)]


@pytest.mark.parametrize("program", ["./prolog.sh", "~/prolog.sh", ""])
def test_a_command_that_no_node_could_find_is_refused_before_it_drains_them_all(program):
    with Cluster() as cluster, pytest.raises(Error, match="absolute path or a plain name"):
        cluster.configure(f"job-manager.prolog.command = ['{program}']")


def test_time_limits_can_be_lifted_as_in_flux_and_in_systemd(units):
    config = "[job-manager.prolog]\ncommand = ['a']\ntimeout = 'infinity'\nkill-timeout = inf\n"
    with Cluster(config=config + units("epilog", z="[Service]\nTimeoutSec=0")) as cluster:
        cluster.cancel(cluster.submit())
        assert [(run.unit.timeout_s, run.unit.kill_timeout_s) for run in cluster.units] == [(0, 1e9)] * 2


def replace_perilog(cluster, job):
    cluster.remove("perilog")
    cluster.load("perilog")


def fail_something(cluster, job):
    if runs := cluster.running_units(job):
        runs[0].finish(1)
    else:
        cluster.finish(job, 1)


UPSETS = {
    "cancel": lambda cluster, job: cluster.cancel(job),
    "time limit": lambda cluster, job: cluster.advance(61),
    "failure": fail_something,
    "reload": lambda cluster, job: cluster.load("perilog"),
    "remove and load": replace_perilog,
    "restart": lambda cluster, job: cluster.restart(),
}
POINTS = 9  # Four units on two nodes, and the tasks.


@pytest.mark.parametrize("first, second", list(itertools.product(UPSETS, ["reload", "restart", "cancel"])))
def test_whatever_happens_from_alloc_to_free_every_start_has_its_finish_and_free_is_last(
    units, first, second
):
    config = units("prolog", a="", b="After=a.service") + units("epilog", y="", z="After=y.service")
    for point in range(POINTS):
        with Cluster(nodes=2, config=config) as cluster:
            job = cluster.submit(nodes=2, exclusive=True, time_limit=60)
            waiting = cluster.submit(nodes=2, exclusive=True)
            for step in itertools.count():
                for upset in (first, second) if step == point else ():
                    if cluster.states(job) != ["INACTIVE"]:
                        UPSETS[upset](cluster, job)
                if cluster.states(job) == ["INACTIVE"]:
                    break
                assert cluster.states(waiting) == ["SCHED"]
                if runs := cluster.running_units(job):
                    runs[0].finish()
                else:
                    cluster.finish(job)

            events = cluster.events(job)
            assert events[-2:] == ["free", "clean"]
            for kind in "prolog", "epilog":
                started, finished = (contexts(cluster, job, f"{kind}-{end}") for end in ("start", "finish"))
                assert [each["description"] for each in started] == [each["description"] for each in finished]
            assert "prolog-finish" not in events[events.index("epilog-start") :]
            ran = [(run.unit.name, run.rank) for run in cluster.units if run.job == job]
            assert len(ran) == len(set(ran))
            assert ran[-4:] == [("y.service", 0), ("y.service", 1), ("z.service", 0), ("z.service", 1)]
            assert not cluster.running_units(job)
            assert cluster.states(waiting) == ["SCHED" if cluster.drained() else "RUN"]
            assert first == "failure" or not cluster.drained()
