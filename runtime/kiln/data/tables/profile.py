"""Statistics of one column, from a sample of rows."""

import re
from dataclasses import dataclass

from kiln.data.tables import names
from kiln.data.tables.cells import SEPARATORS, TRUTHS, as_label, is_scalar

_LETTER = re.compile(r"[^\W\d_]")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_VALUES_MEASURED = 200


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    count: int
    """The number of non-empty cells."""
    distinct: int
    words: float
    """The mean number of words per cell."""
    numeric: bool
    numbers_rows: bool
    truths: frozenset[bool]
    """Which of 0 and 1 it holds. Empty unless nearly every cell is one of them."""
    is_list: bool
    may_be_spaced: bool
    """No cell has another separator, so spaces may be what separates its labels."""
    examples: tuple[str, ...]

    @classmethod
    def of(cls, index: int, name: str, values: list[str], *, headed: bool, is_list: bool = False) -> "Column":
        labels = [as_label(value[:100]) for value in values]
        truths = [TRUTHS[label] for label in labels if label in TRUTHS]
        measured = values[:: len(values) // _VALUES_MEASURED + 1]
        return cls(
            index=index,
            name=name,
            count=len(values),
            distinct=len(set(labels)),
            words=sum(map(_words, measured)) / max(1, len(measured)),
            numeric=sum(map(is_scalar, values)) > 0.9 * len(values),
            numbers_rows=names.is_index(name) or (headed and index == 0 and not name) or _counts_up(values),
            truths=frozenset(truths if len(truths) > 0.9 * len(labels) else ()),
            is_list=is_list,
            may_be_spaced=not any(map(SEPARATORS.search, values)),
            examples=tuple(measured),
        )

    @property
    def varied(self) -> bool:
        return self.distinct > self.count / 2

    @property
    def unique(self) -> bool:
        return self.distinct > 0.9 * self.count

    @property
    def title(self) -> str:
        return self.name or str(self.index + 1)

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.index + 1}"


def _words(text: str) -> float:
    """Chinese, Japanese and Thai have no spaces, and about two characters per word."""
    spaced, characters = _UNSPACED.subn(" ", text[:1000])
    return characters / 2 + sum(_LETTER.search(word) is not None for word in spaced.split())


def _counts_up(values: list[str]) -> bool:
    if len(values) < 3 or not all(len(value) < 19 and value.isdecimal() for value in values):
        return False
    return list(map(int, values)) == list(range(int(values[0]), int(values[0]) + len(values)))
