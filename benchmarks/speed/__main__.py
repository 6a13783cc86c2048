"""Compares `train` with plain PyTorch, Lightning and Trainer: `python -m benchmarks.speed cpu|gpu|WORKLOAD…`.

Run it on an idle machine. Each result is saved to the JSON file as it arrives, and the same command resumes from there.
"""

import argparse
import compileall
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.processes import CHECKOUT, run
from benchmarks.speed import inputs
from benchmarks.speed.contest import Contest
from benchmarks.speed.table import table_of, write_into
from benchmarks.speed.works import WORKLOADS, Workload
from kiln.system.machine import probe

_GROUPS = {
    "cpu": ["pipeline", "distilbert", "resnet18", "checkpointing-cpu"],
    "gpu": [work.name for work in WORKLOADS if work.device == "cuda"],
}
_LONGEST_RUN_SECONDS = 120
_PIPELINE_PHOTOS = 1280


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*_GROUPS, "pipeline", *(work.name for work in WORKLOADS)])
    parser.add_argument("--json", type=Path, default=Path("speed.json"), metavar="FILE", help="where results are saved")
    parser.add_argument("--photos", type=Path, metavar="FOLDER", help="JPEG files (default: generated)")
    parser.add_argument("--sst2", type=Path, metavar="FOLDER", help="train.tsv and dev.tsv (default: generated)")
    parser.add_argument("--fashion-mnist", type=Path, metavar="FOLDER", help="four .gz files (default: generated)")
    parser.add_argument("--pretrained", action="store_true", help="use pretrained weights from the model cache")
    parser.add_argument("--repeats", type=int, default=3, help="rounds, each with its own seed; ablations run once")
    parser.add_argument("--only", action="append", metavar="CONTENDER", help="run only this row; repeatable")
    parser.add_argument("--minutes", type=float, default=math.inf, help="time limit; exits with 75 if it is reached")
    parser.add_argument("--rehearse", action="store_true", help="test the benchmark on the CPU, at a tiny size")
    parser.add_argument("--docs", action="store_true", help="write the tables into docs/concepts/benchmarks.md")
    options = parser.parse_args()
    if options.rehearse and options.docs:
        parser.error("--docs cannot be used with --rehearse, whose figures mean nothing")
    options.deadline = time.monotonic() + 60 * options.minutes
    results = _earlier_results(options)
    # The baselines are installed with bytecode. PYTHONDONTWRITEBYTECODE would leave the runtime without any.
    compileall.compile_dir(CHECKOUT / "runtime", quiet=2)
    names = [name for asked in options.workloads for name in _GROUPS.get(asked, [asked])]
    works = {work.name: work.tiny() if options.rehearse else work for work in WORKLOADS if work.name in names}
    with tempfile.TemporaryDirectory() as folder:
        contest_of = cache(lambda name: prepare(works[name], Path(folder, name), options))
        # Each workload's main rows come first, so that a short time limit still gives the most useful results.
        parts = [("first", 0), ("contenders", 0), ("ablations", 0), *product(["contenders"], range(1, options.repeats))]
        for (part, seed), name in product(parts, names):
            runs = results["runs"].setdefault(name, [])
            for figures in _round(works.get(name), part, seed, contest_of, runs, options):
                runs.append(figures)
                options.json.write_text(json.dumps(results, indent=1))
                _publish(results, options)
                print(name, figures["contender"], figures.get("failure") or figures["samples_per_second"], flush=True)
    for name in names:
        print(f"\n{name}\n\n{table_of(name, results['runs'][name])}")
    _publish(results, options)


def _earlier_results(options: Any) -> dict[str, Any]:
    machine = probe()
    conditions = {
        "machine": [machine.cpu_name, machine.cpus, *(gpu.name for gpu in machine.gpus[:1])],
        "versions": {package: metadata.version(package) for package in ("torch", "transformers", "lightning", "timm")},
        "given": [
            name for name in ("photos", "sst2", "fashion_mnist", "pretrained", "rehearse") if getattr(options, name)
        ],
    }
    results = json.loads(options.json.read_text()) if options.json.exists() else {"conditions": conditions, "runs": {}}
    if results.get("conditions") != conditions:
        raise SystemExit(f"{options.json} was not measured under {conditions}. Pass another --json file.")
    return results


def _publish(results: dict[str, Any], options: Any) -> None:
    for name, runs in results["runs"].items():
        if runs and options.docs:
            write_into(CHECKOUT / "docs/concepts/benchmarks.md", name, table_of(name, runs))


def _round(
    work: Workload | None,
    part: str,
    seed: int,
    contest_of: Callable[[str], Contest],
    done: list[dict[str, Any]],
    options: Any,
) -> Iterator[dict[str, Any]]:
    """`part` names the field of `work` that lists the contenders to run."""
    finished = {figures["contender"] for figures in done if figures["seed"] == seed}
    if work is None:
        yield from () if finished or part != "contenders" else _pipeline(seed, options)
        return
    for name in getattr(work, part):
        if name in finished or name not in (options.only or [name]):
            continue
        contest = contest_of(work.name)
        if (left := options.deadline - time.monotonic()) < min(_LONGEST_RUN_SECONDS, 30 * options.minutes):
            print("time limit reached; run the same command to resume", file=sys.stderr)
            raise SystemExit(75)
        try:
            figures = contest.figures_of(name, seed, min(left, 86400))
        except ChildProcessError as error:
            figures = {"failure": str(error)}
        yield {"contender": name, "seed": seed} | figures


def prepare(work: Workload, folder: Path, options: Any) -> Contest:
    folder.mkdir()
    if work.tiny_images:
        inputs.write_tiny_images(folder, {"train": work.samples, "val": work.val_samples}, options.fashion_mnist)
        return Contest(work, folder, work.model, options.pretrained)
    if work.image_size:
        inputs.write_photos(folder, {"train": work.samples, "val": work.val_samples}, options.photos)
        return Contest(work, folder, work.model, options.pretrained)
    inputs.write_texts(folder, work, options.sst2)
    if options.pretrained:
        return Contest(work, folder, work.model, True)
    # In a subprocess, to keep this process small: a child's peak RSS starts at its parent's RSS.
    make = f"from benchmarks.speed.inputs import *; write_untrained_text_model(Path('model'), {work.model!r})"
    run([sys.executable, "-c", make], cwd=folder)
    return Contest(work, folder, str(folder / "model"), False)


def _pipeline(seed: int, options: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as place:
        folder, count = Path(place), 128 if options.rehearse else _PIPELINE_PHOTOS
        inputs.write_photos(folder, {"train": count}, options.photos, classes=100)
        ran = run([sys.executable, "-m", "benchmarks.speed.pipeline", folder / "train"], cwd=folder)
    for name, speed in json.loads(ran.output).items():
        yield {"contender": name, "seed": seed, "samples_per_second": speed}


if __name__ == "__main__":
    main()
