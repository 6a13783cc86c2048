"""Which checkpoints a folder holds, and whether they are intact. Imports no torch: `store` reads and writes them."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln.observe.events import Warned

_NAME = re.compile(r"step-\d{10}(-validated)?")
STATE, SUMS = "state.json", "SHA256SUMS"


class CheckpointDir:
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
                scores[name] = json.loads((self.folder / name / STATE).read_bytes())["score"]
        return sorted(filter(scores.get, scores), key=scores.__getitem__, reverse=True)

    def verified(self, names: list[str], warn: Callable[[Warned], None]) -> Iterator[str]:
        """Yields the intact checkpoints. A damaged one is renamed, so that its step can be written again."""
        for name in names:
            if damage := damage_in(self.folder / name):
                aside = self.folder / f"damaged-{name}"
                shutil.rmtree(aside, ignore_errors=True)
                (self.folder / name).rename(aside)
                cause = f"the checkpoint {name} is damaged ({damage}), and is skipped."
                warn(Warned(cause=cause, fix=f"delete {aside} when you like; if this recurs, check the disk."))
            else:
                yield name


def sums_in(checkpoint: Path) -> dict[str, str]:
    """The recorded SHA-256 of each file, by name."""
    lines = re.findall(r"^(\w{64})  ([\w.-]+)\n", (checkpoint / SUMS).read_text(errors="replace"), re.MULTILINE)
    return {name: digest for digest, name in lines}


def recorded_digest(folder: Path, path: str) -> str | None:
    """From when the file was written, so that its corruption on this disk shows when it is downloaded."""
    parent, _, name = path.rpartition("/")
    with suppress(OSError):
        return sums_in(folder / parent).get(name) if _NAME.fullmatch(parent.rpartition("/")[2]) else None
    return None


def digest_of(path: Path) -> str:
    digest, block = hashlib.sha256(), bytearray(2**22)
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(memoryview(block)[:count])
    return digest.hexdigest()


def damage_in(folder: Path) -> str | None:
    try:
        sums = sums_in(folder)
        if not {STATE, *(path.name for path in folder.glob("[!.]*.safetensors"))} <= set(sums):
            return f"{SUMS} is incomplete"
        return next((f"{name} fails its checksum" for name in sums if digest_of(folder / name) != sums[name]), None)
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:  # not the checkpoint's fault, so it stays
        raise KilnError(f"cannot read {error.filename}: {error.strerror}.", "fix that, and run this again.") from None
