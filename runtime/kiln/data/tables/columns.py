"""Chooses a table's input columns and label columns: by flag, else by name, else by content."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

from kiln.data.folders import is_image
from kiln.data.tables import names
from kiln.data.tables.layout import Layout, is_split_column
from kiln.data.tables.profile import Column
from kiln.errors import InputError
from kiln.settings.objectives import MULTI_LABEL, REGRESSION

_ROWS_TO_JUDGE = 20
_FOR_IMAGES = "if the rows name image files, pass their folder as --images"


@dataclass(frozen=True)
class Chosen:
    text: Column
    pair: Column | None
    labels: list[Column]
    id: Column | None
    split: Column | None


@dataclass(frozen=True)
class ColumnSelector:
    file: str
    columns: list[Column]
    saw_whole_file: bool
    layout: Layout

    def choose(self) -> Chosen:
        layout, role = self.layout, "image" if self.layout.images else "text"
        text = self._flagged(role, layout.text_column) or self._usual(layout.usual_text)
        pair = self._flagged("pair", layout.pair_column) or self._usual(layout.usual_pair)
        labels = self._given_labels() if layout.labelled else []
        self._require_different([(role, text), ("pair", pair), *(("label", each) for each in labels)])
        if layout.labelled and not labels and (named := self._only("label", _named(self._but(text, pair), {"label"}))):
            labels = [named]
        if layout.images:
            text = text or self._image(self._but(*labels))
        elif not text and not pair and layout.pairs is not False:
            text, pair = self._pair(self._but(*labels), needs_label=layout.labelled and not labels)
        text = text or self._text(self._but(pair, *labels))
        if layout.pairs and not pair:
            raise self._missing("pair", "the model takes two texts", looks="second texts")
        if layout.labelled and not labels:
            others = self._but(text, pair, self.split_in(self.columns))
            labels = self._labels(others, is_like_training=text.name == layout.usual_text)
        split = self.split_in(self._but(text, pair, *labels))
        return Chosen(text, pair, labels, None if layout.labelled else self._id(), split)

    def split_in(self, columns: list[Column]) -> Column | None:
        return next((each for each in columns if is_split_column(each.name, each.examples)), None)

    def _but(self, *taken: Column | None) -> list[Column]:
        return [column for column in self.columns if column not in taken]

    def _usual(self, name: str | None) -> Column | None:
        known = [column for column in self.columns if column.name or self.layout.has_usual_order]
        return next((column for column in known if column.title == name), None)

    def _flagged(self, role: str, wanted: str | None) -> Column | None:
        if wanted is None:
            return None
        if not (found := self._called(wanted)):
            fix = f"set --{role}-column to a name, or a number from 1. It has {_listed(self.columns)}."
            raise InputError(f"{self.file} has no column {wanted!r}.", fix)
        return self._only(role, found)

    def _called(self, wanted: str) -> list[Column]:
        if wanted.isdecimal():
            return [column for column in self.columns if str(column.index + 1) == wanted]
        exact = [column for column in self.columns if column.name == wanted]
        return exact or _named(self.columns, {names.fold(wanted)})

    def _given_labels(self) -> list[Column]:
        if (wanted := self.layout.label_column) is None:
            usual = [column for name in self.layout.usual_labels if (column := self._usual(name))]
            return usual if len(usual) == len(self.layout.usual_labels) else []
        several = [wanted] if self._usual(wanted) else [name.strip() for name in wanted.split(",") if name.strip()]
        return [column for name in several or [wanted] if (column := self._flagged("label", name))]

    def _require_different(self, given: list[tuple[str, Column | None]]) -> None:
        for (one, column), (other, same) in combinations(given, 2):
            if column and column == same:
                cause = f"{column} of {self.file} is given as both {one} and {other}."
                raise InputError(cause, "choose two different columns.")

    def _image(self, columns: list[Column]) -> Column:
        names_image = self.layout.names_image or (lambda cell: False)
        found = [each for each in columns if 2 * sum(map(names_image, each.examples)) > len(each.examples)]
        # Numbered files also match a column of numbered classes, or of row numbers.
        found = [each for each in found if each.varied] or found
        if image := self._only("image", _named(found, names.IMAGE) or [each for each in found if each.name] or found):
            return image
        raise self._missing("image", "check that --images is the folder that holds them", looks="names of images")

    def _pair(self, columns: list[Column], *, needs_label: bool) -> tuple[Column, Column] | tuple[None, None]:
        texts = _strings(columns)
        others = [each for each in columns if each.count and not each.numbers_rows]
        if len(others) >= 2 + needs_label:
            for first, second in names.PAIRS:
                both = _named(texts, {first}) + _named(texts, {second})
                if len(both) == 2 and (both[1].varied or both[1].words >= 2):  # an answer of yes or no is a label
                    return both[0], both[1]
        # With no header and no other column, there is nothing else that two texts could be for.
        prose = prose_in(texts)
        is_bare = not any(each.name for each in columns) and len(others) <= 3 - (self.layout.labelled > needs_label)
        return (prose[0], prose[1]) if len(prose) == 2 and is_bare and len(others) >= 2 + needs_label else (None, None)

    def _text(self, columns: list[Column]) -> Column:
        usable = [each for each in _strings(columns) if not _named([each], names.LABEL)]
        prose = [each for each in usable if each.varied and each.words >= 2]
        if named := self._only("text", _named(columns, {"text"}) or _named(prose or usable, names.TEXT)):
            return named
        if not usable:
            raise self._missing("text", f"a text is a string, not a number, a list or an object; {_FOR_IMAGES}")
        likely = prose or [each for each in usable if each.words >= 2] or [each for each in usable if each.varied]
        return self.text_among(likely, prose, usable)

    def text_among(self, likely: list[Column], prose: list[Column], usable: list[Column]) -> Column:
        likely = [each for each in usable if each in likely or each in prose_in(usable)] or usable
        text = self._only("text", likely) or likely[0]
        if all(map(is_image, text.examples)) or (text.unique and text.words <= 1 and names.is_file_or_id(text.name)):
            cause = f"{text} of {self.file} holds file names or ids, such as {text.examples[0][:80]!r}, and not texts."
            raise InputError(cause, f"{_FOR_IMAGES}; to train on it as text, set --text-column {text.index + 1}.")
        return text

    def _labels(self, columns: list[Column], *, is_like_training: bool) -> list[Column]:
        objective, usual = self.layout.objective, self.layout.usual_labels
        if named := self._only("label", _named(columns, names.LABEL)):
            return [named]
        # An unlabeled test file lacks only the label column, and another column may look like labels.
        if usual and is_like_training:
            raise self._missing("label", f"the training data has them in {', '.join(map(repr, usual))}")
        filled = [each for each in columns if each.count and not each.numbers_rows]
        numbers = [each for each in filled if each.numeric and not names.is_id(each.name)]
        one_hot, lists = [each for each in filled if each.truths], [each for each in filled if each.is_list]
        if objective == REGRESSION:
            found = _named(filled, names.QUANTITY) or numbers
        elif objective == MULTI_LABEL:
            found = _named(filled, names.MORE_LABELS) or lists or (one_hot if one_hot[1:] else self._classes(filled))
        else:
            found = self.with_scores(self._classes(filled) or _named(filled, names.MORE_LABELS) or numbers, numbers)
        if found[1:] and all(each.truths for each in found) and objective != REGRESSION:
            return one_hot
        if label := self._only("label", found):
            return [label]
        raise self._missing("label", "to train on the texts alone, use --objective causal-lm")

    def with_scores(self, found: list[Column], numbers: list[Column]) -> list[Column]:
        """A column of folds or genres must not win over a score."""
        if self.saw_whole_file and numbers and all(each.distinct == 1 for each in found):
            return numbers
        return [each for each in self.columns if each in found or each in _named(numbers, names.QUANTITY)]

    def _classes(self, columns: list[Column]) -> list[Column]:
        usable = [each for each in columns if not each.is_list]
        usable = [each for each in usable if not (each.unique and (each.count >= _ROWS_TO_JUDGE or each.words > 3))]
        usable = [each for each in usable if not each.unique] or usable
        # In a file sorted by label, the sample may show one label only.
        return ([each for each in usable if each.distinct > 1] if self.saw_whole_file else []) or usable

    def _id(self) -> Column | None:
        found = [each for each in self.columns if names.is_id(each.name) and (each.unique or names.is_index(each.name))]
        return self._flagged("id", self.layout.id_column) or next(iter(_named(found, {"id"}) + found), None)

    def _only(self, role: str, found: list[Column]) -> Column | None:
        if len(found) > 1:
            fix = f"choose with --{role}-column, by name or by number (such as --{role}-column {found[0].index + 1})"
            if role == "text" and self.layout.labelled:
                fix += f"; to train on two texts, add --pair-column {found[1].index + 1}"
            if role == "label" and len(one_hot := [each.title for each in found if each.truths]) > 1:
                fix += f"; for multi-label, list them: --label-column {shlex.quote(','.join(one_hot))}"
            raise InputError(f"in {self.file}, each of {_listed(found)} could be the {role}.", f"{fix}.")
        return found[0] if found else None

    def _missing(self, role: str, note: str, *, looks: str = "") -> InputError:
        return InputError(
            f"{self.file} has no column that looks like {looks or role + 's'}; it has {_listed(self.columns)}.",
            f"choose it with --{role}-column; {note}.",
        )


def _strings(columns: list[Column]) -> list[Column]:
    return [each for each in columns if each.count and not (each.numeric or each.is_list or names.is_index(each.name))]


def prose_in(columns: list[Column]) -> list[Column]:
    """One text of a pair may recur, as a question does with each of its answers."""
    recurring = [each for each in columns if each.words >= 4 and each.distinct > max(_ROWS_TO_JUDGE, each.count / 10)]
    return [each for each in columns if (each.varied and each.words >= 2) or each in recurring]


def _named(columns: Sequence[Column], wanted: Collection[str]) -> list[Column]:
    return [column for column in columns if column.name and names.fold(column.name) in wanted]


def _listed(columns: list[Column]) -> str:
    return ", ".join(map(str, columns[:20])) + (", …" if len(columns) > 20 else "")
