"""torch.compile, torch.export and ONNX."""

import contextlib
import functools
import os
from importlib.util import find_spec

import pytest
import torch
import torch._dynamo.testing
import torch._inductor.config
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

import syncbn_torch
from oracle import assert_near, batches, compare_step, randomized, small_network, twins
from ranks import alone, on_ranks
from syncbn_torch import SyncBatchNorm
from syncbn_torch._ops.activations import RELU

# Older releases run the layers between its graphs.
WHOLE = torch.__version__ >= "2.6"


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(tmp_path_factory):
    """Vector code takes most of a minute to build. An old cache would hide a change of ours."""
    torch._inductor.config.cpp.vec_isa_ok = False
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@on_ranks(2)
def test_the_operators_pass_opcheck(rank):
    layer, operators = randomized(SyncBatchNorm(3)), torch.ops.syncbn
    x, z = (torch.randn(2 + rank, 3, 4, requires_grad=True) for _ in range(2))
    identity, mask = (layer._syncbn.key, None), torch.arange(4).expand(2 + rank, 4) > rank
    for weight, residual, running, valid in (
        (layer.weight, z, list(layer.buffers()), None),
        (None, None, [None] * 3, mask),
    ):
        arguments = x, weight, layer.bias, residual, None, *running, *RELU, 1e-5, None, valid, True
        arguments = *arguments, True, *identity, syncbn_torch.__version__, False
        torch.library.opcheck(operators.batch_norm.default, arguments)
        y, saved, *_ = (each.detach() for each in operators.batch_norm(*arguments))
        kept = x.detach(), y, None if weight is None else weight.detach(), valid, saved
        wanted = [True, weight is not None, True, residual is not None]
        for transforms in (True, False):
            settings = *RELU, torch.float32, wanted, transforms, *identity
            grad_y, other = torch.randn_like(y), torch.randn_like(y) if transforms else None
            torch.library.opcheck(
                operators.batch_norm_backward.default, (grad_y, *kept, *settings, other)
            )


@pytest.mark.skipif(not WHOLE, reason="its compiler breaks the graph at a layer")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_only_the_reductions_are_opaque_and_the_precision_stays(rank, dtype):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph)
    )
    model, plain = twins(randomized(nn.BatchNorm2d(3)))
    far = 1e5 if dtype == torch.float32 else 10
    inputs = [(each + far).to(dtype) for each in batches([2, 3], 3, 4, 4)]
    compare_step(model, plain, inputs, call=torch.compile(model, fullgraph=True, backend=backend))
    assert len(graphs) == 2
    for graph in graphs:
        calls = [node for node in graph.graph.nodes if node.op == "call_function"]
        (opaque,) = [node for node in calls if "syncbn" in str(node.args[1:2])]
        assert all(each is None or each.dim() < 4 for each in tree_leaves(opaque.meta["val"]))


@pytest.mark.broad
@on_ranks(3)
def test_one_graph_with_dynamic_shapes_no_momentum_and_an_empty_rank(rank):
    layers = [nn.BatchNorm2d(3, momentum=None), nn.Tanh(), nn.BatchNorm2d(3)]
    model, plain = twins(randomized(nn.Sequential(*layers)).double())
    compiled = torch.compile(model, fullgraph=WHOLE, dynamic=True)
    for counts in ([4, 5, 0], [6, 2, 0], [3, 7, 0]):
        compare_step(model, plain, batches(counts, 3, 8, 9), call=compiled)
        torch._dynamo.config.error_on_recompile = WHOLE


class Branches(nn.Module):
    """A compiler would drop one call, merge two, and schedule the branches by their size."""

    def __init__(self):
        super().__init__()
        self.unused, self.twice = (nn.BatchNorm1d(3, track_running_stats=False) for _ in range(2))
        self.left, self.right = nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False)

    def forward(self, x):
        self.unused(x.detach())
        wide = self.left(x.repeat(1, 1, 8)).sin().mean(2, keepdim=True)
        return self.twice(x) * self.twice(x) + wide + self.right(x)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.broad)]
)
@on_ranks(2)
def test_a_compiled_rank_keeps_step_with_an_eager_one(rank, backend):
    model, plain = twins(randomized(Branches()).double())
    call = torch.compile(model, fullgraph=WHOLE, backend=backend) if rank else model
    for _ in range(2):
        compare_step(model, plain, batches([2, 3], 3, 4), call=call, needs_grad=rank == 0)


@pytest.mark.broad
@pytest.mark.parametrize("order", ["compile first", "wrap first"])
@on_ranks(2)
def test_under_distributed_data_parallel(rank, order):
    model, plain = twins(small_network())
    if order == "compile first":
        # With such small buckets, the compiler cuts the graph between the layers.
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 64
        parallel = DistributedDataParallel(
            torch.compile(model, fullgraph=WHOLE), bucket_cap_mb=1e-4
        )
    else:
        parallel = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    for _ in range(2):
        plain.zero_grad(), parallel.zero_grad()
        inputs = batches([2, 2], 3, 2, 2)
        parallel(inputs[rank]).sin().sum().backward()
        (plain(torch.cat(inputs)).sin().sum() / 2).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters()):
            assert_near(ours.grad, theirs.grad, 1e-11)
        for ours, theirs in zip(model.buffers(), plain.buffers()):
            assert_near(ours, theirs, 1e-11)


@pytest.mark.parametrize("training", [False, True])
@alone
def test_one_process_compiles_whole_too(training):
    model, plain = twins(small_network(momentum=None).train(training))
    compiled = torch.compile(model, fullgraph=WHOLE, backend="aot_eager")
    for _ in range(3):
        x = torch.randn(4, 3, 2, 2).double()
        assert_near(compiled(x), plain(x), 1e-12)
        assert_near(model[4].running_var, plain[4].running_var, 1e-12)


@pytest.mark.skipif(not find_spec("onnxscript"), reason="ONNX is not installed")
@on_ranks(2)
def test_export_and_onnx_give_plain_nodes_in_eval(rank, tmp_path):
    import onnx

    if rank:
        return
    os.environ["SYNCBN_SOCKET"] = "/nowhere"
    layers = [nn.BatchNorm2d(3), nn.Tanh(), SyncBatchNorm(3)]
    model = randomized(syncbn_torch.convert_sync_batchnorm(nn.Sequential(*layers))).eval()
    x = torch.randn(2, 3, 4, 4)
    program = torch.export.export(model, (x,))
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert sum(call.startswith("aten.") and "batch_norm" in call for call in calls) == 2
    assert torch.equal(program.module()(x), model(x))
    torch.onnx.export(model, (x,), str(tmp_path / "model.onnx"))
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    # The older exporter shares equal buffers through these.
    kinds = [kind for kind in kinds if kind != "Identity" or torch.__version__ >= "2.9"]
    assert kinds == ["BatchNormalization", "Tanh", "BatchNormalization"]


@pytest.mark.skipif(not WHOLE, reason="its compiler breaks the graph at a layer")
@on_ranks(2)
def test_equal_blocks_share_their_graphs(rank):
    blocks = [nn.Sequential(nn.BatchNorm1d(3), nn.Tanh()) for _ in range(12)]
    model, plain = twins(randomized(nn.Sequential(*blocks)).double())
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = nn.Sequential(*(torch.compile(b, fullgraph=True, backend=counter) for b in model))
    compare_step(model, plain, batches([2, 3], 3), call=compiled, tolerance=1e-9)
    assert counter.frame_count == 1


@pytest.mark.parametrize("tracer", ["jit", "make_fx", "export", "strict export"])
@on_ranks(2)
def test_one_rank_that_traces_in_training_disturbs_no_other(rank, tracer):
    model, plain = twins(nn.BatchNorm2d(3).double())
    x = torch.randn(2, 3, 2, 2).double()
    trace = {
        "jit": lambda: torch.jit.trace(model, x),
        "make_fx": lambda: make_fx(model)(x),
        "export": lambda: torch.export.export(model, (x,), strict=tracer != "export"),
    }[tracer.split()[-1]]
    for _ in range(2):
        if rank and "export" in tracer and torch.__version__ >= "2.7":
            assert "syncbn.batch_norm" in str(trace().graph)
        elif rank and "export" not in tracer:
            with pytest.raises(syncbn_torch.SyncBNError, match="cannot be traced in training"):
                trace()
        compare_step(model, plain, batches([2, 3], 3, 2, 2))


@pytest.mark.broad
@pytest.mark.skipif(not WHOLE, reason="it has neither in this form")
@pytest.mark.parametrize("way", ["compiled autograd", "selective checkpoint"])
@on_ranks(2)
def test_a_backward_pass_that_pytorch_rearranges(rank, way):
    model, plain = twins(small_network(track_running_stats=False))
    call, compiler = model, contextlib.nullcontext
    if way == "compiled autograd":
        compiler = lambda: torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))  # noqa: E731
    else:
        kept = [torch.ops.aten.convolution.default]
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
        call = functools.partial(
            checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts
        )
    for _ in range(2):
        with compiler():
            compare_step(model, plain, batches([2, 3], 3, 2, 2), call=call)
