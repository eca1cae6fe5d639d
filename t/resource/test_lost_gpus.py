"""A node is out of sync while something allocated is missing from it, whatever is restarted."""

import pytest
from resource_rig import Box, Rig, config

from fluxlite.messages.jobs import RaiseException
from fluxlite.plugins.resource.monitor import RECHECK_S
from fluxlite.plugins.resource.node import FIRST_REPORT_TIMEOUT_S


@pytest.fixture
def rig():
    """Job 7 holds four GPUs, and the second has vanished."""
    rig = Rig(Box("abcd"))
    rig.hold(7, gpus=0b1111)
    rig.set_gpus("acd")
    return rig


def test_the_node_is_out_of_sync_and_the_holder_is_told(rig):
    assert (rig.up, rig.why) == (0, {"out of sync": 1})
    assert rig.call("status")["states"]["out-of-sync"] == "0"
    assert rig.exceptions == [RaiseException(7, "gpu-lost", 1, "n0 (rank 0) has lost GPU 1", grant=7)]


def test_no_restart_label_or_undrain_clears_it(rig):
    for attempt in (
        rig.reload,
        rig.start,
        lambda: rig.call("label", targets="0", names=["new"]),
        lambda: rig.call("undrain", targets="0", force=True),
    ):
        attempt()
        assert (rig.up, rig.listed("free").ngpus) == (0, 0)


def test_it_ends_when_the_job_lets_go(rig):
    rig.free(7)
    assert (rig.up, rig.missing) == (1, {0: 0b10})
    assert [rig.listed(state).ngpus for state in ("free", "down", "all")] == [3, 1, 4]


def test_it_ends_when_the_gpu_returns(rig):
    rig.set_gpus("abcd")
    assert (rig.up, rig.missing) == (1, {})


def test_gpus_are_named_by_uuid_only_while_one_is_missing(rig):
    assert rig.gpu_names(0b1101) == ["a", "c", "d"]
    rig.start()
    assert rig.gpu_names(0b1101) == ["a", "c", "d"]
    rig.set_gpus("abcd")
    assert rig.gpu_names(0b1101) == ["0", "2", "3"]


def test_a_held_id_is_never_given_to_another_gpu(rig):
    rig.boxes[0].gpus, rig.boxes[0].era = "aecd", "second boot"
    rig.start()
    assert (rig.up, rig.gpu_names(0b10010)) == (0, ["b", "e"])


def test_a_replacement_takes_the_id_of_a_gpu_that_nobody_holds(rig):
    rig.free(7)
    rig.set_gpus("acde")
    assert (rig.missing, rig.gpu_names(0b1111)) == ({}, ["0", "3", "1", "2"])


def test_a_gpu_that_is_still_gone_after_a_reboot_is_forgotten(rig):
    rig.free(7)
    rig.boxes[0].era = "second boot"
    rig.start()
    assert (rig.missing, rig.listed("all").ngpus, rig.gpu_names(0b1101)) == ({}, 3, ["0", "1", "2"])


def test_losing_a_gpu_that_nobody_holds_leaves_the_node_up():
    rig = Rig(Box("ab"))
    rig.hold(7, gpus=0b01)
    rig.set_gpus("a")
    assert (rig.up, rig.missing, rig.exceptions) == (1, {0: 0b10}, [])


def test_other_jobs_that_come_and_go_meanwhile_cost_one_look_at_the_allocations(rig):
    before = rig.scans
    for job in range(100, 150):
        rig.hold(job, cores=0b10)
        rig.free(job)
    rig.leader.advance(RECHECK_S)
    assert (rig.scans, rig.up) == (before + 1, 0)


def test_a_job_that_is_placed_on_a_missing_gpu_is_noticed():
    rig = Rig(Box("ab"))
    rig.set_gpus("a")
    rig.hold(7, gpus=0b10)
    rig.leader.advance(RECHECK_S)
    assert (rig.up, len(rig.exceptions)) == (0, 1)


def test_so_is_one_that_is_placed_on_a_configured_gpu_that_was_never_found():
    rig = Rig(Box("a"), toml='[[resource.config]]\nhosts = "n0"\ngpus = "0-1"')
    rig.call("undrain", targets="0")
    rig.hold(7, gpus=0b10)
    rig.leader.advance(RECHECK_S)
    assert (rig.why, len(rig.exceptions)) == ({"out of sync": 1}, 1)


def test_a_node_that_restarts_with_no_gpus_left_watches_for_their_return():
    rig = Rig(Box(), Box("ab"))
    rig.boxes[1].gpus = ""
    rig.start()
    assert rig.missing == {1: 0b11}
    rig.set_gpus("ab", rank=1)
    assert rig.missing == {}


def test_a_driver_that_is_slow_after_a_restart_alarms_no_job():
    rig = Rig(Box("ab"))
    rig.hold(7, gpus=0b11)
    rig.boxes[0].hangs = True
    rig.start()
    assert rig.gpu_names(0b11) == ["a", "b"]
    rig.leader.advance(FIRST_REPORT_TIMEOUT_S)
    rig.boxes[0].answer()
    rig.settle()
    assert (rig.up, rig.exceptions) == (1, [])


def test_held_cores_that_are_configured_away_put_the_node_out_of_sync_too():
    rig = Rig()
    rig.hold(7, cores=0b1000)
    rig.leader.configure(config('[[resource.config]]\nhosts = "n0"\ncores = "0-1"'))
    assert rig.why == {"out of sync": 1}
    rig.free(7)
    assert rig.up == 1
