"""The builds of PyTorch, and the devices, that the library can serve."""

from __future__ import annotations

import torch
from torch import Tensor

from _syncbn_environment import warn_once
from syncbn_torch._errors import SyncBNError

_ROCM = "this PyTorch is built for ROCm, and syncbn has kernels only for CUDA and the CPU"
_LEFT = "so nn.SyncBatchNorm runs PyTorch's own code, with no masks or fusion"


def require_build() -> None:
    """ROCm's tensors and streams pass for CUDA's."""
    if torch.version.hip:
        message = f"{_ROCM}; use torch.nn.SyncBatchNorm and its convert_sync_batchnorm"
        raise SyncBNError(message, "CUDA")


def may_install() -> bool:
    """If not, the user is told."""
    if torch.version.hip:
        warn_once(f"{_ROCM}, {_LEFT}; unset SYNCBN_INSTALL, or do not call install()")
    return not torch.version.hip


def serves(x: object) -> bool:
    return not isinstance(x, Tensor) or x.is_cpu or x.is_cuda or x.is_meta


def _describe_device(x: Tensor) -> str:
    return f"the input is on {x.device.type}, and syncbn has kernels only for CUDA and the CPU"


def wrong_device(x: Tensor) -> ValueError:
    return ValueError(f"{_describe_device(x)}; use torch.nn.SyncBatchNorm there")


def warn_of_device(x: Tensor) -> None:
    warn_once(f"{_describe_device(x)}, {_LEFT}; unset SYNCBN_INSTALL, or do not call install()")
