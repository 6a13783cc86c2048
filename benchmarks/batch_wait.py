"""Times the wait for a batch of 32-pixel images, with no data loader workers: `python -m benchmarks.batch_wait`.

Run it on an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import CHECKOUT, run
from benchmarks.speed import inputs

_FLAGS = "--data=train --val=val --model=small-cnn --image-size=32 --batch-size=128 --epochs=3 --workers=0".split()  # noqa: SIM905


def wait_seconds(folder: Path, runtime: Path, flags: list[str]) -> float:
    """The mean from the second epoch on, when nothing is decoded."""
    with tempfile.TemporaryDirectory() as out:
        run(
            [sys.executable, "-m", "kiln", "train", *_FLAGS, *flags, f"--out={out}"],
            cwd=folder,
            PYTHONPATH=str(runtime),
        )
        events = map(json.loads, Path(out, "events.jsonl").read_text().splitlines())
        return statistics.fmean(
            each["data_wait_seconds"] for each in events if each["event"] == "step" and each["epoch"] > 1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time the runtime of this commit")
    parser.add_argument("--augment", default="none", choices=["none", "shift", "crop"], help="as for train")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each variant")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        inputs.write_tiny_images(folder := Path(name), {"train": 2560, "val": 100}, None)
        variants = {
            f"--data-on-device {value}": (CHECKOUT / "runtime", [f"--data-on-device={value}"])
            for value in ("on", "off")
        }
        if options.against:
            files = subprocess.run(
                ["git", "archive", options.against, "runtime"], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE
            )
            subprocess.run(["tar", "-x"], cwd=folder, input=files.stdout, check=True)
            variants[options.against] = folder / "runtime", []
        rounds = [
            [
                wait_seconds(folder, runtime, [*flags, f"--augment={options.augment}"])
                for runtime, flags in variants.values()
            ]
            for _ in range(options.repeats)
        ]
    medians = [statistics.median(own) for own in zip(*rounds, strict=True)]
    for variant, seconds in zip(variants, medians, strict=True):
        print(f"{variant}: {1000 * seconds:.2f} ms per batch, {seconds / medians[-1]:.3f}× the last row")


if __name__ == "__main__":
    main()
