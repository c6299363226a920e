"""PyTorch's functions that a norm can be fused with. A module's forward is followed until it calls
one of these."""

from __future__ import annotations

import builtins
import sys
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from syncbn_torch._compat.functions import find_callees, is_native, is_pytorchs
from syncbn_torch._ops.readers import READERS

from .deferral import CONTAINERS, Expected, Handler, Pass, handle, uses

# The forward of each only passes these options on to a function, so it need not be followed.
_MODULES: dict[Any, tuple[str, ...]] = {
    nn.ReLU: ("relu", "inplace"),
    nn.ReLU6: ("hardtanh", "min_val", "max_val", "inplace"),
    nn.SiLU: ("silu", "inplace"),
    nn.Hardswish: ("hardswish", "inplace"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope", "inplace"),
    nn.GELU: ("gelu", "approximate"),
}


def _natives(callees: Iterable[tuple[object, str]]) -> Expected:
    found = ((owner, name, getattr(owner, name)) for owner, name in callees)
    return tuple((owner, name, it if is_native(it, name) else None) for owner, name, it in found)


def _inquire(function: Any, is_harmless: Any, pass_: Pass, args: Any, kwargs: Any) -> object:
    if args and not kwargs and is_harmless(args[0]):
        return function(*pass_.unwrap_all(args))
    return NotImplemented


def _is_a_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)


def _handle_if_pytorchs(owner: object, name: str, handler: Handler) -> None:
    function = getattr(owner, name)
    if is_pytorchs(function) and function.__name__ == name:
        handle(uses, function, handler)


def _register_activations() -> None:
    for owner, name, read in READERS:
        expected = _natives(find_callees(getattr(owner, name), name))
        _handle_if_pytorchs(owner, name, ("activation", expected, read))
    readers = {name: read for owner, name, read in READERS if owner is functional}
    for kind, (name, *options) in _MODULES.items():
        forward, function = kind.forward, getattr(functional, name)
        if is_pytorchs(forward) and forward.__code__.co_names == ("F", name, *options):
            expected = (
                (sys.modules[kind.__module__], "F", functional),
                (functional, name, function if id(function) in uses else None),
                *_natives(find_callees(function, name)),
            )
            handle(uses, forward, ("activation_module", expected, readers[name], tuple(options)))
    forward = nn.Identity.forward
    if is_pytorchs(forward) and not forward.__code__.co_names:
        handle(uses, forward, ("identity",))


def register() -> None:
    _register_activations()
    for owner, name in ((torch, "add"), (Tensor, "add"), (Tensor, "add_")):
        _handle_if_pytorchs(owner, name, ("addition", (), name == "add_"))
    for add, name in ((Pass.add, "__add__"), (Pass.add_to, "__iadd__")):
        handle(uses, add, ("addition", _natives([(Tensor, name)]), add is Pass.add_to))
    for name in ("getattr", "hasattr"):
        _handle_if_pytorchs(builtins, name, ("look_up",))
    for name, is_harmless in (
        ("isinstance", _is_a_module),
        ("len", lambda value: type(value) in CONTAINERS),
    ):
        _handle_if_pytorchs(builtins, name, partial(_inquire, getattr(builtins, name), is_harmless))
