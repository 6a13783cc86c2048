"""Runs one contender once, in its own process with cold caches, and returns its measurements."""

import json
import os
import re
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import cold_caches, run
from benchmarks.speed.works import Workload

_OURS = "torchkiln", "ceiling"


@dataclass(frozen=True)
class Contest:
    work: Workload
    data: Path
    model_name: str
    pretrained: bool

    def figures_of(self, name: str, seed: int, timeout: float) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as place:
            folder, is_ours = Path(place), name.startswith(_OURS)
            variables = cold_caches(folder)
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            command = [sys.executable, "-m", *self.module_and_arguments(name, seed)]
            ran = run(command, cwd=folder, timeout=timeout, **variables)
            report = _our_report(folder / "run") if is_ours else json.loads((folder / "report.json").read_text())
        for flag in re.findall(r"--([\w-]+) (?:on|max-autotune)", name):
            if report["plan"][flag.replace("-", "_")] in (False, "default"):
                raise ChildProcessError(f"--{flag} was requested, but the run fell back to running without it")
        report["first_step_seconds"] = report.pop("first_step") - ran.began
        return report | {"wall_seconds": ran.seconds} | ({"accuracy": None} if name.startswith("ceiling") else {})

    def module_and_arguments(self, name: str, seed: int) -> list[str]:
        if name.startswith(_OURS):
            return self._ours(name, seed)
        return ["benchmarks.speed.peers", json.dumps(asdict(self) | {"name": name, "seed": seed}, default=str)]

    def _ours(self, name: str, seed: int) -> list[str]:
        """The same training as the baselines, which have no color jitter or erasing, and keep their last weights."""
        work, suffix = self.work, "" if self.work.image_size else ".tsv"
        flags = [f"--data={self.data}/train{suffix}", f"--val={self.data}/val{suffix}", f"--model={self.model_name}"]
        flags += [f"--batch-size={work.batch_size}", f"--epochs={work.epochs}", f"--lr={work.lr}", f"--seed={seed}"]
        flags += ["--out=run", "--keep-weights=last", f"--device={'cuda:0' if work.device == 'cuda' else 'cpu'}"]
        if work.image_size:
            flags += [
                f"--image-size={work.image_size}",
                f"--augment={'none' if work.tiny_images else 'crop'}",
                "--color-jitter=0",
                "--erase=0",
            ]
            flags += [] if self.pretrained else ["--no-pretrained"]
        else:
            flags.append(f"--max-length={work.tokens or 512}")
        program = ["benchmarks.speed.ceiling"] if name.startswith("ceiling") else ["kiln", "train"]
        return [*program, *flags, *name.split()[1:]]


def _our_report(out: Path) -> dict[str, Any]:
    summary = json.loads((out / "summary.json").read_text())
    events = [json.loads(line) for line in (out / "events.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    last = [step for step in steps if step["epoch"] == steps[-1]["epoch"]]
    if len(last) < len(steps):
        seconds, last = last[-1]["time"] - last[0]["time"], last[1:]
    else:
        seconds = summary["train_samples"] / summary["samples_per_second"]
    samples = sum(step["samples"] for step in last)
    return {
        "samples_per_second": samples / seconds,
        "first_step": steps[0]["time"],
        "peak_bytes": summary["peak_memory_bytes"],
        "data_wait_share": sum(step["data_wait_seconds"] for step in last) / seconds,
        "accuracy": summary["val_accuracy"],
        "plan": {name: choice["value"] for name, choice in summary["plan"].items()},
    }
