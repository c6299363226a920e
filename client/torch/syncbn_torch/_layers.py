"""The modules."""

from __future__ import annotations

from typing import Any, Optional, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from . import _functional, _kernels, _replicas, _watchdog
from ._arguments import Running
from ._library import CUMULATIVE, SyncBNError
from ._scope import Scope
from ._session import Link

M = TypeVar("M", bound=nn.Module)


class BatchNorm(_BatchNorm):
    """Plain batch norm for any number of dimensions, with apex's options. It is what a
    SyncBatchNorm that was built directly reverts to."""

    def __init__(
        self, *args: Any, channel_last: bool = False, fuse_relu: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            message = f"expected at least 2D input (got {input.dim()}D input)"
            raise ValueError(message)

    def _normalize_alone(self, input: Tensor, z: Optional[Tensor]) -> Tensor:
        self._check_input_dim(input)
        x = input.movedim(-1, 1) if self.channel_last else input
        momentum = self.momentum
        share = 0.0 if momentum is None else momentum
        tracks = not self.training or self.track_running_stats
        batches = self.num_batches_tracked
        if self.training and tracks and batches is not None:
            batches.add_(1)
            if not torch.jit.is_scripting():  # noqa: SIM102
                if momentum is None and torch.compiler.is_compiling():
                    return self._finish(self._average_in_a_graph(x, batches), z)
            if momentum is None:
                share = 1.0 / float(batches)
        y = functional.batch_norm(
            x,
            self.running_mean if tracks else None,
            self.running_var if tracks else None,
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            share,
            self.eps,
        )
        return self._finish(y, z)

    def _average_in_a_graph(self, x: Tensor, batches: Tensor) -> Tensor:
        """PyTorch's way reads the counter on the host, which would break the graph."""
        running: Any = self.running_mean, self.running_var
        mean, variance = running[0].clone(), running[1].clone()
        y = functional.batch_norm(x, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
        for old, new in zip(running, (mean, variance)):
            old.add_((new - old) / batches)
        return y

    def _finish(self, y: Tensor, z: Optional[Tensor]) -> Tensor:
        if self.channel_last:
            y = y.movedim(1, -1)
        if z is not None:
            y = y + z
        return torch.relu(y) if self.fuse_relu else y

    def forward(self, input: Tensor, z: Optional[Tensor] = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if isinstance(input, torch.fx.Proxy):
                return trace_as_leaf(self, (input,) if z is None else (input, z), {})
        return self._normalize_alone(input, z)


def trace_as_leaf(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """torch.fx would otherwise record the unsynchronized course that the layer takes now."""
    tracer = args[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), args, kwargs)  # type: ignore[no-any-return]


class SyncBatchNorm(BatchNorm):
    """Batch norm over the batches of all ranks together, as `torch.nn.SyncBatchNorm`.

    `process_group` may also be "node", for the ranks of each node. With `channel_last`, the last
    dimension is the channel. `forward(x, z)` adds z, and then `fuse_relu` applies a ReLU.
    """

    __jit_unused_properties__ = ["process_group"]  # noqa: RUF012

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
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats, device, dtype),
            channel_last=channel_last,
            fuse_relu=fuse_relu,
        )
        if not bias:
            self.register_parameter("bias", None)
        self._link = Link(Scope(process_group), "")

    def reset_parameters(self) -> None:
        # Older releases of PyTorch take an affine layer's bias for granted.
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    @property
    def process_group(self) -> Any:
        return self._link.scope.process_group

    @process_group.setter
    def process_group(self, process_group: Any) -> None:
        self._link = Link(Scope(process_group), self._link.path)

    @classmethod
    def convert_sync_batchnorm(cls, module: M, process_group: Any = None) -> M:
        """See `syncbn_torch.convert_sync_batchnorm`."""
        from ._convert import convert_sync_batchnorm

        return convert_sync_batchnorm(module, process_group)

    def forward(self, input: Tensor, z: Optional[Tensor] = None) -> Tensor:
        if not torch.jit.is_scripting():
            if isinstance(input, torch.fx.Proxy):
                return trace_as_leaf(self, (input,) if z is None else (input, z), {})
            if self._synchronizes():
                return self._normalize_together(input, z)
        elif self.training:
            message = "TorchScript cannot synchronize; call eval() or revert_sync_batchnorm first"
            raise RuntimeError(message)
        return self._normalize_alone(input, z)

    def _synchronizes(self) -> bool:
        return self.training and (
            (not torch.compiler.is_compiling() and self._link.is_connected())
            or "_is_replica" in self.__dict__
            or self._link.scope.has_others()
        )

    def _normalize_together(self, x: Tensor, z: Tensor | None) -> Tensor:
        try:
            self._check_input_dim(x)
        except ValueError as error:
            if "_is_replica" in self.__dict__:
                raise
            raise _kernels.refusal(self._link, error) from None
        running: Running = (None, None, None)
        if self.track_running_stats:
            # A module's own way to an attribute takes ten times as long.
            buffers = self._buffers
            running = (
                buffers["running_mean"],
                buffers["running_var"],
                buffers["num_batches_tracked"],
            )
        momentum = CUMULATIVE if self.momentum is None else self.momentum
        if self.channel_last:
            x = x.movedim(-1, 1)
        if "_is_replica" in self.__dict__ or (z is not None and not self._can_fuse(x, z)):
            y = self._exchange(x, self.weight, self.bias, running, momentum, self.eps)
            return self._finish(y, z)
        if self.channel_last and z is not None:
            z = z.movedim(-1, 1)
        y = _functional.batch_norm(
            self._link, x, self.weight, self.bias, z, running, momentum, self.eps, self.fuse_relu
        )
        return y.movedim(1, -1) if self.channel_last else y

    def _can_fuse(self, x: Tensor, z: Tensor) -> bool:
        shape = x.movedim(1, -1).shape if self.channel_last else x.shape
        return z.shape == shape and z.dtype == x.dtype and z.device == x.device

    def _exchange(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        momentum: float,
        eps: float,
    ) -> Tensor:
        link = self._link
        if "_is_replica" not in self.__dict__:
            return _functional.batch_norm(
                link, x, weight, bias, None, running, momentum, eps, relu=False
            )
        if link.scope.has_others():
            message = f'layer "{link.path}" cannot synchronize both replicas and processes'
            raise SyncBNError(message, "STATE")
        if "_place" not in self.__dict__:
            message = (
                f'layer "{link.path}" was replicated without being told of its peers; use '
                "DataParallelWithCallback, or patch_replication_callback"
            )
            raise SyncBNError(message, "STATE")
        return _replicas.batch_norm(
            self.__dict__["_place"], link, x, weight, bias, running, momentum, eps
        )

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        _watchdog.check_before_saving()
        super()._save_to_state_dict(*args, **kwargs)

    def __getstate__(self) -> Any:
        _watchdog.check_before_saving()
        return super().__getstate__()  # type: ignore[no-untyped-call]
