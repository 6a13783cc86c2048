"""Failures that the user can mend: each has a cause, a fix and an exit status."""

import re


def redact(text: str) -> str:
    """Hide the credentials and the query of every address in `text`. A variable's name is no secret."""
    text = re.sub(r"(://[^\s?]+\?)(?!\w+=\$\{\w+\}(?:[\s'\"]|$))[^\s#'\"]+", r"\1***", text)
    return re.sub(r"(?<=://)(?!(?:user:)?\$\{\w+\}@[^\s@]*(?:\s|$))([^/\s:]*:\S*|[^/\s]*)@", "***@", text)


class BuilderError(Exception):
    """Printed as `error:` and `fix:` lines, with no traceback."""

    exit_status = 1

    def __init__(self, cause: str, fix: str) -> None:
        self.cause = redact(cause)
        self.fix = redact(fix)
        super().__init__(self.cause, self.fix)

    def __str__(self) -> str:
        cause = self.cause.replace("\n", "\n       ")
        return f"error: {cause}\nfix:   {self.fix}"


class InputError(BuilderError):
    """Bad settings or input."""

    exit_status = 2


class MachineError(BuilderError):
    """This machine cannot do the job as it stands."""

    exit_status = 3


class DiskFullError(MachineError):
    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(
            cause, fix or "free some space (`torchkiln prune` helps), or move the downloads with TORCHKILN_CACHE=DIR."
        )


class Reported(Exception):
    """A program of ours has failed, and has said why."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def raise_if_disk_full(output: str, doing: str) -> None:
    """Programs report a full disk in passing, among errors that would send the user the wrong way."""
    if "no space left on device" in output.lower():
        raise DiskFullError(f"the disk filled up while {doing}.")
