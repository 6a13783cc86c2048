"""A trained model as its folder describes it, and the form of its predictions. It imports no torch."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.console import on_one_line, printable
from kiln.data.tables import Layout, Row
from kiln.errors import InputError
from kiln.run_files import ADAPTER, FORMAT, MODEL, SETTINGS, WEIGHTS, read_json
from kiln.settings.specs import (
    LANGUAGE_MODELING,
    WITH_LABELS,
    Target,
    target_of,
)
from kiln.system.environment import run_named

OWN = "own"
_KEYS = {
    **{f"image-{name}": {"model", "classes", "image_size", "centre_crop", "mean", "std"} for name in WITH_LABELS},
    **{f"text-{name}": {"classes", "max_length"} for name in WITH_LABELS},
    **{name: {"max_length"} for name in LANGUAGE_MODELING},
    OWN: set(),
}
COPY_AGAIN = "copy the whole run folder again, or train again."
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    description: dict[str, Any]
    """The content of model.json."""
    published_as: str | None = None
    """The name of a model that is no run. Its description has only what its files say."""
    adapter: Path | None = None
    """The folder of its PEFT adapter, if it has no whole weights."""

    @property
    def name(self) -> str:
        return self.published_as or str(self.folder)

    @property
    def knows_its_data(self) -> bool:
        """Whether it says what it was trained on, such as pairs of texts."""
        return not self.published_as or "format" in self.description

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
        return self.adapter is None

    @property
    def objective(self) -> str:
        return self.task.removeprefix("image-").removeprefix("text-")

    @property
    def target(self) -> Target | None:
        return target_of(self.objective)

    def like_its_data(self, layout: Layout) -> Layout:
        """The layout that prefers the columns of the training data."""
        if not self.knows_its_data:
            return layout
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

    def with_class_names(self) -> "TrainedRun":
        """ImageNet's classes with their English names, which alone are not unique."""
        if not (names := self.description.get("class_names")):
            return self
        classes = [f"{synset} {name}" for synset, name in zip(self.description["classes"], names, strict=True)]
        return replace(self, description=self.description | {"classes": classes})

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS

    def settings(self) -> dict[str, Any]:
        return _read(self.folder / SETTINGS)


@dataclass(frozen=True)
class Prediction:
    row: Row
    fields: dict[str, Any]
    """From the objective's `predict`; or `text`, which a language model has generated after the prompt."""
    continues_input: bool = True
    is_cut_off: bool = False

    @property
    def answer(self) -> str:
        if "labels" in self.fields:
            return ",".join(self.fields["labels"])
        return (
            f"{self.fields['value']:.7g}"
            if "value" in self.fields
            else str(self.fields.get("label", self.fields.get("text")))
        )

    def to_json(self) -> dict[str, Any]:
        given = {"id": self.row.id, "input": self.row.text, "pair": self.row.pair}
        return {key: value for key, value in given.items() if value is not None} | self.fields

    def among_others(self) -> str:
        """As `str`, but a chat answer of several lines is marked where it begins and ends."""
        if self.continues_input or "\n" not in self.answer:
            return str(self)
        prompt = self.row.text[:_SHOWN_CHARACTERS] + ("…" if len(self.row.text) > _SHOWN_CHARACTERS else "")
        return f"--- answer to: {on_one_line(prompt)}\n{self}\n--- end"

    def __str__(self) -> str:
        if "text" in self.fields:
            return printable((self.row.text if self.continues_input else "") + self.fields["text"])
        sure = [f"{self.fields['probability']:.4f}"] if "probability" in self.fields else []
        return "\t".join(map(on_one_line, [self.answer, *sure, self.row.text, *filter(None, [self.row.pair])]))


def is_run(folder: Path) -> bool:
    """A copy of what `kiln export --hub` has uploaded has a model.json too, but lists no files in it."""
    is_uploaded = is_description(described := read_json(folder / MODEL)) and "files" not in described
    return os.path.lexists(folder / SETTINGS) or (os.path.lexists(folder / MODEL) and not is_uploaded)


def is_description(found: dict[str, Any]) -> bool:
    task = str(found.get("task"))
    return found.get("format") == FORMAT and task in _KEYS and _KEYS[task] <= found.keys()


def open_run(folder: Path) -> TrainedRun:
    _require_finished(folder := run_named(folder))
    description = _read(folder / MODEL)
    task = str(description.get("task"))
    if description.get("format", FORMAT) != FORMAT or task not in _KEYS:
        cause = f"{folder / MODEL} describes a kind of run that this version does not know."
        raise InputError(cause, "use the container image that trained it.")
    if lacking := _KEYS[task] - description.keys():
        raise InputError(f"{folder / MODEL} lacks {', '.join(sorted(lacking))}.", COPY_AGAIN)
    return TrainedRun(folder, description, adapter=None if description.get("merged", True) else folder / ADAPTER)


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
    described = read_json(folder / MODEL)
    weights = WEIGHTS if described.get("merged", True) else ADAPTER
    if described.get("task") == OWN and WEIGHTS not in described.get("files", [WEIGHTS]):
        return  # its own save_model has written other files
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
