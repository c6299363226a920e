"""torch.compile. Effects are known from PyTorch 2.6."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, ContextManager, Iterator, Sequence, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils import checkpoint

from . import Feature, dispatcher, find

F = TypeVar("F", bound=Callable[..., Any])

# Such a compiler knows neither function modes nor thread-local state, and mixes up effects.
IS_OLD = torch.__version__ < "2.6"
# It does not look inside PyTorch's own layers, so it would miss a new link, and bake in a mask.
TAKES_LAYERS_WHOLE = torch.__version__ < "2.5"
_ORDER = Feature("torch.compile breaks its graph at each layer")

# The public one imports the compiler at once, which takes seconds.
disable: Callable[[F], F] = (
    find("torch._compile:_disable_dynamo", lambda wrap: callable(wrap(lambda: None)))
    or torch.compiler.disable
)
# The compiler makes one GPU kernel of it.
_copy_each = find("torch:_foreach_copy_", inspect.isbuiltin)
# Where it exists, the compiler takes `is_exporting()` to be always true.
_HAS_FLAG = find("torch.compiler:_is_exporting_flag", lambda flag: type(flag) is bool) is not None


def disable_if_old(function: F) -> F:
    return disable(function) if IS_OLD else function


def run_while_tracing(function: F) -> F:
    """As torch.compiler.assume_constant_result, which imports the compiler. A compiler that ignores
    the mark breaks its graph, and so runs the function too."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    if _HAS_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined,no-any-return]
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def copy_each(places: Sequence[Tensor], values: Sequence[Tensor], *, at_once: bool) -> None:
    if at_once and places and _copy_each is not None:
        _copy_each(places, values)
    else:
        for place, value in zip(places, values):
            place.copy_(value)


@contextlib.contextmanager
def _with_policy(name: str) -> Iterator[None]:
    meta = fx.traceback.get_current_meta()
    before = dict(meta)
    meta.update(recompute=getattr(checkpoint.CheckpointPolicy, name))
    meta.setdefault("ac_graph_id", 0)
    try:
        yield
    finally:
        meta.clear()
        meta.update(before)


def never_recomputed() -> ContextManager[None]:
    """For operators that are traced in a checkpoint. PyTorch 2.11 fails if one has an effect."""
    is_in_a_checkpoint = "recompute" in fx.traceback.get_current_meta()
    return _with_policy("MUST_SAVE") if is_in_a_checkpoint else contextlib.nullcontext()


def always_recomputed() -> ContextManager[None]:
    return _with_policy("MUST_RECOMPUTE")


def eagerly() -> ContextManager[object]:
    """Compiled code runs as it was written. An old compiler leaves the layers out of its graphs."""
    if IS_OLD or "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


def trace_into(layer: nn.Module) -> None:
    if TAKES_LAYERS_WHOLE:
        layer.__dict__["__module__"] = "syncbn_torch"


@functools.lru_cache(maxsize=None)
def _find_compiled_code() -> Any:
    return find("torch._dynamo.convert_frame:input_codes", lambda codes: len(codes.seen) >= 0)


def forget_graphs() -> None:
    """A graph does not notice that a method of PyTorch's has been replaced since it was made."""
    if "torch._dynamo" in sys.modules and getattr(_find_compiled_code(), "seen", True):
        torch.compiler.reset()


def declare_ordered(operators: Sequence[object]) -> bool:
    """Returns whether the compiler will neither drop, merge nor reorder them."""
    if IS_OLD or not dispatcher.KNOWS_TRACERS:
        return False
    effects = "torch._higher_order_ops.effects"
    kinds = _ORDER.find(f"{effects}:_EffectType", lambda kinds: kinds.ORDERED)
    _ORDER.find(
        f"{effects}:_register_effectful_op",
        lambda add: inspect.isfunction(add) and [add(each, kinds.ORDERED) for each in operators],
    )
    return _ORDER.works
