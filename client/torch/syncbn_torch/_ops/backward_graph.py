"""Gives each layer of a backward graph two things to do besides: the sum of a fork's gradients,
which saves a pass, and a convolution's weight gradient, which runs while the exchange is under way.

The graph is functional. A layer's node takes the token of the effects and the operator before the
operator's arguments, and has the token as its first result.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from syncbn_torch._compat.inductor import estimate

from .activations import IDENTITY
from .operators import Backward

_OPS, _ATEN = torch.ops.syncbn, torch.ops.aten
_GRAD_RESIDUAL, _CONVOLUTION_RESULTS = 4, 5


def _is_a_layer(node: fx.Node) -> bool:
    return node.args[1:2] == (_OPS.batch_norm_backward.default,)


def _is_in_memory_like(term: object, total: Tensor) -> bool:
    """The compiler would work any other term out while it adds."""
    if not isinstance(term, fx.Node):
        return False
    is_stored = term.op == "placeholder" or term.target in (operator.getitem, _ATEN.mm.default)
    value = term.meta["val"]
    return is_stored and (str(value.shape), value.dtype) == (str(total.shape), total.dtype)


def _add_result(layer: fx.Node, place: int, value: Tensor) -> fx.Node:
    results = layer.meta["val"]
    layer.meta["val"] = (*results[:place], value, *results[place + 1 :])
    with layer.graph.inserting_after(layer):
        result = layer.graph.call_function(operator.getitem, (layer, place))
    result.meta["val"] = value
    return result


def take_forks(graph: fx.Graph) -> None:
    order = {node: place for place, node in enumerate(graph.nodes)}
    for layer in filter(_is_a_layer, order):
        given: Any = Backward(*layer.args[2:])  # type: ignore[arg-type]
        total, value = given.grad_y, given.grad_y.meta["val"]
        is_a_fork = total.target is _ATEN.add.Tensor and not total.kwargs
        if not (is_a_fork and all(_is_in_memory_like(term, value) for term in total.args)):
            continue
        # Without an activation, the sum is also the residual's gradient.
        others = [user for user in total.users if user is not layer]
        passes_it_on = given.activation == IDENTITY.code and given.mask is None
        if others and not (passes_it_on and all(order[user] > order[layer] for user in others)):
            continue
        wanted = [*given.wanted[:3], given.wanted[3] or bool(others)]
        given = given._replace(grad_y=total.args[0], other_grad_y=total.args[1], wanted=wanted)
        layer.args = (*layer.args[:2], *given)
        if others:
            like_x = torch.empty_like(given.x.meta["val"])
            total.replace_all_uses_with(_add_result(layer, _GRAD_RESIDUAL, like_x))
        graph.erase_node(total)


def _count_multiplications(convolution: fx.Node) -> int:
    arguments: Any = convolution.args
    grad, weight = arguments[0].meta["val"], arguments[2].meta["val"]
    return estimate(grad.numel()) * estimate(weight.numel()) // max(estimate(grad.shape[1]), 1)


def _find_followers(convolution: fx.Node, layer: fx.Node) -> list[fx.Node] | None:
    """What needs the parameters' gradients before the layer. None if that cannot wait."""
    followers = {each: None for each in convolution.users if each.args[1] != 0}
    node = convolution.next
    while node is not layer.next:
        if not followers.keys().isdisjoint(node.all_input_nodes):
            if node is layer or node.is_impure():
                return None
            followers[node] = None
        node = node.next
    return [node for node in layer.graph.nodes if node in followers]


def _overlap(convolution: fx.Node, layer: fx.Node, followers: list[fx.Node]) -> None:
    arguments: Any = convolution.args
    *shared, (wants_input, *wants_parameters) = arguments
    token, _, *own = layer.args
    overlapped = _OPS.overlapped_gradients.default
    layer.args = (token, overlapped, *own, *shared, [False, *wants_parameters])
    grad_input, *values = convolution.meta["val"]
    layer.meta["val"] = (*layer.meta["val"], None, *values)
    for node in reversed(followers):
        layer.append(node)
        if node in convolution.users:
            node.args = layer, _CONVOLUTION_RESULTS + node.args[1]  # type: ignore[operator]
    convolution.args = (*shared, [wants_input, False, False])
    convolution.meta["val"] = grad_input, None, None
    if not convolution.users:
        layer.graph.erase_node(convolution)


def overlap_weight_gradients(graph: fx.Graph) -> None:
    """A layer takes the longest since the layer before. More would keep their inputs in memory."""
    convolutions: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.target is _ATEN.convolution_backward.default and node.args[-1][1]:
            convolutions.append(node)
        elif _is_a_layer(node):
            for convolution in sorted(convolutions, key=_count_multiplications, reverse=True):
                followers = _find_followers(convolution, node)
                if followers:
                    _overlap(convolution, node, followers)
                    break
            convolutions.clear()
