"""The networks that detection and segmentation train at two images a GPU, with random weights."""

import torch
from torch import nn


def resnet50_fpn():
    """The backbone of torchvision's second Faster R-CNN, whose pyramid has norms too."""
    from torchvision.models import resnet50
    from torchvision.models.detection.backbone_utils import BackboneWithFPN

    stages = {f"layer{1 + index}": str(index) for index in range(4)}
    return BackboneWithFPN(
        resnet50(), stages, [256, 512, 1024, 2048], 256, norm_layer=nn.BatchNorm2d
    )


def deeplabv3():
    """Without its dropout, so that runs can be compared."""
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = deeplabv3_resnet50(weights=None, weights_backbone=None, num_classes=19)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return model


def loss_of(outputs):
    """The mean over the images, for any model's output."""
    tensors = outputs.values() if isinstance(outputs, dict) else [outputs]
    wide = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors)
    return sum(each.square().mean() for each in wide)
