"""Runs a forward that rewrite.py has rewritten, with each norm deferred until its use is known.

A deferred norm takes an addition and then an activation into one call of the library. Before
anything else happens it runs as it stands. So at most one is pending, the model's code never sees
it, and the ranks keep one order of exchanges even if they differ in what they fuse. Nothing is
remembered from one step to the next, so nothing can go stale.
"""

from __future__ import annotations

from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import Module

from syncbn_torch._compat.calls import only_calls_forward
from syncbn_torch._layers.route import are_alike
from syncbn_torch._ops import layout
from syncbn_torch._ops.activations import IDENTITY, LEAKY_RELU, RELU, Activation, is_a_relu

from . import guards, source
from .guards import SCALARS, has_plain_attribute
from .rewrite import rewrite

# The ids of the layers that may be fused, and of the modules that hold one.
followed: set[int] = set()

# Takes the layer, x, the residual and the activation.
Normalize = Callable[..., Tensor]
# Takes the Pass, the arguments and the keywords, and may return NotImplemented.
Handler = Callable[["Pass", Any, Any], Any]

# Reading these observes nothing.
CONTAINERS: Any = tuple, list, range, nn.Sequential, nn.ModuleList, nn.ModuleDict
_ITERATE = frozenset(kind.__iter__ for kind in CONTAINERS)
_GET_ITEM = frozenset(kind.__getitem__ for kind in CONTAINERS)

# By id, since a callee may have any hash. Each entry holds its key's object.
_handlers: dict[int, tuple[Handler, object]] = {}
_rewritten: dict[int, tuple[CodeType | None, CodeType]] = {}


class Deferred:
    """Stands for a norm's output, plus any residual. In-place operations change this object."""

    __slots__ = (
        "is_exposed",
        "layer",
        "normalize",
        "owns_residual",
        "references",
        "residual",
        "x",
        "y",
    )
    x: Any
    y: Tensor
    owns_residual: bool

    def __init__(self, normalize: Normalize, layer: Module, x: Tensor) -> None:
        self.normalize, self.layer, self.x = normalize, layer, x
        self.residual: Tensor | None = None
        # Never fewer than the variables and operands that will be read.
        self.references = 1
        # Whether other code has had y.
        self.is_exposed = False

    def saves_nothing_new(self, activation: Activation, works_in_place: bool) -> bool:
        """After an addition, backward needs y or the residual. If PyTorch would not have saved that
        tensor too, the model may go on to change it in place."""
        if self.residual is None or not torch.is_grad_enabled():
            return True
        if is_a_relu(activation):
            return activation is RELU or (works_in_place and activation.code == LEAKY_RELU.code)
        return self.owns_residual or guards.is_saved_upstream(self.residual, self.x)


def handle(function: object, handler: Handler) -> None:
    _handlers[id(function)] = handler, function


class Pass:
    """One call of a model, on one thread. The rewritten code calls the public methods."""

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending: Deferred | None = None

    # Deferring and running a norm

    def defer(self, normalize: Normalize, layer: Module, x: Tensor) -> Deferred:
        """For the handler of a layer. Nothing else is pending."""
        self.pending = Deferred(normalize, layer, x)
        return self.pending

    def _run(self, norm: Deferred, activation: Activation) -> None:
        x, residual = norm.x, norm.residual
        self.pending = norm.x = norm.residual = None
        norm.y = norm.normalize(norm.layer, x, residual, activation)

    def flush(self) -> None:
        if self.pending is not None:
            self._run(self.pending, IDENTITY)

    def activate(self, activation: Activation, works_in_place: bool) -> Any:
        norm = self.pending
        assert norm is not None
        if activation is IDENTITY:
            return norm
        is_last_use = works_in_place or norm.references == 1
        if not (is_last_use and norm.saves_nothing_new(activation, works_in_place)):
            return NotImplemented
        self._run(norm, activation)
        norm.is_exposed = True
        return norm.y

    def take_addition(self, left: object, right: object, works_in_place: bool) -> Any:
        norm = self.pending
        if norm is None or norm.residual is not None or left is right:
            return NotImplemented
        other = right if norm is left else left
        is_private = type(other) is Deferred and other.references == 1 and not other.is_exposed
        if norm is left:
            fits = works_in_place or norm.references == 1
        else:
            # The sum cannot go where `left` is, so nothing else may refer to that.
            fits = norm is right and norm.references == 1 and (is_private or not works_in_place)
        if not fits:
            return NotImplemented
        residual = self.unwrap(other)
        # A sum is laid out as its first operand is.
        is_fit = type(residual) is Tensor and are_alike(norm.x, residual)
        if not is_fit or (
            norm is right
            and not (norm.x.stride() == residual.stride() and layout.is_kept(residual))
        ):
            return NotImplemented
        norm.residual, norm.owns_residual = residual, is_private
        return norm

    # Values

    def keep(self, value: object) -> object:
        if type(value) is Deferred:
            value.references += 1
        return value

    def drop(self, value: object) -> None:
        if type(value) is Deferred:
            value.references -= 1

    def unwrap(self, value: object) -> Any:
        if type(value) is not Deferred:
            return value
        if value is self.pending:
            self._run(value, IDENTITY)
        value.is_exposed = True
        return value.y

    def unwrap_all(self, values: Any) -> Any:
        if type(values) is dict:
            return {name: self.unwrap(value) for name, value in values.items()}
        return tuple(map(self.unwrap, values))

    def real(self, value: object) -> Any:
        """For an operation that might observe anything."""
        if self.pending is not None:
            self._run(self.pending, IDENTITY)
        return self.unwrap(value) if type(value) is Deferred else value

    def plain(self, value: object) -> Any:
        """The same, but an operation on scalars alone observes nothing."""
        return value if type(value) in SCALARS else self.real(value)

    def truth(self, value: object) -> object:
        kind = type(value)
        if kind in SCALARS or (
            issubclass(kind, Module)
            and not hasattr(kind, "__len__")
            and not hasattr(kind, "__bool__")
        ):
            return value
        return self.real(value)

    # Operations

    def add(self, left: object, right: object) -> Any:
        result = self.take_addition(left, right, works_in_place=False)
        return self.plain(left) + self.plain(right) if result is NotImplemented else result

    def add_to(self, left: object, right: object) -> Any:
        result = self.take_addition(left, right, works_in_place=True)
        if result is NotImplemented:
            result = self.plain(left)
            result += self.plain(right)
        return result

    def look(self, owner: object, name: str) -> Any:
        """A property could observe anything."""
        kind = type(owner)
        is_plain = (kind is ModuleType or issubclass(kind, Module)) and (
            name in owner.__dict__ or has_plain_attribute(kind, name)
        )
        return getattr(owner if is_plain else self.real(owner), name)

    def item(self, owner: Any, key: Any) -> Any:
        if type(key) in SCALARS and getattr(type(owner), "__getitem__", None) in _GET_ITEM:
            return owner[key]
        return self.real(owner)[self.real(key)]

    def method(self, owner: object, name: str) -> Any:
        if type(owner) is Deferred or (type(owner) is Tensor and not owner.__dict__):
            return MethodType(getattr(Tensor, name), owner)
        return self.look(owner, name)

    def iterate(self, values: Any) -> Any:
        if getattr(type(values), "__iter__", None) in _ITERATE:
            return values
        return self.iterate_flushing(values)

    def iterate_flushing(self, values: Any) -> Iterator[Any]:
        for value in self.real(values):
            yield value
            self.flush()

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Follows the call if it may lead to a norm, or to what the pending one is used for."""
        pending, kind = self.pending, type(callee)
        if issubclass(kind, Module):
            if (pending or id(callee) in followed) and only_calls_forward(callee):
                return self.follow(callee.forward, args, kwargs)
        elif (
            (pending and args and args[0] is pending)
            or id(callee) in _handlers
            or (kind is MethodType and _may_lead_to_a_norm(callee.__self__))
            or (kind is FunctionType and "self" in callee.__code__.co_freevars)
        ):
            return self.follow(callee, args, kwargs)
        if pending or kwargs or kind is Deferred or len(args) != 1 or type(args[0]) is Deferred:
            return self._call_as_it_is(callee, args, kwargs)
        return callee(args[0])

    def follow(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        handled = _handlers.get(id(callee))
        if handled:
            result = handled[0](self, args, kwargs)
            if result is not NotImplemented:
                return result
        elif type(callee) is FunctionType:
            code = (_rewritten.get(id(callee.__code__)) or _rewrite(callee))[0]
            if code:
                copy = FunctionType(
                    code, callee.__globals__, None, callee.__defaults__, callee.__closure__
                )
                copy.__kwdefaults__ = callee.__kwdefaults__
                return copy(*args, **kwargs, _syncbn_pass=self)
        return self._call_as_it_is(callee, args, kwargs)

    def _call_as_it_is(self, callee: Any, args: Any, kwargs: Any) -> Any:
        callee = self.real(callee)
        if Deferred in map(type, args):
            args = map(self.unwrap, args)
        return callee(*args, **self.unwrap_all(kwargs)) if kwargs else callee(*args)


def _may_lead_to_a_norm(owner: object) -> bool:
    return id(owner) in followed or type(owner) is Deferred or type(owner) is Tensor


def _rewrite(function: FunctionType) -> tuple[CodeType | None, CodeType]:
    code = function.__code__
    copy = source.recompile(function, rewrite) if guards.may_follow(function) else None
    return _rewritten.setdefault(id(code), (copy, code))
