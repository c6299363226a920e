"""What users do with a model: convert, copy, save, cast, checkpoint."""

import copy
import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from oracle import assert_near, batches, compare_step, randomized, small_network, twins
from ranks import alone, failure_of, on_ranks
from syncbn_torch import SyncBatchNorm, SyncBNError, convert_sync_batchnorm, revert_sync_batchnorm


@alone
def test_conversion_keeps_the_layers():
    shared, frozen, instance = nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval(), nn.InstanceNorm2d(3)
    frozen.weight.requires_grad_(False)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, frozen, instance, nn.Sequential(shared))
    parameters, keys = list(model.parameters()), list(model.state_dict())

    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert model[0] is model[3][0]
    assert all(
        isinstance(model[i], kind) for i in (0, 1) for kind in (SyncBatchNorm, nn.BatchNorm2d)
    )
    assert type(model[2]) is nn.InstanceNorm2d
    assert all(a is b for a, b in zip(parameters, model.parameters()))
    assert (list(model.state_dict()), model[1].training, model[1].weight.requires_grad) == (
        keys,
        False,
        False,
    )
    model(torch.randn(2, 3, 2, 2))
    assert len(calls) == 2
    with pytest.raises(ValueError, match="expected 4D"):
        model[0](torch.randn(2, 3))

    revert_sync_batchnorm(convert_sync_batchnorm(model))
    assert type(model[0]) is type(model[1]) is nn.BatchNorm2d
    assert vars(model[0]).keys() == vars(nn.BatchNorm2d(3)).keys()


@pytest.mark.parametrize("distributed", [False, True])
def test_one_process_is_plain_batch_norm_and_starts_nothing(distributed):
    @on_ranks(1, distributed=distributed)
    def compare(rank):
        for settings in ({}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}):
            model, plain = twins(small_network(**settings))
            for training in (True, True, False):
                x = torch.randn(4, 3, 2, 2).double()
                assert torch.equal(model.train(training)(x), plain.train(training)(x))
        assert syncbn_torch.daemon_socket() is None

    compare()


class WithActivation(nn.BatchNorm2d):
    def forward(self, x, slope=0.1):
        return functional.leaky_relu(super().forward(x), slope)


class WithOwnCall(nn.BatchNorm2d):
    def forward(self, x):
        self.num_batches_tracked.add_(self.training)
        statistics = {"running_mean": self.running_mean, "running_var": self.running_var}
        return functional.batch_norm(
            x, **statistics, weight=self.weight + 1, training=self.training
        )


class WithLowLevelCall(nn.BatchNorm2d):
    def forward(self, x):
        arguments = (self.weight, self.bias, self.running_mean, self.running_var, self.training)
        return torch.batch_norm(x, *arguments, 0.2, self.eps, False)


class AlwaysFrozen(nn.BatchNorm2d):
    def forward(self, x):
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight)


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean((0, 2, 3), keepdim=True)


class OnTopOfPyTorchs(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


@on_ranks(2)
def test_subclasses_keep_their_function(rank):
    for kind in (WithActivation, WithOwnCall, WithLowLevelCall):
        layer, plain = twins(randomized(kind(3)).double())
        assert isinstance(layer, kind)
        compare_step(pickle.loads(pickle.dumps(layer)), plain, batches([2, 3], 3, 2, 2))
    x = torch.randn(2, 3, 2, 2)
    assert torch.equal(convert_sync_batchnorm(AlwaysFrozen(3))(x), AlwaysFrozen(3)(x))
    for layer, after in ((OnTopOfPyTorchs(3), nn.ReLU()), (nn.SyncBatchNorm(3), nn.Identity())):
        plain = nn.Sequential(nn.BatchNorm2d(3), after).double()
        compare_step(convert_sync_batchnorm(layer.double()), plain, batches([2, 3], 3, 2, 2))


@on_ranks(2)
def test_a_lazy_layer_is_synchronized_from_its_first_call(rank):
    layer, plain = convert_sync_batchnorm(nn.LazyBatchNorm2d().double()), nn.BatchNorm2d(3).double()
    for _ in range(2):
        compare_step(layer, plain, batches([2, 3], 3, 2, 2))
    assert isinstance(layer, nn.BatchNorm2d)
    assert type(revert_sync_batchnorm(layer)) is nn.BatchNorm2d


class TraceThrough(torch.fx.Tracer):
    def is_leaf_module(self, *_):
        return False


def expect_refusal(part):
    model = nn.ModuleDict({"first": nn.BatchNorm2d(3), "head": part})
    with pytest.raises(SyncBNError, match='"head"'):
        convert_sync_batchnorm(model)
    assert type(model.first) is nn.BatchNorm2d


@on_ranks(2)
def test_what_cannot_be_reached_is_refused_by_name(rank):
    x, frozen, replaced = torch.randn(2, 3, 2, 2), nn.Sequential(AlwaysFrozen(3)), nn.BatchNorm2d(3)
    replaced.forward = replaced.forward
    expect_refusal(replaced)
    expect_refusal(torch.fx.GraphModule(frozen, TraceThrough().trace(frozen)))
    expect_refusal(torch.export.export(nn.Sequential(nn.BatchNorm2d(3)), (x,)).module())
    with pytest.raises(SyncBNError, match=r'"0" \(ByHand\)'):
        convert_sync_batchnorm(nn.Sequential(ByHand(3)))(x)


@on_ranks(2)
def test_torchscript_is_refused_before_conversion_and_serves_eval_after(rank):
    x = torch.randn(2, 3, 2, 2)
    expect_refusal(torch.jit.script(nn.Sequential(nn.BatchNorm2d(3))))
    expect_refusal(torch.jit.trace(nn.BatchNorm2d(3), x, check_trace=False))
    model, plain = twins(small_network())
    assert torch.equal(torch.jit.script(model.eval())(x.double()), plain.eval()(x.double()))
    with pytest.raises(torch.jit.Error, match="cannot synchronize"):
        torch.jit.script(model.train())(x.double())


@on_ranks(2)
def test_one_rank_may_validate_alone(rank):
    model, plain = twins(small_network())
    for _ in range(2):
        if rank == 0:
            x = torch.ones(1, 3, 2, 2).double()
            assert_near(model.eval()(x), plain.eval()(x), 1e-12)
        compare_step(model.train(), plain.train(), batches([2, 3], 3, 2, 2))


def reloaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@on_ranks(3)
def test_copies_and_checkpoints_need_no_daemon_and_keep_their_group(rank):
    os.environ["SYNCBN_SOCKET"] = "/nowhere"
    pair = dist.new_group([0, 1])
    plain = nn.Sequential(*small_network(), WithActivation(4), nn.BatchNorm2d(4)).double()
    model = convert_sync_batchnorm(copy.deepcopy(plain), pair)
    model[-1] = SyncBatchNorm(4, process_group=pair).double()
    plain.load_state_dict(reloaded(randomized(model).state_dict()))
    model.load_state_dict(plain.state_dict())
    copies = [copy.deepcopy(model), reloaded(model), torch.fx.symbolic_trace(copy.deepcopy(model))]
    x = torch.randn(2, 3, 2, 2).double()
    for twin in copies:
        assert torch.equal(twin.eval()(x), plain.eval()(x))

    del os.environ["SYNCBN_SOCKET"]
    inputs = batches([2, 3], 3, 2, 2)
    if rank == 2:
        failure_of(lambda: model(x), "ARGUMENT", 'layer "1", whose process_group')
        return
    assert copies[0][1].process_group is pair
    wanted = plain.train()(torch.cat(inputs)).split([2, 3])[rank]
    for twin in copies:
        assert_near(twin.train()(inputs[rank]), wanted, 1e-11)


@on_ranks(2)
def test_the_output_has_the_inputs_dtype_and_buffers_the_users(rank):
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        layer, plain = twins(randomized(nn.BatchNorm2d(3)).to(dtype))
        compare_step(layer, plain, batches([40, 30], 3, 9, 9, dtype=dtype))
        assert layer.running_var.dtype == layer.weight.grad.dtype == dtype
    model, plain = twins(small_network().float())
    inputs = batches([4, 3], 3, 4, 4, dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        y = model(inputs[rank])
    y.square().sum().backward()
    assert (y.dtype, model[1].running_var.dtype) == (torch.bfloat16, torch.float32)
    assert_near(y, plain(torch.cat(inputs).double()).split([4, 3])[rank], 5e-2)


@on_ranks(2)
def test_layers_without_some_of_their_parts(rank):
    for settings in ({"affine": False}, {"track_running_stats": False}, {}):
        layer = randomized(nn.BatchNorm2d(3, **settings)).double()
        layer.bias = None
        layer, plain = twins(layer)
        for needs_grad in ([True, True], [True, False], [False, True]):
            compare_step(layer, plain, batches([2, 3], 3, 2, 2), needs_grad=needs_grad[rank])
        y = layer(torch.randn(2, 3, 2, 2).double())
        assert y.requires_grad == layer.affine
        with torch.inference_mode():
            assert not layer(torch.randn(2, 3, 2, 2).double()).requires_grad
    assert SyncBatchNorm(3, bias=False).bias is None


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing_reuse_and_accumulation(rank, reentrant):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.again = small_network(), nn.BatchNorm2d(4).double()

        def forward(self, x):
            x = checkpoint(self.first, x, use_reentrant=reentrant)
            return self.again(self.again(x).sin())

    model, plain = twins(Twice())
    for _ in range(3):
        compare_step(model, plain, batches([2, 3], 3, 2, 2))


@on_ranks(2)
def test_a_tensor_subclass_is_synchronized_too(rank):
    class Image(torch.Tensor):
        pass

    model, plain = twins(small_network())
    inputs = batches([2, 3], 3, 2, 2)
    compare_step(
        model, plain, inputs, call=lambda x: model(x.as_subclass(Image)).as_subclass(torch.Tensor)
    )


@on_ranks(2)
def test_apex_options(rank):
    for layer in (
        syncbn_torch.apex.SyncBatchNorm(5, 1e-5, 0.1, True, True, None, True, True),
        SyncBatchNorm(5, channel_last=True, fuse_relu=True),
    ):
        for z_shape in ((2, 3, 5), (1, 1, 5)):
            plain = nn.BatchNorm2d(5).double()
            plain.load_state_dict(randomized(layer.double().train()).state_dict())
            x, z = torch.cat(batches([2, 3], 2, 3, 5)), torch.randn(5, *z_shape).double()
            own = slice(2, 5) if rank else slice(2)
            leaves = [x.requires_grad_(), z.requires_grad_()]
            for _ in ("train", "eval"):
                wanted = (plain(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) + z).relu()
                y = layer(x[own], z[own])
                assert_near(y, wanted[own], 1e-11)
                grads = [torch.autograd.grad(out.square().sum(), leaves) for out in (y, wanted)]
                for ours, theirs in zip(*grads):
                    assert_near(ours[own], theirs[own], 1e-11)
                layer.eval(), plain.eval()
        assert torch.equal(revert_sync_batchnorm(layer)(x[own], z[own]), y)


@on_ranks(4)
def test_apex_groups(rank):
    assert syncbn_torch.create_syncbn_process_group(0) is None
    with pytest.raises(ValueError, match="must divide"):
        syncbn_torch.create_syncbn_process_group(3)
    pair = syncbn_torch.create_syncbn_process_group(2)
    layer = syncbn_torch.convert_syncbn_model(
        nn.BatchNorm1d(1, momentum=1), pair, channel_last=True
    )
    layer(torch.full((1, 3, 1), float(rank)))
    assert layer.running_mean.item() == rank // 2 * 2 + 0.5
