"""Builds the task that scores a model on one dataset, which is the task's `val_set`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kiln.data.chat_detection import chat_objective
from kiln.data.discovery import DataPaths
from kiln.data.indexing import IndexedData, layout_of, text_layout
from kiln.data.overview import some
from kiln.data.splits import Split
from kiln.data.tables.layout import DETECT_FOR_CHAT_MODEL, Row
from kiln.data.text.index import key_of_row
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.index import index_image_data
from kiln.data.vision.transforms import ImageTransform
from kiln.errors import InputError
from kiln.evaluate.subject import Subject, held_out
from kiln.inference.loading import objective_of
from kiln.inference.trained_run import TrainedRun
from kiln.run_files import IDENTITY, read_json
from kiln.settings import Settings
from kiln.settings.objectives import CAUSAL_LM, LANGUAGE_MODELING, REGRESSION
from kiln.system.machine import Machine
from kiln.tasks.causal_lm import datasets as causal_lm
from kiln.tasks.causal_lm.build import placement_on
from kiln.tasks.causal_lm.overview import length_facts, length_rows
from kiln.tasks.causal_lm.task import SEPARATE, LanguageModelTask
from kiln.tasks.models import find_architecture
from kiln.tasks.objectives import OBJECTIVES, Objective, ObjectiveTask
from kiln.tasks.objectives.base import for_training
from kiln.tasks.text.build import text_source, tokenize
from kiln.tasks.text.task import TextTask
from kiln.tasks.text.text_model import TextModel
from kiln.tasks.vision.build import labeled_images
from kiln.tasks.vision.task import ImageTask

Aliases = dict[str, str]
"""Other names of the classes, in lower case."""


@dataclass(frozen=True)
class Scoring:
    task: ObjectiveTask
    data: IndexedData[Any]
    which_rows: str | None
    """Says so, if they are not all."""
    text_model: TextModel | None = None
    conversations: Iterable[Row] = ()
    """Those that are scored, and those that the run's length leaves no answer of."""


def scoring_task(
    subject: Subject, settings: Settings, found: DataPaths, machine: Machine, *, all_rows: bool
) -> Scoring:
    """`found` has the dataset as its training split."""

    def chosen(part: Split) -> tuple[Split, str | None]:
        return (part, None) if all_rows else held_out(subject, settings, found, part)

    is_for_images = (run := subject.run).takes_images
    if is_for_images == (found.kind == "text"):
        own, other = ("images", "text") if is_for_images else ("text", "images")
        raise InputError(f"{subject.name} is a model for {own}, and the data is {other}.", "check --data and --images.")
    if run.task in LANGUAGE_MODELING:
        return _language_model_task(run, settings, found, machine, chosen)
    objective, aliases, described = objective_of(run), _aliases(run), run.description
    settings = replace(settings, objective=objective.name)
    layout = run.like_its_data(layout_of(settings))
    data: IndexedData[Any] = IndexedData(found, objective.name)
    task: ObjectiveTask
    model = None
    if is_for_images:
        bits = index_image_data(data, settings, bits=described.get("bit_depth", ALL_BITS), layout=layout)
        architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
        center = described.get("centre_crop") or (architecture.center if settings.augment in (None, "crop") else 1.0)
        part, which = chosen(_scored(data, objective, aliases, settings))
        images = labeled_images(data.indexes["train"], part, bits)
        view = ImageTransform(size=settings.image_size or architecture.image_size, center=center)
        task = ImageTask(architecture, objective, {"train": images, "val": images}, view=view)
    else:
        data.open_tables(layout)
        model = tokenize(data, settings)
        part, which = chosen(_scored(data, objective, aliases, settings))
        source = text_source(data.indexes["train"], part, model)
        task = TextTask(model, objective, {"train": source, "val": source}, data.tables)
    return Scoring(task, data, which, model)


def precision_for(settings: Settings, machine: Machine, *, is_language_model: bool) -> str:
    """Full precision, so that the scores are those of `kiln predict`; but a language model may not fit a GPU in it."""
    placement = placement_on(machine, settings)
    fits_in_half = is_language_model and placement.device != "cpu" and placement.precision == "bf16"
    return settings.precision or ("bf16" if fits_in_half else "fp32")


def _language_model_task(
    run: TrainedRun,
    settings: Settings,
    found: DataPaths,
    machine: Machine,
    chosen: Callable[[Split], tuple[Split, str | None]],
) -> Scoring:
    name = run.task
    if not run.knows_its_data and not chat_objective(found.train, layout_of(settings), DETECT_FOR_CHAT_MODEL):
        name = CAUSAL_LM
    settings = replace(settings, objective=name, precision=precision_for(settings, machine, is_language_model=True))
    layout = text_layout(found, settings)
    if run.description.get("text_column"):
        layout = run.like_its_data(layout_of(settings))
    data: IndexedData[Any] = IndexedData(found, name)
    data.open_tables(layout)
    model = causal_lm.tokenize(data, settings, replace(placement_on(machine, settings), trains=False))
    (part, which), index = chosen(data.scored("train", [], settings.max_skipped)), data.indexes["train"]
    keys = set(part.keys.tolist())
    rows = (row for row in data.tables["train"].rows() if isinstance(row, Row) and key_of_row(row) in keys)
    if model.chat and not len(part := index.with_answers(part, model.max_length)):
        raise causal_lm.no_answers(index, model.max_length)
    facts = read_json(run.folder / IDENTITY).get("facts", {})
    packed_as_trained = replace(settings, packing=facts.get("--packing", True))
    source = causal_lm.sequences(index, part, model, packed_as_trained, separate=not facts or SEPARATE in facts)
    objective = for_training(OBJECTIVES[name], (), part.labels, settings)
    task = LanguageModelTask(model, objective, {"train": source, "val": source}, data.tables, settings)
    task.length_rows = length_rows(length_facts([index], model.max_length)) if model.chat else {}
    return Scoring(task, data, which, model, rows)


def _scored(data: IndexedData[Any], objective: Objective, aliases: Aliases, settings: Settings) -> Split:
    index = data.indexes["train"]
    names = {
        name: aliases.get(name.casefold(), name) for name in index.samples.classes if name not in objective.classes
    }
    if objective.name != REGRESSION and (
        renamed := [f"{own!r} is {theirs!r}" for own, theirs in names.items() if own != theirs]
    ):
        classes = [names.get(name, name) for name in index.samples.classes]
        data.indexes["train"] = replace(index, samples=replace(index.samples, classes=classes))
        data.label_mapping = some(renamed)
    return data.scored("train", objective.classes, settings.max_skipped)


def _aliases(run: TrainedRun) -> Aliases:
    if run.knows_its_data:
        return {}
    classes = run.description["classes"]
    english = zip(map(str.casefold, run.description.get("class_names", ())), classes, strict=False)
    numbers = {} if any(map(str.isdecimal, classes)) else {str(number): name for number, name in enumerate(classes)}
    return dict(english) | numbers | {name.casefold(): name for name in classes}
