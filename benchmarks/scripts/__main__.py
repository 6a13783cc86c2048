"""Compares ten public scripts under plain `python`, `train --out`, `train --optimize`, and tuned by hand.

FOLDER holds checkouts of pytorch/examples, karpathy/nanoGPT, kuangliu/pytorch-cifar, milesial/Pytorch-UNet and
ashleve/lightning-hydra-template, whose packages must be installed. They are copied, and nothing is downloaded.
"""

import argparse
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median

from benchmarks.processes import CHECKOUT, run
from benchmarks.scripts.works import WORKS, Work, write_data
from kiln.observe.events import read_records
from kiln.run_files import EVENTS, LOG
from kiln.system.machine import cpu_model
from tests.emulator.machine import Machine

CONTENDERS = ("python", "train", "--optimize", "by hand")
_LAST_LOSSES = 10
_EMPTY_STEPS = """
import time, torch
model, times = torch.nn.Linear(1, 1), []
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(10_000, 1)):
    model(batch).sum().backward()
    optimizer.step()
    times.append(time.process_time())
print(min(times[end] - times[end - 1000] for end in range(1000, 10_000, 500)) / 1000)
"""


@dataclass(frozen=True)
class Outcome:
    step: dict[str, float]
    """The median of the last third of the steps."""
    loss: float
    points: int
    choices: str


def measure(root: Path, work: Work, contender: str, seed: int, options: argparse.Namespace) -> Outcome:
    script, out = root / work.script, Path(tempfile.mkdtemp(dir=root))
    arguments = f"{work.arguments} {work.on_gpu if options.emulated else work.on_cpu}".split()
    has_bf16 = options.emulated or cpu_model()[1]
    if contender == "by hand":
        source, script = script.read_text(), script.with_name("by_hand.py")
        for old, new in work.edits.items():
            assert old in source, f"{work.script} has changed"
            source = source.replace(old, new)
        script.write_text(source)
        arguments += work.tuned_arguments.split() + work.bf16_arguments.split() * has_bf16
    start = [sys.executable]
    if is_run := contender in ("train", "--optimize"):
        start += ["-m", "kiln", "train", "--out", out / "run", *(["--optimize"] if contender == "--optimize" else [])]
    variables = {"OMP_NUM_THREADS": "1", "HAS_BF16": "1" * has_bf16, "HF_DATASETS_CACHE": str(root / "cache")}
    variables |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    variables |= {"PATH": f"{root / 'bin'}:{os.environ['PATH']}"}
    variables |= {"PYTHONPATH": f"{CHECKOUT / 'runtime'}:{os.environ.get('PYTHONPATH', '')}"}
    variables |= Machine(counting=True).variables() if options.emulated else {"CUDA_VISIBLE_DEVICES": ""}
    probe = [Path(__file__).with_name("probe.py"), out / "report.json", work.steps, seed]
    run([*start, *probe, script.name, *arguments], cwd=script.parent, **variables)
    report = json.loads((out / "report.json").read_text())
    last = list(pairwise(report["readings"]))[-work.steps // 3 :]
    log = (out / "run" / LOG).read_text() if is_run else ""
    return Outcome(
        step={name: median(now[name] - then[name] for then, now in last) for name in last[0][0]},
        loss=fmean(report["losses"][-_LAST_LOSSES:]),
        points=sum(each["event"] == "step" for each in read_records(out / "run" / EVENTS)),
        choices="\n".join(re.findall(r"(?m)(?:tuning .*:$|^[a-z-]+ {3,}\S.*|warning: .*)", log)),
    )


def row(name: str, outcomes: dict[str, list[Outcome]], options: argparse.Namespace) -> str:
    def usual(contender: str, what: str) -> float:
        return median(each.step[what] for each in outcomes[contender])

    def spread(contender: str) -> str:
        losses = [each.loss for each in outcomes[contender]]
        return "–".join(dict.fromkeys(f"{each:.3g}" for each in (min(losses), max(losses))))

    points = min(each.points for contender in ("train", "--optimize") for each in outcomes[contender])
    if options.emulated:  # where the losses mean nothing
        cells = [f"{usual(each, 'launches'):.0f} / {usual(each, 'syncs'):.0f}" for each in CONTENDERS]
        return f"| {name} | {' | '.join(cells)} | {points} |"
    clock = "cpu_seconds" if options.cpu_time else "seconds"
    plain = usual("python", clock)
    cells = [f"{plain * 1000:.1f} ms", *(f"{plain / usual(each, clock):.2f}×" for each in CONTENDERS[1:])]
    is_same = outcomes["python"][0].loss == outcomes["train"][0].loss
    cells += [spread("python"), "same" if is_same else spread("train"), spread("--optimize"), str(points)]
    return f"| {name} | {' | '.join(cells)} |"


def watching_seconds(root: Path) -> float:
    """What `train --out` adds to a step that does next to nothing, where it stands out from the noise."""
    (root / "empty.py").write_text(_EMPTY_STEPS)
    starts = [sys.executable], [sys.executable, "-m", "kiln", "train", "--out", "empty"]
    rounds = [
        [float(run([*start, "empty.py"], cwd=root, OMP_NUM_THREADS="1").output) for start in starts] for _ in range(3)
    ]
    plain, watched = map(min, zip(*rounds, strict=True))
    return watched - plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--seeds", type=int, help="rounds of the contenders; default: 3, or 1 if emulated")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine; it misses the wait for workers")
    parser.add_argument("--emulated", action="store_true", help="count launches / syncs on the emulated GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for checkout in {WORKS[name].script.partition("/")[0] for name in options.only} - {"trl"}:
            if not (options.folder / checkout).is_dir():
                parser.exit(2, f"error: {options.folder} has no {checkout}.\nfix:   clone it there; see --help.\n")
            shutil.copytree(options.folder / checkout, root / checkout, ignore=shutil.ignore_patterns(".git"))
        write_data(root)
        if not options.emulated and options.only == list(WORKS):
            print(f"watching adds {watching_seconds(root) * 1e6:.0f} µs to a step")
        losses = () if options.emulated else ("Loss: python", "train", "--optimize")
        columns = "Script", *CONTENDERS, *losses, "Points"
        print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        for name in options.only:
            outcomes: dict[str, list[Outcome]] = {contender: [] for contender in CONTENDERS}
            for seed, contender in product(range(options.seeds or (1 if options.emulated else 3)), CONTENDERS):
                if seed and contender == "train":  # one round shows the same loss, and its cost is measured above
                    continue
                try:
                    outcomes[contender].append(measure(root, WORKS[name], contender, seed, options))
                except ChildProcessError as error:
                    print(f"{name}, {contender}: {error}", file=sys.stderr)
                    outcomes[contender].append(Outcome(defaultdict(lambda: math.nan), math.nan, 0, ""))
            print(outcomes["--optimize"][0].choices, file=sys.stderr)
            print(row(name, outcomes, options), flush=True)


if __name__ == "__main__":
    main()
