"""This process's groups, and the names that its layers have in them."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import itertools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections import Counter
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from . import _watchdog
from ._bulletin import Bulletin
from ._exit import leave_at_exit
from ._group import Group
from ._library import LAYER_NAME_SIZE, SyncBNError
from ._rendezvous import meet
from ._scope import Scope

_DEFAULT_TIMEOUT = 1800.0
_world = dist.distributed_c10d._world


class Session:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.world: Any = weakref.ref(dist.group.WORLD)
        self.uses: Counter[str] = Counter()


_sessions: dict[str, Session] = {}
_opening: dict[str, threading.Lock] = {}


def _choose_timeout(scope: Scope) -> float:
    text = os.environ.get("SYNCBN_TIMEOUT")
    if text:
        try:
            if float(text) > 0:
                return float(text)
        except ValueError:
            pass
        message = f'SYNCBN_TIMEOUT is "{text}"; it must be a number of seconds above 0'
        raise SyncBNError(message)
    process_group: Any = (not scope.by_node and scope.process_group) or dist.group.WORLD
    for device in process_group._device_types:
        options = getattr(process_group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            # Ours must run out first, since its error names the cause.
            return 0.95 * float(options._timeout.total_seconds())  # type: ignore[union-attr]
    return _DEFAULT_TIMEOUT


def _open(scope: Scope, purpose: str) -> Session:
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = range(size) if scope.ranks is None else scope.ranks
    if rank not in ranks or max(ranks) >= size:
        message = f"rank {rank} of {size} came to {purpose}, whose process_group has {list(ranks)}"
        raise SyncBNError(message)
    store = dist.distributed_c10d._get_default_store()
    timeout = _choose_timeout(scope)
    bulletin = Bulletin(store, f"syncbn/{scope.name}", ranks.index(rank), len(ranks), timeout)
    group = meet(bulletin, store, by_node=scope.by_node, timeout=timeout, purpose=purpose)
    if not _sessions:
        atexit.register(_leave_all)
        # A process that multiprocessing has forked runs no atexit handlers.
        multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)
    return Session(group)


def session_for(scope: Scope, purpose: str) -> Session:
    with _opening.setdefault(scope.name, threading.Lock()):
        session = _sessions.get(scope.name)
        if session and session.world() is dist.group.WORLD:
            return session
        if session:
            _watchdog.leave(session.group)
        session = _sessions[scope.name] = _open(scope, purpose)
        return session


def _leave_all() -> None:
    uncaught = getattr(sys, "last_value", None)
    while _sessions:
        group = _sessions.popitem()[1].group
        if uncaught:
            group.abort(f"{type(uncaught).__name__}: {uncaught}")
        if group in _watchdog.groups:
            leave_at_exit(group)
        else:
            group.leave()


def _forget_all() -> None:
    _opening.clear()
    for session in _sessions.values():
        session.world = type(None)
    _sessions.clear()


os.register_at_fork(after_in_child=_forget_all)


def daemon_socket() -> str | None:
    """This rank's daemon, for `syncbnctl --socket`. None before the first exchange."""
    return next((session.group.socket for session in _sessions.values()), None)


def fit_name(name: str) -> bytes:
    encoded = name.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(encoded) < LAYER_NAME_SIZE:
        return encoded
    digest = hashlib.sha256(encoded).hexdigest()[:16].encode()
    return digest + b"..." + encoded[-(LAYER_NAME_SIZE - len(digest) - 4) :]


class Link:
    """One layer's identity. Two models, or a model and its copy, have the same paths, and ranks may
    build different extra modules. So a layer is known by its path and, if others have used that
    path before it, by its place in that order. A copy starts afresh."""

    _by_key: ClassVar[weakref.WeakValueDictionary[str, Link]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, scope: Scope, path: str) -> None:
        self.scope, self.path = scope, path
        self.session: Any = None
        self.layer: Any = None  # as last packed
        # For an operator, which takes no Python objects.
        self.key = f"{path}/{next(self._numbers)}"
        self._by_key[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.scope, self.path)

    @classmethod
    def by_key(cls, key: str) -> Link:
        if key not in cls._by_key:
            message = f'the graph trains layer "{key}", which this process does not have'
            raise SyncBNError(message, "STATE")
        return cls._by_key[key]

    def is_connected(self) -> bool:
        return self.session is not None and self.session.world() is (_world.default_pg or False)

    def connect(self) -> Group:
        if not self.is_connected():
            self._enter()
        return self.group

    def _enter(self) -> None:
        path = self.path or "SyncBatchNorm"
        session = session_for(self.scope, f'layer "{path}"')
        session.uses[path] += 1
        self.name = fit_name(f"{path}#{session.uses[path]}" if session.uses[path] > 1 else path)
        self.name_address: Any = ctypes.cast(ctypes.c_char_p(self.name), ctypes.c_void_p).value
        self.session, self.group, self.layer = session, session.group, None


# Makes an output need a gradient where nothing else on this rank does.
with torch.inference_mode(mode=False):
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)
