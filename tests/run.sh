#!/usr/bin/env bash
# Usage: run.sh COMMAND...
# Runs test programs that speak TAP, and closes with their count. A command that reports no test
# counts as one. All must end within TEST_SECONDS together.
set -u
export CMOCKA_MESSAGE_OUTPUT=TAP
unset SYNCBN_SOCKET SYNCBN_GROUP SYNCBN_TIMEOUT SYNCBN_CPU

log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 failed=0 skipped=0
failures=()

for command in "$@"; do
    echo "== $command (at $SECONDS s)"
    left=$((${TEST_SECONDS:-1100} - SECONDS))
    # cmocka marks a skip as "not ok", which would read as a failure.
    # shellcheck disable=SC2086 # a command has arguments
    timeout --foreground -k 5 $((left > 0 ? left : 1)) $command 2>&1 </dev/null |
        sed -u -e 's/^not \(ok .*# SKIP\)/\1/' -e '/^1\.\.[0-9]/d' -e '/^# ok - /d' -e '/^TAP version/d' | tee "$log"
    status=${PIPESTATUS[0]}
    skips=$(grep -c '^ok .*# SKIP' "$log")
    good=$(($(grep -c '^ok ' "$log") - skips))
    bad=$(grep -c '^not ok ' "$log")
    if [ "$status" != 0 ] && [ "$bad" = 0 ]; then
        echo "not ok - it ended with status $status"
        bad=1
    fi
    [ $((good + bad + skips)) != 0 ] || good=1
    [ "$bad" = 0 ] || failures+=("$command")
    passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + skips))
done

[ "$failed" = 0 ] || printf 'Failed: %s\n' "${failures[@]}"
if [ "$skipped" = 0 ]; then
    echo "$passed passed, $failed failed"
else
    echo "$passed passed, $failed failed, $skipped skipped"
fi
[ "$failed" = 0 ]
