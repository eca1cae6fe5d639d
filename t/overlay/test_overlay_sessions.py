import msgspec
import pytest
from overlay_rig import BEAT_S, TIMEOUT_S, Network, Note, Witness

from fluxlite.broker.call import Call
from fluxlite.broker.module import handles
from fluxlite.broker.overlay import frames, module, pace
from fluxlite.broker.overlay.session import WINDOW_BYTES
from fluxlite.config import Config
from fluxlite.config.overlay import Bootstrap, HostEntry
from fluxlite.errors import Error
from fluxlite.messages import Remote
from fluxlite.messages.broker import LinkDown, Linked, LinkUp, Lost, NodeLost, Undeliverable
from fluxlite.messages.instance import Dismiss


def drop_everything(source, target):
    return []


def sent(network, kind):
    return [frame for _, _, raw in network.history if isinstance(frame := frames.decode(raw), kind)]


def test_a_follower_may_start_before_its_leader():
    network = Network(start=[1])
    network.run(3)
    network.start(0)
    network.run(2 * BEAT_S)
    assert (network[0].take(), network[1].take()) == ([LinkUp(1)], [LinkUp(0)])
    assert network.brokers[0].ask(Linked()) == [1]


def test_a_turn_s_messages_go_in_one_frame_and_in_order():
    network = Network().settle()
    for number in range(3):
        network[0].host.send_to(1, Note(0, number))
    network.run()
    assert network[1].take() == [Note(0, 0), Note(0, 1), Note(0, 2)]
    assert [len(frame.items) for frame in sent(network, frames.Data) if frame.items] == [3]


def test_a_message_whose_class_is_defined_later_is_carried():
    network = Network().settle()
    network.say(0, 1, "early")
    network.run()

    class Late(Remote):
        number: int

    class Listener(Witness):
        @handles
        def late(self, message: Late):
            self.seen.append(message)

    network.brokers[1].load("late", Listener)
    network[0].host.send_to(1, Late(7))
    network.run()
    assert network.brokers[1].modules["late"].module.take() == [Late(7)]


def test_a_lost_last_frame_is_revealed_by_a_heartbeat():
    network = Network().settle()
    healthy, network.delays = network.delays, drop_everything
    network.say(1, 0, "lost")
    network.delays = healthy
    network.run(BEAT_S + 0.1)
    assert network[0].take() == [LinkDown(1), LinkUp(1)]
    assert network[1].take() == [LinkDown(0), LinkUp(0)]


def test_replaying_all_that_was_ever_sent_disturbs_nothing():
    network = Network().settle()
    for restarted in 0, 1, 0:
        network.say(0, 1, "down")
        network.say(1, 0, "up")
        network.run()
        network.start(restarted)
        network.run(2 * BEAT_S)
    network.settle()
    for frame in list(network.history):
        network.deliver(*frame)
    network.run(2 * BEAT_S)
    network.say(1, 0, "fresh")
    network.run()
    assert (network[0].take(), network[1].take()) == ([Note(1, "fresh")], [])


def test_incarnations_rise_across_restarts_of_either_end():
    network = Network().settle()
    for restarted in 0, 1, 0, 0:
        network.start(restarted)
        network.run(2 * BEAT_S)
    issued = list(dict.fromkeys(offer.incarnation for offer in sent(network, frames.Offer)))
    assert len(issued) == 5
    assert issued == sorted(issued)


def test_what_a_module_sent_before_it_heard_of_the_session_is_dropped():
    network = Network(start=[0])
    network.delays = drop_everything
    network.start(1)
    network.deliver(*network.history[-1])
    network.ports[1].receiver.receive(0, network.history[-1][2])
    network[1].host.send_to(0, Note(1, "a change to a snapshot that was never sent"))
    network.brokers[1].turn()
    assert network[1].take() == [LinkUp(0)]
    assert not any(frame.items for frame in sent(network, frames.Data))


def test_a_node_that_never_joins_is_lost_once_and_can_still_join():
    network = Network(3, start=[0, 1]).settle()
    network.run(TIMEOUT_S - 1)
    assert network[0].take() == []
    network.run(3 * TIMEOUT_S)
    assert network[0].take() == [NodeLost(2)]
    assert network.brokers[0].ask(Lost()) == [2]
    assert [node["state"] for node in network.brokers[0].call("overlay.status")] == ["full", "lost"]
    network.start(2)
    network.run()
    assert network[0].take() == [LinkUp(2)]
    assert network.brokers[0].ask(Lost()) == []


def test_both_ends_of_a_cut_link_lose_the_other_and_meet_again():
    network = Network().settle()
    healthy, network.delays = network.delays, drop_everything
    network.run(TIMEOUT_S + 2 * BEAT_S)
    network.delays = healthy
    network.run(2 * BEAT_S)
    assert network[0].take() == [LinkDown(1), NodeLost(1), LinkUp(1)]
    assert network[1].take() == [LinkDown(0), NodeLost(0), LinkUp(0)]


def test_a_node_that_can_speak_but_not_hear_is_lost():
    network = Network().settle()
    network.delays = lambda source, target: [0.001] if source else []
    network.run(3 * TIMEOUT_S)
    assert network[0].take() == [LinkDown(1), NodeLost(1)]


def test_a_leader_that_was_stopped_blames_nobody():
    network = Network(3).settle()
    network.stopped = {0}
    network.run(10 * TIMEOUT_S)
    network.stopped = set()
    network.run(TIMEOUT_S)
    assert not any(isinstance(message, NodeLost) for message in network[0].take())
    assert network.brokers[0].ask(Linked()) == [1, 2]


def test_a_stuck_journal_holds_messages_back_but_not_heartbeats_or_reads():
    network = Network().settle()
    leader = network.brokers[0]
    leader.journal.query("PRAGMA max_page_count = 1")
    network[0].host.save("large", "x" * 100_000)
    network.say(0, 1, "after the write")
    assert leader.journal.stuck
    replies = network.brokers[1].request("overlay.status")
    network.run(3 * TIMEOUT_S)
    assert [reply.error for reply in replies] == [None]
    assert (network[0].take(), network[1].take()) == ([], [])
    leader.journal.query("PRAGMA max_page_count = 100000")
    network.run(1)
    assert network[1].take() == [Note(0, "after the write")]


def test_a_burst_waits_for_room_and_arrives_whole():
    network = Network().settle()
    padding = bytes(WINDOW_BYTES // 2)
    for number in range(7):
        network[0].host.send_to(1, Note(0, [number, padding]))
    network.brokers[0].turn()
    assert sum(len(frame.items) for frame in sent(network, frames.Data)) == 2
    network.run()
    assert [note.text[0] for note in network[1].take()] == list(range(7))
    assert network[0].take() == []


def test_only_a_peer_that_does_not_keep_up_fills_the_queue(monkeypatch):
    network = Network().settle()
    monkeypatch.setattr(module, "MOST_WAITING", 3)
    for _ in range(6):
        network.say(0, 1, bytes(WINDOW_BYTES // 2))
        network.run(0.01)
    assert (network[0].take(), len(network[1].take())) == ([], 6)
    network.stopped = {1}
    for _ in range(6):
        network.say(0, 1, bytes(WINDOW_BYTES // 2))
    assert network[0].take() == [LinkDown(1)]


@pytest.mark.parametrize(
    ("rank", "hosts", "cause"),
    [(1, ["n0", "other"], "the host lists differ"), (2, ["n0", "n1", "n2"], "has 2 nodes")],
)
def test_a_broker_from_another_host_list_is_told_why_once(rank, hosts, cause):
    network = Network(start=[0])
    network.start(rank, hosts)
    network.run(5 * BEAT_S)
    assert network[0].take() == []
    for broker in network.brokers.values():
        assert sum(cause in record.text for record in broker.log.records) == 1


def test_a_broker_that_another_user_runs_is_refused():
    network = Network(start=[0])
    network.deliver(1, 0, frames.encode(frames.Hello(frames.PROTOCOL, "n1", nonce=1, owner=7)))
    assert "runs as user 7" in sent(network, frames.Refusal)[0].cause
    assert not sent(network, frames.Offer)


@pytest.mark.parametrize("was_member", [False, True])
def test_only_a_former_member_leaves_when_the_leader_does_not_list_it(was_member):
    class Leaver(Witness):
        @handles
        def dismiss(self, message: Dismiss):
            self.seen.append(message)

    network = Network(3, start=[0, 2] if was_member else [2], module=Leaver).settle()
    network.start(0, ["n0", "n1"])
    network.run(3 * BEAT_S)
    assert (Dismiss(keep_jobs=False) in network[2].take()) == was_member


def test_bootstrap_cannot_change_under_a_running_leader():
    with pytest.raises(Error, match="cannot change"):
        Network().brokers[0].configure(Config(bootstrap=Bootstrap(hosts=(HostEntry("n0"),))))


def test_a_follower_passes_on_a_request_with_its_user_and_payload():
    network = Network().settle()
    replies = network.brokers[1].request("desk.public", payload=b"\xff", userid=7)
    refused = network.brokers[1].request("desk.private", userid=7)
    network.run()
    (call,) = network.desk.calls
    assert (call.userid, call.is_owner, call.payload) == (7, False, b"\xff")
    call.reply({"n": 1 << 70}, b"back")
    network.run()
    assert msgspec.json.decode(msgspec.json.encode(replies[0].result)) == {"n": 1 << 70}
    assert replies[0].payload == b"back"
    assert "permission denied" in refused[0].error


def test_a_refusal_that_names_a_file_in_another_encoding_reaches_the_client():
    network = Network().settle()
    replies = network.brokers[1].request("desk.public")
    network.run()
    network.desk.calls[0].refuse("caf\udce9: no such file")
    network.run()
    assert [reply.error for reply in replies] == [r"caf\udce9: no such file"]


def test_the_leader_learns_that_a_follower_s_client_has_gone():
    network = Network().settle()
    call = Call(7, False, b"", pytest.fail)
    network.brokers[1].serve(call, "desk.public", b"{}")
    network.run()
    assert len(network.desk.calls) == 1
    call.abandon()
    network.run()
    assert network.desk.calls == []


def test_requests_are_to_be_repeated_when_the_link_is_down():
    network = Network().settle()
    in_flight = network.brokers[1].request("desk.public")
    network.run()
    network.delays = drop_everything
    network.run(2 * TIMEOUT_S)
    assert [reply.again for reply in in_flight + network.brokers[1].request("desk.public")] == [True, True]
    assert network.desk.calls == []


class Counter(Witness):
    """Counts from 0 in each session, under a name that no other session has."""

    def __init__(self, host):
        super().__init__(host)
        self.counts = {}

    @handles
    def up(self, message: LinkUp):
        self.seen.append(message)
        self.counts[message.rank] = [f"{id(self)} {len(self.seen)} {self.host.now()}", 0]
        self.count(message.rank)

    def count(self, rank):
        if rank in self.counts:
            self.host.send_to(rank, Note(self.host.place.rank, list(self.counts[rank])))
            self.counts[rank][1] += 1


@pytest.mark.parametrize("seed", range(12))
def test_on_any_network_a_session_is_an_unbroken_prefix_and_links_return(seed):
    network = Network(3, seed=seed, module=Counter)
    random, healthy = network.random, network.delays
    witnesses = [network[rank] for rank in range(3)]

    def unruly(source, target):
        copies = random.choices([0, 1, 2], [1, 12, 2])[0]
        return [random.choices([0.001, 0.05, 5], [30, 2, 1])[0] for _ in range(copies)]

    network.delays = unruly
    for _ in range(400):
        follower = random.choice([1, 2])
        source, target = random.choice([(0, follower), (follower, 0)])
        network[source].count(target)
        network.run(random.expovariate(5))
        if random.random() < 0.02:
            network.start(source)
            witnesses.append(network[source])
    network.delays = healthy
    network.run(TIMEOUT_S)

    assert [network.brokers[rank].ask(Linked()) for rank in range(3)] == [[1, 2], [0], [0]]
    delivered = set()
    for witness in witnesses:
        sessions = {}
        for message in witness.seen:
            match message:
                case LinkUp(rank):
                    assert rank not in sessions
                    sessions[rank] = []
                case LinkDown(rank):
                    del sessions[rank]
                case NodeLost(rank):
                    assert rank not in sessions
                case Note(rank, [name, number]):
                    assert sessions[rank] == [name] * number
                    assert (name, number) not in delivered
                    sessions[rank].append(name)
                    delivered.add((name, number))
    assert len(delivered) > 100


def test_a_message_that_cannot_be_encoded_goes_back_to_its_sender_and_the_next_goes_on():
    network, refusals = Network().settle(), []

    class Sender:
        @handles
        def refused(self, message: Undeliverable):
            refusals.append(message)

    network[0].host.expose(Sender())
    notes = Note(0, 1 << 70), Note(0, "next")
    for note in notes:
        network[0].host.send_to(1, note)
    network.run()
    assert network[1].take() == [notes[1]]
    assert [(each.rank, each.message) for each in refusals] == [(1, notes[0])]


def test_a_late_hello_of_an_older_release_leaves_the_pace_of_the_session_alone(monkeypatch):
    monkeypatch.setattr(pace, "MOST_BEATS_PER_S", 0.1)
    network = Network().settle()
    network.deliver(1, 0, frames.encode(frames.Hello(frames.PROTOCOL, "n1", 7, network[0].host.place.owner)))
    network.run(3 * TIMEOUT_S)
    assert {frame.beat_s for frame in sent(network, frames.Data)} == {None, TIMEOUT_S / 2}
    assert network[0].take() == []
