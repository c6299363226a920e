"""Inductor. It patches the passes before and after autograd, and from 2.10 to 2.15 the lowering of
effects. An operator with an effect can have a lowering of its own from 2.10."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import fx

from . import Feature, compiler, find

_DRIVER = "torch._inductor.compile_fx"
_ORDER = Feature("Inductor might reorder the layers", warns=False)
_LEAN = Feature("compiled layers cost the host more")


class Emitter(NamedTuple):
    """Adds operations to the graph that is being lowered. Its values stand for tensors."""

    graph: Any
    kernel: Any
    box: Any
    layout: Any
    empty_strided: Any

    def call(self, operator: object, values: Sequence[object], direct: str | None) -> list[object]:
        """`direct` is what generated Python may call in the operator's place."""
        graph, first = self.graph, len(self.graph.operations)
        results = self.kernel.create(operator, *values) or ()
        for each in graph.operations[first:] if direct and not graph.cpp_wrapper else ():
            if getattr(each, "op_overload", None) is operator:
                each.python_kernel_name = direct
        return [None if each is None else self.box.create(each) for each in results]

    def in_memory(self, value: object) -> Any:
        """The same, with strides that will stay as they are."""
        stored = self.kernel.realize_input(value)
        stored.freeze_layout()
        return stored

    def empty(self, example: torch.Tensor, like: Any = None, *, is_kept: bool = False) -> object:
        """In the order of `like`, or else contiguous. The memory of one that is kept is never
        reused."""
        sizes = [each if isinstance(each, int) else each.node.expr for each in example.shape]
        strides = None if like is None else self.layout.same_ordered(sizes, like.get_stride())
        result = self.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)
        if is_kept:
            self.graph.never_reuse_buffers.add(result.get_name())
        return result


Lowering = Callable[[Emitter, fx.Node, Sequence[Any]], Sequence[object]]

# What `extend` adds.
before_autograd: list[Callable[[fx.Graph], None]] = []
after_autograd: list[Callable[[fx.Graph], None]] = []
lowerings: dict[object, Lowering] = {}


def _find_lowerings(feature: Feature) -> tuple[Any, Any]:
    key = torch.ops.higher_order.with_effects
    return (
        feature.find("torch._inductor.lowering:lowerings", lambda table: key in table),
        feature.find("torch._inductor.virtualized:V", lambda state: hasattr(state, "graph")),
    )


@functools.lru_cache(maxsize=None)
def repair() -> None:
    """These releases file each effect's predecessor under its buffer's name, and look for it under
    its operation's. They would then schedule parallel branches by their sizes."""
    if not "2.10" <= torch.__version__ < "2.16":
        return
    key = torch.ops.higher_order.with_effects
    table, state = _find_lowerings(_ORDER)
    _ORDER.require()
    lower = table[key]

    @functools.wraps(lower)
    def lower_in_order(*arguments: object, **keywords: object) -> object:
        first = len(state.graph.operations)
        result = lower(*arguments, **keywords)
        earlier = getattr(state.graph, "additional_star_deps", {})
        for operation in state.graph.operations[first:]:
            if earlier.get(operation.get_name()):
                earlier[operation.get_operation_name()] |= earlier[operation.get_name()]
        return result

    table[key] = lower_in_order


def _add_passes() -> None:
    """Without these names the compiler keeps the layers' neighbours. It also does where it is to
    save memory, which it can only by repeating its own operations: under a budget, and in a
    checkpoint, whose graph comes without inputs."""
    plain = find(f"{_DRIVER}:pre_grad_passes", inspect.isfunction)
    settings = find("torch._functorch:config", lambda config: config.activation_memory_budget > -1)

    def passes(module: fx.GraphModule, inputs: Any = (), *rest: Any, **named: Any) -> object:
        for change in before_autograd if inputs and settings.activation_memory_budget >= 1 else ():
            change(module.graph)
        return plain(module, inputs, *rest, **named)

    if plain and settings:
        sys.modules[_DRIVER].pre_grad_passes = passes  # type: ignore[attr-defined]


def _add_late_passes() -> None:
    """They come first, since some of the compiler's own make operations work in place."""
    plain = find(f"{_DRIVER}:post_grad_passes", inspect.isfunction)

    def passes(module: fx.GraphModule, *rest: Any, **named: Any) -> object:
        for change in after_autograd:
            change(module.graph)
        return plain(module, *rest, **named)

    if plain:
        sys.modules[_DRIVER].post_grad_passes = passes  # type: ignore[attr-defined]


def estimate(size: Any) -> int:
    """Of a size that may be symbolic. It adds no guard."""
    return size if isinstance(size, int) else getattr(getattr(size, "node", None), "hint", 0) or 0


def _add_lowerings() -> bool:
    table, state = _find_lowerings(_LEAN)
    kernel = _LEAN.find("torch._inductor.ir:FallbackKernel", lambda kind: kind.realize_input)
    box = _LEAN.find("torch._inductor.ir:TensorBox", lambda kind: kind.create)
    layout = _LEAN.find("torch._inductor.ir:FlexibleLayout", lambda kind: kind.same_ordered)

    def run(lower: Lowering, *values: object) -> tuple[object, ...]:
        emit = Emitter(
            state.graph, kernel, box, layout, table[torch.ops.aten.empty_strided.default]
        )
        return tuple(lower(emit, state.graph.current_node, values))

    if _LEAN.works:
        table.update({key: functools.partial(run, lower) for key, lower in lowerings.items()})
    return _LEAN.works


@functools.lru_cache(maxsize=None)
def _extend() -> bool:
    _add_passes()
    has_lowerings = torch.__version__ >= "2.10" and _add_lowerings()
    if has_lowerings:
        _add_late_passes()
    return has_lowerings


@compiler.run_while_tracing
def extend() -> bool:
    """Returns whether the lowerings are in use. It loads Inductor, which takes a second."""
    return _extend()
