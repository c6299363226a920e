"""PyTorch's functions that a norm can be fused with. A module's forward is followed until it calls
one of these."""

from __future__ import annotations

import builtins
import contextlib
import sys
from functools import partial
from typing import Any, Iterable, Tuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from syncbn_torch._compat.functions import find_callees, is_native, is_pytorchs
from syncbn_torch._native.extension import handle_activation, handle_addition, has_plain_attribute
from syncbn_torch._ops.activations import IDENTITY
from syncbn_torch._ops.readers import READERS

from .deferral import CONTAINERS, SCALARS, Handler, Pass, handle, uses

# Owners, names and what each must have for a call to do what its handler does.
Expected = Tuple[Tuple[object, str, object], ...]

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


def _add_by_operator(add: Any, otherwise: Handler, pass_: Pass, args: Any, kwargs: Any) -> object:
    if len(args) == 2 and not kwargs and type(args[0]) in SCALARS and type(args[1]) in SCALARS:
        with contextlib.suppress(TypeError, OverflowError):
            return add(*args)
    return otherwise(pass_, args, kwargs)


def _inquire(function: Any, is_harmless: Any, pass_: Pass, args: Any, kwargs: Any) -> object:
    if args and not kwargs and is_harmless(*args[:2]):
        return function(*pass_.unwrap_all(args))
    return NotImplemented


def _is_a_module(value: object, *_: object) -> bool:
    return issubclass(type(value), nn.Module)


def _has_plain(owner: object, name: object = None) -> bool:
    return has_plain_attribute(owner, name)


def _handle_if_pytorchs(owner: object, name: str, handler: Handler) -> None:
    function = getattr(owner, name)
    if is_pytorchs(function) and function.__name__ == name:
        handle(uses, function, handler)


def _register_activations() -> None:
    for owner, name, read in READERS:
        expected = _natives(find_callees(getattr(owner, name), name))
        _handle_if_pytorchs(owner, name, partial(handle_activation, expected, (read, None)))
    readers = {name: read for owner, name, read in READERS if owner is functional}
    for kind, (name, *options) in _MODULES.items():
        forward, function = kind.forward, getattr(functional, name)
        if is_pytorchs(forward) and forward.__code__.co_names == ("F", name, *options):
            expected = (
                (sys.modules[kind.__module__], "F", functional),
                (functional, name, function if id(function) in uses else None),
                *_natives(find_callees(function, name)),
            )
            handler = partial(handle_activation, expected, (readers[name], tuple(options)))
            handle(uses, forward, handler)
    forward = nn.Identity.forward
    if is_pytorchs(forward) and not forward.__code__.co_names:
        handle(uses, forward, partial(handle_activation, (), (lambda: (IDENTITY, True), ())))


def register() -> None:
    _register_activations()
    for owner, name in ((torch, "add"), (Tensor, "add"), (Tensor, "add_")):
        _handle_if_pytorchs(owner, name, partial(handle_addition, (), name == "add_"))
    for add, name in ((Pass.add, "__add__"), (Pass.add_to, "__iadd__")):
        handler = partial(handle_addition, _natives([(Tensor, name)]), add is Pass.add_to)
        handle(uses, add, partial(_add_by_operator, add, handler))
    for name, is_harmless in (
        ("getattr", _has_plain),
        ("hasattr", _has_plain),
        ("isinstance", _is_a_module),
        ("len", lambda value, *_: type(value) in CONTAINERS),
    ):
        _handle_if_pytorchs(builtins, name, partial(_inquire, getattr(builtins, name), is_harmless))
