"""Which nodes, cores and GPUs a job gets."""

import os
from pathlib import Path

import pytest
from sched_rig import GIB, Rig, kind

from fluxlite.errors import Error
from fluxlite.formats.resource_set import Group
from fluxlite.messages.resource import NodeKind

EXAMPLE = Path(__file__).parents[2] / "etc/match/spare_gpus.py"
POLICY = """
from fluxlite.match import MatchPolicy

class Mine(MatchPolicy):
    def cost(self, node, job):
        return {}
"""


@pytest.mark.parametrize(
    ("match", "ranks", "cores"),
    [
        ("first", ["0", "0", "0-1"], "1"),
        ("lonode", ["0", "0", "0-1"], "1"),
        ("hinode", ["3", "3", "2-3"], "2"),
        ("low", ["0", "1", "0,2-3"], "0"),
        ("high", ["3", "2", "0-1,3"], "3"),
        ("firstnodex", ["0", "1", "2"], "0-3"),
        ("lonodex", ["0", "1", "2"], "0-3"),
        ("hinodex", ["3", "2", "1"], "0-3"),
        ("policy=high node_exclusive=true set_stop_on_1_matches=true", ["3", "2", "1"], "0-3"),
        ("policy=low node_centric=false", ["0", "1", "0,2-3"], "0"),
    ],
)
def test_each_match_policy_has_its_order(match, ranks, cores):
    rig = Rig(kind("0-3"), match=match)
    jobs = [rig.submit(), rig.submit(), rig.submit(n=3)]
    assert [rig.ranks(job) for job in jobs] == ranks
    assert rig.ids(jobs[1]) == (cores, "")


@pytest.mark.parametrize(("match", "ranks"), [("first", "3-5"), ("lonode", "1-3")])
def test_first_keeps_a_job_within_a_rack_that_can_hold_it(match, ranks):
    rig = Rig(kind("0-5"), racks={"b": 0b111000, "a": 0b000111}, match=match)
    rig.submit(N=1, x=True)
    assert rig.ranks(rig.submit(N=3, x=True)) == ranks


def test_a_job_that_no_rack_can_hold_spans_racks():
    rig = Rig(kind("0-3"), racks={"a": 0b0011, "b": 0b1100})
    assert rig.ranks(rig.submit(N=3)) == "0-2"


def test_a_slot_stays_within_a_socket_where_it_can():
    rig = Rig(kind("0", cores=8, sockets=2))
    assert [rig.ids(rig.submit(c=c))[0] for c in (3, 3, 2)] == ["0-2", "4-6", "3,7"]


@pytest.mark.parametrize("turn", [True, False])
def test_a_slot_goes_to_another_node_before_it_is_split_between_sockets(turn):
    rig = Rig(kind("0-1", cores=16, sockets=2))
    jobs = [rig.submit(c=5, turn=turn) for _ in range(6)]
    rig.broker.turn()
    assert [rig.ranks(job) for job in jobs] == ["0", "0", "1", "1", "0", "1"]
    for job in jobs[2], jobs[4]:
        rig.finish(job)
    assert rig.ranks(rig.submit(c=5)) == "1"


def test_a_job_of_many_slots_takes_more_nodes_to_keep_each_within_a_socket():
    rig = Rig(kind("0-2", cores=16, sockets=2))
    assert rig.running[rig.submit(n=6, c=5)].resources.groups == (Group(0b111, 0x1F1F),)


def test_a_gpu_job_goes_to_a_node_with_free_cores_beside_a_free_gpu():
    rig = Rig(NodeKind(0b11, ((0b0011, 1), (0b1100, 0)), 0))
    assert [rig.ranks(rig.submit(**job)) for job in ({"c": 2}, {"g": 1}, {})] == ["0", "1", "0"]


def test_cores_come_from_the_socket_of_their_gpu():
    rig = Rig(kind("0", cores=8, gpus=2, sockets=2))
    assert [rig.ids(rig.submit(c=2, g=1)) for _ in range(2)] == [("0-1", "0"), ("4-5", "1")]


def test_a_job_spans_nodes_of_different_kinds():
    rig = Rig(kind("0", cores=2), kind("1-2", cores=8, gpus=1))
    groups = rig.running[rig.submit(N=3, x=True)].resources.groups
    assert groups == (Group(0b001, 0b11), Group(0b110, 0xFF, 1))


def test_a_whole_node_comes_with_memory_only_if_the_job_asks():
    rig = Rig(kind("0-3", memory=8 * GIB))
    asks = [{}, {"mem": GIB}, {"mem_per_core": GIB}, {"mem_per_core": 3 * GIB}]
    got = [rig.running[rig.submit(N=1, x=True, **ask)].resources.memory // GIB for ask in asks]
    assert got == [0, 1, 4, 8]


def test_jobs_that_start_together_are_placed_as_they_would_be_one_by_one():
    placed = []
    for turn in True, False:
        rig = Rig(kind("0-2", cores=6, gpus=4, sockets=2))
        for options in [{}] * 7 + [{"mem": 3 * GIB}] * 3 + [{"g": 1, "n": 2}] * 4:
            rig.submit(turn=turn, **options)
        rig.broker.turn()
        placed.append(rig.running)
    assert placed[0] == placed[1]


def test_the_example_policy_keeps_work_off_the_gpu_nodes_while_it_can():
    rig = Rig(kind("0", gpus=1), kind("1-2"), match=os.fspath(EXAMPLE))
    assert [rig.ranks(rig.submit(n=n)) for n in (3, 2, 4)] == ["1", "1-2", "0,2"]


def test_a_site_policy_sees_racks_properties_and_memory(tmp_path):
    wanted = "(node.name, node.rack, node.properties, node.free_memory) != ('n2', 'b', {'ssd'}, 5)"
    (tmp_path / "mine.py").write_text(POLICY.format(wanted) + "    exclusive = True\n")
    rig = Rig(kind("0-3", memory=5), racks={"b": 0b1100}, properties={"ssd": 0b0110})
    rig.configure(match=os.fspath(tmp_path / "mine.py"))
    job = rig.submit()
    assert (rig.ranks(job), rig.ids(job)) == ("2", ("0-3", ""))


def test_a_site_policy_can_be_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "backwards_policy.py").write_text(POLICY.format("-node.rank"))
    (info := tmp_path / "site-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site\n")
    (info / "entry_points.txt").write_text("[fluxlite.match]\nbackwards = backwards_policy:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    rig = Rig(kind("0-3"), match="backwards")
    assert rig.ranks(rig.submit()) == "3"


@pytest.mark.parametrize("cost", ["1 / 0", "None", "float('nan')"])
def test_a_site_policy_that_fails_stops_no_job(tmp_path, cost):
    (tmp_path / "mine.py").write_text(POLICY.format(cost))
    rig = Rig(kind("0-1"), match=os.fspath(tmp_path / "mine.py"))
    assert [rig.ranks(rig.submit(N=1, x=True)) for _ in range(2)] == ["0", "1"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("def (", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
        ("", "must define one subclass of MatchPolicy, and has 0"),
        (POLICY.replace("cost", "price"), "abstract method.*cost"),
        (POLICY.replace(", job", ""), r"cost must take \(self, node, job\)"),
    ],
)
def test_a_site_policy_that_cannot_be_loaded_leaves_the_old_one(tmp_path, text, complaint):
    (tmp_path / "mine.py").write_text(text)
    rig = Rig(kind("0-3"), match="high")
    with pytest.raises(Error, match=complaint):
        rig.configure(match=os.fspath(tmp_path / "mine.py"))
    assert rig.ranks(rig.submit()) == "3"


@pytest.mark.parametrize(
    ("match", "complaint"),
    [
        ("lownode", "did you mean lonode"),
        ("policy=middle", "policy=low.high"),
        ("/no/such.py", "No such file"),
    ],
)
def test_an_unknown_match_policy_is_refused(match, complaint):
    with pytest.raises(Error, match=complaint):
        Rig(kind("0")).configure(match=match)


def test_the_only_free_core_goes_to_the_next_job_unless_its_node_is_drained():
    rig = Rig(kind("0-1", cores=2))
    jobs = [rig.submit() for _ in range(6)]
    rig.finish(jobs[1])
    assert (rig.ranks(jobs[4]), rig.ids(jobs[4])) == ("0", ("1", ""))
    rig.drain("0")
    rig.finish(jobs[4])
    assert jobs[5] in rig.waiting
    rig.finish(jobs[2])
    assert (rig.ranks(jobs[5]), rig.ids(jobs[5])) == ("1", ("0", ""))


def test_a_job_does_not_follow_a_like_one_to_the_node_that_was_planned_for_that():
    rig = Rig(kind("0-1", cores=2), policy="hybrid")
    holders = rig.submit(100, c=2), rig.submit(5, c=2)
    planned = rig.submit(10)
    assert rig.estimates() == {planned: 5}
    follower = rig.submit(10)
    rig.broker.advance(5)
    rig.finish(holders[0], turn=False)
    rig.finish(holders[1])
    assert (rig.ranks(planned), rig.ranks(follower)) == ("1", "0")
