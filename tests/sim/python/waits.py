"""PyTorch waits for the whole device without being asked: when it first launches a kernel, when
cudnn.benchmark meets a new shape, and when its allocator frees memory. Ranks that launch their
exchanges and collectives in different orders then hang. So any operator here may wait too.

CUDA_SIM_WAITS is the share of operators that do, 0.05 by default. CUDA_SIM_SEED chooses which.
"""

import functools
import os
import random

_share = float(os.environ.get("CUDA_SIM_WAITS", "0.05"))


def set_share(share):
    global _share  # noqa: PLW0603
    _share = share


@functools.cache
def _draws(device):
    return random.Random(f"{os.environ.get('CUDA_SIM_SEED', '0')} {device}")


def is_due(device):
    return _draws(device).random() < _share
