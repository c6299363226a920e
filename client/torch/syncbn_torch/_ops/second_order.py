"""The backward pass in differentiable operations, for `create_graph=True`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from syncbn_torch._links.link import Link
from syncbn_torch._links.names import Name

from .activations import IDENTITY, Activation, input_gradient, is_a_relu
from .call import ANCHOR, Kept, Saved, clear_padding, count_valid, spread
from .sums import add_up as add_up_over_ranks


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, _anchor: Tensor, call: tuple[Link, str, int]) -> Tensor:
        link, name, order = call
        ctx.call = link, name, order + 1
        return add_up_over_ranks(link, Name(f"{name} (derivative {order})"), values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _AddUp.apply(grad, ANCHOR, ctx.call), None, None


def _with_graph(values: Tensor, parameter: Tensor | None) -> Tensor:
    """Forward's values, in the place of a parameter that may have changed since."""
    return values if parameter is None else values + (parameter - parameter.detach()).view(-1)


def backward(
    link: Link,
    grad_y: Tensor,
    kept: Kept,
    bias: Tensor | None,
    saved: Tensor,
    activation: Activation,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, weight, bias and the residual. The statistics are worked out
    again, as functions of x."""
    link.connect()
    name = link.name_for_backward(saved.untyped_storage()).text
    x, gate, weight, mask = kept
    first, others = Saved.of(saved, x), [0, *range(2, x.dim())]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    near = clear_padding(wide - spread(first.mean, wide), mask)

    def add_up(*terms: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's sums, and the group's means."""
        local = torch.stack([term.sum(others, dtype=torch.float64) for term in terms])
        count = count_valid(x, mask).view(1)
        total = _AddUp.apply(torch.cat([local.flatten(), count]), ANCHOR, (link, name, 1))
        return local, (total[:-1] / total[-1].clamp(min=1)).view(len(terms), -1)

    # The statistics have an exchange of their own, since an activation's derivative needs them.
    offset, square = add_up(near, near * near)[1]
    invstd = torch.rsqrt(square - offset * offset + eps)
    centered = near - spread(offset, wide)
    dy = clear_padding(grad_y.to(wide.dtype), mask)
    gate = None if gate is None else clear_padding(gate.to(dy), mask)
    if gate is not None and is_a_relu(activation):
        dy = input_gradient(activation, gate, dy)
    elif activation != IDENTITY:
        scale, shift = invstd * _with_graph(first.weight, weight), _with_graph(first.bias, bias)
        u = centered * spread(scale, wide) + spread(shift, wide)
        dy = input_gradient(activation, u if gate is None else u + gate, dy)

    local, (mean_dy, mean_product) = add_up(dy, dy * centered)
    slope = mean_product * invstd * invstd
    gain = invstd if weight is None else invstd * weight.to(invstd)
    grad_x = (dy - spread(mean_dy, wide) - centered * spread(slope, wide)) * spread(gain, wide)
    return clear_padding(grad_x, mask).to(x.dtype), local[1] * invstd, local[0], dy.to(x.dtype)
