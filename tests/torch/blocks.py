"""Blocks for the tests of fusion, and a comparison of a fused model with a plain one."""

import contextlib
import copy
import itertools
import linecache
import sys
import textwrap

import torch
from torch import nn
from torch.nn import functional

import syncbn_torch
from oracle import batches, compare_step

SHAPE = 3, 2, 2
NOTHING, SUM = "nothing", "an addition"
_files = itertools.count()


def fused_twins(model):
    plain = model.double()
    with torch.no_grad():
        for layer in plain.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
                # Wide enough to reach every corner of the activations.
                layer.weight.uniform_(2, 4), layer.bias.uniform_(-1, 1)
    return syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), fuse=True), plain


def fusions(model):
    """What the summary says of each layer, by its path."""
    found = {}
    for line in syncbn_torch.summary(model).splitlines():
        subject, _, paths = line.rstrip(".").partition(": ")
        if " fused" in subject and paths:
            what = subject.partition(" fused with ")[2] or NOTHING
            found.update(dict.fromkeys(paths.split(", "), what))
    return found


def check_step(model, plain, shape=SHAPE, **settings):
    """Returns what was fused."""
    model.zero_grad(), plain.zero_grad()
    compare_step(model, plain, batches([2, 3], *shape), **{"tolerance": 1e-10, **settings})
    return fusions(model)


def conv():
    return nn.Conv2d(3, 3, 1)


def chain(*after):
    return nn.Sequential(conv(), nn.BatchNorm2d(3), *after)


class Parts(nn.Module):
    """For a forward that a test brings."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.other = conv(), nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.relu, self.relu_, self.silu = nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()
        self.down, self.acts = chain(), nn.ModuleList([nn.Identity(), nn.GELU()])

    @property
    def statistic(self):
        return self.bn.running_mean.sum()

    def finish(self, y, *, gain=2):
        return self.silu(y) * gain


def with_forward(forward):
    return type("Block", (Parts,), {"forward": forward})()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def compiled(body, *, on_file=None):
    """A forward with that body, whose source can be found as that of a notebook's cell can."""
    source = f"def forward(self, x):\n{textwrap.indent(body, '    ')}\n"
    name, names = f"<block {next(_files)}>", dict(globals(), contextlib=contextlib, f=functional)
    stored = source if on_file is None else on_file(source)
    linecache.cache[name] = len(stored), None, stored.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), names)
    return names["forward"]


def look_at_callers(count):
    """What a debugger would show of the nearest forwards above its caller's caller."""
    frame, found = sys._getframe(2), []
    while len(found) < count:
        if frame.f_code.co_name == "forward":
            named = frame.f_locals.items()
            values = {name: each for name, each in named if name[0] != "_" and name != "self"}
            shapes = {name: (type(each), each.shape) for name, each in values.items()}
            found.append((frame.f_code.co_filename, frame.f_lineno, shapes))
        frame = frame.f_back
    return found


class Yolo(nn.Module):
    """All instances share one activation."""

    shared = nn.SiLU(inplace=True)

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = conv(), nn.BatchNorm2d(3), self.shared

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Configurable(nn.Module):
    """As mmcv's ConvModule: an order, switches, and a norm behind a property."""

    def __init__(self, order=("conv", "norm", "act")):
        super().__init__()
        self.order, self.has_norm, self.norm_name = order, True, "bn"
        self.conv, self.bn, self.activate = conv(), nn.BatchNorm2d(3), nn.ReLU(inplace=True)

    @property
    def norm(self):
        return getattr(self, self.norm_name)

    def forward(self, x, activate=True):
        place = 0
        while place < len(self.order):
            step = self.order[place]
            if step == "conv":
                x = self.conv(x)
            elif step == "norm" and self.has_norm:
                x = self.norm(x)
            elif step == "act" and activate:
                x = self.activate(x)
            place += 1
        return x


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return functional.gelu(super().forward(x))
