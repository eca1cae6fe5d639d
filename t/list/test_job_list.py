"""job-list on a virtual broker. The tests write the rows, as the job manager would."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluxlite.broker.call import Call
from fluxlite.broker.virtual import OWNER, VirtualBroker
from fluxlite.cli.listing import InactiveCounts, list_jobs
from fluxlite.config import Config
from fluxlite.config.instance import Limits
from fluxlite.errors import Error
from fluxlite.messages.jobs import Committed
from fluxlite.plugins.job_list import JobList, listing
from fluxlite.plugins.job_list.requests import PAGE_ROWS
from fluxlite.plugins.job_manager.store.schema import SCHEMA

GUEST = 2000
PENDING = ("DEPEND", "PRIORITY", "SCHED")
ROW = {
    **dict.fromkeys(["jobspec", "environment", "ntasks", "nnodes", "ncores"], 1),
    **dict.fromkeys(["t_submit", "duration", "ngpus", "t_depend"], 0),
    **dict.fromkeys(["cc", "queue", "details"], ""),
    "userid": OWNER,
    "name": "true",
    "state": "SCHED",
    "urgency": 16,
    "priority": 16,
    "eventlog": "é\n",
}


class Instance(VirtualBroker):
    def __init__(self):
        super().__init__()
        self.journal.migrate(SCHEMA)
        self.load("job-list", JobList)
        self.sql = self.journal.database.execute
        self.sql("INSERT INTO jobspecs VALUES (1, '/secret', ?, NULL)", [b'{"version":1}'])
        self.sql("INSERT INTO environments VALUES (1, ?, NULL)", [b'{"A":"b"}'])
        self.ended = 0

    def add(self, ids, **columns):
        row = ROW | columns
        sql = f"INSERT INTO jobs (id, {', '.join(row)}) VALUES (?{', ?' * len(row)})"
        self.journal.database.executemany(sql, [(id, *row.values()) for id in ids])

    def end(self, ids, result="COMPLETED", waitstatus=0):
        for id in ids:
            self.ended += 1
            self.sql(
                "UPDATE jobs SET state = 'INACTIVE', ended = ?1, t_inactive = ?1, result = ?, waitstatus = ?"
                " WHERE id = ?",
                (self.ended, result, waitstatus, id),
            )
        self.announce(ids, ids)

    def announce(self, changed, ended=()):
        self.post(Committed(list(changed), list(ended)))
        self.turn()

    def ids(self, count=None, **filters):
        connection = SimpleNamespace(send=self.call, result_of=lambda result: result)
        return [job["id"] for job in list_jobs(connection, [], count, **filters)]

    def steps(self, action):
        """How much work SQLite does, in hundreds of instructions."""
        ticks = []
        self.journal.database.set_progress_handler(lambda: ticks.append(1), 100)
        action()
        self.journal.database.set_progress_handler(None, 0)
        return len(ticks)


@pytest.fixture
def instance():
    return Instance()


@given(
    st.lists(
        st.tuples(
            st.sampled_from([*PENDING, "RUN", "CLEANUP", "INACTIVE"]), st.integers(0, 2), st.booleans()
        ),
        max_size=25,
    ),
    st.integers(1, 6),
    st.none() | st.integers(1, 20),
    st.none() | st.just("True"),
)
def test_pages_of_any_size_make_up_the_whole_list_in_order(jobs, page_rows, count, name):
    instance = Instance()
    order = {}
    for id, (state, key, flag) in enumerate(jobs, 1):
        instance.add([id], state=state, priority=key, t_run=key + 0.1, ended=id, name=str(flag))
        if name in (None, str(flag)):
            order[id] = (
                (0, -key, id) if state in PENDING else (2, -id) if state == "INACTIVE" else (1, -key, -id)
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "PAGE_ROWS", page_rows)
        listed = instance.ids(count, phases=["pending", "running", "inactive"], name=name)
        assert listed == sorted(order, key=order.get)[:count]
        assert instance.ids(count, phases=["submitted"], name=name) == sorted(order, reverse=True)[:count]


@pytest.mark.parametrize("phase", ["pending", "running", "inactive", "submitted"])
def test_no_page_costs_more_as_jobs_grow_even_if_none_matches(phase):
    def dearest_page(count):
        instance = Instance()
        instance.add(range(1, count), state={"running": "RUN", "inactive": "INACTIVE"}.get(phase, "SCHED"))
        instance.sql("UPDATE jobs SET ended = id")
        page, costs = {"cursor": None}, []
        while page["cursor"] or not costs:
            request = {"phases": [phase], "name": "other", "cursor": page["cursor"]}
            costs.append(instance.steps(lambda r=request: page.update(instance.call("job-list.list", r))))
        return max(costs)

    assert dearest_page(8 * PAGE_ROWS) < 1.2 * dearest_page(3 * PAGE_ROWS)


def test_filters_choose_by_user_queue_status_and_time(instance):
    instance.add([1, 2, 3], queue="a")
    instance.add([4], queue="b", userid=GUEST)
    instance.end([1])
    instance.end([2], "FAILED")
    everything = {"phases": ["pending", "inactive"]}
    assert instance.ids(**everything, userid=GUEST) == [4]
    assert instance.ids(**everything, queues=["a", "c"]) == [3, 2, 1]
    assert instance.ids(**everything, statuses=["FAILED", "SCHED"]) == [3, 4, 2]
    assert instance.ids(**everything, since=1.5) == [3, 4, 2]
    assert instance.ids(ids=[4, 9, 1]) == [4, 1]


def test_a_column_is_a_name_and_never_sql(instance):
    with pytest.raises(Error, match="no column 'eventlog'"):
        instance.call("job-list.list", {"columns": ["eventlog"]})


def test_a_guest_sees_the_rows_of_others_without_folder_memos_or_notes(instance):
    details = '{"exception":{"type":"cancel","severity":0,"note":"secret"},"memo":{"a":"secret"}}'
    instance.add([1], details=details)
    instance.add([2], details=details, userid=GUEST)
    rows = instance.call("job-list.list", {"columns": ["name", "cwd", "details"]}, userid=GUEST)["rows"]
    assert rows == [
        [1, "true", "", '{"exception":{"type":"cancel","severity":0}}'],
        [2, "true", "/secret", details],
    ]


@pytest.mark.parametrize(
    ("topic", "body"),
    [
        ("eventlog", {"id": 1}),
        ("documents", {"id": 1}),
        ("wait", {"ids": [1]}),
        ("history", {}),
        ("usage", {"userid": OWNER}),
    ],
)
def test_a_guest_is_refused_all_else_of_other_users(instance, topic, body):
    instance.add([1])
    with pytest.raises(Error, match="permission denied"):
        instance.call(f"job-list.{topic}", body, userid=GUEST)


@pytest.mark.parametrize("values", [1, 400_000])
def test_a_command_and_its_output_are_found_in_a_jobspec_of_any_size(instance, values):
    system = {"shell": {"options": {"output": {"stdout": {"path": "out"}}}}}
    jobspec = {"attributes": {"user": [[]] * values, "system": system}, "tasks": [{"command": ["a", "b"]}]}
    instance.sql("UPDATE jobspecs SET text = ?", [json.dumps(jobspec).encode()])
    instance.add([1])
    assert instance.call("job-list.commands", {"ids": [2, 1]}) == [None, '[["a","b"],"out"]']


def test_an_eventlog_is_followed_from_a_byte_offset(instance):
    instance.add([1, 2])
    assert instance.request("job-list.eventlog", {"id": 1, "wait": True})[0].payload == "é\n".encode()
    assert instance.request("job-list.eventlog", {"id": 1, "offset": 3})[0].payload == b""
    replies = instance.request("job-list.eventlog", {"id": 1, "offset": 3, "wait": True})
    instance.announce([1, 2])
    assert not replies
    instance.sql("UPDATE jobs SET eventlog = eventlog || 'more'")
    instance.announce([1])
    assert (replies[0].result, replies[0].payload) == ({"ended": False}, b"more")
    replies = instance.request("job-list.eventlog", {"id": 1, "offset": 7, "wait": True})
    instance.end([1])
    assert (replies[0].result, replies[0].payload) == ({"ended": True}, b"")


def test_wait_answers_in_the_order_asked_even_if_a_job_was_purged_meanwhile(instance):
    instance.add([1, 2, 3])
    instance.end([3])
    replies = instance.request("job-list.wait", {"ids": [2, 3, 1, 2]})
    instance.end([1])
    instance.sql("DELETE FROM jobs WHERE id = 1")
    assert not replies
    instance.end([2])
    assert [outcome.id for outcome in replies[0].result] == [2, 3, 1, 2]
    with pytest.raises(Error, match="no job ƒ2"):
        instance.call("job-list.wait", {"ids": [2, 1]})


@pytest.mark.parametrize(
    ("result", "waitstatus", "returncode", "exit_code"),
    [
        ("COMPLETED", 0, 0, 0),
        ("FAILED", 3 << 8, 3, 3),
        ("FAILED", 11 | 128, -11, 139),
        ("CANCELED", 0, 0, 1),
        ("CANCELED", -1, -128, 1),
        ("FAILED", -1, 1, 1),
    ],
)
def test_only_a_job_that_completed_has_exit_code_0(instance, result, waitstatus, returncode, exit_code):
    instance.add([1])
    instance.end([1], result, waitstatus)
    (outcome,) = instance.call("job-list.wait", {"ids": [1]})
    assert (outcome["returncode"], outcome["exit_code"]) == (returncode, exit_code)


def test_the_feed_of_ended_jobs_has_each_of_the_callers_once(instance):
    instance.add([1, 2, 3])
    instance.add([4], userid=GUEST)
    instance.end([1])
    cursor = instance.call("job-list.ended")["cursor"]
    replies = instance.request("job-list.ended", {"after": cursor})
    instance.end([4])
    assert not replies
    instance.end([3, 2])
    assert [outcome.id for outcome in replies[0].result["jobs"]] == [3, 2]
    assert (
        instance.call("job-list.ended", {"after": replies[0].result["cursor"], "wait": False})["jobs"] == []
    )


def test_clients_that_went_away_cost_nothing(instance):
    instance.add(range(1, 300))
    for topic, body in ("wait", b'{"ids":[1,2]}'), ("ended", b'{"after":0}'):
        call = Call(OWNER, True, b"", pytest.fail)
        instance.serve(call, f"job-list.{topic}", body)
        call.abandon()
    statements = []
    instance.journal.database.set_trace_callback(statements.append)
    instance.announce(range(1, 300), range(1, 300))
    assert statements == []


def test_a_page_cannot_be_swollen_by_repeating_a_column(instance):
    with pytest.raises(Error, match="twice"):
        instance.call("job-list.list", {"columns": ["details"] * 64})


def test_a_new_entry_is_not_copied_for_each_of_a_crowd_of_readers(instance):
    instance.add([1])
    crowd = [instance.request("job-list.eventlog", {"id": 1, "offset": 3, "wait": True}) for _ in range(500)]
    instance.sql("UPDATE jobs SET eventlog = eventlog || 'more'")
    instance.announce([1])
    assert all(replies[0].result == {"ended": False} for replies in crowd)
    assert 0 < sum(replies[0].payload == b"more" for replies in crowd) < 20


def test_a_guest_cannot_wait_for_the_same_jobs_without_end(instance):
    instance.configure(Config(limits=Limits(active_jobs=1000)))
    instance.add(range(1, 1002), userid=GUEST)
    body = {"ids": list(range(1, 1001))}
    waits = [instance.request("job-list.wait", body, userid=GUEST) for _ in range(3)]
    with pytest.raises(Error, match=r"limits\.active-jobs"):
        instance.call("job-list.wait", body, userid=GUEST)
    instance.end(body["ids"])
    assert [len(replies[0].result) for replies in waits] == [1000] * 3
    assert not instance.request("job-list.wait", {"ids": [1001] * 2000}, userid=GUEST)


def test_a_job_is_reaped_once_but_the_request_can_be_repeated(instance):
    instance.add([1, 2, 3])
    instance.sql("INSERT INTO waitable VALUES (1), (2)")
    instance.end([1, 3])
    replies = []
    for token in b"first", b"rival":  # In one turn, so that neither sees a commit.
        instance.serve(
            Call(OWNER, True, b"", replies.append), "job-list.reap", b'{"token":"%s","ids":[1,2,3]}' % token
        )
    instance.turn()
    assert [[outcome.id for outcome in reply.result] for reply in replies] == [[1], []]
    assert instance.call("job-list.reap", {"token": "first", "ids": [1, 2, 3]})[0]["id"] == 1
    assert instance.call("job-list.waitable")["jobs"] == [[2, False]]


def test_a_tally_counts_in_pages_and_then_only_what_is_new(instance, monkeypatch):
    monkeypatch.setattr(listing, "COUNT_ROWS", 2)
    instance.add(range(1, 6), queue="a")
    instance.add([6], queue="b")
    instance.end(range(1, 6))
    inactive = InactiveCounts(instance)
    instance.end([6], "TIMEOUT")
    inactive.update()
    assert (inactive.count(), inactive.count(["b"])) == ((5, 1), (0, 1))


def test_history_and_usage_come_whole_in_pages(instance):
    instance.add(range(1, 1201))
    rows = [[hour, user, 1, 2.0, 0.0] for hour in range(PAGE_ROWS) for user in (7, OWNER, GUEST)]
    instance.journal.database.executemany("INSERT INTO usage VALUES (?, ?, '', ?, ?, ?)", rows)

    def whole(topic, key, position, cursor, userid=OWNER):
        found = []
        while cursor is not None:
            page = instance.call(topic, {position: cursor}, userid=userid)
            found += page[key]
            cursor = page["cursor"]
        return found

    assert whole("job-list.history", "jobs", "after", 0) == [
        [id, OWNER, "true", "é\n"] for id in range(1, 1201)
    ]
    assert whole("job-list.usage", "rows", "cursor", [0, 0]) == rows
    assert whole("job-list.usage", "rows", "cursor", [0, 0], GUEST) == rows[2::3]


def test_usage_by_bank_is_paged_within_one_users_hour_and_a_guest_gets_their_own(instance):
    rows = [[7, userid, 1, 2.0, 0.0, f"bank{n:04}"] for userid in (OWNER, GUEST) for n in range(1500)]
    instance.journal.database.executemany("INSERT INTO usage VALUES (?1, ?2, ?6, ?3, ?4, ?5)", rows)
    found, place = [], {"cursor": [0, 0], "bank": ""}
    while place["cursor"] is not None:
        page = instance.call("job-list.usage", {"banks": True, **place}, userid=GUEST)
        found, place = found + page["rows"], {key: page[key] for key in place}
    assert found == rows[1500:]
    assert instance.call("job-list.usage", {}, userid=GUEST)["rows"] == [[7, GUEST, 1500, 3000.0, 0.0]]
