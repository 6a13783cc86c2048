"""Writes a workload's dataset and model. Inputs that are not given are generated, so no network is needed."""

import io
import random
import string
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import fashion_mnist
from benchmarks.speed.works import Workload

_CLASSES = 32
_WORDS = [first + second for first in string.ascii_lowercase for second in string.ascii_lowercase]
_SIZES = {"tiny": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}}


def write_photos(folder: Path, counts: dict[str, int], given: Path | None, classes: int = _CLASSES) -> None:
    """Each photo is a class, and its copies are its samples."""
    photos = (
        [path.read_bytes() for path in sorted(given.iterdir())]
        if given
        else list(map(_synthetic_photo, range(classes)))
    )
    for split, count in counts.items():
        for number, (label, photo) in enumerate(
            islice(cycle(enumerate(photos[: min(classes, *counts.values())])), count)
        ):
            (folder / split / f"{label:03}").mkdir(parents=True, exist_ok=True)
            # Decoders ignore trailing bytes. These keep the copies from being detected as duplicates.
            (folder / split / f"{label:03}" / f"{number}.jpg").write_bytes(photo + f"{split}{number}".encode())


def write_tiny_images(folder: Path, counts: dict[str, int], given: Path | None) -> None:
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 128, (len(fashion_mnist.CLASSES), 28, 28), np.uint8)
    for split, count in counts.items():
        if given:
            images, labels = (each[:count] for each in fashion_mnist.read_split(given, split))
        else:
            labels = np.arange(count) % min(len(patterns), *counts.values())
            images = patterns[labels] + rng.integers(0, 128, (count, 28, 28), np.uint8)
        fashion_mnist.write_split(images, labels, folder / split)


def write_texts(folder: Path, work: Workload, given: Path | None) -> None:
    rng = random.Random(0)
    for split, name, count in (("train", "train.tsv", work.samples), ("val", "dev.tsv", work.val_samples)):
        if given and not work.tokens:
            rows = (given / name).read_text().splitlines()
            rows = rng.sample(rows, count or len(rows))
        else:
            lengths = (work.tokens or min(55, 3 + int(rng.gammavariate(4, 5))) for _ in range(count or 872))
            rows = [
                f"{' '.join(rng.choices(_WORDS[number % 2 :: 2], k=words))}\t{number % 2}"
                for number, words in enumerate(lengths)
            ]
        (folder / f"{split}.tsv").write_text("".join(f"{row}\n" for row in rows))


def write_untrained_text_model(folder: Path, name: str) -> None:
    """Its vocabulary has every word of the tables beside `folder`."""
    import tokenizers
    import transformers

    split = tokenizers.pre_tokenizers.Whitespace().pre_tokenize_str
    seen = {word for table in folder.parent.glob("*.tsv") for word, _ in split(table.read_text())}
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", *_WORDS, *sorted(seen.difference(_WORDS))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model("distilbert" if "distil" in name else "bert", **_SIZES.get(name, {}))
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def _synthetic_photo(seed: int) -> bytes:
    """A JPEG with about the size and the level of detail of an ImageNet photo."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 255, (side, side, 3), np.uint8)).resize((500, 375)) for side in (4, 40, 250)
    ]
    with io.BytesIO() as file:
        Image.blend(Image.blend(*layers[:2], 0.4), layers[2], 0.2).save(file, "JPEG", quality=90)
        return file.getvalue()
