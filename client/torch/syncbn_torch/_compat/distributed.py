"""torch.distributed. It patches the start and the end of a process group, and
DistributedDataParallel's check of batch-norm layers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from typing import Any, Callable

from torch import nn
from torch.distributed import distributed_c10d

from . import Feature, find

_C10D = "torch.distributed.distributed_c10d"
_MEETING = Feature("the ranks cannot find their store", warns=False)
_TIMEOUT = Feature("the timeout is not that of the process group")
_ENDING = Feature("a destroyed process group keeps its daemon until the process exits")
_COUNTING = Feature("reset() cannot tell whether a collective still waits for a rank")


def _takes(count: int) -> Callable[[Any], bool]:
    return lambda function: function.__code__.co_argcount == count


_default_store = _MEETING.find(f"{_C10D}:_get_default_store", _takes(0))
_TIMEOUT.find(f"{_C10D}:ProcessGroup._device_types", inspect.isdatadescriptor)
_TIMEOUT.find(f"{_C10D}:ProcessGroup._get_backend", inspect.isroutine)
_unregister = _ENDING.find(f"{_C10D}:_unregister_process_group", inspect.isbuiltin)
_unregister_all = _ENDING.find(f"{_C10D}:_unregister_all_process_groups", inspect.isbuiltin)
_WATCHING = Feature("install() may not notice that it has no layer to synchronize")
_set_world = _WATCHING.find(f"{_C10D}:_update_default_pg", _takes(1))
_world = _COUNTING.find(f"{_C10D}:_world", lambda world: isinstance(world.pg_names, dict))
_COUNTING.find(
    "torch._C:_distributed_c10d.Backend._get_sequence_number_for_group", inspect.isroutine
)
_has_a_plain_default = find(
    f"{_C10D}:_World.default_pg",
    lambda default: default.fget.__code__.co_names == tuple({"_default_pg"} & {*vars(_world)}),
)
# The default process group or None, for the extension. The public way runs two Python functions.
default_group = (
    functools.partial(getattr, _world, "_default_pg")
    if _has_a_plain_default
    else lambda: distributed_c10d.group.WORLD
)
# Without it there is no check to get past.
_check_layers = find(
    "torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle", _takes(2)
)


def default_store() -> Any:
    _MEETING.require()
    return _default_store()


def timeout_of(process_group: Any) -> float:
    """In seconds, or 0 if it has none."""
    for device in process_group._device_types if _TIMEOUT.works else ():
        options = getattr(process_group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            return float(options._timeout.total_seconds())  # type: ignore[union-attr]
    return 0


def count_collectives() -> dict[str, int]:
    """How many this rank has launched in each process group's NCCL. Gloo counts its sends too."""
    counts = {}
    for group, name in list(_world.pg_names.items()) if _COUNTING.works and _TIMEOUT.works else ():
        for backend in map(group._get_backend, group._device_types):
            with contextlib.suppress(RuntimeError):
                if "nccl" in backend.name():
                    # The parts of a split group may share their name.
                    first = distributed_c10d.get_global_rank(group, 0)
                    counts[f'"{name}" of rank {first}'] = backend._get_sequence_number_for_group()
    return counts


def is_sharded(module: nn.Module) -> bool:
    """By FSDP2, which takes long to import, and was private before PyTorch 2.6."""
    homes = map(sys.modules.get, ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"))
    return any(isinstance(module, getattr(home, "FSDPModule", ())) for home in homes)


def after_destroying(call: Callable[[str | None], object]) -> None:
    """`call` gets a process group's name, or None for all of them. A patch of destroy_process_group
    itself would miss scripts that have imported it by name."""
    if _ENDING.works:
        patches = vars(distributed_c10d)
        patches["_unregister_process_group"] = lambda name: (_unregister(name), call(name))
        patches["_unregister_all_process_groups"] = lambda: (_unregister_all(), call(None))


def around_change_of_world(call: Callable[[], object]) -> None:
    """`call` runs just before and just after the default process group is set or destroyed."""
    if _WATCHING.works:
        vars(distributed_c10d)["_update_default_pg"] = lambda new: (call(), _set_world(new), call())


def exempt_from_ddps_check(others_in: Callable[[nn.Module], list[nn.Module]]) -> None:
    """It refuses any nn.SyncBatchNorm on the CPU. From now on it sees only `others_in(model)`."""
    if _check_layers:

        @functools.wraps(_check_layers)
        def check(parallel: nn.Module, model: nn.Module) -> None:
            others = others_in(model)
            _check_layers(parallel, types.SimpleNamespace(modules=lambda: others))

        nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = check  # type: ignore[method-assign,assignment]
