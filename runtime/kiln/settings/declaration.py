"""Every setting of a run. A field here is a flag, a key of `--config FILE` and a `KILN_*` variable."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from kiln.settings.address import Address
from kiln.settings.allocator import ALLOCATOR
from kiln.settings.value_types import (
    ADDRESS,
    BOOLEAN,
    COMMAND,
    DURATION,
    INTERVAL,
    PATH,
    PLACE,
    PRICE,
    SWITCH,
    URL,
    ValueType,
    integer,
    matching,
    number,
    one_of,
    or_auto,
    or_off,
)

DEFAULT_IMAGE_MODEL = "resnet18"
DEFAULT_TEXT_MODELS = {"classification": "distilbert/distilbert-base-uncased", "causal-lm": "distilbert/distilgpt2"}
SMALL_MODEL = "small-cnn"


@dataclass(frozen=True)
class Declaration:
    group: str
    kind: ValueType
    help: str


def _setting(group: str, kind: ValueType, help: str, default: object = None) -> Any:
    return field(default=default, repr=not kind.is_secret, metadata={"declaration": Declaration(group, kind, help)})


WHAT, HOW, _SPEED = "What to train", "How to train", "The plan: each is chosen for this machine unless given"
TABLES, IMAGES, TEXT, _RUN = "Reading tables", "Pictures", "Text", "The run"
_RANKS, _WATCH = "Many cards and machines", "Watching the run, and its cost"
_RENTED = "On a rented machine"
_COUNT = or_auto(integer(1))
_SHARE = number("a number above 0, up to 1", lambda value: 0 < value <= 1)
_UP_TO_ONE = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_NOT_NEGATIVE = number("a number of 0 or more", lambda value: value >= 0)
_NAME = matching("NAME", "a name", r".+")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a setting to the task or to the plan."""

    data: Path | Address | None = _setting(
        WHAT, PLACE, "Class folders of pictures, a table, or text; here or at s3://…. Default: digits."
    )
    val: Path | Address | None = _setting(WHAT, PLACE, "The same, to validate on. Default: a tenth of --data.")
    task: Path | None = _setting(WHAT, PATH, "A Python file with your own kiln.Task, in place of --data.")
    model: str | None = _setting(
        WHAT,
        matching("NAME", "a model's name, such as resnet18", r".+"),
        f"A timm or Transformers model, torchvision/NAME, {SMALL_MODEL}, or a folder. Default: by the data.",
    )
    pretrained: bool = _setting(WHAT, BOOLEAN, "Start from the model's published weights.", True)
    objective: str = _setting(WHAT, one_of("classification", "causal-lm"), "What text teaches.", "classification")
    max_skipped: float = _setting(WHAT, _UP_TO_ONE, "The share of the samples that may be unreadable.", 0.01)

    text_column: str | None = _setting(TABLES, _NAME, "The text's column: a name, or a number from 1.")
    label_column: str | None = _setting(TABLES, _NAME, "The label's column.")
    header: bool | None = _setting(TABLES, SWITCH, "Whether the first row names the columns.")
    sheet: str | None = _setting(TABLES, _NAME, "The sheet of a workbook.")
    encoding: str | None = _setting(TABLES, _NAME, "The file's encoding, such as gb18030.")

    image_size: int | None = _setting(
        IMAGES, or_auto(integer(4, 8192)), "The side of the square that the model sees. Default: the model's own."
    )
    augment: str | None = _setting(
        IMAGES, or_auto(one_of("crop", "shift", "none")), "Random crops, or small shifts. Default: by the size."
    )
    flip: bool | None = _setting(IMAGES, SWITCH, "Mirror half of the pictures. Default: on, except for digits.")
    color_jitter: float | None = _setting(
        IMAGES, or_auto(_UP_TO_ONE), "How far brightness, contrast and saturation vary. Default: 0.2 with crops."
    )
    erase: float | None = _setting(
        IMAGES, or_auto(_UP_TO_ONE), "The share of pictures that lose a rectangle. Default: 0.1 with crops."
    )

    downscale: bool = _setting(IMAGES, BOOLEAN, "Shrink large photos before their random crop.", True)

    max_length: int | None = _setting(TEXT, or_auto(integer(4)), "Tokens in a sample. Default: up to 512.")
    group_by_length: bool = _setting(TEXT, BOOLEAN, "Batch texts of like length, which need less padding.", True)
    packing: bool = _setting(TEXT, BOOLEAN, "Join a language model's texts into full samples.", True)
    first_token_only: bool = _setting(TEXT, BOOLEAN, "Skip the last layer's work that no class depends on.", True)
    lora: bool = _setting(TEXT, BOOLEAN, "Train low-rank adapters, and freeze the rest.", False)
    lora_rank: int = _setting(TEXT, integer(1), "The adapters' rank.", 16)

    epochs: int | None = _setting(HOW, _COUNT, "Passes over the data. Default: the task's, or what --max-steps takes.")
    max_steps: int | None = _setting(HOW, _COUNT, "End after this many steps; the schedule fits them.")
    batch_size: int | None = _setting(HOW, _COUNT, "Samples in one optimiser step.")
    lr: float | None = _setting(
        HOW, or_auto(number("a number above 0, such as 0.001", lambda value: value > 0)), "AdamW's peak learning rate."
    )
    weight_decay: float = _setting(HOW, _NOT_NEGATIVE, "AdamW's decay, on weights alone.", 0.05)
    warmup: float = _setting(
        HOW,
        number("a share of the steps, from 0 to 1", lambda value: 0 <= value <= 1),
        "The share of the steps over which the rate rises.",
        0.05,
    )
    schedule: str = _setting(HOW, one_of("cosine", "linear", "constant"), "How the rate falls afterwards.", "cosine")
    clip: float | None = _setting(
        HOW, or_auto(_NOT_NEGATIVE), "The gradient's largest norm; 0 for no limit. Default: 1 for text, else 0."
    )
    patience: int | None = _setting(HOW, integer(1), "Stop after this many validations that are no better.")
    keep: str = _setting(HOW, one_of("best", "last"), "Which validation's weights are the result.", "best")
    seed: int = _setting(HOW, integer(0, 2**32 - 1), "Seeds the weights, the split, the order and augmentation.", 0)
    deterministic: bool = _setting(
        HOW, BOOLEAN, "Deterministic kernels, and no choice made from a clock or from free memory.", False
    )

    out: Path | None = _setting(_RUN, PATH, "The run's folder. Default: runs/<data>-<model>.")
    cache: Path | None = _setting(
        _RUN, PATH, "Where indexes and copies of data are kept. Default: ~/.cache/kiln, or on the data disk."
    )
    dry_run: bool = _setting(_RUN, BOOLEAN, "A few steps, a validation and a checkpoint; estimates the time.", False)
    dry_steps: int | None = _setting(_RUN, integer(1), "The steps of a dry run. Default: 8, or 30 in kiln bench.")
    checkpoint_every: int | str = _setting(_RUN, INTERVAL, "Steps or time between checkpoints.", "5m")
    keep_checkpoints: int = _setting(_RUN, integer(1), "How many of the last checkpoints stay, beside the best.", 2)
    time_limit: str | None = _setting(_RUN, DURATION, "Save and exit 75 before this much time has passed.")
    fresh: bool = _setting(_RUN, BOOLEAN, "Start over, and move the folder's earlier run aside.", False)
    allow_changes: bool = _setting(_RUN, BOOLEAN, "Resume although settings, data or code have changed.", False)

    metrics_port: int | None = _setting(_WATCH, integer(1, 65535), "Serve metrics for Prometheus on this port.")
    metrics_address: str = _setting(
        _WATCH, matching("HOST", "an address, such as 0.0.0.0", r"[\w.:%-]+"), "Where they are served.", "127.0.0.1"
    )
    tensorboard: bool = _setting(_WATCH, BOOLEAN, "Write curves to tensorboard/ in the run's folder.", False)
    wandb: str | None = _setting(
        _WATCH,
        matching("PROJECT", "a project, such as pets or my-team/pets", r"([^/\\#?%:]+/)?[^/\\#?%:-][^/\\#?%:]*"),
        "Log to this Weights & Biases project, or TEAM/PROJECT.",
    )
    notify: str | None = _setting(_WATCH, URL, "Post the end or the failure to this webhook. It is never stored.")
    price: str | None = _setting(_WATCH, PRICE, "What an hour of one card costs.")
    prices: Path | None = _setting(_WATCH, PATH, "Your table of cards, with their memory and price.")

    sync: Address | None = _setting(_RENTED, or_off(ADDRESS), "Upload checkpoints here, and go on from the newest.")
    sync_timeout: str = _setting(_RENTED, DURATION, "How long a finished run waits for a bucket that is down.", "10m")
    shutdown_when: str | None = _setting(
        _RENTED, or_off(one_of("done", "ended")), "Power off after success, or after any end. It is never stored."
    )
    shutdown_command: str | None = _setting(_RENTED, COMMAND, "What powers off. Default: the platform's shutdown.")
    stall_timeout: str = _setting(
        _RENTED,
        DURATION,
        "So long without a sign of life restarts several ranks; with `ended`, it ends any run.",
        "30m",
    )

    processes: int | None = _setting(_RANKS, _COUNT, "Ranks on this machine. Default: one for each card.")
    shard: bool = _setting(_RANKS, BOOLEAN, "Shard the model and the optimiser over the ranks (FSDP2).", False)
    max_restarts: int = _setting(_RANKS, integer(0), "How often the ranks start again after losing one.", 3)
    peer_timeout: str = _setting(_RANKS, DURATION, "How long a silent peer is waited for in a step.", "5m")
    join_timeout: str = _setting(_RANKS, DURATION, "How long the machines wait for each other to start.", "30m")

    device: str = _setting(
        _SPEED,
        matching("auto|cpu|cuda[:N]", "auto, cpu, cuda or cuda:N", r"auto|cpu|cuda(:(0|[1-9][0-9]*))?"),
        "Where to train.",
        "auto",
    )
    precision: str | None = _setting(_SPEED, or_auto(one_of("bf16", "fp16", "fp32")), "fp16 uses a gradient scaler.")
    tf32: bool | None = _setting(_SPEED, SWITCH, "Tensor cores for fp32 maths.")
    cudnn_autotune: bool | None = _setting(_SPEED, SWITCH, "Let cuDNN time its convolution kernels.")
    channels_last: bool | None = _setting(_SPEED, SWITCH, "The NHWC memory layout.")
    fused_optimizer: bool | None = _setting(_SPEED, SWITCH, "One kernel for the whole update.")
    compile: bool | None = _setting(_SPEED, SWITCH, "torch.compile; a failure falls back to eager.")
    compile_mode: str | None = _setting(
        _SPEED,
        or_auto(one_of("default", "max-autotune")),
        "max-autotune compiles for longer to find faster kernels, which pays in long runs. It turns --compile on.",
    )
    cuda_graphs: bool | None = _setting(
        _SPEED, SWITCH, "Replay the whole training step as a CUDA graph; a failure falls back to eager."
    )
    data_on_device: bool | None = _setting(_SPEED, SWITCH, "Keep decoded images in GPU memory, and crop them there.")
    micro_batch_size: int | None = _setting(_SPEED, _COUNT, "The most samples in memory at once; steps accumulate.")
    memory: str = _setting(
        _SPEED, one_of("conservative", "aggressive"), "Fill 50–80% of the card, or 70–90%.", "conservative"
    )
    gradient_checkpointing: bool | None = _setting(_SPEED, SWITCH, "Compute activations again, to save memory.")
    memory_fraction: float | None = _setting(_SPEED, or_auto(_SHARE), "The share of the card that torch may take.")
    allocator: str | None = _setting(_SPEED, or_auto(ALLOCATOR), "Options of torch's CUDA allocator, or default.")
    keep_memory: bool | None = _setting(_SPEED, SWITCH, "On a CPU, keep freed memory for the next step.")
    threads: int | None = _setting(_SPEED, or_auto(integer(1, 1024)), "Threads for torch's maths on the CPU.")
    workers: int | None = _setting(_SPEED, or_auto(integer(0, 1024)), "Readers of samples; 0 reads in the loop.")
    readers: str | None = _setting(_SPEED, or_auto(one_of("threads", "processes")), "What the workers are.")
    pixel_cache: bool | None = _setting(_SPEED, SWITCH, "Keep decoded pictures on disk for later epochs.")
    prefetch: int | None = _setting(_SPEED, or_auto(integer(0, 1024)), "Batches read ahead.")
    shared_memory: bool | None = _setting(_SPEED, SWITCH, "How worker processes pass batches; off uses pipes.")
    pin_memory: bool | None = _setting(_SPEED, SWITCH, "Page-locked batches, which copy without blocking.")

    @property
    def model_name(self) -> str:
        return self.model or (DEFAULT_IMAGE_MODEL if self.data else SMALL_MODEL)


DECLARATIONS: dict[str, Declaration] = {item.name: item.metadata["declaration"] for item in fields(Settings)}


def without_secrets(settings: Settings) -> dict[str, Any]:
    """What may be stored. A run that is repeated at home must not power that machine off."""
    values = asdict(settings).items()
    return {name: value for name, value in values if not DECLARATIONS[name].kind.is_secret and name != "shutdown_when"}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "KILN_" + name.upper()
