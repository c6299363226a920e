"""The backward pass in differentiable operations, for `create_graph=True`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._link import ANCHOR, Link, Name


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, _anchor: Tensor, call: tuple[Link, str, int]) -> Tensor:
        link, name, order = call
        ctx.call = link, name, order + 1
        return _kernels.add_up(link, Name(f"{name} (derivative {order})"), values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _AddUp.apply(grad, ANCHOR, ctx.call), None, None


def backward(
    link: Link,
    grad_y: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    saved: Tensor,
    *,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, weight, bias and the residual. The statistics are worked out
    again, as functions of x."""
    link.connect()
    name = link.name_for_backward(saved.untyped_storage()).text
    x = x.to(grad_y)
    shape = (-1,) + (1,) * (x.dim() - 2)
    others = [0, *range(2, x.dim())]
    wide = torch.promote_types(x.dtype, torch.float32)
    if gate is not None:
        grad_y = grad_y.masked_fill(gate <= 0, 0)
    dy = grad_y.to(wide)
    near = x.to(wide) - saved[0].to(wide).view(shape)

    terms = (near, near * near, dy, dy * near)
    local = torch.stack([term.sum(others, dtype=torch.float64) for term in terms])
    count = local.new_full((1,), x.numel() // x.shape[1])
    total = _AddUp.apply(torch.cat([local.flatten(), count]), ANCHOR, (link, name, 1))
    offset, square, mean_dy, mean_product = (total[:-1] / total[-1].clamp(min=1)).view(4, -1)

    invstd = torch.rsqrt(square - offset * offset + eps)
    slope = (mean_product - offset * mean_dy) * invstd * invstd
    gain = invstd if weight is None else invstd * weight.reshape(-1).to(invstd)
    offset_, slope_, mean_dy_, gain_ = (
        factor.to(wide).view(shape) for factor in (offset, slope, mean_dy, gain)
    )
    grad_x = (dy - mean_dy_ - (near - offset_) * slope_) * gain_
    return grad_x.to(x.dtype), (local[3] - offset * local[2]) * invstd, local[2], grad_y
