"""Requests to a plugin: who may send them, what a repeat is answered, and what becomes of slow ones."""

from typing import Any, ClassVar

import trio

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, MISTAKE, JobManagerTrial
from fluxlite.sim.trials.job_manager.leader import Sent
from fluxlite.sim.trials.trial import move

NAME = "counter"
KEPT_ANSWERS, ANSWER_BYTES = 3, 40


class Counter(jobtap.Plugin):
    trial: ClassVar["PluginCalls"]

    @jobtap.on("request.add", guests=True)
    def add(self, request: jobtap.Request, amount: int) -> tuple[int, int, bool]:
        total = (self.instance.saved("total", int) or 0) + amount
        if amount:
            self.instance.save("total", total)
        return total, request.userid, request.is_owner

    @jobtap.on("request.state")
    def state(self, request: jobtap.Request, id: int) -> str | None:
        job = self.instance.job(id)
        return job.state if job else None

    @jobtap.on("request.pad")
    def pad(self, request: jobtap.Request, size: int = 0) -> object:
        if not size:
            raise RuntimeError(MISTAKE)
        return "x" * size if size > 0 else object()

    @jobtap.on("request.slow")
    async def slow(self, request: jobtap.Request, number: int) -> int:
        self.trial.running[number] = event = trio.Event()
        try:
            await event.wait()
        finally:
            del self.trial.running[number]
        if number % 3 == 0:
            raise jobtap.Reject("not a third")
        return number


class PluginCalls(JobManagerTrial):
    promise = "I7"
    moves = 25
    per_seed = 0.07
    plugins = (NAME,)

    def prepare(self) -> dict[str, Any]:
        self.running: dict[int, trio.Event] = {}
        self._slow: dict[int, Sent] = {}
        self._total = 0
        self._answers: dict[tuple[int, str], list[object]] = {}
        self.offer(NAME, Counter)
        self.shrink("plugins.job_manager.services.plugin_requests.KEPT_ANSWERS", KEPT_ANSWERS)
        self.shrink("plugins.job_manager.services.plugin_requests.ANSWER_LIMIT_BYTES", ANSWER_BYTES)
        return {}

    def may_log(self, error: str) -> bool:
        return MISTAKE in error or "JSON has no object" in error

    def _call(
        self, name: str, userid: int = OWNER, refusal: str = "", token: str = "", **arguments: int
    ) -> Any:
        plugin = self.random.choice([NAME, f"/a/folder/{NAME}"])
        return self.ask(
            "jobtap.call", userid, refusal, plugin=plugin, name=name, token=token, arguments=arguments
        )

    @move(12)
    def add(self) -> None:
        for _ in range(3):
            userid, token, amount = (
                self.one_of([OWNER, GUEST]),
                self.one_of(["", *"abc"]),
                self.one_of([0, 1, 2, 3]),
            )
            if (due := self._answers.get((userid, token))) is None:
                self._total += amount
                due = [self._total, userid, userid == OWNER]
                if token and amount:
                    self._answers = dict([*self._answers.items(), ((userid, token), due)][-KEPT_ANSWERS:])
            self.expect("an addition is answered", self._call("add", userid, "", token, amount=amount), due)

    @move(1.5)
    def call_wrongly(self) -> None:
        self._call("pad", GUEST, DENIED, size=1)
        self._call("add", OWNER, "needs a value for amount")
        self._call("other", OWNER, "(it has add, state, pad, slow)")
        self._call("ad", OWNER, "did you mean")
        self._call("pad", OWNER, MISTAKE)
        self._call("pad", OWNER, "JSON has no object", size=-1)
        self._call("pad", OWNER, "is over the limit", size=ANSWER_BYTES - 1)
        self._call("pad", size=ANSWER_BYTES - 2)
        self.ask("jobtap.call", OWNER, "no plugin", plugin="other", name="add")
        self.ask("jobtap.call", OWNER, "(it has none)", plugin="priority-default", name="add")

    @move(0.7)
    def call_after_a_cancel(self) -> None:
        """In the same turn."""
        [id] = self.submit({}, urgency=0)
        self.send("job-manager.raise", ids=[id])
        self.expect("a plugin finds a cancelled job", self._call("state", id=id), "INACTIVE")

    @move(4)
    def call_slowly(self) -> None:
        number = self.random.randrange(1 << 12)
        self.only_if(len(self._slow) < 2 and number not in self._slow)
        self._slow[number] = self.send("jobtap.call", plugin=NAME, name="slow", arguments={"number": number})
        if self.chance(0.3):  # Before its task has begun.
            self.random.choice([self.give_up, self.replace_plugin])()

    @move(3)
    def answer(self) -> None:
        number = self.one_of(self._slow)
        self.running[number].set()
        self.leader.settle()
        reply = (sent := self._slow.pop(number)).reply
        found = reply and (reply.error or sent.result, reply.again)
        self.expect("a slow request has", found, (number if number % 3 else "not a third", False))

    @move(1)
    def give_up(self) -> None:
        self._slow.pop(self.one_of(self._slow)).call.abandon()

    @move(1.5)
    def replace_plugin(self) -> None:
        self.ask("jobtap.load", source=NAME)
        self._expect_to_ask_again()

    @move(2.5)
    def restart_leader(self) -> None:
        self.restart()
        self._expect_to_ask_again()

    def _expect_to_ask_again(self) -> None:
        while self._slow:
            reply = self._slow.popitem()[1].reply
            self.expect("that a stopped request is to be repeated is", reply and reply.again, True)

    def compare(self) -> None:
        self.expect("the slow requests that run are", self.running.keys(), self._slow.keys())

    def wind_up(self) -> None:
        self.replace_plugin()
