"""Jobs of real processes. Ranks are forked, which spares each the import of PyTorch, so the
process that collects the tests must not compute."""

import datetime
import functools
import gc
import inspect
import json
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch._inductor.compile_fx  # every rank would otherwise import it, or most of it
import torch.distributed as dist

import syncbn_torch

# TEST_GPUS is the number of GPUs, of which each rank gets one, or "shared" for all on the first.
SHARE_A_GPU = os.environ.get("TEST_GPUS") == "shared"
GPUS = 1 if SHARE_A_GPU else int(os.environ.get("TEST_GPUS", "0"))
DEVICE = "cuda" if GPUS else "cpu"
IS_SIMULATED = "simulator" in sys.modules
PROGRAMS = Path(syncbn_torch.__file__).parent / "native" / "bin"
LIFETIME = int(os.environ.get("TEST_LIFETIME", "300"))

forking = multiprocessing.get_context("fork")


def until(look, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(look).strip()}"
        time.sleep(0.01)
    return found


def syncbnctl(*arguments):
    command = [PROGRAMS / "syncbnctl", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def kill_daemon(daemon):
    """Until it is gone, it may still take a connection."""
    os.kill(daemon["pid"], signal.SIGKILL)
    until(lambda: not Path(f"/proc/{daemon['pid']}").exists())


def kill_own_daemon():
    status = syncbnctl("status", "--json", "--socket", syncbn_torch.daemon_socket())
    kill_daemon(json.loads(status.stdout))


def record_warnings():
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("syncbn_torch").addHandler(handler)
    return lines


def has_ended(socket):
    return socket not in Path("/proc/net/unix").read_text()


def device_of(rank):
    if SHARE_A_GPU:
        return torch.device("cuda", 0)
    return torch.device("cuda", rank) if rank < GPUS else torch.device("cpu")


def init(rank, size, store, seconds=3600):
    """NCCL needs a GPU for each rank."""
    backend = "cpu:gloo,cuda:nccl" if size <= GPUS else "gloo"
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timeout)


def barrier():
    """On the host, whatever the GPU is doing."""
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _be_rank(main, rank, size, store, prepare, selects_device, sets_default):
    try:
        torch.set_num_threads(1)
        device = device_of(rank)
        # One process alone may use all GPUs.
        has_one_gpu = device.type == "cuda" and size > 1
        if has_one_gpu:
            os.environ["CUDA_SIM_ONLY_DEVICE"] = str(device.index)
        if prepare:
            prepare(rank)
        if device.type == "cuda" and selects_device:
            torch.cuda.set_device(device)
            torch.set_default_device(device if sets_default else None)
        if store:
            init(rank, size, store)
        torch.manual_seed(0)
        main(rank)
        if has_one_gpu:
            torch.cuda.synchronize(device)
            used = list(filter(torch._C._cuda_hasPrimaryContext, range(GPUS)))
            assert used == [device.index], f"it has contexts on the GPUs {used}"
    except SystemExit:
        raise
    except BaseException:  # noqa: BLE001
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
        sys.exit(1)


def settle():
    """On a GPU, a failure shows only once the host has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def run(
    size,
    main,
    *,
    statuses=None,
    distributed=True,
    prepare=None,
    store=None,
    host_peers=False,
    selects_device=True,
):
    """With `host_peers`, ranks for which there is no GPU are on the host. Tensors are then made
    on the host by default, so that all ranks draw the same random numbers."""
    if 0 < GPUS < size and not SHARE_A_GPU and not host_peers:
        pytest.skip(f"needs {size} GPUs")
    with tempfile.TemporaryDirectory() as folder:
        store = distributed and (store or f"file://{folder}/store")
        settings = size, store, prepare, selects_device, not host_peers
        ranks = [
            forking.Process(target=_be_rank, args=(main, rank, *settings)) for rank in range(size)
        ]
        # A collection in a rank would go through PyTorch's objects, and so copy their pages.
        gc.freeze()
        for rank in ranks:
            rank.start()
        gc.unfreeze()
        wanted = statuses or [0] * size
        deadline = time.monotonic() + LIFETIME
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode not in (None, want) for rank, want in zip(ranks, wanted)):
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.005)
        for rank in ranks:
            rank.kill()
            rank.join()
    assert [rank.exitcode for rank in ranks] == wanted


def on_ranks(size, **settings):
    """Makes a test of a function that each rank runs, with its number as the first argument."""

    def decorate(main):
        @functools.wraps(main)
        def test(**arguments):
            run(size, lambda rank: main(rank, **arguments), **settings)

        rest = list(inspect.signature(main).parameters.values())[1:]
        test.__signature__ = inspect.Signature(rest)
        return test

    return decorate


def alone(main):
    """The same, for one process without torch.distributed."""

    @functools.wraps(main)
    def test(**arguments):
        run(1, lambda _: main(**arguments), distributed=False)

    return test


def failure_of(call, code, *parts):
    """A GPU reports a failure at the next call."""
    with pytest.raises(syncbn_torch.SyncBNError) as caught:
        call()
        if torch.cuda.is_initialized():
            settle()
            call()
    assert caught.value.code == code, caught.value
    for part in parts:
        assert re.search(part, str(caught.value)), caught.value
    return caught.value
