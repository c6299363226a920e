#!/usr/bin/env bash
# Usage: mutations.sh BUILD | --match
# Shows that the tests guard the exchange in words. In a copy of the tree, it removes one rule at a
# time, and expects a program to fail. With --match it only checks that each rule's code is found.
set -u
export SYNCBN_CUDA_EXCHANGE=words

# Usage: rule NAME PROGRAM FILE CODE REPLACEMENT
rules() {
    rule "the worker waits for every word of a payload" sim-words proto/words.c \
        'return borrows >> 63;' 'return !words[0];'
    rule "the worker waits for every word of a header" sim-words proto/words.c \
        'if (word >> 32 != (uint32_t)sequence)' 'if (i == 0 && word >> 32 != (uint32_t)sequence)'
    rule "the worker clears a request" sim-words proto/words.c \
        'memset(slot->request, 0,' 'memset(slot->request, 0, 0 *'
    rule "the worker clears a reply" sim-words proto/words.c \
        'memset(slot->reply, 0,' 'memset(slot->reply, 0, 0 *'
    rule "the worker clears a count" model-groups proto/words.c 'slot->count = 0;' ''
    rule "a slot is cleared only when every rank holds its reply" model-groups proto/words.c \
        'used_by + 2 > sequence' 'used_by + 1 > sequence'
    rule "a new worker finishes the clearing" model-groups daemon/worker/local_ranks.c \
        'sbn_words_clear(segment, sequence);' ''
    rule "half a request is not taken for a whole one" model-groups daemon/protocol/generation.h \
        '!rank->posted || rank->is_incomplete' '!rank->posted'
    rule "no value is taken for a missing word" sim-words proto/encoding.h \
        '~sbn_bits_of(sbn_with_one_nan(value))' '~sbn_bits_of(value)'
    rule "a tile waits for both words of a pair" sim-words kernels/cuda/turn.cuh \
        'pair.first && pair.second' 'pair.first'
    rule "a kernel waits until its reply is published" sim-words kernels/cuda/control.cuh \
        'if (is_published && count)' 'if (count)'
    rule "a broken rank posts nothing" sim-words kernels/cuda/post.cuh \
        'if (turn.is_broken())' 'if (false)'
    rule "the relay is cleared" sim-residency kernels/cuda/control.cuh \
        'channel < relay.channels' 'channel < 0'
    rule "a block leaves while its grid has not started" sim-residency kernels/cuda/receive.cuh \
        'is_impatient ||' '(is_impatient && !call.workspace->started) || false &&'
    rule "a block leaves when the reply is late" sim-residency kernels/cuda/receive.cuh \
        'is_impatient ||' ''
    rule "a block that will not transform does not wait" sim-residency kernels/cuda/train.cuh \
        'bool has_stayed = false;' 'bool has_stayed = true;'
    rule "the control block polls for blocks that have left" sim-residency kernels/cuda/control.cuh \
        'deferred > 0' 'false'
    rule "a call on another stream follows the signal" sim-streams kernels/cuda/train.cuh \
        'load_acquire_system(signal.word) < signal.value' 'false'
    rule "the host waits for the signal" sim-streams client/cuda/ordering.c \
        '< ordering->queued.signal' '< 0'
}

# Usage: report NAME COMMAND...
report() {
    if "${@:2}"; then echo "ok - $1"; else echo "not ok - $1"; fi
}

if [ "$1" = --match ]; then
    rule() { report "the mutation test finds where $1" test "$(grep -cF -- "$4" "$3")" = 1; }
    rules
    exit
fi

copy=$1/mutations
rm -rf "$copy" && mkdir -p "$copy"
cp -r Makefile client daemon kernels packaging proto systemd tests "$copy"
cd "$copy" || exit 1

build() {
    MAKEFLAGS='' make -j"$(nproc)" BUILD=build NVCC= CFLAGS='-O1 -w' CXXFLAGS='-O1 -w' all "build/tests/$1" >make.log 2>&1
}

# A mutant may also hang.
run() {
    TEST_SECONDS=$1 tests/run.sh "build/tests/$2" >run.log 2>&1
}

passes() {
    build "$1" && run 300 "$1"
}

fails() {
    build "$1" && ! run 60 "$1" && grep -m 1 '^not ok' run.log | sed 's/^not ok/# noticed by/'
}

rule() {
    local source
    source=$(<"$3")
    printf '%s\n' "${source/"$4"/"$5"}" >"$3"
    report "$2 fails unless $1" fails "$2"
    printf '%s\n' "$source" >"$3"
}

for program in sim-words sim-residency sim-streams model-groups; do
    report "$program passes with every rule" passes $program
done
rules
