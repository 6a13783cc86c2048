"""Times `kiln report` on a very long run: `python -m benchmarks.report`. Run it on an idle machine.

The run is a real one on the digits, with its events repeated. The baseline only parses the event file.
"""

import argparse
import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from benchmarks.processes import run

_STEP_SECONDS = 0.1
_STEPS_BETWEEN = {"resources": 100, "checkpoint": 3000, "validation": 5000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="length of the run")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run([sys.executable, "-m", "kiln", "train", "--out", "run"], cwd=folder)
        lengthen(folder / "run/events.jsonl", steps)
        for _ in range(3):
            ours = run([sys.executable, "-m", "kiln", "report", "run", "--price", "4.8"], cwd=folder)
            baseline = run(
                [sys.executable, "-c", "import json; list(map(json.loads, open('run/events.jsonl')))"], cwd=folder
            )
            megabytes = (folder / "run/report.html").stat().st_size / 1e6
            print(
                f"{ours.seconds:.1f} s, {ours.seconds / baseline.seconds:.2f}× loading the events; {megabytes:.2f} MB"
            )


def lengthen(path: Path, steps: int) -> None:
    events = list(map(json.loads, path.read_text().splitlines()))
    of = {name: cycle([each for each in events if each["event"] == name]) for name in ("step", *_STEPS_BETWEEN)}
    with path.open("w") as file:
        print(json.dumps(events[0] | {"steps": steps}), file=file)
        for step in range(1, steps + 1):
            place = {"step": step, "time": events[0]["time"] + step * _STEP_SECONDS}
            for name in ("step", *(name for name, every in _STEPS_BETWEEN.items() if not step % every)):
                print(json.dumps(next(of[name]) | place), file=file)


if __name__ == "__main__":
    main()
