"""LoRA adapters, through peft."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from kiln.tasks.models.head import head_modules

_WEIGHTS = "adapter_model.safetensors"
_MAMBA = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Their fused kernels read the weight of out_proj, and would bypass an adapter."""


def with_adapters(model: Any, *, rank: int, causal: bool, base_name: str) -> nn.Module:
    import peft

    model.name_or_path = model.config.name_or_path = base_name
    options: dict[str, Any] = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    unfit = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and _is_unfit(part)]
    if unfit := unfit + ["out_proj"] * (model.config.model_type in _MAMBA):
        options["exclude_modules"] = unfit
    if causal:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    # The new head has nothing to adapt, and is trained in full.
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=list(head_modules(model)), **options)
    return peft.get_peft_model(model, config)


def _is_unfit(layer: nn.Linear) -> bool:
    """LoRA cannot wrap MoE routers, which return extra outputs, or grouped linear layers."""
    return type(layer).__name__.endswith(("Router", "GroupedLinear"))


def save_adapter(model: Any, folder: Path, *, new_weights: Collection[str]) -> None:
    """`new_weights` are those that the base model lacks, such as a pooler: without them the adapter is of no use."""
    # By default peft asks the hub whether the embeddings have changed.
    model.save_pretrained(folder, save_embedding_layers=False)
    frozen = {
        name: weight.detach().contiguous()
        for name, weight in model.named_parameters()
        if name.removeprefix("base_model.model.").replace(".base_layer.", ".") in new_weights
    }
    if frozen:
        saved = safetensors.torch.load((folder / _WEIGHTS).read_bytes())
        safetensors.torch.save_file(frozen | saved, folder / _WEIGHTS, metadata={"format": "pt"})
