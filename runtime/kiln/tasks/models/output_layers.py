"""Finds a model's head, and the layers that give its outputs."""

from typing import Any

from torch import nn

from kiln.tasks.models.head import head_modules


def heads_of(model: Any) -> list[nn.Module]:
    """What timm or Transformers calls the head; for any other model, its last linear or convolutional layer."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()
        if heads := [each for each in (found if isinstance(found, tuple) else [found]) if isinstance(each, nn.Module)]:
            return heads
    if getattr(model, "base_model_prefix", None) and model.base_model is not model:
        return list(head_modules(model).values())
    return _layers_in(model)[-1:]


def output_layers(model: nn.Module, outputs: int) -> list[nn.Linear | nn.Conv2d]:
    """Several, where heads are averaged, or where PEFT keeps a copy."""
    return [layer for head in heads_of(model) for layer in _layers_in(head) if len(layer.weight) == outputs]


def _layers_in(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
