"""Synchronized batch normalization for PyTorch: `model = convert_sync_batchnorm(model)`."""

import _syncbn_environment

_syncbn_environment.require_gil(ImportError)

import importlib.metadata

from torch.nn.modules.module import register_module_module_registration_hook

import _syncbn_autoinstall

from ._check.check import check
from ._errors import SyncBNError
from ._groups.session import daemon_socket, reset
from ._layers import converters as _converters
from ._layers import formats as _formats
from ._layers.classes import BatchNorm, SyncBatchNorm
from ._layers.convert import convert_sync_batchnorm, revert_sync_batchnorm
from ._layers.install import install, uninstall
from ._layers.summary import summary
from ._ops.checkpoint import checkpoint_contexts
from ._pickles import unpickle
from ._uneven.blocks import local
from ._uneven.join import joinable
from ._uneven.masks import masked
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
    "__version__",
    "check",
    "checkpoint_contexts",
    "convert_model",
    "convert_sync_batchnorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "daemon_socket",
    "install",
    "joinable",
    "local",
    "masked",
    "patch_replication_callback",
    "reset",
    "revert_sync_batchnorm",
    "summary",
    "uninstall",
    "unpickle",
]

__version__ = importlib.metadata.version("syncbn-torch")

register_module_module_registration_hook(_converters.on_registration)  # type: ignore[arg-type]
_formats.provide_old_names()
_syncbn_environment.check_variables()
if _syncbn_autoinstall.installs():
    install(ddp=_syncbn_autoinstall.installs_for_ddp())
