"""Priority as a weighted sum."""

from pathlib import Path

import pytest

from fluxlite.errors import Error
from fluxlite.jobtap import Plugin, on
from fluxlite.testing import Cluster

EXAMPLE = Path(__file__).parents[2] / "etc" / "jobtap" / "short_first.py"
QUEUES = 'queues = {batch = {}, debug = {}}\npolicy.jobspec.defaults.system.queue = "batch"\n'
DAY = 86400


def waiting(cluster, **options):
    """A job behind one that takes the whole node."""
    cluster.submit(nodes=1, exclusive=True)
    return cluster.submit(**options)


class Fixed(Plugin):
    value: float = 0.5

    @on("job.priority.factor.fixed")
    def fixed(self, job):
        return {"text": "high", "nan": float("nan"), "none": None}.get(job.name, self.value)


def test_with_no_factor_a_priority_is_the_urgency():
    with Cluster() as cluster:
        job = waiting(cluster)
        assert cluster.job(job).priority == 16
        assert "Its priority" not in cluster.why(job)


def test_the_sum_has_urgency_size_queue_and_a_plugins_factor_and_why_shows_them():
    weights = "[priority]\nweights = {size = 400, fixed = 60, urgency = 1}\nqueues.debug = 0.5"
    with Cluster(config=QUEUES + weights) as cluster:
        cluster.load(Fixed)
        job = waiting(cluster, ntasks=3, queue="debug")
        assert cluster.job(job).priority == 16 + 300 + 5000 + 30
        terms = "urgency 16 * 1 + size 0.75 * 400 + queue 0.5 * 10,000 + fixed 0.5 * 60"
        assert f"Its priority is 5,346: {terms}." in cluster.why(job)


def test_waiting_jobs_follow_new_weights_and_plugins_that_come_and_go():
    with Cluster() as cluster:
        job = waiting(cluster)
        cluster.load(Fixed)
        assert cluster.job(job).priority == 21_000
        cluster.configure("priority.weights.fixed = 10")
        assert cluster.job(job).priority == 16_005
        cluster.configure("")
        assert cluster.job(job).priority == 21_000
        cluster.remove(Fixed)
        assert cluster.job(job).priority == 16


@pytest.mark.parametrize(("value", "priority"), [(-1e300, 1), (1e300, 2**32 - 2)])
def test_no_sum_holds_or_expedites_a_job(value, priority):
    with Cluster() as cluster:
        cluster.load(Fixed, value=value)
        assert cluster.job(waiting(cluster)).priority == priority
        assert cluster.job(cluster.submit(urgency=0)).priority == 0


def test_age_grows_in_steps_up_to_its_limit_and_then_writes_nothing():
    with Cluster(config='[priority]\nmax-age = "2d"\nweights = {age = 1000, size = 400}') as cluster:
        old = waiting(cluster)
        cluster.advance(DAY)
        large = cluster.submit(ntasks=4)
        assert 16_580 <= cluster.job(old).priority <= 16_600
        assert cluster.job(large).priority == 16_400
        cluster.restart()
        cluster.advance(5 * DAY)
        assert [cluster.job(job).priority for job in (old, large)] == [17_100, 17_400]
        assert cluster.events(old).count("priority") <= 51


def test_a_plugin_that_answers_priority_get_has_the_last_word():
    class Own(Plugin):
        @on("job.priority.get")
        def priority(self, job):
            return 7 if job.name == "own" else None

    with Cluster() as cluster:
        cluster.load(Own)
        cluster.load(Fixed)
        own, other = waiting(cluster, argv=["own"]), cluster.submit()
        assert [cluster.job(job).priority for job in (own, other)] == [7, 21_000]
        assert "from the plugin Own.py" in cluster.why(own)


@pytest.mark.parametrize("name", ["text", "nan"])
def test_a_factor_that_is_no_number_fails_that_job_or_else_the_load(name):
    with Cluster() as cluster:
        old = waiting(cluster, argv=[name])
        with pytest.raises(Error, match="finite number"):
            cluster.load(Fixed)
        assert cluster.states(old) == ["SCHED"]
        cluster.cancel(old)
        cluster.load(Fixed)
        assert cluster.job(cluster.submit(argv=[name])).exception == "plugin"
        assert cluster.job(cluster.submit(argv=["none"])).priority == 16_000


def test_a_misspelt_weight_is_warned_of():
    with Cluster(config="priority.weights.agee = 5") as cluster:
        assert any("'agee'" in line and "did you mean age" in line for line in cluster.log())


def test_the_example_puts_a_few_of_each_users_short_jobs_first():
    assert len(EXAMPLE.read_text().splitlines()) < 60
    with Cluster(cores=1) as cluster:
        cluster.load(EXAMPLE, most=1)
        running, long, short, next_short = (cluster.submit(time_limit=t) for t in ("2h", "2h", "15m", "15m"))
        assert "short 0.75 * 10,000" in cluster.why(short)
        cluster.finish(running)
        assert cluster.states(long, short) == ["SCHED", "RUN"]
        cluster.finish(short)
        assert cluster.states(long, next_short) == ["RUN", "SCHED"]


class Bumper(Plugin):
    value: float = 0.0

    @on("job.priority.factor.bump")
    def factor(self, job):
        return self.value

    @on("request.bump")
    def bump(self, request, ids: list[int]):
        self.value = 0.5
        self.instance.reprioritize_jobs(ids)


def test_of_the_jobs_that_a_plugin_names_only_those_that_wait_get_new_priorities():
    with Cluster(cores=1) as cluster:
        cluster.load(Bumper)
        running, ended, other, named = (cluster.submit() for _ in range(4))
        cluster.cancel(ended)
        cluster.call("Bumper", "bump", ids=[running, ended, named, 12345])
        stored = dict(cluster._broker.own.query("SELECT id, priority FROM job_records"))
        assert stored == {running: 16_000, ended: 16_000, other: 16_000, named: 21_000}
        assert cluster.events(named).count("priority") == 2


def test_a_plugin_that_names_jobs_by_other_than_their_ids_is_refused():
    class Mistaken(Plugin):
        def __init__(self):
            self.instance.reprioritize_jobs(self.instance.jobs())

    with Cluster(cores=1) as cluster:
        job = waiting(cluster)
        with pytest.raises(Error, match="integer"):
            cluster.load(Mistaken)
        assert cluster.states(job) == ["SCHED"]
