"""The documented trainers on two ranks, beside one process with plain batch norm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oracle import assert_near
from ranks import alone

FRAMEWORKS = "lightning lightnings_option timm mmengine mmengines_option transformers monai".split()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    for size in (1, 2):
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
            *("--local-addr=127.0.0.1", f"--nproc-per-node={size}"),
            *(Path(__file__).with_name("recipes.py"), folder),
        ]
        environment = {**os.environ, **offline, "SYNCBN_INSTALL": f"{size - 1}"}
        subprocess.run(command, cwd=folder, env=environment, check=True, timeout=600)
    return folder


@pytest.mark.broad
@pytest.mark.parametrize("framework", FRAMEWORKS)
@alone
def test_two_ranks_equal_one_process(models, framework):
    wanted = torch.load(models / f"with_{framework}-0-of-1.pt", weights_only=False)
    assert any(name.endswith("tracked") and value == 3 for name, value in wanted.items())
    for rank in range(2):
        state = torch.load(models / f"with_{framework}-{rank}-of-2.pt", weights_only=False)
        assert state.keys() == wanted.keys()
        for name, value in wanted.items():
            assert_near(state[name], value, 1e-7, name)
