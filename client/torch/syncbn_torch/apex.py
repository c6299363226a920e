"""The names of `apex.parallel`, with its order of arguments."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from ._layers import classes, convert

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(classes.SyncBatchNorm):
    """As `syncbn_torch.SyncBatchNorm`, with `channel_last` and `fuse_relu` by position."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats, process_group),
            channel_last=channel_last,
            fuse_relu=fuse_relu,
        )


convert.PLAIN_CLASSES[SyncBatchNorm] = classes.BatchNorm


def convert_syncbn_model(module: M, process_group: Any = None, channel_last: bool = False) -> M:
    """As `convert_sync_batchnorm`. With `channel_last`, the last dimension is the channel."""
    return convert.convert(module, process_group, channel_last)


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of `group_size` consecutive ranks, or None for 0. All must call it."""
    if group_size == 0:
        return None
    size = dist.get_world_size()
    if group_size < 0 or size % group_size:
        message = f"group_size is {group_size}; it must divide the {size} ranks, or be 0 for all"
        raise ValueError(message)
    groups = [
        dist.new_group(list(range(first, first + group_size)))
        for first in range(0, size, group_size)
    ]
    return groups[dist.get_rank() // group_size]
