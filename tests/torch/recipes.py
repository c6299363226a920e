"""Trains with each recipe of docs/frameworks.md, and saves the models. The frameworks' own options
run too, on plain layers. Every step takes the whole of the data, so its order does not matter."""

import os
import re
import sys
from pathlib import Path

import lightning
import mmengine.model
import mmengine.runner
import timm
import torch
import torch.distributed as dist
import transformers
from torch import nn

import torchscript  # noqa: F401

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"
RANK, SIZE, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
SAMPLES, STEPS, RATE = 8, 3, 0.05


def follow(heading, **names):
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    return names["model"]


def network(norm):
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm(4), nn.Tanh(), nn.Conv2d(4, 2, 1))


def images(channels=3, side=4):
    offsets = torch.arange(SAMPLES).view(-1, 1, 1, 1)
    return torch.randn(SAMPLES, channels, side, side) + offsets


def train_by_hand(model, x, check=lambda _: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        y = model(x)
        check(y)
        y.sin().mean().backward()
        optimizer.step()
    return model


def with_lightning(norm=timm.layers.BatchNormAct2d):
    class Lesson(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(norm)

        def training_step(self, x):
            return self.network(x).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=RATE)

    settings = {"devices": SIZE, "precision": "64-true", "max_epochs": STEPS, "barebones": True}
    loader = torch.utils.data.DataLoader(images(), SAMPLES // SIZE)
    if norm is not nn.BatchNorm2d:
        return follow("Lightning", model=Lesson(), loader=loader, settings=settings)
    lightning.Trainer(sync_batchnorm=True, strategy="ddp", **settings).fit(
        model := Lesson(), loader
    )
    return model


def with_lightnings_option():
    return with_lightning(nn.BatchNorm2d)


def with_timm():
    model = follow("timm", model=timm.create_model("mobilenetv3_small_050", num_classes=4))
    return train_by_hand(model, images(side=64)[RANK::SIZE])


def with_mmengine(norm=timm.layers.BatchNormAct2d):
    class Model(mmengine.model.BaseModel):
        def __init__(self):
            super().__init__()
            self.network = network(norm)

        def forward(self, x, mode):
            return {"loss": self.network(x).sin().mean()}

    settings = {
        "work_dir": str(FOLDER / "mmengine"),
        "train_dataloader": {
            "dataset": [{"x": x} for x in images()],
            "batch_size": SAMPLES // SIZE,
            "sampler": {"type": "DefaultSampler"},
            "collate_fn": {"type": "default_collate"},
        },
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": RATE}},
        "train_cfg": {"by_epoch": True, "max_epochs": STEPS},
        "log_level": "ERROR",
    }
    # Its default takes a GPU for granted.
    cfg = {"model_wrapper_cfg": {"type": "MMDistributedDataParallel", "device_ids": None}}
    if norm is not nn.BatchNorm2d:
        return follow("mmengine", model=Model(), cfg=cfg, settings=settings)
    cfg["sync_bn"] = "torch"
    return mmengine.runner.Runner(Model(), launcher="pytorch", cfg=cfg, **settings).train().module


def with_mmengines_option():
    return with_mmengine(nn.BatchNorm2d)


def with_transformers():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=2)
    arguments = transformers.TrainingArguments(
        FOLDER / "transformers",
        per_device_train_batch_size=SAMPLES // SIZE,
        num_train_epochs=STEPS,
        optim="sgd",
        learning_rate=RATE,
        use_cpu=True,
        # It would scale the loss, which here is a mean already, by the number of ranks.
        average_tokens_across_devices=False,
        report_to="none",
        disable_tqdm=True,
    )
    dataset = [{"pixel_values": x, "labels": i % 2} for i, x in enumerate(images(side=16))]
    model = transformers.ResNetForImageClassification(config)
    model.resnet.embedder.embedder.normalization = timm.layers.BatchNormAct2d(4, act_layer=nn.Tanh)
    return follow("transformers", model=model, arguments=arguments, dataset=dataset)


def with_monai():
    import monai

    def check(y):
        assert isinstance(y, monai.data.MetaTensor)
        assert y.meta["patient"] == [f"{i}" for i in range(SAMPLES)][RANK::SIZE]

    scans = [monai.data.MetaTensor(x, meta={"patient": f"{i}"}) for i, x in enumerate(images(1, 8))]
    return train_by_hand(follow("MONAI"), monai.data.list_data_collate(scans[RANK::SIZE]), check)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    if SIZE == 1:
        # The one process is to have plain batch norm, and to lose no activation.
        nn.SyncBatchNorm.convert_sync_batchnorm = lambda model: model
        mmengine.runner.runner.convert_sync_batchnorm = lambda model, _: model
        nn.SyncBatchNorm.forward = nn.BatchNorm2d.forward
        nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    recipes = with_timm, with_monai, with_mmengine, with_transformers, with_lightning
    for train in (*recipes, with_mmengines_option, with_lightnings_option):
        torch.manual_seed(0)
        state = train().state_dict()
        torch.save(state, FOLDER / f"{train.__name__}-{RANK}-of-{SIZE}.pt")
