"""The activations that a layer can be fused with, in plain torch operations. kernels/activation.h
defines them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Activation(NamedTuple):
    code: int  # a syncbn_activation
    negative_slope: float = 0.0


IDENTITY, RELU, RELU6, LEAKY_RELU, SILU, GELU, HARDSWISH = map(Activation, range(7))
# By their codes. They are those of torch.nn.functional.
NAMES = "", "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish"
_BY_NAME = dict(zip(NAMES, (IDENTITY, RELU, RELU6, LEAKY_RELU, SILU, GELU, HARDSWISH)))


def named(name: str, negative_slope: float) -> Activation:
    return leaky_relu(negative_slope) if name == "leaky_relu" else _BY_NAME[name]


def leaky_relu(negative_slope: float) -> Activation:
    """The slope must be finite and not negative."""
    return Activation(LEAKY_RELU.code, float(negative_slope))


def is_a_relu(activation: Activation) -> bool:
    """Then its derivative is the same at its output as at its input."""
    return RELU.code <= activation.code <= LEAKY_RELU.code


def saves_its_output(activation: Activation, works_in_place: bool) -> bool:
    """Whether PyTorch's own function does, for its backward pass."""
    return activation is RELU or (works_in_place and activation.code == LEAKY_RELU.code)


def activate_by_name(name: str, negative_slope: float, u: Tensor) -> Tensor:
    """TorchScript compiles it."""
    if name == "relu":
        return torch.relu(u)
    if name == "relu6":
        return functional.relu6(u)
    if name == "leaky_relu":
        return functional.leaky_relu(u, negative_slope)
    if name == "silu":
        return functional.silu(u)
    if name == "gelu":
        return functional.gelu(u)
    return functional.hardswish(u) if name == "hardswish" else u


def activate(activation: Activation, u: Tensor) -> Tensor:
    return activate_by_name(NAMES[activation.code], activation.negative_slope, u)


def input_gradient(activation: Activation, u: Tensor, grad: Tensor) -> Tensor:
    """It can be differentiated any number of times."""
    code = activation.code
    if code == RELU.code:
        return grad.masked_fill(u <= 0, 0)
    if code == RELU6.code:
        return grad.masked_fill((u <= 0) | (u >= 6), 0)
    if code == LEAKY_RELU.code:
        return torch.where(u <= 0, grad * activation.negative_slope, grad)
    if code == SILU.code:
        sigmoid = u.sigmoid()
        return grad * sigmoid * (1 + u * (1 - sigmoid))
    if code == GELU.code:
        density = torch.exp(-0.5 * u * u) / math.sqrt(2 * math.pi)
        return grad * (0.5 * torch.erfc(-u / math.sqrt(2)) + u * density)
    if code == HARDSWISH.code:
        return torch.where(u >= 3, grad, grad * (u / 3 + 0.5)).masked_fill(u <= -3, 0)
    return grad
