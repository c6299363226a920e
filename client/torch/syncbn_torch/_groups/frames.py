"""Where this rank is, for the others that have long been waiting for it."""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import traceback
from pathlib import PurePath
from types import FrameType

_MOST_FRAMES = 10


def describe(innermost: FrameType | None) -> str:
    """Only the innermost of each run of frames in one file, so that the user's own code shows
    beneath a data loader's or a collective's."""
    frames = traceback.walk_stack(innermost) if innermost else ()
    runs = itertools.groupby(frames, lambda entry: entry[0].f_code.co_filename)
    places = (
        f"{'/'.join(PurePath(file).parts[-2:])}:{line} in {frame.f_code.co_name}"
        for file, run in runs
        for frame, line in itertools.islice(run, 1)
    )
    return ", from ".join(itertools.islice(places, _MOST_FRAMES))


def locate(thread: int, text: int, size: int) -> None:
    """A syncbn_locator. `thread` has joined the group, but may have ended since."""
    frames = sys._current_frames()
    found = frames.get(thread) or frames.get(threading.main_thread().ident or 0)
    encoded = describe(found).encode(errors="backslashreplace")[: size - 1]
    whole = encoded.decode(errors="ignore").encode() + b"\0"
    ctypes.memmove(text, whole, len(whole))
