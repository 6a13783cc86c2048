"""What all table formats share: the options, records of cells, the header row, and the rows that a reader yields."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Protocol

from kiln.data.sampler import Unreadable
from kiln.data.spec import parse_split_name
from kiln.data.tables.cells import (
    ALL_CHAT_NAMES,
    IMAGE_NAMES,
    TRUTHS,
    as_label,
    as_list_text,
    as_text,
    fold,
    is_known,
    is_scalar,
)
from kiln.data.tables.conversation import Conversation
from kiln.errors import InputError

SAMPLE_ROWS = 1_000
SAMPLE_CHARACTERS = 2_000_000
_LIST_ROWS = 50

Record = tuple[int, Sequence[object]]
"""The number of a line or row, from 1, and its cells."""
Sample = list[tuple[int, list[str]]]

ROW_LIMIT = 1_000_000
"""Maximum number of characters in a row."""
DETECT, DETECT_FOR_CHAT_MODEL, PROMPTS = "detect", "detect for a chat model", "prompts"
_SPLIT_COLUMNS = ("split", "datasplit", "set", "subset", "dataset", "partition", "usage")
_LONGEST_SPLIT_NAME = 30
_TOP_ROWS = 10


class Grid(Protocol):
    name: str
    keys: list[str] | None
    """The names of the columns, in a format that keeps them apart from the rows."""
    splits_text: bool
    """Whether a separator inside a text can shift the cells of a row."""
    sample: Sample
    lists: dict[int, list[str]]
    """From `take_lists`."""

    @property
    def facts(self) -> dict[str, str]:
        """The format, and what was detected about it, such as the encoding."""

    def records(self, wanted: Collection[int]) -> Generator[Record | Unreadable]:
        """Cells outside the `wanted` columns may be non-empty placeholders."""


def take_sample(records: Iterable[Record | Unreadable]) -> Sample:
    """The first rows that are not empty, as text."""
    sample: Sample = []
    characters = 0
    for record in records:
        if isinstance(record, Unreadable):
            continue
        cells = [as_text(cell) for cell in record[1]]
        if any(cells) or any(isinstance(cell, list | dict) for cell in record[1]):
            sample.append((record[0], cells))
            characters += sum(map(len, cells))
        if is_full(len(sample), characters):
            break
    return sample


def take_lists(records: Iterable[Record | Unreadable]) -> dict[int, list[str]]:
    """For each column of lists, its first cells. They are kept out of the sample, since they may be long vectors."""
    lists: dict[int, list[str]] = {}
    for record in islice(records, _LIST_ROWS):
        for index, cell in enumerate(() if isinstance(record, Unreadable) else record[1]):
            if text := as_list_text(cell):
                lists.setdefault(index, []).append(text)
        if sum(len(text) for cells in lists.values() for text in cells) > 5 * SAMPLE_CHARACTERS:
            break
    return lists


def is_full(rows: int, characters: int) -> bool:
    return rows >= SAMPLE_ROWS or characters >= SAMPLE_CHARACTERS


def is_whole_file(sample: Sample) -> bool:
    return not is_full(len(sample), sum(len(cell) for _, cells in sample for cell in cells))


def column_of(sample: Sample, index: int) -> list[str]:
    """The column's non-empty cells."""
    return [cells[index] for _, cells in sample if index < len(cells) and cells[index]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The flags of the same names; None means detect. Its repr is part of the token cache's key."""

    text_column: str | None = None
    """A name, or a number from 1. With `images`, this is --image-column."""
    pair_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    header: bool | None = None
    sheet: str | None = None
    encoding: str | None = None
    objective: str | None = None
    """Regression or multi-label, once that is known: they read a label's cell in their own ways."""
    spaced_labels: bool | None = None
    """Whether spaces separate the labels of a cell that has no other separator."""
    labelled: bool = True
    """False for a language model and for prediction: no label column is needed."""
    pairs: bool | None = None
    """Whether a sample is two texts."""
    chat: str | None = None
    """Reads conversations: for an objective, to DETECT which one they are for, or as PROMPTS with no answer."""
    images: bool = False
    """Whether a sample is an image, which a cell holds or names."""
    names_image: Callable[[str], bool] | None = field(default=None, repr=False)
    """Whether a cell names a file in --images."""
    usual_text: str | None = None
    usual_pair: str | None = None
    usual_label: str | None = None
    usual_one_hot: tuple[str, ...] = ()
    """The columns that the training data used. A file that has those names uses them too."""
    usual_encodings: tuple[str, ...] = ()
    """What a stored run read its files as. A file that is not Unicode is taken to be in one of them."""
    skips_totals: bool = True
    wrap_grid: Callable[[Grid], Grid] | None = field(default=None, repr=False)
    """Changes the records before they become rows. `is_wrapped` stands for it in the cache's key."""
    is_wrapped: bool = False
    has_usual_order: bool = field(default=False, repr=False)
    """Whether a usual column may be given by its number too."""
    selector: type | None = field(default=None, repr=False)
    """In place of ColumnSelector."""
    mixture: str = ""
    """Of a mixed table, how its parts are read."""

    @property
    def usual_labels(self) -> tuple[str, ...]:
        return self.usual_one_hot or ((self.usual_label,) if self.usual_label else ())

    def column_names(self) -> set[str]:
        """The names that the flags give, folded."""
        given = (self.text_column, self.pair_column, self.id_column, *(self.label_column or "").split(","))
        return {fold(name) for name in (*given, self.label_column) if name and not name.replace(",", "").isdecimal()}

    def usual_names(self) -> frozenset[str]:
        """Of the columns of this kind of data, beside those of any table."""
        return ALL_CHAT_NAMES if self.chat else IMAGE_NAMES if self.images else frozenset()


class Row(NamedTuple):
    text: str
    """In a table of images, the image's name."""
    label: str | None
    place: str
    """Such as `reviews.csv:17`, for messages."""
    ends_document: bool = True
    pair: str | None = None
    id: str | None = None
    image: bytes | None = None
    """The content of the image file, if the table holds it."""
    split: str = "train"
    """Or val or test, if the table says so."""
    weight: float = 1.0
    conversation: Conversation | None = None
    """Its last message from the user is the row's text."""


def is_split_column(name: str, cells: Iterable[object]) -> bool:
    """By its values, such as `train` and `PublicTest`; or by its name, for a flag such as `is_test`."""
    texts = [text for cell in cells if (text := as_text(cell))]
    if flagged := _flagged_split(name):
        truths = [TRUTHS.get(as_label(text)) for text in texts]
        # Where most rows are `valid`, that says that they are correct.
        if truths and None not in truths:
            return flagged != "val" or 2 * truths.count(True) < len(truths)
    splits = {_split_in(text) if len(text) < _LONGEST_SPLIT_NAME else None for text in texts}
    return any(splits) if fold(name) in _SPLIT_COLUMNS else None not in splits and {"train"} < splits


def split_named(cell: object, column: str = "") -> str:
    text = as_text(cell)
    if (flagged := _flagged_split(column)) and (truth := TRUTHS.get(as_label(text))) is not None:
        return flagged if truth else "test" if flagged == "train" else "train"
    return _split_in(text) or "train"


@lru_cache(maxsize=1024)
def _split_in(text: str) -> str | None:
    split, rest = parse_split_name(text)
    return split if len(rest.split()) <= 1 else None


@lru_cache(maxsize=1024)
def _flagged_split(name: str) -> str | None:
    split, rest = parse_split_name(name)
    return split if rest in ("", "is", "in", "is image") else None


class Reader(Protocol):
    """Reads one file."""

    label_columns: tuple[str, ...]

    def describe(self) -> dict[str, str]: ...

    def rows(self) -> Iterator[Row | Unreadable]: ...


class NoRowsError(InputError):
    """Ignored when the file is one shard among others."""

    @classmethod
    def of(cls, name: str) -> "NoRowsError":
        return cls(
            f"{name} has no rows of data.", "check that it is the right file, and that it was copied completely."
        )


def too_long(place: str) -> InputError:
    return InputError(
        f"the row at {place} is longer than the limit of {ROW_LIMIT:,} characters.",
        "split or remove that row, or close its quote; a language model reads long documents from .txt files.",
    )


@dataclass(frozen=True)
class Header:
    number: int
    """The header's row number, or 0 if there is no such row."""
    names: list[str]
    """Empty if there is no header."""


def find_header(grid: Grid, layout: Layout) -> Header:
    if grid.keys is not None:
        return Header(0, grid.keys)
    if layout.header is False:
        return Header(0, [])
    sample = grid.sample
    first = _first_below_title(sample)
    given = layout.column_names()
    top = range(min(_TOP_ROWS, len(sample)))
    known = [_known_names(sample, at, given | layout.usual_names()) for at in top]
    # Away from the top of the table, one known word may be chance: a title, or a text.
    at = next((at for at in top if known[at] > 1 or (known[at] and at == first)), None)
    if at is not None:
        return Header(*sample[at])
    if _is_above_header(sample[first:]):
        return Header(*sample[first + 1])
    if layout.header or given or _reads_as_names(grid.name, sample[first:]):
        return Header(*sample[first])
    return Header(0, [])


def _first_below_title(sample: Sample) -> int:
    filled = [sum(map(bool, cells)) for _, cells in sample]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    for at, (_, cells) in enumerate(sample[:_TOP_ROWS]):
        # pandas leaves the name of its index empty.
        over_index = len(cells) == usual == 2 and not cells[0] and all(map(str.isdecimal, column_of(sample, 0)))
        is_comment = cells[0].startswith("# ") and filled[at] != usual
        if (filled[at] >= max(min(2, usual), usual - 1) or over_index) and not is_comment:
            return at
    return 0


def _known_names(sample: Sample, at: int, given: set[str]) -> int:
    cells = sample[at][1]
    known = [index for index, cell in enumerate(cells) if cell and (is_known(cell) or fold(cell) in given)]
    if not known:
        return 0
    # A word that recurs in its column is a label, such as `question` or `comment`.
    others = [record for record in sample if record[1] != cells]
    recurring = [index for index in known if cells[index] in column_of(others, index)]
    return len(known) if len(recurring) < len(known) else 0


def _reads_as_names(name: str, sample: Sample) -> bool:
    """Whether a first row with no known column name is a header, from how it differs from the rows below."""
    (number, cells), below = sample[0], sample[1:]
    filled = {index: cell for index, cell in enumerate(cells) if cell}
    if len(filled) > 1 and list(filled.values()) == [str(position) for position in range(len(filled))]:
        return True  # pandas' names for columns that have none
    columns = {index: column_of([record for record in below if record[1] != cells], index) for index in filled}
    if not below or any(is_scalar(cell) or cell in columns[index] for index, cell in filled.items()):
        return False
    over_numbers = any(map(_mostly_numbers, columns.values()))
    over_labels = any(len(column) > 3 and min(Counter(column).values()) > 1 for column in columns.values())
    if not all(map(_could_be_name, cells)):
        if not over_numbers:
            return False
    elif over_numbers or over_labels:
        return True
    elif not any(" " not in cell and _is_shortest(cell, columns[index]) for index, cell in filled.items()):
        return False
    raise InputError(
        f"cannot tell whether {name}:{number} is a header row: {', '.join(repr(cell[:40]) for cell in cells)}.",
        "pass --header on or --header off.",
    )


def _is_above_header(sample: Sample) -> bool:
    """Whether two rows of names stand above a column of numbers, as when the first groups the columns."""
    if len(sample) < 5 or not all(_could_be_name(cell) for _, cells in sample[:2] for cell in cells):
        return False
    return any(name and _all_numbers(column_of(sample[2:], index)) for index, name in enumerate(sample[1][1]))


def _could_be_name(cell: str) -> bool:
    return len(cell) <= 30 and len(cell.split()) <= 3 and not is_scalar(cell)


def _all_numbers(column: list[str]) -> bool:
    return bool(column) and all(map(is_scalar, column))


def _mostly_numbers(column: list[str]) -> bool:
    return sum(map(is_scalar, column)) > 0.8 * len(column)


def _is_shortest(cell: str, column: list[str]) -> bool:
    return all(len(cell) < len(other) for other in column)
