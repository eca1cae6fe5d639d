"""Invariant I9: whatever happens to its state folder, an instance has every job or says what it lacks.

A real job manager works on a real journal, in this process. A copy of its folder is what a crash would leave.
"""

import os
import random
import re
import shutil
import time
from collections import Counter
from contextlib import closing

import pytest
from job_manager import leader_rig
from job_manager.leader_rig import jobspec

from fluxlite.broker import reserve
from fluxlite.broker.core import Broker
from fluxlite.broker.damage import Damaged
from fluxlite.broker.virtual import VirtualBroker, VirtualRuntime
from fluxlite.errors import Error
from fluxlite.formats.jobid import f58, parse
from fluxlite.instance import backup, journal_checks, recovery
from fluxlite.messages.exec import TASKS, Key, Started

ROUNDS = int(os.environ.get("FLUXLITE_TEST_DAMAGES", 300))
JOURNAL, LOG, WITNESS = FILES = "journal.db", "journal.db-wal", "witness"
NODES = 2


class Leader(leader_rig.Leader):
    def __init__(self, folder):
        self.warnings = []
        self.journal = journal_checks.open_checked(str(folder), persistent=True, warn=self.warnings.append)
        self.database = self.journal.database
        self.database.execute("PRAGMA synchronous = OFF")
        self.size, self.config, self.sent = NODES, leader_rig.configuration({}), []
        self.runtime, self._tokens = VirtualRuntime(), iter(lambda: os.urandom(8).hex(), None)
        self.runtime.clock = time.time()
        try:
            self.restart(self.journal, persistent=True)
        except BaseException:
            self.close()
            raise

    def close(self):
        self.journal.close()

    def greet(self):
        for rank in range(NODES):
            self.hello(rank)

    def runs(self):
        return [(rank, key) for rank, kind, key in self.commands() if kind == "Run"]

    def finish_all(self):
        """Returns the jobs that ran."""
        ran = []
        while commands := [command for command in self.commands() if command[1] != "Forget"]:
            for rank, kind, key in commands:
                self.end(key, ranks=[rank], began=kind == "Run")
                ran += [key.job] * (kind == "Run")
        return ran

    def eventlogs(self):
        return dict(self.database.execute("SELECT id, CAST(eventlog AS BLOB) FROM jobs"))


class Crashed:
    """Old history is in the journal's own file. Jobs that were pending there have run since, in its log."""

    def __init__(self, folder):
        live, self.folder = folder / "live", folder / "crashed"
        live.mkdir()
        with closing(Leader(live)) as leader:
            leader.greet()
            leader.advance(1)
            for number in range(6):
                leader.submit_all(jobspec(command=["old", str(number)]), 5)
            self.ran = leader.finish_all()
            leader.call("queue.set", {"started": False})
            self.late = leader.submit_all(jobspec(command=["late"]), 5)["ids"]
            leader.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            leader.call("queue.set", {"started": True})
            self.ran += leader.finish_all()
            self.running = leader.submit(jobspec(nodes=NODES, retry=2))
            leader.post(*(Started(rank, key) for rank, key in leader.runs()))
            self.ran.append(self.running)
            self.waiting = leader.submit(
                jobspec(dependencies=[{"scheme": "afterany", "value": str(self.running)}])
            )
            self.pending = leader.submit()
            self.eventlogs = leader.eventlogs()
            shutil.copytree(live, self.folder, ignore=shutil.ignore_patterns("reserve"))

    def copy(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        return shutil.copytree(self.folder, folder)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    return Crashed(tmp_path_factory.mktemp("damage"))


@pytest.fixture
def folder(crashed, tmp_path):
    return crashed.copy(tmp_path / "state")


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset, bit=0):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1 << bit]))


def listed(report, word):
    return [parse(id) for id in re.findall(rf"^{word} (\S+)", report, re.MULTILINE)]


def damage_at_random(chance, folder):
    path = folder / chance.choices(FILES, [10, 6, 1])[0]
    data = path.read_bytes()
    offset = chance.randrange(len(data))
    while not data[offset] and chance.random() < 0.95:  # Most of a small journal is empty.
        offset = chance.randrange(len(data))
    match how := chance.choices(["bit", "noise", "block", "cut", "removed"], [8, 4, 4, 2, 1])[0]:
        case "bit":
            flip(path, offset, chance.randrange(8))
        case "noise":
            overwrite(path, offset, chance.randbytes(chance.randint(1, 64)))
        case "block":
            overwrite(path, offset - offset % 512, bytes(chance.choice([512, 4096])))
        case "cut":
            os.truncate(path, offset)
        case "removed":
            path.unlink()
    return f"{how} at {offset} of {path.name}"


def start_after_damage(crashed, folder):
    """Returns what became of it, having checked that nothing is lost in silence or runs again."""
    try:
        with closing(Leader(folder)) as leader:
            if leader.journal.damage is None:
                assert leader.eventlogs() == crashed.eventlogs
                return "whole"
    except Error as error:
        assert journal_checks.damage_behind(error) or "newer than" in str(error)
        if "newer than" in str(error):
            return "taken for a newer release's"
    report = recovery.recover(str(folder))
    with closing(Leader(folder)) as leader:
        assert leader.journal.damage is None and not leader.warnings
        found = leader.eventlogs()
        missing = crashed.eventlogs.keys() - found.keys() - set(listed(report, "lost"))
        stale = [id for id in found if not found[id].startswith(crashed.eventlogs[id])]
        assert not stale or "last commits" in report
        assert not missing or "last commits" in report or "in all" in report or "table jobs" in report
        leader.greet()
        leader.advance(2)
        new = leader.submit()
        leader.call("queue.set", {"started": True})
        ran = leader.finish_all()
        assert new in ran and not {*ran} & {*crashed.ran}
    return "recovered in part" if missing or listed(report, "lost") else "recovered"


def test_after_random_damage_every_job_is_there_or_its_loss_is_told(crashed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 4096)
    outcomes = Counter()
    for seed in range(ROUNDS):
        folder = crashed.copy(tmp_path / "state")
        damage = damage_at_random(random.Random(seed), folder)
        try:
            outcomes[start_after_damage(crashed, folder)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {damage}")
            raise
    print(outcomes)
    assert min(outcomes[name] for name in ("whole", "recovered", "recovered in part")) > ROUNDS // 30


def test_one_changed_byte_in_the_log_is_refused_and_loses_no_job(crashed, folder):
    flip(folder / LOG, 200)
    before = {name: (folder / name).read_bytes() for name in FILES}
    with pytest.raises(Damaged, match="write-ahead log"):
        Leader(folder)
    assert before == {name: (folder / name).read_bytes() for name in FILES}
    report = recovery.recover(str(folder))
    assert (listed(report, "held"), listed(report, "running"), listed(report, "lost")) == (
        [crashed.waiting, crashed.pending],
        [crashed.running],
        [],
    )
    assert (folder / "damaged-1" / LOG).read_bytes() == before[LOG]
    with closing(Leader(folder)) as leader:
        key = Key(crashed.running, 1, TASKS)
        for rank in range(NODES):
            leader.hello(rank, key)
        leader.end(key, ranks=range(NODES))
        assert leader.column(crashed.running, "result") == "COMPLETED" and leader.finish_all() == []
        assert "may have run" in leader.call("job-manager.why", {"id": crashed.pending})
        leader.call("job-manager.urgency", {"id": crashed.pending, "urgency": 16})
        assert leader.finish_all() == [crashed.pending]


def test_without_the_log_jobs_that_may_have_run_are_held_and_output_is_kept(crashed, folder):
    (folder / LOG).unlink()
    (folder / "output").mkdir()
    for id in crashed.late[0], crashed.running:
        (folder / "output" / str(id)).write_text("evidence")
    report = recovery.recover(str(folder))
    assert (listed(report, "held"), listed(report, "lost")) == (crashed.late, [crashed.running])
    assert re.search(f"held {f58(crashed.late[0])} .*it has run", report)
    assert len(os.listdir(folder / "damaged-1/output")) == 2
    with closing(Leader(folder)) as leader:
        leader.advance(2)
        assert leader.submit() > crashed.running


def test_a_site_s_table_is_not_taken_for_damaged_by_the_order_of_its_columns(tmp_path):
    (folder := tmp_path / "state").mkdir()
    with closing(Leader(folder)) as leader:
        leader.database.executescript("""
            CREATE TABLE site (day INTEGER NOT NULL, used REAL NOT NULL, who TEXT NOT NULL,
                PRIMARY KEY (day, who)) WITHOUT ROWID;
            INSERT INTO site VALUES (1, 2.5, 'alice');
        """)
    Leader(folder).close()
    backup.write(str(tmp_path / "backup.tar"), str(folder))


def test_a_log_without_its_journal_is_refused(folder):
    (folder / JOURNAL).unlink()
    with pytest.raises(Damaged, match="missing, and its write-ahead log"):
        Leader(folder)


@pytest.mark.parametrize("moves", range(3))
def test_a_recovery_that_is_interrupted_is_refused_and_can_be_run_again(crashed, folder, monkeypatch, moves):
    flip(folder / LOG, 200)
    left, move = iter(range(moves)), shutil.move
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(shutil, "move", lambda *paths: (next(left), move(*paths)))
        recovery.recover(str(folder))
    with pytest.raises(Damaged, match="interrupted"):
        Leader(folder)
    assert listed(recovery.recover(str(folder)), "held") == [crashed.waiting, crashed.pending]
    with closing(Leader(folder)) as leader:
        assert leader.eventlogs().keys() == crashed.eventlogs.keys()


def test_damaged_old_history_fails_a_purge_and_a_dump_and_nothing_else(crashed, folder, monkeypatch):
    Leader(folder).close()
    data = (folder / JOURNAL).read_bytes()
    overwrite(
        folder / JOURNAL,
        data.index(b'"name":"clean"', data.index(b'"name":"clean"') + 9000) // 4096 * 4096,
        bytes(4096),
    )
    with pytest.raises(Error, match=r"no backup was written.*is damaged"):
        backup.write(str(folder.parent / "backup.tar"), str(folder))
    assert os.listdir(folder.parent) == ["state"]
    monkeypatch.setattr(journal_checks, "CHECKED_JOURNAL_BYTES", 0)
    with closing(Leader(folder)) as leader:
        leader.greet()
        with pytest.raises(Error, match="damaged"):
            leader.call("job-manager.purge", {"num_limit": 0})
        new = leader.submit()
        assert {new, crashed.pending} <= {*leader.finish_all()}
    report = recovery.recover(str(folder))
    assert 0 < len(listed(report, "lost")) < 10 and not listed(report, "held")


class Beside:
    """Pending jobs among old history, in a journal that is too large for a start to check it all."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(journal_checks, "CHECKED_JOURNAL_BYTES", 0)
        monkeypatch.setattr(VirtualBroker, "fail", Broker.fail)  # It restarts the module.
        with closing(Leader(folder)) as leader:
            leader.greet()
            leader.submit_all(jobspec(), 30)
            leader.finish_all()
            self.old = leader.submit_all(jobspec(command=["old neighbour"]), 9)["ids"]
            leader.finish_all()
            leader.call("queue.set", {"started": False})
            self.pending = leader.submit_all(jobspec(command=["pending neighbour"]), 20)["ids"]
            leader.database.execute("VACUUM")  # Pages are then full, and in order.
        data = (folder / JOURNAL).read_bytes()
        self.pages = [data[at : at + 4096] for at in range(0, len(data), 4096)]
        self.journal = folder / JOURNAL

    def damage_last_page(self, matches):
        number = max(at for at, page in enumerate(self.pages) if matches(page))
        overwrite(self.journal, number * 4096, bytes(4096))


def test_jobs_go_on_beside_a_damaged_page(tmp_path, monkeypatch):
    beside = Beside(tmp_path, monkeypatch)
    beside.damage_last_page(lambda page: b'"name":"clean"' in page and b"pending neighbour" not in page)
    with closing(Leader(tmp_path)) as leader:
        leader.greet()
        with pytest.raises(Error, match="since the journal is damaged"):
            for id in beside.pending:
                leader.call("job-manager.memo", {"id": id, "values": {"long": "x" * 200}})
        leader.greet()
        leader.call("queue.set", {"started": True})
        leader.broker.reload("job-manager", None, lambda error: None)
        leader.advance(0)
        leader.sent.clear()
        leader.greet()
        new = leader.submit()
        assert leader.finish_all() == [*beside.pending, new]
        assert leader.call("job-manager.why", {"id": beside.pending[0]}) == "It has ended: COMPLETED."
        whole = "SELECT eventlog FROM job_records WHERE id = ?"
        ((eventlog,),) = leader.database.execute(whole, beside.pending[:1])
        assert re.search('"submit".*"alloc".*"clean"', eventlog, re.DOTALL)
        leader.call("job-manager.purge", {"ids": [beside.pending[9]]})
        assert leader.count("heads") == len(beside.pending)
    assert set(listed(recovery.recover(str(tmp_path)), "lost")) <= set(beside.old)
    with closing(Leader(tmp_path)) as leader:
        assert leader.column(beside.pending[0], "eventlog") == eventlog and not leader.count("heads")


def test_a_job_manager_that_damage_leaves_unloaded_is_missed_with_the_cause(tmp_path, monkeypatch):
    beside = Beside(tmp_path, monkeypatch)
    with closing(Leader(tmp_path)) as leader:
        leader.database.execute("PRAGMA shrink_memory")
        beside.damage_last_page(lambda page: b'"name":"priority"' in page)
        for cause in "since the journal is damaged", "serves job-manager.raise, and the journal is damaged":
            with pytest.raises(Error, match=cause):
                leader.cancel(beside.pending[-1])


def waiting_for(ids, scheme):
    return jobspec(dependencies=[{"scheme": scheme, "value": str(id)} for id in ids])


@pytest.mark.parametrize("damage", ["witness", "tail"])
def test_a_job_that_waits_for_very_many_others_is_recovered(tmp_path, damage):
    (folder := tmp_path / "state").mkdir(0o700)
    with closing(Leader(folder)) as leader:
        ids = leader.submit_all(jobspec(), 100, urgency=0)["ids"]
        last = leader.submit(waiting_for(ids, "afterany"))
        for id in ids[:3]:
            leader.cancel(id)
        if damage == "tail":
            leader.database.execute("UPDATE tails SET entries = 'garbled' WHERE place = 1")
    if damage == "tail":
        with pytest.raises(Error, match="no backup was written"):
            backup.write(str(tmp_path / "backup.tar"), str(folder))
    else:
        (folder / WITNESS).unlink()
    recovery.recover(str(folder))
    with closing(Leader(folder)) as leader:
        leader.call("job-manager.raise", {"ids": ids[3:]})
        leader.advance(0)
        assert leader.state(last) == "SCHED" and leader.events(last, None).count("dependency-remove") == 100


def test_a_job_does_not_run_because_the_one_that_it_depends_on_is_lost(tmp_path):
    with closing(Leader(tmp_path)) as leader:
        first, other = leader.submit(), leader.submit()
        second = leader.submit(waiting_for([first], "afterok"))
        leader.database.execute("UPDATE jobs SET eventlog = 'garbled' WHERE id = ?", (first,))
    report = recovery.recover(str(tmp_path))
    assert (listed(report, "lost"), listed(report, "held")) == ([first], [second])
    with closing(Leader(tmp_path)) as leader:
        leader.greet()
        assert leader.finish_all() == [other]
        assert "depends on may have been lost" in leader.call("job-manager.why", {"id": second})


def test_a_job_whose_environment_is_damaged_fails_alone(folder, crashed):
    with closing(Leader(folder)) as leader:
        leader.database.execute("UPDATE environments SET text = x'00' WHERE id = ?", (crashed.pending,))
        leader.greet()
        new = leader.submit()
        assert {*leader.finish_all()} == {crashed.waiting, new}
        assert "environment that came with" in leader.call("job-manager.why", {"id": crashed.pending})


def test_no_job_is_taken_once_the_folder_is_removed(folder):
    with closing(Leader(folder)) as leader:
        leader.submit()
        shutil.rmtree(folder)
        with pytest.raises(Error, match="has been removed"):
            leader.submit()
