"""nn.DataParallel, under the names of Synchronized-BatchNorm-PyTorch."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence, TypeVar

from torch import nn

from ._compat.modules import IS_REPLICA, redirect_calls
from ._layers.classes import SyncBatchNorm
from ._layers.convert import PLAIN_CLASSES, convert_sync_batchnorm
from ._links.link import give_paths, layers_in
from ._ops.replicas import PLACE, Replicas

__all__ = [
    "DataParallelWithCallback",
    "SynchronizedBatchNorm1d",
    "SynchronizedBatchNorm2d",
    "SynchronizedBatchNorm3d",
    "convert_model",
    "execute_replication_callbacks",
    "patch_replication_callback",
    "replicate_with_callback",
]

M = TypeVar("M", bound=nn.Module)


class SynchronizedBatchNorm1d(nn.BatchNorm1d, SyncBatchNorm):
    """`nn.BatchNorm1d` over all replicas."""


class SynchronizedBatchNorm2d(nn.BatchNorm2d, SyncBatchNorm):
    """`nn.BatchNorm2d` over all replicas."""


class SynchronizedBatchNorm3d(nn.BatchNorm3d, SyncBatchNorm):
    """`nn.BatchNorm3d` over all replicas."""


PLAIN_CLASSES[SynchronizedBatchNorm1d] = nn.BatchNorm1d
PLAIN_CLASSES[SynchronizedBatchNorm2d] = nn.BatchNorm2d
PLAIN_CLASSES[SynchronizedBatchNorm3d] = nn.BatchNorm3d


def _leaving(
    replica: nn.Module, group: Replicas, index: int, call: Callable[..., object]
) -> object:
    # A cycle would hold the replica's memory until the collector runs.
    reference = weakref.ref(replica)

    def call_and_leave(*args: object, **kwargs: object) -> object:
        failure = None
        try:
            return call(reference(), *args, **kwargs)
        except BaseException as raised:
            failure = raised
            raise
        finally:
            group.leave(index, failure)

    return call_and_leave


def execute_replication_callbacks(replicas: Sequence[nn.Module]) -> None:
    """Tells a model's replicas of each other, for one forward pass with a thread for each."""
    group = Replicas(len(replicas))
    for index, replica in enumerate(replicas):
        give_paths(replica)
        for _, layer in layers_in(replica):
            layer.__dict__.update({IS_REPLICA: True, PLACE: (group, index)})
        redirect_calls(replica, functools.partial(_leaving, replica, group, index))


class DataParallelWithCallback(nn.DataParallel):  # type: ignore[type-arg]
    """`nn.DataParallel` whose replicas synchronize their batch norms."""

    def replicate(self, module: Any, device_ids: Any) -> Any:
        replicas = super().replicate(module, device_ids)
        execute_replication_callbacks(replicas)
        return replicas


def replicate_with_callback(data_parallel: Any, module: nn.Module, device_ids: Any) -> Any:
    """The `replicate` of an `nn.DataParallel` that has been patched."""
    replicas = type(data_parallel).replicate(data_parallel, module, device_ids)
    execute_replication_callbacks(replicas)
    return replicas


def patch_replication_callback(data_parallel: Any) -> None:
    """Makes an existing `nn.DataParallel`, or an instance of a subclass, do the same."""
    if not isinstance(data_parallel, nn.DataParallel):
        message = f"expected an nn.DataParallel, not a {type(data_parallel).__name__}"
        raise TypeError(message)
    data_parallel.__dict__["replicate"] = functools.partial(replicate_with_callback, data_parallel)


def convert_model(module: M) -> M:
    """Converts every batch-norm layer, and patches every `nn.DataParallel`, in place."""
    convert_sync_batchnorm(module)
    for part in module.modules():
        if isinstance(part, nn.DataParallel):
            patch_replication_callback(part)
    return module
