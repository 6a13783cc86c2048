"""What a run reports. Steps and epochs count from 1."""

from dataclasses import asdict, dataclass, field, replace
from time import time as now
from typing import Any, ClassVar

from kiln.plan import Plan
from kiln.system.machine.usage import Usage


@dataclass(frozen=True, kw_only=True)
class Event:
    name: ClassVar[str]
    time: float = field(default_factory=now)

    def to_json(self) -> dict[str, Any]:
        return {"event": self.name, **asdict(self)}


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    name = "start"
    model: str
    parameters: int
    train_samples: int
    val_samples: int
    epochs: int
    steps: int
    batch_size: int
    lr: float
    torch: str
    ranks: int = 1
    card: str | None = None
    """Its name; each rank has one."""
    began: float | None = None
    """When the command was given."""


@dataclass(frozen=True, kw_only=True)
class DataDescribed(Event):
    name = "data"
    rows: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Planned(Event):
    name = "plan"
    plan: Plan

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"plan": self.plan.to_json()}


@dataclass(frozen=True, kw_only=True)
class Stepped(Event):
    name = "step"
    step: int
    epoch: int
    loss: float
    lr: float
    samples: int
    data_wait_seconds: float


@dataclass(frozen=True, kw_only=True)
class Validated(Event):
    name = "validation"
    step: int
    epoch: int
    samples: int
    metrics: dict[str, float]
    goal: tuple[str, str] | None = None
    """`max` or `min`, and the metric that tells the best weights."""
    is_best: bool = False
    confusion: dict[str, Any] | None = None
    """Too large for the event file."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in Event.to_json(replace(self, confusion=None)).items() if key != "confusion"}


@dataclass(frozen=True, kw_only=True)
class Measured(Event):
    name = "resources"
    step: int
    usage: Usage
    allocated_bytes: int | None = None
    """The most that tensors have taken on rank 0's card."""
    reserved_bytes: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if key != "usage"} | asdict(self.usage)


@dataclass(frozen=True, kw_only=True)
class Checkpointed(Event):
    name = "checkpoint"
    step: int
    folder: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    name = "resume"
    step: int
    lost_steps: int
    """Those that were done after the checkpoint, and are done again."""


@dataclass(frozen=True, kw_only=True)
class Signalled(Event):
    name = "signal"
    cause: str
    """The signal's name, or "time limit"."""
    step: int
    lost_steps: int


@dataclass(frozen=True, kw_only=True)
class Faulted(Event):
    name = "fault"
    cause: str
    step: int
    lost_steps: int


@dataclass(frozen=True, kw_only=True)
class Skipped(Event):
    name = "skipped"
    sample: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class Noted(Event):
    name = "note"
    message: str


@dataclass(frozen=True, kw_only=True)
class Warned(Event):
    name = "warning"
    cause: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Ended(Event):
    name = "end"
    summary: dict[str, Any]
