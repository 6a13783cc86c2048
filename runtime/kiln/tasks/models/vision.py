"""Image models: timm's, torchvision's, a small built-in one, or that of an earlier run."""

import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from kiln.errors import InputError, KilnError
from kiln.hub import fetch, weights_in
from kiln.run_files import MODEL, SETTINGS, WEIGHTS, read_json
from kiln.settings.declaration import SMALL_MODEL
from kiln.tasks.models.layers import are_same_classes, output_layers

_BATCH_NORM_FAMILIES = ("resnet", "resnext", "regnet", "densenet", "efficientnet", "mobilenet", "mnasnet", "shufflenet")

TIMM_PREFIX = "timm/"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}

TORCHVISION_PREFIX = "torchvision/"
_TIMEOUT_SECONDS = 10
_AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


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


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _build_small(classes: int, image_size: int) -> nn.Module:
    blocks = _block(3, 32), _block(32, 48, stride=2), _block(48, 48), _block(48, 64)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


ARCHITECTURE = Architecture(
    name=SMALL_MODEL, build=_build_small, image_size=32, mean=(0.5,) * 3, std=(0.25,) * 3, lr=5e-3
)


def timm_names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_pretrained()]


def has_family(name: str) -> bool:
    import timm

    return timm.is_model(name)


def find_in_timm(name: str, *, pretrained: bool, folder: Path | None) -> Architecture | None:
    import timm

    name = name.removeprefix(TIMM_PREFIX)
    if not timm.is_model(name):
        return None
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # the architecture exists, and this tag does not
        return None
    config: dict[str, Any] = _IMAGENET | (published.to_dict() if published else {})
    if pretrained and not config.get("hf_hub_id"):
        raise InputError(f"the hub has no weights for {name}.", "add --no-pretrained, or choose another model.")
    tagged = (config.get("hf_hub_id") or "").removeprefix(TIMM_PREFIX)
    weights = _weights(config, folder) if pretrained else None
    return Architecture(
        name=tagged if pretrained and tagged.startswith(f"{name}.") else name,
        build=lambda classes, size: _build_timm(name, config, classes, size, weights),
        image_size=config["input_size"][-1],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        center=min(1.0, config.get("crop_pct") or 0.875),
        lr=usual_lr(name, pretrained=pretrained),
        weights=weights,
    )


def imagenet_classes(name: str) -> dict[str, str]:
    """The synsets of a published model's outputs, each with its description. Empty if they are not ImageNet's."""
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    published = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    if not published or not (subset := infer_imagenet_subset(published.to_dict())):
        return {}
    info = ImageNetInfo(subset)
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


def _weights(config: dict[str, Any], folder: Path | None) -> Weights:
    place = config.get("hf_hub_filename") or "model.safetensors"
    return Weights(
        fetch=lambda: weights_in(folder, place) if folder else fetch(config["hf_hub_id"], place), place=place
    )


def _build_timm(name: str, config: dict[str, Any], classes: int, size: int, weights: Weights | None) -> nn.Module:
    import timm

    resized = config.get("fixed_input_size") and size != config["input_size"][-1]
    options: dict[str, Any] = {"img_size": size} if resized else {}
    if weights:
        # By default timm contacts the hub even for a cached file, and retries for a long time when offline.
        file = weights.fetch()
        options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    try:
        return timm.create_model(name, pretrained=bool(weights), num_classes=classes, **options)
    except SafetensorError:
        fix = f"delete {file} (and its target, if it is a link), and fetch the model again."
        raise InputError(f"the weights of {name} are damaged.", fix) from None
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if not resized:
            raise
        fix = f"use --image-size {config['input_size'][-1]}, or another model."
        raise InputError(f"{name} cannot take images of {size} pixels: {error}", fix) from None


def torchvision_names() -> list[str]:
    from torchvision import models

    return [TORCHVISION_PREFIX + name for name in models.list_models(module=models)]


def find_in_torchvision(name: str, *, pretrained: bool, folder: Path | None) -> Architecture | None:
    from torchvision import models

    if name not in torchvision_names():
        return None
    bare = name.removeprefix(TORCHVISION_PREFIX)
    default = models.get_model_weights(bare).DEFAULT
    published = default.transforms()
    place = "hub/checkpoints/" + default.url.rpartition("/")[2]
    weights = Weights(fetch=lambda: weights_in(folder, place) if folder else _download(bare, default.url), place=place)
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
        raise InputError(f"the weights of {TORCHVISION_PREFIX}{name} are damaged.", fix) from None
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
        raise KilnError(
            f"cannot download the weights of {TORCHVISION_PREFIX}{name} from {url}: {error}.", fix
        ) from None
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


def description_of(folder: Path) -> dict[str, Any] | None:
    """None if the folder is no run."""
    if not (described := read_json(folder / MODEL)) and not (folder / SETTINGS).exists():
        return None
    if not described or not (folder / WEIGHTS).exists():
        raise InputError(f"the run in {folder} has not finished.", "run its train command again, and let it finish.")
    if not str(described.get("task")).startswith("image-"):
        raise InputError(f"{folder} is not a run on images.", "choose a model for images.")
    return described


def load_into(model: nn.Module, folder: Path, classes: Sequence[str]) -> bool:
    """Returns whether the output layer was loaded too, which it is for the same classes."""
    keeps_head, state = are_same_classes(read_json(folder / MODEL)["classes"], classes), model.state_dict()
    layers = [] if keeps_head else output_layers(model, len(classes))
    new = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    try:
        saved = safetensors.torch.load_file(folder / WEIGHTS)
        state.update({name: saved[name] for name in state if not name.startswith(new)})
        model.load_state_dict(state)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {folder / WEIGHTS}: {error}.", "copy the run folder again.") from None
    except (KeyError, RuntimeError) as error:
        cause = f"{folder / WEIGHTS} does not fit this model: {' '.join(str(error).split())[:200]}"
        raise InputError(cause, "use the --image-size and the container image that trained it.") from None
    return keeps_head
