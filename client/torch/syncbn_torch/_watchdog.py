"""Failures on a GPU. There the host runs ahead, and the kernels write NaN and go on. The host may
then be blocked elsewhere, or replay a graph and never make another call."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time

import torch

from ._group import Group
from ._library import SyncBNError

# For the host to come to its next call, or its next checkpoint.
GRACE = 60.0
_LOOK_EVERY = 0.1

_lock = threading.Lock()
devices: dict[Group, torch.device] = {}
_failures: dict[Group, tuple[SyncBNError, float]] = {}


def _say(text: str) -> None:
    # Not through sys.stderr, whose lock a blocked thread may hold.
    with contextlib.suppress(OSError):
        os.write(2, f"syncbn: {text}\n".encode())


def _look() -> None:
    with _lock:
        for group in devices:
            failure = None if group in _failures else group.peek()
            if failure:
                _failures[group] = failure, time.monotonic()
                _say(f"{failure}")


def fail_if_unnoticed(grace: float = 0) -> None:
    for group, (failure, since) in list(_failures.items()):
        if not group.failure_was_raised and time.monotonic() - since >= grace:
            _say(f"ending the process, since its results are NaN and it has not noticed: {failure}")
            if not grace:
                sys.stdout.flush()
            os._exit(1)


def _patrol() -> None:
    while True:
        time.sleep(_LOOK_EVERY)
        _look()
        fail_if_unnoticed(GRACE)


def watch(group: Group, device: torch.device) -> None:
    with _lock:
        if not any(thread.name == "syncbn-watchdog" for thread in threading.enumerate()):
            threading.Thread(target=_patrol, name="syncbn-watchdog", daemon=True).start()
        devices[group] = device


def _catch_up() -> None:
    for device in set(devices.values()):
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)
    _look()


def check_before_saving() -> None:
    if devices:
        _catch_up()
    for group, (failure, _) in list(_failures.items()):
        group.failure_was_raised = True
        message = f"the model may hold NaN, and is not to be saved, since: {failure}"
        raise SyncBNError(message, failure.code)


def leave(group: Group) -> None:
    if group in devices:
        with contextlib.suppress(RuntimeError):
            _catch_up()
        with _lock:
            del devices[group]
    group.leave()


def forget_failures() -> None:
    """A job that has formed anew has dealt with those that it was told of."""
    for group in [group for group in _failures if group.failure_was_raised and not group.handle]:
        del _failures[group]


def _forget_all() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    devices.clear()
    _failures.clear()


os.register_at_fork(after_in_child=_forget_all)
