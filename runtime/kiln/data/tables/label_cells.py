"""Reads a row's label from its cell or cells."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kiln.data.tables.cells import (
    LIST,
    SEPARATORS,
    TRUTHS,
    as_label,
    as_list_text,
    as_number,
    as_text,
    fault_of,
    is_damaged,
)
from kiln.data.tables.profile import Column
from kiln.settings.objectives import MULTI_LABEL, REGRESSION


@dataclass(frozen=True)
class BadLabel:
    cause: str


def read_label(
    cells: Sequence[object], columns: list[Column], objective: str | None, *, at_spaces: bool
) -> str | BadLabel:
    """A list, or several columns, give a label that starts with LIST."""
    if len(columns) > 1:
        return _from_one_hot(cells, columns)
    cell = cells[columns[0].index]
    if isinstance(cell, list | dict):
        listed = as_list_text(cell) if columns[0].is_list or objective == MULTI_LABEL else ""
        return listed if listed and not is_damaged(listed) else BadLabel("its label is a list or an object")
    if not (text := as_text(cell)) and objective == MULTI_LABEL:
        return LIST
    if fault := fault_of(text):
        return BadLabel(f"its label {fault}")
    if objective == MULTI_LABEL:
        return as_list_text(split_labels(text, at_spaces=at_spaces))
    if objective == REGRESSION and math.isnan(as_number(as_label(text))):
        return BadLabel(f"its label {text[:40]!r} is no plain number, without units or thousands separators")
    return as_label(text)


def split_labels(text: str, *, at_spaces: bool = False) -> list[str]:
    """Takes `a,b`, `a;b`, `a|b`, and a list as pandas, numpy or JSON writes it."""
    if text[0] + text[-1] in ("[]", "{}"):
        quoted = [one or other for one, other in re.findall(r"'([^']+)'|\"([^\"]+)\"", text)]
        return quoted or text[1:-1].replace(",", " ").split()
    parts = text.split() if at_spaces and not SEPARATORS.search(text) else SEPARATORS.split(text)
    return [part.strip() for part in parts if part.strip()]


def _from_one_hot(cells: Sequence[object], columns: list[Column]) -> str | BadLabel:
    present = []
    for column in columns:
        text = as_text(cells[column.index])
        # Where no cell says 0, people have left the cell empty for it.
        truth = TRUTHS.get(as_label(text)) if text or False in column.truths else False
        if truth is None:
            return BadLabel(f"its label {column} is {repr(text[:40]) if text else 'empty'}, and not 0 or 1")
        present += [column.title] * truth
    return LIST + LIST.join(present)
