"""When a norm may be deferred, and a call followed, without changing what the model computes."""

from __future__ import annotations

import sys
from functools import partial
from typing import Callable

import torch
from torch import Tensor

from syncbn_torch._compat import calls, dispatcher
from syncbn_torch._compat.functions import home_of
from syncbn_torch._native.extension import is_watched
from syncbn_torch._ops.activations import Activation, is_a_relu, saves_its_output

from . import reasons

# Those of PyTorch's layers that may hold a norm, or pass its output on to an activation.
_HOMES = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "container", "dropout", "transformer")
}
_MOST_NODES_SEARCHED = 16
# From Python 3.12. Its tools 0 and 1 are a debugger and one that measures coverage.
_get_tool = getattr(getattr(sys, "monitoring", None), "get_tool", None)
# A profiler is left to measure what really runs.
_DEBUGGERS: tuple[Callable[[], object], ...] = (
    sys.gettrace,
    torch.is_anomaly_enabled,
    *(partial(_get_tool, tool) for tool in (0, 1) if _get_tool),
    # The debugger of PyCharm and VS Code can break without either of Python's hooks.
    partial(sys.modules.__contains__, "_pydevd_bundle"),
)
# If none of these gives a true value, find_observer finds nothing. The extension calls them.
OBSERVER_CHECKS = (
    *_DEBUGGERS,
    is_watched,
    dispatcher.count_function_modes,
    calls.may_be_checkpointed,
)


def may_follow(function: object) -> bool:
    """None of this package's code."""
    home = home_of(function)
    return home in _HOMES or not home.startswith(("torch.", "syncbn_torch."))


def is_debugged() -> bool:
    return any(is_on() for is_on in _DEBUGGERS)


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


def saves_nothing_new(
    activation: Activation, works_in_place: bool, x: Tensor, residual: Tensor, owns_residual: bool
) -> bool:
    """After an addition, backward needs y or the residual. If PyTorch would not have saved that
    tensor too, the model may go on to change it in place."""
    if not torch.is_grad_enabled():
        return True
    if is_a_relu(activation):
        return saves_its_output(activation, works_in_place)
    return owns_residual or is_saved_upstream(residual, x)
