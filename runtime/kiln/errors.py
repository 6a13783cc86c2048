"""Failures that the user can mend: each has a cause, a fix and an exit status."""

import sys
from contextlib import suppress

from kiln.utils.printing import printable


def print_stderr(text: object) -> None:
    """On standard error, which may be a terminal that is gone."""
    with suppress(OSError):
        print(printable(str(text)), file=sys.stderr, flush=True)


class KilnError(Exception):
    """Printed as `error:` and `fix:` lines, with no traceback."""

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
    """Another rank died or hangs. The job can go on from its checkpoint."""


class MemoryRanOut(KilnError):
    """On one of several ranks. The job can go on from its checkpoint with a lighter load."""


class CudaGraphsFailed(KilnError):
    """This process can no longer use CUDA. A new one can go on from the checkpoint, without graphs."""

    def __init__(self, reason: str) -> None:
        fix = "start Python again, and pass cuda_graphs=False: the run goes on from its checkpoint."
        super().__init__(f"CUDA graphs failed, and left CUDA unusable in this process ({reason}).", fix)
        self.reason = reason


class MachineError(KilnError):
    """The machine failed its check."""

    exit_status = 3
