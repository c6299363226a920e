#!/usr/bin/env bash
# Runs the CUDA tests and benchmarks on a real GPU. `make gpu-bundle` puts this beside all that it
# needs, so the folder can be copied to a machine that has only the driver.
set -euo pipefail
cd "$(dirname "$0")"
export PATH=$PATH:/usr/local/cuda/bin
export TEST_SECONDS=460
export USUAL_LIBRARY_PATH=${USUAL_LIBRARY_PATH-${LD_LIBRARY_PATH:-}}
export LD_LIBRARY_PATH=$PWD/lib${USUAL_LIBRARY_PATH:+:$USUAL_LIBRARY_PATH}

# The PyTorch package brings its own libraries, and Python must keep the system's.
python() {
    LD_LIBRARY_PATH=$USUAL_LIBRARY_PATH PYTHONPATH=$PWD/python TEST_DEVICE=cuda \
        PYTORCH_NVML_BASED_CUDA_CHECK=1 python3 "$@"
}

# PyTorch's NCCL will do where the system has none.
if nccl=$(python -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null); then
    LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$nccl/lib
fi

case ${1:-} in
'')
    tests/gpu-probe
    exec tests/run.sh tests/gpu-streams tests/gpu-alone tests/gpu-sit_out tests/gpu-values tests/gpu-nccl \
        "bin/syncbnctl run -n 1 -- bin/syncbnctl health --gpu" "./run bench" "./run torch" "./run torch-bench" \
        "./run memcheck" "./run synccheck" "./run racecheck"
    ;;
bench)
    tests/gpu-bench | tests/bench-report bench.json
    ;;
torch*)
    if ! python -c 'import torch, torchvision; assert torch.cuda.is_available()' 2>/dev/null; then
        echo "ok 1 # SKIP $1, since python3 lacks torchvision or a PyTorch with CUDA"
    elif [ "$1" = torch ]; then
        python -m pytest --quiet --tap --show-capture=stderr --numprocesses=auto --maxprocesses=8 \
            --ignore=tests/torch/test_install.py
    else
        python tests/bench/pytorch.py | tests/bench-report torch-bench.json
    fi
    ;;
*)
    if command -v compute-sanitizer >/dev/null; then
        exec compute-sanitizer --tool "$1" --target-processes application-only --error-exitcode 1 tests/gpu-alone
    fi
    echo "ok 1 # SKIP $1, since compute-sanitizer is not installed"
    ;;
esac
