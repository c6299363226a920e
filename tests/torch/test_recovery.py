"""Training that goes on after a failure."""

import copy
import os
import threading

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from blocks import SHAPE, chain, conv
from gpus import needs_two_gpus, set_share_of_waits
from oracle import batches, compare_step, small_network, twins
from ranks import DEVICE, alone, forking, on_ranks, run, settle
from uneven import Blocks, assert_same_values, in_one_process
from uneven import twins as twins_with_skips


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
        assert syncbn_torch.reset() == (DEVICE == "cuda")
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


def run_out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError


def fail_in(direction, module):
    """Returns the hook's handle."""
    if direction == "forward":
        return module.register_forward_hook(run_out_of_memory)
    return module.register_forward_hook(lambda _, __, y: (y.register_hook(run_out_of_memory), y)[1])


@pytest.mark.parametrize("allows_skips", [False, True])
@on_ranks(2)
def test_the_manuals_recipe_under_ddp(rank, allows_skips):
    model, plain = twins_with_skips(Blocks(a=chain(), b=chain(conv()), c=conv()))
    syncbn_torch.convert_sync_batchnorm(model, allow_skips=allows_skips)
    parallel = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-6)
    optimizer, plain_optimizer = (
        torch.optim.SGD(each.parameters(), 0.01) for each in (model, plain)
    )
    checkpoint, rollbacks = copy.deepcopy(model.state_dict()), []

    def step(batch):
        loss = parallel(*batch)["y"].sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def follow_the_recipe(batch):
        try:
            return step(batch)
        except (torch.cuda.OutOfMemoryError, syncbn_torch.SyncBNError):
            if syncbn_torch.reset():
                rollbacks.append(model.load_state_dict(checkpoint))
            optimizer.zero_grad()

    # The first convolution's backward pass comes after the last exchange.
    places = [("forward", "c"), ("backward", "b"), ("forward", "a"), ("backward", "a.0")]
    for culprit, (direction, path) in zip((1, 0, 0, 1), places):
        xs = batches([2, 3], *SHAPE)
        handle = fail_in(direction, model.blocks.get_submodule(path)) if rank == culprit else None
        assert follow_the_recipe((xs[rank], "abc")) is None
        if handle:
            handle.remove()
        if rollbacks:
            plain.load_state_dict(checkpoint), rollbacks.clear()
        # The layers that have run have counted the batch.
        for ours, theirs in zip(model.buffers(), plain.buffers()):
            ours.copy_(theirs)
        assert follow_the_recipe((xs[rank], "ab")) is not None
        (torch.cat(in_one_process(plain, xs, ("ab", "ab"), "ab")).sum() / 2).backward()
        plain_optimizer.step(), plain_optimizer.zero_grad()
        assert_same_values(model, plain)


@needs_two_gpus
@pytest.mark.parametrize(
    ("wrapper", "other"),
    [("ddp", "runs ahead"), ("ddp", "waits for its GPU"), ("fully_shard", "runs ahead")],
)
def test_reset_does_not_wait_for_collectives_that_are_never_matched(wrapper, other):
    has_launched, has_raised = forking.Event(), forking.Barrier(2)

    def end():
        has_raised.wait()
        os._exit(0)

    def main(rank):
        set_share_of_waits(0)
        model, x = twins(small_network())[0], torch.randn(2, *SHAPE).double()
        if wrapper == "fully_shard":
            parallel = fsdp.fully_shard(model, mesh=init_device_mesh(DEVICE, (2,)))
        else:
            parallel = DistributedDataParallel(model, bucket_cap_mb=1e-6)
        later = syncbn_torch.SyncBatchNorm(3).double()
        for _ in range(3):
            parallel(x).sum().backward(), later(x)
        settle()
        if rank == 0:
            fail_in("forward", model[2])
            with pytest.raises(torch.cuda.OutOfMemoryError):
                parallel(x)
            has_launched.wait()
        else:
            parallel(x).sum().backward()
            # This exchange is behind the collectives.
            later(x)
            has_launched.set()
        if rank == 1 and other == "waits for its GPU":
            threading.Thread(target=end).start()
            settle()
        with pytest.raises(syncbn_torch.SyncBNError, match=r"has launched \d+.*restart the job"):
            syncbn_torch.reset()
        end()

    run(2, main)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the ranks fail at different places")
@on_ranks(2)
def test_ddp_goes_on_after_a_failure_in_forward_and_is_refused_after_one_in_backward(rank):
    model, _ = twins(small_network())
    parallel, x = DistributedDataParallel(model), torch.randn(2, *SHAPE).double()

    def fail(direction):
        handle = fail_in(direction, model[2] if rank else nn.Identity())
        with pytest.raises(torch.cuda.OutOfMemoryError if rank else syncbn_torch.SyncBNError):
            parallel(x).sum().backward()
        handle.remove()

    fail("forward")
    assert not syncbn_torch.reset()
    parallel(x).sum().backward()
    fail("backward")
    with pytest.raises(syncbn_torch.SyncBNError, match="middle of a backward pass; restart"):
        syncbn_torch.reset()
