"""Trials run as seeds, and a failing one is shrunk to a script like any other."""

import pytest

from fluxlite.errors import Error
from fluxlite.plugins.sched_common import backlog
from fluxlite.sim import shrink
from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.seeds import check_seed
from fluxlite.sim.trials import registry


def test_a_seed_runs_trials_only_if_it_may_and_traces_the_same_each_time():
    first, second = [], []
    assert check_seed(12, Options(trials=True), first.append).trials
    assert check_seed(12, Options(trials=True), second.append).violation is None
    assert first == second and any(line.startswith("MOVE") for line in first)
    assert not check_seed(12, Options(jobs=1)).trials


def test_a_failing_trial_is_shrunk_to_a_script_that_fails_too(monkeypatch, tmp_path):
    monkeypatch.setattr(backlog, "order", lambda request: request.job)
    result = check_seed(12, Options(trials=True))
    short = shrink.shrink_trial(result.script, result.violation)
    assert len(short.moves) < len(result.script.moves) / 2
    (tmp_path / "script.json").write_text(shrink.encode(short))
    assert registry.run(shrink.read(str(tmp_path / "script.json"))).invariant == result.violation.invariant


def test_a_script_of_an_unknown_trial_is_refused(tmp_path):
    (tmp_path / "script.json").write_text('{"trial": "Backfil", "seed": 1, "moves": []}')
    with pytest.raises(Error, match=r"no trial named 'Backfil'.*Backfill"):
        shrink.read(str(tmp_path / "script.json"))
