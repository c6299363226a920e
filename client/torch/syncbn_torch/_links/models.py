"""Which models hold a layer. A module does not know its parents, so the modules that may be parents
are recorded here, weakly."""

from __future__ import annotations

import contextlib
import weakref
from typing import Iterator

from torch import nn

from syncbn_torch._compat.modules import WRAPPERS

_parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# By a module's id: the id of each outermost module that holds it, and its path there. It is kept
# until a module is recorded, or else a first step would take quadratic time.
_places: dict[int, list[tuple[int, str]]] = {}


def record(*modules: nn.Module | None) -> None:
    _places.clear()
    for module in modules:
        if module is not None:
            _parents[id(module)] = module


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        model = model.module
    return model


def _without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPERS)


def paths_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but the paths leave wrappers out."""
    return ((_without_wrappers(path), module) for path, module in unwrap(model).named_modules())


def _survey(parents: dict[int, nn.Module]) -> dict[int, list[tuple[int, str]]]:
    outermost = parents.copy()
    places: dict[int, list[tuple[int, str]]] = {}
    # A module may be half built.
    for parent in parents.values():
        with contextlib.suppress(AttributeError):
            for child in nn.Module.children(parent):
                outermost.pop(id(child), None)
    for key, model in outermost.items():
        with contextlib.suppress(AttributeError):
            for path, module in nn.Module.named_modules(unwrap(model)):
                places.setdefault(id(module), []).append((key, path))
    return places


def _find_places(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    # A module can also be moved, or freed, without a record.
    with contextlib.suppress(KeyError, AttributeError):
        found = [(_parents[key], path) for key, path in _places[id(layer)]]
        if all(unwrap(model).get_submodule(path) is layer for model, path in found):
            return found
    parents = dict(_parents.items())
    places = _survey(parents)
    _places.update(places)
    return [(parents[key], path) for key, path in places.get(id(layer), ())] or [(layer, "")]


def find_models(layer: nn.Module) -> list[nn.Module]:
    """The outermost modules that hold it, or else the layer itself."""
    return [model for model, _ in _find_places(layer)]


def find_paths(layer: nn.Module) -> list[str]:
    """Its path in each of those models, from the longest."""
    paths = {_without_wrappers(path) for _, path in _find_places(layer)}
    return sorted(paths, key=lambda path: (-len(path), path))
