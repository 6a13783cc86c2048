"""The workloads, and the contenders that run each."""

from dataclasses import dataclass, replace

BASELINES = ("stock", "hand-tuned", "lightning", "lightning tuned", "trainer", "trainer tuned")
ON, OFF = "torchkiln --{} on".format, "torchkiln --{} off".format


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    device: str
    model: str
    batch_size: int
    samples: int
    """0 means the whole dataset."""
    val_samples: int
    epochs: int
    image_size: int = 0
    tiny_images: bool = False
    """Fashion-MNIST in place of photos: no crops, only flips."""
    tokens: int = 0
    """If set, every text has this many tokens."""
    compiled: bool = False
    """Whether the tuned baselines use torch.compile. On a CPU it takes a minute, more than these short runs save."""
    contenders: tuple[str, ...] = ("torchkiln", *BASELINES)
    """For torchkiln and ceiling, the words after the first are flags of `train`."""
    ablations: tuple[str, ...] = ()
    first: tuple[str, ...] = ()
    """The contenders and ablations to run first, so that ten minutes give each workload's main rows."""

    @property
    def lr(self) -> float:
        return 1e-3 if self.image_size else 5e-5

    def tiny(self) -> "Workload":
        """The same workload at the size of --rehearse."""
        sizes = {"image_size": 32, "model": "test_resnet"} if self.image_size else {"tokens": 16, "model": "tiny"}
        return replace(self, device="cpu", batch_size=4, samples=8, val_samples=4, epochs=min(2, self.epochs), **sizes)


# These runs are too short for `train` to compile by default. `--compile on` shows what a long run does.
_GPU_CONTENDERS = ("torchkiln", ON("compile"), *BASELINES, "ceiling", "ceiling --compile on")
_GPU_ABLATIONS = (OFF("tf32"), OFF("fused-optimizer"), OFF("pin-memory"), "torchkiln --precision fp32")
_IMAGE_ABLATIONS = (OFF("channels-last"), OFF("data-on-device"), f"{OFF('data-on-device')} --pixel-cache off")
_FIRST = ("torchkiln", "stock", "hand-tuned")
_TEXT_ABLATIONS = ("torchkiln --no-first-token-only",)
_RESNET_50 = Workload(
    name="resnet50-128",
    device="cuda",
    model="resnet50",
    image_size=224,
    batch_size=128,
    samples=12_800,
    val_samples=256,
    epochs=3,
    compiled=True,
    contenders=_GPU_CONTENDERS,
    first=(*_FIRST, OFF("data-on-device")),
    ablations=(
        *_GPU_ABLATIONS,
        *_IMAGE_ABLATIONS,
        OFF("cudnn-autotune"),
        OFF("cuda-graphs"),
        "torchkiln --readers threads",
    ),
)
_BERT = Workload(
    name="bert",
    device="cuda",
    model="google-bert/bert-base-uncased",
    tokens=512,
    batch_size=32,
    samples=1600,
    val_samples=64,
    epochs=2,
)
_DISTILBERT = Workload(
    name="distilbert",
    device="cpu",
    model="distilbert/distilbert-base-uncased",
    batch_size=32,
    samples=384,
    val_samples=64,
    epochs=1,
)
_CHECKPOINTING = (OFF("gradient-checkpointing"), ON("gradient-checkpointing"))

WORKLOADS = (
    replace(
        _DISTILBERT,
        ablations=(
            *_TEXT_ABLATIONS,
            "torchkiln --no-group-by-length",
            OFF("keep-memory"),
            OFF("fused-optimizer"),
            "ceiling",
        ),
    ),
    Workload(
        name="resnet18",
        device="cpu",
        model="resnet18",
        image_size=224,
        batch_size=32,
        samples=192,
        val_samples=32,
        epochs=2,
        ablations=(*_IMAGE_ABLATIONS, OFF("keep-memory"), "ceiling"),
    ),
    replace(
        _BERT,
        name="checkpointing-cpu",
        device="cpu",
        batch_size=16,
        samples=32,
        val_samples=2,
        epochs=1,
        contenders=_CHECKPOINTING,
    ),
    _RESNET_50,
    replace(
        _RESNET_50,
        name="fashion-mnist",
        model="resnet18",
        image_size=32,
        tiny_images=True,
        samples=60_000,
        val_samples=1000,
        epochs=2,
        first=(*_FIRST, OFF("cuda-graphs")),
        ablations=(OFF("cuda-graphs"), OFF("data-on-device"), "torchkiln --readers threads"),
    ),
    replace(
        _BERT,
        name="bert-sst2",
        tokens=0,
        samples=6920,
        val_samples=872,
        compiled=True,
        contenders=_GPU_CONTENDERS,
        first=_FIRST,
        ablations=(OFF("cuda-graphs"), "torchkiln --no-group-by-length", *_TEXT_ABLATIONS),
    ),
    replace(
        _BERT,
        compiled=True,
        contenders=_GPU_CONTENDERS,
        first=(*_FIRST, ON("compile")),
        ablations=(*_GPU_ABLATIONS, *_TEXT_ABLATIONS, ON("cuda-graphs"), "torchkiln --compile-mode max-autotune"),
    ),
    replace(_RESNET_50, name="resnet50-256", batch_size=256, first=(), ablations=()),
    replace(_BERT, name="checkpointing", contenders=_CHECKPOINTING),
    replace(_DISTILBERT, name="accuracy", samples=0, val_samples=0, contenders=("torchkiln", "stock")),
)
