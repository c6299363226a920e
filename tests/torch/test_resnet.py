"""ResNet-18 under DistributedDataParallel, against one process on the whole batch."""

import pytest
from torch import nn

import resnet
import syncbn_torch
from ranks import run


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    path = resnet.train_one_process(tmp_path_factory.mktemp("resnet"))
    yield path
    path.unlink()


def distance(rank, one_process, convert):
    model = convert(resnet.build())
    resnet.train(nn.parallel.DistributedDataParallel(model, broadcast_buffers=False), rank)
    return resnet.distance(model.state_dict(), one_process)


def expect_the_same(one_process):
    def main(rank):
        found = distance(rank, one_process, syncbn_torch.convert_sync_batchnorm)
        print(f"rank {rank} is {found:.1e} from one process")
        assert found <= resnet.WITHIN

    return main


def test_it_equals_one_process(one_process):
    run(3, expect_the_same(one_process))


@pytest.mark.broad
def test_it_does_across_two_nodes_with_no_daemon_started_by_hand(one_process, nodes):
    run(
        3,
        expect_the_same(one_process),
        prepare=lambda rank: nodes.enter(rank // 2),
        store="tcp://10.77.0.1:29500",
    )


@pytest.mark.broad
def test_unsynchronized_batch_norm_does_not(one_process):
    def main(rank):
        assert distance(rank, one_process, lambda model: model) > 1e-2

    run(3, main)
