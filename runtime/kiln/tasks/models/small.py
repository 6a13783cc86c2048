"""A small network that needs no download, for digits and other tiny images."""

from torch import nn

from kiln.settings.declaration import SMALL_MODEL
from kiln.tasks.models.architecture import Architecture


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _build(classes: int, image_size: int) -> nn.Module:
    blocks = _block(3, 32), _block(32, 48, stride=2), _block(48, 48), _block(48, 64)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


ARCHITECTURE = Architecture(name=SMALL_MODEL, build=_build, image_size=32, mean=(0.5,) * 3, std=(0.25,) * 3, lr=5e-3)
