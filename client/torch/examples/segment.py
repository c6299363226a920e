"""Trains a small segmentation network at one to three images a rank.

    torchrun --nproc-per-node 3 segment.py

The pictures are drawn on the spot: discs and squares of one colour, in noise and uneven light.
"""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import syncbn_torch

SIDE = 32
CLASSES = 3


def draw(images: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(images, 1, 1, generator=random)

    rows, columns = torch.arange(SIDE).view(-1, 1), torch.arange(SIDE)
    labels = torch.zeros(images, SIDE, SIDE, dtype=torch.long)
    for label in (1, 2):
        down, across = (rows - uniform(6, 26)).abs(), (columns - uniform(6, 26)).abs()
        distance = down.hypot(across) if label == 1 else down.maximum(across)
        labels[distance < uniform(4, 8)] = label
    pictures = nn.functional.one_hot(labels, CLASSES).permute(0, 3, 1, 2).float()
    noise = torch.randn(pictures.shape, generator=random)
    return pictures + noise + uniform(-1, 1).unsqueeze(1), labels


def build() -> nn.Module:
    def block(inputs: int, dilation: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, 16, 3, padding=dilation, dilation=dilation, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(16), nn.ReLU())

    return nn.Sequential(block(3, 1), block(16, 2), block(16, 1), nn.Conv2d(16, CLASSES, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save", metavar="FILE", help="where to save the state_dict")
    arguments = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = syncbn_torch.convert_sync_batchnorm(build().to(device))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05, momentum=0.9)
    random = torch.Generator().manual_seed(1 + rank)
    for _ in range(arguments.steps):
        pictures, labels = draw(1 + rank % 3, random)
        loss = nn.functional.cross_entropy(parallel(pictures.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if rank == 0:
        if arguments.save:
            torch.save(model.state_dict(), arguments.save)
        pictures, labels = draw(64, torch.Generator().manual_seed(0))
        with torch.no_grad():
            guesses = model.eval()(pictures.to(device)).argmax(1).cpu()
        shares = [
            ((guesses == label) & (labels == label)).sum()
            / ((guesses == label) | (labels == label)).sum()
            for label in range(CLASSES)
        ]
        print(f"mean IoU {sum(shares) / CLASSES:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
