"""Which checkpoints a folder holds. Imports no torch."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(r"step-\d{10}(-validated)?")
STATE, SUMS = "state.json", "SHA256SUMS"


class Shelf:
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


def sums_in(checkpoint: Path) -> dict[str, str]:
    """By file."""
    lines = re.findall(r"^(\w{64})  ([\w.-]+)\n", (checkpoint / SUMS).read_text(errors="replace"), re.MULTILINE)
    return {name: digest for digest, name in lines}


def digest_of(path: Path) -> str:
    digest, block = hashlib.sha256(), bytearray(2**22)
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(memoryview(block)[:count])
    return digest.hexdigest()
