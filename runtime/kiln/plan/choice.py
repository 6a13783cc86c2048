"""The plan as data. Each field has the name of the setting that overrides it."""

from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from kiln.plan.measurements import MicroBatchConfig, Variant
from kiln.settings import flag_of

Value = TypeVar("Value", covariant=True)
_GIVEN = "as you asked"


@dataclass(frozen=True)
class Choice(Generic[Value]):
    value: Value
    reason: str
    warn: bool = False
    """The user would expect something else, and gets a warning."""

    @property
    def is_open(self) -> bool:
        """The user has left it to the plan."""
        return self.reason != _GIVEN

    @property
    def text(self) -> str:
        if self.value is None or isinstance(self.value, bool):
            return "on" if self.value else "off"
        return str(self.value)


def given(value: Value) -> Choice[Value]:  # type: ignore[misc]
    return Choice(value, _GIVEN)


def impossible(asked: object, reason: str) -> Choice[bool]:
    return Choice(False, reason, warn=bool(asked))


_OFF, _DEFAULT_MODE = Choice(False, "by default"), Choice("default", "by default")


@dataclass(frozen=True, kw_only=True)
class Plan:
    device: Choice[str]
    precision: Choice[str]
    tf32: Choice[bool]
    cudnn_autotune: Choice[bool]
    channels_last: Choice[bool]
    fused_optimizer: Choice[bool]
    compile: Choice[bool]
    compile_mode: Choice[str] = _DEFAULT_MODE
    cuda_graphs: Choice[bool] = _OFF
    packing: Choice[bool] = _OFF
    micro_batch_size: Choice[int]
    gradient_checkpointing: Choice[bool]
    memory_fraction: Choice[float | None]
    allocator: Choice[str]
    keep_memory: Choice[bool]
    threads: Choice[int]
    workers: Choice[int]
    readers: Choice[str]
    data_on_device: Choice[bool] = _OFF
    pixel_cache: Choice[bool]
    prefetch: Choice[int]
    shared_memory: Choice[bool]
    pin_memory: Choice[bool]
    deterministic: Choice[bool]

    @property
    def variant(self) -> Variant:
        return Variant(self.precision.value, self.channels_last.value, self.compile.value, self.cuda_graphs.value)

    @property
    def load(self) -> MicroBatchConfig:
        return MicroBatchConfig(self.micro_batch_size.value, self.gradient_checkpointing.value)

    def choices(self) -> dict[str, Choice[Any]]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"value": choice.value, "reason": choice.reason, "flag": flag_of(name)}
            for name, choice in self.choices().items()
        }
