"""recompute=True frees the layers' outputs, and changes no bit."""

import contextlib
import copy
import os
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from blocks import Square, WithActivation, compiled, conv, fused_twins, with_forward
from oracle import batches
from ranks import DEVICE, alone, on_ranks, record_warnings
from syncbn_torch._check.cost import peak_bytes
from syncbn_torch._compat.saved import RECOMPUTATION
from syncbn_torch._native import extension

needs_it = pytest.mark.skipif(not RECOMPUTATION.works, reason="its saved tensors hide their hooks")


def twins(model):
    """One recomputes, and one only fuses."""
    fused = fused_twins(model)[0]
    return syncbn_torch.convert_sync_batchnorm(copy.deepcopy(fused), recompute=True), fused


def count_recomputations():
    plain, calls = extension.recompute, []
    extension.recompute = lambda *arguments: calls.append(None) or plain(*arguments)
    return calls


def differentiate(
    model, x, backward=lambda loss, leaves: torch.autograd.grad(loss, leaves, allow_unused=True)
):
    x = x.clone().requires_grad_()
    y = model(x)
    return [y, *backward(y.sin().sum(), [x, *model.parameters()]), *model.buffers()]


def assert_same_bits(models, x, *arguments):
    for ours, theirs in zip(*(differentiate(model, x, *arguments) for model in models)):
        assert ours is theirs is None or torch.equal(ours, theirs)


def block_of(body):
    block = with_forward(compiled(f"y = self.silu(self.bn(x * 1))\n{body}"))
    block.square, block.checkpoint, block.own = Square.apply, checkpoint, WithActivation(3)
    return block


# With how often an output is made again.
BODIES = {
    "return self.conv(y)": 1,
    "return self.conv(y) * y + self.square(y)": 1,
    "return self.conv(y.flip(0)[:, :, 1:]).sum() + (y[1:, :, 1].mT * x[1:, :, 0].mT).sum()": 1,
    "return self.conv(self.own(self.conv(y)))": 2,
    "return self.other(self.conv(y)) * self.down(y)": 3,
    "z = self.conv(y)\nwith torch.no_grad():\n self.other(z)\nreturn z": 1,
    "self.conv(y).detach()\nreturn y + 1": 0,
    "return self.conv(self.relu(self.other(x) + y))": 2,
    "z = self.relu(self.other(x) + y)\ny += 1\nreturn self.conv(z) + y": 2,
    "return self.conv(self.other(x) + y)": 0,
    "y = y * 2\nz = self.relu(self.other(x) + y)\ny += 1\nreturn self.conv(z)": 0,
    "for _ in range(4):\n y = self.relu(self.down(y) + y)\nreturn y * y": 3,
    "return self.conv(y.mul_(2))": 0,
    "y[0] = 1\nreturn self.conv(y)": 0,
    "y.detach().mul_(2)\nreturn self.conv(y)": 0,
    "with torch.no_grad():\n y += 1\nreturn self.conv(y)": 0,
    "y.data.mul_(2)\nreturn self.conv(y)": 0,
    "y[0].detach().data.clamp_(0, 1)\nreturn self.conv(y)": 0,
    "y.data = y.detach() * 2\nreturn self.conv(y)": 0,
    "z = self.conv(y)\nreturn z * y.detach().view(torch.int64).sign()": 1,
    "return self.checkpoint(self.conv, y, use_reentrant=False)": 1,
    "with torch.autograd.graph.save_on_cpu():\n return self.conv(y)": 0,
}


@needs_it
@on_ranks(2)
def test_only_an_unchanged_output_is_made_again_and_only_once(rank):
    calls = count_recomputations()
    bodies = (
        {**BODIES, "y.detach().numpy()[0] = 1\nreturn self.conv(y)": 0}
        if DEVICE == "cpu"
        else BODIES
    )
    for body, count in bodies.items():
        calls.clear()
        assert_same_bits(twins(block_of(body)), batches([2, 3], 3, 2, 2)[rank])
        assert len(calls) == count or "checkpoint" in body, body


@needs_it
@on_ranks(2)
def test_a_graph_that_is_kept_or_differentiated_again(rank):
    def twice(loss, leaves):
        first = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
        return [*first, *torch.autograd.grad(loss, leaves, allow_unused=True)]

    def of_second_order(loss, leaves):
        (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves, allow_unused=True)

    models, calls = twins(block_of("return self.conv(y) * y")), count_recomputations()
    assert_same_bits(models, batches([2, 3], 3, 2, 2)[rank], twice)
    assert len(calls) == 2
    assert_same_bits(models, batches([2, 3], 3, 2, 2)[rank], of_second_order)


@needs_it
@on_ranks(2)
def test_users_hooks_see_the_same_tensors_and_changes_in_place_raise_the_same_error(rank):
    x, seen = batches([2, 3], 3, 2, 2)[rank], []
    for model in twins(block_of("return self.conv(y)")):
        seen.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: seen[-1].append(t.tolist()) or t, lambda t: t
        ):
            differentiate(model, x)
    assert seen[0] == seen[1]
    for body in (
        "z = self.conv(y)\ny.mul_(2)\nreturn z",
        "y = self.other(u := x * 1)\nz = self.conv(y)\nu += 1\nreturn z",
    ):
        for model in twins(block_of(body)):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                differentiate(model, x)


def stack(layers, channels=3, activation=nn.ReLU):
    parts = (
        (nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), activation())
        for _ in range(layers)
    )
    return nn.Sequential(*sum(parts, ()), nn.Conv2d(channels, channels, 1))


@needs_it
@pytest.mark.parametrize(
    "way", ["mask", "autocast", "reentrant checkpoint", "channels last", "skips", "one rank"]
)
@on_ranks(2)
def test_with_other_features(rank, way):
    models, x = twins(stack(2, activation=nn.GELU)), batches([2, 3], 3, 2, 2)[rank]
    context, calls = contextlib.nullcontext(), count_recomputations()
    if way == "mask":
        models, context = twins(stack(2, activation=nn.Identity)), syncbn_torch.masked(x[:, 0] > 0)
    elif way == "autocast":
        models, x = [model.float() for model in models], x.float()
        context = torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False)
    elif way == "reentrant checkpoint":
        for model in models:
            model.forward = lambda x, inner=model[:]: checkpoint(inner, x, use_reentrant=True)
    elif way == "channels last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif way == "skips":
        models = twins(block_of("y = self.conv(y)\nreturn self.other(y) * y if len(x) == 2 else y"))
        for model in models:
            syncbn_torch.convert_sync_batchnorm(model, allow_skips=True)
    else:
        syncbn_torch.convert_sync_batchnorm(models[0], recompute=bool(rank))

    def backward(loss, leaves):
        loss.backward()
        return [each.grad for each in leaves]

    with context:
        assert_same_bits(models, x, backward)
    assert len(calls) >= (2 * rank if way == "one rank" else 1)


@needs_it
@on_ranks(2)
def test_outputs_go_in_the_forward_pass_and_inputs_in_the_backward_pass(rank):
    model, storages = twins(stack(3))[0], {"x": [], "y": []}

    def note(kind, tensor):
        storages[kind].append(weakref.ref(tensor.untyped_storage()))

    def alive():
        return [sum(each() is not None for each in storages[kind]) for kind in "xy"]

    for layer in model[3::3]:
        layer.register_forward_pre_hook(lambda _, inputs: note("y", *inputs))
    for layer in model[:-1:3]:
        layer.register_forward_hook(lambda _, __, output: note("x", output))
    loss = model(batches([2, 3], 3, 2, 2)[rank]).sum()
    assert alive() == [3, 0]
    loss.backward(retain_graph=True)
    assert alive() == [3, 0]
    loss.backward()
    assert alive() == [0, 0]
    assert "The output is recomputed: 1, 4, 7." in syncbn_torch.summary(model)


@needs_it
@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.broad)])
@on_ranks(2)
def test_a_step_needs_little_more_than_half_the_memory(rank, backend):
    torch._inductor.config.cpp.vec_isa_ok = False
    x, peaks, grads = batches([2, 2], 8, 24, 24)[rank], [], []
    for model in twins(stack(10 if backend else 24, 8, lambda: nn.ReLU(inplace=True))):
        call = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        call(x).sum().backward()
        grads.append(model[0].weight.grad.clone())
        peaks.append(
            peak_bytes(
                lambda call=call: call(x).sum().backward(), {x.device} if x.is_cuda else set()
            )
        )
    assert torch.equal(*grads)
    assert peaks[0] < (0.72 if backend else 0.6) * peaks[1]


@needs_it
@on_ranks(2)
def test_the_compiler_still_takes_data_and_numpy(rank):
    differentiate(twins(stack(1))[0], batches([2, 3], 3, 2, 2)[rank])

    def function(x, y):
        y.data = x.data * 2
        return x.data + torch.from_numpy(x.cpu().numpy()).to(x.device)

    x, y = torch.ones(2), torch.zeros(2)
    assert (
        torch.compile(function, backend="eager", fullgraph=True)(x, y).tolist()
        == y.tolist()
        == [2, 2]
    )


@alone
def test_the_option_the_variable_and_pickles():
    def settings(layer=None, **options):
        layer = layer or syncbn_torch.convert_sync_batchnorm(nn.BatchNorm1d(1), **options)
        return layer._syncbn.fuses, layer._syncbn.recomputes

    layer = syncbn_torch.convert_sync_batchnorm(nn.BatchNorm1d(1), recompute=True)
    assert settings(pickle.loads(pickle.dumps(layer))) == (True, True)
    assert settings(syncbn_torch.convert_sync_batchnorm(layer, fuse=True)) == (True, True)
    assert settings(syncbn_torch.convert_sync_batchnorm(layer, recompute=False)) == (True, False)
    with pytest.raises(ValueError, match="contradicts fuse=False"):
        settings(fuse=False, recompute=True)
    with pytest.raises(TypeError, match="recompute is 1"):
        settings(recompute=1)
    os.environ["SYNCBN_RECOMPUTE"] = "0"
    assert settings(recompute=True) == (True, False)
    os.environ["SYNCBN_RECOMPUTE"] = "1"
    assert (settings(), settings(fuse=False)) == ((True, True), (False, False))
    syncbn_torch.install()
    assert settings(nn.SyncBatchNorm(1)) == (True, True)


@pytest.mark.skipif(RECOMPUTATION.works, reason="it is for a release that cannot")
@on_ranks(2)
def test_an_old_release_keeps_the_outputs_and_says_so(rank):
    warnings = record_warnings()
    assert_same_bits(twins(nn.Sequential(*stack(1), conv())), batches([2, 3], 3, 2, 2)[rank])
    assert ["no output is recomputed; use 2.11 or later" in each for each in warnings] == [True]
