"""Each feature beside the same work with unsynchronized layers."""

import copy
import ctypes
import struct
from functools import partial

from timing import compare, emit, trainer  # isort: skip

import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn
from torch.distributed.algorithms.join import Join

import baselines
import syncbn_torch
from models import images, small_residual
from oracle import assert_near, assert_same_everywhere
from pytorch_steps import PLAIN, assert_same_outcome, compile_whole, distributed, outcome, own_batch
from syncbn_torch._native.library import library
from test_data_parallel import OnThreads

SHAPE = images(48, 4)


def modes(options):
    yield "eager", lambda model: model
    if options.compiles:
        yield "compiled", compile_whole


def time_feature(variant, calls, options, repeats=3):
    emit("A feature's step", variant, PLAIN, 0, *compare(calls, options.rounds, repeats))


def twins(plain, process_group=None):
    return syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), process_group), plain


def assert_same_as_over_gloo(models, our_step, plain_step, what):
    wanted = outcome(models[1], baselines.using(baselines.over_gloo, plain_step))
    assert_same_outcome(outcome(models[0], our_step), wanted, what)


def join(rank, options):
    """One rank runs out of data after half of the steps."""
    x = own_batch(rank, SHAPE)

    def epochs_of(model, prepare, *joinables):
        parallel = distributed(model)
        step = trainer(prepare(parallel), x, lr=0)
        step(), step()

        def epoch():
            with Join([parallel, *joinables]):
                for _ in range(2 + 2 * rank):
                    step()

        return epoch

    for mode, prepare in modes(options):
        ours, plain = twins(small_residual())
        calls = epochs_of(ours, prepare, syncbn_torch.joinable(ours)), epochs_of(plain, prepare)
        calls[0]()
        assert ours[0][1].num_batches_tracked == 6
        assert_same_everywhere(ours[0][1].running_var)
        time_feature(f"Join, 2 and 4 steps, {mode}", calls, options, 1)


def subgroups(rank, options):
    """The ranks of a pair have the same batch, so their statistics are the plain layer's."""
    pair, x = syncbn_torch.create_syncbn_process_group(2), own_batch(rank // 2, SHAPE)
    for mode, prepare in modes(options):
        models = twins(small_residual(), pair)
        calls = [trainer(prepare(distributed(model)), x, lr=0) for model in models]
        assert_same_outcome(*map(outcome, models, calls), "a subgroup")
        time_feature(f"2 subgroups of 2 ranks, {mode}", calls, options)


def skips(rank, options):
    """No rank skips, so that both sides do the same work. Either option defers the all-reduces."""
    x = own_batch(rank, SHAPE)
    cases = [("find_unused_parameters", False, lambda model: model)]
    cases += [(f"allow_skips too, {mode}", True, prepare) for mode, prepare in modes(options)]
    for variant, allows_skips, prepare in cases:
        ours, plain = twins(small_residual())
        syncbn_torch.convert_sync_batchnorm(ours, allow_skips=allows_skips)
        models = [distributed(each, find_unused_parameters=True) for each in (ours, plain)]
        calls = [trainer(prepare(model), x, lr=0) for model in models]
        calls[0](), calls[0]()
        assert_same_as_over_gloo(models, calls[0], trainer(models[1], x, lr=0), variant)
        time_feature(variant, calls, options)


def masks_in_eval(_rank, options):
    layer, plain = (each.eval() for each in twins(nn.BatchNorm1d(256)))
    for shape in ((2, 256, 100), (16, 256, 1000)):
        x, mask = torch.randn(shape), torch.rand(shape[::2]) < 0.8
        assert_near(layer(x, mask=mask), plain(x) * mask[:, None], 1e-5)
        calls = [torch.no_grad()(partial(layer, x, mask=mask)), torch.no_grad()(partial(plain, x))]
        times = compare(calls, 3 * options.rounds, 10)
        emit("A layer in eval mode with a mask", "x".join(map(str, shape)), PLAIN, 0, *times)


def double_backward(rank, options):
    """PyTorch cannot compile it."""
    models, x = twins(small_residual()), own_batch(rank, SHAPE).requires_grad_()

    def with_a_gradient_penalty(model):
        def step():
            model.zero_grad()
            y = model(x).square().mean()
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            loss = slope.norm()
            loss.backward()
            return loss.detach()

        return step

    calls = list(map(with_a_gradient_penalty, models))
    assert_same_as_over_gloo(models, *calls, "a gradient penalty")
    time_feature("double backward", calls, options)


def own_forward(rank, options):
    x = own_batch(rank, SHAPE)
    for mode, prepare in modes(options):
        plain = nn.Sequential(nn.Conv2d(3, 32, 3, 2))
        for _ in range(4):
            plain.extend([BatchNormAct2d(32), nn.Conv2d(32, 32, 3, padding=1)])
        models = list(map(distributed, twins(plain)))
        calls = [trainer(prepare(model), x, lr=0) for model in models]
        assert_same_as_over_gloo(models, calls[0], trainer(models[1], x, lr=0), "a subclass")
        time_feature(f"a subclass's own forward, {mode}", calls, options)


def data_parallel(rank, options):
    """PyTorch cannot compile it."""
    plain, x = small_residual(), own_batch(rank, images(48, 6))
    ours = syncbn_torch.convert_model(OnThreads(copy.deepcopy(plain)))
    assert_near(ours(x), plain(x), 1e-4)
    calls = [trainer(model, x, lr=0) for model in (ours, OnThreads(plain))]
    time_feature("DataParallel, 3 replicas on threads", calls, options)


def set_up(rank, options):
    """After reset(), the ranks meet and start a daemon as they do at their first layer."""
    layer, x = syncbn_torch.SyncBatchNorm(1, momentum=1), torch.full((2, 1), float(rank))

    def ours():
        syncbn_torch.reset()
        layer(x)
        assert layer.running_mean == 0.5

    def theirs():
        group = dist.new_group(backend="gloo")
        dist.all_reduce(x.clone(), group=group)
        dist.destroy_process_group(group)

    beside = "a new gloo group and its first all-reduce"
    emit("The first layer", "2 ranks", beside, 0, *compare((ours, theirs), options.rounds, 1))


def gloo(rank, options):
    local = torch.tensor([4.0] * 256 + [10.0] * 256 + [2.0], dtype=torch.float64)
    total = torch.empty_like(local)
    handle = syncbn_torch.SyncBatchNorm(1)._syncbn.connect().handle
    moments = struct.pack("NQPPP", 256, 2, local.data_ptr(), local[256:].data_ptr(), 0)
    stats = ctypes.create_string_buffer(
        struct.pack("QPPP", 0, total.data_ptr(), total[256:].data_ptr(), 0)
    )
    eps = ctypes.c_double(0)

    def ours():
        assert library.syncbn_reduce(handle, b"layer", moments, eps, stats) == 0

    def theirs():
        dist.all_reduce(total.copy_(local))

    ours()
    assert (total[0], total[511]) == (2, 1)
    theirs()
    assert total[0] == 8
    times = compare((ours, theirs), options.rounds, 200)
    emit("Exchange", "256 channels, 2 ranks", "torch.distributed on gloo", 1 / 50, *times)
