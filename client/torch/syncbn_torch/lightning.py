"""For Lightning: `Trainer(plugins=[SyncBatchNormPlugin()])`, in place of `sync_batchnorm=True`."""

from __future__ import annotations

from typing import Any

from lightning.pytorch.plugins import LayerSync
from torch import nn

from ._layers.convert import convert_sync_batchnorm, revert_sync_batchnorm

__all__ = ["SyncBatchNormPlugin"]


class SyncBatchNormPlugin(LayerSync):
    """Converts the model for `fit`, and reverts it afterwards. The arguments are as for
    `convert_sync_batchnorm`."""

    def __init__(
        self, process_group: Any = None, *, fuse: bool | None = None, recompute: bool | None = None
    ) -> None:
        self.process_group, self.fuse, self.recompute = process_group, fuse, recompute

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(
            model, self.process_group, fuse=self.fuse, recompute=self.recompute
        )

    def revert(self, model: nn.Module) -> nn.Module:
        return revert_sync_batchnorm(model)
