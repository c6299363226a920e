"""Uneven numbers of steps, with torch.distributed.algorithms.Join.

A rank that has run out of data shadows DistributedDataParallel's collectives, and blocks in them
while the others are still in their layers. So it sits out on a thread of its own. That must begin
before DistributedDataParallel's hook runs, and Join offers no call at that moment. So this
patches Join's __init__ and __exit__.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from syncbn_torch._groups.session import close_old_groups, session_for
from syncbn_torch._links.link import Layer, layers_in
from syncbn_torch._links.names import Name
from syncbn_torch._native import extension


def _copy_to_host(buffer: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if buffer is None else buffer.detach().to("cpu", dtype, copy=True).contiguous()


class _Sitter(threading.Thread):
    """Sits out in one group. It works on copies, since the buffers may be broadcast meanwhile."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        super().__init__(name="syncbn-sitter", daemon=True)
        self.scope = next(iter(layers.values()))._syncbn.scope
        self.failure: BaseException | None = None
        self.buffers = {
            Name(path).encoded: (layer.running_mean, layer.running_var, layer.num_batches_tracked)
            for path, layer in layers.items()
            if layer.running_mean is not None and not nn.parameter.is_lazy(layer.running_mean)
        }
        self.copies = {
            name: tuple(map(_copy_to_host, own, (torch.float64, torch.float64, torch.int64)))
            for name, own in self.buffers.items()
        }

    def run(self) -> None:
        try:
            session = session_for(self.scope, "its first layer, or the end of Join")
            extension.sit_out(session.group, tuple(self.copies.items()))
            session.begin_next()
        except Exception as failure:  # noqa: BLE001
            self.failure = failure

    def finish(self) -> None:
        self.join()
        if self.failure:
            raise self.failure
        for name, own in self.buffers.items():
            for buffer, copy in zip(own, self.copies[name]):
                if buffer is not None and copy is not None:
                    buffer.data.copy_(copy)


def _start_sitters(models: list[nn.Module]) -> list[_Sitter]:
    by_scope: dict[str, dict[str, Layer]] = {}
    for path, layer in layers_in(nn.ModuleList(models)):
        if layer._syncbn.scope.has_others():
            by_scope.setdefault(layer._syncbn.scope.name, {})[path] = layer
    sitters = [_Sitter(layers) for layers in by_scope.values()]
    for sitter in sitters:
        # On its thread, it would wait for the collectives that this one is about to shadow.
        close_old_groups(sitter.scope)
    for sitter in sitters:
        sitter.start()
    return sitters


class _Joinable(Joinable, JoinHook):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.sitters: list[_Sitter] = []

    def join_hook(self, **kwargs: object) -> JoinHook:
        self.sitters = []
        return self

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return getattr(self.model, "join_process_group", dist.group.WORLD)

    def main_hook(self) -> None:
        for sitter in self.sitters:
            if sitter.failure:
                raise sitter.failure

    def post_hook(self, is_last_joiner: bool) -> None:
        for sitter in self.sitters:
            sitter.finish()


@functools.lru_cache(maxsize=None)
def _patch_join() -> None:
    plain_init, plain_exit = Join.__init__, Join.__exit__

    @functools.wraps(plain_init)
    def init(
        self: Any,
        joinables: list[Joinable],
        enable: bool = True,
        throw_on_early_termination: bool = False,
        **kwargs: object,
    ) -> None:
        plain_init(self, joinables, enable, throw_on_early_termination, **kwargs)
        sits_out = enable and not throw_on_early_termination
        self._syncbn = [each for each in joinables if isinstance(each, _Joinable) and sits_out]

    @functools.wraps(plain_exit)
    def sit_out_and_exit(self: Any, kind: Any, value: Any, traceback: Any) -> object:
        ours = getattr(self, "_syncbn", [])
        if kind or not ours:
            return plain_exit(self, kind, value, traceback)
        # One hook for all models, since a rank sits out once in each group.
        ours[-1].sitters = _start_sitters([each.model for each in ours])
        try:
            return plain_exit(self, kind, value, traceback)
        except Exception:
            # A collective that broke off is the effect, and this is the cause.
            ours[-1].main_hook()
            raise

    Join.__init__, Join.__exit__ = init, sit_out_and_exit  # type: ignore[method-assign,assignment]


def joinable(model: nn.Module) -> Joinable:
    """For `with Join([ddp, joinable(model)])`. A rank that leaves the block early counts as empty
    until all have left it, and then all hold the same running statistics."""
    _patch_join()
    return _Joinable(model)
