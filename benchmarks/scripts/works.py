"""The scripts, their arguments, what tunes each by hand, and the data that stands in for their downloads."""

import json
import pickle
import struct
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.processes import CHECKOUT
from tests.runtime.chat import chat_model


@dataclass(frozen=True)
class Work:
    script: str
    """Within the folder of checkouts. It runs in its own folder."""
    arguments: str = ""
    on_cpu: str = ""
    on_gpu: str = ""
    edits: dict[str, str] = field(default_factory=dict)
    """They tune a copy of it by hand."""
    tuned_arguments: str = ""
    bf16_arguments: str = ""
    steps: int = 42
    """The trial of workers ends after 28. A script that sets its own needs fewer."""


_FUSED_ADAM = {"model.parameters(), lr=": "model.parameters(), fused=True, lr="}
WORKS = {
    "MNIST": Work(
        "examples/mnist/main.py",
        edits={
            "Net().to(device)": "by_hand(Net().to(device))",
            "args.batch_size}": "args.batch_size, 'num_workers': 1}",
        },
    ),
    "VAE": Work(
        "examples/vae/main.py",
        edits={"VAE().to(device)": "by_hand(VAE().to(device))", "else {}": "else {'num_workers': 1}"} | _FUSED_ADAM,
    ),
    "DCGAN": Work(
        "examples/dcgan/main.py",
        "--dataset=mnist --dataroot=../data --workers=1 --manualSeed=1",
        on_cpu="--batchSize=16 --ngf=16 --ndf=16",
        on_gpu="--accel",
        edits={"netG.apply(weights_init)": "by_hand(netG.apply(weights_init))", "betas=": "fused=True, betas="}
        | {"netD.apply(weights_init)": "by_hand(netD.apply(weights_init))"},
    ),
    "Super-resolution": Work(
        "examples/super_resolution/main.py",
        "--upscale_factor=4 --batchSize=2 --threads=1 --lr=0.001",
        on_gpu="--accel",
        edits={"criterion = ": "by_hand(model)\ncriterion = "} | _FUSED_ADAM,
    ),
    "Word model": Work(
        "examples/word_language_model/main.py",
        "--data=. --model=Transformer --use-optimizer --lr=0.001 --batch_size=8",
        on_gpu="--accel",
        edits={"criterion = ": "by_hand(model)\ncriterion = "} | _FUSED_ADAM,
    ),
    "nanoGPT": Work(
        "nanoGPT/train.py",
        "--dataset=bytes --n_layer=2 --n_head=4 --n_embd=128 --block_size=64 --batch_size=4 --eval_iters=1 "
        "--gradient_accumulation_steps=2 --compile=False --warmup_iters=5",
        on_cpu="--device=cpu --dtype=float32",
        edits={"nullcontext() if": "torch.autocast('cpu', enabled=bool(os.environ['HAS_BF16'])) if"}
        | {"# compile the model": "for group in optimizer.param_groups: group['fused'] = True"},
    ),
    "CIFAR": Work(
        "pytorch-cifar/main.py",
        "--lr=0.01",
        steps=18,
        edits={"net.to(device)": "by_hand(net.to(device))", "momentum=0.9": "fused=True, momentum=0.9"},
    ),
    "U-Net": Work(
        "Pytorch-UNet/train.py",
        "--scale=1 --bilinear --validation=1",
        steps=18,
        edits={"    model.to(device=device)": "    by_hand(model.to(device=device))"},
    ),
    "TRL's SFT": Work(
        "trl/sft.py",
        "--model_name_or_path=model --dataset_name=texts --output_dir=out --report_to=none --dtype=float32 "
        "--gradient_checkpointing=False --learning_rate=1e-3 --bf16=False",
        on_cpu="--use_cpu",
        bf16_arguments="--bf16=True",
    ),
    "Lightning": Work(
        "lightning-hydra-template/src/train.py",
        "data.train_val_test_split=[7000,188,100] extras.print_config=False seed=1 +trainer.log_every_n_steps=10",
        on_gpu="trainer=gpu",
        tuned_arguments="+model.optimizer.fused=True",
        bf16_arguments="+trainer.precision=bf16-mixed",
    ),
}


def write_data(root: Path) -> None:
    """scikit-learn's digits for images, and this project's manual for text."""
    pixels, labels = load_digits(return_X_y=True)
    digits = [Image.fromarray((each.reshape(8, 8) * 15).astype(np.uint8)) for each in pixels]

    def resized(size: int, mode: str = "L") -> np.ndarray:
        return np.stack([each.resize((size, size), Image.Resampling.BILINEAR).convert(mode) for each in digits])

    def write(path: str, content: bytes | np.ndarray) -> None:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content) if isinstance(content, bytes) else Image.fromarray(content).save(root / path)

    for project in ("examples", "lightning-hydra-template"):
        for split, count in (("train", 4 * len(labels)), ("t10k", 100)):
            images, targets = np.resize(resized(28), (count, 28, 28)), np.resize(labels, count).astype(np.uint8)
            prefix = f"{project}/data/MNIST/raw/{split}"
            write(f"{prefix}-images-idx3-ubyte", struct.pack(">4I", 2051, count, 28, 28) + images.tobytes())
            write(f"{prefix}-labels-idx1-ubyte", struct.pack(">2I", 2049, count) + targets.tobytes())
    colored = resized(32, "RGB")
    batch = {"data": colored.transpose(0, 3, 1, 2).reshape(len(labels), -1), "labels": labels.tolist()}
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"):
        write(f"pytorch-cifar/data/cifar-10-batches-py/{name}", pickle.dumps(batch | {"label_names": []}))
    for number, image in enumerate(colored[:400]):
        write(f"Pytorch-UNet/data/imgs/{number}.png", image)
        write(f"Pytorch-UNet/data/masks/{number}_mask.png", (image[..., 0] > 100).astype(np.uint8))
        split = "train" if number else "test"
        write(f"examples/super_resolution/dataset/BSDS300/images/{split}/{number}.png", image.repeat(8, 0).repeat(8, 1))
    text = "".join(page.read_text() for page in sorted((CHECKOUT / "docs/guides").glob("*.md")))
    for split in ("train", "valid", "test"):
        write(f"examples/word_language_model/{split}.txt", text.encode())
    for split in ("train", "val"):
        write(f"nanoGPT/data/bytes/{split}.bin", np.frombuffer(text.encode(), np.uint8).astype(np.uint16).tobytes())
    write("nanoGPT/data/bytes/meta.pkl", pickle.dumps({"vocab_size": 256}))
    rows = [json.dumps({"text": text[start : start + 100]}) for start in range(0, 40_000, 100)]
    write("trl/texts/train.jsonl", "\n".join(rows).encode())
    write("trl/sft.py", (Path(find_spec("trl").origin).parent / "scripts/sft.py").read_bytes())
    chat_model(root / "trl/model")
    write("bin/stty", b"#!/bin/sh\necho 24 80\n")  # pytorch-cifar asks for the terminal's size
    (root / "bin/stty").chmod(0o755)
