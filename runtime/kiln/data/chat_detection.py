"""Tells a chat dataset from other text, before the model is chosen. Imports no torch."""

from dataclasses import replace
from pathlib import Path

from kiln.data.tables import Layout, open_table
from kiln.data.tables.chat.columns import UnfitConversationsError
from kiln.data.tables.layout import DETECT
from kiln.errors import InputError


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
