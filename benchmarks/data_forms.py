"""The same samples in each form that `train` reads: `python -m benchmarks.data_forms accuracy|scaling`.

accuracy  trains on Fashion-MNIST (apt-get install dataset-fashion-mnist) as folders, a zip, a table and Parquet.
scaling   trains for a few steps on 20,000 and 200,000 generated samples, with an empty cache, in each form.
"""

import argparse
import csv
import io
import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.processes import Result, run

Samples = list[tuple[str, str, bytes]]
"""Each is a file name, a class and the file's content."""
_TRAIN = [sys.executable, "-m", "kiln", "train", "--json", "--fresh", "--out=run", "--precision=fp32", "--compile=off"]
_IMAGE_FORMS = {
    "folders": ["--data=folders"],
    "zip": ["--data=data.zip"],
    "tar": ["--data=data.tar"],
    "table": ["--data=table", "--images=folders"],
    "parquet": ["--data=parquet"],
}
_TEXT_FORMS = {
    "CSV": ["--data=texts.csv"],
    "JSON array": ["--data=texts.json"],
    "pairs, regression": ["--data=pairs.csv"],
    "multi-label": ["--data=tags.csv"],
}


def encoded(images: Iterable, labels: Iterable[str], split: str) -> Samples:
    from PIL import Image

    samples = []
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        samples.append((f"{split}-{number:06}.png", label, file.getvalue()))
    return samples


def write_images(folder: Path, splits: dict[str, Samples]) -> None:
    import pyarrow
    import pyarrow.parquet

    for name in ("table", "parquet"):
        (folder / name).mkdir()
    with zipfile.ZipFile(folder / "data.zip", "w") as as_zip, tarfile.open(folder / "data.tar", "w") as as_tar:
        for split, samples in splits.items():
            for name, label, content in samples:
                (path := folder / "folders" / split / label / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                as_zip.writestr(f"{split}/{label}/{name}", content)
                (member := tarfile.TarInfo(f"{split}/{label}/{name}")).size = len(content)
                as_tar.addfile(member, io.BytesIO(content))
            write_csv(
                folder / f"table/{split}.csv", [("id", "label"), *((name[:-4], label) for name, label, _ in samples)]
            )
            rows = [{"image": {"bytes": content, "path": name}, "label": label} for name, label, content in samples]
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(rows), folder / f"parquet/{split}-00000-of-00001.parquet"
            )


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_fashion_mnist(folder: Path) -> None:
    from benchmarks.fashion_mnist import CLASSES, DEBIAN_FOLDER, SPLITS, read_split

    read = {split: read_split(DEBIAN_FOLDER, split) for split in SPLITS}
    write_images(
        folder,
        {split: encoded(images, (CLASSES[n] for n in labels), split) for split, (images, labels) in read.items()},
    )


def write_generated(folder: Path, count: int) -> None:
    import numpy as np

    from tests.runtime.inference.runs import text_run

    rng = np.random.default_rng(0)
    labels = ["ab"[number % 2] for number in range(count)]
    write_images(folder, {"train": encoded(rng.integers(0, 256, (count, 8, 8), np.uint8), labels, "train")})
    texts = [" ".join(row) for row in rng.choice(list("abcdefghijklmnop"), (count, 12))]
    write_csv(folder / "texts.csv", [("text", "label"), *zip(texts, labels, strict=True)])
    (folder / "texts.json").write_text(
        json.dumps([{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)])
    )
    write_csv(
        folder / "pairs.csv",
        [("sentence1", "sentence2", "score"), *zip(texts, texts[::-1], rng.random(count), strict=True)],
    )
    write_csv(
        folder / "tags.csv",
        [("text", "labels"), *((text, ",".join(text.split()[: 1 + at % 3])) for at, text in enumerate(texts))],
    )
    text_run(folder / "model", "text-classification")


def train(folder: Path, flags: list[str]) -> Result:
    result = run([*_TRAIN, *flags], cwd=folder)
    shutil.rmtree(folder / "cache")
    return result


def accuracy(folder: Path) -> dict:
    run([sys.executable, "-m", __spec__.name, "write"], cwd=folder)
    report = {}
    for form in ("folders", "zip", "table", "parquet"):
        result = train(folder, [*_IMAGE_FORMS[form], "--model=small-cnn", "--image-size=28", "--epochs=1"])
        summary = json.loads(result.output)
        report[form] = {key: summary[key] for key in ("val_accuracy", "samples_per_second")} | {
            "seconds": round(result.seconds, 1)
        }
    for row in report.values():
        row["speed_ratio"] = round(row["samples_per_second"] / report["folders"]["samples_per_second"], 2)
        row["whole_run_speed_ratio"] = round(report["folders"]["seconds"] / row["seconds"], 2)
    return report


def scaling(folder: Path) -> dict:
    forms = {form: [*flags, "--model=small-cnn", "--image-size=8"] for form, flags in _IMAGE_FORMS.items()}
    forms |= {form: [*flags, "--model=model"] for form, flags in _TEXT_FORMS.items()}
    results = []
    for count in (20_000, 200_000):
        (place := folder / str(count)).mkdir()
        # In a subprocess, to keep this process small: a child's peak RSS starts at its parent's RSS.
        run([sys.executable, "-m", __spec__.name, "write", f"--samples={count}"], cwd=place)
        results.append(
            {form: train(place, [*flags, "--max-steps=20", "--data-on-device=off"]) for form, flags in forms.items()}
        )
    return {
        form: {
            "seconds": [round(few.seconds, 1), round(many.seconds, 1)],
            "time_ratio": round(many.seconds / few.seconds, 2),
            "peak_megabytes": [few.peak_bytes // 10**6, many.peak_bytes // 10**6],
            "memory_ratio": round(many.peak_bytes / few.peak_bytes, 2),
        }
        for form in forms
        for few, many in [(results[0][form], results[1][form])]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["accuracy", "scaling", "write"], help="write only makes the data, here")
    parser.add_argument("--samples", type=int, help="with write: generate this many, in place of Fashion-MNIST")
    arguments = parser.parse_args()
    if arguments.what == "write":
        write_generated(Path(), arguments.samples) if arguments.samples else write_fashion_mnist(Path())
        return
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps((accuracy if arguments.what == "accuracy" else scaling)(Path(name)), indent=2))


if __name__ == "__main__":
    main()
