"""Chooses a table's input and label columns (by flag, else by name, else by content), and yields its rows."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from kiln.console import first_few
from kiln.data.files import is_image
from kiln.data.sampler import Unreadable
from kiln.data.tables.cells import (
    IMAGE_NAMES,
    LABEL_NAMES,
    MORE_LABEL_NAMES,
    PAIR_NAMES,
    QUANTITY_NAMES,
    TEXT_NAMES,
    BadLabel,
    Column,
    as_number,
    as_text,
    fault_of,
    fold,
    is_file_or_id,
    is_id,
    is_index,
    read_label,
)
from kiln.data.tables.conversation import is_filled
from kiln.data.tables.layout import (
    ROW_LIMIT,
    Grid,
    Layout,
    NoRowsError,
    Row,
    Sample,
    column_of,
    find_header,
    is_split_column,
    is_whole_file,
    split_named,
    too_long,
)
from kiln.data.tables.text_formats import LateKeys
from kiln.errors import InputError
from kiln.settings.specs import Target, target_of

_ROWS_TO_JUDGE = 20
_FOR_IMAGES = "if the rows name image files, pass their folder as --images"

_NOTES = 10
_TOTAL = re.compile(
    r"\b(?:(?:grand |sub-? ?)?totals?|totale|totaal|sum|summe|suma|gesamt\w*|razem|toplam|итого|всего|average|mean)\b:?"
    r"|(?:[合总總小共][计計]|总和|平均[值値]?|합계)[:：]?",
    re.IGNORECASE,
)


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
            others = self._but(text, pair, self.split_in(self._but(text, pair, *_named(self.columns, LABEL_NAMES))))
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
        return exact or _named(self.columns, {fold(wanted)})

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
        if image := self._only("image", _named(found, IMAGE_NAMES) or [each for each in found if each.name] or found):
            return image
        raise self._missing("image", "check that --images is the folder that holds them", looks="names of images")

    def _pair(self, columns: list[Column], *, needs_label: bool) -> tuple[Column, Column] | tuple[None, None]:
        texts = _strings(columns)
        others = [each for each in columns if each.count and not each.numbers_rows]
        if len(others) >= 2 + needs_label:
            for first, second in PAIR_NAMES:
                both = _named(texts, {first}) + _named(texts, {second})
                if len(both) == 2 and (both[1].varied or both[1].words >= 2):  # an answer of yes or no is a label
                    return both[0], both[1]
        # With no header and no other column, there is nothing else that two texts could be for.
        prose = prose_in(texts)
        is_bare = not any(each.name for each in columns) and len(others) <= 3 - (self.layout.labelled > needs_label)
        return (prose[0], prose[1]) if len(prose) == 2 and is_bare and len(others) >= 2 + needs_label else (None, None)

    def _text(self, columns: list[Column]) -> Column:
        usable = [each for each in _strings(columns) if not _named([each], LABEL_NAMES)]
        prose = [each for each in usable if each.varied and each.words >= 2]
        if named := self._only("text", _named(columns, {"text"}) or _named(prose or usable, TEXT_NAMES)):
            return named
        if not usable:
            raise self._missing("text", f"a text is a string, not a number, a list or an object; {_FOR_IMAGES}")
        likely = prose or [each for each in usable if each.words >= 2] or [each for each in usable if each.varied]
        return self.text_among(likely, prose, usable)

    def text_among(self, likely: list[Column], prose: list[Column], usable: list[Column]) -> Column:
        likely = [each for each in usable if each in likely or each in prose_in(usable)] or usable
        text = self._only("text", likely) or likely[0]
        if all(map(is_image, text.examples)) or (text.unique and text.words <= 1 and is_file_or_id(text.name)):
            cause = f"{text} of {self.file} holds file names or ids, such as {text.examples[0][:80]!r}, and not texts."
            raise InputError(cause, f"{_FOR_IMAGES}; to train on it as text, set --text-column {text.index + 1}.")
        return text

    def _labels(self, columns: list[Column], *, is_like_training: bool) -> list[Column]:
        target, usual = target_of(self.layout.objective), self.layout.usual_labels
        if named := self._only("label", _named(columns, LABEL_NAMES)):
            return [named]
        # An unlabeled test file lacks only the label column, and another column may look like labels.
        if usual and is_like_training:
            raise self._missing("label", f"the training data has them in {', '.join(map(repr, usual))}")
        filled = [each for each in columns if each.count and not each.numbers_rows]
        numbers = [each for each in filled if each.numeric and not is_id(each.name)]
        one_hot, lists = [each for each in filled if each.truths], [each for each in filled if each.is_list]
        if target == Target.NUMBER:
            found = _named(filled, QUANTITY_NAMES) or numbers
        elif target == Target.LABEL_SET:
            found = _named(filled, MORE_LABEL_NAMES) or lists or (one_hot if one_hot[1:] else self._classes(filled))
        else:
            found = self.with_scores(self._classes(filled) or _named(filled, MORE_LABEL_NAMES) or numbers, numbers)
        if found[1:] and all(each.truths for each in found) and target != Target.NUMBER:
            return one_hot
        if label := self._only("label", found):
            return [label]
        raise self._missing("label", "to train on the texts alone, use --objective causal-lm")

    def with_scores(self, found: list[Column], numbers: list[Column]) -> list[Column]:
        """A column of folds or genres must not win over a score."""
        if self.saw_whole_file and numbers and all(each.distinct == 1 for each in found):
            return numbers
        return [each for each in self.columns if each in found or each in _named(numbers, QUANTITY_NAMES)]

    def _classes(self, columns: list[Column]) -> list[Column]:
        usable = [each for each in columns if not each.is_list]
        usable = [each for each in usable if not (each.unique and (each.count >= _ROWS_TO_JUDGE or each.words > 3))]
        usable = [each for each in usable if not each.unique] or usable
        # In a file sorted by label, the sample may show one label only.
        return ([each for each in usable if each.distinct > 1] if self.saw_whole_file else []) or usable

    def _id(self) -> Column | None:
        found = [each for each in self.columns if is_id(each.name) and (each.unique or is_index(each.name))]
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
    return [each for each in columns if each.count and not (each.numeric or each.is_list or is_index(each.name))]


def prose_in(columns: list[Column]) -> list[Column]:
    """One text of a pair may recur, as a question does with each of its answers."""
    recurring = [each for each in columns if each.words >= 4 and each.distinct > max(_ROWS_TO_JUDGE, each.count / 10)]
    return [each for each in columns if (each.varied and each.words >= 2) or each in recurring]


def _named(columns: Sequence[Column], wanted: Collection[str]) -> list[Column]:
    return [column for column in columns if column.name and fold(column.name) in wanted]


def _listed(columns: list[Column]) -> str:
    return first_few(columns, most=20)


class Tabular:
    def __init__(self, grid: Grid, layout: Layout) -> None:
        self._grid = grid
        if not grid.sample:
            raise NoRowsError.of(grid.name)
        self._header = find_header(grid, layout)
        body = [record for record in grid.sample if record[0] > self._header.number]
        if not body:
            raise NoRowsError.of(grid.name)
        self._width = self._count_columns(body)
        titles = self._header.names + [""] * self._width
        headed = bool(self._header.names)
        columns = [
            Column.of(at, titles[at], values or grid.lists.get(at, []), headed=headed, is_list=not values)
            for at in range(self._width)
            for values in [column_of(body, at)]
        ]
        # Lines of prose may happen to have one comma each.
        clauses = grid.facts.get("separator") == "comma" and all(each.unique and each.words > 2 for each in columns)
        if (
            layout.labelled
            and grid.keys is None
            and (self._width == 1 or (clauses and not (headed or layout.label_column)))
        ):
            raise InputError(
                f"{grid.name} does not split into a text and a label on each row.",
                "for plain text, use --objective causal-lm; in a table, quote the cells that hold the separator.",
            )
        self._layout = layout
        chosen = (layout.selector or ColumnSelector)(grid.name, columns, is_whole_file(grid.sample), layout).choose()
        self._text, self._pair, self._labels, self._id = chosen.text, chosen.pair, chosen.labels, chosen.id
        self._used = [each for each in (self._text, self._pair, *self._labels, self._id) if each]
        self._unused = [each for each in columns if each not in self._used[: -1 if self._id else None]]
        self._split = chosen.split
        if self._split:
            self._used.append(self._split)
            self._unused.remove(self._split)
        self._target = target_of(layout.objective)
        is_string = self._target == Target.LABEL_SET and len(self._labels) == 1 and not self._labels[0].is_list
        self._at_spaces = is_string and (
            self._labels[0].may_be_spaced if layout.spaced_labels is None else layout.spaced_labels
        )
        self._totals: dict[str, None] = {}
        self._unlabeled_tests = 0
        self.label_columns = tuple(each.title for each in self._labels)

    def describe(self) -> dict[str, str]:
        facts = dict(self._grid.facts)
        if self._grid.keys is None:
            facts["header"] = f"row {self._header.number}" if self._header.number else "none"
        facts["image column" if self._layout.images else "text column"] = self._text.title
        facts |= {"pair column": self._pair.title} if self._pair else {}
        facts |= {"label column": ", ".join(self.label_columns)} if self._labels else {}
        facts |= {"split column": self._split.title} if self._split else {}
        facts |= {"label separator": "space"} if self._at_spaces else {}
        is_inferred = self._labels and not (self._pair or self._layout.text_column or self._layout.images)
        if is_inferred and (other := next(iter(prose_in([each for each in self._unused if not each.is_list])), None)):
            facts["unused text"] = f"{other}; to train on both texts, add --pair-column {other.index + 1}"
        facts |= {"ignored totals": ", ".join(list(self._totals)[:5])} if self._totals else {}
        facts |= {"test rows with no label": f"{self._unlabeled_tests:,}, left out"} if self._unlabeled_tests else {}
        unused = [str(each) for each in self._unused if each.name or each.count]
        return facts | ({"unused columns": ", ".join(unused)} if unused else {})

    @property
    def id_column(self) -> str | None:
        return self._id.title if self._id else None

    def rows(self) -> Iterator[Row | Unreadable]:
        self._unlabeled_tests = 0
        return self._without_totals(self._rows()) if self._labels and self._layout.skips_totals else self._rows()

    def _without_totals(self, rows: Iterator[Row | Unreadable]) -> Iterator[Row | Unreadable]:
        """Leaves out a row that is named as a total and holds a sum. In the last row, one of the two is enough."""
        whole, section = _Sum(), _Sum()
        held: list[Row | Unreadable] = []  # what would be a total if it were last, and the notes below it
        for row in rows:
            if isinstance(row, Unreadable) and 0 < len(held) < _NOTES:
                held.append(row)
                continue
            yield from held
            held = []
            if isinstance(row, Unreadable) or math.isnan(value := as_number(row.label or "")):
                yield row
                continue
            named = len(row.text) < 40 and _TOTAL.search(row.text)
            is_bare = named and named[0] == row.text
            if named and any(each.gives(value, 2 if is_bare else 3) for each in (whole, section)):
                self._totals[row.place], section = None, _Sum()
                continue
            if is_bare or (whole.gives(value, 5) and abs(value) > whole.largest):
                held = [row]
            else:
                yield row
            whole.add(value)
            section.add(value)
        if held and isinstance(held[0], Row):
            self._totals[held[0].place] = None
        yield from held[1:]

    def _rows(self) -> Iterator[Row | Unreadable]:
        for record in self._grid.records([column.index for column in self._used]):
            if isinstance(record, Unreadable):
                yield record
            elif record[0] > self._header.number and (row := self._row(*record)):
                yield row

    def _count_columns(self, body: Sample) -> int:
        if self._grid.keys is not None:
            return len(self._grid.keys)
        widths = Counter(_filled_width(cells) for _, cells in body)
        usual = max(widths, key=lambda width: (widths[width], width))
        if not self._grid.splits_text:
            return max(*widths, _filled_width(self._header.names))
        return _filled_width(self._header.names) or usual

    def _row(self, number: int, cells: Sequence[object]) -> Row | Unreadable | None:
        """None for an empty row, and for a repeated header, as in concatenated files."""
        place = f"{self._grid.name}:{number}"
        if len(cells) < self._width:
            cells = [*cells, *[None] * (self._width - len(cells))]
        elif len(cells) > self._width and self._grid.splits_text and any(map(as_text, cells[self._width :])):
            return Unreadable(place, f"it has {len(cells)} cells, where the table has {self._width}")
        text = as_text(cells[self._text.index])
        if not text and self._pair and as_text(cells[self._pair.index]):  # as where an article has no title
            text = " "
        if len(text) > ROW_LIMIT:
            raise too_long(place)
        if fault := fault_of(text):
            if all(not isinstance(cell, list | dict) and not as_text(cell) for cell in cells):
                return None
            return _unreadable(place, "image" if self._layout.images else "text", cells[self._text.index], fault)
        if text == self._text.name and self._header.number and self._repeats_header(cells):
            return None
        pair = as_text(cells[self._pair.index]) if self._pair else None
        if pair and len(pair) > ROW_LIMIT:
            raise too_long(place)
        if pair and (fault := fault_of(pair)):
            return Unreadable(place, f"its second text {fault}")
        split = split_named(cells[self._split.index], self._split.name) if self._split else "train"
        if split == "test" and self._labels and not any(is_filled(cells[each.index]) for each in self._labels):
            self._unlabeled_tests += 1
            return None
        if isinstance(cells[-1], LateKeys):
            self._require_no_label_in(cells[-1], place)
        label = read_label(cells, self._labels, self._target, at_spaces=self._at_spaces) if self._labels else None
        if isinstance(label, BadLabel):
            return Unreadable(place, label.cause)
        row_id = as_text(cells[self._id.index]) if self._id else None
        image = getattr(cells[self._text.index], "content", None)
        return Row(text, label, place, pair=pair, id=row_id, image=image, split=split)

    def _require_no_label_in(self, late: LateKeys, place: str) -> None:
        """The label column was chosen from the first rows, which lack these keys."""
        is_guessed = not (self._layout.label_column or self._layout.usual_labels or _named(self._labels, LABEL_NAMES))
        key = next((key for key in late if fold(key) in LABEL_NAMES and is_filled(late[key])), None)
        if key and self._labels and is_guessed:
            cause = f"{place} has the key {key!r}, and the first rows have only {self._labels[0]} to take as labels."
            raise InputError(cause, "put the labeled rows first, or choose with --label-column.")

    def _repeats_header(self, cells: Sequence[object]) -> bool:
        return self._width > 1 and all(as_text(a) == b for a, b in zip(cells, self._header.names, strict=False))


class _Sum:
    def __init__(self) -> None:
        self._total, self._terms, self.largest = 0.0, 0, 0.0

    def add(self, value: float) -> None:
        self._total += value
        self._terms += value != 0
        self.largest = max(self.largest, abs(value))

    def gives(self, value: float, least_terms: int) -> bool:
        """Allows for rounded cells. A sum of fewer terms could match by chance."""
        return self._terms >= least_terms and math.isclose(value, self._total, rel_tol=1e-3)


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _unreadable(place: str, role: str, cell: object, fault: str) -> Unreadable:
    return Unreadable(place, f"its {role} {'is a list or an object' if isinstance(cell, list | dict) else fault}")
