"""Every setting of a run. A field here is a flag, a key of `--config FILE` and a `KILN_*` variable."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from pathlib import Path
from typing import Any, Literal

from kiln.settings.specs import CONVERSATIONS, LABELED, OBJECTIVE_SPECS, OPTIMIZERS, TOKENS, Target
from kiln.settings.value_types import (
    ADDRESS,
    ALLOCATOR,
    BOOLEAN,
    COMMAND,
    DURATION,
    INTERVAL,
    PATH,
    PLACE,
    PRICE,
    SOURCES,
    SWITCH,
    URL,
    Address,
    Mixture,
    ValueType,
    integer,
    matching,
    number,
    one_of,
    or_auto,
    or_off,
)

DEFAULT_IMAGE_MODEL = "resnet18"
SMALL_MODEL = "small-cnn"


class Job(Flag):
    """What `train` is asked to run."""

    IMAGE_FOLDERS = auto()
    IMAGE_TABLE = auto()
    TEXT = auto()
    OWN_TASK = auto()
    SCRIPT = auto()
    SCRIPT_WITH_OUT = auto()
    SCRIPT_WITH_TORCHRUN = auto()
    IMAGES = IMAGE_FOLDERS | IMAGE_TABLE
    TABLE = IMAGE_TABLE | TEXT
    BUILT_IN = IMAGES | TEXT
    TASK = BUILT_IN | OWN_TASK


OnResume = Literal["free", "extends", "must match", "must match, keeps scores"]
"""What a change does to a resume. With "keeps scores", --allow-changes leaves the validation scores so far valid."""


@dataclass(frozen=True)
class Declaration:
    """A group of settings is one too, which gives its settings their defaults."""

    group: str
    applies_to: Job = Job.TASK
    on_resume: OnResume = "free"
    kind: ValueType = BOOLEAN
    help: str = ""
    targets: tuple[Target, ...] = tuple(Target)
    """Of the objectives that it applies to."""
    needs_lora: bool = False
    searchable: bool = False
    """Whether `kiln tune` can search it."""
    alias: str | None = None
    """Its name in Transformers, which works too."""
    is_stored: bool = True


def _setting(group: Declaration, kind: ValueType, help: str, default: object = None, **own: Any) -> Any:
    declared = replace(group, kind=kind, help=help, **own)
    return field(default=default, repr=not kind.is_secret, metadata={"declaration": declared})


_KEEPS_SCORES: OnResume = "must match, keeps scores"
_ANY_RUN, _ANY_PROCESS = Job.TASK | Job.SCRIPT_WITH_OUT, Job.TASK | Job.SCRIPT
_CLASSES = (Target.CLASS, Target.LABEL_SET)

# Paths are free to change, since the data itself is compared; and so is the plan, which varies with the machine.
_DATA = Declaration("Data and model", Job.BUILT_IN)
_TABLES = Declaration("Tables (CSV, JSONL, Parquet, Excel)", Job.TABLE)
_IMAGES = Declaration("Images", Job.IMAGES, _KEEPS_SCORES, searchable=True)
_TEXT = Declaration("Text", Job.TEXT, "must match", searchable=True)
_OPTIMIZATION = Declaration("Optimization", Job.TASK, _KEEPS_SCORES, searchable=True)
_OUTPUT = Declaration("Output and checkpoints")
_MONITORING = Declaration("Monitoring and cost", _ANY_RUN)
_RENTED = Declaration("Rented machines", _ANY_PROCESS)
_DISTRIBUTED = Declaration("Multi-GPU and multi-node training", Job.TASK | Job.SCRIPT_WITH_TORCHRUN)
_PERFORMANCE = Declaration("Performance (chosen for this machine unless given)")
_TUNED = replace(_PERFORMANCE, applies_to=_ANY_PROCESS)

_COUNT = or_auto(integer(1))
_FRACTION = number("a number above 0, up to 1", lambda value: 0 < value <= 1)
_UP_TO_ONE = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_BELOW_ONE = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
_NOT_NEGATIVE = number("a number of 0 or more", lambda value: value >= 0)
_POSITIVE = number("a number above 0", lambda value: value > 0)
_NAME = matching("NAME", "a name", r".+")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. None leaves a setting to the task or to the plan."""

    data: Path | Address | Mixture | None = _setting(
        _DATA,
        SOURCES,
        "Training dataset: one folder of images per class, a table, text files, or a zip or tar of these. "
        "Local, or at s3://… or hf://datasets/…. Repeat it to mix datasets, each with an optional #limit=N or "
        "#weight=X after its path. Default: scikit-learn's digits.",
    )
    val: Path | Address | None = _setting(_DATA, PLACE, "Validation dataset. Default: 10% of --data is held out.")
    test: Path | Address | None = _setting(
        _DATA, PLACE, "Test dataset, scored once after training. Default: a test split beside --data."
    )
    images: Path | Address | None = _setting(
        _DATA,
        PLACE,
        "Folder or archive with the images that a table names, by file name or by id.",
        applies_to=Job.IMAGE_TABLE,
    )
    task: Path | None = _setting(
        _DATA, PATH, "Python file that defines your own kiln.Task, in place of --data.", applies_to=Job.TASK
    )
    model: str | None = _setting(
        _DATA,
        matching("NAME", "a model's name, such as resnet18", r".+"),
        f"A timm or Transformers model, torchvision/NAME, {SMALL_MODEL}, a local folder, or an earlier run. "
        "Default: ResNet-18 for images, DistilBERT for text, DistilGPT2 for causal-lm, SmolLM2 for chat.",
        on_resume="must match",
        searchable=True,
    )
    pretrained: bool = _setting(
        _DATA,
        BOOLEAN,
        "Start from pretrained weights, rather than from scratch.",
        True,
        on_resume="must match",
        searchable=True,
    )
    objective: str | None = _setting(
        _DATA,
        or_auto(one_of(*OBJECTIVE_SPECS)),
        "Training objective. Default: inferred from the columns and the labels.",
        applies_to=Job.TABLE,
        on_resume="must match",
    )
    max_skipped: float = _setting(
        _DATA,
        _UP_TO_ONE,
        "Largest fraction of unreadable samples to skip before the run fails.",
        0.01,
        applies_to=Job.TASK,
    )

    text_column: str | None = _setting(
        _TABLES,
        _NAME,
        "Column that holds the text, or the prompt for sft: a name, or a number from 1.",
        applies_to=Job.TEXT,
    )
    pair_column: str | None = _setting(
        _TABLES, _NAME, "Column that holds the second text of a pair.", applies_to=Job.TEXT, targets=LABELED
    )
    image_column: str | None = _setting(
        _TABLES, _NAME, "Column that holds the image, its file name or its id.", applies_to=Job.IMAGE_TABLE
    )
    label_column: str | None = _setting(
        _TABLES,
        _NAME,
        "Column that holds the label, or the answer for sft. For multi-label, several of 0 and 1: toxic,insult.",
        targets=(*LABELED, Target.TEXT, Target.ANSWERS),
    )
    header: bool | None = _setting(_TABLES, SWITCH, "Whether the first row holds the column names.")
    sheet: str | None = _setting(_TABLES, _NAME, "Sheet to read from an Excel workbook.")
    encoding: str | None = _setting(_TABLES, _NAME, "Text encoding of the file, such as gb18030. Default: detected.")

    image_size: int | None = _setting(
        _IMAGES,
        or_auto(integer(4, 8192)),
        "Input resolution, in pixels per side. Default: the model's own.",
        on_resume="must match",
    )
    augment: str | None = _setting(
        _IMAGES,
        or_auto(one_of("crop", "shift", "none")),
        "Data augmentation: random resized crops, small shifts, or none. Default: by the image size.",
        on_resume="must match",
    )
    flip: bool | None = _setting(_IMAGES, SWITCH, "Random horizontal flips, which suit most photos. Default: off.")
    color_jitter: float | None = _setting(
        _IMAGES,
        or_auto(_UP_TO_ONE),
        "Strength of brightness, contrast and saturation jitter. Default: 0.2 with --augment crop.",
    )
    erase: float | None = _setting(
        _IMAGES, or_auto(_UP_TO_ONE), "Probability of random erasing. Default: 0.1 with --augment crop."
    )
    mixup: float = _setting(_IMAGES, _NOT_NEGATIVE, "Mixup's alpha, such as 0.2.", 0.0)
    cutmix: float = _setting(_IMAGES, _NOT_NEGATIVE, "CutMix's alpha, such as 1. With both, each image gets one.", 0.0)
    downscale: bool = _setting(
        _IMAGES, BOOLEAN, "Downscale large photos before the random crop, for speed.", True, applies_to=Job.TASK
    )

    max_length: int | None = _setting(
        _TEXT,
        or_auto(integer(4)),
        "Maximum sequence length, in tokens. Default: the model's limit, up to 512; for chat, by the data.",
    )
    group_by_length: bool = _setting(
        _TEXT,
        BOOLEAN,
        "Batch texts of similar length, to reduce padding.",
        True,
        on_resume=_KEEPS_SCORES,
        applies_to=Job.TASK,
    )
    packing: bool = _setting(_TEXT, BOOLEAN, "Pack a language model's texts or conversations, with no padding.", True)
    first_token_only: bool = _setting(
        _TEXT,
        BOOLEAN,
        "In a classifier's last layer, compute only the [CLS] token, which gives the same logits.",
        True,
        applies_to=Job.TASK,
    )
    lora: bool = _setting(_TEXT, BOOLEAN, "Train LoRA adapters, and freeze the base model.", False)
    lora_rank: int = _setting(_TEXT, integer(1), "Rank of the LoRA adapters.", 16)
    lora_alpha: float | None = _setting(
        _TEXT, or_auto(_POSITIVE), "LoRA's scaling factor. Default: twice the rank.", needs_lora=True
    )
    lora_dropout: float = _setting(
        _TEXT, _BELOW_ONE, "Dropout on the input of the LoRA adapters.", 0.0, on_resume=_KEEPS_SCORES, needs_lora=True
    )
    lora_targets: str | None = _setting(
        _TEXT,
        or_auto(matching("NAMES", "names of modules, such as q_proj,v_proj", r".*[^\s,].*")),
        "Modules that get LoRA adapters, such as q_proj,v_proj. Default: all-linear.",
        needs_lora=True,
    )
    quantize: str | None = _setting(
        _TEXT,
        or_off(one_of("nf4")),
        "QLoRA: hold a language model's frozen weights in 4 bits. It turns --lora on.",
        targets=TOKENS,
    )
    chat_template: str | None = _setting(
        _TEXT,
        matching("NAME", "a template's name or file", r".+"),
        "Chat template for a base model: a Jinja file, a model that has one, or one of TRL's, such as llama3. "
        "Default: the model's own.",
        targets=CONVERSATIONS,
    )
    dpo_beta: float = _setting(
        _TEXT,
        _POSITIVE,
        "DPO's beta. A higher one keeps the model closer to its start.",
        0.1,
        targets=(Target.PREFERENCE,),
    )

    epochs: int | None = _setting(
        _OPTIMIZATION,
        _COUNT,
        "Number of epochs. Default: 10 for images, 3 for text, or as many as --max-steps needs.",
        on_resume="extends",
    )
    max_steps: int | None = _setting(
        _OPTIMIZATION,
        _COUNT,
        "Stop after N optimizer steps. The learning-rate schedule is fitted to them.",
        on_resume="extends",
    )
    batch_size: int | None = _setting(
        _OPTIMIZATION,
        _COUNT,
        "Global batch size: samples per optimizer step, over all GPUs. Default: by the dataset.",
    )
    optimizer: str = _setting(
        _OPTIMIZATION,
        one_of(*OPTIMIZERS),
        "Optimizer. SGD has Nesterov momentum of 0.9.",
        "adamw",
    )
    lr: float | None = _setting(
        _OPTIMIZATION,
        or_auto(number("a number above 0, such as 0.001", lambda value: value > 0)),
        "Peak learning rate. Default: by the model and the optimizer.",
        alias="learning_rate",
    )
    weight_decay: float = _setting(
        _OPTIMIZATION,
        _NOT_NEGATIVE,
        "Weight decay; not applied to biases and norms. Each optimizer has its own default.",
        0.05,
    )
    warmup: float = _setting(
        _OPTIMIZATION,
        number(
            "a fraction of the steps, from 0 to 1; for a number of steps, use --warmup-steps", lambda x: 0 <= x <= 1
        ),
        "Fraction of the steps used for learning-rate warmup.",
        0.05,
    )
    warmup_steps: int | None = _setting(
        _OPTIMIZATION, or_auto(integer(0)), "Number of learning-rate warmup steps. Overrides --warmup."
    )
    schedule: str = _setting(
        _OPTIMIZATION, one_of("cosine", "linear", "constant"), "Learning-rate schedule after the warmup.", "cosine"
    )
    max_grad_norm: float | None = _setting(
        _OPTIMIZATION,
        or_auto(_NOT_NEGATIVE),
        "Gradient clipping: the maximum norm, or 0 for none. Default: 1 for text, else 0.",
    )
    label_smoothing: float = _setting(
        _OPTIMIZATION,
        _BELOW_ONE,
        "Label smoothing of the training loss.",
        0.0,
        applies_to=Job.BUILT_IN,
        targets=_CLASSES,
    )
    class_weights: str | None = _setting(
        _OPTIMIZATION,
        or_off(one_of("balanced")),
        "Weight the training loss by the inverse frequency of each class.",
        on_resume="must match",
        applies_to=Job.BUILT_IN,
        targets=_CLASSES,
    )
    ema: float = _setting(
        _OPTIMIZATION,
        _BELOW_ONE,
        "Decay of an exponential moving average of the weights, such as 0.999. It is what is validated and saved.",
        0.0,
        on_resume="must match",
    )
    freeze: str | None = _setting(
        _OPTIMIZATION,
        or_off(matching("NAMES", "backbone, or names of modules, such as conv1,layer1", r".*[^\s,].*")),
        "Freeze the backbone (all but the head), or the modules with these names, such as conv1,layer1.",
    )
    eval_every: int | str | None = _setting(
        _OPTIMIZATION,
        or_auto(INTERVAL),
        "Validation interval: a number of steps, or a time such as 10m. Default: each epoch.",
    )
    metric: str | None = _setting(
        _OPTIMIZATION,
        or_auto(matching("NAME", "a metric, such as f1, or min:NAME or max:NAME", r"((min|max):)?[^\s:]+")),
        "Validation metric that selects the best weights, such as f1. Default: by the objective.",
        on_resume="must match",
    )
    patience: int | None = _setting(
        _OPTIMIZATION, integer(1), "Early stopping: end after N validations in a row with no improvement."
    )
    keep_weights: str = _setting(
        _OPTIMIZATION, one_of("best", "last"), "Save the weights of the best validation, or the last weights.", "best"
    )
    seed: int = _setting(
        _OPTIMIZATION,
        integer(0, 2**32 - 1),
        "Random seed for initialization, the split, shuffling and augmentation.",
        0,
        on_resume="must match",
    )
    deterministic: bool = _setting(
        _OPTIMIZATION,
        BOOLEAN,
        "Use deterministic kernels, and a plan that ignores timings and free memory.",
        False,
        applies_to=_ANY_PROCESS,
    )

    out: Path | None = _setting(
        _OUTPUT,
        PATH,
        "Run folder, for the model, checkpoints and logs. Default: runs/DATA-MODEL.",
        alias="output_dir",
        applies_to=_ANY_RUN,
    )
    cache: Path | None = _setting(
        _OUTPUT, PATH, "Folder for dataset indexes and caches. Default: ~/.cache/kiln, or the platform's data disk."
    )
    merge: bool = _setting(
        _OUTPUT,
        BOOLEAN,
        "Save a language model with its LoRA adapter merged in, beside the adapter itself.",
        True,
        targets=TOKENS,
        needs_lora=True,
    )
    sample_answers: int = _setting(
        _OUTPUT, integer(0, 64), "Validation prompts that a chat model answers before and after training.", 3
    )
    dry_run: bool = _setting(
        _OUTPUT, BOOLEAN, "Try a few steps, a validation and a checkpoint, and estimate the training time.", False
    )
    dry_steps: int | None = _setting(_OUTPUT, integer(1), "Steps in a dry run. Default: 8, or 30 in kiln bench.")
    checkpoint_every: int | str = _setting(
        _OUTPUT, INTERVAL, "Checkpoint interval: a number of steps, or a time such as 10m.", "5m"
    )
    keep_checkpoints: int = _setting(_OUTPUT, integer(1), "Number of recent checkpoints to keep, plus the best.", 2)
    time_limit: str | None = _setting(
        _OUTPUT,
        DURATION,
        "Save a checkpoint and exit with status 75 before this time is up, such as 2h.",
        applies_to=_ANY_RUN,
    )
    fresh: bool = _setting(
        _OUTPUT, BOOLEAN, "Start over instead of resuming. The earlier run is moved aside.", False, applies_to=_ANY_RUN
    )
    allow_changes: bool = _setting(_OUTPUT, BOOLEAN, "Resume even if the settings, data or code have changed.", False)

    metrics_port: int | None = _setting(_MONITORING, integer(1, 65535), "Serve Prometheus metrics on this port.")
    metrics_address: str = _setting(
        _MONITORING,
        matching("HOST", "an address, such as 0.0.0.0", r"[\w.:%-]+"),
        "Address that the metrics server listens on.",
        "127.0.0.1",
    )
    tensorboard: bool = _setting(_MONITORING, BOOLEAN, "Write TensorBoard logs to the run folder.", False)
    wandb: str | None = _setting(
        _MONITORING,
        matching("PROJECT", "a project, such as pets or my-team/pets", r"([^/\\#?%:]+/)?[^/\\#?%:-][^/\\#?%:]*"),
        "Log to this Weights & Biases project, or TEAM/PROJECT.",
    )
    notify: str | None = _setting(_MONITORING, URL, "Webhook to notify when the run ends or fails. Never stored.")
    price: str | None = _setting(_MONITORING, PRICE, "Price of one GPU per hour, for cost estimates.")
    prices: Path | None = _setting(_MONITORING, PATH, "Table of GPUs with their memory and price per hour.")

    sync: Address | None = _setting(
        _RENTED,
        or_off(ADDRESS),
        "Upload checkpoints to this S3 or OSS address, and resume from the newest there.",
        applies_to=_ANY_RUN,
    )
    sync_timeout: str = _setting(
        _RENTED,
        DURATION,
        "How long a finished run retries its upload while the bucket is unreachable.",
        "10m",
        applies_to=_ANY_RUN,
    )
    shutdown_when: str | None = _setting(
        _RENTED,
        or_off(one_of("done", "ended")),
        "Power the machine off after success (done), or after success or failure (ended). Never stored.",
        is_stored=False,
    )
    shutdown_command: str | None = _setting(
        _RENTED, COMMAND, "Command that powers the machine off. Default: the platform's shutdown."
    )
    stall_timeout: str = _setting(
        _RENTED,
        DURATION,
        "Time without progress after which a distributed run restarts. With --shutdown-when ended, any run is stopped.",
        "30m",
        applies_to=_ANY_PROCESS | _ANY_RUN,
    )

    nproc_per_node: int | None = _setting(
        _DISTRIBUTED, _COUNT, "Number of training processes (DDP ranks) on this machine. Default: one per GPU."
    )
    fsdp: bool = _setting(
        _DISTRIBUTED, BOOLEAN, "Shard the model and the optimizer state with FSDP2.", False, applies_to=Job.TASK
    )
    max_restarts: int = _setting(
        _DISTRIBUTED,
        integer(0),
        "Maximum number of restarts after a rank fails. Your own command restarts only if this is given.",
        3,
        applies_to=_ANY_RUN,
    )
    peer_timeout: str = _setting(
        _DISTRIBUTED, DURATION, "Timeout of collective operations (the NCCL or Gloo timeout).", "5m"
    )
    join_timeout: str = _setting(_DISTRIBUTED, DURATION, "Rendezvous timeout: how long nodes wait for the rest.", "30m")

    device: str = _setting(
        _PERFORMANCE,
        matching("auto|cpu|cuda[:N]", "auto, cpu, cuda or cuda:N", r"auto|cpu|cuda(:(0|[1-9][0-9]*))?"),
        "Device to train on.",
        "auto",
        applies_to=_ANY_PROCESS,
    )
    optimize: bool = _setting(
        _PERFORMANCE,
        BOOLEAN,
        "Apply the plan to your own script: precision, channels-last, compile, fused optimizer, workers and pinning.",
        False,
        applies_to=_ANY_PROCESS,
    )
    precision: str | None = _setting(
        _TUNED, or_auto(one_of("bf16", "fp16", "fp32")), "Mixed precision (AMP). fp16 uses a gradient scaler."
    )
    tf32: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Use TF32 tensor cores for fp32 matmuls and convolutions.", applies_to=_ANY_PROCESS
    )
    cudnn_autotune: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Set torch.backends.cudnn.benchmark.", applies_to=_ANY_PROCESS
    )
    channels_last: bool | None = _setting(_TUNED, SWITCH, "Use the channels-last (NHWC) memory format.")
    fused_optimizer: bool | None = _setting(_TUNED, SWITCH, "Use the optimizer's fused kernel.")
    compile: bool | None = _setting(_TUNED, SWITCH, "Use torch.compile. A failure falls back to eager mode.")
    compile_mode: str | None = _setting(
        _PERFORMANCE,
        or_auto(one_of("default", "max-autotune")),
        "max-autotune compiles for longer to find faster kernels, which pays in long runs. It turns --compile on.",
    )
    cuda_graphs: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Replay the whole training step as a CUDA graph. A failure falls back to eager mode."
    )
    data_on_device: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Keep the decoded images in GPU memory, and augment them there."
    )
    micro_batch_size: int | None = _setting(
        _PERFORMANCE,
        _COUNT,
        "Samples per forward pass on each GPU. Gradient accumulation makes up the rest of --batch-size. "
        "With packing, a pass takes as many tokens as N of the longest samples have. "
        "Default: the largest that fits.",
    )
    memory: str = _setting(
        _PERFORMANCE,
        one_of("conservative", "aggressive"),
        "GPU memory budget for the micro-batch: 50–80%, or 70–90%.",
        "conservative",
    )
    gradient_checkpointing: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Recompute activations in the backward pass, to save memory."
    )
    memory_fraction: float | None = _setting(
        _PERFORMANCE, or_auto(_FRACTION), "Fraction of the GPU's memory that PyTorch may allocate."
    )
    allocator: str | None = _setting(
        _PERFORMANCE,
        or_auto(ALLOCATOR),
        "CUDA allocator options, as in PYTORCH_ALLOC_CONF, or default for none.",
        applies_to=_ANY_PROCESS,
    )
    keep_memory: bool | None = _setting(
        _PERFORMANCE, SWITCH, "On a CPU, have malloc keep freed memory, to avoid page faults in the next step."
    )
    threads: int | None = _setting(
        _PERFORMANCE,
        or_auto(integer(1, 1024)),
        "CPU threads for PyTorch operators. It overrides OMP_NUM_THREADS.",
        applies_to=_ANY_PROCESS,
    )
    workers: int | None = _setting(
        _TUNED,
        or_auto(integer(0, 1024)),
        "Number of data loader workers; 0 loads in the training loop.",
        alias="num_workers",
    )
    readers: str | None = _setting(
        _PERFORMANCE, or_auto(one_of("threads", "processes")), "Whether data loader workers are threads or processes."
    )
    pixel_cache: bool | None = _setting(_PERFORMANCE, SWITCH, "Cache decoded images on disk for later epochs.")
    prefetch: int | None = _setting(_PERFORMANCE, or_auto(integer(0, 1024)), "Number of batches to load ahead.")
    shared_memory: bool | None = _setting(
        _PERFORMANCE, SWITCH, "Pass batches from worker processes through /dev/shm; off uses pipes."
    )
    pin_memory: bool | None = _setting(
        _TUNED, SWITCH, "Load batches into pinned memory, for non-blocking copies to the GPU."
    )

    @property
    def model_name(self) -> str:
        return self.model or (DEFAULT_IMAGE_MODEL if self.data else SMALL_MODEL)


DECLARATIONS: dict[str, Declaration] = {item.name: item.metadata["declaration"] for item in fields(Settings)}


def without_secrets(settings: Settings) -> dict[str, Any]:
    """What may be stored. A run that is repeated at home must not power that machine off."""
    stored = (name for name, declared in DECLARATIONS.items() if declared.is_stored and not declared.kind.is_secret)
    return {name: getattr(settings, name) for name in stored}


def settings_for(job: Job) -> set[str]:
    return {name for name, declared in DECLARATIONS.items() if declared.applies_to & job}


def names_of(name: str) -> list[str]:
    """Each works as a flag, a config key, a variable and a keyword of `kiln.fit`."""
    return [name, *filter(None, [DECLARATIONS[name].alias])]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "KILN_" + name.upper()
