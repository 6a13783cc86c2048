"""The table options, and the rows that a reader yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kiln.data.loading.source import Unreadable
from kiln.data.tables.chat.conversation import Conversation
from kiln.data.tables.grid import Grid
from kiln.data.tables.names import IMAGE, OF_CHAT, fold
from kiln.errors import InputError

ROW_LIMIT = 1_000_000
"""Maximum number of characters in a row."""
DETECT, DETECT_FOR_CHAT_MODEL, PROMPTS = "detect", "detect for a chat model", "prompts"
_SPLIT_COLUMNS = ("split", "datasplit", "set", "subset", "dataset", "partition", "usage")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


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
        return OF_CHAT if self.chat else IMAGE if self.images else frozenset()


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
    return fold(name) in _SPLIT_COLUMNS and any(fold(str(cell)) in _SPLIT_NAMES for cell in cells)


def split_named(cell: object) -> str:
    return _SPLIT_NAMES.get(fold(cell), "train") if isinstance(cell, str) else "train"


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
