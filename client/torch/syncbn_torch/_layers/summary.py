"""What is synchronized, for a person to read."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn

from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._groups.report import count_layers, describe_group
from syncbn_torch._groups.session import current_group
from syncbn_torch._links.link import Layer, layers_in, link_of

from . import fusing

# In the order of syncbn_activation.
_ACTIVATIONS = "", "ReLU", "ReLU6", "leaky ReLU", "SiLU", "GELU", "Hardswish"
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_CONVERT = "Call syncbn_torch.convert_sync_batchnorm(model) after the model has these layers."


def _has_running_statistics(module: nn.Module) -> bool:
    names = [name for name, _ in module.named_buffers(recurse=False)]
    return all(any(word in name for name in names) for word in ("mean", "var"))


def _why_not(layer: nn.Module) -> tuple[str, str] | None:
    """Why it is not synchronized, and what to do. None if it is, or has no batch statistics."""
    link = link_of(layer)
    if not isinstance(layer, BatchNormBase):
        if isinstance(layer, _INSTANCE_NORMS) or not _has_running_statistics(layer):
            return None
        advice = (
            "That is right for a frozen layer. Derive any other from nn.BatchNorm2d or its kin."
        )
        return "With running statistics, but not a batch norm of PyTorch's", advice
    if not link and isinstance(layer, nn.SyncBatchNorm):
        return "Left to PyTorch", "" if torch.version.hip else "Call syncbn_torch.install()."
    if not link or link.scope.is_alone:
        return "Not converted", _CONVERT
    if not layer.training:
        return "In eval", ""
    if link.scope.ranks == ():
        return "In a group without this rank", "Give each rank a process_group that it is in."
    advice = "Launch several ranks, and call torch.distributed.init_process_group."
    return None if link.scope.has_others() else ("With no other rank", advice)


def _describe_outcome(model: nn.Module, path: str, layer: Layer) -> str:
    outcome, parts = layer._syncbn.fusion, path.split(".")
    if outcome.activation is None:
        return ""
    if outcome.is_fused:
        what = filter(None, ("an addition" * outcome.adds, _ACTIVATIONS[outcome.activation]))
        return f"fused with {' and '.join(what)}"
    holders = [model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1)]
    return f"not fused, since {fusing.explain(layer, holders)}"


def _describe_fusion(model: nn.Module) -> list[str]:
    outcomes: dict[str, list[str]] = {}
    for path, layer in model.named_modules():
        link = link_of(layer)
        if link and link.fuses and not _why_not(layer):
            outcome = _describe_outcome(model, path, layer)  # type: ignore[arg-type]
            outcomes.setdefault(outcome, []).append(path or "the model")
    unknown = "to be fused where possible, which an eager training step shows"
    return [
        f"{count_layers(len(paths))} {f'{what}: ' + ', '.join(paths) if what else unknown}."
        for what, paths in outcomes.items()
    ]


def _describe_recomputation(model: nn.Module) -> list[str]:
    found = ((path or "the model", link_of(part)) for path, part in model.named_modules())
    links = {path: link for path, link in found if link and link.recomputes}
    has_run = [path for path, link in links.items() if link.fusion.activation is not None]
    paths = [path for path in has_run if links[path].fusion.is_recomputed]
    others = [path for path in has_run if not links[path].fusion.is_recomputed]
    why = "since it is changed, hooked or not saved, or needs its residual"
    return [
        f"The output is {what}: {', '.join(group)}."
        for what, group in (("recomputed", paths), (f"not recomputed, {why}", others))
        if group
    ]


def summary(model: nn.Module) -> str:
    """Says how many of the model's layers are synchronized, over which ranks and through which
    daemon, and what each was fused with in its last training call, or why it was not, and whose
    output is recomputed. It lists the batch-norm layers that are not synchronized, with what to do.
    It involves no other rank."""
    scopes = [layer._syncbn.scope for _, layer in layers_in(model) if not _why_not(layer)]
    by_name = {scope.name: scope for scope in scopes}
    lines = [
        describe_group(layers, by_name[name], current_group(by_name[name]))
        for name, layers in Counter(scope.name for scope in scopes).items()
    ] or ["No layer is synchronized."]
    lines += _describe_fusion(model)
    lines += _describe_recomputation(model)
    others: dict[tuple[str, str], list[str]] = {}
    for path, layer in model.named_modules():
        why = _why_not(layer)
        if why:
            others.setdefault(why, []).append(f"{path or 'the model'} ({type(layer).__name__})")
    for (reason, advice), paths in others.items():
        lines.append(f"{reason}: {', '.join(paths)}. {advice}".rstrip())
    return "\n".join(lines)
