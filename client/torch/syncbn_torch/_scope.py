"""Which ranks a layer synchronizes with."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

NODE = "node"
ALONE = "alone"


class Scope:
    """Stands for a `process_group` argument. Unlike a ProcessGroup it can be copied and pickled,
    and it does not keep a destroyed one alive."""

    def __init__(self, process_group: Any) -> None:
        self.by_node = isinstance(process_group, str) and process_group == NODE
        self.ranks: tuple[int, ...] | None = None
        self.name = NODE if self.by_node else "world"
        self._reference: Any = None
        if process_group is None or self.by_node:
            return
        if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
            self.ranks, self.name = (), "none"
            return
        if not isinstance(process_group, dist.ProcessGroup):
            message = (
                f'process_group is {process_group!r}; it must be a ProcessGroup, "node" or None'
            )
            raise TypeError(message)
        self._reference = weakref.ref(process_group)
        if process_group is not dist.group.WORLD:
            self.ranks = tuple(dist.get_process_group_ranks(process_group))
            self.name = f"{process_group.group_name}-{hash(self.ranks)}"

    @property
    def process_group(self) -> Any:
        if self.by_node:
            return NODE
        if self.ranks == ():
            return dist.GroupMember.NON_GROUP_MEMBER
        return self._reference() if self._reference else None

    @property
    def is_alone(self) -> bool:
        return self.name == ALONE

    @classmethod
    def alone(cls) -> Scope:
        """For a layer that keeps a synchronized class, but is to be plain batch norm."""
        scope = cls(None)
        scope.ranks, scope.name = (0,), ALONE
        return scope

    def has_others(self) -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return False
        return dist.get_world_size() > 1 if self.ranks is None else len(self.ranks) != 1

    def __deepcopy__(self, memo: Any) -> Scope:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reference": None}
