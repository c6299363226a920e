"""Layers that some ranks skip."""

import copy
import functools
import io
import random
import types

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch
from blocks import SHAPE, Yolo, chain, fusions
from oracle import batches
from ranks import DEVICE, failure_of, kill_own_daemon, on_ranks
from syncbn_torch._uneven.skipping_call import orders
from uneven import (
    Blocks,
    assert_same_state,
    assert_same_values,
    check_step,
    in_one_process,
    learn,
    network,
    twins,
)

allow_skips = functools.partial(syncbn_torch.convert_sync_batchnorm, allow_skips=True)


def knows_the_order(model):
    (order,) = orders[model.blocks.a[1]._syncbn.session].values()
    return order.is_known


EDGES = [
    ("", "", ""),
    ("bc", "a", ""),
    ("", "acd", "aD"),
    ("AcD", "Ad", "d"),
]


@pytest.mark.parametrize("way", ["plain", "fused", "checkpointed"])
@on_ranks(3)
def test_any_paths_before_and_after_the_order_is_known(rank, way):
    model, plain = twins(network(), fuse=way == "fused")
    model.checkpoints = way == "checkpointed" and rank > 0
    draw = random.Random(way)

    def path():
        return "".join(draw.choice([name, name, name.upper(), ""]) for name in "abcd")

    for is_known in (False, True):
        for paths in EDGES if way == "plain" else EDGES[2:3]:
            model.zero_grad(), plain.zero_grad()
            check_step(model, plain, paths)
            assert knows_the_order(model) == is_known
        if rank == 0 and way == "plain":
            kill_own_daemon()
        check_step(model, plain, ("abcd", path(), path()), (path(), path(), path()))
    if way == "fused" and rank == 0:
        assert "SiLU" in fusions(model)["blocks.a.1"]


@on_ranks(2)
def test_layers_that_run_in_another_order_than_they_are_listed_in(rank):
    """As in stochastic depth, where a block's shortcut is listed last and runs first."""
    model, plain = twins(network())
    for paths in [("bad", "bc"), ("bacd", "bd"), ("", "ac"), ("bd", "acd")]:
        check_step(model, plain, paths, order="bacd")
    assert knows_the_order(model)


@on_ranks(2)
def test_a_rank_may_skip_all_calls_of_a_layer_that_is_called_several_times(rank):
    model, plain = twins(network())
    for paths in [("abbcd", "abbcd"), ("abbd", "ad"), ("c", "bBc")]:
        check_step(model, plain, paths, order="abbcd")
    assert not knows_the_order(model)


@on_ranks(2)
def test_what_cannot_be_put_in_order_is_an_error(rank):
    def fails(steps, cause):
        model, plain = twins(network())
        for paths in steps[:-1]:
            check_step(model, plain, paths)
        with pytest.raises(syncbn_torch.SyncBNError, match=cause):
            model(torch.ones(2, *SHAPE).double(), steps[-1][rank])["y"].sum().backward()
            for _ in range(2):
                model.state_dict()
        syncbn_torch.reset()

    fails([("abb", "ab")], "blocks.b.1.*only some of the calls")
    fails([("ab", "ba")], "blocks.a.1.*only some of the calls")
    fails([("abcd", "abcd"), ("abcd", "abdc")], "blocks.c.*out of the order")
    fails([("abcd", "abcd"), ("aa", "aa")], "blocks.a.1.*for a second time")


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the ranks fail at different places")
@on_ranks(2)
def test_in_any_order_of_calls_a_step_is_exact_or_an_error(rank):
    draw, outcomes = random.Random(0), set()

    def path(order):
        return "".join(filter({name for name in "abcd" if draw.random() < 0.8}.__contains__, order))

    for _ in range(8):
        model, plain = twins(network())
        order = draw.sample("abcdd", draw.choice([4, 5]))
        try:
            for _ in range(3):
                check_step(model, plain, (path(order), path(order)), order=order)
                outcomes.add("exact")
        except syncbn_torch.SyncBNError as error:
            outcomes.add("allow_skips" in str(error) and "refused")
            syncbn_torch.reset()
    assert outcomes == {"exact", "refused"}


@on_ranks(2)
def test_second_derivatives_work_if_all_ranks_skip_the_same(rank):
    model, plain = twins(network())
    for path in ("abcd", "bd"):
        xs = [x.requires_grad_() for x in batches([2, 3], *SHAPE)]
        x = xs[rank].detach().requires_grad_()
        ys = in_one_process(plain, xs, (path, path), "abcd")
        for y, inputs in ((model(x, path)["y"], x), (torch.cat(ys), xs)):
            torch.cat(
                torch.autograd.grad(y.sum(), inputs, create_graph=True)
            ).norm().square().backward()
        assert_same_state(model, plain)


@on_ranks(2)
def test_without_the_option_the_error_names_it(rank):
    model, _ = twins(network())
    syncbn_torch.convert_sync_batchnorm(model, allow_skips=False)
    x = torch.ones(2, *SHAPE).double()
    failure_of(lambda: model(x, ["ad", "d"][rank]), "MISMATCH", "allow_skips=True")


@on_ranks(2)
def test_training_under_ddp_with_accumulation_and_join(rank):
    model, plain = twins(network())
    parallel = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-5)

    def losses(*paths):
        xs = batches([2, 3], *SHAPE)[: len(paths)]
        wanted = torch.cat(in_one_process(plain, xs, paths, "abcd")).sum() / 2
        return parallel(xs[rank], paths[rank])["y"].sum() if rank < len(paths) else None, wanted

    for paths in [("ad", ""), ("Bd", "aD")]:
        for each, loss in zip((model, plain), losses(*paths)):
            learn(each, loss)
    # Rank 1 misses the step that shows the order.
    with Join([parallel, syncbn_torch.joinable(model)]):
        for each, loss in zip((model, plain), losses("abcd")):
            if loss is not None:
                learn(each, loss)
    for _ in range(2):
        with parallel.no_sync():
            torch.autograd.backward(losses("abcd", "b"))
        for each, loss in zip((model, plain), losses("", "Acd")):
            learn(each, loss)
    assert_same_values(model, plain)


@on_ranks(2)
def test_copies_frozen_layers_and_steps_without_gradients(rank):
    original, plain = twins(network())
    stored = io.BytesIO()
    torch.save(original, stored)
    model = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    for each in (model, plain):
        each.blocks.a.requires_grad_(requires_grad=False)
        each.blocks.b.eval()
    xs = batches([2, 3], *SHAPE)
    for paths in [("abc", "d"), ("acd", ""), ("b", "ac")]:
        with torch.no_grad():
            model(xs[rank], paths[rank]), in_one_process(plain, xs, paths, "abcd")
        y = model(xs[rank], paths[rank])["y"]
        wanted = torch.cat(in_one_process(plain, xs, paths, "abcd"))
        torch.autograd.backward([y.sum(), wanted.sum()])
        assert_same_state(model, plain)


@on_ranks(2)
def test_a_batch_that_is_empty_wherever_it_runs_is_not_counted(rank):
    model = allow_skips(Blocks(a=nn.BatchNorm2d(3)))
    for count in (0, 2, 0):
        model(torch.ones(count, *SHAPE), "a" * rank)["y"].sum().backward()
    with syncbn_torch.masked(torch.zeros(1, 1, 1, dtype=torch.bool)):
        model(torch.ones(2, *SHAPE), "a" * rank)["y"].sum().backward()
    assert model.blocks.a.num_batches_tracked == 1


@on_ranks(2)
def test_a_part_may_allow_skips_alone_or_inside_a_model_that_does(rank):
    class Whole(nn.Module):
        def __init__(self, part):
            super().__init__()
            self.stem, self.part = chain().double(), part

        def forward(self, x, path):
            return self.part(self.stem(x), path)

    model, plain = map(Whole, twins(network()))
    model.stem.load_state_dict(plain.stem.state_dict())
    for setting in (None, True):
        allow_skips(model, allow_skips=setting)
        xs, paths = batches([2, 3], *SHAPE), ("ad", "")
        stems = plain.stem(torch.cat(xs)).split([2, 3])
        model(xs[rank], paths[rank])["y"].sum().backward()
        torch.cat(in_one_process(plain.part, stems, paths, "ad")).sum().backward()
        assert_same_state(model, plain)


@on_ranks(2)
def test_models_that_it_cannot_serve_are_refused(rank):
    class Hidden(nn.Sequential):
        def forward(self, x):
            return types.SimpleNamespace(y=super().forward(x))

    class Faster(nn.BatchNorm2d):
        def forward(self, x):
            running = self.running_mean, self.running_var
            return nn.functional.batch_norm(x, *running, training=True, momentum=0.5)

    two_groups = nn.Sequential(chain(), syncbn_torch.SyncBatchNorm(3, process_group="node"))
    for model, cause in (
        (Hidden(chain()), "a SimpleNamespace without any"),
        (Faster(3), "own running statistics and momentum"),
        (two_groups, '"0.1" and "1" are in different process groups'),
        (nn.ModuleList([chain()]), "ModuleList lacks"),
    ):
        with pytest.raises(syncbn_torch.SyncBNError, match=cause):
            allow_skips(model)(torch.ones(2, *SHAPE))
    with pytest.raises(TypeError, match="allow_skips is 1"):
        allow_skips(chain(), allow_skips=1)
    lazy = allow_skips(Blocks(a=nn.LazyBatchNorm2d()))
    with pytest.raises(syncbn_torch.SyncBNError, match="it is lazy"):
        lazy(torch.ones(2, *SHAPE), "a" * rank), lazy.state_dict()


@on_ranks(2)
def test_one_rank_may_evaluate_trace_or_work_out_shapes_alone_and_reverting_leaves_nothing(rank):
    model, plain = twins(network())
    traced = nn.Sequential(allow_skips(chain()))
    if rank == 0:
        torch.fx.symbolic_trace(traced)
        model.eval()(torch.ones(2, *SHAPE).double(), "ab")
        copy.deepcopy(model).train().to("meta")(torch.ones(2, *SHAPE, device="meta").double(), "a")
    check_step(model.train(), plain, ("a", "d"))
    syncbn_torch.revert_sync_batchnorm(model)
    assert model._forward_pre_hooks == model._forward_hooks == {}


@pytest.mark.parametrize(
    "compiled", ["the model", pytest.param("each block", marks=pytest.mark.long)]
)
@on_ranks(2)
def test_with_the_compiler(rank, compiled):
    """One rank compiles."""
    model, plain = twins(Blocks(a=Yolo(), d=Yolo()))
    # After a graph break, PyTorch 2.4 cannot differentiate one that works in place.
    for block in model.blocks.values():
        block.act = nn.SiLU()
    for part in [] if rank else [model] if compiled == "the model" else model.blocks.values():
        part.compile(backend="aot_eager")
    for paths in [("d", "a"), ("ad", "d"), ("d", "ad"), ("ad", "")]:
        check_step(model, plain, paths)
    assert rank or torch._dynamo.utils.counters["aot_autograd"]["ok"]
