"""transformers' Wav2Vec2-Conformer under DDP, with its LayerDrop and with padded utterances."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from ranks import DEVICE, on_ranks
from uneven import assert_same_values, checkpointed, learn

transformers = pytest.importorskip("transformers")
SAMPLES_A_FRAME = 8
RETURNS_TUPLES = transformers.__version__.startswith("4.")


def conformer():
    dropouts = "hidden", "activation", "attention", "conformer_conv"
    config = transformers.Wav2Vec2ConformerConfig(
        **{f"{name}_dropout": 0.0 for name in dropouts},
        **{f"conv_{name}": (SAMPLES_A_FRAME,) for name in ("dim", "stride", "kernel")},
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_conv_pos_embeddings=2,
        conv_depthwise_kernel_size=3,
        apply_spec_augment=False,
        # The default, a group norm, counts the padding too.
        feat_extract_norm="layer",
    )
    return transformers.Wav2Vec2ConformerModel(config).to(DEVICE, torch.float64).train()


def in_parallel(plain):
    model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), allow_skips=True)
    return model, DistributedDataParallel(
        model, find_unused_parameters=True, broadcast_buffers=False
    )


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.long)])
@on_ranks(2)
def test_it_trains_as_one_process_would(rank, checkpoints):
    plain = conformer()
    model, parallel = in_parallel(plain)
    if checkpoints:
        model.gradient_checkpointing_enable(checkpointed.keywords)
    assert model.config.layerdrop == 0.1
    plain.config.layerdrop = 0.0
    ran = torch.zeros(2, 4, device="cpu")

    def on_some_rows(forward, number, x, attention_mask, **rest):
        rows = ran[:, number].repeat_interleave(2).nonzero().view(-1).to(x.device)
        y = forward(x[rows], attention_mask[rows], **rest) if len(rows) else x[rows]
        y = x.index_copy(0, rows, y[0] if len(rows) and RETURNS_TUPLES else y)
        return (y, None) if RETURNS_TUPLES else y

    for number, (ours, theirs) in enumerate(zip(model.encoder.layers, plain.encoder.layers)):
        ours.register_forward_pre_hook(lambda *_, n=number: ran[rank, n].fill_(1) and None)
        theirs.forward = functools.partial(on_some_rows, theirs.forward, number)
    lengths = torch.tensor([[64], [40], [24], [56]])
    speech, valid = torch.randn(6, 4, 64).double(), torch.arange(64) < lengths
    own, uneven_layers = slice(2 * rank, 2 * rank + 2), 0
    torch.manual_seed(rank)
    for x in speech:
        ran.zero_()
        learn(model, parallel(x[own], valid[own]).last_hidden_state.sin().sum())
        dist.all_reduce(ran)
        learn(plain, plain(x, valid).last_hidden_state.sin().sum() / 2)
        uneven_layers += (ran[0] != ran[1]).sum()
    assert uneven_layers >= 2
    assert_same_values(model, plain)


@on_ranks(2)
def test_with_a_mask_extra_padding_changes_nothing(rank):
    plain, speech = conformer(), torch.randn(4, 2, 2, 128).double()[:, rank]
    lengths = torch.tensor([[[64], [40]], [[24], [56]]])[rank]

    def train(width, *, masks):
        model, parallel = in_parallel(plain)
        valid = torch.arange(width) < lengths
        frames = valid[:, ::SAMPLES_A_FRAME]
        torch.manual_seed(rank)
        for x in speech:
            with syncbn_torch.masked(*[frames] * masks):
                y = parallel(x[:, :width] * valid, valid).last_hidden_state
            learn(model, y[frames].sin().sum())
        return model

    # The model's convolution reads one frame past an utterance, so the least padding has that one.
    assert_same_values(train(128, masks=True), train(72, masks=True))
    with pytest.raises(AssertionError, match="is off by"):
        assert_same_values(train(128, masks=False), train(72, masks=False))
