"""What was inferred about a run's data. It is stored with the run, so that a resume infers nothing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    bit_depth: int | None = None
    reads_deep_color: bool = True
    """Whether a color image is read with all of its 16 bits."""
    separates_documents: bool = True
    """Whether attention stays within each document."""
    checks_rendering: bool = True
    """Whether a conversation is rewritten, or skipped, if its chat template would lose a part of it."""
    max_length: int | None = None
    """Of conversations, in tokens, where --max-length is not given."""
