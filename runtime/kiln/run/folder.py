"""The run's folder. Imports no torch."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.observe.json_text import to_json_text
from kiln.settings import Settings
from kiln.settings.resolve import FORMAT

SETTINGS = "settings.json"
EVENTS = "events.jsonl"
MEASUREMENTS = "measurements.json"
WEIGHTS = "model.safetensors"
MODEL = "model.json"
SUMMARY = "summary.json"
# The settings mark a folder as a run's, so they are the last to be moved.
_FILES = (SUMMARY, WEIGHTS, MODEL, MEASUREMENTS, EVENTS, SETTINGS)


def out_of(settings: Settings) -> Path:
    data = Path(os.path.normpath(settings.data.absolute())).name if settings.data else "digits"
    return settings.out or Path("runs", re.sub(r"[^\w.-]+", "-", f"{data}-{settings.model_name}"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        """The kernel ends the claim with the process, so a dead run blocks nobody."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            cause = f"cannot write {error.filename}: {error.strerror}."
            raise InputError(cause, f"give --out a folder that user {os.getuid()} may write.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is writing {self.path}.", "wait for it, or give another --out."
                ) from None
            except OSError:
                pass  # some network file systems have no locks
            yield self

    def set_aside(self) -> Path | None:
        """Moves an earlier run to `previous/N`: within the folder, since the folder may be a mount."""
        present = [name for name in _FILES if os.path.lexists(self.path / name)]
        if not present:
            return None
        if self.read(SETTINGS).get("format") != FORMAT:
            cause = f"{self.path} holds {present[0]}, and is not a run's folder of format {FORMAT}."
            raise InputError(cause, "give another --out.")
        aside = next(path for number in count(1) if not (path := self.path / "previous" / str(number)).exists())
        aside.mkdir(parents=True)
        for name in present:
            (self.path / name).rename(aside / name)
        return aside

    def read(self, name: str) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        try:
            document = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return document if isinstance(document, dict) else {}

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        self.write(name, (to_json_text({"format": FORMAT} | document, indent=2) + "\n").encode())

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all."""
        partial = self.path / f".{name}.partial"
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path / name)) from None
        finally:
            partial.unlink(missing_ok=True)
