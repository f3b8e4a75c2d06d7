"""Networks for tasks other than classification, assembled from PyTorch's layers and torchvision's parts."""

import torch
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.ops import Conv2dNormActivation


def randomize_and_calibrate(model: nn.Module, batch: torch.Tensor) -> nn.Module:
    """Make every layer affect the output. With the default initialization, activations vanish in some branches."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("bias"):
                parameter.normal_(std=0.2)
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.0)
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1.0
        model.train()(batch)
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.running_var.clamp_(min=0.1)  # two samples understate the variance after a global pool
    return model.eval()


class Lambda(nn.Module):
    """`forward(inner, x)` as a module."""

    def __init__(self, inner: nn.Module, forward) -> None:
        super().__init__()
        self.inner, self.function = inner, forward

    def forward(self, x):
        return self.function(self.inner, x)


def _make_block(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(Conv2dNormActivation(c_in, c_out), Conv2dNormActivation(c_out, c_out))


def _make_unet_level(width: int, depth: int) -> nn.Module:
    inner_levels = [_make_unet_level(2 * width, depth - 1)] if depth > 1 else []
    branch = nn.Sequential(
        nn.MaxPool2d(2), _make_block(width, 2 * width), *inner_levels, nn.ConvTranspose2d(2 * width, width, 2, 2)
    )
    return nn.Sequential(Lambda(branch, lambda inner, x: torch.cat([x, inner(x)], 1)), _make_block(2 * width, width))


def unet() -> nn.Module:
    return nn.Sequential(_make_block(3, 32), _make_unet_level(32, depth=4), nn.Conv2d(32, 2, 1))


def deeplabv3() -> nn.Module:
    return Lambda(segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None), lambda net, x: net(x)["out"])


def _run_backbone_and_heads(detector: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(detector.head(list(detector.backbone(x).values())).values())


def ssdlite() -> nn.Module:
    return Lambda(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None), _run_backbone_and_heads)


def fcos() -> nn.Module:
    return Lambda(detection.fcos_resnet50_fpn(weights_backbone=None), _run_backbone_and_heads)


def espcn() -> nn.Module:
    """Super-resolution by a factor of 3."""
    layers = nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    return nn.Sequential(*layers, nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3))


def crnn() -> nn.Module:
    """Text line recognition."""
    layers = []
    for c_in, c_out, pool in [(1, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (4, 1))]:
        layers += [Conv2dNormActivation(c_in, c_out), nn.MaxPool2d(pool)]
    recurrent = Lambda(nn.LSTM(128, 96, bidirectional=True), lambda lstm, x: lstm(x.squeeze(2).permute(2, 0, 1))[0])
    return nn.Sequential(*layers, recurrent, nn.Linear(192, 37), nn.LogSoftmax(-1))


def m5() -> nn.Module:
    """Keyword spotting on one second of raw audio."""
    layers = []
    for c_in, c_out, kernel, stride in [(1, 32, 80, 16), (32, 32, 3, 1), (32, 64, 3, 1), (64, 64, 3, 1)]:
        layers += [nn.Conv1d(c_in, c_out, kernel, stride), nn.BatchNorm1d(c_out), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 35))
