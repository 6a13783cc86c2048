"""Times torch.compile on BERT-base, by block and as a whole model: `python -m benchmarks.compiling`.

Caches are cold. Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import run
from benchmarks.speed import inputs
from benchmarks.speed.works import WORKLOADS

_WHOLE = "from kiln.trainer import torch_compile; torch_compile.repeated_blocks = lambda model: []; "
_TRAIN = "from kiln.cli import train_main; train_main()"


def compile_seconds(folder: Path, flags: list[str], *, whole: bool) -> tuple[float, float]:
    """The compile time and the compiled step's time, as `train` measures them, with empty caches."""
    with tempfile.TemporaryDirectory() as out:
        caches = {name: f"{out}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")}
        Path(caches["TMPDIR"]).mkdir()
        asked = [*flags, "--compile=on", "--cuda-graphs=off", "--max-steps=1", "--nproc-per-node=1", f"--out={out}/run"]
        run([sys.executable, "-c", _WHOLE * whole + _TRAIN, *asked], cwd=folder, **caches)
        (trial,) = json.loads(Path(out, "run/measurements.json").read_text())["trials"]
    if trial["failure"]:
        raise SystemExit(f"compiling failed: {trial['failure']}")
    return trial["compile_seconds"], trial["step_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8, help="as for train")
    options = parser.parse_args()
    work = next(work for work in WORKLOADS if work.name == "bert-sst2")
    with tempfile.TemporaryDirectory() as name:
        inputs.write_texts(folder := Path(name), work, None)
        inputs.write_untrained_text_model(folder / "model", work.model)
        (folder / "val.tsv").write_text("".join((folder / "val.tsv").read_text().splitlines(True)[:8]))
        flags = ["--data=train.tsv", "--val=val.tsv", f"--model={folder}/model", f"--batch-size={options.batch_size}"]
        by_block, whole = (compile_seconds(folder, flags, whole=each) for each in (False, True))
    for variant, (compiling, step) in {"by block": by_block, "whole model": whole}.items():
        print(f"BERT-base, {variant}: compiles in {compiling:.1f} s, and a step takes {step:.3f} s")
    print(f"by block takes {by_block[0] / whole[0]:.2f} of the time")


if __name__ == "__main__":
    main()
