"""Holds, gates and units, under a plugin that fails, forgets, and is replaced, removed and suspended."""

from collections.abc import Callable
from typing import Any

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.errors import Error
from fluxlite.formats.eventlog import Entry
from fluxlite.formats.jobid import f58
from fluxlite.messages.exec import Outcome
from fluxlite.messages.jobs import Allocations, Quiesce
from fluxlite.sim.trials.job_manager.base import Impossible, JobManagerTrial
from fluxlite.sim.trials.job_manager.held_job import (
    CANCELLED,
    EPILOG_TOPICS,
    FAILED,
    PROLOG_TOPICS,
    HeldJob,
    OpenHold,
    Presence,
    RankEnd,
)
from fluxlite.sim.trials.job_manager.holder import GATES, NAME, VERDICT, Holder, Kind, OpenGate, Planned
from fluxlite.sim.trials.job_manager.leader import NODES
from fluxlite.sim.trials.trial import move

MOST_JOBS = 3
TOPICS: dict[Kind, tuple[str, ...]] = {
    "dependency": ("job.dependency.plain", "job.state.depend"),
    "prolog": PROLOG_TOPICS,
    "epilog": EPILOG_TOPICS,
}
MISHAPS: list[tuple[Outcome, RankEnd]] = [
    (Outcome(1 << 8), "failed"),
    (Outcome(0, died=True), "failed"),
    (Outcome(0, timed_out=True), "failed"),
    (Outcome(1 << 8, began=False), "stopped"),
]
REFUSED = Planned("dependency", "refused", "job.dependency.plain")  # Of a job that is then refused.
UNIT = jobtap.Unit("wrong", (jobtap.Command(("true",)),))


def _gist(entry: Entry) -> tuple[object, ...]:
    name, context = entry.name, entry.context
    if "status" in context and "description" in context:
        return (
            name,
            context["description"],
            context["status"],
            context.get("ranks", ""),
            context.get("note", ""),
        )
    keys = {"exception": ["type", "note"], "finish": ["status"], "partial-free": ["ranks"]}
    return name, *(context[key] for key in keys.get(name, ["description"] * ("description" in context)))


class Holds(JobManagerTrial):
    moves = 68
    per_seed = 0.18
    sliced = 0.7
    plugins = (NAME,)
    has_gates = False

    def prepare(self) -> dict[str, Any]:
        self.is_broken = False
        self.rejected: tuple[int, str] | None = None
        self._narrowed: dict[tuple[int, str], tuple[int]] = {}  # The ranks of units, during a restart.
        self.handles: dict[tuple[int, str], jobtap.Hold] = {}
        self.takers: dict[tuple[int, str], jobtap.Instance] = {}
        self.explainers: list[jobtap.Instance] = []
        self.gates: list[OpenGate] = []
        self._bequeathed: list[OpenGate] = []  # A plugin that was removed finishes its own gates.
        self._jobs: dict[int, HeldJob] = {}
        self._new: HeldJob | None = None  # The one that is being submitted.
        self._raising: dict[int, str] = {}
        self._presence: Presence = "loaded"
        self.offer(NAME, Holder)
        return {"job-manager": {"release-after": 1.5}}

    # What the plugin asks

    def planned(self, job: jobtap.Job, topic: str) -> list[Planned]:
        if self._new is not None and job.id not in self._jobs:
            self._jobs[job.id], self._raising[job.id] = self._new, self._new.raises_in
        plan = self._jobs[job.id].plan if job.id in self._jobs else [REFUSED]
        return [
            each._replace(ranks=self._narrowed.get((job.id, each.name), each.ranks))
            for each in plan
            if each.topic == topic and each.name not in GATES.values()
        ]

    def raises(self, job: jobtap.Job, topic: str) -> bool:
        if is_due := self._raising.get(job.id) == topic:
            self._raising[job.id] = ""
        return is_due

    # What happens to jobs

    def _plan(self) -> list[Planned]:
        random, plan = self.random, list[Planned]()
        counts = {"dependency": [0, 0, 1], "prolog": [0, 0, 1, 1, 2], "epilog": [0, 1, 1, 2]}
        if self.chance(0.3):  # A job whose nodes may be freed one by one.
            plan.append(Planned("epilog", "scrub", "job.epilog", None, "finishes", last=True))
            counts = {"dependency": [0], "prolog": [0], "epilog": [0, 1]}
        for kind, topics in TOPICS.items():
            for number in range(random.choice(counts[kind])):
                each = Planned(kind, f"{kind}{number}", random.choice([*topics, topics[-1], topics[-1]]))
                each = each._replace(cancel_on_exception=random.choice([None, None, True, False]))
                if each.topic in ("job.prolog", "job.epilog") and self.chance(0.7):
                    each = each._replace(unit=random.choice(["finishes", "finishes", "lingers", "raises"]))
                    each = each._replace(ranks=random.choice([None, None, None, (0, 2), (1,)]))
                    each = each._replace(last=each.unit == "finishes" and self.chance(0.8))
                plan.append(each)
        for (topic, name), kind in zip(GATES.items(), TOPICS, strict=True) if self.has_gates else ():
            plan += [Planned(kind, name, topic)] * (kind != "dependency" or self.chance(0.4))
        return plan

    @move(6)
    def submit_job(self) -> None:
        self.only_if(len(self._jobs) < MOST_JOBS)
        plan = self._plan()
        topics = [topic for topic in ("job.dependency.plain", *GATES) if any(p.topic == topic for p in plan)]
        schemes = [topic.rpartition(".")[2] for topic in topics if "dependency" in topic]
        spec = {"nodes": NODES, "dependencies": [{"scheme": each, "value": "open"} for each in schemes]}
        if self._presence == "suspended" or (schemes and self._presence != "loaded"):
            self.only_if(self.chance(0.2))
            self.submit(
                spec, refusal="is suspended" if self._presence == "suspended" else "unknown dependency"
            )
            return
        raises_in = self.random.choice(["job.prolog", "job.epilog"]) if self.chance(0.15) else ""
        job = self._new = HeldJob(plan, raises_in, NODES, self._holds)
        self.say(f"the plan is {plan}, and to raise in '{raises_in}'")
        (id,) = self.submit(spec)
        self._jobs[id], self._new = job, None
        self._raising.setdefault(id, raises_in)
        for topic in "job.dependency.plain", "job.dependency.gate", "job.state.depend":
            job.call(topic, self._presence)
        self.then(
            *[self.finish_tasks, self.end_unit] * 2, self.load_while_a_job_moves, self.suspend_as_tasks_run
        )

    @move(0.7)
    def submit_in_vain(self) -> None:
        """The holds that a job was given go with it."""
        self.only_if(self._presence == "loaded")
        schemes = "plain", *["gate"] * self.has_gates, "other"
        spec = {"dependencies": [{"scheme": each, "value": "open"} for each in schemes]}
        self.submit(spec, refusal="unknown dependency")
        for id, name in [key for key in self.handles if key[1] == REFUSED.name]:
            self.expect("that a refused job's hold is open is", self.handles.pop((id, name)).open, False)

    def _holds(self) -> list[tuple[int, HeldJob, OpenHold]]:
        return [(id, job, hold) for id, job in self._jobs.items() for hold in job.open.values()]

    @move(8)
    def finish_hold(self) -> None:
        id, job, hold = self.one_of(
            (id, job, hold)
            for id, job, hold in self._holds()
            if hold.is_taken and (not hold.running or self.chance(0.1))
        )
        status = self.random.choice([0, 0, 0, 0, 0, 0, 3, 2**31 - 1])
        self.say(f"{hold.name} of job {f58(id)} ends with {status}")
        if hold.is_gate:
            (gate,) = [each for each in self.gates if (each.job, each.name) == (id, hold.name)]
            gate.raises = bool(status)
            gate.opened.set()
            if status:
                job.blame(hold.planned.topic)
            if hold.name in job.open:
                job.close(hold, 1 << 8 if status else 0)
        else:
            note, ranks = self.random.choice(["", "a note"]), self.random.choice([(), (), (0, 2)])
            self.handles[id, hold.name].finish(status, note, ranks)
            self.handles[id, hold.name].finish(1)
            job.close(hold, status, note, ranks)
        if job.phase == "epilogs":
            self.then(self.pass_time)

    @move(11)
    def end_unit(self) -> None:
        id, _, hold = self.one_of(each for each in self._holds() if each[2].running)
        processes = self.nodes.running(id, f"{hold.kind}:{NAME}:{hold.name}")
        for process in self.random.sample(processes, self.random.randint(1, len(processes))):
            outcome, end = self.random.choice(MISHAPS) if self.chance(0.3) else (Outcome(0), "passed")
            self.nodes.end(process, outcome)
            hold.running.remove(process.rank)
            hold.ends[process.rank] = end
        if hold.running:
            self.then(*[self.pass_time] * 4, self.finish_hold, self.restart_leader)

    @move(6)
    def finish_tasks(self) -> None:
        id = self.one_of(id for id, job in self._jobs.items() if job.phase == "tasks")
        self.end_tasks(id)
        self._jobs[id].finish_tasks(0, self._presence)
        if self._presence == "suspended":
            self.then(self.load, self.restart_leader, self.remove)
        else:
            self.then(self.end_unit)

    @move(2)
    def cancel(self) -> None:
        id = self.one_of(self._jobs)
        self.ask("job-manager.raise", ids=[id])
        self._jobs[id].fail("cancel", "")

    @move(8)
    def pass_time(self) -> None:
        """A prolog that has failed somewhere is stopped, and nodes that have passed their epilogs go."""
        self.only_if(any(hold.ends and hold.running for _, _, hold in self._holds()))
        self.pass_s(self.random.choice([2, 200]))
        self.then(self.end_unit, self.finish_hold)
        for job in self._jobs.values():
            job.release_early()
            for hold in job.of("prolog"):
                if hold.is_taken and hold.ranks("failed"):
                    hold.stop()

    # What the plugin may not do

    def _expect_refusal(self, misuse: Callable[..., object], *arguments: object) -> None:
        try:
            misuse(*arguments)
        except Error:
            return
        self.fail(f"{misuse.__name__}{arguments} is not refused")

    def _misuse(self, handle: jobtap.Hold, hold: OpenHold) -> None:
        self._expect_refusal(handle.finish, self.random.choice([-1, 2**31, 1.0]))
        if hold.kind == "dependency" or (hold.planned.unit and hold.is_reported):
            self._expect_refusal(handle.run, UNIT, print)

    def _hold_out_of_turn(self, id: int, job: HeldJob) -> None:
        """That is a mistake, unless the job has failed or ended, which a plugin cannot foresee."""
        on_time = {"waiting": "dependency", "prologs": "prolog", "ending": "epilog", "epilogs": "epilog"}
        view = self.view(id)
        for kind in [each for each in TOPICS if each != on_time.get(job.phase)]:
            if not job.fatals and job.phase != "over":
                self._expect_refusal(view.hold, kind, "wrong")
                continue
            late = view.hold(kind, "late")
            late.run(UNIT, print) if kind != "dependency" else late.finish()
            found = late.open, late.status, late.cancelled
            self.expect("a hold that comes too late", found, (False, CANCELLED, True))

    # What happens to the plugin

    def _forget_some(self) -> None:
        for _, job, hold in self._holds():
            if not (hold.is_gate or hold.running or job.raises_in) and hold.is_reported and self.chance(0.3):
                self.say(f"the plugin no longer asks for {hold.name}")
                job.plan = [each for each in job.plan if each.name != hold.name]
                return  # Which of two would fail the job is left open.

    def _take_up(self) -> None:
        self._presence = "loaded"
        for _, job, hold in self._holds():
            hold.is_taken = True
            if hold.planned not in job.plan:
                job.abandon(hold)

    def _is_plain_to_take_up(self) -> bool:
        """Callbacks that a plugin has missed would now open more holds."""
        return all(
            each.name in job.open or each.name in job.statuses or not job.of(each.kind)
            for job in self._jobs.values()
            for each in job.plan
            if each.topic != {"ending": "job.epilog"}.get(job.phase)
            and (each.topic != "job.event.finish" or job.has_finished)
        ) and not any(
            job.raises_in == f"job.{kind}" and job.of(kind) and job.phase != "ending"
            for job in self._jobs.values()
            for kind in TOPICS
        )

    @move(3)
    def load(self) -> None:
        self.only_if(self._is_plain_to_take_up() and (self._holds() or self._presence != "loaded"))
        self._forget_some()
        bequeathed = self.gates * (self._presence == "removed")
        self.ask("jobtap.load", source=NAME)
        self._bequeathed += bequeathed
        self.expect("the gates that a load has cut short are", {*bequeathed} - {*self.gates}, set())
        self._take_up()

    @move(1.5)
    def load_and_reject(self) -> None:
        """That is no fault of the plugin, so it is loaded. Nothing would finish the hold that it took up."""
        self.only_if(self._presence == "loaded" and self._is_plain_to_take_up())
        id, job, hold = self.one_of(each for each in self._holds() if each[2].kind != "dependency")
        self.only_if(len(job.open) == 1 and not (hold.is_gate or hold.planned.unit or job.fatals))
        self.rejected = id, hold.planned.topic
        self.ask("jobtap.load", source=NAME)
        self.rejected = None
        job.fail("plugin", VERDICT)
        job.close(hold, FAILED)

    @move(4)
    def load_while_a_job_moves(self) -> None:
        self.only_if(self._jobs and self._presence == "loaded" and self._is_plain_to_take_up())
        self.only_if(not any(job.raises_in for job in self._jobs.values()))
        sent = self.send("jobtap.load", source=NAME)
        for _ in range(self.random.randint(1, 2 * len(self._jobs))):  # It is shown each job twice.
            self.leader.broker.turn()
        for act in self.finish_tasks, *self.random.sample([self.end_unit, self.cancel], 2):
            try:
                act()
                break
            except Impossible:
                continue
        self.leader.settle()
        self.expect("the warnings of a load", sent.result, [])

    @move(0.7)
    def load_broken(self) -> None:
        self.only_if(self._jobs)
        self.is_broken, instance = True, self.instance
        self.ask("jobtap.load", OWNER, "nothing has changed", source=NAME)
        self.is_broken, self.instance = False, instance

    @move(1)
    def orphan_a_prolog(self) -> None:
        self.only_if(any(hold.kind == "prolog" and hold.running for _, _, hold in self._holds()))
        self.remove()
        self.then(self.restart_leader)

    @move(1)
    def remove(self) -> None:
        self.only_if(self._presence in ("loaded", "suspended") and self._holds() and self._can_orphan())
        self.ask("jobtap.remove", name=NAME)
        if self._presence == "loaded":
            self._presence = "removed"
            self.then(self.finish_hold, self.finish_tasks, self.cancel, self.load)
        else:
            self._orphan()

    def _can_orphan(self) -> bool:
        return all(len(job.of("prolog")) < 2 or job.fatals for job in self._jobs.values())

    def _orphan(self) -> None:
        """A dependency can wait for its plugin to come back. Resources cannot."""
        self._presence = "absent"
        for _, job, hold in self._holds():
            hold.is_taken = False
            if hold.kind != "dependency":
                job.abandon(hold)

    @move(2)
    def restart_leader(self) -> None:
        self.only_if(self._holds() or self._presence != "loaded")
        self._restart(fails=self.chance(0.2))

    @move(2)
    def suspend_as_tasks_run(self) -> None:
        self.only_if(self._presence == "loaded" and any(job.phase == "tasks" for job in self._jobs.values()))
        self._restart(fails=True)
        self.then(self.finish_tasks, self.finish_tasks, self.shut_down_while_suspended)

    def _restart(self, fails: bool) -> None:
        is_loaded = self._presence in ("loaded", "suspended")
        self.only_if(self._is_plain_to_take_up() if is_loaded else self._can_orphan())
        self.is_broken = is_loaded and bool(self._jobs) and fails
        if is_loaded and not self.is_broken:
            self._forget_some()
        self.say(f"the leader restarts{', and the plugin fails' * self.is_broken}")
        stale = list(self.handles.values())
        self.handles.clear()
        # A node goes on with a unit that it has begun, though the plugin no longer names its rank.
        self._narrowed = {
            (id, h.name): (min(h.running),) for id, _, h in self._holds() if h.running and self.chance(0.7)
        }
        self.nodes.are_prompt = self._presence != "removed"
        self.restart()
        self.leader.settle()
        self._end_orphaned_units()
        self._narrowed, self.others.is_quiesced = {}, False
        for handle in stale:
            handle.finish(1)
        if not is_loaded:
            self._orphan()
        elif self.is_broken:
            self._presence, self.is_broken = "suspended", False
            for _, _, hold in self._holds():
                hold.is_taken = False
            self.then(self.remove, self.load, self.end_unit, self.shut_down_while_suspended)
        else:
            self._take_up()

    def _end_orphaned_units(self) -> None:
        """A job keeps its nodes until a prolog that nobody works on has been stopped."""
        self.read()
        self.nodes.are_prompt = True
        for process in [each for each in self.nodes.running() if each.stop]:
            if process.key.unit.startswith("prolog") and self.said(process.key.job, "release"):
                self.fail(f"job {f58(process.key.job)} goes on while its prolog runs on rank {process.rank}")
            self.nodes.end(process, Outcome(CANCELLED, stopped=True))

    @move(6)
    def shut_down_while_suspended(self) -> None:
        """It does not wait for jobs that wait for the plugin."""
        self.only_if(self._presence == "suspended" and self._is_plain_to_take_up())
        self.leader.broker.post(Quiesce(keep_jobs=False))
        for job in self._jobs.values():
            if job.phase in ("prologs", "tasks"):
                job.fail("cancel", "the instance was shut down")
        self.look()
        self.expect("that the shutdown may go on is", self.others.is_quiesced, True)
        self.restart_leader()

    def compare(self) -> None:
        for job in self._jobs.values():
            job.advance(self._presence)
        if self._presence == "removed" and not self._holds():
            self._presence = "absent"
        for id, job in list(self._jobs.items()):
            news = [
                each for each in self.news.get(id, ()) if each.name not in ("submit", "validate", "priority")
            ]
            self.expect(f"job {f58(id)} has", sorted(map(_gist, news)), sorted(job.entries))
            job.entries = []
            self._compare_handles(id, job)
            if self._presence == "loaded" and self.chance(0.1):
                self._hold_out_of_turn(id, job)
            if job.phase == "over":
                del self._jobs[id]
            else:
                self.expect_why(id, self._why(job))
        is_heard = self._presence in ("loaded", "removed")
        explainers, self.explainers = self.explainers, []
        self.expect("the plugins that hear of jobs", explainers, [self.instance] * len(self._jobs) * is_heard)
        holds = [(id, hold) for id, _, hold in self._holds()]
        gates = [(id, hold.name) for id, hold in holds if hold.is_gate and hold.is_taken]
        self.expect("the running gates", sorted((each.job, each.name) for each in self.gates), sorted(gates))
        for gate in self.gates:
            if gate.instance is not self.instance and gate not in self._bequeathed:
                self.fail(f"{gate.name} of job {f58(gate.job)} is run by a plugin that has been replaced")
        units = [(id, hold.name, rank) for id, hold in holds for rank in hold.running]
        running = [each for each in self.nodes.running() if each.key.unit]
        shown = [(each.key.job, each.key.unit.rpartition(":")[2], each.rank) for each in running]
        self.expect("the running units", sorted(shown), sorted(units))
        held = {id: sum(1 << r for r in job.held) for id, job in self._jobs.items() if job.phase != "waiting"}
        holdings = self.leader.broker.ask(Allocations()) or ()
        self.expect("the ranks held", {each.job: each.resources.ranks for each in holdings}, held)

    def _compare_handles(self, id: int, job: HeldJob) -> None:
        for name in [*job.open, *job.statuses]:
            handle, hold = self.handles.get((id, name)), job.open.get(name)
            if handle is not None and (hold is None or hold.is_taken) and job.phase != "over":
                due = hold is not None, job.statuses.get(name)
                self.expect(f"{name} of job {f58(id)} is", (handle.open, handle.status), due)
                if hold is not None and self.takers[id, name] is not self.instance:
                    self.fail(f"{name} of job {f58(id)} is left to a plugin that has been replaced")
                if hold is not None and self.chance(0.3):
                    self._misuse(handle, hold)

    def _why(self, job: HeldJob) -> str:
        if job.is_stalled(self._presence):
            return (
                f"It waits for the plugin {NAME}, which failed at a restart and is suspended. The instance's"
                " owner can load it again, as `fluxlite dmesg` says, or go on without it:"
                f" `fluxlite jobtap remove {NAME}`."
            )
        gone = "" if self._presence == "loaded" else ", not loaded"
        for kind, words in zip(
            TOPICS,
            (
                "waits for",
                "has its resources, and waits for",
                "has ended, and keeps its resources until the end of",
            ),
            strict=True,
        ):
            if names := [f"the {kind} {hold.name} (plugin {NAME}{gone})" for hold in job.of(kind)]:
                return f"It {words} {' and '.join(names)}."
        return "It is running, and waits for nothing."

    def wind_up(self) -> None:
        if self._presence in ("loaded", "suspended"):
            self.ask("jobtap.remove", name=NAME)
        self.restart()


class Gates(Holds):
    """The same, with async callbacks too. They cost more."""

    moves = 45
    per_seed = 0.06
    has_gates = True
