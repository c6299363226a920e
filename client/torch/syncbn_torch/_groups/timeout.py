"""How long a rank or a replica waits for the others."""

from __future__ import annotations

import ctypes
import time

import torch.distributed as dist

from syncbn_torch._compat.distributed import timeout_of
from syncbn_torch._errors import SyncBNError
from syncbn_torch._native.library import check, library

from .scope import Scope


def choose_timeout(scope: Scope | None = None) -> float:
    theirs = 0.0
    if scope:
        theirs = timeout_of((not scope.by_node and scope.process_group) or dist.group.WORLD)
    # Ours must run out first, since its error names the cause.
    seconds = ctypes.c_double(0.95 * theirs)
    check(library.syncbn_default_timeout(ctypes.byref(seconds)))
    return seconds.value


def timed_out(who: str, timeout: float, awaited: str) -> SyncBNError:
    return SyncBNError(f"timed out: {who} waited {timeout:g} s {awaited}", "TIMEOUT")


class Stopwatch:
    """Counts only the time in which the process runs. Read it about once in each STEP: a far longer
    gap is taken for a suspension."""

    STEP = 0.1
    _LONGEST_GAP = 1.0

    def __init__(self) -> None:
        self._elapsed, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        gap = self._read_at - before
        self._elapsed += gap if gap < self._LONGEST_GAP else self.STEP
        return self._elapsed

    def sleep(self, seconds: float) -> None:
        until = self.read() + seconds
        while (left := until - self.read()) > 0:
            time.sleep(min(left, self.STEP))
