"""One rank runs the model alone in training mode, inside local()."""

import copy
import os
import threading

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from blocks import WithActivation
from oracle import assert_near, batches, compare_step, small_network, twins
from ranks import barrier, failure_of, on_ranks


def compare_alone(model, plain, call):
    x, results = batches([3], 3, 2, 2)[0], []
    for each, run in ((model, call), (plain, plain)):
        leaf = x.clone().requires_grad_()
        y = run(leaf)
        y.sin().sum().backward()
        results.append([y, leaf.grad, *(parameter.grad for parameter in each.parameters())])
        each.zero_grad()
    for ours, theirs in zip(*results):
        assert_near(ours, theirs, 1e-11)


def locally(call):
    """The backward pass comes after the block."""

    def run(x):
        with syncbn_torch.local():
            return call(x)

    return run


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"allow_skips": True}], ids=str)
@on_ranks(2)
def test_one_rank_trains_alone_and_the_group_goes_on(rank, options):
    network = small_network(track_running_stats=False)
    model, plain = twins(network.append(WithActivation(4, track_running_stats=False).double()))
    syncbn_torch.convert_sync_batchnorm(model, **options)
    for _ in range(2):
        for call in (
            locally(model),
            locally(lambda x: checkpoint(model, x, use_reentrant=False)),
            locally(lambda x: checkpoint(model, x, use_reentrant=True)),
            lambda x: checkpoint(locally(model), x, use_reentrant=False),
        )[: 4 * rank]:
            compare_alone(model, plain, call)
        torch.manual_seed(0)
        compare_step(model, plain, batches([2, 3], 3, 2, 2))
        model.zero_grad(), plain.zero_grad()


@on_ranks(2)
def test_a_synchronized_checkpoint_stays_so_when_its_backward_pass_is_in_the_block(rank):
    model, plain = twins(small_network(track_running_stats=False))
    inputs = batches([2, 3], 3, 2, 2)
    x, joined = inputs[rank].requires_grad_(), torch.cat(inputs).detach().requires_grad_()
    y = checkpoint(model, x, use_reentrant=False)
    with syncbn_torch.local():
        y.sin().sum().backward()
    plain(joined).sin().sum().backward()
    assert_near(x.grad, joined.grad.split([2, 3])[rank], 1e-11)


@on_ranks(2)
def test_update_bn_on_one_rank_needs_no_daemon(rank):
    os.environ["SYNCBN_SOCKET"] = "/nowhere"
    syncbn_torch.install()
    plain = small_network()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    if rank == 0:
        averages, loader = (
            (AveragedModel(parallel.module), AveragedModel(plain)),
            batches([2, 3], 3, 2, 2),
        )
        for each in averages:
            with syncbn_torch.local():
                update_bn(loader, each)
        for ours, theirs in zip(*(each.buffers() for each in averages)):
            assert_near(ours, theirs, 1e-11)
    barrier()


@on_ranks(2)
def test_it_holds_for_its_own_thread_and_keeps_an_outer_mask(rank):
    layer, x = syncbn_torch.SyncBatchNorm(1, momentum=1), torch.tensor([[0.0], [2], [7]]) + 4 * rank
    with syncbn_torch.masked(torch.tensor([True, True, False])), syncbn_torch.local():
        layer(x)
        assert layer.running_mean == 1 + 4 * rank
        with syncbn_torch.masked():
            layer(x)
        assert layer.running_mean == 3 + 4 * rank
        thread = threading.Thread(target=layer, args=[x])
        thread.start(), thread.join()
        assert layer.running_mean == 5


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler breaks the graph at a layer")
@on_ranks(2)
def test_a_compiled_model_notices_the_block(rank):
    model, plain = twins(small_network(track_running_stats=False))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        torch.manual_seed(0)
        compare_step(model, plain, batches([2, 3], 3, 2, 2), call=compiled)
        model.zero_grad(), plain.zero_grad()
        if rank:
            compare_alone(model, plain, locally(compiled))


@on_ranks(2)
def test_the_timeout_of_a_rank_that_runs_alone_mentions_it(rank):
    os.environ["SYNCBN_TIMEOUT"] = "0.3"
    if rank == 0:
        layer = syncbn_torch.SyncBatchNorm(1)
        failure_of(lambda: layer(torch.ones(2, 1)), "TIMEOUT", r"syncbn_torch\.local\(\)")
    barrier()
