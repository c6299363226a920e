"""How Inductor runs the operators. With another backend, they are slower but just as right.

The traced operators stay functional. Where a graph only copies a layer's new running statistics
over the old ones, it gets an operator that declares their update in place. The generated code calls
the extension directly, since the dispatcher would cost more than the layer.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, fx

from syncbn_torch._compat import compiler, inductor

from . import backward_graph, neighbours, operators
from .operators import RUNNING, library

_OPS = torch.ops.syncbn
# Among the results of a node with an effect, after the token, y and the statistics.
_FIRST_UPDATED = 3


def _is_a_copy(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _is_a_layer(node: fx.Node) -> bool:
    return _OPS.batch_norm.default in node.args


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


def _lower_forward(
    call: inductor.CallOperator, node: fx.Node, values: Sequence[object]
) -> Sequence[object]:
    if not _may_update_in_place(node, node.args[-len(values) :][RUNNING]):
        return call(_OPS.batch_norm.default, values, None)
    return *call(_OPS.batch_norm_.default, values, "torch.ops.syncbn.update"), *values[RUNNING]


def _lower_backward(
    lean: object, call: inductor.CallOperator, _node: fx.Node, values: Sequence[object]
) -> Sequence[object]:
    return call(lean, values, "torch.ops.syncbn.differentiate")


def _fake_update(*arguments: Any) -> tuple[Tensor, ...]:
    return operators.fake_forward(*arguments)[:2]


def _fake_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    given, convolution = operators.split_backward(arguments)
    more = torch.ops.aten.convolution_backward(*convolution) if convolution else ()
    return *operators.only_wanted(operators.fake_backward(*given), given), *more


_UPDATE = operators.FORWARD_ARGUMENTS.format("(a!)", "(b!)", "(c!)") + " -> (Tensor, Tensor)"
_GRADIENTS = operators.BACKWARD_ARGUMENTS + " -> (Tensor?, Tensor?, Tensor?, Tensor?)"
_OVERLAPPED = (
    f"{operators.BACKWARD_ARGUMENTS[:-1]}, Tensor grad_output, Tensor input, Tensor kernel, "
    "SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, "
    "SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> "
    "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
for _name, _schema, _real, _fake in (
    ("batch_norm_", _UPDATE, operators.update, _fake_update),
    ("wanted_gradients", _GRADIENTS, operators.wanted_gradients, _fake_gradients),
    ("overlapped_gradients", _OVERLAPPED, operators.wanted_gradients, _fake_gradients),
):
    library.define(_name + _schema)
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"syncbn::{_name}", _fake, lib=library)

# Generated code imports nothing of ours.
vars(_OPS).update(update=operators.update, differentiate=operators.wanted_gradients)
inductor.before_autograd.append(neighbours.take_neighbours)
inductor.after_autograd.append(backward_graph.take_forks)
if compiler.declare_ordered([_OPS.overlapped_gradients.default]):
    inductor.after_autograd.append(backward_graph.overlap_weight_gradients)
inductor.lowerings[_OPS.batch_norm.default] = _lower_forward
for _traced, _lean in (
    (_OPS.batch_norm_backward.default, _OPS.wanted_gradients.default),
    (_OPS.overlapped_gradients.default, _OPS.overlapped_gradients.default),
):
    inductor.lowerings[_traced] = partial(_lower_backward, _lean)
