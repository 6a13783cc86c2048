"""What reaches a terminal: text made safe to print, and the phase that a command is busy with."""

import atexit
import gc
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

# Control characters other than tab and line feed, bidirectional overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

SHOWN_AFTER = "KILN_PROGRESS_AFTER"
"""The variable for how many seconds a phase stays silent. With `inf`, none is shown."""
_USUAL_SECONDS, _SECONDS_BETWEEN_LINES = 2.0, 10.0

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def on_one_line(text: str) -> str:
    """For a column."""
    return printable(" ".join(text.replace("\t", " ").splitlines()))


def some(names: Iterable[str], *, most: int = 8, between: str = ", ") -> str:
    """The first of them, and how many more there are."""
    listed = list(names)
    return between.join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def first_few(names: Sequence[object], *, most: int = 3) -> str:
    return ", ".join(map(str, names[:most])) + (", …" if len(names) > most else "")


def print_escaped(text: str, file: TextIO) -> None:
    """Escapes the characters that the file's encoding lacks."""
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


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


@dataclass(eq=False)
class Phase:
    name: str
    unit: str
    total: int | None
    done: int = 0
    """How many units. The phase's own code counts them."""
    began: float = field(default_factory=time.monotonic)
    due: float = 0.0
    """When its next line is."""

    def __str__(self) -> str:
        of = f" of {self.total:,}" if self.total else ""
        count = f"{self.done:,}{of} {self.unit}, " if self.done else ""
        return on_one_line(f"{self.name}: {count}{time.monotonic() - self.began:.0f} s so far")


_open: list[Phase] = []


@contextmanager
def phase(name: str, unit: str = "", total: int | None = None) -> Iterator[Phase]:
    """Phases nest. An outer one covers the time that no inner one accounts for, so no long wait goes unshown.

    The lines are whole ones on a terminal too, since libraries and user code write there as well.
    """
    own, ended, delay = Phase(name, unit, total), threading.Event(), _delay()
    own.due = own.began + delay
    watcher = threading.Thread(target=_watch, args=(own, ended, delay), name="kiln-phase", daemon=True)
    _open.append(own)
    try:
        if os.environ.get("LOCAL_RANK", "0") in ("", "0") and delay < threading.TIMEOUT_MAX:
            with suppress(RuntimeError):  # the limit on threads is reached
                watcher.start()
        yield own
    finally:
        ended.set()
        _open.remove(own)
        if watcher.is_alive():
            watcher.join()


def _delay() -> float:
    try:
        return float(os.environ.get(SHOWN_AFTER, ""))
    except ValueError:
        return _USUAL_SECONDS


def _watch(own: Phase, ended: threading.Event, delay: float) -> None:
    shown = 0
    while not ended.wait(own.due - time.monotonic()):
        now, phases = time.monotonic(), _open.copy()
        if own not in phases or now < own.due:
            continue
        place = phases.index(own)
        # An inner phase says more, if it is old enough or soon will be.
        if any(now - inner.began > delay / 2 for inner in phases[place + 1 :]):
            own.due = now + max(delay, 0.1)
            continue
        with suppress(OSError, ValueError):  # the terminal may have closed
            sys.stderr.write(f"{own}\n")
            sys.stderr.flush()
        # Output counts as progress for --stall-timeout, so a phase that counts nothing is shown ever more rarely.
        own.due = now + max(_SECONDS_BETWEEN_LINES, now - own.began if own.done == shown else 0)
        shown = own.done
        for outer in phases[:place]:
            outer.due = max(outer.due, now + _SECONDS_BETWEEN_LINES)


@contextmanager
def importing() -> Iterator[None]:
    """torch, timm and Transformers make a million objects that live on, and the collector would keep scanning them.

    What is alive at the end is never scanned again, so this is for a command's own process.
    """
    before = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*before)


@atexit.register
def _unfreeze_triton() -> None:
    """Triton's newer bindings print each of their objects that was never collected as a leak. This costs one scan."""
    bindings = getattr(sys.modules.get("triton._C.libtriton"), "ir", None)
    if type(getattr(bindings, "builder", None)).__module__ == "nanobind":
        gc.unfreeze()
