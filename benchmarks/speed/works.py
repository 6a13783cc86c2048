"""What is trained, and by whom."""

from dataclasses import dataclass, replace

PEERS = ("stock", "hand-tuned", "lightning", "lightning tuned", "trainer", "trainer tuned")
ON, OFF = "torchkiln --{} on".format, "torchkiln --{} off".format


@dataclass(frozen=True, kw_only=True)
class Work:
    name: str
    device: str
    model: str
    batch_size: int
    samples: int
    """0 is all that there are."""
    val_samples: int
    epochs: int
    image_size: int = 0
    tiny_images: bool = False
    """Fashion-MNIST in place of photos: no crops, only flips."""
    tokens: int = 0
    """If set, every text has so many."""
    compiled: bool = False
    """Whether tuned peers compile. On a CPU that costs a minute, which so short a run never gets back."""
    contenders: tuple[str, ...] = ("torchkiln", *PEERS)
    """Of ours, the words after the first are flags."""
    ablations: tuple[str, ...] = ()
    first: tuple[str, ...] = ()
    """Those of both that are run before all others, so that ten minutes give each work's main rows."""

    @property
    def lr(self) -> float:
        return 1e-3 if self.image_size else 5e-5

    def tiny(self) -> "Work":
        """For a rehearsal."""
        sizes = {"image_size": 32, "model": "test_resnet"} if self.image_size else {"tokens": 16, "model": "tiny"}
        return replace(self, device="cpu", batch_size=4, samples=8, val_samples=4, epochs=min(2, self.epochs), **sizes)


# A run as short as these does not compile by itself; a long one would.
_ON_A_CARD = ("torchkiln", ON("compile"), *PEERS, "ceiling", "ceiling --compile on")
_OF_A_CARD = (OFF("tf32"), OFF("fused-optimizer"), OFF("pin-memory"), "torchkiln --precision fp32")
_OF_PICTURES = (OFF("channels-last"), OFF("data-on-device"), f"{OFF('data-on-device')} --pixel-cache off")
_FIRST = ("torchkiln", "stock", "hand-tuned")
_OF_TEXT = ("torchkiln --no-first-token-only",)
_RESNET_50 = Work(
    name="resnet50-128",
    device="cuda",
    model="resnet50",
    image_size=224,
    batch_size=128,
    samples=12_800,
    val_samples=256,
    epochs=3,
    compiled=True,
    contenders=_ON_A_CARD,
    first=(*_FIRST, OFF("data-on-device")),
    ablations=(*_OF_A_CARD, *_OF_PICTURES, OFF("cudnn-autotune"), OFF("cuda-graphs"), "torchkiln --readers threads"),
)
_BERT = Work(
    name="bert",
    device="cuda",
    model="google-bert/bert-base-uncased",
    tokens=512,
    batch_size=32,
    samples=1600,
    val_samples=64,
    epochs=2,
)
_DISTILBERT = Work(
    name="distilbert",
    device="cpu",
    model="distilbert/distilbert-base-uncased",
    batch_size=32,
    samples=384,
    val_samples=64,
    epochs=1,
)
_CHECKPOINTING = (OFF("gradient-checkpointing"), ON("gradient-checkpointing"))

WORKS = (
    replace(
        _DISTILBERT,
        ablations=(*_OF_TEXT, "torchkiln --no-group-by-length", OFF("keep-memory"), OFF("fused-optimizer"), "ceiling"),
    ),
    Work(
        name="resnet18",
        device="cpu",
        model="resnet18",
        image_size=224,
        batch_size=32,
        samples=192,
        val_samples=32,
        epochs=2,
        ablations=(*_OF_PICTURES, OFF("keep-memory"), "ceiling"),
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
        contenders=_ON_A_CARD,
        first=_FIRST,
        ablations=(OFF("cuda-graphs"), "torchkiln --no-group-by-length", *_OF_TEXT),
    ),
    replace(
        _BERT,
        compiled=True,
        contenders=_ON_A_CARD,
        first=(*_FIRST, ON("compile")),
        ablations=(*_OF_A_CARD, *_OF_TEXT, ON("cuda-graphs"), "torchkiln --compile-mode max-autotune"),
    ),
    replace(_RESNET_50, name="resnet50-256", batch_size=256, first=(), ablations=()),
    replace(_BERT, name="checkpointing", contenders=_CHECKPOINTING),
    replace(_DISTILBERT, name="accuracy", samples=0, val_samples=0, contenders=("torchkiln", "stock")),
)
