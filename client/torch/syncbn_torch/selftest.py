"""`torchrun ... -m syncbn_torch.selftest` checks syncbn on the GPUs and nodes of its launch.

Rank 0 prints all that a bug report needs. The status is 0 if nothing has failed, 1 if something
has, and 2 for a launch that cannot be tested.
"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import syncbn_torch

from ._groups import daemons, session
from ._native.library import library

# Seconds. A wrong set-up should fail while somebody is still watching.
_TIMEOUT = 120


class _Skipped(Exception):
    pass


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(*_convolution(channels, channels), nn.SiLU())
        self.outer = nn.Sequential(*_convolution(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.outer(self.inner(x)) + x)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)


class _Trial:
    """A small residual network, and a batch that differs from rank to rank, also in its size."""

    def __init__(self, device: torch.device, **options: bool) -> None:
        torch.manual_seed(0)
        layers = *_convolution(3, 16), nn.ReLU(), _Block(16), *_convolution(16, 320, 4), nn.ReLU()
        model = nn.Sequential(*layers, nn.Conv2d(320, 4, 1)).to(device)
        self.model: nn.Module = syncbn_torch.convert_sync_batchnorm(model, **options)
        rank = dist.get_rank()
        torch.manual_seed(rank)
        self.x = (torch.randn(2 + rank % 2, 3, 32, 32) + rank % 4).to(device)

    def step(self) -> Tensor:
        y: Tensor = self.model(self.x)
        y.square().mean().backward()
        return y.detach()


def _gather(value: object, topic: str) -> list[Any]:
    return session.gather(value, list, f"syncbn-selftest-{topic}", "the self-test")  # type: ignore[no-any-return]


def _check(trial: _Trial, device: torch.device) -> tuple[bool, str]:
    trial.model = DistributedDataParallel(trial.model, [device] if device.type == "cuda" else None)
    report = syncbn_torch.check(trial.model, trial.step)
    return report.ok, f"{syncbn_torch.summary(trial.model)}\n\n{report}"


def _under_ddp(device: torch.device) -> tuple[bool, str]:
    return _check(_Trial(device, fuse=False), device)


def _with_fusion(device: torch.device) -> tuple[bool, str]:
    is_right, text = _check(_Trial(device, recompute=True), device)
    return is_right and " not fused" not in text, text


def _agrees(found: Tensor, wanted: Tensor) -> tuple[bool, str]:
    """Convolutions may pick other algorithms, and use TF32."""
    error = float((found - wanted).norm() / wanted.norm())
    return error < 1e-2, f"The results differ by {error:.1e} of their norm."


def _in_a_graph(device: torch.device) -> tuple[bool, str]:
    if not all(_gather(device.type == "cuda", "devices")):
        message = "not every rank has a GPU"
        raise _Skipped(message)
    trial, stream, graph = _Trial(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        trial.step(), trial.step()
    trial.model.zero_grad()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        y = trial.step()
    # Only an exchange in the replay can follow this.
    trial.x.add_(dist.get_rank() % 2 * 3)
    graph.replay()
    first = next(trial.model.parameters())
    found = _results(y, first)
    trial.model.zero_grad()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        return _agrees(found.cpu(), _results(trial.step(), first).cpu())


def _results(y: Tensor, parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return torch.cat([each.flatten() / each.norm() for each in (y, parameter.grad)])


def _find_worker() -> int:
    command = [daemons.CONTROL, "status", "--json", "--socket", str(syncbn_torch.daemon_socket())]
    (group,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["groups"]
    return int(group["worker_pid"])


def _after_a_kill(device: torch.device) -> tuple[bool, str]:
    trial, is_first = _Trial(device), dist.get_rank() == 0
    wanted = trial.step().cpu()
    if not _gather(session.daemon_is_private(), "daemons")[0]:
        message = "the workers belong to a daemon that this job has not started"
        raise _Skipped(message)
    worker, began = _find_worker() if is_first else 0, time.monotonic()
    if is_first:
        os.kill(worker, signal.SIGKILL)
    is_right, text = _agrees(trial.step().cpu(), wanted)
    text = f"The next step ended after {time.monotonic() - began:.2f} s. {text}"
    return is_right and not (is_first and _find_worker() == worker), text


_PARTS: dict[str, Callable[[torch.device], tuple[bool, str]]] = {
    "DistributedDataParallel": _under_ddp,
    "Fusion and recomputation": _with_fusion,
    "A CUDA graph": _in_a_graph,
    "A killed worker": _after_a_kill,
}


def _say(text: str) -> None:
    if int(os.environ["RANK"]) == 0:
        print(text, flush=True)


def _describe_machine(device: torch.device) -> str:
    cpu, cuda = ctypes.c_char_p(), ctypes.c_int()
    library.syncbn_kernels(ctypes.byref(cpu), ctypes.byref(cuda))
    kernels = f"{(cpu.value or b'no').decode()} kernels, " + (
        f"kernels for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}"
        if cuda.value
        else "no CUDA kernels"
    )
    where = "the CPU"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        where = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    # The id of a group is a secret.
    names = (name for name in os.environ if name.startswith(("SYNCBN_", "UCX_", "NCCL_", "GLOO_")))
    variables = [f"{name}={os.environ[name]}" for name in sorted(names) if name != "SYNCBN_GROUP"]
    return (
        f"{where}; syncbn {syncbn_torch.__version__} with {kernels}; PyTorch {torch.__version__} "
        f"for CUDA {torch.version.cuda}; Python {platform.python_version()}; "
        f"{platform.platform()}; {len(os.sched_getaffinity(0))} cores; "
        f"{' '.join(variables) or 'no variables'}"
    )


def _start() -> torch.device:
    """NCCL needs a GPU for each rank."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    local_rank, local_ranks = (
        int(os.environ.get(name, "1")) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= local_ranks else "gloo"
    _say(f"Waiting for {os.environ['WORLD_SIZE']} ranks, with {backend}.")
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=_TIMEOUT))
    machines: dict[str, list[str]] = {}
    for host, machine in _gather([socket.gethostname(), _describe_machine(device)], "machines"):
        machines.setdefault(machine, []).append(host)
    for machine, hosts in machines.items():
        _say(f"{len(hosts)} of them, on {', '.join(dict.fromkeys(hosts))}: {machine}.")
    return device


def _run_part(number: int, name: str, device: torch.device) -> str:
    _say(f"\n[{number}/{len(_PARTS)}] {name}")
    began = time.monotonic()
    try:
        results = _gather(_PARTS[name](device), "results")
    except _Skipped as reason:
        return f"skipped, since {reason}"
    wrong = [rank for rank, (is_right, _) in enumerate(results) if not is_right]
    _say(results[wrong[0] if wrong else 0][1])
    return f"FAILED on rank {wrong[0]}" if wrong else f"passed in {time.monotonic() - began:.1f} s"


def main() -> int:
    parser = argparse.ArgumentParser("torchrun ... -m syncbn_torch.selftest", description=__doc__)
    parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        parser.error(
            "it needs at least two ranks, which may share a GPU; pass --nproc-per-node to torchrun"
        )
    device = _start()
    outcomes = {name: _run_part(number, name, device) for number, name in enumerate(_PARTS, 1)}
    _say("".join(f"\n{name}: {outcome}." for name, outcome in outcomes.items()))
    _gather(None, "end")
    dist.destroy_process_group()
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(int(main()))
