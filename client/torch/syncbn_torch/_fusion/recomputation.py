"""Keeps, in place of a layer's output, only the way to make it from the layer's input.

After each layer, and at the end of a forward, this looks at the nodes that are new in the graph. A
tensor that one has saved gets hooks if it is an output that nothing has changed. All else stays as
it is, with PyTorch's checks and the user's own hooks. It patches `Tensor.data` and `Tensor.numpy`,
through which a tensor can be changed unnoticed.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from syncbn_torch._compat import saved
from syncbn_torch._links.link import Link
from syncbn_torch._native import extension
from syncbn_torch._ops.call import Kept
from syncbn_torch._ops.synchronized import Notes, notes_of

_SEEN = "syncbn"


class _Recipe:
    """It makes the output once for all who have saved it, and lets go after the last."""

    def __init__(self, notes: Notes, x: Tensor, mask: Tensor | None, version: int) -> None:
        self._link, self._saved, self._activation = notes.link, notes.saved, notes.activation
        self._x, self._mask, self._version = x, mask, version
        self.users = self._waiting = 0
        self._y: Tensor | None = None
        self._stream: object = None

    def make(self) -> Tensor:
        x, y = self._x, self._y
        stream = torch.cuda.current_stream(x.device) if self.users > 1 and x.is_cuda else None
        if y is None or stream != self._stream:
            if _add_versions(x, self._mask) != self._version:
                message = (
                    f'the input of layer "{self._link.name.text}", which is needed for gradient '
                    "computation, has been modified by an inplace operation"
                )
                raise RuntimeError(message)
            y = extension.recompute(self._link, x, self._mask, self._saved, self._activation)
        self._waiting = (self._waiting or self.users) - 1
        self._y, self._stream = y if self._waiting else None, stream
        return y


def _add_versions(x: Tensor, mask: Tensor | None) -> int:
    return saved.version_of(x) + (0 if mask is None else saved.version_of(mask))


class _Output:
    """It keeps nothing alive, since the output's storage may outlast the graph."""

    def __init__(self, node: Any, y: Tensor, version: int) -> None:
        self._node, self._version_of_inputs = weakref.ref(node), version
        self.dtype, self.version = y.dtype, saved.version_of(y)
        self._recipe: weakref.ref[_Recipe] | None = None

    def find_recipe(self) -> _Recipe | None:
        recipe, node = self._recipe and self._recipe(), self._node()
        if recipe is None and (kept := node and _find_kept(node)):
            notes = notes_of(node)
            assert notes
            recipe = _Recipe(notes, kept.x, kept.mask, self._version_of_inputs)
            self._recipe, notes.link.fusion.is_recomputed = weakref.ref(recipe), True
        return recipe


class _View(NamedTuple):
    recipe: _Recipe
    geometry: tuple[Any, ...]

    def unpack(self) -> Tensor:
        return self.recipe.make().as_strided(*self.geometry)


_outputs: weakref.WeakKeyDictionary[UntypedStorage, _Output] = weakref.WeakKeyDictionary()


def _find_kept(node: object) -> Kept | None:
    """None if a hook has taken its tensors, or a backward pass has freed them."""
    tensors = [saved.tensor_in(slot) for slot in saved.slots_of(node)]
    return Kept(*tensors) if tensors and tensors[0] is not None else None  # type: ignore[arg-type]


def _is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _replace(slot: Any) -> None:
    tensor: Any = saved.tensor_in(slot)
    output = _outputs.get(tensor.untyped_storage()) if _is_plain(tensor) else None
    if output and (tensor.dtype, saved.version_of(tensor)) == (output.dtype, output.version):
        recipe = None if tensor.is_neg() else output.find_recipe()
        if recipe:
            recipe.users += 1
            # PyTorch keeps the hooks for as long as it would have kept the tensor.
            view = _View(recipe, (tensor.shape, tensor.stride(), tensor.storage_offset()))
            slot.register_hooks(lambda _: view, _View.unpack)


def look_behind(values: Iterable[object]) -> None:
    """At all that these depend on."""
    nodes: list[Any] = [each.grad_fn for each in values if isinstance(each, Tensor)]
    while nodes:
        node = nodes.pop()
        if node is not None and (edges := node.next_functions) and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            for slot in saved.slots_of(node):
                _replace(slot)
            nodes += [source for source, _ in edges]


def has_outputs() -> bool:
    return bool(_outputs)


def note_output(link: Link, y: Tensor) -> None:
    """An output with a residual is kept, since the residual would have to be."""
    link.fusion.is_recomputed = False
    if not saved.RECOMPUTATION.works or extension.is_watched():
        return saved.RECOMPUTATION.warn()
    look_behind([y])
    notes = None if link.fusion.adds else notes_of(y.grad_fn)
    if notes and notes.is_direct and y.numel() and (kept := _find_kept(y.grad_fn)):
        _watch_for_unnoticed_changes()
        _outputs[y.untyped_storage()] = _Output(y.grad_fn, y, _add_versions(kept.x, kept.mask))
    return None


def _forget(tensor: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and _is_plain(tensor):
        with contextlib.suppress(RuntimeError):
            _outputs.pop(tensor.untyped_storage(), None)
    return tensor


@functools.lru_cache(maxsize=None)
def _watch_for_unnoticed_changes() -> None:
    data: Any = Tensor.data
    numpy = Tensor.numpy

    @functools.wraps(numpy)
    def to_numpy(self: Tensor, **options: bool) -> Any:
        return numpy(_forget(self), **options)

    Tensor.data = property(lambda self: data.__get__(_forget(self)), data.__set__)  # type: ignore[assignment]
    Tensor.numpy = to_numpy  # type: ignore[method-assign]
