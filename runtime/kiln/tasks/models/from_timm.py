"""timm's models, with weights from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from kiln.errors import InputError
from kiln.tasks.models import local
from kiln.tasks.models.architecture import Architecture, Weights, usual_lr
from kiln.tasks.models.hub import fetch

PREFIX = "timm/"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}


def names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_pretrained()]


def has_family(name: str) -> bool:
    import timm

    return timm.is_model(name)


def find(name: str, *, pretrained: bool, folder: Path | None) -> Architecture | None:
    import timm

    name = name.removeprefix(PREFIX)
    if not timm.is_model(name):
        return None
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # the architecture exists, and this tag does not
        return None
    config: dict[str, Any] = _IMAGENET | (published.to_dict() if published else {})
    if pretrained and not config.get("hf_hub_id"):
        raise InputError(f"the hub has no weights for {name}.", "add --no-pretrained, or choose another model.")
    tagged = (config.get("hf_hub_id") or "").removeprefix(PREFIX)
    weights = _weights(config, folder) if pretrained else None
    return Architecture(
        name=tagged if pretrained and tagged.startswith(f"{name}.") else name,
        build=lambda classes, size: _build(name, config, classes, size, weights),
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
        fetch=lambda: local.weights_in(folder, place) if folder else fetch(config["hf_hub_id"], place), place=place
    )


def _build(name: str, config: dict[str, Any], classes: int, size: int, weights: Weights | None) -> nn.Module:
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
