"""What was inferred about a run's data. It is stored with the run, so that a resume infers nothing."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    bit_depth: Any = None
    """Of 16-bit images, as `bits_in_use` gives it."""
    flip: bool | None = None
    """Stands in for --flip, if that is not given."""
    separates_documents: bool = True
    """Whether attention stays within each document."""
    checks_rendering: bool = True
    """Whether a conversation is rewritten, or skipped, if its chat template would lose a part of it."""
    max_length: int | None = None
    """Of conversations, in tokens, where --max-length is not given."""
