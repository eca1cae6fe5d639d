"""One broker's overlay, with scripted peers: what passes within a session, on either end."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from random import Random
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from fluxlite.broker.call import Call, Reply
from fluxlite.broker.forwarding import ForwardTo
from fluxlite.broker.module import Module, Request, handles, serves
from fluxlite.broker.module_context import Host
from fluxlite.broker.overlay import frames
from fluxlite.broker.overlay.boot import Membership
from fluxlite.broker.overlay.frames import Data, Frame, Reset
from fluxlite.broker.overlay.module import Overlay
from fluxlite.broker.overlay.relay import Abandon, Answer, Ask
from fluxlite.broker.overlay.transport import Receiver
from fluxlite.broker.virtual import OWNER
from fluxlite.config import Config
from fluxlite.config.overlay import Bootstrap, Tbon
from fluxlite.config.table import Seconds
from fluxlite.errors import Error
from fluxlite.messages import Message, Remote
from fluxlite.messages.broker import (
    LinkDown,
    Linked,
    LinkUp,
    Lost,
    Multicast,
    NodeLost,
    Outbound,
    Undeliverable,
)
from fluxlite.messages.instance import Dismiss
from fluxlite.sim.trials.nodes import link_model
from fluxlite.sim.trials.nodes.link_model import HOSTS, Effects, Letter, Link, OverlayModel, Session
from fluxlite.sim.trials.trial import Note, Trial, WatchedBroker, expect, move

PEERS_PER_TURN = 2
STRANGER = 9  # A rank that the instance lacks.
UNENCODABLE = 1 << 70
BOOTSTRAP = Bootstrap("/etc/fluxlite/curve.cert")


class Port:
    """The transport."""

    receiver: Receiver

    def __init__(self, model: OverlayModel) -> None:
        self.effects: Effects = defaultdict(list)
        self._model = model
        self._nonce = 0

    def open(self, receiver: Receiver) -> None:
        self.receiver = receiver

    def send(self, rank: int, frame: bytes) -> bool:
        self.effects[rank].append(frames.decode(frame))
        return not self._model.sends_fail

    def redial(self) -> None:
        self.effects["transport"].append("redial")

    def nonce(self) -> int:
        self._nonce += 1
        return self._nonce

    def close(self) -> None:
        self.effects["transport"].append("closed")


class Desk(Module):
    """The broker's other modules."""

    def __init__(self, host: Host, effects: Effects) -> None:
        super().__init__(host)
        self.calls: list[Call] = []
        self._effects = effects

    @handles
    def link_up(self, message: LinkUp) -> None:
        self.host.send_to(message.rank, Letter("snapshot"))

    @serves("desk.ask", guests=True, reads=True)
    def ask(self, call: Call, request: Request) -> None:
        self.calls.append(call)
        self._effects["served"].append((call.userid, call.is_owner, call.payload))
        call.on_abandon = lambda: self._effects["served"].append("abandoned")


class LinkTrial(Trial):
    rank: ClassVar[int]

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        for name in (
            "session.ACKNOWLEDGE_BYTES",
            "session.WINDOW_BYTES",
            "module.MOST_WAITING",
            "pace.LONGEST_QUEUE_S",
        ):
            self.shrink(f"broker.overlay.{name}", getattr(link_model, name.partition(".")[2]))
        self.shrink("broker.overlay.module.PEERS_PER_TURN", PEERS_PER_TURN)
        if is_large := self.chance(0.6):
            self.shrink("broker.overlay.pace.MOST_BEATS_PER_S", 1)
        config = Config(tbon=Tbon(Seconds(8)))
        self.broker = WatchedBroker(self._posted, note, config=config, hosts=HOSTS, rank=self.rank)
        self.model = OverlayModel(self.rank, self.broker.clock.now, 8, is_large)
        self.port = Port(self.model)
        self.desk = Desk(self.broker.own, self.port.effects)
        self.broker.own.expose(self.desk)
        self._serial = 0
        self.load()
        self._settle()

    def load(self) -> None:
        self.broker.load("overlay", lambda host: Overlay(host, Membership(self.rank, list(HOSTS)), self.port))
        self.model.load()

    def join(self, link: Link) -> None:
        """Take the next step of a handshake."""
        raise NotImplementedError

    def _posted(self, message: Message) -> None:
        if isinstance(message, LinkUp | LinkDown | NodeLost | Letter | Undeliverable | Dismiss):
            self.port.effects["modules"].append(message)

    def play(self) -> None:
        self.act()
        self._settle()
        self.model.sends_fail = False
        links = self.model.links.values()
        due = [link.rank for link in links if link.session], [link.rank for link in links if link.is_lost]
        expect(
            "shown", "who is linked, and who lost", (self.broker.ask(Linked()), self.broker.ask(Lost())), due
        )

    def _settle(self) -> None:
        self.model.commit()
        self.broker.advance(0)
        self.compare()

    def compare(self) -> None:
        effects, log = self.port.effects, self.broker.log.records
        for record in log:
            if record.level == "err":
                effects["errors"].append(1)
        if self.note:
            self.note(repr(dict(effects)))
        expect("I3", "the overlay's effects", dict(effects), dict(self.model.due))
        for each in effects, self.model.due, log:
            each.clear()

    def link(self) -> Link:
        return self.random.choice(list(self.model.links.values()))

    def linked(self) -> tuple[Link, Session]:
        link = self.link()
        while link.session is None:
            self.join(link)
            self._settle()
        return link, link.session

    def receive(self, rank: int, frame: Frame) -> None:
        if self.note:
            self.note(f"from rank {rank}: {frame}")
        self.port.receiver.receive(rank, frames.encode(frame))

    def hear(
        self, link: Link, session: Session, items: list[frames.Item], told_s: float | None = None
    ) -> None:
        """The next frame of a session arrives. It acknowledges all that was sent, or nothing new."""
        model, acknowledged = self.model, session.given_bytes if self.chance(0.5) else 0
        session.received += bool(items)
        self.receive(link.rank, Data(session.incarnation, session.received, acknowledged, items, told_s))
        link.heard_s = model.now_s
        session.taken_bytes += sum(len(encoded) for _, encoded in items)
        session.delivered_bytes = max(session.delivered_bytes, acknowledged)
        model.send(link)
        if told_s is not None and self.rank:
            link.slow_s = told_s
            model.frame(link, [])
        elif session.taken_bytes - session.acknowledged_bytes >= link_model.ACKNOWLEDGE_BYTES:
            model.frame(link, [])

    def _letter(self) -> Letter:
        return Letter(self.random.choice("abc") * self.random.choice([2, 10, 22]))

    # Messages

    @move(5)
    def modules_send(self) -> None:
        model, link = self.model, self.link() if self.chance(0.2) else self.linked()[0]
        model.sends_fail = self.chance(0.05)
        self.broker.post(Outbound(STRANGER, Letter("")))
        for _ in range(self.random.choice([1, 1, 2, 3])):
            letter = Letter(UNENCODABLE) if self.chance(0.05) else self._letter()
            if self.chance(0.6):
                self.broker.post(Outbound(link.rank, letter))
            else:
                self.broker.post(Multicast([STRANGER, link.rank], letter, can_wait := self.chance(0.5)))
                if can_wait and link.slow_s and link.session and not link.session.uncommitted:
                    link.session.waiting.append(letter)
                    continue
            model.queue(link, letter)

    @move(4)
    def peer_sends(self) -> None:
        (link, session), letters = self.linked(), [self._letter() for _ in range(self.random.choice([1, 2]))]
        items = list(map(frames.pack, letters))
        if self.chance(0.2):
            items[:0] = ("sim.Letter", msgspec.Raw(b"\x01")), ("sim.Unknown", msgspec.Raw(b"\x01"))
            self.model.due["errors"].append(1)
        self.model.due["modules"] += letters
        self.hear(link, session, items)
        if self.chance(0.3):
            self.receive(link.rank, Data(session.incarnation, session.received, 0, items))

    @move(2)
    def stray_frames(self) -> None:
        link = self.link()
        old = link.session.incarnation - 100 if link.session else 1
        for rank in link.rank, STRANGER:
            self.receive(rank, Data(old, 1, 0, [frames.pack(Letter("old"))]))
            self.receive(rank, Reset(old))
            self.model.due[rank].append(Reset(old))
        self.port.receiver.receive(link.rank, b"\xc1")
        self.model.complain(link.rank, "unreadable")

    @move(1.5)
    def session_breaks(self) -> None:
        link, way = self.link(), self.random.randrange(4)
        if not (session := link.session):
            self.port.receiver.connection_changed(self.random.choice([link.rank, STRANGER]))
            self.model.say_hello()
        elif way == 0:
            self.port.receiver.connection_changed(link.rank)
            self.model.end(link, "the connection is broken")
        elif way == 1:
            self.receive(link.rank, Reset(session.incarnation))
            self.model.end(link, "the other end has left the session")
        else:
            items = [frames.pack(Letter("early"))] * (way == 2)
            self.receive(link.rank, Data(session.incarnation, session.received + 1 + len(items), 0, items))
            link.heard_s = self.model.now_s
            self.model.end(link, f"frame {session.received + 1} is missing")

    # Clients' requests

    def client(self, userid: int = OWNER) -> Call:
        return Call(userid, False, b"in", lambda reply: self.port.effects["clients"].append(reply))

    def _ask(self, link: Link, userid: int) -> Ask:
        """A follower's requests go to the leader, whichever rank they are for."""
        call = self.client(userid)
        if self.rank and self.chance(0.5):
            self.broker.serve(call, "far", b"{}")
        else:
            expect(
                "shown",
                "it is forwarded",
                self.broker.ask(ForwardTo(link.rank or 3, call, "far", b"{}")),
                True,
            )
        if not (session := link.session):
            self.model.unreachable(link)
            return Ask(0, userid, "far", b"{}", b"in")
        session.serial += 1
        session.asked[session.serial] = call
        return Ask(session.serial, userid, "far", b"{}", b"in")

    @move(2.5)
    def client_asks(self) -> None:
        link = self.link() if self.chance(0.3) else self.linked()[0]
        self.model.queue(link, self._ask(link, UNENCODABLE if self.chance(0.15) else 7))
        self.compare()  # Nothing leaves before the commit.
        if self.chance(0.2) and link.session:
            self._settle()
            if link.session.asked:
                serial, call = link.session.asked.popitem()
                call.abandon()
                self.model.queue(link, Abandon(serial))

    @move(2)
    def peer_answers(self) -> None:
        (link, session), result = self.linked(), self.random.choice([b"null", b"[1]"])
        serial = min(session.asked, default=session.serial)
        if session.asked.pop(serial, None):
            self.model.due["clients"].append(
                Reply(msgspec.Raw(result) if result == b"[1]" else None, "e", True, b"o")
            )
        self.hear(link, session, [frames.pack(Answer(serial, result, "e", True, b"o"))])

    @move(3)
    def peer_asks(self) -> None:
        (link, session), userid = self.linked(), self.random.choice([OWNER, 7])
        self._serial += 1
        self.model.due["served"].append((userid, userid == OWNER, b"in"))
        self.hear(link, session, [frames.pack(Ask(self._serial, userid, "desk.ask", b"{}", b"in"))])
        self._settle()
        session.serving[self._serial] = self.desk.calls.pop()
        if self.chance(0.25):
            return
        serial, call = session.serving.popitem()
        if self.chance(0.25):
            self.model.due["served"].append("abandoned")
            self.hear(link, session, [frames.pack(Abandon(serial))] * 2)
            call.reply()
            return
        reply, answer = self.random.choice(self._replies(serial))
        call.answer(reply)
        self.model.queue(link, answer)

    def _replies(self, serial: int) -> list[tuple[Reply, Remote]]:
        unfit = "the reply cannot be encoded: Encoding objects of type object is unsupported"
        payload: Any = UNENCODABLE
        return [
            (Reply([1], payload=b"o"), Answer(serial, b"[1]", None, False, b"o")),
            (Reply(error="\udc80", again=True), Answer(serial, b"null", "\\udc80", True, b"")),
            (Reply(object()), Answer(serial, b"null", unfit, False, b"")),
            (Reply(payload=payload), Answer(serial, b"null", None, False, payload)),
        ]

    @move(0.7)
    def journal_fails(self) -> None:
        """Messages wait for the commit, but clients' requests get through."""
        (link, session), letter = self.linked(), self._letter()
        if len(session.waiting) < link_model.MOST_WAITING - 1:
            self.broker.journal.trouble = "the disk is full"
            self.broker.post(Outbound(link.rank, letter))
            self.broker.step()
            self.model.queue(link, letter)
            session.waiting.append(self._ask(link, 7))
            self.model.send(link)
            self.compare()
            self.broker.journal.trouble = None

    # Time

    def beat(self, link: Link, session: Session) -> None:
        self.hear(link, session, [])

    @move(3)
    def time_passes(self) -> None:
        """Some peers go on beating. A broker that is stopped counts that as two beats of silence."""
        model, runtime = self.model, self.broker.runtime
        beating = [link for link in model.links.values() if self.chance(0.3)]
        for _ in range(self.random.choice([1, 2, 5, 13])):
            beats = self.random.choice([3, 4]) if self.chance(0.05) else 1
            runtime.clock += model.ticked_s + beats * model.beat_s - model.now_s
            model.now_s = model.ticked_s + min(beats, 2) * model.beat_s
            model.tick(was_deaf=beats >= 4)
            self._settle()
            if self.chance(0.3):
                runtime.clock += 0.5
                model.now_s += 0.5
            for link in beating:
                if link.session and self.chance(0.4):
                    self.beat(link, link.session)

    @move(0.7)
    def configure(self) -> None:
        """With a new timeout, silence counts from now. Only the leader minds a new [bootstrap]."""
        model, old = self.model, self.broker.config
        with suppress(Error):
            self.broker.configure(replace(old, bootstrap=BOOTSTRAP))
        expect("lasting", "a new [bootstrap] is taken", self.broker.config is not old, bool(self.rank))
        timeout_s = Seconds(self.random.choice([8, 16]))
        self.broker.configure(replace(old, tbon=Tbon(timeout_s)))
        if timeout_s != model.timeout_s:
            model.timeout_s = timeout_s
            for link in model.links.values():
                link.heard_s, link.beat_due_s = model.now_s, 0.0
            model.tick()

    @move(0.5)
    def reload(self) -> None:
        """What was committed goes out first, though a turn has time for only a few peers."""
        letter = self._letter()
        self.broker.post(Multicast(list(self.model.links), letter))
        while self.broker.step():
            pass
        self.broker.commit()
        served = [rank for rank, sent in self.port.effects.items() if isinstance(sent[-1], Data)]
        expect("I8", "too many peers are served in one turn", len(served) > PEERS_PER_TURN, False)
        for link in self.model.links.values():
            self.model.queue(link, letter)
        self.model.commit()
        self.broker.remove("overlay")
        for link in self.model.links.values():
            self.model.end(link, "", closing=True)
        self.model.due["transport"].append("closed")
        self.load()
