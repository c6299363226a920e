"""The layer as registered operators, for torch.compile and for tensor subclasses.

They are functional: the new running statistics are results. Each has an ordered effect, so no
compiler may drop, merge or reorder them, which it could do differently on different ranks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects

from . import _kernels, _second_order
from ._session import Link

# Older compilers know no effects in a backward pass, or mix up their arguments.
KEEPS_ORDER = torch.__version__ >= "2.6"

_library = torch.library.Library("syncbn", "DEF")
_library.define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? anchor, "
    "Tensor? running_mean, Tensor? running_var, Tensor? batches, float momentum, float eps, "
    "bool relu, bool wants_backward, str layer) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "batch_norm_backward(Tensor grad_y, Tensor x, Tensor? gate, Tensor? weight, Tensor saved, "
    "ScalarType parameter_dtype, bool[4] wanted, str layer) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _or_empty(x: Tensor, tensors: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _copies(tensors: Any) -> Any:
    return tuple(None if tensor is None else tensor.clone() for tensor in tensors)


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, bias, residual, _, *running, momentum, eps, relu, wants_backward, key = arguments
    updated = _copies(running)
    link, settings = Link.by_key(key), (relu, eps, momentum)
    link.connect()
    results = _kernels.forward(link, x, weight, bias, residual, updated, settings, wants_backward)
    return results + _or_empty(x, updated)


def _fake_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    saved = x.new_empty((2, x.shape[1]), dtype=torch.float64)
    return (torch.empty_like(x), saved, *_or_empty(x, _copies(arguments[4:7])))


def _backward(grad_y: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *rest, key = arguments
    return _or_empty(x, _kernels.backward(Link.by_key(key), grad_y, x, *rest))


def _fake_backward(_grad_y: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    dtype, wanted, _ = arguments[-3:]
    per_channel = [x.new_empty(x.shape[1], dtype=dtype) for _ in range(2)]
    results = (torch.empty_like(x), *per_channel, torch.empty_like(x))
    return _or_empty(x, [result if want else None for result, want in zip(results, wanted)])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, *_, ctx.eps, relu, _, ctx.key = inputs
    ctx.parameter_dtype = next(tensor for tensor in (weight, bias, x) if tensor is not None).dtype
    ctx.save_for_backward(x, output[0] if relu else None, weight, output[1])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad_y: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = [*ctx.needs_input_grad, False, False, False][:4]
    x, gate, weight, saved = ctx.saved_tensors
    tensors = grad_y, x, gate, weight, saved
    if torch.is_grad_enabled():
        grads = _second_order.backward(Link.by_key(ctx.key), *tensors, ctx.eps)
    else:
        grads = torch.ops.syncbn.batch_norm_backward(*tensors, ctx.parameter_dtype, wanted, ctx.key)
    return (*(grad if want else None for grad, want in zip(grads, wanted)), *[None] * 9)


for _name, _real, _fake in (
    ("batch_norm", _forward, _fake_forward),
    ("batch_norm_backward", _backward, _fake_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"syncbn::{_name}", _fake, lib=_library)
    if KEEPS_ORDER:
        effects._register_effectful_op(
            getattr(torch.ops.syncbn, _name).default, effects._EffectType.ORDERED
        )
torch.library.register_autograd(
    "syncbn::batch_norm", _differentiate, setup_context=_keep, lib=_library
)
