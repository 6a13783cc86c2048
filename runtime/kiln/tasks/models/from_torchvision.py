"""torchvision's classifiers, named `torchvision/NAME`."""

import socket
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln.errors import KilnError
from kiln.tasks.models.architecture import Architecture, usual_lr

PREFIX = "torchvision/"
_ANSWER_SECONDS = 10
_AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


def names() -> list[str]:
    from torchvision import models

    return [PREFIX + name for name in models.list_models(module=models)]


def find(name: str, *, pretrained: bool) -> Architecture | None:
    from torchvision import models

    if name not in names():
        return None
    bare = name.removeprefix(PREFIX)
    weights = models.get_model_weights(bare).DEFAULT
    published = weights.transforms()
    return Architecture(
        name=name,
        build=lambda classes, size: _build(bare, classes, weights if pretrained else None),
        image_size=published.crop_size[0],
        mean=tuple(published.mean),
        std=tuple(published.std),
        centre=min(1.0, published.crop_size[0] / published.resize_size[0]),
        lr=usual_lr(bare, pretrained=pretrained),
    )


def _build(name: str, classes: int, weights: Any) -> nn.Module:
    from torchvision import models

    if weights is None:
        options = {"aux_logits": False, "init_weights": True} if name in _AUXILIARY_HEADS else {}
        return models.get_model(name, num_classes=classes, **options)
    _download(name, weights.url)
    model = models.get_model(name, weights=weights)
    for head in _AUXILIARY_HEADS.get(name, ()):
        setattr(model, head, None)
        model.aux_logits = False
    _replace_head(model, classes)
    return model


def _download(name: str, url: str) -> None:
    """Into the place where torchvision looks, but with a time limit, which its own download lacks."""
    target = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if target.exists():
        return
    digest = torch.hub.HASH_REGEX.search(target.name)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_ANSWER_SECONDS)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(target), digest[1] if digest else None, progress=False)
    except (OSError, RuntimeError) as error:
        fix = f"put that file at {target} (under TORCH_HOME), or use a timm model, whose hub HF_ENDPOINT can mirror."
        raise KilnError(f"cannot download the weights of {PREFIX}{name} from {url}: {error}.", fix) from None
    finally:
        socket.setdefaulttimeout(before)


def _replace_head(model: nn.Module, classes: int) -> None:
    path, head = [(path, part) for path, part in model.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)][-1]
    fresh = (
        nn.Linear(head.in_features, classes) if isinstance(head, nn.Linear) else nn.Conv2d(head.in_channels, classes, 1)
    )
    parent, _, attribute = path.rpartition(".")
    setattr(model.get_submodule(parent), attribute, fresh)
