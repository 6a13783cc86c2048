"""The plan as data, and its inputs: the machine, the settings, and what is known about the work."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, TypeVar

from kiln.errors import MachineError
from kiln.settings import Settings, flag_of
from kiln.system.machine import Gpu, Machine

Value = TypeVar("Value", covariant=True)

AMPERE = (8, 0)
"""The first GPUs with bf16 and TF32, and the oldest that Triton supports."""

NO_GPU = "only a GPU uses it"


@dataclass(frozen=True, kw_only=True)
class PackingFacts:
    """How a language model's batches are laid out."""

    is_packed: bool
    obstacle: str | None
    """Why the model cannot keep packed sequences apart."""
    joins_documents: bool
    has_varlen: bool
    has_full_logits: bool
    longest_sample: int
    mean_sample: float = 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    steps: int = 1
    batch_size: int = 1
    batch_bytes: int = 0
    parameters: int = 0
    convolutional: bool = False
    read_in_processes: bool = False
    decodes_pictures: bool = False
    epochs: float = 1
    needs_plain_layout: bool = False
    image_bytes: int = 0
    """What the decoded images and their cropping would take on the device."""
    resident_bytes: int = 0
    """The size of the weights and the optimizer state."""
    is_capturable: bool = False
    """The task says that its step can be replayed."""
    warms_up_once: bool = False
    graph_obstacle: str | None = None
    """Why it cannot be, whatever the task says."""
    compiled_layers: int = 0
    """The layers that torch.compile would work through, with a repeated block counted once."""
    has_narrow_strided_conv: bool = False
    """A strided 1×1 convolution with under 16 input channels. oneDNN's channels-last kernel overruns its buffer."""
    packing: PackingFacts | None = None


@dataclass(frozen=True)
class Variant:
    """The choices that are settled by timing."""

    precision: str
    channels_last: bool
    compile: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True, kw_only=True)
class Trial:
    variant: Variant
    step_seconds: float | None = None
    failure: str | None = None
    compile_seconds: float | None = None


@dataclass(frozen=True)
class MicroBatchConfig:
    """The micro-batch size, and whether gradient checkpointing is on."""

    samples: int
    checkpointing: bool = False

    def __str__(self) -> str:
        return f"micro-batches of {self.samples}" + (" and gradient checkpointing" if self.checkpointing else "")


@dataclass(frozen=True, kw_only=True)
class Probe:
    micro_batch: MicroBatchConfig
    peak_bytes: int | None
    """None if memory ran out."""


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The default knows nothing, which is enough for the choices that are made before torch is imported."""

    workload: Workload = field(default_factory=Workload)
    trials: tuple[Trial, ...] = ()
    probes: tuple[Probe, ...] = ()
    earlier_micro_batch: MicroBatchConfig | None = None
    """The micro-batch that the resumed run last used on the same hardware."""
    compile_seconds: float | None = None
    """How long this work took to compile on this machine before."""
    data_on_device_failure: str | None = None
    cuda_graphs_failure: str | None = None
    """From an earlier start."""

    def trial_of(self, variant: Variant) -> Trial | None:
        return next((trial for trial in self.trials if trial.variant == variant), None)

    def step_seconds(self, variant: Variant) -> float | None:
        trial = self.trial_of(variant)
        return trial.step_seconds if trial else None

    def run_seconds(self, variant: Variant) -> float | None:
        seconds = self.step_seconds(variant)
        return None if seconds is None else seconds * self.workload.steps


@dataclass(frozen=True)
class Choice(Generic[Value]):
    value: Value
    reason: str
    warn: bool = False
    """The user would expect something else, and gets a warning."""
    is_auto: bool = True
    """The plan chose the value. False if the user did."""
    applies: bool = True
    """False if this kind of run has no use for the setting, so that its row is hidden."""
    is_provisional: bool = False
    """The run times the alternative while it trains, and may switch to it."""

    @property
    def text(self) -> str:
        if self.value is None or isinstance(self.value, bool):
            return "on" if self.value else "off"
        return str(self.value)


def given(value: Value) -> Choice[Value]:  # type: ignore[misc]
    return Choice(value, "as you asked", is_auto=False)


def impossible(asked: object, reason: str) -> Choice[bool]:
    return Choice(False, reason, warn=bool(asked))


def not_applicable(asked: object, reason: str) -> Choice[bool]:
    return Choice(False, reason, warn=bool(asked), applies=False)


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
    def micro_batch(self) -> MicroBatchConfig:
        return MicroBatchConfig(self.micro_batch_size.value, self.gradient_checkpointing.value)

    def choices(self) -> dict[str, Choice[Any]]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"value": choice.value, "reason": choice.reason, "flag": flag_of(name), "applies": choice.applies}
            for name, choice in self.choices().items()
        }


@dataclass(frozen=True)
class PlanInputs:
    machine: Machine
    settings: Settings
    measurements: Measurements

    @property
    def workload(self) -> Workload:
        return self.measurements.workload

    @property
    def gpu_index(self) -> int | None:
        asked, count = self.settings.device, len(self.machine.gpus)
        if asked == "cpu" or (asked == "auto" and not count):
            return None
        index = self.machine.index_of(asked)
        if index >= count:
            raise MachineError(f"--device is {asked}, and {count} GPUs are visible.", "use --device auto.")
        return index

    @property
    def gpu(self) -> Gpu | None:
        index = self.gpu_index
        return None if index is None else self.machine.gpus[index]


def capability_of(gpu: Gpu) -> str:
    return "compute capability {}.{}".format(*gpu.capability)


def merge_plans(plans: list[Plan], rank: int) -> Plan:
    """Takes the most cautious of each measured choice. Each rank keeps its own device, threads and workers."""
    precisions = {plan.precision.value for plan in plans}
    common = Choice(
        "fp32" if "fp32" in precisions else "fp16", "the ranks' hardware differs, and all of it supports this"
    )
    return replace(
        plans[rank],
        precision=plans[0].precision if len(precisions) == 1 else common,
        channels_last=plans[0].channels_last,
        compile=min((plan.compile for plan in plans), key=lambda choice: choice.value),
        compile_mode=min(plans, key=lambda plan: plan.compile.value).compile_mode,
        micro_batch_size=min((plan.micro_batch_size for plan in plans), key=lambda choice: choice.value),
        gradient_checkpointing=max((plan.gradient_checkpointing for plan in plans), key=lambda choice: choice.value),
    )
