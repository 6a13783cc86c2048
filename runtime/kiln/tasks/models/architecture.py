"""Describes an image model: how to build it, and the preprocessing that it expects."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

_BATCH_NORM_FAMILIES = ("resnet", "resnext", "regnet", "densenet", "efficientnet", "mobilenet", "mnasnet", "shufflenet")


@dataclass(frozen=True, kw_only=True)
class Weights:
    fetch: Callable[[], Path]
    """Downloads the file unless it is cached."""
    place: str
    """The file's path within a model folder."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    """The published name, never a folder: it is enough to build the model again."""
    build: Callable[[int, int], nn.Module]
    """Takes the number of classes and the image size."""
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    lr: float
    center: float = 1.0
    """The center-crop fraction of its published evaluation transform (timm's `crop_pct`)."""
    weights: Weights | None = None
    run: Path | None = None
    """An earlier run, whose weights are to be loaded into what `build` gives."""


def usual_lr(name: str, *, pretrained: bool) -> float:
    """Convolutional networks with batch norm tolerate a learning rate too high for a pretrained transformer."""
    return 1e-3 if not pretrained or any(family in name for family in _BATCH_NORM_FAMILIES) else 1e-4
