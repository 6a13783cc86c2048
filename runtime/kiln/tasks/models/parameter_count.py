"""Counts a model's parameters."""

from torch import nn


def count_parameters(model: nn.Module) -> int:
    return sum(map(_size_of, model.parameters()))


def describe_trainable(model: nn.Module) -> str:
    total = count_parameters(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return f"all {total:,}" if trained == total else f"{trained:,} of {total:,} ({trained / total:.2%})"


def _size_of(weight: nn.Parameter) -> int:
    """A quantized one holds two values in each byte."""
    return state.shape.numel() if (state := getattr(weight, "quant_state", None)) else weight.numel()
