"""Asks charset_normalizer for a file's encoding, and refuses an answer that is in doubt."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from kiln.errors import InputError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatches

_BLOCK = 1 << 16
_SAMPLE_BYTES = 1 << 13
_MARKS = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE, codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UNICODE = ("utf_8", "utf_16", "utf_32")
_OTHER_SCRIPTS = ("cp932", "cp949", "cp1251", "cp1253", "cp1255", "cp1256")
# The bytes outside ASCII that it takes to believe in a code page.
_EVIDENCE = {"gb18030": 12, "cp950": 12} | dict.fromkeys(_OTHER_SCRIPTS, 200)
_CANDIDATES = [*_UNICODE, *_EVIDENCE, "cp1252"]
# No character of several bytes holds a byte below 0x30. Failing one, stop before a UTF-8 character begins.
_WHOLE_CHARACTERS = re.compile(rb"(?s).*[\x00-\x2f]|.+(?=[\xc0-\xff])|.*")
_PHRASE = re.compile(rb"[^\x00-\x2f]+(?: [^\x00-\x2f]+){0,2}")
# The library cannot tell Latin code pages apart. This is how the others look when read as cp1252.
_NOT_WESTERN = re.compile("[ýþðÝÞÐ]|[¹³ì][a-z]|[a-z][¹¿ŽŠŸ‚„]|õ(?!e)")
_MOST_CHAOS = 0.3
_CLOSE_CHAOS = 0.05
_CLOSE_COHERENCE = 0.1


def tell_encoding(path: Path, name: str, given: str | None, blocks: int | None) -> str:
    """`ascii` if that is all there is in the first `blocks` of 64 KiB. A byte-order mark outranks `given`."""
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        head = file.read(1024)
        mark = next((mark for mark in _MARKS if head.startswith(mark)), None)
        if given and not mark:
            return given
        if head.count(0) > len(head) / 4 and not mark:
            raise _untold(name, "it is not text, or is utf-16-le with no byte-order mark")
        file.seek(0)
        sample = mark or _telling_phrases(islice(_blocks(file), blocks))
    if not sample:
        return "ascii"
    # With no threshold to speak of, every encoding that decodes is returned, and so rivals can be seen.
    matches = from_bytes(sample, cp_isolation=_CANDIDATES, threshold=100, preemptive_behaviour=False)
    unicode = [match.encoding for match in matches if match.encoding in _UNICODE]
    return unicode[0] if unicode else _clear_winner(matches, sample, name)


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    rest = b""
    while block := file.read(_BLOCK):
        block = rest + block
        whole = _WHOLE_CHARACTERS.match(block) if len(block) >= _BLOCK else None
        end = whole.end() if whole else len(block)
        yield block[:end]
        rest = block[end:]
    yield rest


def _telling_phrases(blocks: Iterator[bytes]) -> bytes:
    """ASCII reads alike in every candidate, so it would only water down the evidence."""
    phrases: list[bytes] = []
    for block in islice((block for block in blocks if not block.isascii()), 16):
        phrases += [phrase for phrase in _PHRASE.findall(block) if not phrase.isascii()]
        if sum(map(len, phrases)) >= _SAMPLE_BYTES:
            break
    # One damaged row must not turn a UTF-8 file into a code page.
    sound = [phrase for phrase in phrases if phrase.decode(errors="ignore").encode() == phrase]
    kept = dict.fromkeys(sound if len(sound) > 0.7 * len(phrases) else phrases)
    return b"".join(b" " + phrase for phrase in kept)  # the space keeps damage from passing for a byte-order mark


def _clear_winner(matches: "CharsetMatches", sample: bytes, name: str) -> str:
    best = matches.best()
    if best is None or best.chaos > _MOST_CHAOS:
        raise _untold(name, "none of the usual ones fits")
    close = [
        encoding
        for match in matches
        if match.chaos < best.chaos + _CLOSE_CHAOS and match.coherence > best.coherence - _CLOSE_COHERENCE
        for encoding in match.could_be_from_charset
    ]
    evidence = sum(byte > 127 for byte in sample)
    # Accents and curly quotes stand alone among ASCII letters, where other scripts come in runs.
    if close == ["cp1252"] or len(re.findall(rb"[\x80-\xff]+", sample)) > 0.6 * evidence:
        if "cp1252" not in close or len(_NOT_WESTERN.findall(sample.decode("cp1252"))) > evidence / 50:
            raise _untold(name, "it could be cp1250, cp1254, cp850, mac-roman or cp1252")
        return "cp1252"
    if len(close) > 1:
        raise _untold(name, f"it could be {' or '.join(close)}")
    if evidence < _EVIDENCE[best.encoding]:
        raise _untold(name, f"it is not UTF-8, and too little of it speaks for {best.encoding}")
    return best.encoding


def _untold(name: str, why: str) -> InputError:
    fix = "name it, such as --encoding gb18030, cp950 (Big5) or cp1252; or save the file as UTF-8."
    return InputError(f"cannot tell the encoding of {name}: {why}.", fix)
