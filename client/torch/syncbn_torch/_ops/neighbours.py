"""Chooses between the library's kernels and the compiler's for each layer of a traced graph.

The compiler cannot fuse an activation's derivative into the backward reduction, so the library
takes an activation that directly follows: five passes in place of eight. It also takes a layer
whose output nothing could be fused with. A residual's addition stays with the compiler, which fuses
the next activation's derivative with the sum of the fork's gradients, and so makes fewer passes.
"""

from __future__ import annotations

import operator
from typing import Callable

import torch
from torch import Tensor, fx
from torch.nn import functional

from syncbn_torch._compat.functions import find_callees, is_native, is_pytorchs

from . import decomposed  # noqa: F401
from .activations import IDENTITY, Activation
from .operators import Forward
from .readers import READERS, Reading

_NORM = torch.ops.syncbn.decomposed_batch_norm
_OPAQUE = (
    *(getattr(torch, f"conv{kind}{dims}d") for kind in ("", "_transpose") for dims in (1, 2, 3)),
    *(functional.linear, _NORM, "output"),
)


def _find_reader(target: object) -> Callable[..., Reading] | None:
    """A method's node has its name for a target."""
    for owner, name, read in READERS:
        function = getattr(owner, name)
        if target == (name if owner is Tensor else function) and is_pytorchs(function):
            callees = find_callees(function, name)
            return read if all(is_native(getattr(*each), each[1]) for each in callees) else None
    return None


def _read(node: fx.Node, y: fx.Node) -> Activation | None:
    read = _find_reader(node.target)
    if read is None or node.all_input_nodes != [y] or node.args[:1] != (y,):
        return None
    try:
        reading = read(*node.args[1:], **node.kwargs)
    except TypeError:
        return None
    return reading[0] if reading and reading[0] is not IDENTITY else None


def _next_after(norm: fx.Node) -> fx.Node:
    """Anything in between, but for the running statistics' update, might change the modes."""
    node = norm.next
    while norm in node.all_input_nodes or any(
        each.args[:1] == (norm,) and each.args[1] for each in node.all_input_nodes
    ):
        node = node.next
    return node


def take_activations(graph: fx.Graph) -> None:
    for norm in [node for node in graph.nodes if node.target is _NORM]:
        given = Forward(*norm.args)
        if given.transforms:
            continue
        outputs = [each for each in norm.users if each.target is operator.getitem]
        y = next((each for each in outputs if each.args[1] == 0), None)
        # Asking for an attribute leaves a node behind.
        users = [each for each in y.users if each.users or each.target is not getattr] if y else []
        activation = None
        if y and users == [_next_after(norm)]:
            activation = _read(users[0], y)
        if activation:
            users[0].replace_all_uses_with(y)
            graph.erase_node(users[0])
        elif not all(each.target in _OPAQUE for each in users):
            continue
        code, slope = activation or IDENTITY
        norm.args = tuple(given._replace(activation=code, negative_slope=slope, transforms=True))
