"""What shows a user that it works."""

import copy
import logging
import re
import time

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn

import syncbn_torch
from oracle import small_network
from ranks import DEVICE, alone, barrier, on_ranks, run, syncbnctl
from syncbn_torch import convert_sync_batchnorm, summary


@alone
def test_the_version_is_the_daemons():
    assert syncbn_torch.__version__ in syncbnctl("--version").stdout.split()


@on_ranks(3)
def test_the_summary_counts_layers_and_lists_the_others(rank):
    pair = dist.new_group([0, 2])
    parts = {
        "body": convert_sync_batchnorm(small_network()),
        "pair": convert_sync_batchnorm(nn.BatchNorm2d(4), pair),
        "frozen": convert_sync_batchnorm(nn.BatchNorm2d(4)).eval(),
        "late": nn.BatchNorm2d(4),
        "theirs": nn.SyncBatchNorm(4),
        "group": nn.GroupNorm(2, 4),
        "instance": nn.InstanceNorm2d(4, track_running_stats=True),
        "still": torchvision.ops.FrozenBatchNorm2d(4),
        "blocks": convert_sync_batchnorm(
            torchvision.ops.Conv2dNormActivation(1, 1, norm_layer=None)
        ),
        "block": type("ConvNormActivation", (nn.Sequential,), {})(),
    }
    model = nn.ModuleDict(parts)
    assert "ranks 0-2, through a daemon that the first step will choose." in summary(model)
    model.body(torch.randn(2, 3, 2, 2).double())
    lines, socket = summary(model).splitlines(), syncbn_torch.daemon_socket()
    way = f"through a private daemon at {socket}, over shared memory."
    assert lines.pop(0) == f"2 layers are synchronized over ranks 0-2, {way}"
    outside = "In a group without this rank: pair"
    assert lines.pop(0).startswith(
        outside if rank == 1 else "1 layer is synchronized over ranks 0, 2,"
    )
    assert [line.partition("). ")[0] for line in lines] == [
        "In eval: frozen (BatchNorm2d).",
        "Not converted: late (BatchNorm2d",
        "Left to PyTorch: theirs (SyncBatchNorm",
        "With running statistics, but not a batch norm of PyTorch's: still (FrozenBatchNorm2d",
    ]
    for line, advice in zip(lines[1:], ("convert_sync_batchnorm", "install()", "frozen")):
        assert advice in line.partition("). ")[2]


@alone
def test_one_process_synchronizes_nothing():
    text = summary(convert_sync_batchnorm(nn.BatchNorm1d(2)))
    assert text.startswith(
        "No layer is synchronized.\nWith no other rank: the model (BatchNorm1d)."
    )


def record_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("syncbn_torch").addHandler(handler)
    return lines


@pytest.mark.parametrize("steps", [1, 2], ids=["converted", "copied"])
@on_ranks(2)
def test_the_line_counts_the_fused_layers_once_a_step_has_shown_them(rank, steps):
    lines, model = record_lines(), nn.Sequential(small_network(), nn.ReLU())
    model = convert_sync_batchnorm(model, fuse=True)
    model = copy.deepcopy(model) if steps == 2 else model
    for _ in range(steps):
        assert not lines
        model(torch.randn(2, 3, 2, 2).double()).sum().backward()
    count = "1 of them is fused; syncbn_torch.summary(model) says why the others are not."
    assert lines == ([] if rank else [f"syncbn: {summary(model).splitlines()[0]} {count}"])


def test_a_line_that_is_still_waiting_comes_at_exit(capfd):
    def main(_):
        logging.getLogger("syncbn_torch").addHandler(logging.StreamHandler())
        convert_sync_batchnorm(small_network().append(nn.ReLU()), fuse=True)(
            torch.ones(2, 3, 2, 2).double()
        )

    run(2, main)
    assert capfd.readouterr().err.count("over shared memory. 1 of them is fused") == 1


@on_ranks(2)
def test_rank_0_logs_one_line_for_a_group(rank):
    lines, model = record_lines(), convert_sync_batchnorm(small_network())
    for _ in range(2):
        model(torch.randn(2, 3, 2, 2).double())
    assert lines == ([] if rank else [f"syncbn: {summary(model)}"])


@on_ranks(2)
def test_the_profiler_shows_each_layer_and_its_wait(rank):
    model, x = convert_sync_batchnorm(small_network()), torch.randn(2, 3, 2, 2).double()
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        barrier()
        time.sleep(0.5 * rank)
        model(x).sum().backward()
    ranges = [event for event in profile.events() if re.match("syncbn ", event.name)]
    names = ["forward: 1", "forward: 4", "backward: 4", "backward: 1"]
    assert [event.name for event in ranges] == [f"syncbn {name}" for name in names]
    # On a GPU, the wait is a kernel that the range has launched.
    if rank == 0 and DEVICE == "cpu":
        assert ranges[0].cpu_time_total > 0.2e6
