"""Jobs of real processes. Ranks are forked, which spares each the import of PyTorch, so the
process that collects the tests must not compute."""

import datetime
import functools
import inspect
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
import torch._dynamo  # DistributedDataParallel would import it in every rank
import torch.distributed as dist

import syncbn_torch

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
PROGRAMS = Path(syncbn_torch.__file__).parent / "native" / "bin"
LIFETIME = 300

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


def has_ended(socket):
    return socket not in Path("/proc/net/unix").read_text()


def init(rank, size, store, seconds=3600):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timeout)


def _be_rank(main, rank, size, store, prepare):
    try:
        torch.set_num_threads(1)
        if prepare:
            prepare(rank)
        if store:
            init(rank, size, store)
        if DEVICE != "cpu":
            torch.set_default_device(DEVICE)
        torch.manual_seed(0)
        main(rank)
        settle()
    except SystemExit:
        raise
    except BaseException:  # noqa: BLE001
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
        sys.exit(1)


def settle():
    """On a GPU, a failure shows only once the host has caught up."""
    if DEVICE != "cpu":
        torch.cuda.synchronize()


def run(size, main, *, statuses=None, distributed=True, prepare=None, store=None):
    with tempfile.TemporaryDirectory() as folder:
        store = distributed and (store or f"file://{folder}/store")
        ranks = [
            forking.Process(target=_be_rank, args=(main, rank, size, store, prepare))
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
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
        if DEVICE != "cpu":
            settle()
            call()
    assert caught.value.code == code, caught.value
    for part in parts:
        assert re.search(part, str(caught.value)), caught.value
    return caught.value
