"""An earlier run on images, as the model to start from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from kiln.errors import InputError
from kiln.run_files import MODEL, SETTINGS, WEIGHTS, read_json
from kiln.tasks.models.head import are_same_classes
from kiln.tasks.models.output_layers import output_layers


def description_of(folder: Path) -> dict[str, Any] | None:
    """None if the folder is no run."""
    if not (described := read_json(folder / MODEL)) and not (folder / SETTINGS).exists():
        return None
    if not described or not (folder / WEIGHTS).exists():
        raise InputError(f"the run in {folder} has not finished.", "run its train command again, and let it finish.")
    if not str(described.get("task")).startswith("image-"):
        raise InputError(f"{folder} is not a run on images.", "choose a model for images.")
    return described


def load_into(model: nn.Module, folder: Path, classes: Sequence[str]) -> bool:
    """Returns whether the output layer was loaded too, which it is for the same classes."""
    keeps_head, state = are_same_classes(read_json(folder / MODEL)["classes"], classes), model.state_dict()
    layers = [] if keeps_head else output_layers(model, len(classes))
    new = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    try:
        saved = safetensors.torch.load_file(folder / WEIGHTS)
        state.update({name: saved[name] for name in state if not name.startswith(new)})
        model.load_state_dict(state)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {folder / WEIGHTS}: {error}.", "copy the run folder again.") from None
    except (KeyError, RuntimeError) as error:
        cause = f"{folder / WEIGHTS} does not fit this model: {' '.join(str(error).split())[:200]}"
        raise InputError(cause, "use the --image-size and the container image that trained it.") from None
    return keeps_head
