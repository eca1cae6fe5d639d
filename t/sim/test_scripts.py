"""Each file in scripts/ is what a failing seed was shrunk to, and passes now."""

from pathlib import Path

import pytest

from fluxlite.sim import shrink
from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.features.script import Script
from fluxlite.sim.seeds import draw_scenario, run_script

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.json"))


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_that_once_failed_passes(path):
    world = run_script(shrink.read(str(path)))
    assert world.context.violation is None, str(world.context.violation)
    assert world.checker.reached["clean"]


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_seed_that_is_written_out_and_read_back_gives_the_same_run(seed, tmp_path):
    script = Script(draw_scenario(seed, Options(jobs=12)), 6.0, seed=seed)
    drawn = run_script(script, draw_steps=True)
    (tmp_path / "script.json").write_text(shrink.encode(script))
    assert run_script(shrink.read(str(tmp_path / "script.json"))).checker.eventlogs == drawn.checker.eventlogs


def test_a_script_does_not_say_where_fluxlite_is_installed():
    options = Options(features=("Perilog",))
    scripts = [shrink.encode(Script(draw_scenario(seed, options), 6.0)) for seed in range(20)]
    assert any("$SIM/features/epilog.d" in script for script in scripts)
    assert not any(str(Path(shrink.__file__).parent) in script for script in scripts)
