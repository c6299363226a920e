"""The methods that PyTorch's classes get. TorchScript compiles them, also for unlinked layers."""

# mypy: disable-error-code="attr-defined,arg-type,no-any-return"
from typing import Optional

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from syncbn_torch._groups import support
from syncbn_torch._links.link import Layer
from syncbn_torch._ops.activations import activate_by_name

from . import route, subclasses


def _run(layer: Layer, x: Tensor, z: Optional[Tensor], mask: Optional[Tensor]) -> Tensor:
    if type(x) is not Tensor and isinstance(x, torch.fx.Proxy):
        return subclasses.trace(layer, (x, z, mask), {})
    if layer._syncbn.has_own_forward:
        return subclasses.run_inherited(layer, x, z, mask)
    return route.run_forward(layer, x, z, mask)


def _is_for_us(layer: Layer, x: Tensor, z: Optional[Tensor], mask: Optional[Tensor]) -> bool:
    """An installed layer leaves other devices to PyTorch, unless that would drop an argument."""
    if layer._syncbn.is_converted or support.serves(x):
        return True
    if z is not None or mask is not None or route.offered_masks(layer):
        return True
    if not is_dynamo_compiling() and route.synchronizes(layer):
        support.warn_of_device(x)
    return False


class OfBatchNorm:
    def forward(
        self, input: Tensor, z: Optional[Tensor] = None, mask: Optional[Tensor] = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            # An installed subclass that calls this one by its name wants local statistics.
            link = self._syncbn
            if link is not None and (
                link.is_converted or (link.is_wrapped and _is_for_us(self, input, z, mask))
            ):
                return _run(self, input, z, mask)
        elif hasattr(self, "_syncbn_slope"):
            return self._syncbn_run_scripted(input, z, mask)
        self._syncbn_refuse_options(z, mask)
        return self._syncbn_plain_forward(input)

    def _syncbn_refuse_options(self, z: Optional[Tensor], mask: Optional[Tensor]) -> None:
        if z is not None or mask is not None:
            message = "only a layer that syncbn_torch has converted or installed takes z or a mask"
            raise TypeError(message)

    def _syncbn_is_never_synchronized(self) -> bool:
        return False

    def _syncbn_run_scripted(
        self, input: Tensor, z: Optional[Tensor], mask: Optional[Tensor]
    ) -> Tensor:
        if mask is not None or (self.training and not self._syncbn_is_never_synchronized()):
            message = (
                "TorchScript cannot synchronize, or take a mask; call eval() or "
                "revert_sync_batchnorm first"
            )
            raise RuntimeError(message)
        if self._syncbn_channel_last:
            y = self._syncbn_plain_forward(input.movedim(-1, 1)).movedim(1, -1)
        else:
            y = self._syncbn_plain_forward(input)
        if z is not None:
            y = y + z
        return activate_by_name(self._syncbn_activation, self._syncbn_slope, y)


class OfSyncBatchNorm:
    def forward(
        self, input: Tensor, z: Optional[Tensor] = None, mask: Optional[Tensor] = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if self._syncbn is not None and _is_for_us(self, input, z, mask):
                return _run(self, input, z, mask)
            self._syncbn_refuse_options(z, mask)
            return self._syncbn_sync_forward(input)
        return self._syncbn_run_scripted(input, z, mask)
