"""One call of a model whose ranks may skip layers.

All ranks make the same exchanges. Before a rank runs a layer, it runs those that it has skipped on
an empty batch, and the rest when the model returns. So it also gets their running statistics.

A part that FSDP shards launches collectives where it begins and ends. These boundaries have their
places in the order too, so a rank catches up before each of them.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from syncbn_torch._groups.session import Session
from syncbn_torch._links.link import Layer
from syncbn_torch._links.names import Name
from syncbn_torch._ops import checkpoint, synchronized
from syncbn_torch._ops.call import Call, call_of
from syncbn_torch._ops.sums import add_up

from . import buckets
from .backward_order import BackwardOrder
from .layer_order import START, LayerOrder

# Of each model, by the length of its order and the keys of its links.
orders: weakref.WeakKeyDictionary[Session, dict[tuple[int, ...], LayerOrder]] = (
    weakref.WeakKeyDictionary()
)
# In place of a layer's number.
_END = -1


def _device_of(module: nn.Module) -> torch.device | None:
    return next(
        (each.device for own in (module.parameters(), module.buffers()) for each in own), None
    )


def _stand_in(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """For an empty batch, whose results do not depend on it."""
    if parameter is None:
        return None
    return x.new_zeros(x.shape[1], dtype=parameter.dtype).requires_grad_(parameter.requires_grad)


class SkippingCall:
    """`layers` are those of the model that synchronize, in one group. Their numbers are followed
    by those of the beginning and the end of each of the `sharded` parts."""

    def __init__(self, model: nn.Module, layers: list[Layer], sharded: list[nn.Module]) -> None:
        self.model, self._layers = model, layers
        self._links = [layer._syncbn for layer in layers]
        self._numbers = {link: number for number, link in enumerate(self._links)}
        self._boundaries = {part: len(layers) + 2 * place for place, part in enumerate(sharded)}
        for link in self._links:
            link.connect()
        assert link.session
        count, known = len(layers) + 2 * len(sharded), orders.setdefault(link.session, {})
        key = count, *(link.key for link in self._links)
        self._order = known.get(key) or known.setdefault(key, LayerOrder(count))
        self._has_graph, self._backward = torch.is_grad_enabled(), BackwardOrder()
        self._device: torch.device | None = None  # of the last input
        # The group's calls so far, and for each layer among them whether it ran on this rank.
        self._calls: list[int] = []
        self._ran: dict[int, bool] = {}
        self._pairs: set[tuple[int, int]] = set()
        for link in self._links:
            link.run_skipping = self._run
        buckets.note_skips()

    def close(self) -> None:
        for link in self._links:
            link.run_skipping = None

    def _run(self, layer: Layer, call: Call) -> Tensor:
        if checkpoint.is_recomputing():
            return synchronized.run(call)
        own, given = call_of(layer, call.x).running, call.running
        is_own = given.mean is own.mean and given.variance is own.variance
        if not is_own or (own.mean is not None and layer.momentum not in (None, call.momentum)):
            message = (
                "its forward does not give batch_norm the layer's own running statistics and "
                "momentum, which a rank that skips it would use; leave allow_skips off"
            )
            raise call.link.refusal(ValueError(message))
        self._device = call.x.device
        self._advance_to(self._numbers[call.link])
        return self._run_in_order(call)

    def cross(self, part: nn.Module, values: Any, *, is_end: bool) -> Any:
        """`values` are the part's inputs or outputs. FSDP's backward pass has its hooks on them."""
        if part not in self._boundaries or checkpoint.is_recomputing():
            return values
        number = self._boundaries[part] + is_end
        if not (self._order.is_known and number in self._ran):
            self._advance_to(number)
        with contextlib.suppress(ValueError):
            return self._backward.before_return(values)
        return values

    def finish(self, output: object) -> object:
        self._advance_to(_END)
        if not self._order.is_known:
            self._order.learn(self._pairs, has_repeats=len(self._calls) > len(self._ran))
        try:
            return self._backward.before_return(output)
        except ValueError as error:
            raise self._links[0].refusal(error) from None

    def _run_in_order(self, call: Call) -> Tensor:
        call.x = self._backward.before_call(call.x)
        y = synchronized.run(call)
        self._backward.after_call(y)
        return y

    def _advance_to(self, wanted: int) -> None:
        if self._order.is_known and wanted in self._ran:
            message = (
                "it is called out of the order of the earlier steps, or for a second time; with "
                "allow_skips, a model that has run all layers once must keep to their order"
            )
            raise self._links[wanted].refusal(ValueError(message))
        while (chosen := self._next_call(wanted)) != _END:
            runs, is_layer = chosen == wanted, chosen < len(self._layers)
            if not (runs or is_layer or self._order.is_known):
                message = (
                    "another rank calls a part of its model that FSDP shards, and this one does "
                    "not; all ranks must call the same sharded parts, so skip inside them"
                )
                raise self._links[0].refusal(ValueError(message))
            if self._ran.setdefault(chosen, runs) != runs:
                message = (
                    "this rank makes only some of the calls that another rank makes, or makes them "
                    "in another order; with allow_skips, a rank makes all calls of a layer or "
                    "none, and a layer that may be skipped is registered before any that follows"
                )
                raise self._links[chosen].refusal(ValueError(message))
            self._calls.append(chosen)
            if runs:
                return
            if is_layer:
                self._run_empty(self._layers[chosen])

    def _next_call(self, wanted: int) -> int:
        if not self._order.is_known:
            return self._agree(wanted)
        sequence, place = self._order.sequence, len(self._calls)
        return sequence[place] if place < len(sequence) else _END

    def _agree(self, wanted: int) -> int:
        """It waits on the host."""
        link, previous = self._links[0], self._calls[-1] if self._calls else START
        if checkpoint.is_capturing():
            message = (
                "with allow_skips, a step can be captured only once the order of the layers is "
                "known; first run a step in which each layer is called once"
            )
            raise link.refusal(ValueError(message))
        # How many ranks have come to each layer, and how many of those from the previous call.
        counts = torch.zeros(2, len(self._order.sequence), dtype=torch.float64, device="cpu")
        if wanted != _END:
            counts[: 2 if self._ran.get(previous, True) else 1, wanted] = 1
        name = Name(f"{link.name.text} (choosing call {len(self._calls) + 1} of its model)")
        arrived, followed = add_up(link, name, counts.view(-1)).view(2, -1).tolist()
        if not any(arrived):
            return _END
        # All ranks cross a boundary together.
        numbers = [number for number, count in enumerate(arrived) if count]
        layers = [number for number in numbers if number < len(self._layers)]
        chosen = self._order.earliest(layers or numbers)
        if followed[chosen] and chosen not in self._ran:
            self._pairs.add((previous, chosen))
        return chosen

    def _run_empty(self, layer: Layer) -> None:
        link = layer._syncbn
        if getattr(layer, "has_uninitialized_params", bool)():
            message = "it is lazy, and this rank has never run it; run it once before training"
            raise link.refusal(ValueError(message))
        device = _device_of(layer) or self._device or _device_of(self.model) or "cpu"
        x = torch.empty(0, layer.num_features, dtype=torch.float32, device=device)
        call = call_of(layer, x)
        if self._boundaries:
            # In a part that all ranks skip, they are still sharded.
            call.weight, call.bias = _stand_in(call.weight, x), _stand_in(call.bias, x)
        with checkpoint.outside_of_checkpoints(), torch.set_grad_enabled(self._has_graph):
            self._run_in_order(call)
