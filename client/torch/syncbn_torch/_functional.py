"""Synchronized batch norm in training, with its place in the autograd graph.

A rank's loss depends on the other ranks' inputs. So if any rank needs a gradient, all must take
part in the backward pass, and an output that would need none is made to depend on ANCHOR.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from . import _kernels, _operators, _second_order
from ._arguments import Running
from ._session import ANCHOR, Link

_PLAIN = (Tensor, torch.nn.Parameter)


class _BatchNorm(torch.autograd.Function):
    """Goes round the dispatcher, which would double the cost of a small layer."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        _anchor: Tensor | None,
        call: tuple[Link, Running, tuple[bool, float, float], bool],
    ) -> Tensor:
        link, running, settings, wants = call
        y, saved = _kernels.forward(link, x, weight, bias, residual, running, settings, wants)
        ctx.save_for_backward(x, y if settings[0] else None, weight)
        typed = weight if weight is not None else bias if bias is not None else saved
        ctx.kept = link, saved, settings[1], typed.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:  # type: ignore[override]
        link, saved, eps, dtype = ctx.kept
        x, gate, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if not torch.is_grad_enabled():
            grads = _kernels.backward(link, grad_y, x, gate, weight, saved, dtype, wanted)
            return (*grads, None, None)
        second = _second_order.backward(link, grad_y, x, gate, weight, saved, eps)
        return (*(grad if want else None for grad, want in zip(second, wanted)), None, None)


# Function.apply only adds what torch.func needs, which cannot see into the library anyway.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _BatchNorm).apply  # type: ignore[misc]


def batch_norm(
    link: Link,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: Running,
    momentum: float,
    eps: float,
    relu: bool,
) -> Tensor:
    records = torch.is_grad_enabled()
    needs_gradient = (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    if torch.compiler.is_compiling() or type(x) not in _PLAIN or x.is_meta:
        # A graph is fixed before any rank can be asked, so it always takes part.
        anchor = ANCHOR if records and not needs_gradient else None
        y, _, *updated = torch.ops.syncbn.batch_norm(
            x, weight, bias, residual, anchor, *running, momentum, eps, relu, records, link.key
        )
        for old, new in zip(running, updated):
            if old is not None:
                old.copy_(new)
        return y  # type: ignore[no-any-return]

    link.connect()
    settings = relu, eps, momentum
    if not records:
        return _kernels.forward(link, x, weight, bias, residual, running, settings, False)[0]
    if needs_gradient:
        return _apply(x, weight, bias, residual, None, (link, running, settings, True))
    cannot_ask = x.is_cuda and torch.cuda.is_current_stream_capturing()
    anchored = _apply(x, weight, bias, residual, ANCHOR, (link, running, settings, cannot_ask))
    return anchored if cannot_ask or _kernels.backward_is_wanted(link) else anchored.detach()


if not _operators.KEEPS_ORDER:
    batch_norm = torch.compiler.disable(batch_norm)
