"""The examples that stand for what real sites run."""

import http.server
import json
import queue
import shutil
import threading
from pathlib import Path

import pytest

from fluxlite.errors import Error
from fluxlite.testing import Cluster

EXAMPLES = Path(__file__).parents[2] / "etc" / "jobtap"


def variable(cluster, job, name):
    return cluster.job(job).jobspec["attributes"]["system"]["environment"].get(name)


@pytest.mark.parametrize("path", sorted(EXAMPLES.parent.glob("*/[a-z]*.py")), ids=lambda path: path.name)
def test_each_is_under_60_lines(path):
    assert len(path.read_text().splitlines()) < 60


def test_a_job_waits_for_its_dataset_and_runs_near_it(tmp_path):
    (tmp_path / "sky").write_text("east /data/the sky\n")
    (tmp_path / "lost").write_text("west /data/lost\n")
    with Cluster(nodes=3) as cluster:
        cluster._call("resource.label", targets="1-2", names=["east"])
        cluster.load(EXAMPLES / "storage_gate.py", command=["env", "-C", str(tmp_path), "cat"])
        job = cluster.submit(dependencies="dataset:sky", requires="not rank:1")
        lost, sly = (cluster.submit(dependencies=f"dataset:{name}") for name in ("lost", "--help"))
        cluster.wait(job, "start")
        assert (cluster.job(job).ranks, variable(cluster, job, "DATASET")) == ([2], "/data/the sky")
        cluster.wait(lost, "clean")
        assert "unsatisfiable" in cluster.why(lost)
        assert "not the name of a dataset" in cluster.why(sly)


def test_jobs_on_one_node_get_different_ports_through_a_restart():
    with Cluster(nodes=2) as cluster:
        cluster.load(EXAMPLES / "ports.py", count=2)
        jobs = [cluster.submit(requires="rank:0")]
        cluster.restart()
        jobs += [cluster.submit(requires=f"rank:{rank}") for rank in (0, 1)]
        assert "no port is free" in cluster.why(cluster.submit(requires="rank:0"))
        cluster.finish(jobs[0])
        jobs.append(cluster.submit(requires="rank:0"))
        assert [variable(cluster, job, "JOB_PORT") for job in jobs] == ["11000", "11001", "11000", "11000"]


def test_a_node_that_a_prolog_drained_comes_back_for_short_jobs_first():
    with Cluster(config="job-manager.prolog = {command = ['nhc'], per-rank = true}") as cluster:
        cluster.load(EXAMPLES / "probation.py", period="10m")
        cluster.submit()
        cluster.units[0].finish(1)
        long, short = cluster.submit(time_limit="1d"), cluster.submit(time_limit="1m")
        cluster.advance(60)
        cluster.restart()
        assert cluster.states(long, short) == ["SCHED", "RUN"]
        assert "probation.py keeps it off rank 0" in cluster.why(long)
        cluster.advance(660)
        assert cluster.states(long) == ["RUN"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_webhook_delivers_after_a_crash_and_a_refusal(monkeypatch):
    posts, codes = queue.SimpleQueue(), [503]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(codes.pop() if codes else 204)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, Cluster() as cluster:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cluster.load(EXAMPLES / "webhook.py", url=f"http://127.0.0.1:{server.server_port}/")
        job = cluster.submit()
        cluster.finish(job, 3)
        cluster.wait_until(lambda: any("503" in line for line in cluster.log()))
        cluster.restart()
        cluster.wait_until(lambda: posts.qsize() == 2)
        server.shutdown()
        refused, taken = posts.get(), posts.get()
        assert refused == taken
        assert (taken["result"], taken["status"]) == ("FAILED", 3 << 8)
        assert [entry["name"] for entry in taken["eventlog"]] == cluster.events(job)


def test_credits_are_charged_granted_and_shown():
    with Cluster() as cluster:
        cluster.load(EXAMPLES / "credits.py", start_with=1)
        first = cluster.submit(userid=7, ntasks=2)
        cluster.advance(3600)
        cluster.finish(first)
        second = cluster.submit(userid=7)
        cluster.restart()
        assert "no credits left" in cluster.why(second)
        assert cluster.call("credits", "balance", caller=7) == pytest.approx(-1)
        with pytest.raises(Error, match="only your own"):
            cluster.call("credits", "balance", caller=8, userid=7)
        cluster.call("credits", "grant", userid=7, credits=5)
        assert cluster.states(second) == ["RUN"]
