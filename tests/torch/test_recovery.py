"""Training that goes on after a failure."""

import pytest
import torch
from torch import nn

import syncbn_torch
from oracle import batches, compare_step, small_network, twins
from ranks import DEVICE, alone, on_ranks, settle


class RunsOutOfMemory(nn.Tanh):
    fails = False

    def forward(self, x):
        if self.fails:
            raise torch.cuda.OutOfMemoryError
        return super().forward(x)


@pytest.mark.parametrize("position", [0, 2], ids=["before the first layer", "between layers"])
@on_ranks(3)
def test_reset_drops_a_batch(rank, position):
    network = small_network(track_running_stats=False)
    network.insert(position, RunsOutOfMemory())
    model, plain = twins(network)
    compare_step(model, plain, batches([2, 3, 1], 3, 2, 2))
    for culprit in (1, 0, 0):
        model[position].fails = rank == culprit
        with pytest.raises(
            torch.cuda.OutOfMemoryError if rank == culprit else syncbn_torch.SyncBNError
        ):
            for _ in range(2):
                model(torch.ones(2, 3, 2, 2).double())
                settle()
        assert syncbn_torch.reset() == (DEVICE == "cuda" and rank != culprit)
    model[position].fails = False
    compare_step(model, plain, batches([2, 3, 1], 3, 2, 2))


@alone
def test_reset_needs_no_group():
    assert syncbn_torch.reset() is False


@on_ranks(2)
def test_a_last_batch_of_one_sample_may_be_skipped(rank):
    model, plain = twins(nn.BatchNorm1d(3).double())
    for _ in range(2):
        compare_step(model, plain, batches([2, 3], 3))
        with pytest.raises(ValueError, match="more than one value"):
            for _ in range(1 if DEVICE == "cpu" else 2):
                model(torch.ones(rank, 3).double())
                settle()
        # A GPU reports it later, when the ranks may be at different places.
        if DEVICE == "cuda":
            syncbn_torch.reset()
    compare_step(model, plain, batches([2, 3], 3))
