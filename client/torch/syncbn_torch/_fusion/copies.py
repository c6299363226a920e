"""The rewritten code of functions, each made when its function is first followed."""

from __future__ import annotations

from types import CodeType, FunctionType

from . import guards, source
from .rewrite import rewrite

# By the id of a function's code, which the entry holds: its copy, why it has none, or else None.
known: dict[int, tuple[CodeType | str | None, CodeType]] = {}


def make(function: FunctionType) -> tuple[CodeType | str | None, CodeType]:
    code, result = function.__code__, None
    try:
        result = source.recompile(function, rewrite) if guards.may_follow(function) else None
    except source.NotFollowed as error:
        return known.setdefault(id(code), (f"{function.__qualname__} {error}", code))
    return known.setdefault(id(code), (result, code))


def why_not_followed(function: object) -> str | None:
    """If that has been tried."""
    found = known.get(id(getattr(function, "__code__", None)), (None,))[0]
    return found if isinstance(found, str) else None
