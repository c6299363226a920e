"""When a norm may be deferred, and a call followed, without changing what the model computes."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch
from torch import _C, Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext

from ._watchers import is_watched

# PyTorch's place for a faster way to call a module. It leaves it out of pickles and copies.
ENTRY = "_compiled_call_impl"
SCALARS = frozenset((bool, int, float, str, type(None)))
_MOST_NODES_SEARCHED = 16


def _home_of(function: Any) -> str:
    """A wrapper may have copied `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_pytorchs(function: Any) -> bool:
    """False for a replacement that was put there before this package was imported."""
    is_native = type(function) in (type(len), type(str.join))
    return is_native or _home_of(function).startswith("torch.nn.")


_CALL, CALL_IMPL, _GETATTR = (
    each if is_pytorchs(each) else None
    for each in (Module._wrapped_call_impl, Module._call_impl, Module.__getattr__)
)


def may_follow(function: Any) -> bool:
    """Of PyTorch's own code, only that of its layers and containers."""
    home = _home_of(function)
    return not home.startswith("torch.") or (
        home.startswith("torch.nn.modules.") and home != modules.__name__
    )


def has_pytorchs_call(module: Module) -> bool:
    """torch.fx replaces the first while it traces."""
    return (
        Module.__call__ is _CALL
        and type(module)._call_impl is CALL_IMPL
        and "_call_impl" not in module.__dict__
    )


def only_calls_forward(module: Module) -> bool:
    own = module.__dict__
    return (
        type(module).__call__ is _CALL
        and has_pytorchs_call(module)
        and not (
            (own.get(ENTRY) is not None and not hasattr(own[ENTRY], "is_syncbns"))
            or own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or modules._global_forward_hooks
            or modules._global_forward_pre_hooks
            or modules._global_backward_hooks
            or modules._global_backward_pre_hooks
        )
    )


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


def _is_checkpointed() -> bool:
    """The second run must save the same tensors as the first, and a hook that comes or goes in
    between would change what is fused."""
    autograd = _C._autograd
    if not hasattr(autograd, "_top_saved_tensors_default_hooks"):
        # Older releases tell only whether there are any hooks, by refusing to disable them.
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks(""):
                return False
        except RuntimeError:
            return True
    hooks = autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and any("checkpoint" in _home_of(hook) for hook in hooks)


def _has_other_modes(own: Any) -> bool:
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return any(mode is not own and type(mode) is not DeviceContext for mode in modes)


def is_observed(own_mode: Any) -> Any:
    """`own_mode` is the layer's function mode, if it has one."""
    return (
        is_watched()
        or (_C._len_torch_function_stack() > (own_mode is not None) and _has_other_modes(own_mode))
        or _is_checkpointed()
    )


def are_alike(x: Tensor, residual: Any) -> bool:
    return (
        type(residual) is Tensor
        and not (x.is_nested or residual.is_nested)
        and x.layout is residual.layout is torch.strided
        and x.dtype is residual.dtype
        and x.shape == residual.shape
        and x.device == residual.device
    )


def is_saved_upstream(residual: Tensor, x: Tensor) -> bool:
    """Whether a convolution that x comes from has saved the residual for its backward pass."""
    edge, node = (residual.grad_fn, residual.output_nr), x.grad_fn
    for _ in range(_MOST_NODES_SEARCHED):
        if node is None or not node.next_functions:
            break
        source = node.next_functions[0]
        if source == edge:
            return edge[0] is not None and hasattr(type(node), "_raw_saved_input")
        node = source[0]
    return False
