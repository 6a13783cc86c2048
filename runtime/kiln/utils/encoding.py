"""The Unicode encodings, and their byte-order marks."""

import codecs

UNICODE = ("utf_8", "utf_16", "utf_32")
_MARKS = {
    "utf_32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf_16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf_8": (codecs.BOM_UTF8,),
}


def marked_encoding(content: bytes) -> str | None:
    return next((name for name, marks in _MARKS.items() if content.startswith(marks)), None)
