"""Every setting of a run. A field here is a flag, a key of `--config FILE` and a `KILN_*` variable."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kiln.settings.allocator import ALLOCATOR
from kiln.settings.kinds import BOOLEAN, PATH, SWITCH, Kind, matching, number, one_of, or_auto, whole

DEFAULT_PICTURE_MODEL = "resnet18"
SMALL_MODEL = "small-cnn"


@dataclass(frozen=True)
class Declaration:
    group: str
    kind: Kind
    help: str


def _setting(group: str, kind: Kind, help: str, default: object = None) -> Any:
    return field(default=default, metadata={"declaration": Declaration(group, kind, help)})


_WHAT, _HOW, _SPEED = "What to train", "How to train", "The plan: each is chosen for this machine unless given"
_COUNT = or_auto(whole(1))
_SHARE = number("a number above 0, up to 1", lambda value: 0 < value <= 1)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a setting to the task or to the plan."""

    data: Path | None = _setting(_WHAT, PATH, "A folder with one folder of pictures a class. Default: digits.")
    val: Path | None = _setting(_WHAT, PATH, "Class folders to validate on. Default: a tenth of --data.")
    model: str | None = _setting(
        _WHAT,
        matching("NAME", "a model's name, such as resnet18", r".+"),
        f"A timm model, torchvision/NAME, or {SMALL_MODEL}. Default: {DEFAULT_PICTURE_MODEL} with --data.",
    )
    pretrained: bool = _setting(_WHAT, BOOLEAN, "Start from the model's published weights.", True)
    image_size: int | None = _setting(
        _WHAT, or_auto(whole(4, 8192)), "The side of the square that the model sees. Default: the model's own."
    )
    out: Path | None = _setting(_WHAT, PATH, "The run's folder. Default: runs/<data>-<model>.")

    epochs: int | None = _setting(_HOW, _COUNT, "Passes over the data. Default: the task's, or what --max-steps takes.")
    max_steps: int | None = _setting(_HOW, _COUNT, "End after this many steps; the schedule fits them.")
    batch_size: int | None = _setting(_HOW, _COUNT, "Samples in one optimiser step.")
    lr: float | None = _setting(
        _HOW, or_auto(number("a number above 0, such as 0.001", lambda value: value > 0)), "AdamW's peak learning rate."
    )
    weight_decay: float = _setting(
        _HOW, number("a number of 0 or more", lambda value: value >= 0), "AdamW's decay, on weights alone.", 0.05
    )
    warmup: float = _setting(
        _HOW,
        number("a share of the steps, from 0 to 1", lambda value: 0 <= value <= 1),
        "The share of the steps over which the rate rises.",
        0.05,
    )
    schedule: str = _setting(_HOW, one_of("cosine", "linear", "constant"), "How the rate falls afterwards.", "cosine")
    augment: str | None = _setting(
        _HOW, or_auto(one_of("crop", "shift", "none")), "Random crops, or small shifts. Default: by the image size."
    )
    flip: bool | None = _setting(_HOW, SWITCH, "Mirror half of the pictures. Default: on, except for digits.")
    seed: int = _setting(_HOW, whole(0, 2**32 - 1), "Seeds the weights, the split, the order and augmentation.", 0)
    deterministic: bool = _setting(
        _HOW, BOOLEAN, "Deterministic kernels, and no choice made from a clock or from free memory.", False
    )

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
    micro_batch_size: int | None = _setting(_SPEED, _COUNT, "The most samples in memory at once; steps accumulate.")
    memory_fraction: float | None = _setting(_SPEED, or_auto(_SHARE), "The share of the card that torch may take.")
    allocator: str | None = _setting(_SPEED, or_auto(ALLOCATOR), "Options of torch's CUDA allocator, or default.")
    threads: int | None = _setting(_SPEED, or_auto(whole(1, 1024)), "Threads for torch's maths on the CPU.")
    workers: int | None = _setting(_SPEED, or_auto(whole(0, 1024)), "Threads that read samples; 0 reads in the loop.")
    prefetch: int | None = _setting(_SPEED, or_auto(whole(0, 1024)), "Batches read ahead.")
    pin_memory: bool | None = _setting(_SPEED, SWITCH, "Page-locked batches, which copy without blocking.")

    @property
    def model_name(self) -> str:
        return self.model or (DEFAULT_PICTURE_MODEL if self.data else SMALL_MODEL)


DECLARATIONS: dict[str, Declaration] = {item.name: item.metadata["declaration"] for item in fields(Settings)}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "KILN_" + name.upper()
