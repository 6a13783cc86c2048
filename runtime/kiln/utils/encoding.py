"""Names the encoding of some bytes, or refuses them if charset_normalizer is not sure."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from kiln.errors import InputError

UNICODE = ("utf_8", "utf_16", "utf_32")
SAMPLE_BYTES = 1 << 14
_MARKS = {
    "utf_32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf_16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf_8": (codecs.BOM_UTF8,),
}
_SAMPLE = re.compile(rb"(?s).{,%d}[^\0-\x2f]*" % SAMPLE_BYTES)  # no multi-byte character has a byte below 0x30
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_LEAST_BYTES = 200
_MOST_CHAOS = 0.2
"""The library's own limit. Given to it, it would reject a text for its first few characters."""


def marked_encoding(content: bytes) -> str | None:
    return next((name for name, marks in _MARKS.items() if content.startswith(marks)), None)


def is_utf8(content: bytes, least: int = 1) -> bool:
    """Whether it has `least` characters beyond ASCII in UTF-8. A few damaged bytes cost only their rows."""
    text = content.decode(errors="replace")
    wide = len(text) - len(text.encode("ascii", "ignore"))
    return wide >= least and 5 * text.count("\ufffd") < wide


def detect_encoding(content: bytes, name: str, usual: Sequence[str] = ()) -> str:
    """For text that is not Unicode. If it is known to be in one of the `usual` encodings, the best of them will do."""
    from charset_normalizer import from_bytes

    if len(usual := [each for each in usual if each not in ("ascii", *UNICODE)]) == 1:
        return usual[0]
    sample = _SAMPLE.findall(b"\n".join(line for line in content.splitlines() if not line.isascii()))[0]
    matches = from_bytes(sample, 1, len(sample), 100, usual, _UNMARKED, preemptive_behaviour=False)
    fits = [match for match in matches if usual or match.chaos < _MOST_CHAOS]
    if fits and (usual or _is_sure(fits, sample)):
        return fits[0].encoding
    guesses = [f"{match.encoding} gives {_excerpt(str(match))!r}" for match in (fits or list(matches))[:3]]
    raise InputError(
        f"cannot tell the encoding of {name}" + (f": {'; '.join(guesses)}." if guesses else "."),
        "name it with --encoding, such as gb18030 (GBK), cp950 (Big5), cp1252 (Western) or cp1250; or use UTF-8.",
    )


def _is_sure(fits: list[Any], sample: bytes) -> bool:
    """Never of a code page with one byte a character, since any text fits it. Coherence means a known language."""
    return bool(fits[0].multi_byte_usage and (fits[0].coherence or (len(fits) == 1 and len(sample) >= _LEAST_BYTES)))


def _excerpt(text: str) -> str:
    first = next((at for at, character in enumerate(text) if not character.isascii()), 0)
    return text[max(0, first - 10) : first + 30]
