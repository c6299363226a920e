"""nn.Module's hooks, replicas and moves between devices."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any, Callable

from torch import nn

from . import Feature, find

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
else:
    BatchNormBase = nn.BatchNorm2d.__base__

# What torch.compile, FSDP and activation checkpointing put in a path, maybe on some ranks only.
WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# In the dictionary of each of nn.DataParallel's replicas.
IS_REPLICA = "_is_replica"

_REPLICAS = Feature("replicas cannot be synchronized", warns=False)
_REPLICAS.find("torch.nn:Module._call_impl", inspect.isfunction)
_MARKS_REPLICAS = find(
    "torch.nn:Module._replicate_for_data_parallel",
    lambda copy: IS_REPLICA in vars(copy(nn.Module())),
)
# Without it a layer's token stays behind, and the compiler makes no CUDA graphs.
_MOVES = find("torch.nn:Module._apply", inspect.isfunction)
_CHECKS_DIMS = find("torch.nn:BatchNorm2d._check_input_dim", inspect.isfunction)


def members_for(owner: type[nn.Module], after_moving: Callable[[Any], None]) -> dict[str, object]:
    """The private methods that a class of layers needs."""

    def apply(layer: Any, *args: object, **kwargs: object) -> object:
        super(owner, layer)._apply(*args, **kwargs)
        after_moving(layer)
        return layer

    return {
        **({"_apply": apply} if _MOVES else {}),
        **({} if _CHECKS_DIMS else {"_check_input_dim": lambda _layer, _x: None}),
    }


def mark_all_replicas() -> None:
    """Patches nn.DataParallel, if PyTorch leaves no mark that we know."""
    plain_replicate = nn.DataParallel.replicate

    def replicate(parallel: Any, module: nn.Module, devices: Any) -> list[nn.Module]:
        replicas: list[nn.Module] = plain_replicate(parallel, module, devices)
        for part in nn.ModuleList(replicas).modules():
            part.__dict__[IS_REPLICA] = True
        return replicas

    if not _MARKS_REPLICAS:
        nn.DataParallel.replicate = replicate  # type: ignore[method-assign,assignment]


def redirect_calls(module: nn.Module, make: Callable[[Callable[..., Any]], object]) -> None:
    """The module's calls, with their hooks, go to `make(call)`. `call` takes the module first."""
    _REPLICAS.require()
    module.__dict__["_call_impl"] = make(type(module)._call_impl)


def child_of(parent: nn.Module, name: str) -> nn.Module | None:
    """This runs none of the parent's own code, since that may be half built."""
    with contextlib.suppress(AttributeError):
        child = nn.Module.__getattr__(parent, name)
        return child if isinstance(child, nn.Module) else None
    return None


def _tables_of_hooks(module: nn.Module) -> list[dict[int, object]]:
    return [
        each for name, each in vars(module).items() if "hooks" in name and isinstance(each, dict)
    ]


def find_hooks(module: nn.Module, kind: type) -> list[int]:
    tables = _tables_of_hooks(module)
    return [key for table in tables for key, hook in table.items() if isinstance(hook, kind)]


def remove_hooks(module: nn.Module, kind: type) -> None:
    """Their handles do not outlast a pickle."""
    for key in find_hooks(module, kind):
        for table in _tables_of_hooks(module):
            table.pop(key, None)
