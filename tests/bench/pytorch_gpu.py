"""The PyTorch package beside PyTorch and cuDNN, on one GPU with seven imitated peers, and with both
exchanges. With --brief it times almost nothing, and only shows that it runs. Other arguments choose
among the parts: steps, layers, masks and compiled."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from typing import Callable

from timing import SHAPES, Table, both_passes, compare, emit, trainer  # isort: skip

import torch
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm as TheirFunction

import dense_models
import gpu_peers
import pytorch_masks
from gpu_peers import EARLY, EXCHANGES, SKEWED, TOGETHER, posting, recording, synchronized
from gpus import averaged_over
from oracle import TOLERANCES, assert_near

BRIEF = "--brief" in sys.argv
ROUNDS = 1 if BRIEF else 9
# PyTorch gives only the first to cuDNN.
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
CASES = {"peers early": EARLY, "together, last": TOGETHER, f"{SKEWED} us of skew": SKEWED}
PLAIN, THEIRS = "unsynchronized BatchNorm", "PyTorch's SyncBatchNorm, in a group of one"


class TheirLayer(nn.BatchNorm2d):
    """PyTorch's own would run plain batch norm in such a group. This exchanges nothing either, and
    so understates its cost."""

    def forward(self, x):
        self.num_batches_tracked += 1
        statistics = self.running_mean, self.running_var, self.eps, self.momentum
        return TheirFunction.apply(x, self.weight, self.bias, *statistics, self.group, 1)


def contenders_for(plain, nccl, **settings):
    models = {each: synchronized(copy.deepcopy(plain), each, **settings) for each in EXCHANGES}
    models[THEIRS] = copy.deepcopy(plain)
    for module in models[THEIRS].modules():
        if isinstance(module, nn.BatchNorm2d):
            module.__class__, module.group = TheirLayer, nccl
    return {PLAIN: plain, **models}


def beside_peers(name, lag=EARLY):
    return posting(name, lag) if name in EXCHANGES else contextlib.nullcontext()


def check_and_record(calls, tolerance):
    wanted = calls[PLAIN]()
    for name in [name for name in calls if name != PLAIN]:
        with recording(name) if name in EXCHANGES else contextlib.nullcontext():
            for found, expected in zip(calls[name](), wanted):
                assert_near(found, expected, tolerance)


def in_graphs(calls, times):
    def capture(name, call):
        graph = torch.cuda.CUDAGraph()
        with beside_peers(name):
            call()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for _ in range(times):
                call()
        return graph.replay

    return {name: capture(name, call) for name, call in calls.items()}


def time_all(work, calls, repeats, targets, cases=CASES):
    """All take turns in the same rounds. Each baseline has a target, or else none."""
    ours = list(itertools.product(EXCHANGES, cases))
    baselines = [name for name in calls if name not in EXCHANGES]
    turns = [*((name, CASES[case]) for name, case in ours), *((name, 0) for name in baselines)]
    contexts = [functools.partial(beside_peers, *turn) for turn in turns]
    sides = compare([calls[name] for name, _ in turns], ROUNDS, repeats, contexts=contexts)
    times = dict(zip([*ours, *baselines], sides))
    for baseline, (name, case) in itertools.product(baselines, ours):
        target = targets.get(baseline, 0) if case in list(CASES)[:2] else 0
        emit(work, f"{name}, {case}", baseline, target, times[name, case], times[baseline])
    for case in cases:
        words, fenced = times["words", case], times["fenced", case]
        emit(work, f"words, {case}", "the fenced exchange", 1, words, fenced)


def channels_last(images, channels, height, width, dtype):
    x = torch.randn(images, height, width, channels, device="cuda")
    return x.to(dtype).permute(0, 3, 1, 2)


def time_a_layer(channels, side, dtype_name, nccl):
    dtype = DTYPES[dtype_name]
    x, grad = (channels_last(2, channels, side, side, dtype) for _ in range(2))
    layers = contenders_for(nn.BatchNorm2d(channels).cuda(), nccl)
    calls = {name: both_passes(each, x.requires_grad_(), grad) for name, each in layers.items()}
    check_and_record(calls, TOLERANCES[dtype])
    work = f"GPU layer, forward and backward, {dtype_name}, 2x{channels}x{side}x{side}"
    repeats, cases = 1 if BRIEF else 10, list(CASES)[:1]
    time_all(f"{work}, eager", calls, 5 * repeats, {THEIRS: 1 / 3}, cases)
    graphs = in_graphs(calls, repeats)
    time_all(f"{work}, {repeats} in a graph", graphs, repeats, {THEIRS: 1 / 1.5}, cases)


def time_layers(nccl):
    for dtype_name in list(DTYPES)[: 1 if BRIEF else None]:
        for channels, side in [(8, 4)] if BRIEF else [*SHAPES[::3], SHAPES[-1]]:
            time_a_layer(channels, side, dtype_name, nccl)


def time_masks(exchange):
    work = f"{pytorch_masks.WORK}, in a graph, {exchange}"
    table = Table(work, pytorch_masks.BESIDE, each=1.15, mean=1.15)
    shapes = [(2, 8, 9)] if BRIEF else pytorch_masks.SHAPES
    cases = pytorch_masks.cases("cuda", shapes, functools.partial(synchronized, exchange=exchange))
    for variant, check, calls in itertools.islice(cases, 1 if BRIEF else None):
        with recording(exchange):
            check()
        with recording(exchange):
            calls[0]()
        graphs = [in_graphs({exchange: each}, 1 if BRIEF else 10)[exchange] for each in calls]
        with posting(exchange):
            table.add(variant, *compare(graphs, ROUNDS, 1))
    table.emit()


def resnet50():
    from torchvision.models import resnet

    return resnet.resnet50()


def tiny_network():
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))


@dataclasses.dataclass
class Workload:
    name: str
    build: Callable
    size: tuple
    in_a_graph: float = 0  # the target beside cuDNN
    beside_theirs: float = 0  # the eager one
    dtype_name: str = "fp16"


HEADLINE = [
    Workload("ResNet-50-FPN", dense_models.resnet50_fpn, (2, 800, 1344), 0.87),
    Workload("DeepLabV3", dense_models.deeplabv3, (2, 512, 1024), 0.87),
]
CLASSIFIERS = [
    Workload("ResNet-50", resnet50, (32, 224, 224), 0.87),
    Workload("ResNet-50", resnet50, (2, 224, 224), 0.97, 0.5),
    Workload("ResNet-50", resnet50, (32, 224, 224), dtype_name="bf16"),
]
TINY = [Workload("A tiny network", tiny_network, (2, 4, 4))]


def time_steps(workload, nccl, *, compiles=False):
    """Compiled, the norms are left to the compiler's fusion."""
    plain = workload.build().to("cuda", memory_format=torch.channels_last)
    images, *sides = workload.size
    x = channels_last(images, 3, *sides, torch.float32)
    calls = {}
    for name, model in contenders_for(plain, nccl, fuse=not compiles).items():
        parallel = averaged_over(model, nccl)
        parallel._set_ddp_runtime_logging_sample_rate(10**9)
        prepared = torch.compile(parallel) if compiles else parallel
        step = trainer(prepared, x, DTYPES[workload.dtype_name])
        calls[name] = lambda step=step: [step()]
    check_and_record(calls, 0.1)
    # DistributedDataParallel still times its first ten steps, which cannot be captured.
    for name, call in calls.items():
        with beside_peers(name):
            for _ in range(11):
                call()
    size = "x".join(map(str, workload.size))
    work = f"{workload.name} under DDP, {workload.dtype_name}, {size}"
    work, repeats = f"{work}, {'compiled' if compiles else 'fused'}", 1 if BRIEF else 3
    targets = {PLAIN: 1.05 if compiles else 1, THEIRS: workload.beside_theirs}
    time_all(f"{work}, eager", calls, repeats, targets)
    if compiles:
        # A capture takes it down another branch, which would have to be compiled there.
        del calls[THEIRS]
    targets = {PLAIN: 1 if compiles else workload.in_a_graph}
    time_all(f"{work}, in a graph", in_graphs(calls, 1), repeats, targets)
    torch.compiler.reset()


def measure(nccl):
    torch.backends.cudnn.benchmark = True
    headline, classifiers = (TINY, []) if BRIEF else (HEADLINE, CLASSIFIERS)
    parts = {
        "steps": lambda: [time_steps(each, nccl) for each in headline + classifiers],
        "layers": lambda: time_layers(nccl),
        "masks": lambda: [time_masks(each) for each in EXCHANGES],
        "compiled": lambda: [time_steps(each, nccl, compiles=True) for each in headline],
    }
    # A capture needs the stream on which DistributedDataParallel was made, and not the default one.
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in [word for word in sys.argv[1:] if word != "--brief"] or parts:
            parts[name]()


if __name__ == "__main__":
    gpu_peers.run(measure)
