"""Puts back all that a step may change in the model and the random generators."""

from __future__ import annotations

import random
import sys
from typing import Any, Callable

import torch
from torch import Tensor, nn


def _values_of(tensor: Tensor) -> Tensor:
    """Without its version, and without other ranks' shards."""
    return tensor.to_local().data if hasattr(tensor, "to_local") else tensor.data  # type: ignore[no-any-return]


def _list_generators(devices: set[torch.device]) -> list[tuple[Callable[[Any], object], object]]:
    states: list[tuple[Callable[[Any], object], object]] = [
        (random.setstate, random.getstate()),
        (torch.set_rng_state, torch.get_rng_state()),
    ]
    if "numpy.random" in sys.modules:
        states.append(
            (sys.modules["numpy.random"].set_state, sys.modules["numpy.random"].get_state())
        )
    for device in devices:
        generator = torch.cuda.default_generators[device.index]
        states.append((generator.set_state, generator.get_state()))
    return states


class Snapshot:
    """It keeps its copies on the host."""

    def __init__(self, model: nn.Module) -> None:
        self._grads = [(each, each.grad) for each in model.parameters()]
        self._buffers = [
            (part, name, buffer)
            for part in model.modules()
            for name, buffer in part.named_buffers(recurse=False)
        ]
        tensors = [each for pair in self._grads for each in pair if each is not None]
        tensors += model.buffers()
        self._copies = [(each, _values_of(each).to("cpu", copy=True)) for each in tensors]
        self.gpus = {each.device for each in tensors if each.is_cuda}
        self._generators = _list_generators(self.gpus)

    def restore(self, *, with_gradients: bool) -> None:
        for tensor, copy in self._copies:
            _values_of(tensor).copy_(copy)
        for part, name, buffer in self._buffers:
            setattr(part, name, buffer)
        for parameter, grad in self._grads:
            parameter.grad = grad if with_gradients else None
        for set_state, state in self._generators:
            set_state(state)
