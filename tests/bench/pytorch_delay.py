"""What a network's delay adds to a compiled step on two nodes, with and without the overlap."""

import contextlib
import copy
import os
import secrets
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from timing import compare, emit, trainer  # isort: skip

import pytest
import torch
from torch import nn

import delay_line
import ranks
import syncbn_torch
from models import convolutions
from nodes import two_nodes
from pytorch_steps import outcome, own_batch
from syncbn_torch._compat import inductor
from syncbn_torch._native.extension import bind
from syncbn_torch._ops.backward_graph import overlap_weight_gradients

# A weight gradient takes over a millisecond on one core.
SHAPE, LAYERS, DELAYS = (4, 64, 32, 32), 8, (0.0005, 0.001)
STEPS_IN_A_ROUND = 7


def compile_step(rank, plain, overlaps):
    if not overlaps:
        inductor.after_autograd.remove(overlap_weight_gradients)
    # With these, each side gets a graph of its own.
    torch.compiler.config.cache_key_tag = secrets.token_hex(8)
    model = syncbn_torch.convert_sync_batchnorm(copy.deepcopy(plain))
    compiled = torch.compile(model, dynamic=False, options={"comment_origin": overlaps})
    step = trainer(compiled, own_batch(rank, SHAPE), lr=0)
    return step, outcome(model, step)


def count_overlaps(step):
    plain, calls = torch.ops.aten.convolution_backward.default, []
    bind(convolution_backward=lambda *arguments: calls.append(None) or plain(*arguments))
    step()
    bind(convolution_backward=plain)
    return len(calls)


def compile_both(rank):
    plain = convolutions(*[64] * (LAYERS + 1), activation=nn.ReLU).append(
        nn.Conv2d(64, 64, 3, 1, 1)
    )
    steps, outcomes = zip(*(compile_step(rank, plain, overlaps) for overlaps in (True, False)))
    assert all(map(torch.equal, *outcomes)), "the overlap has changed a bit"
    assert list(map(count_overlaps, steps)) == [LAYERS, 0]
    return steps


def differences(prompt, late):
    return [[median(after) - median(before)] for before, after in zip(prompt, late)]


def time_delays(seconds, options, rank):
    @contextlib.contextmanager
    def delayed_by(delay):
        torch.distributed.barrier()
        seconds.value = delay
        yield

    steps = compile_both(rank)
    work, beside = "What a network's delay adds to a compiled step", "the same without the overlap"
    for delay in DELAYS:
        contexts = [partial(delayed_by, each) for each in (0, 0, delay, delay)]
        times = compare(steps * 2, options.rounds, STEPS_IN_A_ROUND, contexts=contexts)
        added = map(differences, times[:2], times[2:])
        emit(work, f"{delay * 1e3:g} ms each way, {LAYERS} layers", beside, 0.6, *added)
    emit("A compiled step on two nodes", "no delay", beside, 0, *times[:2])


def delay(options):
    def enter(nodes, rank):
        nodes.enter(rank)
        os.environ["GLOO_SOCKET_IFNAME"] = delay_line.NAME

    with tempfile.TemporaryDirectory() as folder:
        try:
            with two_nodes(Path(folder)) as nodes, delay_line.between(nodes) as seconds:
                ranks.run(2, partial(time_delays, seconds, options), prepare=partial(enter, nodes))
        except pytest.skip.Exception as reason:
            print(f"The delay is not measured, since {reason}.", file=sys.stderr)
