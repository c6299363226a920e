"""Runs a forward that rewrite.py has rewritten, with each norm deferred until its use is known.

A deferred norm takes additions and then an activation into one call of the library. Before
anything else happens it runs as it stands, and its output replaces it in every variable. So at most
one is pending, the model's code never sees it, and the ranks keep one order of exchanges even if
they differ in what they fuse. Nothing is remembered from one step to the next, so nothing can go
stale.

The extension makes the model's calls, and has no frame. So warnings, logs and tracebacks find the
usual callers.
"""

from __future__ import annotations

import dis
import itertools
import operator
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
)
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import Module

from syncbn_torch._compat import calls
from syncbn_torch._layers.route import are_alike
from syncbn_torch._links.link import Layer
from syncbn_torch._native import extension
from syncbn_torch._ops import layout
from syncbn_torch._ops.activations import IDENTITY, Activation, is_a_relu, saves_its_output

from . import copies, guards, reasons
from .guards import SCALARS, has_plain_attribute
from .rewrite import PASS

# Takes the layer, x, the residual and the activation.
Normalize = Callable[..., Tensor]
# Takes the Pass, the arguments and the keywords. Returns the call's result, or NotImplemented.
Handler = Callable[["Pass", Any, Any], Any]

# Reading these observes nothing.
CONTAINERS: Any = tuple, list, range, nn.Sequential, nn.ModuleList, nn.ModuleDict
_ITERATE = frozenset(kind.__iter__ for kind in CONTAINERS)
_GET_ITEM = frozenset(kind.__getitem__ for kind in CONTAINERS)

# These are by id, since a callee may have any hash. The first has the layers that may be fused, and
# the modules that hold one. The handlers of `uses` are called only while a norm is pending.
followed: dict[int, bool] = {}
norms: dict[int, Handler] = {}
uses: dict[int, Handler] = {}
# So that no other object gets one of those ids.
_handled: set[object] = set()


def handle(table: dict[int, Handler], function: object, handler: Handler) -> None:
    table[id(function)] = handler
    _handled.add(function)


class Deferred:
    """Stands for a norm's output, plus any residual. In-place operations change this object. Once
    the norm has run, only an operand that was evaluated before can still be one."""

    __slots__ = ("layer", "normalize", "owns_residual", "reason", "residual", "x", "y")
    normalize: Normalize
    layer: Layer
    x: Tensor
    y: Tensor
    residual: Tensor | None
    owns_residual: bool
    # In case it ends up unfused.
    reason: str

    def saves_nothing_new(self, activation: Activation, works_in_place: bool) -> bool:
        """After an addition, backward needs y or the residual. If PyTorch would not have saved that
        tensor too, the model may go on to change it in place."""
        if self.residual is None or not torch.is_grad_enabled():
            return True
        if is_a_relu(activation):
            return saves_its_output(activation, works_in_place)
        return self.owns_residual or guards.is_saved_upstream(self.residual, self.x)


def _line_of(frame: FrameType, instruction: int) -> int:
    starts = dis.findlinestarts(frame.f_code)
    return [line for start, line in starts if start <= instruction and line][-1]


class Pass(extension.Pass):
    """One call of a model, on one thread. The rewritten code calls the public methods."""

    __slots__ = ()
    pending: Deferred | None
    add, add_to = operator.add, operator.iadd

    # Deferring and running a norm

    def defer(self, normalize: Normalize, layer: Layer, x: Tensor) -> Deferred:
        """For the handler of a layer. Nothing else is pending."""
        self.references, self.variables, self.calls = 1, [], []
        norm = self.pending = Deferred()
        norm.normalize, norm.layer, norm.x, norm.residual = normalize, layer, x, None
        norm.reason = reasons.NOTHING_FOLLOWS
        return norm

    def _run(self, norm: Deferred, activation: Activation) -> Tensor:
        norm.layer._syncbn.fusion.expected = norm.reason
        self.pending, self.private, norm.y = None, None, norm.x
        try:
            norm.y = norm.normalize(norm.layer, norm.x, norm.residual, activation)
        except BaseException as error:  # noqa: BLE001
            traceback = error.__traceback__ and error.__traceback__.tb_next
            for call in self.calls:
                traceback = TracebackType(traceback, *call, _line_of(*call))
            raise error.with_traceback(traceback)  # noqa: B904
        finally:
            for reader in self.variables:
                if reader.__closure__[0].cell_contents is norm:
                    reader.__closure__[0].cell_contents = norm.y
            del norm.x, norm.residual, self.variables, self.calls
        return norm.y

    def flush(self) -> None:
        if self.pending is not None:
            y = self._run(self.pending, IDENTITY)
            self.private = y if self.references == 1 else None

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
        is_last_use = works_in_place or self.references == 1
        if not (is_last_use and norm.saves_nothing_new(activation, works_in_place)):
            return self.decline(reasons.USED_AGAIN)
        return self._run(norm, activation)

    def take_addition(self, left: object, right: object, works_in_place: bool) -> Any:
        norm = self.pending
        if norm is None or (norm is left) == (norm is right):
            return NotImplemented
        residual = self.settle(right if norm is left else left)
        # A sum of branches often starts from 0.
        if type(residual) is int and residual == 0 and self.references == 1:
            return norm
        if type(residual) is not Tensor or not are_alike(norm.x, residual):
            return NotImplemented
        is_private = residual is self.private
        if norm is left:
            fits = works_in_place or self.references == 1
        else:
            # The sum cannot go where `left` is, so nothing else may refer to that.
            fits = self.references == 1 and (is_private or not works_in_place)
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

    # Values

    def real_in_a_block(self, value: object) -> Any:
        self.decline(reasons.IN_A_BLOCK)
        return self.real(value)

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

    def copy_of(self, function: FunctionType, args: Any) -> FunctionType | None:
        """For the extension, which follows a call of `function`."""
        code = (copies.known.get(id(function.__code__)) or copies.make(function))[0]
        if type(code) is not CodeType:
            if type(code) is str and any(each is self.pending for each in args):
                self.decline(code)
            return None
        names, named = function.__globals__, function.__kwdefaults__
        copy = FunctionType(code, names, None, function.__defaults__, function.__closure__)
        # As a default, it is not counted in the error for a wrong number of arguments.
        copy.__kwdefaults__ = {**named, PASS: self} if named else {PASS: self}
        copy.__qualname__ = function.__qualname__
        return copy


extension.bind(
    Deferred=Deferred,
    scalars=SCALARS,
    norms=norms,
    uses=uses,
    followed=followed,
    hooked=reasons.HOOKED,
    FunctionType=FunctionType,
    MethodType=MethodType,
    function_of=operator.attrgetter("__func__"),
    **calls.MODULE_CALL,
)
