"""PyTorch's functions that compute one of the library's activations.

A reader takes a call's arguments after the first. It returns the activation and whether it works in
place, or None if the library does not have it.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, Optional, Tuple

import torch
from torch import Tensor
from torch.nn import functional

from .activations import GELU, HARDSWISH, IDENTITY, RELU, RELU6, SILU, Activation, leaky_relu

Reading = Optional[Tuple[Activation, bool]]
_NUMBERS = int, float


def _always(activation: Activation, works_in_place: bool) -> Callable[[], Reading]:
    return lambda: (activation, works_in_place)


def _with_a_flag(activation: Activation) -> Callable[..., Reading]:
    return lambda inplace=False: (activation, inplace)


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Reading:
    are_numbers = type(min_val) in _NUMBERS and type(max_val) in _NUMBERS
    return (RELU6, inplace) if are_numbers and (min_val, max_val) == (0, 6) else None


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Reading:
    fits = type(negative_slope) in _NUMBERS and 0 <= negative_slope < math.inf
    return (leaky_relu(negative_slope), inplace) if fits else None


def _gelu(*, approximate: str = "none") -> Reading:
    return (GELU, False) if approximate == "none" else None


def _dropout(p: float = 0.5, training: object = True, inplace: bool = False) -> Reading:
    """One that drops nothing returns its very input."""
    is_off = type(p) in _NUMBERS and 0 <= p <= 1 and (p == 0 or training is False)
    return (IDENTITY, True) if is_off else None


READERS: list[tuple[object, str, Callable[..., Reading]]] = [
    (torch, "relu", _always(RELU, works_in_place=False)),
    (Tensor, "relu", _always(RELU, works_in_place=False)),
    (torch, "relu_", _always(RELU, works_in_place=True)),
    (Tensor, "relu_", _always(RELU, works_in_place=True)),
    (functional, "relu", _with_a_flag(RELU)),
    (functional, "relu6", _with_a_flag(RELU6)),
    (functional, "silu", _with_a_flag(SILU)),
    (functional, "hardswish", _with_a_flag(HARDSWISH)),
    (functional, "hardtanh", _hardtanh),
    (functional, "hardtanh_", partial(_hardtanh, inplace=True)),
    (functional, "leaky_relu", _leaky_relu),
    (functional, "leaky_relu_", partial(_leaky_relu, inplace=True)),
    (functional, "gelu", _gelu),
    *((functional, f"dropout{dims}", _dropout) for dims in ("", "1d", "2d", "3d")),
]
