"""Runs PyTorch's CUDA build on the simulator. Import it before PyTorch.

PyTorch's allocator, streams, device guards, autograd threads, graphs and NCCL backend are the real
ones. Its kernels cannot run, so each CUDA operator is served by the CPU's, which is queued on the
stream. This uses private names, and so holds for one release.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import time
import traceback
import warnings
from ctypes import c_int, c_void_p
from pathlib import Path

# Global, so that PyTorch finds these before NVIDIA's libraries.
LIBRARIES = Path(__file__).parents[1] / "syncbn_torch/native/tests/sim"
runtime, *_ = (
    ctypes.CDLL(LIBRARIES / name, ctypes.RTLD_GLOBAL)
    for name in ("libcuda.so.1", "libpython-runtime.so", "libnccl.so.2")
)

import torch  # noqa: E402
import torch._inductor.config  # noqa: E402
import torch.cuda.nccl  # noqa: E402
import torch.utils._triton  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

from . import sync_batch_norm, waits  # noqa: E402

CPU = torch.device("cpu")
# These launch no kernel.
UNSERVED = {
    "_efficientzerotensor",
    "_local_scalar_dense",
    "copy_",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}

HostFunction = ctypes.CFUNCTYPE(None, c_void_p)
runtime.cudaLaunchHostFunc.argtypes = c_void_p, c_void_p, c_void_p
runtime.cudaStreamIsCapturing.argtypes = c_void_p, ctypes.POINTER(c_int)

queued, captured, numbers = {}, {}, itertools.count(1)


@HostFunction
def run_job(number):
    try:
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            (captured.get(number) or queued[number])()
        queued.pop(number, None)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(os.EX_SOFTWARE)


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def enqueue(job):
    status, number = c_int(), next(numbers)
    runtime.cudaStreamIsCapturing(current_stream(), status)
    if not status.value and waits.is_due(torch._C._cuda_getDevice()):
        runtime.cudaDeviceSynchronize()
    (captured if status.value else queued)[number] = job
    runtime.cudaLaunchHostFunc(current_stream(), run_job, number)


@atexit.register
def finish_jobs():
    """They cannot run once the interpreter has ended. One behind a stalled kernel never will."""
    deadline = time.monotonic() + 2
    while queued and time.monotonic() < deadline:
        time.sleep(0.001)


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def on_host(value):
    """The same memory, for a tensor on a GPU. A kernel would get any other by value."""
    if isinstance(value, torch.device):
        return CPU
    if not is_on_gpu(value):
        return value.clone() if isinstance(value, torch.Tensor) else value
    own = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device=CPU)
    return alias.set_(storage, value.storage_offset(), value.size(), value.stride())


def empty_on(device, value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.size(), value.stride(), dtype=value.dtype, device=device)


def shapes_of_results(operator, args, kwargs):
    """None if they depend on the values."""
    args, kwargs = tree_map(lambda v: empty_on("meta", v) if is_on_gpu(v) else v, (args, kwargs))
    with contextlib.suppress(NotImplementedError):
        return operator(*args, **kwargs)


def store(places, values):
    for place, value in zip(tree_leaves(places), tree_leaves(values)):
        # In eval, the CPU's batch norm returns empty statistics.
        if isinstance(place, torch.Tensor) and value is not None and value.numel():
            place.copy_(value)


def split_generator(generator):
    """Queued operators would race for the CPU's generator. This one advances as a GPU's does."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator(CPU).manual_seed(hash((generator.initial_seed(), offset)) % 2**32)


def serve_on(device, operator, args, kwargs):
    schema = operator._schema
    outs = [kwargs[each.name] for each in schema.arguments if each.is_out]
    if any(is_on_gpu(out) and not out.numel() for out in outs):
        for out, like in zip(outs, tree_leaves(shapes_of_results(operator, args, kwargs))):
            out.resize_(like.size())
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    if any(each.name == "generator" and each.kwarg_only for each in schema.arguments):
        own = kwargs.get("generator") or torch.cuda.default_generators[device.index]
        host_kwargs["generator"] = split_generator(own)
    compute = functools.partial(operator, *host_args, **host_kwargs)

    if all(each.alias_info for each in schema.returns):
        enqueue(compute)
        results = tuple(outs or args)[: len(schema.returns)]
        return results[0] if len(results) == 1 else results or None
    shapes = None if schema.is_mutable else shapes_of_results(operator, args, kwargs)
    if shapes is None:
        torch.cuda.current_stream().synchronize()
        shapes = values = compute()
        compute = lambda: values  # noqa: E731
    results = tree_map(functools.partial(empty_on, device), shapes)
    places = tree_map(on_host, results)
    enqueue(lambda: store(places, compute()))
    return results


def serve(operator, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if is_on_gpu(leaf)}
        if len(devices) != 1:
            raise RuntimeError(f"{operator} expected all tensors on one device, not {devices}")
        device = devices.pop()
        with torch.cuda.device(device):
            return serve_on(device, operator, args, kwargs)


def copy(real, keys, to, source, non_blocking=False):
    """PyTorch's own calls cudaMemcpyAsync wherever no kernel is needed."""
    with torch._C.DisableTorchFunction():
        is_plain = (to.dtype, to.size()) == (source.dtype, source.size()) and (
            to.is_contiguous() and source.is_contiguous()
        )
        if not is_plain and to.is_cuda and source.is_cuda and to.device != source.device:
            source = source.contiguous().to(to.device)
        needs_kernel = not is_plain and to.device == source.device
    if needs_kernel:
        return serve(torch.ops.aten.copy_.default, to, source)
    return real.call_boxed(keys, to, source, non_blocking)


def dropout(x, p, train):
    """It takes no generator, so the CPU's kernel would draw from the CPU's."""
    share = 1 if train is False else 1 - p
    kept = torch.empty_like(x).bernoulli_(share)
    return x * kept / (share or 1), kept.bool()


def replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    real_copy = torch.library.get_kernel(torch.ops.aten.copy_.default, "CUDA")
    library.impl("copy_", functools.partial(copy, real_copy), "CUDA", with_keyset=True)
    for name in {
        *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"),
        "aten::convolution",
    }:
        space, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if space == "aten" and base not in UNSERVED:
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            if not operator.is_view:
                library.impl(
                    operator, functools.partial(serve, operator), "CUDA", allow_override=True
                )
    for name, kernel in {**sync_batch_norm.KERNELS, "native_dropout": dropout}.items():
        library.impl(name, kernel, "CUDA", allow_override=True)
    return library


def sleep(cycles):
    runtime.cudaLaunchHostFunc(current_stream(), ctypes.CDLL(None).usleep, cycles // 2000)


def broadcast_by_copies(tensors, devices, _buffer_size):
    copies = [[each.detach().to(f"cuda:{device}") for each in tensors] for device in devices[1:]]
    return [list(tensors), *copies]


def gather_from_all(value, values=None, dst=0):
    torch.distributed.all_gather_object(
        values or [None] * torch.distributed.get_world_size(), value
    )


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    kernels = replace_kernels()
torch.backends.cudnn.enabled = False
torch.cuda._sleep = sleep
torch.cuda._device_count_nvml = lambda: int(os.environ.get("CUDA_SIM_DEVICES", "8"))
# Inductor's own kernels cannot run either. With this it calls the operators.
torch._inductor.config.fallback_by_default = True
# The stand-in for NCCL has one device in a process, and nn.DataParallel has several.
torch.cuda.nccl.is_available = lambda tensors: False
torch._C._broadcast_coalesced = broadcast_by_copies
# It has neither a gather nor a reduction to one rank.
torch.distributed.reduce = lambda tensor, dst, op: torch.distributed.all_reduce(tensor, op)
torch.distributed.gather_object = gather_from_all
torch.utils._triton.triton_hash_with_backend = lambda: "simulator"
