"""The PyTorch package beside PyTorch, on the CPU. Pipe the output to bench-report."""

import argparse
import ctypes
import functools
import secrets
import warnings

import timing  # noqa: F401  # isort: skip

import torch

import pytorch_features as features
import pytorch_steps as steps
import ranks
from models import FURTHER_MODELS, MODELS, SMALL_MODELS
from pytorch_delay import delay
from pytorch_layers import layers
from pytorch_masks import masks
from pytorch_recompute import recompute
from pytorch_tiny import tiny

# Each part's number of ranks, unless it starts them itself.
ALONE = {tiny: 1, layers: 1, masks: 1}
WITH_OPTIONS = {
    features.gloo: 2,
    steps.steps: 2,
    steps.further_steps: 2,
    steps.further_steps_alone: 1,
    steps.memory: 2,
    recompute: 2,
    steps.compiled: 2,
    features.join: 2,
    features.subgroups: 4,
    features.own_forward: 2,
    features.skips: 2,
    features.masks_in_eval: 1,
    features.double_backward: 2,
    features.data_parallel: 1,
    features.set_up: 2,
    delay: None,
}


def read_options(parts):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    add(
        "--models",
        nargs="+",
        choices=[*MODELS, *SMALL_MODELS, "stack"],
        help="the small ones are compiled",
    )
    add("--timm", nargs="+", default=FURTHER_MODELS, help="the further models, by timm's names")
    add("--sizes", nargs="+", choices=steps.SIZES, default=steps.SIZES)
    add("--sides", nargs="+", choices=steps.SIDES, default=steps.SIDES)
    add("--rounds", type=int, default=7)
    add("--repeats", type=int, default=1, help="steps in a round")
    add("--ddp", action="store_true", help="average the gradients; else a barrier ends a step")
    add("--eager", dest="compiles", action="store_false", help="do not compile the features")
    options = parser.parse_args()
    for part in set(options.parts) - set(parts):
        parser.error(f"there is no part {part}")
    return options


def main():
    parts = {part.__name__: (part, size) for part, size in {**ALONE, **WITH_OPTIONS}.items()}
    options = read_options(parts)
    warnings.simplefilter("ignore", FutureWarning)
    # Returning freed memory to the system would bury both sides under page faults.
    trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1), mallopt(mmap_max, 0)
    # A graph from an earlier run would hide a change of ours. Its C++ kernels are still reused.
    torch.compiler.config.cache_key_tag = secrets.token_hex(8)
    torch._dynamo.config.recompile_limit = 64
    for name in options.parts or parts:
        part, size = parts[name]
        run = part if part in ALONE else functools.partial(part, options=options)
        ranks.run(size, run) if size else run()


if __name__ == "__main__":
    main()
