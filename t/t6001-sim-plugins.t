#!/usr/bin/env bash
test_description="The simulator with a site's plugins"
. "$(dirname "$0")/sharness.sh"

# plugin TOPIC [async]: write site.py, whose one callback has the body on standard input.
plugin() {
    printf '%s\n' 'from fluxlite.jobtap import Job, Plugin, on' 'class Site(Plugin):' '    most: int = 0' \
        "    @on('$1')" "    ${2:+async }def callback(self, job: Job) -> None:" "        $(cat)" >site.py
}

test_expect_success 'a plugin that raises is named, with its job and a command that fails again' '
    echo "assert job.started or self.most" | plugin job.state.inactive
    test_must_fail fluxlite sim --seeds 1-50 --no-shrink --jobtap ./site.py >report
    grep "plugin site.py failed in job.state.inactive" report
    grep "^The eventlog of" report
    test_must_fail $(sed -n "s/^To replay it: //p" report) >again
    grep -F "$(head -n 1 report)" again
    fluxlite sim --seeds 1-3 --jobtap ./site.py most=1
'

test_expect_success 'a plugin that strands a job is found' '
    echo "job.ngpus and job.hold(\"epilog\", \"forgotten\")" | plugin job.epilog
    test_must_fail fluxlite sim --seeds 1-20 --no-shrink --jobtap ./site.py >report
    grep "stranded in CLEANUP" report
    grep "epilog-start.*forgotten" report
'

test_expect_success 'a gate that raises is found, and --keep-going counts the seeds' '
    echo "1 / 0" | plugin job.prolog async
    test_must_fail fluxlite sim --seeds 1-2 --no-shrink -k --jobtap ./site.py >report
    grep ZeroDivisionError report
    grep "2 of 2 seeds failed" report
'

test_expect_success 'a slow gate passes if it is given the patience' '
    echo "import trio; await trio.sleep(900)" | plugin job.epilog async
    test_must_fail fluxlite sim --seed 1 --no-shrink --jobs 3 --jobtap ./site.py >report
    grep "stranded in CLEANUP.*--patience" report
    fluxlite sim --seed 1 --jobs 3 --jobtap ./site.py --patience 20m
'

test_expect_success 'memos do not pass for the progress of a job that is stranded' '
    echo "job.hold(\"epilog\", \"x\"); (beat := lambda: (job.memo(t=self.instance.now()), self.instance.call_later(60, beat)))()" |
        plugin job.epilog
    test_must_fail fluxlite sim --seed 1 --no-shrink --jobs 3 --jobtap ./site.py >report
    grep "stranded in CLEANUP" report
'

test_expect_success 'a plugin that never returns, or never waits, fails its seed' '
    echo "while True: pass" | plugin job.state.inactive
    test_must_fail fluxlite sim --seed 1 --no-shrink --jobs 1 --jobtap ./site.py >report
    grep "it blocked the broker" report
    printf "import trio\n        while True: await trio.sleep(0)" | plugin job.prolog async
    test_must_fail fluxlite sim --seed 1 --no-shrink --jobs 3 --jobtap ./site.py >report
    grep "never lets time pass" report
'

test_expect_success 'a plugin may wrap the command, look up its user, print, and poll' '
    cat >site.py <<END
import pwd
from fluxlite.jobtap import Plugin, on
class Site(Plugin):
    def __init__(self):
        self.poll()
    def poll(self):
        self.instance.call_later(0, self.poll)
    @on("job.create")
    def wrap(self, job):
        print("for", pwd.getpwnam(pwd.getpwuid(job.userid).pw_name).pw_name)
        job.update_jobspec({"tasks.0.command": ["nice", *job.jobspec["tasks"][0]["command"]]})
END
    fluxlite sim --seed 1 --jobs 5 --jobtap ./site.py --json 2>printed | python3 -m json.tool
    grep "^for user100" printed
'

test_expect_success 'a callback that no job reaches is shown as untested, and options reach it' '
    cat >site.py <<END
from fluxlite.jobtap import Plugin, on
class Site(Plugin):
    @on("job.dependency.file")
    async def appear(self, job, value):
        assert "project" not in job.jobspec["attributes"]["system"], value
END
    fluxlite sim --seeds 1-2 --jobs 20 --jobtap ./site.py | grep -E " 0  site.py appear"
    fluxlite sim --seeds 1-2 --jobs 20 --jobtap ./site.py --dependency file:data | grep -E "[1-9][0-9]*  site.py appear"
    test_must_fail fluxlite sim --seeds 1-9 --no-shrink --jobtap ./site.py --dependency file:data --setattr project=x >report
    grep "AssertionError: data" report
    test_must_fail $(sed -n "s/^To replay it: //p" report) >again
    grep -F "$(head -n 1 report)" again
'

test_expect_success 'the examples of what sites run pass, and are called' '
    examples=$(python3 -c "import fluxlite.etc.jobtap as e; print(*e.__path__)")
    echo "STAND_INS = {\"trio.run_process\": lambda command, stdin: \"^offsite /data/sky\"}" >stand_ins.py
    fluxlite sim --seeds 1-3 --features Perilog --dependency dataset:sky --stand-ins stand_ins.py \
        --jobtap $examples/storage_gate.py every=2s --jobtap $examples/ports.py --jobtap $examples/credits.py \
        --jobtap $examples/webhook.py url=hook retry=2s --jobtap $examples/probation.py every=2s period=5s >report
    for callback in "storage_gate.py wait" "ports.py give" "credits.py charge" "webhook.py ended" "probation.py avoid"; do
        grep -E "[1-9][0-9]*  $callback" report
    done
'

test_expect_success 'a run that has tested nothing does not pass' '
    refused "accepted with --dependency fiel:x.*unknown dependency scheme" fluxlite sim --seed 1 --dependency fiel:x
    refused "accepted with --setattr job.name.x=1.*not an object" fluxlite sim --seed 1 --setattr job.name.x=1
    echo "job.raise_exception(\"policy\")" | plugin job.state.depend
    refused "no job started" fluxlite sim --seed 1 --jobs 5 --jobtap ./site.py
    echo "from fluxlite.jobtap import Reject; raise Reject(\"no account\")" | plugin job.validate
    refused "no job started.*no account" fluxlite sim --seeds 1-2 --jobs 5 --jobtap ./site.py
'

test_expect_success 'an interrupt ends the run and its workers, and is not blamed on a plugin' '
    echo "print(\"called\"); import time; time.sleep(4)" | plugin job.new
    python3 - <<END
import os, signal, subprocess
words = "fluxlite sim --seeds 1-1000 -j 2 --jobtap ./site.py".split()
restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
run = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0, preexec_fn=restore)
run.stderr.readline()
os.killpg(run.pid, signal.SIGINT)
out, err = run.communicate()  # It returns when the workers have closed their pipes too.
assert run.returncode in (130, -signal.SIGINT) and out == b"" and b"Traceback" not in err, (run, out, err)
END
'

test_expect_success 'a site may do without perilog, or have its plugin simulate the jobs' '
    fluxlite sim --seeds 1-6 --jobs 10 --conf "job-manager.plugins=[{\"remove\": \"perilog\"}]"
    echo "job.update_jobspec({\"attributes.system.exec.test.run_duration\": 0.5})" | plugin job.create
    fluxlite sim --seeds 1-3 --jobs 10 --jobtap ./site.py
'

test_expect_success 'no command of a plugin is really run' '
    echo "import trio; await trio.run_process([\"touch\", \"ran\"])" | plugin job.epilog async
    fluxlite sim --seed 1 --jobs 5 --jobtap ./site.py | grep epilog-finish
    echo "import os; os.system(\"touch ran\")" | plugin job.new
    test_must_fail fluxlite sim --seed 1 --no-shrink --jobtap ./site.py >report
    grep "os.system would leave the simulation" report
    test_must_fail fluxlite sim --seed 1 --no-shrink --conf "job-manager.plugins=[{\"load\": \"$PWD/site.py\"}]" >report
    grep "os.system would leave the simulation" report
    test ! -e ran
'

test_expect_success 'a failure is shrunk to a script, which fails until the bug is mended' '
    echo "assert job.started" | plugin job.state.inactive
    test_must_fail fluxlite sim --seeds 1-50 --jobs 10 --jobtap ./site.py >report
    sed -n "/^{\"scenario\"/,/^ ]/p" report >script.json
    test "$(grep -c "\"step\":" script.json)" -le 4
    test_must_fail fluxlite sim --script script.json >again
    grep "plugin site.py failed in job.state.inactive" again
    echo pass | plugin job.state.inactive
    fluxlite sim --script script.json
    sed "s/\"Policies\"/\"Polices\"/; s/\"features\":{/&\"Polices\":1,/" script.json >bad.json
    refused "no feature named" fluxlite sim --script bad.json
    refused "truncated" fluxlite sim --script /dev/null
    refused "goes with" fluxlite sim --script script.json --jobtap ./site.py
'

test_expect_success 'a stand-in for a service answers, and finds a plugin that expects no failure or hang' '
    printf "%s\n" "STAND_INS = {\"trio.run_process\": lambda command, stdin: command[1]}" >services.py
    ask="done = await trio.run_process([\"ask\", \"yes\"], capture_stdout=True"
    check() { fluxlite sim --seeds "${1:-1-40}" --jobs 20 --no-shrink --jobtap ./site.py --stand-ins services.py; }
    printf "%s\n" "import trio" "        with trio.move_on_after(5): $ask)" | plugin job.prolog async
    test_must_fail check >report
    grep CalledProcessError report
    echo "import trio; $ask, check=False)" | plugin job.epilog async
    test_must_fail check >report
    grep "stranded in CLEANUP" report
    printf "%s\n" "import trio" "        with trio.move_on_after(5):" \
        "            $ask, check=False); assert done.returncode or done.stdout == b\"yes\"" | plugin job.epilog async
    check 1-20 | grep "outside service fails"
    echo "STAND_INS = {\"no.such\": print}" >services.py
    refused "no.such" check
'

test_expect_success 'a function of a library has a stand-in too, which must not hang the broker' '
    echo "STAND_INS = {\"urllib.request.urlopen\": lambda url, timeout=None: url}" >services.py
    printf "%s\n" "import contextlib, urllib.request as web" \
        "        with contextlib.suppress(OSError): assert web.urlopen(\"x\", **{\"timeout\": 1} if self.most else {})" |
        plugin job.new
    fluxlite sim --seeds 1-3 --jobs 10 --stand-ins services.py --jobtap ./site.py most=1
    test_must_fail fluxlite sim --seeds 1-9 --no-shrink --stand-ins services.py --jobtap ./site.py >report
    grep "would block the broker" report
'

test_done
