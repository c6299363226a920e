"""Conversion. A layer stays the same object of the same class, so its parameters, hooks, mode and
place in the model are all kept."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from _syncbn_environment import check_variables
from syncbn_torch._compat import compiler, dispatcher
from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._errors import SyncBNError
from syncbn_torch._groups import support
from syncbn_torch._groups.scope import ALONE, Scope
from syncbn_torch._links import models
from syncbn_torch._links.link import Layer, Link, give_paths, layers_in, link_of
from syncbn_torch._uneven import skips

from . import fusing, linking
from .classes import BatchNorm, SyncBatchNorm, WithOptions

M = TypeVar("M", bound=nn.Module)

# What each of the package's own synchronized classes reverts to.
PLAIN_CLASSES: dict[type, type] = {SyncBatchNorm: BatchNorm}


def _change_class(layer: nn.Module, kind: type) -> None:
    """Only for apex's options. Parametrizing puts a class on top, which has to stay there."""
    linking.patch_base_of(kind)
    if parametrize.is_parametrized(layer):
        members = {
            k: v for k, v in vars(type(layer)).items() if not k.startswith(("_abc", "__abstract"))
        }
        kind = type(f"Parametrized{kind.__name__}", (kind,), members)
    layer.__class__ = kind


def _find_unreachable(module: nn.Module, channel_last: bool) -> str | None:
    if "aten::batch_norm" in str(getattr(module, "inlined_graph", "")):
        return "is scripted or traced"
    if isinstance(module, torch.fx.GraphModule):
        calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
        if any("batch_norm" in getattr(call, "__name__", "") for call in calls):
            return "is a graph that calls batch_norm itself"
    if isinstance(module, BatchNormBase):
        if "forward" in module.__dict__ and not isinstance(module, SyncBatchNorm):
            return "has had its forward replaced"
        if linking.has_own_forward(type(module)):
            dispatcher.OWN_FORWARDS.require()
            if channel_last and not isinstance(module, WithOptions):
                return "has a forward of its own, which knows nothing of channel_last"
    return None


def convert_layer(layer: nn.Module, scope: Scope | None) -> Link:
    """With None, a layer that has a group keeps it."""
    had = link_of(layer)
    if had is None and compiler.TAKES_LAYERS_WHOLE:
        compiler.forget_graphs()
    if scope is None:
        scope = (
            had.scope
            if had and not had.scope.is_alone
            else Scope.of(layer.__dict__.get("process_group"))
        )
    if parametrize.type_before_parametrizations(layer) is BatchNorm:
        _change_class(layer, SyncBatchNorm)
    return linking.attach(layer, scope, is_converted=True)


def revert_layer(layer: Layer) -> None:
    kind = parametrize.type_before_parametrizations(layer)
    has_options = layer._syncbn_channel_last or layer._syncbn_activation
    plain = PLAIN_CLASSES.get(kind, kind)
    if has_options and not issubclass(plain, WithOptions):
        plain = BatchNorm
    if plain is not kind:
        _change_class(layer, plain)
    if issubclass(plain, WithOptions):
        fusing.allow(linking.attach(layer, ALONE, is_converted=True), fusing.OFF)
    else:
        linking.detach(layer)
        linking.attach_if_installed(layer)


def refuse_unreachable(module: nn.Module, *, channel_last: bool, advice: str) -> None:
    for path, part in module.named_modules():
        problem = _find_unreachable(part, channel_last)
        if problem:
            name = f'"{path}"' if path else "the model"
            message = f"{name} ({type(part).__name__}) {problem}; {advice}"
            raise SyncBNError(message)


def convert(
    module: M,
    process_group: object,
    channel_last: bool,
    fuse: bool | None = None,
    recompute: bool | None = None,
) -> M:
    support.require_build()
    check_variables()
    scope = None if process_group is None else Scope.of(process_group)
    choice = fusing.choose(fuse, recompute)
    refuse_unreachable(module, channel_last=channel_last, advice="convert before that is done")
    for part in module.modules():
        models.record(part)
        if isinstance(part, BatchNormBase):
            link = convert_layer(part, scope)
            part.__dict__["_syncbn_channel_last"] |= channel_last
            if choice != fusing.UNCHANGED:
                fusing.allow(link, choice)
    give_paths(module)
    fusing.prepare(module)
    return module


def convert_sync_batchnorm(
    module: M,
    process_group: Any = None,
    *,
    fuse: bool | None = None,
    recompute: bool | None = None,
    allow_skips: bool | None = None,
) -> M:
    """Makes every batch-norm layer in `module` synchronized, in place, and returns `module`.

    `process_group` is a ProcessGroup, "node" for the ranks of each node, or None. With None, a
    layer that has a group keeps it, and the others span all ranks. torch.distributed need not be
    initialized yet.

    With `fuse=True`, each layer also does the addition and the activation that follow it, where
    that computes the same. None leaves that as it was, unless `SYNCBN_FUSE=1` is set.

    `recompute=True`, or `SYNCBN_RECOMPUTE=1`, implies fusion. A layer's output is then not kept for
    the backward pass, but made again from the layer's input.

    With `allow_skips=True`, ranks may run different layers in one call of `module`. A rank counts
    as an empty batch in those that it skips. None leaves that as it was.
    """
    fusing.check_option("allow_skips", allow_skips)
    convert(module, process_group, channel_last=False, fuse=fuse, recompute=recompute)
    if allow_skips is not None:
        (skips.allow if allow_skips else skips.forbid)(module)
    return module


# As on PyTorch's class.
SyncBatchNorm.convert_sync_batchnorm = staticmethod(convert_sync_batchnorm)  # type: ignore[method-assign,assignment]


def revert_sync_batchnorm(module: M) -> M:
    """Makes every converted layer plain batch norm again, in place, and returns `module`."""
    for _, layer in layers_in(module):
        if layer._syncbn.is_converted:
            revert_layer(layer)
    skips.forbid(module)
    fusing.prepare(module)
    return module
