"""The table options, and the rows that a reader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kiln.data.loading.source import Unreadable
from kiln.errors import InputError

ROW_LIMIT = 1_000_000
"""Maximum number of characters in a row."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The flags of the same names; None means detect. Its repr is part of the token cache's key."""

    text_column: str | None = None
    """A name, or a number from 1."""
    label_column: str | None = None
    header: bool | None = None
    sheet: str | None = None
    encoding: str | None = None
    labelled: bool = True
    """False for a language model and for prediction: no label column is needed."""
    usual_text: str | None = None
    usual_label: str | None = None
    """The columns that the training data used. A file that has those names uses them too."""


class Row(NamedTuple):
    text: str
    label: str | None
    place: str
    """Such as `reviews.csv:17`, for messages."""
    ends_document: bool = True


class Reader(Protocol):
    """Reads one file."""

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
