"""Opens what earlier releases stored. Every rule that holds only for their runs is here. Imports no torch.

Format 1 spans two releases, 31232fc and ae2cd7a, and does not say which of them began a run.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.data.discovery import folder_of_splits, named_splits
from kiln.data.indexing import IndexedData, layout_of
from kiln.data.inspection import Counted
from kiln.data.spec import Columns, DataSpec, Kind, SourceSpec
from kiln.data.split_names import FoundSplits, is_table
from kiln.data.staging import data_of, local_path
from kiln.data.tables import open_table
from kiln.data.tables.columns import ColumnSelector
from kiln.data.tables.profile import Column
from kiln.data.text.index import count_text
from kiln.errors import InputError
from kiln.run_files import DATA_SPEC
from kiln.settings import Settings, flag_of
from kiln.settings.address import Mixture
from kiln.settings.declaration import CHAT, CLASSIFICATION

_LATER_SETTINGS = (
    *("warmup_steps", "optimizer", "label_smoothing", "class_weights", "ema", "freeze", "eval_every", "metric"),
    *("mixup", "cutmix", "lora_alpha", "lora_dropout", "lora_targets", "quantize", "chat_template", "dpo_beta"),
)
"""Format 1 leaves these out of a run's identity while they are at their defaults."""


def current_facts(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A run's facts as this version would have written them. `now` has those that they will be compared with."""
    facts = {flag_of(name): getattr(Settings(), name) for name in _LATER_SETTINGS} | stored
    if "classes" in now and str(facts.get("classes")) == re.sub(r"(?<=\d),(?=\d)", ".", str(now["classes"])):
        facts["classes"] = now["classes"]  # the first release spelled the label 1,500 as 1.500
    return facts


def stored_spec(identity: dict[str, Any], settings: Settings) -> DataSpec | None:
    """How a run reads its data. Format 1 does not say, so its rules are applied to the data of `settings`."""
    if DATA_SPEC in identity:
        return DataSpec.from_json(identity[DATA_SPEC])
    if not (facts := identity.get("facts")) or not settings.data or isinstance(settings.data, Mixture):
        return None
    if not (data := local_path(settings.data, settings)).exists() and "*" not in data.name:
        return None
    spec = DataSpec(
        kind=_kind(facts, settings, data),
        objective=facts.get("--objective") or CLASSIFICATION,
        joins_chats="conversations as plain text" in facts,
        separates_splits=False,
        separates_documents="attention within each document" in facts,
        checks_rendering=False,
        bit_depth=facts.get("the bit depth", 16),
        flip=facts.get("--flip"),
        max_length=facts.get("--max-length"),
    )
    spec = replace(spec, sources=(_splits(data, spec.kind, in_subfolder="splits in a subfolder" in facts),))
    if spec.kind != "text" or spec.objective in CHAT or spec.joins_chats:
        return spec
    return _with_columns(spec, settings, facts)


def _kind(facts: dict[str, Any], settings: Settings, data: Path) -> Kind:
    if facts.get("--max-length"):
        return "text"
    if settings.images or settings.image_column:
        return "image table"
    with suppress(InputError):
        found = data_of(settings)
        return "images" if "images" in found.detected else found.kind  # a metadata file was not read
    return "images"


def _splits(data: Path, kind: Kind | None, *, in_subfolder: bool) -> SourceSpec:
    """With no split named train, everything was trained on. With no validation split, the test split stood in."""
    folder = folder_of_splits(data) if in_subfolder else data
    found = named_splits(folder, is_image_table=kind == "image table")
    if not found:
        tables = list(filter(is_table, folder.iterdir())) if kind == "image table" else []
        found = FoundSplits(tables[0] if len(tables) == 1 else folder)
    paths = (found.train, found.val or (found.test if folder.is_dir() else None), found.test)
    train, val, test = (os.path.relpath(path, data) if path else None for path in paths)
    return SourceSpec(train=train or ".", val=val, test=test)


class _SecondRelease(ColumnSelector):
    def split_in(self, columns: list[Column]) -> None:
        """A column of splits was like any other."""


class _FirstRelease(_SecondRelease):
    """It took the longest of several texts, and a column of folds or genres over a score."""

    def text_among(self, likely: list[Column], prose: list[Column], usable: list[Column]) -> Column:
        most = max((each.words for each in prose), default=0)
        return self._only("text", [each for each in likely if each.words >= min(3, most / 2)] or usable) or usable[0]

    def with_scores(self, found: list[Column], numbers: list[Column]) -> list[Column]:
        return found


def _with_columns(spec: DataSpec, settings: Settings, facts: dict[str, Any]) -> DataSpec:
    """Where the two releases choose different columns, the digest of the training data tells which it was."""
    found, layout = data_of(settings, spec), layout_of(settings)
    layout = layout if "text pairs" in facts or settings.pair_column else replace(layout, pairs=False)
    choices: list[Columns] = []
    for rules in (_SecondRelease, _FirstRelease):
        with suppress(InputError):
            choices.append(open_table(found.train, replace(layout, selector=rules)).columns())
    specs = [replace(spec, sources=(replace(spec.sources[0], columns=each),)) for each in dict.fromkeys(choices)]
    for each in specs if specs[1:] else ():
        with suppress(InputError):
            data = IndexedData[Counted](found, spec.objective, spec=each)
            data.open_tables(layout)
            data.index_tables(lambda table: Counted(count_text(table)))
            splits = data.splits(settings)
            if splits.digest(splits.train) == facts.get("training data"):
                return each
    return specs[0] if specs else spec
