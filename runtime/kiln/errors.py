"""Errors that the user can fix, and the findings of checks. Each has a cause and a fix."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from kiln.console import printable

Level = Literal["ok", "info", "warning", "error"]


def print_stderr(text: object) -> None:
    """Ignores write errors, because the terminal may have closed."""
    with suppress(OSError):
        print(printable(str(text)), file=sys.stderr, flush=True)


class KilnError(Exception):
    """A failure, such as an unreachable model hub, a full disk, running out of memory, a CUDA error or divergence.

    The base class of the runtime's errors. It has the attributes `cause` and `fix`, which the commands print as
    `error:` and `fix:` lines, with no traceback.
    """

    exit_status = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"error: {self.cause}\nfix:   {self.fix}"


class InputError(KilnError):
    """Bad settings or input."""

    exit_status = 2


class PeerLost(KilnError):
    """Another rank died or hangs. The job can resume from its checkpoint."""


class MemoryRanOut(KilnError):
    """One rank of a distributed run is out of memory. The job can resume with a smaller micro-batch."""


class CudaGraphsFailed(KilnError):
    """CUDA is unusable in this process. A new process can resume from the checkpoint, without CUDA graphs."""

    def __init__(self, reason: str) -> None:
        fix = "restart Python, and pass cuda_graphs=False: the run resumes from its checkpoint."
        super().__init__(f"CUDA graphs failed, and left CUDA unusable in this process ({reason}).", fix)
        self.reason = reason


class MachineError(KilnError):
    """The machine failed the start check, or its PyTorch is too old."""

    exit_status = 3


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        label = f"{self.level}: "
        return f"{label}{self.cause}" + (f"\n{'fix:':<{len(label)}}{self.fix}" if self.fix else "")


def errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "error"]


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"
