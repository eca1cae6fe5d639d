"""The reader of systemd units."""

import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fluxlite.errors import FormatError
from fluxlite.jobtap import Command, Unit
from fluxlite.plugins.jobtap.perilog import conditions, plan, service, syntax

DEFAULTS = Unit("", (), timeout_s=1800.0)
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("units") / "my-unit.service"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return service.Service(path, DEFAULTS).unit

    return read


COMMAND_LINES = {
    """echo "a b" 'c d'   e""": [["a b", "c d", "e"]],
    """echo a"b c"d "" '"' "'" """: [["ab cd", "", '"', "'"]],
    r"""echo '\t' "\"" \\ \s \x41\101\u00e9\U0001F600 \xc3\xa9""": [["\t", '"', "\\", " ", "AAé😀", "é"]],
    r"""echo 's/\./\(x\)/' \d "\$" """: [[r"s/\./\(x\)/", r"\d", r"\$"]],
    "echo one ; echo two": [["one"], ["two"]],
    r"""echo / >/dev/null & \; ";" a; #b""": [["/", ">/dev/null", "&", ";", ";", "a;", "#b"]],
    "echo a\\\n# skipped \\\n  ; skipped\n  b": [["a", "b"]],
    'echo "a\\\nb"': [["a b"]],
    "echo a\\\\\nExecStart=echo b": [["a\\"], ["b"]],
    "echo %n %N %p 100%% 5% %-": [["my-unit.service", "my-unit", "my-unit", "100%", "5%", "%-"]],
    "echo gone\nExecStart=\nExecStart = echo kept ": [["kept"]],
}


@pytest.mark.parametrize("line, arguments", COMMAND_LINES.items())
def test_command_lines_are_split_and_unquoted(read, line, arguments):
    assert [list(command.argv[1:]) for command in read(f"[Service]\nExecStart={line}").commands] == arguments


@needs_systemd
def test_systemd_reads_those_lines_the_same_way(read, tmp_path):
    def as_systemd_shows(word):
        escaped = re.sub(r'["\\$]', r"\\\g<0>", word).replace("\t", "\\t")
        return f'"{escaped}"' if re.search(r"""[\s"'\\;&>]|^$""", word) else word

    text = "[Service]\nType=oneshot\nEnvironment=A='x y' \"B=1 2\" C=\n"
    text += "".join(f"ExecStart={line}\n" for line in reversed(COMMAND_LINES))
    (tmp_path / "my-unit.service").write_text(text)
    dump = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", tmp_path / "my-unit.service"],
        env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"},
        capture_output=True,
        text=True,
    ).stdout
    if "Command Line: " not in dump:
        pytest.skip("systemd-analyze does not show units here")
    unit = read(text)
    ours = [" ".join(map(as_systemd_shows, command.argv)) for command in unit.commands]
    assert ours == re.findall(r"Command Line: (.*)", dump)
    assert [f"{name}={value}" for name, value in unit.environment] == re.findall(r"\tEnvironment: (.*)", dump)


def test_every_key_reaches_the_unit(read):
    text = """
        [Unit]
        Description=All of it
        ConditionPathExists=/gone
        ConditionPathExists=
        ConditionPathExists=!/etc/%N
        X-Owner=ops
        [X-Notes]
        anything at all
        [Service]
        Type=oneshot
        ExecStart=:main $A
        ExecStartPre=-+/bin/first
        ExecStopPost=!last
        Environment=GONE=1
        Environment=
        Environment="A=1 2" B=$C
        EnvironmentFile=-/etc/site env
        WorkingDirectory=-~
        TimeoutStartSec=1min 30s
        TimeoutStopSec=500ms
        KillSignal=SIGINT
        SuccessExitStatus=3 TEMPFAIL
        SuccessExitStatus=SIGHUP
    """
    expected = Unit(
        "my-unit.service",
        (Command(("/bin/first",), may_fail=True, expand=True), Command(("main", "$A"))),
        (Command(("last",), expand=True),),
        environment=(("A", "1 2"), ("B", "$C")),
        environment_files=("-/etc/site env",),
        conditions=("!/etc/my-unit",),
        directory="-~",
        timeout_s=90.0,
        kill_timeout_s=0.5,
        kill_signal=2,
        success_codes=(3, 75),
        success_signals=(1,),
    )
    assert read(text) == expected
    assert read("\ufeff" + text.replace("\n", " \r\n").replace("30s", "\\\r\n30s")) == expected


def test_the_usual_boilerplate_of_a_unit_changes_nothing(tmp_path):
    (tmp_path / "b.service").write_text("[Service]\nExecStart=true")
    (tmp_path / "a.service").write_text("[Service]\nExecStart=true")
    plain = plan.read_folder(tmp_path, DEFAULTS)
    (tmp_path / "a.service").write_text(f"""
        [Unit]
        Documentation=man:nhc(8) https://example.org/a%20b
        DefaultDependencies=no
        Wants=network-online.target b.service
        After=network-online.target scratch.mount
        [Service]
        User={os.geteuid()}
        ExecStart=true
        RemainAfterExit=False
        Restart=no
        StandardOutput=journal
        StandardError=journal
        [Install]
        WantedBy=multi-user.target
    """)
    assert plan.read_folder(tmp_path, DEFAULTS) == plain


def test_execstartpost_runs_last_and_timeoutsec_sets_both_limits(read):
    unit = read("[Service]\nExecStartPost=post\nExecStart=main\nTimeoutSec=2min")
    assert [command.argv for command in unit.commands] == [("main",), ("post",)]
    assert (unit.timeout_s, unit.kill_timeout_s) == (120, 120)


SPANS = {"50": 50, "2 h": 7200, "2min 200ms": 120.2, "55s500ms": 55.5, "1.5h": 5400, "1M": 2629800, "1 2": 3}


@pytest.mark.parametrize("text, seconds", [*SPANS.items(), ("infinity", 0)])
def test_time_spans_are_added_up(text, seconds):
    assert syntax.time_span(text) == pytest.approx(seconds)


@needs_systemd
def test_systemd_reads_those_spans_the_same_way():
    shown = subprocess.check_output(["systemd-analyze", "timespan", *SPANS], text=True)
    assert [int(us) / 1e6 for us in re.findall(r"s: (\d+)", shown)] == list(SPANS.values())


@pytest.mark.parametrize(
    "line, cause",
    [
        ("PrivateTmp=yes", "PrivateTmp: only no is supported, not 'yes': commands run in no sandbox"),
        ("LimitNOFILE=9", "'LimitNOFILE' is not supported"),
        ("User=4242424", "there is no user"),
        ("Group=no such group", "there is no group"),
        ("KillMode=process", "leaves running is killed"),
        ("Restart=on-failure", "runs once"),
        ("StandardOutput=append:/var/log/prolog", "discarded"),
        ("Execstart=true", r"did you mean ExecStart\?"),
        ("After=a.service", r"belongs under \[Unit\]"),
        ("[Timer]", "the sections are"),
        ("just words", "expected KEY=VALUE"),
        ("Type=forking", "only oneshot"),
        ('ExecStart=echo "open', "quote is not closed"),
        (r"ExecStart=echo \x00", "no character"),
        (r"ExecStart=echo \xff", "UTF-8"),
        (r"ExecStart=echo \ud800", "UTF-8"),
        ("ExecStart=echo a \\ ", "space after the backslash"),
        ("ExecStart=date +%s", "%s is not supported"),
        ("ExecStart=@/bin/sh name", "prefix '@'"),
        ("ExecStart=bin/run", "absolute path or a plain name"),
        ("ExecStart=-", "absolute path or a plain name"),
        ("ExecStart=$TOOL", "cannot be a variable"),
        ("ExecStart=a\0b", "NUL"),
        ("Environment=A=two words", "NAME=VALUE"),
        ("EnvironmentFile=/etc/*.env", "wildcards"),
        ("WorkingDirectory=tmp", "absolute path"),
        ("TimeoutStartSec=5 parsecs", "not a time span"),
        ("TimeoutStartSec=-1", "not a time span"),
        ("KillSignal=SIGPLEASE", "not a signal"),
        ("SuccessExitStatus=256", "neither"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_file_line_and_cause(read, line, cause):
    with pytest.raises(FormatError, match=rf"my-unit.service, line 4: .*{cause}"):
        read(f"[Service]\nExecStart=true \\\n  continued\n{line}\n")


def test_a_sandbox_that_is_switched_off_changes_nothing(read):
    plain = "[Service]\nExecStart=true\n"
    assert read(plain + "PrivateDevices=no\nProtectHome=false\n") == read(plain)


@pytest.mark.parametrize(
    "text, cause",
    [(b"", "no ExecStart"), (b"\n# caf\xe9", "line 2: it is not UTF-8"), (b"#" * 70_000, "at most 64 KiB")],
    ids=["empty", "latin-1", "large"],
)
def test_a_file_that_is_no_unit_is_refused(read, text, cause):
    with pytest.raises(FormatError, match=cause):
        read(text)


@pytest.mark.parametrize(
    "files, cause",
    [
        (
            {"a.service": "After=b.service", "b.service": "After=a.service"},
            "line 2: there is an ordering cycle",
        ),
        ({"a.service": "Before=a.service"}, "cycle: a.service before a.service"),
        ({"a.service": "Requires=mount.servce", "mount.service": ""}, "line 2: .*did you mean mount.service"),
        ({"a.service": "After=muont.service", "mount.service": ""}, "did you mean mount.service"),
        ({"a.service": "Requires=munge.service"}, "no unit 'munge.service' in this folder"),
        ({"a.service": "Conflicts=munge.service"}, "cannot stop 'munge.service'"),
        ({"a.service": "[Service]\nRemainAfterExit=yes\nExecStop=umount"}, "ExecStop would never run"),
        ({"a.service": "ConditionCapability=CAP_ADMIN"}, "is not known"),
        ({"a.service": "ConditionHost=!|node1"}, "in that order"),
        ({"a.service": "AssertFileNotEmpty=%H"}, "absolute path, or ! and one, not '%H'"),
        ({"a.service": "ConditionFirstBoot=yes"}, "not supported"),
        ({"a.service": "Requires=scratch.mount"}, "no unit 'scratch.mount'"),
        ({"a.service": "Wants=scratch.mount"}, "no unit 'scratch.mount'"),
        ({"a@.service": ""}, "templates are not supported"),
        ({"a b.service": ""}, "a unit's name"),
        ({"a.service": "RequiresMountsFor=/scratch"}, "not supported: AssertPathIsMountPoint"),
        ({"a.service": "", "a.service.d": ""}, "drop-in"),
        ({"10-mount.sh": ""}, "none of its files"),
        ({f"{n}.service": "" for n in range(101)}, "the limit is 100"),
    ],
)
def test_a_folder_that_cannot_be_run_is_refused(tmp_path, files, cause):
    for name, line in files.items():
        (tmp_path / name).write_text(f"[Unit]\n{line}\n[Service]\nExecStart=true\n")
    with pytest.raises(FormatError, match=cause):
        plan.read_folder(tmp_path, DEFAULTS)


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "a.service")
    with pytest.raises(FormatError, match="not a plain file"):
        plan.read_folder(tmp_path, DEFAULTS)


PIECES = st.sampled_from(
    [*"\\\"'%$;-:!@/= \t\r\n.", "\\x", "\\U", "0", "ff", "9" * 30, "min", "SIG", "n", "é"]
)
ALIKE = {*service.IDLE["Unit"], *service.IDLE["Service"], *conditions.KEYS[1:9], *conditions.KEYS[16:]}
VALUES = st.lists(PIECES | st.text(max_size=2), max_size=8).map("".join)


@pytest.mark.parametrize(
    "section, key", [(name, key) for name, keys in service.KEYS.items() for key in keys if key not in ALIKE]
)
@settings(max_examples=settings().max_examples // 2)
@given(value=VALUES)
def test_any_value_gives_a_unit_or_a_one_line_error(read, section, key, value):
    try:
        unit = read(f"[Service]\nExecStart=true\n[{section}]\n{key}={value}")
    except FormatError as error:
        assert "my-unit.service" in str(error) and "\n" not in str(error)
    else:
        assert unit.commands and not re.search(
            f"\0(?![{service.NODE_SPECIFIERS}])", " ".join(unit.commands[-1].argv)
        )


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=5))
def test_any_words_can_be_written_so_that_they_come_back(read, words):
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"})
    line = " ".join(f'"{word.translate(escapes)}"' for word in words)
    assert read(f"[Service]\nExecStart=echo {line}").commands[0].argv == ("echo", *words)
