"""A LoRA layer that scales and adds its update within the last matrix product, which saves passes over its output."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class FusedLinear(lora.Linear):
    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if self._disable_adapters or self.merged_adapters or arguments or options:
            return super().forward(x, *arguments, **options)
        result, low_rank = self.base_layer(x), self.lora_A["default"](self.lora_dropout["default"](x))
        up: Any = self.lora_B["default"].weight.T
        return torch.addmm(result.flatten(0, -2), low_rank.flatten(0, -2), up, alpha=self.scaling["default"]).view_as(
            result
        )


def fuse_adapters(model: nn.Module) -> None:
    """The model must be in fp32, or run under autocast."""
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = FusedLinear
