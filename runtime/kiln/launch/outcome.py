"""How a rank, a node or a whole attempt ended. Ranks write it to a file, since torchrun turns every status into 1."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from kiln.errors import KilnError
from kiln.utils.atomic import atomic_write

NOTES = "KILN_NOTES"
"""The variable that names the folder in which ranks write their outcomes."""
_DOCUMENT = "document"


class Ending(IntEnum):
    """Among several outcomes, the highest is the root cause; the lower ones follow from it."""

    STOPPED = 1
    LOST_PEER = 2
    CRASHED = 3
    RESIZED = 4
    """A node has joined an elastic job, or is leaving it."""
    OUT_OF_MEMORY = 5
    SIGNALLED = 6
    FAILED = 7
    DONE = 8


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    status: int = 1
    cause: str = ""
    fix: str = ""

    @property
    def calls_for_restart(self) -> bool:
        return self.ending in (Ending.LOST_PEER, Ending.CRASHED, Ending.RESIZED, Ending.OUT_OF_MEMORY)

    def __str__(self) -> str:
        return str(KilnError(self.cause, self.fix)) if self.fix else self.cause


def decisive(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.ending)


def is_supervised() -> bool:
    return NOTES in os.environ


def leave_note(outcome: Outcome) -> None:
    with atomic_write(Path(os.environ[NOTES], f"{os.environ['LOCAL_RANK']}.json")) as partial:
        partial.write_text(json.dumps(asdict(outcome)))


def read_notes(folder: Path) -> list[Outcome]:
    return [Outcome(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]


def leave_document(text: str) -> None:
    """Stores the --json output. The supervisor prints it once, however often the ranks restart."""
    with atomic_write(Path(os.environ[NOTES], _DOCUMENT)) as partial:
        partial.write_text(text, encoding="utf-8")


def read_document(folder: Path) -> str:
    return (folder / _DOCUMENT).read_text(encoding="utf-8") if (folder / _DOCUMENT).exists() else ""
