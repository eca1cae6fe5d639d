"""perilog: the prolog and the epilog of [job-manager], each a command, or a folder of units or scripts.

Each step has a hold, so the eventlog says how far a job has got, and `advance` can be called at any
time. That is all there is to a restart or a reload: finished holds come back closed, and a unit
that is asked for again does not run twice.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from fluxlite.jobtap import Config, Hold, Job, Outcome, Plugin, Reject, on
from fluxlite.notation import FormatError, format_idset, ids_in_mask, parse_idset
from fluxlite.plugins.jobtap.perilog.plan import Kind, Plan, Step, make_plan

EXIT_FAILURE = 1 << 8  # As a wait status.


class Perilog(Plugin):
    def __init__(self) -> None:
        self.plans: dict[Kind, Plan] = {}
        self.under_way: dict[tuple[int, Kind], dict[str, Hold]] = {}

    def failed(self) -> dict[int, dict[str, str]]:
        """By job and then by unit, the ranks where an epilog has failed, while others are still to run."""
        return self.instance.saved("failed", dict[int, dict[str, str]]) or {}

    @on("conf.update")
    def configure(self, config: Config) -> None:
        plans: dict[Kind, Plan] = {}
        kind: Kind
        for kind in "prolog", "epilog":
            if (stage := getattr(config.job_manager, kind)) is not None:
                try:
                    plans[kind] = make_plan(kind, stage, self.instance.warn)
                except FormatError as error:
                    raise Reject(f"job-manager.{kind}: {error}") from None
        self.plans = plans
        self.instance.listen("prolog" in plans, self.prolog)
        self.instance.listen("epilog" in plans, self.epilog)
        self.instance.listen(bool(plans or self.under_way or self.failed()), self.freed)

    @on("job.prolog")
    def prolog(self, job: Job) -> None:
        self.advance(job, self.plans["prolog"])

    @on("job.epilog")
    def epilog(self, job: Job) -> None:
        self.advance(job, self.plans["epilog"])

    @on("job.event.free")
    def freed(self, job: Job, context: Mapping[str, Any]) -> None:
        """This plugin may not have seen the last unit end: it was reloaded, or the unit is gone."""
        self.under_way.pop((job.id, "prolog"), None)
        self.under_way.pop((job.id, "epilog"), None)
        self.forget_failures(job)

    def forget_failures(self, job: Job) -> None:
        if job.id in (failed := self.failed()):
            del failed[job.id]
            self.instance.save("failed", failed)

    def advance(self, job: Job, plan: Plan) -> None:
        """Start every step whose turn has come. A job keeps its plan if the configuration changes."""
        holds = self.under_way.setdefault((job.id, plan.kind), {})
        for step in plan.steps:
            name = step.unit.name
            if name not in holds and all(other in holds and not holds[other].open for other in step.after):
                # Once a prolog has failed the job, the holds of the others are born closed.
                holds[name] = job.hold(plan.kind, name, cancel_on_exception=plan.cancel_on_exception)
                if holds[name].open:
                    self.start(job, plan, step, holds[name])
        if not any(hold.open for hold in holds.values()):
            del self.under_way[job.id, plan.kind]
            if plan.kind == "epilog":
                self.forget_failures(job)

    def start(self, job: Job, plan: Plan, step: Step, hold: Hold) -> None:
        skipped = {
            rank: Outcome(EXIT_FAILURE, f"not run, since {other} failed", began=False)
            for other, ranks in self.failed().get(job.id, {}).items()
            if other in step.requires
            for rank in parse_idset(ranks)
        }
        ranks = [rank for rank in job.ranks if rank not in skipped] if plan.per_rank else [0]
        done = partial(self.ended, job, plan, step, hold, skipped)
        hold.run(step.unit, done, ranks, last=step.last and plan.per_rank)

    def ended(
        self,
        job: Job,
        plan: Plan,
        step: Step,
        hold: Hold,
        skipped: Mapping[int, Outcome],
        failures: Mapping[int, Outcome],
    ) -> None:
        name = step.unit.name
        if plan.per_rank:  # A command on rank 0 says nothing about a node.
            what = f"{plan.kind} {name}" if _is_of_folder(name) else plan.kind
            for cause, ranks in _by_cause(failures).items():
                self.instance.drain(ranks, f"{what} {cause} for job {job.f58}")
        if faults := {**failures, **skipped}:
            first = next(iter(faults.values()))
            note = ": ".join(filter(None, [step.identifier, first.note or f"it {_cause(first)}"]))
            hold.finish(first.status or EXIT_FAILURE, note, sorted(faults))
        else:
            hold.finish()
        unmet = job.ranks if hold.cancelled and hold.status else sorted(faults)  # It may be half done on any.
        if unmet and plan.kind == "epilog" and not step.last:
            failed = self.failed()
            failed.setdefault(job.id, {})[name] = format_idset(unmet)
            self.instance.save("failed", failed)
        self.advance(job, plan)

    @on("job.event.epilog-finish")
    def abandoned(self, job: Job, context: Mapping[str, Any]) -> None:
        """A unit that has left the folder by a restart is stopped, and finished with no ranks to blame."""
        name, is_ours = context["description"], context.get("plugin") == "perilog"
        cut_short = context["status"] == EXIT_FAILURE and not context.get("ranks")
        if is_ours and cut_short and _is_of_folder(name) and job.held:
            self.instance.drain(ids_in_mask(job.held.ranks), f"epilog {name} was cut short for job {job.f58}")

    @on("plugin.query")
    def query(self) -> dict[str, object]:
        return {
            kind: {
                step.unit.name: {"description": step.description, "after": step.after} for step in plan.steps
            }
            for kind, plan in self.plans.items()
        }


def _is_of_folder(name: str) -> bool:
    return name not in ("job-manager.prolog", "job-manager.epilog")


def _by_cause(failures: Mapping[int, Outcome]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, outcome in failures.items():
        ranks.setdefault(_cause(outcome), []).append(rank)
    return ranks


def _cause(outcome: Outcome) -> str:
    if outcome.timed_out:
        return "timed out"
    if outcome.died or not outcome.began:
        return "was cut short"
    if os.WIFSIGNALED(outcome.status):
        return f"failed with signal {os.WTERMSIG(outcome.status)}"
    return f"failed with exit code {os.WEXITSTATUS(outcome.status)}"
