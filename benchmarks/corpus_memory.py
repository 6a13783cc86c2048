"""Peak memory of `train` on 100,000 rows and on 1,000,000: `python -m benchmarks.corpus_memory`.

The model is tiny, so that the dataset's memory use shows. Each run tokenizes the whole table, trains and validates.
"""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import run

_MAKE_MODEL = (
    "from pathlib import Path; from tests.runtime.inference.runs import text_run; text_run(Path('model'), {!r})"
)


def write_table(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        file.write("text,label\n")
        for number in range(rows):
            file.write(f"{' '.join(rng.choices(string.ascii_lowercase, k=rng.randint(10, 50)))},{number % 2}\n")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    report = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rows in (100_000, 1_000_000):
            write_table(folder / f"{rows}.csv", rows)
        for objective, task in (("classification", "text-classification"), ("causal-lm", "causal-lm")):
            # In a subprocess, to keep this process small: a child's peak RSS starts at its parent's RSS.
            run([sys.executable, "-c", _MAKE_MODEL.format(task)], cwd=folder)
            train = [sys.executable, "-m", "kiln", "train", "--model=model", f"--objective={objective}", "--fresh"]
            few, many = (run([*train, "--max-steps=150", f"--data={rows}.csv"], cwd=folder) for rows in (10**5, 10**6))
            report[objective] = {
                "peak_bytes": [few.peak_bytes, many.peak_bytes],
                "ratio": round(many.peak_bytes / few.peak_bytes, 3),
            }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
