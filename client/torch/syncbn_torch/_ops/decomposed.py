"""The layer for torch.compile. Without `transforms`, its second passes are plain operations.

Then only the reductions and the exchanges stay opaque, so the compiler can fuse the rest with the
layer's neighbours. The coefficients come from the library, so the precision is the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from syncbn_torch._compat import compiler
from syncbn_torch._links.link import find_link
from syncbn_torch._native import extension

from . import operators
from .activations import Activation
from .call import clear_padding


def _apply(coefficients: Tensor, x: Tensor, mask: Tensor | None, grad_y: Tensor | None) -> Tensor:
    center, scale, offset, gain = coefficients.view(4, -1, *[1] * (x.dim() - 2)).unbind()
    result = (x - center) * scale + offset
    if grad_y is not None:
        result = (result + grad_y) * gain
    return clear_padding(result, mask).to(x.dtype)


def _normalize(
    x: Tensor,
    mask: Tensor | None,
    saved: Tensor,
    code: int,
    slope: float,
    key: int,
    token: Tensor | None,
) -> Tensor:
    """It has no effect, so the compiler may run it again for the backward pass."""
    link, saved = find_link(key, token), operators.restore_saved(saved, x)
    return extension.recompute(link, x, mask, None, saved, Activation(code, slope))


class _Decomposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        given = operators.Forward(*inputs)
        recomputes = given.recomputes and given.transforms and given.residual is None
        with compiler.never_recomputed():
            first, *statistics = torch.ops.syncbn.batch_norm(
                *given._replace(transforms=given.transforms and not recomputes)
            )
        y = first if given.transforms else _apply(first, given.x, given.mask, None)
        if recomputes:
            settings = given.activation, given.negative_slope, given.key, given.token
            with compiler.always_recomputed():
                y = torch.ops.syncbn.normalize(given.x, given.mask, statistics[0], *settings)
        output, ctx.transforms = (y, *statistics), given.transforms
        operators.keep(ctx, given, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, *_: object) -> Any:  # type: ignore[override]
        if ctx.transforms or torch.is_grad_enabled():
            return operators.differentiate_kept(ctx, grad_y)
        given = operators.recall(ctx, grad_y, transforms=False)
        grads = operators.only_wanted(torch.ops.syncbn.batch_norm_backward(*given), given)
        coefficients, *others = grads
        grad_x = None if coefficients is None else _apply(coefficients, given.x, given.mask, grad_y)
        return operators.for_all_inputs(ctx, [grad_x, *others])


# The compiler's front end takes an operator as one call, and its back end looks inside this kind.
operators.library.define(f"decomposed_batch_norm{operators.FORWARD_SCHEMA}")
operators.library.impl("decomposed_batch_norm", _Decomposed.apply, "CompositeImplicitAutograd")
operators.define(
    "normalize(Tensor x, Tensor? mask, Tensor saved, int activation, float negative_slope, "
    "int key, Tensor? token) -> Tensor",
    _normalize,
    lambda x, *_: torch.empty_like(x),
)
