#!/usr/bin/env bash
# Runs the CUDA tests and benchmark on a real GPU. `make gpu-bundle` puts this beside all that it
# needs, so the folder can be copied to a machine that has only the driver.
set -eu
cd "$(dirname "$0")"
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PATH=$PATH:/usr/local/cuda/bin
export TEST_SECONDS=460
# PyTorch's NCCL will do where the system has none.
if nccl=$(python3 -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null); then
    LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$nccl/lib
fi

if [ $# = 0 ]; then
    tests/gpu-probe
    exec tests/run.sh tests/gpu-streams tests/gpu-alone tests/gpu-values tests/gpu-nccl tests/gpu-bench \
        "bin/syncbnctl run -n 1 -- bin/syncbnctl health --gpu" \
        "./run memcheck" "./run synccheck" "./run racecheck"
elif command -v compute-sanitizer >/dev/null; then
    exec compute-sanitizer --tool "$1" --target-processes application-only --error-exitcode 1 tests/gpu-alone
else
    echo "ok 1 # SKIP $1, since compute-sanitizer is not installed"
fi
