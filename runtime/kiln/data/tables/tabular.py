"""Turns the records of any table into rows, each with its input and its label."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kiln.data.loading.source import Unreadable
from kiln.data.tables.cells import as_number, as_text, fault_of
from kiln.data.tables.columns import ColumnSelector, prose_in
from kiln.data.tables.grid import Grid, Sample, column_of, is_whole_file
from kiln.data.tables.header import find_header
from kiln.data.tables.label_cells import BadLabel, read_label
from kiln.data.tables.layout import ROW_LIMIT, Layout, NoRowsError, Row, split_named, too_long
from kiln.data.tables.profile import Column
from kiln.errors import InputError
from kiln.settings.objectives import MULTI_LABEL

_NOTES = 10
_TOTAL = re.compile(
    r"\b(?:(?:grand |sub-? ?)?totals?|totale|totaal|sum|summe|suma|gesamt\w*|razem|toplam|итого|всего|average|mean)\b:?"
    r"|(?:[合总總小共][计計]|总和|平均[值値]?|합계)[:：]?",
    re.IGNORECASE,
)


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
        is_string = layout.objective == MULTI_LABEL and len(self._labels) == 1 and not self._labels[0].is_list
        self._at_spaces = is_string and (
            self._labels[0].may_be_spaced if layout.spaced_labels is None else layout.spaced_labels
        )
        self._totals: dict[str, None] = {}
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
        unused = [str(each) for each in self._unused if each.name or each.count]
        return facts | ({"unused columns": ", ".join(unused)} if unused else {})

    @property
    def id_column(self) -> str | None:
        return self._id.title if self._id else None

    def rows(self) -> Iterator[Row | Unreadable]:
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
        label = (
            read_label(cells, self._labels, self._layout.objective, at_spaces=self._at_spaces) if self._labels else None
        )
        if isinstance(label, BadLabel):
            return Unreadable(place, label.cause)
        row_id = as_text(cells[self._id.index]) if self._id else None
        split = split_named(cells[self._split.index]) if self._split else "train"
        image = getattr(cells[self._text.index], "content", None)
        return Row(text, label, place, pair=pair, id=row_id, image=image, split=split)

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
