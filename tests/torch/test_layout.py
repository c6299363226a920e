"""The strides of outputs and gradients, against those of plain batch norm."""

import contextlib
import copy
import random
from unittest import mock

import pytest
import torch
from torch import nn

import syncbn_torch
from oracle import assert_near, batches, compare_step, randomized, twins
from ranks import DEVICE, IS_SIMULATED, on_ranks
from sorts import PassesOperators
from syncbn_torch._native import extension

KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


class Block(nn.Module):
    def __init__(self, norm, adds):
        super().__init__()
        self.norm, self.adds = norm, adds

    def forward(self, x):
        if self.adds == "before":
            return torch.relu(x + self.norm(x))
        if self.adds == "after":
            return torch.relu(self.norm(x) + x)
        return self.norm(x)


def random_input(draw):
    """It is permuted, and may be a slice. Every rank has the same, so plain values are right."""
    dims = draw.randint(2, 5)
    shape = [draw.choice([1, 2, 3]) for _ in range(dims)]
    shape[draw.choice([0, *range(2, dims)])] = 4
    last = [0, *range(2, dims), 1]
    order = draw.choice([list(range(dims)), last, last, draw.sample(range(dims), dims)])
    stored = torch.randn([shape[dim] + (draw.random() < 0.15) for dim in order]).double()
    x = stored.permute([order.index(dim) for dim in range(dims)])
    return x[tuple(map(slice, shape))].requires_grad_()


def order_of(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def everywhere(x):
    return syncbn_torch.masked(torch.ones([1] * (x.dim() - 1), dtype=torch.bool))


WAYS = {
    "direct": lambda _: contextlib.nullcontext(),
    "dispatcher": lambda _: PassesOperators(),
    "masked": everywhere,
}


def compare(draw, way, prepare=lambda model: model, **settings):
    x = random_input(draw)
    norm = KINDS[x.dim()](x.shape[1], affine=draw.random() < 0.8)
    plain = randomized(Block(norm, draw.choice([None, None, "before", "after"]))).double()
    plain.train(draw.random() < 0.8)
    model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), **settings)
    with WAYS[way](x):
        y = prepare(model)(x)
    wanted, case = plain(x), f"{x.shape} {x.stride()} {plain.adds} {plain.training}"
    assert_near(y, wanted, 1e-9, case)
    return x, y, wanted, case


@pytest.mark.skipif(IS_SIMULATED, reason="its plain batch norm is that of the CPU")
@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_outputs_and_gradients_are_laid_out_as_plain_batch_norms(rank, way):
    draw = random.Random(4)
    for _ in range(300):
        x, y, wanted, case = compare(draw, way, fuse=draw.random() < 0.5)
        assert order_of(y) == order_of(wanted), case
        assert y.stride() == wanted.stride() or "None" not in case or way == "masked", case
        if "None" in case and DEVICE == "cpu" and 1 not in x.shape:
            ours, theirs = (torch.autograd.grad(each, x, y.sin())[0] for each in (y, wanted))
            assert order_of(ours) == order_of(theirs), case


@on_ranks(2)
def test_the_gradient_of_a_concatenation_is_not_copied_unless_its_layout_differs(rank):
    draw = random.Random(6)
    for _ in range(60):
        dims, channels, start = draw.randint(2, 5), draw.randint(1, 9), draw.randint(0, 5)
        shape = [draw.randint(2, 3) for _ in range(dims - 2)]
        place = draw.choice([1, -1]) if dims > 3 else 1
        differs = dims > 2 and channels > 1 and draw.random() < 0.3

        def arranged(tensors, place):
            return [each.movedim(1, place).contiguous().movedim(place, 1) for each in tensors]

        inputs = arranged(batches([2, 3], channels, *shape), place)
        wide = arranged(batches([2, 3], channels + 5, *shape), -place if differs else place)
        grads = [each.narrow(1, start, channels) for each in wide]
        model, plain = twins(randomized(KINDS[dims](channels)).double())
        compare_step(model, plain, inputs, grads=grads, tolerance=1e-9)
        y, copy_ = model(inputs[rank]), mock.Mock(wraps=torch.Tensor.copy_)
        extension.bind(copy_=copy_)
        y.backward(grads[rank])
        assert copy_.called == differs or channels == 1, (y.stride(), grads[rank].stride())


@pytest.mark.skipif(DEVICE != "cpu", reason="the compiler's choice does not depend on the device")
@pytest.mark.broad
@on_ranks(2)
def test_a_compiled_layer_is_laid_out_so_too(rank):
    draw = random.Random(5)
    for _ in range(12):
        torch._dynamo.reset()
        _, y, wanted, case = compare(draw, "direct", torch.compile(backend="aot_eager"))
        assert order_of(y) == order_of(wanted), case


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@on_ranks(2)
def test_on_a_gpu_a_transposed_input_keeps_its_strides_unless_cudnn_would_run(rank):
    x = torch.randn(2, 5, 3).mT
    for is_enabled, affine in ((True, True), (True, False), (False, True)):
        with torch.backends.cudnn.flags(enabled=is_enabled):
            y = syncbn_torch.SyncBatchNorm(3, affine=affine)(x)
        assert y.stride() == ((15, 5, 1) if is_enabled and affine else x.stride())
