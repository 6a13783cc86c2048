"""Opens and validates a finished run's folder. Imports no torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.run_files import FORMAT, MODEL, SETTINGS, WEIGHTS
from kiln.system.environment.platform_disks import run_named

IMAGES = "image-classification"
TEXT_CLASSIFIER = "text-classification"
LANGUAGE_MODEL = "causal-lm"
OWN = "own"

_KEYS = {
    IMAGES: {"model", "classes", "image_size", "centre_crop", "mean", "std"},
    TEXT_CLASSIFIER: {"classes", "max_length"},
    LANGUAGE_MODEL: {"max_length"},
    OWN: set(),
}
COPY_AGAIN = "copy the whole run folder again, or train again."


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    description: dict[str, Any]
    """The content of model.json."""

    @property
    def task(self) -> str:
        return self.description["task"]

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS

    def settings(self) -> dict[str, Any]:
        return _read(self.folder / SETTINGS)


def open_run(folder: Path) -> TrainedRun:
    _require_finished(folder := run_named(folder))
    description = _read(folder / MODEL)
    task = str(description.get("task"))
    if description.get("format", FORMAT) != FORMAT or task not in _KEYS:
        cause = f"{folder / MODEL} describes a kind of run that this version does not know."
        raise InputError(cause, "use the container image that trained it.")
    if lacking := _KEYS[task] - description.keys():
        raise InputError(f"{folder / MODEL} lacks {', '.join(sorted(lacking))}.", COPY_AGAIN)
    return TrainedRun(folder, description)


def _require_finished(folder: Path) -> None:
    where = "pass the folder that train wrote: its --out, by default under runs/."
    try:
        present = {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"there is no run folder {folder}.", where) from None
    except OSError as error:
        raise InputError(f"cannot open {folder}: {error.strerror}.", where) from None
    if not present & {MODEL, SETTINGS}:
        raise InputError(f"{folder} is not a run folder.", where)
    if lacking := [name for name in (MODEL, WEIGHTS) if name not in present]:
        cause = f"the run in {folder} has not finished: it has no {lacking[0]}."
        raise InputError(cause, "run the same train command again, and let it finish.")


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except PermissionError:
        raise InputError(f"cannot read {path}.", f"let user {os.getuid()} read it.") from None
    except (OSError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InputError(f"{path} is missing or damaged.", COPY_AGAIN)
    return document
