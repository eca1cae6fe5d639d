"""A job's own tasks, from the command to start them to the `finish` entry."""

import signal

from fluxlite.broker.damage import Damaged
from fluxlite.broker.module_context import Host
from fluxlite.broker.timers import Timer
from fluxlite.config.policy import grace_time
from fluxlite.formats import duration, exit_code, idset
from fluxlite.messages import Remote
from fluxlite.messages import exec as protocol
from fluxlite.messages.exec import TASKS, Key, Outcome
from fluxlite.messages.jobs import DAMAGE
from fluxlite.messages.streams import Signalled
from fluxlite.plugins.job_manager.exec.nodes import UNKILLABLE_S, Nodes
from fluxlite.plugins.job_manager.model import events
from fluxlite.plugins.job_manager.model.job import Allocation, Job
from fluxlite.plugins.job_manager.store.jobs import JobStore
from fluxlite.plugins.job_manager.table import JobTable

_START = events.Start()
_KILLED = Outcome(signal.SIGKILL.value, died=True)
_HARMLESS_SIGNALS = (
    signal.SIGCHLD,
    signal.SIGCONT,
    signal.SIGSTOP,
    signal.SIGTSTP,
    signal.SIGURG,
    signal.SIGWINCH,
)


class Tasks:
    def __init__(self, host: Host, table: JobTable, store: JobStore, nodes: Nodes) -> None:
        self.host, self.table, self.store, self.nodes = host, table, store, nodes
        self.runs: dict[int, RealTasks | SimulatedTasks] = {}

    def start(self, job: Job, allocation: Allocation) -> None:
        kind = RealTasks if job.summary.run_duration is None else SimulatedTasks
        self.runs[job.id] = run = kind(self, job, allocation)
        run.begin()

    def stop(self, job: Job) -> None:
        run = self.runs.get(job.id)
        if run is not None:
            run.stop()

    def finish(self, job: Job, finish: events.Finish | None) -> None:
        del self.runs[job.id]
        if finish is None:
            self.table.touch(job)
        else:
            self.table.post(job, finish)


def _stop_signal(job: Job) -> int:
    if job.requeue and job.summary.preempt_signal:
        return job.summary.preempt_signal
    return int(signal.SIGALRM if job.result == "TIMEOUT" else signal.SIGTERM)


class RealTasks:
    def __init__(self, tasks: Tasks, job: Job, allocation: Allocation) -> None:
        self.tasks = tasks
        self.job = job
        self.allocation = allocation
        self.key = Key(job.id, job.attempt, TASKS)
        # Not masks, since each node's report would copy them.
        self.waiting = dict.fromkeys(idset.members(allocation.held & tasks.nodes.real & ~allocation.lost))
        self.unstarted = set(self.waiting)
        self.outcomes: dict[int, Outcome] = {}
        self.patience: Timer | None = None  # Set once they have been told to stop.
        self.in_grace = False

    def begin(self) -> None:
        nodes = self.tasks.nodes
        command = self._command()
        for rank in self.waiting:
            nodes.want(rank, self)
        self._tell_all(command)
        self._finish_if_done()

    def _command(self) -> Remote:
        job, store = self.job, self.tasks.store
        if job.state != "RUN":
            fatal = job.fatal
            cause = (fatal.type, fatal.note) if fatal else None
            return protocol.Stop(self.key, _stop_signal(job), cause, self._grace_left_s())
        try:
            environment = store.document("environments", job.environment_id)
        except Damaged as damage:
            self.tasks.table.raise_exception(job, DAMAGE, str(damage))
            return self._command()
        work = protocol.Tasks(
            job.userid,
            store.jobspec_text(job),
            environment,
            job.cc,
            events.encode_resources(self.allocation.resources),
            job.sweep,
            append=job.appends,
        )
        return protocol.Run(self.key, work, self.tasks.host.now())

    def _grace_left_s(self) -> float | None:
        """For a job that is to be requeued. Its grace time does not outlast its time limit."""
        job, host = self.job, self.tasks.host
        if job.requeue is None:
            return None
        end = job.t_cleanup + grace_time(host.config, job.summary.queue)
        if expiration := self.allocation.resources.expiration:
            end = min(end, expiration)
        return max(end - host.now(), 0.0)

    def commands(self, rank: int, known: bool) -> list[Remote]:
        if rank in self.outcomes:
            return []
        if known and self.job.state == "RUN":
            return [self._time_limit()]
        if self.allocation.t_start and self.job.state == "RUN":
            # It has forgotten tasks that began, so their end was among commits that the journal has lost.
            self.tasks.table.raise_exception(self.job, DAMAGE, "it has run, and its outcome was lost")
        return [self._command()]

    def _tell_all(self, command: Remote) -> None:
        self.tasks.nodes.tell_each(self.waiting, command)

    def stop(self) -> None:
        if self.patience is None:
            host = self.tasks.host
            wait_s = host.config.exec.kill_timeout + (self._grace_left_s() or 0.0) + UNKILLABLE_S
            self.patience = host.call_later(wait_s, self._give_up)
        elif not self.in_grace or self.job.requeue:  # Or else a cancel cuts the grace time short.
            return
        self.in_grace = self.job.requeue is not None
        self._tell_all(self._command())

    def _give_up(self) -> None:
        self.tasks.nodes.give_up_on(self.job, idset.to_ranks(idset.encode(self.waiting)))

    def signal(self, number: int, script: bool = False) -> None:
        self._tell_all(protocol.Signal(self.key, number, script))
        self.tasks.host.send(Signalled(self.job.id, number))

    def extend(self) -> None:
        self._tell_all(self._time_limit())

    def _time_limit(self) -> protocol.Extend:
        return protocol.Extend(self.key, self.allocation.resources.expiration, self.tasks.host.now())

    def started(self, rank: int) -> None:
        self.unstarted.discard(rank)
        if not self.unstarted and not self.allocation.t_start:
            self.tasks.table.post(self.job, _START)

    def ended(self, rank: int, outcome: Outcome) -> None:
        if rank in self.outcomes:
            return
        if outcome.died:
            where = self.tasks.host.place.hosts[rank]
            note = f"the job shell on {where} (rank {rank}) died" + (
                f": {outcome.note}" if outcome.note else ""
            )
            self.tasks.table.raise_exception(self.job, "exec", note)
        elif outcome.began:
            if self.job.state == "RUN":
                self.started(rank)
        elif self.job.state == "RUN":
            self.tasks.table.raise_exception(self.job, "exec", outcome.note or "its tasks did not start")
        self.outcomes[rank] = outcome
        self.waiting.pop(rank, None)
        self._finish_if_done()

    def lose(self, rank: int) -> None:
        self.tasks.nodes.disown(rank, self.key)
        self.outcomes.setdefault(rank, _KILLED)
        self.waiting.pop(rank, None)
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self.waiting:
            return
        if self.patience is not None:
            self.patience.cancel()
        self.tasks.nodes.all_done_with(self.outcomes, self.key)
        self.tasks.finish(self.job, self._finish_entry())

    def _finish_entry(self) -> events.Finish | None:
        """None if nothing was ever spawned."""
        outcomes = [outcome for outcome in self.outcomes.values() if outcome.began]
        if self.allocation.lost & self.tasks.nodes.real or (self.allocation.t_start and not outcomes):
            outcomes.append(_KILLED)
        if not outcomes:
            return None
        status, cpu_time, max_rss = 0, 0.0, 0
        for outcome in outcomes:
            status = max(status, outcome.status, key=exit_code.of_status)
            cpu_time += outcome.cpu_time
            max_rss = max(max_rss, outcome.max_rss)
        fatal = self.job.fatal
        if fatal is not None and fatal.wait_status is not None:
            status = fatal.wait_status
        return events.Finish(status, round(cpu_time * 1e6) / 1e6, max_rss)


class SimulatedTasks:
    """`system.exec.test.run_duration`: a timer stands in for the processes, and all else is real."""

    __slots__ = ("allocation", "job", "tasks", "timer")

    timer: Timer

    def __init__(self, tasks: Tasks, job: Job, allocation: Allocation) -> None:
        self.tasks = tasks
        self.job = job
        self.allocation = allocation

    def begin(self) -> None:
        if not self.allocation.t_start:
            self.tasks.table.post(self.job, _START)
        self._set_timer()

    def _set_timer(self) -> None:
        host, allocation = self.tasks.host, self.allocation
        end, expiration = (
            allocation.t_start + (self.job.summary.run_duration or 0.0),
            allocation.resources.expiration,
        )
        if 0 < expiration < end:
            self.timer = host.call_later(expiration - host.now(), self._time_out)
        else:
            self.timer = host.call_later(end - host.now(), self._end, 0)

    def _time_out(self) -> None:
        limit_s = self.job.summary.duration
        whose = "its reservation" if self.job.summary.reservation else "the instance"
        note = f"the time limit of {duration.encode(limit_s) if limit_s else whose} has passed"
        self.tasks.table.raise_exception(self.job, "timeout", note)

    def _end(self, status: int) -> None:
        self.timer.cancel()
        self.tasks.finish(self.job, events.Finish(status))

    def stop(self) -> None:
        self._end(_stop_signal(self.job))

    def signal(self, number: int, script: bool = False) -> None:
        if number not in _HARMLESS_SIGNALS:
            self._end(number)

    def extend(self) -> None:
        self.timer.cancel()
        self._set_timer()
