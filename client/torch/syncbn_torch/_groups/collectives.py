"""Whether a failure has left the ranks' collectives out of step. One that a rank has not launched
holds up the others' devices, and would then be matched with that rank's next one."""

from __future__ import annotations

import contextlib
import time
from typing import Callable

import torch.distributed as dist

from syncbn_torch._compat import distributed, reducer
from syncbn_torch._errors import SyncBNError

_POLL_INTERVAL = 0.1


def _report(prefix: str, obstacle: str) -> None:
    distributed.default_store().compare_set(f"{prefix}/obstacle", "", obstacle)


def _compare(prefix: str, counts: dict[str, int], *, are_final: bool) -> None:
    """With those of the first rank that has come to reset()."""
    store, rank = distributed.default_store(), dist.get_rank()
    for name, count in counts.items():
        key = f"{prefix}/collectives/{name}"
        if are_final or store.check([key]):
            other, theirs = map(int, store.compare_set(key, "", f"{rank} {count}").split())
            if count > theirs or (are_final and count < theirs):
                obstacle = (
                    f"rank {rank} has launched {count} collectives in the process group {name}, "
                    f"and rank {other} has launched {theirs}"
                )
                _report(prefix, obstacle)


def declare(prefix: str) -> None:
    """For a rank that has come to reset(). It waits for no other."""
    _compare(prefix, distributed.count_collectives(), are_final=True)
    if reducer.is_in_a_backward_pass():
        where = f"DistributedDataParallel on rank {dist.get_rank()}"
        _report(prefix, f"{where} has stopped in the middle of a backward pass")


def follow(prefix: str, goes_on: Callable[[], bool]) -> None:
    """For a thread of a rank whose group has failed. Its host may be waiting for the device, behind
    a collective that it has launched since, and then never comes to reset()."""
    seen = None
    # The process group may be destroyed meanwhile.
    with contextlib.suppress(RuntimeError, ValueError):
        while goes_on():
            if (counts := distributed.count_collectives()) != seen:
                _compare(prefix, seen := counts, are_final=False)
            time.sleep(_POLL_INTERVAL)


def raise_if_out_of_step(prefix: str) -> None:
    store, key = distributed.default_store(), f"{prefix}/obstacle"
    if store.check([key]):
        message = (
            f"training cannot go on, since {store.get(key).decode()}; restart the job. To go on "
            "after such a failure, give DistributedDataParallel find_unused_parameters=True"
        )
        raise SyncBNError(message, "STATE")
