"""Describes a model that is no run as a run describes itself: a model folder, a name on the hub, or a PEFT adapter."""

import re
from pathlib import Path
from typing import Any

import safetensors

from kiln.errors import InputError
from kiln.inference.trained_run import TrainedRun, is_description
from kiln.run_files import CHAT_TEMPLATE, MODEL, WEIGHTS, read_json
from kiln.settings.declaration import CAUSAL_LM, CLASSIFICATION, MULTI_LABEL, REGRESSION, SFT
from kiln.tasks.models import find_architecture, from_timm, hub_requests, is_image_model, local, transformers_files
from kiln.tasks.models.failures import first_line
from kiln.tasks.models.hub import _cached, _require_hub_name, snapshot
from kiln.tasks.models.transformers_files import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG
from kiln.tasks.objectives import OBJECTIVES

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HEAD = re.compile(r"\.(classifier|score|classification_head|logits_proj)(\.(?!lora_)\w+)*\.weight$")


def open_published(name: str) -> TrainedRun:
    folder = local.folder_named(name)
    if is_image_model(noted := local.noted_model(folder) if folder and local.has_note(folder) else name) and not (
        folder and noted == name and (folder / CONFIG).exists()
    ):
        return TrainedRun(folder or Path(), _of_image_model(name), published_as=name)
    folder = folder or _downloaded(name)
    adapter = folder if _is_adapter({path.name for path in folder.iterdir()}) else None
    if not is_description(described := read_json(folder / MODEL)):  # `kiln export --hub` uploads a run's own
        described = _of_text_model(name, folder, adapter)
    return TrainedRun(folder, described, published_as=name, adapter=adapter)


def base_of(adapter: Path) -> str:
    """The name or the folder of the model that it adapts."""
    if not (base := read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")):
        cause = f"{adapter / ADAPTER_CONFIG} is missing or damaged, or names no base model."
        raise InputError(cause, "copy it again, or set its base_model_name_or_path.")
    if local.looks_like_path(base := str(base)) and not local.folder_named(base):
        cause = f"the adapter in {adapter} needs its base model {base}, which is not on this machine."
        raise InputError(cause, f"put it there, or change base_model_name_or_path in {adapter / ADAPTER_CONFIG}.")
    return base


def adapter_shapes(adapter: Path) -> dict[str, list[int]]:
    """By the weights' names in the base model."""
    import torch

    try:
        if (file := adapter / ADAPTER_WEIGHTS[0]).exists() or not (adapter / ADAPTER_WEIGHTS[1]).exists():
            with safetensors.safe_open(file, "pt") as saved:
                shapes = {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118
        else:
            weights = torch.load(adapter / ADAPTER_WEIGHTS[1], "meta", weights_only=True)
            shapes = {name: list(weight.shape) for name, weight in weights.items()}
    except Exception as error:  # unpickling raises many types
        raise InputError(f"cannot read the adapter in {adapter}: {first_line(error)}", "copy it again.") from None
    return {name.removeprefix("base_model.model.").replace(".base_layer.", "."): it for name, it in shapes.items()}


def tokenizer_folder(folder: Path, base: Path) -> Path:
    """An adapter's own tokenizer may have another chat template than its base model's, and more tokens."""
    return folder if transformers_files.has_tokenizer([path.name for path in folder.iterdir()]) else base


def _is_adapter(files: set[str]) -> bool:
    return ADAPTER_CONFIG in files and not transformers_files.weights_file(files)


def _downloaded(name: str) -> Path:
    """Without a whole text model's weights, which are fetched when it is loaded."""
    _require_hub_name(name)
    if cached := _cached(name, MODEL) or _cached(name, ADAPTER_CONFIG):
        return cached.parent
    if _cached(name, CONFIG):
        return snapshot(name, weights=False)
    try:
        listed = hub_requests.list_files(name)
    except InputError as error:
        raise InputError(f"there is no folder {name}, and {error.cause}", error.fix) from None
    if _is_adapter(listed):
        weights = [file for file in ADAPTER_WEIGHTS if file in listed][:1]
        wanted = [*transformers_files.tokenizer_files(listed), CONFIG, *weights, MODEL, ADAPTER_CONFIG]
    elif MODEL in listed and CONFIG not in listed:
        wanted = [WEIGHTS, MODEL]
    else:
        wanted = [GENERATION_CONFIG, CONFIG, MODEL]
        snapshot(name, weights=False)
    # The files that mark the download as whole come last.
    return [hub_requests.download(name, file) for file in dict.fromkeys(wanted) if file in listed][-1].parent


def _of_text_model(name: str, folder: Path, adapter: Path | None) -> dict[str, Any]:
    base = snapshot(base_of(adapter) if adapter else name, weights=False)
    config = read_json(folder / CONFIG) or read_json(base / CONFIG)
    kind = " ".join(config.get("architectures") or ["a model with no head"])
    stated = read_json(folder / ADAPTER_CONFIG).get("task_type") if adapter else None
    # A model that also takes images is named like an encoder-decoder.
    generates = re.search("ForCausalLM|LMHeadModel|ForConditionalGeneration", kind)
    if stated == "CAUSAL_LM" or (not stated and generates and not config.get("is_encoder_decoder")):
        words = tokenizer_folder(folder, base)
        has_template = (words / CHAT_TEMPLATE).exists() or read_json(words / TOKENIZER_CONFIG).get("chat_template")
        return {"task": SFT if has_template else CAUSAL_LM, "model": name}
    if stated != "SEQ_CLS" and (stated or "ForSequenceClassification" not in kind):
        what = f"an adapter for {stated}" if stated else kind
        cause = f"{name} is {what}, which is neither a text classifier nor a causal language model."
        raise InputError(cause, "choose one of those, or a timm model; train --model fine-tunes a text encoder.")
    labels = config.get("id2label") or {}
    count = len(labels) or config.get("num_labels", 2)
    if adapter:  # PEFT saves the new head, but not the names of its classes
        sizes = [shape[0] for weight, shape in adapter_shapes(adapter).items() if _HEAD.search(f".{weight}")]
        count = min(sizes, default=count)
    classes = [labels[number] for number in sorted(labels, key=int)]
    if not len(classes) == len(set(classes)) == count:
        classes = [f"LABEL_{number}" for number in range(count)]
    is_multi_label = config.get("problem_type") == OBJECTIVES[MULTI_LABEL].problem_type
    objective = REGRESSION if count == 1 else MULTI_LABEL if is_multi_label else CLASSIFICATION
    return {"task": f"text-{objective}", "model": name, "classes": classes}


def _of_image_model(name: str) -> dict[str, Any]:
    found = find_architecture(name, pretrained=True)
    if not (descriptions := from_timm.imagenet_classes(found.name)):
        cause = f"the classes of {name} are not known: among published image models, only timm's for ImageNet are."
        raise InputError(cause, f"fine-tune it first: train --model {name} --data …")
    return {
        "task": f"image-{CLASSIFICATION}",
        "model": name,
        "classes": list(descriptions),
        "class_names": [text.partition(",")[0] for text in descriptions.values()],
        "image_size": found.image_size,
        "centre_crop": found.center,
        "mean": found.mean,
        "std": found.std,
    }
