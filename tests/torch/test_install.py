"""PyTorch's own SyncBatchNorm, run through syncbn."""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from blocks import WithActivation as OwnForward
from blocks import fusions
from oracle import assert_near, batches, compare_step, small_network
from ranks import DEVICE, failure_of, on_ranks


def with_pytorchs_layers(model, process_group=None):
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model), process_group)


class WithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


@on_ranks(2)
def test_every_layer_is_synchronized_whenever_it_was_made(rank):
    plain = small_network()
    earlier, stored = with_pytorchs_layers(plain), pickle.dumps(with_pytorchs_layers(plain))
    syncbn_torch.install()
    syncbn_torch.install()
    for model in (
        earlier,
        with_pytorchs_layers(plain),
        pickle.loads(stored),
        copy.deepcopy(earlier),
    ):
        assert type(model[1]) is nn.SyncBatchNorm
        with (parallel := DistributedDataParallel(model)).no_sync():
            compare_step(model, copy.deepcopy(plain), batches([2, 3], 3, 2, 2), call=parallel)
    plain = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).double()
    compare_step(WithActivation(3).double(), plain, batches([2, 3], 3, 2, 2))


@on_ranks(2)
def test_a_layers_process_group_counts_and_may_change(rank):
    syncbn_torch.install()
    own = [dist.new_group([each]) for each in range(2)][rank]
    layer, x = nn.SyncBatchNorm(1, momentum=1, process_group=own), torch.full((2, 1), 4.0 * rank)
    layer(x)
    assert (layer.running_mean, layer.process_group) == (4 * rank, own)
    layer.process_group = None
    layer(x)
    assert layer.running_mean == 2


@on_ranks(2)
def test_errors_name_the_layer_by_its_path(rank):
    class Model(nn.ModuleDict):
        def forward(self, x):
            return self["head" if rank else "stem"](x)

    syncbn_torch.install()
    model = Model({"stem": nn.SyncBatchNorm(2), "head": nn.Sequential(nn.SyncBatchNorm(2))})
    failure_of(lambda: model(torch.randn(3, 2)), "MISMATCH", '"stem"', '"head.0"')


@on_ranks(2)
def test_a_trained_model_is_pickled_without_us(rank):
    syncbn_torch.install()
    model, file = with_pytorchs_layers(small_network()), io.BytesIO()
    model(torch.randn(2, 3, 2, 2).double())
    torch.save(model, file)
    assert b"syncbn" not in file.getvalue()
    file.seek(0)
    torch.serialization.add_safe_globals([set, *map(type, model.modules())])
    loaded = torch.load(file, weights_only=True)
    assert torch.equal(loaded[1].running_mean, model[1].running_mean)


@on_ranks(2)
def test_uninstall_leaves_nothing(rank):
    members, before = dict(vars(nn.SyncBatchNorm)), nn.SyncBatchNorm(3)
    syncbn_torch.install()
    layer = nn.SyncBatchNorm(3)
    layer(torch.randn(2, 3))
    for _ in range(2):
        syncbn_torch.uninstall()
    assert vars(nn.SyncBatchNorm) == members
    assert vars(layer).keys() == vars(before).keys() == vars(nn.SyncBatchNorm(3)).keys()
    with pytest.raises(ValueError, match="GPU"):
        DistributedDataParallel(layer.cpu())


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler breaks the graph at a layer")
@on_ranks(2)
def test_an_installed_model_compiles_whole(rank):
    syncbn_torch.install()
    plain = small_network()
    model = with_pytorchs_layers(plain)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compare_step(model, plain, batches([2, 3], 3, 2, 2), call=compiled)


@on_ranks(2)
def test_with_ddp_the_wrapped_layers_are_synchronized_and_their_copies_are_not(rank):
    plain = small_network().append(OwnForward(4).double())
    before = DistributedDataParallel(copy.deepcopy(plain))
    syncbn_torch.install(ddp=True, fuse=True)
    model, file = copy.deepcopy(plain), io.BytesIO()
    with (parallel := DistributedDataParallel(model)).no_sync():
        compare_step(model, copy.deepcopy(plain), batches([2, 3], 3, 2, 2), call=parallel)
    assert [*map(type, model)] == [*map(type, plain)]
    assert not isinstance(model[1], syncbn_torch.SyncBatchNorm)
    assert fusions(model)["5"] == "GELU"
    torch.save(model, file)
    assert b"syncbn" not in file.getvalue()

    x = batches([2], 3, 2, 2)[0]
    unsynchronized = [before.module, copy.deepcopy(model), copy.deepcopy(parallel).module]
    syncbn_torch.uninstall()
    for each in [*unsynchronized, model, DistributedDataParallel(plain).module] * rank:
        assert_near(each(x), plain(x), 1e-12)


@on_ranks(4)
def test_with_ddp_a_layer_takes_its_wrappers_group_unless_it_has_its_own(rank):
    pair = dist.new_subgroups(2)[0]
    syncbn_torch.install(ddp=True)
    own = syncbn_torch.SyncBatchNorm(1, momentum=1), nn.SyncBatchNorm(1, momentum=1)
    layers = nn.ModuleList([nn.BatchNorm1d(1, momentum=1), *own])
    for group, mean in ((pair, rank // 2 * 2 + 0.5), (None, 1.5)):
        DistributedDataParallel(layers, process_group=group)
        for layer in layers:
            layer(torch.full((2, 1), float(rank)))
        assert [layer.running_mean.item() for layer in layers] == [mean, 1.5, 1.5]


@on_ranks(2)
def test_with_ddp_a_layer_that_cannot_be_reached_is_refused(rank):
    with pytest.raises(TypeError, match="ddp is 'yes'"):
        syncbn_torch.install(ddp="yes")
    syncbn_torch.install(ddp=True)
    model = nn.Sequential(nn.BatchNorm1d(1))
    model[0].forward = lambda x: x
    failure_of(lambda: DistributedDataParallel(model), "ARGUMENT", '"0".*forward replaced')


def python(program, setting):
    environment = {name: value for name, value in os.environ.items() if name != "SYNCBN_INSTALL"}
    environment.update({} if setting is None else {"SYNCBN_INSTALL": setting})
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


once = pytest.mark.skipif(DEVICE != "cpu", reason="it needs the package installed, and no GPU")
OURS = "print([name for name in sys.modules if 'syncbn' in name or name == 'torch'])"


@once
def test_the_variable_imports_nothing_that_is_not_needed():
    assert python(f"import sys; {OURS}", None).stdout == "[]\n"
    assert python(f"import sys; {OURS}", "1").stdout == "['_syncbn_autoinstall']\n"


@pytest.mark.broad
@once
@pytest.mark.parametrize(
    ("setting", "imports", "module"),
    [
        (
            "1",
            "import importlib.util; importlib.util.find_spec('torch'); import torch.nn",
            "syncbn",
        ),
        ("True ", "import syncbn_torch, torch", "syncbn"),
        (" DDP", "import torch", "syncbn"),
        ("0", "import syncbn_torch, torch", "torch"),
    ],
)
def test_the_variable_installs_however_pytorch_is_imported(setting, imports, module):
    result = python(f"{imports}; print(torch.nn.SyncBatchNorm.forward.__module__)", setting)
    assert result.stdout.startswith(module), result.stderr


@once
def test_a_value_that_means_nothing_is_refused():
    assert 'SYNCBN_INSTALL is "maybe"; it must be' in python("import torch", "maybe").stderr


@once
def test_fusion_is_loaded_only_when_it_is_asked_for():
    program = """if True:
        import sys, torch, syncbn_torch
        for fuse in (False, True):
            layer = syncbn_torch.convert_sync_batchnorm(torch.nn.BatchNorm1d(1), fuse=fuse)
            layer(torch.ones(2, 1))
            print("syncbn_torch._fusion" in sys.modules)
    """
    assert python(program, "1").stdout.split() == ["False", "True"]
