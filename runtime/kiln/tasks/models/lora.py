"""LoRA adapters, through peft: adding, continuing, saving and merging them."""

import copy
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from kiln.errors import InputError, KilnError
from kiln.hub import ONE_FILE, load_config, published_as, require_same_base, revision_of, weights_digest
from kiln.run_files import ADAPTER_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from kiln.settings import Settings, flag_of
from kiln.system.machine import memory_bytes, memory_limits
from kiln.tasks.models.layers import head_modules, savable

REFERENCE = "reference"
"""The name of a frozen copy of the adapter that DPO starts from."""
_MAMBA = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Their fused kernels read the weight of out_proj, and would bypass an adapter."""


def with_adapters(model: Any, settings: Settings, *, causal: bool, tokens: list[int]) -> Any:
    """The embeddings of `tokens` are trained too."""
    import peft

    options: dict[str, Any] = {
        "r": settings.lora_rank,
        "lora_alpha": _as_int(settings.lora_alpha or 2 * settings.lora_rank),
        "lora_dropout": settings.lora_dropout,
        "target_modules": _targets(model, settings.lora_targets),
    }
    unfit = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and _is_unfit(part)]
    if model.config.model_type in _MAMBA:
        unfit.append("out_proj")
    if unfit:
        options["exclude_modules"] = unfit
    if tokens:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        ends = ends[:1] if ends[0].weight is ends[1].weight else ends  # type: ignore[assignment]
        options["trainable_token_indices"] = {name: tokens for name, part in model.named_modules() if part in ends}
    if causal:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    # The new head has nothing to adapt, and is trained in full.
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=list(head_modules(model)), **options)
    return peft.get_peft_model(model, config)


def settings_for(adapter: Path, settings: Settings, *, causal: bool) -> Settings:
    """Those with which training of this adapter goes on."""
    config = read_json(adapter / ADAPTER_CONFIG)
    wanted = "CAUSAL_LM" if causal else "SEQ_CLS"
    if config.get("peft_type") != "LORA" or (config.get("task_type") or "CAUSAL_LM") != wanted:
        cause = (
            f"{adapter} is a {config.get('peft_type')} adapter for {config.get('task_type')}, not LORA for {wanted}."
        )
        raise InputError(cause, "merge it into its base model, and train from the merged folder.")
    if not settings.pretrained:
        raise InputError("--no-pretrained does not go with an adapter.", "drop it, or name the base model.")
    own = {"lora_rank": config.get("r", 8), "lora_alpha": config.get("lora_alpha", 8), "lora_targets": None}
    for name, value in own.items():
        if getattr(settings, name) not in (value, getattr(Settings, name)):
            cause = f"{flag_of(name)} cannot change the adapter in {adapter}."
            raise InputError(cause, "drop it; or merge the adapter, and train a new one on the merged folder.")
    quantize = settings.quantize or read_json(adapter / ADAPTER_BASE).get("quantize")
    return replace(settings, lora=True, quantize=quantize, **own)


def continued(model: Any, adapter: Path, settings: Settings, *, with_reference: bool) -> Any:
    """With a saved adapter, ready for more training."""
    import peft

    config: Any = peft.PeftConfig.from_pretrained(str(adapter))
    config.lora_dropout, config.task_type = settings.lora_dropout, config.task_type or "CAUSAL_LM"
    config.inference_mode = False
    wrapped: Any = peft.get_peft_model(model, config)
    _load(wrapped, adapter, "default")
    if with_reference:
        wrapped.add_adapter(REFERENCE, copy.deepcopy(config))
        _load(wrapped, adapter, REFERENCE)
        wrapped.set_adapter("default")
    return wrapped


def base_weights_in(adapter: Path) -> set[str]:
    """The base model's weights that the adapter replaces, such as embeddings."""
    import peft

    names = peft.load_peft_weights(str(adapter), device="cpu")
    return {_name_in_base(name) for name in names if "lora_" not in name}


def _name_in_base(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _load(model: Any, adapter: Path, name: str, **options: Any) -> None:
    """PEFT would go on without the weights that do not fit. A classifier's head may be for other classes."""
    is_classifier = model.peft_config[name].task_type == "SEQ_CLS"
    options |= {"is_trainable": True, "torch_device": "cpu", "ignore_mismatched_sizes": is_classifier}
    report = model.load_adapter(str(adapter), name, **options)
    if odd := [*report.unexpected_keys, *(key for key in report.missing_keys if "lora_" in key)]:
        cause = f"the adapter in {adapter} does not fit its base model: only one of them has {odd[0]}."
        raise InputError(cause, f"check base_model_name_or_path in its {ADAPTER_CONFIG}.")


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


def save_adapter(model: Any, folder: Path, base: Path, *, quantize: str | None, new_weights: Collection[str]) -> None:
    """`new_weights` are those that the base model lacks, such as a pooler: without them the adapter is of no use."""
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = published_as(base)
    named = model.get_base_model()
    named.name_or_path = named.config.name_or_path = config.base_model_name_or_path  # for the model card
    # By default peft asks the hub whether the embeddings have changed.
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    known = {"digest": weights_digest(base), "quantize": quantize}
    known["folder"] = None if revision_of(base) else str(base.resolve())
    (folder / ADAPTER_BASE).write_text(json.dumps(known, indent=2) + "\n")
    frozen = {
        name: weight.detach().contiguous()
        for name, weight in model.named_parameters()
        if _name_in_base(name) in new_weights
    }
    if frozen:
        saved = safetensors.torch.load((folder / ADAPTER_WEIGHTS).read_bytes())
        safetensors.torch.save_file(frozen | saved, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def require_readable(model: Any, folder: Path) -> None:
    """Checks that peft reads the adapter in `folder` back as it is in `model`. It loads no base weights."""
    import peft

    base = model.get_base_model()
    config = copy.deepcopy(base.config)
    config._attn_implementation = None
    with torch.device("meta"):
        empty = type(base)._from_config(config, dtype=torch.float32)  # or peft would round the adapter
    empty._apply(lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))  # which takes no memory
    saved = peft.PeftModel.from_pretrained(empty, folder, torch_device="cpu", low_cpu_mem_usage=True)
    found = dict(saved.named_parameters())
    for name, weight in model.named_parameters():
        if "lora_" not in name or not weight.requires_grad:
            continue
        if name not in found or found[name].is_meta or not torch.equal(found[name].float(), weight.float().cpu()):
            cause = f"peft would not read the adapter of a {config.model_type} model back: it loses {name}."
            raise InputError(cause, "choose other modules with --lora-targets, such as q_proj,v_proj; or drop --lora.")


def load_adapter(model: Any, folder: Path) -> None:
    import peft

    require_same_base(folder, Path(model.config.name_or_path))
    try:
        # An older version's adapter has no embeddings.
        own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        tokens = {name: tensor for name, tensor in own.items() if "trainable_tokens" in name}
        report: Any = peft.set_peft_model_state_dict(
            model, tokens | safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
        )
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load the adapter in {folder}: {error}", "copy the run folder again.") from None
    if report.unexpected_keys:
        cause = f"the adapter in {folder} has {report.unexpected_keys[0]}, which the run's settings do not give."
        raise InputError(cause, "merge it with kiln merge, and use the merged folder.")


def nf4(dtype: torch.dtype) -> Any:
    """--quantize nf4, computing in `dtype`."""
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def adapted(base: Path, adapter: Path, *, dtype: Any, device: str, dequantize: bool = False, **changes: Any) -> Any:
    """The saved adapter on the base model that it was trained on, through the libraries alone.

    It is on the CPU, unless it is quantized, which needs `device`. `changes` are to the base model's config.
    """
    import peft
    import transformers

    require_same_base(adapter, base)
    is_classifier = read_json(adapter / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
    kind: Any = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    config, options = load_config(base), {"trust_remote_code": False, "ignore_mismatched_sizes": is_classifier}
    config.update(changes)
    loading: dict[str, Any] = {"dtype": dtype}
    if read_json(adapter / ADAPTER_BASE).get("quantize"):
        loading = {"dtype": "auto", "quantization_config": nf4(torch.float32), "device_map": {"": device}}
    elif getattr(config, "quantization_config", None):
        loading["device_map"] = {"": device}
    model = kind.from_pretrained(base, config=copy.deepcopy(config), **loading, **options)
    if dequantize and getattr(model, "is_quantized", False):
        model = _dequantized(model, config, model.dtype if dtype == "auto" else dtype)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")


def _dequantized(model: Any, config: Any, dtype: torch.dtype) -> Any:
    """An ordinary model on the CPU, with the values that the 4-bit weights stand for."""
    from bitsandbytes.functional import dequantize_4bit

    if not getattr(model, "is_loaded_in_4bit", False):
        raise InputError("an adapter cannot be merged into a model with this quantization.", "use it unmerged.")
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items() if ".weight." not in name}
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32
            weights[name] = dequantize_4bit(weight.data, state).to(dtype).cpu()
    vars(config).pop("quantization_config", None)
    return type(model).from_pretrained(None, config=config, state_dict=weights, dtype=dtype)


def save_merged(base: Path, adapter: Path, folder: Path, *, dtype: Any, device: str, **changes: Any) -> None:
    """Writes the whole model. A 4-bit base is dequantized first: its original weights are not what was trained on."""
    model = adapted(base, adapter, dtype=dtype, device=device, dequantize=True, **changes)
    for layer in model.modules():
        if "lora_A" in layer._modules and type(layer.get_base_layer()) is nn.Linear:
            layer.to(device).merge()  # for a large model, a CPU would take minutes
            layer.cpu()
    whole = model.merge_and_unload()
    whole.generation_config = savable(whole.generation_config) if whole.can_generate() else None
    whole.save_pretrained(folder, max_shard_size=ONE_FILE)


def require_room_for_fp32(parameters: int, fix: str) -> None:
    """Or the kernel would kill the process with no message."""
    if (needed := 5 * parameters) > (total := min([memory_bytes(), *memory_limits()])):
        cause = (
            f"half precision would round the adapter away, and merging in fp32 needs about {needed / 2**30:.0f} GiB "
        )
        raise KilnError(f"{cause}of RAM, where this machine has {total / 2**30:.0f} GiB.", fix)
