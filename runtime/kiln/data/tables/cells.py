"""Normalizes cell values, whichever format and locale stored them."""

import math
import re
import unicodedata
from functools import lru_cache

LIST = "\0"
"""No text holds it."""
SEPARATORS = re.compile("[,;|，；、]")
"""Between the labels of one cell."""
TRUTHS = {"0": False, "1": True, "false": False, "true": True}
_LONGEST_LIST = 5_000
_LARGEST_NUMBER = 1e18
"""Its square fits in float32."""
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)?(?:[eE][+-][0-9]{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NARROW_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!"}
# Excel writes booleans in capitals, in the language of its menus.
_BOOLEANS = {
    **dict.fromkeys(("TRUE", "True", "true", "WAHR", "VRAI", "VERDADERO", "VERDADEIRO", "VERO", "WAAR"), "true"),
    **dict.fromkeys(("FALSE", "False", "false", "FALSCH", "FAUX", "FALSO", "ONWAAR"), "false"),
}


def as_text(cell: object) -> str:
    """Empty for a missing value, and for a list or an object."""
    if isinstance(cell, str):
        if "\r" in cell:
            cell = cell.replace("\r\n", "\n").replace("\r", "\n")
        return cell.replace("\0", "").strip()
    if cell is None or isinstance(cell, list | dict) or cell != cell:  # NaN differs from itself
        return ""
    return str(cell)


def as_list_text(cell: object) -> str:
    """A short list of scalars as one string, with LIST before each item; or empty, for any other value."""
    if not isinstance(cell, list) or len(cell) > _LONGEST_LIST or any(isinstance(item, list | dict) for item in cell):
        return ""
    return LIST + LIST.join(as_label(text) for item in cell if (text := as_text(item)))


def as_number(label: str) -> float:
    """NaN for a label that is no number, or could be either of two, as 1,500."""
    try:
        return value if abs(value := float(label)) < _LARGEST_NUMBER and "_" not in label else math.nan
    except ValueError:
        return math.nan


class Label(str):
    spelling: str
    """The label as written in the file."""


@lru_cache(maxsize=1024)
def as_label(text: str) -> Label:
    label = Label(_canonical(text))
    label.spelling = unicodedata.normalize("NFC", text)
    return label


def _canonical(text: str) -> str:
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if not _NUMBER.fullmatch(text.translate(_NARROW_DIGITS)):
        return unicodedata.normalize("NFC", text)
    if _THOUSANDS.fullmatch(text := text.translate(_NARROW_DIGITS)):
        return text
    text = text.replace(",", ".")
    # Only an all-zero decimal part is dropped, since 1.1 and 1.10 may be the codes of two classes.
    return re.sub(r"\.0+$", "", str(float(text)) if "e" in text.lower() else text)


def is_scalar(text: str) -> bool:
    """A number or a boolean: neither a text nor the name of a column."""
    return text in _BOOLEANS or _NUMBER.fullmatch(text) is not None


def is_damaged(text: str) -> bool:
    """Bytes that did not decode leave a lone surrogate, as does half an emoji in JSON."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def fault_of(text: str) -> str | None:
    """Why this cell cannot be a text or a label, or None if it can."""
    if not text:
        return "is empty"
    if is_damaged(text):
        return "has bytes that are not valid in the file's encoding"
    if text in _SPREADSHEET_ERRORS:
        return f"is the spreadsheet error {text}"
    return None
