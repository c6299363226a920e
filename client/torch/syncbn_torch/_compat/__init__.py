"""Every private name of PyTorch's that the package uses. No other folder may use one.

Each part is known on PyTorch 2.4, 2.11 and 2.16, unless its module says otherwise, and has a probe.
If it is missing or fails that probe, a public stand-in takes its place, or else the feature that
needs it is off with one warning, or is refused. Probes start neither CUDA nor a thread, since the
process may go on to fork.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Callable

import torch

from syncbn_torch._errors import SyncBNError, logger

# Whether each part that has been looked for can be used.
PARTS: dict[str, bool] = {}
_warnings: list[str] = []


def find(path: str, probe: Callable[[Any], object]) -> Any:
    """`path` is "module:attribute". Returns None unless the part is there and passes the probe."""
    module, _, attributes = path.partition(":")
    PARTS[path] = False
    with contextlib.suppress(Exception):
        part = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        PARTS[path] = bool(probe(part))
    return part if PARTS[path] else None


class Feature:
    """Something that needs private parts. `otherwise` says what happens without one of them.
    `since` is the first release that is known to have them."""

    def __init__(self, otherwise: str, *, warns: bool = True, since: str = "0") -> None:
        self.works, self._otherwise, self._warns, self._since = True, otherwise, warns, since

    def find(self, path: str, probe: Callable[[Any], object]) -> Any:
        part = find(path, probe)
        if part is None and self.works:
            self.works = False
            self._excuse = (
                f"this release of PyTorch is too old, so {self._otherwise}; "
                f"use {self._since} or later"
                if torch.__version__ < self._since
                else f"this release of PyTorch has changed {path.replace(':', '.')}, so "
                f"{self._otherwise}; upgrade syncbn_torch"
            )
            _warnings.extend([self._excuse] * self._warns)
        return part

    def warn(self) -> None:
        """For one that does not warn by itself, once it is asked for."""
        if not (self.works or self._warns):
            self._warns = True
            logger.warning("syncbn: %s", self._excuse)

    def require(self) -> None:
        if not self.works:
            raise SyncBNError(self._excuse, "VERSION")


def warn_of_what_is_off() -> None:
    """Not at import, since a process that synchronizes nothing has lost nothing."""
    while _warnings:
        logger.warning("syncbn: %s", _warnings.pop(0))
