"""The PyTorch package beside PyTorch. It prints rows for bench-report. Arguments choose among the
parts; TEST_DEVICE=cuda chooses the GPU's."""

import copy
import ctypes
import json
import os
import statistics
import struct
import sys
import time
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "torch"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
import torch.distributed as dist
from torch import nn

import ranks
import syncbn_torch
from oracle import TOLERANCES, assert_near
from syncbn_torch import _kernels
from syncbn_torch._library import library

# Channels and side, of each size of batch norm in ResNet-50.
SHAPES = [
    (64, 112),
    (64, 56),
    (256, 56),
    (128, 56),
    (128, 28),
    (512, 28),
    (256, 28),
    (256, 14),
    (1024, 14),
    (512, 14),
    (512, 7),
    (2048, 7),
]
LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def time_round(call, repeats):
    """Each call's microseconds. On a GPU only their sum is known."""
    call()
    ranks.settle()
    times = [time.perf_counter()]
    for _ in range(repeats):
        call()
        times.append(time.perf_counter())
    ranks.settle()
    if ranks.DEVICE != "cpu":
        return [(time.perf_counter() - times[0]) * 1e6 / repeats]
    return [(end - start) * 1e6 for start, end in zip(times, times[1:])]


def emit(work, variant, beside, target, ours, theirs):
    """Each side is a list of rounds, and a round a list of times."""
    row = {"work": work, "variant": variant, "beside": beside, "target": target}
    for name, rounds in (("ours", ours), ("theirs", theirs)):
        singles = sorted(time for times in rounds for time in times)
        p99 = singles[round(0.99 * (len(singles) - 1))]
        row[name] = {"rounds": [statistics.fmean(times) for times in rounds], "p99": p99}
    if dist.get_rank() == 0:
        print(json.dumps(row), flush=True)


def compare(calls, rounds, repeats):
    sides = [], []
    for turn in range(2 * rounds):
        side = (turn + turn // 2) % 2
        sides[side].append(time_round(calls[side], repeats))
        # Until a worker sleeps, it would compete with the other side.
        time.sleep(0.002 if side == 0 else 0)
    return sides


def synchronized(model):
    """Even in a world of one."""
    for layer in syncbn_torch.convert_sync_batchnorm(model).modules():
        if isinstance(layer, syncbn_torch.SyncBatchNorm):
            layer._link.scope.has_others = lambda: True
    return model


def both_passes(layer, x, grad):
    leaves = x, layer.weight, layer.bias
    return lambda: torch.autograd.grad(layer(x), leaves, grad)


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
    nothing.argtypes = library.syncbn_forward.argtypes
    library.syncbn_forward = library.syncbn_backward = nothing
    emit(work, "all but the library's work", beside, 1.25, *compare(calls, 101, 20))


def gloo(_):
    local = torch.tensor([4.0] * 256 + [10.0] * 256 + [2.0], dtype=torch.float64)
    total = torch.empty_like(local)
    handle = syncbn_torch.SyncBatchNorm(1)._link.connect().handle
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


def trainer(model, x, autocast):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def resnet18(rank):
    import torchvision

    plain = torchvision.models.resnet18()
    models = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain)), plain
    # With the same batch on both ranks, the two must agree.
    x = torch.randn(2, 3, 224, 224)
    steps = [
        trainer(nn.parallel.DistributedDataParallel(model, broadcast_buffers=False), x, False)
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


def in_a_graph(call):
    with torch.cuda.stream(torch.cuda.Stream()):
        call(), call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            call()
    return graph.replay


def gpu_layers(own_group):
    from torch.nn.modules._functions import SyncBatchNorm as Function

    for channels, side in SHAPES[::3]:
        ours, _ = layer_calls(2, channels, side, torch.bfloat16, torch.channels_last)
        plain = nn.BatchNorm2d(channels)
        x = torch.randn(2, side, side, channels, dtype=torch.bfloat16).permute(0, 3, 1, 2)
        grad, leaves = torch.randn_like(x), (x.requires_grad_(), plain.weight, plain.bias)
        settings = plain.running_mean, plain.running_var, 1e-5, 0.1, own_group, 1

        def theirs(leaves=leaves, settings=settings, grad=grad):
            torch.autograd.grad(Function.apply(*leaves, *settings), leaves, grad)

        work, beside = "GPU layer, forward and backward", "PyTorch's SyncBatchNorm function"
        variant = f"2x{channels}x{side}x{side}"
        emit(work, f"{variant}, eager", beside, 1 / 3, *compare((ours, theirs), 21, 50))
        graphs = in_a_graph(ours), in_a_graph(theirs)
        emit(work, f"{variant}, ten in a graph", beside, 1 / 1.5, *compare(graphs, 21, 10))


def resnet50():
    import torchvision

    torch.backends.cudnn.benchmark = True
    for images in (2, 32):
        plain = torchvision.models.resnet50().to(memory_format=torch.channels_last)
        x = torch.randn(images, 224, 224, 3).permute(0, 3, 1, 2)
        steps = [trainer(model, x, True) for model in (synchronized(copy.deepcopy(plain)), plain)]
        assert_near(steps[0](), steps[1](), 0.1)
        sides = compare(steps, 21, 3)
        emit(
            "ResNet-50 step, autocast", f"batch {images}", "unsynchronized BatchNorm", 1.03, *sides
        )


def gpu(rank):
    """Rank 1 is on the host, and sits out: it answers every exchange at once."""
    own_group = dist.new_group([0], backend="nccl")
    if rank == 0:
        gpu_layers(own_group)
        resnet50()
    _kernels.sit_out(syncbn_torch.SyncBatchNorm(1, device="cpu")._link.connect(), {})


PARTS = {gloo: 2, tiny: 1, layers: 1, resnet18: 2} if ranks.DEVICE == "cpu" else {gpu: 2}

if __name__ == "__main__":
    ranks.LIFETIME = 1800
    warnings.simplefilter("ignore", FutureWarning)
    # Returning freed memory to the system would bury both sides under page faults.
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1), ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    for part, size in PARTS.items():
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            ranks.run(size, part)
