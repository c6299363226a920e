"""What the C extension must do by hand: count references, and let other threads run."""

import gc
import sys
import threading
import tracemalloc

import pytest
import torch
from torch import nn

import syncbn_torch
from oracle import twins
from ranks import barrier, on_ranks, settle, until
from sorts import PassesOperators
from syncbn_torch import SyncBatchNorm
from syncbn_torch._native import extension


def every_way(layer, x):
    layer(x, x).sum().backward()
    layer(x.transpose(2, 3)).backward(x)
    with torch.no_grad():
        layer(x)
    with PassesOperators():
        layer(x).sum().backward()
    layer.requires_grad_(requires_grad=False)
    layer(x.detach())
    layer.requires_grad_()
    layer.momentum = 2
    with pytest.raises(syncbn_torch.SyncBNError, match="the momentum is 2"):
        layer(x)
    layer.momentum = 0.1
    with pytest.raises(syncbn_torch.SyncBNError, match="that long"):
        layer(x[:, 1:])


def assert_nothing_leaks(step, watched, links):
    def measure(rounds):
        for _ in range(rounds):
            step()
        settle()
        for link in links:
            link.pending.clear()
        sys._clear_type_cache()
        gc.collect()
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    gc.freeze()
    tracemalloc.start()
    (counts, memory), (later_counts, later_memory) = measure(10), measure(100)
    assert later_counts == counts
    # The smallest object takes 16 bytes, and a round makes several calls.
    assert later_memory - memory < 100 * 64


@pytest.mark.parametrize("has_dlpack", [True, False])
@on_ranks(2)
def test_no_call_gains_or_loses_a_reference(rank, has_dlpack):
    if not has_dlpack:
        extension.bind(dlpack=None)
    layer, x = SyncBatchNorm(3, fuse_relu=True), torch.randn(2, 3, 2, 2, requires_grad=True)
    link = layer._syncbn
    group = link.connect()
    watched = [x, *layer.parameters(), *layer.buffers(), x.dtype, layer.eps, layer.__dict__]
    watched += [link, link.name, link.name.encoded, link.pending, group, group.lock, group.handle]
    assert_nothing_leaks(lambda: every_way(layer, x), watched, [link])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.hooked, self.act = nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.ReLU()
        self.hooked.register_forward_hook(lambda *_: None)

    def forward(self, x, *rest, fails=False, **named):
        y = self.act(0 + self.norm(x) + x + x)
        y = self.act(self.norm(y)) if self.act and hasattr(self, "norm") else y
        y = self.norm(self.hooked(y))
        if fails:
            y = self.missing
        y += x
        return torch.cat([y.relu(), *rest], dim=named["dim"])


@on_ranks(2)
def test_nor_does_a_call_that_fusion_follows(rank):
    model = syncbn_torch.convert_sync_batchnorm(Block(), fuse=True)
    x = torch.randn(2, 3, 2, 2, requires_grad=True)

    def step():
        model(x, x, dim=0).sum().backward()
        with pytest.raises(AttributeError, match="missing"):
            model(x, fails=True)

    model(x, dim=0)
    assert "fused with an addition and ReLU: norm" in syncbn_torch.summary(model)
    watched = [x, *model.modules(), *map(vars, model.modules()), Block.forward, Block, torch.cat]
    assert_nothing_leaks(step, watched, [model.norm._syncbn, model.hooked._syncbn])


@on_ranks(2)
def test_other_threads_run_while_a_layer_waits(rank):
    layer, _ = twins(nn.BatchNorm1d(3, device="cpu"))
    x = torch.randn(2, 3, device="cpu")
    layer(x)
    call = threading.Thread(target=layer, args=(x,))
    lock = layer._syncbn.group.lock
    if rank == 0:
        call.start()
        until(lambda: not lock.acquire(blocking=False) or lock.release())
    barrier()
    if rank == 1:
        call.start()
    call.join()
    assert layer.num_batches_tracked == 2
