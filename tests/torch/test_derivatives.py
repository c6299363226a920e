"""Derivatives other than one plain backward pass."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from oracle import (
    assert_near,
    assert_same_state,
    batches,
    compare_step,
    randomized,
    small_network,
    twins,
)
from ranks import failure_of, on_ranks
from sorts import PassesOperators, Tagged
from syncbn_torch import SyncBatchNorm


def penalize(call, x, order):
    loss = call(x).sin().sum()
    for _ in range(order - 1):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        loss = (slope.square().sum((1, 2, 3)) - 1).square().sum()
    loss.backward()


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("settings", [{}, {"affine": False}])
@on_ranks(3)
def test_a_gradient_penalty(rank, order, settings):
    model, plain = twins(small_network(**settings))
    # On an empty batch, a convolution has no third derivative.
    counts = [3, order - 2, 2]
    inputs = batches(counts, 3, 2, 2)
    x, joined = inputs[rank].clone().requires_grad_(), torch.cat(inputs).requires_grad_()
    penalize(model, x, order)
    if order == 2:
        penalize(plain, joined, order)
        assert_same_state(model, plain, 1e-8)
    else:
        # PyTorch's own third derivative takes the statistics for constants.
        for index in (1, 4):
            plain[index].forward = by_formula(plain[index])
        penalize(plain, joined, order)
    assert_near(x.grad, joined.grad.split(counts)[rank], 1e-8)


def by_formula(layer):
    def forward(x):
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        y = (x - mean) / (variance + layer.eps).sqrt()
        return y * layer.weight.view(-1, 1, 1) + layer.bias.view(-1, 1, 1) if layer.affine else y

    return forward


@on_ranks(2)
def test_through_a_fused_relu_in_float32_and_far_from_zero(rank):
    layer = randomized(SyncBatchNorm(3, fuse_relu=True))
    plain = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).double()
    plain[0].load_state_dict(layer.state_dict())
    inputs = [x + 1e4 for x in batches([3, 2], 3, 2, 2, dtype=torch.float32)]
    x, joined = inputs[rank].clone().requires_grad_(), torch.cat(inputs).double().requires_grad_()
    penalize(layer, x, 2)
    penalize(plain, joined, 2)
    assert_near(x.grad, joined.grad.split([3, 2])[rank], 1e-4)
    assert_same_state(layer, plain, 1e-4)


@on_ranks(2)
def test_forward_mode_and_torch_func_are_refused_in_training(rank):
    model, plain = twins(nn.BatchNorm1d(3, track_running_stats=False).double())
    x = torch.randn(2, 3).double()

    def with_a_tangent():
        with torch.no_grad(), forward_ad.dual_level():
            model(forward_ad.make_dual(x, x))

    failure_of(with_a_tangent, "ARGUMENT", "no forward-mode derivative")
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.functionalize):
        failure_of(functools.partial(transform(model), x), "ARGUMENT", "torch.func cannot")
    failure_of(lambda: torch.func.vmap(model)(x[None]), "ARGUMENT", "torch.func cannot")
    compare_step(model, plain, batches([2, 3], 3))


@on_ranks(2)
def test_a_gradient_may_come_after_the_model_has_gone(rank):
    x = torch.randn(2, 3, requires_grad=True)
    y = SyncBatchNorm(3)(x.as_subclass(Tagged))
    gc.collect()
    y = y.as_subclass(torch.Tensor)
    with PassesOperators():
        y.backward(torch.ones_like(y))
    assert x.grad.abs().max() < 1e-5
