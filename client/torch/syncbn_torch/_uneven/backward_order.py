"""Makes every rank's backward pass run all layers of a model's call, from the last to the first.

Each call's input depends on the call before it, and the model's outputs on the last call. These
dependencies carry no gradient. A call whose output is not in the loss thus still takes part, and
its input gets the gradient that reaches it through the statistics.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from syncbn_torch._compat import autograd


class _After(torch.autograd.Function):
    """The tensors as they are, but dependent on `earlier`."""

    @staticmethod
    def forward(ctx: Any, _earlier: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # An input that is returned itself could not be changed in place afterwards.
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(_ctx: Any, *grads: Any) -> Any:
        return None, *grads


def _drop_zeros(grads: tuple[Tensor | None, ...], grad_outputs: tuple[Tensor | None, ...]) -> Any:
    """Optimizers tell None from zeros, so what no loss depends on must get None."""
    if grad_outputs[0] is not None:
        return None
    grad_x = grads[0]
    is_reached = (
        grad_x is not None
        and grad_x.numel() > 0
        and ((grad_x.is_cuda and torch.cuda.is_current_stream_capturing()) or bool(grad_x.any()))
    )
    return grad_x if is_reached else None, *[None] * (len(grads) - 1)


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class BackwardOrder:
    def __init__(self) -> None:
        # An empty tensor that depends on the last call. That call's output would hold memory.
        self._end: Tensor | None = None

    def before_call(self, x: Tensor) -> Tensor:
        return x if self._end is None else _After.apply(self._end, x)[0]  # type: ignore[no-untyped-call]

    def after_call(self, y: Tensor) -> None:
        if y.grad_fn is not None:
            y.grad_fn.register_hook(_drop_zeros)
            (self._end,) = _After.apply(y, torch.empty(0, device=y.device))  # type: ignore[no-untyped-call]

    def before_return(self, output: Any) -> Any:
        if self._end is None:
            return output
        values, structure = autograd.flatten(output)
        places = [place for place, value in enumerate(values) if _is_floating(value)]
        # A rank that has skipped everything may have no output with a gradient.
        places = [place for place in places if values[place].requires_grad] or places
        if not places:
            message = (
                "allow_skips needs the model to return a floating tensor, which may be in tuples, "
                f"lists and dicts; it has returned a {type(output).__name__} without any"
            )
            raise ValueError(message)
        tensors = _After.apply(self._end, *(values[place] for place in places))  # type: ignore[no-untyped-call]
        for place, tensor in zip(places, tensors):
            values[place] = tensor
        return autograd.unflatten(values, structure)
