#!/usr/bin/env bash
# Usage: run.sh COMMAND... [-- COMMAND...]
# Runs test programs that speak TAP, and closes with their count. A command that reports no test
# counts as one. All must end within TEST_SECONDS together.
#
# TEST_JOBS of the first commands run at once, and each one's output then comes when it has ended.
# Those after -- mostly wait for a deadline, so three of them run beside the others.
# Runs that are given one folder as TEST_LOGS are counted together.
set -u
export CMOCKA_MESSAGE_OUTPUT=TAP
unset SYNCBN_SOCKET SYNCBN_GROUP SYNCBN_TIMEOUT SYNCBN_CPU

all_logs=${TEST_LOGS:-$(mktemp -d)}
[ -n "${TEST_LOGS:-}" ] || trap 'rm -rf "$all_logs"' EXIT
unset TEST_LOGS
logs=$(mktemp -d -p "$all_logs")

# Usage: run_within SECONDS COMMAND
# Launchers put their children in sessions of their own, so a variable marks all that it starts.
run_within() {
    local mark=TEST_RUN_$$_$BASHPID=1 status=0 file
    # shellcheck disable=SC2086 # a command has arguments
    env "$mark" timeout --foreground -k 5 "$1" $2 2>&1 </dev/null || status=$?
    while read -r file; do
        kill -KILL "${file//[^0-9]/}" 2>/dev/null
    done < <(grep -lszx "$mark" /proc/[0-9]*/environ)
    [ $status != 124 ] || echo "not ok - it had not ended after $1 s"
    return $status
}

# Usage: run COMMAND
run() {
    local log began=$SECONDS left=$((${TEST_SECONDS:-1400} - SECONDS))
    log=$(mktemp -p "$logs" XXXXXX.log)
    echo "== $1"
    # cmocka marks a skip as "not ok", which would read as a failure, and gives no reason.
    run_within $((left > 0 ? left : 1)) "$1" |
        sed -u -e '/^# SKIP, since /{s/^# SKIP//; h; d}' -e '/^not ok .*# SKIP/{s/^not //; G; s/\n//}' \
            -e '/^1\.\.[0-9]/d' -e '/^# ok - /d' -e '/^TAP version/d' | tee "$log"
    local status=${PIPESTATUS[0]}
    if [ "$status" != 0 ] && ! grep -q '^not ok ' "$log"; then
        echo "not ok - it ended with status $status" | tee -a "$log"
    fi
    grep -qE '^(not )?ok ' "$log" || echo "ok - $1" >>"$log"
    ! grep -q '^not ok ' "$log" || echo "Failed: $1" >>"$logs/failed"
    echo "# from $began s to $SECONDS s"
}

# Usage: run_at_once JOBS COMMAND...
run_at_once() {
    for command in "${@:2}"; do
        [ "$(jobs -rp | wc -l)" -lt "$1" ] || wait -n
        # A command after & would ignore Ctrl-C, and so would the programs under test.
        (
            trap - INT QUIT
            output=$(run "$command")
            flock "$logs" cat <<<"$output"
        ) &
    done
    wait
}

computing=()
while [ $# != 0 ] && [ "$1" != -- ]; do
    computing+=("$1")
    shift
done
(
    trap - INT QUIT
    run_at_once 3 "${@:2}"
) &
if [ "${TEST_JOBS:-1}" = 1 ]; then
    for command in "${computing[@]}"; do
        run "$command"
    done
else
    (run_at_once "$TEST_JOBS" "${computing[@]}")
fi
wait

results() {
    cat "$all_logs"/*/*.log
}

skipped=$(results | grep -c '^ok .*# SKIP')
passed=$(($(results | grep -c '^ok ') - skipped))
failed=$(results | grep -c '^not ok ')
# What one run has left out, another may have run.
deselected=$(comm -23 <(results | sed -n 's/^# deselected - //p' | sort -u) \
    <(results | sed -nE 's/^(not )?ok ([0-9]+ )?(- |# SKIP )//; T; s/, since .*//; p' | sort -u) | wc -l)

cat "$all_logs"/*/failed 2>/dev/null
results | sed -n 's/^ok .*# SKIP\( .*, since\)\? //p' | sort | uniq -c | sort -rn | sed -E 's/^ *([0-9]+) /Skipped \1, since /'
echo "$passed passed, $failed failed, $skipped skipped, $deselected deselected"
[ "$failed" = 0 ]
