"""Pickled models of every release load whole."""

import io
import pickle
import pickletools
import sys
from pathlib import Path

import pytest
import torch

import syncbn_torch
from blocks import fusions
from oracle import batches, compare_step
from ranks import alone, on_ranks
from stored import make_features, make_model

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", [1, 2, 3])
@on_ranks(2)
def test_a_stored_model_loads_and_trains(rank, version):
    device = torch.empty(0).device
    model = torch.load(FORMATS / f"{version}.pt", device, weights_only=False)
    with torch.device("cpu"):
        plain = make_model().to(device)
    assert [type(layer).__name__ for layer in model] == [type(layer).__name__ for layer in plain]
    assert model[1].process_group == "node"
    syncbn_torch.convert_sync_batchnorm(model[-1])
    syncbn_torch.revert_sync_batchnorm(plain)
    plain[1] = torch.nn.BatchNorm1d(3).double()
    plain[1].load_state_dict(model[1].state_dict())
    compare_step(model, plain, batches([2, 3], 3, 3))


@pytest.mark.parametrize("version", [2, 3])
@on_ranks(2)
def test_a_stored_model_still_fuses_skips_and_replicates(rank, version):
    device = torch.empty(0).device
    stored = torch.load(FORMATS / f"{version}-features.pt", device, weights_only=False)
    for block, parallel in (stored, pickle.loads(pickle.dumps(stored))):
        for _ in range(2):
            block(torch.full((2, 3), 2.0 * rank).double(), skips=rank == 0).sum().backward()
        assert fusions(block)["first"] == "ReLU"
        assert block.first.running_mean.tolist() == pytest.approx([0.19] * 3)
        assert block.second.num_batches_tracked == 2
        assert parallel.replicate.func is syncbn_torch.data_parallel.replicate_with_callback
        syncbn_torch.revert_sync_batchnorm(block)
        assert b"syncbn" not in pickle.dumps(block)


@on_ranks(2)
def test_a_pickle_names_only_public_things(rank):
    models = make_model(), *make_features()
    models[1](torch.randn(2, 3).double())
    steps = pickletools.genops(pickle.dumps(models, protocol=2))
    named = {text for step, text, _ in steps if step.name == "GLOBAL" and "syncbn" in text}
    assert "syncbn_torch unpickle" in named
    for module, name in map(str.split, named):
        assert "._" not in module
        assert name in sys.modules[module].__all__


@alone
def test_a_converted_model_loads_from_an_allow_list_and_a_later_format_is_refused():
    model = syncbn_torch.convert_sync_batchnorm(torch.nn.BatchNorm1d(3), "node")
    torch.save(model, file := io.BytesIO())
    torch.serialization.add_safe_globals([set, type(model), syncbn_torch.unpickle])
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).process_group == "node"
    with pytest.raises(syncbn_torch.SyncBNError, match=r"format 4.*upgrade syncbn_torch"):
        syncbn_torch.unpickle(4, "link")
