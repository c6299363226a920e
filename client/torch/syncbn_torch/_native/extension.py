"""The C extension, from client/torch/extension. Small batches are bound by the host, so all that a
usual call does between the layer and the library is there. extension.pyi describes it."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections import deque
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec

import torch
from torch import Tensor, UntypedStorage

from syncbn_torch._compat import autograd, dispatcher, distributed
from syncbn_torch._errors import BadInput, Unfit

from .library import NATIVE, address, library

_LOCK = type(threading.RLock())
_ATTRIBUTES = (
    "weight bias running_mean running_var num_batches_tracked eps momentum track_running_stats"
).split()
_loader = ExtensionFileLoader(__name__, str(NATIVE / "lib" / "libsyncbn-extension.so"))
_module = module_from_spec(ModuleSpec(__name__, _loader, origin=_loader.path))
# PyTorch's own OpenMP team, so that no second pool competes with it.
_team = getattr(ctypes.CDLL(sys.modules["torch._C"].__file__), "GOMP_parallel", None)

# By the names in bindings.h.
_module.bind(
    forward=address(library.syncbn_forward_fused),
    recompute=address(library.syncbn_recompute),
    backward=address(library.syncbn_backward_fused),
    backward_post=address(library.syncbn_backward_post),
    backward_wait=address(library.syncbn_backward_wait),
    convolution_backward=torch.ops.aten.convolution_backward.default,
    sit_out=address(library.syncbn_sit_out),
    run_on_threads=address(_team if torch.backends.openmp.is_available() else None),
    get_num_threads=torch.get_num_threads,
    Tensor=Tensor,
    Parameter=torch.nn.Parameter,
    dlpack=getattr(Tensor, "__dlpack_c_exchange_api__", None),
    **{name: getattr(Tensor, name) for name in "data_ptr is_neg stride get_device copy_".split()},
    # Its __init__ is Python that does nothing.
    new_storage=functools.partial(UntypedStorage.__new__, UntypedStorage),
    storage_data_ptr=UntypedStorage.data_ptr,
    # In the order of syncbn_dtype, and then the counter's and the mask's.
    dtypes=(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool),
    empty_like=torch.empty_like,
    empty_vector=lambda x, dtype: x.new_empty(x.shape[1], dtype=dtype),
    is_grad_enabled=torch.is_grad_enabled,
    is_capturing=torch.cuda.is_current_stream_capturing,
    profiler=autograd.PROFILER,
    **dispatcher.WATCHERS,
    **dispatcher.DEVICES,
    default_group=distributed.default_group,
    acquire=_LOCK.acquire,
    release=_LOCK.release,
    deque_append=deque.append,
    BadInput=BadInput,
    Unfit=Unfit,
    describe=lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}",
    has_no_properties=functools.lru_cache(maxsize=256)(
        lambda kind: not any(hasattr(kind, name) for name in _ATTRIBUTES)
    ),
)
sys.modules[__name__] = _module
