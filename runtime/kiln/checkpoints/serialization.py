"""Splits nested state into JSON and tensors, and joins it again, so that nothing needs pickling."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln.errors import InputError


def on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def pack(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Returns JSON data. Each tensor is added to `tensors`, and replaced by its key."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[path] = on_cpu(torch.as_tensor(value))
        return {"tensor" if isinstance(value, Tensor) else "array": path}
    if isinstance(value, Mapping):
        items = [[pack(key, {}, path), pack(item, tensors, f"{path}/{key}".lstrip("/"))] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        parts = [pack(item, tensors, f"{path}/{place}") for place, item in enumerate(value)]
        return {"tuple": parts} if isinstance(value, tuple) else parts
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    cause = f"cannot save {path}: a {type(value).__name__} is neither a tensor nor plain data."
    raise InputError(cause, "keep only tensors, numbers, strings, lists and dicts in a state_dict.")


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("tensor", "array"):
        tensor = tensors[content].clone()  # or it would keep a pruned file mapped
        return tensor if kind == "tensor" else tensor.numpy()
    if kind == "float":
        return float(content)
    if kind == "tuple":
        return tuple(unpack(content, tensors))
    items = {unpack(key, tensors): unpack(item, tensors) for key, item in content}
    return Counter(items) if kind == "counter" else items
