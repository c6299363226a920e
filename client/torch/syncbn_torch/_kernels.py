"""Tensors as the library's arguments. Small batches are bound by this code, so it is flat."""

from __future__ import annotations

import ctypes
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from . import _library, _watchdog
from ._group import Group
from ._library import BACKWARD_ARGS, DTYPES, FORWARD_ARGS, LAYER, MAX_DIMS, BadInput, library
from ._session import Link, fit_name

# running_mean, running_var and num_batches_tracked
Running = Tuple[Optional[Tensor], Optional[Tensor], Optional[Tensor]]

_BATCHES = [_library.batch_struct(dims) for dims in range(MAX_DIMS + 1)]
_strides: dict[tuple[int, ...], tuple[int, Any]] = {}
_MOST_STRIDES = 4096


def _place_strides(strides: tuple[int, ...]) -> tuple[int, Any]:
    """Their address, and what keeps that alive."""
    if len(_strides) > _MOST_STRIDES:
        _strides.clear()
    array = (ctypes.c_int64 * len(strides))(*strides)
    placed = _strides[strides] = ctypes.addressof(array), array
    return placed


def _strides_of(tensor: Tensor) -> tuple[int, Any]:
    strides = tensor.stride()
    return _strides.get(strides) or _place_strides(strides)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _check_pair(
    names: str, first: Tensor | None, second: Tensor | None, channels: int, device: torch.device
) -> tuple[int, int, int]:
    """The library cannot see how long they are. Returns their dtype and addresses."""
    model = second if first is None else first
    if model is None:
        return 0, 0, 0
    dtype = model.dtype
    for tensor in (first, second):
        if tensor is not None and (
            tensor.numel() != channels
            or tensor.device != device
            or tensor.dtype is not dtype
            or dtype not in DTYPES
            or not tensor.is_contiguous()
        ):
            message = (
                f"the input has {channels} channels on {device}, so {names} must be that long, "
                f"there, contiguous and of one floating dtype; one is {_describe(tensor)}"
            )
            raise BadInput(message)
    return (
        DTYPES[dtype],
        0 if first is None else first.data_ptr(),
        0 if second is None else second.data_ptr(),
    )


def _check_input(x: Tensor, residual: Tensor | None, batches: Tensor | None) -> None:
    if x.dtype not in DTYPES or not (x.is_cpu or x.is_cuda) or not 2 <= x.dim() <= MAX_DIMS:
        message = (
            f"the input is {_describe(x)}; it must have 2 to {MAX_DIMS} dimensions and a floating "
            "dtype of 16 bits or more, on the CPU or CUDA"
        )
        raise BadInput(message)
    if residual is not None and _describe(residual) != _describe(x):
        message = f"z is {_describe(residual)}, but the input is {_describe(x)}"
        raise BadInput(message)
    if batches is not None and (
        batches.dtype is not torch.int64 or batches.device != x.device or batches.numel() != 1
    ):
        message = f"num_batches_tracked is {_describe(batches)}; it must be one int64 on {x.device}"
        raise BadInput(message)


def _run(group: Group, function: Any, x: Tensor, layer: bytes, arguments: bytes) -> None:
    shape = x.shape
    dims = len(shape)
    if x.is_cpu:
        threads = torch.get_num_threads()
        batch = _BATCHES[dims].pack(DTYPES[x.dtype], dims, *shape, 0, 0, 0, threads)
        group.call(function, layer, batch, arguments)
        return
    index = x.get_device()
    if group not in _watchdog.devices:
        _watchdog.watch(group, x.device)
    stream = torch._C._cuda_getCurrentRawStream(index)
    batch = _BATCHES[dims].pack(DTYPES[x.dtype], dims, *shape, 0, 1, stream, 0)
    # This also gives a new thread the device's context, which is how the library finds the device.
    before = torch.cuda.current_device()
    torch._C._cuda_setDevice(index)
    try:
        group.call(function, layer, batch, arguments)
    finally:
        if before != index:
            torch._C._cuda_setDevice(before)


def forward(
    link: Link,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: Running,
    momentum: float,
    eps: float,
    relu: bool,
    wants_backward: bool,
) -> tuple[Tensor, Tensor]:
    """Returns y, and the means and invstds. Updates `running` in place."""
    group = link.connect()
    mean, variance, batches = running
    try:
        _check_input(x, residual, batches)
        channels, device = x.shape[1], x.device
        parameters = _check_pair("weight and bias", weight, bias, channels, device)
        statistics = _check_pair("the running statistics", mean, variance, channels, device)
        y = torch.empty_like(x)
        saved = x.new_empty((2, channels), dtype=torch.float64)
    except RuntimeError as error:
        raise refusal(link, error) from None
    counter = 0 if batches is None else batches.data_ptr()
    layer = LAYER.pack(
        link.name_address, channels, True, relu, eps, momentum, *parameters, *statistics, counter
    )
    x_strides, y_strides = _strides_of(x), _strides_of(y)
    z_strides = (0, None) if residual is None else _strides_of(residual)
    z = 0 if residual is None else residual.data_ptr()
    arguments = FORWARD_ARGS.pack(
        *(x.data_ptr(), x_strides[0], z, z_strides[0], y.data_ptr(), y_strides[0]),
        saved.data_ptr(),
        wants_backward,
    )
    _run(group, library.syncbn_forward, x, layer, arguments)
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
    y, if there was a ReLU."""
    group = link.connect()
    channels = x.shape[1]
    grad_x = torch.empty_like(x) if wanted[0] else None
    grad_z = torch.empty_like(x) if wanted[3] else None
    grad_weight = x.new_empty(channels, dtype=parameter_dtype) if wanted[1] else None
    grad_bias = x.new_empty(channels, dtype=parameter_dtype) if wanted[2] else None
    if grad_y.stride() != x.stride():
        # The kernels are fastest on one layout, and may work in place.
        grad_y = (torch.empty_like(x) if grad_x is None else grad_x).copy_(grad_y)

    views = [0] * 10
    kept = []
    for place, tensor in ((0, x), (2, gate), (4, grad_y), (6, grad_x), (8, grad_z)):
        if tensor is not None:
            kept.append(_strides_of(tensor))
            views[place], views[place + 1] = tensor.data_ptr(), kept[-1][0]
    arguments = BACKWARD_ARGS.pack(
        *views[:6],
        saved.data_ptr(),
        *views[6:],
        0 if grad_weight is None else grad_weight.data_ptr(),
        0 if grad_bias is None else grad_bias.data_ptr(),
    )
    scales = 0 if weight is None else weight.data_ptr()
    layer = LAYER.pack(
        *(link.name_address, channels, True, gate is not None, 0, 0),
        *(DTYPES[parameter_dtype], scales, 0, 0, 0, 0, 0),
    )
    _run(group, library.syncbn_backward, x, layer, arguments)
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
        arrays = _check_pair("the running statistics", mean, variance, mean.numel(), mean.device)
        counter = 0 if batches is None else batches.data_ptr()
        address = ctypes.addressof(name)
        layers += LAYER.pack(address, mean.numel(), True, False, 0, 0, 0, 0, 0, *arrays, counter)
    group.call(library.syncbn_sit_out, layers, len(names), 0)
