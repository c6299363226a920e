#!/usr/bin/env bash
# Usage: products.sh BUILD [cuda]
# Tests what the build makes, as someone who installs it and links against it meets it. With `cuda`,
# it tests what differs in a build with CUDA.
# shellcheck disable=SC2317 # tests are called by name
set -u
build=$(realpath "$1")
# shellcheck source=tests/tap.sh
. tests/tap.sh
prefix=$scratch/stage/opt/syncbn
dataset=${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
export SYNCBN_SOCKET=$scratch/none.sock CUDA_VISIBLE_DEVICES=

function_names() {
    grep -o 'syncbn_[a-z_]*(' | tr -d '(' | sort
}

declared_functions() {
    ${CC:-cc} -E -P client/include/syncbn/syncbn.h | function_names
}

the_libraries_export_the_header_and_nothing_else() {
    diff <(declared_functions) <(nm -D --defined-only "$build/lib/libsyncbn-client.so" | awk '$2 != "A" {sub(/@.*/, ""); print $3}' | sort)
    diff <(declared_functions) <(nm -g --defined-only "$build/lib/libsyncbn-client.a" | awk 'NF == 3 {print $3}' | sort)
}

the_shared_library_has_a_soname_and_needs_only_libc() {
    readelf -d "$build/lib/libsyncbn-client.so" >"$scratch/dynamic"
    grep -F 'soname: [libsyncbn-client.so.0]' "$scratch/dynamic"
    test -z "$(grep NEEDED "$scratch/dynamic" | grep -vE '\[(lib(c|m|dl|rt|pthread)\.|ld-linux)')"
}

the_library_has_no_way_to_print_or_exit() {
    nm -u "$build/lib/libsyncbn-client.a" | awk '{print $2}' >"$scratch/used"
    grep -x memfd_create "$scratch/used"
    test -z "$(grep -xE '(__)?(v?f?printf|f?puts|fwrite|perror|std(out|err)|_?exit|abort|v?(err|warn)x?)(_chk)?' "$scratch/used")"
}

# Builds a C++ trainer against the staged installation, and runs it with the installed programs.
build_and_run_as_a_user() {
    cat >"$scratch/user.cc" <<'EOF'
#include <syncbn/syncbn.h>
int main()
{
    syncbn_group *group;
    if (syncbn_join_env(&group))
        return 1;
    float x = 2.0f * static_cast<float>(syncbn_rank(group));
    double saved[2];
    syncbn_layer layer = syncbn_layer_init("bn", 1);
    syncbn_batch batch = {SYNCBN_FLOAT32, 2, {1, 1}, SYNCBN_CHANNELS_FIRST, SYNCBN_HOST, nullptr, 0, nullptr};
    syncbn_forward_args args = {{&x, nullptr}, {}, {&x, nullptr}, saved, false};
    return syncbn_forward(group, &layer, &batch, &args) || saved[0] != 1;
}
EOF
    ${CXX:-g++} -std=c++11 -Wall -Wextra -Wpedantic -Werror "$scratch/user.cc" "$@" -o "$scratch/user"
    "$prefix/bin/syncbnctl" run -n 2 -- "$scratch/user"
}

installed() {
    PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --define-prefix "$@" syncbn-client
}

an_installation_serves_a_cxx_program_through_pkg_config() {
    make install BUILD="$1" DESTDIR="$scratch/stage" PREFIX=/opt/syncbn
    # shellcheck disable=SC2046 # flags are words
    build_and_run_as_a_user $(installed --cflags --libs) -Wl,-rpath,"$prefix/lib"
}

the_sample_configuration_needs_only_a_key() {
    "$prefix/bin/syncbnctl" keygen "$scratch/key"
    sed -E "s|/etc/syncbn/cluster.key|$scratch/key|; s/^#([a-z_]+ = |\[)/\1/" "$prefix/share/syncbn/syncbnd.conf" >"$scratch/all.conf"
    "$prefix/bin/syncbnd" --check-config "$scratch/all.conf" >"$scratch/settings"
    grep -x 'listen = 0.0.0.0:7461' "$scratch/settings"
    diff <(sed -n '/limits/,$p' "$scratch/settings") <("$prefix/bin/syncbnd" --check-config /dev/null)
}

# Usage: completions WORD...
completions() {
    # shellcheck source=packaging/completion.bash
    . "$prefix/share/bash-completion/completions/$1"
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
    "_$1" || true
    printf '%s\n' "${COMPREPLY[@]}"
}

every_option_has_a_manual_entry_and_completes() {
    mandoc -T lint -W warning "$prefix"/share/man/man*/*
    completions syncbnd '' >"$scratch/syncbnd"
    for command in $(completions syncbnctl '' | grep -v '^-'); do
        completions syncbnctl "$command" ''
    done >"$scratch/syncbnctl"
    for program in syncbnd syncbnctl; do
        for option in $("$prefix/bin/$program" --help | grep -oE -- '--[a-z-]+'); do
            grep -x -- "$option" "$scratch/$program"
            grep -F -- "${option//-/\\-}" "$prefix"/share/man/man?/"$program".?
        done
    done
    while read -r key _; do
        grep -E "^\.B[IR] $key " "$prefix/share/man/man5/syncbnd.conf.5"
    done < <(grep ' = ' "$scratch/settings")
    test "$(completions syncbnctl he)" = health
}

the_manual_has_the_prototype_of_every_function() {
    mandoc -T ascii packaging/man/syncbn.3 | sed 's/.\x08//g' |
        sed -n '/^SYNOPSIS/,/^DESCRIPTION/{/^ /p}' >"$scratch/synopsis.c"
    diff <(declared_functions) <(function_names <"$scratch/synopsis.c")
    # The synopsis includes the header, so a prototype that differs from the header's is an error.
    ${CC:-cc} -fsyntax-only -Wall -Werror -Iclient/include "$scratch/synopsis.c"
}

each_alert_fires_for_its_fault_alone() {
    promtool check rules "$prefix/share/syncbn/alerts.yml"
    promtool test rules tests/service/alerts.yml
}

the_daemon_links_no_transport() {
    test -z "$(ldd "$build/bin/syncbnd" | grep -E 'libuc[pst]|libnccl|libcuda')"
    ldd "$build/libexec/syncbn/syncbnd-worker" | grep libucp
}

the_static_library_links_alone() {
    rm "$prefix"/lib/libsyncbn-client.so
    # shellcheck disable=SC2046 # flags are words
    build_and_run_as_a_user $(installed --cflags --libs --static)
    test -z "$(readelf -d "$scratch/user" | grep syncbn-client)"
}

# Usage: code_block PAGE HEADING LANGUAGE
# Prints the first block of that language in the section with that heading, and fails if it has none.
code_block() {
    awk -v heading="$2" -v fence="\`\`\`$3" '
        inside && /^```$/ {exit}
        inside {print; next}
        sub(/^#+ /, "") {in_section = $0 == heading}
        in_section && $0 == fence {inside = 1}
        END {exit !inside}' "$1"
}

# Usage: build_example PAGE HEADING LIBRARY_FOLDER [FLAG]...
build_example() {
    code_block "$1" "$2" c >"$scratch/example.c"
    ${CC:-cc} -Wall -Wextra -Werror -Iclient/include "$scratch/example.c" \
        "$3/libsyncbn-client.so.0" -Wl,-rpath,"$3" "${@:4}" -o "$scratch/example"
}

# Usage: example_prints_what_the_page_shows PAGE HEADING
example_prints_what_the_page_shows() {
    code_block "$1" "$2" text >"$scratch/expected"
    "$build/bin/syncbnctl" run -n 2 -- "$scratch/example" | sort | diff "$scratch/expected" -
}

the_readme_example_builds_and_runs() {
    build_example README.md 'From C' "$build/lib"
    "$build/bin/syncbnctl" run -n 2 -- "$scratch/example" | grep -F 'mean 1.5'
}

the_backward_example_prints_the_documented_gradients() {
    local section=(docs/library.md 'Example: a backward pass')
    build_example "${section[@]}" "$build/lib"
    example_prints_what_the_page_shows "${section[@]}"
}

the_cuda_example_prints_the_documented_output_on_simulated_gpus() {
    local section=(docs/library.md 'Example: a layer on a CUDA stream') sim=$build/tests/sim
    build_example "${section[@]}" "$sim" -Itests/sim/include "$sim/libcuda.so.1"
    CUDA_SIM_DEVICES=2 example_prints_what_the_page_shows "${section[@]}"
    CUDA_SIM_DEVICES=1 example_prints_what_the_page_shows "${section[@]}"
}

# Prints the losses of the trainer's three runs.
losses() {
    "$build/bin/syncbnctl" run -n 4 -- "$@" | awk '/ loss / {print $NF}' | xargs
}

synchronized_training_follows_one_process_and_local_training_does_not() {
    losses "$build/examples/fashion-mnist" "$dataset" 100 |
        awk '{print; exit !(NF == 3 && ($1 - $3) ^ 2 < 0.0003 ^ 2 && $2 > $3 + 0.1)}'
}

the_trainer_gets_the_same_losses_on_simulated_gpus() {
    echo "$(losses "$build/tests/sim-trainer" "$dataset" 30) $(losses "$build/examples/fashion-mnist" "$dataset" 30)" |
        awk '{print; exit !(NF == 6 && ($1 - $4) ^ 2 < 0.0003 ^ 2 && ($3 - $6) ^ 2 < 0.0003 ^ 2)}'
}

the_report_gives_the_median_ratio_and_its_interval() {
    local ours theirs
    ours=$(seq -s, 2 2 202) theirs=$(printf '2,%.0s' $(seq 101))
    echo '{"work":"w","variant":"v","beside":"b","target":50,"ours":{"rounds":['"$ours"'],"p99":7},"theirs":{"rounds":['"${theirs%,}"'],"p99":3}}' |
        "$build/tests/bench-report" | grep -E '^v +102.0 +7.0 +2.0 +3.0 +51.000 +40.75.-61.24. +50 MISSED'
}

# Usage: gpu_check STATUS ARGUMENT...
gpu_check() {
    local status=0
    "$build/sim-check/run" --out "$scratch/results of a check" "${@:2}" || status=$?
    test "$status" = "$1"
}

the_gpu_check_lists_a_skipped_part_as_not_run() {
    PYTHON=false gpu_check 2 training health memcheck
    gpu_check 0 memory
    cd "$scratch/results of a check"
    grep '^training *not run: .*no PyTorch' summary.txt
    grep '^memcheck *not run: .*compute-sanitizer' summary.txt
    grep '^health *passed' summary.txt
    grep 'a layer ran on 8 GPUs' health.log
}

the_gpu_check_ends_all_that_a_late_part_started_and_goes_on() {
    printf '#!/bin/sh\nsetsid sleep 600 &\necho $! >%s\nexec sleep 600\n' "$scratch/pid" >"$scratch/stuck"
    chmod +x "$scratch/stuck"
    PYTHON=$scratch/stuck gpu_check 1 --limit 3 training memcheck
    grep '^training *FAILED' "$scratch/results of a check/summary.txt"
    grep 'had not ended after' "$scratch/results of a check/training.log"
    grep SKIP "$scratch/results of a check/memcheck.log"
    test -z "$(cat "/proc/$(cat "$scratch/pid")/cmdline" 2>/dev/null)"
}

every_kernel_compiles_for_every_target_without_spills() {
    local report=$build/obj/kernels/cuda/launch.ptxas
    for arch in $CUDA_ARCHS; do
        test "$(grep -c "Compiling entry function .* for 'sm_$arch'" "$report")" = 76
    done
    grep 'stack frame' "$report" | sort | uniq -c | awk '{print} END {exit !(NR == 1 && $2 + $6 + $10 == 0)}'
}

# ptxas may fuse a multiply and an add unless each names its rounding.
no_multiply_and_add_can_be_fused_unless_the_source_says_so() {
    for arch in $CUDA_ARCHS; do
        local ptx=("$build"/obj/kernels/cuda/launch.kept/*"$arch".ptx)
        [ -e "${ptx[0]}" ] || ptx=("$build"/obj/kernels/cuda/launch.kept/launch.ptx)
        test "$(grep -cE '\s(mul|add|sub)\.f(32|64)\s' "${ptx[0]}")" = 0
        # These update the running statistics, and their source has no fma in fp64 for fp32 tensors.
        awk '/\.entry/ {inside = /transform_kernelIL9sbn_dtype1/} inside' "${ptx[0]}" >"$scratch/transforms"
        grep -q 'mul\.rn\.f64' "$scratch/transforms"
        test "$(grep -c 'fma\.rn\.f64' "$scratch/transforms")" = 0
    done
}

# Each fence or acquire of the system's scope is a further trip over the bus.
an_exchange_in_words_has_no_fence_before_its_last_signal() {
    local ptx=("$build"/obj/kernels/cuda/launch.kept/*.ptx)
    awk '/\.entry/ {inside = /train_kernel/; kernels += inside}
         inside && /(membar|fence[.a-z_]*|acquire|release|acq_rel)\.sys/ {found[$1]++; all++}
         END {for (each in found) print each, found[each]
              exit !(kernels == 24 && all == 24 && found["st.release.sys.global.u64"] == 24)}' "${ptx[0]}"
}

the_gpu_check_fails_where_there_is_no_gpu() {
    cp -a "$build/gpu-check" "$scratch/moved"
    if "$scratch/moved/run" --out "$scratch/none" >"$scratch/said" 2>&1; then false; fi
    grep 'no usable GPU' "$scratch/said"
    test "$(du -sm --apparent-size "$scratch/moved" | cut -f 1)" -lt 55
}

check the_libraries_export_the_header_and_nothing_else
check the_shared_library_has_a_soname_and_needs_only_libc
check the_library_has_no_way_to_print_or_exit
check an_installation_serves_a_cxx_program_through_pkg_config "$1"
check the_static_library_links_alone
if [ "${2:-}" = cuda ]; then
    check every_kernel_compiles_for_every_target_without_spills
    check no_multiply_and_add_can_be_fused_unless_the_source_says_so
    check an_exchange_in_words_has_no_fence_before_its_last_signal
    check the_gpu_check_fails_where_there_is_no_gpu
else
    check the_sample_configuration_needs_only_a_key
    check every_option_has_a_manual_entry_and_completes
    check the_manual_has_the_prototype_of_every_function
    check each_alert_fires_for_its_fault_alone
    check the_daemon_links_no_transport
    check the_readme_example_builds_and_runs
    check the_backward_example_prints_the_documented_gradients
    check the_cuda_example_prints_the_documented_output_on_simulated_gpus
    check synchronized_training_follows_one_process_and_local_training_does_not
    check the_trainer_gets_the_same_losses_on_simulated_gpus
    check the_report_gives_the_median_ratio_and_its_interval
    check the_gpu_check_lists_a_skipped_part_as_not_run
    check the_gpu_check_ends_all_that_a_late_part_started_and_goes_on
fi
finish
