"""Your own command as a run: `python -m benchmarks.commands kills|overhead|output`.

kills: a Trainer script under --sync is killed in two folders in turn. It fails if a checkpoint is lost.
overhead: the same script under `train --out --sync`, against plain `python` with no callback.
output: the memory of `train` while its command prints 1 GB, against 1 MB.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from tests.faults.commands import EXAMPLE, survive_trainer_kills
from tests.runtime.training import TRAIN, environment
from tests.support.s3 import Link, linked, running_server

_TIMER = """
import json, time, transformers
from pathlib import Path

class Timer(transformers.TrainerCallback):
    in_callback = 0

    def on_train_begin(self, *args, **kwargs):
        Path("began").touch()
        Timer.in_callback, self.began = 0, (time.perf_counter(), time.thread_time())

    def on_train_end(self, *args, **kwargs):
        times = time.perf_counter() - self.began[0], time.thread_time() - self.began[1], Timer.in_callback
        Path("ended").write_text(json.dumps(times))

def timed(method):
    def call(*args, **kwargs):
        began = time.thread_time()
        method(*args, **kwargs)
        Timer.in_callback += time.thread_time() - began
    return call

for name in ("on_step_end", "on_log", "on_evaluate", "on_save"):
    setattr(KilnCallback, name, timed(getattr(KilnCallback, name)))
"""


def kills(folder: Path, s3: Link, options: argparse.Namespace) -> dict[str, Any]:
    return survive_trainer_kills(
        folder, s3, kills=options.kills, seed=options.seed, epochs=12 * options.kills, save_steps=100
    )


def overhead(folder: Path, s3: Link, options: argparse.Namespace) -> dict[str, Any]:
    """One training thread, as on a GPU. The order within a round alternates."""
    source = EXAMPLE.read_text().replace("parser = ", f"{_TIMER}\nparser = ")
    (folder / "plain.py").write_text(source.replace("[KilnCallback()]", "[Timer()]"))
    (folder / "wrapped.py").write_text(source.replace("[KilnCallback()]", "[KilnCallback(), Timer()]"))
    words = [f"--epochs={options.epochs}", "--width=256", "--save-steps=500"]
    rounds = []
    for number in range(options.rounds):
        commands = {
            "plain": [sys.executable, "plain.py", *words],
            "wrapped": [*TRAIN, f"--out=wrapped-{number}", f"--sync={s3.address}/{number}", "wrapped.py", *words],
        }
        times = {
            name: _timed(commands[name], folder, f"{name}-{number}")
            for name in sorted(commands, reverse=number % 2 == 1)
        }
        rounds.append({f"{name} {what}": value for name, each in times.items() for what, value in each.items()})
        print(json.dumps(rounds[-1], sort_keys=True), file=sys.stderr)
    ratios = [each["plain training s"] / each["wrapped training s"] for each in rounds]
    return {
        "speed, wrapped / plain": round(median(ratios), 4),
        "in each round": [round(each, 4) for each in ratios],
        # Unlike the speed, this does not change with the speed of a shared CPU.
        **{
            f"{name}: % of the time in the callback or off the CPU": median(each[f"{name} lost %"] for each in rounds)
            for name in ("plain", "wrapped")
        },
        "CPU of train and its helpers, % of one core": median(each["wrapped helpers %"] for each in rounds),
        "seconds more outside training": round(
            median(each["wrapped other s"] - each["plain other s"] for each in rounds), 1
        ),
    }


def _timed(command: list[str], folder: Path, out: str) -> dict[str, float]:
    for name in ("began", "ended"):
        (folder / name).unlink(missing_ok=True)
    variables = environment(KILN_OUT=out, OMP_NUM_THREADS="1")
    started, readings = time.time(), []
    with subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if (folder / "began").exists() and not (folder / "ended").exists():
                readings.append((time.time(), _helpers_cpu_seconds(process.pid)))
            time.sleep(0.5)
    if process.returncode:
        raise ChildProcessError(f"{command} exited with {process.returncode}")
    seconds, on_cpu, in_callback = json.loads((folder / "ended").read_text())
    share = (readings[-2][1] - readings[0][1]) / (readings[-2][0] - readings[0][0])
    return {
        "training s": round(seconds, 2),
        "lost %": round(100 * (seconds - on_cpu + in_callback) / seconds, 2),
        "other s": round(time.time() - started - seconds, 1),
        "helpers %": round(100 * share, 2),
    }


def _helpers_cpu_seconds(pid: int) -> float:
    ticks = 0
    for member in [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]:
        with suppress(OSError):
            words = Path(f"/proc/{member}/cmdline").read_bytes()
            if b"--sync" in words or b"--epochs" not in words:
                ticks += sum(map(int, Path(f"/proc/{member}/stat").read_bytes().rpartition(b")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def output(folder: Path, s3: Link, options: argparse.Namespace) -> dict[str, Any]:
    sources = {
        "lines": "yes 'step 100 loss 0.25'",
        "one line": r"yes | tr -d '\n'",
        "a progress bar": r"yes 50% | tr '\n' '\r'",
    }
    results = {}
    for name, source in sources.items():
        began, peaks = time.time(), []
        for size in ("1M", "1G"):
            # The parent of the shell is train.
            line = f"{source} | head -c {size}; grep VmHWM /proc/$PPID/status >peak"
            command = [*TRAIN, f"--out={size}", "--", "sh", "-c", line, "--token=0123456789"]
            subprocess.run(
                command, cwd=folder, env=environment(), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            (folder / size / "kiln.log").unlink()
            peaks.append(int(re.findall(r"\d+", (folder / "peak").read_text())[0]) / 1024)
        results[name] = {
            "peak MB with 1 MB and 1 GB": [round(each, 1) for each in peaks],
            "ratio": round(peaks[1] / peaks[0], 3),
            "seconds": round(time.time() - began, 1),
        }
    return results


def main() -> None:
    parts = {each.__name__: each for each in (kills, overhead, output)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kills", type=int, default=20, help="number of kills")
    parser.add_argument("--seed", type=int, default=0, help="random seed for the kills")
    parser.add_argument("--rounds", type=int, default=6, help="number of rounds of the overhead")
    parser.add_argument("--epochs", type=int, default=30, help="length of each training in those rounds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_server(Path(folder, "s3")) as port, linked(port) as s3:
        os.environ |= s3.variables
        print(json.dumps(parts[options.part](Path(folder), s3, options), indent=2))


if __name__ == "__main__":
    main()
