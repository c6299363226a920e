"""How PyTorch calls a module, for fusion. It gives the classes of fused models a descriptor in
PyTorch's place for a faster call. Importing it imports the compiler, as an optimizer does too."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Callable, Container

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as modules

from . import Feature, dispatcher, find
from .functions import home_of, is_pytorchs

FUSION = Feature("no layer is fused")
_ENTRY = "_compiled_call_impl"
_HOOKS = {
    sys.intern(f"{scope}_{kind}_hooks")
    for scope in ("", "_global")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
}


def _has_an_entry(call: FunctionType) -> bool:
    return is_pytorchs(call) and set(call.__code__.co_names) == {_ENTRY, "_call_impl"}


def _runs_known_hooks(call: FunctionType) -> bool:
    names = call.__code__.co_names
    hooks = {name for name in names if name.endswith("_hooks") and not name.startswith("_get")}
    return is_pytorchs(call) and "forward" in names and hooks == _HOOKS


def _searches_known_tables(search: FunctionType) -> bool:
    tables = [each for each in search.__code__.co_consts if str(each).isidentifier() and each]
    return is_pytorchs(search) and tables == ["_parameters", "_buffers", "_modules"]


def _swaps_the_callback(swap: Callable[[object], object]) -> bool:
    return swap(swap(None)) is None


_CALL = FUSION.find("torch.nn:Module._wrapped_call_impl", _has_an_entry)
_CALL_IMPL = FUSION.find("torch.nn:Module._call_impl", _runs_known_hooks)
# Without the count, direct calls are off, and their warning speaks for fusion too.
if dispatcher.count_function_modes:
    FUSION.find("torch._C:_get_function_stack_at", lambda _: dispatcher.OWN_FORWARDS.works)
else:
    FUSION.works = False
_DeviceMode = FUSION.find("torch.utils._device:DeviceContext", inspect.isclass)
_set_eval_frame = FUSION.find("torch._C:_dynamo.eval_frame.set_eval_frame", _swaps_the_callback)
_skip_code = FUSION.find("torch._dynamo.eval_frame:skip_code", inspect.isroutine)
# It is known from PyTorch 2.8.
_saved_tensor_hooks = find(
    "torch._C:_autograd._top_saved_tensors_default_hooks", lambda top: len(top(True) or "..") == 2
)


def _has_pytorchs_call(module: Module) -> bool:
    """torch.fx replaces the first while it traces."""
    return (
        Module.__call__ is _CALL
        and type(module)._call_impl is _CALL_IMPL
        and "_call_impl" not in module.__dict__
    )


def _copy(function: Any, **renamed: str) -> FunctionType:
    """It has the same file and lines. Profilers do not take it for the original."""
    names = tuple(renamed.get(name, name) for name in function.__code__.co_names)
    return FunctionType(function.__code__.replace(co_names=names), function.__globals__)


def _make_module_call() -> type:
    """It puts the frames of a module's call around its `forward`. A warning's stacklevel counts on
    them."""
    members = {"__call__": _copy(_CALL), "_call_impl": _CALL_IMPL, _ENTRY: None}
    return type("ModuleCall", (), {"__slots__": "forward", **members, **dict.fromkeys(_HOOKS, ())})


# For the extension. A module's call only calls its forward if its class has these two methods, and
# neither its dictionary nor PyTorch's has any of these hooks. If it does not know
# `__getattr__`, reading a module's child makes the pending norm run.
MODULE_CALL = {
    "Module": Module,
    "ModuleCall": _make_module_call() if FUSION.works else None,
    "module_getattr": find("torch.nn:Module.__getattr__", _searches_known_tables),
    "object_getattribute": object.__getattribute__,
    "OrderedDict": OrderedDict,
    "outer_call": _CALL,
    "inner_call": _CALL_IMPL,
    "own_hooks": (_ENTRY, "_call_impl", *(name for name in _HOOKS if "global" not in name)),
    "modules": vars(modules),
    "global_hooks": tuple(name for name in _HOOKS if "global" in name),
}


class _Forward:
    """TorchScript would compile a property."""

    def __init__(self, make: Callable[[Module], object]) -> None:
        self._make = make

    def __get__(self, module: Module | None, _kind: object = None) -> object:
        return None if module is None else self._make(module)


class Entry:
    """Makes the modules whose ids are `chosen` run their hooks around `make_forward(module)` in
    place of their own forward, while they train and nothing is watching. They stay as they are."""

    def __init__(
        self,
        chosen: Container[int],
        make_forward: Callable[[Module], object],
        is_watched: Callable[[], bool],
    ) -> None:
        self._chosen, self._is_watched = chosen, is_watched
        Module._syncbn_forward = _Forward(make_forward)  # type: ignore[attr-defined]
        Module._syncbn_entry = staticmethod(self)  # type: ignore[attr-defined,arg-type]
        self._call_with_hooks = _copy(_CALL_IMPL, forward="_syncbn_forward")
        _skip_code(Entry.__get__.__code__)

    def __reduce__(self) -> tuple[object, ...]:
        """For a class that is pickled by value, which may be loaded with or without fusion."""
        return getattr, (Module, "_syncbn_entry", None)

    def add_to(self, kind: type[Module]) -> None:
        setattr(kind, _ENTRY, self)

    def __get__(self, module: Module | None, _kind: object = None) -> MethodType | None:
        if is_dynamo_compiling() or module is None or id(module) not in self._chosen:
            return None
        # Between two of its graphs, torch.compile takes up each function that is called.
        callback = _set_eval_frame(None)
        _set_eval_frame(callback)
        is_free = callback is None and module.training and not self._is_watched()
        if is_free and _has_pytorchs_call(module):
            return MethodType(self._call_with_hooks, module)
        return None


def has_other_modes(own: object) -> bool:
    """Whether a function mode is active besides `own`, which may be None, and torch.device's."""
    return dispatcher.count_function_modes() > (own is not None) and any(
        mode is not own and type(mode) is not _DeviceMode for mode in dispatcher.function_modes()
    )


def is_checkpointed() -> bool:
    if _saved_tensor_hooks:
        return "torch.utils.checkpoint" in map(home_of, _saved_tensor_hooks(True) or ())
    # This tells only whether there are any hooks, by refusing to disable them.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


may_be_checkpointed = partial(_saved_tensor_hooks, True) if _saved_tensor_hooks else is_checkpointed


def saves_its_input(node: Any) -> bool:
    """Without this name a layer merely fuses less."""
    return hasattr(type(node), "_raw_saved_input")
