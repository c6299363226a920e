"""What is watching PyTorch's operators, and the device and stream that they would use."""

from __future__ import annotations

from inspect import isbuiltin, isclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import Feature, find

_DIRECT_CALLS = Feature("layers go through the dispatcher, which is slower, and are not fused")
_TRACERS = Feature("a layer cannot train under a dispatch mode", warns=False)
OWN_FORWARDS = Feature("a layer that overrides forward cannot be converted", warns=False)


def _counts(mode: Any) -> Callable[[Any], bool]:
    def probe(count: Callable[[], int]) -> bool:
        before = count()
        with mode():
            return count() == before + 1

    return probe


def _answers(question: Callable[[], bool]) -> bool:
    return type(question()) is bool


def _is_a_stack(mode_at: Callable[[int], object]) -> bool:
    with TorchFunctionMode() as mode:
        return mode_at(count_function_modes() - 1) is mode


_DispatchMode = _DIRECT_CALLS.find("torch.utils._python_dispatch:TorchDispatchMode", isclass)
_count_dispatch_modes = _DIRECT_CALLS.find(
    "torch._C:_len_torch_dispatch_stack", _counts(_DispatchMode)
)
_DIRECT_CALLS.find("torch._C:_len_torch_function_stack", _counts(TorchFunctionMode))
_DIRECT_CALLS.find("torch.autograd.forward_ad:_current_level", lambda level: type(level) is int)
has_transforms = _DIRECT_CALLS.find("torch._C:_are_functorch_transforms_active", _answers) or bool
_has_key = _DIRECT_CALLS.find(
    "torch._C:_dispatch_tls_is_dispatch_key_included",
    lambda has: _answers(lambda: has("PreDispatch")),
)
# Its name will do, but takes microseconds to look up.
_KEYS = find("torch:DispatchKey", lambda keys: _answers(lambda: _has_key(keys.PreDispatch)))
_PRE_DISPATCH = _KEYS.PreDispatch if _KEYS else "PreDispatch"


def _traces_before_dispatch() -> bool:
    return _has_key is not None and _has_key(_PRE_DISPATCH)


# For the extension, to which a dual level of 0 means that something is always watching.
WATCHERS = {
    "forward_ad": vars(torch.autograd.forward_ad) if _DIRECT_CALLS.works else {"_current_level": 0},
    "dispatch_modes": _count_dispatch_modes,
    "is_tracing": find("torch._C:_is_tracing", _answers) or torch.jit.is_tracing,
    "has_transforms": has_transforms,
    "traces_before_dispatch": _traces_before_dispatch,
}

count_function_modes = OWN_FORWARDS.find(
    "torch._C:_len_torch_function_stack", _counts(TorchFunctionMode)
)
WATCHERS["function_modes"] = count_function_modes
_function_mode_at = OWN_FORWARDS.find("torch._C:_get_function_stack_at", _is_a_stack)


def function_modes() -> list[TorchFunctionMode]:
    """The innermost is last."""
    return [_function_mode_at(place) for place in range(count_function_modes())]


_KEYS = _TRACERS.find("torch._C:_TorchDispatchModeKey", lambda keys: keys.PROXY != keys.FUNCTIONAL)
_mode_of = _TRACERS.find(
    "torch._C:_get_dispatch_mode",
    lambda get: hasattr(get(_KEYS.FAKE) or Tensor, "__torch_dispatch__"),
)
_FakeTensor = find("torch._subclasses:FakeTensor", lambda kind: issubclass(kind, Tensor))
KNOWS_TRACERS = _TRACERS.works


def _is_under(tracer: str) -> bool:
    if not KNOWS_TRACERS and (_count_dispatch_modes is None or _count_dispatch_modes()):
        _TRACERS.require()
    return KNOWS_TRACERS and _mode_of(getattr(_KEYS, tracer)) is not None


def has_no_values(x: Tensor) -> bool:
    """Then nothing is computed, so nothing may be exchanged, or waited for."""
    return _is_under("FAKE") or x.is_meta or isinstance(x, _FakeTensor or ())


def is_functionalizing() -> bool:
    return _is_under("FUNCTIONAL")


def is_recording() -> bool:
    """Whether a tracer is running operators on real values."""
    return _is_under("PROXY") or WATCHERS["is_tracing"]() or _traces_before_dispatch()


def _exchange_device(device: int) -> int:
    before = torch.cuda.current_device()
    torch.cuda.set_device(device)
    return before


# For the extension. Calling them would start CUDA.
DEVICES = {
    "current_stream": find("torch._C:_cuda_getCurrentRawStream", isbuiltin)
    or (lambda device: torch.cuda.current_stream(device).cuda_stream),
    "exchange_device": find("torch._C:_cuda_exchangeDevice", isbuiltin) or _exchange_device,
    # Selecting a device would make a context there, and a new thread reports device 0.
    "restore_device": find("torch._C:_cuda_maybeExchangeDevice", isbuiltin) or _exchange_device,
}
