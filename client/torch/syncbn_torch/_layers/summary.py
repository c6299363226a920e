"""What is synchronized, for a person to read."""

from __future__ import annotations

from collections import Counter

from torch import nn

from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._groups.report import count_layers, describe_group
from syncbn_torch._groups.session import current_group
from syncbn_torch._links.link import layers_in, link_of

# In the order of syncbn_activation.
_ACTIVATIONS = "", "ReLU", "ReLU6", "leaky ReLU", "SiLU", "GELU", "Hardswish"
_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_NORMS = (
    BatchNormBase,
    *_INSTANCE_NORMS,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.LocalResponseNorm,
)


def _why_not(layer: nn.Module) -> str | None:
    """None for a synchronized layer."""
    link = link_of(layer)
    if not isinstance(layer, BatchNormBase):
        return "Not batch norm that syncbn can see, or in no need of it"
    if not link and isinstance(layer, nn.SyncBatchNorm):
        return "Left to PyTorch, until syncbn_torch.install()"
    if not link or link.scope.is_alone:
        return "Not converted"
    if not layer.training:
        return "In eval"
    if link.scope.ranks == ():
        return "In a group without this rank"
    return None if link.scope.has_others() else "With no other rank"


def _is_a_norm(layer: nn.Module) -> bool:
    """Frozen and hand-written batch norms have a running mean."""
    return isinstance(layer, _NORMS) or "running_mean" in dict(layer.named_buffers(recurse=False))


def _describe_fusion(model: nn.Module) -> list[str]:
    outcomes: dict[tuple[bool, int] | None, list[str]] = {}
    for path, layer in model.named_modules():
        link = link_of(layer)
        if link and link.fuses and not _why_not(layer):
            outcomes.setdefault(link.fused_with, []).append(path or "the model")
    lines = []
    for outcome, paths in outcomes.items():
        subject = count_layers(len(paths))
        if outcome is None:
            lines.append(
                f"{subject} to be fused where possible, which an eager training step shows."
            )
            continue
        adds, activation = outcome
        parts = filter(None, ("an addition" * adds, _ACTIVATIONS[activation]))
        what = " and ".join(parts)
        lines.append(
            f"{subject} {f'fused with {what}' if what else 'not fused'}: {', '.join(paths)}."
        )
    return lines


def summary(model: nn.Module) -> str:
    """Says how many of the model's layers are synchronized, over which ranks and through which
    daemon, and what each was fused with in its last training call. It lists the norm layers that
    are not synchronized. It involves no other rank."""
    scopes = [layer._syncbn.scope for _, layer in layers_in(model) if not _why_not(layer)]
    by_name = {scope.name: scope for scope in scopes}
    lines = [
        describe_group(layers, by_name[name], current_group(by_name[name]))
        for name, layers in Counter(scope.name for scope in scopes).items()
    ] or ["No layer is synchronized."]
    lines += _describe_fusion(model)
    others: dict[str, list[str]] = {}
    for path, layer in model.named_modules():
        reason = _is_a_norm(layer) and _why_not(layer)
        if reason:
            others.setdefault(reason, []).append(f"{path or 'the model'} ({type(layer).__name__})")
    return "\n".join(
        [*lines, *(f"{reason}: {', '.join(paths)}." for reason, paths in others.items())]
    )
