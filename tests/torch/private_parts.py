"""Usage: private_parts.py [PART]...

For each private part of PyTorch, rank 0 imports the package while that part is missing, and rank 1
while it is changed. They then use every feature, and each prints a line of JSON. The part comes
back after the import, since PyTorch needs it too. With no argument it lists the parts."""

import contextlib
import copy
import datetime
import functools
import gc
import importlib
import json
import logging
import os
import sys
import tempfile
import traceback

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Changed:
    """It takes any arguments, and answers with nonsense."""

    def __call__(self, *args, **kwargs):
        return "something else"


class Missing:
    def __get__(self, *args):
        raise AttributeError


@contextlib.contextmanager
def broken(path, how):
    module, _, attributes = path.partition(":")
    *outer, name = attributes.replace(".__base__", "").split(".")
    owner = functools.reduce(getattr, outer, importlib.import_module(module))
    holders = [each for each in getattr(owner, "__mro__", [owner]) if name in vars(each)]
    if holders == [torch.Tensor.__base__]:
        # That class is immutable.
        setattr(owner, name, Missing() if how == "missing" else Changed())
        yield
        delattr(owner, name)
        return
    parts = [vars(each)[name] for each in holders]
    for each in holders:
        delattr(each, name) if how == "missing" else setattr(each, name, Changed())
    yield
    for each, part in zip(holders, parts):
        setattr(each, name, part)


def import_all():
    import syncbn_torch._compat.calls
    import syncbn_torch._compat.saved

    syncbn_torch._compat.compiler._find_compiled_code()
    with contextlib.suppress(syncbn_torch.SyncBNError):
        syncbn_torch._compat.inductor.repair()
    syncbn_torch._compat.inductor.extend()
    return syncbn_torch._compat.PARTS


class PassesOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def use_every_feature(rank, *, compiles):
    import syncbn_torch
    from oracle import assert_near, batches, compare_step, small_network
    from ranks import failure_of

    def compare(wrap=lambda model: model, last=nn.ReLU, **options):
        plain = small_network(track_running_stats=False).append(last()).double()
        model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain), **options)
        compare_step(model, plain, batches([2, 3], 3, 2, 2), call=wrap(model))

    def inside(make_context, call):
        def run(x):
            with make_context():
                return call(x)

        return run

    def masks():
        layer, x = syncbn_torch.SyncBatchNorm(3), torch.randn(2, 3, 4, requires_grad=True)
        block = functools.partial(syncbn_torch.masked, torch.arange(4)[None] < 2 + rank)
        calls = [functools.partial(checkpoint, layer, use_reentrant=on) for on in (False, True)]
        grads = []
        for call in (layer, *calls):
            inside(block, call)(x).sin().sum().backward()
            grads, x.grad = [*grads, x.grad], None
        assert_near(torch.stack(grads), grads[0].expand(3, -1, -1, -1), 1e-6)

    def joins():
        layer = syncbn_torch.SyncBatchNorm(1, momentum=1)
        with Join([syncbn_torch.joinable(layer)]):
            for _ in range(rank):
                layer(torch.ones(2, 1))
        assert layer.running_mean == 1

    def replicates():
        parallel = syncbn_torch.convert_model(nn.DataParallel(nn.BatchNorm1d(1)))
        replicas = [parallel.module._replicate_for_data_parallel()]
        replicas[0].weight = replicas[0].bias = None
        syncbn_torch.data_parallel.execute_replication_callbacks(replicas)
        failure_of(lambda: replicas[0](torch.ones(2, 1)), "STATE", "both replicas and processes")

    features = {
        "eager": compare,
        "fusion": lambda: compare(fuse=True),
        "recomputation": lambda: compare(recompute=True),
        "skips": lambda: compare(allow_skips=True),
        "own forward": lambda: compare(last=lambda: OwnForward(4)),
        "dispatch mode": lambda: compare(lambda model: inside(PassesOperators, model)),
        "masks": masks,
        "join": joins,
        "replicas": replicates,
    }
    if compiles:
        features["compile"] = lambda: compare(functools.partial(torch.compile, backend="aot_eager"))
    refusals = {}
    for name, use in features.items():
        try:
            use()
        except Exception as error:
            # The compiler wraps it.
            if "upgrade syncbn_torch" not in str(error):
                raise
            refusals[name] = str(error)
    return refusals


def be_rank(rank, store, path):
    how = ("missing", "changed")[rank]
    with broken(path, how):
        parts = dict(import_all())
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("syncbn_torch").addHandler(handler)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    compiles = any(
        word in path for word in ("compile", "effects", "_foreach", "DispatchModeKey", "inductor")
    )
    refusals = use_every_feature(rank, compiles=compiles)
    os.write(1, f"{json.dumps([path, how, parts.get(path), warnings, refusals])}\n".encode())


def run_job(path):
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(2):
            children.append(os.fork())
            if children[-1] == 0:
                try:
                    be_rank(rank, f"file://{folder}/store", path)
                except BaseException:  # noqa: BLE001
                    print(f"Without {path}: {traceback.format_exc()}", file=sys.stderr, flush=True)
                os._exit(0)
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if not sys.argv[1:]:
        print(json.dumps(import_all()))
    gc.freeze()
    for part in sys.argv[1:]:
        run_job(part)
