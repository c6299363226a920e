"""What a layer's own forward has done so far, and what that says about the images of its batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from syncbn_torch._links.link import Layer
from syncbn_torch._ops.call import Call

_RESHAPES = frozenset("view view_as reshape reshape_as flatten unflatten unsqueeze".split())
_TRANSPOSES = frozenset("transpose permute movedim moveaxis swapaxes swapdims t".split())
_COPIES = frozenset("clone contiguous detach to float half type_as view reshape".split())


@functools.lru_cache(maxsize=None)
def _is_elementwise(name: str) -> bool:
    """`name` is that of a function, a method or an operator, such as __rmul__ or relu_."""
    name = name[3:-2] if name[:3] in ("__i", "__r") else name.strip("_")
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
    return name in _COPIES or any(torch.Tag.pointwise in each.tags for each in overloads)


def _name_of(function: object) -> str:
    return getattr(function, "__name__", "")


class History:
    def __init__(self, layer: Layer, input: object) -> None:
        self.layer, self.input = layer, input
        self.functions: list[object] = []
        # Until it normalizes: each function, its arguments and its result.
        self.operations: list[tuple[object, tuple[object, ...], object]] | None = []

    @property
    def has_normalized(self) -> bool:
        return self.operations is None

    def note_norm(self) -> None:
        self.operations = None

    def note(self, function: object, args: Any, kwargs: dict[str, object], result: object) -> None:
        self.functions.append(function)
        if self.operations is not None:
            self.operations.append((function, (*args, *kwargs.values()), result))

    def _has_called(self, names: frozenset[str]) -> bool:
        return any(_name_of(function) in names for function in self.functions)

    def has_looked_at_empty_input(self) -> bool:
        """Then it may have taken another course than the ranks that have images."""
        x, operations = self.input, self.operations or ()
        is_empty = isinstance(x, Tensor) and x.numel() == 0
        return is_empty and any(each is x for _, given, _ in operations for each in given)

    def keeps_images_apart(self, result: object) -> bool:
        """Whether each value of `result` comes from one of the input, and from parameters."""
        apart = [self.input]

        def is_apart(value: object) -> bool:
            return isinstance(value, nn.Parameter) or any(value is each for each in apart)

        for function, given, made in self.operations or ():
            operands = [each for each in given if isinstance(each, Tensor)]
            if _is_elementwise(_name_of(function)) and all(map(is_apart, operands)):
                apart.append(made)
            else:
                apart = [each for each in apart if each is not made]
        return is_apart(result)

    def may_have_images_as_channels(self, call: Call) -> bool:
        """Instance, group and layer norm can be written as batch norm, with the images among the
        channels. A tensor of the layer's own shows that the channels do not depend on the batch."""
        x, input = call.x, self.input
        if x is input or not isinstance(input, Tensor):
            return False
        is_one_image = x.shape[0] == 1 and (self._has_called(_RESHAPES) or input.shape[0] > 1)
        if not (
            is_one_image or (self._has_called(_TRANSPOSES) and x.shape[:2] == input.shape[1::-1])
        ):
            return False
        own = *self.layer.parameters(), *self.layer.buffers()
        given = call.weight, call.bias, call.running.mean
        return not any(each is tensor for each in given for tensor in own)
