"""SYNCBN_INSTALL=ddp under a trainer that has no option for synchronized batch norm."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ranks import GPUS, alone

pytestmark = [
    pytest.mark.skipif(GPUS < 2, reason="it needs 2 GPUs"),
    pytest.mark.skipif(not find_spec("ultralytics"), reason="ultralytics is not installed"),
]
# JSON is YAML too.
MODEL = {
    "nc": 1,
    "backbone": [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "C2f", [8, True]]],
    "head": [[[2], 1, "Detect", ["nc"]]],
}


def write_the_job(folder):
    from PIL import Image

    for name in ("images", "labels", "settings/Ultralytics"):
        (folder / name).mkdir(parents=True)
    for number in range(4):
        Image.effect_noise((32, 32), 20 * number + 5).convert("RGB").save(
            folder / f"images/{number}.png"
        )
        (folder / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    data = {"path": str(folder), "train": "images", "val": "images", "names": ["box"]}
    (folder / "data.yaml").write_text(json.dumps(data))
    (folder / "model.yaml").write_text(json.dumps(MODEL))
    # It would download one.
    (folder / "settings/Ultralytics/Arial.ttf").touch()


@alone
def test_the_ranks_share_their_statistics_and_a_frozen_layer_stays_frozen(tmp_path):
    write_the_job(tmp_path)
    offline = {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_CONFIG_DIR": f"{tmp_path}/settings",
    }
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=2", Path(__file__).with_name("yolo.py"), tmp_path),
    ]
    environment = {**os.environ, **offline, "SYNCBN_INSTALL": "ddp", "SYNCBN_FUSE": "1"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)

    # It does not broadcast buffers, so only synchronized ones are equal.
    first, second = (torch.load(tmp_path / f"state-{rank}.pt", "cpu") for rank in range(2))
    counters = {name: int(value) for name, value in first.items() if name.endswith("tracked")}
    assert counters.pop("model.0.bn.num_batches_tracked") == 0
    assert set(counters.values()) == {1}
    assert all(torch.equal(value, second[name]) for name, value in first.items())
    assert b"syncbn" not in (tmp_path / "run/weights/last.pt").read_bytes()
