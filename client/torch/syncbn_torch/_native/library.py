"""libsyncbn-client through ctypes, which serves every Python and releases the GIL in each call."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from _syncbn_environment import LIBRARY
from syncbn_torch._errors import BadInput, SyncBNError

NATIVE = LIBRARY.parents[1]

ID_SIZE = 256
LAYER_NAME_SIZE = 256
MAX_CHANNELS = 65536

# In the order of syncbn_status.
CODES = (
    "OK ARGUMENT LIMIT STATE SYSTEM DAEMON VERSION REFUSED MISMATCH TOO_FEW TIMEOUT PEER ABORTED "
    "PROTOCOL CUDA NETWORK"
).split()

_SKIPS = (
    "If ranks may skip layers, as with LayerDrop or a head with no positives, convert the module "
    "that calls them with allow_skips=True"
)
_ALONE = (
    "A rank that runs the model alone must call eval() first, or do so inside "
    "`with syncbn_torch.local():`"
)
_SAME_LAYERS = (
    f"Every rank must run the same layers, forward and backward, in the same order. {_SKIPS}, and "
    f"give any checkpoint in it context_fn=checkpoint_contexts. {_ALONE}"
)


Interrupted = ctypes.CFUNCTYPE(c_bool)
Locator = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


class Options(ctypes.Structure):
    _fields_ = (
        ("socket", c_char_p),
        ("timeout", c_double),
        ("interrupted", Interrupted),
        ("context", c_void_p),
        ("reserved", c_uint64 * 6),
    )


# The header's structs.
SUMS = struct.Struct("@NQPP")
TOTALS = struct.Struct("@QPP")


def _load() -> Any:
    loaded = ctypes.CDLL(str(LIBRARY))
    signatures: dict[str, tuple[Any, ...]] = {
        "last_error": (c_char_p,),
        "node_count": (c_int, c_void_p),
        "new_id_at": (c_int, c_char_p, c_char_p),
        "join": (c_int, POINTER(c_void_p), c_char_p, c_int, c_int, POINTER(Options)),
        "set_locator": (None, c_void_p, c_void_p, c_void_p),
        "check": (c_int, c_void_p),
        "peek": (c_int, c_void_p),
        "peek_results": (c_int, c_void_p),
        "reject": (c_int, c_void_p, c_char_p),
        "abort": (None, c_void_p, c_char_p),
        "leave": (None, c_void_p),
        "leave_at_exit": (c_int, c_void_p, c_int),
        "sum": (c_int, c_void_p, c_char_p, c_char_p, c_void_p),
        "backward_is_wanted": (c_int, c_void_p, POINTER(c_bool)),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, f"syncbn_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()


def address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def last_error(status: int) -> SyncBNError:
    code = CODES[status]
    kind = BadInput if code in ("ARGUMENT", "TOO_FEW") else SyncBNError
    text = library.syncbn_last_error().decode(errors="replace")
    return kind(f"{text}. {_SAME_LAYERS}" if code == "MISMATCH" else text, code)


def add_advice(error: SyncBNError) -> SyncBNError:
    """For a wait in a layer. A rank that has skipped all layers posts nothing to mismatch."""
    if error.code != "TIMEOUT":
        return error
    return SyncBNError(f"{error}. {_SKIPS}. {_ALONE}", error.code)


def check(status: int) -> None:
    if status:
        raise last_error(status)
