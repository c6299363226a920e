"""Conversion. A layer stays the same object and only changes its class, so its parameters, hooks,
mode and place in the model are all kept."""

from __future__ import annotations

from typing import Any, Callable, Iterator, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ._layers import BatchNorm, SyncBatchNorm, trace_as_leaf
from ._library import SyncBNError
from ._scope import Scope
from ._session import Link

M = TypeVar("M", bound=nn.Module)

_SYNCHRONIZED_ALIKE = (nn.SyncBatchNorm.forward, _BatchNorm.forward, BatchNorm.forward)


def _from_functional(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    return training, input, weight, bias, (running_mean, running_var, None), momentum, eps


class _Redirect(TorchFunctionMode):
    """Catches the batch norm inside a subclass's own forward."""

    def __init__(self, layer: SyncBatchNorm) -> None:
        super().__init__()
        self.layer = layer
        self.seen = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm:
            training, *call = _from_functional(*args, **kwargs)
        elif func is torch.batch_norm and not kwargs:
            x, weight, bias, mean, variance, *settings, _ = args
            training, *call = _from_functional(x, mean, variance, weight, bias, *settings)
        else:
            return func(*args, **kwargs)
        self.seen = True
        return self.layer._exchange(*call) if training else func(*args, **kwargs)


class _Redirected(SyncBatchNorm):
    """What such a forward reaches through super(): plain batch norm, which is caught too."""

    forward = BatchNorm.forward


def _redirected(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.fx.Proxy):
            return trace_as_leaf(self, args, kwargs)
        if not self._synchronizes():
            return own_forward(self, *args, **kwargs)
        redirect = _Redirect(self)
        batches = None if torch.compiler.is_compiling() else self.num_batches_tracked
        version = 0 if batches is None else batches._version
        try:
            with redirect:
                result = own_forward(self, *args, **kwargs)
        except SyncBNError:
            # It counted the batch before it tried.
            if batches is not None and batches._version != version:
                batches.sub_(1)
            raise
        if not redirect.seen and not any(isinstance(part, _BatchNorm) for part in self.children()):
            message = (
                f'layer "{self._link.path}" ({self._original.__name__}) normalizes without calling '
                "batch_norm, so it cannot be synchronized"
            )
            raise SyncBNError(message)
        return result

    return forward


def _rebuild(original: type) -> Any:
    return object.__new__(_synchronized_class(original))


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    # A generated class cannot be found by its name.
    return _rebuild, (self._original,), self.__getstate__()


_classes: dict[type, type] = {}


def _generate(original: Any) -> type:
    members: dict[str, Any] = {
        "__module__": __name__,
        "__reduce_ex__": _reduce,
        "_original": original,
    }
    mixin: type = SyncBatchNorm
    if original.forward not in _SYNCHRONIZED_ALIKE:
        mixin, members["forward"] = _Redirected, _redirected(original.forward)
    if getattr(original, "cls_to_become", None):
        members["cls_to_become"] = _synchronized_class(original.cls_to_become)
    # Whatever the original defines wins, but not PyTorch's own way to synchronize.
    overruled = (nn.SyncBatchNorm,) if issubclass(original, nn.SyncBatchNorm) else ()
    return type(f"Sync{original.__name__}", (original, mixin, *overruled), members)


def _synchronized_class(original: type) -> type:
    # DistributedDataParallel refuses a model on the CPU that holds one of PyTorch's.
    if original in (nn.SyncBatchNorm, BatchNorm):
        return SyncBatchNorm
    return _classes.get(original) or _classes.setdefault(original, _generate(original))


def _find_unreachable(module: nn.Module, channel_last: bool) -> str | None:
    if "aten::batch_norm" in str(getattr(module, "inlined_graph", "")):
        return "is scripted or traced"
    if isinstance(module, torch.fx.GraphModule):
        calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
        if any("batch_norm" in getattr(call, "__name__", "") for call in calls):
            return "is a graph that calls batch_norm itself"
    if isinstance(module, _BatchNorm) and not isinstance(module, SyncBatchNorm):
        if "forward" in module.__dict__:
            return "has had its forward replaced"
        if channel_last and type(module).forward not in _SYNCHRONIZED_ALIKE:
            return "has a forward of its own, which knows nothing of channel_last"
    return None


def convert(module: M, process_group: Any, channel_last: bool) -> M:
    scope = Scope(process_group)
    for path, part in module.named_modules():
        problem = _find_unreachable(part, channel_last)
        if problem:
            name = f'"{path}"' if path else "the model"
            message = f"{name} ({type(part).__name__}) {problem}; convert before that is done"
            raise SyncBNError(message)
    for path, layer in _batch_norms(module):
        own_scope = scope
        if process_group is None:
            had = layer._link.scope if isinstance(layer, SyncBatchNorm) else None
            own_scope = had or Scope(layer.__dict__.get("process_group"))
        if not isinstance(layer, SyncBatchNorm):
            layer.__class__ = _synchronized_class(type(layer))
        layer.__dict__.pop("process_group", None)
        layer.channel_last = channel_last or getattr(layer, "channel_last", False)
        layer.fuse_relu = getattr(layer, "fuse_relu", False)
        layer._link = Link(own_scope, path)
    return module


def _batch_norms(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, part) for path, part in module.named_modules() if isinstance(part, _BatchNorm))


def convert_sync_batchnorm(module: M, process_group: Any = None) -> M:
    """Makes every batch-norm layer in `module` synchronized, in place, and returns `module`.

    `process_group` is a ProcessGroup, "node" for the ranks of each node, or None. With None, a
    layer that has a group keeps it, and the others span all ranks. torch.distributed need not be
    initialized yet.
    """
    return convert(module, process_group, channel_last=False)


def revert_sync_batchnorm(module: M) -> M:
    """Gives every converted layer its original class back, in place, and returns `module`."""
    for _, layer in _batch_norms(module):
        if type(layer) is nn.SyncBatchNorm:
            convert_sync_batchnorm(layer)
        if not isinstance(layer, SyncBatchNorm):
            continue
        plain: Any = BatchNorm if layer.channel_last else getattr(layer, "_original", BatchNorm)
        if issubclass(plain, nn.SyncBatchNorm):
            layer.__dict__["process_group"] = layer.process_group
        del layer._link
        if not issubclass(plain, BatchNorm):
            del layer.channel_last, layer.fuse_relu
        layer.__class__ = plain
    return module
