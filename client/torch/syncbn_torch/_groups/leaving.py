"""Leaving the groups when the process ends, and telling the other ranks why."""

from __future__ import annotations

import atexit
import ctypes
import functools
import multiprocessing.util
import os
import sys
from typing import Callable, NoReturn

from syncbn_torch._native.library import NATIVE, library

from .group import Group

_causes: list[BaseException] = []


def _leave_once_the_status_is_known(group: Group) -> None:
    """The host may be ahead of the GPU. A rank that has succeeded must wait for its queued
    exchanges, which the others need, and one that has failed must not."""
    group.take_from_other_threads()
    # The group outlasts the interpreter.
    library.syncbn_set_locator(group.handle, None, None)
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


def leave(group: Group) -> None:
    causes = [getattr(sys, "last_value", None), *_causes, sys.exc_info()[1]]
    cause = next((each for each in causes if each and not isinstance(each, SystemExit)), None)
    if cause:
        group.abort(f"{type(cause).__name__}: {cause}")
    if group.is_on_gpu:
        _leave_once_the_status_is_known(group)
    else:
        group.leave()


def _note_causes_of_exits() -> None:
    """torch.multiprocessing.spawn catches a rank's exception, and calls sys.exit."""
    plain_exit = sys.exit

    @functools.wraps(plain_exit)
    def note_and_exit(status: str | int | None = None) -> NoReturn:
        cause = sys.exc_info()[1]
        _causes[:] = [cause] if status and cause else []
        plain_exit(status)

    sys.exit = note_and_exit


@functools.lru_cache(maxsize=None)
def run_at_exit(function: Callable[[], None], _pid: int) -> None:
    """Once for each process."""
    atexit.register(function)
    if multiprocessing.parent_process():
        # A process that multiprocessing has forked runs no atexit handlers.
        multiprocessing.util.Finalize(None, function, exitpriority=0)
        _note_causes_of_exits()
