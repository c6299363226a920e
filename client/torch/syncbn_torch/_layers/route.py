"""The one way of every call of every linked layer: from `forward`'s arguments to a Call, and from
there to what runs it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from syncbn_torch._compat import compiler
from syncbn_torch._compat.modules import IS_REPLICA
from syncbn_torch._errors import BadInput
from syncbn_torch._groups import support
from syncbn_torch._links.link import Layer
from syncbn_torch._native import extension
from syncbn_torch._native.extension import is_connected, run_usual_call, run_usual_layer
from syncbn_torch._ops import checkpoint, layout, local, replicas, synchronized
from syncbn_torch._ops.activations import IDENTITY, Activation, activate, named
from syncbn_torch._ops.call import Call, call_of
from syncbn_torch._uneven import blocks, masks

from . import fusing


def synchronizes(layer: Layer) -> bool:
    link = layer._syncbn
    if blocks.are_used and blocks.is_local():
        return False
    return layer.training and (
        (not is_dynamo_compiling() and is_connected(link))
        or (IS_REPLICA in layer.__dict__ and not link.scope.is_alone)
        or link.scope.has_others()
    )


def run(layer: Layer, call: Call) -> Tensor:
    """Chooses the executor."""
    checkpoint.undo_second_update(layer)
    # With apex's option, the input's own layout is the one that is wanted.
    if not layer._syncbn_channel_last:
        call.x = layout.arrange(call)
    if not (call.training and synchronizes(layer)):
        return local.run(_name_of(layer) if call.mask is not None else "", call)
    if IS_REPLICA in layer.__dict__:
        return replicas.run(layer.__dict__.get(replicas.PLACE), call)
    if not support.serves(call.x):
        raise refusal(layer, support.wrong_device(call.x))
    y = synchronized.run(call) if call.link.run_skipping is None else _run_skipping(layer, call)
    if not is_dynamo_compiling() and call.link.fuses:
        fusing.note_call(layer, call.x, call.residual, call.activation, y)
    return y


@compiler.disable
def _run_skipping(layer: Layer, call: Call) -> Tensor:
    """What runs before the layer depends on what has been skipped, which no graph can know."""
    assert call.link.run_skipping
    return call.link.run_skipping(layer, call)


def run_call(layer: Layer, call: Call) -> Tensor:
    """As `run`, by the same shortcut as `run_layer`."""
    is_direct = call.training is True and not is_dynamo_compiling()
    y = run_usual_call(layer, call) if is_direct else None
    return run(layer, call) if y is None else y


def run_layer(
    layer: Layer,
    x: Tensor,
    residual: Tensor | None,
    activation: Activation,
    mask: Tensor | None = None,
) -> Tensor:
    """With the layer's own tensors and settings. The extension knows when `run` would come straight
    back to it."""
    y = None if is_dynamo_compiling() else run_usual_layer(layer, x, residual, activation, mask)
    if y is not None:
        return y
    try:
        layer._check_input_dim(x)  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise refusal(layer, error) from None
    call = call_of(layer, x)
    call.residual, call.activation, call.mask = residual, activation, mask
    return run(layer, call)


def run_forward(layer: Layer, x: Tensor, z: Tensor | None, mask: Tensor | None) -> Tensor:
    """With the layer's options, and any block's mask."""
    channel_last, name = layer._syncbn_channel_last, layer._syncbn_activation
    activation = named(name, layer._syncbn_slope) if name else IDENTITY
    if z is None and mask is None and not (channel_last or blocks.are_used):
        return run_layer(layer, x, None, activation)
    is_one_call = z is None or are_alike(x, z)
    if channel_last and x.dim() > 1:
        x, z = x.movedim(-1, 1), z.movedim(-1, 1) if z is not None and is_one_call else z
    mask = choose_mask(layer, x, mask, offered_masks(layer))
    if z is None or is_one_call:
        y = run_layer(layer, x, z, activation, mask)
        return y.movedim(1, -1) if channel_last else y
    y = run_layer(layer, x, None, IDENTITY, mask)
    y = activate(activation, (y.movedim(1, -1) if channel_last else y) + z)
    return y if mask is None else torch.where(mask.unsqueeze(-1 if channel_last else 1), y, 0)


def are_alike(x: Tensor, residual: object) -> bool:
    """Whether the library could add them."""
    return (
        isinstance(residual, Tensor)
        and not (x.is_nested or residual.is_nested)
        and x.layout is residual.layout
        and x.dtype is residual.dtype
        and x.shape == residual.shape
        and x.device == residual.device
    )


def _name_of(layer: Layer) -> str:
    return layer._syncbn.path or type(layer).__name__


def refusal(layer: Layer, error: ValueError) -> Exception:
    """Any ranks that wait for this call fail too."""
    if synchronizes(layer) and IS_REPLICA not in layer.__dict__:
        return layer._syncbn.refusal(error)
    return BadInput(f'layer "{_name_of(layer)}": {error}')


def offered_masks(layer: Layer) -> tuple[Tensor, ...]:
    """Those of the `masked` block that the layer is in."""
    if not blocks.are_used or layer._syncbn.scope.is_alone:
        return ()
    return masks.find_masks(_name_of(layer) if IS_REPLICA in layer.__dict__ else None)


def choose_mask(
    layer: Layer, x: Tensor, given: Tensor | None, offered: tuple[Tensor, ...]
) -> Tensor | None:
    if given is None and not offered:
        return None
    try:
        return masks.fit(x, given, offered)
    except ValueError as error:
        raise refusal(layer, error) from None


extension.bind(blocks=vars(blocks), is_local=blocks.is_local, note_call=fusing.note_call)
