"""Batch norm for calls that have no group: in eval, on a single rank, and among the replicas of one
process. All but a masked inference is in PyTorch's own operations."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from syncbn_torch._errors import BadInput, Unfit
from syncbn_torch._native import extension

from .call import Call, Running, clear_padding, count_valid, finish, spread


class Moments(NamedTuple):
    """In float64. An empty batch has zeros."""

    values: Tensor
    mean: Tensor
    variance: Tensor


def widen(name: str, call: Call) -> Tensor:
    """Returns x as the functions below take it."""
    x = call.x
    for vector in (call.weight, call.bias, call.running.mean, call.running.variance):
        if vector is not None and vector.numel() != x.shape[1]:
            message = f'layer "{name}" has {vector.numel()} channels, not {x.shape[1]}'
            raise BadInput(message)
    return clear_padding(x, call.mask).to(torch.promote_types(x.dtype, torch.float32))


def measure(x: Tensor, mask: Tensor | None) -> Moments:
    others, count = [0, *range(2, x.dim())], count_valid(x, mask)
    per_value = 1 / count.clamp(min=1)
    center = (x.detach().sum(others) * per_value).to(x.dtype)
    near = clear_padding(x - spread(center, x), mask)
    offset = near.sum(others).double() * per_value
    variance = near.square().sum(others).double() * per_value - offset.square()
    return Moments(count, center.double() + offset, variance.clamp(min=0))


def merge(parts: Sequence[Moments]) -> Moments:
    counts, means, variances = (torch.stack(each) for each in zip(*parts))
    count = counts.sum()
    shares = (counts / count.clamp(min=1)).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return Moments(count, mean, variance)


def refuse_one_value(name: str, count: float) -> None:
    if count == 1:
        message = f'training needs more than one value a channel, but "{name}" has one in all'
        raise BadInput(message, "TOO_FEW")


@torch.no_grad()
def update(running: Running, momentum: float | None, moments: Moments) -> None:
    (running_mean, running_var, batches), (count, mean, variance) = running, moments
    if batches is not None:
        batches.add_(1)
    if running_mean is None or running_var is None:
        return
    share = 1 / batches.double() if momentum is None and batches is not None else momentum or 0
    applies = (mean + variance).isfinite() & (count > 1)
    for old, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        largest = torch.finfo(old.dtype).max
        old.copy_(torch.where(applies, (old + share * (new - old)).clamp(-largest, largest), old))


def normalize(call: Call, wide: Tensor, moments: Moments) -> Tensor:
    scale = torch.rsqrt(moments.variance + call.eps) * (1 if call.weight is None else call.weight)
    center = moments.mean.detach().to(wide.dtype)
    offset = (center - moments.mean) * scale + (0 if call.bias is None else call.bias)
    y = torch.addcmul(spread(offset, wide), wide - spread(center, wide), spread(scale, wide))
    return finish(call, y.to(call.x.dtype))


def _run_masked(name: str, call: Call) -> Tensor:
    wide = widen(name, call)
    moments = measure(wide, call.mask)
    # Elsewhere that would wait for the GPU, or break the graph.
    if wide.is_cpu and not torch.compiler.is_compiling():
        refuse_one_value(name, float(moments.values))
    update(call.running, call.momentum, moments)
    return normalize(call, wide, moments)


def _batch_norm(call: Call, mean: Tensor | None, variance: Tensor | None, share: float) -> Tensor:
    # Only the weight's gradient would see the padding.
    x = clear_padding(call.x, call.mask) if torch.is_grad_enabled() else call.x
    y = functional.batch_norm(
        x, mean, variance, call.weight, call.bias, call.training, share, call.eps
    )
    return finish(call, y)


def run(name: str, call: Call) -> Tensor:
    if call.training and call.mask is not None:
        return _run_masked(name, call)
    if call.mask is not None and not (
        torch.is_grad_enabled() or torch.compiler.is_compiling() or extension.is_watched()
    ):
        # PyTorch takes several times as long to clear the padding as to normalize.
        with contextlib.suppress(Unfit):
            return extension.evaluate(call)
    mean, variance, batches = call.running
    if batches is not None:
        batches.add_(1)
    if call.momentum is not None or batches is None or mean is None or variance is None:
        return _batch_norm(call, mean, variance, 0.0 if call.momentum is None else call.momentum)
    if not torch.compiler.is_compiling():
        return _batch_norm(call, mean, variance, 1 / float(batches))
    # Reading the counter on the host would break the graph.
    newest = mean.clone(), variance.clone()
    y = _batch_norm(call, *newest, 1.0)
    for old, new in zip((mean, variance), newest):
        old.add_((new - old) / batches)
    return y
