"""DistributedDataParallel's reducer, which launches the all-reduces of a backward pass. It patches
the end of DistributedDataParallel's forward."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Callable

import torch
from torch import Tensor, nn

from . import Feature, autograd, compiler

_DDP = "torch.nn.parallel.distributed"
_REDUCER = Feature("ranks that take different paths can hang under DistributedDataParallel")

_post_forward = _REDUCER.find(f"{_DDP}:DistributedDataParallel._post_forward", inspect.isfunction)
_find_tensors = _REDUCER.find(f"{_DDP}:_find_tensors", lambda find: list(find([1])) == [])
_engine = _REDUCER.find("torch.autograd:Variable._execution_engine", lambda it: it.queue_callback)
_METHODS = "autograd_hook", "check_reducer_finalized", "get_zeros_like_grad_buckets", "reset_state"
for _method in _METHODS:
    _REDUCER.find(f"torch.distributed:Reducer._{_method}", inspect.isroutine)

_TABLES = nn.Embedding, nn.EmbeddingBag
# Those that have run, and whose reducer may be in the middle of a step.
_models: weakref.WeakSet[Any] = weakref.WeakSet()
_deferrals: weakref.WeakKeyDictionary[Any, _Deferral] = weakref.WeakKeyDictionary()


class _Uses(torch.autograd.Function):
    """The reducer looks for the parameters that are in use in the graph of a tensor."""

    @staticmethod
    def forward(_ctx: Any, *_parameters: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


class _Deferral:
    """The backward pass runs as under no_sync(). At its end, the reducer hears of its gradients."""

    def __init__(self, parallel: Any) -> None:
        self._parallel = weakref.ref(parallel)
        # By its id, each of the reducer's parameters with its index there.
        self._places: dict[int, tuple[int, Tensor]] = {}
        self._unwatched = list(parallel._module_parameters)
        self.cancel()

    def _watch_parameters(self) -> None:
        """A frozen one has no node until it is thawed."""
        for parameter in self._unwatched:
            if parameter.requires_grad:
                # The reducer keeps this node, and has its own hook there.
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_hook(functools.partial(_note, weakref.ref(self), id(parameter)))
        self._unwatched = [each for each in self._unwatched if not each.requires_grad]

    def cancel(self) -> None:
        self._before: Callable[[], None] | None = None
        self._outputs: list[Tensor] = []
        self._ready: dict[int, None] = {}
        self._is_queued = False

    def expect_backward(self, output: object, before: Callable[[], None]) -> None:
        self._before = before
        self._watch_parameters()
        # DistributedDataParallel ties its outputs together, so that any backward pass reaches all
        # parameters in use. Only for those in a dataclass must the graph be kept, to tell.
        tensors = list(_find_tensors(output))
        if not {*map(id, tensors)} <= {*map(id, autograd.flatten(output)[0])}:
            self._outputs = tensors
        # The first parameter may be in a reentrant checkpoint, whose backward pass ends early.
        for node in filter(None, (tensor.grad_fn for tensor in tensors)):
            node.register_prehook(functools.partial(_note, weakref.ref(self), None))

    def note(self, parameter_id: int | None) -> None:
        if self._before and not self._is_queued:
            self._is_queued = True
            _engine.queue_callback(self._reduce)
        if self._before and parameter_id:
            self._ready[parameter_id] = None

    def _reduce(self) -> None:
        before, outputs, ready = self._before, self._outputs, self._ready
        parallel, self._is_queued = self._parallel(), False
        # After torch.autograd.grad, the backward pass is still to come.
        if parallel is None or not (before and ready):
            return
        self.cancel()
        before()
        reducer = parallel.reducer
        if not self._places:
            # It has those that needed a gradient when it was made.
            buckets = reducer._get_zeros_like_grad_buckets()
            own = {id(each) for bucket in buckets for each in bucket.parameters()}
            parameters = (each for each in parallel._module_parameters if id(each) in own)
            self._places = {id(each): (index, each) for index, each in enumerate(parameters)}
        places = [self._places[each] for each in ready if each in self._places]
        with torch.enable_grad():
            reducer.prepare_for_backward(outputs or [_Uses.apply(*(each for _, each in places))])
        for index, _ in places:
            reducer._autograd_hook(index)


def _note(deferral: Callable[[], _Deferral | None], parameter_id: int | None, *_: object) -> None:
    if found := deferral():
        found.note(parameter_id)


def _can_defer(parallel: Any) -> bool:
    """The first two count or call the reducer's hooks in their own way. With sparse gradients,
    which NCCL does not reduce, it cannot list its parameters."""
    tables = (part for part in parallel.modules() if isinstance(part, _TABLES))
    return not (parallel.static_graph or parallel.mixed_precision or any(t.sparse for t in tables))


def defer_all_reduces(choose: Callable[[Any], Callable[[], None] | None]) -> None:
    """`choose` gets a DistributedDataParallel at the end of its forward. If it returns a function,
    then that runs at the end of the backward pass, and only then are the all-reduces launched."""

    @compiler.disable
    def finish(parallel: Any, output: object) -> object:
        _models.add(parallel)
        before = choose(parallel)
        if not (torch.is_grad_enabled() and parallel.require_backward_grad_sync):
            return _post_forward(parallel, output)
        if parallel in _deferrals:
            _deferrals[parallel].cancel()
        if not (before and (parallel in _deferrals or _can_defer(parallel))):
            return _post_forward(parallel, output)
        if parallel not in _deferrals:
            _deferrals[parallel] = _Deferral(parallel)
        _deferrals[parallel].expect_backward(output, before)
        with parallel.no_sync():
            output = _post_forward(parallel, output)
        parallel.require_forward_param_sync = True
        return output

    def post_forward(parallel: Any, output: object) -> object:
        # Without a reducer at work, the compiler may trace this.
        has_none = parallel._use_python_reducer or parallel._delay_all_reduce_all_params
        return (_post_forward if has_none else finish)(parallel, output)

    if _REDUCER.works and autograd.SKIPS.works:
        nn.parallel.DistributedDataParallel._post_forward = post_forward  # type: ignore[method-assign,assignment]


def is_in_a_backward_pass() -> bool:
    """Whether a reducer has had some gradients of a step, and waits for the others."""
    try:
        for parallel in _models:
            parallel.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def forget_the_step() -> None:
    """A reducer notes which parameters are in use even while its all-reduces are deferred."""
    for parallel, deferral in _deferrals.items():
        deferral.cancel()
        if parallel.find_unused_parameters:
            parallel.reducer._reset_state()
