"""What is known about the work: its size, and how long trial steps took."""

from dataclasses import dataclass, field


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
    load: MicroBatchConfig
    peak_bytes: int | None
    """None if memory ran out."""


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The default knows nothing, which is enough for the choices that are made before torch is imported."""

    workload: Workload = field(default_factory=Workload)
    trials: tuple[Trial, ...] = ()
    probes: tuple[Probe, ...] = ()
    earlier_load: MicroBatchConfig | None = None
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
