"""What `kiln eval` scores: a run, a checkpoint or a published model, with the data as its task's `val_set`."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from kiln.checkpoints import STATE, CheckpointDir, damage_in
from kiln.console import some
from kiln.data.discovery import DataPaths
from kiln.data.indexing import PAIRS, IndexedData, chat_objective, layout_of, text_layout
from kiln.data.spec import DataSpec, SourceSpec
from kiln.data.splits import DataSplits, Split
from kiln.data.tables.layout import DETECT_FOR_CHAT_MODEL, Row
from kiln.data.tokens import key_of_row
from kiln.data.vision.augment import ImageTransform
from kiln.data.vision.decoding import ALL_BITS
from kiln.data.vision.index import index_image_data
from kiln.errors import InputError, KilnError
from kiln.hub import (
    GENERATION_CONFIG,
    base_name,
    files_in,
    find_adapter,
    require_same_base,
    snapshot,
    tokenizer_files,
)
from kiln.inference.loading import base_of, objective_of, quantization_of, tokenizer_folder
from kiln.inference.predict import open_model
from kiln.inference.trained_run import OWN, TrainedRun
from kiln.migrations.data import stored_spec
from kiln.run_files import (
    ADAPTER,
    CHAT_TEMPLATE,
    CHECKPOINTS,
    DATA_SPEC,
    IDENTITY,
    MODEL,
    SETTINGS,
    SPLIT_KEYS,
    SUMMARY,
    read_json,
)
from kiln.settings import Settings, resolve_settings
from kiln.settings.specs import CAUSAL_LM, CHAT, LANGUAGE_MODELING, SFT, Target
from kiln.settings.value_types import Address, Mixture, sources_in
from kiln.system.environment import run_named
from kiln.system.machine import Machine
from kiln.tasks.builtin import open_task
from kiln.tasks.causal_lm import task as causal_lm
from kiln.tasks.causal_lm.task import SEPARATE, LanguageModelTask, length_facts, length_rows, placement_on
from kiln.tasks.models import find_architecture
from kiln.tasks.models.text_model import TextModel
from kiln.tasks.objectives import OBJECTIVES, Objective, ObjectiveTask, for_training
from kiln.tasks.text import TextTask, text_source, tokenize
from kiln.tasks.vision import BIT_DEPTH, ImageTask, labeled_images

_TO_BUILD: tuple[str, ...] = ("model", "pretrained", "lora", "lora_rank", "max_length", "image_size", "augment", "seed")
_TO_BUILD += ("lora_alpha", "lora_targets", "quantize", "chat_template", "dpo_beta")
_ALL_ROWS = "evaluate on other data; or add --all-rows, which gives a training score."

Aliases = dict[str, str]
"""Other names of the classes, in lower case."""


@dataclass(frozen=True)
class Subject:
    name: str
    run: TrainedRun
    checkpoint: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that build its model."""
    adapter: Path | None = None
    """A LoRA adapter to load into that model."""


@contextmanager
def open_subject(name: str) -> Iterator[Subject]:
    subject = _find(name)
    if not subject.run.adapter or subject.adapter:
        yield subject
        return
    # An adapter is added to its base model once that is built, but its own tokenizer has to read the data.
    require_same_base(subject.run.adapter, base := snapshot(base_of(subject.run.adapter)))
    words = tokenizer_folder(subject.run.folder, base)
    links = {file: base / file for file in (*{*files_in(base)} - {*tokenizer_files(files_in(base))}, GENERATION_CONFIG)}
    links |= {file: words / file for file in tokenizer_files([path.name for path in words.iterdir()])}
    with tempfile.TemporaryDirectory() as folder:
        for file, target in links.items():
            if target.exists():
                Path(folder, file).symlink_to(target.absolute())
        try:
            yield replace(subject, settings=subject.settings | {"model": folder})
        except KilnError as error:
            raise type(error)(error.cause.replace(folder, name), error.fix.replace(folder, str(base))) from None


def _find(name: str) -> Subject:
    folder = run_named(Path(name))
    if (folder / STATE).exists() and folder.absolute().parent.name == CHECKPOINTS:
        return _of_checkpoint(name, folder)
    if not (folder / MODEL).exists() and (names := CheckpointDir(folder / CHECKPOINTS).names()):
        fix = f"let it finish, or evaluate a checkpoint: kiln eval {folder / CHECKPOINTS / names[0]} …"
        raise InputError(f"the run in {folder} has not finished.", fix)
    run = open_model(name)
    folder, stored = run.folder, read_json(run.folder / SETTINGS)
    if (
        stored
        and (adapter := folder / ADAPTER).is_dir()
        and (run.target == Target.PREFERENCE or (run.adapter and not stored.get("pretrained", True)))
    ):
        # The model is built as in training. DPO's reference is the base model, or the adapter that the run began with.
        began_with = stored.get("model") or ""
        model = began_with if began_with != base_name(adapter) and find_adapter(began_with) else base_of(adapter)
        own = {"model": model, "chat_template": str(folder / CHAT_TEMPLATE) if run.task in CHAT else None}
        return Subject(name, run, settings=_to_build(stored) | own, adapter=adapter)
    if run.target == Target.PREFERENCE:  # its reference model is not known
        run = replace(run, description=run.description | {"task": SFT})
    is_named = run.published_as and not (run.takes_images and run.knows_its_data)
    sizes = {key: run.description.get(key) for key in ("max_length", "image_size")}
    model = name if is_named else str(folder.absolute())
    return Subject(name, run, settings={"model": model, "quantize": quantization_of(run), **sizes})


def _of_checkpoint(name: str, checkpoint: Path) -> Subject:
    if damage := damage_in(checkpoint):
        raise InputError(f"the checkpoint {checkpoint} is damaged: {damage}.", "copy it again, or choose another.")
    folder = checkpoint.absolute().parents[1]
    settings, facts = read_json(folder / SETTINGS), read_json(folder / IDENTITY).get("facts")
    if not settings or not facts:
        raise InputError(f"{folder} lacks its {SETTINGS} or {IDENTITY}.", "keep the checkpoint in its run folder.")
    objective = facts["--objective"]
    task = (
        objective
        if objective in LANGUAGE_MODELING
        else f"{'text' if settings.get('max_length') else 'image'}-{objective}"
    )
    described = {key: value for key, value in facts.items() if key in ("classes", "label_mean", "label_std")}
    described |= {key: settings.get(key) for key in ("text_column", "image_column", "label_column")}
    described |= {"pair_column": settings.get("pair_column")} if PAIRS in facts else {}
    described |= {"bit_depth": facts[BIT_DEPTH]} if BIT_DEPTH in facts else {}
    described |= {"task": task if settings.get("model") else OWN}
    if described["task"] != OWN and "classes" not in facts:
        raise InputError(f"{folder} is a run on the built-in digits.", "evaluate the finished run instead.")
    return Subject(name, TrainedRun(folder, described), checkpoint, _to_build(settings))


def _to_build(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _TO_BUILD if key in settings}


def held_out(subject: Subject, settings: Settings, found: DataPaths, part: Split) -> tuple[Split, str | None]:
    """The rows that the model was not trained on, and a note if those are not all."""
    keys = _stored_keys(subject.run.folder)
    if not keys and (splits := _splits_of_run(subject, settings, found, len(part))):
        keys = splits.keys()
    if not keys or not (is_trained := np.isin(part.keys, keys["train"])).any():
        return part, None
    if "val" in keys and np.isin(part.keys, keys["val"]).all():  # as in an overfitting test
        return part, "the run's validation data, which it was also trained on: this is a training score"
    kind, held = ("test", keys["test"]) if "test" in keys else ("validation", keys["val"])
    kept = np.isin(part.keys, held) & ~is_trained
    is_training_file = np.isin(keys["train"], part.keys).mean() > 0.5
    if not kept.any() or (not is_training_file and kept.sum() < (~is_trained).sum()):
        kind, kept = "unseen", ~is_trained
    if not kept.any():
        raise InputError(f"the run was trained on every row of {found.shown(found.train)}.", _ALL_ROWS)
    note = f"the run's {kept.sum():,} {kind} rows of {len(part):,}; --all-rows adds those that it was trained on"
    return Split(part.rows[kept], part.labels[kept], part.keys[kept]), note


def _stored_keys(folder: Path) -> dict[str, np.ndarray]:
    """Empty for a run of format 1, and for a model that is no run."""
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(folder / SPLIT_KEYS) as arrays:
        return dict(arrays)
    return {}


def _splits_of_run(subject: Subject, settings: Settings, found: DataPaths, rows: int) -> DataSplits | None:
    """Splits the run's data again, if `found` may be that or a copy of it. The run's digest tells whether it was."""
    folder, identity = subject.run.folder, read_json(subject.run.folder / IDENTITY)
    if subject.run.published_as or not (digest := identity.get("facts", {}).get("training data")):
        return None
    stored = resolve_settings({}, {}, folder / SETTINGS)
    # Its own tokenizer spares it the base model.
    own = {"chat_template": None, **subject.settings, "quantize": None, "fsdp": False, "cache": settings.cache}
    stored, sources, given = replace(stored, **own), sources_in(stored.data), sources_in(settings.data)[0].place
    is_own = any(_is_trained_part(found, source.place, identity, at) for at, source in enumerate(sources))
    if not is_own:
        is_large = rows >= read_json(folder / SUMMARY).get("train_samples", 0)
        may_be_renamed = not sources[1:] and (is_large or subject.run.target == Target.TEXT)  # its samples are not rows
        moved = next((each for each in sources if may_be_renamed or each.place.name == given.name), None)
        if not moved:
            return None
        mixture = Mixture.of(each._replace(place=given) if each is moved else each for each in sources)
        val, test = (each if isinstance(each, Path) and each.exists() else None for each in (stored.val, stored.test))
        data = mixture if isinstance(stored.data, Mixture) else given
        stored = replace(stored, data=data, val=val, test=test, images=settings.images)
    with suppress(KilnError):
        splits = open_task(stored, stored_spec(folder, stored))[0].selection
        if splits and splits.digest(splits.train) == digest:
            return splits
    if is_own:
        cause = f"the run was trained on {found.shown(found.train)}, and its data has changed or is incomplete, "
        raise InputError(f"{cause}so the held-out rows cannot be told from the others.", _ALL_ROWS)
    return None


def _is_trained_part(found: DataPaths, place: Path | Address, identity: dict[str, Any], number: int) -> bool:
    """Whether it lies in `place`, the run's --data of this number, and is none of the other splits there."""
    copies = {name if "://" in name else str(Path(name).absolute()): copy for copy, name in found.origins.items()}
    home = copies.get(str(place), place)
    if not isinstance(home, Path) or not (train := found.train.resolve()).is_relative_to(home.resolve()):
        return False
    spec = DataSpec.from_json(identity[DATA_SPEC]).sources[number] if DATA_SPEC in identity else SourceSpec()
    others = filter(None, (spec.val, spec.test, *spec.excluded))
    return not any(train.is_relative_to((home / other).resolve()) for other in others)


@dataclass(frozen=True)
class Scoring:
    task: ObjectiveTask
    data: IndexedData[Any]
    which_rows: str | None
    """Says so, if they are not all."""
    text_model: TextModel | None = None
    conversations: Iterable[Row] = ()
    """Those that are scored, and those that the run's length leaves no answer of."""
    length_rows: dict[str, str] = field(default_factory=dict)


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


def precision_for(settings: Settings, machine: Machine, *, prefers_bf16: bool) -> str:
    """Full precision, so that the scores are those of `kiln predict`; but a language model may not fit a GPU in it."""
    placement = placement_on(machine, settings)
    fits_in_half = prefers_bf16 and placement.device != "cpu" and placement.precision == "bf16"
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
    settings = replace(settings, objective=name, precision=precision_for(settings, machine, prefers_bf16=True))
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
    lengths = length_rows(length_facts([index], model.max_length)) if model.chat else {}
    return Scoring(task, data, which, model, rows, lengths)


def _scored(data: IndexedData[Any], objective: Objective, aliases: Aliases, settings: Settings) -> Split:
    index = data.indexes["train"]
    names = {
        name: aliases.get(name.casefold(), name) for name in index.samples.classes if name not in objective.classes
    }
    if data.target != Target.NUMBER and (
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
