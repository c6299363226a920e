"""Links layers that the trainer has made: each of PyTorch's own SyncBatchNorm in the process, and
if asked any other batch norm that DistributedDataParallel wraps, whose __init__ it patches."""

from __future__ import annotations

import functools
import gc
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from _syncbn_environment import check_variables
from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._groups import support
from syncbn_torch._groups.scope import Scope
from syncbn_torch._links import models
from syncbn_torch._links.link import give_paths, link_of

from . import fusing, linking, unused
from .convert import refuse_unreachable
from .linking import installation


def _link_wrapped(parallel: DistributedDataParallel) -> None:
    model, scope = parallel.module, Scope.of(parallel.process_group)
    refuse_unreachable(model, channel_last=False, advice="leave ddp out of the installation")
    for part in model.modules():
        models.record(part)
        link = link_of(part)
        if isinstance(part, BatchNormBase) and (link is None or link.is_wrapped):
            link = linking.attach(part, scope, is_converted=False, is_wrapped=True)
            fusing.allow(link, installation.fusion)
    give_paths(model)
    fusing.prepare(model)


@functools.lru_cache(maxsize=None)
def _patch_ddp() -> None:
    plain_init = DistributedDataParallel.__init__

    @functools.wraps(plain_init)
    def init(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        plain_init(self, *args, **kwargs)
        if installation.wraps:
            _link_wrapped(self)

    DistributedDataParallel.__init__ = init  # type: ignore[method-assign]


def install(
    *, ddp: bool | None = None, fuse: bool | None = None, recompute: bool | None = None
) -> None:
    """Makes every `torch.nn.SyncBatchNorm` in this process run through syncbn, whoever makes it and
    whenever. `SYNCBN_INSTALL=1` does the same.

    With `ddp=True`, or `SYNCBN_INSTALL=ddp`, so does every other batch-norm layer of a model that
    DistributedDataParallel wraps from now on, over that wrapper's group. None leaves that as it
    was. `fuse` and `recompute` are as for `convert_sync_batchnorm`."""
    check_variables()
    fusing.check_option("ddp", ddp)
    choice = fusing.choose(fuse, recompute)
    if not support.may_install():
        return
    installation.links, installation.fusion = True, choice.over(installation.fusion)
    installation.wraps = installation.wraps if ddp is None else ddp
    if installation.wraps:
        _patch_ddp()
    linking.patch_base_of(nn.SyncBatchNorm)
    if all(layer._syncbn.scope.is_alone for layer in linking.linked):
        unused.watch()
    # isinstance would ask any object in the process for its __class__.
    for module in [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]:
        models.record(module)
        link = link_of(module)
        if link and link.is_wrapped:
            fusing.allow(link, installation.fusion)
        elif link is None or not link.is_converted:
            linking.attach_if_installed(module)


def uninstall() -> None:
    """Undoes `install`. Converted layers stay synchronized."""
    installation.links, installation.wraps, installation.fusion = False, False, fusing.OFF
    unused.stop()
    for layer in [layer for layer in linking.linked if not layer._syncbn.is_converted]:
        linking.detach(layer)
    linking.unpatch_sync_batch_norm()
