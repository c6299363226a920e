"""The wheel's commands. They stand apart from syncbn_torch, which takes seconds to import."""

import os
import sys
from pathlib import Path


def main() -> None:
    name = Path(sys.argv[0]).name
    program = Path(__file__).parent / "syncbn_torch" / "native" / "bin" / name
    os.execv(program, [name, *sys.argv[1:]])
