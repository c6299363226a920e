"""The package as a user gets it, in an environment of its own outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
BUILD = CHECKOUT / os.environ.get("BUILD", "build")


def run(*command, **settings):
    return subprocess.check_output(command, text=True, **settings)


def local_repository(folder):
    """With what is not yet committed, too."""
    files = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in filter(lambda name: (CHECKOUT / name).is_file(), files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        run("git", *step, cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.broad
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_example_runs_under_torchrun(tmp_path, source):
    uv, venv = BUILD / "uv/bin/uv", tmp_path / "venv"
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    # Without CUDA, the build takes seconds.
    environment.update(
        NVCC="", CFLAGS="-O1 -DNO_FORCED_INLINING", BUILD="build", OMP_NUM_THREADS="1"
    )
    run(uv, "venv", "-q", "--seed", "--python", sys.executable, venv)
    python = venv / "bin/python"
    torch = f"torch=={importlib.metadata.version('torch')}"
    run(uv, "pip", "install", "-q", "--python", python, torch)
    package = (
        next(BUILD.glob("local-wheel/*.whl"))
        if source == "wheel"
        else local_repository(tmp_path / "git")
    )
    run(python, "-m", "pip", "install", "-q", package, cwd=tmp_path, env=environment)

    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    native = site / "syncbn_torch/native"
    for program in ("bin/syncbnd", "bin/syncbnctl", "libexec/syncbn/syncbnd-worker"):
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", native / program)):
            assert path.startswith(str(native)) or re.match(r"lib(c|m|dl|rt|pthread)\.", name)
    assert run(
        venv / "bin/syncbnctl", "run", "-n", "1", venv / "bin/syncbnctl", "health"
    ).startswith("ok")

    shutil.copy(CHECKOUT / "client/torch/examples/segment.py", tmp_path)
    output = run(
        *(venv / "bin/torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *("segment.py", "--steps=100"),
        cwd=tmp_path,
        env={**environment, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert float(re.search(r"mean IoU (\S+)", output)[1]) > 0.7
    shutil.rmtree(venv)
