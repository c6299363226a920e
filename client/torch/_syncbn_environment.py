"""What is wrong with the interpreter or the variables. It stands apart from syncbn_torch, since a
misspelt SYNCBN_INSTALL never imports that, and the wheel's build needs it too."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import sysconfig
import zlib
from pathlib import Path

LIBRARY = Path(__file__).parent / "syncbn_torch" / "native" / "lib" / "libsyncbn-client.so.0"

# Ranks inherit it from their launcher, and data loaders from their rank.
_WARNED = "_SYNCBN_WARNED"
# Innermost launcher first.
_RANKS = "LOCAL_RANK RANK OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID SLURM_LOCALID".split()
_LONGEST_WARNING = 2048


def require_gil(kind: type[BaseException], or_else: str = "") -> None:
    """The extension's objects have another layout there, even while the GIL is enabled."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        message = (
            f"syncbn_torch cannot run on free-threaded Python ({sys.executable}), which lacks the "
            f"stable ABI that its C extension uses; use a standard build of Python{or_else}"
        )
        raise kind(message)


def warn_once(message: str) -> None:
    """Once for this process and all that it starts. Of a node's ranks, the first speaks for all."""
    given, mark = os.environ.get(_WARNED, ""), f"{zlib.crc32(message.encode()):08x},"
    rank = next(filter(None, map(os.environ.get, _RANKS)), "0")
    if mark not in given and rank == "0":
        os.environ[_WARNED] = given + mark
        logging.getLogger("syncbn_torch").warning("syncbn: %s", message)


def check_variables() -> int:
    """Warns of unknown names. Returns the library's status for the values."""
    warning = ctypes.create_string_buffer(_LONGEST_WARNING)
    # This keeps the GIL, so that no other thread of Python's changes the environment meanwhile.
    check = ctypes.PyDLL(str(LIBRARY)).syncbn_check_variables
    status: int = check(warning, ctypes.c_size_t(len(warning)))
    if warning.value:
        warn_once(warning.value.decode(errors="replace"))
    return status
