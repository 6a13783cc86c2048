"""The result of one check: a level, a cause and a fix."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "info", "warning", "error"]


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
