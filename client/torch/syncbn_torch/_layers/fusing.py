"""The only place that imports _fusion, which it does once a layer is to be fused."""

from __future__ import annotations

import sys

from torch import Tensor, nn

import _syncbn_autoinstall
from syncbn_torch._links.link import Layer, Link, layers_in
from syncbn_torch._links.models import find_models
from syncbn_torch._ops.activations import Activation


def choose(fuse: bool | None) -> bool | None:
    """None leaves the layers as they are."""
    if fuse is None:
        return _syncbn_autoinstall.read_switch("SYNCBN_FUSE") or None
    if not isinstance(fuse, bool):
        message = f"fuse is {fuse!r}; it must be True, False or None"
        raise TypeError(message)
    return fuse


def allow(link: Link, *, fuse: bool) -> None:
    link.fuses, link.is_prepared_to_fuse, link.fused_with = fuse, False, None


def prepare(model: nn.Module) -> None:
    """After its layers have been allowed to fuse, or forbidden."""
    if "syncbn_torch._fusion" in sys.modules or any(
        each._syncbn.fuses for _, each in layers_in(model)
    ):
        from syncbn_torch._fusion import entry

        entry.prepare(model)


def note_call(layer: Layer, residual: Tensor | None, activation: Activation) -> None:
    """The model of an installed, copied or loaded layer is prepared in its first step."""
    layer._syncbn.fused_with = residual is not None, activation.code
    if not layer._syncbn.is_prepared_to_fuse:
        for model in find_models(layer):
            prepare(model)
