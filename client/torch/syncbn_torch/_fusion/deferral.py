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
from types import CodeType, FrameType, FunctionType, MethodType, TracebackType
from typing import Any, Callable, Tuple, Union

from torch import Tensor, nn

from syncbn_torch._compat import calls
from syncbn_torch._layers import route
from syncbn_torch._native import extension
from syncbn_torch._ops import layout
from syncbn_torch._ops.activations import IDENTITY

from . import copies, guards, reasons
from .rewrite import PASS

# A function takes the Pass, the arguments and the keywords. It returns the call's result, or
# NotImplemented. A tuple names one of the extension's handlers, and gives its settings:
#
#     "layer", whether it serves installed layers, a function for unusual calls
#     "activation", Expected, a reader of the further arguments
#     "activation_module", Expected, a reader, the attributes that are its arguments
#     "addition", Expected, whether it works in place
#     "identity" and "look_up" have none
Handler = Union[Callable[["Pass", Any, Any], Any], Tuple[object, ...]]
# Owners, names and what each must have for a call to do what its handler does.
Expected = Tuple[Tuple[object, str, object], ...]

_SCALARS = frozenset((bool, int, float, str, type(None)))
# Reading these observes nothing.
CONTAINERS: Any = tuple, list, range, nn.Sequential, nn.ModuleList, nn.ModuleDict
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
    """Stands for a norm's output, plus any residual. Once the norm has run, only an operand that
    was evaluated before can still be one, and it has the output."""

    __slots__ = ("y",)


def _line_of(frame: FrameType, instruction: int) -> int:
    starts = dis.findlinestarts(frame.f_code)
    return [line for start, line in starts if start <= instruction and line][-1]


def _add_to_traceback(error: BaseException, frames: list[tuple[FrameType, int]]) -> None:
    """The frames that called a norm have gone on by the time that it fails."""
    for call in frames:
        error.__traceback__ = TracebackType(error.__traceback__, *call, _line_of(*call))


class Pass(extension.Pass):
    """One call of a model, on one thread. The rewritten code calls the public methods."""

    __slots__ = ()
    add, add_to = operator.add, operator.iadd

    def real_in_a_block(self, value: object) -> Any:
        self.decline(reasons.IN_A_BLOCK)
        return self.real(value)

    def index(self, owner: object, key: object) -> object:
        """Returns what the key is then applied to."""
        if type(key) in _SCALARS and getattr(type(owner), "__getitem__", None) in _GET_ITEM:
            return owner
        self.real(key)
        return self.real(owner)

    def tensor_method(self, owner: object, name: str) -> object:
        if type(owner) is Deferred or not owner.__dict__:
            return MethodType(getattr(Tensor, name), owner)
        return self.get(owner, name)

    def iterate_flushing(self, values: Any) -> Any:
        """A generator would put its frame between the loop and the iterator."""
        pairs = zip(iter(self.flush, NotImplemented), itertools.chain(self.real(values)))
        return map(operator.itemgetter(1), pairs)

    def copy_of(self, function: FunctionType) -> FunctionType | str | None:
        """For the extension, which follows a call of `function`. A text says why it cannot."""
        code = (copies.known.get(id(function.__code__)) or copies.make(function))[0]
        if not isinstance(code, CodeType):
            return code
        names, named = function.__globals__, function.__kwdefaults__
        copy = FunctionType(code, names, None, function.__defaults__, function.__closure__)
        # As a default, it is not counted in the error for a wrong number of arguments.
        copy.__kwdefaults__ = {**named, PASS: self} if named else {PASS: self}
        copy.__qualname__ = function.__qualname__
        return copy


extension.bind(
    Deferred=Deferred,
    norms=norms,
    uses=uses,
    followed=followed,
    observer_checks=guards.OBSERVER_CHECKS,
    run_layer=route.run_layer,
    identity=IDENTITY,
    saves_nothing_new=guards.saves_nothing_new,
    is_layout_kept=layout.is_kept,
    add_to_traceback=_add_to_traceback,
    nothing_follows=reasons.NOTHING_FOLLOWS,
    used_again=reasons.USED_AGAIN,
    hooked=reasons.HOOKED,
    wrapped=reasons.WRAPPED,
    FunctionType=FunctionType,
    MethodType=MethodType,
    name_of_function="__func__",  # C reserves it
    harmless_iterators=tuple(kind.__iter__ for kind in CONTAINERS),
    **calls.MODULE_CALL,
)
