"""The counters of a run, which every checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class TrainState:
    """Covers the whole run, across resumes. A checkpoint holds it as JSON."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    seconds_before_tokens: float = 0.0
    """The part of `train_seconds` that `tokens` does not cover, since older checkpoints hold no token count."""
    data_wait_seconds: float = 0.0
    unreadable: dict[str, str] = field(default_factory=dict)
    """The samples that failed when they were read, and why."""
    validated_step: int = 0
    validated_seconds: float = 0.0
    """`train_seconds` at that step."""
    metrics: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None
    """The one that selects the best weights."""
    best_score: list[float] | None = None
    validations_since_best: int = 0
    first_answers: dict[str, str] = field(default_factory=dict)
    """The task's `sample_answers` before training."""

    def __post_init__(self) -> None:
        if not self.tokens:
            self.seconds_before_tokens = self.train_seconds
