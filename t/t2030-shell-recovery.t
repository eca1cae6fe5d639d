#!/usr/bin/env bash
test_description='Job shells through reloads, crashes and other users'
. "$(dirname "$0")/sharness.sh"

as_nobody() { setpriv --reuid=nobody --regid="$(id -g nobody)" --init-groups "$@"; }
[[ $EUID == 0 ]] && as_nobody fluxlite run --help >/dev/null 2>&1 && test_set_prereq ROOT

export WAIT='until [ -e go ]; do sleep 0.05; done'

test_expect_success 'job-exec is reloaded under a job, whose output has no gap and no repeat' '
    start_instance
    id=$(fluxlite submit sh -c "seq 100000; $WAIT; seq 100001 600000; exit 3")
    await "$id" start
    fluxlite module reload job-exec
    fluxlite module remove job-exec
    touch go
    fluxlite module load job-exec
    test_expect_code 3 fluxlite job attach "$id" >seen
    seq 600000 | cmp - seen
'

test_expect_success 'a PMI barrier opens although the leader crashed while tasks waited at it' '
    start_instance -s 2
    barrier="touch {{rank}}; echo cmd=barrier_in >&3; read -r reply <&3; echo \$reply"
    id=$(fluxlite submit -N2 bash -c "[ {{rank}} = 0 ] || $WAIT; $barrier")
    eventually test -e 0
    crash
    touch go
    eventually test -e 1
    start_instance -s 2
    is "$(fluxlite job attach "$id" | grep -c barrier_out)" 2
'

test_expect_success 'a time limit is enforced while the broker is down' '
    start_instance
    id=$(fluxlite submit -t 2s sh -c "echo \$\$ >pid; exec sleep 300")
    eventually test -s pid
    crash
    eventually gone "$(cat pid)"
    start_instance
    test_expect_code 142 fluxlite job status "$id"
    is "$(field "$id" result)" TIMEOUT
'

test_expect_success 'a killed shell fails its job, and leaves no process and no scratch folder' '
    start_instance
    id=$(fluxlite submit sh -c "touch {{tmpdir}}/f; echo \$PPID \$\$ {{tmpdir}} >facts; exec sleep 300")
    eventually test -s facts
    read -r shell task scratch <facts
    kill -KILL "$shell"
    await "$id" clean
    gone "$task"
    test ! -e "$scratch"
    is "$(field "$id" result)" FAILED
    fluxlite run true
'

test_expect_success 'output that is lost while its shell and its broker are both dead is reported' '
    start_instance
    id=$(fluxlite submit sh -c "echo \$PPID >shell; echo precious; $WAIT")
    eventually grep -rq precious state/output
    await "$id" start
    key=$(readlink "/proc/$(cat shell)"/fd/* | grep "\.key$")
    cp "$key" begun
    crash
    touch go
    eventually test_expect_code 1 cmp -s "$key" begun
    kill -KILL "$(cat shell)"
    eventually gone "$(cat shell)"
    truncate -s 0 state/output/*
    start_instance
    await "$id" clean
    is "$(field "$id" result)" COMPLETED
    fluxlite job eventlog "$id" | grep "some output from rank 0 was lost"
'

test_expect_success 'a job that sends its shell a stray signal can still be cancelled' '
    start_instance
    id=$(fluxlite submit sh -c "$WAIT; kill -TSTP \$PPID; touch sent; exec sleep 300")
    fluxlite job wait-event -q "$id" start
    touch go
    eventually test -e sent
    fluxlite cancel "$id"
    fluxlite job wait-event -q -t 30s "$id" clean
'

test_expect_success 'no shell lingers after a shutdown' '
    start_instance
    shell=$(fluxlite run sh -c "echo \$PPID")
    parent=$(awk "/^PPid/ { print \$2 }" "/proc/$shell/status")
    fluxlite shutdown
    eventually gone "$shell"
    eventually gone "$parent"
'

test_expect_success 'the jobs of a temporary instance die with its broker' '
    fluxlite start sh -c "
        fluxlite submit sh -c \"echo \\\$\\\$ >go; exec sleep 300\"
        $WAIT
        kill -KILL \$(fluxlite getattr broker.pid)" || true
    eventually gone "$(cat go)"
'

test_expect_success ROOT 'a guest has a shell of their own, whose files are out of their reach' '
    chmod 1777 .
    start_instance --conf=access.allow-guest-user=true
    fluxlite run true
    is "$(as_nobody fluxlite run id)" "$(id nobody)"
    refused "permission denied" as_nobody fluxlite run sh -c "ls /proc/\$PPID/fd"
    scratch=$(as_nobody fluxlite run sh -c "cd {{tmpdir}}; pwd; mkdir -p a/b; chmod 0 a .")
    test ! -e "$scratch"
    mkdir -m 700 private
    refused "permission denied" as_nobody fluxlite run --output="$PWD/private/out" true
'

test_expect_success ROOT 'the job of a guest outlives the broker, and cannot stop its shell for good' '
    chmod 1777 .
    start_instance --conf=access.allow-guest-user=true
    id=$(as_nobody fluxlite submit sh -c "kill -STOP \$PPID; touch ready; $WAIT; id -un")
    eventually test -e ready
    crash
    start_instance
    touch go
    is "$(fluxlite job attach "$id")" nobody
'

test_done
