"""The rewritten copies of functions, each made when its function is first followed."""

from __future__ import annotations

from types import CodeType, FunctionType

from . import guards, source
from .rewrite import PASS, rewrite

# By the id of a function's code, which the entry holds: its copy, why it has none, or else None.
_known: dict[int, tuple[CodeType | str | None, CodeType]] = {}


def _rewrite(function: FunctionType) -> tuple[CodeType | str | None, CodeType]:
    code, result = function.__code__, None
    try:
        result = source.recompile(function, rewrite) if guards.may_follow(function) else None
    except source.NotFollowed as error:
        return _known.setdefault(id(code), (f"{function.__qualname__} {error}", code))
    return _known.setdefault(id(code), (result, code))


def copy_for(function: FunctionType, pass_: object) -> FunctionType | str | None:
    """Or why there is none, unless it is a function of PyTorch's or of this package."""
    code = (_known.get(id(function.__code__)) or _rewrite(function))[0]
    if type(code) is not CodeType:
        return code  # type: ignore[return-value]
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    # As a default, it is not counted in the error for a wrong number of arguments.
    defaults = function.__kwdefaults__
    copy.__kwdefaults__ = {**defaults, PASS: pass_} if defaults else {PASS: pass_}
    copy.__qualname__ = function.__qualname__
    return copy


def why_not_followed(function: object) -> str | None:
    """If that has been tried."""
    found = _known.get(id(getattr(function, "__code__", None)), (None,))[0]
    return found if isinstance(found, str) else None
