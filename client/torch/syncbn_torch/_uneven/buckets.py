"""Gives all ranks one order of exchanges and DistributedDataParallel's all-reduces.

It launches a bucket's all-reduce once the bucket's gradients are ready, and those of a block that a
rank has skipped are ready at once. So one rank could launch an all-reduce before an exchange, and
another after it. Both then hang if their hosts wait for the whole device, as PyTorch's often do.
No rank knows the others' paths, so where they may differ, the all-reduces follow the last exchange.
"""

from __future__ import annotations

import functools
from typing import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from syncbn_torch._compat import reducer
from syncbn_torch._links.link import Link, link_of
from syncbn_torch._links.names import Name
from syncbn_torch._native.extension import is_connected
from syncbn_torch._ops import checkpoint
from syncbn_torch._ops.sums import add_up

from . import blocks

_END = Name("(the end of the backward pass)")
# Whether a model with allow_skips has run since the last forward of a DistributedDataParallel.
_has_skips = False


def note_skips() -> None:
    global _has_skips  # noqa: PLW0603
    _has_skips = True


def _wait_for_all_ranks(links: list[Link], ranks: list[int]) -> None:
    """A rank that has failed in this step would never match the all-reduces. Only the `ranks`
    that share those come here."""
    if checkpoint.is_capturing():
        return
    for link in links:
        own = link.scope.ranks
        if len(ranks) == dist.get_world_size() or (own and {*own} <= {*ranks}):
            add_up(link, _END, torch.zeros(1, dtype=torch.float64, device="cpu"))


def _choose(parallel: DistributedDataParallel) -> Callable[[], None] | None:
    global _has_skips
    paths_may_differ, _has_skips = parallel.find_unused_parameters or _has_skips, False
    if not paths_may_differ or blocks.is_local():
        return None
    links = (link_of(part) for part in parallel.modules() if part.training)
    by_scope = {link.scope.name: link for link in links if link and is_connected(link)}
    if not by_scope:
        return None
    ranks = dist.get_process_group_ranks(parallel.process_group)
    return functools.partial(
        _wait_for_all_ranks, [by_scope[each] for each in sorted(by_scope)], ranks
    )


def keep_in_order() -> None:
    reducer.defer_all_reduces(_choose)
