"""The migration of pickled models from formats 1 and 2, which named private modules."""

from __future__ import annotations

import sys
from types import ModuleType

from torch import nn

from syncbn_torch import _pickles
from syncbn_torch._groups.scope import ALONE, Scope
from syncbn_torch._links.link import LINK, Link
from syncbn_torch._uneven.skips import Hook

from . import fusing

_FUSION = "_syncbn_fusion"


def upgrade(layer: nn.Module, state: dict[str, object]) -> dict[str, object]:
    """Returns a layer's state as format 3 has it."""
    state, is_ours = dict(state), hasattr(type(layer), "_syncbn_has_options")
    # Format 1 had the link and the options under names that a subclass could have too.
    if "_syncbn_channel_last" not in state and (is_ours or isinstance(state.get("_link"), Link)):
        state[LINK] = state.pop("_link", None)
        state["_syncbn_channel_last"] = state.pop("channel_last", False)
        state["_syncbn_relu"] = state.pop("fuse_relu", False)
    if "_syncbn_relu" in state:
        state["_syncbn_activation"] = "relu" if state.pop("_syncbn_relu") else ""
    if is_ours and not state.get(LINK):
        state[LINK] = Link(ALONE)
    link = state.get(LINK)
    if state.pop(_FUSION, None) and isinstance(link, Link):
        fusing.allow(link, fusing.Choice(fuse=True))
    return state


def _rebuild(kind: type[nn.Module]) -> nn.Module:
    """A converted layer had a generated class. Making a link for its own patches that."""
    _pickles.BUILDERS["link"](ALONE, "", kind, True, False)
    return object.__new__(kind)


def _make_link(scope: Scope, path: str) -> Link:
    link = Link(scope, path)
    # Attaching it corrects this. A class with a __setstate__ of its own may never get that far.
    link.has_own_forward = True
    return link


def provide_old_names() -> None:
    package = sys.modules["syncbn_torch"]
    hooks = {
        "before_forward": "before",
        "after_forward": "after",
        "after_forward_or_error": "always",
    }
    old_modules: dict[str, dict[str, object]] = {
        "data_parallel": {"_replicate": package.data_parallel.replicate_with_callback},
        "_convert": {"_rebuild": _rebuild},
        "_deferral": {"Fusion": object},
        "_layers": {name: getattr(package, name) for name in ("BatchNorm", "SyncBatchNorm")},
        "_link": {"Link": _make_link},
        "_scope": {"Scope": Scope},
        "_session": {"Link": _make_link},
        "_skips": {name: Hook(when) for name, when in hooks.items()},
    }
    for name, members in old_modules.items():
        path = f"syncbn_torch.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(members)
