"""The only place that imports _fusion, which it does once a layer is to be fused."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from torch import Tensor, nn

import _syncbn_autoinstall
from syncbn_torch._links.link import Layer, Link, layers_in
from syncbn_torch._links.models import find_models
from syncbn_torch._links.outcome import FIRST_STEP, Outcome
from syncbn_torch._ops.activations import Activation


@functools.lru_cache(maxsize=None)
def _entry() -> Any:
    from syncbn_torch._fusion import entry

    return entry


def _read_variable() -> bool | None:
    is_set = os.environ.get("SYNCBN_FUSE", "").strip()
    return _syncbn_autoinstall.read_switch("SYNCBN_FUSE") if is_set else None


def choose(fuse: bool | None) -> bool | None:
    """None leaves the layers as they are."""
    if not (fuse is None or isinstance(fuse, bool)):
        message = f"fuse is {fuse!r}; it must be True, False or None"
        raise TypeError(message)
    return _read_variable() or None if fuse is None else fuse


def allow(link: Link, *, fuse: bool) -> None:
    """SYNCBN_FUSE=0 is for those who cannot edit the script, and so overrides it."""
    link.fuses, link.fusion = fuse and _read_variable() is not False, Outcome()


def prepare(model: nn.Module) -> None:
    """After its layers have been allowed to fuse, or forbidden."""
    if "syncbn_torch._fusion" in sys.modules or any(
        each._syncbn.fuses for _, each in layers_in(model)
    ):
        _entry().prepare(model)


def note_call(layer: Layer, x: Tensor, residual: Tensor | None, activation: Activation) -> None:
    """The model of an installed, copied or loaded layer is prepared in its first step."""
    outcome = layer._syncbn.fusion
    if not outcome.is_prepared:
        for model in find_models(layer):
            for _, each in layers_in(model):
                each._syncbn.fusion.expected = FIRST_STEP
            prepare(model)
    outcome.adds, outcome.activation = residual is not None, activation.code
    outcome.reason, outcome.expected = outcome.expected or _entry().why_not_deferred(layer, x), ""


def explain(layer: Layer, holders: list[nn.Module]) -> str:
    """Why its last call was not fused. `holders` are the modules above it, from the nearest."""
    return _entry().explain(layer._syncbn.fusion.reason, holders)  # type: ignore[no-any-return]
