"""This process's groups: one for each scope, from its first synchronized layer on."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import weakref
from typing import Any, Callable

import torch.distributed as dist

from _syncbn_environment import check_variables
from syncbn_torch import _compat
from syncbn_torch._compat import distributed, reducer
from syncbn_torch._errors import SyncBNError
from syncbn_torch._native import extension
from syncbn_torch._native.library import check

from . import collectives, daemons, leaving, support, watchdog
from .group import Group
from .rendezvous import meet
from .scope import Scope
from .store import StoreGroup, innermost
from .timeout import choose_timeout


class Session:
    """A stretch of a group's life in which every rank has seen all of its calls. What the ranks
    learn from those calls, such as the layers' names, holds only for their session."""

    def __init__(self, scope: Scope, group: Group, round_: str, number: int = 0) -> None:
        # It holds no store, whose server would then outlast the process group.
        self.scope, self.group, self.round, self._number = scope, group, round_, number
        self.formed_in: Callable[[], object] = weakref.ref(dist.group.WORLD)
        self.has_expired = self.is_destroyed = False

    def first_proposal(self, key: str, own: list[str]) -> list[str]:
        """That of the first rank to come. It is not encrypted, and waits for no rank."""
        # The store's process may have ended already.
        with contextlib.suppress(RuntimeError):
            store, key = distributed.default_store(), f"{self.round}/{self._number}/{key}"
            return list(json.loads(store.compare_set(key, "", json.dumps(own))))
        return own

    def begin_next(self) -> None:
        """For all ranks, when some of them may have missed calls."""
        self.has_expired = True
        _sessions[self.scope.name] = Session(self.scope, self.group, self.round, self._number + 1)


_sessions: dict[str, Session] = {}
_opening: dict[str, threading.Lock] = {}
# In the store, once a group without rank 0 has begun to form.
_ELSEWHERE = "syncbn/elsewhere"


def _members(scope: Scope, topic: str, purpose: str) -> StoreGroup:
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = range(size) if scope.ranks is None else scope.ranks
    if rank not in ranks or max(ranks) >= size:
        message = f"rank {rank} of {size} came to {purpose}, whose process_group has {list(ranks)}"
        raise SyncBNError(message)
    store, timeout = distributed.default_store(), choose_timeout(scope)
    if type(innermost(store)) is dist.Store:  # type: ignore[attr-defined]
        message = (
            "the ranks meet through torch.distributed's store, and the MPI backend has none; "
            "call init_process_group with gloo or nccl, and make the MPI group with new_group"
        )
        raise SyncBNError(message, "STATE")
    return StoreGroup(store, f"{topic}/{scope.name}", ranks.index(rank), len(ranks), timeout)


def gather(value: object, merge: Callable[[list[Any]], object], topic: str, purpose: str) -> Any:
    """What rank 0 makes of every rank's value, through the store and JSON. Two gatherings in a row
    need different topics."""
    members = _members(Scope.of(None), topic, purpose)
    return members.agree(value, lambda values: [[merge(values)]] * len(values), purpose)[0]


def _open(scope: Scope, purpose: str) -> Session:
    support.require_build()
    check(check_variables())
    members = _members(scope, "syncbn", purpose)
    _compat.warn_of_what_is_off()
    if dist.get_rank() == min(scope.ranks or [0]) > 0:
        members.store.add(_ELSEWHERE, 1)
    group = meet(members, by_host=scope.by_node, purpose=purpose)
    leaving.run_at_exit(_leave_all, os.getpid())
    group.after_failure = functools.partial(collectives.follow, members.round)
    return Session(scope, group, members.round)


def has_formed_without_rank_0() -> bool:
    return bool(distributed.default_store().add(_ELSEWHERE, 0))


def current_group(scope: Scope) -> Group | None:
    session = _sessions.get(scope.name)
    return session.group if session and extension.is_current(session) else None


def _close(session: Session) -> None:
    session.has_expired = True
    watchdog.leave(session.group)
    del _sessions[session.scope.name]


def close_old_groups(scope: Scope) -> None:
    """Those that end when the scope's next group forms. It may wait for the whole device."""
    if not current_group(scope):
        for session in list(_sessions.values()):
            if session.is_destroyed or session.scope.name == scope.name:
                _close(session)


def session_for(scope: Scope, purpose: str) -> Session:
    with _opening.setdefault(scope.name, threading.Lock()):
        if not current_group(scope):
            close_old_groups(scope)
            _sessions[scope.name] = _open(scope, purpose)
        return _sessions[scope.name]


def _meet(sessions: list[Session], topic: str, *, flag: bool = False) -> bool:
    """Waits until all ranks have come, unless they cannot. Returns whether any has set the flag.
    Two meetings in a row need different topics."""

    def check() -> None:
        for session in sessions:
            collectives.raise_if_out_of_step(session.round)

    for session in sessions:
        members = _members(session.scope, topic, "reset()")
        members.while_waiting = check
        flag = members.agree(flag, lambda flags: [any(flags)] * len(flags), "reset()")
    check()
    return flag


def reset() -> bool:
    """Lets training go on after a failure. Every rank calls it, and then starts a step anew.

    It leaves this process's groups, which fails any rank that still waits in a layer, and forms
    them again. Returns whether the failure had filled results on any rank's GPU with NaN, which an
    optimizer's step may have carried into the model. If the failure has left PyTorch's collectives
    out of step, it raises on every rank.
    """
    # In one order, since groups may share ranks.
    sessions = sorted(_sessions.values(), key=lambda session: session.scope.name)
    if any(session.group.was_captured for session in sessions):
        message = "CUDA graphs would go on replaying the old group; restart the job instead"
        raise SyncBNError(message, "STATE")
    world = dist.group.WORLD or False
    lasting = [each for each in sessions if not each.is_destroyed and each.formed_in() is world]
    for session in lasting:
        collectives.declare(session.round)
    # Nothing may wait for the device until all work on it is known to end.
    with contextlib.ExitStack() as endings:
        for session in sessions:
            session.has_expired = True
            endings.enter_context(session.group.ending())
        _meet(lasting, "syncbn-reset")
    reducer.forget_the_step()
    wrote_nan = any(session.group.has_written_nan() for session in sessions)
    for session in sessions:
        _close(session)
    # All ranks get one answer, or only some of them would go back to a checkpoint.
    wrote_nan = _meet(lasting, "syncbn-nan", flag=wrote_nan)
    for session in lasting:
        session_for(session.scope, "reset()")
    return wrote_nan


def _end_destroyed(group_name: str | None) -> None:
    """A rank that is failing must not wait for its GPU. So a group that has used one ends when the
    next is formed, or with the process."""
    for session in list(_sessions.values()):
        if group_name is None or session.scope.is_of(group_name):
            session.has_expired = session.is_destroyed = True
            if not session.group.is_on_gpu:
                leaving.leave(_sessions.pop(session.scope.name).group)


def _leave_all() -> None:
    while _sessions:
        leaving.leave(_sessions.popitem()[1].group)


def _forget_all() -> None:
    _opening.clear()
    while _sessions:
        _sessions.popitem()[1].has_expired = True


os.register_at_fork(after_in_child=_forget_all)
distributed.after_destroying(_end_destroyed)


def daemon_socket() -> str | None:
    """This rank's daemon, for `syncbnctl --socket`. None before the first exchange."""
    return next((session.group.socket for session in _sessions.values()), None)


def daemon_is_private() -> bool:
    """Whether this job has started it."""
    socket = daemon_socket()
    return socket is not None and socket != daemons.service_socket()
