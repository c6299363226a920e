"""Checkpointing that reuses the first pass's statistics."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import syncbn_torch
from blocks import SHAPE, WithActivation, chain, check_step, fused_twins
from oracle import assert_near, batches, compare_step, randomized, twins
from ranks import alone, failure_of, kill_own_daemon, on_ranks
from uneven import checkpointed


def network():
    twice = chain(nn.Tanh())
    own_forward, cumulative = WithActivation(3), nn.BatchNorm2d(3, momentum=None)
    return randomized(
        nn.Sequential(chain(nn.SiLU()), twice, twice, own_forward, cumulative)
    ).double()


def nested(model, x):
    return checkpointed(lambda x: model[2:](checkpointed(model[:2], x)), x)


@on_ranks(2)
def test_the_second_pass_changes_nothing_even_if_only_one_rank_makes_it(rank):
    """An exchange in it would be a mismatch."""
    for convert in (twins, fused_twins):
        model, plain = convert(network())
        for call in (checkpointed, nested):
            check_step(model, plain, call=functools.partial(call, model) if rank else None)
        check_step(model, plain, call=functools.partial(checkpointed, model))
    compare_step(model, plain, batches([0, 3], *SHAPE), call=functools.partial(checkpointed, model))


@on_ranks(2)
def test_the_gradients_have_the_same_bits_in_each_backward_pass_and_after_a_restart(rank):
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        with_options = syncbn_torch.SyncBatchNorm(3, fuse_relu=True)
        model = syncbn_torch.convert_sync_batchnorm(network().append(with_options).to(dtype))
        x = batches([2, 3], *SHAPE, dtype=dtype)[rank].requires_grad_()
        leaves = [x, *model.parameters()]
        wanted = torch.autograd.grad(model(x).sin().sum(), leaves)
        loss = nested(model, x).sin().sum()
        if rank == 0 and dtype == torch.float32:
            kill_own_daemon()
        for _ in range(2):
            grads = torch.autograd.grad(loss, leaves, retain_graph=True)
            assert all(map(torch.equal, grads, wanted))
        assert [layer.num_batches_tracked for layer in model[3:]] == [2, 2, 2]


@on_ranks(2)
def test_frozen_layers_and_tensors_that_need_the_dispatcher(rank):
    model, plain = twins(
        nn.Sequential(nn.BatchNorm2d(3, affine=False), nn.Tanh(), chain()).double()
    )
    call = functools.partial(checkpointed, model)
    for needs_grad in (False, rank == 0):
        check_step(model, plain, call=call, needs_grad=needs_grad)
    for each in (model, plain):
        each[0].num_batches_tracked = each[0].num_batches_tracked.int()
    check_step(model, plain, call=call)


@alone
def test_one_process_counts_the_batch_once_too():
    syncbn_torch.install()
    plain, x = network().append(nn.SyncBatchNorm(3)).double(), batches([3], *SHAPE)[0]
    model = copy.deepcopy(plain)
    syncbn_torch.convert_sync_batchnorm(model[:-1])
    plain(x), nested(model, x).sum().backward()
    for ours, theirs in zip(model.buffers(), plain.buffers()):
        assert_near(ours, theirs, 1e-11)


@on_ranks(2)
def test_a_second_pass_that_takes_another_path_is_an_error(rank):
    model, _ = twins(nn.Sequential(chain(), chain()).double())
    path = [0, 1]

    def block(x):
        return model[path.pop(0)](x)

    y = checkpointed(block, batches([2, 3], *SHAPE)[rank])
    failure_of(y.sum().backward, "ARGUMENT", '"1.1": .* where the first pass called "0.1"')


@on_ranks(2)
def test_so_is_one_that_has_a_mask_where_the_first_had_none(rank):
    layer, x = syncbn_torch.SyncBatchNorm(3).double(), batches([2, 3], *SHAPE)[rank]
    masks = [None, x[:, 0] < torch.inf]
    y = checkpointed(lambda x: layer(x, mask=masks.pop(0)), x)
    failure_of(y.sum().backward, "ARGUMENT", "'masked'.* where the first pass")


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler breaks the graph at a layer")
@pytest.mark.parametrize("activation", [None, "silu"])
@on_ranks(2)
def test_a_compiled_checkpoint_without_our_contexts_repeats_no_layer(rank, activation):
    def forward(x):
        return model[2](checkpoint.checkpoint(model[1], model[0](x), use_reentrant=False))

    middle = nn.Sequential(nn.BatchNorm2d(3), nn.SiLU())
    model, plain = twins(nn.Sequential(nn.BatchNorm2d(3), middle, chain()).double())
    if activation:
        named = syncbn_torch.SyncBatchNorm(3, activation=activation).double()
        named.load_state_dict(model[1][0].state_dict())
        model[1] = nn.Sequential(named)
    # This backend has Inductor's partitioner.
    call = torch.compile(forward, backend="aot_eager_decomp_partition", fullgraph=True)
    check_step(model, plain, call=call)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it cannot compile both passes alike")
@pytest.mark.parametrize(
    "compiled", [pytest.param("the block", marks=pytest.mark.long), "the checkpoint"]
)
@on_ranks(2)
def test_with_the_compiler(rank, compiled):
    """One rank compiles."""
    model, plain = twins(chain(nn.SiLU(), chain()).double())
    compile_ = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    if compiled == "the block":
        call = functools.partial(checkpointed, compile_(model))
    else:
        call = compile_(
            lambda x: checkpoint.checkpoint(
                model, x, use_reentrant=False, context_fn=syncbn_torch.checkpoint_contexts
            )
        )
    for _ in range(2):
        check_step(model, plain, call=call if rank else None)
