#!/usr/bin/env bash
# Runs the CUDA tests and benchmarks. `make gpu-bundle` puts this beside all that it needs, so the
# folder can be copied to a machine that has only the driver.
set -euo pipefail

# Name, seconds, whether it runs again as NAME.words, and what it is. The parts that matter most come
# first.
LISTED="\
streams 120 both the exchange inside a stream, graphs and failures, from C
overlap 60 both the backward pass in two halves
selftest 120 both syncbn_torch.selftest, with a rank on each GPU or two on the one
words 120 once the exchange in words, with replies that are half written
residency 180 once calls in one launch, beside kernels that take most of the GPU
training 420 both four networks under DDP, against one process
torch-cuda 300 both graphs, reduce-overhead, Join, exits and the watchdog, from PyTorch
values 300 both every kernel against the oracle
bench 240 once both exchanges beside a bare round trip, and large layers beside a device copy
torch-bench 600 once both exchanges in whole steps and layers, beside PyTorch's and cuDNN's
torch-compiled 600 once the same for compiled steps
wheel 420 both streams and values, with the library of the portable wheel
memory 60 both which memory is accepted, contexts, and what is said of a driver that will not do
health 60 both syncbnctl health --gpu
alone 120 both random layers in one process
sit-out 60 both uneven numbers of steps, from C
nccl 120 both the NCCL transport, with two daemons on one GPU
torch-own 540 both the package's tests, with a GPU for each rank
torch-shared 540 both the package's tests, with all ranks on one GPU
huge 480 both tensors of more than 2^31 elements
memcheck 240 both compute-sanitizer
synccheck 240 both compute-sanitizer
racecheck 480 both compute-sanitizer"
PARTS=$(awk '{both = $3 == "both"; $3 = ""; print} both {print $1 ".words", $2, "the same, with the exchange in words"}' <<<"$LISTED")

usage() {
    cat <<EOF
Usage: run [--out FOLDER] [--limit SECONDS] [PART]...

Runs the parts, or all of them. Each is ended after its limit, and leaves PART.log and a line of
summary.txt in FOLDER (./gpu-results). PYTHON names the interpreter that has PyTorch (python3).
The status is 0 if all parts passed, 1 if one failed, and 2 if none failed but one was not run.

EOF
    awk '{name = $1; limit = $2; $1 = $2 = ""; printf "  %-18s %3d s %s\n", name, limit, $0}' <<<"$PARTS"
}

here=$(dirname "$(realpath "$0")")
native=$here/python/syncbn_torch/native
brief=
[ ! -d "$native/tests/sim" ] || brief=--brief
export PATH=$PATH:/usr/local/cuda/bin

# Ranks are forked, so asking for the GPUs must not start CUDA.
python() {
    PYTHONPATH=$here/python FASHION_MNIST=$here/fashion-mnist PYTORCH_NVML_BASED_CUDA_CHECK=1 \
        "${PYTHON:-python3}" "$@"
}

not_run() {
    echo "ok # SKIP $part, since $1"
    exit
}

# Usage: pytest GPUS ARGUMENT...
# TF32 has ten bits, and the tests compare with float64.
pytest() {
    TEST_GPUS=$1 NVIDIA_TF32_OVERRIDE=0 python -m pytest --quiet --tap --show-capture=stderr -p no:cacheprovider "${@:2}"
}

package_tests() {
    pytest "$1" --numprocesses=$(($(nproc) < 4 ? 0 : $(nproc) < 24 ? ($(nproc) + 2) / 3 : 8)) \
        --ignore=tests/torch/test_{alarms,wheel,header,private_parts,store,recipes,resnet,training,cuda}.py
}

report() {
    "$native/tests/bench-report" "$out/$part.json"
    grep -q '"ratio"' "$out/$part.json"
}

pytorch_benchmark() {
    TEST_GPUS=1 python tests/bench/pytorch_gpu.py $brief "$@" | report
}

# It travels compressed, since it is as large as all the rest.
test_with_the_wheels_library() {
    [ -e wheel-library.gz ] || not_run "the check was built without the wheel's library"
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    zcat wheel-library.gz >"$folder/libsyncbn-client.so.0"
    export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    ldd "$native/tests/values" | grep -F "$folder/"
    "$native/tests/streams"
    "$native/tests/values"
}

perform() {
    cd "$here"
    case $part in
    selftest | training | torch-*)
        python -c 'import torch; assert torch.cuda.is_available()' ||
            not_run "${PYTHON:-python3} has no PyTorch that can use the GPU"
        ;;
    *check)
        [ -z "$brief" ] || not_run "compute-sanitizer cannot look into the simulator"
        command -v compute-sanitizer >/dev/null || not_run "compute-sanitizer is not installed"
        ;;
    esac
    case $part in
    selftest)
        GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME='=lo' python -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
            --nproc-per-node=$((gpus < 2 || ${#brief} ? 2 : gpus)) -m syncbn_torch.selftest
        ;;
    training) pytest "$gpus" tests/torch/test_training.py ;;
    torch-cuda) pytest "$gpus" tests/torch/test_cuda.py ;;
    torch-own)
        [ "$gpus" -gt 1 ] || not_run "it needs two GPUs"
        package_tests "$gpus"
        ;;
    torch-shared) package_tests shared ;;
    bench) "$native/tests/bench" $brief | report ;;
    torch-bench) pytorch_benchmark steps layers masks ;;
    torch-compiled) pytorch_benchmark compiled ;;
    wheel) test_with_the_wheels_library ;;
    health) "$native/bin/syncbnctl" run -n 1 -- "$native/bin/syncbnctl" health --gpu ;;
    nccl)
        # PyTorch's will do where the system has none.
        nccl=$("${PYTHON:-python3}" -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null) &&
            export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$nccl/lib
        "$native/tests/nccl"
        ;;
    *check) compute-sanitizer --tool "$part" --target-processes application-only --error-exitcode 1 "$native/tests/alone" ;;
    *) "$native/tests/${part/-/_}" ;;
    esac
}

# tests/run.sh comes back here for each part.
if [ "${1:-}" = --perform ]; then
    part=${2%.words} gpus=$GPU_CHECK_GPUS out=$GPU_CHECK_OUT
    export SYNCBN_CUDA_EXCHANGE=fenced
    [ "$part" = "$2" ] || SYNCBN_CUDA_EXCHANGE=words
    perform
    exit
fi

out=gpu-results limit='' chosen=()
while [ $# != 0 ]; do
    case $1 in
    --out) out=${2:?--out needs a folder} && shift ;;
    --limit) limit=${2:?--limit needs a number of seconds} && shift ;;
    --help) usage && exit ;;
    *)
        cut -d ' ' -f 1 <<<"$PARTS" | grep -qxF -- "$1" || { echo "There is no part \"$1\"." && usage; exit 1; } >&2
        chosen+=("$1")
        ;;
    esac
    shift
done
[[ $limit =~ ^([1-9][0-9]*)?$ ]] || { echo "--limit is \"$limit\"; it must be a whole number of seconds." >&2; exit 1; }
[ ${#chosen[@]} != 0 ] || mapfile -t chosen < <(cut -d ' ' -f 1 <<<"$PARTS")

mkdir -p "$out"
out=$(realpath "$out")
timeout 60 "$native/tests/probe" >"$out/gpus.txt"
uniq -c "$out/gpus.txt"
GPU_CHECK_GPUS=$(wc -l <"$out/gpus.txt")
export GPU_CHECK_GPUS GPU_CHECK_OUT=$out
cd "$here"

# Parts that ran earlier keep their lines, so that a check can be made in several sittings.
record() {
    { grep -sv "^$1 " "$out/summary.txt" || true; printf '%-18s %s\n' "$1" "$2"; } >"$out/summary.new"
    mv "$out/summary.new" "$out/summary.txt"
}

for part in "${chosen[@]}"; do
    record "$part" "not run, since the check ended before it"
done
status=0
for part in "${chosen[@]}"; do
    began=$SECONDS
    TEST_JOBS=1 TEST_SECONDS=${limit:-$(awk -v part="$part" '$1 == part {print $2}' <<<"$PARTS")} \
        tests/run.sh "./run --perform $part" | tee "$out/$part.log" | sed -uE '/^[0-9]+ passed, [0-9]+ failed/d' || true
    counts=$(tail -n 1 "$out/$part.log")
    case $counts in
    "0 passed, 0 failed"*)
        record "$part" "not run: $(sed -n 's/^ok .*# SKIP *//p' "$out/$part.log" | head -n 1)"
        [ $status = 1 ] || status=2
        ;;
    *" passed, 0 failed"*) record "$part" "passed in $((SECONDS - began)) s ($counts)" ;;
    *) record "$part" "FAILED in $((SECONDS - began)) s ($counts)" && status=1 ;;
    esac
done
echo "== $out/summary.txt"
cat "$out/summary.txt"
exit $status
