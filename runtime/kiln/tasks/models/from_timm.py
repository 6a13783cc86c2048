"""timm's models, with weights from the Hugging Face hub."""

from typing import Any

from safetensors import SafetensorError
from torch import nn

from kiln.errors import InputError
from kiln.tasks.models.architecture import Architecture, usual_lr
from kiln.tasks.models.hub import fetch

PREFIX = "timm/"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}


def names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_pretrained()]


def find(name: str, *, pretrained: bool) -> Architecture | None:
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
    return Architecture(
        name=tagged if pretrained and tagged.startswith(f"{name}.") else name,
        build=lambda classes, size: _build(name, config, classes, size, pretrained=pretrained),
        image_size=config["input_size"][-1],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        centre=min(1.0, config.get("crop_pct") or 0.875),
        lr=usual_lr(name, pretrained=pretrained),
    )


def _build(name: str, config: dict[str, Any], classes: int, size: int, *, pretrained: bool) -> nn.Module:
    import timm

    resized = config.get("fixed_input_size") and size != config["input_size"][-1]
    options: dict[str, Any] = {"img_size": size} if resized else {}
    if pretrained:
        # Left to itself, timm asks the hub even for a cached file, and retries for long when it is away.
        weights = fetch(config["hf_hub_id"], config.get("hf_hub_filename") or "model.safetensors")
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=classes, **options)
    except SafetensorError:
        raise InputError(f"the cached weights of {name} are damaged.", f"delete {weights} and its target.") from None
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if not resized:
            raise
        fix = f"use --image-size {config['input_size'][-1]}, or another model."
        raise InputError(f"{name} cannot take pictures of {size} pixels: {error}", fix) from None
