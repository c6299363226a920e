"""A step's time and memory with each kind of batch norm, and how long each rank waits."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import time
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from syncbn_torch._compat import compiler
from syncbn_torch._layers import fusing, linking
from syncbn_torch._links.link import Link
from syncbn_torch._ops import synchronized
from syncbn_torch._ops.call import Call, finish
from syncbn_torch._uneven.blocks import local

from .steps import Steps

OURS, KEEPING, LOCAL, PYTORCH = (
    "syncbn",
    "syncbn without recompute",
    "local statistics",
    "PyTorch's SyncBatchNorm",
)
# Short steps get more rounds.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_A_SIDE = 5, 25, 0.5


def peak_bytes(step: Callable[[], object], gpus: set[torch.device]) -> int:
    """Of the tensors that it allocates."""
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    if gpus:
        before = sum(map(torch.cuda.memory_allocated, gpus))
        step()
        return sum(map(torch.cuda.max_memory_allocated, gpus)) - before
    # The profiler would print a line at its start and at its end.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    results: Any = profile.kineto_results
    events = sorted(
        (each for each in results.events() if each.name() == "[memory]"),
        key=lambda each: each.start_ns(),
    )
    return max(itertools.accumulate(each.nbytes() for each in events), default=0)


@contextlib.contextmanager
def _without(steps: Steps, choice: fusing.Choice) -> Iterator[None]:
    before = [(link, link.fuses, link.recomputes, link.fusion) for link in steps.links]
    try:
        for link in steps.links:
            fusing.allow(link, choice)
        fusing.prepare(steps.model)
        yield
    finally:
        for link, *settings in before:
            link.fuses, link.recomputes, link.fusion = settings  # type: ignore[assignment]
        fusing.prepare(steps.model)


def _make_peer(steps: Steps) -> Callable[[Call], Tensor]:
    forward, layer = linking.pytorchs_sync_forward(), nn.Module()
    layer._check_input_dim = layer._check_non_zero_input_channels = lambda _: None  # type: ignore[assignment]  # noqa: SLF001

    @compiler.disable
    def run(call: Call) -> Tensor:
        vars(layer).update(
            zip(("running_mean", "running_var", "num_batches_tracked"), call.running),
            weight=call.weight,
            bias=call.bias,
            eps=call.eps,
            momentum=call.momentum,
            track_running_stats=call.running.batches is not None,
            process_group=steps.groups[call.link.scope.name],
        )
        return finish(call, forward(layer, call.x))

    return run


def _list_sides(
    steps: Steps, *, has_a_peer: bool
) -> dict[str, Callable[[], ContextManager[object]]]:
    @contextlib.contextmanager
    def unfused(context: ContextManager[object]) -> Iterator[None]:
        with _without(steps, fusing.OFF), context:
            yield

    sides: dict[str, Callable[[], ContextManager[object]]] = {OURS: contextlib.nullcontext}
    if steps.any(any(link.recomputes for link in steps.links)):
        sides[KEEPING] = lambda: _without(steps, fusing.Choice(recompute=False))
    sides[LOCAL] = lambda: unfused(local())
    if has_a_peer:
        peer = _make_peer(steps)
        sides[PYTORCH] = lambda: unfused(steps.observed_by(peer))
    return sides


def measure(steps: Steps, *, has_a_peer: bool) -> dict[str, tuple[float, int]]:
    """This rank's seconds and bytes on each side. The sides take turns."""
    sides = _list_sides(steps, has_a_peer=has_a_peer)
    peaks: dict[str, int] = {}
    times: dict[str, list[float]] = {side: [] for side in sides}
    for side, context in sides.items():
        with context():
            steps.run()
            steps.prepare()
            peaks[side] = peak_bytes(steps.step, steps.gpus)
    rounds = int(_SECONDS_A_SIDE / steps.gather(steps.run(), max))
    rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)
    for _, (side, context) in itertools.product(range(rounds), sides.items()):
        with context():
            times[side].append(steps.run())
    return {side: (statistics.median(times[side]), peaks[side]) for side in sides}


def measure_waiting(steps: Steps) -> float:
    """The seconds for which this rank waits for others in the forward pass."""
    waits: list[float] = []

    def wait(links: list[Link]) -> None:
        steps.settle()
        began = time.perf_counter()
        steps.meet("a layer", links)
        waits[-1] += time.perf_counter() - began

    def before_the_first_module(*_: object) -> None:
        # DistributedDataParallel's broadcast would hide a slow data loader.
        hook.remove()
        wait(steps.one_link_a_group)

    def before_a_layer(call: Call) -> Tensor:
        wait([call.link])
        return synchronized.run_unobserved(call)

    for _ in range(3):
        waits.append(0)
        hook = register_module_forward_pre_hook(before_the_first_module)
        with hook, steps.observed_by(before_a_layer), compiler.eagerly():
            steps.run()
    return statistics.median(waits)
