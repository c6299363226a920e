"""The layer as registered operators, for torch.compile and for tensors that need the dispatcher.

They are functional: the new running statistics are results. Each has an ordered effect, so no
compiler may drop, merge or reorder them, which it could do differently on different ranks. Without
`transforms`, each returns the coefficients of its second pass in place of that pass's result.
"""

from __future__ import annotations

import importlib.metadata
from functools import partial
from typing import Any, Callable, Iterable, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from syncbn_torch._compat import compiler, inductor
from syncbn_torch._compat.dispatcher import has_no_values
from syncbn_torch._errors import SyncBNError
from syncbn_torch._links.link import Link, find_link
from syncbn_torch._native import extension

from . import second_order
from .activations import IDENTITY, Activation
from .call import ANCHOR, Call, Kept, Saved

NO_FORWARD_MODE = (
    "it has no forward-mode derivative in training; use torch.autograd.grad, or eval()"
)
_PLAIN = Tensor, torch.nn.Parameter
_VERSION = importlib.metadata.version("syncbn-torch")


class Forward(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    anchor: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    activation: int
    negative_slope: float
    eps: float
    momentum: float | None
    mask: Tensor | None
    wants_backward: bool
    transforms: bool
    key: int
    token: Tensor | None
    # The compiler's cache would otherwise give this release the graphs of an earlier one.
    version: str
    # Only decomposed_batch_norm looks at it.
    recomputes: bool


class Backward(NamedTuple):
    grad_y: Tensor
    x: Tensor
    gate: Tensor | None
    weight: Tensor | None
    mask: Tensor | None
    saved: Tensor
    activation: int
    negative_slope: float
    parameter_dtype: torch.dtype
    wanted: list[bool]  # of the gradients of x, weight, bias and the residual
    transforms: bool
    key: int
    token: Tensor | None
    other_grad_y: Tensor | None = None


BACKWARD_FIELDS = len(Backward._fields)
RUNNING = slice(Forward._fields.index("running_mean"), Forward._fields.index("batches") + 1)
FORWARD_ARGUMENTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? anchor, "
    "Tensor{}? running_mean, Tensor{}? running_var, Tensor{}? batches, int activation, "
    "float negative_slope, float eps, float? momentum, Tensor? mask, bool wants_backward, "
    "bool transforms, int key, Tensor? token, str version, bool recomputes"
)
FORWARD_SCHEMA = f"({FORWARD_ARGUMENTS.format('', '', '')}) -> ({', '.join(['Tensor'] * 5)})"
BACKWARD_ARGUMENTS = (
    "Tensor grad_y, Tensor x, Tensor? gate, Tensor? weight, Tensor? mask, Tensor saved, "
    "int activation, float negative_slope, ScalarType parameter_dtype, bool[4] wanted, "
    "bool transforms, int key, Tensor? token, Tensor? other_grad_y"
)
library = torch.library.Library("syncbn", "DEF")


def define(schema: str, real: Callable[..., Any] | None, fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    if real:
        library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"syncbn::{name}", fake, lib=library)
    return getattr(torch.ops.syncbn, name).default


def _or_empty(x: Tensor, tensors: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple([x.new_empty(0) if tensor is None else tensor for tensor in tensors])


def _each(change: Callable[[Tensor], Tensor], tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if tensor is None else change(tensor) for tensor in tensors]


def _activation_of(given: Forward | Backward) -> Activation:
    return Activation(given.activation, given.negative_slope)


def _new_first(x: Tensor, given: Forward | Backward) -> Tensor:
    if given.transforms:
        return torch.empty_like(x)
    return x.new_empty(4, x.size(1), dtype=torch.promote_types(x.dtype, torch.float32))


def restore_saved(saved: Tensor, like: Tensor) -> Tensor:
    """In its own storage if it can be, since only that tells which forward call it comes from."""
    saved = saved.to(like.device, torch.float64).contiguous()
    return saved.clone() if saved.storage_offset() else saved


def _refuse(kind: type[Forward | Backward], error: Exception, arguments: Any) -> NoReturn:
    given = kind(*arguments[: len(kind._fields)])
    raise find_link(given.key, given.token).refusal(error) from None


_forward_or_refuse = extension.forward_operator(partial(_refuse, Forward))
_backward_or_refuse = extension.backward_operator(partial(_refuse, Backward))


def _allocate_forward(given: Forward) -> list[Any]:
    x = given.x
    saved = x.new_empty(Saved.size(x, given.mask), dtype=torch.float64)
    running = given.running_mean, given.running_var, given.batches
    return [_new_first(x, given), saved, *_each(lambda each: each.new_empty(each.shape), running)]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    given = Forward(*arguments)
    first, saved, mean, variance, batches = results = _allocate_forward(given)
    vectors = given.weight, given.bias, given.running_mean, given.running_var
    weight, bias, *earlier = *_each(Tensor.contiguous, vectors), given.batches
    given = given._replace(
        weight=weight, bias=bias, running_mean=mean, running_var=variance, batches=batches
    )
    _forward_or_refuse(*given, first, saved, *earlier)
    return _or_empty(given.x, results)


def _forward_from_copies(_error: Exception, arguments: Any) -> None:
    *fields, first, saved = arguments
    new_first, new_saved, *updated = _forward(*fields)
    saved.set_(new_saved)
    for old, new in zip((first, *fields[RUNNING]), (new_first, *updated)):
        if old is not None:
            old.copy_(new)


def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    # Not at import, since loading the compiler takes seconds.
    inductor.repair()
    return _or_empty(arguments[0], _allocate_forward(Forward(*arguments)))


def restore(given: Backward) -> Kept:
    """Hooks may have changed what was saved."""
    like, weight = given.grad_y, given.weight
    if weight is not None:
        weight = weight.to(like.device, given.parameter_dtype).contiguous().view(-1)
    gate = None if given.gate is None else given.gate.to(like)
    mask = None if given.mask is None else given.mask.to(like.device, torch.bool)
    return Kept(given.x.to(like), gate, weight, mask)


def _backward_restored(_error: Exception, arguments: Any) -> Any:
    given = Backward(*arguments[:BACKWARD_FIELDS])
    saved = restore_saved(given.saved, given.grad_y)
    given = given._replace(saved=saved, **restore(given)._asdict())
    return _backward_or_refuse(*given, *arguments[BACKWARD_FIELDS:])


# As the operators, but they take the tensors for their results, and update the running statistics.
forward_into = extension.forward_operator(_forward_from_copies)
backward_into = extension.backward_operator(_backward_restored)


def _allocate_backward(given: Backward) -> list[Tensor | None]:
    x, dtype = given.x.to(given.grad_y), given.parameter_dtype
    vectors = [x.new_empty(x.shape[1], dtype=dtype) for _ in range(2)]
    residual = torch.empty_like(x) if given.wanted[3] else None
    return only_wanted((_new_first(x, given), *vectors, residual), given)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads = _allocate_backward(Backward(*arguments))
    backward_into(*arguments, *grads)
    return _or_empty(arguments[0], grads)


def fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _or_empty(arguments[0], _allocate_backward(Backward(*arguments)))


def only_wanted(grads: Iterable[Tensor | None], given: Backward) -> list[Tensor | None]:
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, given.wanted)]


def as_plain(value: Any) -> Any:
    """A subclass that does not handle operators is a plain tensor with something on top."""
    if type(value) in _PLAIN or not isinstance(value, Tensor):
        return value
    handles_operators = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return value if handles_operators else value.as_subclass(Tensor)


def has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _dispatch(link: Link, operator: Callable[..., Any], given: Forward | Backward) -> Any:
    """What a tensor subclass raises for an operator that it does not know is a refusal too."""
    if torch.compiler.is_compiling() or has_no_values(given.x):
        return operator(*given)
    try:
        return operator(*given)
    except SyncBNError:
        raise
    except Exception as error:
        kinds = {type(each) for each in given if isinstance(each, Tensor)}.difference(_PLAIN)
        if not kinds:
            raise
        names = " and a ".join(sorted(kind.__name__ for kind in kinds))
        message = f"it cannot be synchronized on a {names}; pass plain tensors"
        raise link.refusal(ValueError(message)) from error


def to_one_dtype(
    first: Tensor | None, second: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if first is None or second is None or first.dtype == second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def needs_gradient(call: Call) -> bool:
    """Of the norm's own inputs."""
    others = call.weight, call.bias
    return call.x.requires_grad or any(each is not None and each.requires_grad for each in others)


def forward(call: Call, wants_backward: bool) -> tuple[Tensor, Tensor]:
    """As the extension's, but the statistics are a tensor."""
    link, x, momentum = call.link, call.x, call.momentum
    mean, variance, batches = _each(lambda t: t.detach() if t.requires_grad else t, call.running)
    # A counter that has been averaged, say, is advanced here.
    odd_counter = None
    if batches is not None and not (
        batches.dtype == torch.int64 and batches.device == x.device and batches.numel() == 1
    ):
        odd_counter, batches = batches, None
        momentum = 1 / (float(odd_counter) + 1) if momentum is None else momentum
    anchor = ANCHOR if torch.is_grad_enabled() and not needs_gradient(call) else None
    # An export refuses a Parameter that is not the model's, as the token is.
    shares_graphs = torch.compiler.is_dynamo_compiling() and not compiler.is_exporting()
    key, token = (-1, link.token) if shares_graphs else (link.key, None)
    # The library's own fusion makes fewer passes than the compiler's.
    decomposes = shares_graphs and call.residual is None and call.activation.code == IDENTITY.code
    operators = torch.ops.syncbn
    given = Forward(
        *(x, call.weight, call.bias, call.residual, anchor, *to_one_dtype(mean, variance), batches),
        *(*call.activation, call.eps, momentum, as_plain(call.mask), wants_backward),
        *(not decomposes, key, token, _VERSION, link.recomputes),
    )
    y, saved, *updated = _dispatch(
        link, operators.decomposed_batch_norm if shares_graphs else operators.batch_norm, given
    )
    pairs = [(old, new) for old, new in zip((mean, variance, batches), updated) if old is not None]
    # A lowering can leave single copies out, and otherwise one kernel makes them all.
    at_once = shares_graphs and not inductor.extend()
    compiler.copy_each([old for old, _ in pairs], [new for _, new in pairs], at_once=at_once)
    if odd_counter is not None:
        odd_counter.add_(1)
    return y, saved


def differentiate(given: Backward, eps: float, bias: Tensor | None) -> list[Tensor | None]:
    """Returns the gradients of x, weight, bias and the residual."""
    if given.wanted[3] and given.activation == IDENTITY.code and given.mask is None:
        own = differentiate(given._replace(wanted=[*given.wanted[:3], False]), eps, bias)
        return [*own[:3], given.grad_y]
    operator = torch.ops.syncbn.batch_norm_backward
    if torch.compiler.is_compiling() or has_no_values(given.grad_y):
        return only_wanted(operator(*given), given)
    link, given = find_link(given.key, given.token), Backward(*map(as_plain, given))
    if any(map(has_tangent, given)):
        raise link.refusal(ValueError(NO_FORWARD_MODE))
    if not torch.is_grad_enabled():
        return only_wanted(_dispatch(link, operator, given), given)
    kept, activation = restore(given), _activation_of(given)
    grads = second_order.backward(link, given.grad_y, kept, bias, given.saved, activation, eps)
    return only_wanted(grads, given)


def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, (y, saved, *updated) = Forward(*inputs), output
    activation = _activation_of(given)
    dtype = next(each for each in (given.weight, given.bias, given.x) if each is not None).dtype
    tensors = given.x, given.weight, given.residual, given.mask, y
    ctx.save_for_backward(*extension.choose_kept(activation, *tensors), saved)
    ctx.settings = activation, dtype, given.key, given.token
    ctx.eps, ctx.bias = given.eps, given.bias
    ctx.mark_non_differentiable(saved, *updated)


def recall(ctx: Any, grad_y: Tensor, *, transforms: bool) -> Backward:
    (x, gate, weight, mask, saved), (activation, dtype, key, token) = (
        ctx.saved_tensors,
        ctx.settings,
    )
    tensors, wanted = (grad_y, x, gate, weight, mask, saved), list(ctx.needs_input_grad[:4])
    return Backward(
        *tensors, activation.code, activation.negative_slope, dtype, wanted, transforms, key, token
    )


def for_all_inputs(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def differentiate_kept(ctx: Any, grad_y: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    given = recall(ctx, grad_y, transforms=True)
    return for_all_inputs(ctx, differentiate(given, ctx.eps, ctx.bias))


FORWARD = define(f"batch_norm{FORWARD_SCHEMA}", _forward, fake_forward)
BACKWARD = define(
    f"batch_norm_backward({BACKWARD_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    fake_backward,
)
torch.library.register_autograd(FORWARD, differentiate_kept, setup_context=keep, lib=library)
# Without that, the layers run between the compiler's graphs.
KEEPS_ORDER = compiler.declare_ordered([FORWARD, BACKWARD])
