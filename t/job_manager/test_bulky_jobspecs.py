"""A jobspec may hold millions of values that are its user's own, and the leader does not decode them."""

import json
import random
import tracemalloc

import pytest
from job_manager.leader_rig import OWNER, Leader, jobspec

from fluxlite.broker.call import Call
from fluxlite.errors import Error
from fluxlite.formats import document
from fluxlite.plugins.job_manager.model import outline

MANY = 600_000


@pytest.fixture
def leader():
    leader = Leader()
    leader.hello(0)
    return leader


def with_user(text, **system):
    spec = jobspec(**system)
    spec["attributes"]["user"] = "gap"
    return json.dumps(spec).encode().replace(b'"gap"', text)


def submit(leader, text, tokens=("one",), urgency=16):
    replies = []
    for token in tokens:
        body = json.dumps({"token": token, "jobs": [[0, 1, None]], "urgency": urgency}).encode()
        leader.broker.serve(Call(OWNER, True, text + b"\n{}", replies.append), "job-manager.submit", body)
    leader.advance(0)
    assert len(replies) == len(tokens) and all(reply == replies[0] for reply in replies)
    if cause := replies[0].error or replies[0].result.refusal:
        raise Error(cause)
    return replies[0].result.ids[0]


@pytest.mark.parametrize("count", [MANY // 3, MANY])  # Within limits.jobspec-values, and past it.
def test_it_is_taken_once_updated_recovered_and_run_whole_without_being_decoded(leader, count):
    text = with_user(b'{"lists":[%b[]]}' % (b"[]," * count), site=[[]] * 1000)
    tracemalloc.start()
    id = submit(leader, text, ["repeated"] * 2, urgency=0)
    leader.call("job-manager.update", {"id": id, "changes": {"attributes.system.duration": 9}})
    leader.restart()
    leader.hello(0)
    leader.call("job-manager.urgency", {"id": id, "urgency": 16})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12 * len(text) and leader.count("jobs") == 1
    ((_, run),) = [each for each in leader.sent if hasattr(each[1], "work")]
    assert json.loads(run.work.jobspec) == document.updated(
        json.loads(text), {"attributes.system.duration": 9}
    )


def test_it_is_overtaken_by_other_connections_and_not_by_its_own(leader):
    bulky, small = with_user(b'{"a":[%b0]}' % (b"0," * (MANY // 3))), with_user(b"{}")
    taken = []

    def send(token, text, via):
        call = Call(OWNER, True, text + b"\n{}", lambda reply: taken.append((reply.result.ids, token)), via)
        body = json.dumps({"token": token, "jobs": [[0, 1, None]]}).encode()
        leader.broker.serve(call, "job-manager.submit", body)
        return call

    abandoned = send("abandoned", bulky, "follower")
    send("first", bulky, "follower")
    send("second", small, "follower")
    send("another's", small, "local")
    leader.broker.turn()
    abandoned.abandon()
    leader.advance(0)
    send("third", small, "follower")
    leader.advance(0)
    assert [token for _, token in sorted(taken)] == ["another's", "first", "second", "third"]
    assert leader.count("jobs") == 4


def test_an_update_inside_the_bulk_is_made_and_recovered(leader, tmp_path):
    source = "class Lax(Plugin):\n    @on('job.update.*')\n    def allow(self, job, value): pass"
    leader.load(tmp_path, source)
    text = with_user(b'{"text":"%b"}' % (b"x" * outline.LEAST_JOBSPEC_BYTES))
    id = submit(leader, text, urgency=0)
    changes = {"attributes.system.duration": 9, "attributes.user.more": 1}
    for path, value in changes.items():
        leader.call("job-manager.update", {"id": id, "changes": {path: value}})
    leader.restart()
    leader.hello(0)
    leader.call("job-manager.urgency", {"id": id, "urgency": 16})
    ((_, run),) = [each for each in leader.sent if hasattr(each[1], "work")]
    assert json.loads(run.work.jobspec) == document.updated(json.loads(text), changes)


def test_values_that_the_leader_must_read_are_limited_and_text_is_not_counted(leader):
    with pytest.raises(Error, match=r"limits\.jobspec-values"):
        submit(leader, with_user(b"{}", command=["x"] * MANY))
    assert submit(leader, with_user(b"{}", command=["x", '[],"\\' * MANY]))


def test_the_longest_command_that_linux_runs_is_not_too_many_values(leader):
    """With the usual stack, arguments and environment have 2 MiB, and each takes 8 bytes for a pointer."""
    assert leader.submit(jobspec(command=["x"] * ((2 << 20) // 10)))


@pytest.mark.parametrize(
    ("last", "cause"),
    [(b"1e999", "not a finite"), (b"[" * 61 + b"]" * 61, "nested deeper"), (b'"\xff"', "not UTF-8$")],
)
def test_what_no_decoder_would_take_is_refused(leader, last, cause):
    with pytest.raises(Error, match=cause):
        submit(leader, with_user(b'{"a":[%b%b]}' % (b"0," * MANY, last)))


@pytest.mark.parametrize("padding", [0, outline.LEAST_JOBSPEC_BYTES])
def test_a_missing_delimiter_is_not_blamed_on_a_limit(leader, padding):
    with pytest.raises(Error, match=r"expecting ',' delimiter$"):
        submit(leader, with_user(b'["%b",1 2]' % (b"x" * padding)))


def random_value(chance, depth):
    kind = chance.randrange(5 if depth else 3)
    if kind < 3:
        return [chance.random(), None, "".join(chance.choices('[{]},:"\\é', k=6))][kind]
    items = [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return items if kind == 3 else {f'"[{at},': item for at, item in enumerate(items)}


def test_an_outline_gives_what_the_whole_would(monkeypatch):
    for name in "LEAST_JOBSPEC_BYTES", "LEAST_BULK_BYTES", "PIECE_BYTES":
        monkeypatch.setattr(outline, name, 3)
    for seed in range(400):
        chance = random.Random(seed)
        user = json.dumps({"a": random_value(chance, 9), "b": {"c": 1}}, ensure_ascii=seed % 2).encode()
        text = with_user(user, site=random_value(chance, 9))
        changes = {chance.choice(["attributes.user.b.d", "attributes.system.site", "version"]): 1}
        made = outline.Outline(text, changes)
        changed = made.filled(document.dump(document.updated(json.loads(made.text), changes)))
        assert json.loads(changed) == document.updated(json.loads(text), changes)
        assert refusal(list, outline.Outline(text).check_bulk(7)) == refusal(
            document.parse_json, text, max_depth=7
        )


def refusal(check, *arguments, **limits):
    try:
        check(*arguments, **limits)
    except Error as error:
        return str(error)
