"""All ranks launch their exchanges and PyTorch's collectives in one order. Here the simulator
waits for the whole device at every operator, so a job with two orders hangs."""

import contextlib
import copy
import dataclasses
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    allreduce_hook,
    fp16_compress_hook,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import oracle
import syncbn_torch
from blocks import SHAPE, chain, conv
from gpus import set_share_of_waits
from oracle import assert_near, batches
from ranks import DEVICE, on_ranks
from syncbn_torch._compat import reducer
from syncbn_torch._groups import session
from syncbn_torch._uneven.skipping_call import orders
from uneven import Blocks, assert_same_values, checkpointed, in_one_process, learn, twins


def reduce_and_wait(_, bucket):
    """The CPU's counterpart of a wait for the whole device."""
    dist.all_reduce(bucket.buffer().div_(dist.get_world_size()))
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def in_buckets(model, **options):
    """One for each parameter."""
    set_share_of_waits(1)
    parallel = DistributedDataParallel(model, bucket_cap_mb=1e-6, **options)
    if DEVICE == "cpu":
        parallel.register_comm_hook(None, reduce_and_wait)
    return parallel


def train(parallel, model, plain, *steps, order="abcd"):
    """Each step has a path for each rank that has not run out of data."""
    rank = dist.get_rank()
    for paths in steps:
        xs = batches([2, 3], *SHAPE)[: len(paths)]
        learn(plain, torch.cat(in_one_process(plain, xs, paths, order)).sum() / 2)
        if rank < len(paths):
            learn(model, parallel(xs[rank], paths[rank])["y"].sum())


@pytest.mark.parametrize("way", ["plain", "checkpointed"])
@on_ranks(2)
def test_a_rank_skips_a_block_under_ddp(rank, way):
    model, plain = twins(Blocks(a=chain(), b=chain(conv()), c=chain(conv())))
    model.checkpoints = way == "checkpointed" and rank == 0
    parallel = in_buckets(model, find_unused_parameters=True)
    train(parallel, model, plain, ("ab", "ac"), ("abc", "abc"), ("abc", "a"), ("", "aB"))
    assert_same_values(model, plain)


@on_ranks(2)
def test_a_rank_skips_a_block_that_has_no_norm(rank):
    model, plain = twins(Blocks(a=chain(nn.Tanh()), b=conv()))
    syncbn_torch.convert_sync_batchnorm(model, allow_skips=False)
    parallel = in_buckets(model, find_unused_parameters=True)
    train(parallel, model, plain, ("ab", "ab"), ("ab", "a"), ("a", "a"))
    assert_same_values(model, plain)


@on_ranks(2)
def test_a_rank_skips_a_norm_and_uses_all_parameters(rank):
    norm = nn.BatchNorm2d(3, affine=False)
    model, plain = twins(Blocks(a=chain(), b=norm, c=conv()))
    train(in_buckets(model), model, plain, ("abc", "abc"), ("abc", "ac"), ("ac", "abc"))
    assert_same_values(model, plain)


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


@pytest.mark.parametrize("finds_unused", [False, True])
@on_ranks(2)
def test_the_last_block_is_in_a_reentrant_checkpoint(rank, finds_unused):
    norm = nn.BatchNorm2d(3, affine=False)
    model, plain = twins(Blocks(a=chain(), b=norm, c=conv(), d=Reentrant(conv(), nn.Tanh())))
    parallel = in_buckets(model, find_unused_parameters=finds_unused)
    train(parallel, model, plain, ("abcd", "abcd"), ("abcd", "acd"), ("acd", "abcd"))
    assert_same_values(model, plain)


@pytest.mark.parametrize("allows_skips", [False, True])
@on_ranks(2)
def test_join_with_checkpoints(rank, allows_skips):
    model, plain = twins(Blocks(a=chain(), b=chain(conv())))
    syncbn_torch.convert_sync_batchnorm(model, allow_skips=allows_skips)
    model.checkpoints, short = True, "a" if allows_skips else "ab"
    parallel = in_buckets(model, find_unused_parameters=allows_skips)
    for _ in range(2):
        with Join([parallel, syncbn_torch.joinable(model)]):
            train(parallel, model, plain, ("ab", short), ("ab",))
    assert_same_values(model, plain)


@on_ranks(2)
def test_a_rank_that_has_no_data_sits_out_after_a_group_was_destroyed(rank):
    group = dist.new_group(backend="gloo")
    syncbn_torch.SyncBatchNorm(1, process_group=group)(torch.ones(2, 1))
    dist.destroy_process_group(group)
    model, plain = twins(Blocks(a=chain()))
    parallel = in_buckets(model, broadcast_buffers=False)
    # So that its collectives are waiting by the time that it forms the next group.
    close = session._close
    session._close = lambda old: (time.sleep(0.1 * rank), close(old))
    with Join([parallel, syncbn_torch.joinable(model)]):
        train(parallel, model, plain, ("a",))
    assert_same_values(model, plain)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.second = conv(), chain(), chain()
        self.late, self.unused = conv(), conv()

    def forward(self, x, kind):
        x = self.frozen(x)
        return kind(self.first(x).sin(), self.second(x).sin())


@on_ranks(2)
def test_waiting_for_the_last_exchange_changes_no_gradient(rank):
    model, plain = oracle.twins(Heads().double())
    model.late.requires_grad_(requires_grad=False)
    parallel = in_buckets(model, find_unused_parameters=True)
    for each in (model, plain):
        each.late.requires_grad_(), each.frozen.requires_grad_(requires_grad=False)
        each.unused.weight.register_hook(lambda gradient: gradient * 2)

    def two_passes(call, x):
        pair = call(x, Pair)
        pair.first.sum().backward(), pair.second.sum().backward()

    def after_a_derivative(call, x):
        x = x.clone().requires_grad_()
        total = sum(call(x, lambda *both: both)).sum()
        torch.autograd.grad(total, x, retain_graph=True)
        total.backward()

    def two_forwards(call, x):
        sum(call(x, torch.add).sum() for _ in range(2)).backward()

    for step in (two_passes, after_a_derivative, two_forwards):
        model.zero_grad(), plain.zero_grad()
        xs = batches([2, 3], *SHAPE)
        step(parallel, xs[rank]), step(plain, torch.cat(xs))
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert_near(ours.grad * 2, theirs.grad, 1e-10, name)


class Tied(nn.Module):
    def __init__(self, *, sparse):
        super().__init__()
        self.table, self.thawed = nn.Embedding(2, 1, sparse=sparse), conv()
        self.ignored, self.first, self.again, self.unused = conv(), chain(), conv(), conv()
        self.again.weight = self.first[0].weight

    def forward(self, x):
        x = self.ignored(self.thawed(x)) * self.table(torch.zeros((), dtype=torch.int64))
        return Pair(self.again(self.first(x)).sin(), None)


@pytest.mark.skipif(DEVICE != "cpu", reason="only gloo reduces sparse gradients")
@pytest.mark.parametrize("way", ["views", "compressed", "copied", "static", "sparse"])
@on_ranks(2)
def test_deferred_all_reduces_give_what_ddp_alone_does(rank, way):
    def gradients(model, *, defers):
        model._ddp_params_and_buffers_to_ignore = ["ignored.weight", "ignored.bias"]
        options = {"gradient_as_bucket_view": way == "views", "static_graph": way == "static"}
        parallel = DistributedDataParallel(model, find_unused_parameters=True, **options)
        if way == "compressed":
            parallel.register_comm_hook(None, fp16_compress_hook)
        if way == "copied":
            parallel = copy.deepcopy(parallel)
        if not defers:
            # It then seems to have no synchronized layer.
            parallel.modules = tuple
        torch.manual_seed(rank)
        for step in range(4):
            parallel.module.thawed.requires_grad_(step > 0 or way == "static")
            with parallel.no_sync() if step == 2 else contextlib.nullcontext():
                parallel(torch.randn(2, *SHAPE).double()).first.sum().backward()
        assert (parallel in reducer._deferrals) == (defers and way not in ("static", "sparse"))
        return [each.grad for each in parallel.parameters()]

    model = oracle.randomized(Tied(sparse=way == "sparse")).double()
    twin = copy.deepcopy(syncbn_torch.convert_sync_batchnorm(model))
    torch.testing.assert_close(gradients(model, defers=True), gradients(twin, defers=False))


@on_ranks(2)
def test_all_reduces_overlap_the_exchanges_if_all_ranks_take_one_path(rank):
    model, _ = oracle.twins(oracle.small_network())
    parallel, events = DistributedDataParallel(model, bucket_cap_mb=1e-6), []
    parallel.register_comm_hook(
        None, lambda _, bucket: events.append("bucket") or allreduce_hook(None, bucket)
    )
    model[1].weight.register_hook(lambda _: events.append("first layer"))
    for _ in range(2):
        events.clear()
        parallel(torch.randn(2, *SHAPE).double()).sum().backward()
    assert events.index("bucket") < events.index("first layer")


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize("allows_skips", [False, True])
@pytest.mark.parametrize("compiled", ["the model", "the wrapper"])
@on_ranks(2)
def test_compiled_under_ddp(rank, compiled, allows_skips, tmp_path):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    # The compiler splits its graph by buckets, and wants the first to be the smallest.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1
    model, plain = twins(Blocks(a=chain(), b=chain(conv())))
    syncbn_torch.convert_sync_batchnorm(model, allow_skips=allows_skips)
    if compiled == "the model":
        model.compile()
    parallel = in_buckets(model, find_unused_parameters=allows_skips)
    call = parallel if compiled == "the model" else torch.compile(parallel)
    train(call, model, plain, ("ab", "ab"), ("ab", "a" if allows_skips else "ab"), ("ab", "ab"))
    assert_same_values(model, plain)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"]


SLOW = pytest.mark.long, pytest.mark.simulated
needs_fsdp = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="its FSDP needs a GPU")


class Stage(nn.Module):
    """It runs the blocks of the path that are its own."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleDict(blocks), False

    def forward(self, x, path):
        for letter in filter(self.blocks.__contains__, path):
            block = self.blocks[letter]
            x = x + (checkpointed(block, x) if self.checkpoints else block(x))
        return x


class Stages(nn.Module):
    """Those of a and b, of c, and of d. A capital leaves its whole stage out."""

    def __init__(self, blocks):
        super().__init__()
        self.stages = nn.ModuleList(
            Stage({name: blocks[name] for name in names}) for names in ("ab", "c", "d")
        )

    def forward(self, x, path):
        for stage in self.stages:
            if not any(name.upper() in path for name in stage.blocks):
                x = stage(x, path)
        return {"y": x.tanh()}


def sharded_twins(*, converts_first=True, **options):
    """The middle stage belongs to the root."""
    set_share_of_waits(1)
    plain = oracle.randomized(Blocks(**{name: chain(conv()) for name in "abcd"})).double()
    model, mesh = Stages(copy.deepcopy(plain.blocks)), init_device_mesh(DEVICE, (2,))
    if converts_first:
        syncbn_torch.convert_sync_batchnorm(model, **options)
    for part in (model.stages[0], model.stages[2], model):
        fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True)
    if options.get("allow_skips"):
        model.set_reduce_scatter_unused_params(True)
    if not converts_first:
        syncbn_torch.convert_sync_batchnorm(model, **options)
    return model, plain


def check_sharded_step(model, plain, paths):
    rank, xs = dist.get_rank(), batches([2, 3], *SHAPE)
    model.zero_grad(), plain.zero_grad()
    ys = in_one_process(plain, xs, ["".join(filter(str.islower, each)) for each in paths], "abcd")
    y = model(xs[rank], paths[rank])["y"]
    y.sum().backward(), (torch.cat(ys).sum() / 2).backward()
    assert_near(y, ys[rank], 1e-10, "y")
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        if theirs.grad is not None:
            assert_near(ours.grad.to_local(), theirs.grad.chunk(2)[rank], 1e-10, name)
    for ours, theirs in zip(model.buffers(), plain.buffers()):
        assert_near(ours, theirs, 1e-10)


needs_fsdp_with_unused = pytest.mark.skipif(
    not hasattr(getattr(fsdp, "FSDPModule", None), "set_reduce_scatter_unused_params"),
    reason="its FSDP needs all ranks to use the same parameters",
)


@needs_fsdp_with_unused
@pytest.mark.parametrize("way", ["plain", "checkpointed", "converted last"])
@on_ranks(2)
def test_a_rank_skips_a_block_under_fsdp(rank, way):
    model, plain = sharded_twins(converts_first=way != "converted last", allow_skips=True)
    for stage in model.stages:
        stage.checkpoints = way == "checkpointed"
    uneven = [("abd", "ac"), ("d", "abc"), ("acD", "bD")]
    for paths in [*uneven, ("abcd", "b"), *uneven]:
        check_sharded_step(model, plain, paths)
    (order,) = orders[model.stages[1].blocks.c[1]._syncbn.session].values()
    assert order.is_known


@needs_fsdp_with_unused
@on_ranks(2)
def test_a_rank_that_skips_a_whole_sharded_part_is_told_so(rank):
    model, _ = sharded_twins(allow_skips=True)
    # Rank 0 would wait in its all-gather until the launcher ends the job.
    model.stages[2].register_forward_pre_hook(lambda *_: sys.exit(0), prepend=True)
    with pytest.raises(ValueError, match="skip inside them"):
        model(torch.ones(2, *SHAPE).double(), ["abcd", "abcD"][rank])


@needs_fsdp
@pytest.mark.parametrize("way", ["checkpointed", pytest.param("compiled", marks=SLOW)])
@on_ranks(2)
def test_one_path_under_fsdp(rank, way, tmp_path):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    model, plain = sharded_twins()
    for stage in model.stages:
        stage.checkpoints = way == "checkpointed"
        if way == "compiled":
            stage.compile()
    for _ in range(2):
        check_sharded_step(model, plain, ("abcd", "abcd"))
        assert not syncbn_torch.reset()


@needs_fsdp_with_unused
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's host would launch the next all-gather")
@on_ranks(2)
def test_fsdp_goes_on_after_a_failure_between_two_collectives(rank):
    model, plain = sharded_twins()
    state, block = copy.deepcopy(dict(model.named_buffers())), model.stages[0].blocks.a
    handle = block.register_forward_hook(lambda *_: 1 / 0 if rank else None)
    with pytest.raises(ZeroDivisionError if rank else syncbn_torch.SyncBNError):
        model(torch.ones(2, *SHAPE).double(), "abcd")
    handle.remove(), syncbn_torch.reset(), model.reset_iter_state()
    model.load_state_dict(state, strict=False)
    check_sharded_step(model, plain, ("abcd", "abcd"))
