"""Running a client program, and trying one mirror after another."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from torchkiln import progress
from torchkiln.errors import raise_if_disk_full, redact


class ClientError(Exception):
    """A client program failed. The caller explains the failure, or tries another mirror."""

    def __init__(self, output: str) -> None:
        self.output = redact(output.strip())
        super().__init__(self.output)

    def tail(self, lines: int = 6) -> str:
        return "\n".join([line for line in self.output.splitlines() if line.strip()][-lines:])


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], bool] = lambda line: False,
) -> str:
    """The program's output, without the lines for which `on_line` returns True."""
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C.UTF-8", "NO_COLOR": "1", **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        output = "".join(line for line in process.stdout or () if not on_line(line))
    if process.returncode:
        raise_if_disk_full(output, f"writing to {cwd}")
        raise ClientError(output)
    return output


Source = TypeVar("Source")
Result = TypeVar("Result")


def try_mirrors(sources: Sequence[Source], attempt: Callable[[Source], Result]) -> Result:
    """Raises the last mirror's failure when none answers."""
    for source in sources[:-1]:
        try:
            return attempt(source)
        except ClientError as failure:
            progress.warn(f"{source or 'the default URL'} failed; trying the next mirror: {failure.tail(1)}")
    return attempt(sources[-1])
