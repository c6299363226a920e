"""What the PyTorch benchmarks share. They print rows for bench-report."""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "torch"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch
import torch.distributed as dist

import ranks
from dense_models import loss_of

ranks.LIFETIME = 1800
PRINTING_RANK = 0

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
    ranks.settle()
    times = [time.perf_counter()]
    for _ in range(repeats):
        call()
        times.append(time.perf_counter())
    ranks.settle()
    if ranks.DEVICE != "cpu":
        return [(time.perf_counter() - times[0]) * 1e6 / repeats]
    return [(end - start) * 1e6 for start, end in zip(times, times[1:])]


def emit(work, variant, beside, target, ours, theirs, unit="us"):
    """Each side is a list of rounds, and a round a list of times."""
    row = {"work": work, "variant": variant, "beside": beside, "target": target, "unit": unit}
    for name, rounds in (("ours", ours), ("theirs", theirs)):
        singles = sorted(time for times in rounds for time in times)
        p99 = singles[round(0.99 * (len(singles) - 1))]
        row[name] = {"rounds": [statistics.fmean(times) for times in rounds], "p99": p99}
    if dist.get_rank() == PRINTING_RANK:
        print(json.dumps(row), flush=True)


class Table:
    """Rows of the same work and their geometric mean, with a target for each and for the mean."""

    def __init__(self, work, beside, each=0, mean=0, unit="us"):
        self.work, self.beside, self.each, self.mean, self.unit = work, beside, each, mean, unit
        self.rows = []

    def add(self, variant, ours, theirs, target=0):
        self.rows.append((variant, target or self.each, ours, theirs))

    def emit(self):
        if len(self.rows) > 1:
            _, _, *sides = zip(*self.rows)
            means = [
                [[statistics.geometric_mean(map(statistics.fmean, turn))] for turn in zip(*side)]
                for side in sides
            ]
            self.rows.append(("geometric mean", self.mean, *means))
        for variant, target, ours, theirs in self.rows:
            emit(self.work, variant, self.beside, target, ours, theirs, self.unit)


def compare(calls, rounds, repeats, warms_up=True, contexts=None):
    """The calls take turns, in reverse order in every other round. Each may have a function that
    gives the context for its turn."""
    sides = [[] for _ in calls]
    turns = list(zip(calls, sides, contexts or [contextlib.nullcontext] * len(calls)))
    for number in range(rounds):
        for call, side, context in turns[:: -1 if number % 2 else 1]:
            with context():
                if warms_up:
                    call()
                side.append(time_round(call, repeats))
            # Until a worker sleeps, it would compete with the next side.
            time.sleep(0.002)
    return sides


def both_passes(layer, x, grad):
    leaves = x, layer.weight, layer.bias
    return lambda: torch.autograd.grad(layer(x), leaves, grad)


def trainer(model, x, autocast=None, lr=1e-4):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)

    def step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, autocast, enabled=bool(autocast), cache_enabled=False):
            loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
