"""The course of a check, and how the ranks' findings become one report."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Callable

import torch.distributed as dist
from torch import Tensor, nn

from syncbn_torch._compat import compiler
from syncbn_torch._errors import BadInput, SyncBNError
from syncbn_torch._links.link import Link, layers_in
from syncbn_torch._ops import synchronized
from syncbn_torch._ops.call import Call
from syncbn_torch._uneven import blocks

from . import cost
from .comparison import Findings, run_and_compare
from .report import Cost, Error, LayerReport, Report
from .steps import Steps


def _find_links(model: nn.Module, step: object) -> dict[Link, str]:
    if not (isinstance(model, nn.Module) and callable(step)):
        message = "check takes a model, and a function that runs one forward and backward pass"
        raise TypeError(message)
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        message = "check() needs several ranks; launch them, and call init_process_group first"
        raise SyncBNError(message, "STATE")
    if blocks.is_local():
        message = "check() is inside local(), where no layer is synchronized"
        raise SyncBNError(message, "STATE")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        message = "the model has lazy tensors, which a check could not put back; run it once first"
        raise BadInput(message)
    links = {layer._syncbn: path or "the model" for path, layer in layers_in(model)}
    return {
        link: path
        for link, path in links.items()
        if link.scope.has_others() and link.scope.ranks != ()
    }


def _try_a_step(steps: Steps) -> bool:
    """Returns whether PyTorch's SyncBatchNorm could run it on every rank."""
    calls: list[bool] = []

    def note(call: Call) -> Tensor:
        calls.append(call.x.is_cuda and call.mask is None and call.link.run_skipping is None)
        return synchronized.run_unobserved(call)

    with steps.observed_by(note), compiler.eagerly():
        steps.run()
    steps.meet("the end of a step")
    if not steps.any(bool(calls)):
        message = (
            "the step has run no synchronized layer of the model; convert or install its layers, "
            "call train(), and do not replay a CUDA graph. summary(model) says what each layer does"
        )
        raise BadInput(message)
    return not steps.any(not all(calls))


def _compare(steps: Steps, paths: dict[Link, str]) -> list[dict[str, Any]]:
    """Of each layer, in the order of their first calls."""
    found: dict[Link, Findings] = {}

    def compare(call: Call) -> Tensor:
        group = steps.groups[call.link.scope.name]
        return run_and_compare(found.setdefault(call.link, Findings()), group, call)

    with steps.observed_by(compare), compiler.eagerly():
        steps.run()
    if not steps.any(any(len(each.errors) > 1 for each in found.values())):
        message = "the step has run no backward pass through a layer; call backward() in it"
        raise BadInput(message)
    return [
        {"name": paths[link], "group": steps.ranks[link.scope.name], **asdict(findings)}
        for link, findings in found.items()
    ]


def _merge_layers(by_rank: list[list[dict[str, Any]]]) -> list[LayerReport]:
    layers: dict[str, LayerReport] = {}
    for rank, entries in enumerate(by_rank):
        for entry in entries:
            layer = layers.setdefault(entry["name"], LayerReport(entry["name"], [], -1, rank))
            if entry["distance"] > layer.distance:
                layer.distance, layer.farthest_rank = entry["distance"], rank
            errors = [Error(what, rank, *pair) for what, pair in entry["errors"].items()]
            in_order = sorted(
                [*layer.errors, *errors], key=lambda each: each.error / each.tolerance
            )
            layer.errors = [*{each.result: each for each in in_order}.values()]
    return sorted(layers.values(), key=lambda layer: -layer.distance)


def _find_identical(by_rank: list[list[dict[str, Any]]]) -> list[list[int]]:
    """Later layers would differ after dropout, even on the same data."""
    alike: dict[str, list[int]] = {}
    for rank, entries in enumerate(by_rank):
        if entries and entries[0]["fingerprint"]:
            key = str([entries[0][field] for field in ("name", "group", "fingerprint")])
            alike.setdefault(key, []).append(rank)
    return [ranks for ranks in alike.values() if len(ranks) > 1]


def _make_report(offers: list[dict[str, Any]]) -> dict[str, Any]:
    by_rank = [offer["layers"] for offer in offers]
    costs = {
        side: Cost(*map(max, zip(*(offer["costs"][side] for offer in offers))))
        for side in offers[0]["costs"]
    }
    first = next(entries[0]["name"] for entries in by_rank if entries)
    waits = [offer["waited"] for offer in offers]
    return asdict(Report(_merge_layers(by_rank), costs, waits, first, _find_identical(by_rank)))


def _read_report(fields: dict[str, Any]) -> Report:
    layers = [
        LayerReport(**{**each, "errors": [Error(**error) for error in each["errors"]]})
        for each in fields["layers"]
    ]
    costs = {side: Cost(**each) for side, each in fields["costs"].items()}
    return Report(**{**fields, "layers": layers, "costs": costs})


def check(model: nn.Module, step: Callable[[], object]) -> Report:
    """Tells whether the model's synchronized layers are right, what they cost, how much they change
    and whether the ranks have different data. All ranks call it, and get the same report.

    `step()` runs one forward and backward pass, and is called 20 to 35 times, or more if it is
    short. The model's parameters, gradients and buffers, and the random generators, are put back
    before each call and at the end.
    """
    paths = _find_links(model, step)
    steps = Steps(model, step, [*paths])
    with steps.together():
        has_a_peer = _try_a_step(steps)
        layers = _compare(steps, paths)
        costs = cost.measure(steps, has_a_peer=has_a_peer)
        offer = {"layers": layers, "costs": costs, "waited": cost.measure_waiting(steps)}
        return _read_report(steps.gather(offer, _make_report))
