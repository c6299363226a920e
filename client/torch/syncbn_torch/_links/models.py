"""Which models hold a layer. A module does not know its parents, so the modules that may be parents
are recorded here, weakly."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from typing import Iterator

from torch import nn

from syncbn_torch._compat.modules import WRAPPERS

_parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def record(*modules: nn.Module | None) -> None:
    for module in modules:
        if module is not None:
            _parents[id(module)] = module


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        model = model.module
    return model


def paths_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but the paths leave wrappers out."""
    for path, module in unwrap(model).named_modules():
        yield ".".join(part for part in path.split(".") if part not in WRAPPERS), module


def find_models(layer: nn.Module) -> list[nn.Module]:
    """The outermost modules that hold it, or else the layer itself."""
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    for parent in list(_parents.values()):
        # It may be half built.
        with contextlib.suppress(AttributeError):
            for child in nn.Module.children(parent):
                parents[id(child)].append(parent)
    holders, unvisited = {id(layer): layer}, [layer]
    while unvisited:
        found = {id(each): each for each in parents[id(unvisited.pop())] if id(each) not in holders}
        holders.update(found)
        unvisited += found.values()
    return [each for each in holders.values() if not parents[id(each)]] or [layer]


def find_paths(layer: nn.Module) -> list[str]:
    """Its path in each of those models, from the longest."""
    paths = {
        path for model in find_models(layer) for path, part in paths_in(model) if part is layer
    }
    return sorted(paths, key=lambda path: (-len(path), path))
