"""Models of different kinds, each with the shape of a small and of a larger batch."""

from functools import partial
from typing import Callable, NamedTuple

import timm
import torch
from torch import nn
from torchvision import models
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    small: tuple
    large: tuple


class Residual1d(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation, bias=False),
            nn.BatchNorm1d(channels),
            nn.GELU(),
            nn.Conv1d(channels, channels, 1, bias=False),
            nn.BatchNorm1d(channels),
        )

    def forward(self, x):
        return nn.functional.gelu(self.body(x) + x)


def temporal(blocks):
    dilated = (Residual1d(96, 2 ** (block % 4)) for block in range(blocks))
    return nn.Sequential(nn.Conv1d(40, 96, 5, 2), *dilated, nn.Conv1d(96, 30, 1))


def convolutions(*widths, activation):
    return nn.Sequential(
        *(
            Conv2dNormActivation(before, after, activation_layer=activation)
            for before, after in zip(widths, widths[1:])
        )
    )


class UNet(nn.Module):
    def __init__(self, inputs, width, depth):
        super().__init__()
        self.down = convolutions(inputs, width, width, activation=nn.LeakyReLU)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        self.up = convolutions(3 * width, width, width, activation=nn.LeakyReLU) if depth else None

    def forward(self, x):
        x = self.down(x)
        if self.inner is None:
            return x
        coarse = self.inner(nn.functional.max_pool2d(x, 2))
        return self.up(torch.cat([x, nn.functional.interpolate(coarse, x.shape[2:])], 1))


class SSDLite(nn.Module):
    """Without the resizing of images and the matching of boxes."""

    def __init__(self):
        super().__init__()
        whole = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, x):
        return torch.cat(list(self.head(list(self.backbone(x).values())).values()), -1)


def images(side, count=2):
    return count, 3, side, side


MODELS = {
    "resnet50": Case(models.resnet50, images(64), images(128)),
    "mobilenet_v2": Case(models.mobilenet_v2, images(96), images(176)),
    "densenet121": Case(models.densenet121, images(64), images(112)),
    "efficientnet_b0": Case(models.efficientnet_b0, images(96), images(160)),
    # The backbone of YOLOv5, whose norms are subclasses that apply SiLU themselves.
    "darknet": Case(lambda: timm.create_model("cs3darknet_focus_s"), images(96), images(224)),
    "temporal_1d": Case(lambda: temporal(12), (2, 40, 400), (8, 40, 1000)),
    "s3d": Case(lambda: models.video.s3d().features, (2, 3, 8, 32, 32), (2, 3, 8, 64, 64)),
    "ssdlite": Case(SSDLite, images(128, 3), images(224, 3)),
    "unet": Case(lambda: UNet(3, 16, 4), images(48), images(128)),
}
# Of timm's other families.
FURTHER_MODELS = (
    "repvgg_a0 mobileone_s0 regnety_004 ghostnet_100 hrnet_w18_small res2net50_48w_2s "
    "mnasnet_100 dla34 lcnet_100 rexnet_100"
).split()
SILU_MODELS = "efficientnet_b0", "darknet"


def from_timm(name):
    return Case(partial(timm.create_model, name), images(64), images(160))


def small_residual():
    stem = Conv2dNormActivation(3, 32, stride=2)
    return nn.Sequential(stem, BasicBlock(32, 32), BasicBlock(32, 32), nn.Conv2d(32, 10, 1))


def small_depthwise():
    stem = Conv2dNormActivation(3, 24, stride=2, activation_layer=nn.SiLU)
    block = MBConv(MBConvConfig(4, 3, 1, 24, 24, 1), 0, nn.BatchNorm2d)
    return nn.Sequential(stem, block, nn.Conv2d(24, 10, 1))


# Few enough layers to compile in seconds.
SMALL_MODELS = {
    "small_residual": Case(small_residual, images(48), images(112, 4)),
    "small_depthwise": Case(small_depthwise, images(48), images(112, 4)),
    "small_1d": Case(lambda: temporal(2), (2, 40, 400), (8, 40, 1000)),
}
