"""Whole trainings on GPUs under DistributedDataParallel, against one process on the CPU."""

import contextlib
import os
import runpy
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import dense_models
import resnet
import syncbn_torch
from gpus import assert_kernels_poll, average_gradients, distribute, needs_a_gpu, own_device
from ranks import GPUS, IS_SIMULATED, barrier, run

pytestmark = needs_a_gpu

EXAMPLE = Path(__file__).parents[2] / "client/torch/examples/segment.py"
segment = types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
STEPS = 10
USES_WORDS = os.environ.get("SYNCBN_CUDA_EXCHANGE") == "words"
DENSE_SIZE = (32, 64) if IS_SIMULATED else (96, 160)
# In float32, one process is itself 1e-4 from float64 by then. Leaving one rank out makes 9e-2.
WITHIN = {torch.float64: 1e-9, torch.float32: 2e-3}


def train_the_example(model, ranks, after_backward=lambda _: None):
    """On what those ranks draw. Its loss is the mean of theirs, as under DDP."""
    like = next(model.parameters())
    device = like.device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    randoms = {rank: torch.Generator().manual_seed(1 + rank) for rank in ranks}
    for _ in range(STEPS):
        pictures, labels = zip(*(segment.draw(1 + rank % 3, randoms[rank]) for rank in ranks))
        scores = model(torch.cat(pictures).to(like)).split([len(part) for part in labels])
        losses = [functional.cross_entropy(s, own.to(device)) for s, own in zip(scores, labels)]
        optimizer.zero_grad()
        (sum(losses) / len(losses)).backward()
        after_backward(model)
        optimizer.step()


def example_in_one_process(size, folder, dtype):
    def main(_):
        model = segment.build().to(dtype)
        train_the_example(model, range(size))
        torch.save(model.state_dict(), folder / "one process")

    run(1, main, distributed=False, host_peers=True)
    return folder / "one process"


def expect_one_process(build, train, file, within, size=3, fuse=None):
    def main(rank):
        model = syncbn_torch.convert_sync_batchnorm(build().to(own_device()), fuse=fuse)
        train(distribute(model), rank)
        found = resnet.distance(model.state_dict(), file)
        print(f"rank {rank} is {found:.1e} from one process")
        assert found <= within
        assert_kernels_poll()
        barrier()

    run(size, main, host_peers=True)


def test_resnet18_on_real_images(tmp_path):
    def train(model, rank):
        resnet.train(model, rank, average_gradients)

    expect_one_process(resnet.build, train, resnet.train_one_process(tmp_path), resnet.WITHIN)


def test_the_segmentation_network(tmp_path):
    def train(model, rank):
        train_the_example(model, [rank], average_gradients)

    wanted = example_in_one_process(3, tmp_path, torch.float64)
    expect_one_process(lambda: segment.build().double(), train, wanted, WITHIN[torch.float64])


def train_a_dense_model(model, ranks, after_backward=lambda _: None):
    """Each rank has two images. The rate is small, since such a deep network magnifies rounding."""
    like = next(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for step in range(2):
        randoms = [torch.Generator().manual_seed(10 * step + rank) for rank in ranks]
        x = torch.cat([torch.randn(2, 3, *DENSE_SIZE, generator=each) for each in randoms])
        optimizer.zero_grad()
        dense_models.loss_of(model(x.to(like, memory_format=torch.channels_last))).backward()
        after_backward(model)
        optimizer.step()


@pytest.mark.skipif(not USES_WORDS, reason="the exchange in words runs it")
@pytest.mark.parametrize("build", [dense_models.resnet50_fpn, dense_models.deeplabv3])
def test_detection_and_segmentation_networks(tmp_path, build):
    pytest.importorskip("torchvision")

    def build_in_float64():
        return build().double().to(memory_format=torch.channels_last)

    def alone(_):
        model = build_in_float64()
        train_a_dense_model(model, range(2))
        torch.save(model.state_dict(), tmp_path / "state")

    def train(model, rank):
        train_a_dense_model(model, [rank], average_gradients)

    run(1, alone, distributed=False, host_peers=True)
    expect_one_process(build_in_float64, train, tmp_path / "state", 1e-8, size=2, fuse=True)


@pytest.mark.skipif(GPUS < 2, reason="needs 2 GPUs")
def test_the_segmentation_example_under_torchrun(tmp_path, start_daemon):
    size, socket, polled = min(GPUS, 3), start_daemon(), False
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
    command = [*launcher, EXAMPLE, f"--steps={STEPS}", "--save", tmp_path / "state"]
    with subprocess.Popen(command, env={**os.environ, "SYNCBN_SOCKET": socket}) as job:
        while job.poll() is None and not polled:
            time.sleep(0.01)
            with contextlib.suppress(AssertionError, LookupError):
                assert_kernels_poll(socket)
                polled = True
    assert (job.returncode, polled) == (0, True)
    wanted = example_in_one_process(size, tmp_path, torch.float32)

    def compare(_):
        state = torch.load(tmp_path / "state", map_location="cpu", weights_only=True)
        assert resnet.distance(state, wanted) <= WITHIN[torch.float32]

    run(1, compare, distributed=False, host_peers=True)
