"""What a run of seeds has tried, and what it has found."""

from collections import Counter
from collections.abc import Callable, Mapping

from fluxlite.broker.virtual import EPOCH
from fluxlite.errors import Error
from fluxlite.formats import eventlog, jobid
from fluxlite.formats.text import printable
from fluxlite.sim.cluster.trace import entry_text
from fluxlite.sim.faults import FAULTS
from fluxlite.sim.seeds import SeedResult

REFUSALS_SHOWN = 3


class Report:
    def __init__(self) -> None:
        self.seeds = 0
        self.trials = 0
        self.seconds = 0.0
        self.failures: list[dict[str, object]] = []
        self.faults = Counter(dict.fromkeys(FAULTS, 0))  # So that one which never happens is seen.
        self.entries = Counter[str]()
        self.calls = Counter[str]()
        self.marked = Counter[str]()
        self.refusals = Counter[str]()

    def add(self, result: SeedResult, replay_command: Callable[[int], str]) -> str | None:
        """Returns the report on the seed, if it has failed."""
        self.seeds += 1
        self.trials += result.trials
        self.seconds += result.seconds
        self.faults.update(result.injected)
        self.entries.update(result.reached)
        self.calls.update(result.calls)
        self.marked.update(result.marked)
        self.refusals.update(result.refusals)
        if result.violation is None:
            return None
        command = replay_command(result.seed)
        self.failures.append({"seed": result.seed, **result.violation._asdict(), "replay": command})
        lines = f"Seed {result.seed} breaks {result.violation}".splitlines()
        for job, text in result.eventlogs.items():
            lines += ["", f"The eventlog of {jobid.f58(job)}:"]
            lines += [
                f"{entry.timestamp - EPOCH:9.4f} {entry_text(entry)}" for entry in eventlog.decode(text)
            ]
        return "\n".join(map(printable, [*lines, "", f"To replay it: {command}", ""]))

    def check_coverage(self) -> None:
        """Raises `Error` if the seeds have passed only because they tested nothing."""
        gaps = [f"no job was accepted with {option}" for option, count in self.marked.items() if not count]
        gaps += [] if self.entries["start"] or self.trials else ["no job started, so nothing was tested"]
        if gaps and not self.failures:
            causes = [f"the commonest refusal was: {cause}" for cause, _ in self.refusals.most_common(1)]
            raise Error("; ".join([gaps[0], *causes]))

    def summary(self) -> str:
        if self.failures:
            return (
                f"{len(self.failures)} of {self.seeds} seeds failed" if self.seeds > 1 else "The seed failed"
            )
        lines = [
            *_table("Faults that struck", self.faults, columns=2),
            *_table("Eventlog entries", dict(sorted(self.entries.items())), columns=2),
            *_table("Commonest refusals of a submission", self._commonest_refusals(), columns=1),
            *_table("Calls of the plugins (a callback with none was not tested)", self.calls, columns=1),
        ]
        seeds = f"{self.seeds} seed{'s' * (self.seeds > 1)}"
        clusters = f"{self.entries['submit']} jobs, {self.seconds:.0f} virtual seconds"
        trials = f"{self.trials} trial{'s' * (self.trials > 1)} of one core alone"
        if self.trials and not self.seconds:
            return f"Passed {seeds}: {trials}"
        return "\n".join([*lines, f"Passed {seeds}: {clusters}{f', and {trials}' * bool(self.trials)}"])

    def to_json(self) -> dict[str, object]:
        return {
            "seeds": self.seeds,
            "trials": self.trials,
            "failures": self.failures,
            "faults": self.faults,
            "entries": self.entries,
            "refusals": self._commonest_refusals(),
            "calls": self.calls,
        }

    def _commonest_refusals(self) -> dict[str, int]:
        return dict(self.refusals.most_common(REFUSALS_SHOWN))


def _table(title: str, counts: Mapping[str, int], columns: int) -> list[str]:
    cells = [f"{count:>9}  {printable(name):<28}" for name, count in counts.items()]
    rows = -(-len(cells) // columns)
    return [f"{title}:", *("".join(cells[row::rows]).rstrip() for row in range(rows)), ""] if cells else []
