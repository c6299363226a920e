"""The layers' names in a group.

Ranks must agree on each name, so that a skipped or swapped layer is noticed. It is the layer's
path. Two models, or a model and its copy, have the same paths, and ranks may build different extra
modules. So a layer also gets its place among those of its path that have been used, both in the
order of their first use and in the order in which they were made.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref

from syncbn_torch._groups.session import Session
from syncbn_torch._native.library import LAYER_NAME_SIZE

UNNAMED = "SyncBatchNorm"


class Name:
    """As the library takes it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.encoded = text.replace("\0", "\\x00").encode(errors="backslashreplace")
        if len(self.encoded) >= LAYER_NAME_SIZE:
            start = hashlib.sha256(self.encoded).hexdigest()[:16].encode() + b"..."
            self.encoded = start + self.encoded[len(start) + 1 - LAYER_NAME_SIZE :]


class _Names:
    def __init__(self) -> None:
        self.by_key: dict[int, Name] = {}
        self.users_of_paths: dict[str, list[int]] = {}
        self.proposals = itertools.count()


_names: weakref.WeakKeyDictionary[Session, _Names] = weakref.WeakKeyDictionary()


def _ends_with(path: str, end: str) -> bool:
    return not end or f".{path}".endswith(f".{end}")


def _agree_on_path(session: Session, number: int, own: list[str]) -> str:
    """One rank may hold a model inside a further module, which adds to the front of its paths. So
    a rank takes the first rank's path, if that differs from one of its own only in this way."""
    first = session.first_proposal(f"path/{number}", own)
    pairs = itertools.product(own, first)
    return first[0] if any(_ends_with(a, b) or _ends_with(b, a) for a, b in pairs) else own[0]


def name_layer(session: Session, key: int, paths: list[str], *, is_given: bool) -> Name:
    """A layer keeps its name for the session. `is_given` says that all ranks have this one path."""
    names = _names.setdefault(session, _Names())
    if key not in names.by_key:
        path = paths[0] if is_given else _agree_on_path(session, next(names.proposals), paths)
        text = path or UNNAMED
        earlier = names.users_of_paths.setdefault(text, [])
        younger = [other for other in earlier if other > key]
        if earlier:
            text += f"#{len(earlier) + 1}"
        if younger:
            text += f" (made before #{earlier.index(min(younger)) + 1})"
        earlier.append(key)
        names.by_key[key] = Name(text)
    return names.by_key[key]
