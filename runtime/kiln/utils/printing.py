"""Text from files and from their names, made safe for a terminal."""

import re

# Control characters other than tab and line feed, bidirectional overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def on_one_line(text: str) -> str:
    """For a column."""
    return printable(" ".join(text.replace("\t", " ").splitlines()))
