"""The package's own classes. They add arguments to PyTorch's, and are linked like any other."""

from __future__ import annotations

import math
from abc import ABCMeta
from typing import Any

from torch import Tensor, nn

from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._errors import BadInput
from syncbn_torch._groups.scope import ALONE, Scope
from syncbn_torch._links.link import link_of
from syncbn_torch._ops.activations import NAMES

from . import linking


class WithOptions(BatchNormBase):
    """Batch norm for any number of dimensions, with apex's options and an activation. That has no
    property, since a subclass may well have a module called `activation`."""

    __jit_unused_properties__ = ["channel_last", "fuse_relu"]  # noqa: RUF012
    _syncbn_has_options = True
    _syncbn_activation = ""

    @property
    def channel_last(self) -> bool:
        return self._syncbn_channel_last

    @channel_last.setter
    def channel_last(self, is_last: bool) -> None:
        self._syncbn_channel_last = is_last

    @property
    def fuse_relu(self) -> bool:
        return self._syncbn_activation == "relu"

    @fuse_relu.setter
    def fuse_relu(self, fuses: bool) -> None:
        if fuses or self.fuse_relu:
            self._syncbn_activation = "relu" if fuses else ""

    def _syncbn_choose(self, activation: str | None, negative_slope: float | None) -> None:
        if activation is not None and activation not in NAMES[1:]:
            message = f"activation is {activation!r}; it must be None or one of {NAMES[1:]}"
            raise BadInput(message)
        if self.fuse_relu and activation not in (None, "relu"):
            message = f"fuse_relu=True contradicts activation={activation!r}; leave it out"
            raise BadInput(message)
        if negative_slope is not None and not (
            activation == "leaky_relu" and 0 <= negative_slope < math.inf
        ):
            message = (
                f"negative_slope is {negative_slope!r}; it must be finite and not negative, and "
                "needs activation='leaky_relu'"
            )
            raise BadInput(message)
        self._syncbn_activation = activation or self._syncbn_activation
        self._syncbn_slope = 0.01 if negative_slope is None else float(negative_slope)

    def extra_repr(self) -> str:
        name, text = self._syncbn_activation, super().extra_repr()  # type: ignore[no-untyped-call]
        slope = f", negative_slope={self._syncbn_slope}" * (name == "leaky_relu")
        return f"{text}, activation={name!r}{slope}" if name else str(text)

    def __new__(cls, *_args: object, **_kwargs: object) -> Any:
        # Loading a pickle comes here too.
        linking.patch_base_of(cls)
        return super().__new__(cls)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            message = f"expected at least 2D input (got {input.dim()}D input)"
            raise ValueError(message)


class BatchNorm(WithOptions):
    """Plain batch norm, with the options of a SyncBatchNorm that has been reverted to it."""

    __module__ = "syncbn_torch"

    def __init__(
        self,
        *args: Any,
        channel_last: bool = False,
        fuse_relu: bool = False,
        activation: str | None = None,
        negative_slope: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu
        self._syncbn_choose(activation, negative_slope)
        linking.attach(self, ALONE, is_converted=True)

    def _syncbn_is_never_synchronized(self) -> bool:
        return True


class _CountsConvertedLayers(ABCMeta):
    def __instancecheck__(cls, thing: object) -> bool:
        link = link_of(thing) if cls is SyncBatchNorm and isinstance(thing, nn.Module) else None
        is_converted = link is not None and link.is_converted and not link.scope.is_alone
        return is_converted or super().__instancecheck__(thing)


class SyncBatchNorm(WithOptions, nn.SyncBatchNorm, metaclass=_CountsConvertedLayers):
    """Batch norm over the batches of all ranks together, as `torch.nn.SyncBatchNorm`.

    `process_group` may also be "node", for the ranks of each node. With `channel_last`, the last
    dimension is the channel. `forward(x, z)` adds z, and then applies the `activation`: "relu",
    "relu6", "leaky_relu" with its `negative_slope`, "silu", "gelu" or "hardswish". `fuse_relu` is
    apex's name for the first. `forward(x, mask=mask)` leaves out the positions where the mask is
    False, and gives 0 there.

    Converted layers keep their own classes, but count as its instances too.
    """

    __module__ = "syncbn_torch"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        channel_last: bool = False,
        fuse_relu: bool = False,
        activation: str | None = None,
        negative_slope: float | None = None,
    ) -> None:
        self.channel_last, self.fuse_relu = channel_last, fuse_relu
        self._syncbn_choose(activation, negative_slope)
        # Before PyTorch's __init__ sets process_group, which install() would act on.
        link = linking.attach(self, Scope.of(None), is_converted=True)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, process_group, device, dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        link.place_token(self)

    def reset_parameters(self) -> None:
        # Older releases of PyTorch take an affine layer's bias for granted.
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)
