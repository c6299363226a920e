"""A hook on the registration of every module. It records the parent, and keeps a converted layer in
its place if another converter runs after ours."""

from __future__ import annotations

from typing import cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from _syncbn_environment import warn_once
from syncbn_torch._compat.modules import BatchNormBase, child_of, find_hooks
from syncbn_torch._groups.scope import Scope
from syncbn_torch._links import models
from syncbn_torch._links.link import Layer, link_of

from . import linking, timm
from .convert import convert_layer, revert_layer

_TIMMS = timm.HOME, "SyncBatchNormAct"
_SETTINGS = "num_features", "eps", "momentum", "affine", "track_running_stats"
_TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


def _is_an_exact_copy(new: nn.Module, old: nn.Module) -> bool:
    """It has the very tensors and the settings of the old layer, and adds no behaviour."""
    kind = type(new)
    parts = (
        *new.named_children(),
        *new.named_parameters(recurse=False),
        *new.named_buffers(recurse=False),
    )
    return (
        (not linking.has_own_forward(kind) or (kind.__module__, kind.__name__) == _TIMMS)
        and all(getattr(new, name, None) is getattr(old, name, None) for name in _TENSORS)
        and all(getattr(new, name, None) == getattr(old, name, None) for name in _SETTINGS)
        and all(part is getattr(old, name, None) for name, part in parts)
        # timm's converter leaves each copy in training mode.
        and (new.training or not old.training)
        and not find_hooks(new, object)
    )


def _warn_if_forward_is_lost(new: nn.Module, old: nn.Module) -> None:
    """PyTorch's converter does the same without syncbn, but install() makes people run it."""
    if (
        type(new) is nn.SyncBatchNorm
        and isinstance(old, BatchNormBase)
        and linking.has_own_forward(type(old))
        and _is_an_exact_copy(new, old)
    ):
        warn_once(
            f"a converter has replaced {type(old).__name__} with nn.SyncBatchNorm, which drops "
            "what its forward does, such as an activation; to keep that, first call "
            "syncbn_torch.convert_sync_batchnorm(model)"
        )


def on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    if is_dynamo_compiling():
        return None
    # ModuleList.insert calls no hook, so the child is recorded too.
    models.record(parent, new)
    if not isinstance(new, BatchNormBase):
        return None
    link, old = link_of(new), child_of(parent, name)
    if link:
        # A converter has given it other tensors by now.
        link.place_token(new)
    had = None if old is None else link_of(old)
    if old is None or (link and link.is_converted):
        return None
    if not (had and had.is_converted):
        if link:
            _warn_if_forward_is_lost(new, old)
        return None
    has_options = old._syncbn_activation or old._syncbn_channel_last
    synchronizes = isinstance(new, nn.SyncBatchNorm)
    would_lose = has_options or (synchronizes and not had.scope.is_alone)
    if not (would_lose and _is_an_exact_copy(new, old)):
        return None
    if synchronizes:
        convert_layer(old, None if new.process_group is None else Scope.of(new.process_group))
    else:
        revert_layer(cast(Layer, old))
    return old
