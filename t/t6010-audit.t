#!/usr/bin/env bash
test_description='The audit and the timeline of a real instance'
. "$(dirname "$0")/sharness.sh"

intrude() { fluxlite submit --setattr=alloc-bypass.R="$(fluxlite R encode -r 0)" true; }

test_expect_success 'an honest history passes, with retries, units, a crash and active jobs' '
    start_instance
    fluxlite audit | grep "jobs: 0"
    perilog true true
    await "$(fluxlite submit --retry=1 false)" clean
    await "$(mock 300)" start
    crash
    start_instance
    prints "jobs: 2, active: 1, allocations: 3, violations: 0" fluxlite audit
'

test_expect_success 'an overlap names both jobs, and says whether alloc-check stopped it' '
    start_instance
    fluxlite jobtap load alloc-bypass
    holder=$(mock 300 -N1 -x) && await "$holder" start
    stopped=$(intrude) && await "$stopped" clean
    fluxlite jobtap remove alloc-check
    ran=$(intrude) && await "$ran" clean
    test_must_fail fluxlite audit >report
    grep "$stopped.*$holder.*ran nothing" report
    grep "$ran.*$holder" report | grep -v "ran nothing"
    test_must_fail fluxlite audit --json >report
    prints 2 python3 -c "import json; print(len(json.load(open(\"report\"))[\"violations\"]))"
'

test_expect_success 'the timeline of an instance shows its jobs, from any time on' '
    start_instance
    fluxlite timeline | grep "0 jobs"
    perilog true true
    fluxlite run --job-name="<b>&" true
    fluxlite queue drain
    fluxlite timeline --since=-1h -o chart.svg
    grep "&lt;b&gt;&amp; .*prolog.*run.*epilog" chart.svg
    refused "no job was active" fluxlite timeline --until=-1h
    refused "No such file" fluxlite timeline -o absent/chart.svg
'

test_expect_success 'the timeline of a seed is the same each time' '
    fluxlite timeline --seed 4 --jobs 10 >a.svg
    fluxlite timeline --seed 4 --jobs 10 | cmp a.svg -
    refused "goes with --seed" fluxlite timeline --jobs 10
'

test_done
