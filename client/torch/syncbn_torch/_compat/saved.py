"""The tensors that autograd's nodes have saved. PyTorch 2.4 cannot show their hooks."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Sequence

from torch import Tensor

from . import Feature

RECOMPUTATION = Feature("no output is recomputed", warns=False, since="2.11")

for _name in ("data", "unpack_hook"):
    RECOMPUTATION.find(f"torch._C:_autograd.SavedTensor.{_name}", inspect.isdatadescriptor)
RECOMPUTATION.find("torch:Tensor._version", inspect.isdatadescriptor)


@functools.lru_cache(maxsize=1024)
def _names_in(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def slots_of(node: object) -> Sequence[Any]:
    """Each has `register_hooks`. Looking at one runs no hook."""
    slots: list[Any] = []
    kind: Any = type(node)
    # After a backward pass, a list of them is refused.
    with contextlib.suppress(RuntimeError):
        for name in _names_in(kind):
            found = getattr(node, name)
            slots += found if isinstance(found, tuple) else [found]
    return slots


def tensor_in(slot: Any) -> Tensor | None:
    """None if it has none, or if it has hooks."""
    return None if slot.unpack_hook else slot.data


def version_of(tensor: Tensor) -> int:
    return tensor._version
