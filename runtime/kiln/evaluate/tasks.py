"""Builds the task that scores a model on one dataset, which is the task's `val_set`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kiln.data.chat_detection import chat_objective
from kiln.data.discovery import DataPaths
from kiln.data.indexing import IndexedData, layout_of, text_layout
from kiln.data.overview import some
from kiln.data.splits import Split
from kiln.data.tables.layout import DETECT_FOR_CHAT_MODEL
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.index import index_image_data
from kiln.data.vision.transforms import ImageTransform
from kiln.errors import InputError
from kiln.evaluate.subject import Subject
from kiln.inference.loading import objective_of
from kiln.run_files import IDENTITY, read_json
from kiln.settings import Settings
from kiln.settings.declaration import CAUSAL_LM, CLASSIFICATION, LANGUAGE_MODELING, MULTI_LABEL, REGRESSION, SFT
from kiln.system.machine import Machine
from kiln.tasks.causal_lm import datasets as causal_lm
from kiln.tasks.causal_lm.build import placement_on
from kiln.tasks.causal_lm.overview import length_facts, length_rows
from kiln.tasks.causal_lm.task import SEPARATE, LanguageModelTask
from kiln.tasks.models import find_architecture, from_timm, is_image_model, local
from kiln.tasks.models.hub import is_chat_model, snapshot
from kiln.tasks.models.transformers_files import CONFIG
from kiln.tasks.objectives import OBJECTIVES, Objective, ObjectiveTask
from kiln.tasks.objectives.base import for_training
from kiln.tasks.text.build import text_source, tokenize
from kiln.tasks.text.task import TextTask
from kiln.tasks.vision.build import labeled_images
from kiln.tasks.vision.task import ImageTask

Aliases = dict[str, str]
"""Other names of the classes, in lower case."""


def scoring_task(
    subject: Subject, settings: Settings, found: DataPaths, machine: Machine
) -> tuple[ObjectiveTask, IndexedData[Any]]:
    """`found` has the dataset as its training split."""
    is_for_images = subject.run.takes_images if subject.run else _is_for_images(subject.name)
    if is_for_images == (found.kind == "text"):
        own, other = ("images", "text") if is_for_images else ("text", "images")
        raise InputError(f"{subject.name} is a model for {own}, and the data is {other}.", "check --data and --images.")
    if subject.run:
        objective, aliases = objective_of(subject.run), Aliases()
    else:
        objective, aliases = (_of_image_model if is_for_images else _of_text_model)(subject.name)
    if objective.name in LANGUAGE_MODELING:
        return _language_model_task(subject, settings, found, machine, objective.name)
    settings = replace(settings, objective=objective.name)
    layout = subject.run.like_its_data(layout_of(settings)) if subject.run else layout_of(settings)
    data: IndexedData[Any] = IndexedData(found, objective.name)
    task: ObjectiveTask
    if is_for_images:
        described = subject.run.description if subject.run else {}
        bits = index_image_data(data, settings, bits=described.get("bit_depth", ALL_BITS), layout=layout)
        architecture = find_architecture(settings.model_name, pretrained=settings.pretrained)
        center = described.get("centre_crop") or (architecture.center if settings.augment in (None, "crop") else 1.0)
        images = labeled_images(data.indexes["train"], _scored(data, objective, aliases, settings), bits)
        view = ImageTransform(size=settings.image_size or architecture.image_size, center=center)
        task = ImageTask(architecture, objective, {"train": images, "val": images}, view=view)
    else:
        data.open_tables(layout)
        model = tokenize(data, settings)
        source = text_source(data.indexes["train"], _scored(data, objective, aliases, settings), model)
        task = TextTask(model, objective, {"train": source, "val": source}, data.tables)
    return task, data


def precision_for(settings: Settings, machine: Machine, *, is_language_model: bool) -> str:
    """Full precision, so that the scores are those of `kiln predict`; but a language model may not fit a GPU in it."""
    placement = placement_on(machine, settings)
    fits_in_half = is_language_model and placement.device != "cpu" and placement.precision == "bf16"
    return settings.precision or ("bf16" if fits_in_half else "fp32")


def _language_model_task(
    subject: Subject, settings: Settings, found: DataPaths, machine: Machine, name: str
) -> tuple[ObjectiveTask, IndexedData[Any]]:
    if (
        not subject.run
        and is_chat_model(subject.name)
        and chat_objective(found.train, layout_of(settings), DETECT_FOR_CHAT_MODEL)
    ):
        name = SFT  # a published model has no reference for DPO
    settings = replace(settings, objective=name, precision=precision_for(settings, machine, is_language_model=True))
    layout = text_layout(found, settings)
    if subject.run and subject.run.description.get("text_column"):
        layout = subject.run.like_its_data(layout_of(settings))
    data: IndexedData[Any] = IndexedData(found, name)
    data.open_tables(layout)
    model = causal_lm.tokenize(data, settings, replace(placement_on(machine, settings), trains=False))
    part, index = data.scored("train", [], settings.max_skipped), data.indexes["train"]
    if model.chat and not len(part := index.with_answers(part, model.max_length)):
        raise causal_lm.no_answers(index, model.max_length)
    facts = read_json(subject.run.folder / IDENTITY).get("facts", {}) if subject.run else {}
    packed_as_trained = replace(settings, packing=facts.get("--packing", True))
    source = causal_lm.sequences(index, part, model, packed_as_trained, separate=not facts or SEPARATE in facts)
    objective = for_training(OBJECTIVES[name], (), part.labels, settings)
    task = LanguageModelTask(model, objective, {"train": source, "val": source}, data.tables, settings)
    task.length_rows = length_rows(length_facts([index], model.max_length)) if model.chat else {}
    return task, data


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


def _is_for_images(name: str) -> bool:
    folder = local.folder_named(name)
    return is_image_model(local.noted_model(folder) if folder and local.has_note(folder) else name)


def _of_text_model(name: str) -> tuple[Objective, Aliases]:
    config = read_json(snapshot(name, weights=False) / CONFIG)
    kind = " ".join(config.get("architectures") or ["a model with no head"])
    if re.search("ForCausalLM|LMHeadModel", kind):
        return OBJECTIVES[CAUSAL_LM](()), {}
    if "ForSequenceClassification" not in kind:
        cause = f"{name} is {kind}, which is neither a text classifier nor a causal language model."
        raise InputError(cause, f"fine-tune it first: train --model {name} --data …")
    labels = config.get("id2label") or {number: f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    classes = [labels[number] for number in sorted(labels, key=int)]
    is_multi_label = config.get("problem_type") == OBJECTIVES[MULTI_LABEL].problem_type
    objective = REGRESSION if len(classes) == 1 else MULTI_LABEL if is_multi_label else CLASSIFICATION
    return OBJECTIVES[objective](classes), _aliases(classes)


def _of_image_model(name: str) -> tuple[Objective, Aliases]:
    if not (descriptions := from_timm.imagenet_classes(find_architecture(name, pretrained=True).name)):
        cause = f"the classes of {name} are not known: among published image models, only timm's for ImageNet are."
        raise InputError(cause, f"fine-tune it first: train --model {name} --data …")
    classes = list(descriptions)
    described = {text.partition(",")[0].casefold(): synset for synset, text in descriptions.items()}
    return OBJECTIVES[CLASSIFICATION](classes), described | _aliases(classes)


def _aliases(classes: Sequence[str]) -> Aliases:
    numbers = {} if any(map(str.isdecimal, classes)) else {str(number): name for number, name in enumerate(classes)}
    return numbers | {name.casefold(): name for name in classes}
