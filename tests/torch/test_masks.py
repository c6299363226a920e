"""Masks, against one process that is given the valid positions alone."""

import contextlib
import copy
import functools
import itertools
import random
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from oracle import TOLERANCES, assert_near, assert_same_state, randomized, twins
from ranks import DEVICE, alone, kill_own_daemon, on_ranks, settle
from sorts import PassesOperators
from syncbn_torch import SyncBatchNorm, SyncBNError, masked

WHOLE = torch.__version__ >= "2.6"
CHANNELS = 3


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 2


def padded_batches(lengths, dtype=torch.float64, width=7):
    """For each rank's lengths: x with NaN in its padding, and its mask."""
    masks = [torch.arange(width) < torch.tensor(own, dtype=torch.long)[:, None] for own in lengths]
    xs = [(torch.randn(len(mask), CHANNELS, width) * 2 + 1).to(dtype) for mask in masks]
    return [(x.masked_fill(~mask[:, None], torch.nan), mask) for x, mask in zip(xs, masks)]


def valid_rows(x, mask):
    return x.movedim(1, -1)[mask]


def check_step(model, plain, parts, call, order=1):
    """`plain` takes rows of channels. `call(x, mask)` runs the model."""
    rank = dist.get_rank()
    x, mask = parts[rank]
    x, tolerance = x.detach().requires_grad_(), TOLERANCES[x.dtype] * (100 if order == 2 else 1)
    counts = [int(each.sum()) for _, each in parts]
    rows = torch.cat([valid_rows(*part) for part in parts]).double().requires_grad_()
    y, wanted = call(x, mask), plain(rows)
    grads = torch.randn(wanted.shape).to(y.dtype)
    own_grad = torch.full_like(y, torch.nan)
    own_grad.movedim(1, -1)[mask] = grads.split(counts)[rank]
    for output, leaf, grad in ((y, x, own_grad), (wanted, rows, grads.double())):
        if order == 2:
            torch.autograd.grad(output, leaf, grad, create_graph=True)[0].square().sum().backward()
        else:
            output.backward(grad)
    for ours, theirs, what in ((y, wanted, "y"), (x.grad, rows.grad, "the input gradient")):
        assert_near(valid_rows(ours, mask), theirs.split(counts)[rank], tolerance, what)
        assert not valid_rows(ours, ~mask).any(), what
    assert_same_state(model, plain, tolerance)


def by_argument(layer):
    return lambda x, mask: layer(x, mask=mask)


def by_block(model):
    def call(x, mask):
        with masked(mask):
            return model(x)

    return call


LENGTHS = [[7, 2, 0], [4, 5]]


@pytest.mark.parametrize("way", ["direct", "dispatcher", "second order"])
@on_ranks(2)
def test_padding_reaches_neither_statistics_nor_gradients(rank, way):
    for kind, wrap, training in itertools.product(
        (nn.BatchNorm1d, OwnForward), (by_argument, by_block), (True, False)
    ):
        layer, plain = twins(randomized(kind(CHANNELS)).double().train(training))
        for lengths in (LENGTHS, [[0, 0], [3, 7]], [[], [2]]):
            parts, order = padded_batches(lengths), 1 + (training and way == "second order")
            with PassesOperators() if way == "dispatcher" else contextlib.nullcontext():
                check_step(layer, plain, parts, wrap(layer), order)


@on_ranks(3)
def test_random_masks_shapes_and_dtypes(rank):
    for seed in range(24):
        choose = random.Random(seed).choice
        dtype, spatial = choose(list(TOLERANCES)), choose([(), (9,), (4, 16), (2, 3, 5)])
        layer = syncbn_torch.convert_sync_batchnorm(randomized(nn.SyncBatchNorm(CHANNELS)))
        plain = nn.BatchNorm1d(CHANNELS).double()
        plain.load_state_dict(layer.state_dict())
        layer.to(torch.promote_types(dtype, torch.float32))
        parts = []
        for images in (4, choose([0, 1]), 3):
            x = torch.randn(images, *spatial, CHANNELS).to(dtype).movedim(-1, 1)
            mask = torch.rand(images, *spatial) < (1 if images == 4 else choose([0, 0.2, 0.7]))
            x = x.contiguous() if choose([True, False]) else x
            parts.append((x.masked_fill_(~mask[:, None], choose([torch.inf, 99])), mask))
        check_step(layer, plain, parts, by_argument(layer))


@on_ranks(2)
def test_a_mask_broadcasts_and_goes_with_the_layers_options(rank):
    x, z = torch.randn(2, 2, 4, 5, CHANNELS).double()
    columns = torch.arange(5) < 3 + rank
    full = columns.expand(2, 4, 5).contiguous()
    layer = randomized(SyncBatchNorm(CHANNELS)).double()
    wanted = layer(x.movedim(-1, 1), mask=full).movedim(1, -1)
    assert torch.equal(layer(x.movedim(-1, 1), mask=columns).movedim(1, -1), wanted)
    layer.channel_last = layer.fuse_relu = True
    for residual in (z, z[:1]):
        y = layer(x, residual, mask=columns)
        assert_near(y, (wanted + residual).relu() * full[..., None], 1e-12)


@on_ranks(2)
def test_with_no_valid_position_anywhere_all_is_zero(rank):
    layer = randomized(SyncBatchNorm(CHANNELS)).double()
    before = layer.running_var.clone()
    x, mask = padded_batches([[0, 0]])[0]
    y = layer(x.requires_grad_(), mask=mask)
    y.backward(torch.ones_like(y))
    assert not any(each.any() for each in (y, x.grad, layer.weight.grad, layer.bias.grad))
    assert torch.equal(layer.running_var, before)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, OwnForward, "installed"])
@on_ranks(1)
def test_one_rank_means_the_same(rank, kind):
    for wrap, training, momentum in itertools.product(
        (by_argument, by_block), (True, False), (0.3, None)
    ):
        if kind == "installed":
            syncbn_torch.install()
            plain = randomized(nn.BatchNorm1d(CHANNELS, momentum=momentum)).double()
            layer = nn.SyncBatchNorm(CHANNELS, momentum=momentum).double()
            layer.load_state_dict(plain.state_dict())
        else:
            layer, plain = twins(randomized(kind(CHANNELS, momentum=momentum)).double())
        for _ in range(2):
            parts = padded_batches(LENGTHS[:1])
            check_step(layer.train(training), plain.train(training), parts, wrap(layer))


class Block(nn.Module):
    """Each position stays apart, so it takes rows too."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(CHANNELS), OwnForward(CHANNELS)

    def forward(self, x):
        x = functional.silu(self.first(x))
        return torch.relu(self.second(x) + x)


@on_ranks(2)
def test_a_fused_model_computes_the_same_and_outlives_its_daemon(rank):
    plain = randomized(Block()).double()
    model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), fuse=True)
    for step in range(3):
        check_step(model, plain, padded_batches(LENGTHS), by_block(model))
        if step == 1 and rank == 0:
            kill_own_daemon()


@pytest.mark.parametrize("where", ["around", "inside"])
@on_ranks(2)
def test_a_compiled_model_takes_each_steps_mask(rank, where):
    layers = nn.BatchNorm1d(CHANNELS), nn.SiLU(), nn.BatchNorm1d(CHANNELS)
    model, plain = twins(randomized(nn.Sequential(*layers)).double())
    settings = {"fullgraph": WHOLE, "backend": "aot_eager"}
    if where == "around":
        call = by_block(torch.compile(model, **settings))
    else:
        call = torch.compile(by_block(model), **settings)
    for lengths in (LENGTHS, [[1, 1, 6], [0, 0]]):
        check_step(model, plain, padded_batches(lengths), call)
    check_step(model.eval(), plain.eval(), padded_batches(LENGTHS), call)


@pytest.mark.parametrize("way", ["reentrant", "plain", "reusing"])
@on_ranks(2)
def test_a_checkpoints_second_pass_has_the_mask_of_its_first(rank, way):
    model = syncbn_torch.convert_sync_batchnorm(randomized(Block()).double())
    options = {"use_reentrant": way == "reentrant"}
    if way == "reusing":
        options["context_fn"] = syncbn_torch.checkpoint_contexts
    views = [padded_batches(lengths)[rank] for lengths in (LENGTHS, [[1, 3, 6], [7, 2]])]

    def gradients(run):
        xs = [x.clone().requires_grad_() for x, _ in views]
        losses = [by_block(run)(x, mask).sin().sum() for x, (_, mask) in zip(xs, views)]
        with masked(~views[0][1]):
            sum(losses).backward()
        return torch.cat([x.grad for x in xs])

    assert_near(gradients(lambda x: checkpoint(model, x, **options)), gradients(model), 1e-11)


class OwnCheckpoint(torch.autograd.Function):
    """As fairscale's and DeepSpeed's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "somebody's own": OwnCheckpoint.apply,
}


@pytest.mark.parametrize(
    ("outer", "inner"),
    [*zip(CHECKPOINTS, CHECKPOINTS), ("reentrant", "plain"), ("plain", "reentrant")],
)
@on_ranks(2)
def test_each_call_is_repeated_with_its_own_mask_however_many_blocks_follow(rank, outer, inner):
    layer = randomized(SyncBatchNorm(CHANNELS)).double()
    x = torch.randn(3, CHANNELS, 7).double() + rank
    first, second = (torch.arange(7)[None] < length + rank for length in (3, 6))

    def gradient(run_outer, run_inner):
        def siamese(x):
            y = run_inner(layer, x).sin()
            with masked(second):
                return run_inner(layer, y + x).sin()

        leaf = x.clone().requires_grad_()
        # The first block of the process is inside this checkpoint.
        loss = run_outer(siamese, leaf).sum()
        with masked(first):
            loss = loss + run_outer(siamese, leaf).square().sum()
        for _ in range(20):
            by_block(layer)(x, second)
        with masked(~first):
            loss.backward()
        return leaf.grad

    found = gradient(CHECKPOINTS[outer], CHECKPOINTS[inner])
    assert_near(found, gradient(*[lambda function, x: function(x)] * 2), 1e-11)


@on_ranks(2)
def test_a_layer_takes_the_mask_to_which_the_others_broadcast(rank):
    model, plain = twins(randomized(nn.BatchNorm1d(CHANNELS)).double())
    for order in itertools.permutations(range(3)):
        frames, pooled = padded_batches(LENGTHS), padded_batches([[1, 1, 0], [1, 1]], width=1)
        masks = frames[rank][1], pooled[rank][1], torch.ones(1, 1, dtype=torch.bool)
        with masked(*(masks[place] for place in order)):
            for parts in (frames, pooled):
                check_step(model, plain, parts, lambda x, _: model(x))


@alone
def test_inference_with_a_mask_is_one_pass_of_the_librarys_with_the_same_results():
    choices = TOLERANCES, (None, "relu", "gelu"), (False, True), (False, True)
    for dtype, activation, is_last, adds in itertools.product(*choices):
        layer = randomized(SyncBatchNorm(CHANNELS, activation=activation, affine=adds))
        layer.to(torch.promote_types(dtype, torch.float32)).eval()
        layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
        (x, mask), (nothing, no_mask) = padded_batches([[7, 0, 3], []], dtype)
        x = x.mT.contiguous().mT if is_last else x
        z, before = x.flip(1) if adds else None, copy.deepcopy(layer.state_dict())
        wanted = layer(x, z, mask)
        with torch.inference_mode(), mock.patch.object(functional, "batch_norm", None):
            y = layer(x, z, mask)
            assert layer(nothing, mask=no_mask).shape == nothing.shape
        assert_near(y, wanted, 2 * TOLERANCES[dtype])
        assert (y.dtype, y.stride()) == (dtype, layer(x).stride())
        assert not valid_rows(y, ~mask).any()
        assert all(map(torch.equal, before.values(), layer.state_dict().values()))
    with torch.no_grad():
        layer.running_var = layer.running_var.repeat_interleave(2)[::2]
        assert_near(layer(x, z, mask), wanted, TOLERANCES[dtype])


@alone
def test_a_block_offers_masks_by_shape_and_holds_for_its_own_thread():
    layer = SyncBatchNorm(CHANNELS).eval()
    long, short = torch.arange(8)[None] < 5, torch.arange(4)[None] < 2
    inputs = [torch.rand(2, CHANNELS, length) + 1 for length in (8, 4)]
    results = []
    with masked(long, short):
        assert [int(layer(x).count_nonzero()) for x in inputs] == [30, 12]
        with masked():
            assert layer(inputs[0]).all()
        thread = threading.Thread(target=lambda: results.append(layer(inputs[0])))
        thread.start(), thread.join()
    assert results[0].all()
    assert layer(inputs[0]).all()


@on_ranks(2)
def test_a_mask_that_does_not_fit_fails_every_rank_by_name(rank):
    model = syncbn_torch.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(CHANNELS)))
    x, good = torch.randn(2, CHANNELS, 2, 5), torch.ones(2, 2, 5, dtype=torch.bool)

    def in_a_block(*masks):
        with masked(*masks):
            return model(x)

    cases = {
        r"needs one mask of \(2, 2, 5\), and none fits: \(2, 5\)": lambda: in_a_block(good[0]),
        "several fit equally well": lambda: in_a_block(good[:, :1], good[:1]),
        r"equally well: \(2, 2, 5\) and \(2, 2, 5\)": lambda: in_a_block(good, ~good),
        r"none fits: \(2, 2, 4\)": lambda: model[0](x, mask=good[..., :4]),
        "torch.bool.*it is torch.int64": lambda: model[0](x, mask=good.long()),
    }
    if DEVICE != "cpu":
        cases["and the mask on cpu"] = lambda: model[0](x, mask=good.cpu())
    for message, call in cases.items():
        with pytest.raises(SyncBNError, match=f'layer "0".*{message}'):
            call() if rank else in_a_block(good)
            settle()
            in_a_block(good)
        syncbn_torch.reset()
    with pytest.raises(SyncBNError, match=r"torch\.bool.*it is list"):
        masked([True])


@on_ranks(2)
def test_a_mask_that_changes_before_backward_is_an_error(rank):
    layer = SyncBatchNorm(CHANNELS).double()
    x, mask = padded_batches(LENGTHS)[rank]
    y = layer(x, mask=mask)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
