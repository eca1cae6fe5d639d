#!/usr/bin/env bash
test_description='Options that an installed package adds to the commands that submit a job'
. "$(dirname "$0")/sharness.sh"

install_package() {
    mkdir site_policy-1.dist-info
    printf 'Name: site-policy\nVersion: 1\n' >site_policy-1.dist-info/METADATA
    cat >site_policy-1.dist-info/entry_points.txt <<END
[fluxlite.options]
dataset = fluxlite.etc.options.dataset:dataset
big = site_policy:big
stray = site_policy:stray
hours = site_policy:hours
absent = site_policy:absent
END
    printf '%s\n' 'def big(): return ["--mem", "8G", "-t1h"]' 'def stray(): return ["rm"]' \
        'def hours(count: int): return [f"-t{count * 60}m"]' >site_policy.py
    export PYTHONPATH=$PWD
}

asked() { jq -c '[(.attributes.system | .dependencies[0].value, .duration), .tasks[0].command[-1]]'; }

test_expect_success 'an option stands for others, in its place, and not among the arguments of the command' '
    install_package
    is "$(fluxlite run --dry-run -lN 1 --dataset sky --big echo --big | asked)" "[\"sky\",3600,\"--big\"]"
    is "$(fluxlite submit --dry-run --big -t1m --dataset=sky -- true | asked)" "[\"sky\",60,\"true\"]"
    printf "#!/bin/sh\n# flux: -n1 --dataset=sky\n" >script
    is "$(fluxlite batch --dry-run --big script last | asked)" "[\"sky\",3600,\"last\"]"
    is "$(fluxlite run --dry-run --hours=2 true | asked)" "[null,7200,\"true\"]"
    fluxlite run --help | grep -e "--dataset NAME  *Wait until"
'

test_expect_success 'a wrong value or a broken package is named in one line' '
    install_package
    for wrong in "--dataset=/:not the name" "--big=1:takes no value" "--stray:not all options" \
        "--absent:site_policy:absent adds, is broken" "--other:unrecognized" "--hours=x:a whole number"; do
        test_must_fail fluxlite run --dry-run "${wrong%%:*}" true 2>said
        grep -F "${wrong#*:}" said
        is "$(wc -l <said)" 1
    done
'

test_expect_success 'a command that uses none does not look for any' '
    install_package
    PYTHONPROFILEIMPORTTIME=1 fluxlite run --dry-run -N1 --mem 1G echo --big 2>imports
    grep fluxlite.jobspec imports
    test_must_fail grep -e importlib.metadata -e site_options imports
'

test_done
