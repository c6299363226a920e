"""Turns fusion on and off. Each module above a fused layer runs its forward in a Pass."""

from __future__ import annotations

import weakref

from torch import nn

from syncbn_torch import _compat
from syncbn_torch._compat import calls
from syncbn_torch._layers import subclasses
from syncbn_torch._links.link import link_of
from syncbn_torch._native.extension import is_watched

from . import guards, norms, patterns
from .deferral import Pass, followed


def _forward_in_a_pass(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    pass_ = Pass()
    try:
        return pass_.real(pass_.follow(module.forward, args, kwargs))
    except Exception:
        pass_.flush()
        raise


def _prepare(module: nn.Module, seen: dict[int, bool]) -> bool:
    """Returns whether it holds a layer that may be fused."""
    key, link, kind = id(module), link_of(module), type(module)
    if key in seen:
        return seen[key]
    seen[key] = False
    if link:
        link.is_prepared_to_fuse = True
    seen[key] = any([link and link.fuses, *(_prepare(child, seen) for child in module.children())])
    if not seen[key] or _entry is None:
        followed.discard(key)
        return False
    if key not in followed:
        followed.add(key)
        weakref.finalize(module, followed.discard, key)
    if guards.may_follow(kind.forward):
        _entry.add_to(kind)
    return True


def prepare(model: nn.Module) -> None:
    _compat.warn_of_what_is_off()
    norms.register(subclasses.wrappers)
    _prepare(model, {})


_entry = calls.Entry(followed, _forward_in_a_pass, is_watched) if calls.FUSION.works else None
patterns.register()
