"""notify, with a mail command that takes its time, fails or hangs."""

import subprocess
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from fluxlite.jobtap import ResourceSet, SweepCounts
from fluxlite.plugins.jobtap.notify import Notify
from fluxlite.sim.trials.plugins.base import Job, PluginTrial
from fluxlite.sim.trials.trial import Note, expect, move

MOST_WAITING = 2
NAMES = {1: "ann", 2: "bob"}  # User 3 has none.
WISHES = "", "end", "end", "fail", "never"


@dataclass(eq=False)
class EndedJob(Job):
    notify: str = ""
    sweep: object = None
    index: int | None = None
    name: str = "fit"
    result: str = "COMPLETED"
    exception: str | None = None
    cwd: str = "/work"


class Hung(Exception):
    """The timeout has passed."""


@dataclass
class Mail:
    userid: int
    subject: str
    body: str
    omitted: int = 0


class NotifyTrial(PluginTrial):
    """It stands in for trio too, and takes the plugin's one task a step at a time."""

    moves, per_seed = 50, 1

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.shrink("plugins.jobtap.notify.MOST_WAITING", MOST_WAITING)
        at_exit.enter_context(patch("fluxlite.plugins.jobtap.notify.trio", self))
        self.to_thread = self
        self.outbox: list[Mail] = []
        self.tasks: list[Callable[[], Coroutine[Any, Any, object]]] = []
        self.when, self.timeout_s = random.choice(["end", "fail", "never"]), random.choice([0, 60])
        self.reload()

    def start_task(self, task: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self.tasks.append(task)

    def log(self, text: str) -> None:
        self.effects.append(("log", text))

    @contextmanager
    def move_on_after(self, seconds: float) -> Iterator[None]:
        expect("plugins", "the timeout", seconds, self.timeout_s or float("inf"))
        with suppress(Hung):
            yield

    async def run_sync(self, look_up: object, userid: int, abandon_on_cancel: bool) -> object:
        expect("liveness", "a look-up that hangs is abandoned", abandon_on_cancel, True)
        return SimpleNamespace(pw_name=NAMES[userid])

    async def run_process(self, argv: list[str], stdin: bytes, **options: object) -> object:
        self.effects.append(("run", argv, stdin.decode(), options))
        if isinstance(self._ending, Exception):
            raise self._ending
        return subprocess.CompletedProcess(argv, self._ending, None, b"no route\n")

    def _tell(self, userid: int, wish: str, is_ok: bool, subject: str, body: list[str]) -> None:
        if (wish or self.when) not in ("end", "" if is_ok else "fail"):
            return
        theirs = [mail for mail in self.outbox if mail.userid == userid]
        if len(theirs) < MOST_WAITING:
            self.outbox.append(Mail(userid, subject, "".join(f"{line}\n" for line in body if line)))
            return
        if not (last := theirs[-1]).omitted:
            self.outbox.append(last := Mail(userid, "", "`fluxlite jobs -a` lists them.\n"))
        last.omitted += 1
        last.subject = f"Ended too fast to tell of one by one: {last.omitted} more of your jobs and sweeps"

    def compare(self) -> None:
        super().compare()
        found = self.call("plugin.query"), len(self.tasks)
        expect("lasting", "the messages and tasks", found, ({"waiting": len(self.outbox)}, bool(self.outbox)))

    @move(4)
    def job_ends(self) -> None:
        choice = self.random.choice
        job = self.add_job(EndedJob, userid=choice([1, 1, 2, 3]), notify=choice(WISHES))
        self.call("job.new", job)
        self.clock += 90
        if ran := self.chance(0.5):
            job.R = ResourceSet((), "n3")
        else:
            job.result, job.exception = "CANCELED", "cancel"
        body = [f"Job: {job.f58}", "Name: fit", f"Result: {job.result}", "" if ran else "Exception: cancel"]
        body += ["Folder: /work", "Nodes: n3" * ran, "Since its submission: 1.5m"]
        self._tell(job.userid, job.notify, ran, f"Job {job.f58} (fit): {job.result}", body)
        self.call("job.state.inactive", self.active.pop(job.id))

    @move(2)
    def sweep_ends(self) -> None:
        """Its jobs say whether to tell, even if they ended before a reload, or are purged."""
        job = self.add_job(EndedJob, notify=self.random.choice(WISHES), index=0)
        failed, is_cut = self.random.randrange(2), self.chance(0.3)
        counts = SweepCounts(3, 0, 0, 3 - failed, failed, 0, 0, failed, 0)
        is_ok = not failed and not is_cut
        job.sweep = SimpleNamespace(
            id=job.id, f58="f0", name="fit", userid=1, counts=counts, cut_short=is_cut, ok=is_ok
        )
        if self.chance(0.5):
            self.call("job.new", job)
            self.call("job.state.inactive", self.active.pop(job.id))
        elif self.chance(0.2):
            self.active.pop(job.id).notify = ""
        body = ["Sweep: f0", "Name: fit", "Points: 3" + ", and its submission was cut short" * is_cut]
        body += [
            f"Completed: {3 - failed}",
            *["Failed: 1", "To run the rest again: fluxlite sweep resubmit f0"] * failed,
        ]
        self._tell(1, job.notify, is_ok, f"Sweep f0 (fit): {3 - failed} of 3 completed", body)
        self.call("sweep.ended", job.sweep)
        self.active.pop(job.id, None)

    @move(3)
    def send(self) -> None:
        if not self.outbox:
            return
        endings: list[tuple[int | Exception, str]] = [
            (0, ""),
            (0, ""),
            (1, "mail exited with 1: no route"),
            (OSError("no such file"), "cannot run mail: no such file"),
            *[(Hung(), "mail did not finish in 1m")] * bool(self.timeout_s),
        ]
        mail, (self._ending, failure) = self.outbox.pop(0), self.random.choice(endings)
        if name := NAMES.get(mail.userid):
            options = {
                "stdout": subprocess.DEVNULL,
                "capture_stderr": True,
                "check": False,
                "start_new_session": True,
            }
            self.due.append(("run", ["mail", "-s", mail.subject, f"{name}@site"], mail.body, options))
        if failure := failure if name else "that user has no name here":
            self.due.append(("log", f"user {mail.userid} was not told of '{mail.subject}': {failure}"))
        with suppress(StopIteration):
            self.tasks.pop()().send(None)

    @move(1)
    def reload(self) -> None:
        self.tasks.clear()
        command = ["mail", "-s", "{subject}", "{user}@site"]
        self.load(Notify, command=command, when=self.when, timeout=self.timeout_s)
        refusal = self.refusal(self.load, Notify, command=["sh", "-c", "mail -s {subject}"])
        expect("access", "a user's text within an argument is refused", bool(refusal), True)
