"""When a norm may be deferred, and a call followed, without changing what the model computes."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from syncbn_torch._compat import calls
from syncbn_torch._compat.functions import home_of, is_pytorchs
from syncbn_torch._native.extension import is_watched

from . import reasons

SCALARS = frozenset((bool, int, float, str, type(None)))
# Those of PyTorch's layers that may hold a norm, or pass its output on to an activation.
_HOMES = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "container", "dropout", "transformer")
}
_MOST_NODES_SEARCHED = 16
_GETATTR = Module.__getattr__ if is_pytorchs(Module.__getattr__) else None
# From Python 3.12.
_get_tool: Any = getattr(getattr(sys, "monitoring", None), "get_tool", None)
_DEBUGGER, _COVERAGE = 0, 1


def may_follow(function: object) -> bool:
    """None of this package's code."""
    home = home_of(function)
    return home in _HOMES or not home.startswith(("torch.", "syncbn_torch."))


def has_plain_attribute(kind: Any, name: str) -> bool:
    """Whether looking it up on an instance runs no code of the user's, as a property does."""
    if not (
        issubclass(kind, Module)
        and kind.__getattr__ is _GETATTR
        and kind.__getattribute__ is object.__getattribute__
    ):
        return False
    for base in kind.__mro__:
        if name in base.__dict__:
            member = type(base.__dict__[name])
            return member is FunctionType or not hasattr(member, "__get__")
    return True


def is_debugged() -> bool:
    """A profiler is left to measure what really runs."""
    return (
        sys.gettrace() is not None
        or torch.is_anomaly_enabled()
        or (_get_tool is not None and bool(_get_tool(_DEBUGGER) or _get_tool(_COVERAGE)))
        # The debugger of PyCharm and VS Code can break without either of Python's hooks.
        or "_pydevd_bundle" in sys.modules
    )


def find_observer(own_mode: object) -> str | None:
    """`own_mode` is the layer's function mode, if it has one. A checkpoint's second run must save
    the same tensors as its first, and a hook that comes or goes in between would change those."""
    if is_debugged():
        return reasons.DEBUGGED
    if is_watched() or calls.has_other_modes(own_mode):
        return reasons.WATCHED
    return reasons.CHECKPOINTED if calls.is_checkpointed() else None


def is_saved_upstream(residual: Tensor, x: Tensor) -> bool:
    """Whether a convolution that x comes from has saved the residual for its backward pass."""
    edge, node = (residual.grad_fn, residual.output_nr), x.grad_fn
    for _ in range(_MOST_NODES_SEARCHED):
        if node is None or not node.next_functions:
            break
        source = node.next_functions[0]
        if source == edge:
            return edge[0] is not None and calls.saves_its_input(node)
        node = source[0]
    return False
