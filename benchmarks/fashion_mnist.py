"""Writes Fashion-MNIST (Zalando Research) out as `train/` and `val/` class folders of PNG files.

apt-get install dataset-fashion-mnist
python benchmarks/fashion_mnist.py FOLDER
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
SPLITS = {"train": "train", "val": "t10k"}


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    dimensions = content[3]
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def read_split(source: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (f"{SPLITS[split]}-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    return read_idx(source / images), read_idx(source / labels)


def write_split(images: np.ndarray, labels: np.ndarray, folder: Path) -> int:
    for label in np.unique(labels):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(pixels).save(folder / CLASSES[label] / f"{number:05}.png")
    return len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="output folder, for train/ and val/")
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the folder of the four .gz files")
    arguments = parser.parse_args()
    for split in SPLITS:
        try:
            count = write_split(*read_split(arguments.source, split), arguments.folder / split)
        except FileNotFoundError as error:
            parser.exit(2, f"error: {error.filename} is missing.\nfix:   apt-get install dataset-fashion-mnist\n")
        print(f"{arguments.folder / split}: {count:,} images")


if __name__ == "__main__":
    main()
