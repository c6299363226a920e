"""How long a rank or a replica waits for the others."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch.distributed as dist

from ._library import SyncBNError
from ._scope import Scope

_DEFAULT = 1800.0
# As in the library. A lock refuses a much longer one.
_LONGEST = 1e9


def choose_timeout(scope: Scope | None = None) -> float:
    text = os.environ.get("SYNCBN_TIMEOUT")
    if text:
        with contextlib.suppress(ValueError):
            if float(text) > 0:
                return min(float(text), _LONGEST)
        message = f'SYNCBN_TIMEOUT is "{text}"; it must be a number of seconds above 0'
        raise SyncBNError(message)
    if scope is None:
        return _DEFAULT
    process_group: Any = (not scope.by_node and scope.process_group) or dist.group.WORLD
    for device in process_group._device_types:
        options = getattr(process_group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            # Ours must run out first, since its error names the cause.
            return 0.95 * float(options._timeout.total_seconds())  # type: ignore[union-attr]
    return _DEFAULT
