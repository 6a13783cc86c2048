"""Every setting of a run. A field here is a flag, a key of `--config FILE` and a `KILN_*` variable."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from kiln.settings.address import Address, Mixture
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
    SOURCES,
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
DEFAULT_TEXT_MODEL, DEFAULT_LANGUAGE_MODEL = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL = "small-cnn"
CLASSIFICATION, REGRESSION, MULTI_LABEL, CAUSAL_LM = "classification", "regression", "multi-label", "causal-lm"
CHAT = SFT, DPO = "sft", "dpo"
LANGUAGE_MODELING = (CAUSAL_LM, *CHAT)


@dataclass(frozen=True)
class Declaration:
    group: str
    kind: ValueType
    help: str


def _setting(group: str, kind: ValueType, help: str, default: object = None) -> Any:
    return field(default=default, repr=not kind.is_secret, metadata={"declaration": Declaration(group, kind, help)})


# A resumed run must have the same OPTIMIZATION, IMAGES and TEXT settings, and `kiln tune` can search them.
DATA, TABLES, IMAGES, TEXT = "Data and model", "Tables (CSV, JSONL, Parquet, Excel)", "Images", "Text"
OPTIMIZATION = "Optimization"
_OUTPUT, _MONITORING, _RENTED = "Output and checkpoints", "Monitoring and cost", "Rented machines"
_DISTRIBUTED = "Multi-GPU and multi-node training"
_PERFORMANCE = "Performance (chosen for this machine unless given)"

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
        DATA,
        SOURCES,
        "Training dataset: one folder of images per class, a table, text files, or a zip or tar of these. "
        "Local, or at s3://… or hf://datasets/…. Repeat it to mix datasets, each with an optional #limit=N or "
        "#weight=X after its path. Default: scikit-learn's digits.",
    )
    val: Path | Address | None = _setting(DATA, PLACE, "Validation dataset. Default: 10% of --data is held out.")
    test: Path | Address | None = _setting(
        DATA, PLACE, "Test dataset, scored once after training. Default: a test split beside --data."
    )
    images: Path | Address | None = _setting(
        DATA, PLACE, "Folder or archive with the images that a table names, by file name or by id."
    )
    task: Path | None = _setting(DATA, PATH, "Python file that defines your own kiln.Task, in place of --data.")
    model: str | None = _setting(
        DATA,
        matching("NAME", "a model's name, such as resnet18", r".+"),
        f"A timm or Transformers model, torchvision/NAME, {SMALL_MODEL}, a local folder, or an earlier run. "
        "Default: ResNet-18 for images, DistilBERT for text, DistilGPT2 for causal-lm, SmolLM2 for chat.",
    )
    pretrained: bool = _setting(DATA, BOOLEAN, "Start from pretrained weights, rather than from scratch.", True)
    objective: str | None = _setting(
        DATA,
        or_auto(one_of(CLASSIFICATION, REGRESSION, MULTI_LABEL, *LANGUAGE_MODELING)),
        "Training objective. Default: inferred from the columns and the labels.",
    )
    max_skipped: float = _setting(
        DATA, _UP_TO_ONE, "Largest fraction of unreadable samples to skip before the run fails.", 0.01
    )

    text_column: str | None = _setting(
        TABLES, _NAME, "Column that holds the text, or the prompt for sft: a name, or a number from 1."
    )
    pair_column: str | None = _setting(TABLES, _NAME, "Column that holds the second text of a pair.")
    image_column: str | None = _setting(TABLES, _NAME, "Column that holds the image, its file name or its id.")
    label_column: str | None = _setting(
        TABLES,
        _NAME,
        "Column that holds the label, or the answer for sft. For multi-label, several of 0 and 1: toxic,insult.",
    )
    header: bool | None = _setting(TABLES, SWITCH, "Whether the first row holds the column names.")
    sheet: str | None = _setting(TABLES, _NAME, "Sheet to read from an Excel workbook.")
    encoding: str | None = _setting(TABLES, _NAME, "Text encoding of the file, such as gb18030. Default: detected.")

    image_size: int | None = _setting(
        IMAGES, or_auto(integer(4, 8192)), "Input resolution, in pixels per side. Default: the model's own."
    )
    augment: str | None = _setting(
        IMAGES,
        or_auto(one_of("crop", "shift", "none")),
        "Data augmentation: random resized crops, small shifts, or none. Default: by the image size.",
    )
    flip: bool | None = _setting(IMAGES, SWITCH, "Random horizontal flips, which suit most photos. Default: off.")
    color_jitter: float | None = _setting(
        IMAGES,
        or_auto(_UP_TO_ONE),
        "Strength of brightness, contrast and saturation jitter. Default: 0.2 with --augment crop.",
    )
    erase: float | None = _setting(
        IMAGES, or_auto(_UP_TO_ONE), "Probability of random erasing. Default: 0.1 with --augment crop."
    )
    mixup: float = _setting(IMAGES, _NOT_NEGATIVE, "Mixup's alpha, such as 0.2.", 0.0)
    cutmix: float = _setting(IMAGES, _NOT_NEGATIVE, "CutMix's alpha, such as 1. With both, each image gets one.", 0.0)
    downscale: bool = _setting(IMAGES, BOOLEAN, "Downscale large photos before the random crop, for speed.", True)

    max_length: int | None = _setting(
        TEXT,
        or_auto(integer(4)),
        "Maximum sequence length, in tokens. Default: the model's limit, up to 512; for chat, by the data.",
    )
    group_by_length: bool = _setting(TEXT, BOOLEAN, "Batch texts of similar length, to reduce padding.", True)
    packing: bool = _setting(TEXT, BOOLEAN, "Pack a language model's texts or conversations, with no padding.", True)
    first_token_only: bool = _setting(
        TEXT, BOOLEAN, "In a classifier's last layer, compute only the [CLS] token, which gives the same logits.", True
    )
    lora: bool = _setting(TEXT, BOOLEAN, "Train LoRA adapters, and freeze the base model.", False)
    lora_rank: int = _setting(TEXT, integer(1), "Rank of the LoRA adapters.", 16)
    lora_alpha: float | None = _setting(TEXT, or_auto(_POSITIVE), "LoRA's scaling factor. Default: twice the rank.")
    lora_dropout: float = _setting(TEXT, _BELOW_ONE, "Dropout on the input of the LoRA adapters.", 0.0)
    lora_targets: str | None = _setting(
        TEXT,
        or_auto(matching("NAMES", "names of modules, such as q_proj,v_proj", r".*[^\s,].*")),
        "Modules that get LoRA adapters, such as q_proj,v_proj. Default: all-linear.",
    )
    quantize: str | None = _setting(
        TEXT, or_off(one_of("nf4")), "QLoRA: hold a language model's frozen weights in 4 bits. It turns --lora on."
    )
    chat_template: str | None = _setting(
        TEXT,
        matching("NAME", "a template's name or file", r".+"),
        "Chat template for a base model: a Jinja file, a model that has one, or one of TRL's, such as llama3. "
        "Default: the model's own.",
    )
    dpo_beta: float = _setting(TEXT, _POSITIVE, "DPO's beta. A higher one keeps the model closer to its start.", 0.1)

    epochs: int | None = _setting(
        OPTIMIZATION,
        _COUNT,
        "Number of epochs. Default: 10 for images, 3 for text, or as many as --max-steps needs.",
    )
    max_steps: int | None = _setting(
        OPTIMIZATION, _COUNT, "Stop after N optimizer steps. The learning-rate schedule is fitted to them."
    )
    batch_size: int | None = _setting(
        OPTIMIZATION,
        _COUNT,
        "Global batch size: samples per optimizer step, over all GPUs. Default: by the dataset.",
    )
    optimizer: str = _setting(
        OPTIMIZATION,
        one_of("adamw", "adamw-8bit", "adam", "sgd", "rmsprop", "adafactor", "lamb", "lion"),
        "Optimizer. SGD has Nesterov momentum of 0.9.",
        "adamw",
    )
    lr: float | None = _setting(
        OPTIMIZATION,
        or_auto(number("a number above 0, such as 0.001", lambda value: value > 0)),
        "Peak learning rate. Default: by the model and the optimizer.",
    )
    weight_decay: float = _setting(
        OPTIMIZATION,
        _NOT_NEGATIVE,
        "Weight decay; not applied to biases and norms. Each optimizer has its own default.",
        0.05,
    )
    warmup: float = _setting(
        OPTIMIZATION,
        number(
            "a fraction of the steps, from 0 to 1; for a number of steps, use --warmup-steps", lambda x: 0 <= x <= 1
        ),
        "Fraction of the steps used for learning-rate warmup.",
        0.05,
    )
    warmup_steps: int | None = _setting(
        OPTIMIZATION, or_auto(integer(0)), "Number of learning-rate warmup steps. Overrides --warmup."
    )
    schedule: str = _setting(
        OPTIMIZATION, one_of("cosine", "linear", "constant"), "Learning-rate schedule after the warmup.", "cosine"
    )
    clip: float | None = _setting(
        OPTIMIZATION,
        or_auto(_NOT_NEGATIVE),
        "Gradient clipping: the maximum norm, or 0 for none. Default: 1 for text, else 0.",
    )
    label_smoothing: float = _setting(OPTIMIZATION, _BELOW_ONE, "Label smoothing of the training loss.", 0.0)
    class_weights: str | None = _setting(
        OPTIMIZATION, or_off(one_of("balanced")), "Weight the training loss by the inverse frequency of each class."
    )
    ema: float = _setting(
        OPTIMIZATION,
        _BELOW_ONE,
        "Decay of an exponential moving average of the weights, such as 0.999. It is what is validated and saved.",
        0.0,
    )
    freeze: str | None = _setting(
        OPTIMIZATION,
        or_off(matching("NAMES", "backbone, or names of modules, such as conv1,layer1", r".*[^\s,].*")),
        "Freeze the backbone (all but the head), or the modules with these names, such as conv1,layer1.",
    )
    eval_every: int | str | None = _setting(
        OPTIMIZATION,
        or_auto(INTERVAL),
        "Validation interval: a number of steps, or a time such as 10m. Default: each epoch.",
    )
    metric: str | None = _setting(
        OPTIMIZATION,
        or_auto(matching("NAME", "a metric, such as f1, or min:NAME or max:NAME", r"((min|max):)?[^\s:]+")),
        "Validation metric that selects the best weights, such as f1. Default: by the objective.",
    )
    patience: int | None = _setting(
        OPTIMIZATION, integer(1), "Early stopping: end after N validations in a row with no improvement."
    )
    keep: str = _setting(
        OPTIMIZATION, one_of("best", "last"), "Save the weights of the best validation, or the last weights.", "best"
    )
    seed: int = _setting(
        OPTIMIZATION, integer(0, 2**32 - 1), "Random seed for initialization, the split, shuffling and augmentation.", 0
    )
    deterministic: bool = _setting(
        OPTIMIZATION, BOOLEAN, "Use deterministic kernels, and a plan that ignores timings and free memory.", False
    )

    out: Path | None = _setting(
        _OUTPUT, PATH, "Run folder, for the model, checkpoints and logs. Default: runs/DATA-MODEL."
    )
    cache: Path | None = _setting(
        _OUTPUT, PATH, "Folder for dataset indexes and caches. Default: ~/.cache/kiln, or the platform's data disk."
    )
    merge: bool = _setting(
        _OUTPUT, BOOLEAN, "Save a language model with its LoRA adapter merged in, beside the adapter itself.", True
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
        _OUTPUT, DURATION, "Save a checkpoint and exit with status 75 before this time is up, such as 2h."
    )
    fresh: bool = _setting(_OUTPUT, BOOLEAN, "Start over instead of resuming. The earlier run is moved aside.", False)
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
        _RENTED, or_off(ADDRESS), "Upload checkpoints to this S3 or OSS address, and resume from the newest there."
    )
    sync_timeout: str = _setting(
        _RENTED, DURATION, "How long a finished run retries its upload while the bucket is unreachable.", "10m"
    )
    shutdown_when: str | None = _setting(
        _RENTED,
        or_off(one_of("done", "ended")),
        "Power the machine off after success (done), or after success or failure (ended). Never stored.",
    )
    shutdown_command: str | None = _setting(
        _RENTED, COMMAND, "Command that powers the machine off. Default: the platform's shutdown."
    )
    stall_timeout: str = _setting(
        _RENTED,
        DURATION,
        "Time without progress after which a distributed run restarts. With --shutdown-when ended, any run is stopped.",
        "30m",
    )

    processes: int | None = _setting(
        _DISTRIBUTED, _COUNT, "Number of training processes (DDP ranks) on this machine. Default: one per GPU."
    )
    shard: bool = _setting(_DISTRIBUTED, BOOLEAN, "Shard the model and the optimizer state with FSDP2.", False)
    max_restarts: int = _setting(
        _DISTRIBUTED,
        integer(0),
        "Maximum number of restarts after a rank fails. Your own command restarts only if this is given.",
        3,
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
    )
    precision: str | None = _setting(
        _PERFORMANCE, or_auto(one_of("bf16", "fp16", "fp32")), "Mixed precision (AMP). fp16 uses a gradient scaler."
    )
    tf32: bool | None = _setting(_PERFORMANCE, SWITCH, "Use TF32 tensor cores for fp32 matmuls and convolutions.")
    cudnn_autotune: bool | None = _setting(_PERFORMANCE, SWITCH, "Set torch.backends.cudnn.benchmark.")
    channels_last: bool | None = _setting(_PERFORMANCE, SWITCH, "Use the channels-last (NHWC) memory format.")
    fused_optimizer: bool | None = _setting(_PERFORMANCE, SWITCH, "Use the optimizer's fused kernel.")
    compile: bool | None = _setting(_PERFORMANCE, SWITCH, "Use torch.compile. A failure falls back to eager mode.")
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
        _PERFORMANCE, or_auto(ALLOCATOR), "CUDA allocator options, as in PYTORCH_ALLOC_CONF, or default for none."
    )
    keep_memory: bool | None = _setting(
        _PERFORMANCE, SWITCH, "On a CPU, have malloc keep freed memory, to avoid page faults in the next step."
    )
    threads: int | None = _setting(
        _PERFORMANCE, or_auto(integer(1, 1024)), "CPU threads for PyTorch operators. It overrides OMP_NUM_THREADS."
    )
    workers: int | None = _setting(
        _PERFORMANCE, or_auto(integer(0, 1024)), "Number of data loader workers; 0 loads in the training loop."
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
        _PERFORMANCE, SWITCH, "Load batches into pinned memory, for non-blocking copies to the GPU."
    )

    @property
    def model_name(self) -> str:
        return self.model or (DEFAULT_IMAGE_MODEL if self.data else SMALL_MODEL)


DECLARATIONS: dict[str, Declaration] = {item.name: item.metadata["declaration"] for item in fields(Settings)}


def without_secrets(settings: Settings) -> dict[str, Any]:
    """What may be stored. A run that is repeated at home must not power that machine off."""
    values = asdict(settings).items()
    return {name: value for name, value in values if not DECLARATIONS[name].kind.is_secret and name != "shutdown_when"}


def flag_of(name: str) -> str:
    """The flag that is spelled like the field. Run folders store it; messages show `usual_flag`."""
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "KILN_" + name.upper()
