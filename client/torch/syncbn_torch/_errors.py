"""The package's exceptions, and its logger."""

from __future__ import annotations

import logging

logger = logging.getLogger("syncbn_torch")


class SyncBNError(RuntimeError):
    """A failure to synchronize. `code` is its kind, such as "TIMEOUT" or "PEER"."""

    __module__ = "syncbn_torch"

    def __init__(self, message: str, code: str = "ARGUMENT") -> None:
        super().__init__(message)
        self.code = code


class BadInput(SyncBNError, ValueError):
    """What plain batch norm raises a ValueError for, too."""


class Unfit(BadInput):
    """The library cannot take a tensor as it is. The dispatcher may have a way."""
