"""PyTorch's functions that a norm can be fused with. A module's forward is followed until it calls
one of these.

A reader takes a call's arguments after the first. It returns the activation and whether it works in
place, or None if the library does not have it.
"""

from __future__ import annotations

import builtins
import dis
import math
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterator, Optional, Tuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from syncbn_torch._compat.calls import is_native, is_pytorchs
from syncbn_torch._ops.activations import (
    GELU,
    HARDSWISH,
    IDENTITY,
    RELU,
    RELU6,
    SILU,
    Activation,
    leaky_relu,
)

from . import reasons
from .deferral import CONTAINERS, Handler, Pass, handle, handler_of
from .guards import has_plain_attribute

Reading = Optional[Tuple[Activation, bool]]
_NUMBERS = int, float


def _always(activation: Activation, works_in_place: bool) -> Callable[[], Reading]:
    return lambda: (activation, works_in_place)


def _with_a_flag(activation: Activation) -> Callable[..., Reading]:
    return lambda inplace=False: (activation, inplace)


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Reading:
    are_numbers = type(min_val) in _NUMBERS and type(max_val) in _NUMBERS
    return (RELU6, inplace) if are_numbers and (min_val, max_val) == (0, 6) else None


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Reading:
    fits = type(negative_slope) in _NUMBERS and 0 <= negative_slope < math.inf
    return (leaky_relu(negative_slope), inplace) if fits else None


def _gelu(*, approximate: str = "none") -> Reading:
    return (GELU, False) if approximate == "none" else None


def _dropout(p: float = 0.5, training: object = True, inplace: bool = False) -> Reading:
    """One that drops nothing returns its very input."""
    is_off = type(p) in _NUMBERS and 0 <= p <= 1 and (p == 0 or training is False)
    return (IDENTITY, True) if is_off else None


_READERS: list[tuple[object, str, Callable[..., Reading]]] = [
    (torch, "relu", _always(RELU, works_in_place=False)),
    (Tensor, "relu", _always(RELU, works_in_place=False)),
    (torch, "relu_", _always(RELU, works_in_place=True)),
    (Tensor, "relu_", _always(RELU, works_in_place=True)),
    (functional, "relu", _with_a_flag(RELU)),
    (functional, "relu6", _with_a_flag(RELU6)),
    (functional, "silu", _with_a_flag(SILU)),
    (functional, "hardswish", _with_a_flag(HARDSWISH)),
    (functional, "hardtanh", _hardtanh),
    (functional, "hardtanh_", partial(_hardtanh, inplace=True)),
    (functional, "leaky_relu", _leaky_relu),
    (functional, "leaky_relu_", partial(_leaky_relu, inplace=True)),
    (functional, "gelu", _gelu),
    *((functional, f"dropout{dims}", _dropout) for dims in ("", "1d", "2d", "3d")),
]
_MODULES: dict[Any, tuple[str, ...]] = {
    nn.ReLU: ("relu", "inplace"),
    nn.ReLU6: ("hardtanh", "min_val", "max_val", "inplace"),
    nn.SiLU: ("silu", "inplace"),
    nn.Hardswish: ("hardswish", "inplace"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope", "inplace"),
    nn.GELU: ("gelu", "approximate"),
}


def _find_callees(function: Any, name: str) -> Iterator[tuple[object, str]]:
    """Where one that is written in Python finds its operators, as relu finds torch.relu_."""
    owner, stem = None, name.rstrip("123d")
    for each in dis.get_instructions(function) if type(function) is FunctionType else ():
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(owner, ModuleType):
            if stem in each.argval:
                yield owner, each.argval
            owner = getattr(owner, each.argval, None)
        else:
            owner = function.__globals__.get(each.argval) if each.opname == "LOAD_GLOBAL" else None


def _activate(
    read: Callable[..., Reading],
    callees: list[tuple[object, str]],
    pass_: Pass,
    args: Any,
    kwargs: Any,
) -> object:
    if pass_.pending is None or not args or args[0] is not pass_.pending:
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
    module, handler = args[0], handler_of(getattr(names["F"], name))
    if handler is None:
        return pass_.decline(reasons.WRAPPED)
    if type(module) is not kind and not all(has_plain_attribute(type(module), o) for o in options):
        return NotImplemented
    return handler(pass_, args[1:], {option: getattr(module, option) for option in options})


def _add(works_in_place: bool, pass_: Pass, args: Any, kwargs: Any) -> object:
    if kwargs or len(args) != 2:
        return NotImplemented
    return pass_.take_addition(args[0], args[1], works_in_place)


def _inquire(function: Any, is_harmless: Any, pass_: Pass, args: Any, kwargs: Any) -> object:
    if pass_.pending and args and not kwargs and is_harmless(type(args[0]), *args[1:2]):
        return function(*pass_.unwrap_all(args))
    return NotImplemented


def _is_a_module(kind: type, *_: object) -> bool:
    return issubclass(kind, nn.Module)


def _has_plain(kind: type, name: object = None) -> bool:
    return type(name) is str and has_plain_attribute(kind, name)


def register() -> None:
    handlers: list[tuple[object, str, Handler]] = [
        *(
            (owner, name, partial(_activate, read, [*_find_callees(getattr(owner, name), name)]))
            for owner, name, read in _READERS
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
            handle(function, handler)
    for kind, (name, *options) in _MODULES.items():
        forward = kind.forward
        if is_pytorchs(forward) and forward.__code__.co_names == ("F", name, *options):
            handle(forward, partial(_activate_module, kind, forward.__globals__, name, options))
