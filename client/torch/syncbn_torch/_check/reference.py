"""Synchronized batch norm in float64, from its definition. It uses only PyTorch's operations, its
autograd and torch.distributed, and none of the package's arithmetic or exchanges."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

# It bounds the memory that the reference takes.
_CHANNELS_AT_ONCE = 64
_CORNERS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hardswish": [-3, 3]}


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = local.to("cpu" if "gloo" in dist.get_backend(group) else local.device, copy=True)
        dist.all_reduce(total, group=group)
        return total.to(local.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Sum.apply(grad.contiguous(), ctx.group), None


class Inputs(NamedTuple):
    """The weight and the bias have as many dimensions as x."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    residual: Tensor | None


class Results(NamedTuple):
    y: Tensor
    # Where the activation's input is within rounding of a corner, so either gradient is right.
    is_undecided: Tensor
    # Of each channel: what the input's gradient is multiplied by, and the mean square by which the
    # rank's own statistics would change the normalized values.
    gain: Tensor
    change: Tensor


class Reference(NamedTuple):
    inputs: Inputs
    valid: Tensor  # as x, with one channel
    eps: float
    activation: str  # a function's name in torch.nn.functional, or ""
    negative_slope: float
    group: Any

    def _parts(self) -> Iterator[tuple[slice, Inputs]]:
        for first in range(0, self.inputs.x.shape[1], _CHANNELS_AT_ONCE):
            part = slice(first, first + _CHANNELS_AT_ONCE)
            wide: Any = (
                None if each is None else each[:, part].double().detach() for each in self.inputs
            )
            yield part, Inputs(*wide)

    def _normalize(self, inputs: Inputs) -> Results:
        def add_up(values: Tensor) -> Tensor:
            kept = torch.where(self.valid, values, 0)
            return kept.sum([0, *range(2, kept.dim())], keepdim=True)

        x, own_count = torch.where(self.valid, inputs.x, 0), self.valid.sum().double()
        count, own_sum = _Sum.apply(own_count.view(1), self.group), add_up(x)
        deviations = x - _Sum.apply(own_sum, self.group) / count
        own_squares = add_up(deviations.square())
        invstd = (_Sum.apply(own_squares, self.group) / count + self.eps).rsqrt()
        u = deviations * invstd * inputs.weight + inputs.bias
        u = torch.where(self.valid, u if inputs.residual is None else u + inputs.residual, 0)
        slope = [self.negative_slope] * (self.activation == "leaky_relu")
        y = getattr(functional, self.activation)(u, *slope) if self.activation else u

        is_undecided, rounding = (
            torch.zeros_like(u, dtype=torch.bool),
            torch.finfo(self.inputs.x.dtype).eps,
        )
        for corner in _CORNERS.get(self.activation, []):
            scale = 1 + inputs.weight.abs() + inputs.bias.abs()
            is_undecided |= (u - corner).abs() <= rounding * abs(corner) + 1e-5 * scale
        own_mean = add_up(deviations) / own_count
        own_std = ((own_squares / own_count - own_mean.square()).clamp(min=0) + self.eps).sqrt()
        change = (own_mean * invstd).square() + (own_std * invstd - 1).square()
        return Results(y, is_undecided, inputs.weight * invstd, change)

    def _narrow(self, tensor: Tensor) -> Tensor:
        is_wide = self.inputs.x.dtype is torch.float64 or not tensor.is_floating_point()
        return tensor if is_wide else tensor.float()

    def _join(self, parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [torch.cat(each, 1) for each in zip(*parts)]

    def forward(self) -> Results:
        with torch.no_grad():
            parts = [[*map(self._narrow, self._normalize(inputs))] for _, inputs in self._parts()]
        return Results(*self._join(parts))

    def backward(self, grad_y: Tensor) -> list[Tensor]:
        """The gradients of the inputs that are not None."""
        parts = []
        for part, inputs in self._parts():
            with torch.enable_grad():
                leaves = [each.requires_grad_() for each in inputs if each is not None]
                grads = torch.autograd.grad(
                    self._normalize(inputs).y, leaves, grad_y[:, part].double()
                )
            parts.append([*map(self._narrow, grads)])
        return self._join(parts)
