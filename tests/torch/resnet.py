"""ResNet-18 on Fashion-MNIST, with a share of each batch for each of three ranks."""

import gzip
import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from ranks import run

COUNTS, STEPS, WITHIN = [2, 5, 9], 10, 1e-8
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def read(name, header, each):
    with gzip.open(DATA / name) as file:
        data = file.read(header + each * sum(COUNTS) * STEPS)[header:]
    return torch.tensor(list(data)).view(STEPS, sum(COUNTS), each)


def build():
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=10).double()


def train(model, rank=None, after_backward=lambda _: None):
    """With no rank, on the whole batch."""
    share, scale = slice(None), 1 / sum(COUNTS)
    if rank is not None:
        share, scale = slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1])), scale * len(COUNTS)
    device = next(model.parameters()).device
    images = (read("train-images-idx3-ubyte.gz", 16, 28 * 28).double() / 255).to(device)
    labels = read("train-labels-idx1-ubyte.gz", 8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(STEPS):
        x = images[step, share].view(-1, 1, 28, 28).expand(-1, 3, -1, -1)
        loss = functional.cross_entropy(model(x), labels[step, share, 0], reduction="sum")
        optimizer.zero_grad()
        (loss * scale).backward()
        after_backward(model)
        optimizer.step()


def train_one_process(folder):
    """On the CPU. Returns the file of its state."""
    pytest.importorskip("torchvision")
    if not DATA.exists():
        pytest.skip("Fashion-MNIST is not installed")

    def main(_):
        model = build()
        train(model)
        torch.save(model.state_dict(), folder / "state")

    run(1, main, distributed=False, host_peers=True)
    return folder / "state"


def distance(state, file):
    wanted = torch.load(file, weights_only=True)
    errors = [(value.cpu() - wanted[key]).abs().max() for key, value in state.items()]
    return torch.stack(errors).max().item()
