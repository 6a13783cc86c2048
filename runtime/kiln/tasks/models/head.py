"""Keeps or resets the classification head of a model that is already fine-tuned."""

from collections.abc import Sequence
from typing import Any

from torch import nn

_USUAL_DEVIATION = 0.02


def head_modules(model: Any) -> dict[str, nn.Module]:
    children = model.named_children()
    return {name: part for name, part in children if part is not model.base_model and list(part.parameters())}


def are_same_classes(published: Sequence[str], classes: Sequence[str]) -> bool:
    return [str(name).casefold() for name in published] == [name.casefold() for name in classes]


def reset_output_layer(model: Any) -> None:
    """Transformers keeps the layer whenever the number of classes matches, even if the classes differ."""
    layers = [
        layer for part in head_modules(model).values() for layer in part.modules() if isinstance(layer, nn.Linear)
    ]
    for layer in [layer for layer in layers if layer.out_features == model.config.num_labels][-1:]:
        nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", None) or _USUAL_DEVIATION)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
