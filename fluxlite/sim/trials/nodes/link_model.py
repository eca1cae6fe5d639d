"""What one broker's overlay owes its peers, its modules and its clients, by docs/cluster.md and frames.py."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.overlay import frames
from fluxlite.broker.overlay.frames import Data, Hello, Offer, Reset
from fluxlite.broker.overlay.relay import Answer, Ask
from fluxlite.broker.virtual import OWNER
from fluxlite.messages import Remote
from fluxlite.messages.broker import LinkDown, LinkUp, NodeLost, Undeliverable

HOSTS = "n0", "n1", "n2", "n3"
ACKNOWLEDGE_BYTES, WINDOW_BYTES, MOST_WAITING = 24, 48, 4
LONGEST_QUEUE_S = 12

# By whom they reach: a peer's rank, "modules", "clients", "served", "errors" or "transport".
Effects = defaultdict[int | str, list[object]]


class Letter(Remote):
    overlay_name = "sim.Letter"

    text: object


@dataclass
class Session:
    incarnation: int
    uncommitted: list[Remote] = field(default_factory=list)
    waiting: list[Remote] = field(default_factory=list)
    sent: int = 0  # Frames with messages in them.
    received: int = 0
    given_bytes: int = 0
    delivered_bytes: int = 0
    taken_bytes: int = 0
    acknowledged_bytes: int = 0
    serial: int = 0
    asked: dict[int, Call] = field(default_factory=dict)
    serving: dict[int, Call] = field(default_factory=dict)


@dataclass
class Link:
    rank: int
    since: float
    slow_s: float  # How long the peer may keep silent at the slow pace, or 0.
    cause: str = "it has not joined"
    session: Session | None = None
    offer: Offer | None = None
    heard_s: float = 0.0
    beat_due_s: float = 0.0
    has_joined: bool = False
    is_lost: bool = False


class OverlayModel:
    """Times that end in `_s` are by how long this broker has been listening."""

    def __init__(self, rank: int, now: Callable[[], float], timeout_s: float, is_large: bool) -> None:
        self.rank = rank
        self.due: Effects = defaultdict(list)
        self.timeout_s = timeout_s
        self.sends_fail = False
        self.nonce = 0
        self.links: dict[int, Link] = {}
        self._now = now
        self._is_large = is_large

    def load(self) -> None:
        self.links = {
            rank: Link(rank, self._now(), self.slow_s) for rank in ([0] if self.rank else [1, 2, 3])
        }
        self.nonce += 1
        self.now_s = self.ticked_s = self._dialled_s = self._greeted_s = self._listened_s = 0.0
        self.leader_listens = self.some_are_joining = False
        self.behind_until_s = 0.0
        self._complaints: dict[int, object] = {}
        self.say_hello()

    @property
    def beat_s(self) -> float:
        return self.timeout_s / 8

    @property
    def slow_s(self) -> float:
        return min(5, self.timeout_s / 2) if self._is_large else 0

    def complain(self, rank: int, what: object) -> None:
        if self._complaints.get(rank) != what:
            self.due["errors"].append(1)
        self._complaints[rank] = what

    # Sessions

    def say_hello(self) -> None:
        if self.rank:
            self._greeted_s = self.now_s
            self.due[0].append(Hello(frames.PROTOCOL, HOSTS[self.rank], self.nonce, OWNER, True))

    def begin(self, link: Link, incarnation: int, slow_s: float) -> None:
        """The modules answer `LinkUp` with a snapshot. Slow beats are spread over their period, by rank."""
        link.session = Session(incarnation, [Letter("snapshot")])
        link.slow_s, link.heard_s, link.since, link.cause, link.is_lost = (
            slow_s,
            self.now_s,
            self._now(),
            "",
            False,
        )
        link.beat_due_s = self.now_s + max(slow_s - self.beat_s, 0) * link.rank / len(HOSTS)
        self.some_are_joining, link.has_joined = self.some_are_joining or not link.has_joined, True
        self._complaints.pop(link.rank, None)
        self.due["modules"].append(LinkUp(link.rank))

    def end(self, link: Link, cause: str, *, closing: bool = False) -> None:
        if session := link.session:
            link.session, link.since, link.cause = None, self._now(), cause
            self.due["modules"].append(LinkDown(link.rank))
            self.due[link.rank].append(Reset(session.incarnation))
            for _ in session.serving:
                self.due["served"].append("abandoned")
            for _ in session.asked:
                self.unreachable(link)
            self.nonce += 1
            if not closing:
                self.say_hello()

    def unreachable(self, link: Link) -> None:
        who = f"rank {link.rank}" if link.rank else "the leader"
        self.due["clients"].append(Reply(error=f"there is no link to {who} ({HOSTS[link.rank]})", again=True))

    # Sending

    def queue(self, link: Link, message: Remote) -> None:
        if session := link.session:
            if len(session.uncommitted + session.waiting) >= MOST_WAITING:
                self.end(link, "too much is waiting to be sent")
            else:
                session.uncommitted.append(message)

    def commit(self) -> None:
        for link in self.links.values():
            if (session := link.session) and session.uncommitted:
                session.waiting, session.uncommitted = session.waiting + session.uncommitted, []
                self.send(link)

    def send(self, link: Link, *, as_beat: bool = False, told_s: float | None = None) -> None:
        """As much as the window has room for."""
        items = []
        while (session := link.session) and session.waiting:
            if session.given_bytes - session.delivered_bytes >= WINDOW_BYTES:
                break
            message = session.waiting.pop(0)
            try:
                items.append(frames.pack(message))
                session.given_bytes += len(items[-1][1])
            except (TypeError, OverflowError) as error:
                self._cannot_encode(link, session, message, error)
        if items or as_beat:
            self.frame(link, items, told_s)

    def _cannot_encode(self, link: Link, session: Session, message: Remote, error: Exception) -> None:
        cause = f"a {type(message).__name__} for rank {link.rank} cannot be encoded: {error}"
        self.due["errors"].append(1)
        if isinstance(message, Answer):
            session.waiting.insert(0, Answer(message.serial, b"null", cause, False, b""))
        elif not isinstance(message, Ask):
            self.due["modules"].append(Undeliverable(link.rank, message, cause))
        elif session.asked.pop(message.serial, None):
            self.due["clients"].append(Reply(error=cause))

    def frame(self, link: Link, items: list[frames.Item], told_s: float | None = None) -> None:
        if session := link.session:
            session.sent += bool(items)
            session.acknowledged_bytes = session.taken_bytes
            self.due[link.rank].append(
                Data(session.incarnation, session.sent, session.taken_bytes, items, told_s)
            )
            if self.sends_fail:
                self.end(link, "the connection is broken")

    # Silence

    def tick(self, *, was_deaf: bool = False) -> None:
        now_s = self.ticked_s = self.now_s
        for link in self.links.values():
            if ((was_deaf or now_s < self.behind_until_s) and not self.rank) or (
                self.some_are_joining and self.slow_s and not link.has_joined
            ):
                link.heard_s = now_s
        self.some_are_joining = False
        if leader := self.links.get(0):
            self._watch_leader(leader)
        for link in self.links.values():
            if (
                not link.is_lost
                and now_s >= max(link.heard_s + link.slow_s, self._listened_s) + self.timeout_s
            ):
                cause = f"it was silent for {self.timeout_s:g}s"
                self.end(link, cause)
                link.is_lost, link.since, link.cause = True, self._now(), cause
                self.due["modules"].append(NodeLost(link.rank))
            elif link.session and link.beat_due_s < now_s:
                self._beat(link)
        if leader and not leader.session and now_s >= self._greeted_s + leader.slow_s * self.leader_listens:
            self.say_hello()

    def _watch_leader(self, leader: Link) -> None:
        """A leader whose machine holds the connection is only busy, and at the slow pace is waited for."""
        if self.leader_listens and leader.has_joined:
            self._listened_s = self.now_s
        patience_s = (
            LONGEST_QUEUE_S if self.leader_listens and leader.slow_s else 4 * self.beat_s + leader.slow_s
        )
        if self.now_s >= max(leader.heard_s, self._dialled_s) + patience_s:
            self._dialled_s = self.now_s
            self.end(leader, "")
            self.due["transport"].append("redial")

    def _beat(self, link: Link) -> None:
        """At the slow pace a follower only answers, until it has missed a beat."""
        if self.rank:
            has_missed = self.now_s >= link.heard_s + link.slow_s + 4 * self.beat_s
            self.send(link, as_beat=has_missed or not link.slow_s)
        else:
            link.slow_s = link.slow_s and self.slow_s
            self.send(link, as_beat=True, told_s=link.slow_s or None)
        link.beat_due_s = self.now_s + max(link.slow_s - self.beat_s, 0)
