"""Rewrites a function so that its local variables may hold a deferred norm in place of a tensor.

The copy has the same statements in the same order. It takes one more argument, a Pass of
deferral.py, which it asks before each call, addition and attribute look-up:

    out = self.bn(out)       out = P.call(P.get(self, "bn"), out)
                             if out is P.pending: P.hold(lambda: out)
    out += x                 out = P.call(P.add_to, out, P.keep(x))
    return out * x           return P.plain(out) * P.plain(x)

Every other operation gets its operands from `real` or `plain`, which run the deferred norm first.
So no other code ever sees one, or runs while one is outstanding. The lambda gives the Pass the
variable's cell, into which it then puts the norm's output.

Reading a variable that will be read again goes through `keep`, which counts the references. The
`live` arguments below are the variables that may be read later.
"""

from __future__ import annotations

import ast
import sys
from collections import Counter
from types import CodeType
from typing import Any, FrozenSet

from .source import NotFollowed

PASS = "_syncbn_pass"
TENSOR_METHODS = frozenset(("add", "add_", "relu", "relu_"))

Names = FrozenSet[str]

# These reach local variables without naming them, or let other code run in mid-function.
_REFUSED_NAMES = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace", "_getframe"}
_KEYWORDS = {
    **{kind: kind.lower() for kind in ("Global", "Nonlocal", "Yield", "Match")},
    "YieldFrom": "yield",
    "ClassDef": "class",
    "TypeAlias": "type",
}
_INQUIRIES = "len", "getattr", "hasattr", "isinstance"
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def _names_in(*nodes: ast.AST) -> Names:
    return frozenset(n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))


def _count_names(*nodes: ast.AST) -> Counter[str]:
    return Counter(n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))


def _of_the_pass(name: str, place: Any) -> ast.expr:
    """It is all on the first line, since a method's call is given the last line of its name."""
    node = ast.Attribute(ast.Name(PASS, ast.Load()), name, ast.Load())
    for part in (node, node.value):
        part.lineno = part.end_lineno = place.lineno
        part.col_offset = part.end_col_offset = place.col_offset
    return node


def _ask(method: str, place: ast.AST, *args: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(_of_the_pass(method, place), list(args), []), place)


def _add(name: str, place: ast.AST, operands: list[ast.expr]) -> ast.Call:
    return _ask("call", place, _of_the_pass(name, place), *operands)


def _place_of_name(node: Any, attribute: ast.expr) -> ast.AST:
    """In a chain over several lines, Python reports each attribute and each call of a method at its
    name."""
    place = ast.copy_location(ast.Pass(), node)
    is_chained = isinstance(attribute, ast.Attribute) and attribute.end_lineno != attribute.lineno
    if is_chained and sys.version_info >= (3, 10):
        place.lineno, place.col_offset = attribute.end_lineno or node.lineno, 0
    return place


def _look_up(method: str, node: ast.Attribute, owner: ast.expr) -> ast.expr:
    return _ask(method, _place_of_name(node, node), owner, ast.Constant(node.attr))


def _give_cell(name: str, place: ast.AST) -> ast.stmt:
    no_arguments = ast.arguments([], [], None, [], [], None, [])
    give = _ask("hold", place, ast.Lambda(no_arguments, ast.Name(name, ast.Load())))
    test = ast.Compare(ast.Name(name, ast.Load()), [ast.Is()], [_of_the_pass("pending", place)])
    return ast.copy_location(ast.If(test, [ast.Expr(give)], []), place)


def _flush(place: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_ask("flush", place)), place)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


def _reassign(name: str, method: str, place: ast.AST) -> ast.stmt:
    return _assign(name, _ask(method, place, ast.Name(name, ast.Load())))


def _is_a_look_up(node: ast.AST) -> bool:
    """A private name is mangled only where it is written as an attribute."""
    return (
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Load)
        and not node.attr.startswith("__")
    )


def _key_of(node: Any) -> Any:
    """Python 3.8 has a node around it."""
    return node.slice.value if type(node.slice).__name__ == "Index" else node.slice


def _is_an_item(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(_key_of(node), (ast.Name, ast.Constant))


def _is_a_simple_call(node: ast.AST) -> bool:
    """A call that passes no tensor stays as it is, which super() needs."""
    if not isinstance(node, ast.Call):
        return False
    if any(isinstance(a, ast.Starred) for a in node.args) or not all(k.arg for k in node.keywords):
        return False
    if isinstance(node.func, ast.Attribute) and node.func.attr in TENSOR_METHODS:
        return True
    return bool(node.args) and not isinstance(node.args[0], (ast.Constant, ast.JoinedStr))


def _is_a_sum(node: ast.AST) -> bool:
    return isinstance(node, (ast.BinOp, ast.AugAssign)) and isinstance(node.op, ast.Add)


def _may_run_a_norm(node: ast.AST) -> bool:
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(getattr(call.func, "id", None) not in _INQUIRIES for call in calls)


def _compares_with_none(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Compare)
        and [type(op) for op in node.ops] in ([ast.Is], [ast.IsNot])
        and isinstance(node.comparators[0], ast.Constant)
        and node.comparators[0].value is None
    )


class _Rewriter:
    def __init__(self, locals_: Names) -> None:
        # The variables that may hold a deferred norm.
        self.locals = locals_
        self._blocks = 0

    def _is_local(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.locals

    def _read(self, node: Any, live: Names, method: str | None = None) -> ast.expr:
        """A name or a chain of attributes, whose value then goes through `method`."""
        chain = []
        while _is_a_look_up(node):
            chain.append(node)
            node = node.value
        # Each of these makes a deferred norm real, so its references need no counting.
        guarded = node if isinstance(node, ast.Name) else self.deferrable(node, live)
        for link in reversed(chain):
            guarded = _look_up("get", link, guarded)
        return _ask(method, guarded, guarded) if method else guarded

    # Expressions

    def deferrable(self, node: Any, live: Names) -> ast.expr:
        """Its value may be a deferred norm."""
        if isinstance(node, ast.Name):
            return _ask("keep", node, node) if node.id in live & self.locals else node
        if _is_a_look_up(node):
            return self._read(node, live)
        if _is_a_simple_call(node):
            return self._call(node, live)
        if _is_a_sum(node):
            return _add("add", node, self._operands([node.left, node.right], live))
        if _is_an_item(node):
            # The key is a name or a constant, so it can be read twice.
            node.value = _ask("index", node, *self._operands([node.value, _key_of(node)], live))
            return node  # type: ignore[no-any-return]
        if isinstance(node, ast.IfExp):
            node.test = self.condition(node.test, live | _names_in(node.body, node.orelse))
            node.body, node.orelse = (self.deferrable(n, live) for n in (node.body, node.orelse))
            return node
        return self.real(node, live)  # type: ignore[no-any-return]

    def _operands(self, nodes: list[ast.expr], live: Names) -> list[ast.expr]:
        each = [_names_in(node) for node in nodes]
        counts = Counter(name for names in each for name in names)
        live |= {name for name, count in counts.items() if count > 1}
        return [self.deferrable(node, live) for node in nodes]

    def _call(self, node: ast.Call, live: Names) -> ast.expr:
        callee, values = node.func, [*node.args, *(keyword.value for keyword in node.keywords)]
        of_callee, of_values = _names_in(callee), _names_in(*values)
        if isinstance(callee, ast.Attribute) and callee.attr in TENSOR_METHODS:
            owner = self.deferrable(callee.value, live | of_values)
            callee = _look_up("method", callee, owner)
        elif not isinstance(callee, ast.Name):
            callee = self.deferrable(callee, live | of_values)
        values = self._operands(values, live | of_callee)
        call = _ask("call", _place_of_name(node, node.func), callee, *values[: len(node.args)])
        call.keywords = [
            ast.keyword(keyword.arg, value)
            for keyword, value in zip(node.keywords, values[len(node.args) :])
        ]
        return call

    def condition(self, node: Any, live: Names) -> Any:
        live |= _names_in(node)
        if isinstance(node, ast.BoolOp):
            node.values = [self.condition(value, live) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self.condition(node.operand, live)
        elif isinstance(node, ast.Name) or _is_a_look_up(node):
            return self._read(node, live, "truth")
        else:
            return self.real(node, live)
        return node

    def real(self, node: Any, live: Names) -> Any:
        """Neither its value nor any operand in it is a deferred norm."""
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            return self._with_real_parts(node, live)
        if isinstance(node, ast.Name) or _is_a_look_up(node):
            return self._read(node, live, "plain")
        if (
            _is_a_simple_call(node)
            or _is_an_item(node)
            or (isinstance(node, ast.BinOp) and _is_a_sum(node))
        ):
            real = "real_in_a_block" if self._blocks else "real"
            method = real if _may_run_a_norm(node) else "plain"
            return _ask(method, node, self.deferrable(node, live))
        if _compares_with_none(node):
            if not isinstance(node.left, ast.Name):
                node.left = self.deferrable(node.left, live)
            return node
        if isinstance(node, _COMPREHENSIONS):
            first = _ask("flush", node)
            parts = self._with_real_parts(node, self.locals)
            return ast.copy_location(ast.BoolOp(ast.Or(), [first, parts]), node)
        return self._with_real_parts(node, live)

    def _with_real_parts(self, node: Any, live: Names) -> Any:
        if live != self.locals:
            live |= {name for name, count in _count_names(node).items() if count > 1}
        for field, part in ast.iter_fields(node):
            if field in ("annotation", "returns", "type_params") or (
                field == "body" and isinstance(node, _FUNCTIONS)
            ):
                continue
            if isinstance(part, ast.AST):
                setattr(node, field, self.real(part, live))
            elif isinstance(part, list) and part and isinstance(part[0], ast.stmt):
                self._blocks += 1
                part[:] = [new for old in part for new in self._real_statement(old)]
                self._blocks -= 1
            elif isinstance(part, list):
                part[:] = [self.real(p, live) if isinstance(p, ast.AST) else p for p in part]
        return node

    # Statements

    def _target_of(self, node: ast.stmt) -> Any:
        """The one local variable that the statement assigns, if that is all it does."""
        targets: Any = [getattr(node, "target", None)]
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif not (_is_a_sum(node) or (isinstance(node, ast.AnnAssign) and node.value)):
            return None
        return targets[0].id if len(targets) == 1 and self._is_local(targets[0]) else None

    def live_before(self, body: list[Any], live: Names) -> Names:
        for node in reversed(body):
            target = self._target_of(node)
            if target and not _is_a_sum(node):
                live = (live - {target}) | _names_in(node.value)
            elif isinstance(node, ast.Return):
                live = _names_in(node)
            elif isinstance(node, ast.If):
                branches = (self.live_before(branch, live) for branch in (node.body, node.orelse))
                live = _names_in(node.test).union(*branches)
            elif isinstance(node, (ast.For, ast.While)):
                live = self._live_in_loop(node, live)
                live |= _names_in(node.iter) if isinstance(node, ast.For) else frozenset()
            elif any(isinstance(part, (ast.Break, ast.Continue)) for part in ast.walk(node)):
                live = self.locals
            else:
                live |= _names_in(node)
        return live

    def _live_in_loop(self, node: ast.For | ast.While, live: Names) -> Names:
        """Between two turns."""
        live |= _names_in(node.target if isinstance(node, ast.For) else node.test, *node.orelse)
        return live | self.live_before(node.body, live)

    def block(self, body: list[Any], live: Names) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in reversed(body):
            before = self.live_before([node], live)
            result[:0] = self._statement(node, live)
            live = before
        return result

    def _statement(self, node: Any, live: Names) -> list[ast.stmt]:
        target = self._target_of(node)
        if target and _is_a_sum(node):
            operands = [ast.copy_location(ast.Name(target, ast.Load()), node), node.value]
            value: ast.expr = _add("add_to", node, self._operands(operands, live - {target}))
            return [_assign(target, value), _give_cell(target, node)]
        if target:
            value = self.deferrable(node.value, live - {target})
            hold = [] if isinstance(value, ast.Constant) else [_give_cell(target, node)]
            return [_assign(target, value), *hold]
        if isinstance(node, ast.Return) and node.value:
            node.value = self.deferrable(node.value, frozenset())
        elif isinstance(node, ast.Expr) and _is_a_simple_call(node.value):
            node.value = _ask("drop", node, self.deferrable(node.value, live))
        elif isinstance(node, ast.If):
            node.test = self.condition(node.test, self.locals)
            node.body, node.orelse = (self.block(b, live) for b in (node.body, node.orelse))
        elif isinstance(node, (ast.For, ast.While)):
            inside = self._live_in_loop(node, live)
            if isinstance(node, ast.While):
                node.test = self.condition(node.test, self.locals)
            else:
                method = "iterate" if isinstance(node.target, ast.Name) else "iterate_flushing"
                node.iter = _ask(method, node.iter, self.deferrable(node.iter, self.locals))
                node.target = self.real(node.target, self.locals)
            node.body = self.block(node.body, inside)
            node.orelse = self.block(node.orelse, live)
        elif not isinstance(node, (ast.Pass, ast.Break, ast.Continue)) and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            # No variable gets a deferred norm in here, so `try` and `with` cover what they did.
            return [_flush(node), *self._real_statement(node)]
        return [node]

    def _real_statement(self, node: ast.stmt) -> list[ast.stmt]:
        node = self._with_real_parts(node, self.locals)
        if isinstance(node, ast.AugAssign) and self._is_local(node.target):
            return [_reassign(node.target.id, "real", node), node]  # type: ignore[union-attr]
        return [node]


def rewrite(function: ast.FunctionDef, code: CodeType) -> None:
    """In place."""
    kinds = (type(node).__name__ for node in ast.walk(function))
    refused = _REFUSED_NAMES.intersection(code.co_names) or set(map(_KEYWORDS.get, kinds)) - {None}
    if refused:
        message = f"uses {min(refused)}; move that into another function"  # type: ignore[type-var]
        raise NotFollowed(message)
    arguments = function.args
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    first = function.body[0]
    # Another function could read a cell at any time. Leaving out self makes its attributes cheap.
    locals_ = frozenset(code.co_varnames) - {*code.co_cellvars, "self"}
    start = [_give_cell(a.arg, first) for a in named if a.arg in locals_]
    start += [_reassign(a.arg, "unwrap", first) for a in named if a.arg not in locals_]
    for rest in filter(None, (arguments.vararg, arguments.kwarg)):
        start.append(_reassign(rest.arg, "unwrap_all", first))
    function.body = [*start, *_Rewriter(locals_).block(function.body, frozenset())]
    arguments.kwonlyargs.append(ast.arg(PASS))
    arguments.kw_defaults.append(None)
