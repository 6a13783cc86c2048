"""How a check ends, when not by returning what it saw."""

from __future__ import annotations


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def fail_on(faults: list[str]) -> None:
    if faults:
        raise Failed("; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else ""))
