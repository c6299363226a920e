"""Usage: yolo.py FOLDER

Trains with ultralytics' own trainer for one step, as a rank that its launcher has started. It does
not mention syncbn."""

import os
import sys
from pathlib import Path

import torch
import torchvision
from ultralytics.models.yolo.detect import DetectionTrainer

FOLDER = Path(sys.argv[1])
if "simulator" in sys.modules:
    # It has none of torchvision's kernels.
    nms = torchvision.ops.nms
    torchvision.ops.nms = lambda boxes, scores, iou: nms(boxes.cpu(), scores.cpu(), iou).cuda()


def save_the_state(trainer):
    torch.save(trainer.model.module.state_dict(), FOLDER / f"state-{os.environ['RANK']}.pt")


options = {"epochs": 1, "batch": 4, "imgsz": 32, "workers": 0, "device": "0,1", "freeze": 1}
files = {"model": FOLDER / "model.yaml", "data": FOLDER / "data.yaml", "save_dir": FOLDER / "run"}
off = dict.fromkeys(("amp", "plots", "val", "pretrained", "deterministic"), False)
trainer = DetectionTrainer(overrides={**options, **off, **{k: str(v) for k, v in files.items()}})
trainer.add_callback("on_train_batch_end", save_the_state)
trainer.train()
