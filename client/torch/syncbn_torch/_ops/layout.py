"""The strides that plain batch norm gives its output. Code after a layer may rely on them, as
`view` does. Every executor lays its output out as x is, so x is put in that layout first."""

from __future__ import annotations

import torch
from torch import Tensor

from .call import Call


def _dense_strides(x: Tensor, *, channels_last: bool) -> tuple[int, ...]:
    strides, stride, spatial = [0] * x.dim(), 1, range(x.dim() - 1, 1, -1)
    for dim in (1, *spatial, 0) if channels_last else (*spatial, 1, 0):
        strides[dim], stride = stride, stride * x.shape[dim]
    return tuple(strides)


def _looks_channels_last(x: Tensor) -> bool:
    """As PyTorch decides it, also for a slice."""
    if x.dim() not in (4, 5) or x.stride(1) == 0:
        return False
    least = 0
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return False
        least = x.stride(dim) * x.shape[dim]
    return True


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()


def is_kept(x: Tensor) -> bool:
    """Whether the output has the layout of x on any device, but for dimensions of size 1."""
    return x.is_contiguous() or (_is_channels_last(x) and _looks_channels_last(x))


def _would_use_cudnn(call: Call) -> bool:
    weight = call.weight
    return (
        torch.backends.cudnn.enabled
        and call.x.dim() > 2
        and call.x.dtype is not torch.bfloat16
        and not (weight is None or call.bias is None or weight.element_size() == 2)
    )


def arrange(call: Call) -> Tensor:
    """Returns x, a view of it or a copy."""
    x = call.x
    if x.layout is not torch.strided or x.is_nested or x.dim() < 2 or x.numel() == 0:
        return x
    if x.stride() == _dense_strides(x, channels_last=False):
        return x
    if not x.is_cuda:
        last = not x.is_contiguous() and (_is_channels_last(x) or _looks_channels_last(x))
    elif _would_use_cudnn(call):
        last = _looks_channels_last(x)
    else:
        return x
    wanted = _dense_strides(x, channels_last=last)
    if x.stride() == wanted or torch.empty_like(x, device="meta").stride() == wanted:
        return x
    place = -1 if last else 1
    in_order = x.movedim(1, place).contiguous()
    return in_order.view(-1).view(in_order.shape).movedim(place, 1)
