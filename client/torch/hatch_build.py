"""Has make build the programs, and puts them in the wheel."""

from __future__ import annotations

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

IS_PORTABLE = os.environ.get("SYNCBN_PORTABLE", "") not in ("", "0")

# PyPI has no complete compiler for CUDA 12.
NVCC_PACKAGE = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"

WAYS_OUT = """
syncbn cannot be built with what this system has.
{missing}
Or, without root, let the build fetch its own compilers and libraries from conda-forge:
    SYNCBN_PORTABLE=1 pip install SOURCE
"""


def _needs_nvcc() -> bool:
    """An empty NVCC asks for a build without CUDA."""
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+)", subprocess.getoutput(f"{shlex.quote(nvcc)} --version"))
    return "NVCC" not in os.environ and not (release and int(release[1]) >= 12)


def _make_with_system(root: str, build: str) -> int:
    purposes = ["core", "extension", *([] if os.environ.get("NVCC") == "" else ["cuda"])]
    check = subprocess.run(
        ["sh", "packaging/packages.sh", "check", *purposes],
        cwd=root,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        check=False,
    )
    if check.returncode:
        sys.exit(WAYS_OUT.format(missing=check.stderr.strip()).rstrip())
    command = ["make", f"-j{os.cpu_count()}", "-C", root, "native", f"BUILD={build}"]
    command.append(f"PYTHON={sys.executable}")
    if _needs_nvcc():
        nvidia: Any = importlib.util.find_spec("nvidia.cu13")
        command.append(f"NVCC={next(iter(nvidia.submodule_search_locations))}/bin/nvcc")
    return subprocess.run(command, check=False).returncode


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def _check_python(self) -> None:
        """pip does not check the tag of a wheel that it has just built."""
        environment = runpy.run_path(str(Path(self.root, "client/torch/_syncbn_environment.py")))
        environment["require_gil"](SystemExit)

    def dependencies(self) -> list[str]:
        self._check_python()
        if IS_PORTABLE:
            return ["py-rattler"]
        return [NVCC_PACKAGE] if _needs_nvcc() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._check_python()
        build = os.environ.get("BUILD", "build")
        if IS_PORTABLE:
            toolchain = runpy.run_path(str(Path(self.root, "client/torch/toolchain.py")))
            status = toolchain["make"](Path(build), ["native"])
        else:
            status = _make_with_system(self.root, build)
        if status:
            sys.exit("syncbn's programs did not build; the compiler's messages are above.")
        native = Path(self.root, build, "portable" if IS_PORTABLE else "", "native")
        if version == "editable":
            # The package finds its programs beside its own files.
            link = Path(self.root, "client/torch/syncbn_torch/native")
            link.unlink(missing_ok=True)
            link.symlink_to(native)
            return
        system = "manylinux_2_28_x86_64" if IS_PORTABLE else sysconfig.get_platform()
        build_data["force_include"][str(native)] = "syncbn_torch/native"
        build_data["pure_python"] = False
        build_data["tag"] = "cp38-abi3-" + system.replace("-", "_")
