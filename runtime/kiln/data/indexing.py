"""Indexes every split of a dataset, settles the objective, and describes what was read. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from kiln.console import some
from kiln.data.discovery import DataPaths, not_for_validation, require_no_test_split
from kiln.data.files import check_links
from kiln.data.index import DatasetIndex, IndexBuilder, infer_objective, with_labels_for
from kiln.data.spec import DataSpec, SourceSpec
from kiln.data.splits import DataSplits, Split, classes_of, make_splits, require_few_skipped, split_like
from kiln.data.tables import PROSE, Layout, MixedTable, Row, Table, open_table, with_columns
from kiln.data.tables.chat import UnfitConversationsError
from kiln.data.tables.layout import DETECT, DETECT_FOR_CHAT_MODEL
from kiln.errors import Finding, InputError
from kiln.files import UNICODE
from kiln.settings import Settings
from kiln.settings.specs import CAUSAL_LM, CONVERSATIONS, DPO, LABELED, SFT, Target, target_of
from kiln.settings.value_types import DataSource

PAIRS, JOINED = "text pairs", "conversations as plain text"
"""Keys of the run's identity."""

_FIRST_ROWS = 5000
_PARSED = (Target.NUMBER, Target.LABEL_SET)
"""The targets whose labels the readers parse."""


def chat_objective(path: Path, layout: Layout, reading: str = DETECT, excluded: tuple[Path, ...] = ()) -> str | None:
    """sft or dpo, if the first file holds conversations and no flag names a column. `reading` is a `Layout.chat`."""
    if layout.text_column or layout.label_column or layout.pair_column:
        return None
    try:
        return open_table(path, replace(layout, chat=reading, labelled=True), excluded).chat_objective
    except UnfitConversationsError:
        raise
    except InputError:  # any fault of the file shows again when it is read as what it is
        return None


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
    is_trained_on: bool = False
    """Data that is only evaluated on may well be a test split."""

    @property
    def target(self) -> Target | None:
        return target_of(self.objective)

    def sources(self) -> list[DataPaths]:
        return [self.found, *self.found.mixed_in]

    def inferred(self, settings: Settings) -> DataSpec:
        """`settings` has the task's defaults filled in."""
        table = self.tables.get("train")
        tables = [part for part, _ in table.parts] if isinstance(table, MixedTable) else [table] * len(self.sources())
        sources = []
        for found, own in zip(self.sources(), tables, strict=True):
            names = found.detected & {"images", *(self.indexes if found is self.found else ())}
            sources.append(
                SourceSpec(
                    train=found.relative(found.train),
                    excluded=tuple(map(found.relative, found.excluded)),
                    columns=own.columns() if own else None,
                    **{name: found.relative(getattr(found, name)) for name in names},
                )
            )
        read_as = (name for index in self.indexes.values() for name in index.samples.read_as.get("encoding", ()))
        guessed = () if settings.encoding else sorted(set(read_as) - {"ascii", *UNICODE})
        return replace(
            self.spec,
            encodings=self.spec.encodings or tuple(guessed),
            kind=self.found.kind,
            sources=tuple(sources),
            objective=self.objective,
            joins_chats=bool(table and table.layout.chat == CAUSAL_LM),
            flip=settings.flip,
            max_length=settings.max_length,
        )

    def _open_source(self, number: int, layout: Layout) -> Table:
        found, stored = self.sources()[number], self.spec.sources[number : number + 1]
        if stored and stored[0].columns:
            layout = replace(with_columns(layout, stored[0].columns), has_usual_order=True)
        table = open_table(found.train, layout, found.excluded)
        are_documents = not layout.labelled and all(file.suffix.lower() in PROSE for file in table.files)
        self.require_no_test_split(found, table.files, are_documents=are_documents)
        return table

    def require_no_test_split(self, found: DataPaths, files: Iterable[str | Path], *, are_documents: bool) -> None:
        if found.train.is_dir() and self.spec.separates_splits and self.is_trained_on:
            require_no_test_split(found.train, files, are_documents=are_documents)

    def open_tables(self, layout: Layout) -> None:
        """Reads only their first rows, so that a mistake shows before a model is downloaded."""
        layout = replace(layout, usual_encodings=self.spec.encodings, skips_totals=self.spec.skips_totals)
        layout = self.spec.migrate_layout(layout)
        parts = [(self._open_source(number, layout), found.source) for number, found in enumerate(self.sources())]
        has_labels = len(parts) > 1 and layout.labelled and not layout.chat
        may_clash = has_labels and _label_clash(parts, self.objective, _FIRST_ROWS)
        if may_clash and (clash := _label_clash(parts, self.objective, None)):
            raise InputError(self.found.shown(clash.cause), clash.fix)
        is_mixed = len(parts) > 1 or parts[0][1] != DataSource(parts[0][1].place)
        train = self.tables["train"] = MixedTable(parts) if is_mixed else parts[0][0]
        for name, path in list(self.found.splits().items())[1:]:
            with self._unless_unusable(name):
                self.tables[name] = open_table(path, train.like_this(layout))
        self.findings += check_links(path for table in self.tables.values() for path in table.unused)

    def index_tables(self, index_of: Callable[[Table], Index]) -> None:
        train = self.indexes["train"] = index_of(self.tables["train"])
        if not self.objective:
            self.objective, self.reason = infer_objective(self._samples("train"))
        if self.target in _PARSED and not self.tables["train"].layout.objective:
            self.tables = {name: table.for_objective(self.objective) for name, table in self.tables.items()}
            if not _reads_the_same(train.samples, self.objective):
                self.indexes["train"] = index_of(self.tables["train"])
        for name, table in list(self.tables.items())[1:]:
            with self._unless_unusable(name):
                self.indexes[name] = index_of(table)
                if self.found.may_lack_labels(name) and (name == "test" or self.target in _PARSED):
                    self.require_real_labels(name)

    def index_folders(self, index_of: Callable[[list[DataPaths], str], Index]) -> None:
        """`index_of` takes the folders of a split, and the flag that names them."""
        self.indexes["train"] = index_of(self.sources(), "--data")
        for name, path in list(self.found.splits().items())[1:]:
            with self._unless_unusable(name):
                self.indexes[name] = index_of([replace(self.found.only(path), source=DataSource(path))], f"--{name}")
        if not self.objective:
            self.objective, self.reason = infer_objective(self._samples("train"))

    def splits(self, settings: Settings) -> DataSplits:
        assert self.objective
        if "test" in self.indexes:
            val = self.labeled("val") if "val" in self.indexes else None
            classes = classes_of(self.labeled("train"), val, self.objective)
            with self._unless_unusable("test"):
                test = self.scored("test", classes, settings.max_skipped)
                is_copy = val and np.array_equal(np.unique(val.keys), np.unique(test.keys))
                if is_copy and "val" in self.found.detected and self.spec.separates_splits:
                    self._leave_out("val", "it is the same as the test split.")
        findings = (*self.found.findings, *self.findings)
        return make_splits(
            {name: self.labeled(name) for name in self.indexes},
            objective=self.objective,
            seed=settings.seed,
            any_order=bool(self.tables) and self.target in LABELED,
            separate=self.spec.separates_splits,
            findings=[replace(each, cause=self.found.shown(each.cause)) for each in findings],
        )

    def labeled(self, name: str) -> DatasetIndex:
        assert self.objective
        return with_labels_for(self.objective, self._samples(name))

    def _samples(self, name: str) -> DatasetIndex:
        index = self.indexes[name].samples
        if self.spec.merges_label_case:
            index = index.with_case_merged(self._samples("train").classes if name != "train" else ())
        if name == "train" and self.spec.separates_splits and self.is_trained_on:
            known = index.without_unscorable_tests()
            if known is not index and "test" not in self.indexes:
                self.why_no_test = "the rows that are marked so have a placeholder, or labels that no other row has."
            return known
        return index

    def scored(self, name: str, classes: list[str], max_skipped: float) -> Split:
        """All of a split, for a model that has these classes."""
        index, place = self.labeled(name), self.found.shown(self.found.splits()[name])
        require_few_skipped(index.skipped, len(index) + index.skipped, max_skipped, next(iter(index.unreadable), None))
        return split_like(index.with_case_merged(classes) if self.target != Target.NUMBER else index, classes, place)

    def require_real_labels(self, name: str) -> None:
        """A test split may have a placeholder in every row, such as -1 or nothing."""
        labels = self.labeled(name).labels
        if self.target in LABELED and len(labels) > 1 and (labels == labels[0]).all():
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
            if not self.found.may_lack_labels(name):
                raise
            self._leave_out(name, error.cause)

    def _leave_out(self, name: str, why: str) -> None:
        self.tables.pop(name, None)
        self.indexes.pop(name, None)
        if name == "val":
            self.findings.append(not_for_validation(self.found.val, why))
        else:
            self.why_no_test = why


def _label_clash(parts: list[tuple[Table, DataSource]], objective: str | None, rows: int | None) -> InputError | None:
    """Labels 0 and 1 in one table, and pos and neg in another, would become four classes."""
    members = []
    for table, source in parts:
        builder = IndexBuilder(table.label_columns)
        for row in islice(table.rows(), rows):
            if isinstance(row, Row) and row.split != "test":
                builder.add(row, 0)
        with suppress(InputError):  # the whole mixture may still be clear
            index = builder.build()
            members.append((source.place, objective or infer_objective(index)[0], index.classes))
    for (place, own, labels), (other_place, other, other_labels) in combinations(members, 2):
        if own != other:
            return InputError(f"{place} is for {own}, and {other_place} for {other}.", "choose with --objective.")
        shared = set(map(str.casefold, labels)) & set(map(str.casefold, other_labels))
        if target_of(own) != Target.NUMBER and min(len(labels), len(other_labels)) > 1 and not shared:
            cause = f"{place} has the labels {some(labels)}, and {other_place} only others: {some(other_labels)}."
            return InputError(cause, "spell them alike; or, if all are different classes, put the files in one folder.")
    return None


def layout_of(settings: Settings) -> Layout:
    target = target_of(settings.objective)
    return Layout(
        text_column=settings.text_column or settings.image_column,
        pair_column=settings.pair_column,
        label_column=settings.label_column,
        header=settings.header,
        sheet=settings.sheet,
        encoding=settings.encoding,
        objective=settings.objective if target in _PARSED else None,
        chat=settings.objective if target in CONVERSATIONS else None,
        labelled=target != Target.TEXT,
        pairs=False if target == Target.TEXT else None,
    )


def text_layout(found: DataPaths, settings: Settings, spec: DataSpec | None = None) -> Layout:
    """For causal-lm, a conversation is one document."""
    layout, joins = layout_of(settings), spec.joins_chats if spec else None
    if joins is None and target_of(settings.objective) == Target.TEXT:
        joins = bool(chat_objective(found.train, layout, CAUSAL_LM, found.excluded))
    return replace(layout, chat=CAUSAL_LM, labelled=True) if joins else layout


def begin_indexing(
    found: DataPaths,
    settings: Settings,
    spec: DataSpec | None = None,
    is_chat_model: Callable[[str], bool] = lambda name: False,
) -> IndexedData[Any]:
    """`spec` is that of a run that is resumed. With other data or another objective, it says nothing."""
    data = IndexedData[Any](found, settings.objective, is_trained_on=True)
    asked = settings.objective or (spec.objective if spec and target_of(spec.objective) != Target.TEXT else None)
    if spec and (spec.kind, spec.objective, len(spec.sources)) == (found.kind, asked, len(data.sources())):
        reason = data.reason if settings.objective else "as when the run began"
        return replace(data, objective=asked, reason=reason, spec=spec)
    if settings.objective or found.kind != "text":
        return data
    layout = layout_of(settings)
    if chat := chat_objective(found.train, layout, excluded=found.excluded):
        reason = f"the data has {'chosen and rejected' if chat == DPO else 'prompts and'} answers"
        return replace(data, objective=chat, reason=reason)
    if not chat_objective(found.train, layout, DETECT_FOR_CHAT_MODEL, found.excluded):
        return data
    if settings.chat_template or (settings.model and is_chat_model(settings.model)):
        reason = "the data has prompts and a few different answers, and the model is for chat"
        return replace(data, objective=SFT, reason=reason)
    return replace(data, alternative="to train a chat model on these answers, add --objective sft")


def _reads_the_same(index: DatasetIndex, objective: str) -> bool:
    """Whether reading the table again, now that the objective is known, would give the same labels."""
    return (
        bool(np.isfinite(index.values).all())
        if target_of(objective) == Target.NUMBER
        else index.labels.ndim == 2 and not index.skipped
    )


def overview_of(data: IndexedData[Any], splits: DataSplits, *, has_encoding: bool) -> dict[str, str]:
    """`has_encoding` is whether --encoding was set."""
    held = "the rows that are marked so" if "val" in splits.marked else "held out of the training data"
    held = files_of(data, "val") if "val" in data.indexes else held
    rows = {"training data": files_of(data, "train"), "validation data": held} | test_row(data, splits)
    rows |= {"images": data.found.shown(data.found.images)} if data.found.images else {}
    rows |= objective_rows(data, splits)
    if splits.classes and splits.target != Target.NUMBER:
        counts = zip(splits.classes, splits.counts(splits.train), splits.counts(splits.val), strict=True)
        rows["classes (train + val)"] = some(f"{name!r} {train:,} + {val:,}" for name, train, val in counts)
    rows |= reading_of([index.samples for index in data.indexes.values()], has_encoding=has_encoding)
    rows |= {"unused files": some(map(data.found.shown, unused))} if (unused := unused_files(data)) else {}
    return rows | ({"skipped": f"{splits.skipped:,} unreadable"} if splits.skipped else {})


def test_row(data: IndexedData[Any], splits: DataSplits) -> dict[str, str]:
    rows = {"test data": f"none that can be scored: {data.why_no_test}"} if data.why_no_test else {}
    if splits.test:
        place, count = "the rows that are marked so", f"{len(splits.test):,} samples"
        if index := data.indexes.get("test"):
            place = files_of(data, "test")
            count += f" and {index.samples.skipped:,} unreadable" if index.samples.skipped else ""
        rows = {"test data": f"{place}: {count}, scored once at the end"}
    return rows | ({"overlap": "; ".join(splits.dropped)} if splits.dropped else {})


def objective_rows(data: IndexedData[Any], splits: DataSplits) -> dict[str, str]:
    rows, labels = (
        {"objective": "; ".join(filter(None, [f"{splits.objective}: {data.reason}", data.alternative]))},
        splits.train.labels,
    )
    if splits.target == Target.NUMBER:
        rows["labels"] = f"from {labels.min():g} to {labels.max():g}, mean {labels.mean():.4g}, std {labels.std():.4g}"
    elif splits.target == Target.LABEL_SET:
        sizes = labels.sum(1)
        rows["labels"] = f"{sizes.mean():.2f} per sample; {int((sizes == 0).sum()):,} training samples have none"
    return rows


def reading_of(indexes: Sequence[DatasetIndex], *, has_encoding: bool) -> dict[str, str]:
    """How the files were parsed, with every variant if they differ. `has_encoding` is whether --encoding was set."""
    facts: dict[str, dict[str, None]] = {}
    for index in indexes:
        for name, values in index.read_as.items():
            facts.setdefault(name, {}).update(dict.fromkeys(values))
    rows = {name: some(values, between=" | ") for name, values in facts.items()}
    if not has_encoding and set(facts.get("encoding", ())) - {"ascii", *UNICODE}:
        text = next((index.not_ascii for index in indexes if index.not_ascii), None)
        rows["encoding"] += ", a guess" + (f" that gives {text!r}" if text else "") + "; --encoding overrides it"
    return rows


def unused_files(data: IndexedData[Any]) -> list[str]:
    dropped = [path for name, path in data.found.splits().items() if name not in data.indexes]
    holders = data.tables.values() if data.tables else data.indexes.values()
    return list(map(str, [*data.found.unused, *dropped, *(path for holder in holders for path in holder.unused)]))


def files_of(data: IndexedData[Any], split: str) -> str:
    place, table = data.found.splits()[split], data.tables.get(split)
    sources = [found.source._replace(place=found.train) for found in data.sources()]
    if split == "train" and sources != [DataSource(place)]:
        return data.found.shown(", ".join(map(str, sources)))
    if table and (place.is_dir() or table.files[1:]):
        names = (str(file.relative_to(place if place.is_dir() else place.parent)) for file in table.files)
        return f"{data.found.shown(place)}: {some(names)}"
    return data.found.shown(place)
