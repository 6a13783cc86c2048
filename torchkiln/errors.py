"""Errors that the user can fix. Each has a cause, a fix and an exit status."""

import re


def redact(text: str) -> str:
    """Hide the credentials and the query of every URL in `text`. A `${NAME}` placeholder is left as it is."""
    text = re.sub(r"(://[^\s?]+\?)(?!\w+=\$\{\w+\}(?:[\s'\"]|$))[^\s#'\"]+", r"\1***", text)
    return re.sub(r"(?<=://)(?!(?:user:)?\$\{\w+\}@[^\s@]*(?:\s|$))([^/\s:]*:\S*|[^/\s]*)@", "***@", text)


class BuilderError(Exception):
    """A failure, such as a wrong hash, a refused push or a failed build.

    The base class of the builder's errors. It is printed as `error:` and `fix:` lines, with no traceback.
    """

    exit_status = 1

    def __init__(self, cause: str, fix: str) -> None:
        self.cause = redact(cause)
        self.fix = redact(fix)
        super().__init__(self.cause, self.fix)

    def __str__(self) -> str:
        cause = self.cause.replace("\n", "\n       ")
        return f"error: {cause}\nfix:   {self.fix}"


class InputError(BuilderError):
    """Bad input, such as an unknown cell, an invalid matrix or a stale lock file."""

    exit_status = 2


class MachineError(BuilderError):
    """This machine cannot do the job: it has no Docker daemon or no disk space, for example."""

    exit_status = 3


class DiskFullError(MachineError):
    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(
            cause, fix or "free some space (`torchkiln prune` helps), or move the downloads with TORCHKILN_CACHE=DIR."
        )


class ChildFailedError(Exception):
    """A subprocess has failed, and has already printed its own error."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def raise_if_disk_full(output: str, doing: str) -> None:
    """Tools bury a full disk among other errors, which would mislead the user."""
    if "no space left on device" in output.lower():
        raise DiskFullError(f"the disk filled up while {doing}.")
