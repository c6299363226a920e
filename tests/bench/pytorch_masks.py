"""A layer with a mask, beside the same layer without one."""

import functools
import itertools

from timing import Table, compare  # isort: skip

import torch
from torch import nn

from oracle import TOLERANCES, assert_near
from pytorch_layers import DTYPES, synchronized

# Two of speech, and a point cloud.
SHAPES = [(4, 256, 199), (16, 512, 752), (8, 64, 16384)]
WORK, BESIDE = "Masked layer, forward and backward", "the same without a mask"


def make_mask(kind, images, length, device):
    if kind == "random":
        return torch.rand(images, length, device=device) < 0.7
    lengths = torch.linspace(0.5, 1, images, device=device) * length
    return torch.arange(length, device=device) < lengths[:, None]


def cases(device, shapes, synchronize=synchronized):
    """Yields each variant's name, a check, and the calls with and without the mask."""
    for shape, dtype, layout, kind in itertools.product(
        shapes, DTYPES, ("first", "last"), ("padded", "random")
    ):
        x, grad = torch.randn(2, *shape, device=device).to(DTYPES[dtype])
        if layout == "last":
            x, grad = (each.mT.contiguous().mT for each in (x, grad))
        mask = make_mask(kind, shape[0], shape[2], device)
        layer = synchronize(nn.BatchNorm1d(shape[1], device=device))
        leaves = x.requires_grad_(), layer.weight, layer.bias

        def both_passes(mask, layer=layer, leaves=leaves, grad=grad):
            return torch.autograd.grad(layer(leaves[0], mask=mask), leaves, grad)

        def check(layer=layer, x=x, mask=mask):
            wanted = nn.functional.batch_norm(x.mT[mask].double(), None, None, training=True)
            assert_near(layer(x, mask=mask).mT[mask], wanted, TOLERANCES[x.dtype])

        calls = [functools.partial(both_passes, each) for each in (mask, None)]
        yield f"{dtype}, {layout}, {'x'.join(map(str, shape))}, {kind}", check, calls


def masks(_):
    table = Table(WORK, BESIDE, each=1.15, mean=1.15)
    for variant, check, calls in cases("cpu", SHAPES):
        check()
        table.add(variant, *compare(calls, 15, 2))
    table.emit()
