"""Chooses between the library's kernels and the compiler's for each layer of a traced graph.

The compiler cannot fuse an activation's derivative into the backward reduction, so the library
takes an addition and an activation that directly follow. It also takes a layer whose output nothing
could be fused with. A sum of two norms stays with the compiler, which makes one pass for both.
"""

from __future__ import annotations

import operator
from typing import Any, Callable

import torch
from torch import Tensor, fx
from torch.nn import functional

from syncbn_torch._compat.functions import find_callees, is_native, is_pytorchs

from . import decomposed  # noqa: F401
from .activations import IDENTITY, is_a_relu, saves_its_output
from .operators import Forward
from .readers import READERS, Reading

_NORM = torch.ops.syncbn.decomposed_batch_norm
_CONVOLUTIONS = [
    getattr(torch, f"conv{kind}{dims}d") for kind in ("", "_transpose") for dims in (1, 2, 3)
]
_OPAQUE = *_CONVOLUTIONS, functional.linear, _NORM, "output"
_ADDITIONS, _ADDITIONS_IN_PLACE = (operator.add, torch.add, "add"), (operator.iadd, "add_")


def _find_reader(target: object) -> Callable[..., Reading] | None:
    """A method's node has its name for a target."""
    for owner, name, read in READERS:
        function = getattr(owner, name)
        if target == (name if owner is Tensor else function) and is_pytorchs(function):
            callees = find_callees(function, name)
            return read if all(is_native(getattr(*each), each[1]) for each in callees) else None
    return None


def _read(node: fx.Node, y: fx.Node) -> Reading:
    read = _find_reader(node.target)
    if read is None or node.all_input_nodes != [y] or node.args[:1] != (y,):
        return None
    try:
        reading = read(*node.args[1:], **node.kwargs)
    except TypeError:
        return None
    return reading if reading and reading[0] is not IDENTITY else None


def _next_after(norm: fx.Node) -> fx.Node:
    """Anything in between, but for the running statistics' update, might change the modes."""
    node = norm.next
    while norm in node.all_input_nodes or any(
        each.args[:1] == (norm,) and each.args[1] for each in node.all_input_nodes
    ):
        node = node.next
    return node


def _users_of(node: fx.Node) -> list[fx.Node]:
    """Asking for an attribute leaves a node behind."""
    return [each for each in node.users if each.users or each.target is not getattr]


def _describe(node: object) -> object:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor):
        return node
    return type(value), str(value.shape), value.dtype, value.device, value.layout


def _find_residual(node: fx.Node, y: fx.Node) -> fx.Node | None:
    is_an_addition = node.target in _ADDITIONS or (
        node.target in _ADDITIONS_IN_PLACE and node.args[0] is y
    )
    if not is_an_addition or node.kwargs or len(node.args) != 2 or len(node.all_input_nodes) != 2:
        return None
    residual = next(each for each in node.all_input_nodes if each is not y)
    is_a_norm = residual.target is operator.getitem and residual.all_input_nodes[0].target is _NORM
    if _describe(residual) != _describe(y) or (is_a_norm and _users_of(residual) == [node]):
        return None
    # A sum is laid out as its first operand is.
    strides = [str(each.meta["example_value"].stride()) for each in (node, y)]
    return residual if strides[0] == strides[1] else None


def _saves_nothing_new(reading: Reading, residual: fx.Node) -> bool:
    """The model may change a tensor in place unless PyTorch would have saved it too."""
    assert reading
    activation, works_in_place = reading
    if is_a_relu(activation):
        return saves_its_output(activation, works_in_place)
    return any(each.target in _CONVOLUTIONS for each in residual.users)


def _arguments_of(norm: fx.Node) -> Any:
    """A `Forward`, with nodes for its tensors."""
    return Forward._make(norm.args)


def _take_neighbours(norm: fx.Node, y: fx.Node) -> None:
    taken, node, residual, activation = [y], _next_after(norm), None, IDENTITY
    given = _arguments_of(norm)
    # A fused addition would be masked too.
    if given.mask is None and _users_of(y) == [node] and (residual := _find_residual(node, y)):
        taken, node = [y, node], node.next
    reading = _read(node, taken[-1]) if _users_of(taken[-1]) == [node] else None
    if reading and (residual is None or _saves_nothing_new(reading, residual)):
        taken, activation = [*taken, node], reading[0]
    elif not all(each.target in _OPAQUE for each in _users_of(taken[-1])):
        return
    for node in reversed(taken[1:]):
        node.replace_all_uses_with(y)
        norm.graph.erase_node(node)
    given = given._replace(activation=activation.code, negative_slope=activation.negative_slope)
    norm.args = tuple(given._replace(residual=residual, transforms=True))


def take_neighbours(graph: fx.Graph) -> None:
    """From the end, since a layer whose output is a later one's residual has an opaque user."""
    for norm in [node for node in reversed(graph.nodes) if node.target is _NORM]:
        outputs = [each for each in norm.users if each.target is operator.getitem]
        y = next((each for each in outputs if each.args[1] == 0), None)
        given = _arguments_of(norm)
        if y is None:
            norm.args = tuple(given._replace(transforms=True))
        elif not given.transforms:
            _take_neighbours(norm, y)
