"""The commands that scripts call in loops import nothing slow. fluxlite/light_typing.py says why."""

import subprocess
import sys
from pathlib import Path

import pytest

SLOW = {"datetime", "msgspec", "rich", "shutil", "socket", "subprocess", "tomllib", "trio", "typing"}
LOAD = "import sys, fluxlite.cli; fluxlite.cli.parser_for(sys.argv[1]); print(*sys.modules)"


@pytest.mark.parametrize(
    "command",
    [
        "run",
        "submit",
        "bulksubmit",
        "batch",
        "alloc",
        "jobs",
        "job status",
        "job wait-event",
        "pgrep",
        "cancel",
        "getattr",
        "queue",
    ],
)
def test_a_frequent_command_imports_nothing_slow(command):
    # With -S, since an editable install imports some of these as Python starts.
    loaded = subprocess.check_output(
        [sys.executable, "-S", "-c", LOAD, *command.split()], cwd=Path(__file__).parents[2]
    )
    assert SLOW & set(loaded.decode().split()) == set()


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("run", {"contextlib", "termios", "fluxlite.derived_eventlogs", "fluxlite.cli.listing"}),
        ("jobs", {"contextlib", "signal", "fluxlite.derived_eventlogs", "fluxlite.formats.document"}),
        ("queue", {"contextlib", "fluxlite.cli.output.table"}),
    ],
)
def test_a_frequent_command_puts_off_what_only_some_of_its_options_need(command, unused):
    def loaded(code):
        argv = [sys.executable, "-S", "-c", code, command]
        return set(subprocess.check_output(argv, cwd=Path(__file__).parents[2], text=True).split())

    assert unused & loaded(LOAD) <= loaded("import argparse, json, sys; print(*sys.modules)")


def test_the_pmix_helper_for_which_tasks_wait_imports_nothing_slow():
    code = "import sys, fluxlite.shell.pmix.server; print(*sys.modules)"
    path = {"PYTHONPATH": ":".join([str(Path(__file__).parents[2]), *sys.path])}
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], env=path, text=True)
    assert (SLOW | {"enum", "re", "threading"}) & set(loaded.split()) == set()


# `completion` loads every command.
@pytest.mark.parametrize(
    "command", ["completion bash", "config check /dev/null", "R encode --local", "shutdown"]
)
def test_a_command_that_starts_no_broker_does_not_import_trio(command, tmp_path):
    argv = [sys.executable, "-X", "importtime", "-m", "fluxlite", *command.split()]
    imports = subprocess.run(
        argv, env={"HOME": str(tmp_path)}, capture_output=True, text=True, check=True
    ).stderr
    assert "fluxlite.cli" in imports
    assert "trio" not in imports.split()


def said_at_exit(before):
    """What a process prints that does something `before` it runs a command which succeeds."""
    program = f"""if True:
        import atexit, sys, threading
        from fluxlite import cli
        from fluxlite.cli.commands import version

        version.main = lambda args: None
        sys.argv[1:] = ["version"]
        {before}
        cli.run_and_exit()
    """
    return subprocess.check_output([sys.executable, "-c", program], text=True)


UNFLUSHED = "kept = open(1, 'w', closefd=False); kept.write('torn down')"


def test_a_command_that_succeeds_runs_exit_handlers_and_then_skips_pythons_teardown():
    assert said_at_exit(f"{UNFLUSHED}; atexit.register(print, 'handled', end='')") == "handled"


def test_a_command_waits_for_threads():
    late = "lambda: (threading.main_thread().join(), print('late'))"
    assert said_at_exit(f"threading.Thread(target={late}).start()") == "late\n"


@pytest.mark.parametrize("module", ["cli.site_options", "instance.config_check", "sim"])
def test_a_command_that_may_have_run_a_plugin_has_its_open_files_flushed(module):
    assert said_at_exit(f"import fluxlite.{module}; {UNFLUSHED}") == "torn down"


def test_a_program_that_calls_main_keeps_its_own_exit_status():
    program = "import sys, fluxlite.cli; sys.exit(fluxlite.cli.main() + 3)"
    assert subprocess.run([sys.executable, "-c", program, "version"], capture_output=True).returncode == 3
