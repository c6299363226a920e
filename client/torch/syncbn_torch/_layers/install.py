"""Links every layer of PyTorch's own SyncBatchNorm in the process."""

from __future__ import annotations

import gc

from torch import nn

from _syncbn_environment import check_variables
from syncbn_torch._groups import support
from syncbn_torch._links import models
from syncbn_torch._links.link import link_of

from . import fusing, linking, unused
from .linking import installation


def install(*, fuse: bool | None = None) -> None:
    """Makes every `torch.nn.SyncBatchNorm` in this process run through syncbn, whoever makes it and
    whenever. `SYNCBN_INSTALL=1` does the same. `fuse` is as for `convert_sync_batchnorm`."""
    check_variables()
    fuse = fusing.choose(fuse)
    if not support.may_install():
        return
    installation.update(links=True, fuses=installation["fuses"] if fuse is None else fuse)
    linking.patch_base_of(nn.SyncBatchNorm)
    if all(layer._syncbn.scope.is_alone for layer in linking.linked):
        unused.watch()
    # isinstance would ask any object in the process for its __class__.
    for module in [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]:
        models.record(module)
        link = link_of(module)
        if link is None or not link.is_converted:
            linking.attach_if_installed(module)


def uninstall() -> None:
    """Undoes `install`. Converted layers stay synchronized."""
    installation.update(links=False, fuses=False)
    unused.stop()
    for layer in [layer for layer in linking.linked if not layer._syncbn.is_converted]:
        linking.detach(layer)
    linking.unpatch_sync_batch_norm()
