"""The `masked` and `local` blocks that a thread is in.

A checkpoint runs layers again during the backward pass, when their blocks may have ended, and on a
GPU in another thread. So each checkpoint records the state that it began with, and gets it back.
"""

from __future__ import annotations

import functools
import threading
from typing import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from syncbn_torch._compat import autograd, compiler


class _State:
    def __init__(self, masks: tuple[Tensor, ...], is_local: bool, outer: _State | None) -> None:
        self.masks, self.is_local, self.outer = masks, is_local, outer


class _Thread(threading.local):
    def __init__(self) -> None:
        self.state: _State | None = None


_thread = _Thread()
_open: set[_State] = set()  # of all threads
# Until a block has been made, a layer need not look for one.
are_used = False


class Block:
    """What it is given as None stays as it is outside."""

    def __init__(self, masks: tuple[Tensor, ...] | None, is_local: bool | None) -> None:
        global are_used
        _prepare()
        self._masks, self._is_local, are_used = masks, is_local, True

    @compiler.disable_if_old
    def __enter__(self) -> None:
        masks = current_masks() if self._masks is None else self._masks
        stays_local = is_local() if self._is_local is None else self._is_local
        _thread.state = _State(masks, stays_local, _thread.state)
        if not is_dynamo_compiling():
            _open.add(_thread.state)

    @compiler.disable_if_old
    def __exit__(self, *_: object) -> None:
        state = _thread.state
        assert state is not None
        _thread.state = state.outer
        if not is_dynamo_compiling():
            _open.discard(state)


class local(Block):
    """Inside this block, each layer uses its own batch, as plain batch norm does. Its backward pass
    involves no other rank either, wherever that runs. It holds for the thread that enters it."""

    def __init__(self) -> None:
        super().__init__(None, True)


def current_masks() -> tuple[Tensor, ...]:
    return () if _thread.state is None else _thread.state.masks


@compiler.disable_if_old
def is_local() -> bool:
    return _thread.state is not None and _thread.state.is_local


def are_masks_elsewhere() -> bool:
    """Whether only another thread is in a block, and has masks."""
    return _thread.state is None and any(state.masks for state in [*_open])


def _capture() -> tuple[()] | tuple[tuple[Tensor, ...], bool]:
    return (current_masks(), is_local()) if _thread.state else ()


def _run_with(
    state: tuple[()] | tuple[tuple[Tensor, ...], bool],
    function: Callable[..., object],
    *args: object,
) -> object:
    if not (state or _thread.state):
        return function(*args)
    with Block(*(state or ((), False))):
        return function(*args)


@functools.lru_cache(maxsize=None)
def _follow_functions() -> None:
    autograd.BLOCKS.require()
    autograd.carry_into_functions(_capture, _run_with)


@compiler.run_while_tracing
def _prepare() -> None:
    _follow_functions()


def follow_checkpoints() -> None:
    """This cannot wait for the first block, which may be inside a checkpoint."""
    autograd.carry_into_checkpoints(_capture, _run_with)
