"""What the user sees while waiting: bars on a terminal, plain lines elsewhere, always on standard error."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from torchkiln.errors import redact

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeElapsedColumn(),
    console=_console,
    transient=True,
    redirect_stdout=False,
)
_guard = threading.Lock()
_SILENT_SECONDS = 20.0


def note(text: str) -> None:
    _console.print(redact(text))


@cache
def note_once(text: str) -> None:
    """For what each flavor and platform would repeat."""
    note(text)


@contextmanager
def silenced() -> Iterator[None]:
    with _console.capture():
        yield


def warn(text: str) -> None:
    _console.print(redact(f"warning: {text}"), style="yellow")


def first_few(names: Sequence[str], count: int = 3) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if names[count:] else "")


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


@contextmanager
def task(description: str, total: int | None = None, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Show one piece of work. Yields a function that advances it by a part of `total`.

    A `quiet` one prints lines only if it takes long.
    """
    started, ended = time.monotonic(), threading.Event()
    with _guard:
        bar = _bars.add_task(description, total=total or None)
        shown = next(each for each in _bars.tasks if each.id == bar)
        if _console.is_terminal:
            _bars.start()
        elif not quiet:
            note(f"{description} ...")

    def report_periodically() -> None:
        while not ended.wait(_SILENT_SECONDS):
            percent = f"{shown.percentage:.0f}%, " if total else ""
            note(f"{description}: {percent}{time.monotonic() - started:.0f} s so far")

    if not _console.is_terminal:
        threading.Thread(target=report_periodically, daemon=True).start()
    try:
        yield partial(_bars.advance, bar)
    finally:
        ended.set()
        with _guard:
            _bars.remove_task(bar)
            if _console.is_terminal and not _bars.tasks:
                _bars.stop()
    if not quiet or time.monotonic() - started > _SILENT_SECONDS:
        note(f"{description}: done in {time.monotonic() - started:.0f} s")
