#!/usr/bin/env bash
# Runs the CUDA tests and benchmark on a real GPU. `make gpu-bundle` puts this beside all that it
# needs, so the folder can be copied to a machine that has only the driver.
set -eu
cd "$(dirname "$0")"
if [ "${1:-}" = torch ]; then
    # The package brings its own libraries, and Python must keep the system's.
    export LD_LIBRARY_PATH=${USUAL_LIBRARY_PATH-${LD_LIBRARY_PATH:-}} PYTHONPATH=$PWD/python
    if ! python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
        echo "ok 1 # SKIP the PyTorch package, since python3 has no PyTorch with CUDA"
        exit
    fi
    TEST_DEVICE=cuda PYTORCH_NVML_BASED_CUDA_CHECK=1 python3 -m pytest --quiet --tap --show-capture=stderr \
        --numprocesses=auto --maxprocesses=8 --ignore=tests/torch/test_install.py
    exit
fi
export USUAL_LIBRARY_PATH=${USUAL_LIBRARY_PATH-${LD_LIBRARY_PATH:-}}
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PATH=$PATH:/usr/local/cuda/bin
export TEST_SECONDS=460
# PyTorch's NCCL will do where the system has none.
if nccl=$(python3 -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null); then
    LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$nccl/lib
fi

if [ $# = 0 ]; then
    tests/gpu-probe
    exec tests/run.sh tests/gpu-streams tests/gpu-alone tests/gpu-sit_out tests/gpu-values tests/gpu-nccl tests/gpu-bench \
        "bin/syncbnctl run -n 1 -- bin/syncbnctl health --gpu" \
        "./run torch" "./run memcheck" "./run synccheck" "./run racecheck"
elif command -v compute-sanitizer >/dev/null; then
    exec compute-sanitizer --tool "$1" --target-processes application-only --error-exitcode 1 tests/gpu-alone
else
    echo "ok 1 # SKIP $1, since compute-sanitizer is not installed"
fi
