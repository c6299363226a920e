"""Batch norm over a group of processes, with its place in the autograd graph.

Plain dense tensors that nothing is watching go straight to the library, which halves the cost of a
small layer. All else goes through the dispatcher, as the operators of operators.py.

A rank's loss depends on the other ranks' inputs. So if any rank needs a gradient, all must take
part in the backward pass, and an output that would need none is made to depend on ANCHOR.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from syncbn_torch._compat import autograd, compiler, dispatcher
from syncbn_torch._errors import SyncBNError, Unfit
from syncbn_torch._links.link import Link
from syncbn_torch._links.names import UNNAMED
from syncbn_torch._native import extension

from . import checkpoint, lean, operators  # noqa: F401
from .activations import IDENTITY, Activation, input_gradient, is_a_relu
from .call import ANCHOR, Call, Kept, Running, Saved, clear_padding, finish, spread


class Notes(NamedTuple):
    """What a layer's node holds besides its tensors. The extension writes it."""

    link: Link
    saved: Any  # a storage if the call was direct, and otherwise a tensor
    activation: Activation
    eps: float
    bias: Tensor | None
    parameter_dtype: torch.dtype
    is_direct: bool


def notes_of(node: Any) -> Notes | None:
    return Notes(*node.notes) if node is not None and node.name() == "_BatchNormBackward" else None


def _needs_the_norm(node: Any) -> bool:
    """Whether the running backward pass wants any gradient besides the residual's."""
    edges = node.next_functions
    if len(node.needs_input_grad) != 4 or not node.needs_input_grad[3]:
        return True
    return any(source and autograd.will_run(source) for source, _ in edges[:-1])


def _residual_gradient(
    link: Link, given: operators.Backward, eps: float, bias: Tensor | None
) -> Tensor:
    """It needs no exchange, as when the layer is not fused."""
    x, gate, weight, mask = operators.restore(given)
    activation = Activation(given.activation, given.negative_slope)
    grad = clear_padding(given.grad_y, mask)
    if gate is None:
        return grad
    if not is_a_relu(activation):
        first, wide = Saved.of(given.saved, x), x.detach().double()
        y = (wide - spread(first.mean, wide)) * spread(first.invstd * first.weight, wide)
        results = (y + spread(first.bias, wide)).to(x.dtype), given.saved
        # It gets a node, for second derivatives.
        call = Call(link, x, weight, bias, Running(None, None, None), eps, 0, True, IDENTITY)
        call.mask = mask
        gate = gate + extension.add_node(call, lambda *_: results, True, None)
    return input_gradient(activation, clear_padding(gate, mask), grad)


def _dispatch_backward(ctx: Any, grad_y: Tensor, kept: Sequence[Any]) -> tuple[Tensor | None, ...]:
    link, saved, (code, slope), eps, bias, dtype, is_direct = ctx.notes
    if is_direct:
        saved = torch.empty(0, dtype=torch.float64, device=saved.device).set_(saved)
    wanted = [*ctx.needs_input_grad, False][:4]
    given = operators.Backward(
        grad_y, *Kept(*kept), saved, code, slope, dtype, wanted, True, link.key, None
    )
    if isinstance(ctx, torch.autograd.function.FunctionCtx) and not _needs_the_norm(ctx):
        return None, None, None, _residual_gradient(link, given, eps, bias), None
    return *operators.differentiate(given, eps, bias), None


class _BatchNorm(torch.autograd.Function):
    """Its inputs are x, weight, bias, and then the residual and the anchor if they are needed."""

    forward = staticmethod(extension.node_forward)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:  # type: ignore[override]
        """For compiled autograd. The engine calls the extension."""
        return _dispatch_backward(ctx, grad_y, ctx.saved_tensors)


extension.bind(
    apply=autograd.speed_up(_BatchNorm, extension.make_apply),
    runs_every_node=autograd.runs_every_node,
    needs_the_norm=_needs_the_norm,
    dispatch_backward=_dispatch_backward,
)


def _run(call: Call, dispatch: Callable[[Call, bool], tuple[Tensor, Tensor]] | None) -> Tensor:
    if not torch.is_grad_enabled():
        return (dispatch or extension.forward)(call, False)[0]
    if operators.needs_gradient(call):
        return extension.add_node(call, dispatch, True, None)
    if call.residual is not None and call.residual.requires_grad:
        return finish(call, _run(replace(call, residual=None, activation=IDENTITY), dispatch))
    cannot_ask = call.x.is_cuda and checkpoint.is_capturing()
    y = extension.add_node(call, dispatch, cannot_ask, ANCHOR)
    return y if cannot_ask or checkpoint.ask_once(call.link.backward_is_wanted) else y.detach()


def run(call: Call) -> Tensor:
    """The link has just been asked whether it is connected."""
    observer = call.link.observer
    return run_unobserved(call) if observer is None else observer(call)


def run_unobserved(call: Call) -> Tensor:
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
    run_unobserved = compiler.disable(run_unobserved)
