"""Every sort of tensor, grad mode and change to a layer that plain batch norm may meet."""

import contextlib
import copy
import functools
import io

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._tensor import DTensor, Replicate, init_device_mesh
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ranks import DEVICE


class Tagged(torch.Tensor):
    pass


class Halved(torch.Tensor):
    """Its memory holds half of each value."""

    @staticmethod
    def __new__(cls, half):
        return torch.Tensor._make_subclass(cls, half)

    def __init__(self, half):
        self.half_of_it = half

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Halved(args[0].half_of_it)
        whole, kwargs = tree_map_only(Halved, values_of, (args, kwargs or {}))
        result = func(*whole, **kwargs)
        for before, after in zip(args, whole):
            if isinstance(before, Halved):
                before.half_of_it.copy_(after / 2)
        return result


def values_of(tensor):
    if isinstance(tensor, Halved):
        return tensor.half_of_it * 2
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait()
    if tensor.is_nested:
        return torch.stack(tensor.unbind())
    return tensor.detach().to_dense().resolve_neg().as_subclass(torch.Tensor)


@functools.lru_cache(maxsize=None)
def mesh_on(device_type):
    """All ranks must make it together."""
    return init_device_mesh(device_type, (torch.distributed.get_world_size(),))


def replicated(tensor):
    return DTensor.from_local(tensor, mesh_on(tensor.device.type), [Replicate()], run_check=False)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


# Each keeps the values, if they fit in bfloat16.
TENSORS = {
    "strided": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "copy on write": lambda t: torch._lazy_clone(t.clone()),
    "inference": in_inference_mode,
    "float32": lambda t: t.float(),
    "bfloat16": lambda t: t.bfloat16(),
    "subclass": lambda t: t.as_subclass(Tagged),
    "other memory": lambda t: Halved(t / 2),
    "collective's result": AsyncCollectiveTensor,
    "DTensor": replicated,
    # These two need values that are all the same, and all 0.
    "expanded": lambda t: t.flatten()[:1].clone().view([1] * t.dim()).expand(t.shape),
    "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype, device=t.device),
}
# The simulator has no kernels for these.
if DEVICE == "cpu":
    TENSORS["negated view"] = lambda t: torch._neg_view(-t)
    TENSORS["sparse"] = lambda t: t.to_sparse()
    TENSORS["mkldnn"] = lambda t: t.float().to_mkldnn()
    TENSORS["nested"] = lambda t: torch.nested.as_nested_tensor(list(t))


class PassesOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class PassesFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


MODES = {
    "grad": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "create_graph": contextlib.nullcontext,
    "checkpoint": contextlib.nullcontext,
    "autocast": lambda: torch.autocast(torch.empty(0).device.type, torch.bfloat16),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "dual level": torch.autograd.forward_ad.dual_level,
    "dispatch mode": PassesOperators,
    "function mode": PassesFunctions,
    "flop counter": lambda: FlopCounterMode(display=False),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "mutation on saved": torch.autograd.graph.allow_mutation_on_saved_tensors,
    "profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
}


def setting(**values):
    def change(layer):
        for name, value in values.items():
            setattr(layer, name, value)

    return change


def with_a_float_counter(layer):
    layer.momentum = None
    layer.num_batches_tracked.data = layer.num_batches_tracked.data / 2 + 1.5


def parametrized(layer):
    parametrize.register_parametrization(layer, "weight", nn.Softplus())


def unparametrized(layer):
    if parametrize.is_parametrized(layer):
        parametrize.remove_parametrizations(layer, "weight")


def pickled(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(layer):
    layer.load_state_dict({key: each + 1 for key, each in layer.state_dict().items()}, assign=True)


def with_plain_attributes(layer):
    for name in ("weight", "running_mean"):
        value = getattr(layer, name).detach()
        delattr(layer, name)
        setattr(layer, name, value)


def with_a_property(layer):
    weight = property(lambda self: self._parameters["weight"].square())
    layer.__class__ = type("Squared", (type(layer),), {"weight": weight})


# One that returns something replaces the layer.
CHANGES = {
    "no weight": setting(weight=None),
    "no bias": setting(bias=None),
    "no running statistics": setting(running_mean=None, running_var=None),
    "no counter": setting(num_batches_tracked=None, momentum=None),
    "stops tracking": setting(track_running_stats=False),
    "cumulative": setting(momentum=None),
    "momentum 0": setting(momentum=0),
    "momentum 1": setting(momentum=1),
    "momentum -1": setting(momentum=-1.0),
    "other eps": setting(eps=0.25),
    "float counter": with_a_float_counter,
    "tied": lambda layer: setattr(layer, "bias", layer.weight),
    "frozen": lambda layer: layer.requires_grad_(False),
    "there and back": lambda layer: layer.float().double(),
    "parametrized": parametrized,
    "unparametrized": unparametrized,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 1),
    "copied": copy.deepcopy,
    "pickled": pickled,
    "assigned": assigned,
    "property": with_a_property,
    "plain attributes": with_plain_attributes,
}
