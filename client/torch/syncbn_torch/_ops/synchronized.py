"""Batch norm over a group of processes, with its place in the autograd graph.

Plain dense tensors that nothing is watching go straight to the library, which halves the cost of a
small layer. All else goes through the dispatcher, as the operators of operators.py.

A rank's loss depends on the other ranks' inputs. So if any rank needs a gradient, all must take
part in the backward pass, and an output that would need none is made to depend on ANCHOR.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from syncbn_torch._compat import autograd, compiler, dispatcher
from syncbn_torch._errors import SyncBNError, Unfit
from syncbn_torch._links.link import Link
from syncbn_torch._links.names import UNNAMED
from syncbn_torch._native import extension

from . import checkpoint, decomposed, operators  # noqa: F401
from .call import ANCHOR, Call, Kept, Running


def _dispatch_backward(ctx: Any, grad_y: Tensor, kept: Sequence[Any]) -> tuple[Tensor | None, ...]:
    link, saved, (code, slope), eps, dtype, is_direct = ctx.notes
    saved = operators.as_tensor(saved) if is_direct else saved
    wanted = [*ctx.needs_input_grad, False][:4]
    arguments = operators.Backward(
        grad_y, *Kept(*kept), saved, code, slope, dtype, wanted, True, link.key, None
    )
    return *operators.differentiate(arguments, eps), None


class _BatchNorm(torch.autograd.Function):
    """Its inputs are x, weight, bias, and then the residual and the anchor if they are needed."""

    forward = staticmethod(extension.node_forward)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:  # type: ignore[override]
        """For compiled autograd. The engine calls the extension."""
        return _dispatch_backward(ctx, grad_y, ctx.saved_tensors)


extension.bind(
    apply=autograd.speed_up(_BatchNorm, extension.make_apply), dispatch_backward=_dispatch_backward
)


def _run(call: Call, dispatch: Callable[[Call, bool], tuple[Tensor, Tensor]] | None) -> Tensor:
    if not torch.is_grad_enabled():
        return (dispatch or extension.forward)(call, False)[0]
    if operators.needs_gradient(call):
        return extension.add_node(call, dispatch, True, None)
    cannot_ask = call.x.is_cuda and torch.cuda.is_current_stream_capturing()
    y = extension.add_node(call, dispatch, cannot_ask, ANCHOR)
    return y if cannot_ask or checkpoint.ask_once(call.link.backward_is_wanted) else y.detach()


def run(call: Call) -> Tensor:
    """The link has just been asked whether it is connected."""
    if is_dynamo_compiling():
        return _trace(call)
    link = call.link
    if not extension.is_watched() and (link.session or (not call.x.is_meta and link.connect())):
        try:
            return _run(call, None)
        except Unfit:
            pass
    return _through_the_dispatcher(
        call, call.x, call.weight, call.bias, call.residual, call.running
    )


def _trace(call: Call) -> Tensor:
    """A graph cannot ask the other ranks, so it always takes part in the backward pass."""
    call.weight, call.bias = operators.to_one_dtype(call.weight, call.bias)
    return operators.forward(call, torch.is_grad_enabled())[0]


def refuse_tracing(link: Link) -> None:
    """Often one rank traces alone. So this raises here only, and the group never hears of it."""
    if dispatcher.is_recording():
        message = (
            f'layer "{link.path or UNNAMED}" cannot be traced in training, since it would exchange '
            "with the other ranks; call eval() or revert_sync_batchnorm first, or use torch.compile"
        )
        raise SyncBNError(message, "STATE")


def _can_be_updated(tensor: Tensor) -> bool:
    has_no_memory = type(tensor) is Tensor and tensor.numel() > 0 and not tensor.data_ptr()
    return not (has_no_memory or (tensor.numel() > 1 and 0 in tensor.stride()))


def _find_obstacle(tensors: Sequence[Tensor], running: Running) -> str | None:
    if dispatcher.has_transforms():
        return "torch.func cannot transform it in training; use torch.autograd, or call eval()"
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"a tensor is {'nested' if tensor.is_nested else tensor.layout}; make it dense"
    if any(map(operators.has_tangent, tensors)):
        return operators.NO_FORWARD_MODE
    if not all(each is None or _can_be_updated(each) for each in running):
        return "a running statistic has no memory of its own for each value; clone it"
    return None


def _through_the_dispatcher(
    call: Call, x: Tensor, weight: Any, bias: Any, residual: Any, running: Sequence[Any]
) -> Tensor:
    """The tensors come apart from their call, since a subclass such as MONAI's looks at them. It
    gives the result its class and its metadata, and calls back."""
    tensors = [tensor for tensor in (x, weight, bias, residual, *running) if tensor is not None]
    if has_torch_function(tensors):
        arguments = call, x, weight, bias, residual, running
        return handle_torch_function(_through_the_dispatcher, tensors, *arguments)  # type: ignore[no-any-return]
    call = replace(
        call, x=x, weight=weight, bias=bias, residual=residual, running=Running(*running)
    )
    if dispatcher.has_no_values(x):
        return _trace(call)
    refuse_tracing(call.link)
    call.link.connect()
    obstacle = _find_obstacle(tensors, call.running)
    if obstacle:
        raise call.link.refusal(ValueError(obstacle))
    call.x, weight, bias, call.residual = map(operators.as_plain, (x, weight, bias, residual))
    call.weight, call.bias = operators.to_one_dtype(weight, bias)
    call.running = Running(*map(operators.as_plain, running))
    return _run(call, operators.forward)


if not operators.KEEPS_ORDER:
    run = compiler.disable(run)
