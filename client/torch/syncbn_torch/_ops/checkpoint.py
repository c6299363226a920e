"""Activation checkpointing in which the second pass reuses the statistics of the first.

The extension asks the thread's innermost context before each forward call of the library, and tells
it afterwards. That covers a call from a compiled graph too. Checkpoints nest: an outer one's second
pass holds the first pass of an inner one, which records what the outer one recalls.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn
from torch.compiler import is_dynamo_compiling
from torch.utils import checkpoint

from syncbn_torch._compat.dispatcher import is_functionalizing
from syncbn_torch._links.link import Link
from syncbn_torch._native import extension

_current: Callable[[], _Context | None] = extension.get_checkpoint


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _describe(x: Tensor, mask: Tensor | None) -> tuple[object, ...]:
    return tuple(x.shape), x.device, *(() if mask is None else ["masked"])


class _Record:
    def __init__(self, link: Link, input: object, saved: UntypedStorage) -> None:
        self.link, self.input, self.saved = link, input, saved
        self.wants_backward = True


class _Context:
    def __init__(self, calls: list[_Record]) -> None:
        self.calls = calls

    def __enter__(self) -> None:
        self.outer, self.began_in_a_capture = _current(), is_capturing()
        extension.set_checkpoint(self)

    def __exit__(self, *_: object) -> None:
        extension.set_checkpoint(self.outer)
        self.outer = None

    def recall(self, link: Link, x: Tensor, mask: Tensor | None) -> UntypedStorage | None:
        """The statistics for this call, if it repeats an earlier one."""
        if x.is_cuda and is_capturing() and not self.began_in_a_capture:
            message = (
                "a CUDA graph inside a checkpoint would replay one pass in place of the other; "
                "capture or compile the checkpoint as a whole"
            )
            raise ValueError(message)
        second = _second_pass()
        return second.next_call(link, _describe(x, mask)).saved if second else None

    def record(self, link: Link, x: Tensor, mask: Tensor | None, saved: UntypedStorage) -> None:
        second = _second_pass()
        call = (
            second.calls[second.position - 1]
            if second
            else _Record(link, _describe(x, mask), saved)
        )
        context: _Context | None = self
        while context and context is not second:
            context.calls.append(call)
            context = context.outer


class _SecondPass(_Context):
    """It is entered once for each backward pass, and may end before the block does."""

    def __enter__(self) -> None:
        super().__enter__()
        self.position = 0
        self.buffers: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for pairs in self.buffers.values():
            for buffer, copy in pairs:
                buffer.data.copy_(copy)
        self.buffers.clear()

    def next_call(self, link: Link, input: object) -> _Record:
        call = self.calls[self.position] if self.position < len(self.calls) else None
        if call is None or call.link is not link or call.input != input:
            first = f'"{call.link.name.text}" on {call.input}' if call else "no further layer"
            message = (
                f"a checkpoint's second pass calls it on {input}, where the first pass "
                f"called {first}; both passes must take the same path"
            )
            raise ValueError(message)
        self.position += 1
        return call


def _second_pass() -> _SecondPass | None:
    context = _current()
    while not (context is None or isinstance(context, _SecondPass)):
        context = context.outer
    return context


def is_recomputing() -> bool:
    return _second_pass() is not None


def ask_once(wants_backward: Callable[[], bool]) -> bool:
    """For the call that has just been made. A second pass gets the answer of the first."""
    second, context = _second_pass(), _current()
    if second:
        return second.calls[second.position - 1].wants_backward
    answer = wants_backward()
    if context:
        context.calls[-1].wants_backward = answer
    return answer


def undo_second_update(layer: nn.Module) -> None:
    """Call it before anything but the library may update the layer's buffers."""
    second = _second_pass() if not is_dynamo_compiling() and _current() and layer.training else None
    if second and layer not in second.buffers:
        second.buffers[layer] = [(each, each.clone()) for each in layer.buffers(recurse=False)]


@contextlib.contextmanager
def outside_of_checkpoints() -> Iterator[None]:
    """For a call that a second pass will not repeat."""
    context = _current()
    extension.set_checkpoint(None)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            yield
    finally:
        extension.set_checkpoint(context)


def _recompute_all_but_exchanges(
    _context: object, operator: object, *_: object, **__: object
) -> object:
    policy = checkpoint.CheckpointPolicy
    is_ours = getattr(operator, "namespace", None) == "syncbn"
    return policy.MUST_SAVE if is_ours else policy.PREFER_RECOMPUTE


def checkpoint_contexts() -> tuple[Any, Any]:
    """For `checkpoint(block, x, use_reentrant=False, context_fn=checkpoint_contexts)`.

    The block's second pass then normalizes with the statistics of its first. It makes no exchange
    and no reduction, and does not update the running statistics again.
    """
    if is_functionalizing():
        # The compiler takes the checkpoint apart, and only asks what to keep.
        return checkpoint.create_selective_checkpoint_contexts(_recompute_all_but_exchanges)  # type: ignore[no-any-return]
    calls: list[_Record] = []
    return _Context(calls), _SecondPass(calls)
