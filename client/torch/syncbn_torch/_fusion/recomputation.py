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
from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from syncbn_torch._compat import saved
from syncbn_torch._links.link import Link
from syncbn_torch._native import extension
from syncbn_torch._ops.activations import is_a_relu
from syncbn_torch._ops.call import Kept
from syncbn_torch._ops.synchronized import Notes, notes_of

from . import guards

_SEEN = "syncbn"


class _Input(NamedTuple):
    """A tensor that a recipe keeps. PyTorch would have kept it too, and made the same check."""

    tensor: Tensor
    version: int

    def unpack(self) -> Tensor:
        if saved.version_of(self.tensor) != self.version:
            message = (
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a batch norm's input of the shape {tuple(self.tensor.shape)}"
            )
            raise RuntimeError(message)
        return self.tensor


class _View(NamedTuple):
    """Of an output that is made again."""

    recipe: _Recipe
    geometry: tuple[Any, ...]

    def unpack(self) -> Tensor:
        return self.recipe.make().as_strided(*self.geometry)


class _Recipe:
    """It makes the output once for all who have saved it, and lets go after the last."""

    def __init__(
        self, notes: Notes, x: _Input, mask: _Input | None, residual: _Input | _View | None
    ) -> None:
        self._link, self._saved, self._activation = notes.link, notes.saved, notes.activation
        self._x, self._others, self._device = x, (mask, residual), x.tensor.device
        self.users = self._waiting = 0
        self._y: Tensor | None = None
        self._stream: object = None
        notes.link.fusion.is_recomputed = True

    def make(self) -> Tensor:
        y, is_shared_on_a_gpu = self._y, self.users > 1 and self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device) if is_shared_on_a_gpu else None
        if y is None or stream != self._stream:
            x = self._x.unpack()
            mask, residual = (each.unpack() if each else None for each in self._others)
            y = extension.recompute(self._link, x, mask, residual, self._saved, self._activation)
        self._waiting = (self._waiting or self.users) - 1
        self._y, self._stream = y if self._waiting else None, stream
        return y


class _Output:
    """It keeps nothing alive, since the output's storage may outlast the graph."""

    def __init__(self, y: Tensor, kept: Kept, *, has_a_residual: bool) -> None:
        self._node: Callable[[], object] = weakref.ref(y.grad_fn)
        self._versions = [
            0 if each is None else saved.version_of(each) for each in (kept.x, kept.mask)
        ]
        self.dtype, self.version, self.has_a_residual = y.dtype, saved.version_of(y), has_a_residual
        self._recipe: Callable[[], _Recipe | None] = lambda: None

    def make_recipe(self, residual: _Input | _View | None) -> _Recipe | None:
        node = self._node()
        notes, kept = notes_of(node), _find_kept(node)
        if not (notes and kept):
            return None
        mask = None if kept.mask is None else _Input(kept.mask, self._versions[1])
        recipe = _Recipe(notes, _Input(kept.x, self._versions[0]), mask, residual)
        self._recipe = weakref.ref(recipe)
        return recipe

    def view(self, tensor: Tensor) -> _View | None:
        recipe = self._recipe() or (None if self.has_a_residual else self.make_recipe(None))
        if recipe is None:
            return None
        recipe.users += 1
        return _View(recipe, (tensor.shape, tensor.stride(), tensor.storage_offset()))


_outputs: weakref.WeakKeyDictionary[UntypedStorage, _Output] = weakref.WeakKeyDictionary()


def _find_kept(node: object) -> Kept | None:
    """None if a hook has taken its input, or a backward pass has freed it."""
    tensors = [saved.tensor_in(slot) for slot in saved.slots_of(node)]
    return Kept(*tensors) if tensors and tensors[0] is not None else None  # type: ignore[arg-type]


def _is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _find_unchanged(tensor: Any) -> _Output | None:
    output = _outputs.get(tensor.untyped_storage()) if _is_plain(tensor) else None
    is_unchanged = output and (tensor.dtype, saved.version_of(tensor)) == (
        output.dtype,
        output.version,
    )
    return output if is_unchanged and not tensor.is_neg() else None


def _replace(slot: Any) -> None:
    tensor: Any = saved.tensor_in(slot)
    output = _find_unchanged(tensor)
    view = output and output.view(tensor)
    if view:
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


def _find_residual(x: Tensor, residual: Tensor) -> _Input | _View | None:
    """None unless it costs no memory. Of a chain of blocks, every other one keeps its output, so
    that none takes more than two passes to make."""
    output = _find_unchanged(residual)
    if output:
        return None if output.has_a_residual else output.view(residual)
    is_kept_anyway = guards.is_saved_upstream(residual, x)
    return _Input(residual.detach(), saved.version_of(residual)) if is_kept_anyway else None


def _note(y: Tensor, residual: Tensor | None) -> _Recipe | None:
    """A node that has added a residual does not keep it. So that recipe is made at once, and only
    for a node that has saved its own output, and will thus hold the recipe."""
    notes = notes_of(y.grad_fn)
    kept = _find_kept(y.grad_fn) if notes and notes.is_direct and y.numel() else None
    if notes is None or kept is None:
        return None
    source = None
    if residual is not None:
        source = _find_residual(kept.x, residual) if is_a_relu(notes.activation) else None
        if source is None:
            return None
    _watch_for_unnoticed_changes()
    output = _outputs[y.untyped_storage()] = _Output(y, kept, has_a_residual=bool(source))
    return source and output.make_recipe(source)


def note_output(link: Link, residual: Tensor | None, y: Tensor) -> None:
    link.fusion.is_recomputed = False
    saved.RECOMPUTATION.warn()
    if saved.RECOMPUTATION.works and not extension.is_watched():
        # It must last until the node's own slot holds it.
        _recipe = _note(y, residual)
        look_behind([y])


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
    Tensor.numpy = to_numpy  # type: ignore[assignment, method-assign]
