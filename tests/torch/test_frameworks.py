"""timm, Lightning and FSDP, each the real package."""

import copy
import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from oracle import assert_near, batches, compare_step, randomized, small_network, twins
from ranks import DEVICE, barrier, on_ranks

# Only the GPU check runs without them.
timm, lightning = pytest.importorskip("timm"), pytest.importorskip("lightning")


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "regnetx_002"])
@on_ranks(2)
def test_timm_keeps_its_fused_activations(rank, name):
    model, plain = twins(timm.create_model(name, num_classes=4).double())
    fused = [part for part in model.modules() if isinstance(part, timm.layers.BatchNormAct2d)]
    assert fused
    assert all(isinstance(part, syncbn_torch.SyncBatchNorm) for part in fused)
    compare_step(model, plain, batches([2, 3], 3, 64, 64), tolerance=1e-8)
    timm.utils.freeze(model)
    assert not any(isinstance(part, syncbn_torch.SyncBatchNorm) for part in model.modules())


class SeesModes(nn.Module):
    def forward(self, x):
        self.modes = torch._C._len_torch_function_stack()
        return x * 2


@pytest.mark.parametrize("fuse", [False, True])
@on_ranks(2)
def test_timms_layer_needs_no_function_mode_and_does_what_its_forward_does(rank, fuse):
    settings = {}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}
    layers = [timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU, **each) for each in settings]
    layers += [timm.layers.BatchNormAct2d(3, drop_layer=SeesModes, act_layer=nn.Tanh)]
    model, plain = twins(randomized(nn.Sequential(*layers)).double())
    syncbn_torch.convert_sync_batchnorm(model, fuse=fuse)
    outside = torch._C._len_torch_function_stack()
    for is_training in (True, True, False):
        for each in (model, plain):
            each[:3].train(is_training)
        compare_step(model, plain, batches([2, 3], 3, 2, 2))
        assert model[4].drop.modes == outside
    assert ("4 layers are fused with SiLU" in syncbn_torch.summary(model.train())) == fuse
    with pytest.raises(AssertionError, match="expected 4D input"):
        model(torch.randn(2, 3, 4).double())


@on_ranks(2)
def test_another_forward_in_the_place_of_timms_runs_as_it_is(rank):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x).sin()

    names = vars(timm.layers.norm_act)
    timm.layers.BatchNormAct2d.forward = type(forward)(forward.__code__, names)
    compare_step(*twins(timm.layers.BatchNormAct2d(3).double()), batches([2, 3], 3, 2, 2))


@pytest.mark.parametrize("order", ["ours first", "timm's first", "installed"])
@on_ranks(2)
def test_timms_converter_may_run_too(rank, order):
    plain = nn.Sequential(timm.layers.BatchNormAct2d(3), nn.BatchNorm2d(3)).double()
    converters = [syncbn_torch.convert_sync_batchnorm, timm.layers.convert_sync_batchnorm]
    if order == "installed":
        syncbn_torch.install()
    model = copy.deepcopy(plain)
    for convert in {"ours first": converters, "timm's first": converters[::-1]}.get(
        order, converters[1:]
    ):
        model = convert(model)
    with (parallel := DistributedDataParallel(model)).no_sync():
        compare_step(model, plain, batches([2, 3], 3, 2, 2), call=parallel)
    timm.utils.freeze(model)
    assert not any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in model.modules())


@pytest.mark.skipif(not find_spec("fvcore"), reason="fvcore is not installed")
@on_ranks(2)
def test_precise_batch_norm_finds_and_updates_the_layers(rank):
    from fvcore.nn import precise_bn

    model = syncbn_torch.convert_sync_batchnorm(nn.Sequential(nn.SyncBatchNorm(1)))
    precise_bn.update_bn_stats(model, [torch.full((2, 1), 4.0 * rank)] * 2, 2)
    assert model[0].running_mean == 2


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler knows no function modes")
@on_ranks(2)
def test_timms_layer_compiles_whole(rank):
    layer, plain = twins(timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU).double())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compare_step(layer, plain, batches([2, 3], 3, 2, 2), call=compiled)


class Lesson(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, x):
        return self.network(x).sin().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@on_ranks(2)
def test_lightning_converts_through_the_plugin_and_reverts(rank, tmp_path):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from syncbn_torch.lightning import SyncBatchNormPlugin

    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE="2", GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    torch.set_default_device("cpu")
    plain = small_network()
    lesson = Lesson(copy.deepcopy(plain))
    data = [batches([2, 3], 3, 2, 2) for _ in range(3)]
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        precision="64-true",
        strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()),
        plugins=[SyncBatchNormPlugin()],
        max_epochs=1,
        barebones=True,
        default_root_dir=tmp_path,
    ).fit(lesson, iter([inputs[rank] for inputs in data]))

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    for inputs in data:
        optimizer.zero_grad()
        (plain(torch.cat(inputs)).sin().sum() / 2).backward()
        optimizer.step()
    for ours, theirs in zip(lesson.network.state_dict().values(), plain.state_dict().values()):
        assert_near(ours, theirs, 1e-11)
    assert type(lesson.network[1]) is nn.BatchNorm2d


def sharded(model, api, dtype):
    if api == "fully_shard":
        settings = {
            "mesh": init_device_mesh(DEVICE, (2,)),
            "mp_policy": fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32),
        }
        fsdp.fully_shard(model[1], **settings)
        return fsdp.fully_shard(model, **settings)
    return fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.empty(0).device,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Conv2d]),
        mixed_precision=fsdp.MixedPrecision(dtype, reduce_dtype=torch.float32),
        use_orig_params=True,
    )


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="its FSDP needs a GPU")
@pytest.mark.parametrize("api", ["fully_shard", "FullyShardedDataParallel"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@on_ranks(2)
def test_fsdp(rank, api, dtype, tolerance):
    model, plain = twins(small_network().float())
    layers = [model[1], model[4]]
    parallel = sharded(model, api, dtype)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (parallel, plain)]
    for _ in range(3):
        inputs = batches([4, 6], 3, 4, 4, dtype=torch.float32)
        y, wanted = parallel(inputs[rank]), plain(torch.cat(inputs).double())
        assert_near(y, wanted.split([4, 6])[rank], tolerance)
        for optimizer, loss in zip(optimizers, (y.float().sin().sum() * 2, wanted.sin().sum())):
            optimizer.zero_grad()
            (loss / wanted.numel()).backward()
            optimizer.step()
    for ours, theirs in zip(layers, (plain[1], plain[4])):
        assert_near(ours.running_var, theirs.running_var, tolerance)
    barrier()
