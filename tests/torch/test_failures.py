"""Every wait ends, and says why. The timeout is nearly an hour, unless a test sets one."""

import copy
import json
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncbn_torch
from ranks import (
    DEVICE,
    alone,
    barrier,
    failure_of,
    forking,
    has_ended,
    init,
    on_ranks,
    run,
    settle,
    syncbnctl,
    until,
)
from syncbn_torch import SyncBatchNorm, convert_sync_batchnorm


def network():
    layers = {"stem": nn.BatchNorm1d(4), "head": nn.Sequential(nn.BatchNorm1d(4))}
    return convert_sync_batchnorm(nn.ModuleDict(layers))


def step(layer):
    return layer(torch.randn(3, 4))


def status():
    return json.loads(
        syncbnctl("status", "--json", "--socket", syncbn_torch.daemon_socket()).stdout
    )


@on_ranks(2)
def test_a_skipped_layer_is_named_by_its_path(rank):
    model = network()
    layer = model.head if rank else model.stem
    failure_of(lambda: step(layer), "MISMATCH", 'rank 0 .* "stem"', 'rank 1 .* "head.0"')
    assert [buffer.sum() for buffer in layer.buffers()] == [0, 4, 0]
    failure_of(lambda: step(model.stem), "MISMATCH", "Every rank must run the same layers")


@pytest.mark.parametrize("pair", ["models", "copies", "built"])
@on_ranks(2)
def test_layers_with_one_path_are_told_apart(rank, pair):
    extra = [SyncBatchNorm(4), network()] if rank == 0 else None
    first = SyncBatchNorm(4) if pair == "built" else network().stem
    step(first)
    second = {"models": network().stem, "copies": copy.deepcopy(first), "built": SyncBatchNorm(4)}[
        pair
    ]
    step(second)
    del extra
    failure_of(lambda: step(second if rank else first), "MISMATCH", 'rank 1 asked .*#2"')


@pytest.mark.parametrize("pair", ["models", "built", "built in a model"])
@on_ranks(2)
def test_a_swap_is_noticed_in_the_first_step(rank, pair):
    class Both(nn.ModuleList):
        def forward(self):
            return [step(self[i ^ rank]) for i in range(2)]

    def make():
        is_converted = pair == "models"
        return (
            convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4)))
            if is_converted
            else SyncBatchNorm(4)
        )

    extra = make() if rank else None
    both = (list if pair == "built" else Both)([make(), make()])
    del extra
    if pair == "built in a model":
        failure_of(both, "MISMATCH", 'rank 0 .* "0"', 'rank 1 .* "1"')
    else:
        failure_of(lambda: [step(both[i ^ rank]) for i in range(2)], "MISMATCH", "made before #1")


@pytest.mark.parametrize("way", ["eager", "compiled"])
@on_ranks(2)
def test_two_views_must_be_differentiated_in_one_order(rank, way):
    layer = network().stem
    call = torch.compile(layer, backend="aot_eager") if way == "compiled" else layer

    def differentiate(order):
        losses = [step(call).sin().sum() for _ in range(3)]
        for view in order:
            losses[view].backward()

    for order in ([2, 1, 0], [0, 1, 2], [1], [0, 2]):
        differentiate(order)
    failure_of(lambda: differentiate([rank, 1 - rank]), "MISMATCH", "its call before the last")


def fail_after_a_step(rank, store, destroys=False):
    init(rank, 2, store)
    model = network()
    step(model.stem)
    barrier()
    if rank:
        try:
            raise KeyError("no such label")
        finally:
            if destroys:
                dist.destroy_process_group()
    failure_of(lambda: step(model.stem), "PEER", "KeyError: 'no such label'")


@pytest.mark.broad
@pytest.mark.skipif(DEVICE != "cpu", reason="its ranks are not those of the harness")
@alone
def test_the_others_quote_an_exception_under_spawn(tmp_path):
    store = (f"file://{tmp_path}/store",)
    job = torch.multiprocessing.start_processes(fail_after_a_step, store, 2, join=False)
    for process in job.processes:
        process.join()
    assert [process.exitcode for process in job.processes] == [0, 1]


def test_the_others_quote_an_exception_that_destroys_the_process_group_on_its_way(tmp_path):
    store = f"file://{tmp_path}/store"
    run(2, lambda rank: fail_after_a_step(rank, store, True), statuses=[0, 1], distributed=False)


@on_ranks(2)
def test_a_subclass_does_not_count_a_batch_that_failed(rank):
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x)

    class Counts(nn.BatchNorm1d):
        def forward(self, x):
            self.num_batches_tracked += 1
            return nn.functional.batch_norm(x, None, None, training=True, eps=self.eps)

    for kind in (Own, Counts):
        layer = convert_sync_batchnorm(kind(4, eps=1 + rank))
        failure_of(lambda layer=layer: step(layer), "MISMATCH", "eps 2")
        assert layer.num_batches_tracked == 0 or (kind is Counts and DEVICE != "cpu")
        syncbn_torch.reset()


def test_a_killed_rank_is_named_though_it_started_the_daemon_and_its_child_lives():
    done, sockets = forking.Event(), forking.SimpleQueue()

    def main(rank):
        model, pids = network(), [None] * 3
        dist.all_gather_object(pids, os.getpid())
        step(model.stem)
        settle()
        if rank == 0:
            sockets.put(syncbn_torch.daemon_socket())
            if os.fork() == 0:
                done.wait(60)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        failure_of(lambda: step(model.head), "PEER", rf"rank 0 \(pid {pids[0]} on .*\) exited or")

    run(3, main, statuses=[-signal.SIGKILL, 0, 0])
    socket = sockets.get()
    until(lambda: has_ended(socket))
    done.set()


@on_ranks(2)
def test_a_rank_leaves_at_exit(rank):
    model = network()
    for _ in range(5):
        step(model.stem)
    if rank:
        failure_of(lambda: step(model.stem), "PEER", "rank 0 .* left after 5 exchanges")


@on_ranks(3)
def test_ranks_may_end_at_different_times_and_in_any_way(rank):
    step(network().stem)
    settle()
    time.sleep(0.2 * rank)
    if rank == 1:
        os._exit(0)


@on_ranks(2, distributed=False)
def test_an_absent_rank_is_shown_and_named_before_the_process_group_times_out(rank, tmp_path):
    init(rank, 2, f"file://{tmp_path}/store", seconds=4)
    model = network()
    step(model.stem)
    if rank:
        waiting = until(lambda: status()["groups"][0]["waiting"])
        assert (waiting["layer"], waiting["for"]) == ("head.0", [1])
        until(lambda: status()["groups"][0]["failure"])
    failure_of(
        lambda: step(model.head),
        "TIMEOUT",
        r"waited 3.8 s in .*head.0.* for rank 1 \(pid",
        "allow_skips",
    )


class SlowData(torch.utils.data.IterableDataset):
    def __init__(self, released):
        self.released = released

    def __iter__(self):
        yield self.released.wait()


def fetch_a_batch(released):
    loader = torch.utils.data.DataLoader(
        SlowData(released), num_workers=1, collate_fn=list, multiprocessing_context="fork"
    )
    return list(loader)


def skip_ahead(_):
    barrier()


@pytest.mark.parametrize(
    ("hang", "innermost"),
    [(skip_ahead, r"distributed_c10d.py:\d+ in all_reduce"), (fetch_a_batch, "data/dataloader.py")],
)
def test_a_timeout_quotes_the_absent_ranks_frames(hang, innermost):
    released = forking.Event()

    def main(rank):
        os.environ["SYNCBN_TIMEOUT"] = "2"
        model = network()
        step(model.stem)
        if rank:
            hang(released)
            return
        frames = (
            rf"rank 1 is at: .*{innermost}.*, from torch/test_failures.py:\d+ in {hang.__name__}"
        )
        failure_of(lambda: step(model.head), "TIMEOUT", frames)
        released.set()
        if hang is skip_ahead:
            barrier()

    run(2, main)


@pytest.mark.parametrize("absent", [0, 2])
@on_ranks(3)
def test_a_rank_that_never_reaches_the_first_layer_is_named(rank, absent):
    os.environ["SYNCBN_TIMEOUT"] = "1"
    if rank != absent:
        failure_of(
            lambda: step(network().stem),
            "TIMEOUT",
            f'for rank {absent} to reach layer "stem"',
            "allow_skips",
        )
    barrier()


@on_ranks(2)
def test_ranks_that_disagree_on_their_group_are_not_left_waiting(rank):
    os.environ["SYNCBN_TIMEOUT"] = "0.5"
    layer = SyncBatchNorm(4, process_group="node" if rank else None)
    failure_of(lambda: step(layer), "TIMEOUT", f"for rank {1 - rank} to reach")


@on_ranks(2)
def test_a_named_socket_is_used_or_the_job_fails(rank):
    if rank:
        os.environ["SYNCBN_SOCKET"] = "/nowhere/syncbnd.sock"
    failure_of(
        lambda: step(network().stem), "DAEMON", "SYNCBN_SOCKET is set", "cannot reach a daemon"
    )


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (lambda: torch.ones(2, 18), "18 channels"),
        (lambda: torch.ones(2, 36, 1, 1), "expected 2D or 3D"),
        (lambda: torch.ones(2, 36, dtype=torch.int32), "floating"),
    ],
)
@on_ranks(2)
def test_a_bad_input_fails_the_others_at_once(rank, x, complaint):
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(36)))
    failure_of(lambda: model(x()), "ARGUMENT", 'layer "0"', complaint)
    model(torch.ones(2, 36))
    if rank:
        failure_of(lambda: model(x()), "ARGUMENT", complaint)
    else:
        failure_of(lambda: model(torch.ones(2, 36)), "PEER", "rank 1", complaint)
    barrier()


@pytest.mark.parametrize("steps_before", [0, 1])
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_other_threads_run_meanwhile(rank, steps_before):
    model = network()
    for _ in range(steps_before):
        step(model.stem)
    if rank == 0:
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGUSR1)
            until(lambda: handled)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            step(model.stem)
            # A kernel that polls leaves the waiting to this.
            model.state_dict()
    barrier()


@on_ranks(2)
def test_training_outlasts_a_private_daemon(rank):
    layer = SyncBatchNorm(1, momentum=1)
    for number in (signal.SIGKILL, signal.SIGTERM, None):
        layer(torch.tensor([[2.0 * rank]]))
        assert layer.running_mean == 1
        if rank and number:
            os.kill(status()["pid"], number)


@on_ranks(2)
def test_a_thousand_exchanges_with_a_rank_that_is_a_second_late(rank):
    layer = SyncBatchNorm(4)
    step(layer)
    time.sleep(rank)
    for _ in range(1000):
        step(layer)
    assert layer.num_batches_tracked == 1001
