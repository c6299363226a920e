"""The code that Inductor generates for the layers."""

import copy
import os
import re

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from oracle import batches, compare_step, randomized, twins
from ranks import DEVICE, IS_SIMULATED, on_ranks
from syncbn_torch._compat import inductor
from syncbn_torch._native import extension
from syncbn_torch._ops.backward_graph import overlap_weight_gradients

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="it has no lowering for effects")
DIRECT, FUNCTIONAL = " torch.syncbn_forward(", "= torch.ops.syncbn.batch_norm.default("


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(tmp_path_factory):
    """Vector code takes most of a minute to build. An old cache would hide a change of ours."""
    config.cpp.vec_isa_ok = False
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


def compare_and_get_code(model, plain, *shape, **settings):
    """Of the forward and the backward pass."""
    call = torch.compile(model, fullgraph=True)

    def step():
        model.zero_grad(), plain.zero_grad()
        compare_step(model, plain, batches([2, 3], *shape), call=call, tolerance=1e-9, **settings)

    code = run_and_get_code(step)[1]
    step()
    return code


def calls_in(code):
    return code[code.index("def call(") : code.index("def benchmark_compiled_module")]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@on_ranks(2)
def test_norms_and_their_activations_need_no_kernel_of_the_compilers(rank):
    activations = [nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.SiLU(), nn.GELU()]
    activations += [Calls(lambda y: y.relu_()), nn.Identity()]
    # On a GPU, PyTorch's has a sixth in fp32.
    activations += [nn.Hardswish()] * (DEVICE == "cpu")
    blocks = [(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), each) for each in activations]
    model, plain = twins(randomized(nn.Sequential(*sum(blocks, ()))).double())
    forward, backward = compare_and_get_code(model, plain, 3)
    assert forward.count(DIRECT) == backward.count(" torch.syncbn_backward(") == len(blocks)
    for code in (forward, backward):
        assert not any(word in calls_in(code) for word in ("_fused_", "relu.", "threshold"))


class Residual(nn.Module):
    def __init__(self, join, bias=False):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(3, 3, 3, padding=1, bias=bias), nn.BatchNorm1d(3)
        self.join = join

    def forward(self, x):
        return self.join(self.norm(self.convolution(x)), x)


def residual_network():
    joins = (
        lambda y, x: y.add_(x).relu_(),
        lambda y, x: x + y,
        torch.add,
        lambda y, x: functional.gelu(y + x),
        lambda y, x: (x + y).relu(),
    )
    blocks = (Residual(join, bias=number == 2) for number, join in enumerate(joins))
    stem = nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3), nn.ReLU()
    return nn.Sequential(*stem, *blocks, nn.Conv1d(3, 3, 1, bias=False)).double()


def count_overlaps(backward):
    return len(re.findall(r"syncbn_backward\(.*\[False, True, \w+\]\)", backward))


@on_ranks(2)
def test_additions_forks_and_weight_gradients_go_with_the_layers(rank):
    forward, backward = compare_and_get_code(*twins(residual_network()), 3, 5)
    assert count_overlaps(backward) == 6
    assert "_fused_add" not in calls_in(forward) + calls_in(backward)
    assert not any(word in calls_in(backward) for word in ("gelu", "threshold"))


class Awkward(nn.Module):
    """Nothing here may go with a layer, though each part is like one that may."""

    def __init__(self):
        super().__init__()
        names = "of_weight broadcast scaled masked changed left right".split()
        for name in names:
            self.add_module(name, nn.BatchNorm1d(3))
        self.weight = nn.Parameter(torch.randn(3, 3, 3))

    def forward(self, x, run_masked, share):
        x = (self.broadcast(x) + x[:, :1]).relu()
        x = torch.add(self.scaled(x), x, alpha=2).relu()
        x = (run_masked(self.masked, x) + x).relu()
        residual = x.clone()
        x = functional.silu(self.changed(x) + residual) * residual.mul_(2)
        x = (self.left(x) + self.right(x.sin())).relu()
        return functional.conv1d(x, self.of_weight(self.weight.repeat(share, 1, 1))[:3], padding=1)


@pytest.mark.broad
@on_ranks(2)
def test_what_only_looks_like_a_neighbour_stays_with_the_compiler(rank):
    model, plain = twins(randomized(Awkward()).double())
    for each in (model, plain):
        each.of_weight.track_running_stats = False

    def with_a_mask(layer, x):
        return layer(x, mask=x[:, 0] < torch.inf) if layer._syncbn else layer(x)

    compiled = torch.compile(model, fullgraph=True)
    plain.forward = lambda x: Awkward.forward(plain, x, with_a_mask, 2)
    inputs, call = batches([2, 3], 3, 4), lambda x: compiled(x, with_a_mask, 1)
    forward, backward = run_and_get_code(
        lambda: compare_step(model, plain, inputs, call=call, tolerance=1e-9)
    )[1]
    assert not re.search(r"syncbn_forward\((\w+, ){3}(?!None)", forward)
    assert count_overlaps(backward) == 0


class WithATeacher(nn.Module):
    """The backward graph needs none of the teacher's statistics, and has other tensors of their
    size."""

    def __init__(self):
        super().__init__()
        self.teacher, self.student = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.register_buffer("mixing", torch.randn(12, 12))

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
            scale = self.teacher.bias.new_ones(12)
            for _ in range(3):
                scale = (scale.view(1, 12) @ (target.sum() * 0 + self.mixing)).view(12).sin()
            target = target * scale[:3]
        return self.student(x * target)


@pytest.mark.broad
@on_ranks(2)
def test_a_compiled_block_in_a_checkpoint_gets_the_statistics_of_its_first_pass(rank):
    model, plain = twins(randomized(WithATeacher()).double())
    compiled, contexts = torch.compile(model, fullgraph=True), syncbn_torch.checkpoint_contexts

    def call(x):
        return checkpoint(compiled, x, use_reentrant=False, context_fn=contexts)

    compare_step(model, plain, batches([2, 3], 3), call=call, tolerance=1e-9)


@pytest.mark.broad
@pytest.mark.skipif(IS_SIMULATED, reason="the simulator runs no kernel of Triton's")
@on_ranks(2)
def test_results_are_laid_out_as_the_compiler_has_the_input_and_are_freed_in_time(rank):
    blocks = [(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.SiLU()) for _ in range(3)]
    model, plain = twins(randomized(nn.Sequential(*sum(blocks, ()), nn.Conv2d(3, 3, 1))))
    config.force_layout_optimization = True
    forward, backward = map(calls_in, compare_and_get_code(model.double(), plain, 3, 4, 4))
    # Channels last.
    assert len(re.findall(r"= empty_strided_\w+\(\(\d, 3, 4, 4\), \(48, 1, 12, 3\)", forward)) >= 3
    first, _, last = re.finditer(
        r"syncbn_backward\(.*None, (buf\d+), buf\d+, buf\d+, None", backward
    )
    assert re.search(rf"del {first[1]}\b", backward[first.end() : last.end() + 1000])


def wrapped(model, wrapper):
    if wrapper == "DDP":
        # With such small buckets, the compiler cuts the graph between the layers.
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 512
        return torch.compile(DistributedDataParallel(Calls(model), bucket_cap_mb=5e-4))
    if wrapper == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        mesh = torch.distributed.device_mesh.init_device_mesh(DEVICE, (2,))
        parts = Calls(model[:5]), Calls(model[5:])
        for part in parts:
            fully_shard(part, mesh=mesh).compile()
        return fully_shard(nn.Sequential(*parts), mesh=mesh)
    return torch.compile(model, fullgraph=True, dynamic=True)


@pytest.mark.broad
@pytest.mark.parametrize("wrapper", ["dynamic shapes", "DDP", "FSDP2"])
@on_ranks(2)
def test_overlap_changes_no_bit_and_ranks_may_differ_in_it(rank, wrapper):
    first, x = residual_network(), batches([2, 4], 3, 5)[rank]
    inductor.after_autograd.remove(overlap_weight_gradients)
    config.force_disable_caches = True

    def gradients():
        torch.compiler.reset()
        model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(first))
        call = wrapped(model, wrapper)
        code = run_and_get_code(lambda: call(x).sin().sum().backward())[1]
        grads = [each.grad for each in model.parameters()]
        return [each.to_local() if wrapper == "FSDP2" else each for each in grads], "".join(code)

    wanted, code = gradients()
    assert count_overlaps(code) == 0
    inductor.after_autograd.extend([overlap_weight_gradients] * rank)
    found, code = gradients()
    assert (count_overlaps(code) > 0) == rank
    assert all(map(torch.equal, found, wanted))


@pytest.mark.broad
@on_ranks(2)
def test_the_group_goes_on_after_a_convolution_between_the_halves_has_failed(rank):
    layers = nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3, track_running_stats=False)
    model, plain = twins(nn.Sequential(*layers, nn.Conv1d(3, 3, 1, bias=False)).double())
    compiled = torch.compile(model, fullgraph=True)

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    extension.bind(convolution_backward=run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(batches([2, 3], 3, 4)[rank].requires_grad_()).sum().backward()
    extension.bind(convolution_backward=torch.ops.aten.convolution_backward.default)
    compare_step(model, plain, batches([2, 3], 3, 4), call=compiled)


class Entangled(nn.Module):
    """Each layer's statistics, or its output, are used in another way."""

    def __init__(self):
        super().__init__()
        names = "twice read_before read_after shares strided reused unwatched".split()
        for name in names:
            self.add_module(name, nn.BatchNorm1d(3, momentum=None if name == "twice" else 0.1))
        self.checkpointed = nn.BatchNorm1d(3, track_running_stats=False)
        self.frozen = nn.BatchNorm1d(3, affine=False)

    def forward(self, x):
        before = self.read_before.running_mean.clone()
        y = self.twice(self.twice(x).relu()) + self.read_before(x) + before
        y = y + self.read_after(x) + self.shares(x * 2)
        self.copy = self.read_after.running_var.clone()
        reused = self.reused(x)
        y = y + functional.silu(reused) * reused + self.strided(x) + self.frozen(x.detach())
        y = y + checkpoint(lambda x: self.checkpointed(x).relu(), x, use_reentrant=False)
        unwatched = self.unwatched(x)
        with torch.no_grad():
            gate = unwatched.relu()
        return y * gate


@pytest.mark.broad
@on_ranks(2)
def test_no_other_use_of_a_layers_tensors_sees_a_difference(rank):
    model, plain = twins(randomized(Entangled()).double())
    for each in (model, plain):
        each.shares.running_mean = each.twice.running_mean
        each.unwatched.requires_grad_(requires_grad=False)
    model.strided.running_var = model.strided.running_var.repeat_interleave(2)[::2]
    model.reused.weight.data = model.reused.weight.repeat_interleave(2)[::2]
    forward, _ = compare_and_get_code(model, plain, 3)
    assert (forward.count(DIRECT), forward.count(FUNCTIONAL)) == (7, 3)
    # The library transforms only where a ReLU directly follows, outside of the checkpoint.
    assert forward.count("True, True, -1") == 1
    assert model.copy.data_ptr() != model.read_after.running_var.data_ptr()


@pytest.mark.long
@on_ranks(2)
def test_without_the_lowerings_the_results_are_the_same(rank):
    inductor._LEAN.works = False
    model, plain = twins(randomized(nn.Sequential(nn.BatchNorm1d(3), nn.SiLU())).double())
    forward, _ = compare_and_get_code(model, plain, 3)
    assert (forward.count(DIRECT), forward.count(FUNCTIONAL)) == (0, 1)
