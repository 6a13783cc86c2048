"""Indexes every split of a dataset, whatever its form, and settles the objective. Imports no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from kiln.data.chat_detection import chat_objective
from kiln.data.discovery import DataPaths, not_for_validation
from kiln.data.folders import check_links
from kiln.data.index import DatasetIndex
from kiln.data.labels import LABELS_FOR, infer_objective
from kiln.data.spec import DataSpec
from kiln.data.split_names import named_as_held_out
from kiln.data.splits import DataSplits, Split, make_splits, require_few_skipped, split_like
from kiln.data.tables import Layout, Table, open_table
from kiln.data.tables.layout import DETECT_FOR_CHAT_MODEL
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.declaration import CAUSAL_LM, CHAT, DPO, LANGUAGE_MODELING, MULTI_LABEL, REGRESSION, SFT
from kiln.system.checks.finding import Finding

PAIRS, JOINED = "text pairs", "conversations as plain text"
"""Keys of the run's identity."""


class HasSamples(Protocol):
    @property
    def samples(self) -> DatasetIndex: ...


Index = TypeVar("Index", bound=HasSamples)


@dataclass
class IndexedData(Generic[Index]):
    """The dictionaries have the keys train, val and test, for those splits that are files of their own."""

    found: DataPaths
    objective: str | None = None
    reason: str = "as you asked"
    tables: dict[str, Table] = field(default_factory=dict)
    indexes: dict[str, Index] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    why_no_test: str | None = None
    label_mapping: str | None = None
    """Says how the labels were matched with those of a published model."""
    alternative: str | None = None
    """How to get another objective that fits the data too."""
    spec: DataSpec = field(default_factory=DataSpec)

    def open_tables(self, layout: Layout) -> None:
        """Reads only their first rows, so that a mistake shows before a model is downloaded."""
        train = self.tables["train"] = open_table(self.found.train, layout)
        for name, path in list(self.found.splits().items())[1:]:
            with self._unless_unusable(name):
                self.tables[name] = open_table(path, train.like_this(layout))
        if train.files[1:] and (odd := named_as_held_out([f for f in train.files if f.parent == self.found.train])):
            cause = f"{odd[0]} is trained on with the other files of its folder."
            fix = "to hold it out, choose the files with --data and --val."
            self.findings.append(Finding("split", "warning", cause, fix))
        self.findings += check_links(path for table in self.tables.values() for path in table.unused)

    def index_tables(self, index_of: Callable[[Table], Index]) -> None:
        train = self.indexes["train"] = index_of(self.tables["train"])
        if not self.objective:
            self.objective, self.reason = infer_objective(train.samples)
        if self.objective in (REGRESSION, MULTI_LABEL) and not self.tables["train"].layout.objective:
            self.tables = {name: table.for_objective(self.objective) for name, table in self.tables.items()}
            if not _reads_the_same(train.samples, self.objective):
                self.indexes["train"] = index_of(self.tables["train"])
        for name, table in list(self.tables.items())[1:]:
            with self._unless_unusable(name):
                self.indexes[name] = index_of(table)
                if name in self.found.detected and (name == "test" or self.objective in (REGRESSION, MULTI_LABEL)):
                    self.require_real_labels(name)

    def index_folders(self, index_of: Callable[[Path, str], Index]) -> None:
        """`index_of` takes a folder and the flag that names it."""
        for name, path in self.found.splits().items():
            with self._unless_unusable(name):
                self.indexes[name] = index_of(path, "--data" if name == "train" else f"--{name}")
        if not self.objective:
            self.objective, self.reason = infer_objective(self.indexes["train"].samples)

    def splits(self, settings: Settings) -> DataSplits:
        assert self.objective
        splits = make_splits(
            self.labeled("train"),
            self.labeled("val") if "val" in self.indexes else None,
            objective=self.objective,
            seed=settings.seed,
            any_order=bool(self.tables) and self.objective not in LANGUAGE_MODELING,
            findings=[
                replace(each, cause=self.found.shown(each.cause)) for each in (*self.found.findings, *self.findings)
            ],
        )
        if "test" in self.indexes:
            with self._unless_unusable("test"):
                splits = replace(splits, test=self.scored("test", splits.classes, settings.max_skipped))
        return splits

    def labeled(self, name: str) -> DatasetIndex:
        assert self.objective
        return LABELS_FOR[self.objective](self.indexes[name].samples)

    def scored(self, name: str, classes: list[str], max_skipped: float) -> Split:
        """All of a split, for a model that has these classes."""
        index, place = self.labeled(name), self.found.shown(self.found.splits()[name])
        require_few_skipped(index.skipped, len(index) + index.skipped, max_skipped, next(iter(index.unreadable), None))
        return split_like(index, classes, place)

    def require_real_labels(self, name: str) -> None:
        """A test split may have a placeholder in every row, such as -1 or nothing."""
        labels = self.labeled(name).labels
        if self.objective not in LANGUAGE_MODELING and len(labels) > 1 and (labels == labels[0]).all():
            cause = f"every label of {self.found.shown(self.found.splits()[name])} is the same, like a placeholder."
            raise InputError(cause, "to score it all the same, pass it as --test.")

    def index_of(self, name: str) -> Index:
        """A split that is held out has its rows in the training data's index."""
        return self.indexes.get(name, self.indexes["train"])

    @contextmanager
    def _unless_unusable(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if name not in self.found.detected:
                raise
            self.tables.pop(name, None)
            self.indexes.pop(name, None)
            if name == "val":
                self.findings.append(not_for_validation(self.found.val, error.cause))
            else:
                self.why_no_test = error.cause


def layout_of(settings: Settings, resumed: dict[str, Any] | None = None) -> Layout:
    is_single = bool(resumed) and PAIRS not in (resumed or {})
    return Layout(
        text_column=settings.text_column or settings.image_column,
        pair_column=settings.pair_column,
        label_column=settings.label_column,
        header=settings.header,
        sheet=settings.sheet,
        encoding=settings.encoding,
        objective=settings.objective if settings.objective in (REGRESSION, MULTI_LABEL) else None,
        chat=settings.objective if settings.objective in CHAT else None,
        labelled=settings.objective != CAUSAL_LM,
        pairs=False if (is_single and not settings.pair_column) or settings.objective == CAUSAL_LM else None,
        resumes=is_single,
    )


def text_layout(found: DataPaths, settings: Settings, resumed: dict[str, Any] | None = None) -> Layout:
    """For causal-lm, a conversation is one document, except in a run that began on one of its columns."""
    layout = layout_of(settings, resumed)
    may_join = settings.objective == CAUSAL_LM and (not resumed or JOINED in resumed)
    if may_join and chat_objective(found.train, layout, CAUSAL_LM):
        return replace(layout, chat=CAUSAL_LM, labelled=True)
    return layout


def begin_indexing(
    found: DataPaths,
    settings: Settings,
    resumed: dict[str, Any] | None = None,
    is_chat_model: Callable[[str], bool] = lambda name: False,
) -> IndexedData[Any]:
    """A resumed run keeps its objective, whatever this version would infer."""
    earlier = (resumed or {}).get("--objective")
    if not settings.objective and earlier and earlier != CAUSAL_LM:
        return IndexedData(found, earlier, "as when the run began")
    if settings.objective or found.kind != "text":
        return IndexedData(found, settings.objective)
    layout = layout_of(settings)
    if chat := chat_objective(found.train, layout):
        return IndexedData(
            found, chat, f"the data has {'chosen and rejected' if chat == DPO else 'prompts and'} answers"
        )
    if not chat_objective(found.train, layout, DETECT_FOR_CHAT_MODEL):
        return IndexedData(found)
    if settings.chat_template or (settings.model and is_chat_model(settings.model)):
        return IndexedData(found, SFT, "the data has prompts and a few different answers, and the model is for chat")
    return IndexedData(found, alternative="to train a chat model on these answers, add --objective sft")


def _reads_the_same(index: DatasetIndex, objective: str) -> bool:
    """Whether reading the table again, now that the objective is known, would give the same labels."""
    return (
        bool(np.isfinite(index.values).all())
        if objective == REGRESSION
        else index.labels.ndim == 2 and not index.skipped
    )
