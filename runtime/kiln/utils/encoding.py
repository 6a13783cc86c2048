"""Detects a text encoding with charset_normalizer."""

UNICODE = ("utf_8", "utf_16", "utf_32")
_CANDIDATES = [*UNICODE, "cp1252", "gb18030", "cp950", "cp932", "cp949", "cp1251", "cp1253", "cp1255", "cp1256"]
"""Of those that fit equally well, the first wins."""


def encoding_of(content: bytes, given: str | None = None) -> str | None:
    """A byte-order mark outranks `given`."""
    from charset_normalizer import from_bytes

    matches = from_bytes(content, 1, len(content), 100, cp_isolation=_CANDIDATES, preemptive_behaviour=False)
    ranked = sorted(
        (name not in UNICODE, round(match.chaos, 1), -round(match.coherence, 1), _CANDIDATES.index(name))
        for match in matches
        for name in match.could_be_from_charset
        if match.bom or not given
    )
    return _CANDIDATES[ranked[0][-1]] if ranked else given
