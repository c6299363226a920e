"""Turns allow_skips on and off. Hooks on the model make each of its calls a SkippingCall."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from syncbn_torch import _pickles
from syncbn_torch._compat import autograd, compiler, dispatcher, distributed, modules
from syncbn_torch._errors import SyncBNError
from syncbn_torch._groups.scope import Scope
from syncbn_torch._links.link import layers_in
from syncbn_torch._links.models import unwrap
from syncbn_torch._ops import checkpoint, synchronized

from . import blocks
from .skipping_call import SkippingCall

_WORLD = Scope.of(None)
# By the id of a model that is running.
_calls: dict[int, SkippingCall] = {}


@compiler.disable
def _begin(model: nn.Module, args: tuple[object, ...]) -> None:
    # Ctrl-C leaves a model without any hook, and Lightning calls a model inside its own call.
    _close(model)
    layers = [
        each for _, each in layers_in(model) if each.training and each._syncbn.scope.has_others()
    ]
    links = [layer._syncbn for layer in layers]
    # The call of an enclosing model covers these layers too.
    if not links or any(link.run_skipping for link in links) or checkpoint.is_recomputing():
        return
    parameter = next(model.parameters(), torch.empty(0, device="cpu"))
    if dispatcher.has_no_values(parameter) or any(
        isinstance(each, torch.fx.Proxy) for each in args
    ):
        return
    first, *others = links
    synchronized.refuse_tracing(first)
    autograd.SKIPS.require()
    for link in others:
        if link.scope.name != first.scope.name:
            message = (
                f'layers "{first.path}" and "{link.path}" are in different process groups; '
                "allow_skips needs a module whose layers are all in one"
            )
            raise SyncBNError(message)
    sharded = [
        part for part in model.modules() if distributed.is_sharded(part) and part is not model
    ]
    for part in sharded:
        if not modules.find_hooks(part, _BoundaryHook):
            part.register_forward_pre_hook(_BoundaryHook(), prepend=True, with_kwargs=True)
            part.register_forward_hook(_BoundaryHook(), prepend=True, with_kwargs=True)
    _calls[id(model)] = SkippingCall(model, layers, sharded)


@compiler.disable
def _cross(part: nn.Module, values: Any, *, is_end: bool) -> Any:
    for call in list(_calls.values()):
        values = call.cross(part, values, is_end=is_end)
    return values


class _BoundaryHook:
    """It runs before FSDP's own hooks, at both ends of a sharded part."""

    def __call__(self, part: nn.Module, args: Any, kwargs: Any, *output: object) -> Any:
        return _cross(part, output[0] if output else (args, kwargs), is_end=bool(output))


@compiler.disable
def _finish(model: nn.Module, output: object) -> object:
    call = _calls.get(id(model))
    return call.finish(output) if call else None


@compiler.disable
def _close(model: nn.Module) -> None:
    call = _calls.pop(id(model), None)
    if call:
        call.close()


class Hook:
    """`when` is "before", "after", or "always" for one that also runs after an error."""

    def __init__(self, when: str) -> None:
        self.when = when

    def __reduce__(self) -> tuple[object, ...]:
        return _pickles.reduce_to("skips", self.when)

    def __call__(self, model: nn.Module, args: tuple[object, ...], output: object = None) -> object:
        # The compiler traces this, so that eval and a single rank cost no graph break.
        if not (model.training and _WORLD.has_others()):
            return None
        if blocks.are_used and blocks.is_local():
            return None
        if self.when == "after":
            return _finish(model, output)
        return _begin(model, args) if self.when == "before" else _close(model)


_pickles.BUILDERS["skips"] = Hook


def forbid(model: nn.Module) -> None:
    for module in model.modules():
        modules.remove_hooks(module, Hook)
        modules.remove_hooks(module, _BoundaryHook)


def allow(model: nn.Module) -> None:
    # DistributedDataParallel looks for unused parameters before its own hooks run.
    model = unwrap(model)
    if type(model).forward is nn.Module.forward:
        message = f"allow_skips needs a module with a forward, which {type(model).__name__} lacks"
        raise SyncBNError(message)
    if not modules.find_hooks(model, Hook):
        model.register_forward_pre_hook(Hook("before"))
        model.register_forward_hook(Hook("after"), prepend=distributed.is_sharded(model))
        model.register_forward_hook(Hook("always"), always_call=True)
