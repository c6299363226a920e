"""What is particular to a GPU in skipping and checkpointing."""

import pytest
import torch

import syncbn_torch
from blocks import SHAPE, chain
from gpus import assert_kernels_poll, needs_a_gpu, set_share_of_waits
from ranks import DEVICE, barrier, on_ranks, settle
from uneven import Blocks, check_step, checkpointed, network, twins


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@on_ranks(2)
def test_the_kernels_recompute_and_leave_a_layer_that_nobody_ran(rank):
    model, plain = twins(network())
    model.checkpoints = rank > 0
    for paths in [("abcd", "Bd"), ("", "aD")]:
        check_step(model, plain, paths)


@needs_a_gpu
@on_ranks(2)
def test_once_the_order_is_known_the_host_never_waits_and_a_step_can_be_captured(rank):
    set_share_of_waits(0)
    model, _ = twins(Blocks(a=chain(), d=chain()))
    model.checkpoints, x = True, torch.randn(2, *SHAPE).double()

    def step(path):
        model(x, path)["y"].sum().backward()

    step("ad"), settle()
    if rank == 0:
        assert_kernels_poll()
        step(""), step("d"), step("a")
        assert not torch.cuda.current_stream().query()
    barrier()
    if rank == 1:
        step("d"), step(""), step("ad")
    model.checkpoints, graph = False, torch.cuda.CUDAGraph()
    model.zero_grad()
    with torch.cuda.graph(graph):
        step("a" * rank)
    graph.replay(), graph.replay()
    assert [block[1].num_batches_tracked for block in model.blocks.values()] == [4, 4]


@needs_a_gpu
@on_ranks(2)
def test_a_cuda_graph_may_hold_a_checkpoint_but_not_be_inside_one(rank):
    def capture(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph

    def step():
        checkpointed(layer, x, preserve_rng_state=False).sum().backward()

    layer, x = syncbn_torch.SyncBatchNorm(3), torch.randn(2, 3)
    with torch.no_grad():
        layer(x)
    capture(step).replay()
    assert layer.num_batches_tracked == 2
    with pytest.raises(ValueError, match="a CUDA graph inside a checkpoint"):
        checkpointed(capture, lambda: layer(x))
