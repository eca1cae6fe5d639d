"""What the overlay does in an instance of thousands, with its thresholds lowered to a few nodes."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from overlay_rig import BEAT_S, TIMEOUT_S, Network, Note

from fluxlite.broker import multicast
from fluxlite.broker.overlay import frames, module, pace
from fluxlite.config import Config
from fluxlite.config.overlay import Tbon
from fluxlite.config.table import Seconds
from fluxlite.messages.broker import LinkDown, Linked, LinkUp, NodeLost

SLOW_BEAT_S = TIMEOUT_S / 2


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(pace, "MOST_BEATS_PER_S", 0.1)
    monkeypatch.setattr(multicast, "LEAST_RANKS", 2)


def frames_in(network, seconds):
    """How many went each way."""
    network.history.clear()
    network.run(seconds)
    down = sum(source == 0 for source, _, _ in network.history)
    return down, len(network.history) - down


@pytest.mark.parametrize(
    ("timeout_s", "followers", "beat_s"), [(30, 1024, 0), (30, 2048, 6), (30, 16384, 15), (600, 16384, 34)]
)
def test_the_pace_goes_by_the_size_and_the_timeout(timeout_s, followers, beat_s):
    assert pace.slow_beat_s(timeout_s, followers) == beat_s


def test_slow_beats_are_answered_and_keep_the_links_up(slow):
    network = Network(3).settle()
    down, up = frames_in(network, 10 * SLOW_BEAT_S)
    assert down == up == pytest.approx(2 * 10, abs=2)
    assert [network[rank].take() for rank in range(3)] == [[], [], []]


def test_a_follower_that_does_not_answer_beats_keeps_the_usual_pace(slow):
    network = Network(start=[0])
    network.deliver(1, 0, msgspec.msgpack.encode([0, frames.PROTOCOL, "n1", 7, network[0].host.place.owner]))
    incarnation = frames.decode(network.history[-1][2]).incarnation
    network.deliver(1, 0, msgspec.msgpack.encode([3, incarnation, 0, 0, []]))
    assert frames_in(network, 5.5 * BEAT_S) == (5, 0)
    assert frames.decode(network.history[-1][2]).beat_s is None


@pytest.mark.parametrize("phase_s", range(int(SLOW_BEAT_S)))
def test_a_node_has_its_whole_timeout_wherever_between_beats_it_stops(slow, phase_s):
    network = Network().settle()
    network.run(TIMEOUT_S + phase_s)
    network.stopped = {1}
    network.run(TIMEOUT_S - 0.2)
    assert network[0].take() == []
    network.run(SLOW_BEAT_S + BEAT_S + 0.2)
    assert network[0].take() == [LinkDown(1), NodeLost(1)]


def test_the_pace_follows_a_new_timeout(slow):
    network = Network().settle()
    for timeout_s in 100, 2:
        for broker in network.brokers.values():
            broker.configure(Config(tbon=Tbon(Seconds(timeout_s))))
        network.run(120)
    assert (network[0].take(), network[1].take()) == ([], [])


def test_no_node_is_lost_while_others_are_still_joining(slow):
    network = Network(5, start=[0])
    for rank in 1, 2, 3:
        network.run(TIMEOUT_S)
        network.start(rank)
    network.run(TIMEOUT_S)
    assert network[0].take() == [LinkUp(1), LinkUp(2), LinkUp(3)]
    network.run(TIMEOUT_S)
    assert network[0].take() == [NodeLost(4)]


def test_a_leader_loses_nobody_while_many_handshakes_are_pending(slow):
    network = Network(3, start=[0, 1]).settle()
    network.stopped = {1}
    network.ports[0].receiver.handshakes_pending(pace.MANY_HANDSHAKES)
    network.run(5 * TIMEOUT_S)
    network.ports[0].receiver.handshakes_pending(1)
    network.run(TIMEOUT_S)
    assert network[0].take() == []
    network.run(SLOW_BEAT_S + BEAT_S)
    assert network[0].take() == [LinkDown(1), NodeLost(1), NodeLost(2)]


def test_pending_handshakes_are_no_excuse_for_ever(slow, monkeypatch):
    monkeypatch.setattr(pace, "LONGEST_QUEUE_S", 3 * TIMEOUT_S)
    network = Network(start=[0])
    for more in range(5):
        network.ports[0].receiver.handshakes_pending(pace.MANY_HANDSHAKES + more)
        network.run(TIMEOUT_S)
    assert network[0].take() == [NodeLost(1)]


def test_a_follower_keeps_its_place_in_a_busy_leader_s_queue_and_seldom_repeats_its_hello(slow):
    network = Network(start=[1])
    network.ports[1].receiver.leader_listens(True)
    assert frames_in(network, 10 * SLOW_BEAT_S)[1] <= 10
    assert network.ports[1].redials == 0
    network.ports[1].receiver.leader_listens(False)
    network.run(BEAT_S)
    assert network.ports[1].redials == 1


def test_a_follower_keeps_its_session_while_a_busy_leader_holds_the_connection(slow):
    network = Network().settle()
    network.ports[1].receiver.leader_listens(True)
    network.stopped = {0}
    network.run(5 * TIMEOUT_S)
    assert (network[1].take(), network.ports[1].redials) == ([], 0)


def test_a_follower_that_holds_its_connection_finds_out_in_time_that_its_session_is_over(slow):
    network = Network().settle()
    network.ports[1].receiver.leader_listens(True)
    network.start(0)
    network.run(TIMEOUT_S + SLOW_BEAT_S)
    assert (network[0].take(), network[1].take()) == ([LinkUp(1)], [LinkDown(0), LinkUp(0)])


def test_a_multicast_goes_out_over_several_turns_and_in_order(slow, monkeypatch):
    monkeypatch.setattr(module, "PEERS_PER_TURN", 2)
    network = Network(12).settle()
    network.history.clear()
    multicast.send_to_each(network[0].host, range(12), Note(0, "all"))
    network.say(0, 11, "last")
    assert len(network.history) <= 2
    network.run()
    assert [network[rank].take() for rank in range(11)] == [[Note(0, "all")]] * 11
    assert network[11].take() == [Note(0, "all"), Note(0, "last")]


def test_what_can_wait_goes_with_the_next_message_or_beat(slow):
    network = Network(3).settle()
    network.history.clear()
    multicast.send_to_each(network[0].host, [1, 2], Note(0, "patient"), can_wait=True)
    network.say(0, 1, "urgent")
    assert [target for _, target, _ in network.history] == [1]
    network.run(SLOW_BEAT_S)
    assert network[1].take() == [Note(0, "patient"), Note(0, "urgent")]
    assert network[2].take() == [Note(0, "patient")]


def test_beats_go_to_every_node_while_the_journal_is_stuck(slow, monkeypatch):
    monkeypatch.setattr(module, "PEERS_PER_TURN", 1)
    network = Network(5).settle()
    leader = network.brokers[0]
    leader.journal.query("PRAGMA max_page_count = 1")
    network[0].host.save("large", "x" * 100_000)
    network.run(3 * TIMEOUT_S)
    assert leader.journal.stuck
    assert (leader.ask(Linked()), network[0].take()) == ([1, 2, 3, 4], [])


def test_more_real_connections_than_one_turn_reads_return_to_a_restarted_leader():
    benchmark = Path(__file__).parents[2] / "bench" / "nodes.py"
    argv = [sys.executable, benchmark, "--nodes=300", "-k", "restart"]
    report = subprocess.run(argv, stdout=subprocess.PIPE, text=True, timeout=300, check=False).stdout
    assert "| Nodes lost in it | 0 | 0 |" in report.splitlines()
