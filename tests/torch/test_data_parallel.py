"""Replicas on threads. Without a GPU nn.DataParallel makes none, so its three steps that need one
are played here, on one device."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from oracle import assert_near, randomized, small_network
from ranks import DEVICE, alone
from syncbn_torch import DataParallelWithCallback, SyncBNError, convert_model


def replicate(module, copies):
    def one(part, index):
        replica = part._replicate_for_data_parallel()
        replica._modules = {name: one(child, index) for name, child in part._modules.items()}
        for name, parameter in part._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
        for name, buffer in part._buffers.items():
            replica._buffers[name] = buffer.clone() if index and buffer is not None else buffer
        return replica

    return [one(module, index) for index in range(copies)]


class OnThreads(nn.DataParallel):
    def replicate(self, module, device_ids):
        return replicate(module, len(device_ids))

    def forward(self, x):
        parts = x.chunk(3)
        replicas = self.replicate(self.module, range(len(parts)))
        with ThreadPoolExecutor(len(parts)) as threads:
            calls = [threads.submit(replica, part) for replica, part in zip(replicas, parts)]
        return torch.cat([call.result() for call in calls])


class WithCallback(DataParallelWithCallback, OnThreads):
    pass


def compare(parallel, plain, x, tolerance=1e-11):
    leaves = [x.clone().requires_grad_(), x.double().requires_grad_()]
    results = []
    for model, leaf in zip((parallel, plain), leaves):
        model.zero_grad()
        y = model(leaf)
        y.sin().sum().backward()
        results.append([y, leaf.grad, *(p.grad for p in model.parameters()), *model.buffers()])
    for ours, theirs in zip(*results):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("settings", [{}, {"momentum": None, "affine": False}])
@alone
def test_replicas_equal_the_whole_batch_down_to_a_last_batch_of_one(settings):
    plain = small_network(**settings)
    patched = OnThreads(syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain)))
    syncbn_torch.patch_replication_callback(patched)
    for parallel in (
        WithCallback(convert_model(copy.deepcopy(plain))),
        convert_model(OnThreads(copy.deepcopy(plain))),
        copy.deepcopy(patched),
    ):
        twin = copy.deepcopy(plain)
        for images in (8, 2, 1):
            compare(parallel, twin, torch.randn(images, 3, 2, 2).double())
        compare(parallel.eval(), twin.eval(), torch.randn(4, 3, 2, 2).double())


@alone
def test_the_three_classes_keep_pytorchs_numerics():
    for dims, shape in ((1, (3,)), (2, (3, 2, 2)), (3, (3, 2, 1, 2))):
        layer = randomized(getattr(syncbn_torch, f"SynchronizedBatchNorm{dims}d")(3, eps=1e-3))
        plain = getattr(nn, f"BatchNorm{dims}d")(3, eps=1e-3).double()
        assert isinstance(layer, type(plain))
        plain.load_state_dict(layer.state_dict())
        # Here clamping the variance to eps, instead of adding it, would show.
        compare(WithCallback(layer), plain, torch.randn(7, *shape) / 30, 1e-4)
        with pytest.raises(ValueError, match="expected"):
            WithCallback(layer)(torch.randn(7, *shape, 1, 1))
    with pytest.raises(ValueError, match="more than one value"):
        WithCallback(syncbn_torch.SynchronizedBatchNorm1d(3))(torch.randn(1, 3))


class Branching(nn.Module):
    def __init__(self, last_replica_does):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
        self.last_replica_does = last_replica_does

    def forward(self, x):
        return self.last_replica_does(self, x) if x.max() == 5 else self.first(x)


@alone
def test_replicas_that_part_ways_all_end():
    def fail(model, x):
        raise MemoryError("mine")

    x = torch.arange(6.0).view(6, 1)
    for deed, kind, text in (
        (fail, MemoryError, "mine"),
        (lambda model, x: x, SyncBNError, 'replica 2 returned without reaching layer "first"'),
        (lambda model, x: model.second(x), SyncBNError, '2 in layer "second"'),
    ):
        parallel = WithCallback(convert_model(Branching(deed)))
        with pytest.raises(kind, match=text):
            parallel(x)
        assert parallel.module.first.num_batches_tracked == 0
        assert parallel(x + 1).mean().abs() < 1e-6


@alone
def test_replicas_never_run_unsynchronized_in_silence():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    x = torch.randn(6, 3, 2, 2).double()
    with pytest.raises(SyncBNError, match="use DataParallelWithCallback"):
        OnThreads(convert_model(small_network()))(x)
    with pytest.raises(SyncBNError, match="checkpointing"):
        WithCallback(convert_model(Checkpointed(small_network())))(x).sum().backward()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@alone
def test_pytorchs_own_replicas():
    plain = small_network()
    devices = [0, min(1, torch.cuda.device_count() - 1)]
    parallel = DataParallelWithCallback(convert_model(copy.deepcopy(plain)), devices)
    for images in (5, 1):
        compare(parallel, plain, torch.randn(images, 3, 2, 2).double())


@alone
def test_the_timeout_may_be_infinite(monkeypatch):
    monkeypatch.setenv("SYNCBN_TIMEOUT", "inf")
    plain = small_network()
    compare(
        WithCallback(convert_model(copy.deepcopy(plain))), plain, torch.randn(6, 3, 2, 2).double()
    )


class MasksItsZeros(nn.Sequential):
    def forward(self, x):
        with syncbn_torch.masked(x[:, 0] != 0):
            return super().forward(x)


@alone
def test_a_masked_block_counts_inside_a_replica_and_is_refused_around_it():
    model = convert_model(MasksItsZeros(randomized(nn.BatchNorm1d(3))).double())
    x = torch.randn(6, 3, 5).double()
    x[:2], x[3, :, 2:] = 0, 0
    compare(WithCallback(copy.deepcopy(model)), model, x)
    outside = syncbn_torch.masked(torch.ones(1, 5, dtype=torch.bool))
    with outside, pytest.raises(ValueError, match="does not reach the replicas"):
        WithCallback(model[0])(x)


@alone
def test_installed_layers_do_as_converted_ones():
    syncbn_torch.install()
    plain, x = small_network(), torch.randn(6, 3, 2, 2).double()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    with pytest.raises(SyncBNError, match="use DataParallelWithCallback"):
        OnThreads(model)(x)
    compare(WithCallback(model), plain, x)
