"""What the PyTorch benchmarks share. They print rows for bench-report."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "torch"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")

import torch
import torch.distributed as dist

import ranks

ranks.LIFETIME = 1800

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


def both_passes(layer, x, grad):
    leaves = x, layer.weight, layer.bias
    return lambda: torch.autograd.grad(layer(x), leaves, grad)


def trainer(model, x, autocast=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, autocast, enabled=bool(autocast), cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
