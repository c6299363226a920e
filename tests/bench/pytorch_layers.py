"""One layer alone, beside PyTorch's own."""

import copy
import os

from timing import SHAPES, Table, both_passes, compare  # isort: skip

import torch
from torch import nn

import syncbn_torch
from oracle import TOLERANCES, assert_near

LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def synchronized(model, **options):
    """Even in a world of one."""
    for layer in syncbn_torch.convert_sync_batchnorm(model, **options).modules():
        if isinstance(layer, syncbn_torch.SyncBatchNorm):
            layer._syncbn.scope.has_others = lambda: True
    return model


def layer_calls(images, channels, side, dtype, layout):
    x, grad = (
        torch.empty(images, channels, side, side, dtype=dtype, memory_format=layout).uniform_(-1, 2)
        for _ in range(2)
    )
    ours, plain = synchronized(nn.BatchNorm2d(channels)), nn.BatchNorm2d(channels)
    some = x[:2].clone().requires_grad_(), grad[:2]
    wanted = both_passes(copy.deepcopy(plain).double(), *(part.double() for part in some))()
    for found, right in zip(both_passes(ours, *some)(), wanted):
        assert_near(found, right, TOLERANCES[dtype])
    return [both_passes(layer, x.requires_grad_(), grad) for layer in (ours, plain)]


def layers(_):
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        torch.set_num_threads(threads)
        work = f"CPU layer on {threads} thread{'s' * (threads > 1)}, forward and backward"
        table = Table(work, "unsynchronized BatchNorm", each=1, mean=1 / 1.5)
        for images, dtype, layout, (channels, side) in (
            (images, dtype, layout, shape)
            for images in (2, 32)
            for dtype in DTYPES
            for layout in LAYOUTS
            for shape in SHAPES
        ):
            calls = layer_calls(images, channels, side, DTYPES[dtype], LAYOUTS[layout])
            sides = compare(calls, 5, max(1, min(20, 2**21 // (images * channels * side**2))))
            table.add(f"{dtype}, {layout}, {images}x{channels}x{side}x{side}", *sides)
        table.emit()
