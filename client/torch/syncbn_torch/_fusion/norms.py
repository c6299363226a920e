"""The calls that a Pass defers: a linked layer's forward, and batch_norm inside a layer's own."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from syncbn_torch._compat import dispatcher
from syncbn_torch._compat.modules import IS_REPLICA
from syncbn_torch._layers import forward, route, subclasses, timm
from syncbn_torch._layers.subclasses import Catcher
from syncbn_torch._links.link import Layer
from syncbn_torch._ops.activations import Activation

from . import guards, reasons
from .deferral import Pass, handle, norms


def find_obstacle(layer: Layer, x: object, catcher: Catcher | None) -> str | None:
    if not (type(x) is Tensor and x.layout is torch.strided and (x.is_cpu or x.is_cuda)):
        return reasons.ODD_INPUT
    if layer._syncbn_channel_last or layer._syncbn_activation:
        return reasons.APEX
    # A fused addition would be masked too.
    if route.offered_masks(layer) or (catcher and catcher.mask is not None):
        return reasons.MASKED
    return guards.find_observer(catcher)


def _may_defer(layer: Layer, x: object, catcher: Catcher | None) -> bool:
    return (
        layer._syncbn.fuses
        and IS_REPLICA not in layer.__dict__
        and route.synchronizes(layer)
        and not find_obstacle(layer, x, catcher)
    )


def _defer_layer(pass_: Pass, layer: Layer, x: Tensor) -> object:
    """For a call that the extension has found unusual."""
    catcher = subclasses.catcher_of(layer) if layer._syncbn.has_own_forward else None
    if not _may_defer(layer, x, catcher):
        return NotImplemented
    if catcher is None:
        return pass_.defer(route.run_layer, layer, x)
    catcher.history.note_norm()
    return pass_.defer(partial(catcher.unwatched, route.run_layer), layer, x)


def _defer_batch_norm(function: object, pass_: Pass, args: Any, kwargs: Any) -> object:
    catcher = next(reversed(dispatcher.function_modes()), None)
    if type(catcher) is not Catcher or not args:
        return NotImplemented
    x = pass_.real(args[0])
    if not _may_defer(catcher.layer, x, catcher):
        return NotImplemented
    call = catcher.read(function, pass_.unwrap_all(args), pass_.unwrap_all(kwargs))

    def normalize(
        layer: Layer, _x: Tensor, residual: Tensor | None, activation: Activation
    ) -> Tensor:
        call.residual, call.activation = residual, activation
        return catcher.unwatched(route.run_call, layer, call)

    return pass_.defer(normalize, catcher.layer, x) if call.training is True else NotImplemented


def _follow_own_forward(own: Callable[..., object], pass_: Pass, args: Any, kwargs: Any) -> object:
    link = args[0]._syncbn if args else None
    if link is None or len(args) < 2 or "mask" in kwargs:
        return NotImplemented
    catcher = None
    if link.has_own_forward:
        catcher = subclasses.make_catcher(args[0], (pass_.real(args[1]),), None)
    if catcher is None:
        return pass_.follow(own, *args, **kwargs)
    return catcher.watch(pass_.follow, own, *args, **kwargs)


def _follow_timms(own: Callable[..., object], pass_: Pass, args: Any, kwargs: Any) -> object:
    if not (args and timm.is_a_usual_call(*map(pass_.real, args), **kwargs)):
        return _follow_own_forward(own, pass_, args, kwargs)
    call, act, drop = pass_.call, pass_.get(args[0], "act"), pass_.get(args[0], "drop")
    return call(act, call(drop, call(forward.OfBatchNorm.forward, *args)))


def register(wrappers: Iterable[Any]) -> None:
    handle(norms, forward.OfBatchNorm.forward, ("layer", False, _defer_layer))
    handle(norms, forward.OfSyncBatchNorm.forward, ("layer", True, _defer_layer))
    for function in (functional.batch_norm, torch.batch_norm):
        handle(norms, function, partial(_defer_batch_norm, function))
    for wrapper in wrappers:
        follow = _follow_timms if timm.is_its_forward(wrapper.__wrapped__) else _follow_own_forward
        handle(norms, wrapper, partial(follow, wrapper.__wrapped__))
