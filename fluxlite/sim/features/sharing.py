"""Jobs that are requeued or preempted, and advance reservations."""

from random import Random

from fluxlite.broker.virtual import OWNER
from fluxlite.formats import idset
from fluxlite.messages.reservations import ReservationsChanged
from fluxlite.messages.sched import Preempt
from fluxlite.sim.cluster.broker import SimBroker
from fluxlite.sim.cluster.scenario import Scenario
from fluxlite.sim.features.feature import Feature, fault
from fluxlite.sim.features.nodes import NodeAdmin
from fluxlite.sim.features.script import Submission
from fluxlite.sim.features.workload import USERS

NAMES = "class", "demo", "upkeep"
GRACE_TIMES_S = 0, 1, 4
POLICIES = "inf", "inf", 0, 1  # How long a job runs before it may be preempted.


class Requeues(Feature):
    share = 0.25

    @classmethod
    def draw(cls, random: Random, scenario: Scenario) -> Scenario:
        return scenario.with_config({"policy": {"preemption": {"grace-time": random.choice(GRACE_TIMES_S)}}})

    @fault("requeue", 5)
    def requeue(self, broker: SimBroker) -> bool:
        return self.to_a_job(self._requeue)

    def _requeue(self, job: int) -> None:
        self.ask("job-manager.requeue", id=job, attempt=len(self.world.checker.active[job].attempts))


class Preemption(Feature):
    share = 0.25
    moments = (Preempt,)

    @classmethod
    def draw(cls, random: Random, scenario: Scenario) -> Scenario:
        policy = {"grace-time": random.choice(GRACE_TIMES_S), "after": random.choice(POLICIES)}
        return scenario.with_config({"policy": {"preemption": policy}})

    def shape(self, job: Submission) -> None:
        if self.often(0.6):
            job.system["preemptible-after"] = self.random.choice([0, 0, 0, 0.5])
            job.urgency = self.random.choice([2, 4, 8, 16])
        elif job.userid == OWNER and self.often(0.5):
            job.urgency = self.random.choice([20, 31])

    @fault("preemption policy changed", 1.5)
    def change_policy(self, broker: SimBroker) -> bool:
        policy = {"preemption": {"after": self.random.choice(POLICIES)}}
        return self.configure(self.world.scenario.with_config({"policy": policy}).config)

    @fault("preemptor cancelled", 3)
    def cancel_preemptor(self, broker: SimBroker) -> bool:
        active = self.world.checker.active
        waiting = [other for job in active.values() if (other := job.attempts[-1].preemptor) in active]
        if waiting:
            self.workload.cancel(self.random.choice(waiting))
        return bool(waiting)

    @fault("drain under a victim", 8)
    def drain_claimed_node(self, broker: SimBroker) -> bool:
        if self.world.context.injected["plugin drains and undrains"]:  # It would undo this drain too.
            return False
        attempts = [job.attempts[-1] for job in self.world.checker.active.values()]
        ranks = [rank for each in attempts if each.preemptor for rank in idset.members(each.held)]
        node = self.world.machines[self.random.choice(ranks)].broker if ranks else None
        return node is not None and NodeAdmin(self.world, self.workload).drain(node)


class Reservations(Feature):
    """A job whose reservation is not there when it comes is refused, like any other."""

    share = 0.2
    moments = (ReservationsChanged,)

    def shape(self, job: Submission) -> None:
        if self.often(0.15):
            job.system["reservation"] = NAMES[0]

    def start(self) -> None:
        self._book("reservation.create", NAMES[0])

    @fault("reservation made", 4)
    def create(self, broker: SimBroker) -> bool:
        return self._book("reservation.create", self.random.choice(NAMES))

    @fault("reservation changed", 3)
    def update(self, broker: SimBroker) -> bool:
        return self._book("reservation.update", self.random.choice(NAMES))

    @fault("reservation deleted", 1)
    def delete(self, broker: SimBroker) -> bool:
        return self.ask("reservation.delete", name=self.random.choice(NAMES), token=self._token())

    def _book(self, topic: str, name: str) -> bool:
        random, size = self.random, len(self.world.machines)
        ranks = idset.from_mask(random.randrange(1, 1 << size))
        body = {
            "start": self.world.clock.now + random.choice([0, 1, 3, 8]),
            "duration": random.choice([2, 6, 20]),
            "users": [] if name == "upkeep" else random.choice([USERS, USERS, [OWNER]]),
            **({"nnodes": 1} if random.random() < 0.3 else {"ranks": ranks}),
        }
        return self.ask(topic, 0, None, name=name, token=self._token(), **body)

    def _token(self) -> str:
        return f"{self.world.clock.now!r}:{self.random.getrandbits(32)}"
