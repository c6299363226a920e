"""Gives a layer its link, and takes it away. Conversion, construction, loading and install() all
come here, and the layer keeps its class.

The first link patches the layer's base class, nn.SyncBatchNorm or else that of all batch norms.
The patches leave layers without a link as they were.
"""

from __future__ import annotations

import copy
import functools
import weakref
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from syncbn_torch import _pickles
from syncbn_torch._compat import compiler, distributed, modules
from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._groups import support, watchdog
from syncbn_torch._groups.scope import Scope
from syncbn_torch._links import models
from syncbn_torch._links.link import LINK, Layer, Link, give_paths, link_of
from syncbn_torch._uneven import blocks, buckets

from . import formats, fusing, subclasses, unused
from .forward import OfBatchNorm, OfSyncBatchNorm

_OPTIONS = {"_syncbn_channel_last": False, "_syncbn_activation": "", "_syncbn_slope": 0.0}

linked: weakref.WeakSet[Layer] = weakref.WeakSet()
# So that a layer which is reverted and converted again keeps its name.
_former_links: weakref.WeakKeyDictionary[nn.Module, Link] = weakref.WeakKeyDictionary()
# Of each class that is patched: the names of the patches, and its own forward.
_patched: dict[type, tuple[list[str], object]] = {}


@dataclass
class _Installation:
    """Whether new layers get a link: PyTorch's SyncBatchNorm, and those that are wrapped."""

    links: bool = False
    wraps: bool = False
    fusion: fusing.Choice = fusing.OFF


installation = _Installation()


def has_own_forward(kind: type[nn.Module]) -> bool:
    """So has a class whose patched forward somebody has replaced again."""
    unpatched = (base.forward for base in (BatchNormBase, nn.SyncBatchNorm) if base not in _patched)
    return kind.forward not in (OfBatchNorm.forward, OfSyncBatchNorm.forward, *unpatched)


def attach(layer: Any, scope: Scope, *, is_converted: bool, is_wrapped: bool = False) -> Link:
    own = layer.__dict__
    if not scope.is_alone:
        unused.stop()
        # A layer that is being loaded has its link already, and may be meant only for eval.
        if link_of(layer) is None:
            support.require_build()
    link = link_of(layer) or _former_links.pop(layer, None) or Link(scope)
    link.move_to(scope)
    link.is_converted, link.is_wrapped, link.layer = is_converted, is_wrapped, weakref.ref(layer)
    _prepare_class(link, type_before_parametrizations(layer))
    own.update({LINK: link, **{name: own.get(name, unset) for name, unset in _OPTIONS.items()}})
    if is_converted:
        own.pop("process_group", None)
    link.place_token(layer)
    compiler.trace_into(layer)
    linked.add(layer)
    return link


def _without_link(state: dict[str, object]) -> dict[str, object]:
    return {
        name: value for name, value in state.items() if name not in (LINK, *_OPTIONS, "__module__")
    }


def detach(layer: Layer) -> None:
    link = _former_links[layer] = layer._syncbn
    fusing.allow(link, fusing.OFF)
    linked.discard(layer)
    for name in layer.__dict__.keys() - _without_link(layer.__dict__).keys():
        del layer.__dict__[name]
    if link.is_converted and isinstance(layer, nn.SyncBatchNorm):
        layer.__dict__["process_group"] = None if link.scope.by_node else link.scope.process_group


def attach_if_installed(layer: nn.Module) -> None:
    if installation.links and isinstance(layer, nn.SyncBatchNorm) and support.may_install():
        scope = Scope.of(layer.__dict__.get("process_group") or None)
        fusing.allow(attach(layer, scope, is_converted=False), installation.fusion)


def _load_link(
    scope: Scope, path: str, kind: type[nn.Module], is_converted: bool, *fusion: bool
) -> Link:
    """This runs before the layer gets its state, so the patches are there to see that."""
    link = Link(scope, path)
    link.is_converted = is_converted
    fusing.allow(link, fusing.Choice(*fusion))
    _prepare_class(link, kind)
    return link


_pickles.BUILDERS["link"] = _load_link


def _prepare_class(link: Link, kind: type[nn.Module]) -> None:
    patch_base_of(kind)
    watches = link.is_converted or link.is_wrapped
    # A lazy layer changes its class in its first call.
    kinds = (kind, getattr(kind, "cls_to_become", None) or kind) if watches else ()
    overriding = [each for each in kinds if has_own_forward(each)]
    for each in overriding:
        subclasses.wrap_forward(each)
    link.kind, link.has_own_forward = kind, bool(overriding)


class _ProcessGroup:
    """A converted layer has it in its link, and any other in its dictionary."""

    def __get__(self, layer: nn.Module | None, _kind: object = None) -> object:
        link = None if layer is None else link_of(layer)
        if link and link.is_converted:
            return link.scope.process_group
        if layer is None or "process_group" not in layer.__dict__:
            raise AttributeError
        return layer.__dict__["process_group"]

    def __set__(self, layer: nn.Module, process_group: object) -> None:
        link = link_of(layer)
        if link and link.is_converted:
            link.move_to(Scope.of(process_group))
        else:
            layer.__dict__["process_group"] = process_group
            attach_if_installed(layer)

    def __delete__(self, layer: nn.Module) -> None:
        layer.__dict__.pop("process_group", None)


def _copy_plain_forward() -> object:
    """TorchScript needs a method to have the name under which it is called."""
    plain: Any = _patched[BatchNormBase][1] if BatchNormBase in _patched else BatchNormBase.forward
    name = "_syncbn_plain_forward"
    return FunctionType(
        plain.__code__, plain.__globals__, name, plain.__defaults__, plain.__closure__
    )


def _make_members(base: Any) -> dict[str, object]:
    def state_dict(self: nn.Module, *args: object, **kwargs: object) -> object:
        if link_of(self):
            watchdog.check_before_saving()
        return super(base, self).state_dict(*args, **kwargs)

    def get_state(self: nn.Module) -> dict[str, object]:
        state: dict[str, object] = super(base, self).__getstate__()
        link = link_of(self)
        if link:
            watchdog.check_before_saving()
            state = state if link.is_converted else _without_link(state)
        return {name: value for name, value in state.items() if name != "__module__"}

    def set_state(self: nn.Module, state: dict[str, object]) -> None:
        super(base, self).__setstate__(formats.upgrade(self, state))
        link = link_of(self)
        if link is None:
            return attach_if_installed(self)
        if link.layer and link.layer() is not self:
            self.__dict__[LINK] = copy.copy(link)
        attach(self, link.scope, is_converted=link.is_converted)
        return None

    def after_moving(layer: nn.Module) -> None:
        link = link_of(layer)
        if link:
            link.place_token(layer)

    is_sync = base is nn.SyncBatchNorm
    return {
        LINK: None,
        "process_group": _ProcessGroup(),
        "state_dict": state_dict,
        "__getstate__": get_state,
        "__setstate__": set_state,
        "_syncbn_plain_forward": _copy_plain_forward(),
        **{name: each for name, each in vars(OfBatchNorm).items() if name.startswith("_syncbn")},
        **({"_syncbn_sync_forward": base.forward} if is_sync else {}),
        **modules.members_for(base, after_moving),
        "forward": OfSyncBatchNorm.forward if is_sync else OfBatchNorm.forward,
    }


def pytorchs_sync_forward() -> Any:
    return _patched.get(nn.SyncBatchNorm, ([], nn.SyncBatchNorm.forward))[1]


def patch_base_of(kind: type[nn.Module]) -> None:
    base = nn.SyncBatchNorm if issubclass(kind, nn.SyncBatchNorm) else BatchNormBase
    if base not in _patched:
        members = _make_members(base)
        _patched[base] = list(members), base.forward
        for name, member in members.items():
            setattr(base, name, member)
        _patch_the_rest()
        compiler.forget_graphs()


def unpatch_sync_batch_norm() -> None:
    if nn.SyncBatchNorm in _patched and not any(
        isinstance(each, nn.SyncBatchNorm) for each in linked
    ):
        names, plain_forward = _patched.pop(nn.SyncBatchNorm)
        for name in names:
            delattr(nn.SyncBatchNorm, name)
        nn.SyncBatchNorm.forward = plain_forward  # type: ignore[method-assign,assignment]


def _unlinked_parts(model: nn.Module) -> list[nn.Module]:
    # All ranks wrap the same model.
    give_paths(model)
    return [part for part in model.modules() if not link_of(part)]


@functools.lru_cache(maxsize=None)
def _patch_the_rest() -> None:
    plain_set_state, is_leaf = nn.Module.__setstate__, torch.fx.Tracer.is_leaf_module

    @functools.wraps(plain_set_state)
    def set_state(self: nn.Module, state: dict[str, object]) -> None:
        plain_set_state(self, state)  # type: ignore[no-untyped-call]
        models.record(self)

    @functools.wraps(is_leaf)
    def is_leaf_module(self: torch.fx.Tracer, m: nn.Module, module_qualified_name: str) -> bool:
        return link_of(m) is not None or is_leaf(self, m, module_qualified_name)

    nn.Module.__setstate__ = set_state  # type: ignore[method-assign]
    torch.fx.Tracer.is_leaf_module = is_leaf_module  # type: ignore[method-assign]
    distributed.exempt_from_ddps_check(_unlinked_parts)
    modules.mark_all_replicas()
    blocks.follow_checkpoints()
    buckets.keep_in_order()
