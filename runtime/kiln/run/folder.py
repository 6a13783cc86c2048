"""The run's folder. Imports no torch."""

import errno
import fcntl
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from kiln.data.tables import SUFFIXES
from kiln.environment.site import runs_folder
from kiln.errors import InputError
from kiln.machine.host import boot_id
from kiln.observe.json_text import to_json_text
from kiln.settings import Settings
from kiln.settings.address import Address
from kiln.settings.resolve import FORMAT

SETTINGS = "settings.json"
EVENTS = "events.jsonl"
MEASUREMENTS = "measurements.json"
WEIGHTS = "model.safetensors"
MODEL = "model.json"
SUMMARY = "summary.json"
IDENTITY = "identity.json"
CHECKPOINTS = "checkpoints"
COMPILED = "compile-cache"
DRY_RUN = "dry-run"
MISTAKES = "mistakes.json"
MEMORY_SUMMARY = "out-of-memory.txt"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
WANDB_RUN = "wandb.json"
REPORT = "report.html"
LOG = "kiln.log"
SYNC, SYNC_WORK = "sync.json", ".sync"
PREVIOUS = "previous"
LOCK = ".lock"
FRESH = ".fresh"
STUDY, STUDY_STORE, TRIALS = "study.json", "study.db", "trials"
# The settings mark a folder as a run's, so they are the last to be moved.
_FILES = (SUMMARY, WEIGHTS, MODEL, MEASUREMENTS, EVENTS, CHECKPOINTS, IDENTITY, SETTINGS)
_BY_PRODUCTS = (MISTAKES, MEMORY_SUMMARY, TENSORBOARD, WANDB, WANDB_RUN, REPORT, SYNC)
"""Where there is no run, files of these names are no reason to refuse the folder."""
_SECONDS_TO_DIE, _SECONDS_OF_A_LEASE = 2, 120


def out_of(settings: Settings) -> Path:
    if settings.out:
        return settings.out
    if settings.task:
        return runs_folder(settings.task.stem)
    if isinstance(settings.data, Address):
        name = Path(settings.data.name).stem if settings.data.lower().endswith(SUFFIXES) else settings.data.name
    else:
        data = Path(os.path.normpath(settings.data.absolute())) if settings.data else Path("digits")
        name = data.stem if data.is_file() else data.name
    model = settings.model_name.rstrip("/")
    model = model if model.startswith("torchvision/") else model.rpartition("/")[2]
    return runs_folder(re.sub(r"[^\w.-]+", "-", f"{name}-{model}"))


def unwritable(error: OSError) -> InputError:
    cause = f"cannot write {error.filename}: {error.strerror}."
    return InputError(cause, f"give --out a folder that user {os.getuid()} may write.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        """The kernel ends the claim with the process, so a dead run blocks nobody."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a+", errors="replace")
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise unwritable(error) from None
        with lock:
            # A loader's workers may outlive a killed run by seconds, and must not hold its claim.
            os.register_at_fork(after_in_child=lock.close)
            if not _took(lock):
                raise InputError(f"another run is writing {self.path}.", "wait for it, or give another --out.")
            yield self

    def has_result(self) -> bool:
        description = self.read(MODEL)
        return bool(description) and all((self.path / name).exists() for name in description.get("files", []))

    def own_files(self) -> list[str]:
        """Those of an earlier run. Someone else's files of the same names are refused."""
        results = [name for name in self.read(MODEL).get("files", []) if Path(name).name == name]
        present = [name for name in dict.fromkeys([*results, *_FILES]) if os.path.lexists(self.path / name)]
        if present and self.read(SETTINGS).get("format") != FORMAT:
            cause = f"{self.path} holds {present[0]}, and is not a run's folder of format {FORMAT}."
            raise InputError(cause, "give another --out.")
        return [name for name in _BY_PRODUCTS if present and os.path.lexists(self.path / name)] + present

    def set_aside(self) -> Path | None:
        """Moves an earlier run to `previous/N`: within the folder, since the folder may be a mount."""
        present = self.own_files()
        if not present:
            return None
        return self.move_aside(present)

    def move_aside(self, names: list[str]) -> Path:
        aside = next(path for number in count(1) if not (path := self.path / PREVIOUS / str(number)).exists())
        aside.mkdir(parents=True)
        for name in names:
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


def _took(lock: TextIO) -> bool:
    """The file names the holder's machine, since a lost machine's lock lasts until its lease on the server ends."""
    lock.seek(0)
    deadline = time.monotonic() + (_SECONDS_TO_DIE if lock.read() in ("", boot_id()) else _SECONDS_OF_A_LEASE)
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.truncate(0)
            os.write(lock.fileno(), boot_id().encode())
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            continue
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                print(
                    f"warning: {lock.name} cannot be locked, so a second run there would go unnoticed.", file=sys.stderr
                )
        return True
