"""The optimizers of --optimizer, from torch, timm and bitsandbytes."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn, optim

from kiln.errors import InputError
from kiln.settings.optimizers import OPTIMIZERS


def _sgd(groups: list[dict[str, Any]], **options: Any) -> optim.Optimizer:
    optimizer = optim.SGD(groups, momentum=0.9, nesterov=True, **options)
    # The fused kernel would leave them uninitialized if fp16 skips the first step, or if a gradient first comes later.
    for group in groups:
        optimizer.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in group["params"]})
    return optimizer


_FROM_TORCH: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": _sgd,
    "rmsprop": optim.RMSprop,
}


def make_optimizer(name: str, model: nn.Module, *, lr: float, weight_decay: float, fused: bool) -> optim.Optimizer:
    """Biases and norms get no weight decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if name in _FROM_TORCH:
        # fused=False would also turn off the foreach kernels; None keeps them.
        return _FROM_TORCH[name](
            groups, lr=lr, **({"fused": fused or None} if OPTIMIZERS[name].has_fused_kernel else {})
        )
    library = "bitsandbytes" if name == "adamw-8bit" else "timm"
    if not find_spec(library):
        raise InputError(f"--optimizer {name} needs {library}, which is not installed.", f"pip install {library}")
    if library == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=lr)
    from timm.optim import create_optimizer_v2

    return create_optimizer_v2(groups, name, lr=lr)
