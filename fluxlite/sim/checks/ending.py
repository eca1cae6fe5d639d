"""What must hold once the faults have stopped: all is done, nothing is left, and nothing was skipped."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fluxlite.formats import idset
from fluxlite.formats.jobid import f58
from fluxlite.formats.rank_mask import ALL_RANKS
from fluxlite.messages.exec import TASKS, Key
from fluxlite.messages.jobs import Allocations
from fluxlite.messages.resource import GetAvailability, WhyDown
from fluxlite.messages.sched import Estimates
from fluxlite.output_records import AT_CUT, HEADER
from fluxlite.sim.cluster.trace import key_text
from fluxlite.sim.cluster.world import World
from fluxlite.sim.eventlogs.history import Violation

RECOVERY_S = 45.0  # By then every outage is over, and every node linked again.


def unfinished(world: World) -> Iterator[Violation]:
    """Each of these is to be expected for a while. The likeliest causes come first."""
    leader, scheduler = world.leader, world.checker.scheduler()
    if leader is None or scheduler is None or (view := leader.ask(GetAvailability())) is None:
        yield Violation("progress", "the leader or one of its modules is not running")
        return
    if "job-list" not in leader.modules:
        yield Violation("progress", "job-list is not running")
    for state in "CLEANUP", "RUN":
        yield from _stranded(world, state)
    for cause, ranks in (leader.ask(WhyDown(ALL_RANKS)) or {}).items():
        if cause != "excluded":
            yield Violation("progress", f"rank {idset.from_mask(ranks)} stays down: {cause}")
    for rank, node in enumerate(world.checker.nodes):
        if key := node.drain_due:
            yield Violation("I6", f"{key_text(key)} failed on rank {rank}, which was not drained", (key.job,))
    for rank, gpus in view.missing_gpus.items():
        yield Violation("I3", f"rank {rank} has GPU {idset.from_mask(gpus)}, and the leader does not know")
    for holding in [*(leader.ask(Allocations()) or ()), *scheduler.holdings.values()]:
        yield Violation("progress", f"what job {f58(holding.job)} had is never freed", (holding.job,))
    for state in "SCHED", "PRIORITY", "DEPEND":
        yield from _stranded(world, state)
    for job in [*scheduler.backlog.requests, *scheduler.set_aside, *(leader.ask(Estimates()) or ())]:
        yield Violation("I4", f"the scheduler still plans for job {f58(job)}, which has ended", (job,))
    for machine in world.machines:
        for shell in machine.shells.values():
            if shell.run is not None:
                key = shell.run.key
                yield Violation(
                    "progress", f"a shell on rank {machine.rank} keeps {key_text(key)}", (key.job,)
                )
    yield from world.checker.sweeps.unfinished()
    for request in world.clients.open:
        yield Violation("progress", f"{request.topic} {request.body} is never answered")


def _stranded(world: World, state: str) -> Iterator[Violation]:
    for job in world.checker.active.values():
        if job.state == state:
            yield Violation("progress", f"job {f58(job.id)} is stranded in {state}", (job.id,))


def unstopped(world: World, faults_stopped: float) -> Iterator[Violation]:
    """The job manager gives up on a node in the end, which would hide that a `Stop` had been lost."""
    checker = world.checker
    for node in checker.nodes:
        for run in node.living:
            attempt = checker.attempt(run.key)
            if run.stopping or not run.running or attempt is None or attempt.t_fatal is None:
                continue
            prolog = (
                checker.stages.of(attempt, "prolog") if run.key.unit.startswith("prolog:perilog") else None
            )
            due = run.key.unit == TASKS or (prolog is not None and prolog.cancel_on_exception is not False)
            if due and world.clock.now > max(attempt.t_fatal, faults_stopped) + RECOVERY_S:
                text = f"{key_text(run.key)} was never told to stop on rank {run.rank}"
                yield Violation("I7", text, (attempt.job,))


def omissions(world: World) -> Iterator[Violation]:
    yield from _skipped_epilogs(world)
    yield from _damaged_output(world)
    yield from world.checker.audit.unmet_dependencies()
    yield from world.checker.sweeps.miscounted()


def _skipped_epilogs(world: World) -> Iterator[Violation]:
    """Wherever a job's prolog or tasks ran, so did each of its epilogs. Twice is caught at the spawn."""
    checker = world.checker
    for key, rank in checker.runs:
        attempt = checker.attempt(key)
        if attempt is None or not (key.unit == TASKS or key.unit.startswith("prolog")):
            continue
        stage = checker.stages.of(attempt, "epilog")
        if (
            stage is None
            or not attempt.resources.ranks >> rank & 1
            or (stage.cancel_on_exception and attempt.fatal)
        ):
            continue
        due_on = rank if stage.units or stage.per_rank else 0
        for name in _units_in(stage.units) if stage.units else ["job-manager.epilog"]:
            epilog = Key(key.job, key.attempt, f"epilog:perilog:{name}")
            # A node on which an epilog has failed is drained, and may skip those that require it.
            failed = attempt.failed_ranks >> due_on & 1 or (epilog, due_on) in checker.unspawned
            if (epilog, due_on) not in checker.runs and not failed:
                yield Violation("I1", f"{key_text(epilog)} never ran on rank {due_on}", (key.job,))


@cache
def _units_in(folder: str) -> list[str]:
    return sorted(path.name for path in Path(folder).glob("*.service"))


def _damaged_output(world: World) -> Iterator[Violation]:
    """Only a shell that was destroyed may have lost the end of its output."""
    stored: defaultdict[tuple[int, int, int], bytes] = defaultdict(bytes)
    kept = {id for (id,) in world.disk.database.execute("SELECT id FROM jobs")}
    kept -= world.disk.output.told_lost
    for job, file in world.disk.output.files.items():
        offset = 0
        while offset + HEADER.size <= len(file) and job in kept:
            length, attempt, rank, sequence, _, _ = HEADER.unpack_from(file, offset)
            offset += HEADER.size + length
            if not attempt or offset > len(file):  # A power cut has left zeros, or half a record.
                break
            if sequence == AT_CUT:
                kept.discard(job)
                break
            stored[job, attempt, rank] += file[offset - length : offset]
    for (key, rank), run in world.checker.runs.items():
        if key.unit != TASKS or key.job not in kept:
            continue
        found, attempt_run = stored[key.job, key.attempt, rank], world.checker.attempt(key)
        whole = run.reports.ended and attempt_run and not attempt_run.lost >> rank & 1
        if found != run.written if whole else not run.written.startswith(found):
            text = f"{key_text(key)} wrote {run.written!r} on rank {rank}, and {found!r} is stored"
            yield Violation("I9" if world.disk.output.has_failed else "I7", text, (key.job,))
