"""What reaches a terminal: text from files and their names is made safe, and libraries' chatter is dropped."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

# Control characters other than tab and line feed, bidirectional overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def on_one_line(text: str) -> str:
    """For a column."""
    return printable(" ".join(text.replace("\t", " ").splitlines()))


@contextmanager
def discarding(*descriptors: int) -> Iterator[TextIO]:
    """Drops what is written to these file descriptors, also from C++. Yields the null device."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in descriptors:
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        yield nowhere
