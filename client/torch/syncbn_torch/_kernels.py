"""The library's calls, on tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor, empty_like

from . import _library, _watchdog
from ._arguments import (
    Batch,
    Running,
    address_of,
    batch_of,
    check_pair,
    describe,
    identity_of,
    make_layer,
    place_strides,
)
from ._group import Group
from ._library import BACKWARD_ARGS, DTYPES, FORWARD_ARGS, LAYER, BadInput, library
from ._session import Link, fit_name


def _call_on_gpu(group: Group, function: Any, layer: bytes, batch: Batch, arguments: bytes) -> None:
    if group not in _watchdog.groups:
        _watchdog.watch(group)
    before = torch._C._cuda_exchangeDevice(batch.gpu)
    try:
        group.call(function, layer, batch.packed, arguments)
    finally:
        # Selecting a device would make a context there, and a new thread reports device 0.
        if before != batch.gpu:
            torch._C._cuda_maybeExchangeDevice(before)


def forward(
    link: Link,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: Running,
    settings: tuple[bool, float, float],
    wants_backward: bool,
) -> tuple[Tensor, Tensor]:
    """Returns y, and the means and invstds. Updates `running` in place. `settings` are relu, eps
    and momentum. The link is connected."""
    mean, variance, batches = running
    try:
        batch = batch_of(x)
        key = (
            batch.channels,
            batch.gpu,
            settings,
            identity_of(weight),
            identity_of(bias),
            identity_of(mean),
            identity_of(variance),
            identity_of(batches),
        )
        layer = link.layer
        if layer is None or layer.key != key:
            layer = make_layer(key, link.name_address, x, (weight, bias), running, settings)
            link.layer = layer
        z = z_strides = 0
        if residual is not None:
            if describe(residual) != describe(x):
                message = f"z is {describe(residual)}, but the input is {describe(x)}"
                raise BadInput(message)
            placed = place_strides(residual)
            z, z_strides = residual.data_ptr(), placed.address
        y, saved = empty_like(x), x.new_empty(2, batch.channels, dtype=torch.float64)
    except RuntimeError as error:
        raise refusal(link, error) from None
    arguments = FORWARD_ARGS.pack(
        x.data_ptr(), batch.of_input.address, z, z_strides, y.data_ptr(), batch.of_outputs.address,
        saved.data_ptr(), wants_backward,
    )  # fmt: skip
    if batch.gpu < 0:
        link.group.call(library.syncbn_forward, layer.packed, batch.packed, arguments)
    else:
        _call_on_gpu(link.group, library.syncbn_forward, layer.packed, batch, arguments)
    return y, saved


def refusal(link: Link, error: Exception) -> Exception:
    """Makes the other ranks fail at once too, and returns what to raise here."""
    group = link.connect()
    if isinstance(error, ValueError):
        error = BadInput(f'layer "{link.name.decode(errors="replace")}": {error}')
    group.reject(error)
    return error


def backward(
    link: Link,
    grad_y: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    saved: Tensor,
    parameter_dtype: torch.dtype,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Returns those that are wanted of the gradients of x, weight, bias and the residual. `gate` is
    y, if there was a ReLU. The link is connected."""
    batch = batch_of(x)
    _, channels, gpu, of_input, of_outputs = batch
    grad_x = empty_like(x) if wanted[0] else None
    grad_weight = empty_like(weight) if wanted[1] and weight is not None else None
    grad_bias = None
    if wanted[2]:
        grad_bias = (
            x.new_empty(channels, dtype=parameter_dtype) if weight is None else empty_like(weight)
        )
    grad_z = empty_like(x) if wanted[3] else None
    # The kernels are fastest on one layout, and may work in place.
    if grad_y.stride() != of_outputs.values:
        grad_y = (empty_like(x) if grad_x is None else grad_x).copy_(grad_y)
    if gate is not None and gate.stride() != of_outputs.values:
        gate = empty_like(x).copy_(gate)

    strides = of_outputs.address
    arguments = BACKWARD_ARGS.pack(
        x.data_ptr(), of_input.address,
        0 if gate is None else gate.data_ptr(), strides,
        grad_y.data_ptr(), strides,
        saved.data_ptr(),
        0 if grad_x is None else grad_x.data_ptr(), strides,
        0 if grad_z is None else grad_z.data_ptr(), strides,
        0 if grad_weight is None else grad_weight.data_ptr(),
        0 if grad_bias is None else grad_bias.data_ptr(),
    )  # fmt: skip
    layer = LAYER.pack(
        link.name_address, channels, True, gate is not None, 0, 0,
        DTYPES[parameter_dtype], 0 if weight is None else weight.data_ptr(), 0, 0, 0, 0, 0,
    )  # fmt: skip
    if gpu < 0:
        link.group.call(library.syncbn_backward, layer, batch.packed, arguments)
    else:
        _call_on_gpu(link.group, library.syncbn_backward, layer, batch, arguments)
    return grad_x, grad_weight, grad_bias, grad_z


def backward_is_wanted(link: Link) -> bool:
    wanted = ctypes.c_bool()
    link.connect().call(library.syncbn_backward_is_wanted, wanted)
    return wanted.value


def add_up(link: Link, purpose: str, values: Tensor) -> Tensor:
    """The sum of a float64 vector over the ranks, by way of the host."""
    group = link.connect()
    name = fit_name(f"{link.name.decode(errors='replace')} ({purpose})")
    total = values.detach().to("cpu", copy=True).contiguous()
    for part in total.split(_library.MAX_CHANNELS):
        sums = _library.SUMS.pack(part.numel(), 0, part.data_ptr(), 0)
        totals = ctypes.create_string_buffer(_library.TOTALS.pack(0, part.data_ptr(), 0))
        group.call(library.syncbn_sum, name, sums, totals)
    return total.to(values.device)


def sit_out(group: Group, statistics: dict[str, Running]) -> None:
    """`statistics` are contiguous tensors on the host."""
    names = [ctypes.create_string_buffer(fit_name(name)) for name in statistics]
    layers = b""
    for name, (mean, variance, batches) in zip(names, statistics.values()):
        assert mean is not None
        arrays = check_pair("the running statistics", mean, variance, mean.numel(), mean.device)
        address, counter = ctypes.addressof(name), address_of(batches)
        layers += LAYER.pack(address, mean.numel(), True, False, 0, 0, 0, 0, 0, *arrays, counter)
    group.call(library.syncbn_sit_out, layers, len(names), 0)
