"""A folder of checkpoints. Each is whole or absent, and carries its checksums."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from kiln.checkpoints.tensor_file import write_tensors
from kiln.errors import InputError, KilnError
from kiln.observe.events import Warned
from kiln.settings.resolve import FORMAT

_NAME = re.compile(r"step-\d{10}(-validated)?")
_STATE, _SUMS = "state.json", "SHA256SUMS"
_PARTIAL = ".partial"


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    step: int
    tensors: dict[str, dict[str, Tensor]]
    """By file and by key; on the CPU, and shared with nothing."""
    state: dict[str, Any]
    score: list[float] | None = None
    """Of the validation at this step; higher is better."""

    @property
    def name(self) -> str:
        return f"step-{self.step:010}" + ("" if self.score is None else "-validated")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        """The newest first."""
        return sorted((path.name for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name)), reverse=True)

    def newest_step(self) -> int:
        return next((int(name.split("-")[1]) for name in self.names()), 0)

    def by_score(self) -> list[str]:
        """The best first; of equals, the earliest."""
        scores = {}
        for name in reversed(self.names()):
            with suppress(OSError, ValueError, KeyError):
                scores[name] = json.loads((self.folder / name / _STATE).read_bytes())["score"]
        return sorted(filter(scores.get, scores), key=scores.__getitem__, reverse=True)

    def whole(self, names: list[str], warn: Callable[[Warned], None]) -> Iterator[str]:
        """A damaged one is renamed, so that its step can be written again."""
        for name in names:
            if damage := _damage_in(self.folder / name):
                aside = self.folder / f"damaged-{name}"
                shutil.rmtree(aside, ignore_errors=True)
                (self.folder / name).rename(aside)
                cause = f"the checkpoint {name} is damaged ({damage}), and is passed over."
                warn(Warned(cause=cause, fix=f"delete {aside} when you like; if this recurs, check the disk."))
            else:
                yield name

    def read(self, name: str) -> Snapshot:
        document = json.loads((self.folder / name / _STATE).read_bytes())
        if document["format"] != FORMAT:
            cause = f"{self.folder / name} has format {document['format']}, and this version reads {FORMAT}."
            raise InputError(cause, "use a newer image.")
        tensors = {
            path.stem: safetensors.torch.load_file(path) for path in (self.folder / name).glob("[!.]*.safetensors")
        }
        return Snapshot(step=document["step"], tensors=tensors, state=document["state"], score=document["score"])

    def write(self, snapshot: Snapshot) -> None:
        partial = self.folder / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            document = {"format": FORMAT, "step": snapshot.step, "score": snapshot.score, "state": snapshot.state}
            (partial / _STATE).write_text(json.dumps(document))
            sums = {_STATE: _digest(partial / _STATE)}
            for stem, tensors in snapshot.tensors.items():
                sums[f"{stem}.safetensors"] = write_tensors(tensors, partial / f"{stem}.safetensors")
            (partial / _SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())))
            for path in (*partial.iterdir(), partial):
                flush(path)
            partial.rename(self.folder / snapshot.name)
            flush(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int) -> None:
        names = self.names()
        for name in set(names) - {*names[:keep], *self.by_score()[:1]}:
            # Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
            shutil.rmtree((self.folder / name).rename(self.folder / _PARTIAL))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _digest(path: Path) -> str:
    digest, block = hashlib.sha256(), bytearray(2**22)
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(memoryview(block)[:count])
    return digest.hexdigest()


def _damage_in(folder: Path) -> str | None:
    try:
        lines = re.findall(r"^(\w{64})  ([\w.-]+)\n", (folder / _SUMS).read_text(errors="replace"), re.MULTILINE)
        sums = {name: digest for digest, name in lines}
        if not {_STATE, *(path.name for path in folder.glob("[!.]*.safetensors"))} <= set(sums):
            return f"{_SUMS} is incomplete"
        return next((f"{name} fails its checksum" for name in sums if _digest(folder / name) != sums[name]), None)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:  # not the checkpoint's fault, so it stays
        raise KilnError(f"cannot read {error.filename}: {error.strerror}.", "mend that, and run this again.") from None
