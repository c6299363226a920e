"""ResNet-18 under DistributedDataParallel, against one process on the whole batch."""

import gzip
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import syncbn_torch
from ranks import run

torchvision = pytest.importorskip("torchvision")

COUNTS, STEPS, WITHIN = [2, 5, 9], 10, 1e-8
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="Fashion-MNIST is not installed")


def read(name, header, each):
    with gzip.open(DATA / name) as file:
        data = file.read(header + each * sum(COUNTS) * STEPS)[header:]
    return torch.tensor(list(data)).view(STEPS, sum(COUNTS), each)


def train(model, share, scale):
    images = read("train-images-idx3-ubyte.gz", 16, 28 * 28).double() / 255
    labels = read("train-labels-idx1-ubyte.gz", 8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(STEPS):
        x = images[step, share].view(-1, 1, 28, 28).expand(-1, 3, -1, -1)
        loss = functional.cross_entropy(model(x), labels[step, share, 0], reduction="sum")
        optimizer.zero_grad()
        (loss * scale).backward()
        optimizer.step()


def resnet():
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=10).double()


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "state"

    def main(_):
        model = resnet()
        train(model, slice(None), 1 / 16)
        torch.save(model.state_dict(), path)

    run(1, main, distributed=False)
    yield path
    path.unlink()


def distance(rank, one_process, convert):
    model = convert(resnet())
    parallel = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    train(parallel, slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1])), 3 / 16)
    wanted = torch.load(one_process, weights_only=True)
    errors = [(value - wanted[key]).abs().max() for key, value in model.state_dict().items()]
    return torch.stack(errors).max().item()


def expect_the_same(one_process):
    def main(rank):
        found = distance(rank, one_process, syncbn_torch.convert_sync_batchnorm)
        print(f"rank {rank} is {found:.1e} from one process")
        assert found <= WITHIN

    return main


def test_it_equals_one_process(one_process):
    run(3, expect_the_same(one_process))


def test_it_does_across_two_nodes_with_no_daemon_started_by_hand(one_process, nodes):
    run(
        3,
        expect_the_same(one_process),
        prepare=lambda rank: nodes.enter(rank // 2),
        store="tcp://10.77.0.1:29500",
    )


def test_unsynchronized_batch_norm_does_not(one_process):
    def main(rank):
        assert distance(rank, one_process, lambda model: model) > 1e-2

    run(3, main)
