"""Runs a forward that rewrite.py has rewritten, with each norm deferred until its use is known.

A deferred norm takes additions and then an activation into one call of the library. Before
anything else happens it runs as it stands, and its output replaces it in every variable. So at most
one is pending, the model's code never sees it, and the ranks keep one order of exchanges even if
they differ in what they fuse. Nothing is remembered from one step to the next, so nothing can go
stale.

A Pass never calls the model's code. It returns a step, which takes no arguments and has no frame,
and the rewritten code calls that. So warnings, logs and tracebacks find the usual callers.
"""

from __future__ import annotations

import itertools
import operator
from functools import partial
from sys import _getframe
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace, TracebackType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import Module

from syncbn_torch._compat.calls import ModuleCall, only_calls_forward
from syncbn_torch._compat.functions import is_native
from syncbn_torch._layers.route import are_alike
from syncbn_torch._links.link import Layer
from syncbn_torch._ops import layout
from syncbn_torch._ops.activations import IDENTITY, Activation, is_a_relu, saves_its_output

from . import guards, reasons
from .copies import copy_for
from .guards import SCALARS, has_plain_attribute

# The ids of the layers that may be fused, and of the modules that hold one.
followed: set[int] = set()

# Takes the layer, x, the residual and the activation.
Normalize = Callable[..., Tensor]
# Takes the Pass, the arguments and the keywords. Returns the call's result, or NotImplemented.
Handler = Callable[["Pass", Any, Any], Any]
Step = Callable[[], Any]

# Reading these observes nothing.
CONTAINERS: Any = tuple, list, range, nn.Sequential, nn.ModuleList, nn.ModuleDict
_ITERATE = frozenset(kind.__iter__ for kind in CONTAINERS)
_GET_ITEM = frozenset(kind.__getitem__ for kind in CONTAINERS)

# By id, since a callee may have any hash. Each entry holds its key's object.
_handlers: dict[int, tuple[Handler, object]] = {}


class Deferred:
    """Stands for a norm's output, plus any residual. In-place operations change this object. Once
    the norm has run, only an operand that was evaluated before can still be one."""

    __slots__ = (
        "calls",
        "layer",
        "normalize",
        "owns_residual",
        "reason",
        "references",
        "residual",
        "variables",
        "x",
        "y",
    )
    y: Tensor
    owns_residual: bool

    def __init__(self, normalize: Normalize, layer: Layer, x: Tensor) -> None:
        self.normalize, self.layer, self.x = normalize, layer, x
        self.residual: Tensor | None = None
        # Never fewer than the variables and operands that will be read.
        self.references = 1
        # The cells of those that have held it.
        self.variables: list[Any] = []
        # Where it was called, from the innermost frame: each with its instruction and its line.
        self.calls: list[tuple[FrameType, int, int]] = []
        # In case it ends up unfused.
        self.reason = reasons.NOTHING_FOLLOWS

    def saves_nothing_new(self, activation: Activation, works_in_place: bool) -> bool:
        """After an addition, backward needs y or the residual. If PyTorch would not have saved that
        tensor too, the model may go on to change it in place."""
        if self.residual is None or not torch.is_grad_enabled():
            return True
        if is_a_relu(activation):
            return saves_its_output(activation, works_in_place)
        return self.owns_residual or guards.is_saved_upstream(self.residual, self.x)

    def note_call(self, frame: FrameType) -> None:
        if not (self.calls and self.calls[-1][0] is frame):
            self.calls.append((frame, frame.f_lasti, frame.f_lineno))

    def run(self, activation: Activation) -> None:
        self.layer._syncbn.fusion.expected = self.reason
        self.y = self.x
        try:
            self.y = self.normalize(self.layer, self.x, self.residual, activation)
        except BaseException as error:  # noqa: BLE001
            traceback = error.__traceback__ and error.__traceback__.tb_next
            for call in self.calls:
                traceback = TracebackType(traceback, *call)
            raise error.with_traceback(traceback)  # noqa: B904
        finally:
            for cell in self.variables:
                if cell.cell_contents is self:
                    cell.cell_contents = self.y
            del self.x, self.residual, self.variables, self.calls


def handle(function: object, handler: Handler) -> None:
    _handlers[id(function)] = handler, function


def handler_of(function: object) -> Handler | None:
    return _handlers.get(id(function), (None,))[0]


def _settle(value: object) -> Any:
    return getattr(value, "y", value) if type(value) is Deferred else value


class Pass:
    """One call of a model, on one thread. The rewritten code calls the public methods."""

    __slots__ = ("pending", "private")

    def __init__(self) -> None:
        self.pending: Deferred | None = None
        # The last norm's output, while one variable or operand has it and nothing has read it.
        self.private: Tensor | None = None

    # Deferring and running a norm

    def defer(self, normalize: Normalize, layer: Layer, x: Tensor) -> Deferred:
        """For the handler of a layer. Nothing else is pending."""
        self.pending = Deferred(normalize, layer, x)
        return self.pending

    def flush(self) -> None:
        norm, self.pending = self.pending, None
        if norm is not None:
            norm.run(IDENTITY)
            self.private = norm.y if norm.references == 1 else None

    def decline(self, reason: str) -> Any:
        """For what makes the pending norm run as it stands."""
        if self.pending is not None:
            self.pending.reason = reason
        return NotImplemented

    def activate(self, activation: Activation, works_in_place: bool) -> Any:
        norm = self.pending
        assert norm is not None
        if activation is IDENTITY:
            return norm
        is_last_use = works_in_place or norm.references == 1
        if not (is_last_use and norm.saves_nothing_new(activation, works_in_place)):
            return self.decline(reasons.USED_AGAIN)
        self.pending = self.private = None
        norm.run(activation)
        return norm.y

    def take_addition(self, left: object, right: object, works_in_place: bool) -> Any:
        norm = self.pending
        if norm is None or (norm is left) == (norm is right):
            return NotImplemented
        residual = _settle(right if norm is left else left)
        # A sum of branches often starts from 0.
        if type(residual) is int and residual == 0 and norm.references == 1:
            return norm
        if type(residual) is not Tensor or not are_alike(norm.x, residual):
            return NotImplemented
        is_private = residual is self.private
        if norm is left:
            fits = works_in_place or norm.references == 1
        else:
            # The sum cannot go where `left` is, so nothing else may refer to that.
            fits = norm.references == 1 and (is_private or not works_in_place)
        if not fits:
            return self.decline(reasons.USED_AGAIN)
        # A sum is laid out as its first operand is.
        if norm is right and not (
            norm.x.stride() == residual.stride() and layout.is_kept(residual)
        ):
            return NotImplemented
        if norm.residual is not None:
            residual, is_private = norm.residual + residual, True
        norm.residual, norm.owns_residual, self.private = residual, is_private, None
        return norm

    # Variables and values

    def receive(self, reader: FunctionType) -> None:
        """`reader` has one variable in its closure, which holds the pending norm, if any."""
        if self.pending is not None:
            self.pending.variables += reader.__closure__  # type: ignore[arg-type]

    def hold(self, reader: FunctionType) -> None:
        """The same, after an assignment."""
        if self.pending is not None:
            self.pending.variables += reader.__closure__  # type: ignore[arg-type]
            self.pending.note_call(_getframe(1))

    def keep(self, value: object) -> object:
        if type(value) is Deferred:
            value.references += 1
        elif value is self.private:
            self.private = None
        return value

    def drop(self, value: object) -> None:
        if type(value) is Deferred:
            value.references -= 1

    def unwrap(self, value: object) -> Any:
        if type(value) is Deferred:
            if value is self.pending:
                self.flush()
            value = value.y
        if value is self.private:
            self.private = None
        return value

    def unwrap_all(self, values: Any) -> Any:
        if type(values) is dict:
            return {name: self.unwrap(value) for name, value in values.items()}
        return tuple(map(self.unwrap, values))

    def real(self, value: object) -> Any:
        """For an operation that might observe anything."""
        if self.pending is not None:
            self.flush()
        return self.unwrap(value) if type(value) is Deferred or value is self.private else value

    def real_in_a_block(self, value: object) -> Any:
        self.decline(reasons.IN_A_BLOCK)
        return self.real(value)

    def plain(self, value: object) -> Any:
        """As `real`, but an operation on scalars alone observes nothing."""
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

    # These return what the operation is then applied to.

    def look(self, owner: object, name: str) -> object:
        """A property could observe anything."""
        kind = type(owner)
        is_plain = self.pending is not None and (
            (kind is ModuleType or issubclass(kind, Module))
            and (name in owner.__dict__ or has_plain_attribute(kind, name))
        )
        return owner if is_plain else self.real(owner)

    def index(self, owner: object, key: object) -> object:
        if type(key) in SCALARS and getattr(type(owner), "__getitem__", None) in _GET_ITEM:
            return owner
        self.real(key)
        return self.real(owner)

    def method(self, owner: object, name: str) -> object:
        if type(owner) is Deferred or (type(owner) is Tensor and not owner.__dict__):
            return SimpleNamespace(**{name: MethodType(getattr(Tensor, name), owner)})
        return self.look(owner, name)

    def iterate(self, values: Any) -> Any:
        if getattr(type(values), "__iter__", None) in _ITERATE:
            return values
        return self.iterate_flushing(values)

    def iterate_flushing(self, values: Any) -> Any:
        """A generator would put its frame between the loop and the iterator."""
        pairs = zip(iter(self.flush, NotImplemented), itertools.chain(self.real(values)))
        return map(operator.itemgetter(1), pairs)

    # These return a step.

    def _add(self, add: Any, name: str, left: object, right: object) -> Step:
        if self.pending is not None and not is_native(getattr(Tensor, name), name):
            self.decline(reasons.WRAPPED)
        elif self.take_addition(left, right, add is operator.iadd) is not NotImplemented:
            return [self.pending].pop
        return partial(add, self.plain(left), self.plain(right))

    def add(self, left: object, right: object) -> Step:
        return self._add(operator.add, "__add__", left, right)

    def add_to(self, left: object, right: object) -> Step:
        return self._add(operator.iadd, "__iadd__", left, right)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Step:
        """Follows the call if it may lead to a norm, or to what the pending one is used for."""
        pending, kind = self.pending, type(callee)
        if not issubclass(kind, Module):
            if not (
                (pending and args and args[0] is pending)
                or id(callee) in _handlers
                or (kind is MethodType and _may_lead_to_a_norm(callee.__self__))
                or (kind is FunctionType and "self" in callee.__code__.co_freevars)
            ):
                return self._as_it_is(callee, args, kwargs)
            step = self.follow(callee, args, kwargs)
        elif not (pending or id(callee) in followed):
            return self._as_it_is(callee, args, kwargs)
        elif only_calls_forward(callee):
            step = self.follow(callee.forward, args, kwargs)
            step = ModuleCall(forward=step) if type(step) is partial else step
        else:
            if pending and args and args[0] is pending:
                self.decline(reasons.HOOKED)
            return self._as_it_is(callee, args, kwargs)
        if self.pending is not pending and self.pending is not None:
            self.pending.note_call(_getframe(1))
        return step

    def follow(self, callee: Any, args: Any, kwargs: Any) -> Step:
        if type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        handled = _handlers.get(id(callee))
        if handled:
            result = handled[0](self, args, kwargs)
            if result is not NotImplemented:
                return [result].pop
        elif type(callee) is FunctionType:
            copy = copy_for(callee, self)
            if type(copy) is FunctionType:
                named = {name: _settle(each) for name, each in kwargs.items()} if kwargs else kwargs
                return partial(copy, *map(_settle, args), **named)
            if type(copy) is str and any(each is self.pending for each in args):
                self.decline(copy)
        return self._as_it_is(callee, args, kwargs)

    def _as_it_is(self, callee: Any, args: Any, kwargs: Any) -> Step:
        callee = self.real(callee)
        if not callable(callee):
            return callee  # type: ignore[no-any-return]
        if self.private is not None or Deferred in map(type, args):
            args = map(self.unwrap, args)
        return (
            partial(callee, *args, **self.unwrap_all(kwargs)) if kwargs else partial(callee, *args)
        )


def _may_lead_to_a_norm(owner: object) -> bool:
    return id(owner) in followed or type(owner) is Deferred or type(owner) is Tensor
