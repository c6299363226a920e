"""Which ranks a layer synchronizes with."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

from syncbn_torch import _pickles

NODE, _ALONE = "node", "alone"


class Scope:
    """Stands for a `process_group` argument. Unlike a ProcessGroup it can be copied and pickled,
    and it does not keep a destroyed one alive. `ranks` is None for all of them."""

    _reference: weakref.ref[dist.ProcessGroup] | None = None

    def __init__(self, name: str, ranks: tuple[int, ...] | None = None) -> None:
        self.name, self.ranks, self.by_node = name, ranks, name == NODE

    @classmethod
    def of(cls, process_group: object) -> Scope:
        if process_group is None or process_group == NODE:
            return cls(NODE if process_group else "world")
        if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
            return cls("none", ())
        if not isinstance(process_group, dist.ProcessGroup):
            message = (
                f'process_group is {process_group!r}; it must be a ProcessGroup, "node" or None'
            )
            raise TypeError(message)
        scope = cls("world")
        if process_group is not dist.group.WORLD:
            ranks = tuple(dist.get_process_group_ranks(process_group))
            scope = cls(f"{process_group.group_name}-{hash(ranks)}", ranks)
        scope._reference = weakref.ref(process_group)
        return scope

    @property
    def process_group(self) -> Any:
        if self.by_node:
            return NODE
        if self.ranks == ():
            return dist.GroupMember.NON_GROUP_MEMBER
        return self._reference() if self._reference else None

    @property
    def is_alone(self) -> bool:
        return self.name == _ALONE

    def is_of(self, group_name: str) -> bool:
        return self.name == f"{group_name}-{hash(self.ranks)}"

    def has_others(self) -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return False
        return dist.get_world_size() > 1 if self.ranks is None else len(self.ranks) != 1

    def __deepcopy__(self, memo: object) -> Scope:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _pickles.reduce_to("scope", self.name, self.ranks)


_pickles.BUILDERS["scope"] = Scope
# For a layer of ours that is to be plain batch norm.
ALONE = Scope(_ALONE, (0,))
