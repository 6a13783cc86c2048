"""Starts a user's command under `train --out`, and kills a Trainer script again and again."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from kiln.integrations.transformers import last_checkpoint
from kiln.settings.value_types import Address
from kiln.storage import Bucket
from kiln.sync.manifest import Archive
from tests.faults.runs import Run, children_of, wait_until
from tests.runtime.training import environment

EXAMPLE = Path(__file__).parents[2] / "examples/trainer.py"
KILLS = ("the machine", "the machine, in a save", "the machine, in an upload", "the script", "the script, in a save")
_OF_A_CHECKPOINT = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"}


class Command(Run):
    def __init__(self, cwd, name, *words, **variables):
        super().__init__(cwd, name, **variables)
        self.flags = ["--out", name, *words]

    def log(self):
        with suppress(FileNotFoundError):
            return (self.path / "kiln.log").read_text()
        return ""


def step_of(checkpoint):
    return int(str(checkpoint).rpartition("-")[2]) if checkpoint else 0


def newest_in_bucket(s3):
    """Fails if any save holds a checkpoint in part."""
    newest = 0
    for save in (archive := Archive(Bucket(Address(s3.address)))).saves:
        files = archive.manifest(save).files
        names = {path.partition("/")[0] for path in files if path.startswith("checkpoint-")}
        for name in names:
            assert all(archive.holds(files[f"{name}/{file}"]) for file in _OF_A_CHECKPOINT), name
        newest = max(map(step_of, names), default=0)
    return newest


def survive_trainer_kills(folder, s3, *, kills, seed, epochs, save_steps, width=64):
    """Each kill is followed by a start in the other folder, which every third time has lost its disk."""
    rng, words = random.Random(seed), [EXAMPLE, f"--epochs={epochs}", f"--save-steps={save_steps}", f"--width={width}"]
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    plain = environment(KILN_OUT="plain", **variables)
    subprocess.run([sys.executable, *words], cwd=folder, env=plain, check=True, capture_output=True)
    runs = [Command(folder, name, "--sync", s3.address, *words) for name in ("first", "second")]
    safe, history = 0, []
    for number in range(kills):
        run, kind = runs[number % 2], KILLS[number % len(KILLS)]
        if number % 3 == 2:
            shutil.rmtree(run.path)
        with run.started() as process:
            resumed = _resumed_step(run, process)
            assert resumed >= safe, f"checkpoint {safe} was lost: it resumed from {resumed}"
            process.wait_until(lambda: run.steps() and run.steps()[-1] > resumed + save_steps, "a save")  # noqa: B023
            time.sleep(rng.uniform(0, 1.5))
            _kill(kind, run, process, s3, rng)
        on_disk = step_of(last_checkpoint(run.path))
        half_written = max(map(step_of, run.path.glob("checkpoint-*"))) > on_disk
        wait_until(lambda: not _uploaders(run), "the uploader's end", every=0.1)  # noqa: B023
        s3.restore()
        uploaded = newest_in_bucket(s3)
        # What a machine that dies has not uploaded yet cannot be had elsewhere.
        assert uploaded >= (on_disk if kind.startswith("the script") else safe), (kind, uploaded, on_disk, safe)
        safe = uploaded
        history.append({"killed": kind, "resumed": resumed, "on disk": on_disk, "in the bucket": safe})
        history[-1]["left a half-written checkpoint"] = half_written
    last = runs[kills % 2]
    last.finish()
    assert last.events("training")[-1]["step"] >= safe
    weights = [(out / "final/model.safetensors").read_bytes() for out in (last.path, folder / "plain")]
    assert weights[0] == weights[1], "the final weights differ from those of an uninterrupted run"
    assert last.steps() == sorted(set(last.steps()))
    return {
        "kills": Counter(each["killed"] for each in history),
        "half-written checkpoints": sum(each["left a half-written checkpoint"] for each in history),
        "steps": last.summary()["steps"],
        "history": [json.dumps(each) for each in history],
    }


def _resumed_step(run, process):
    def began():
        return [each["step"] for each in run.events("training") if each["time"] > process.began]

    process.wait_until(began, "the training to begin", every=0.1)
    return began()[0]


def _kill(kind, run, process, s3, rng):
    script = next(
        pid for pid in children_of(process.pid) if b"--save-steps" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )
    if kind.endswith("a save"):
        before = set(os.listdir(run.path))  # noqa: PTH208
        process.wait_until(
            lambda: {each.name for each in run.path.glob("checkpoint-*")} - before, "a save", every=0.001
        )
        time.sleep(rng.uniform(0, 0.01))
    elif kind.endswith("an upload"):
        s3.cut(after=rng.randrange(100_000, 600_000))
        process.wait_until(lambda: s3.allowance <= 0, "half an upload")
    if kind.startswith("the script"):
        os.kill(script, signal.SIGKILL)
        process.ends_with(137)


def _uploaders(run):
    return subprocess.run(["pgrep", "-f", f"session:serve.*{run.path}"], capture_output=True).stdout
