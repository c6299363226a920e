"""PyTorch's functions that a norm can be fused with. A module's forward is followed until it calls
one of these."""

from __future__ import annotations

import builtins
import contextlib
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from syncbn_torch._compat.functions import find_callees, is_native, is_pytorchs
from syncbn_torch._ops.readers import READERS, Reading

from . import reasons
from .deferral import CONTAINERS, Handler, Pass, handle, uses
from .guards import SCALARS, has_plain_attribute

_MODULES: dict[Any, tuple[str, ...]] = {
    nn.ReLU: ("relu", "inplace"),
    nn.ReLU6: ("hardtanh", "min_val", "max_val", "inplace"),
    nn.SiLU: ("silu", "inplace"),
    nn.Hardswish: ("hardswish", "inplace"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope", "inplace"),
    nn.GELU: ("gelu", "approximate"),
}


def _activate(
    read: Callable[..., Reading],
    callees: list[tuple[object, str]],
    pass_: Pass,
    args: Any,
    kwargs: Any,
) -> object:
    if not args or args[0] is not pass_.pending:
        return NotImplemented
    for owner, name in callees:
        if not is_native(getattr(owner, name), name):
            return pass_.decline(reasons.WRAPPED)
    try:
        reading = read(*args[1:], **kwargs)
    except TypeError:
        return NotImplemented
    return pass_.activate(*reading) if reading and type(reading[1]) is bool else NotImplemented


def _activate_module(
    kind: type, names: Any, name: str, options: list[str], pass_: Pass, args: Any, kwargs: Any
) -> object:
    """It spares following a forward that only passes its options on to a function. `names` are its
    globals."""
    if kwargs or len(args) != 2 or args[1] is not pass_.pending:
        return NotImplemented
    module, handler = args[0], uses.get(id(getattr(names["F"], name)))
    if handler is None:
        return pass_.decline(reasons.WRAPPED)
    if type(module) is not kind and not all(has_plain_attribute(type(module), o) for o in options):
        return NotImplemented
    return handler(pass_, args[1:], {option: getattr(module, option) for option in options})


def _pass_on(pass_: Pass, args: Any, kwargs: Any) -> object:
    """It spares following nn.Identity."""
    is_pending = len(args) == 2 and args[1] is pass_.pending and not kwargs
    return args[1] if is_pending else NotImplemented


def _add(works_in_place: bool, pass_: Pass, args: Any, kwargs: Any) -> object:
    if kwargs or len(args) != 2:
        return NotImplemented
    return pass_.take_addition(args[0], args[1], works_in_place)


def _add_by_operator(add: Any, name: str, pass_: Pass, args: Any, kwargs: Any) -> object:
    if len(args) == 2 and not kwargs and type(args[0]) in SCALARS and type(args[1]) in SCALARS:
        with contextlib.suppress(TypeError, OverflowError):
            return add(*args)
    if not is_native(getattr(Tensor, name), name):
        return pass_.decline(reasons.WRAPPED)
    return _add(add is Pass.add_to, pass_, args, kwargs)


def _inquire(function: Any, is_harmless: Any, pass_: Pass, args: Any, kwargs: Any) -> object:
    if args and not kwargs and is_harmless(type(args[0]), *args[1:2]):
        return function(*pass_.unwrap_all(args))
    return NotImplemented


def _is_a_module(kind: type, *_: object) -> bool:
    return issubclass(kind, nn.Module)


def _has_plain(kind: type, name: object = None) -> bool:
    return type(name) is str and has_plain_attribute(kind, name)


def register() -> None:
    handlers: list[tuple[object, str, Handler]] = [
        *(
            (owner, name, partial(_activate, read, [*find_callees(getattr(owner, name), name)]))
            for owner, name, read in READERS
        ),
        (torch, "add", partial(_add, False)),
        (Tensor, "add", partial(_add, False)),
        (Tensor, "add_", partial(_add, True)),
        (builtins, "getattr", partial(_inquire, getattr, _has_plain)),
        (builtins, "hasattr", partial(_inquire, hasattr, _has_plain)),
        (builtins, "isinstance", partial(_inquire, isinstance, _is_a_module)),
        (builtins, "len", partial(_inquire, len, lambda kind, *_: kind in CONTAINERS)),
    ]
    for owner, name, handler in handlers:
        function = getattr(owner, name)
        if is_pytorchs(function) and function.__name__ == name:
            handle(uses, function, handler)
    for add, name in ((Pass.add, "__add__"), (Pass.add_to, "__iadd__")):
        handle(uses, add, partial(_add_by_operator, add, name))
    for kind, (name, *options) in _MODULES.items():
        forward = kind.forward
        if is_pytorchs(forward) and forward.__code__.co_names == ("F", name, *options):
            handle(
                uses, forward, partial(_activate_module, kind, forward.__globals__, name, options)
            )
    forward = nn.Identity.forward
    if is_pytorchs(forward) and not forward.__code__.co_names:
        handle(uses, forward, _pass_on)
