"""check(), and the self-test that is made of it."""

import json
import os
import random
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncbn_torch
from blocks import WithActivation, compiled, with_forward
from ranks import DEVICE, GPUS, SHARE_A_GPU, alone, barrier, failure_of, on_ranks
from syncbn_torch._check import cost
from syncbn_torch._compat.saved import RECOMPUTATION
from syncbn_torch._ops import synchronized


@pytest.fixture(autouse=True)
def _time_few_steps(monkeypatch):
    monkeypatch.setattr(cost, "_MOST_ROUNDS", 1)


def network(**options):
    layers = nn.Conv1d(3, 70, 1), nn.BatchNorm1d(70), nn.ReLU(), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Conv1d(70, 4, 1), nn.BatchNorm1d(4))
    return syncbn_torch.convert_sync_batchnorm(model, **options)


def own_batch(rank, *shape):
    torch.manual_seed(rank)
    return torch.randn(2 + rank, *shape or (3, 8))


def step_of(model, x):
    return lambda: model(x).float().sin().sum().backward()


@on_ranks(2)
def test_a_right_model_passes_and_is_left_as_it_was(rank, tmp_path):
    model = DistributedDataParallel(network(recompute=True), gradient_as_bucket_view=True)
    x, optimizer = own_batch(rank), torch.optim.SGD(model.parameters(), lr=1)

    def step():
        model(x * random.random()).sin().sum().backward()
        optimizer.step()

    def state():
        tensors = [
            *model.parameters(),
            *model.buffers(),
            *(each.grad for each in model.parameters()),
        ]
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if GPUS else [])]
        return [
            *map(id, tensors),
            random.getstate(),
            *(each.tolist() for each in tensors + generators),
        ]

    step(), step()
    before, summary = state(), syncbn_torch.summary(model)
    report = syncbn_torch.check(model, step)
    assert (state(), syncbn_torch.summary(model)) == (before, summary)
    assert report.ok, report
    assert len(str(report).splitlines()) <= 30
    assert max(map(len, str(report).splitlines())) <= 100
    assert ("PyTorch's SyncBatchNorm" in report.costs) == (DEVICE == "cuda")
    report.save(tmp_path / f"{rank}.json")
    barrier()
    first, second = (json.loads((tmp_path / f"{each}.json").read_text()) for each in range(2))
    assert first == second
    assert first["ok"] is True
    assert {len(layer["errors"]) for layer in first["layers"]} == {4}


@on_ranks(2)
def test_the_report_has_what_recomputation_saves(rank):
    blocks = ((nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(inplace=True)) for _ in range(16))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    syncbn_torch.convert_sync_batchnorm(model, recompute=True)
    report = syncbn_torch.check(model, step_of(model, own_batch(rank, 8, 512)))
    ours, keeping = (report.costs[side].peak_bytes for side in (cost.OURS, cost.KEEPING))
    assert ours / keeping == pytest.approx(0.55 if RECOMPUTATION.works else 1, abs=0.1)
    assert f"Recomputing saves {round(100 * (1 - ours / keeping))}% of" in str(report)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
@on_ranks(2)
def test_every_kind_of_call_agrees_with_the_reference(rank, dtype):
    body = """
y = self.relu_(self.bn(x) + x)
y = f.hardswish(self.other(y * 4)) + f.relu6(self.own(y) * 9)
y = self.silu(self.down[1](y) + self.bn(y))
y = self.checkpoint(self.leaky, y, use_reentrant=False)
y = self.masked(y, mask=x[:, 0] > -1)
return self.skipped(y)
"""
    model = with_forward(compiled(body))
    model.own, model.checkpoint = WithActivation(3, affine=False), checkpoint
    model.leaky = syncbn_torch.SyncBatchNorm(3, activation="leaky_relu", negative_slope=0.3)
    model.masked, model.skipped = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
    x = own_batch(rank, 3, 20, 20).to(dtype).requires_grad_()
    model.to(torch.promote_types(dtype, torch.float32))
    syncbn_torch.convert_sync_batchnorm(model, fuse=True)
    model.skipped = syncbn_torch.convert_sync_batchnorm(Skips(model.skipped), allow_skips=True)
    report = syncbn_torch.check(model, step_of(model, x))
    assert report.ok, report
    assert len(report.layers) == 7
    assert "residual gradient" in report.to_json()


class Skips(nn.Sequential):
    def forward(self, x):
        return self[0](x) if len(x) == 2 else x


FAULTS = {
    "output": lambda y, call: y * 1.001,
    "input gradient": lambda y, call: y + (call.x - call.x.detach()) * 1e-3,
    "weight gradient": lambda y, call: y + (call.weight - call.weight.detach())[:, None] * 1e-2,
}


@pytest.mark.parametrize("result", FAULTS)
@on_ranks(2)
def test_it_catches_a_wrong_layer(rank, result):
    model, right = network(), synchronized.run_unobserved

    def wrong(call):
        y = right(call)
        return FAULTS[result](y, call) if rank and call.link is model[5]._syncbn else y

    synchronized.run_unobserved = wrong
    report = syncbn_torch.check(model, step_of(model, own_batch(rank)))
    assert not report
    (layer,) = (layer for layer in report.layers if not layer.ok)
    assert result in [each.result for each in layer.errors if each.error > each.tolerance]
    assert 'of "5" on rank 1 is off' in str(report)


@on_ranks(2)
def test_it_catches_statistics_that_are_not_the_groups_and_results_that_are_nan(rank):
    model, x = network(), own_batch(rank)
    for wrong in (
        lambda call: nn.functional.batch_norm(
            call.x, None, None, call.weight, call.bias, training=True
        ),
        lambda call: call.x * torch.nan,
    ):
        synchronized.run_unobserved = wrong
        report = syncbn_torch.check(model, step_of(model, x))
        assert "Is it right? No." in str(report)
        assert not json.loads(report.to_json(), parse_constant=pytest.fail)["ok"]


@on_ranks(2)
def test_the_distance_is_what_local_statistics_would_change(rank):
    model = syncbn_torch.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)))
    x = own_batch(rank, 2, 50) * (1 + rank) + 3 * rank
    report = syncbn_torch.check(model, step_of(model, x))
    with syncbn_torch.local():
        own = model[0](x)
    change = (model[0](x) - own).square().mean().sqrt()
    assert report.layers[0].farthest_rank == 0
    assert rank or [layer.distance for layer in report.layers] == pytest.approx(
        [change.item()] * 2, 1e-3
    )


@on_ranks(3)
def test_it_names_ranks_with_one_input_and_the_rank_that_is_waited_for(rank):
    model, x = DistributedDataParallel(network()), own_batch(rank % 2)
    torch.manual_seed(rank)
    report = syncbn_torch.check(model, lambda: (time.sleep(0.1 * (rank == 0)), step_of(model, x)()))
    assert (report.ok, report.identical_ranks) == (False, [[0, 2]])
    assert "identical inputs: ranks 0, 2." in str(report)
    assert "a forward pass for rank 0." in str(report)


@pytest.mark.broad
@on_ranks(4)
def test_subgroups_an_empty_rank_and_a_compiled_step(rank):
    model = network(process_group=syncbn_torch.create_syncbn_process_group(2))
    model.append(syncbn_torch.SyncBatchNorm(4, process_group="node"))
    x = own_batch(rank % 2)[: 0 if rank == 3 else None]
    report = syncbn_torch.check(model, step_of(torch.compile(model, backend="aot_eager"), x))
    assert report.ok, report
    assert len(report.layers) == 3


@on_ranks(2)
def test_bad_use_gets_an_error_that_names_the_cause(rank):
    model, x = network(), own_batch(rank)
    with pytest.raises(TypeError, match="a model, and a function"):
        syncbn_torch.check(model, None)
    plain = nn.BatchNorm1d(3)
    for subject, step, cause in (
        (model, lambda: None, "no synchronized layer"),
        (plain, step_of(plain, x), "no synchronized layer"),
        (model, lambda: model(x), "no backward pass"),
        (nn.LazyBatchNorm1d(), lambda: None, "lazy"),
    ):
        with pytest.raises(syncbn_torch.SyncBNError, match=cause):
            syncbn_torch.check(subject, step)
    with syncbn_torch.local():
        failure_of(lambda: syncbn_torch.check(model, print), "STATE", r"inside local\(\)")
    with pytest.raises(ZeroDivisionError):
        syncbn_torch.check(model, lambda: (model(x), 1 / 0))
    assert model[1].num_batches_tracked == 0
    if rank:
        failure_of(step_of(model, x), "MISMATCH", "check")
    else:
        failure_of(
            lambda: syncbn_torch.check(model, print), "MISMATCH", "all ranks must call check"
        )


@on_ranks(2)
def test_a_check_that_the_other_rank_never_comes_to_times_out(rank):
    os.environ["SYNCBN_TIMEOUT"] = "0.3"
    for model in (network(), nn.Linear(1, 1)) * (rank == 0):
        failure_of(
            lambda model=model: syncbn_torch.check(model, print), "TIMEOUT", "rank 1", r"check\(\)"
        )
    barrier()


@alone
def test_one_process_is_refused():
    failure_of(lambda: syncbn_torch.check(network(), print), "STATE", "needs several ranks")


def run_selftest(*launcher, **variables):
    command = [sys.executable, *launcher, "-m", "syncbn_torch.selftest"]
    visible = {"CUDA_VISIBLE_DEVICES": ""} if DEVICE == "cpu" else {}
    environment = {**os.environ, **visible, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.broad
@pytest.mark.skipif(GPUS or SHARE_A_GPU, reason="the GPU check has the self-test as a part")
def test_the_self_test_says_whether_all_has_passed(tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    result = run_selftest(*launcher)
    assert result.returncode == 0, result.stderr
    for text in ("worker: passed", "recomputation: passed", "graph: skipped", torch.__version__):
        assert text in result.stdout

    (tmp_path / "sitecustomize.py").write_text(
        "import os, syncbn_torch._ops.synchronized as s\n"
        "right = s.run_unobserved\n"
        "s.run_unobserved = lambda call: right(call) + 0.01 * int(os.environ['RANK'])\n"
    )
    result = run_selftest(*launcher, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "DistributedDataParallel: FAILED" in result.stdout

    result = run_selftest()
    assert (result.returncode, "at least two ranks" in result.stderr) == (2, True)
