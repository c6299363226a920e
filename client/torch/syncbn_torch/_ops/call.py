"""One call of a layer, as every executor takes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from syncbn_torch._links.link import Layer, Link

from .activations import IDENTITY, Activation, activate

# Makes an output need a gradient where nothing else on this rank does.
with torch.inference_mode(mode=False):
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class Running(NamedTuple):
    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None


class Kept(NamedTuple):
    """The tensors that backward needs. The gate is y for a ReLU, and otherwise the residual."""

    x: Tensor
    gate: Tensor | None
    weight: Tensor | None
    mask: Tensor | None


class Saved(NamedTuple):
    """What forward has normalized with, in float64. The count of a mask follows these."""

    mean: Tensor
    invstd: Tensor
    weight: Tensor
    bias: Tensor

    @staticmethod
    def size(x: Tensor, mask: Tensor | None) -> int:
        return 4 * x.shape[1] + int(mask is not None)

    @staticmethod
    def of(values: Tensor, x: Tensor) -> Saved:
        return Saved(*values[: Saved.size(x, None)].view(4, -1))


def spread(vector: Tensor, x: Tensor) -> Tensor:
    """Over the channels of x, in its dtype."""
    return vector.to(x.dtype).view((-1,) + (1,) * (x.dim() - 2))


@dataclass(eq=False)
class Call:
    """It computes activation(norm(x) + residual). The extension reads its fields by their names."""

    link: Link
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running: Running
    eps: float
    momentum: float | None
    # Whether it normalizes with the batch's statistics.
    training: bool
    activation: Activation
    residual: Tensor | None = None
    # It has the shape of x without the channels.
    mask: Tensor | None = None


def call_of(layer: Layer, x: Tensor) -> Call:
    """With the layer's own tensors and settings."""
    running = Running(layer.running_mean, layer.running_var, None)
    if layer.training and layer.track_running_stats:
        running = Running(running.mean, running.variance, layer.num_batches_tracked)
    elif layer.training:
        running = Running(None, None, None)
    weight, bias, training = layer.weight, layer.bias, layer.training or running.mean is None
    eps, momentum = layer.eps, layer.momentum
    return Call(layer._syncbn, x, weight, bias, running, eps, momentum, training, IDENTITY)


def clear_padding(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return tensor if mask is None else torch.where(mask.unsqueeze(1), tensor, 0)


def count_valid(x: Tensor, mask: Tensor | None) -> Tensor:
    """As a float64 on x's device."""
    if mask is None:
        return x.new_full((), x.numel() // x.shape[1], dtype=torch.float64)
    return mask.sum(dtype=torch.float64)


def finish(call: Call, y: Tensor) -> Tensor:
    """All that follows the norm, in plain operations."""
    y = y if call.residual is None else y + call.residual
    # Every activation keeps 0, and padding must not reach its derivative.
    return activate(call.activation, clear_padding(y, call.mask))
