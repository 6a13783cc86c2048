"""Loads a finished run's model, using only its run folder and, if it is not merged, its base model."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from kiln.errors import InputError
from kiln.inference.trained_run import COPY_AGAIN, TrainedRun
from kiln.run_files import ADAPTER, SETTINGS, read_json
from kiln.settings.declaration import LANGUAGE_MODELING
from kiln.system.environment import turn_hub_kernels_off
from kiln.tasks import Task
from kiln.tasks.custom import load_task
from kiln.tasks.models import find_published, lora
from kiln.tasks.models.failures import first_line
from kiln.tasks.models.hub import snapshot
from kiln.tasks.objectives import OBJECTIVES, Objective
from kiln.tasks.packages import require_packages
from kiln.tasks.text.attention import avoid_cudnn_attention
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
    turn_hub_kernels_off()  # also in a process that did not start at one of the entry points
    import transformers

    avoid_cudnn_attention()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_language_model = run.task in LANGUAGE_MODELING
    kind: Any = (
        transformers.AutoModelForCausalLM if is_language_model else transformers.AutoModelForSequenceClassification
    )
    folder, options = run.folder.absolute(), {"local_files_only": True, "trust_remote_code": False}
    try:
        side = run.description.get("padding_side", "right")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side, **options)
        placed = {"dtype": dtype} | (
            {"device_map": {"": device}} if device != "cpu" and find_spec("accelerate") else {}
        )
        if run.is_merged:
            model, report = kind.from_pretrained(folder, output_loading_info=True, **placed, **options)
        else:
            model, report = _with_adapter(run, placed), {"missing_keys": ()}
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load the model in {run.folder}: {first_line(error)}", COPY_AGAIN) from None
    if report["missing_keys"]:  # Transformers would silently initialize them at random
        raise InputError(f"{run.weights} lacks {min(report['missing_keys'])}.", COPY_AGAIN)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers would create an empty tokenizer
        raise InputError(f"{run.folder} lacks its tokenizer's vocabulary.", COPY_AGAIN)
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model.eval(), tokenizer


def _with_adapter(run: TrainedRun, options: dict[str, Any]) -> Any:
    import transformers

    require_packages("text", "peft")
    if not (base := read_json(run.folder / ADAPTER / "adapter_config.json").get("base_model_name_or_path")):
        raise InputError(f"{run.folder / ADAPTER} lacks its adapter_config.json.", COPY_AGAIN)
    if not read_json(run.folder / SETTINGS).get("pretrained", True):
        cause = f"{run.folder} holds only an adapter, and its base model was not saved: --no-pretrained made it random."
        raise InputError(cause, "train again, with --fresh and without --no-merge.")
    model = lora.merged(snapshot(base), run.folder.absolute() / ADAPTER, **options)
    model.generation_config = transformers.GenerationConfig.from_pretrained(run.folder.absolute())
    return model
