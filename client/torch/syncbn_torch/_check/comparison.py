"""Runs each call of a layer as usual, and compares its results with the reference's."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from syncbn_torch._ops import checkpoint, operators, synchronized
from syncbn_torch._ops.activations import NAMES
from syncbn_torch._ops.call import Call

from .reference import Inputs, Reference

_GRADIENTS = "input gradient", "weight gradient", "bias gradient", "residual gradient"


@dataclass
class Findings:
    """Of one layer on one rank, over all its calls."""

    # For each result: its largest error as a share of its scale, and what rounding allows.
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    distance: float = 0
    fingerprint: str = ""  # of its first input, unless that was empty


def _largest(values: Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0, 0).max()) if values.numel() else 0


def _compare(findings: Findings, what: str, wanted: Tensor, terms: float, found: Tensor) -> None:
    """`terms` is the size of what may have cancelled. An overflow is the loss scaler's business."""
    kind, found = torch.finfo(found.dtype), found.detach().reshape(wanted.shape)
    gaps = torch.where(wanted.abs() < kind.max, found - wanted, 0)
    scale = max(_largest(wanted), terms, kind.tiny)
    error = _largest(gaps) / scale if gaps.isfinite().all() else math.inf
    # Beside fp64 parameters, other tensors still have fp32's arithmetic.
    tolerance = kind.eps + (1e-9 if wanted.dtype is torch.float64 else 2e-5)
    earlier, its_tolerance = findings.errors.get(what, (0, 1))
    if error / tolerance >= earlier / its_tolerance:
        findings.errors[what] = error, tolerance


def _fingerprint(x: Tensor) -> str:
    values = x.flatten().double()
    places = torch.arange(len(values), dtype=values.dtype, device=x.device).sin()
    return f"{tuple(x.shape)} {float(values.sum())} {float(values @ places)}"


def _copy(tensor: Tensor) -> Tensor:
    return operators.as_plain(tensor).detach().clone()  # type: ignore[no-any-return]


def _make_reference(call: Call, group: Any) -> Reference:
    """It has its own copies, since the model may change a tensor after the call."""
    x = _copy(call.x)
    shape = (1, -1) + (1,) * (x.dim() - 2)
    weight, bias = (
        (x.new_full(x.shape[1:2], unset) if each is None else _copy(each)).reshape(shape)
        for each, unset in ((call.weight, 1), (call.bias, 0))
    )
    residual = None if call.residual is None else _copy(call.residual)
    valid = (
        torch.ones_like(x[:, :1], dtype=torch.bool)
        if call.mask is None
        else _copy(call.mask)[:, None]
    )
    code, slope = call.activation
    return Reference(
        Inputs(x, weight, bias, residual), valid, float(call.eps), NAMES[code], slope, group
    )


@contextlib.contextmanager
def _apart_from_the_step(x: Tensor) -> Iterator[None]:
    with checkpoint.outside_of_checkpoints(), torch.autocast(x.device.type, enabled=False):
        yield


class _Gradients:
    """Of one call. The hook of y comes before those of the inputs."""

    def __init__(
        self, findings: Findings, reference: Reference, is_undecided: Tensor, gain: float
    ) -> None:
        self._findings = findings
        self._wanted: dict[int, tuple[Tensor, float]] = {}
        self._reference, self._is_undecided, self._gain = reference, is_undecided, gain

    def before(self, given: Tensor | None) -> Tensor | None:
        """A rank that has skipped the layer has no gradient, but takes part."""
        grad_y = torch.zeros_like(self._reference.inputs.x) if given is None else given
        grad_y = grad_y.masked_fill(self._is_undecided & self._reference.valid, 0)
        with _apart_from_the_step(grad_y):
            terms = torch.where(self._reference.valid, _copy(grad_y), 0)
            grads = self._reference.backward(terms)
            norm = _largest(terms.double().square().sum([0, *range(2, terms.dim())]).sqrt())
        scales = self._gain * _largest(terms), norm, norm, _largest(terms)
        self._wanted = dict(enumerate(zip(grads, scales)))
        return None if given is None else grad_y

    def after(self, place: int, grad: Tensor | None) -> None:
        wanted = self._wanted.pop(place, None)
        if wanted and grad is not None:
            _compare(self._findings, _GRADIENTS[place], *wanted, operators.as_plain(grad))


def run_and_compare(findings: Findings, group: Any, call: Call) -> Tensor:
    """The library's exchange comes first, so that it is what reports ranks that disagree."""
    tensors: Any = call.x, call.weight, call.bias, call.residual
    # Their gradients are those of this call alone.
    x, weight, bias, residual = views = [
        None if each is None else each.view_as(each) for each in tensors
    ]
    y = synchronized.run_unobserved(replace(call, x=x, weight=weight, bias=bias, residual=residual))  # type: ignore[arg-type]
    with _apart_from_the_step(y), torch.no_grad():
        reference = _make_reference(call, group)
        results = reference.forward()
        _compare(findings, "output", results.y, _largest(reference.inputs.weight), _copy(y))
        if reference.valid.any():
            distance = float(results.change.nan_to_num(0, 0, 0).mean().sqrt())
            findings.distance = max(findings.distance, distance)
            findings.fingerprint = findings.fingerprint or _fingerprint(reference.inputs.x)
    if y.requires_grad:
        gradients = _Gradients(findings, reference, results.is_undecided, _largest(results.gain))
        y.register_hook(gradients.before)
        for place, view in enumerate(views):
            if view is not None and view.requires_grad:
                view.register_hook(partial(gradients.after, place))
    return y
