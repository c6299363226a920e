"""The only place that imports _fusion, which it does once a layer is to be fused."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, NamedTuple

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


class Choice(NamedTuple):
    """None leaves a setting as it is."""

    fuse: bool | None = None
    recompute: bool | None = None

    def over(self, earlier: Choice) -> Choice:
        fuse, recompute = (old if new is None else new for new, old in zip(self, earlier))
        return Choice(fuse, fuse and recompute)


OFF, UNCHANGED = Choice(False, False), Choice()


def _read(variable: str) -> bool | None:
    is_set = os.environ.get(variable, "").strip()
    return _syncbn_autoinstall.read_switch(variable) if is_set else None


def check_option(name: str, value: object) -> None:
    if not (value is None or isinstance(value, bool)):
        message = f"{name} is {value!r}; it must be True, False or None"
        raise TypeError(message)


def choose(fuse: bool | None, recompute: bool | None) -> Choice:
    check_option("fuse", fuse)
    check_option("recompute", recompute)
    if recompute and fuse is False:
        message = "recompute=True needs fusion, and so contradicts fuse=False; leave that out"
        raise ValueError(message)
    recompute = _read("SYNCBN_RECOMPUTE") or None if recompute is None else recompute
    return Choice(recompute or _read("SYNCBN_FUSE") or None if fuse is None else fuse, recompute)


def allow(link: Link, choice: Choice) -> None:
    """A variable of 0 is for those who cannot edit the script, and so overrides it."""
    fuse, recompute = choice.over(Choice(link.fuses, link.recomputes))
    link.fuses, link.fusion = bool(fuse) and _read("SYNCBN_FUSE") is not False, Outcome()
    link.recomputes = bool(link.fuses and recompute) and _read("SYNCBN_RECOMPUTE") is not False


def prepare(model: nn.Module) -> None:
    """After its layers have been allowed to fuse, or forbidden."""
    if "syncbn_torch._fusion" in sys.modules or any(
        each._syncbn.fuses for _, each in layers_in(model)
    ):
        _entry().prepare(model)


def note_call(
    layer: Layer, x: Tensor, residual: Tensor | None, activation: Activation, y: Tensor
) -> None:
    """The model of an installed, copied or loaded layer is prepared in its first step."""
    outcome = layer._syncbn.fusion
    if not outcome.is_prepared:
        for model in find_models(layer):
            for _, each in layers_in(model):
                each._syncbn.fusion.expected = FIRST_STEP
            prepare(model)
    outcome.adds, outcome.activation = residual is not None, activation.code
    outcome.reason, outcome.expected = outcome.expected or _entry().why_not_deferred(layer, x), ""
    if layer._syncbn.recomputes:
        _entry().recomputation.note_output(layer._syncbn, residual, y)


def explain(layer: Layer, holders: list[nn.Module]) -> str:
    """Why its last call was not fused. `holders` are the modules above it, from the nearest."""
    return _entry().explain(layer._syncbn.fusion.reason, holders)  # type: ignore[no-any-return]
