"""Failures on a GPU. There the host runs ahead, and the kernels write NaN and go on. The host may
then be blocked elsewhere, or replay a graph and never make another call."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from functools import partial
from typing import Callable

from syncbn_torch._errors import SyncBNError
from syncbn_torch._native.library import library

from .group import Group

# For the host to come to its next call, or its next checkpoint.
GRACE = 60.0
_POLL_INTERVAL = 0.1

_lock = threading.Lock()
_groups: set[Group] = set()
_printed: set[Group] = set()
# Those whose failure has filled results with NaN, and since when that is known.
_wrote_nan: dict[Group, tuple[SyncBNError, float]] = {}


def _print(text: str) -> None:
    # Not through sys.stderr, whose lock a blocked thread may hold.
    with contextlib.suppress(OSError):
        os.write(2, f"syncbn: {text}\n".encode())


def _start(target: Callable[..., None] | None, name: str, *arguments: object) -> None:
    threading.Thread(target=target, name=name, args=arguments, daemon=True).start()


def _poll() -> None:
    with _lock:
        for group in _groups - _wrote_nan.keys():
            failure = group.peek()
            if failure and group not in _printed:
                _printed.add(group)
                _print(f"{failure}")
                _start(group.after_failure, "syncbn-failure", partial(_groups.__contains__, group))
            if failure and group.has_written_nan():
                _wrote_nan[group] = failure, time.monotonic()


def _run() -> None:
    while True:
        time.sleep(_POLL_INTERVAL)
        _poll()
        for group, (failure, since) in list(_wrote_nan.items()):
            if not group.failure_was_raised and time.monotonic() - since >= GRACE:
                _print(f"ending the process, which has not noticed that it computes NaN: {failure}")
                os._exit(1)


def watch(group: Group) -> None:
    with _lock:
        if not any(thread.name == "syncbn-watchdog" for thread in threading.enumerate()):
            _start(_run, "syncbn-watchdog")
        _groups.add(group)
        group.is_on_gpu = True


def _raise_if_nan(consequence: str) -> None:
    _poll()
    for group, (failure, _) in list(_wrote_nan.items()):
        group.failure_was_raised = True
        message = f"the model may hold NaN, {consequence}, since: {failure}"
        raise SyncBNError(message, failure.code)


def check_before_saving() -> None:
    if _groups:
        for group in list(_groups):
            group.drain()
        _raise_if_nan("and is not to be saved")


def leave(group: Group) -> None:
    """For a job that forms anew. It has dealt with a failure that it was told of."""
    if group.is_on_gpu:
        group.drain()
        if not group.failure_was_raised:
            _raise_if_nan("and training is not to go on with it")
        with _lock:
            _groups.remove(group)
            _printed.discard(group)
            _wrote_nan.pop(group, None)
    if group.was_captured:
        # A graph may still be replayed. It then writes NaN, and finds its memory there.
        group.abort("its process group was destroyed")
        library.syncbn_leave_at_exit(group.handle, 1)
    else:
        group.leave()


def _forget_all() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _groups.clear()
    _wrote_nan.clear()


os.register_at_fork(after_in_child=_forget_all)
