"""Jobs as in production: kernels that poll, beside DistributedDataParallel's NCCL. Each rank has a
GPU of its own while there are any, and the other ranks are on the host."""

import functools
import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncbn_torch
from ranks import GPUS, IS_SIMULATED, SHARE_A_GPU, device_of, on_ranks, syncbnctl

needs_a_gpu = pytest.mark.skipif(not GPUS or SHARE_A_GPU, reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs 2 GPUs")
on_gpus = functools.partial(on_ranks, host_peers=True)


def own_device():
    return device_of(dist.get_rank())


def set_share_of_waits(share):
    """Of the simulator's operators, before which the host waits for the whole device."""
    if IS_SIMULATED:
        sys.modules["simulator"].waits.set_share(share)


def assert_kernels_poll(socket=None):
    report = syncbnctl("status", "--json", "--socket", socket or syncbn_torch.daemon_socket())
    modes = [rank["mode"] for rank in json.loads(report.stdout)["groups"][0]["ranks"]]
    assert modes == ["gpu-polls" if rank < GPUS else "host" for rank in range(len(modes))]


def _average(group, bucket):
    """Unlike a sum, this launches one of NCCL's kernels even for one rank."""
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def distribute(model):
    """Ranks on the host get the model back, and need `average_gradients`."""
    if dist.get_world_size() <= GPUS:
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    group = dist.new_group(list(range(GPUS)), backend="nccl")
    return model if dist.get_rank() >= GPUS else averaged_over(model, group)


def averaged_over(model, group):
    parallel = nn.parallel.DistributedDataParallel(
        model, process_group=group, broadcast_buffers=False
    )
    parallel.register_comm_hook(group, _average)
    return parallel


def average_gradients(model):
    if dist.get_world_size() > GPUS:
        gradients = [parameter.grad for parameter in model.parameters()]
        total = torch.cat([gradient.flatten() for gradient in gradients]).cpu()
        dist.all_reduce(total)
        parts = (total / dist.get_world_size()).split([each.numel() for each in gradients])
        for gradient, part in zip(gradients, parts):
            gradient.copy_(part.view(gradient.shape))
