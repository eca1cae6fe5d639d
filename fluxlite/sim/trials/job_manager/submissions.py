"""Requests to submit, with many jobspecs, wrong ones and bulky ones: what is taken, and what is stored."""

import json
from itertools import islice
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from fluxlite import jobtap
from fluxlite.broker.virtual import OWNER
from fluxlite.formats.jobid import f58
from fluxlite.formats.resource_set import Group, ResourceSet
from fluxlite.sim.features.workload import jobspec
from fluxlite.sim.trials.job_manager.base import DENIED, GUEST, JobManagerTrial, first_of
from fluxlite.sim.trials.job_manager.neighbours import TOO_BIG, mask
from fluxlite.sim.trials.trial import move

MOST_ACTIVE, MOST_OF_A_GUEST, MOST_DEPENDENCIES = 7, 3, 4
MOST_BYTES, MOST_VALUES, MOST_DEPTH = 4096, 300, 12
FLAGS = {"debug": 2, "waitable": 4, "novalidate": 8}
DEFAULT_S = 77
BULKY_BYTES = 500
LONG_NAME = "n" * 1025
GOOD_COMMANDS = "one", ["true"], ["true", ""], ["/bin/false", "x"], ["sh", "-c", "é"]
GOOD_SYSTEMS: list[Any] = [{}, {"job": {"name": "given"}}, {"duration": 5, "bank": "own"}, {"job": {}}]
TWO_DEPENDENCIES = {"dependencies": [{"scheme": "hold", "value": each} for each in "ab"]}
# Each with the words of its refusal.
COMMANDS: list[tuple[object, str]] = [
    *[(command, "") for command in GOOD_COMMANDS * 4],
    *[(command, "command") for command in ([], ["", "x"], ["true", "\0"], ["true", 1])],
    (["true", "x" * MOST_BYTES], "(see limits.jobspec-size"),
    ([LONG_NAME], ""),
]
OBSTACLES: list[tuple[Any, str]] = [
    ({"alloc-bypass": {}}, "no plugin that honours it"),
    ({"notify": "end"}, "needs the plugin notify"),
    ({"nodes": 9}, TOO_BIG),
]
SYSTEMS: list[tuple[Any, str]] = [
    *[(system, "") for system in GOOD_SYSTEMS * 3],
    *[(TWO_DEPENDENCIES, "")] * 4,
    *OBSTACLES,
]
_STORED = "SELECT name, cc, jobspec_text, environment_text FROM job_records WHERE id = ?"


class Judge(jobtap.Plugin):
    """It goes by each copy's FLUX_JOB_CC."""

    trial: ClassVar["Submissions"]

    @jobtap.on("bank.default")
    def bank(self, userid: int) -> str | None:
        self.trial.whole_checks += 1
        return "guests" if userid == GUEST else None

    @jobtap.on("job.create")
    def create(self, job: jobtap.Job) -> None:
        self.trial.heard.append(("create", job.id))
        if _cc(job) == "1":
            job.set_resources(ResourceSet((Group(mask({0}), 1),)))

    @jobtap.on("job.validate")
    def validate(self, job: jobtap.Job) -> None:
        if _cc(job) == "2":
            job.hold("dependency", "of a refused job")
            for other in islice(self.instance.jobs(), 1):
                other.memo(refused=self.trial.token())
                self.trial.unheard_memos += 1
            raise jobtap.Reject("not this one")

    @jobtap.on("job.event.memo")
    def hear_of_memo(self, job: jobtap.Job) -> None:
        self.trial.unheard_memos -= 1

    @jobtap.on("job.dependency.hold")
    def depend(self, job: jobtap.Job, value: str) -> None:
        job.hold("dependency", value)

    @jobtap.on("job.event.submit", "job.new", "job.destroy")
    def hear(self, job: jobtap.Job, topic: str) -> None:
        self.trial.heard.append((topic.rpartition(".")[2], job.id))


def _cc(job: jobtap.Job) -> str:
    return str(job.jobspec["attributes"]["system"]["environment"].get("FLUX_JOB_CC"))


class Point(NamedTuple):
    jobspec: dict[str, Any]
    environment: dict[str, object]
    cc: str
    fault: str  # Of the jobspec's text.
    obstacle: str  # To a job that no plugin has placed.

    @classmethod
    def of(cls, command: object, system: Any, cc: str = "0", fault: str = "", obstacle: str = "") -> "Point":
        document = json.loads(jobspec([], **system))
        document["tasks"][0]["command"] = command
        return cls(document, {"A": "a"}, cc, fault, obstacle)

    @property
    def system(self) -> dict[str, Any]:
        return dict(self.jobspec["attributes"]["system"])

    @property
    def name(self) -> str:
        command = self.jobspec["tasks"][0]["command"] or [""]
        program = command if isinstance(command, str) else command[0]
        return str(self.system.get("job", {}).get("name") or program.rpartition("/")[2])


class Submissions(JobManagerTrial):
    promise = "I2"
    moves = 16
    per_seed = 0.1
    sliced = 0.5
    plugins = ("judge",)

    def prepare(self) -> dict[str, Any]:
        self.heard: list[tuple[str, int]] = []
        self.whole_checks = 0  # Of jobspecs that name no bank.
        self.unheard_memos = 0  # That were put on other jobs while one was being refused.
        self._leaving: list[int] = []
        self._last: tuple[int, bytes, dict[str, Any], object] | None = None
        self.offer("judge", Judge)
        self.shrink("plugins.job_manager.services.submit.MOST_DEPENDENCIES", MOST_DEPENDENCIES)
        for name, size in (
            ("LEAST_JOBSPEC_BYTES", BULKY_BYTES),
            ("LEAST_BULK_BYTES", 100),
            ("PIECE_BYTES", 200),
        ):
            self.shrink(f"plugins.job_manager.model.outline.{name}", size)
        limits = {"active-jobs": MOST_ACTIVE, "guest-active-jobs": MOST_OF_A_GUEST}
        limits |= {"jobspec-size": MOST_BYTES, "jobspec-depth": MOST_DEPTH}
        return {"limits": limits, "policy": {"jobspec": {"defaults": {"system": {"duration": DEFAULT_S}}}}}

    def start(self) -> None:
        broker = self.leader.broker
        broker.config = replace(
            broker.config, limits=replace(broker.config.limits, jobspec_values=MOST_VALUES)
        )
        self._began = self.now - 1

    def _draw_points(self, is_bulky: bool) -> list[Point]:
        choice, points = self.random.choice, list[Point]()
        system, obstacle = choice(SYSTEMS)
        for _ in range(choice([1, 2] if is_bulky else [1, 2, 3, 3, 4])):
            if self.chance(0.15):
                system, obstacle = choice(SYSTEMS)
            command, fault = choice(COMMANDS[: 8 if is_bulky else None])
            point = Point.of(command, system, choice("0000000112"), fault, obstacle)
            if is_bulky:
                point.jobspec["attributes"]["user"] = {"data": [self.random.randrange(9)] * MOST_VALUES}
            point.environment["A"] = choice("ab") if self.chance(0.96) else 1
            points.append(points[-1]._replace(cc=point.cc) if points and self.chance(0.3) else point)
        return points

    def _refusal(self, points: list[Point], userid: int, flags: list[str]) -> tuple[str, bool]:
        """Of the last of these, and whether plugins get to see it."""
        point, before = points[-1], len(points) - 1
        dependencies = sum(len(each.system.get("dependencies", ())) for each in points)
        users = [job.userid for job in self.active.values() if job.id not in self._leaving]
        early = point.fault or first_of(
            {
                "name is over the limit": point.name == LONG_NAME,
                "environment": point.environment["A"] == 1,
                f"limit of {MOST_DEPENDENCIES} dependencies": dependencies > MOST_DEPENDENCIES,
                "limits.active-jobs": len(users) + before >= MOST_ACTIVE,
                "limits.guest-active-jobs": userid != OWNER
                and users.count(userid) + before >= MOST_OF_A_GUEST,
            }
        )
        is_waived = point.cc == "1" and "notify" not in point.system
        is_waived |= point.obstacle == TOO_BIG and "novalidate" in flags
        return early or point.obstacle * (not is_waived) or "not this one" * (point.cc == "2"), not early

    @staticmethod
    def _encode(points: list[Point]) -> tuple[bytes, list[tuple[int, int, str]]]:
        lines: dict[str, int] = {}

        def line_of(document: object) -> int:
            return lines.setdefault(json.dumps(document, separators=(",", ":")), len(lines))

        jobs = [(line_of(each.jobspec), line_of(each.environment), each.cc) for each in points]
        return "\n".join(lines).encode(), jobs

    @move(20)
    def submit_points(self) -> None:
        self.only_if(len(self.active) < MOST_ACTIVE or self.chance(0.3))
        userid, is_bulky = self.random.choice([OWNER, OWNER, GUEST]), self.chance(0.2)
        flags = self.some_of(list(FLAGS)[: 3 if userid == OWNER else 2])
        self._submit(self._draw_points(is_bulky), userid, flags)

    @move(1)
    def submit_alike(self) -> None:
        """What is checked once for a request must hold for each of its jobs."""
        self._make_room(3)
        self._submit([Point.of(["true"], TWO_DEPENDENCIES)] * 3, OWNER, [])
        for copies in MOST_ACTIVE, 1:
            self._submit([Point.of(["true"], {})] * copies, OWNER, [])
            self._make_room(1)
        for system in GOOD_SYSTEMS[:2]:
            self._make_room(3)
            self.whole_checks = 0
            self._submit([Point.of(command, system) for command in GOOD_COMMANDS[1:4]], OWNER, [])
            self.expect("the jobspecs that are checked whole are", self.whole_checks, 1)
        for system, obstacle in [*OBSTACLES, ({}, "")]:
            self._make_room(3)
            self._submit([Point.of(["true"], system, cc, "", obstacle) for cc in "102"], OWNER, [])

    def _make_room(self, jobs: int) -> None:
        """No turn is taken, and yet the next request is to have the room."""
        if ids := list(self.active)[: max(len(self.active) + jobs - MOST_ACTIVE, 0)]:
            self.send("job-manager.raise", ids=ids)
        self._leaving = ids

    def _submit(self, points: list[Point], userid: int, flags: list[str]) -> None:
        refusals = [self._refusal(points[: count + 1], userid, flags) for count in range(len(points))]
        taken = next((count for count, (words, _) in enumerate(refusals) if words), len(points))
        payload, jobs = self._encode(points)
        body = {"token": self.token(), "jobs": jobs, "flags": flags, "urgency": 0}
        twice = [self.send("job-manager.submit", userid, payload, **body) for _ in range(1 + bool(taken))]
        self.leader.settle()
        result, (refusal, is_seen) = twice[0].result, [*refusals, ("", False)][taken]
        if (
            len(result["ids"]) != taken
            or refusal not in (result["refusal"] or "")
            or result != twice[-1].result
        ):
            self.fail(f"a submission that is due the refusal '{refusal}' after {taken} has {result}")
        self.read()
        heard, self.heard = self.heard, []
        due = ["create", "submit", "new"] * taken + ["create", "destroy"] * is_seen
        self.expect("a plugin hears", [topic for topic, _ in heard], due)
        for id, point in zip(result["ids"], points, strict=False):
            self._compare_stored(id, point, userid, flags)
        if taken:
            self._last = userid, payload, body, result

    def _compare_stored(self, id: int, point: Point, userid: int, flags: list[str]) -> None:
        system = point.system | {"duration": point.system["duration"] or DEFAULT_S}
        attributes = point.jobspec["attributes"] | {
            "system": ({"bank": "guests"} if userid == GUEST else {}) | system
        }
        [(name, cc, text, environment)] = self.leader.broker.own.query(_STORED, (id,))
        self.expect(
            f"job {f58(id)} is stored as",
            (name, cc, json.loads(text), json.loads(environment), self.said(id, "submit")[0]["flags"]),
            (
                point.name,
                point.cc,
                point.jobspec | {"attributes": attributes},
                point.environment,
                sum(map(FLAGS.__getitem__, flags)),
            ),
        )
        self.expect(f"the milliseconds in the id {f58(id)} are", id >> 24, (self.now - self._began) * 1000)

    @move(0.6)
    def submit_among_good_ones(self) -> None:
        """A sweep's jobspecs are checked by their likeness to the first, which must miss nothing."""
        self.only_if(len(self.active) < MOST_ACTIVE - 1)
        good = jobspec(["true"], duration=1)
        others = [
            (good.replace(b'["true"]', json.dumps(each).encode()), words) for each, words in COMMANDS if words
        ]
        others += [
            (good.replace(b"true", LONG_NAME.encode()), "name is over the limit"),
            (good.replace(b'"version":1', b'"version":2'), "version"),
            (good.replace(b":1}}}", b":[]}}"), "invalid"),
        ]
        for text, words in others:
            body = {"token": self.token(), "jobs": [(0, 2, None), (1, 2, None)], "urgency": 0}
            result = self.ask("job-manager.submit", OWNER, "", b"\n".join([good, text, b"{}"]), **body)
            if len(result["ids"]) != 1 or words not in result["refusal"]:
                self.fail(f"a submission that is due the refusal '{words}' after 1 has {result}")
            self.ask("job-manager.raise", ids=result["ids"])
        self.heard = []

    @move(1)
    def submit_wrongly(self) -> None:
        plain, deep = jobspec(["true"]), json.loads("[" * MOST_DEPTH + "]" * MOST_DEPTH)
        bulk = [0] * MOST_VALUES
        requests: list[tuple[int, bytes, dict[str, Any], str]] = [
            (GUEST, plain, {"urgency": 17}, DENIED),
            (GUEST, plain, {"flags": ["novalidate"]}, DENIED),
            (OWNER, plain, {"jobs": [(0, 1, None), (0, 2, None)]}, "that the request lacks"),
            (OWNER, plain, {"jobs": [(2, 0, None)]}, "that the request lacks"),
            (OWNER, jobspec(["true"] * MOST_VALUES), {}, f"over the limit of {MOST_VALUES} values"),
            (OWNER, jobspec(["true"], site=[*bulk, deep]), {}, "deeper than the limit of 12 (see limits"),
            (OWNER, jobspec(["true"], site=bulk * 9), {}, "invalid jobspec: the document is larger"),
        ]
        for userid, text, body, words in requests:
            body = {"token": self.token(), "jobs": [(0, 1, None)], **body}
            self.ask("job-manager.submit", userid, words, text + b"\n{}", **body)

    @move(1)
    def submit_behind_a_bulky_one(self) -> None:
        """A connection's requests keep their order, and take a turn each. Other users do not wait."""
        self._make_room(MOST_ACTIVE)
        room = BULKY_BYTES - len(jobspec(["true"], site=""))
        bulky, plain = (jobspec(["true"], site="x" * size) + b"\n{}" for size in (room, room - 1))
        body = {"jobs": [(0, 1, None)], "urgency": 0}
        with patch(
            "fluxlite.plugins.job_manager.services.bulky_submissions.LEAST_JOBSPEC_BYTES", BULKY_BYTES
        ):
            *in_lane, other = (
                self.send("job-manager.submit", userid, payload, token=self.token(), **body)
                for userid, payload in [(OWNER, bulky), (OWNER, plain), (OWNER, plain), (GUEST, plain)]
            )
        self.expect("that a submission is taken at once is", other.call.answered, True)
        waiting = len(in_lane)
        while waiting and self.leader.broker.slices:
            self.leader.broker.turn()
            if waiting > (waiting := sum(sent.reply is None for sent in in_lane)) + 1:
                self.fail("two submissions of a slow lane are taken in one turn")
        self.leader.settle()
        ids = [sent.result["ids"][0] for sent in (other, *in_lane)]
        self.expect("the ids of one millisecond are", ids, [*range(ids[0], ids[0] + len(ids))])
        self.heard = []

    @move(1.5)
    def give_up(self) -> None:
        """While its bulky jobspec is being checked."""
        payload = jobspec(["true"], site=[0] * MOST_VALUES) + b"\n{}"
        self.hang_up(self.send("job-manager.submit", OWNER, payload, token=self.token(), jobs=[(0, 1, None)]))

    @move(2)
    def repeat(self) -> None:
        userid, payload, body, result = self.one_of([self._last] if self._last else [])
        if self.chance(0.5):
            self.restart()
            self.leader.settle()
            self.heard = []
        self.expect("a repeat has", self.ask("job-manager.submit", userid, "", payload, **body), result)

    @move(4)
    def cancel_some(self) -> None:
        self.only_if(len(self.active) > 3)
        self.ask("job-manager.raise", ids=list(self.active)[: self.random.choice([2, MOST_ACTIVE])])
        self.pass_s(0.125)

    def compare(self) -> None:
        self.expect("a plugin hears, with no submission,", self.heard, [])
        self.expect("the memos that no plugin hears of are", self.unheard_memos, 0)
