"""Has make build the programs, and puts them in the wheel."""

from __future__ import annotations

import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = os.environ.get("BUILD", "build")
        subprocess.run(["make", "-C", self.root, "native", f"BUILD={build}"], check=True)
        native = Path(self.root, build, "native")
        if version == "editable":
            # The package finds its programs beside its own files.
            link = Path(self.root, "client/torch/syncbn_torch/native")
            link.unlink(missing_ok=True)
            link.symlink_to(native)
            return
        build_data["force_include"][str(native)] = "syncbn_torch/native"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
