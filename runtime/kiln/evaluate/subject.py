"""What is to be evaluated, described as a finished run describes itself, and which rows it was trained on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kiln.checkpoints.directory import STATE, CheckpointDir, damage_in
from kiln.data.discovery import DataPaths
from kiln.data.indexing import PAIRS
from kiln.data.spec import DataSpec, SourceSpec
from kiln.data.splits import DataSplits, Split
from kiln.errors import InputError, KilnError
from kiln.inference.published import base_of, quantization_of, tokenizer_folder
from kiln.inference.trained_run import OWN, TrainedRun, open_model
from kiln.migrations.data import stored_spec
from kiln.run_files import ADAPTER, CHAT_TEMPLATE, CHECKPOINTS, DATA_SPEC, IDENTITY, MODEL, SETTINGS, SUMMARY, read_json
from kiln.settings import Settings, resolve_settings
from kiln.settings.address import Address, Mixture, sources_in
from kiln.settings.objectives import CAUSAL_LM, CHAT, DPO, LANGUAGE_MODELING, SFT
from kiln.system.environment.platform_disks import run_named
from kiln.tasks.builtin import open_task
from kiln.tasks.models.hub import base_name, find_adapter, require_same_base, snapshot
from kiln.tasks.models.transformers_files import GENERATION_CONFIG, files_in, tokenizer_files

_TO_BUILD: tuple[str, ...] = ("model", "pretrained", "lora", "lora_rank", "max_length", "image_size", "augment", "seed")
_TO_BUILD += ("lora_alpha", "lora_targets", "quantize", "chat_template", "dpo_beta")
_ALL_ROWS = "evaluate on other data; or add --all-rows, which gives a training score."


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
        and (run.task == DPO or (run.adapter and not stored.get("pretrained", True)))
    ):
        # The model is built as in training. DPO's reference is the base model, or the adapter that the run began with.
        began_with = stored.get("model") or ""
        model = began_with if began_with != base_name(adapter) and find_adapter(began_with) else base_of(adapter)
        own = {"model": model, "chat_template": str(folder / CHAT_TEMPLATE) if run.task in CHAT else None}
        return Subject(name, run, settings=_to_build(stored) | own, adapter=adapter)
    if run.task == DPO:  # its reference model is not known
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
    described |= {"bit_depth": facts["the bit depth"]} if "the bit depth" in facts else {}
    described |= {"task": task if settings.get("model") else OWN}
    if described["task"] != OWN and "classes" not in facts:
        raise InputError(f"{folder} is a run on the built-in digits.", "evaluate the finished run instead.")
    return Subject(name, TrainedRun(folder, described), checkpoint, _to_build(settings))


def _to_build(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _TO_BUILD if key in settings}


def held_out(subject: Subject, settings: Settings, found: DataPaths, part: Split) -> tuple[Split, str | None]:
    """Of data that the run was trained on, the rows that it held out, and a note that says so. Otherwise all."""
    splits = _splits_of_run(subject, settings, found, len(part))
    if not splits or not (is_trained := np.isin(part.keys, splits.train.keys)).any():
        return part, None
    if np.isin(part.keys, splits.val.keys).all():  # as in an overfitting test
        return part, "the run's validation data, which it was also trained on: this is a training score"
    kind, held = ("test", splits.test) if "test" in splits.marked and splits.test else ("validation", splits.val)
    if not (kept := np.isin(part.keys, held.keys) & ~is_trained).any():
        kind, kept = "unused", ~is_trained
    if not kept.any():
        raise InputError(f"the run was trained on every row of {found.shown(found.train)}.", _ALL_ROWS)
    note = f"the run's {kept.sum():,} {kind} rows of {len(part):,}; --all-rows adds those that it was trained on"
    return Split(part.rows[kept], part.labels[kept], part.keys[kept]), note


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
        may_be_renamed = not sources[1:] and (is_large or subject.run.task == CAUSAL_LM)  # its samples are not rows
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
