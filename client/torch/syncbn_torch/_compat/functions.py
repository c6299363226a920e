"""Whether a function is still PyTorch's own, or a tool has wrapped it."""

from __future__ import annotations

import dis
from types import FunctionType, ModuleType
from typing import Any, Iterator

_NATIVE = type(len), type(str.join)


def home_of(function: object) -> str:
    """A wrapper may have copied `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_native(function: Any, name: str) -> bool:
    return type(function) in _NATIVE and function.__name__ == name


def is_pytorchs(function: object) -> bool:
    """False for a replacement that was put there before this package was imported."""
    return type(function) in _NATIVE or home_of(function).startswith("torch.nn.")


def find_callees(function: Any, name: str) -> Iterator[tuple[object, str]]:
    """Where one that is written in Python finds its operators, as relu finds torch.relu_."""
    owner, stem = None, name.rstrip("123d")
    for each in dis.get_instructions(function) if type(function) is FunctionType else ():
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(owner, ModuleType):
            if stem in each.argval:
                yield owner, each.argval
            owner = getattr(owner, each.argval, None)
        else:
            owner = function.__globals__.get(each.argval) if each.opname == "LOAD_GLOBAL" else None
