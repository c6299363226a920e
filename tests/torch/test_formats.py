"""Pickled models of every release load whole."""

from pathlib import Path

import pytest
import torch

import syncbn_torch
from oracle import batches, compare_step
from ranks import on_ranks
from stored import make_model


@pytest.mark.parametrize("version", [1, 2])
@on_ranks(2)
def test_a_stored_model_loads_and_trains(rank, version):
    device = torch.empty(0).device
    file = Path(__file__).with_name("formats") / f"{version}.pt"
    model = torch.load(file, device, weights_only=False)
    with torch.device("cpu"):
        plain = make_model().to(device)
    assert [type(layer).__name__ for layer in model] == [type(layer).__name__ for layer in plain]
    assert model[1].process_group == "node"
    syncbn_torch.convert_sync_batchnorm(model[-1])
    syncbn_torch.revert_sync_batchnorm(plain)
    plain[1] = torch.nn.BatchNorm1d(3).double()
    plain[1].load_state_dict(model[1].state_dict())
    compare_step(model, plain, batches([2, 3], 3, 3))
