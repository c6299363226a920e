"""Synchronized batch normalization for PyTorch: `model = convert_sync_batchnorm(model)`."""

from ._convert import convert_sync_batchnorm, revert_sync_batchnorm
from ._join import joinable
from ._layers import BatchNorm, SyncBatchNorm
from ._library import SyncBNError
from ._session import daemon_socket
from .apex import convert_syncbn_model, create_syncbn_process_group
from .data_parallel import (
    DataParallelWithCallback,
    SynchronizedBatchNorm1d,
    SynchronizedBatchNorm2d,
    SynchronizedBatchNorm3d,
    convert_model,
    patch_replication_callback,
)

__all__ = [
    "BatchNorm",
    "DataParallelWithCallback",
    "SyncBNError",
    "SyncBatchNorm",
    "SynchronizedBatchNorm1d",
    "SynchronizedBatchNorm2d",
    "SynchronizedBatchNorm3d",
    "convert_model",
    "convert_sync_batchnorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "daemon_socket",
    "joinable",
    "patch_replication_callback",
    "revert_sync_batchnorm",
]
