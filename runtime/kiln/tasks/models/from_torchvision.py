"""torchvision's classifiers, named `torchvision/NAME`."""

import os
import pickle
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln.errors import InputError, KilnError
from kiln.tasks.models import local
from kiln.tasks.models.architecture import Architecture, Weights, usual_lr

PREFIX = "torchvision/"
_TIMEOUT_SECONDS = 10
_AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


def names() -> list[str]:
    from torchvision import models

    return [PREFIX + name for name in models.list_models(module=models)]


def find(name: str, *, pretrained: bool, folder: Path | None) -> Architecture | None:
    from torchvision import models

    if name not in names():
        return None
    bare = name.removeprefix(PREFIX)
    default = models.get_model_weights(bare).DEFAULT
    published = default.transforms()
    place = "hub/checkpoints/" + default.url.rpartition("/")[2]
    weights = Weights(
        fetch=lambda: local.weights_in(folder, place) if folder else _download(bare, default.url), place=place
    )
    return Architecture(
        name=name,
        build=lambda classes, size: (
            _trained(bare, classes, weights.fetch(), folder) if pretrained else _untrained(bare, classes)
        ),
        image_size=published.crop_size[0],
        mean=tuple(published.mean),
        std=tuple(published.std),
        center=min(1.0, published.crop_size[0] / published.resize_size[0]),
        lr=usual_lr(bare, pretrained=pretrained),
        weights=weights if pretrained else None,
    )


def _untrained(name: str, classes: int) -> nn.Module:
    """The same network as the trained one, since this is what a run's weights are loaded into."""
    from torchvision import models

    options: dict[str, Any] = {}
    if name in _AUXILIARY_HEADS:
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    elif name.startswith("vit_"):
        options = {"image_size": models.get_model_weights(name).DEFAULT.meta["min_size"][0]}
    return models.get_model(name, num_classes=classes, **options)


def _trained(name: str, classes: int, file: Path, folder: Path | None) -> nn.Module:
    from torchvision import models

    try:
        with _torch_home(folder):
            model = models.get_model(name, weights="DEFAULT")
    except (EOFError, OSError, RuntimeError, pickle.UnpicklingError):
        fix = f"delete {file}, and fetch the model again."
        raise InputError(f"the weights of {PREFIX}{name} are damaged.", fix) from None
    for head in _AUXILIARY_HEADS.get(name, ()):
        setattr(model, head, None)
        model.aux_logits = False
    _replace_head(model, classes)
    return model


@contextmanager
def _torch_home(folder: Path | None) -> Iterator[None]:
    """Points TORCH_HOME at the folder: torchvision's model builders look for weights only there."""
    before = os.environ.get("TORCH_HOME")
    if folder:
        os.environ["TORCH_HOME"] = str(folder.absolute())
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("TORCH_HOME", None)
        else:
            os.environ["TORCH_HOME"] = before


def _download(name: str, url: str) -> Path:
    """Downloads into torchvision's cache with a timeout, which its own download lacks."""
    target = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if target.exists():
        return target
    digest = torch.hub.HASH_REGEX.search(target.name)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(target), digest[1] if digest else None, progress=False)
    except (OSError, RuntimeError) as error:
        fix = f"put that file at {target} (under TORCH_HOME), or use a timm model, with HF_ENDPOINT set to a mirror."
        raise KilnError(f"cannot download the weights of {PREFIX}{name} from {url}: {error}.", fix) from None
    finally:
        socket.setdefaulttimeout(before)
    return target


def _replace_head(model: nn.Module, classes: int) -> None:
    path, head = [(path, part) for path, part in model.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)][-1]
    fresh = (
        nn.Linear(head.in_features, classes, bias=head.bias is not None)
        if isinstance(head, nn.Linear)
        else nn.Conv2d(head.in_channels, classes, 1)
    )
    parent, _, attribute = path.rpartition(".")
    setattr(model.get_submodule(parent), attribute, fresh)
