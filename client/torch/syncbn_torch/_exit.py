"""Leaving a GPU's group when the process ends. The host may be ahead of the GPU. A rank that has
succeeded must wait for its queued exchanges, which the others need, and one that has failed must
not. So the group is left only once the exit status is known."""

from __future__ import annotations

import ctypes
import os
from typing import NoReturn

from ._group import Group
from ._library import NATIVE, library


def leave_at_exit(group: Group) -> None:
    group.take_from_other_threads()
    if group.failure_was_raised:
        library.syncbn_leave_at_exit(group.handle, 1)
        return
    hook = ctypes.CDLL(str(NATIVE / "lib" / "libsyncbn-exit-hook.so")).leave_at_exit
    ctypes.CDLL(None).on_exit(hook, group.handle)
    plain_exit = os._exit

    # This is how a process ends that multiprocessing has forked.
    def leave_and_exit(status: int) -> NoReturn:
        hook(status, group.handle)
        plain_exit(status)

    os._exit = leave_and_exit
