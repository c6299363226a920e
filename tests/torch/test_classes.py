"""What frameworks see of a layer's class, and what they do to it."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from oracle import batches, compare_step, randomized, twins
from ranks import alone, failure_of, on_ranks
from syncbn_torch import SyncBatchNorm, convert_sync_batchnorm, revert_sync_batchnorm


class AlsoInstanceNorm(nn.BatchNorm2d):
    def forward(self, x):
        images = x.reshape(1, -1, *x.shape[2:])
        return super().forward(x) + functional.batch_norm(
            images, None, None, training=True
        ).view_as(x)


class Ghost(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.splits = 2
        self.running_mean, self.running_var = torch.zeros(2, 2 * channels).add(1).clone().unbind()

    def forward(self, x):
        parts = x.view(-1, self.splits * x.shape[1], *x.shape[2:])
        return functional.batch_norm(
            parts, self.running_mean, self.running_var, training=True
        ).view_as(x)


@pytest.mark.parametrize("images", [1, 2, 3])
@on_ranks(2)
def test_batch_norm_as_instance_norm_is_refused(rank, images):
    layer = convert_sync_batchnorm(AlsoInstanceNorm(3))
    failure_of(lambda: layer(torch.randn(images, 3, 2, 2)), "ARGUMENT", "call instance_norm")


@on_ranks(2)
def test_ghost_batch_norm_is_synchronized(rank):
    layer, plain = twins(Ghost(3).double())
    for counts in ([2, 2], [4, 2], [4, 6]):
        compare_step(layer, plain, batches(counts, 3, 2, 2))


class WithOurNames(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.channel_last, self.fuse_relu, self._link = True, "no", 7

    def forward(self, x):
        assert (self.fuse_relu, self._link) == ("no", 7)
        return super().forward(x.mT).mT if self.channel_last else None


@on_ranks(2)
def test_a_subclass_keeps_attributes_that_are_named_like_ours(rank):
    layer, plain = twins(randomized(WithOurNames(3)).double())
    layer = pickle.loads(pickle.dumps(layer))
    compare_step(layer, plain, batches([2, 3], 4, 3))
    assert type(revert_sync_batchnorm(layer)) is WithOurNames
    assert vars(layer).keys() == vars(plain).keys()


class Registered(nn.SyncBatchNorm):
    """As mmcv's."""


@on_ranks(2)
def test_a_layer_keeps_every_class_and_trains_under_ddp(rank):
    for kind in (nn.BatchNorm2d, nn.SyncBatchNorm, Registered, SyncBatchNorm):
        layer = convert_sync_batchnorm(kind(3).double())
        assert all(isinstance(layer, each) for each in (*kind.__mro__, SyncBatchNorm))
        plain, parallel = nn.BatchNorm2d(3).double(), DistributedDataParallel(layer)
        with parallel.no_sync():
            compare_step(layer, plain, batches([2, 3], 3, 2, 2), call=parallel)
    assert isinstance(SyncBatchNorm(3), nn.SyncBatchNorm)


@on_ranks(2)
def test_our_layers_outlast_pytorchs_converter(rank):
    fused = SyncBatchNorm(3, fuse_relu=True)
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(fused))).double()
    layers, plain = list(model.modules()), revert_sync_batchnorm(copy.deepcopy(model))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert list(model.modules()) == layers
    y, _ = compare_step(model, plain, batches([2, 3], 3, 2, 2))
    assert y.min() == 0
    model[0] = other = nn.SyncBatchNorm(3)
    assert model[0] is other


@alone
def test_pytorchs_layer_reverts_to_its_own_class():
    layer = revert_sync_batchnorm(convert_sync_batchnorm(nn.SyncBatchNorm(3)))
    assert type(layer) is nn.SyncBatchNorm
    assert vars(layer).keys() == vars(nn.SyncBatchNorm(3)).keys()
    assert b"syncbn" not in pickle.dumps(layer)


@on_ranks(2)
def test_process_group_reads_as_it_was_passed(rank):
    group = dist.new_group([0])
    for layer in (SyncBatchNorm(3, process_group=group), nn.SyncBatchNorm(3, process_group=group)):
        assert convert_sync_batchnorm(layer).process_group == group
    assert syncbn_torch.revert_sync_batchnorm(layer).process_group == group
