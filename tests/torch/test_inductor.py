"""The code that Inductor generates for the layers."""

import os

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oracle import batches, compare_step, randomized, twins
from ranks import DEVICE, on_ranks
from syncbn_torch._compat import inductor

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="it has no lowering for effects")
DIRECT, FUNCTIONAL = "= torch.ops.syncbn.update(", "= torch.ops.syncbn.batch_norm.default("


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
    assert (
        forward.count(DIRECT) == backward.count("= torch.ops.syncbn.differentiate(") == len(blocks)
    )
    for code in (forward, backward):
        calls = code[code.index("def call(") : code.index("def benchmark_compiled_module")]
        assert not any(word in calls for word in ("_fused_", "relu.", "threshold"))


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
