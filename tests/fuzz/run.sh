#!/usr/bin/env bash
# Usage: run.sh SECONDS PROGRAM...
# Runs each libFuzzer program for that long, as many at once as there are cores. Its corpus and any
# input that fails are kept beside it.
set -u
seconds=$1
shift

fuzz() {
    mkdir -p "$1.corpus"
    if "$1" -max_total_time="$seconds" -timeout=20 -max_len=2200 -len_control=20 -use_value_profile=1 \
        -dict="$(dirname "$0")/words.dict" -artifact_prefix="$1." "$1.corpus" >"$1.log" 2>&1; then
        echo "ok - $(basename "$1"): $(tail -n 1 "$1.log")"
    else
        echo "not ok - $(basename "$1")"
        tail -n 60 "$1.log" | sed 's/^/# /'
    fi
}

for program in "$@"; do
    [ "$(jobs -r | wc -l)" -lt "$(nproc)" ] || wait -n
    fuzz "$program" &
done
wait
