"""Pickles name no private class or function, so those are free to move. Each private object is
stored as a call of `unpickle`, with the name under which its builder is listed here."""

from __future__ import annotations

from typing import Callable

from ._errors import SyncBNError

FORMAT = 3
BUILDERS: dict[str, Callable[..., object]] = {}


def unpickle(version: int, name: str, *fields: object) -> object:
    """Pickled models call this while they load. It belongs on an allow list for `weights_only`."""
    if version > FORMAT:
        message = (
            f"the model was saved in format {version}, and this release reads formats up to "
            f"{FORMAT}; upgrade syncbn_torch"
        )
        raise SyncBNError(message, "VERSION")
    return BUILDERS[name](*fields)


unpickle.__module__ = "syncbn_torch"


def reduce_to(name: str, *fields: object) -> tuple[object, ...]:
    """For `__reduce__`."""
    return unpickle, (FORMAT, name, *fields)
