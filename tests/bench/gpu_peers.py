"""A job of one real GPU and seven imitated ones, with a group for each kind of exchange. The real
one is the last rank, so unless it posts last, the worker answers it last."""

import contextlib
import ctypes
import os
from pathlib import Path

import timing  # isort: skip

import torch
import torch.distributed as dist

import ranks
import syncbn_torch
from syncbn_torch._native import extension

REAL = 7
EXCHANGES = "fenced", "words"
# How many microseconds after the real GPU the others post.
EARLY, TOGETHER, SKEWED = -1, 0, 20

library = ctypes.CDLL(Path(syncbn_torch.__file__).parent / "native/tests/libpeer.so")
library.peer_create.restype = ctypes.c_void_p
process_groups, groups = {}, {}


def share(order):
    box = [order]
    dist.broadcast_object_list(box, REAL)
    return box[0]


def join(exchange):
    """A group reads the variable at its first CUDA call."""
    os.environ["SYNCBN_CUDA_EXCHANGE"] = exchange
    process_groups[exchange] = dist.new_group(backend="gloo")
    layer = syncbn_torch.SyncBatchNorm(1, process_group=process_groups[exchange])
    group = groups[exchange] = layer._syncbn.connect()
    segment = share(f"/proc/{os.getpid()}/fd/{library.peer_find_segment(group.handle)}")
    if dist.get_rank() == REAL:
        torch.zeros(1, device="cuda")
        group.call(library.syncbn_prepare_cuda)
        return None
    return ctypes.c_void_p(library.peer_create(group.handle, segment.encode(), exchange == "words"))


def be_a_peer(peers):
    while order := share(None):
        exchange, lag = order
        if lag is None:
            library.peer_record(peers[exchange])
        else:
            library.peer_repeat(peers[exchange], lag)
        extension.sit_out(groups[exchange], ())


@contextlib.contextmanager
def posting(exchange, lag=EARLY):
    """The peers post for what they last recorded, any whole number of times."""
    share((exchange, lag))
    yield
    ranks.settle()
    extension.sit_out(groups[exchange], ())


def recording(exchange):
    """The peers count as empty, and remember the layers."""
    return posting(exchange, None)


def synchronized(model, exchange, **settings):
    return syncbn_torch.convert_sync_batchnorm(model, process_groups[exchange], **settings)


def run(measure):
    """Calls measure(a group of NCCL's with only the real rank)."""

    def main(rank):
        # NCCL would otherwise take the GPU with this rank's number.
        os.environ["LOCAL_RANK"] = "0"
        nccl = dist.new_group([REAL], backend="nccl")
        peers = {exchange: join(exchange) for exchange in EXCHANGES}
        if rank != REAL:
            return be_a_peer(peers)
        measure(nccl)
        return share(None)

    timing.PRINTING_RANK = REAL
    ranks.device_of = lambda rank: torch.device("cuda:0" if rank == REAL else "cpu")
    ranks.run(1 + REAL, main, host_peers=True)
