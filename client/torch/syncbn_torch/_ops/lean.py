"""How Inductor runs the operators. With another backend, they are slower but just as right.

The traced operators stay functional. Each is lowered to one that fills tensors which the compiler
has allocated. Where a graph only copies a layer's new running statistics over the old ones, that
updates them in place. The generated code calls the extension directly, since the dispatcher would
cost more than the layer.
"""

from __future__ import annotations

import operator
from typing import Any, Sequence

import torch
from torch import fx

from syncbn_torch._compat import compiler, inductor
from syncbn_torch._compat.inductor import Emitter

from . import backward_graph, neighbours, operators
from .operators import BACKWARD_ARGUMENTS, BACKWARD_FIELDS, RUNNING, Backward, Forward, define

# Among the results of a node with an effect, after the token, y and the statistics.
_FIRST_UPDATED = 3
# Of x, weight, bias and the residual.
_GRADIENTS = 4


def _is_a_copy(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _is_a_layer(node: fx.Node) -> bool:
    return operators.FORWARD in node.args


def _is_updated(tensor: Any) -> bool:
    source, place = tensor.args if tensor.target is operator.getitem else (tensor, 0)
    return _is_a_layer(source) and place >= _FIRST_UPDATED


def _is_only_replaced(tensor: Any, node: fx.Node) -> bool:
    """Whether nothing but `node` reads it, and it is an input that the graph overwrites, or comes
    from an earlier call of the layer."""
    writers = [each for each in tensor.users if _is_a_copy(each) and each.args[1] is not tensor]
    is_ours = bool(writers) if tensor.op == "placeholder" else _is_updated(tensor)
    return is_ours and {*tensor.users} == {node, *writers} and node.args.count(tensor) == 1


def _may_update_in_place(node: fx.Node, running: Sequence[object]) -> bool:
    """Any other reader of the new values could keep them, and would see the next step's."""
    readers = [reader for each in node.users if _is_updated(each) for reader in each.users]
    return all(_is_a_copy(each) or _is_a_layer(each) for each in readers) and all(
        each is None or _is_only_replaced(each, node) for each in running
    )


def _lower_forward(emit: Emitter, node: fx.Node, values: Sequence[Any]) -> Sequence[object]:
    if not _may_update_in_place(node, node.args[-len(values) :][RUNNING]):
        return emit.call(operators.FORWARD, values, None)
    given, (_, first, saved, *_) = Forward(*values), node.meta["val"]
    x = emit.in_memory(given.x)
    results = emit.empty(first, x if given.transforms else None), emit.empty(saved, is_kept=True)
    emit.call(_FORWARD_INTO, (*given._replace(x=x), *results), "torch.syncbn_forward")
    return *results, *values[RUNNING]


def _lower_backward(emit: Emitter, node: fx.Node, values: Sequence[Any]) -> Sequence[object]:
    given, convolution = Backward(*values[:BACKWARD_FIELDS]), values[BACKWARD_FIELDS:]
    x = emit.in_memory(given.x)
    layouts = x if given.transforms else None, None, None, x
    grads = [
        emit.empty(example, layout) if is_wanted else None
        for example, layout, is_wanted in zip(node.meta["val"][1:], layouts, given.wanted)
    ]
    lean = _OVERLAPPED_INTO if convolution else _BACKWARD_INTO
    arguments = *given._replace(x=x), *grads, *convolution
    return *grads, *emit.call(lean, arguments, "torch.syncbn_backward")


def _fake_convolution(*arguments: Any) -> Any:
    return torch.ops.aten.convolution_backward(*arguments[BACKWARD_FIELDS + _GRADIENTS :])


def _fake_overlapped(*arguments: Any) -> Any:
    own, convolution = arguments[:BACKWARD_FIELDS], arguments[BACKWARD_FIELDS:]
    return *operators.fake_backward(*own), *torch.ops.aten.convolution_backward(*convolution)


_UPDATED = operators.FORWARD_ARGUMENTS.format("(a!)", "(b!)", "(c!)")
_GRADS = "Tensor(a!)? first, Tensor(b!)? of_weight, Tensor(c!)? of_bias, Tensor(d!)? of_residual"
_CONVOLUTION = (
    "Tensor grad_output, Tensor input, Tensor kernel, SymInt[]? bias_sizes, SymInt[] stride, "
    "SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, "
    "bool[3] output_mask"
)
_FORWARD_INTO = define(
    f"batch_norm_({_UPDATED}, Tensor(d!) first, Tensor(e!) saved) -> ()",
    operators.forward_into,
    lambda *_: None,
)
_BACKWARD_INTO = define(
    f"gradients_({BACKWARD_ARGUMENTS}, {_GRADS}) -> ()", operators.backward_into, lambda *_: None
)
_OVERLAPPED_INTO = define(
    f"overlapped_({BACKWARD_ARGUMENTS}, {_GRADS}, {_CONVOLUTION}) -> (Tensor, Tensor, Tensor)",
    operators.backward_into,
    _fake_convolution,
)
# It is only ever in a graph that is about to be lowered.
_OVERLAPPED = define(
    f"overlapped_gradients({BACKWARD_ARGUMENTS}, {_CONVOLUTION}) -> ({', '.join(['Tensor?'] * 7)})",
    None,
    _fake_overlapped,
)

# Generated code imports nothing of ours.
vars(torch).update(syncbn_forward=operators.forward_into, syncbn_backward=operators.backward_into)
inductor.before_autograd.append(neighbours.take_neighbours)
inductor.after_autograd.append(backward_graph.take_forks)
if compiler.declare_ordered([_OVERLAPPED]):
    inductor.after_autograd.append(backward_graph.overlap_weight_gradients)
inductor.lowerings[operators.FORWARD] = _lower_forward
inductor.lowerings[operators.BACKWARD] = inductor.lowerings[_OVERLAPPED] = _lower_backward
