"""Layers that compute what Transformers' and PEFT's do, in fewer passes over memory and with fewer saved tensors."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class _Lora:
    """Scales and adds the update within the last matrix product."""

    def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not self.is_adapted() or arguments or options:
            return super().forward(x, *arguments, **options)  # type: ignore[misc]
        return self.with_update(x, self.lora_A["default"](self.lora_dropout["default"](x)))

    def is_adapted(self: Any) -> bool:
        return not self._disable_adapters and not self.merged_adapters and self.active_adapters == ["default"]

    def with_update(self: Any, x: Tensor, low_rank: Tensor) -> Tensor:
        result, up = self.base_layer(x.flatten(0, -2)), self.lora_B["default"].weight.T
        # A quantized layer's result is a view that must not be changed.
        add = result.addmm_ if type(self.base_layer) is nn.Linear else result.addmm
        result = add(low_rank.flatten(0, -2).to(result.dtype), up.to(result.dtype), alpha=self.scaling["default"])
        return result.view(*x.shape[:-1], -1)


class _GatedMlp:
    """With a frozen `down_proj`, recomputes the activation in the backward pass. That halves what the MLP saves."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or not self.down_proj.is_adapted():
            return super().forward(x)  # type: ignore[misc]
        projected = self.gate_proj(x), self.up_proj(x)
        hidden, low_rank = checkpoint(self.gated, *projected, use_reentrant=False, preserve_rng_state=False)
        return self.down_proj.with_update(hidden, low_rank)

    def gated(self: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.act_fn(gate) * up
        return hidden, self.down_proj.lora_A["default"](hidden)


class _RmsNorm:
    """One kernel, which saves no fp32 copy of its input."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if x.dtype not in (self.weight.dtype, torch.float32):  # FSDP gathers the weight in half precision
            return super().forward(x)  # type: ignore[misc]
        with torch.autocast(x.device.type, enabled=False):
            return nn.functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.variance_epsilon)


def fuse_layers(model: nn.Module, *, on_gpu: bool) -> None:
    """The model must be in fp32, or run under autocast."""
    for module in reversed(list(model.modules())):  # a layer's parts before itself
        kind: Any = type(module)
        down = getattr(module, "down_proj", None)
        if kind.__module__.startswith("peft.") and kind.__name__ in ("Linear", "Linear4bit") and _is_plain_lora(module):
            module.__class__ = _fused(kind, _Lora)
        elif on_gpu and isinstance(down, _Lora) and _has_no_dropout(down) and is_gated_mlp(kind):
            module.__class__ = _fused(kind, _GatedMlp)
        elif on_gpu and hasattr(module, "variance_epsilon") and is_rms_norm(kind):
            module.__class__ = _fused(kind, _RmsNorm)


@cache
def _fused(kind: type, forward: type) -> type:
    return type(kind.__name__, (forward, kind), {})


def _is_plain_lora(layer: Any) -> bool:
    """An adapter from elsewhere may be a variant, such as DoRA."""
    return not getattr(layer, "lora_variant", None) and layer.lora_B["default"].bias is None


def _has_no_dropout(layer: Any) -> bool:
    return not getattr(layer.lora_dropout["default"], "p", 0)


@cache
def is_gated_mlp(kind: type) -> bool:
    parts = SimpleNamespace(gate_proj=torch.sin, up_proj=torch.cos, act_fn=torch.exp, down_proj=torch.neg)
    return _computes(kind, parts, lambda x: -(x.sin().exp() * x.cos()))


@cache
def is_rms_norm(kind: type) -> bool:
    parts = SimpleNamespace(weight=torch.linspace(2, 3, 8), variance_epsilon=100.0)
    is_fused = hasattr(torch.ops.aten, "_fused_rms_norm_backward")  # from torch 2.9
    return is_fused and _computes(kind, parts, lambda x: nn.functional.rms_norm(x, (8,), parts.weight, 100.0))


def _computes(kind: Any, parts: SimpleNamespace, wanted: Callable[[Tensor], Tensor]) -> bool:
    """Whether this class's `forward` is the formula, and needs nothing but these parts."""
    x = torch.linspace(-20, 30, 16).view(1, 2, 8)
    try:
        return torch.allclose(kind.forward(parts, x), wanted(x), atol=1e-6)
    except Exception:  # another architecture's layer can raise anything
        return False
