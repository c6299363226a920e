"""Which mask a call of a layer has: its argument, or one from a `masked` block."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_torch._compat import compiler
from syncbn_torch._errors import BadInput
from syncbn_torch._groups import support

from . import blocks


class masked(blocks.Block):
    """Inside this block, each layer takes the one of `masks` that fits its input.

    A mask fits if it has the input's dimensions without the channels, each with the input's size or
    with 1. Of several, it takes the one to which the others broadcast. If there is no such mask, it
    raises an error. With no masks, the block turns an outer one off. It holds for the thread that
    enters it.
    """

    def __init__(self, *masks: Tensor) -> None:
        for mask in masks:
            _check_type(mask)
        support.require_build()
        super().__init__(masks, None)


def _check_type(mask: object) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        message = f"a mask must be a tensor of torch.bool, with False at padding; it is {kind}"
        raise BadInput(message)


@compiler.disable_if_old
def find_masks(replica: str | None) -> tuple[Tensor, ...]:
    """Those of the block that this thread is in. `replica` names the layer, if it is one."""
    if replica is not None and blocks.are_masks_elsewhere():
        message = (
            f'layer "{replica}": a masked block does not reach the replicas of nn.DataParallel; '
            "pass the mask to the model, and enter the block in its forward"
        )
        raise BadInput(message)
    return blocks.current_masks()


def _broadcasts(mask: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(mask.shape), reversed(shape))
    return mask.dim() <= len(shape) and all(own == wanted or own == 1 for own, wanted in sizes)


def _choose(
    x: Tensor, shape: tuple[int, ...], masks: tuple[Tensor, ...], *, may_lack_dims: bool
) -> Tensor:
    fitting = [
        mask
        for mask in masks
        if _broadcasts(mask, shape) and (may_lack_dims or mask.dim() == len(shape))
    ]
    finest = [mask for mask in fitting if all(_broadcasts(each, mask.shape) for each in fitting)]
    if len(finest) != 1:
        offered = " and ".join(str(tuple(mask.shape)) for mask in fitting or masks)
        message = (
            f"its input {tuple(x.shape)} needs one mask of {shape}, and "
            f"{'several fit equally well' if fitting else 'none fits'}: {offered}"
        )
        raise ValueError(message)
    return finest[0].expand(shape)


def fit(x: Tensor, given: Tensor | None, masks: tuple[Tensor, ...]) -> Tensor:
    """Returns the mask for x, at its full size. `masks` count only if none is given."""
    sizes = tuple(x.shape)
    shape = sizes[:1] + sizes[2:]
    if given is not None:
        _check_type(given)
        masks = (given,)
    mask = masks[0]
    if len(masks) > 1 or mask.shape != shape:
        mask = _choose(x, shape, masks, may_lack_dims=given is not None)
    if mask.device != x.device:
        message = f"its input is on {x.device}, and the mask on {mask.device}"
        raise ValueError(message)
    # The kernels are fastest on a dense mask, which is small beside x.
    return mask.contiguous()
