"""Warns if a job of several ranks has called install(), but has no layer to synchronize.

Layers may come at any time, so rank 0 waits for its first optimizer step, or else for its exit.
Launchers and data loaders never set up a process group, and so say nothing.
"""

from __future__ import annotations

import contextlib
import os
import sys

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from syncbn_torch._compat import distributed
from syncbn_torch._errors import logger
from syncbn_torch._groups import leaving, session, support

# It lasts from install() until there is a layer.
_hooks: list[RemovableHandle] = []
# By pid, since a forked child is no rank: the size of the job whose rank 0 may have to warn.
_sizes: dict[int, int] = {}
_decided: set[int] = set()


def watch() -> None:
    if not _hooks and dist.is_available():
        _hooks.append(register_optimizer_step_post_hook(_after_step))
        distributed.around_change_of_world(_note_job)
        _note_job()


def stop() -> None:
    while _hooks:
        _hooks.pop().remove()


def _note_job() -> None:
    pid = os.getpid()
    if not _hooks or pid in _decided or not dist.is_initialized() or dist.get_rank() != 0:
        return
    if pid in _sizes:
        # Other ranks may have all the layers, as in a pipeline. Some backends have no store.
        with contextlib.suppress(RuntimeError):
            if session.has_formed_without_rank_0():
                _decided.add(pid)
    elif dist.get_world_size() > 1:
        _sizes[pid] = dist.get_world_size()
        leaving.run_at_exit(_at_exit, pid)


def _decide() -> None:
    pid = os.getpid()
    if not _hooks or pid not in _sizes or pid in _decided:
        return
    _note_job()
    if pid not in _decided and support.may_install():
        logger.warning(
            "syncbn: SYNCBN_INSTALL or install() has had no effect, since this job of %d ranks has "
            "made no nn.SyncBatchNorm layer, and plain batch norm uses each rank's own statistics; "
            "turn on the trainer's option for synchronized batch norm, set SYNCBN_INSTALL=ddp if "
            "it uses DistributedDataParallel, or call syncbn_torch.convert_sync_batchnorm(model)",
            _sizes[pid],
        )
    _decided.add(pid)


def _after_step(*_: object) -> None:
    if not is_dynamo_compiling():
        _decide()


def _at_exit() -> None:
    """A job that has failed may not have come as far as its model."""
    cause = getattr(sys, "last_value", None) or sys.exc_info()[1]
    if cause is None or (isinstance(cause, SystemExit) and not cause.code):
        _decide()
