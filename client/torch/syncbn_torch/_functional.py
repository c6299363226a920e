"""Synchronized batch norm in training, with its place in the autograd graph.

A rank's loss depends on the other ranks' inputs. So if any rank needs a gradient, all must take
part in the backward pass, and an output that would need none is made to depend on ANCHOR.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _kernels, _operators, _second_order
from ._kernels import Running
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
        settings: tuple[Link, Running, float, float, bool, bool],
    ) -> Tensor:
        link, running, momentum, eps, relu, wants = settings
        y, saved = _kernels.forward(
            link, x, weight, bias, residual, running, momentum, eps, relu, wants
        )
        ctx.save_for_backward(x, y if relu else None, weight, saved)
        typed = weight if weight is not None else bias if bias is not None else saved
        ctx.settings = link, eps, typed.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:  # type: ignore[override]
        link, eps, dtype = ctx.settings
        x, gate, weight, saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if not torch.is_grad_enabled():
            grads = _kernels.backward(link, grad_y, x, gate, weight, saved, dtype, wanted)
            return (*grads, None, None)
        second = _second_order.backward(link, grad_y, x, gate, weight, saved, eps)
        return (*(grad if want else None for grad, want in zip(second, wanted)), None, None)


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

    if not records:
        return _kernels.forward(
            link, x, weight, bias, residual, running, momentum, eps, relu, wants_backward=False
        )[0]
    if needs_gradient:
        settings = link, running, momentum, eps, relu, True
        return _BatchNorm.apply(x, weight, bias, residual, None, settings)  # type: ignore[no-any-return]
    cannot_ask = x.is_cuda and torch.cuda.is_current_stream_capturing()
    settings = link, running, momentum, eps, relu, cannot_ask
    anchored: Tensor = _BatchNorm.apply(x, weight, bias, residual, ANCHOR, settings)
    return anchored if cannot_ask or _kernels.backward_is_wanted(link) else anchored.detach()


if not _operators.KEEPS_ORDER:
    batch_norm = torch.compiler.disable(batch_norm)
