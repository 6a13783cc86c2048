"""LoRA adapters, through peft."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.models.head import head_modules
from kiln.tasks.models.transformers_files import load_config

_WEIGHTS = "adapter_model.safetensors"
_MAMBA = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Their fused kernels read the weight of out_proj, and would bypass an adapter."""


def with_adapters(model: Any, settings: Settings, *, causal: bool, base_name: str) -> nn.Module:
    import peft

    model.name_or_path = model.config.name_or_path = base_name
    options: dict[str, Any] = {
        "r": settings.lora_rank,
        "lora_alpha": _as_int(settings.lora_alpha or 2 * settings.lora_rank),
        "lora_dropout": settings.lora_dropout,
        "target_modules": _targets(model, settings.lora_targets),
    }
    unfit = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and _is_unfit(part)]
    if unfit := unfit + ["out_proj"] * (model.config.model_type in _MAMBA):
        options["exclude_modules"] = unfit
    if causal:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    # The new head has nothing to adapt, and is trained in full.
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=list(head_modules(model)), **options)
    return peft.get_peft_model(model, config)


def _as_int(number: float) -> float:
    return int(number) if number == int(number) else number


def _targets(model: Any, asked: str | None) -> str | list[str]:
    """PEFT would ignore a misspelled name, as long as another one matches."""
    if asked in (None, "all-linear", "all"):
        return "all-linear"
    head = model.get_output_embeddings()
    paths = [
        f".{name}"
        for name, part in model.named_modules()
        if part is not head and (isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D")
    ]
    names = str(asked).replace(",", " ").split()
    if unknown := [name for name in names if not any(path.endswith(f".{name}") for path in paths)]:
        known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in paths))
        cause = f"--lora-targets names {unknown[0]}, which is no linear layer in the model's blocks."
        raise InputError(cause, f"choose from {known}.")
    return names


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


def load_adapter(model: Any, folder: Path) -> None:
    import peft

    try:
        peft.set_peft_model_state_dict(model, safetensors.torch.load_file(folder / _WEIGHTS))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load the adapter in {folder}: {error}", "copy the run folder again.") from None


def merged(base: Path, adapter: Path, **options: Any) -> Any:
    """A causal language model with the adapter added to its weights. `options` are those of `from_pretrained`."""
    import peft
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(base, config=load_config(base), trust_remote_code=False, **options)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device=str(model.device)).merge_and_unload()
