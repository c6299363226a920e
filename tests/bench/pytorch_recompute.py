"""Recomputation beside the plain model, fusion alone and activation checkpointing."""

import copy
from functools import partial

from timing import Table, compare  # isort: skip

import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import models

import syncbn_torch
from models import convolutions, images
from pytorch_steps import PLAIN, WARM_UPS, chosen, kibibytes_kept, own_batch, variant_of
from syncbn_torch._check.cost import peak_bytes

# Each with the classes of its blocks, and the target for what it keeps.
CASES = {
    "stack": (
        lambda: convolutions(3, *[32] * 24, activation=nn.ReLU),
        "Conv2dNormActivation",
        0.55,
    ),
    "densenet121": (models.densenet121, "_DenseLayer", 0.55),
    "mobilenet_v2": (models.mobilenet_v2, "InvertedResidual", 0.45),
    "efficientnet_b0": (models.efficientnet_b0, "MBConv", 0.45),
    "resnet50": (models.resnet50, "Bottleneck", 0.8),
    "hrnet_w18_small": (
        partial(timm.create_model, "hrnet_w18_small"),
        "BasicBlock Bottleneck",
        0.8,
    ),
}


def run_in_a_checkpoint(forward, x):
    x = x if isinstance(x, torch.Tensor) else list(x)
    return checkpoint(forward, x, use_reentrant=False, context_fn=syncbn_torch.checkpoint_contexts)


def with_checkpoints(fused, kinds, x, kibibytes):
    """On as few of the first blocks, which are the largest, as will keep no more than that."""
    if kinds == "Conv2dNormActivation":
        fused = nn.Sequential(*(fused[first : first + 4] for first in range(0, len(fused), 4)))
        blocks = list(fused)
    else:
        blocks = [each for each in fused.modules() if type(each).__name__ in kinds.split()]

    def keeps_too_much(count):
        for number, block in enumerate(blocks):
            vars(block).pop("forward", None)
            if number < count:
                block.forward = partial(run_in_a_checkpoint, block.forward)
        return kibibytes_kept(fused, x, warm_ups=0) > kibibytes

    fewest, most = 0, len(blocks)
    while fewest < most:
        middle = (fewest + most) // 2
        fewest, most = (middle + 1, most) if keeps_too_much(middle) else (fewest, middle)
    keeps_too_much(most)
    return fused


def recompute(rank, options):
    kept = Table("Memory kept for backward, with recompute", PLAIN, unit="KiB")
    peak = Table("Peak memory of a step, with recompute", PLAIN, unit="KiB")
    beside_fusion = Table("Step with recompute", "fusion alone", each=1.06)
    beside_checkpoints = Table("Step with recompute", "checkpoints that keep as little")
    for name, (make, kinds, target) in chosen(CASES, options).items():
        plain, x = make(), own_batch(rank, images(64 if name == "stack" else 160, 4))
        ours, fused, checkpointed = (
            syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), fuse=True, recompute=on)
            for on in (True, False, False)
        )

        def step(model, x=x):
            torch.manual_seed(0)
            model.zero_grad(set_to_none=False)
            model(x).sin().sum().backward()

        for model in (ours, fused, plain) * WARM_UPS:
            step(model)
        assert all(
            torch.equal(a.grad, b.grad) for a, b in zip(ours.parameters(), fused.parameters())
        )
        variant, sizes = variant_of(name, x), [kibibytes_kept(each, x, 0) for each in (ours, plain)]
        kept.add(variant, *([[size]] for size in sizes), target)
        peak.add(
            variant, *([[peak_bytes(partial(step, each), set()) / 1024]] for each in (ours, plain))
        )
        sides = ours, fused, with_checkpoints(checkpointed, kinds, x, sizes[0])
        times = compare([partial(step, each) for each in sides], options.rounds, 1, warms_up=False)
        beside_fusion.add(variant, *times[:2])
        beside_checkpoints.add(variant, *times[::2])
    for table in (kept, peak, beside_fusion, beside_checkpoints):
        table.emit()
