"""Runs the user's step again and again on all ranks, each time from the same state."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from syncbn_torch._errors import SyncBNError
from syncbn_torch._groups import daemons, session
from syncbn_torch._links.link import Link
from syncbn_torch._links.names import Name
from syncbn_torch._ops.call import Call
from syncbn_torch._ops.sums import add_up

from .state import Snapshot


class Steps:
    def __init__(self, model: nn.Module, step: Callable[[], object], links: list[Link]) -> None:
        self.model, self.step, self.links = model, step, links
        by_scope = {link.scope.name: link for link in links}
        self.one_link_a_group = [by_scope[name] for name in sorted(by_scope)]
        self._snapshot, self._gatherings = Snapshot(model), 0
        self.gpus = self._snapshot.gpus
        # By a scope's name: its ranks, and a process group of them that only the check uses.
        self.ranks: dict[str, list[int]] = {}
        self.groups: dict[str, Any] = {}

    def meet(self, where: str, links: list[Link] | None = None) -> None:
        """Through the layers' own groups, which tell at once if a rank is doing something else."""
        for link in self.one_link_a_group if links is None else links:
            add_up(
                link,
                Name(f"(check, at {where})"),
                torch.zeros(1, dtype=torch.float64, device="cpu"),
            )

    def gather(self, value: object, merge: Callable[[list[Any]], object] = list) -> Any:
        self._gatherings += 1
        return session.gather(value, merge, f"syncbn-check-{self._gatherings}", "check()")

    def any(self, answer: bool) -> bool:
        return any(self.gather(answer))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            self.meet("its start")
        except SyncBNError as error:
            message = f"all ranks must call check() together, but: {error}"
            raise SyncBNError(message, error.code) from None
        with contextlib.ExitStack() as endings:
            endings.callback(self._snapshot.restore, with_gradients=True)
            self._make_groups(endings)
            yield

    def _make_groups(self, endings: contextlib.ExitStack) -> None:
        """Every rank must make every group."""
        hosts, own = self.gather(daemons.boot_id()), dist.get_rank()
        for link in self.one_link_a_group:
            ranks = link.scope.ranks or range(len(hosts))
            self.ranks[link.scope.name] = [
                rank for rank in ranks if hosts[rank] == hosts[own] or not link.scope.by_node
            ]
        for members in sorted(
            {tuple(each) for all_ in self.gather([*self.ranks.values()]) for each in all_}
        ):
            group = dist.new_group(list(members))
            if own in members:
                endings.callback(dist.destroy_process_group, group)
            self.groups.update(
                (name, group) for name, each in self.ranks.items() if tuple(each) == members
            )

    @contextlib.contextmanager
    def observed_by(self, observer: Callable[[Call], Tensor]) -> Iterator[None]:
        try:
            for link in self.links:
                link.observer = observer
            yield
        finally:
            for link in self.links:
                link.observer = None

    def settle(self) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)

    def prepare(self) -> None:
        self._snapshot.restore(with_gradients=False)
        self.settle()
        self.meet("the start of a step")

    def run(self) -> float:
        """Returns its seconds."""
        self.prepare()
        began = time.perf_counter()
        self.step()
        self.settle()
        return time.perf_counter() - began
