"""Opens and validates a finished run's folder. Imports no torch."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.data.tables import Layout
from kiln.errors import InputError
from kiln.run_files import ADAPTER, FORMAT, MODEL, SETTINGS, WEIGHTS, read_json
from kiln.settings.declaration import CLASSIFICATION, LANGUAGE_MODELING, MULTI_LABEL, REGRESSION
from kiln.system.environment.platform_disks import run_named

OWN = "own"
_WITH_LABELS = (CLASSIFICATION, REGRESSION, MULTI_LABEL)
_KEYS = {
    **{f"image-{name}": {"model", "classes", "image_size", "centre_crop", "mean", "std"} for name in _WITH_LABELS},
    **{f"text-{name}": {"classes", "max_length"} for name in _WITH_LABELS},
    **{name: {"max_length"} for name in LANGUAGE_MODELING},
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
    def takes_images(self) -> bool:
        return self.task.startswith("image-")

    @property
    def takes_pairs(self) -> bool:
        return "pair_column" in self.description

    @property
    def is_merged(self) -> bool:
        """False if it holds a LoRA adapter alone."""
        return self.description.get("merged", True)

    @property
    def objective(self) -> str:
        return self.task.removeprefix("image-").removeprefix("text-")

    def like_its_data(self, layout: Layout) -> Layout:
        """The layout that prefers the columns of the training data."""
        described, label = self.description, self.description.get("label_column")
        is_one_hot = label == ", ".join(described.get("classes", ()))
        return replace(
            layout,
            usual_text=described.get("text_column") or described.get("image_column"),
            usual_pair=described.get("pair_column"),
            usual_label=label,
            usual_one_hot=tuple(described["classes"]) if is_one_hot else (),
            pairs=self.takes_pairs,
            spaced_labels=not any(" " in name for name in described.get("classes", ())),
        )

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
    weights = WEIGHTS if read_json(folder / MODEL).get("merged", True) else ADAPTER
    if lacking := [name for name in (MODEL, weights) if name not in present]:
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
