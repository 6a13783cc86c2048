"""Chooses the text column and the label column: by flag, else by name, else by content."""

from collections.abc import Collection
from dataclasses import dataclass

from kiln.data.tables import names
from kiln.data.tables.layout import Layout
from kiln.data.tables.profile import Column
from kiln.errors import InputError

_ROWS_TO_JUDGE = 20


@dataclass(frozen=True)
class ColumnSelector:
    file: str
    columns: list[Column]
    saw_whole_file: bool

    def choose(self, layout: Layout) -> tuple[Column, Column | None]:
        text = self._flagged("text", layout.text_column) or self._usual(layout.usual_text)
        if not layout.labelled:
            return text or self._text(self.columns), None
        label = self._flagged("label", layout.label_column) or self._usual(layout.usual_label)
        if text and text == label:
            raise InputError(f"{text} of {self.file} is given as both text and label.", "choose two different columns.")
        label = label or self._only("label", _named([each for each in self.columns if each != text], {"label"}))
        text = text or self._text([each for each in self.columns if each != label])
        # An unlabeled test file lacks only the label column, and another column may look like labels.
        if (
            not label
            and layout.usual_label
            and text.name == layout.usual_text
            and not _named(self.columns, names.LABEL)
        ):
            raise self._missing("label", f"the training data has them in {layout.usual_label!r}")
        return text, label or self._label([each for each in self.columns if each != text])

    def _usual(self, name: str | None) -> Column | None:
        return next((column for column in self.columns if name and column.name == name), None)

    def _flagged(self, role: str, wanted: str | None) -> Column | None:
        if wanted is None:
            return None
        if wanted.isdecimal():
            found = [column for column in self.columns if str(column.index + 1) == wanted]
        else:
            exact = [column for column in self.columns if column.name == wanted]
            found = exact or _named(self.columns, {names.fold(wanted)})
        if not found:
            fix = f"set --{role}-column to a name, or a number from 1. It has {_listed(self.columns)}."
            raise InputError(f"{self.file} has no column {wanted!r}.", fix)
        return self._only(role, found)

    def _text(self, columns: list[Column]) -> Column:
        usable = [each for each in columns if each.count and not each.numeric and not names.is_index(each.name)]
        usable = [each for each in usable if not _named([each], names.LABEL)]
        prose = [each for each in usable if each.varied and each.words >= 2]
        if named := self._only("text", _named(columns, {"text"}) or _named(prose or usable, names.TEXT)):
            return named
        if not usable:
            raise self._missing("text", "a text is a string, not a number, a list or an object")
        if prose:
            most = max(each.words for each in prose)
            likely = [each for each in prose if each.words >= min(3, most / 2)]
        else:
            likely = [each for each in usable if each.words >= 2] or [each for each in usable if each.varied] or usable
        return self._only("text", likely) or likely[0]

    def _label(self, columns: list[Column]) -> Column:
        if named := self._only("label", _named(columns, names.LABEL)):
            return named
        usable = [each for each in columns if each.count and not each.numbers_rows]
        usable = [each for each in usable if not (each.unique and (each.count >= _ROWS_TO_JUDGE or each.words > 3))]
        usable = [each for each in usable if not each.unique] or usable
        # In a file sorted by label, the sample may show one label only.
        if self.saw_whole_file:
            usable = [each for each in usable if each.distinct > 1] or usable
        if label := self._only("label", usable):
            return label
        raise self._missing("label", "to train on the texts alone, use --objective causal-lm")

    def _only(self, role: str, found: list[Column]) -> Column | None:
        if len(found) > 1:
            raise InputError(
                f"in {self.file}, each of {_listed(found)} could be the {role}.",
                f"choose with --{role}-column, by name or by number (such as --{role}-column {found[0].index + 1}).",
            )
        return found[0] if found else None

    def _missing(self, role: str, note: str) -> InputError:
        return InputError(
            f"{self.file} has no column that looks like {role}s; it has {_listed(self.columns)}.",
            f"choose it with --{role}-column; {note}.",
        )


def _named(columns: list[Column], wanted: Collection[str]) -> list[Column]:
    return [column for column in columns if column.name and names.fold(column.name) in wanted]


def _listed(columns: list[Column]) -> str:
    return ", ".join(map(str, columns[:20])) + (", …" if len(columns) > 20 else "")
