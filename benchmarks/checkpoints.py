"""Measures the cost of saving and resuming: `python -m benchmarks.checkpoints`. Run it on an idle machine.

Saving: a ResNet-50 run saves a checkpoint every few steps. Step times vary by more than 1%, so the steps that overlap a
save are compared with neighboring steps that do not. The difference is given as a fraction of one minute.
Resuming: the time from starting the command to its first step, from checkpoints early and late in an epoch.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.processes import run
from tests.runtime.training import read_events, write_images

TRAIN = [sys.executable, "-m", "kiln", "train", "--no-pretrained", "--compile=off"]
_LONG_EPOCH = """\
import os, signal, time, torch, kiln

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        time.sleep(0.0005)  # reading 19,000 of them again would take 10 s
        return torch.ones(4), torch.ones(1)

class Long(kiln.Task):
    train_set, calls = Slow(), 0

    def build_model(self):
        return torch.nn.Linear(4, 1)

    def loss(self, outputs, batch):
        self.calls += 1
        if self.calls == int(os.environ["STEPS"]):
            os.kill(os.getpid(), signal.SIGTERM)
        return (outputs - batch["target"]).square()
"""


def saving_cost(folder: Path, *, saves: int, every: int, batch_size: int) -> dict[str, Any]:
    steps = (saves + 1) * every
    write_images(folder / "photos", each=steps * batch_size // 3 + 1, size=(64, 64))
    write_images(folder / "val", each=1)
    flags = ["--data=photos", "--val=val", "--model=torchvision/resnet50", f"--batch-size={batch_size}", "--out=saving"]
    run([*TRAIN, *flags, f"--max-steps={steps}", f"--checkpoint-every={every}"], cwd=folder)
    times = [event["time"] for event in read_events(folder / "saving", "step")]
    seconds = [later - earlier for earlier, later in pairwise(times)]  # step times, from the second step on
    costs = []
    for save in read_events(folder / "saving", "checkpoint")[:saves]:
        cycle = seconds[save["step"] - 1 :][:every]
        overlapped = sum(times[step - 1] < save["time"] for step in range(save["step"], save["step"] + every))
        before = seconds[save["step"] - 3 : save["step"] - 1]
        costs.append(sum(cycle[:overlapped]) - overlapped * statistics.mean(before + cycle[overlapped:]))
    return {
        "step_seconds": round(statistics.median(seconds), 3),
        "seconds_lost_a_save": [round(cost, 3) for cost in costs],
        "share_at_one_a_minute": round(statistics.mean(costs) / 60, 4),
    }


def resume_time(folder: Path, *, repeats: int) -> dict[str, Any]:
    (folder / "long.py").write_text(_LONG_EPOCH)
    train = [sys.executable, "-m", "kiln", "train", "--task=long.py", "--batch-size=100", "--micro-batch-size=100"]
    train += ["--epochs=1", "--deterministic"]
    seconds: dict[int, list[float]] = {10: [], 190: []}
    for step in seconds:
        run([*train, f"--out=at-{step}"], cwd=folder, status=143, STEPS=str(step))
    for step in list(seconds) * repeats:
        out = shutil.copytree(folder / f"at-{step}", folder / f"at-{step}-{len(seconds[step])}")
        began = run([*train, f"--out={out}"], cwd=folder, status=143, STEPS="1").began
        seconds[step].append(read_events(out, "step")[step]["time"] - began)
    early, late = map(statistics.median, seconds.values())
    return {
        "seconds_at_5_percent": round(early, 2),
        "seconds_at_95_percent": round(late, 2),
        "ratio": round(late / early, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=12, help="number of saves to measure")
    parser.add_argument("--every", type=int, default=8, help="steps between saves; must outlast one save")
    parser.add_argument("--batch-size", type=int, default=4, help="batch size of the ResNet-50 run")
    with tempfile.TemporaryDirectory() as name:
        saving = saving_cost(Path(name), **vars(parser.parse_args()))
        print(json.dumps({"saving": saving, "resuming": resume_time(Path(name), repeats=3)}, indent=2))


if __name__ == "__main__":
    main()
