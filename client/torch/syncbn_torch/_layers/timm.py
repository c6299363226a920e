"""timm's BatchNormAct2d, which most of its models use. Its forward is a copy of PyTorch's, followed
by two modules. So it can run as an inherited one does, which takes the host half the time."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from syncbn_torch._compat.functions import home_of
from syncbn_torch._links.link import Layer

HOME = "timm.layers.norm_act"
# In the order of their first use. With any others it is a forward like any subclass's.
_NAMES = (
    "_assert ndim momentum training track_running_stats num_batches_tracked add_ float "
    "running_mean running_var F batch_norm weight bias eps drop act"
)


def is_its_forward(function: Any) -> bool:
    return home_of(function) == HOME and " ".join(function.__code__.co_names) == _NAMES


def is_a_usual_call(layer: Layer, /, *args: Any, **kwargs: object) -> bool:
    link, x = layer._syncbn, args[0] if len(args) == 1 and not kwargs else None
    is_watched = link is not None and link.has_own_forward
    return is_watched and layer.training and type(x) is Tensor and x.ndim == 4
