"""Batch norm across the replicas of one process, each on a thread of its own.

Replicas that share a device share its autograd thread, so a backward pass that waited for the
others would never end. They meet only in the forward pass, where their moments are merged by
differentiable operations. Autograd then orders the backward pass by itself.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from syncbn_torch._errors import SyncBNError
from syncbn_torch._groups.timeout import Stopwatch, choose_timeout, timed_out
from syncbn_torch._links.link import Link
from syncbn_torch._links.names import UNNAMED

from . import local
from .call import Call

# In a replica's dictionary: its pass's Replicas, and its number among them.
PLACE = "_syncbn_replica"


class _Part(NamedTuple):
    link: Link
    positions: int
    moments: local.Moments
    written: torch.cuda.Event | None


class Replicas:
    """For one forward pass of `size` replicas."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._timeout = choose_timeout()
        self._changed = threading.Condition()
        self._present: dict[int, _Part] = {}
        self._returned: set[int] = set()
        self._failure: BaseException | None = None

    def leave(self, replica: int, failure: BaseException | None) -> None:
        with self._changed:
            self._returned.add(replica)
            self._failure = self._failure or failure
            self._changed.notify_all()

    def gather(self, replica: int, own: _Part) -> list[_Part]:
        with self._changed:
            present = self._present
            present[replica] = own
            if len(present) == self._size:
                self._present = {}
                self._changed.notify_all()
            stopwatch = Stopwatch()
            while present is self._present and not self._returned:
                if stopwatch.read() >= self._timeout:
                    break
                self._changed.wait(Stopwatch.STEP)
            if present is not self._present:
                return [present[index] for index in range(self._size)]
        # The very same exception, since DataParallel reports only the first replica's.
        raise self._failure or self._explain(replica, own.link.path)

    def _explain(self, replica: int, path: str) -> SyncBNError:
        if replica in self._returned:
            message = (
                f'layer "{path}" ran after its replica had returned, as under activation '
                "checkpointing, which replicas cannot synchronize"
            )
            return SyncBNError(message, "STATE")
        absent = [index for index in range(self._size) if index not in self._present]
        if self._returned:
            message = f'replica {min(self._returned)} returned without reaching layer "{path}"'
            return SyncBNError(message, "PEER")
        return timed_out(f"replica {replica}", self._timeout, f'in layer "{path}" for {absent}')


def _fetch(part: _Part, device: torch.device) -> local.Moments:
    if part.written:
        torch.cuda.current_stream(part.moments.mean.device).wait_event(part.written)
    return local.Moments(*(tensor.to(device) for tensor in part.moments))


def run(place: tuple[Replicas, int] | None, call: Call) -> Tensor:
    """All replicas of a layer share its link."""
    link, x = call.link, call.x
    if link.scope.has_others():
        message = f'layer "{link.path}" cannot synchronize both replicas and processes'
        raise SyncBNError(message, "STATE")
    if place is None:
        message = (
            f'layer "{link.path or UNNAMED}" was replicated without being told of its peers; use '
            "DataParallelWithCallback, or patch_replication_callback"
        )
        raise SyncBNError(message, "STATE")
    replicas, replica = place
    wide = local.widen(link.path, call)
    own = local.measure(wide, call.mask)
    written = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None
    positions = int(own.values) if x.is_cpu else x.numel() // x.shape[1]
    parts = replicas.gather(replica, _Part(link, positions, own, written))
    if any(part.link is not link or part.moments.mean.shape != own.mean.shape for part in parts):
        asked = (f'{i} in layer "{part.link.path}"' for i, part in enumerate(parts))
        message = f"the replicas disagree: {', '.join(asked)}"
        raise SyncBNError(message, "MISMATCH")
    local.refuse_one_value(link.path, sum(part.positions for part in parts))
    moments = local.merge([_fetch(part, x.device) for part in parts])
    # Only the first replica's buffers are the model's.
    if replica == 0:
        local.update(call.running, call.momentum, moments)
    return local.normalize(call, wide, moments)
