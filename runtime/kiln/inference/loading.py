"""Loads a model for inference. A run needs only its folder and, if it is not merged, its base model."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.errors import InputError
from kiln.inference.published import adapter_shapes, base_of, quantization_of, tokenizer_folder
from kiln.inference.trained_run import COPY_AGAIN, TrainedRun
from kiln.run_files import SETTINGS, read_json
from kiln.settings.objectives import LANGUAGE_MODELING
from kiln.tasks import Task
from kiln.tasks.custom import load_task
from kiln.tasks.models import find_architecture, find_published, lora
from kiln.tasks.models.failures import first_line
from kiln.tasks.models.hub import require_same_base, snapshot
from kiln.tasks.models.transformers_files import GENERATION_CONFIG, load_config
from kiln.tasks.objectives import OBJECTIVES, Objective
from kiln.tasks.packages import require_packages
from kiln.tasks.text.attention import avoid_cudnn_attention
from kiln.tasks.text.text_model import quiet
from kiln.utils.imports import importing
from kiln.utils.phases import phase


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
    require_packages("text", "transformers", *["peft"] * bool(run.adapter))
    if run.adapter and not read_json(run.folder / SETTINGS).get("pretrained", True):
        cause = f"{run.folder} holds only an adapter, and its base model was not saved: --no-pretrained made it random."
        raise InputError(cause, "train again, with --fresh and without --no-merge.")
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
