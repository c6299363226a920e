"""A later PyTorch may drop or change any private name. The linter keeps those inside _compat."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ranks import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")
# The parts that not all releases have, each with the first and the last that do.
RELEASES = {
    "torch.compiler:_is_exporting_flag": ("2.7", "2.15"),
    "torch._C:_autograd._top_saved_tensors_default_hooks": ("2.8", "999"),
    "torch._C:_autograd.SavedTensor.data": ("2.11", "999"),
    "torch._C:_autograd.SavedTensor.unpack_hook": ("2.11", "999"),
}


def run(*parts):
    command = [sys.executable, Path(__file__).with_name("private_parts.py"), *parts]
    return list(map(json.loads, subprocess.check_output(command).splitlines()))


@pytest.fixture(scope="module")
def parts():
    return run()[0]


def test_every_probe_passes_on_this_release(parts):
    for path, is_found in parts.items():
        first, last = RELEASES.get(path, ("0", "999"))
        assert is_found or not first <= torch.__version__ <= last, path


@pytest.mark.broad
def test_without_any_one_part_each_feature_is_right_or_off_or_refused(parts):
    found = [path for path, is_found in parts.items() if is_found]
    results = run(*found)
    assert len(results) == 2 * len(found)
    for path, how, has_passed, all_warnings, refusals in results:
        # An old release gives those with no part taken away.
        warnings = [text for text in all_warnings if "PyTorch is too old" not in text]
        assert not has_passed, f"the probe of {path} passes though it is {how}"
        assert len(warnings) <= 1, warnings
        # The ranks cannot meet without their store.
        assert "eager" not in refusals or "_get_default_store" in path
        assert all(
            "this release of PyTorch has changed" in text
            for text in (*warnings, *refusals.values())
        )
