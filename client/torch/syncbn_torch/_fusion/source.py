"""Compiles a changed copy of a function from its source.

The file may have been edited since it was imported, or an import hook may have changed the code. So
the source counts only if it compiles to the very code that the function has.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import threading
import warnings
from types import CodeType, FunctionType
from typing import Callable, Iterator

# For the filters of warnings, which all threads share.
_lock = threading.Lock()


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> list[ast.stmt]:
    return ast.parse(source).body


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


def _compile(body: list[ast.stmt], like: CodeType) -> CodeType | None:
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.Module(body, []), like.co_filename, "exec", flags, dont_inherit=True)
    place = like.co_name, like.co_firstlineno
    return next((c for c in _nested_in(module) if (c.co_name, c.co_firstlineno) == place), None)


def _recompile(
    code: CodeType, source: str, change: Callable[[ast.FunctionDef, CodeType], bool]
) -> CodeType | None:
    file = _parse(source)
    around = [node for node in file if _first_line(node) <= code.co_firstlineno][-1:]
    # A notebook compiles each statement alone. In a file, the imports affect how calls compile.
    if _compile(around, code) != code and _compile(file, code) != code:
        return None
    around = copy.deepcopy(around)
    for node in ast.walk(around[0]):
        if (
            isinstance(node, ast.FunctionDef)
            and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno)
            and change(node, code)
        ):
            return _compile([ast.fix_missing_locations(around[0])], code)
    return None


def recompile(
    function: FunctionType, change: Callable[[ast.FunctionDef, CodeType], bool]
) -> CodeType | None:
    """The result takes the function's globals and closure, and has its file and line numbers. It is
    None if there is no source, or if `change` returns False."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        with _lock, warnings.catch_warnings():
            # Importing the file has given them already.
            warnings.simplefilter("ignore")
            changed = _recompile(code, source, change)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return changed if changed and changed.co_freevars == code.co_freevars else None
