"""The host's cost of a layer, on tensors too small to matter."""

import copy

from pytorch_layers import layer_calls, synchronized  # isort: skip
from timing import compare, emit  # isort: skip

import torch
from torch import nn

from syncbn_torch._native.extension import bind
from syncbn_torch._native.library import address, library


def tiny(_):
    """Ten layers in a row, so that starting the autograd engine does not hide their cost."""
    layer_calls(2, 8, 2, torch.float32, torch.contiguous_format)
    x, plain = torch.randn(2, 8, 2, 2), nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(10)))
    models = synchronized(copy.deepcopy(plain)), plain

    def steps(prepare):
        return [lambda m=m: m(x).backward(x) or m.zero_grad() for m in map(prepare, models)]

    calls, compiled = steps(lambda model: model), steps(torch.compile)
    work, beside = "Ten tiny layers, forward and backward", "nn.BatchNorm2d"
    emit(work, "with kernels and waits", beside, 0, *compare(calls, 101, 20))
    emit(work, "both compiled", beside, 0, *compare(compiled, 101, 20))
    # A call with the same arguments that returns at once.
    nothing = address(library.syncbn_peek)
    bind(forward=nothing, backward=nothing)
    emit(work, "all but the library's work", beside, 0.85, *compare(calls, 101, 20))
    emit(work, "the same, both compiled", beside, 1.2, *compare(compiled, 101, 20))
