"""Real models with fuse=True, and what may be done to a model once it is fused."""

import collections
import copy
import gc
import io
import os
import pickle
import threading
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import syncbn_torch
from blocks import NOTHING, SHAPE, SUM, Yolo, chain, check_step, fused_twins, fusions
from oracle import assert_near, batches
from ranks import DEVICE, barrier, on_ranks

try:
    import timm
except ImportError:  # Only the GPU check runs without it.
    timm = None

on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")
SUM_RELU = f"{SUM} and ReLU"
ALL = {"0.bn": "SiLU", "1.bn1": "ReLU", "1.bn2": SUM_RELU, "2.1": "ReLU6"}
NONE = dict.fromkeys(ALL, NOTHING)


def network():
    return nn.Sequential(Yolo(), BasicBlock(3, 3), chain(nn.ReLU6()))


def from_timm(name, **settings):
    return timm.create_model(name, num_classes=2, **settings)


def small_efficientnet():
    stages = [(1, 3, 1, 8, 8, 1), (4, 3, 2, 8, 8, 2)]
    settings = [torchvision.models.efficientnet.MBConvConfig(*stage) for stage in stages]
    return torchvision.models.EfficientNet(settings, 0, 0, num_classes=2)


def small_resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 1, 1, 1])
    return nn.Sequential(*list(model.children())[:5])


# Each with how many layers are fused with what, and the most memory that it may keep.
MODELS = {
    "resnet": (small_resnet, {"ReLU": 5, SUM_RELU: 2, NOTHING: 1}, 1),
    "densenet": (lambda: torchvision.models.DenseNet(4, (2, 2), 4, 2, 0, 2), {"ReLU": 11}, 1),
    "efficientnet": (small_efficientnet, {"SiLU": 7, NOTHING: 3}, 0.75),
    "timm's efficientnet": (lambda: from_timm("test_efficientnet"), {"SiLU": 9, NOTHING: 4}, 0.75),
    "timm's resnet": (
        lambda: from_timm("test_resnet", act_layer="silu"),
        {"SiLU": 8, f"{SUM} and SiLU": 4, NOTHING: 3},
        0.75,
    ),
    "timm's byobnet": (lambda: from_timm("test_byobnet"), {"ReLU": 6, SUM_RELU: 4, NOTHING: 4}, 1),
}


def bytes_kept(model, x):
    """Of the tensors that the autograd graph holds, other than parameters."""
    storages, nodes, seen = {}, [(y := model(x)).grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [source for source, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in (*saved, *getattr(node, "saved_tensors", ())):
            if isinstance(tensor, torch.Tensor) and tensor.dim() > 1 and tensor.grad_fn:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    y.sum().backward()
    return sum(storages.values())


def with_marks(name):
    needs_timm = pytest.mark.skipif("timm" in name and not timm, reason="needs timm")
    return pytest.param(name, marks=[] if name == "resnet" else [on_the_host, needs_timm])


@pytest.mark.parametrize("name", list(map(with_marks, MODELS)))
@on_ranks(2)
def test_a_real_model_is_fused_and_keeps_less_memory(rank, name):
    make, wanted, share = MODELS[name]
    model, plain = fused_twins(make())
    assert model.state_dict().keys() == plain.state_dict().keys()
    found = check_step(model, plain, (3, 32, 32), tolerance=1e-7)
    assert collections.Counter(found.values()) == wanted
    x = torch.randn(2, 3, 32, 32).double()
    assert 0 < bytes_kept(model, x) <= share * bytes_kept(plain, x)


@on_ranks(2)
def test_hooks_see_what_they_would_and_fusion_returns_when_they_go(rank):
    model, plain = fused_twins(network())

    def double(_module, _inputs, output):
        return output * 2

    def double_the_first(_module, values):
        return values[0] * 2, *values[1:]

    cases = [
        (lambda m: m[0].bn.register_forward_hook(double), {"0.bn": NOTHING}),
        (lambda m: m[2][2].register_forward_pre_hook(double_the_first), {"2.1": NOTHING}),
        (lambda m: m[2][2].register_full_backward_pre_hook(double_the_first), {"2.1": NOTHING}),
        (lambda m: m[1].register_forward_hook(double), {}),
        (lambda m: m.register_forward_pre_hook(double_the_first), {}),
    ]
    for register, changes in cases:
        with register(model), register(plain):
            assert check_step(model, plain) == {**ALL, **changes}
    with nn.modules.module.register_module_forward_pre_hook(double_the_first):
        assert check_step(model, plain) == NONE
    assert check_step(model, plain) == ALL


@on_the_host
@on_ranks(2)
def test_a_model_may_be_changed_or_sliced(rank):
    class NoRelu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func is nn.functional.relu else func(*args, **(kwargs or {}))

    model, plain = fused_twins(network())
    assert check_step(model, plain) == ALL
    with NoRelu():
        assert check_step(model, plain) == NONE
    for each in (model, plain):
        each[0].act = nn.GELU()
        each[1].relu.forward = torch.tanh
        each[2][2].max_val = 1.0
    changed = {"0.bn": "GELU", "1.bn1": NOTHING, "1.bn2": SUM, "2.1": NOTHING}
    assert check_step(model, plain) == changed
    check_step(model[2][:2], plain[2][:2])
    model[0].bn.eval(), plain[0].bn.eval()
    assert "0.bn" not in check_step(model, plain)


@on_the_host
@on_ranks(2)
def test_copies_are_fused_after_a_step_and_a_reverted_model_is_plain(rank):
    model, plain = fused_twins(network())
    assert "4 layers are to be fused where possible" in syncbn_torch.summary(model)
    for duplicate in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        pair = duplicate(model), duplicate(plain)
        check_step(*pair)
        assert check_step(*pair) == ALL
    assert model[0].bn.num_batches_tracked == 0
    for convert in (syncbn_torch.convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm):
        assert check_step(convert(model), plain) == ALL
    syncbn_torch.revert_sync_batchnorm(model)
    for ours, theirs in zip(model.modules(), plain.modules()):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


class CopiesItsDictionary(nn.Sequential):
    def __getstate__(self):
        return dict(self.__dict__)


@on_the_host
@on_ranks(2)
def test_a_module_that_copies_its_dictionary_runs_its_own_layers(rank):
    model, plain = fused_twins(CopiesItsDictionary(*network()))
    check_step(pickle.loads(pickle.dumps(model)), copy.deepcopy(plain))
    replica = model._replicate_for_data_parallel()
    replica._modules = {"0": nn.Tanh()}
    x = torch.randn(2, *SHAPE)
    assert torch.equal(replica(x), x.tanh())
    gc.disable()
    reference = weakref.ref(model)
    del model
    assert reference() is None


@on_the_host
@on_ranks(2)
def test_a_fused_model_is_traced_scripted_and_exported_as_a_plain_one(rank):
    model, plain = fused_twins(network())
    graph = torch.fx.symbolic_trace(model)
    assert graph.code == torch.fx.symbolic_trace(plain).code
    check_step(graph, plain)
    syncbn_torch.convert_sync_batchnorm(graph, fuse=True)
    assert check_step(copy.deepcopy(graph), copy.deepcopy(plain)).keys() == ALL.keys()
    assert check_step(graph, plain)["0.bn"] == "SiLU"
    x = torch.randn(2, *SHAPE).double()
    model.eval(), plain.eval()
    exported = torch.export.export(model, (x,)).module()
    for each in (torch.jit.script(model), torch.jit.trace(model, x), exported):
        assert_near(each(x), plain(x), 1e-12)


class HasItsOwnCall(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x)


class BreaksTheGraph(nn.Sequential):
    def forward(self, x):
        for layer in self:
            torch._dynamo.graph_break()
            x = layer(x)
        return x


@on_the_host
@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler breaks the graph at a layer")
@on_ranks(2)
def test_the_compiler_gets_the_graphs_of_an_unfused_model(rank):
    def graphs_of(kind, fuse):
        torch._dynamo.reset()
        graphs, (model, plain) = [], fused_twins(nn.Sequential(kind(Yolo())))
        syncbn_torch.convert_sync_batchnorm(model, fuse=fuse)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for call in (compiled, model, compiled):
            check_step(model, plain, call=call)
        return [[node.target for node in graph.graph.nodes] for graph in graphs]

    for kind in (HasItsOwnCall, BreaksTheGraph):
        assert graphs_of(kind, fuse=True) == graphs_of(kind, fuse=False) != []


@on_ranks(2)
def test_checkpointing_recomputes_the_same_even_if_a_hook_has_gone(rank):
    def with_a_passing_hook(x):
        with model[1].bn1.register_forward_hook(lambda *_: None):
            return checkpoint(model, x, use_reentrant=False)

    model, plain = fused_twins(network())
    for layer in (*model.modules(), *plain.modules()):
        layer.track_running_stats = False
    assert check_step(model, plain, call=with_a_passing_hook) == NONE
    assert check_step(model, plain, call=lambda x: checkpoint(model, x, use_reentrant=True)) == ALL


@on_ranks(2)
def test_autocast_no_grad_and_second_derivatives(rank):
    model, plain = fused_twins(network())
    inputs = batches([2, 3], *SHAPE)
    results = []
    for each, x in ((model, inputs[rank]), (plain, torch.cat(inputs))):
        (grad,) = torch.autograd.grad(each(x.requires_grad_()).sin().sum(), x, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), x)
    assert_near(results[0], results[1].split([2, 3])[rank], 1e-9)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16 if DEVICE == "cuda" else None):
        y = model.float()(inputs[rank].float())
    assert y.element_size() == 2
    assert_near(y, plain(torch.cat(inputs)).split([2, 3])[rank], 0.2)
    assert fusions(model) == ALL


@on_the_host
@on_ranks(2)
def test_an_exception_or_another_thread_finds_no_norm_outstanding(rank):
    class Faulty(Yolo):
        def forward(self, x):
            return self.act(self.bn(x), "one argument too many")

    model, _ = fused_twins(Faulty())
    with pytest.raises(TypeError, match="positional"):
        model(torch.randn(2, *SHAPE).double())
    assert model.bn.num_batches_tracked == 1
    found = []
    thread = threading.Thread(target=lambda: found.append(check_step(*fused_twins(network()))))
    thread.start(), thread.join()
    assert found == [ALL]


@on_the_host
@on_ranks(2)
def test_ddp_and_join(rank):
    model, plain = fused_twins(network())
    parallel = DistributedDataParallel(model)
    with parallel.no_sync():
        assert check_step(model, plain, call=parallel) == ALL
    parallel = DistributedDataParallel(model := copy.deepcopy(model))
    inputs = [batches([2, 3], *SHAPE), batches([2], *SHAPE)]
    with Join([parallel, syncbn_torch.joinable(model)]):
        for step in inputs[: 2 - rank]:
            parallel(step[rank]).sum().backward()
    for step in inputs:
        plain(torch.cat(step))
    for ours, theirs in zip(model.buffers(), plain.buffers()):
        assert_near(ours, theirs, 1e-10)


@on_the_host
@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="its FSDP needs a GPU")
@on_ranks(2)
def test_blocks_that_fsdp_shards_stay_fused(rank):
    (model, plain), mesh = fused_twins(network()), init_device_mesh(DEVICE, (2,))
    for part in (*model, model):
        fsdp.fully_shard(part, mesh=mesh)
    inputs = batches([2, 3], *SHAPE)
    model(inputs[rank]).sin().sum().backward()
    (plain(torch.cat(inputs)).sin().sum() / 2).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert_near(ours.grad.full_tensor(), theirs.grad, 1e-10)
    assert fusions(model) == ALL
    barrier()


@on_the_host
@on_ranks(2)
def test_installed_layers_are_fused_after_a_step_and_pickled_without_us(rank):
    plain = CopiesItsDictionary(*network()).double()
    wanted = dict(ALL)
    if timm:
        plain.append(timm.layers.BatchNormAct2d(3).double())
        wanted["3"] = "ReLU"
    convert = (timm.layers if timm else nn.SyncBatchNorm).convert_sync_batchnorm
    model = convert(copy.deepcopy(plain))
    syncbn_torch.install()
    assert check_step(model, plain) == {}
    syncbn_torch.install(fuse=True)
    check_step(model, plain)
    assert check_step(model, plain) == wanted
    torch.save(model, file := io.BytesIO())
    assert b"syncbn" not in file.getvalue()
    syncbn_torch.install(fuse=False)
    assert check_step(model, plain) == {}


@on_the_host
@on_ranks(2)
def test_the_variable_is_the_default_and_bad_settings_are_refused(rank):
    def is_fused(**settings):
        model = syncbn_torch.convert_sync_batchnorm(chain(nn.ReLU()), **settings)
        return "fused" in syncbn_torch.summary(model)

    assert not is_fused()
    os.environ["SYNCBN_FUSE"] = "1"
    assert (is_fused(), is_fused(fuse=False)) == (True, False)
    syncbn_torch.install()
    assert "fused" in syncbn_torch.summary(nn.SyncBatchNorm(3))
    os.environ["SYNCBN_FUSE"] = "1"
    stored = pickle.dumps(syncbn_torch.convert_sync_batchnorm(chain(nn.ReLU())))
    os.environ["SYNCBN_FUSE"] = "0"
    assert not is_fused(fuse=True)
    assert "fused" not in syncbn_torch.summary(pickle.loads(stored))
    os.environ["SYNCBN_FUSE"] = "maybe"
    with pytest.raises(ValueError, match='SYNCBN_FUSE is "maybe"; it must be 1 or 0'):
        is_fused()
    with pytest.raises(TypeError, match="fuse is 'no'; it must be True, False or None"):
        is_fused(fuse="no")
