"""The PyTorch package beside PyTorch, on the CPU. Arguments choose among the parts."""

import copy
import ctypes
import os
import statistics
import struct
import sys
import warnings

from timing import SHAPES, both_passes, compare, emit, trainer  # isort: skip

import torch
import torch.distributed as dist
from torch import nn

import ranks
import syncbn_torch
from oracle import TOLERANCES, assert_near
from syncbn_torch._library import library

LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def synchronized(model):
    """Even in a world of one."""
    for layer in syncbn_torch.convert_sync_batchnorm(model).modules():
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
        work, means = (
            f"CPU layer on {threads} thread{'s' * (threads > 1)}, forward and backward",
            [],
        )
        for images, dtype, layout, (channels, side) in (
            (images, dtype, layout, shape)
            for images in (2, 32)
            for dtype in DTYPES
            for layout in LAYOUTS
            for shape in SHAPES
        ):
            calls = layer_calls(images, channels, side, DTYPES[dtype], LAYOUTS[layout])
            sides = compare(calls, 7, max(1, min(20, 2**21 // (images * channels * side**2))))
            variant = f"{dtype}, {layout}, {images}x{channels}x{side}x{side}"
            emit(work, variant, "unsynchronized BatchNorm", 1, *sides)
            means.append([[statistics.fmean(times) for times in side] for side in sides])
        geometric = [
            [[statistics.geometric_mean(each)] for each in zip(*side)] for side in zip(*means)
        ]
        emit(work, "geometric mean", "unsynchronized BatchNorm", 1 / 1.5, *geometric)


def tiny(_):
    """Ten layers in a row, so that starting the autograd engine does not hide their cost."""
    layer_calls(2, 8, 2, torch.float32, torch.contiguous_format)
    x, plain = torch.randn(2, 8, 2, 2), nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(10)))
    calls = [
        lambda model=model: model(x).backward(x) or model.zero_grad()
        for model in (synchronized(copy.deepcopy(plain)), plain)
    ]
    work, beside = "Ten tiny layers, forward and backward", "nn.BatchNorm2d"
    emit(work, "with kernels and waits", beside, 0, *compare(calls, 101, 20))
    # A call with the same arguments that returns at once.
    nothing = library["syncbn_peek"]
    library.syncbn_forward = library.syncbn_backward = nothing
    emit(work, "all but the library's work", beside, 1.25, *compare(calls, 101, 20))


def gloo(_):
    local = torch.tensor([4.0] * 256 + [10.0] * 256 + [2.0], dtype=torch.float64)
    total = torch.empty_like(local)
    handle = syncbn_torch.SyncBatchNorm(1)._syncbn.connect().handle
    moments = struct.pack("NQPPP", 256, 2, local.data_ptr(), local[256:].data_ptr(), 0)
    stats = ctypes.create_string_buffer(
        struct.pack("QPPP", 0, total.data_ptr(), total[256:].data_ptr(), 0)
    )
    eps = ctypes.c_double(0)

    def ours():
        assert library.syncbn_reduce(handle, b"layer", moments, eps, stats) == 0

    def theirs():
        dist.all_reduce(total.copy_(local))

    ours()
    assert (total[0], total[511]) == (2, 1)
    theirs()
    assert total[0] == 8
    emit(
        "Exchange",
        "256 channels, 2 ranks",
        "torch.distributed on gloo",
        1 / 50,
        *compare((ours, theirs), 31, 200),
    )


def resnet18(rank):
    import torchvision

    plain = torchvision.models.resnet18()
    models = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain)), plain
    # With the same batch on both ranks, the two must agree.
    x = torch.randn(2, 3, 224, 224)
    steps = [
        trainer(nn.parallel.DistributedDataParallel(model, broadcast_buffers=False), x)
        for model in models
    ]
    assert_near(steps[0](), steps[1](), 1e-4)
    emit(
        "ResNet-18 step under DDP",
        "2 CPU ranks, batch 2",
        "unsynchronized BatchNorm",
        1.05,
        *compare(steps, 41, 1),
    )


PARTS = {gloo: 2, tiny: 1, layers: 1, resnet18: 2}

if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    # Returning freed memory to the system would bury both sides under page faults.
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1), ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    for part, size in PARTS.items():
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            ranks.run(size, part)
