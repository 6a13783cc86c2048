"""Describes a model that is no run as a run describes itself: a model folder, a name on the hub, or a PEFT adapter."""

import re
from pathlib import Path
from typing import Any

import safetensors

from kiln.errors import InputError, KilnError
from kiln.inference.trained_run import TrainedRun, is_description
from kiln.run_files import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CHAT_TEMPLATE,
    MODEL,
    SETTINGS,
    WEIGHTS,
    read_json,
)
from kiln.settings.objectives import CAUSAL_LM, CLASSIFICATION, MULTI_LABEL, REGRESSION, SFT
from kiln.tasks.models import find_architecture, from_timm, hub_requests, is_image_model, local, transformers_files
from kiln.tasks.models.failures import first_line
from kiln.tasks.models.hub import _cached, _require_hub_name, base_name, snapshot
from kiln.tasks.models.transformers_files import CONFIG, TOKENIZER_CONFIG
from kiln.tasks.objectives import OBJECTIVES

_PICKLED = "adapter_model.bin"
_HEAD = re.compile(r"\.(classifier|score|classification_head|logits_proj)(\.(?!lora_)\w+)*\.weight$")


def open_published(name: str) -> TrainedRun:
    folder = local.folder_named(name)
    noted = local.noted_model(folder) if folder and local.has_note(folder) else None
    # A text model's folder may happen to be called resnet18.
    if is_image_model(noted or name) and (noted or not folder or not (folder / CONFIG).exists()):
        return TrainedRun(folder or Path(), _of_image_model(name), published_as=name)
    folder = folder or _downloaded(name)
    adapter = folder if _is_adapter({path.name for path in folder.iterdir()}) else None
    if not is_description(described := read_json(folder / MODEL)):  # `kiln export --hub` uploads a run's own
        described = _of_text_model(name, folder, adapter)
    return TrainedRun(folder, described, published_as=name, adapter=adapter)


def base_of(adapter: Path) -> str:
    """The name or the folder of the model that it adapts."""
    if local.looks_like_path(base := base_name(adapter)) and not local.folder_named(base):
        cause = f"the adapter in {adapter} needs its base model {base}, which is not on this machine."
        raise InputError(cause, f"put it there, or change base_model_name_or_path in {adapter / ADAPTER_CONFIG}.")
    return base


def adapter_weights(adapter: Path) -> Path:
    is_old = (adapter / _PICKLED).exists() and not (adapter / ADAPTER_WEIGHTS).exists()
    return adapter / (_PICKLED if is_old else ADAPTER_WEIGHTS)


def quantization_of(run: TrainedRun) -> str | None:
    """The --quantize that its adapter was trained with. On the original weights it would be another model."""
    known = (run.adapter and read_json(run.adapter / ADAPTER_BASE)) or read_json(run.folder / SETTINGS)
    return known.get("quantize") if run.adapter else None


def adapter_shapes(adapter: Path) -> dict[str, list[int]]:
    """By the weights' names in the base model."""
    import torch

    try:
        if (file := adapter_weights(adapter)).name != _PICKLED:
            with safetensors.safe_open(file, "pt") as saved:
                shapes = {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118
        else:
            weights = torch.load(file, "meta", weights_only=True)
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
    if config := _cached(name, ADAPTER_CONFIG) or _cached(name, CONFIG):
        if config.name == CONFIG:
            return snapshot(name, weights=False)
        if adapter_weights(config.parent).exists():
            return config.parent
    elif (described := _cached(name, MODEL)) and _cached(name, WEIGHTS):
        return described.parent
    try:
        listed = hub_requests.list_files(name)
    except KilnError as error:
        raise type(error)(f"there is no folder {name}, and {error.cause}", error.fix) from None
    if _is_adapter(listed):
        weights = ADAPTER_WEIGHTS if ADAPTER_WEIGHTS in listed else _PICKLED
        wanted = [*transformers_files.tokenizer_files(listed), weights, ADAPTER_BASE, MODEL, ADAPTER_CONFIG, CONFIG]
    elif MODEL in listed and CONFIG not in listed:
        wanted = [WEIGHTS, MODEL]
    else:
        if MODEL in listed:  # first, since the config marks the download as whole
            hub_requests.download(name, MODEL)
        return snapshot(name, weights=False)
    return [hub_requests.download(name, file) for file in wanted if file in listed][-1].parent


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
