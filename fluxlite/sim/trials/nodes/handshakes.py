"""How a session of the overlay begins, on the leader and on a follower."""

from msgspec.structs import replace

from fluxlite.broker.call import Reply
from fluxlite.broker.overlay.frames import PROTOCOL, Data, Hello, Offer, Refusal
from fluxlite.broker.virtual import OWNER
from fluxlite.messages.broker import Linked, Multicast, Outbound
from fluxlite.messages.instance import Dismiss
from fluxlite.sim.trials.nodes.link_model import HOSTS, LONGEST_QUEUE_S, Letter, Link, Session
from fluxlite.sim.trials.nodes.links import STRANGER, LinkTrial
from fluxlite.sim.trials.trial import expect, move


def send_too_early(trial: LinkTrial, link: Link) -> None:
    """A new session does not carry what modules sent before they knew of it."""
    trial.broker.post(Outbound(link.rank, Letter("early")))
    trial.broker.post(Multicast([link.rank], Letter("early")))


class LeaderLinks(LinkTrial):
    moves, per_seed = 90, 1
    rank = 0
    _last_incarnation = 0

    def load(self) -> None:
        """It offers no session until it is sure that the next leader's numbers will be higher."""
        super().load()
        self.receive(1, Hello(PROTOCOL, HOSTS[1], 1, OWNER))

    def join(self, link: Link) -> None:
        if link.offer is None or self.chance(0.3):
            self._greet(link)
            return
        offer, link.offer = link.offer, None
        send_too_early(self, link)
        self.model.end(link, "it has begun a new session")
        self.model.begin(link, offer.incarnation, offer.beat_s)
        self.receive(link.rank, Data(offer.incarnation, 0, 0, []))
        expect(
            "I3", "it is linked before its `LinkUp`", link.rank in (self.broker.ask(Linked()) or ()), False
        )

    def _greet(self, link: Link) -> None:
        """A `Hello` ends nothing, and a copy of one gets the same offer."""
        hello = Hello(PROTOCOL, HOSTS[link.rank], self.random.randrange(2), OWNER, self.chance(0.8))
        self.receive(link.rank, hello)
        if link.offer is None or link.offer.nonce != hello.nonce:
            offered = getattr(next(iter(self.port.effects[link.rank]), None), "incarnation", 0)
            self._last_incarnation = max(offered, self._last_incarnation + 1)
            link.offer = Offer(hello.nonce, self._last_incarnation, self.model.slow_s * hello.answers_beats)
        self.model.due[link.rank].append(link.offer)

    @move(2)
    def follower_joins(self) -> None:
        self.join(self.link())

    @move(1)
    def handshakes_come_and_go(self) -> None:
        """Many that are under way excuse everybody's silence, but not for ever."""
        model, count = self.model, self.random.choice([0, 127, 128, 129])
        self.port.receiver.handshakes_pending(count)
        if count < 128:
            model.behind_until_s = 0.0
        elif model.slow_s and not model.behind_until_s:
            model.behind_until_s = model.ticked_s + LONGEST_QUEUE_S

    @move(1.5)
    def misfit_greets(self) -> None:
        hello = Hello(PROTOCOL, HOSTS[1], 5, OWNER)
        rank, hello, cause, is_outsider = self.random.choice(
            [
                (1, replace(hello, protocol=0), f"it speaks protocol 0, and the leader {PROTOCOL}", False),
                (STRANGER, hello, f"it claims rank {STRANGER}, and the instance has 4 nodes", True),
                (2, hello, "it claims rank 2, which is n2: the host lists differ", True),
                (1, replace(hello, owner=7), f"it runs as user 7, and the leader as user {OWNER}", False),
            ]
        )
        self.receive(rank, hello)
        self.model.due[rank].append(Refusal(5, cause, is_outsider))
        self.model.complain(rank, cause)

    @move(1.5)
    def ask_status(self) -> None:
        due = [
            {
                "rank": link.rank,
                "host": HOSTS[link.rank],
                "state": "full" if link.session else "lost" if link.is_lost else "offline",
                "for_s": self.broker.clock.now() - link.since,
                "cause": link.cause,
            }
            for link in self.model.links.values()
        ]
        expect("shown", "overlay status", self.broker.call("overlay.status"), due)
        self.broker.serve(self.client(), "far", b"{}")
        self.model.due["clients"].append(Reply(error="no module that is loaded serves far"))


class FollowerLink(LinkTrial):
    moves, per_seed = 70, 1
    rank = 2

    def join(self, link: Link) -> None:
        """Only an offer for the nonce of the moment counts, and only while there is no session."""
        model, incarnation = self.model, self.random.randrange(1000, 2000)
        offer = Offer(model.nonce - self.chance(0.2), incarnation, model.slow_s * self.chance(0.8))
        self.receive(STRANGER, offer)
        if offer.nonce == model.nonce and not link.session:
            send_too_early(self, link)
            model.begin(link, incarnation, offer.beat_s)
            model.frame(link, [])
        self.receive(0, offer)

    def beat(self, link: Link, session: Session) -> None:
        self.hear(link, session, [], self.random.choice([None, self.model.slow_s, 0.0]))

    @move(1)
    def leader_offers(self) -> None:
        self.join(self.link())

    @move(1)
    def leader_refuses(self) -> None:
        """A node that has been dropped from the instance ends its jobs. A newcomer keeps trying."""
        model = self.model
        refusal = Refusal(model.nonce - self.chance(0.3), self.random.choice("ab"), self.chance(0.5))
        self.receive(0, refusal)
        self.receive(0, Hello(PROTOCOL, HOSTS[0], 1, OWNER))
        if refusal.nonce == model.nonce:
            model.complain(0, refusal.cause)
            if refusal.is_outsider and model.links[0].has_joined:
                model.due["modules"].append(Dismiss(keep_jobs=False))

    @move(2)
    def connection_is_held(self) -> None:
        self.model.leader_listens = self.chance(0.5)
        self.port.receiver.leader_listens(self.model.leader_listens)
