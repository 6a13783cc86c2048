"""Loads a run's model or a published one for inference."""

import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.console import importing, phase
from kiln.data.tables.conversation import Conversation
from kiln.errors import InputError
from kiln.hub import (
    CONFIG,
    GENERATION_CONFIG,
    adapter_weights,
    base_name,
    download_for_inference,
    folder_named,
    has_chat_template,
    has_note,
    has_tokenizer,
    is_adapter,
    load_config,
    looks_like_path,
    noted_model,
    require_same_base,
    snapshot,
)
from kiln.inference.trained_run import COPY_AGAIN, TrainedRun, is_description
from kiln.run_files import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL,
    SETTINGS,
    WEIGHTS,
    read_json,
)
from kiln.settings.specs import CAUSAL_LM, CLASSIFICATION, LANGUAGE_MODELING, MULTI_LABEL, REGRESSION, SFT
from kiln.tasks import Task
from kiln.tasks.builtin import load_task
from kiln.tasks.causal_lm.template import ChatTemplate
from kiln.tasks.models import find_architecture, find_published, is_image_model, lora
from kiln.tasks.models.layers import avoid_cudnn_attention, first_line, require_packages
from kiln.tasks.models.text_model import length_limit, quiet
from kiln.tasks.models.vision import imagenet_classes
from kiln.tasks.objectives import OBJECTIVES, Objective
from kiln.tasks.task import overrides

_HEAD = re.compile(r"\.(classifier|score|classification_head|logits_proj)(\.(?!lora_)\w+)*\.weight$")


def open_published(name: str) -> TrainedRun:
    folder = folder_named(name)
    noted = noted_model(folder) if folder and has_note(folder) else None
    # A text model's folder may happen to be called resnet18.
    if is_image_model(noted or name) and (noted or not folder or not (folder / CONFIG).exists()):
        return TrainedRun(folder or Path(), _of_image_model(name), published_as=name)
    folder = folder or download_for_inference(name)
    adapter = folder if is_adapter({path.name for path in folder.iterdir()}) else None
    if not is_description(described := read_json(folder / MODEL)):  # `kiln export --hub` uploads a run's own
        described = _of_text_model(name, folder, adapter)
    return TrainedRun(folder, described, published_as=name, adapter=adapter)


def base_of(adapter: Path) -> str:
    """The name or the folder of the model that it adapts."""
    if looks_like_path(base := base_name(adapter)) and not folder_named(base):
        cause = f"the adapter in {adapter} needs its base model {base}, which is not on this machine."
        raise InputError(cause, f"put it there, or change base_model_name_or_path in {adapter / ADAPTER_CONFIG}.")
    return base


def require_saved_base(run: TrainedRun) -> None:
    if not read_json(run.folder / SETTINGS).get("pretrained", True):
        cause = f"{run.folder} holds only an adapter, and its base model was not saved: --no-pretrained made it random."
        raise InputError(cause, "train again, with --fresh and without --no-merge.")


def quantization_of(run: TrainedRun) -> str | None:
    """The --quantize that its adapter was trained with. On the original weights it would be another model."""
    known = (run.adapter and read_json(run.adapter / ADAPTER_BASE)) or read_json(run.folder / SETTINGS)
    return known.get("quantize") if run.adapter else None


def adapter_shapes(adapter: Path) -> dict[str, list[int]]:
    """By the weights' names in the base model."""
    import torch

    try:
        if (file := adapter_weights(adapter)).name == ADAPTER_WEIGHTS:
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
    return folder if has_tokenizer([path.name for path in folder.iterdir()]) else base


def _of_text_model(name: str, folder: Path, adapter: Path | None) -> dict[str, Any]:
    base = snapshot(base_of(adapter) if adapter else name, weights=False)
    config = read_json(folder / CONFIG) or read_json(base / CONFIG)
    kind = " ".join(config.get("architectures") or ["a model with no head"])
    stated = read_json(folder / ADAPTER_CONFIG).get("task_type") if adapter else None
    # A model that also takes images is named like an encoder-decoder.
    generates = re.search("ForCausalLM|LMHeadModel|ForConditionalGeneration", kind)
    if stated == "CAUSAL_LM" or (not stated and generates and not config.get("is_encoder_decoder")):
        return {"task": SFT if has_chat_template(tokenizer_folder(folder, base)) else CAUSAL_LM, "model": name}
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
    if not (descriptions := imagenet_classes(found.name)):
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


def with_weights(model: nn.Module, run: TrainedRun) -> nn.Module:
    try:
        saved = safetensors.torch.load_file(run.weights)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {run.weights}: {error}.", COPY_AGAIN) from None
    # The model's own dictionary carries its layers' versions, without which MNASNet refuses to load.
    state = model.state_dict()
    state.clear()
    state.update(saved)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = f"{run.weights} does not match the model: {str(error).splitlines()[1].strip()[:200]}"
        raise InputError(cause, "use the code and the container image that trained it.") from None
    return model.eval()


def load_own_model(task: Task, run: TrainedRun) -> nn.Module:
    """The saved model of a custom task: from its `load_model`, or else built and given the saved weights."""
    if overrides(task, "load_model") and (model := task.load_model(run.folder)) is not None:
        return model.eval()
    if WEIGHTS not in run.description.get("files", [WEIGHTS]):
        cause = f"the task's save_model has written no {WEIGHTS} to {run.folder}."
        raise InputError(cause, "give the task a method load_model(self, folder) that reads its files.")
    return with_weights(task.build_model(), run)


def task_of(run: TrainedRun) -> Task:
    """For a run of a custom task."""
    file = run.settings().get("task")
    fix = f'put the task in a file, and that file\'s path under "task" in {run.folder / "settings.json"}.'
    if not file:
        raise InputError(f"the task of {run.folder} was not defined in a file, so its model cannot be built.", fix)
    if not Path(file).is_file():
        raise InputError(f"the task of {run.folder} was in {file}, which does not exist.", fix)
    return load_task(Path(file))


def objective_of(run: TrainedRun) -> Objective:
    return OBJECTIVES[run.objective](run.description.get("classes", ()), run.description)


@importing()
@phase("loading the model")
def load_image_model(run: TrainedRun) -> nn.Module:
    described = run.description
    if not run.knows_its_data:
        architecture = find_architecture(run.name, pretrained=True)
        return architecture.build(len(described["classes"]), described["image_size"]).eval()
    architecture = find_published(described["model"], pretrained=False)
    return with_weights(architecture.build(len(described["classes"]), described["image_size"]), run)


def normalized(pixels: Tensor, run: TrainedRun) -> Tensor:
    """Converts a uint8 NHWC batch to the model's normalized NCHW input."""
    mean, std = (torch.tensor(run.description[key], device=pixels.device) for key in ("mean", "std"))
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@importing()
@phase("loading the model")
def load_text_model(
    run: TrainedRun, *, dtype: torch.dtype | str = torch.float32, device: str = "cpu"
) -> tuple[Any, Any]:
    """The model and its tokenizer. `device` spares the host a copy, where accelerate is installed."""
    require_packages("text", "transformers")
    if run.adapter:
        require_packages("text", "peft")
        require_saved_base(run)
    source = base_of(run.adapter) if run.adapter else run.published_as
    folder, fix = snapshot(source) if source else run.folder, "copy it again." if run.published_as else COPY_AGAIN
    if run.adapter:
        require_same_base(run.adapter, folder)
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        config = load_config(folder.absolute())
        import transformers

        avoid_cudnn_attention()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_folder(run.folder, folder).absolute(),
            padding_side=run.description.get("padding_side", "right"),
            **options,
        )
        kind: Any = transformers.AutoModelForCausalLM
        if run.task not in LANGUAGE_MODELING:
            kind = transformers.AutoModelForSequenceClassification
            if run.adapter:
                config.num_labels, options["ignore_mismatched_sizes"] = len(run.description["classes"]), True
        options |= {"device_map": {"": device}} if device != "cpu" and find_spec("accelerate") else {}
        if quantization_of(run):
            require_packages("chat", "bitsandbytes")
            computed_in: Any = config.dtype if dtype == "auto" else dtype
            options |= {"quantization_config": lora.nf4(computed_in or torch.float32), "device_map": {"": device}}
        model, report = kind.from_pretrained(
            folder.absolute(), config=config, dtype=dtype, output_loading_info=True, **options
        )
        if run.adapter and model.can_generate() and (run.folder / GENERATION_CONFIG).exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(run.folder.absolute())
    except (OSError, ValueError, RuntimeError, ImportError, safetensors.SafetensorError) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        raise InputError(f"cannot load the model in {folder}: {first_line(error)}", fix) from None
    new = {*report["missing_keys"], *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])}
    if run.adapter:
        add_adapter(model, run.adapter, new_weights=new)
    elif new:  # Transformers has left them at random
        raise InputError(f"the weights in {folder} lack {min(new)}.", fix)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers would create an empty tokenizer
        raise InputError(f"{run.name} lacks its tokenizer's vocabulary.", fix)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes' repacking fails for some widths
            vars(module)["support_avx512bf16_for_cpu"] = False
    _settle_padding(model, tokenizer, run.name)
    return model.eval(), tokenizer


def add_adapter(model: Any, adapter: Path, *, new_weights: Collection[str]) -> None:
    """In place, and unmerged: merging into bf16 would round it away.

    `new_weights` are those that the base model lacks, which the adapter must have.
    """
    import peft

    shapes, embeddings = adapter_shapes(adapter), model.get_input_embeddings()
    if lacking := [name for name in new_weights if name not in shapes]:
        cause = f"neither the adapter in {adapter} nor its base model has {min(lacking)}."
        raise InputError(cause, "train it with that layer in PEFT's modules_to_save.")
    fix = "check its base_model_name_or_path, in adapter_config.json; or copy it again."
    name = next(name for name, module in model.named_modules() if module is embeddings)
    try:
        with quiet():
            if (saved := shapes.get(f"{name}.weight")) and saved[0] != len(embeddings.weight):  # tokens were added
                model.resize_token_embeddings(saved[0], mean_resizing=False)
            config = peft.PeftConfig.from_pretrained(str(adapter))
            if config.is_prompt_learning:
                cause = f"{adapter} holds a learned prompt, and only adapters of a model's layers are supported."
                raise InputError(cause, "load it with peft.PeftModel.from_pretrained.")
            wrapped: Any = peft.get_peft_model(model, config)
            report = wrapped.load_adapter(str(adapter), "default", torch_device=str(model.device))
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        said = " ".join(str(error).split())[:300]
        raise InputError(f"cannot load the adapter in {adapter}: {said}", fix) from None
    if odd := [*report.unexpected_keys, *report.missing_keys]:  # PEFT would go on without them
        raise InputError(f"the adapter in {adapter} does not fit its base model: only one has {odd[0]}.", fix)


def _settle_padding(model: Any, tokenizer: Any, name: str) -> None:
    """A decoder's classifier finds a text's end by the config's padding token."""
    config, size = model.config.get_text_config(), getattr(model.config.get_text_config(), "vocab_size", len(tokenizer))
    candidates = tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id
    if (token := next((each for each in candidates if each is not None and each < size), None)) is None:
        cause = f"the tokenizer of {name} has no padding, EOS or unknown token in the model's vocabulary."
        raise InputError(cause, "save a copy with tokenizer.pad_token set to one of its tokens.")
    tokenizer.pad_token_id = model.config.pad_token_id = config.pad_token_id = token


def load_on(run: TrainedRun, device: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    # A large model may fit in GPU memory only in the dtype that it was saved in.
    model, tokenizer = load_text_model(run, dtype=torch.float32 if device == "cpu" else "auto", device=device)
    return model.to(device), tokenizer


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    published = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(published if isinstance(published, list) else [published])} - {None})


def room_for_prompts(model: Any, tokenizer: Any, max_new_tokens: int) -> int:
    positions = length_limit(model.config, tokenizer) or 2**31
    if max_new_tokens >= positions:
        cause = f"--max-new-tokens {max_new_tokens} leaves no room for a prompt: the model takes {positions} tokens."
        raise InputError(cause, f"use a smaller value, such as --max-new-tokens {positions // 2}.")
    return positions - max_new_tokens


def answer_tokens(model: Any, tokenizer: Any, at_least: int = 0) -> int:
    """The default of --max-new-tokens for a chat model."""
    return min(max(512, at_least), (length_limit(model.config, tokenizer) or 2**31) // 2)


def prompt_ids(template: ChatTemplate, conversation: Conversation) -> list[int]:
    text = template.render(template.adapted(conversation), add_generation_prompt=True)
    return template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def template_of(run: TrainedRun, tokenizer: Any) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise InputError(f"{run.name} has no chat template.", "use a chat model, or kiln predict.")
    return ChatTemplate(tokenizer, tokenizer.get_chat_template())
