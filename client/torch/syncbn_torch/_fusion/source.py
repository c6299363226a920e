"""Compiles a changed copy of a function from its source.

The file may have been edited since it was imported, or an import hook may have changed the code. So
the source counts only if it compiles to the very code that the function has. A file is parsed and
compiled once for that, and each copy is compiled alone, so the cost is linear.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import itertools
import linecache
import pickle
import threading
import warnings
from types import CodeType, FunctionType
from typing import Any, Callable, Dict, Iterator, Tuple

# A function's name and first line.
_Place = Tuple[str, int]
_Codes = Dict[_Place, CodeType]

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
# For the filters of warnings, which all threads share.
_lock = threading.Lock()


class NotFollowed(Exception):
    """Its text goes on from the function's name."""


def _place_of(code: CodeType) -> _Place:
    return code.co_name, code.co_firstlineno


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


def _find_functions(node: ast.AST, scopes: list[Any]) -> Iterator[tuple[_Place, list[Any]]]:
    """Each with the definitions that it is in, and lastly its own."""
    scopes = [*scopes, node] if isinstance(node, _SCOPES) else scopes
    if isinstance(node, ast.FunctionDef):
        yield (
            (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])),
            scopes,
        )
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _find_functions(child, scopes)


class _File:
    def __init__(self, source: str, name: str, flags: int) -> None:
        self._name, self._flags, self._body = name, flags, []
        with contextlib.suppress(SyntaxError, ValueError):
            self._body = ast.parse(source).body
        self._functions = {
            place: (top, scopes) for top in self._body for place, scopes in _find_functions(top, [])
        }
        self._whole = self.compile(self._body)
        self._alone: dict[ast.stmt, _Codes] = {}

    def compile(self, body: list[ast.stmt]) -> _Codes:
        with contextlib.suppress(SyntaxError, ValueError):
            code = compile(ast.Module(body, []), self._name, "exec", self._flags, dont_inherit=True)
            return {_place_of(each): each for each in _nested_in(code)}
        return {}

    def find(self, code: CodeType) -> list[Any] | None:
        place = _place_of(code)
        if place not in self._functions:
            return None
        top, scopes = self._functions[place]
        if self._whole.get(place) == code:
            return scopes
        # A notebook compiles each statement alone. In a file, the imports affect how calls compile.
        if top not in self._alone:
            self._alone[top] = self.compile([top])
        return scopes if self._alone[top].get(place) == code else None


_open = functools.lru_cache(maxsize=16)(_File)


def _find(function: FunctionType) -> tuple[_File, list[Any]]:
    code, names = function.__code__, function.__globals__
    name, flags = code.co_filename, code.co_flags & __future__.annotations.compiler_flag
    # cloudpickle drops the code's file name, and keeps the module's. The cache has the text of a
    # module that has only been edited, and the disk that of a reloaded one.
    paths = name, str(names.get("__file__", name))
    for path, refresh in itertools.product(paths, (bool, linecache.checkcache)):
        refresh(path)
        file = _open("".join(linecache.getlines(path, names)), name, flags)
        scopes = file.find(code)
        if scopes:
            return file, scopes
    if "".join(linecache.getlines(name, names)):
        message = "differs from its file, or is a lambda; if the file was edited, restart or reload"
    else:
        message = "has no source; define it in a file that this process can read"
    raise NotFollowed(message)


def _enclose(node: ast.stmt, scopes: list[Any], free: tuple[str, ...]) -> ast.stmt:
    """In empty copies of its scopes, which give it the same closure and mangle its names alike."""
    names = [ast.Name(name, ast.Store()) for name in free if name != "__class__"]
    for scope in map(copy.copy, reversed(scopes)):
        binds = names and not isinstance(scope, ast.ClassDef)
        scope.body = [ast.Assign(list(names), ast.Constant(None)), node] if binds else [node]
        node = scope
    return ast.fix_missing_locations(node)


def recompile(
    function: FunctionType, change: Callable[[ast.FunctionDef, CodeType], None]
) -> CodeType:
    """The result takes the function's globals and closure, and has its file and line numbers. This
    raises NotFollowed, as `change` may."""
    code, changed = function.__code__, None
    with _lock, warnings.catch_warnings(), contextlib.suppress(RecursionError):
        # Importing the file has given them already.
        warnings.simplefilter("ignore")
        file, (*scopes, node) = _find(function)
        # It is several times as fast as deepcopy.
        node = pickle.loads(pickle.dumps(node))
        change(node, code)
        changed = file.compile([_enclose(node, scopes, code.co_freevars)]).get(_place_of(code))
    if changed is None or changed.co_freevars != code.co_freevars:
        message = "cannot be compiled again"
        raise NotFollowed(message)
    return changed
