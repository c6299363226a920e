"""Autograd's nodes, checkpoints and the profiler. It patches the nodes of autograd.Function and the
frames of checkpoint(), so that code which runs in a backward pass gets its first pass's state."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import Tensor

from . import Feature, find

BLOCKS = Feature("masked() and local() cannot follow a checkpoint's second pass", warns=False)
SKIPS = Feature("allow_skips cannot find a model's outputs", warns=False)
_RANGES = Feature("the profiler shows no ranges for the layers")
_RESIDUALS = Feature("the gradient of a layer's residual alone makes an exchange too")


def _is_a_node(kind: Any) -> bool:
    return issubclass(kind, torch.autograd.function.FunctionCtx) and callable(kind.apply)


def _takes_the_function(frame: Any) -> bool:
    return next(iter(inspect.signature(frame).parameters)) == "recompute_fn"


# The base of every function's node.
_Node = BLOCKS.find("torch.autograd:Function._backward_cls.__base__", _is_a_node)
_Frame = BLOCKS.find("torch.utils.checkpoint:_CheckpointFrame", _takes_the_function)
flatten = SKIPS.find("torch.utils._pytree:tree_flatten", lambda flatten: flatten([[1]])[0] == [1])
unflatten = SKIPS.find("torch.utils._pytree:tree_unflatten", lambda un: un(*flatten([1])) == [1])

_RANGES.find("torch.autograd.profiler:_is_profiler_enabled", lambda flag: type(flag) is bool)
PROFILER = vars(torch.autograd.profiler) if _RANGES.works else {"_is_profiler_enabled": False}
# Calling it would need a backward pass, which starts threads.
_will_run = _RESIDUALS.find("torch._C:_will_engine_execute_node", inspect.isbuiltin)
# Whether the running backward pass was given no inputs. It only saves asking about each node.
runs_every_node = find("torch.autograd:_is_checkpoint_valid", lambda ask: ask() is True) or bool


def will_run(node: object) -> bool:
    """Whether the running backward pass needs a gradient at this node."""
    try:
        return _will_run is None or _will_run(node)
    except RuntimeError:
        # It refuses a leaf that autograd.grad has been asked about.
        return True


def speed_up(function: Any, make_apply: Callable[[type], object]) -> Callable[..., Tensor]:
    """Has the engine call `make_apply`'s method in place of the function's `backward`. Returns the
    function's `apply`, without the steps that only torch.func needs."""
    if _Node:
        function._backward_cls.apply = make_apply(function._backward_cls)
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)  # type: ignore[no-any-return]


# These take `capture()`, which returns the state, and `run_with(state, function, *arguments)`.


def carry_into_checkpoints(capture: Callable[[], object], run_with: Callable[..., object]) -> None:
    """For those with use_reentrant=False."""
    if BLOCKS.works:
        plain_init = _Frame.__init__

        def init(frame: object, recompute_fn: object, *args: object, **kwargs: object) -> None:
            plain_init(frame, functools.partial(run_with, capture(), recompute_fn), *args, **kwargs)

        _Frame.__init__ = init


def carry_into_functions(capture: Callable[[], object], run_with: Callable[..., object]) -> None:
    """For reentrant checkpoints, whoever has written them. An older node's state is ()."""

    def carrying(apply: Callable[..., object]) -> Callable[..., object]:
        return lambda node, *grads: run_with(node._syncbn_state, apply, node, *grads)

    _Node._syncbn_state = ()
    _Node.__init__ = lambda node: setattr(node, "_syncbn_state", capture())
    for name in {"apply", "apply_boxed"} & vars(_Node).keys():
        setattr(_Node, name, carrying(getattr(_Node, name)))
