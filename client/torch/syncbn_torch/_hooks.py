"""Where PyTorch and other frameworks handle a model that has our layers."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ._convert import convert_layer, revert_layer
from ._layers import Synchronized, Unsynchronized
from ._link import link_of, name_layers
from ._scope import Scope


def _is_made_from(new: Any, old: Any) -> bool:
    """Converters hand the old layer's tensors to the new."""
    own = [{**layer._parameters, **layer._buffers} for layer in (new, old)]
    shared = [tensor is own[1].get(name) for name, tensor in own[0].items() if tensor is not None]
    return new.num_features == old.num_features and (any(shared) or not shared)


def _keep_our_layer(parent: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    """Another converter may run after ours, and put a layer of its own in the place of each."""
    if not isinstance(new, _BatchNorm):
        return None
    link, old = link_of(new), parent.__dict__.get("_modules", {}).get(name)
    if link:
        link.place_token(new)
    if (
        not isinstance(old, Unsynchronized)
        or isinstance(new, Unsynchronized)
        or not _is_made_from(new, old)
    ):
        return None
    has_options = old._syncbn_relu or old._syncbn_channel_last
    if isinstance(new, nn.SyncBatchNorm) and (has_options or isinstance(old, Synchronized)):
        had = link_of(old)
        scope = had.scope if had and new.process_group is None else Scope(new.process_group)
        convert_layer(old, scope, had.path if had else "")
        return old
    # One that reverts would lose the options.
    if has_options:
        revert_layer(old)
        return old
    return None


def _admit_our_layers(check: Any) -> Any:
    """DistributedDataParallel refuses any nn.SyncBatchNorm on the CPU."""

    @functools.wraps(check)
    def check_the_others(self: Any, model: nn.Module) -> None:
        name_layers(model)
        others = [layer for layer in model.modules() if not link_of(layer)]
        check(self, types.SimpleNamespace(modules=lambda: others))

    return check_the_others


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_keep_our_layer)  # type: ignore[arg-type]
    check = getattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", None)
    if check:
        DistributedDataParallel._passing_sync_batchnorm_handle = _admit_our_layers(check)  # type: ignore[method-assign]
