"""Converted layers whose class overrides forward. This wraps that method in its class. It runs as
it is, under a function mode that turns its calls of batch_norm into Calls."""

from __future__ import annotations

import functools
import inspect
import weakref
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from syncbn_torch._compat import compiler, dispatcher
from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._errors import SyncBNError
from syncbn_torch._links.link import LINK, Layer
from syncbn_torch._ops import checkpoint
from syncbn_torch._ops.activations import IDENTITY
from syncbn_torch._ops.call import Call, Running, call_of

from . import route, timm
from .history import History

# Those of torch.batch_norm, which has another order than the functional one.
_ARGUMENTS = "input weight bias running_mean running_var training momentum eps".split()
_UNCAUGHT = (torch.native_batch_norm, torch.ops.aten.batch_norm, torch.ops.aten.native_batch_norm)

wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class Catcher(TorchFunctionMode):
    """For one call of a layer's own forward."""

    def __init__(
        self, layer: Layer, input: object, mask: Tensor | None, offered: tuple[Tensor, ...]
    ) -> None:
        super().__init__()
        self.layer, self.mask, self.offered = layer, mask, offered
        self.history = History(layer, input)
        self.counted: Tensor | None = None
        self.is_paused = False

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if func is functional.batch_norm or func is torch.batch_norm:
            return route.run_call(self.layer, self.read(func, args, kwargs))
        if func in _UNCAUGHT:
            message = f"its forward calls {func.__name__}; call torch.nn.functional.batch_norm"
            raise route.refusal(self.layer, ValueError(message))
        counts = func is Tensor.add_ and not is_dynamo_compiling()
        if counts and args[0] is self.layer.num_batches_tracked:
            self.counted = args[0]
        result = func(*args, **kwargs)
        self.history.note(func, args, kwargs, result)
        return result

    def read(self, func: object, args: Any, kwargs: dict[str, Any]) -> Call:
        if func is torch.batch_norm:
            args, kwargs = (), dict(zip(_ARGUMENTS, args), **kwargs)
        call = self._make_call(*args, **kwargs)
        self.history.note_norm()
        mixes = call.training and self.history.may_have_images_as_channels(call)
        if mixes and route.synchronizes(self.layer):
            message = (
                "its forward gives batch_norm the images as channels, which would mix the ranks' "
                "images; call instance_norm or group_norm there, or pass the layer's own weight "
                "or running statistics"
            )
            raise route.refusal(self.layer, ValueError(message))
        return call

    def _make_call(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        cudnn_enabled: bool = True,
    ) -> Call:
        link, running = self.layer._syncbn, Running(running_mean, running_var, None)
        call = Call(link, input, weight, bias, running, eps, momentum, training, IDENTITY)
        if self.mask is not None or self.offered:
            call.mask = route.choose_mask(self.layer, input, self.mask, self.offered)
        return call

    def uncount(self) -> None:
        """The forward has counted the batch before it failed."""
        if self.counted is not None:
            self.counted.sub_(1)
            self.counted = None

    def unwatched(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        """Runs the package's own code, inside the forward or after it has returned."""
        self.history.note_norm()
        self.is_paused = True
        # A mode costs time in each of PyTorch's functions, even if it does nothing.
        leaves = not is_dynamo_compiling() and dispatcher.function_modes()[-1:] == [self]
        if leaves:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            return function(*args)
        except SyncBNError:
            self.uncount()
            raise
        finally:
            self.is_paused = False
            if leaves:
                self.__enter__()  # type: ignore[no-untyped-call]

    def watch(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        try:
            with self:
                result = function(*args, **kwargs)
        except SyncBNError:
            self.uncount()
            raise
        if self.history.has_normalized or _holds_a_norm(self.layer):
            return result
        return self._after_returning_early(result)

    def _after_returning_early(self, result: object) -> object:
        layer, history = self.layer, self.history
        if history.has_looked_at_empty_input() and isinstance(result, Tensor):
            assert isinstance(history.input, Tensor)
            call = call_of(layer, history.input.reshape(0, layer.num_features))
            self.uncount()
            return result + route.run(layer, call).sum()
        if history.keeps_images_apart(result):
            return result
        message = (
            f'layer "{layer._syncbn.path}" ({type(layer).__name__}) normalizes without calling '
            "batch_norm, so it cannot be synchronized or masked"
        )
        raise SyncBNError(message)


def _holds_a_norm(layer: nn.Module) -> bool:
    return any(
        isinstance(part, BatchNormBase) for child in layer.children() for part in child.modules()
    )


def catcher_of(layer: Layer) -> Catcher | None:
    """If its own forward is running under one."""
    if (compiler.IS_OLD and is_dynamo_compiling()) or not dispatcher.count_function_modes():
        return None
    for mode in dispatcher.function_modes():
        if isinstance(mode, Catcher) and mode.layer is layer:
            return mode
    return None


def run_inherited(layer: Layer, x: Tensor, z: Tensor | None, mask: Tensor | None) -> Tensor:
    """For `super().forward`, which is always the layer itself."""
    catcher = catcher_of(layer)
    if catcher is None:
        return route.run_forward(layer, x, z, mask)
    return catcher.unwatched(route.run_forward, layer, x, z, catcher.mask if mask is None else mask)


def trace(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """For a tracer of torch.fx that looks inside, and so has recorded the hooks already. It would
    otherwise record the course that the layer takes at this moment."""
    tracer = args[0].tracer
    owner = tracer.create_proxy("get_attr", tracer.path_of_module(layer), (), {})
    return tracer.create_proxy("call_method", "forward", (owner, *args), kwargs)  # type: ignore[no-any-return]


def make_catcher(layer: Layer, args: tuple[object, ...], mask: Tensor | None) -> Catcher | None:
    """None where the forward can run without one. A base class's is inside that of its subclass."""
    checkpoint.undo_second_update(layer)
    offered = route.offered_masks(layer)
    if (mask is None and not offered and not route.synchronizes(layer)) or catcher_of(layer):
        return None
    return Catcher(layer, args[0] if args else None, mask, offered)


_watch = compiler.disable_if_old(Catcher.watch)


def _run_own(
    forward: Callable[..., object], takes_mask: bool, layer: Layer, /, *args: Any, **kwargs: Any
) -> object:
    if layer._syncbn is None or not layer._syncbn.has_own_forward:
        return forward(layer, *args, **kwargs)
    if args and isinstance(args[0], torch.fx.Proxy):
        return trace(layer, args, kwargs)
    mask = None if takes_mask else kwargs.pop("mask", None)
    catcher = make_catcher(layer, (*args, *kwargs.values()), mask)
    if catcher is None:
        return forward(layer, *args, **kwargs)
    return _watch(catcher, forward, layer, *args, **kwargs)


def _run_timms(
    otherwise: Callable[..., object], layer: Any, /, *args: Any, **kwargs: Any
) -> object:
    if timm.is_a_usual_call(layer, *args, **kwargs):
        return layer.act(layer.drop(run_inherited(layer, args[0], None, None)))
    return otherwise(layer, *args, **kwargs)


def wrap_forward(kind: type[nn.Module]) -> None:
    dispatcher.OWN_FORWARDS.require()
    own = kind.forward
    if own in wrappers:
        return
    _syncbn_run = functools.partial(_run_own, own, "mask" in inspect.signature(own).parameters)
    if timm.is_its_forward(own):
        _syncbn_run = functools.partial(_run_timms, _syncbn_run)
    plain_prepare = getattr(kind, "__prepare_scriptable__", lambda layer: layer)

    def forward(self: Layer, /, *args: object, **kwargs: object) -> object:
        return _syncbn_run(self, *args, **kwargs)

    def prepare_scriptable(layer: Layer) -> object:
        if layer._syncbn is not None and layer._syncbn.has_own_forward:
            message = f"TorchScript cannot take a {kind.__name__}; call revert_sync_batchnorm first"
            raise SyncBNError(message, "STATE")
        return plain_prepare(layer)

    # TorchScript reads the wrapped source for the other instances, but takes the wrapper's globals.
    names = getattr(own, "__globals__", globals())
    wrapper = functools.wraps(own)(
        FunctionType(forward.__code__, names, closure=forward.__closure__)
    )
    wrappers.add(wrapper)
    # The wrapper may outlast the patches of the base class.
    setattr(kind, LINK, None)
    kind.forward, kind.__prepare_scriptable__ = wrapper, prepare_scriptable  # type: ignore[method-assign,attr-defined]
