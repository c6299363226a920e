"""What is particular to a GPU: the host runs ahead, work is replayed, and failures come late. The
timeout is nearly an hour, so a test that passes has not waited for it."""

import copy
import io
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms.join import Join

import syncbn_torch
from gpus import (
    assert_kernels_poll,
    distribute,
    needs_a_gpu,
    needs_two_gpus,
    on_gpus,
    own_device,
    set_share_of_waits,
)
from oracle import assert_near, batches, randomized, small_network, total, twins
from ranks import GPUS, barrier, failure_of, forking, has_ended, run, settle, until
from syncbn_torch import SyncBatchNorm, SyncBNError
from syncbn_torch._groups import watchdog

pytestmark = needs_a_gpu
A_SECOND = 2 * 10**9  # in a GPU's cycles


def polling_layer():
    """Returns a layer and its input. After two exchanges, its kernels poll."""
    set_share_of_waits(0)
    device = own_device()
    layer = SyncBatchNorm(1, momentum=None, device=device).requires_grad_(requires_grad=False)
    x = torch.full((2, 1), 2.0 * dist.get_rank(), device=device)
    normalize(layer, x), normalize(layer, x)
    settle()
    return layer, x


def normalize(layer, x):
    with torch.no_grad():
        return layer(x)


def capture(call):
    """Returns a function that does it again, and what that writes to."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph.replay, results


def twins_here(model):
    ours, plain = twins(model)
    return ours.to(own_device()), plain


@on_gpus(2)
def test_a_steady_step_never_waits_for_the_gpu(rank):
    set_share_of_waits(0)
    model, _ = twins_here(small_network())
    parallel, x = distribute(model), torch.randn(2 + rank, 3, 2, 2).double().to(own_device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            parallel(x).square().mean().backward()
            optimizer.step()

    # DistributedDataParallel times its first ten, and waits for that.
    steps(12)
    settle()
    if rank == 0:
        assert_kernels_poll()
        steps(3)
        assert not torch.cuda.current_stream().query()
    barrier()
    if rank == 1:
        steps(3)
    assert model[1].num_batches_tracked == 15


@needs_two_gpus
def test_a_rank_that_selects_no_device_touches_only_its_own(tmp_path):
    def main(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        model, _ = twins_here(small_network())
        x = torch.randn(2, 3, 2, 2).double().to(own_device())
        model(x).sum().backward()
        with ThreadPoolExecutor() as thread:
            thread.submit(model, x).result()
            thread.submit(model.state_dict).result()
        with Join([syncbn_torch.joinable(model)], enable=True):
            model(x)
        assert copy.deepcopy(model)[1].num_batches_tracked == 3

    run(2, main, distributed=False, selects_device=False)


@pytest.mark.parametrize("counts", [[2, 3], [0, 3]])
@on_gpus(2)
def test_a_graph_replays_both_passes(rank, counts):
    model, plain = twins_here(randomized(nn.BatchNorm2d(3)).double())
    x, grad = (torch.zeros(counts[rank], 3, 2, 2).double().to(own_device()) for _ in range(2))
    x.requires_grad_()

    def both_passes():
        y = model(x)
        return y.detach(), torch.autograd.grad(y, x, grad)[0]

    with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
        both_passes()
    replay, results = capture(both_passes) if x.is_cuda else (both_passes, None)
    for _ in range(3):
        inputs, grads = (torch.cat(batches(counts, 3, 2, 2)).requires_grad_() for _ in range(2))
        x.data.copy_(inputs.data.split(counts)[rank]), grad.copy_(grads.data.split(counts)[rank])
        found, y = replay() or results, plain(inputs)
        for ours, theirs in zip(found, (y, *torch.autograd.grad(y, inputs, grads))):
            assert_near(ours.cpu(), theirs.split(counts)[rank], 1e-11)


@on_gpus(2)
def test_a_thousand_exchanges_replay_behind_a_long_kernel(rank):
    layer, x = polling_layer()
    if rank == 0:
        replay, y = capture(lambda: normalize(layer, x))
        torch.cuda._sleep(A_SECOND)
        for _ in range(500):
            replay(), normalize(layer, x)
        assert y[0].item() == pytest.approx(-1, abs=1e-4)
    for _ in range(1000 * rank):
        normalize(layer, x)
    assert (layer.running_mean, layer.num_batches_tracked) == (1, 1002)


@on_gpus(2)
def test_a_capture_with_no_step_before_it_says_what_to_do(rank):
    layer, x = SyncBatchNorm(1, device=own_device()), torch.ones(2, 1, device=own_device())
    if rank == 0:
        with pytest.raises(SyncBNError, match="run one training step before it"):
            capture(lambda: layer(x))
    else:
        failure_of(lambda: layer(x), "PEER", "run one training step before it")
    barrier()


@pytest.mark.broad
@on_gpus(2)
def test_reduce_overhead_replays_graphs_and_equals_one_process(rank, tmp_path):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    model, plain = twins_here(small_network())
    on_a_gpu = own_device().type == "cuda"
    call = torch.compile(model, mode="reduce-overhead", fullgraph=True) if on_a_gpu else model
    for _ in range(4):
        model.zero_grad(), plain.zero_grad()
        inputs = batches([2, 3], 3, 2, 2)
        y, wanted = call(inputs[rank].to(own_device())), plain(torch.cat(inputs))
        assert_near(y.cpu(), wanted.split([2, 3])[rank], 1e-11)
        y.sin().sum().backward(), wanted.sin().sum().backward()
        for ours, theirs in zip(model.parameters(), plain.parameters()):
            assert_near(total(ours.grad).cpu(), theirs.grad, 1e-11)
        for ours, theirs in zip(model.buffers(), plain.buffers()):
            assert_near(ours.cpu(), theirs, 1e-11)
    if on_a_gpu:
        manager = torch._inductor.cudagraph_trees.get_manager(rank, create_if_none_exists=False)
        assert not counters["inductor"]["cudagraph_skips"]
        assert manager.path_state.name == "EXECUTION"


def join_with_ddp(model, x, steps):
    parallel = distribute(model)
    with Join([parallel, syncbn_torch.joinable(model)]):
        for _ in range(steps):
            parallel(x).sum().backward()


def join_behind_a_kernel(model, x, steps):
    """With one GPU, a long kernel stands for the all-reduce that waits for the other rank."""
    side = torch.cuda.Stream() if x.is_cuda else None
    with Join([syncbn_torch.joinable(model)]):
        for _ in range(steps):
            model(x).sum().backward()
        if side:
            with torch.cuda.stream(side):
                torch.cuda._sleep(5 * A_SECOND)
    assert not (side and side.query())


@on_gpus(2)
def test_join_works_after_a_capture(rank):
    layer, x = polling_layer()
    replay = capture(lambda: normalize(layer, x))[0] if x.is_cuda else lambda: normalize(layer, x)
    replay()
    join = join_with_ddp if GPUS > 1 else join_behind_a_kernel
    join(layer.requires_grad_(), x, [1, 4][rank])
    assert (layer.running_mean.item(), layer.num_batches_tracked) == (pytest.approx(10 / 7), 7)


@on_gpus(2)
def test_saving_waits_for_the_layers_and_for_nothing_else(rank):
    layer, x = polling_layer()
    model = nn.ModuleList([layer, *(copy.deepcopy(layer) for _ in range(52))])
    # PyTorch waits for the GPU when it makes its first stream.
    other_stream = torch.cuda.Stream()
    time.sleep(0.2 * rank)
    normalize(layer, x)
    if rank == 0:
        done = torch.cuda.current_stream().record_event()
        torch.cuda._sleep(3 * A_SECOND)
        model.state_dict()
        with torch.cuda.stream(other_stream):
            assert model[0].state_dict()["num_batches_tracked"].item() == 3
        copy.deepcopy(model)
        assert done.query()
        assert not torch.cuda.current_stream().query()


def lose_the_peer_behind_a_graph(rank):
    """Rank 0 comes back with NaN in its results, and has not been told."""
    layer, x = polling_layer()
    if rank == 1:
        sys.exit(0)
    replay, y = capture(lambda: normalize(layer, x))
    replay()
    assert y.isnan().all()
    return layer


def test_a_late_failure_is_printed_and_keeps_the_model_from_being_saved(capfd):
    def main(rank):
        layer = lose_the_peer_behind_a_graph(rank)
        for save in (layer.state_dict, lambda: torch.save(layer, io.BytesIO())):
            with pytest.raises(SyncBNError, match=r"may hold NaN.*rank 1 .* left"):
                save()
        watchdog.GRACE = 0.01
        time.sleep(0.3)

    run(2, main, host_peers=True)
    assert "syncbn: rank 1 (pid" in capfd.readouterr().err


@pytest.mark.parametrize(("stays", "status", "ends_with"), [(0, 0, 1), (600, 0, 1), (0, 3, 3)])
def test_a_process_that_never_notices_does_not_succeed(capfd, stays, status, ends_with):
    def main(rank):
        watchdog.GRACE = 0.3 if stays else 600
        lose_the_peer_behind_a_graph(rank)
        time.sleep(stays)
        sys.exit(status)

    run(2, main, statuses=[ends_with, 0], host_peers=True)
    assert ("ending the process" in capfd.readouterr().err) == (status == 0)


@on_gpus(2)
def test_a_rank_that_catches_its_own_bad_input_can_save_and_succeed(rank):
    layer, x = polling_layer()
    if rank == 0:
        with pytest.raises(ValueError, match="channels"):
            layer(x.repeat(1, 2))
    else:
        failure_of(lambda: normalize(layer, x), "PEER", "rank 0", "channels")
    barrier()
    if rank == 0:
        watchdog.GRACE = 0.01
        time.sleep(0.3)
        assert layer.state_dict()["running_mean"] == 1


@on_gpus(2)
def test_ctrl_c_ends_the_wait_for_a_polling_kernel(rank):
    layer, x = polling_layer()
    if rank == 0:
        normalize(layer, x)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            layer.state_dict()
        with pytest.raises(SyncBNError, match="interrupted"):
            layer.state_dict()
    barrier()


ENDINGS = {
    "sys.exit": ("normalize(layer, x); sys.exit(3)", 3),
    "SystemExit": ("normalize(layer, x); raise SystemExit(4)", 4),
    "other work": ("torch.cuda._sleep(20 * A_SECOND); sys.exit(3)", 3),
    "behind other work": ("torch.cuda._sleep(20 * A_SECOND); normalize(layer, x); sys.exit(3)", 3),
    "success": ("normalize(layer, x); normalize(layer, x); sys.exit(0)", 0),
}


def end_ahead_of_the_peer(store, code):
    dist.init_process_group("gloo", store, rank=0, world_size=2)
    layer, x = polling_layer()
    barrier()
    try:
        exec(code, globals(), {"layer": layer, "x": x})
    finally:
        dist.destroy_process_group()


@pytest.mark.broad
@pytest.mark.parametrize(
    ("ending", "forked"),
    [*((ending, True) for ending in ENDINGS), ("SystemExit", False), ("success", False)],
)
def test_a_rank_that_exits_keeps_its_status_and_waits_only_if_it_succeeded(
    tmp_path, ending, forked
):
    (code, status), store = ENDINGS[ending], f"file://{tmp_path}/store"
    pids = forking.SimpleQueue()

    def main(rank):
        if rank == 0:
            pids.put(os.getpid())
            if forked:
                end_ahead_of_the_peer(store, code)
            os.chdir(Path(__file__).parent)
            script = f"import test_cuda; test_cuda.end_ahead_of_the_peer({store!r}, {code!r})"
            os.execv(sys.executable, [sys.executable, "-c", script])
        dist.init_process_group("gloo", store, rank=1, world_size=2)
        layer, x = polling_layer()
        barrier()
        first, deadline = Path(f"/proc/{pids.get()}"), time.monotonic() + (10 if status else 2)
        while first.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert first.exists() == (status == 0)
        if status == 0:
            normalize(layer, x), normalize(layer, x)
            assert (layer.running_mean, layer.num_batches_tracked) == (1, 4)

    run(2, main, statuses=[status, 0], distributed=False, host_peers=True)


@on_gpus(2)
def test_a_destroyed_group_that_has_used_a_gpu_ends_when_the_next_is_formed(rank):
    sockets = []
    for _ in range(2):
        group = dist.new_group(backend="gloo")
        layer = SyncBatchNorm(1, process_group=group, device=own_device())
        normalize(layer, torch.ones(2, 1, device=own_device()))
        sockets.append(syncbn_torch.daemon_socket())
        dist.destroy_process_group(group)
    assert sockets[0] != sockets[1]
    until(lambda: has_ended(sockets[0]))
