"""The layer with each activation, and with or without a residual, on every way to the library."""

import contextlib
import itertools
import pickle
import warnings

import pytest
import torch
from torch import nn

from oracle import assert_near, assert_same_state, batches, randomized, twins
from ranks import alone, on_ranks
from sorts import PassesOperators
from syncbn_torch import BatchNorm, SyncBatchNorm, revert_sync_batchnorm
from syncbn_torch._layers import route
from syncbn_torch._ops import activations

ACTIVATIONS = {
    activations.IDENTITY: nn.Identity(),
    activations.RELU: nn.ReLU(),
    activations.RELU6: nn.ReLU6(),
    activations.leaky_relu(0.2): nn.LeakyReLU(0.2),
    activations.SILU: nn.SiLU(),
    activations.GELU: nn.GELU(),
    activations.HARDSWISH: nn.Hardswish(),
}
COUNTS = [5, 3]


def wide_twins():
    """Its outputs reach past every corner."""
    layer = randomized(nn.BatchNorm2d(3)).double()
    layer.weight.data *= 4
    return twins(layer)


def differentiate(y, x, order, **settings):
    loss = y.sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward(**settings)


def compare(rank, call, activation, has_residual, order, change=lambda _: None, **settings):
    layer, plain = wide_twins()
    parts = [batches(COUNTS, 3, 2, 3) for _ in range(1 + has_residual)]
    x, z = (*(each[rank].clone().requires_grad_() for each in parts), None)[:2]
    joined = [torch.cat(each).requires_grad_() for each in parts]
    y = call(layer, x, z, activation)
    # On a GPU, PyTorch's Hardswish has a sixth in fp32.
    wanted = ACTIVATIONS[activation](sum(joined[1:], plain(joined[0])).cpu()).to(y.device)
    assert_near(y, wanted.split(COUNTS)[rank], 1e-11)
    change(layer), change(plain)
    differentiate(y, x, order, **settings)
    differentiate(wanted, joined[0], order)
    for ours, theirs in zip((x, z), joined):
        assert_near(ours.grad, theirs.grad.split(COUNTS)[rank], 1e-9, str(activation))
    assert_same_state(layer, plain, 1e-9)


@pytest.mark.parametrize("way", ["direct", "dispatcher", "second order"])
@on_ranks(2)
def test_values_and_gradients(rank, way):
    for case in itertools.product(ACTIVATIONS, (False, True)):
        with PassesOperators() if way == "dispatcher" else contextlib.nullcontext():
            compare(rank, route.run_layer, *case, order=1 + (way == "second order"))


def by_hand(activation, **options):
    slope = {"negative_slope": activation.negative_slope} if activation.negative_slope else {}
    name = activations.NAMES[activation.code] or None
    return SyncBatchNorm(3, activation=name, dtype=torch.float64, **slope, **options)


@pytest.mark.parametrize("way", ["eager", "compiled"])
@on_ranks(2)
def test_a_layer_takes_each_activation_by_its_name(rank, way):
    def call(layer, x, z, activation):
        # A graph's backward pass needs its layer.
        named = layer.__dict__["named"] = by_hand(activation)
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            setattr(named, name, tensor)
        torch.compiler.reset()
        return (named if way == "eager" else torch.compile(named, backend="aot_eager"))(x, z)

    for place, activation in enumerate(ACTIVATIONS):
        for has_residual in (False, True) if way == "eager" else [place % 2]:
            compare(rank, call, activation, has_residual, order=1)


@alone
def test_a_named_activation_outlasts_pickling_reverting_and_scripting():
    x = 4 * torch.randn(2, 3, 2, 2).double()
    for activation, plain in ACTIVATIONS.items():
        layer = by_hand(activation).eval()
        wanted = plain(nn.BatchNorm2d(3).double().eval()(x).cpu())
        loaded = pickle.loads(pickle.dumps(layer))
        reverted = revert_sync_batchnorm(pickle.loads(pickle.dumps(layer)))
        for each in (layer, loaded, reverted, torch.jit.script(layer)):
            assert_near(each(x).cpu(), wanted, 1e-7)
        assert layer.fuse_relu == (activation == activations.RELU)
    assert "activation='leaky_relu', negative_slope=0.01" in repr(
        BatchNorm(3, activation="leaky_relu")
    )


@alone
def test_a_bad_activation_is_refused():
    for words, options in (
        ("one of .*'silu'", {"activation": "swish"}),
        ("one of", {"activation": nn.ReLU()}),
        ("one of", {"activation": ""}),
        ("contradicts", {"activation": "gelu", "fuse_relu": True}),
        ("needs activation='leaky_relu'", {"activation": "relu", "negative_slope": 0.1}),
        ("not negative", {"activation": "leaky_relu", "negative_slope": -1}),
        ("finite", {"activation": "leaky_relu", "negative_slope": float("nan")}),
    ):
        with pytest.raises(ValueError, match=words):
            SyncBatchNorm(3, **options)


@pytest.mark.parametrize("way", ["direct", "dispatcher", "second order"])
@on_ranks(2)
def test_parameters_may_change_before_the_backward_pass_as_under_plain_batch_norm(rank, way):
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")

    def change(layer):
        layer.weight.data.neg_()
        with torch.no_grad():
            layer.bias.sub_(2)

    for case in itertools.product(ACTIVATIONS, (False, True)):
        with PassesOperators() if way == "dispatcher" else contextlib.nullcontext():
            compare(rank, route.run_layer, *case, 1, change, create_graph=way == "second order")


@on_ranks(2)
def test_the_gradient_of_the_residual_alone_makes_no_exchange(rank):
    modes = contextlib.nullcontext, PassesOperators
    for activation, mode, is_frozen in itertools.product(ACTIVATIONS, modes, (False, True)):
        results, parts = [], [batches(COUNTS, 3, 2, 3) for _ in range(2)]
        for layer, is_ours in zip(wide_twins(), (True, False)):
            layer.requires_grad_(not is_frozen)
            x, z = (each[rank].clone() if is_ours else torch.cat(each) for each in parts)
            x.requires_grad_(not is_frozen), z.requires_grad_()
            with mode():
                if is_ours:
                    y = route.run_layer(layer, x, z, activation)
                else:
                    y = ACTIVATIONS[activation]((layer(x) + z).cpu()).to(x.device)
                for _ in range(1 + rank):
                    (grad,) = torch.autograd.grad(y.sin().sum(), z, retain_graph=True)
                (again,) = torch.autograd.grad(y.sin().sum(), z, create_graph=True)
                again.square().sum().backward()
            results.append([grad, z.grad, *([] if is_frozen else [x.grad])])
        for ours, theirs in zip(*results):
            assert_near(ours, theirs.split(COUNTS)[rank], 1e-9, str(activation))


@on_ranks(2)
def test_backward_keeps_one_large_tensor_and_a_second_only_with_a_residual(rank):
    layer, _ = wide_twins()
    x, z = (torch.randn(2, 3, 2, 2).double().requires_grad_() for _ in range(2))
    for activation, residual in itertools.product(ACTIVATIONS, (None, z)):
        y = route.run_layer(layer, x, residual, activation)
        kept = [t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None and t.dim() == 4]
        wanted = [x]
        if residual is not None and activation != activations.IDENTITY:
            wanted.append(y if activations.is_a_relu(activation) else z)
        assert kept == [tensor.data_ptr() for tensor in wanted]
        if wanted[-1] is not y:
            before = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
            assert torch.equal(torch.autograd.grad(y.mul_(-1).sum(), x)[0], -before)
