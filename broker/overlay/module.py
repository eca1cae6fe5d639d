"""The overlay's core: sessions between the leader and each follower, and who has gone silent.

This is invariant I3 for the network. Within a session, messages arrive in order and once. Whatever
might break that, be it a gap, a restart or a full queue, ends the session instead, and the next
has a higher incarnation and begins with snapshots. The handshake is drawn in frames.py.
"""

from collections import deque
from functools import partial

import msgspec

from fluxlite.broker.call import Call
from fluxlite.broker.forwarding import Forward, ForwardTo
from fluxlite.broker.module import Module, Request, handles, serves
from fluxlite.broker.module_context import Host
from fluxlite.broker.overlay import frames, pace
from fluxlite.broker.overlay.boot import Membership
from fluxlite.broker.overlay.frames import Data, Frame, Hello, Offer, Refusal, Reset
from fluxlite.broker.overlay.relay import Abandon, Answer, Ask, Relay, unreachable
from fluxlite.broker.overlay.session import Session
from fluxlite.broker.overlay.transport import Transport
from fluxlite.broker.timers import Timer
from fluxlite.config import Config
from fluxlite.errors import Error
from fluxlite.formats.text import printable, quoted
from fluxlite.messages import Message, Remote
from fluxlite.messages.broker import (
    LinkDown,
    Linked,
    LinkUp,
    Lost,
    ModuleLoaded,
    Multicast,
    NodeLost,
    Outbound,
    Undeliverable,
)
from fluxlite.messages.instance import Dismiss

PEERS_PER_TURN = 256
REDIAL_BEATS = 4
LEAST_REDIAL_S = 2.0
MOST_WAITING = 1 << 18  # Messages, for one peer.
RELAYED = Ask, Answer, Abandon
EPOCH_SHIFT = 32  # An incarnation is the number of the leader's start, then a count within that.


class Announcing(Message):
    """The next message in the broker's queue is this session's `LinkUp`."""

    session: Session


class Announced(Message):
    """What stands behind this in the queue was sent by modules that knew of the session."""

    session: Session


class Peer:
    def __init__(self, rank: int, beat_s: float) -> None:
        self.rank = rank
        self.session: Session | None = None
        self.relay: Relay | None = None
        self.offer: Offer | None = None  # The leader's latest, until it is taken up.
        self.heard_s = 0.0  # On the overlay's own clock.
        self.beat_s = beat_s  # If the pace is slow, its silence counts only after this long.
        self.beat_due_s = 0.0  # On the overlay's own clock.
        self.is_lost = False
        self.since = 0.0  # When its state last changed.
        self.cause = "it has not joined"  # Why there is no session.


class Overlay(Module):
    def __init__(self, host: Host, membership: Membership, transport: Transport | None = None) -> None:
        super().__init__(host)
        if transport is None:
            from fluxlite.broker.overlay.zeromq import ZeroMQ

            transport = ZeroMQ(host, membership)
        self._transport = transport
        self._leads = membership.rank == 0
        self._bootstraps = (None, membership.bootstrap, host.config.bootstrap)
        self._timeout_s = float(host.config.tbon.lost_timeout)
        ranks = range(1, host.place.size) if self._leads else [0]
        beat_s = self._slow_beat_s
        self._peers = {rank: Peer(rank, beat_s) for rank in ranks}
        self._unjoined = dict(self._peers)
        self._some_joined = False  # Since the last tick.
        self._behind_until_s = 0.0  # While many handshakes wait: how long that is an excuse.
        self._due: deque[Peer] = deque()  # Those that wait for `_attend`.
        self._left = PEERS_PER_TURN
        self._packed: tuple[Remote, frames.Item] | None = None  # The last, which others may be due too.
        self._unpacker = frames.Unpacker()
        self._complaints: dict[int, str] = {}
        self._nonce = transport.nonce()
        self._has_linked = False
        self._incarnation = 0  # The last that was issued.
        self._timer: Timer | None = None
        self._ticked_at = host.monotonic()
        self._ticked_s = 0.0
        self._dialled_s = 0.0
        self._greeted_s = 0.0  # When it last said hello.
        self._leader_listens = False
        self._listened_s = 0.0  # When that was last so.
        for peer in self._peers.values():
            peer.since = host.now()
        transport.open(self)
        if self._leads:
            epoch = (host.saved("epoch", int) or 0) + 1
            host.save("epoch", epoch)
            host.after_commit(host.run, self._begin, epoch)
            host.expose(Status(host, self._peers))
        else:
            host.defer(self._tick)

    def _begin(self, epoch: int) -> None:
        """No incarnation is issued until it is sure that the next leader will begin above it."""
        self._incarnation = epoch << EPOCH_SHIFT
        self._tick()

    def configure(self, config: Config) -> None:
        if self._leads and config.bootstrap not in self._bootstraps:
            raise Error("[bootstrap] cannot change while the instance runs: restart every broker")
        if config.tbon.lost_timeout != self._timeout_s:
            self._timeout_s = float(config.tbon.lost_timeout)
            for peer in self._peers.values():  # They have been beating at the old pace.
                peer.heard_s, peer.beat_due_s = self._clock_s(), 0.0
            if self._timer is not None:
                self._timer.cancel()
                self._timer = self.host.call_later(0, self._tick)

    def close(self) -> None:
        while self._due:
            if session := self._due.popleft().session:
                self._send_ready(session)
        for peer in self._peers.values():
            self._end(peer, "the overlay is closing")
        self._transport.close()

    # What modules send and ask

    @handles
    def outbound(self, message: Outbound) -> None:
        peer = self._peers.get(message.rank)
        if peer is not None and peer.session is not None and peer.session.is_open:
            self._queue(peer.session, message.message)

    @handles
    def multicast(self, message: Multicast) -> None:
        begun = []
        for rank in message.ranks:
            peer = self._peers.get(rank)
            if peer is not None and (session := peer.session) is not None and session.is_open:
                if message.can_wait and peer.beat_s and not session.outbox:
                    session.ready.append(message.message)
                elif self._has_room_for_more(session):
                    if not session.outbox:
                        begun.append(session)
                    session.outbox.append(message.message)
        if begun:
            self.host.after_commit(self._flush, *begun)

    @handles
    def forward(self, query: Forward) -> bool:
        return not self._leads and self.forward_to(ForwardTo(0, query.call, query.topic, query.body))

    @handles
    def forward_to(self, query: ForwardTo) -> bool:
        peer = self._peers[query.rank if self._leads else 0]
        if peer.relay is None:
            query.call.deliver(unreachable(self.host, peer.rank))
        else:
            peer.relay.ask(query.call, query.topic, query.body)
        return True

    @handles
    def linked(self, query: Linked) -> list[int]:
        return [rank for rank, peer in self._peers.items() if peer.session and peer.session.is_announced]

    @handles
    def lost(self, query: Lost) -> list[int]:
        return [rank for rank, peer in self._peers.items() if peer.is_lost]

    @handles
    def module_loaded(self, message: ModuleLoaded) -> None:
        self._unpacker = frames.Unpacker()

    # Sending

    def _has_room_for_more(self, session: Session) -> bool:
        """If not, the session is over."""
        if len(session.outbox) + len(session.ready) < MOST_WAITING:
            return True
        self._end(self._peers[session.rank], "too much is waiting to be sent")
        return False

    def _queue(self, session: Session, message: Remote) -> None:
        if not self._has_room_for_more(session):
            return
        if isinstance(message, RELAYED) and self.host.journal_trouble:
            session.ready.append(message)  # A reply has already waited for any commit that it needs.
            self._send_ready(session)
        else:
            if not session.outbox:
                self.host.after_commit(self._flush, session)
            session.outbox.append(message)

    def _flush(self, *sessions: Session) -> None:
        for session in sessions:
            session.ready.extend(session.outbox)
            session.outbox.clear()
            self._due.append(self._peers[session.rank])
        self._attend_to_due()

    def _attend_to_due(self) -> None:
        """A few in a turn (invariant I8). Not in the broker's slices, which stop while the disk fails."""
        while self._due and self._left:
            self._left -= 1
            if not self._left:
                self.host.call_later(0, self._attend_to_more)
            self._attend(self._due.popleft())
        self._packed = None

    def _attend_to_more(self) -> None:
        self._left = PEERS_PER_TURN
        self._attend_to_due()

    def _attend(self, peer: Peer) -> None:
        if self._is_silent(peer):
            self._lose(peer)
        elif peer.session is not None and peer.beat_due_s < self._ticked_s:
            self._beat(peer, peer.session)
        elif peer.session is not None:
            self._send_ready(peer.session)

    def _send_ready(self, session: Session) -> None:
        if items := self._take_ready(session):
            self._transmit(session, items)

    def _take_ready(self, session: Session) -> list[frames.Item]:
        items = []
        while session.ready and session.has_room:
            message = session.ready.popleft()
            try:
                if self._packed is None or self._packed[0] is not message:
                    self._packed = message, frames.pack(message)
            except (TypeError, ValueError, OverflowError) as error:
                self._refuse(session, message, error)
            else:
                items.append(self._packed[1])
                session.charge(items[-1])
        return items

    def _refuse(self, session: Session, message: Remote, error: Exception) -> None:
        """Ending the session would only have the message sent again in the next, for ever."""
        cause = printable(f"a {type(message).__name__} for rank {session.rank} cannot be encoded: {error}")
        self.host.log("err", cause)
        if isinstance(message, Answer):
            session.ready.appendleft(Answer(message.serial, b"null", cause, False, b""))
        elif isinstance(message, Ask) and (relay := self._peers[session.rank].relay):
            relay.take(Answer(message.serial, b"null", cause, False, b""))
        else:
            self.host.send(Undeliverable(session.rank, message, cause))

    def _transmit(self, session: Session, items: list[frames.Item], beat_s: float | None = None) -> None:
        peer = self._peers[session.rank]
        if peer.session is session and not self._send(peer.rank, session.frame(items, beat_s)):
            self._end(peer, "the connection is broken")

    def _send(self, rank: int, frame: Frame) -> bool:
        return self._transport.send(rank, frames.encode(frame))

    # Receiving

    def receive(self, rank: int, frame: bytes) -> None:
        try:
            decoded = frames.decode(frame)
        except msgspec.DecodeError as error:
            self._complain(rank, f"rank {rank} sent a frame that cannot be read: {error}")
            return
        peer = self._peers.get(rank)
        match decoded:
            case Data() if peer is not None:
                self._take_data(peer, decoded)
            case Data(incarnation):
                self._send(rank, Reset(incarnation))
            case Hello() if self._incarnation:
                self._take_hello(rank, decoded)
            case Offer(self._nonce, incarnation, beat_s) if peer is not None and peer.session is None:
                peer.beat_s = beat_s
                self._transmit(self._start(peer, incarnation), [])
            case Reset(incarnation) if peer and peer.session and peer.session.incarnation == incarnation:
                self._end(peer, "the other end has left the session")
            case Refusal(self._nonce):
                self._take_refusal(decoded)

    def connection_changed(self, rank: int) -> None:
        peer = self._peers.get(rank)
        if peer is not None and peer.session is not None:
            self._end(peer, "the connection is broken")
        else:
            self._say_hello()

    def leader_listens(self, listens: bool) -> None:
        self._leader_listens = listens

    def handshakes_pending(self, count: int) -> None:
        if count < pace.MANY_HANDSHAKES:
            self._behind_until_s = 0.0
        elif self._slow_beat_s and not self._behind_until_s:
            self._behind_until_s = self._ticked_s + pace.LONGEST_QUEUE_S

    def _take_hello(self, rank: int, hello: Hello) -> None:
        if refusal := self._objection(rank, hello):
            self._complain(rank, f"refused a broker on {quoted(hello.host)}: {refusal.cause}")
            self._send(rank, refusal)
            return
        peer = self._peers[rank]
        if peer.offer is None or peer.offer.nonce != hello.nonce:
            self._incarnation += 1
            peer.offer = Offer(hello.nonce, self._incarnation, self._slow_beat_s * hello.answers_beats)
        self._send(rank, peer.offer)

    def _objection(self, rank: int, hello: Hello) -> Refusal | None:
        place, refuse = self.host.place, partial(Refusal, hello.nonce)
        if hello.protocol != frames.PROTOCOL:
            return refuse(f"it speaks protocol {hello.protocol}, and the leader {frames.PROTOCOL}", False)
        if rank not in self._peers:
            return refuse(f"it claims rank {rank}, and the instance has {place.size} nodes", True)
        if hello.host != place.hosts[rank]:
            return refuse(f"it claims rank {rank}, which is {place.hosts[rank]}: the host lists differ", True)
        if hello.owner != place.owner:
            return refuse(f"it runs as user {hello.owner}, and the leader as user {place.owner}", False)
        return None

    def _take_refusal(self, refusal: Refusal) -> None:
        """A newcomer keeps trying, since the leader may be about to restart with a longer list."""
        self._complain(0, f"the leader refuses this broker: {refusal.cause}")
        if refusal.is_outsider and self._has_linked:
            self.host.log("warning", "this node has been dropped from the instance: ending its jobs")
            self.host.send(Dismiss(keep_jobs=False))

    def _take_data(self, peer: Peer, frame: Data) -> None:
        if peer.offer is not None and frame.incarnation == peer.offer.incarnation:
            peer.beat_s, peer.offer = peer.offer.beat_s, None
            self._end(peer, "it has begun a new session")
            self._start(peer, frame.incarnation)
        session, relay = peer.session, peer.relay
        if session is None or relay is None or frame.incarnation != session.incarnation:
            self._send(peer.rank, Reset(frame.incarnation))
            return
        peer.heard_s = self._clock_s()
        items = session.take(frame)
        if items is None:
            self._end(peer, f"frame {session.received + 1} is missing")
            return
        for item in items:
            if peer.session is session:  # Serving a request can end it.
                self._deliver(item, relay)
        if session.ready:
            self._send_ready(session)
        if frame.beat_s is not None and not self._leads:
            peer.beat_s = frame.beat_s
            self._transmit(session, [])
        elif session.owes_acknowledgement:
            self._transmit(session, [])

    def _deliver(self, item: frames.Item, relay: Relay) -> None:
        try:
            message = self._unpacker.unpack(item)
        except (msgspec.DecodeError, TypeError) as error:
            self.host.log("err", f"dropped a {item[0]} that cannot be decoded: {error}")
            return
        if isinstance(message, RELAYED):
            relay.take(message)
        elif message is not None:
            self.host.send(message)

    def _complain(self, rank: int, text: str) -> None:
        """A peer that is refused keeps trying, and must not fill the log."""
        if self._complaints.get(rank) != text:
            self._complaints[rank] = text
            self.host.log("err", text)

    # Sessions

    def _say_hello(self) -> None:
        if not self._leads and self.host.open:
            place, self._greeted_s = self.host.place, self._clock_s()
            self._send(0, Hello(frames.PROTOCOL, place.hosts[place.rank], self._nonce, place.owner, True))

    def _start(self, peer: Peer, incarnation: int) -> Session:
        session = peer.session = Session(peer.rank, incarnation)
        peer.relay = Relay(self.host, peer.rank, partial(self._queue, session))
        peer.heard_s, peer.is_lost, peer.since, peer.cause = self._clock_s(), False, self.host.now(), ""
        # Slow beats are spread over their period, by rank.
        peer.beat_due_s = peer.heard_s + max(peer.beat_s - self._beat_s, 0) * peer.rank / self.host.place.size
        self._has_linked = True
        if self._unjoined.pop(peer.rank, None):
            self._some_joined = True
        self._complaints.pop(peer.rank, None)
        self.host.log("info", f"linked to {self._name(peer)}")
        self.host.send(Announcing(session))
        self.host.send(LinkUp(peer.rank))
        return session

    @handles
    def announcing(self, message: Announcing) -> None:
        message.session.is_announced = True
        self.host.send(Announced(message.session))

    @handles
    def announced(self, message: Announced) -> None:
        message.session.is_open = True

    def _end(self, peer: Peer, cause: str) -> None:
        session, relay = peer.session, peer.relay
        if session is None or relay is None:
            return
        peer.session = peer.relay = None
        peer.since, peer.cause = self.host.now(), cause
        session.outbox.clear()
        session.ready.clear()
        self.host.log("info", f"the link to {self._name(peer)} is down: {cause}")
        self.host.send(LinkDown(peer.rank))
        self._send(peer.rank, Reset(session.incarnation))
        relay.close()
        self._nonce = self._transport.nonce()
        self._say_hello()

    def _name(self, peer: Peer) -> str:
        return f"{self.host.place.hosts[peer.rank]} (rank {peer.rank})"

    # Silence

    @property
    def _beat_s(self) -> float:
        return pace.usual_beat_s(self._timeout_s)

    @property
    def _slow_beat_s(self) -> float:
        return pace.slow_beat_s(self._timeout_s, self.host.place.size - 1)

    @property
    def _patience_s(self) -> float:
        """How long a follower waits for a word from the leader before it dials again."""
        return max(REDIAL_BEATS * self._beat_s, LEAST_REDIAL_S)

    def _clock_s(self) -> float:
        """How long this broker has been listening. Time that it spent stopped is nobody else's silence."""
        return self._ticked_s + min(self.host.monotonic() - self._ticked_at, 2 * self._beat_s)

    def _tick(self) -> None:
        was_deaf = self.host.monotonic() - self._ticked_at >= self._patience_s
        self._ticked_s, self._ticked_at = self._clock_s(), self.host.monotonic()
        self._timer = self.host.call_later(self._beat_s, self._tick)
        # Followers have hung up meanwhile and need time to come back, or their frames wait behind handshakes.
        if self._leads and (was_deaf or self._ticked_s < self._behind_until_s):
            for peer in self._peers.values():
                peer.heard_s = self._ticked_s
        if self._some_joined and self._slow_beat_s:
            for peer in self._unjoined.values():  # They may be waiting their turn for a handshake.
                peer.heard_s = self._ticked_s
        self._some_joined = False
        if self._leader_listens and self._has_linked:  # So it is only busy.
            self._listened_s = self._ticked_s
        if not self._leads:
            self._redial_if_silent(self._peers[0])
        now_s = self._ticked_s
        self._due.extend(
            peer
            for peer in self._peers.values()
            if (peer.session is not None and peer.beat_due_s < now_s) or self._is_silent(peer)
        )
        self._attend_to_due()
        if self._leads or self._peers[0].session is not None:
            return
        if not self._is_queued or now_s - self._greeted_s >= self._peers[0].beat_s:
            self._say_hello()

    @property
    def _is_queued(self) -> bool:
        """Whether this is one of thousands that the leader's machine holds a connection from.

        Then a silent leader is busy with the others, and to hang up would only add to its work.
        The transport notices if the connection is dead.
        """
        return self._leader_listens and bool(self._peers[0].beat_s)

    def _is_silent(self, peer: Peer) -> bool:
        """For too long, and is yet to be called lost."""
        until_s = self._ticked_s - self._timeout_s
        return peer.heard_s + peer.beat_s <= until_s and self._listened_s <= until_s and not peer.is_lost

    def _beat(self, peer: Peer, session: Session) -> None:
        was_slow, told_s = peer.beat_s, None
        if self._leads and was_slow:  # The timeout may have changed.
            peer.beat_s = told_s = self._slow_beat_s
        # It goes at the first tick after it is due.
        peer.beat_due_s = self._ticked_s + max(peer.beat_s - self._beat_s, 0)
        # A follower that misses a beat speaks up, so that a leader which has left the session says so.
        if self._leads or not was_slow or self._ticked_s - peer.heard_s >= self._patience_s + was_slow:
            self._transmit(session, self._take_ready(session), told_s)
        else:  # It only answers the leader's.
            self._send_ready(session)

    def _redial_if_silent(self, leader: Peer) -> None:
        """After a cut, TCP itself may wait minutes before it tries again."""
        patience_s = pace.LONGEST_QUEUE_S if self._is_queued else self._patience_s + leader.beat_s
        if self._ticked_s - max(leader.heard_s, self._dialled_s) >= patience_s:
            self._dialled_s = self._ticked_s
            self._end(leader, f"it has been silent for {patience_s:g}s")
            self._transport.redial()

    def _lose(self, peer: Peer) -> None:
        cause = f"it was silent for {self._timeout_s:g}s"
        self._end(peer, cause)
        peer.is_lost, peer.since, peer.cause = True, self.host.now(), cause
        self.host.log("warning", f"{self._name(peer)} is lost: {cause}")
        self.host.send(NodeLost(peer.rank))


class Status:
    """On the leader, which alone sees every link."""

    def __init__(self, host: Host, peers: dict[int, Peer]) -> None:
        self._host = host
        self._peers = peers

    @serves("overlay.status", guests=True, reads=True)
    def status(self, call: Call, request: Request) -> None:
        call.reply(
            [
                {
                    "rank": rank,
                    "host": self._host.place.hosts[rank],
                    "state": "full" if peer.session else "lost" if peer.is_lost else "offline",
                    "for_s": self._host.now() - peer.since,
                    "cause": peer.cause,
                }
                for rank, peer in self._peers.items()
            ]
        )
