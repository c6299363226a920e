"""Turns fusion on and off. Each module above a fused layer runs its forward in a Pass."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Callable

from torch import nn

from syncbn_torch import _compat
from syncbn_torch._compat import autograd, calls
from syncbn_torch._layers import subclasses
from syncbn_torch._links.link import Layer, link_of
from syncbn_torch._native.extension import is_watched, only_calls_forward

from . import copies, guards, norms, patterns, reasons, recomputation
from .deferral import Pass, followed


def _finish(pass_: Pass, module: nn.Module, result: object) -> object:
    if pass_.pending is not None and result is pass_.pending:
        pass_.decline(reasons.RETURNED if only_calls_forward(module) else reasons.HOOKED)
    result = pass_.real(result)
    if recomputation.has_outputs() and autograd.SKIPS.works:
        recomputation.look_behind(autograd.flatten(result)[0])
    return result


def _forward_in_a_pass(module: nn.Module) -> Callable[..., object]:
    pass_ = Pass()
    return partial(pass_.run, partial(_finish, pass_, module), module.forward)


def _must_run_as_it_is() -> bool:
    return is_watched() or guards.is_debugged()


def _prepare(module: nn.Module, seen: dict[int, bool]) -> bool:
    """Returns whether it holds a layer that may be fused."""
    key, link, kind = id(module), link_of(module), type(module)
    if key in seen:
        return seen[key]
    seen[key] = False
    if link:
        link.fusion.is_prepared = True
    seen[key] = any([link and link.fuses, *(_prepare(child, seen) for child in module.children())])
    if not seen[key] or _entry is None:
        followed.pop(key, None)
        return False
    if key not in followed:
        followed[key] = True
        weakref.finalize(module, followed.pop, key, None)
    if guards.may_follow(kind.forward):
        _entry.add_to(kind)
    return True


def prepare(model: nn.Module) -> None:
    _compat.warn_of_what_is_off()
    norms.register(subclasses.wrappers)
    _prepare(model, {})


def why_not_deferred(layer: Layer, x: object) -> str:
    if _entry is None:
        return "this release of PyTorch has changed what fusion needs; upgrade syncbn_torch"
    obstacle = norms.find_obstacle(layer, x, subclasses.catcher_of(layer))
    return obstacle or (reasons.NOT_REACHED if only_calls_forward(layer) else reasons.HOOKED)


def explain(reason: str, holders: list[nn.Module]) -> str:
    if reason not in (reasons.NOT_REACHED, reasons.RETURNED):
        return reason
    found = (copies.why_not_followed(type(holder).forward) for holder in holders)
    return next(filter(None, found), reason)


_entry = (
    calls.Entry(followed, _forward_in_a_pass, _must_run_as_it_is) if calls.FUSION.works else None
)
patterns.register()
