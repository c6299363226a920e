"""The package's own classes. They add arguments to PyTorch's, and are linked like any other."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

from torch import Tensor, nn

from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._groups.scope import ALONE, Scope
from syncbn_torch._links.link import link_of

from . import linking


def _option(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, on: setattr(self, name, on))


class WithOptions(BatchNormBase):
    """Batch norm for any number of dimensions, with apex's options."""

    __jit_unused_properties__ = ["channel_last", "fuse_relu"]  # noqa: RUF012
    _syncbn_has_options = True
    channel_last, fuse_relu = _option("_syncbn_channel_last"), _option("_syncbn_relu")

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
        self, *args: Any, channel_last: bool = False, fuse_relu: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu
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
    dimension is the channel. `forward(x, z)` adds z, and then `fuse_relu` applies a ReLU.
    `forward(x, mask=mask)` leaves out the positions where the mask is False, and gives 0 there.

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
    ) -> None:
        self.channel_last, self.fuse_relu = channel_last, fuse_relu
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
