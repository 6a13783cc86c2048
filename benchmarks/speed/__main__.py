"""torchkiln against its peers, in turns: `python -m benchmarks.speed cpu|gpu|WORK…`. Run it alone.

Each figure is added to the JSON file as it comes, and the same command goes on from there.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.processes import CHECKOUT, run
from benchmarks.speed import inputs
from benchmarks.speed.contest import Contest
from benchmarks.speed.table import table_of, write_into
from benchmarks.speed.works import WORKS, Work

_GROUPS = {
    "cpu": ["pipeline", "distilbert", "resnet18", "checkpointing-cpu"],
    "gpu": [work.name for work in WORKS if work.device == "cuda"],
}
_LONGEST_RUN_SECONDS = 180
_PIPELINE_PHOTOS = 1280


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", choices=[*_GROUPS, "pipeline", *(work.name for work in WORKS)])
    parser.add_argument("--json", type=Path, default=Path("speed.json"), metavar="FILE")
    parser.add_argument("--photos", type=Path, metavar="FOLDER", help="JPEG files; by default they are generated")
    parser.add_argument("--sst2", type=Path, metavar="FOLDER", help="with train.tsv and dev.tsv; by default generated")
    parser.add_argument("--pretrained", action="store_true", help="take the weights from the model cache")
    parser.add_argument("--repeats", type=int, default=3, help="each with its own seed; ablations are run once")
    parser.add_argument("--only", action="append", metavar="CONTENDER")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end within this time, with status 75")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    parser.add_argument("--docs", action="store_true", help="write the tables into docs/speed.md")
    options = parser.parse_args()
    options.deadline = time.monotonic() + 60 * options.minutes - _LONGEST_RUN_SECONDS
    results = json.loads(options.json.read_text()) if options.json.exists() else {}
    for name in (name for asked in options.works for name in _GROUPS.get(asked, [asked])):
        runs = results.setdefault(name, [])
        with tempfile.TemporaryDirectory() as folder:
            work = next((work for work in WORKS if work.name == name), None)
            for figures in (
                _contests(work, Path(folder), runs, options) if work else _pipeline(Path(folder), runs, options)
            ):
                runs.append(figures)
                options.json.write_text(json.dumps(results, indent=1))
                print(name, figures["contender"], f"{figures['samples_per_second']:.2f}/s", file=sys.stderr, flush=True)
        print(f"\n{name}\n\n{table_of(name, runs)}", flush=True)
        if options.docs:
            write_into(CHECKOUT / "docs/speed.md", name, table_of(name, runs))


def _contests(work: Work, folder: Path, done: list[dict[str, Any]], options: Any) -> Iterator[dict[str, Any]]:
    turns = [(name, seed) for seed in range(options.repeats) for name in work.contenders]
    turns += [(name, 0) for name in work.ablations]
    had = {(figures["contender"], figures["seed"]) for figures in done}
    contest = None
    for name, seed in turns:
        if (name, seed) in had or name not in (options.only or [name]):
            continue
        contest = contest or _lay_out(work.tiny() if options.rehearse else work, folder, options)
        if time.monotonic() > options.deadline:
            print("the time is up; the same command goes on", file=sys.stderr)
            raise SystemExit(75)
        yield {"contender": name, "seed": seed} | contest.figures_of(name, seed)


def _lay_out(work: Work, folder: Path, options: Any) -> Contest:
    if work.image_size:
        inputs.lay_out_photos(folder, {"train": work.samples, "val": work.val_samples}, options.photos)
        return Contest(work, folder, work.model, options.pretrained)
    inputs.lay_out_texts(folder, work, options.sst2)
    if options.pretrained:
        return Contest(work, folder, work.model, True)
    # In a process of its own: a child's peak of memory begins at its parent's size.
    make = f"from benchmarks.speed.inputs import *; write_untrained_text_model(Path('model'), {work.model!r})"
    run([sys.executable, "-c", make], cwd=folder)
    return Contest(work, folder, str(folder / "model"), False)


def _pipeline(folder: Path, done: list[dict[str, Any]], options: Any) -> Iterator[dict[str, Any]]:
    inputs.lay_out_photos(folder, {"train": 128 if options.rehearse else _PIPELINE_PHOTOS}, options.photos, classes=100)
    for seed in sorted(set(range(options.repeats)) - {figures["seed"] for figures in done}):
        ran = run([sys.executable, "-m", "benchmarks.speed.pipeline", folder / "train"], cwd=folder)
        for name, speed in json.loads(ran.output).items():
            yield {"contender": name, "seed": seed, "samples_per_second": speed}


if __name__ == "__main__":
    main()
